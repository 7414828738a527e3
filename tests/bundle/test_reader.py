import contextlib
import struct
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.stock_kernels import packed, run_bundler, stock_bundle, stock_slice
from torchext.bundle import MAX_BYTES, Bundle, CodeObject, Launch, Slice
from torchext.compiler.toolchain import find_toolchain
from torchext.errors import BundleError

HOST = "host-x86_64-unknown-linux-gnu"
DEVICE = "hipv4-amdgcn-amd-amdhsa--"
REFUSAL = {"type": "CompilationError", "message": "no\n\tfp8 \N{SNOWMAN}"}


def tiny(*targets, code=b"code", **fields):
    slices = tuple(Slice(target, code, Launch("k", 4, 64, 128), "triton 3.8.0") for target in targets)
    return replace(Bundle("k", (("x", "*fp32"),), slices), **fields)


def with_host_entry(old, new):
    (name, host), *rest = tiny("gfx942").entries()
    assert old in host
    return packed([(name, host.replace(old, new)), *rest])


names = st.text(st.characters(codec="utf-8", exclude_characters="\t\n\0"), min_size=1, max_size=8)
sizes = st.integers(0, 2**32 - 1)
launches = st.builds(
    Launch,
    names,
    st.integers(1, 16),
    st.sampled_from([32, 64]),
    sizes,
    sizes,
    st.integers(1, 256),
    st.booleans(),
)
slices = st.builds(
    Slice,
    st.sampled_from(["gfx90a", "gfx942", "gfx942:xnack+", "gfx9-4-generic", "gfx1100"]),
    st.binary(max_size=16),
    launches,
    st.text(max_size=8),
    st.dictionaries(st.text(max_size=4), st.none() | st.integers() | st.text(max_size=4), max_size=2),
)
bundles = st.builds(
    Bundle,
    names,
    st.lists(st.tuples(names, names), max_size=3).map(tuple),
    st.lists(slices, max_size=4, unique_by=lambda item: item.target).map(tuple),
    st.sampled_from([{}, {"gfx950": REFUSAL}]),
)


@given(bundles, st.binary(max_size=40))
def test_what_is_written_is_read_back_whatever_follows_it(bundle, trailer):
    assert Bundle.from_bytes(bundle.to_bytes() + trailer) == bundle


def test_every_truncation_is_refused():
    data = packed(tiny("gfx90a", "gfx942").entries())
    for length in range(len(data)):
        with pytest.raises(BundleError):
            Bundle.from_bytes(data[:length])


def test_a_flipped_bit_gives_a_bundle_or_a_bundle_error():
    data, refused = packed(tiny("gfx942", rejections={"gfx950": REFUSAL}).entries()), 0
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            Bundle.from_bytes(flipped).select("gfx942")
        except BundleError:
            refused += 1
    assert refused > 4 * len(data)


