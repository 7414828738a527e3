import os

VLLM_PLUGINS = None


def compile_factors():
    return {name: os.environ.get(name) for name in ("VLLM_ROCM_USE_AITER", "VLLM_LOG_STATS_INTERVAL")}
