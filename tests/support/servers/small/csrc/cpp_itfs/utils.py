"""AITER's way with templates, under its names."""

import ctypes
import os
import subprocess

from aiter.jit.core import AITER_ROOT_DIR, get_gfx

AITER_CORE_DIR = CK_DIR = AITER_ROOT_DIR
BUILD_DIR, GPU_ARCH = os.path.expanduser("~/.aiter/build"), get_gfx()


def compile_lib(src_file, folder, includes=None, sources=None, cxxflags=None):
    os.makedirs(f"{BUILD_DIR}/{folder}", exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{BUILD_DIR}/{folder}/lib.so"]
    subprocess.run(command, input=src_file, text=True, check=True)


def not_built(folder):
    return not os.path.exists(f"{BUILD_DIR}/{folder}/lib.so")


def run_lib(func_name, folder=None):
    return getattr(ctypes.CDLL(f"{BUILD_DIR}/{folder}/lib.so"), func_name)


def doubled(number):
    if not_built(folder := f"doubled_{number}"):
        compile_lib(f"int doubled() {{ return 2 * {number}; }}", folder)
    return run_lib("doubled", folder)()
