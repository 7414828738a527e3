"""Makes a child a virtual GPU: installs the patch groups in order, and checks that each took effect."""

import gc
import importlib
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchext.errors import BuildError, Explained, UnsupportedError
from torchext.patching import SUPPORTED, Patches
from torchext.targets.installed import triton_root
from torchext.virtual import native
from torchext.virtual.failures import describe, explained_cause
from torchext.virtual.properties import DeviceProperties, was_read
from torchext.virtual.worker import Worker

# Each has install(patches) and check(profile). The first two come before Dynamo and Inductor are
# imported, since those read torch.version.hip and bind torch.cuda's functions when they load.
GROUPS = ("device", "hooks", "operators", "allocator", "attention", "driver", "launches")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # a compiler keeps most of what it makes


def prepare(first: Worker, names: str, preload: Sequence[str]) -> bool:
    """All that the workers share. False if something here may have settled on the first profile."""
    gc.disable()  # importing torch makes millions of objects and almost no garbage
    with _becoming(first, names), Patches() as patches:
        triton_root()  # says what to install if there is none
        for group in groups():
            group.install(patches)
        patches.keep()
        _warm_up(preload)
    gc.freeze()  # keeps the collector from copying every page into each fork
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    gc.enable()
    return not (was_read() or native.library().torchext_properties_were_read())


def work(worker: Worker, function: bytes) -> Any:
    """In a fork. The function's imports run only once this is the right GPU."""
    with _becoming(worker, worker.profile.name):
        check(worker)
    try:
        return pickle.loads(function)()
    except BaseException as error:
        message = f"{worker.label} failed on the virtual {worker.profile.name}"
        raise explained_cause(error) or BuildError(message, evidence=describe(error)) from None


def groups(names: Sequence[str] = GROUPS) -> Iterator[Any]:
    return (importlib.import_module(f"{__package__}.{name}") for name in names)


def check(worker: Worker) -> None:
    """Under torch's defaults, which a program may have changed by now. Its tensors count for no peak."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    Worker.current = Worker(worker.profile, worker.label, gpus=worker.gpus)
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.autocast("cuda", enabled=False),
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        Patches() as patches,
    ):
        patches.on_undo(partial(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled))
        torch._C._set_cudnn_enabled(True)
        for group in groups():
            group.check(worker.profile)
    Worker.current = worker


@contextmanager
def _becoming(worker: Worker, names: str) -> Iterator[None]:
    Worker.current, message = worker, f"cannot set up a virtual {names} for {worker.label}"
    try:
        # A warm Inductor or Triton cache would hide kernels from the job.
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = tempfile.mkdtemp()
        # c10 counts the devices once, perhaps at import.
        native.set_device(DeviceProperties.of(worker.profile))
        yield
    except Explained as error:
        raise UnsupportedError(message, evidence=[error.message, *error.evidence], hint=error.hint) from None
    except Exception as error:
        raise UnsupportedError(message, evidence=describe(error), hint=SUPPORTED) from None


def _warm_up(preload: Sequence[str]) -> None:
    """Import and hash once what every worker would otherwise import and hash for itself."""
    from torch._inductor import codecache, compile_fx  # noqa: F401
    from torch._inductor.runtime.triton_compat import triton_key

    codecache.torch_key()
    triton_key()
    for module in preload:
        importlib.import_module(module)
