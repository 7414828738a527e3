"""AITER's ways to find, build and call a module, under its names. The modules are C, for the host."""

import ctypes
import functools
import importlib
import os
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import torch

AITER_ROOT_DIR = AITER_META_DIR = CK_3RDPARTY_DIR = str(Path(__file__).parents[2])
bd_dir = os.path.expanduser("~/.aiter/modules")


@functools.cache
def _rocminfo(label):
    return subprocess.check_output("rocminfo", text=True).partition(label)[2].split()[0]


get_gfx = functools.partial(_rocminfo, "Name:")
sys.modules["chip_info"] = types.SimpleNamespace(get_gfx=get_gfx, get_cu_num=lambda: int(_rocminfo("Unit:")))


def get_user_jit_dir():
    return os.environ.get("AITER_JIT_DIR") or os.path.dirname(__file__)


def get_module(md_name):
    return importlib.import_module(md_name if "AITER_JIT_DIR" in os.environ else f"{__package__}.{md_name}")


def _jit_compile(sources, output):
    flags = [
        "-shared",
        "-fPIC",
        f"-I{sysconfig.get_path('include')}",
        f"-DSTEP={os.getenv('AITER_STEP', 32)}",
    ]
    subprocess.run(["cc", *flags, *sources, "-o", output], check=True)


def build_module(md_name, srcs, blob_gen_cmd, extra_include, is_python_module, is_standalone):
    _jit_compile(srcs, f"{get_user_jit_dir()}/{md_name}.so")


def _build(name):
    build_module(name, [f"{AITER_ROOT_DIR}/csrc/{name}.c"], "", [], True, False)


def _ctypes_call(name):
    def caller(rows):
        return getattr(library, name)(rows)

    def load_and_call(*args):
        nonlocal library
        if not os.path.exists(path := f"{get_user_jit_dir()}/{name}.so"):
            _build(name)
        library = ctypes.CDLL(path)
        return caller(*args)

    library = None
    return load_and_call


def _pybind_call(name, *args):
    try:
        module = get_module(name)
    except ModuleNotFoundError:
        _build(name)
        module = get_module(name)
    return getattr(module, name)(*args)


def torch_compile_guard(gen_fake=None, calling_func_=None):
    return lambda native: native


def compile_ops(through_ctypes=False, gen_fake=None):
    def decorator(declared):
        name = declared.__name__
        native = _ctypes_call(name) if through_ctypes else functools.partial(_pybind_call, name)
        return torch_compile_guard(gen_fake=gen_fake, calling_func_=declared)(native)

    return decorator


def __getattr__(name):
    """The operators are defined after this module is."""
    if name != "norm":
        raise AttributeError(name)

    @compile_ops(gen_fake=torch.empty_like)
    def norm(x) -> torch.Tensor: ...

    return norm
