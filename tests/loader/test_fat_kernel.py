"""FatKernel, from the call down to what reaches HIP. The programs need no torch unless they say so."""

import pickle
import struct
import textwrap
from dataclasses import replace

import pytest

from support.fake_hip import MI250, MI300X, MI355X, MIXED, FakeNode, library
from support.stock_kernels import SCALARS, SIGNATURE, packed, scalars, stock_bundle, stock_slice
from torchext import FatKernel
from torchext.bundle import MAX_BYTES
from torchext.errors import BundleError, UsageError

PRELUDE = """
import os, sys, threading
import torchext
from support import fake_hip
from torchext.loader import fat_kernel, hip

hip.is_rocm_torch = fat_kernel.is_rocm_torch = lambda: False  # on a ROCm machine too: HIP's stand-in alone
kernel = torchext.FatKernel.load(sys.argv[1])

def attempt(grid, *arguments, **options):
    try:
        kernel[grid](*arguments, **options)
        print("launched", end="\\0")
    except torchext.TorchextError as error:
        print(f"{type(error).__name__}: {error}", end="\\0")
"""
NULL = bytes(8)


def run(node, bundle, program="attempt(1, 0, 0, 0)", **options):
    """What each `attempt` of the program printed."""
    path = node.directory / "kernel.hipfb"
    path.write_bytes(bundle if isinstance(bundle, bytes) else bundle.to_bytes())
    return node.run(PRELUDE + textwrap.dedent(program), path, **options).stdout.split("\0")[:-1]


def number(value, size=8):
    return value.to_bytes(size, "little", signed=value < 0)


def test_each_gpu_of_a_mixed_node_gets_its_own_slice_once_from_many_threads(tmp_path):
    node, bundle = FakeNode(tmp_path), stock_bundle("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100")
    program = """
        start = threading.Barrier(24)
        def work(device):
            fake_hip.set_device(device)
            stream = fake_hip.stream(device)
            start.wait()
            for _ in range(5):
                kernel[device + 1, 2](4096, None, -device, stream=stream)
        threads = [threading.Thread(target=work, args=(index % 8,)) for index in range(24)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """
    run(node, bundle, program)
    assert sorted(load.device for load in node.loads()) == list(range(8))
    streams = {call.device: call.stream for call in node.calls("hipStreamCreate")}
    assert len(node.launches()) == 24 * 5
    for launch in node.launches():
        expected = bundle.select(MIXED[launch.device].target_id)
        assert (launch.image, launch.lds) == (expected.code, expected.launch.lds)
        assert launch.block == (128 if expected.target == "gfx1100" else 256, 1, 1)
        assert (launch.grid, launch.stream) == ((launch.device + 1, 2, 1), streams[launch.device])
        assert launch.arguments == [number(4096), NULL, number(-launch.device, 4), NULL, NULL]


def test_a_launch_equals_that_of_tritons_own_launcher(tmp_path):
    node = FakeNode(tmp_path)
    program = """
        import math, torch
        from support.stock_kernels import SCALARS, compiled, scalars

        fake_hip.activate(device=7)
        tensor = torch.zeros(4, dtype=torch.double)
        for values in [
            (tensor, True, -128, -32768, -2**31, -2**63, 255, 2**64 - 1, 0.1, 1.9999, 1e-45, 0.1),
            (tensor[1:], False, 127, 32767, 2**31 - 1, 2**63 - 1, 0, 0, -65504, -math.inf, 3, math.nan),
        ]:
            compiled(scalars, SCALARS, "gfx942")[3, 2, 1](*values)
            kernel[3, 2](*values, stream=fake_hip.stream(7))
    """
    run(node, stock_bundle("gfx90a", "gfx942", function=scalars, signature=SCALARS), program)
    launches = [
        (it.device, it.image, it.grid, it.block, it.lds, it.stream, it.arguments) for it in node.launches()
    ]
    assert len(launches) == 4 and launches[0::2] == launches[1::2]
    assert launches[0][-1][-4:] == [struct.pack("<f", 1e-45), struct.pack("<d", 0.1), NULL, NULL]


