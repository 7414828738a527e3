import logging
import os
import pickle
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import pytest
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.compiler import compile as imported_earlier
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.cache import FileCacheManager

import torchext
from support import kernels
from support.kernels import compile_for, load, record, source
from torchext import StrictMiss
from torchext.building.session import BuildSession
from torchext.bundle import CodeObject
from torchext.compiler import request
from torchext.compiler.checked_globals import note_globals
from torchext.compiler.options import backend_of, gpu_target
from torchext.job import journal
from torchext.lookup import compiled_kernel
from torchext.store import Cache, Store, write_pack
from torchext.store.entry import KERNELS
from torchext.store.provenance import COMMAND, Contribution
from torchext.targets import parse_archs, targets_of
from torchext.targets.installed import local_software


@pytest.fixture(autouse=True)
def _fresh_counts(monkeypatch):
    monkeypatch.setattr(journal, "_process", journal._ThisProcess())
    monkeypatch.setenv("TORCHEXT_CODEGEN", "triton")


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    directory, profiles = tmp_path_factory.mktemp("pack"), parse_archs("mi250,mi300x")
    with BuildSession(Store.open(cache_dir=directory / "cache"), "triton", jobs=1) as session:
        for src in (source(), source(BLOCK=2048)):
            session.submit(record(src, "gfx90a", {}), targets_of(profiles))
        session.submit(record(source(kernels.square, BLOCK=16), "gfx942", {"kpack": 2}), ["gfx950"])
        return session.finish(directory / "kernels.pack", profiles).output


def counts():
    stats = torchext.stats()
    return stats.hits, stats.builds, dict(stats.misses)


def test_a_hit_is_the_targets_own_slice_and_writes_nothing_of_ours(pack):
    with torchext.enable([pack], strict=True):
        served = [compile_for(target) for target in ("gfx90a", "gfx942")]
    assert [CodeObject.parse(kernel.kernel).target for kernel in served] == ["gfx90a", "gfx942"]
    assert counts() == (2, 0, {})
    assert not os.path.exists(os.environ["TORCHEXT_CACHE_DIR"])


def test_a_name_imported_before_the_hook_is_served_until_it_is_undone(pack):
    before = dict(os.environ)
    with torchext.enable(pack):
        imported_earlier(source(), gpu_target("gfx942"))
    imported_earlier(source(), gpu_target("gfx942"))
    assert counts() == (1, 0, {})
    assert {name for name in os.environ if os.environ[name] != before.get(name) and name[0] != "_"} == set()


def test_hooks_nest(pack):
    with torchext.enable(pack, strict=True):
        with torchext.enable([], strict=False):
            compile_for("gfx908")
        with pytest.raises(StrictMiss):
            compile_for("gfx1100")


def test_hooks_that_end_out_of_order_leave_nothing_behind(pack):
    first, second = torchext.enable(pack), torchext.enable([], strict=True)
    first.disable()
    assert os.environ["TORCHEXT_STRICT"] == "1"
    second.disable()
    assert not {"TORCHEXT_ENABLE", "TORCHEXT_PACKS", "TORCHEXT_STRICT"} & os.environ.keys()


def test_other_vendors_targets_are_left_alone():
    with torchext.enable(strict=True):
        kernel = triton.compile(source(), target=GPUTarget("cuda", 80, 32))
    assert ("cubin" in kernel.asm, counts()) == (True, (0, 0, {}))


def test_a_miss_builds_this_gpus_slice_and_then_hits(pack):
    with torchext.enable(pack):
        first, second = compile_for("gfx950"), compile_for("gfx950")
    assert first.kernel == second.kernel
    assert counts() == (1, 1, {"no such target": 1})
    assert Cache(os.environ["TORCHEXT_CACHE_DIR"]).kinds() == ["kernels", "recipes"]


@pytest.mark.parametrize(
    ("ask", "wording"),
    [
        (lambda: compile_for("gfx950"), "no such target.*this GPU is gfx950, .* built for gfx90a, gfx942"),
        (
            lambda: compile_for("gfx942", num_warps=8),
            "other option.*num_warps is 8 here, and was the default",
        ),
        (lambda: compile_for("gfx942", source(pointer="*fp16")), r"other specialisation.*x is \*fp16 here"),
        (lambda: compile_for("gfx942", source(BLOCK=32)), "other specialisation.*BLOCK is 32 here"),
    ],
)
def test_a_strict_miss_says_what_differs(pack, ask, wording):
    with torchext.enable(pack, strict=True), pytest.raises(StrictMiss, match=f"(?s){wording}.*hint"):
        ask()


