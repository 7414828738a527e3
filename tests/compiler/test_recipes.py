"""A slice built from another target's recipe equals a direct compile, or is not built."""

import subprocess
import sys
import types

import pytest
import triton
from triton import knobs
from triton.language.extra.hip import utils as hip_utils

from support import tools
from support.kernels import compile_for, load, machine_code, record, source, square
from torchext.building.session import BuildSession
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.ensuring import ensure
from torchext.compiler.options import backend_of, gpu_target
from torchext.compiler.recipe import Recipe
from torchext.compiler.slices import build_slice
from torchext.errors import BuildError, PackError
from torchext.store import Store
from torchext.store.entry import RECIPES
from torchext.targets import TARGETS

EMBEDDED = choose_codegen("triton")


def rebuilt(src, recorded_on, target, **options):
    """As @triton.jit does, this hands over options that are resolved for the recording GPU."""
    recipe = record(src, recorded_on, vars(backend_of(recorded_on).parse_options(options)))
    return machine_code(build_slice(Recipe.from_bytes(recipe.to_bytes()), target, EMBEDDED).code)


def test_the_front_end_runs_once_where_the_target_does_not_matter(monkeypatch):
    src, runs = source(), []
    make_ir = src.make_ir
    monkeypatch.setattr(src, "make_ir", lambda *args: runs.append(args) or make_ir(*args))
    assert (len(record(src, "gfx90a", {}).sources), len(runs)) == (len(TARGETS), 1)


def test_a_recipe_is_the_same_wherever_it_was_recorded():
    assert (
        len({record(source(square), target, {}).to_bytes() for target in ("gfx90a", "gfx942", "gfx1100")})
        == 1
    )


@pytest.mark.parametrize(("recorded_on", "target"), [("gfx90a", "gfx942"), ("gfx942", "gfx90a")])
def test_the_default_dot_precision_is_each_targets_own(recorded_on, target):
    src = source(square, BLOCK=32)
    assert rebuilt(src, recorded_on, target) == machine_code(compile_for(target, src).kernel)
    sources = record(src, recorded_on, {}).sources
    assert sources["gfx942"] != sources["gfx90a"]


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100"])
def test_target_info_and_the_thread_count_answer_for_the_target(tmp_path, monkeypatch, target):
    text = """
    from triton.language.extra import hip

    @triton.jit
    def kernel(x):
        family = 1000 * tl.target_info.is_hip_cdna3() + 2000 * tl.target_info.is_hip_cdna4()
        tl.store(x, hip.utils.num_threads() + family)
    """
    if not hasattr(hip_utils, "num_threads"):  # before Triton 3.8
        text = text.replace("hip.utils.num_threads() + ", "")
    src = source(load(tmp_path, text).kernel, "*i32")
    ours = rebuilt(src, "gfx90a", target)
    node = types.SimpleNamespace(get_current_target=lambda: gpu_target(target))
    monkeypatch.setattr(triton.runtime.driver, "_active", node)
    assert ours == machine_code(compile_for(target, src).kernel)


def test_a_refusal_belongs_to_the_targets_that_refuse(tmp_path):
    text = """
    @triton.jit
    def kernel(x):
        tl.static_assert(tl.target_info.is_hip_cdna3(), "MI300 only")
    """
    recipe = record(source(load(tmp_path, text).kernel), "gfx90a", {})
    assert list(recipe.sources) == ["gfx942"]
    assert recipe.rejections["gfx950"]["type"] == "CompileTimeAssertionFailure"
    assert "MI300 only" in recipe.rejections["gfx950"]["message"]


def test_a_kernel_that_asks_the_machine_is_left_out_for_other_targets(tmp_path):
    text = """
    @triton.constexpr_function
    def cores():
        import os
        return os.cpu_count()

    @triton.jit
    def kernel(x):
        tl.store(x, cores())
    """
    recipe = record(source(load(tmp_path, text).kernel), "gfx90a", {})
    result = ensure(recipe, ["gfx90a", "gfx942"], Store.open(), EMBEDDED)
    assert result.built == ("gfx90a",)
    assert "what cores imports" in str(result.failed["gfx942"])


def test_the_recorded_variables_apply_and_not_the_builders():
    src = source(BLOCK=1024)
    src.attrs = {(0,): [["tt.divisibility", 16], ["tt.pointer_range", 32]]}
    with knobs.amd.scope():
        knobs.amd.use_buffer_ops = False
        recipe, direct = record(src, "gfx90a", {}), compile_for("gfx942", src).kernel
    assert machine_code(build_slice(recipe, "gfx942", EMBEDDED).code) == machine_code(direct)
    assert machine_code(direct) != machine_code(compile_for("gfx942", src).kernel)


