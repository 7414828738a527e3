import os
import shutil
import types

import numpy as np
import pytest
import triton
import triton.language as tl
from triton import knobs

from support.corpus import direct
from support.kernels import load, source
from torchext.compiler.fingerprint import Fingerprint
from torchext.compiler.options import backend_of
from torchext.compiler.request import KernelRequest, Unservable
from torchext.targets import TARGETS
from torchext.targets import installed as identity

KERNEL = """
import collections, types
import numpy as np

cfg = types.ModuleType("cfg")
cfg.SCALE = tl.constexpr(2.0)
OFFSET = tl.constexpr(1)
KIND = tl.float32
UNUSED = tl.constexpr(7)
v = object()
cfg.RANGE = np.iinfo(np.int16)
Limits = collections.namedtuple("Limits", "low high")
LIMITS = Limits(0, 9)

@triton.constexpr_function
def doubled(n):
    return 2 * n

@triton.jit
def callee(v, BIAS: tl.constexpr = 3):
    return v * cfg.SCALE + cfg.RANGE.max + BIAS

@triton.jit
def kernel(x):
    v = tl.load(x).to(KIND)
    tl.store(x, callee(v) + doubled(OFFSET) + LIMITS.high)
"""


def request(src=None, target="gfx942", **options):
    return KernelRequest(src or source(), target, options)


def key(*args, **options):
    return request(*args, **options).identity.key


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("constexpr(2.0)", "constexpr(3.0)"),
        ("constexpr(2.0)", "constexpr(2)"),
        ("constexpr(1)", "constexpr(True)"),
        ("tl.float32", "tl.float16"),
        ("Limits(0, 9)", "Limits(0, 8)"),
        ("low high", "high low"),
        ("np.int16", "np.int32"),
        ("2 * n", "3 * n"),
        ("= 3)", "= 4)"),
        ("v * cfg", "v / cfg"),
        ("@triton.jit\ndef callee", "@triton.jit(noinline=True)\ndef callee"),
    ],
)
def test_whatever_the_kernel_can_read_is_in_its_key(tmp_path, old, new):
    before, after = (
        load(tmp_path / name, text) for name, text in [("a", KERNEL), ("b", KERNEL.replace(old, new))]
    )
    assert not request(source(before.kernel)).opaque
    assert key(source(before.kernel)) != key(source(after.kernel))


def test_where_the_source_lies_and_what_it_ignores_are_not(tmp_path):
    moved = load(tmp_path / "elsewhere", "\n\n# a comment\n" + KERNEL.replace("(7)", "(8)"), name="renamed")
    assert key(source(load(tmp_path, KERNEL).kernel)) == key(source(moved.kernel))


def test_a_value_changed_at_run_time_changes_the_key(tmp_path):
    module = load(tmp_path, KERNEL)
    before = key(source(module.kernel))
    module.cfg.SCALE = tl.constexpr(3.0)
    assert key(source(module.kernel)) != before


def test_constants_are_told_apart_by_content_and_type(tmp_path):
    module = load(tmp_path, KERNEL + "@triton.jit\ndef takes(x, C: tl.constexpr):\n    pass\n")
    other = load(tmp_path / "other", KERNEL.replace("+ BIAS", "- BIAS"))
    values = [0, 0.0, -0.0, False, "0", None, (0,), module.callee, other.callee, types.SimpleNamespace]
    values += [
        tl.PropagateNan.ALL,
        tl.PropagateNan.NONE,
        *(tl.pointer_type(tl.int8, const=c) for c in (0, 1)),
    ]
    assert not any(request(source(module.takes, C=value)).opaque for value in values)
    assert len({key(source(module.takes, C=value)) for value in values}) == len(values)


def test_every_helper_of_inductors_can_be_described():
    from torch._inductor.runtime import triton_helpers

    helpers = [value for value in vars(triton_helpers).values() if isinstance(value, triton.JITFunction)]
    assert len({Fingerprint().describe(helper) for helper in helpers}) == len(set(map(id, helpers))) > 30


def test_the_corpus_is_keyed_without_the_front_end():
    assert [case.name for case in direct.cases() if request(case.src, **case.options).opaque] == []


def test_an_option_may_be_one_of_numpys_integers():
    assert key(num_warps=np.int64(8)) == key(num_warps=8)


def test_a_kernel_that_asks_the_machine_is_keyed_by_what_it_was_told(tmp_path, monkeypatch):
    text = """
    @triton.constexpr_function
    def units():
        import os
        return int(os.environ["UNITS"])

    @triton.jit
    def kernel(x):
        tl.store(x, units())
    """
    src, keys = source(load(tmp_path, text).kernel), []
    for units in ("304", "228", "304"):
        monkeypatch.setenv("UNITS", units)
        keys.append(key(src))
    assert keys[0] == keys[2] != keys[1]


def test_one_key_serves_every_target_even_with_resolved_options():
    resolved = {target: vars(backend_of(target).parse_options({"num_warps": 8})) for target in TARGETS}
    assert {key(target=target, **options) for target, options in resolved.items()} == {key(num_warps=8)}


def test_options_types_and_attributes_are_in_the_key():
    aligned = source()
    aligned.attrs = {(0,): [["tt.divisibility", 16]]}
    keys = [key(), key(num_warps=8), key(enable_fp_fusion=False), key(source(pointer="*fp16")), key(aligned)]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AMDGCN_SCALARIZE_PACKED_FOPS", "1"),
        ("AMDGCN_ANALYZE_SMALL_TENSOR_RANGE", "1"),
        ("AMDGCN_USE_BUFFER_OPS", "0"),
        ("TRITON_F32_DEFAULT", "ieee"),
        ("TRITON_DEFAULT_FP_FUSION", "0"),
    ],
)
def test_variables_that_change_the_code_are_in_the_key(monkeypatch, variable, value):
    before = key()
    monkeypatch.setenv(variable, value)
    assert key() != before


@pytest.mark.parametrize(
    "variable", ["AMDGCN_USE_BUFFER_OPS", "TRITON_LIBHIP_PATH", "DISABLE_PTXAS_OPT", "HOME"]
)
def test_variables_that_do_not_are_not(monkeypatch, variable):
    before = key()
    monkeypatch.setenv(variable, "1")
    assert key() == before


def test_a_knob_set_in_python_is_in_the_key():
    before = key()
    with knobs.amd.scope():
        knobs.amd.scalarize_packed_fops = True
        assert key() != before


def test_a_device_library_counts_by_its_contents(tmp_path):
    keys = []
    for name, contents in [("a", b"one"), ("b", b"one"), ("b", b"two")]:
        (tmp_path / name).write_bytes(contents)
        keys.append(key(extern_libs={"mine": str(tmp_path / name)}))
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("variable", ["TRITON_KERNEL_DUMP", "MLIR_ENABLE_DUMP", "TRITON_ALWAYS_COMPILE"])
def test_debugging_of_triton_is_left_to_triton(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(Unservable, match=variable):
        request()


def test_tritons_build_follows_its_files_and_not_its_place(tmp_path, monkeypatch):
    installed, build = identity.triton_root(), identity.triton_identity()
    copy = tmp_path / "triton"
    shutil.copytree(installed, copy, copy_function=os.symlink)  # with no RECORD, so every file is read
    monkeypatch.setattr(identity, "triton_root", lambda: copy)
    assert identity.triton_identity.__wrapped__() == build
    (copy / "backends/amd/lib/ocml.bc").unlink()
    (copy / "backends/amd/lib/ocml.bc").write_bytes(b"another library")
    assert identity.triton_identity.__wrapped__() != build