def test_misses_of_other_code_variables_and_builds_are_told_apart(pack, tmp_path, monkeypatch):
    text = "@triton.jit\ndef scale(x):\n    pass\n@triton.jit\ndef unknown(x):\n    pass\n"
    module = kernels.load(tmp_path, text)

    def reason(src):
        with pytest.raises(StrictMiss):
            compile_for("gfx942", src)
        return str(torchext.stats().details[-1])

    with torchext.enable(pack, strict=True):
        assert "other source" in reason(source(module.scale))
        assert "never seen" in reason(source(module.unknown))
        with monkeypatch.context() as patch:
            patch.setenv("AMDGCN_USE_BUFFER_ATOMICS", "0")
            assert "other option (AMDGCN_USE_BUFFER_ATOMICS is False here" in reason(source())
            patch.setenv("TRITON_ALWAYS_COMPILE", "1")
            assert "left to Triton (TRITON_ALWAYS_COMPILE is set)" in reason(source())
        monkeypatch.setattr(request, "triton_identity", lambda: "3.1.0 (0123)")
        assert "other Triton build (3.1.0 (0123) here" in reason(source())


def test_a_damaged_entry_is_a_counted_miss_and_is_mended():
    with torchext.enable():
        expected = compile_for("gfx942")
        Cache(os.environ["TORCHEXT_CACHE_DIR"]).main.file(KERNELS, expected.recipe().key).write_bytes(b"")
        assert compile_for("gfx942").kernel == compile_for("gfx942").kernel == expected.kernel
    assert counts() == (1, 2, {"never seen": 1, "damaged": 1})


def for_inductor(target):
    caller = {"__name__": "torch._inductor.runtime.triton_heuristics"}
    return eval("compile_for(target)", caller, {"compile_for": compile_for, "target": target})


def test_the_file_in_tritons_directory_is_checked_at_each_of_inductors_hits(pack):
    with torchext.enable(pack):
        [path] = map(Path, for_inductor("gfx942").metadata_group.values())
        path.write_bytes(path.read_bytes() + b"\0")
        assert for_inductor("gfx942").kernel == path.read_bytes()


def test_the_file_is_written_only_for_inductor_or_when_it_is_asked_for(pack):
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    with torchext.enable(pack):
        kernel = compile_for("gfx942")
        assert not [*cache.rglob("*.hsaco")]
        for_inductor("gfx90a")
        [inductors] = cache.rglob("*.hsaco")
    assert CodeObject.parse(inductors.read_bytes()).target == "gfx90a"
    assert Path(kernel.metadata_group["scale.hsaco"]).read_bytes() == kernel.kernel


GLOBALS = """
import sys
from triton.language import constexpr, load
from triton.language.extra import libdevice
SIZE, own, plain = tl.constexpr(4), sys.modules[__name__], lambda: 0
@triton.jit
def pure(x):
    return x
@triton.jit
def sized(x):
    return x + SIZE
@triton.jit
def kernel({}):
    {}
"""


@pytest.mark.parametrize(
    ("parameters", "body", "is_hashed"),
    [
        ("x, N: tl.constexpr", "y = tl.math.exp(load(x)) + libdevice.sin(own.pure(N)) + pure(x)", False),
        ("x, SIZE", "x + SIZE", False),
        ("x", "x + SIZE", True),
        ("x", "SIZE = SIZE.value + 1", True),
        ("x", "sized(x)", True),
        ("x", "own.sized(x)", True),
        ("x, N: constexpr", "pass", True),
        ("x, *, SIZE", "x + SIZE", True),
        ("x", "plain()", True),
        ("x", "own.plain()", True),
        ("x", "a = b = x", True),
    ],
)
def test_globals_are_noted_or_refused_as_by_tritons_hash(tmp_path, parameters, body, is_hashed):
    def outcome(note):
        kernel = load(tmp_path, GLOBALS.format(parameters, body)).kernel
        try:
            note(source(kernel))
        except (RuntimeError, TypeError) as error:
            return type(error), True
        return [name for name, _ in kernel.used_global_vals], bool(kernel.hash)

    assert outcome(note_globals) == (outcome(lambda src: src.hash())[0], is_hashed)


def test_a_hit_leaves_a_launch_its_check_of_globals(tmp_path):
    for _ in range(2):
        kernel = load(tmp_path, GLOBALS.format("x", "tl.store(x, SIZE)")).kernel
        with torchext.enable():
            compile_for("gfx942", source(kernel))
    assert (torchext.stats().hits, [name for name, _ in kernel.used_global_vals]) == (1, ["SIZE"])


def test_the_file_has_the_whole_name_that_inductor_looks_for(tmp_path):
    name = "k" * 200
    kernel = getattr(kernels.load(tmp_path, f"@triton.jit\ndef {name}(x):\n    pass\n"), name)
    with torchext.enable():
        [path] = compile_for("gfx942", source(kernel)).metadata_group.values()
    assert Path(path).name == f"{name}.hsaco"


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hit_survives_an_unwritable_triton_cache(pack, tmp_path, monkeypatch, wrapped):
    if wrapped:
        monkeypatch.setattr(CompiledKernel, "__init__", partialmethod(CompiledKernel.__init__))
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    with torchext.enable(pack, strict=True):
        assert CodeObject.parse(compile_for("gfx942").kernel).target == "gfx942"


def test_a_failed_static_assert_is_served_as_itself(pack):
    with torchext.enable(pack, strict=True), pytest.raises(CompileTimeAssertionFailure, match="too large"):
        compile_for("gfx942", source(BLOCK=2048))
    assert counts() == (1, 0, {})


