import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchext
from support.fake_hip import MI300X, MIXED, FakeNode, hip_headers, library
from support.stock_kernels import packed, stock_bundle
from torchext.loader import hip

PREFIX = Path(torchext.__file__).parent
LOADER = PREFIX / "lib/libtorchext.so"
EXAMPLE = Path(__file__).parents[2] / "examples/c"
BAD_ARGUMENT, BAD_BUNDLE = 1, 2


def build_example(directory, hip_library, archs):
    options = [
        f"-DCMAKE_PREFIX_PATH={PREFIX}",
        f"-DHIP_INCLUDE_DIR={hip_headers()}",
        f"-DHIP_LIBRARY={hip_library}",
    ]
    options.append("-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Werror")
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", directory, *options], check=True)
    subprocess.run(["cmake", "--build", directory], check=True)
    subprocess.run([sys.executable, EXAMPLE / "build_kernel.py", directory / "add.hipfb", archs], check=True)
    return [directory / "add", directory / "add.hipfb"]


def test_the_example_program_launches_on_each_gpu_with_no_python(tmp_path):
    command = build_example(tmp_path / "build", library(), "gfx90a,gfx942,gfx950")
    bundle = torchext.FatKernel.load(command[1]).bundle
    unset = {"TORCHEXT_HIP_LIBRARY": None, "TRITON_LIBHIP_PATH": None}

    node = FakeNode(tmp_path, MIXED[:5])
    done = node.run(command, env=unset, check=False)
    # The stand-in runs no machine code, and the program notices.
    assert (done.returncode, done.stdout.splitlines()[4]) == (
        1,
        "GPU 4 ran the gfx950 slice: 0 of 1000 sums are right",
    )
    assert [launch.image for launch in node.launches()] == [
        bundle.select(gpu.target_id).code for gpu in MIXED[:5]
    ]
    x, out = (call.address.to_bytes(8, "little") for call in node.calls("hipMalloc")[:2])
    assert node.launches()[0].arguments == [out, x, x, (1000).to_bytes(4, "little"), bytes(8), bytes(8)]
    assert len(node.calls("hipModuleUnload")) == 5

    done = FakeNode(tmp_path, MIXED[6:]).run(command, env=unset, check=False)
    assert done.stderr.startswith("error: add has no code for GPU 0 (gfx1100)\n  gfx90a   another processor")


@pytest.mark.hip_device
def test_the_example_program_gets_the_right_sums(tmp_path):
    archs = ",".join(device.profile.target for device in hip.devices())
    done = subprocess.run(build_example(tmp_path, hip.runtime().path, archs), capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("1000 of 1000")) == (0, len(hip.devices())), done.stderr


def test_the_libraries_link_neither_hip_nor_torch_nor_python():
    for path in (LOADER, PREFIX / "bundle/_shim.abi3.so"):
        linked = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
        names = [line.split()[0] for line in linked.splitlines()]
        assert "libc.so.6" in names
        assert not [name for name in names if any(word in name for word in ("hip", "torch", "python"))]


def test_a_bundle_is_opened_and_described_without_hip(tmp_path):
    api, kernel = ctypes.CDLL(LOADER), ctypes.c_void_p()
    for name in ("last_error", "kernel_name", "kernel_target", "kernel_argument_type"):
        getattr(api, f"torchext_{name}").restype = ctypes.c_char_p
    bundle = stock_bundle("gfx90a", "gfx942")

    def from_memory(data):
        return api.torchext_kernel_from_memory(data, ctypes.c_size_t(len(data)), ctypes.byref(kernel))

    def listed(function):
        return [function(kernel, ctypes.c_size_t(index)) for index in range(4)]

    assert from_memory(bundle.to_bytes()) == 0
    assert api.torchext_kernel_name(kernel) == b"total"
    assert listed(api.torchext_kernel_target) == [b"gfx90a", b"gfx942", None, None]
    assert listed(api.torchext_kernel_argument_type) == [b"*fp32", b"*fp32", b"i32", None]
    grid, nulls = (ctypes.c_uint32 * 3)(1, 1, 1), (ctypes.c_void_p * 3)()
    for arguments, count, words in [
        (nulls, 2, b"takes 3"),
        (None, 3, b"arguments is NULL"),
        (nulls, 3, b"out"),
    ]:
        assert (
            api.torchext_kernel_launch(kernel, grid, None, arguments, ctypes.c_size_t(count), None)
            == BAD_ARGUMENT
        )
        assert words in api.torchext_last_error()
    api.torchext_kernel_close(kernel)

    for data, words in [
        (bundle.to_bytes()[:-1], b"cut short"),
        (packed(bundle.entries()[1:]), b"another tool"),
    ]:
        assert (from_memory(data), kernel.value) == (BAD_BUNDLE, None)
        assert words in api.torchext_last_error()
    for path, words in [(tmp_path / "absent", b"No such file"), (tmp_path, b"Is a directory")]:
        assert api.torchext_kernel_open(os.fsencode(path), ctypes.byref(kernel)) == BAD_ARGUMENT
        assert words in api.torchext_last_error()
    assert api.torchext_kernel_load(None, None) == BAD_ARGUMENT


def test_the_caller_is_told_of_scratch_and_must_supply_it(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    (tmp_path / "k.hipfb").write_bytes(
        stock_bundle("gfx942", scratch=256, scratch_align=128, lds=16).to_bytes()
    )
    program = """
        import ctypes as c, sys
        api, kernel, value = c.CDLL(sys.argv[1]), c.c_void_p(), c.c_uint64()
        assert api.torchext_kernel_open(sys.argv[2].encode(), c.byref(kernel)) == 0
        described = (c.c_uint32 * 6)()
        assert api.torchext_kernel_load(kernel, described) == 0
        grid, arguments = (c.c_uint32 * 3)(1, 1, 1), (c.c_void_p * 3)(*[c.addressof(value)] * 3)
        statuses = [
            api.torchext_kernel_launch(kernel, grid, None, arguments, c.c_size_t(3), c.c_void_p(scratch))
            for scratch in (0, 64, 128)
        ]
        print(described[2:], statuses)
    """
    assert node.run(program, LOADER, tmp_path / "k.hipfb").stdout == "[256, 16, 256, 128] [1, 1, 0]\n"
    assert [launch.arguments[3][0] for launch in node.launches()] == [128]
