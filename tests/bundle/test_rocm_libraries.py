"""Checks against ROCm's own libraries, in child processes: they need their prefix's libstdc++."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.stock_kernels import stock_bundle

pytestmark = pytest.mark.rocm_libs

LOOK_UP = """
import ctypes as c, json, sys

class Found(c.Structure):
    _fields_ = [("isa", c.c_char_p), ("size", c.c_size_t), ("offset", c.c_uint64)]

comgr, answers = c.CDLL(sys.argv[1]), []
for path, device in json.load(sys.stdin):
    data, handle = open(path, "rb").read(), c.c_uint64()
    found = Found(f"amdgcn-amd-amdhsa--{device}".encode())
    assert comgr.amd_comgr_create_data(0x10, c.byref(handle)) == 0  # AMD_COMGR_DATA_KIND_FATBIN
    assert comgr.amd_comgr_set_data(handle, c.c_size_t(len(data)), data) == 0
    assert comgr.amd_comgr_lookup_code_object(handle, c.byref(found), c.c_size_t(1)) == 0
    answers.append(data[found.offset : found.offset + found.size].hex())
print(json.dumps(answers))
"""


def rocm(name):
    return str(Path(os.environ["TORCHEXT_TEST_ROCM"], "lib", name))


def python(*arguments, stdin=""):
    environ = {
        **os.environ,
        "LD_PRELOAD": rocm("libstdc++.so.6"),
        "TORCHEXT_HIP_LIBRARY": rocm("libamdhip64.so"),
    }
    environ["HIP_VISIBLE_DEVICES"] = environ["ROCR_VISIBLE_DEVICES"] = "-1"
    return subprocess.run(
        [sys.executable, *arguments], env=environ, input=stdin, capture_output=True, text=True
    )


def test_comgr_selects_the_same_slice(tmp_path):
    signs = [f":sramecc{sramecc}:xnack{xnack}" for sramecc in "+-" for xnack in "+-"]
    devices = [
        *(name + sign for name in ("gfx908", "gfx90a", "gfx942") for sign in signs),
        "gfx1100",
        "gfx1201",
    ]
    bundles = [
        stock_bundle("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"),
        stock_bundle("gfx90a:xnack+", "gfx90a:xnack-", "gfx942:sramecc+"),
        stock_bundle("gfx908:sramecc-:xnack+", "gfx942:sramecc+:xnack-", "gfx942:sramecc+:xnack+"),
    ]
    questions, ours = [], []
    for index, bundle in enumerate(bundles):
        (path := tmp_path / f"{index}.hipfb").write_bytes(bundle.to_bytes())
        questions += [(str(path), device) for device in devices]
        ours += [chosen.code.hex() if (chosen := bundle.select(device)) else "" for device in devices]
    done = python("-c", LOOK_UP, rocm("libamd_comgr.so"), stdin=json.dumps(questions))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ours
    assert sum(map(bool, ours)) == 19


def test_a_launch_on_real_hip_without_a_gpu_says_so(tmp_path):
    (tmp_path / "k.hipfb").write_bytes(stock_bundle("gfx942").to_bytes())
    done = python(
        "-c", f"import torchext; torchext.FatKernel.load({str(tmp_path / 'k.hipfb')!r})[1](0, 0, 0)"
    )
    assert done.returncode == 1
    assert (
        "UnsupportedError: HIP finds no AMD GPU\n  hipGetDevice returned 100 (hipErrorNoDevice)"
        in done.stderr
    )


def test_the_self_test_on_real_hip_without_a_gpu_exits_3():
    done = python("-m", "torchext", "doctor", "--run")
    assert (done.returncode, done.stdout) == (3, "")
    assert "there is no AMD GPU to test\n  HIP finds no device" in done.stderr