def test_an_option_that_the_target_overrides_still_hits(pack):
    with pytest.warns(UserWarning, match="kpack"):
        resolved = vars(backend_of("gfx950").parse_options({"kpack": 2}))
    with torchext.enable(pack, strict=True):
        assert compile_for("gfx950", source(kernels.square, BLOCK=16), **resolved).metadata.kpack == 1


def test_earlier_stages_are_there_on_demand_even_after_pickling(pack):
    with torchext.enable(pack):
        stages = pickle.loads(pickle.dumps(compile_for("gfx942").asm))
        assert "define amdgpu_kernel void @scale" in stages.get("llir")
        assert ("hip:gfx942" in stages["ttgir"], stages.get("ptx")) == (True, None)


def test_other_tools_listeners_and_cache_managers_keep_working(pack):
    heard, stored = [], []

    class Manager(FileCacheManager):
        def put(self, data, filename, binary=True):
            stored.append(filename)
            return super().put(data, filename, binary)

    with knobs.compilation.scope(), knobs.cache.scope(), torchext.enable(pack):
        knobs.compilation.listener = lambda **event: heard.append(
            (event["metadata"]["name"], event["cache_hit"])
        )
        knobs.cache.manager_class = Manager
        compile_for("gfx942")
    assert (heard, stored) == ([("scale", True)], ["scale.hsaco"])


def test_a_pack_of_another_torch_draws_one_warning_naming_both(tmp_path, caplog):
    write_pack(tmp_path / "old.pack", [], software=replace(local_software(), torch="2.1.0"), profiles=[])
    with caplog.at_level(logging.WARNING, "torchext"):
        for _ in range(2):
            torchext.enable(tmp_path / "old.pack").disable()
    [warning] = caplog.messages
    assert f"torch 2.1.0, and this node has {local_software().torch}" in warning


@pytest.mark.parametrize(("command", "warnings"), [("python train.py", 0), ("python eval.py", 1)])
def test_an_upgrades_old_pack_draws_no_warning_if_the_new_has_its_sources(
    command, warnings, tmp_path, caplog
):
    for name, built, software in [
        ("old", "python train.py", replace(local_software(), torch="2.1.0")),
        ("new", command, local_software()),
    ]:
        made = [Contribution(COMMAND, built, profile=parse_archs("mi300x")[0].identity)]
        write_pack(tmp_path / name, [], software=software, profiles=["mi300x"], contributions=made)
    with caplog.at_level(logging.WARNING, "torchext"):
        torchext.enable([tmp_path / "old", tmp_path / "new"]).disable()
    assert len(caplog.messages) == warnings


def test_a_hit_skips_tritons_constructor_unless_it_sets_something_unknown(pack, monkeypatch):
    with torchext.enable(pack, strict=True):
        quick = compile_for("gfx942")
        monkeypatch.setattr(compiled_kernel, "_FILLED", compiled_kernel._FILLED - {"asm"})
        monkeypatch.setattr(compiled_kernel, "kernel_fields", compiled_kernel.kernel_fields.__wrapped__)
        constructed = compile_for("gfx942")
    assert [list(each.metadata_group) for each in (quick, constructed)] == [
        ["scale.hsaco"],
        ["scale.hsaco", "scale.json"],
    ]
    assert list(vars(quick)) == list(vars(constructed))
    assert (quick.kernel, quick.packed_metadata) == (constructed.kernel, constructed.packed_metadata)
    assert constructed.recipe() == quick.recipe()


def test_a_callers_mistake_is_not_blamed_on_triton(caplog):
    with torchext.enable(), pytest.raises(TypeError):
        compile_for("gfx942", num_warps="four")
    assert (counts(), caplog.messages) == ((0, 0, {}), [])


def test_a_miss_is_not_blamed_on_what_the_same_job_has_built_and_is_told_once_a_kernel():
    before = torchext.stats().misses.get("never seen", 0)
    with torchext.enable():
        for block in (32, 64, 128):
            compile_for("gfx942", source(BLOCK=block))
    assert torchext.stats().misses["never seen"] == before + 3
    misses = [
        ("kernel", "k", "other option", "a"),
        ("kernel", "k", "other option", "b"),
        ("graph", "g", "never seen", ""),
    ]
    assert str(torchext.stats().of(("miss", *miss) for miss in misses)).splitlines()[1:] == [
        "  graph g: never seen",
        "  kernel k: other option (a), and 1 more of its configs",
    ]


def test_a_constexpr_that_keeps_changing_gets_one_warning_and_a_block_gets_none(tmp_path, caplog):
    text = "@triton.jit\ndef fill(x, N: tl.constexpr, B: tl.constexpr):\n    tl.store(x, N + B)"
    kernel = load(tmp_path, text).fill
    with torchext.enable():
        for step in range(8):
            compile_for("gfx942", source(kernel, N=101 + step, B=2**step))
    [warning] = [record.getMessage() for record in caplog.records if "constexpr" in record.getMessage()]
    assert "fill is compiled again for each value of its constexpr N" in warning