def test_no_path_reaches_a_recipe_or_a_code_object(tmp_path):
    text = "@triton.jit\ndef kernel(x, n):\n    tl.device_assert(tl.max(tl.arange(0, 64)) < n, 'too few')\n"
    recipes = [record(source(load(tmp_path / name, text).kernel), "gfx942", {"debug": True}) for name in "ab"]
    first, second = (build_slice(recipe, "gfx942", EMBEDDED).code for recipe in recipes)
    assert first == second
    assert not any(
        place.encode() in first + recipes[0].to_bytes() for place in (str(tmp_path), "site-packages")
    )


def test_gluon_kernels_are_rebuilt_too(tmp_path):
    text = """
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def kernel(x):
        i = gl.arange(0, 256, layout=gl.BlockedLayout([1], [64], [4], [0]))
        gl.store(x + i, gl.load(x + i) * 2)
    """
    from triton.experimental.gluon._runtime import GluonASTSource

    src = GluonASTSource(load(tmp_path, text).kernel, {"x": "*fp32"})
    assert rebuilt(src, "gfx90a", "gfx950") == machine_code(compile_for("gfx950", src).kernel)


def test_an_invalid_module_on_another_target_is_a_refusal_and_prints_nothing(tmp_path, capfd):
    text = """
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def kernel(x):
        gl.store(x + gl.arange(0, 256, layout=gl.BlockedLayout([1], [64], [4], [0])), 0)
    """
    from triton.experimental.gluon._runtime import GluonASTSource

    recipe = record(GluonASTSource(load(tmp_path, text).kernel, {"x": "*fp32"}), "gfx942", {})
    assert "threads per warp" in recipe.rejections["gfx1100"]["message"]
    assert str(tmp_path).encode() not in recipe.to_bytes()
    assert capfd.readouterr().err == ""


def test_a_recorded_kernel_that_a_target_cannot_compile_is_left_out_unless_it_is_asked_for(tmp_path):
    text = """
    @triton.jit
    def cdna_only(x):
        tl.store(x, tl.inline_asm_elementwise("v_mov_b64 $0, 1", "=v", [], tl.int64, True, 1))
    """
    recipe, store = record(source(load(tmp_path, text).cdna_only, "*i64"), "gfx942", {}), Store.open()
    ensure(recipe, ["gfx942"], store, EMBEDDED).raise_failures()
    pack = tmp_path / "out.pack"
    built = tools.document("build", store.cache.path, "--arch", "mi250,mi300x", "-o", pack)
    assert any("cdna_only is left out for gfx90a" in note for note in built["notes"])
    assert "gfx90a: 0 of 1 kernels" in tools.torchext("verify", pack).stdout
    with BuildSession(store, EMBEDDED) as session, pytest.raises(BuildError, match="built for gfx90a"):
        session.submit(recipe, ["gfx90a"])
        session.wait()


def test_a_target_that_a_recipe_does_not_list_is_built_once_it_is_recorded_there():
    store, recipe = Store.open(), record(source(), "gfx942", {})
    failed = ensure(recipe, ["gfx942", "gfx1102"], store, EMBEDDED).failed
    assert "front end was run for gfx1100, gfx1101" in str(failed["gfx1102"])
    for target in ("gfx1102", "gfx1103"):
        assert ensure(record(source(), target, {}), [target], store, choose_codegen()).built == (target,)
    assert {"gfx1102", "gfx1103"} < Recipe.from_bytes(store.get(RECIPES, recipe.key)).sources.keys()


@pytest.mark.parametrize("data", [b"", b"[]", b'{"format": 2}', b'{"format": 1, "identity": 3}'])
def test_an_unreadable_recipe_is_an_error(data):
    with pytest.raises(PackError, match="cannot be read"):
        Recipe.from_bytes(data)


def test_recipes_and_sessions_need_no_triton_in_their_process():
    check = "import sys, torchext.building.session; assert not {'torch', 'triton'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(("body", "covered"), [("C.a", True), ("C.a + tl.target_info.is_hip_cdna3()", False)])
def test_a_kernel_that_is_keyed_by_its_output_holds_where_that_is_the_same(tmp_path, body, covered):
    text = f"class T:\n    a = 2\n@triton.jit\ndef kernel(x, C: tl.constexpr):\n    tl.store(x, {body})"
    module = load(tmp_path, text)
    recipe = record(source(module.kernel, C=module.T()), "gfx90a", {})
    assert (recipe.covers("gfx950"), recipe.covers("gfx942")) == (True, covered)