def test_tensors_are_checked_and_torchs_current_stream_is_used(tmp_path):
    node = FakeNode(tmp_path, [MI300X, MI300X], strict=True)
    program = """
        import types, torch

        memory = hip.DeviceMemory(64)

        def on_gpu(index, dtype=torch.float32, offset=0, storage=64):
            return types.SimpleNamespace(
                data_ptr=lambda: memory.data_ptr() + offset,
                get_device=lambda: index,
                dtype=dtype,
                untyped_storage=lambda: types.SimpleNamespace(nbytes=lambda: storage),
            )

        fat_kernel.is_rocm_torch = lambda: True
        torch.accelerator.current_stream = lambda: types.SimpleNamespace(native_handle=77)
        for out in [
            on_gpu(0), torch.zeros(0), torch.zeros(4), torch.zeros(4, device="meta"), on_gpu(1),
            on_gpu(0, torch.half), on_gpu(0, offset=4), on_gpu(0, storage=2**31), "text",
        ]:
            attempt(1, out, on_gpu(0), 16)
        attempt(1, 0, 0, 17)
        attempt(1, 0, 0, -32, stream=types.SimpleNamespace(cuda_stream=88))
        assert fake_hip.hip().hipGetLastError() == 0
    """
    signature = (("out", "*fp32:16:2g"), ("x", "*kfp32"), ("count", "i32:16"))
    answers = run(node, replace(stock_bundle("gfx942"), signature=signature), program)
    expected = [
        "launched",
        "launched",
        "the argument out (*fp32:16:2g) of total is not in memory that a GPU can reach",
        "has no memory",
        "is on GPU 1, and the current one is GPU 0",
        "needs a tensor of torch.float32, and was given one of torch.float16",
        "is not a multiple of 16",
        "32-bit offsets",
        "was given a str",
        "count (i32:16) of total is not a multiple of 16",
        "launched",
    ]
    for answer, words in zip(answers, expected, strict=True):
        assert words in answer
    assert [launch.stream for launch in node.launches()] == [77, 77, 88]


