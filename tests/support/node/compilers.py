"""What libraries find of a ROCm: a real hipcc on a build machine, and no compiler on a node."""

import os
import shutil
from pathlib import Path

import pytest

from support import fake_hip

_TOOLS = "sh bash env cat rm mkdir uname ldconfig openssl readlink dirname git".split()  # noqa: SIM905


def with_hipcc(node):
    """Programs are linked against the stand-in's HIP. The CUDA wheel has no c10_hip."""
    if not (real := os.environ.get("TORCHEXT_TEST_HIPCC")):
        pytest.skip("needs scripts/hipcc's DIRECTORY/usr in $TORCHEXT_TEST_HIPCC")
    rocm = _rocm(node)
    for path in (*Path(real).glob("bin/hip*"), Path(real, "include")):
        (rocm / path.relative_to(real)).symlink_to(path)
    (rocm / "llvm").symlink_to("/usr/lib/llvm-22")
    (rocm / "lib/libamdhip64.so").symlink_to(fake_hip.library())
    (rocm / "lib/libc10_hip.so").write_text("/* a linker script that adds nothing */")
    path = os.pathsep.join([str(rocm / "bin"), os.environ["PATH"]])
    node.environ |= {"ROCM_PATH": rocm, "PATH": path, "LIBRARY_PATH": rocm / "lib"}
    return node


def without_compilers(node):
    rocm = _rocm(node)
    for tool in filter(None, map(shutil.which, _TOOLS)):
        (rocm / "bin" / os.path.basename(tool)).symlink_to(tool)
    node.environ |= {"ROCM_PATH": rocm, "PATH": rocm / "bin"}
    return node


def _rocm(node):
    rocm = node.directory / "rocm"
    for name in ("bin", "lib", ".info"):
        (rocm / name).mkdir(parents=True)
    (rocm / ".info/version").write_text("7.2.4")
    node.environ |= {"HOME": node.directory, "TORCH_EXTENSIONS_DIR": node.directory / "extensions"}
    if gpu := node.environ["FAKE_HIP_DEVICES"].split():
        target = gpu[0].partition(":")[0]
        agent = f"Agent 1\n  Name: {target}\n  Device Type: GPU\n  Compute Unit: {gpu[1]}"
        for name, answer in {"rocminfo": agent, "rocm_agent_enumerator": target}.items():
            (rocm / "bin" / name).write_text(f"#!/bin/sh\necho '{answer}'\n")
            (rocm / "bin" / name).chmod(0o755)
    return rocm
