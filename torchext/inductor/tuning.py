"""The winners of Inductor's kernel autotuning, kept in the store in place of its `.best_config` files.

Those files are named after a source that holds the device index, so each rank would tune again, and
an old one would hide the other candidates from a recording.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchext.compiler.identity import local_builds
from torchext.inductor.device_index import without_index
from torchext.inductor.internals import private
from torchext.patching import Patches, require
from torchext.runtime import hook

_DEVICE = re.compile(r"DeviceProperties\(type='hip', index=(\d+|None),[^)]*\bcc='(gfx[0-9a-f]+)'")


@dataclass(frozen=True)
class Winner:
    """One kernel's place in the store, with the two methods of Inductor's local cache.

    It is made in a compile process and pickled to the parent, which tunes, so it holds no store.
    """

    kind: str
    key: str

    @classmethod
    def of(cls, source: str, candidates: str, tag: str) -> "Winner | None":
        """None unless the kernel is for an AMD GPU. Its source names the profile and the Triton build."""
        if not (device := _DEVICE.search(source)):
            return None
        neutral = source if device[1] == "None" else without_index(source, int(device[1]))
        key = hashlib.sha256(json.dumps([neutral, candidates, tag, local_builds().torch]).encode())
        return cls(f"tuning/{device[2]}", key.hexdigest())

    def get(self, _file: str) -> dict[str, Any] | None:
        server = hook.active()
        data = server.store.get(self.kind, self.key) if server else None
        try:
            config = json.loads(data or b"null")
        except ValueError:
            return None
        return config if isinstance(config, dict) else None

    def put(self, _file: str, config: dict[str, Any]) -> None:
        if server := hook.active():
            server.store.cache.put(self.kind, self.key, json.dumps(config, sort_keys=True).encode())


def attach(patches: Patches) -> None:
    caches = require(private("_inductor.runtime.autotune_cache"), "AutotuneCache")
    require(caches, "local_cache")
    compiler_config = private("compiler.config")

    def through_the_store(original: Any) -> Any:
        def create(inductor_meta: Any, filename: str, configs_hash: str, *args: Any, **kwargs: Any) -> Any:
            cache = original(inductor_meta, filename, configs_hash, *args, **kwargs)
            if cache is not None and cache.local_cache and Path(filename).is_file():
                source = Path(filename).read_text("utf-8")
                if winner := Winner.of(source, configs_hash, compiler_config.cache_key_tag):
                    cache.local_cache = (winner, cache.local_cache[1])
            return cache

        return staticmethod(create)

    patches.wrap(caches, "create", through_the_store, ["inductor_meta", "filename", "configs_hash"])