def test_a_wrong_call_never_reaches_hip(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    calls = {
        "1, 0, 0": "total takes 3 arguments, and was given 2\n  total(out: *fp32, x: *fp32, count: i32)",
        "1, 0, 0, 0, 0": "was given 4",
        "1, 0, 0, 2**31": "count (i32) of total cannot hold 2147483648",
        "1, 0, 0, -2**31 - 1": "cannot hold -2147483649",
        "1, 0, 0, 2**70": "cannot hold",
        "1, 0, 0, 1.5": "needs an integer, and was given a float",
        "1, -1, 0, 0": "out (*fp32) of total cannot hold -1",
        "1, 0, 0, 0, stream='default'": "'default' is not a stream",
        "(), 0, 0, 0": "() is not a grid",
        "(1, 1, 1, 1), 0, 0, 0": "is not a grid",
        "-1, 0, 0, 0": "is not a grid",
        "1.0, 0, 0, 0": "is not a grid",
        "len, 0, 0, 0": "is not a grid",
        "2**24, 0, 0, 0": "the first axis ends at 16777215",
    }
    answers = run(
        node, stock_bundle("gfx942"), "".join(f"attempt({call})\n" for call in [*calls, "[4, 0], 0, 0, 0"])
    )
    for answer, words in zip(answers, calls.values(), strict=False):
        assert answer.startswith("UsageError") and words in answer
    assert answers[len(calls) :] == ["launched"]  # an empty grid is no error
    assert not node.calls("hipModuleLaunch")


def test_a_gpu_without_a_slice_gets_both_sides_named_and_the_others_carry_on(tmp_path):
    node = FakeNode(tmp_path, [MI300X, MI250])
    program = "attempt(1, 0, 0, 0); fake_hip.set_device(1); attempt(1, 0, 0, 0)"
    assert run(node, stock_bundle("gfx90a", "gfx942:xnack+"), program) == [
        "HipError: total has no code for GPU 0 (gfx942:sramecc+:xnack-)\n"
        "  gfx90a          another processor\n"
        "  gfx942:xnack+   needs xnack on\n"
        "  hint: build it with gfx942 among its architectures",
        "launched",
    ]
    assert [load.device for load in node.loads()] == [1]


def test_one_kernels_variant_hides_no_other_kernel(tmp_path):
    node, variants = FakeNode(tmp_path), stock_bundle("gfx942:xnack+", "gfx942:xnack-")
    FatKernel(stock_bundle("gfx942")).save(tmp_path / "bare.hipfb")
    program = f"""
        for device in (2, 3):
            fake_hip.set_device(device)
            kernel[1](0, 0, 0)
            torchext.FatKernel.load({str(tmp_path / "bare.hipfb")!r})[1](0, 0, 0)
    """
    run(node, variants, program)
    expected = [stock_slice(target).code for target in ("gfx942:xnack-", "gfx942", "gfx942:xnack+", "gfx942")]
    assert [launch.image for launch in node.launches()] == expected


def test_selection_follows_the_target_that_an_override_reports(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    run(node, stock_bundle("gfx90a", "gfx942"), env={"HSA_OVERRIDE_GFX_VERSION": "9.0.10"})
    assert [launch.image for launch in node.launches()] == [stock_slice("gfx90a").code]


def with_code(code):
    bundle = stock_bundle("gfx942")
    return replace(bundle, slices=(replace(bundle.slices[0], code=code),))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: with_code(stock_slice("gfx90a").code), "its code is for gfx90a"),
        (lambda: with_code(stock_slice("gfx942").code[:-64]), "section table is cut short"),
        (lambda: with_code(b"garbage"), "not an ELF file"),
        (lambda: stock_bundle("gfx942", symbol="other"), "no kernel named other"),
        (lambda: stock_bundle("gfx942", warps=8), "another workgroup"),
        (lambda: stock_bundle("gfx942", lds=65537), "needs 65537 bytes of LDS, and the GPU has 65536"),
        (
            lambda: replace(stock_bundle("gfx942"), signature=(*SIGNATURE[:2], ("n", "i64"))),
            "value of 4 bytes",
        ),
        (lambda: replace(stock_bundle("gfx942"), signature=(("d", "tensordesc"),)), "cannot pass d"),
        (lambda: packed(stock_bundle("gfx942").entries()[1:]), "bundled by another tool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_code_never_reaches_hip(tmp_path, make, words):
    node = FakeNode(tmp_path, [MI300X])
    [answer] = run(node, make())
    assert words in answer
    assert not node.calls("hipModule")


def test_hidden_arguments_follow_the_code_objects_metadata(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    one_hidden = replace(stock_bundle("gfx942"), signature=(*SIGNATURE, ("extra", "*i8")))
    assert run(node, one_hidden, "attempt(1, 0, 0, 0, 512)") == ["launched"]
    assert [launch.arguments[3:] for launch in node.launches()] == [[number(512), NULL]]

    pointers = (("out", "*fp32"), ("x", "*fp32"), ("count", "i32"), ("unknown", "*i8"))
    three_hidden = stock_bundle("gfx942", function=with_one_more_pointer(), signature=pointers)
    [answer] = run(node, replace(three_hidden, signature=SIGNATURE))
    assert "its code takes 3 pointers after those of its signature" in answer


def with_one_more_pointer():
    import triton

    @triton.jit
    def future(out, x, count, unknown):
        pass

    return future


def test_global_scratch_is_allocated_for_the_grid_and_freed(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    run(node, stock_bundle("gfx942", scratch=128, scratch_align=128), "kernel[3, 5](0, 0, 0)")
    [allocated], [launch], [freed] = node.calls("hipMalloc"), node.launches(), node.calls("hipFree")
    assert (allocated.size, freed.address) == (15 * 128, allocated.address)
    assert launch.arguments[3:] == [number(allocated.address), NULL]


def test_a_slice_uses_its_own_gpus_lds_and_kind_of_launch(tmp_path):
    node = FakeNode(tmp_path, [MI355X])
    run(node, stock_bundle("gfx950", lds=160 * 1024, cooperative=True))
    assert [(it.name, it.lds) for it in node.launches()] == [("hipModuleLaunchCooperativeKernel", 160 * 1024)]


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (
            "hipModuleLoadData",
            209,
            "(hipErrorNoBinaryForGpu)\n  gfx90a   another processor\n  gfx942   fits this GPU",
        ),
        ("hipModuleGetFunction", 500, "HIP cannot load total on GPU 0 (gfx942:sramecc+:xnack-)"),
        (
            "hipModuleLaunchKernel",
            719,
            "(hipErrorLaunchFailure)\n  slice gfx942, grid (1, 1, 1), 256 threads",
        ),
    ],
)
def test_hips_codes_become_errors_that_name_the_kernel_and_the_gpu(tmp_path, call, code, words):
    node = FakeNode(tmp_path, [MI300X], fail=(call, code))
    program = "attempt(1, 0, 0, 0); assert fake_hip.hip().hipGetLastError() == 0"
    [answer] = run(node, stock_bundle("gfx90a", "gfx942"), program)
    assert answer.startswith("HipError") and "total on GPU 0" in answer
    assert f"{call} returned {code}" in answer and words in answer


def test_other_threads_run_while_a_launch_is_inside_hip(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    program = """
        gate = fake_hip.hip().fakeHipGate
        gate(1)
        held = threading.Thread(target=kernel[1], args=(0, 0, 1))
        held.start()
        while gate(-1) != 2:
            pass
        kernel[1](0, 0, 2)
        gate(0)
        held.join()
    """
    run(node, stock_bundle("gfx942"), program, timeout=120)
    assert [launch.arguments[2][0] for launch in node.launches()] == [2, 1]


def test_modules_hold_no_descriptors_and_outlive_their_kernels(tmp_path):
    node = FakeNode(tmp_path, [MI300X])
    program = """
        import dataclasses, gc
        kernel[1](0, 0, 0)
        before = os.listdir("/proc/self/fd")
        for index in range(100):
            torchext.FatKernel(dataclasses.replace(kernel.bundle, name=f"k{index % 50}"))[1](0, 0, 0)
        gc.collect()
        assert os.listdir("/proc/self/fd") == before
    """
    run(node, stock_bundle("gfx942"), program)
    assert (len(node.launches()), len(node.loads()), node.calls("hipModuleUnload")) == (101, 51, [])


def test_the_runtime_that_the_process_has_loaded_is_the_one_used(tmp_path):
    node, copy = FakeNode(tmp_path, [MI300X]), tmp_path / "libamdhip64-1a2b3c.so.7"
    copy.write_bytes(library().read_bytes())
    program = f"import ctypes; ctypes.CDLL({str(copy)!r}); print(hip.runtime().path, end='\\0')"
    env = {"TORCHEXT_HIP_LIBRARY": None, "LD_LIBRARY_PATH": library().parent}
    assert run(node, stock_bundle("gfx942"), program, env=env) == [str(copy)]


@pytest.mark.parametrize(
    ("gpus", "chosen", "words"),
    [
        ([], None, "HIP finds no AMD GPU"),
        (
            MIXED,
            "/absent/libamdhip64.so",
            "cannot load the HIP runtime\n  /absent/libamdhip64.so: cannot open",
        ),
        (MIXED, "libm.so.6", "is not HIP 6 or newer"),
    ],
)
def test_a_machine_without_hip_or_a_gpu_is_unsupported(tmp_path, gpus, chosen, words):
    env = {"TORCHEXT_HIP_LIBRARY": chosen} if chosen else {}
    [answer] = run(FakeNode(tmp_path, gpus), stock_bundle("gfx942"), env=env)
    assert answer.startswith("UnsupportedError") and words in answer


def test_a_kernel_is_saved_loaded_and_pickled_without_a_gpu(tmp_path):
    kernel = FatKernel(stock_bundle("gfx942", "gfx90a"))
    (tmp_path / "link").symlink_to("k.hipfb")
    kernel.save(tmp_path / "link")
    loaded = pickle.loads(pickle.dumps(FatKernel.load(tmp_path / "k.hipfb")))
    assert loaded.bundle == kernel.bundle
    assert repr(loaded) == "<FatKernel total(out: *fp32, x: *fp32, count: i32) for gfx90a, gfx942>"


def test_a_file_that_cannot_be_read_or_written_is_named(tmp_path):
    (tmp_path / "empty").touch()
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    (tmp_path / "folder").mkdir()
    for name, error in [
        ("absent", UsageError),
        ("folder", UsageError),
        ("empty", BundleError),
        ("huge", BundleError),
    ]:
        with pytest.raises(error, match=name):
            FatKernel.load(tmp_path / name)
    for name in ("folder", "absent/k.hipfb"):
        with pytest.raises(UsageError, match=f"cannot write .*{name}"):
            FatKernel(stock_bundle("gfx942")).save(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "folder", "huge"]
