import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

import torchext
from support import kernels, tools
from support.corpus.case import float_modes
from support.kernels import record
from torchext.bundle import Bundle
from torchext.compiler import lowering, slices
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.ensuring import ensure
from torchext.compiler.pool import LocalPool
from torchext.compiler.pressure import Pressure
from torchext.compiler.toolchain import find_toolchain
from torchext.errors import BuildError, UnsupportedError, UsageError
from torchext.processes import keep_tools_loaded, run_tool
from torchext.processes import tools as running
from torchext.processes.family import descendants, kill_all
from torchext.store import Store
from torchext.store.entry import KERNELS

EMBEDDED = choose_codegen("triton")


@pytest.fixture
def store():
    return Store.open()


@pytest.fixture(scope="module")
def recipe():
    return record(kernels.source(), "gfx90a", {})


def test_a_second_build_compiles_nothing_and_a_new_target_only_itself(recipe, store):
    first = ensure(recipe, ["gfx90a"], store, EMBEDDED)
    again = ensure(recipe, ["gfx90a"], store, EMBEDDED)
    more = ensure(recipe, ["gfx90a", "gfx942"], store, EMBEDDED)
    assert [each.built for each in (first, again, more)] == [("gfx90a",), (), ("gfx942",)]
    assert Bundle.from_bytes(store.get(KERNELS, recipe.key)) == more.bundle


def test_slices_built_together_equal_those_built_alone(recipe, tmp_path):
    targets = ["gfx1100", "gfx90a", "gfx950"]
    together = ensure(recipe, targets, Store.open(), choose_codegen()).bundle
    alone = [
        ensure(recipe, [t], Store.open(cache_dir=tmp_path / t), choose_codegen()).bundle for t in targets
    ]
    assert list(together.slices) == [bundle.slices[0] for bundle in alone]


