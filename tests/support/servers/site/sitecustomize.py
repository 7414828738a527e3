"""Makes PyPI's vLLM, which is a CUDA build, pass for a ROCm build. See `cuda_wheel`."""

import ctypes
import importlib.util
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock


class Finder:
    """The wheel's libraries want more of NVIDIA's symbols than the stand-in has, and call none of them."""

    def find_spec(self, name, path, target=None):
        if name == "vllm" and "sglang" in sys.modules:
            raise ModuleNotFoundError("SGLang would borrow the operators of an older vLLM")
        if name == "vllm":  # it would load libtorch_cpu first, whose symbols the stand-in replaces
            torch = Path(importlib.util.find_spec("torch").origin).parent
            ctypes.CDLL(torch / "lib/libcuda.so.1", ctypes.RTLD_GLOBAL)
        if name in ("vllm._C", "vllm._rocm_C"):
            return importlib.util.spec_from_loader(name, self)
        if name == "sgl_kernel" or (name.startswith("vllm._") and name.endswith("libtorch")):
            sys.setdlopenflags(os.RTLD_LAZY)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        importlib.import_module("support.servers.cuda_wheel")


sys.meta_path.insert(0, Finder())
if os.environ.get("FAKE_HIP_DEVICES"):
    from torchext._imports import when_imported

    for theirs, ours in {
        "torch": "loopback",
        "vllm.v1.worker.gpu_worker": "vllm_on_node",
        "sglang.srt.model_executor.model_runner": "sglang_on_node",
    }.items():
        when_imported(theirs, partial(importlib.import_module, f"support.servers.{ours}"))


class Aiter:
    """On ROCm, SGLang imports AITER even where it is switched off."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "aiter" and "sglang" in sys.modules:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def missing(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.Mock(name=name, side_effect=AssertionError(f"{module.__name__}.{name} was called"))

        module.__getattr__ = missing


sys.meta_path.append(Aiter())
