"""What the hook serves for a kernel, after one that differs in one place, is what stock Triton compiles."""

import itertools

import pytest
import triton
from triton.compiler import ASTSource

import torchext
from support import pairs
from support.kernels import compile_for, load, machine_code
from support.tools import EXTENDED
from torchext.compiler.request import KernelRequest

KERNEL = "@triton.jit\ndef kernel(x, C: tl.constexpr):\n    {}\n"
JIT = "@triton.jit\ndef {}():\n    return {}\n"
# A module with @@ in it, and what stands there in each of the two.
PAIRS = {
    "fields of an aggregate": (
        "@aggregate\nclass P:\n    @@\n    @triton.constexpr_function\n    def __init__(s, *values):\n"
        "        for name, value in zip(P.__annotations__, values): setattr(s, name, value)\n"
        + KERNEL.format("p = P(tl.load(x), tl.load(x + 1)); tl.store(x, p.a - p.b)"),
        "a: tl.tensor; b: tl.tensor",
        "b: tl.tensor; a: tl.tensor",
    ),
    "base of an enum": (
        "C = enum.@@('E', 'A').A\n" + KERNEL.format("tl.store(x, C == 1)"),
        "Enum",
        "IntEnum",
    ),
    "a twin of an enum": (
        "E, F = enum.Enum('E', 'A'), enum.Enum('E', 'A'); C = @@.A; A = tl.constexpr(E.A)\n"
        + KERNEL.format("tl.store(x, C == A)"),
        "E",
        "F",
    ),
    "the value of a constexpr": (
        "G = tl.constexpr(types.SimpleNamespace(value=1, top=@@))\n"
        + KERNEL.format("tl.store(x, G.value.top)"),
        "2",
        "3",
    ),
    "order of a set": (
        "S = set(@@)\n@triton.constexpr_function\ndef f():\n    return list(S)[0]\n"
        + KERNEL.format("tl.store(x, f())"),
        "[1, 9]",
        "[9, 1]",
    ),
    "a global under a later local": (
        "f = @@\n" + KERNEL.format("tl.store(x, f(tl.load(x))); f = 1"),
        "tl.exp",
        "tl.log",
    ),
    "a global that Triton refuses": ("G = @@\n" + KERNEL.format("tl.store(x, G)"), "tl.constexpr(2)", "2"),
    "callees of one name": (
        JIT.format("f", 1)
        + "g = f\n"
        + JIT.format("f", 2)
        + "f.__qualname__ = '@@'\n"
        + KERNEL.format("tl.store(x, g() + 4 * f())"),
        "f",
        "h",
    ),
    "a number that Python refuses to print": (
        "N = 10**5000\n@triton.constexpr_function\ndef g(n):\n    return N % n\n"
        + KERNEL.format("tl.store(x, g(@@))"),
        "2",
        "3",
    ),
}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives what stock Triton makes of the second of two modules, having compared the hook's with it."""
    monkeypatch.setenv("TORCHEXT_CODEGEN", "triton")
    places = (tmp_path / str(number) for number in itertools.count())

    def compiled(text, saved_later=None):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(place := next(places)))
        try:
            module = load(place, text)
            if saved_later:
                load(place, saved_later)
            src = ASTSource(module.kernel, {"x": "*fp32", "C": "constexpr"}, {"C": module.C})
            return machine_code(compile_for("gfx942", src).kernel)
        except Exception as error:
            return type(error)

    def check(first, second):
        monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(next(places)))
        with torchext.enable():
            # The first's file gets the second's text before it is compiled, as in a deployment during a job.
            before, served = compiled(first, saved_later=second), compiled(second)
        assert served == compiled(second), second
        return served != before

    return check


@pytest.mark.parametrize("name", PAIRS)
def test_known_pairs(check, name):
    if "aggregate" in name and not hasattr(triton, "aggregate"):
        pytest.skip("this Triton's aggregates do not list their fields")
    text, *values = PAIRS[name]
    assert check(*(f"{pairs.HEAD}C = None\n{text.replace('@@', value)}" for value in values))


def test_random_pairs(check):
    seeds = range(4000 if EXTENDED else 30)
    differing = sum(check(*pairs.kernels(seed)) for seed in seeds)
    print(f"{differing} of {len(seeds)} pairs compile to different code")
    assert differing > len(seeds) / 3  # Triton refuses most of the others


def test_an_edit_that_changes_no_code_is_a_hit_and_any_other_is_a_miss(tmp_path):
    def compile_(place, body):
        module = load(tmp_path / place, KERNEL.format(body))
        return compile_for("gfx942", ASTSource(module.kernel, {"x": "*fp32", "C": "constexpr"}, {"C": 1}))

    with torchext.enable():
        built = compile_("a", "v = tl.load(x); tl.store(x, v * 3)")
    with torchext.enable(strict=True):
        assert compile_("b", "# scaled\n    w = tl.load(x); tl.store(x, w * 3)").kernel == built.kernel
        with pytest.raises(torchext.StrictMiss, match="other source"):
            compile_("c", "w = tl.load(x); tl.store(x, w * 5)")


def test_an_object_is_keyed_by_what_comes_of_it_and_not_by_its_address(tmp_path):
    text = (
        "class T:\n    a = property(lambda _: 2)\n@triton.jit\ndef f(D: tl.constexpr):\n    return D.a\n"
        + KERNEL.format("tl.store(x, f(C))")
    )
    modules = [load(tmp_path / place, text) for place in "ab"]
    sources = [ASTSource(each.kernel, {"x": "*fp32", "C": "constexpr"}, {"C": each.T()}) for each in modules]
    assert len({KernelRequest(src, "gfx942", {}).identity.key for src in sources}) == 1
