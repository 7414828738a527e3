"""The one store of what a GPU has found by timing. Each result serves a whole profile.

Three things ask: `@triton.autotune`, the autotuner of one of Inductor's kernels, and Inductor as it compiles
a graph. Released packs hold their keys, so no question may be spelt otherwise.
"""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from torchext.graphs.device_index import without_index
from torchext.keys.values import hash_of
from torchext.store import Store
from torchext.store.entry import TUNING, kind_for
from torchext.targets import Profile
from torchext.targets.installed import local_software

_DEVICE = re.compile(r"DeviceProperties\(type='hip', index=(\d+|None),[^)]*\bcc='(gfx[0-9a-f]+)'")
_REGISTERS = re.compile(r"(DeviceProperties\([^)]*\bregs_per_multiprocessor=)\d+")


class Question(NamedTuple):
    target: str
    key: str

    @classmethod
    def of_triton(cls, target: str, *parts: object) -> "Question":
        return cls(target, hashlib.sha256(ascii(parts).encode()).hexdigest())

    @classmethod
    def of_graph(cls, profile: Profile, *parts: object) -> "Question":
        software = local_software()
        return cls(profile.target, hash_of([parts, profile.identity, software.torch, software.triton]))

    @classmethod
    def of_kernel(cls, source: str, *parts: object) -> list["Question"]:
        """None unless it is for an AMD GPU. The first release's is last: it has the registers of its ROCm."""
        if not (device := _DEVICE.search(source)):
            return []
        texts = dict.fromkeys([on_any_device(source), _without_index(source)])
        return [cls(device[2], hash_of([text, *parts, local_software().torch])) for text in texts]

    @property
    def kind(self) -> str:
        return kind_for(TUNING, self.target)


class Timings:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, question: Question) -> Any:
        """None if no GPU has answered it."""
        with suppress(ValueError):
            return json.loads(self._store.get(question.kind, question.key) or b"null")
        return None

    def put(self, question: Question, result: object) -> None:
        self._store.cache.put(question.kind, question.key, json.dumps(result, sort_keys=True).encode())

    def leave_open(self, what: str) -> None:
        """For a build's report."""


def on_any_device(source: str) -> str:
    """A kernel's source, as it is for each device of its profile under each ROCm."""
    return _REGISTERS.sub(r"\g<1>65536", _without_index(source))


def _without_index(source: str) -> str:
    device = _DEVICE.search(source)
    return without_index(source, int(device[1])) if device and device[1] != "None" else source