def with_number(offset, value):
    data = bytearray(tiny("gfx942").to_bytes())
    struct.pack_into("<Q", data, offset, value)
    return data


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (b"\x7fELF" + bytes(100), "bare ELF"),
        (b"PK\3\4" + bytes(100), "not a clang offload bundle"),
        (b"CCOB\2\0\0\0", "CCOB version 2, compressed with zlib"),
        (with_number(24, 0), "no entries"),
        (with_number(24, 2**64 - 1), "entries, and the limit is 64"),
        (with_number(32, 2**64 - 1), "cut short"),
        (with_number(32, 8), "overlaps"),
        (with_number(40, 2**64 - 4096), "cut short"),  # the offset and the size add up to 0
        (with_number(40, 4097), "overlaps"),
        (with_number(48, 2**40), "the limit is 256"),
        (packed([(HOST, b""), (HOST, b"")]), "two host entries"),
        (
            packed([(DEVICE + "gfx942", b"a"), ("hip-amdgcn-amd-amdhsa--gfx942", b"b")]),
            "two entries for gfx942",
        ),
        (packed([("hip\x1b[2J", b"")]), "not printable"),
        (packed(tiny("gfx90a", "gfx942").entries()[:2]), "disagree about gfx942"),
        (packed([*tiny("gfx90a").entries(), (DEVICE + "gfx942", b"")]), "no launch values for gfx942"),
        (with_host_entry(b"torchext\t1", b"torchext\t2"), "has format 2, and this torchext reads format 1"),
        (with_host_entry(b"\t4\t64", b"\t0\t64"), "number of warps"),
        (with_host_entry(b"\t128", b"\t-128"), "LDS size"),
        (with_host_entry(b"\t128", b"\t4294967296"), "LDS size"),
        (with_host_entry(b"name\tk", b"name\t\xff"), "host entry is damaged"),
        (with_host_entry(b"notes\t", b"notes\t" + b"[" * 200_000), "host entry is damaged"),
        (with_host_entry(b'"triton 3.8.0"', b"7"), "host entry is damaged"),
        (
            with_host_entry(b'"rejections":{}', b'"rejections":{"gfx950":{"message":7}}'),
            "host entry is damaged",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bytes_are_refused_with_the_reason(data, words):
    with pytest.raises(BundleError, match=words):
        Bundle.from_bytes(data)


def test_a_bundle_past_the_size_limit_is_refused_before_it_is_read():
    with pytest.raises(BundleError, match=f"the limit is {MAX_BYTES}"):
        Bundle.from_bytes(bytes(MAX_BYTES + 1))


def test_lines_and_fields_of_a_later_release_are_skipped():
    assert Bundle.from_bytes(with_host_entry(b"\nnotes", b"\tmore\nnew\tline\nnotes")) == tiny("gfx942")


def test_another_tools_bundle_can_be_inspected_and_not_rewritten():
    code = stock_slice("gfx942").code
    spirv = "hip-spirv64-amd-amdhsa--amdgcnspirv"
    bundle = Bundle.from_bytes(packed([("hip-amdgcn-amd-amdhsa-gfx942", code), (spirv, b"\3\2#\7")]))
    assert (bundle.foreign, bundle.name, bundle.targets) == (True, "total", ("gfx942", spirv))
    assert bundle.select("gfx942:xnack-") == Slice("gfx942", code, Launch("total", 4, 64, 0), "unknown")
    with pytest.raises(BundleError, match="another tool"):
        bundle.to_bytes()


def test_an_entry_for_another_runtime_is_never_selected():
    assert Bundle.from_bytes(packed([("openmp-amdgcn-amd-amdhsa--gfx942", b"x")])).select("gfx942") is None


@pytest.mark.clang
def test_the_bundlers_compressed_output_is_refused_by_name(tmp_path):
    data = run_bundler(find_toolchain().bundler, tmp_path, stock_bundle("gfx942").entries(), "--compress")
    with pytest.raises(BundleError, match=r"(?s)compressed offload bundles.*CCOB version \d.*--unbundle"):
        Bundle.from_bytes(data)


def test_a_damaged_code_object_gives_a_code_object_or_a_bundle_error():
    item = stock_slice("gfx942")
    for length in range(0, len(item.code), 7):
        with pytest.raises(BundleError):
            CodeObject.parse(item.code[:length])
    for at in range(len(item.code)):
        damaged = item.code[:at] + bytes([item.code[at] ^ 0x81]) + item.code[at + 1 :]
        with contextlib.suppress(BundleError):
            assert CodeObject.parse(damaged).occupancy(item.launch) in (None, *range(17))


def test_merging_prefers_the_other_bundle_for_slices_and_rejections():
    old = tiny("gfx90a", "gfx942", "gfx950", code=b"old", rejections={"gfx908": REFUSAL, "gfx1100": REFUSAL})
    merged = old.merge(tiny("gfx908", "gfx942", code=b"new", rejections={"gfx950": REFUSAL}))
    assert {item.target: item.code for item in merged.slices} == {
        "gfx908": b"new",
        "gfx90a": b"old",
        "gfx942": b"new",
    }
    assert set(merged.rejections) == {"gfx950", "gfx1100"}


def test_merging_a_variant_replaces_that_variant_alone():
    merged = tiny("gfx942", "gfx942:xnack+", code=b"old").merge(tiny("gfx942:xnack+", code=b"new"))
    assert [item.code for item in merged.slices] == [b"old", b"new"]


def test_bundles_that_take_different_arguments_are_not_merged():
    with pytest.raises(BundleError, match="different arguments"):
        tiny("gfx90a").merge(tiny("gfx942", signature=(("x", "*fp16"),)))


def test_thinning_keeps_a_processors_variants_and_rejections():
    bundle = tiny("gfx90a", "gfx942:xnack+", rejections={"gfx950": REFUSAL, "gfx908": REFUSAL})
    assert bundle.only(iter(["gfx942", "gfx950"])) == tiny("gfx942:xnack+", rejections={"gfx950": REFUSAL})
