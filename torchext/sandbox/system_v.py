"""System V's shared memory, semaphores and queues. A command's keys are its own, and so is what they name."""

import ctypes
import errno
from collections.abc import Sequence

_PRIVATE = _REMOVE = 0
_CREATE, _EXCLUSIVE = 0o1000, 0o2000
_libc = ctypes.CDLL(None, use_errno=True)


class Objects:
    def __init__(self) -> None:
        self._keys: dict[tuple[str, int], int] = {}  # of each object, by its kind and its ID

    def answer(self, call: str, arguments: Sequence[int]) -> int | None:
        """As `Watch` answers."""
        kind, first = call[:3], ctypes.c_int(arguments[0]).value
        if call.endswith("get"):
            return self._get(kind, first, *arguments[1 : 2 if kind == "msg" else 3])
        if (kind, first) not in self._keys:
            return -errno.EINVAL
        if call.endswith("ctl") and arguments[2 if kind == "sem" else 1] & 0xFF == _REMOVE:
            self._keys[kind, first] = _PRIVATE
        return None

    def _get(self, kind: str, key: int, *arguments: int) -> int:
        *size, flags = arguments
        for (other, number), known in self._keys.items():
            if key != _PRIVATE and (other, known) == (kind, key):
                return -errno.EEXIST if flags & _CREATE and flags & _EXCLUSIVE else number
        if key != _PRIVATE and not flags & _CREATE:
            return -errno.ENOENT
        if (number := _libc[f"{kind}get"](_PRIVATE, *map(ctypes.c_size_t, size), flags & 0xFFFF)) < 0:
            return -ctypes.get_errno()
        self._keys[kind, number] = key
        return int(number)

    def remove(self) -> None:
        for kind, number in list(self._keys):
            _libc[f"{kind}ctl"](number, 0, 0)
