"""What a graph's settings say, in the words that a user would type."""

import re
from collections.abc import Mapping

Options = Mapping[str, str]
_TYPED = {
    "default_dtype": "torch.set_default_dtype",
    "deterministic_algorithms": "torch.use_deterministic_algorithms",
    "deterministic_algorithms_settings": "[deterministic, warn_only, fill_uninitialized_memory]",
    "cache_key_tag": "TORCH_COMPILE_CACHE_KEY_TAG",
    "compile_on_one_rank": "torch.compiler.config.compile_on_one_rank",
    "cuda_matmul_settings": "torch.backends.cuda.matmul's [fp32_precision, "
    "allow_fp16_reduced_precision_reduction, allow_bf16_reduced_precision_reduction]",
}
# Each of these only repeats the parts whose names begin so.
ECHOES = {
    "autocast_state": "autocast",
    "deterministic_algorithms_settings": "deterministic_algorithms",
    "user_defined_triton_source": "the Triton kernel ",
    "triton_kernel_source_codes": "the operator ",
}


def as_typed(name: str) -> str:
    return re.sub(r"^functorch\.", "torch._functorch.config.", _TYPED.get(name, name))


def has_gradients(options: Options) -> bool:
    return options.get("grad_enabled") == "True"


def mode_of(options: Options) -> str | None:
    tunes, captures = (options.get(name) == "True" for name in ("max_autotune", "triton.cudagraphs"))
    if tunes:
        return "max-autotune" if captures else "max-autotune-no-cudagraphs"
    return "reduce-overhead" if captures else None


def autocast_of(options: Options) -> str | None:
    found = re.search(r"'cuda', torch\.(\w+)", options.get("autocast") or options.get("autocast_state", ""))
    return found[1] if found else None


def precision_of(options: Options) -> str:
    return '"high"' if "'tf32'" in options.get("cuda_matmul_settings", "") else '"highest"'
