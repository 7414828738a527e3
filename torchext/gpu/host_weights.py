"""A large model that is made or loaded on the CPU takes no memory there either.

Pages that nothing has written are free, and read as zeros. So once a process has had its allowance,
the weights that it initializes, copies or converts are left blank. The virtual GPU would drop them anyway.
"""

import ctypes
import functools
import mmap
import os
import warnings
import weakref
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from torchext.gpu.stand_ins import untraced
from torchext.patching import Patches

_ALLOWANCE = 512 << 20  # a small model keeps its values, and leaves the CPU's generator as a node would
_LARGE = 1 << 20
_BLANK = "_torchext_blank"
_DRAWS = ("normal_", "uniform_")

_spent = 0
_files: list[range] = []  # the addresses of checkpoints that are mapped
_library: Any = None
_libc = ctypes.CDLL(None)


def _is_large(tensor: Any) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor.nbytes >= _LARGE  # type: ignore[no-any-return]


def _is_blank(tensor: Any) -> bool:
    return _is_large(tensor) and (
        hasattr(tensor.untyped_storage(), _BLANK) or any(tensor.data_ptr() in file for file in _files)
    )


def _overspends(size: int) -> bool:
    global _spent
    _spent += size
    if _spent > _ALLOWANCE:
        _watch_copies()
    return _spent > _ALLOWANCE


def blank(tensor: Any) -> bool:
    """Zeroes a large tensor by giving its pages back. False if it is none, or shares its storage."""
    storage = tensor.untyped_storage()
    if not (_is_large(tensor) and storage.resizable() and tensor.nbytes == storage.nbytes()):
        return False
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED):
        return False
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)
    if _overspends(tensor.nbytes):
        setattr(storage, _BLANK, True)
    return True


def _skip(name: str, when: Callable[..., bool]) -> None:
    """An operator that writes its first argument does nothing on the CPU `when` its arguments say so."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return args[0] if when(*args) else stock.call_boxed(keys, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        _library.m.impl(f"aten::{name}", torch._C.DispatchKey.CPU, untraced(kernel), False)


@functools.cache
def _watch_copies() -> None:
    """Not before it is needed, since it puts Python into every copy."""

    def is_idle(target: Any, source: Any, *_: Any) -> bool:
        is_part = _is_large(target) and target.nbytes < target.untyped_storage().nbytes()
        return _is_blank(source) and (is_part or blank(target))

    _skip("copy_", is_idle)


def _is_weight(tensor: Any, *_: Any) -> bool:
    is_parameter = _is_large(tensor) and tensor.requires_grad
    return _is_blank(tensor) or (is_parameter and _overspends(tensor.nbytes) and blank(tensor))


def _mapping(original: Any) -> Any:
    def from_file(*args: Any, **kwargs: Any) -> Any:
        storage = original(*args, **kwargs)
        if _overspends(storage.nbytes()):
            _files.append(addresses := range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
            weakref.finalize(storage, _files.remove, addresses)
        return storage

    return staticmethod(from_file)


def _loading(original: Any) -> Any:
    @functools.wraps(original)
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f) and os.path.getsize(f) > _ALLOWANCE:
            kwargs["mmap"] = True
        return original(f, *args, **kwargs)

    return load


def install(patches: Patches) -> None:
    global _library
    _library = torch.library.Library("aten", "IMPL")
    patches.on_undo(_library._destroy)
    for name in _DRAWS:
        _skip(name, _is_weight)
    patches.wrap(torch.UntypedStorage, "from_file", _mapping)
    patches.wrap(torch, "load", _loading)
