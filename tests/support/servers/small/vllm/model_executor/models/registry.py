from dataclasses import dataclass
from importlib import import_module

processes = []  # that vLLM would have started
own_cache = {}


@dataclass(frozen=True)
class _ModelInfo:
    architecture: str
    methods: tuple


@dataclass(frozen=True)
class _LazyRegisteredModel:
    module_name: str = "vllm.model_executor.models.llama"
    class_name: str = "Llama"

    def inspect_model_cls(self):
        def inspect():
            found = getattr(import_module(self.module_name), self.class_name)
            return _ModelInfo(found.__name__, getattr(found, "methods", ()))

        return own_cache.get(self) or _run_in_subprocess(inspect)


def _run_in_subprocess(fn):
    processes.append(fn)
    return fn()
