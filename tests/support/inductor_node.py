"""A virtual GPU made to act as a ROCm node: Inductor's own autotuner and static launcher run on it.

Only the static launcher's C++ is a double. It reads each code object from the file that it is given,
and records each launch. `on_node(scenario, ...)` runs a top-level function of a test module there.
"""

import functools
import importlib.util
import inspect
import os
import sys
import types
from pathlib import Path
from typing import NamedTuple

from support.virtual_jobs import run_on_gpus
from torchext.rehearsal import messages
from torchext.targets import parse_archs


class Launch(NamedTuple):
    kernel: str
    target: str
    loaded_on: int
    current_device: int
    stream: int
    tensors_on: set


launches = []


def on_node(scenario, *arguments, archs="mi300x", env=None):
    """The result of `scenario(*arguments)`; a list of them for a list of `archs`."""
    payload = (inspect.getfile(scenario), scenario.__name__, arguments)
    environment = {"TORCHEXT_CODEGEN": "triton", **(env or {})}
    results = run_on_gpus(
        parse_archs(archs), functools.partial(job, *payload), label=scenario.__name__, env=environment
    )
    return results if isinstance(archs, list) else results[0]


def job(file, name, arguments):
    become_a_node()
    return getattr(_load(Path(file).stem, file), name)(*arguments)


def _load(name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def stream_of(device):
    return 1000 + device


class _StaticLauncher:
    loaded = (None,)

    @classmethod
    def _load_kernel(cls, path, name, lds, device):
        from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

        from torchext.bundle import CodeObject

        code = CodeObject.parse(Path(path).read_bytes())
        cls.loaded += ((name, code.target, device),)
        handles = (len(cls.loaded) - 1,) * (2 if hasattr(StaticallyLaunchedCudaKernel, "close") else 1)
        return *handles, code.kernel(name).vgprs, 0

    @classmethod
    def _launch_kernel(cls, function, x, y, z, warps, lds, kinds, arguments, stream):
        import torch

        devices = {argument.device.index for argument in arguments if isinstance(argument, torch.Tensor)}
        launches.append(Launch(*cls.loaded[function], torch.cuda.current_device(), stream, devices))

    @staticmethod
    def _unload_kernel(module):
        pass


def become_a_node():
    import torch
    from torch._inductor.runtime import triton_heuristics as patched

    del os.environ[messages.ASSIGNMENT]  # a node's compile processes are no virtual GPUs

    # The virtual GPU has replaced these two, so they are taken from a second copy of their module.
    stock = _load(f"{patched.__name__}_stock", patched.__file__)

    def rebound(function):
        copy = types.FunctionType(function.__code__, vars(patched), function.__name__, function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    patched.CachingAutotuner.run = rebound(stock.CachingAutotuner.run)
    patched.CachingAutotuner._build_fast_launcher = lambda self, launcher: None
    static = rebound(stock.StaticTritonCompileResult.can_statically_launch)
    patched.StaticTritonCompileResult.can_statically_launch = staticmethod(static)
    torch._C._StaticCudaLauncher = _StaticLauncher
    torch._C._cuda_getCurrentRawStream = stream_of
    torch._inductor.config.strict_static_triton_launcher = True