def test_eight_processes_build_a_kernel_once(recipe, tmp_path):
    (tmp_path / "recipe").write_bytes(recipe.to_bytes())
    program = """if True:
        import hashlib, sys
        from torchext.compiler import ensuring, codegen, recipe
        from torchext.store import Store
        kernel = recipe.Recipe.from_bytes(open(sys.argv[1], "rb").read())
        print(flush=True), input()
        result = ensuring.ensure(kernel, ["gfx942"], Store.open(), codegen.choose_codegen("triton"))
        print(len(result.built), hashlib.sha256(result.bundle.to_bytes()).hexdigest())
    """
    command, pipes = (
        [sys.executable, "-c", program, tmp_path / "recipe"],
        {"stdin": -1, "stdout": -1, "bufsize": 0},
    )
    processes = [subprocess.Popen(command, **pipes) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    builds, digests = zip(*(process.communicate()[0].split() for process in processes), strict=True)
    assert (sum(map(int, builds)), len(set(digests))) == (1, 1)


@pytest.mark.clang
def test_a_named_generator_rebuilds_the_other_ones_slices(recipe, store):
    def build(name):
        result = ensure(recipe, ["gfx942"], store, choose_codegen(name))
        return len(result.built), result.bundle.slices[0].producer.split()[0]

    order = ["triton", "auto", "clang", "auto", "triton"]
    assert [*map(build, order)] == [(1, "triton"), (0, "triton"), (1, "clang"), (0, "clang"), (1, "triton")]


@pytest.mark.clang
def test_a_cached_slice_is_rebuilt_if_it_flushes_denormals_where_triton_does_not(store):
    recipe, clang = record(kernels.source(), "gfx942", {"allow_flush_denorm": True}), choose_codegen("clang")
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr(lowering, "flushes_denormals", lambda: True)
        [cached] = ensure(recipe, ["gfx942"], store, clang).bundle.slices
    stock = float_modes(kernels.compile_for("gfx942", allow_flush_denorm=True).kernel)
    first, again = (ensure(recipe, ["gfx942"], store, clang) for _ in range(2))
    assert (bool(first.built), again.built) == (float_modes(cached.code) != stock, ())
    assert float_modes(again.bundle.slices[0].code) == stock


@pytest.fixture
def broken(tmp_path, monkeypatch):
    def with_fault(name, **fault):
        clang = tools.faulty_toolchain(tmp_path / "bin", **fault)
        monkeypatch.setenv("TORCHEXT_CLANG", str(clang))
        codegen = choose_codegen(name)
        clang.with_name("broken").touch()
        return codegen

    return with_fault


OLD_CLANG = "echo 'error: unterminated attribute group' >&2; exit 1"


@pytest.mark.clang
def test_an_old_clang_is_an_error_with_both_versions_and_its_message(recipe, store, broken):
    result = ensure(recipe, ["gfx942"], store, broken("clang", clang=OLD_CLANG))
    wording = (
        r"(?s)scale could not be built for gfx942.*clang \d+.* of Triton \d.*unterminated attribute group"
    )
    with pytest.raises(BuildError, match=wording):
        result.raise_failures()
    assert store.cache.kinds() == []


@pytest.mark.clang
def test_under_auto_tritons_llvm_takes_over_and_says_why(recipe, store, broken):
    [built] = ensure(recipe, ["gfx942"], store, broken("auto", clang=OLD_CLANG)).bundle.slices
    assert built.producer.startswith("triton")
    assert "unterminated attribute group" in built.metadata["note"]


@pytest.mark.clang
def test_code_for_another_processor_is_not_stored(recipe, store, broken):
    wrong = f'exec "{find_toolchain().clang}" "$@" -mcpu=gfx90a'
    assert "its code is for gfx90a" in str(
        ensure(recipe, ["gfx942"], store, broken("clang", clang=wrong)).failed["gfx942"]
    )
    assert store.cache.kinds() == []


@pytest.mark.clang
@pytest.mark.parametrize(
    ("fault", "wording"), [("kill -SEGV $$", "killed by signal 11"), ("exit 0", "bundle")]
)
def test_a_bundler_that_crashes_or_writes_nothing_leaves_no_entry(recipe, store, broken, fault, wording):
    result = ensure(recipe, ["gfx942"], store, broken("auto", bundler=fault))
    assert wording in str(result.failed["gfx942"])
    assert store.cache.kinds() == []


@pytest.mark.clang
def test_under_auto_a_slice_that_spills_gives_way_to_one_that_does_not(recipe, monkeypatch):
    def measured(built):
        return Pressure(spilt=12 * built.producer.startswith("clang"), waves=4, limited_by_registers=True)

    monkeypatch.setattr(Pressure, "of", measured)
    built = slices.build_slice(recipe, "gfx942", choose_codegen("auto"))
    assert built.producer.startswith("triton")
    assert "spills 12 registers, against 0" in built.metadata["note"]


@pytest.mark.clang
def test_under_auto_a_target_that_the_toolchain_does_not_know_is_still_built(recipe, store, broken):
    refuse = 'case "$*" in *gfx950*) echo "error: invalid target ID" >&2; exit 1;; esac'
    result = ensure(recipe, ["gfx942", "gfx950"], store, broken("auto", clang=refuse, bundler=refuse))
    assert [each.producer.split()[0] for each in result.bundle.slices] == ["clang", "triton"]
    assert Bundle.from_bytes(store.get(KERNELS, recipe.key)) == result.bundle


@pytest.fixture
def loaded():
    """Calls a function in a thread that keeps its tools loaded. `processes` lists those."""
    before = descendants([os.getpid()])
    with ExitStack() as until, ThreadPoolExecutor(1, "", keep_tools_loaded, (until,)) as thread:

        def call(*arguments):
            return thread.submit(*arguments).result()

        call.processes = lambda: descendants([os.getpid()]) - before
        yield call
    assert not call.processes()


@pytest.mark.clang
def test_tools_that_stay_loaded_give_the_same_bytes_and_errors(recipe, loaded, monkeypatch):
    clang = choose_codegen("clang")

    def build():
        with pytest.raises(BuildError) as refusal:
            clang.toolchain.compile("nonsense", "gfx942")
        built = [slices.build_slice(recipe, target, clang) for target in ("gfx942", "gfx1100")]
        return str(refusal.value), clang.fuse(Bundle(recipe.name, recipe.signature, tuple(built)))

    expected = build()
    monkeypatch.setattr(running, "_started", None)
    assert (loaded(build), len(loaded.processes())) == (expected, 2)


@pytest.mark.clang
@pytest.mark.parametrize("fault", ["wrapped", "killed", "no library"])
def test_a_tool_that_cannot_stay_loaded_starts_as_usual(fault, loaded, tmp_path, monkeypatch):
    clang = find_toolchain().clang
    if fault == "wrapped":
        clang = str(tools.faulty_toolchain(tmp_path / "bin"))
    elif fault == "killed":
        loaded(run_tool, [clang, "--version"], b"", "clang")
        kill_all(loaded.processes)
    else:
        monkeypatch.setattr(running, "_FORKS", tmp_path / "absent.so")
    for word in (b"one", b"two"):
        assert loaded(run_tool, [clang, "-E", "-P", "-"], word, "clang").strip() == word
    assert not loaded.processes()


@pytest.mark.clang
def test_a_loaded_tool_that_hangs_is_ended(loaded, tmp_path):
    os.mkfifo(never := tmp_path / "never.c")
    with pytest.raises(BuildError, match="did not finish"):
        loaded(run_tool, [find_toolchain().clang, "-E", str(never)], b"", "clang", 0.3)
    assert not loaded.processes()


@pytest.mark.clang
def test_a_worker_keeps_clang_loaded():
    with closing(LocalPool(1)) as workers:
        workers.call(run_tool, [find_toolchain().clang, "--version"], b"", "clang")
        worker = workers.call(os.getpid)
        assert "clang" in " ".join(Path(f"/proc/{pid}/comm").read_text() for pid in descendants([worker]))


def test_without_clang_the_embedded_pair_is_the_default(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHEXT_CLANG", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    if find_toolchain():
        pytest.skip("ROCm's clang is found without PATH")
    assert choose_codegen().producer.startswith("triton")
    with pytest.raises(UnsupportedError, match="no working clang"):
        choose_codegen("clang")


@pytest.mark.clang
def test_rocms_clang_comes_before_one_on_the_path(monkeypatch, tmp_path):
    (tmp_path / "lib/llvm").mkdir(parents=True)
    clang = tools.faulty_toolchain(tmp_path / "lib/llvm/bin")
    monkeypatch.delenv("TORCHEXT_CLANG", raising=False)
    monkeypatch.setenv("ROCM_HOME", str(tmp_path))
    assert find_toolchain().clang == str(clang)


def test_a_recipe_of_another_triton_is_refused(recipe, store):
    foreign = replace(recipe, identity=replace(recipe.identity, triton="3.1.0 (0123)"))
    assert "recorded with Triton 3.1.0 (0123)" in str(
        ensure(foreign, ["gfx942"], store, EMBEDDED).failed["gfx942"]
    )


def test_a_worker_that_dies_costs_one_call():
    workers = LocalPool(1)
    try:
        with pytest.raises(BuildError, match="killed by signal 6"):
            workers.call(os.abort)
        assert workers.call(os.getpid) == workers.call(os.getpid) != os.getpid()
    finally:
        workers.close()


def test_compile_kernel_gives_a_fat_kernel_for_the_default_fleet():
    kernel = torchext.compile_kernel(kernels.scale, signature="*fp16:16, i32", constexprs={"BLOCK": 128})
    assert (kernel.name, kernel.targets) == ("scale", ("gfx90a", "gfx942"))
    assert kernel.signature == (("x", "*fp16:16"), ("n", "i32"))


def test_compile_kernel_fails_where_the_kernel_refuses():
    with pytest.raises(BuildError, match=r"(?s)scale could not be built for gfx90a.*the block is too large"):
        torchext.compile_kernel(kernels.scale, signature=["*fp16", "i32"], constexprs={"BLOCK": 2048})


@pytest.mark.parametrize(
    ("change", "wording"),
    [
        ({"fn": print}, "is not a @triton.jit function"),
        ({"constexprs": {}}, "constexprs lacks BLOCK"),
        ({"constexprs": {"BLOK": 64}}, "did you mean BLOCK"),
        ({"signature": "*fp32"}, "has 1 types, for the arguments x, n"),
        ({"signature": {"x": "*fp32"}}, "n has neither a type"),
        ({"signature": "*float, i32"}, "not one of Triton's"),
        ({"signature": "*fp32:8, i32"}, "not one of Triton's"),
        ({"options": {"num_warp": 2}}, "did you mean num_warps"),
        ({"options": {"num_warps": 3}}, "power of 2"),
        ({"archs": "gfx924"}, "did you mean gfx942"),
        ({"codegen": "gcc"}, "unknown code generator"),
    ],
)
def test_compile_kernel_names_a_mistake(change, wording):
    arguments = {"fn": kernels.scale, "signature": "*fp32, i32", "constexprs": {"BLOCK": 64}, **change}
    with pytest.raises(UsageError, match=wording):
        torchext.compile_kernel(**arguments)
