"""FlyDSL compiles in the process, and keys its own cache by content. Its entries go under those keys."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchext.builders import Active
from torchext.job import stats
from torchext.job.misses import Miss, Reason
from torchext.modules.request import Request
from torchext.patching import Patches, require

_thread = threading.local()


def patch(patches: Patches, module: Any, active: Active) -> None:
    backend = require(module, "get_backend")

    def request_of(manager: Any, cache_key: str) -> Request:
        name, _, source = manager.cache_dir.name.rpartition("_")
        texts = {"its code, or FlyDSL,": source, "an argument's type or constant": cache_key}
        return Request("FlyDSL", name, backend().target.arch, texts=texts)

    def from_the_store(original: Any) -> Any:
        def get(manager: Any, cache_key: str) -> Any:
            if (server := active()) is None:
                return original(manager, cache_key)
            found = None if server.ignores(manager.cache_dir) else original(manager, cache_key)
            if found is None and (data := server.find(request_of(manager, cache_key))):
                return pickle.loads(data)
            return found

        return get

    def into_the_store(original: Any) -> Any:
        @contextmanager
        def compile_lock(manager: Any, cache_key: str) -> Iterator[Any]:
            def keep(artifact: Any) -> None:
                if server := active():
                    server.keep(request_of(manager, cache_key), pickle.dumps(artifact), {})

            def write(artifact: Any) -> None:
                writer(artifact)
                keep(artifact)

            _thread.is_counted = True
            try:
                with stats.count_seconds("module"), original(manager, cache_key) as (found, writer):
                    if found is not None:
                        keep(found)
                    yield found, writer and write
            finally:
                _thread.is_counted = False

        return compile_lock

    def counting(original: Any) -> Any:
        def compile_module(*args: Any, **kwargs: Any) -> Any:
            if (server := active()) and not getattr(_thread, "is_counted", False):
                why = Reason.OTHER_OPTION, "FlyDSL's own cache is off, and its keys with it"
                server.count_miss(Miss("module", kwargs.get("func_name", "of FlyDSL"), *why), "FlyDSL", "GPU")
            return original(*args, **kwargs)

        return staticmethod(compile_module)

    patches.wrap(module.JitCacheManager, "get", from_the_store, needs=["cache_key"])
    patches.wrap(module.JitCacheManager, "compile_lock", into_the_store, needs=["cache_key"])
    patches.wrap(module.MlirCompiler, "compile", counting)
