"""Processes that build slices. LLVM ends its process on an error, so a crash costs one slice and no more."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torchext.errors import BuildError
from torchext.processes import Child, first_lines, keep_tools_loaded

_T = TypeVar("_T")
_SECONDS_A_CALL = 3600
_ONE_CORE = {"MLIR_DISABLE_MULTITHREADING": "1", "OMP_NUM_THREADS": "1"}
_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=10000"}  # MLIR frees small objects in their thousands


class LocalPool:
    """For up to `count` threads. A process starts when a call finds none idle, so hits alone start none."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._lock = threading.Lock()
        self._idle: list[Child] = []
        self._busy: set[Child] = set()
        self._is_closed = False

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        with self._lock:
            if self._is_closed:
                raise BuildError("the build was stopped")
            is_new = not self._idle
            variables = _ONE_CORE if _MALLOC.keys() & os.environ.keys() else _ONE_CORE | _MALLOC
            self._busy.add(child := Child("Triton", _errors).start(variables) if is_new else self._idle.pop())
        try:
            if is_new:
                child.call(keep_tools_loaded, total=_SECONDS_A_CALL)
            return child.call(function, *arguments, total=_SECONDS_A_CALL)
        finally:
            with self._lock:
                self._busy.remove(child)
                if child.is_alive and not self._is_closed:
                    self._idle.append(child)
                else:
                    child.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for child in self._busy:
                child.kill()
            while self._idle:
                self._idle.pop().close()


def _errors(output: str) -> list[str]:
    return first_lines("\n".join(line for line in output.splitlines() if "error" in line.lower()) or output)
