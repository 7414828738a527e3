"""The variables that vLLM hashes, less those that are known to change no code."""

import re
from typing import Any

# Unless it is a switch, such as one for a fast path.
_PLACES = re.compile(r".*(_PATH|_HOME|_DIR|_IPS?|_HOST|_PORT|_URL|TIMEOUT.*)")
# How vLLM was built, its logs and its front end, and how processes find each other.
_HARMLESS_VARIABLES = re.compile(
    r"""(VLLM_)?(
        (BUILD|LOG|USAGE|RAY|MOONCAKE|P2P|NIC|GPU_NIC|LORA_RESOLVER|GPT_OSS|TOOL|USE_RUST)_.*
        | .*PRECOMPILED.* | CMAKE_BUILD_TYPE | NVCC_THREADS | VERBOSE | IMAGE_TAG | DOCKER_BUILD_CONTEXT
        | CONFIGURE_LOGGING | DISABLE_LOG_LOGO | PROCESS_NAME_PREFIX | GC_DEBUG
        | MAX_(N_SEQUENCES|COMPLETION_PROMPTS|STOP_STRINGS|.*BAD_WORDS.*|MEDIA_.*) | SYSTEM_START_DATE
        | ALLOW_(LONG_MAX_MODEL_LEN|RUNTIME_LORA_UPDATING|INSECURE_SERIALIZATION) | ENABLE_RESPONSES_API_STORE
        | PLUGINS | USE_FASTOKENS | XGRAMMAR_CACHE_MB | FASTSAFETENSORS_QUEUE_SIZE
        | MQ_MAX_CHUNK_BYTES_MB | SKIP_P2P_CHECK | DP_RANK.*
    )""",
    re.VERBOSE,
)


def variables_of(envs: Any) -> dict[str, Any]:
    """`envs` is vLLM's module."""
    return {
        name: value
        for name, value in envs.compile_factors().items()
        if not (_HARMLESS_VARIABLES.fullmatch(name) or (_PLACES.fullmatch(name) and type(value) is not bool))
    }
