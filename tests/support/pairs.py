"""Pairs of kernels, and of models, that differ in one value, hidden in the Python that users write.

A value is wrapped in up to three carriers, taken to some place in the program, and unwrapped there.
"""

import random

HEAD = """
import collections, dataclasses, enum, functools, math, operator, types, typing
import numpy as np
from triton.language.core import _aggregate as aggregate
"""
VALUES = [
    ("2", "3"),
    ("240.0", "448.0"),
    ("0.0", "-0.0"),
    ("float('nan')", "-float('nan')"),
    ("np.float32(0.1).item()", "0.1 + 2**-20"),
    ("2**40", "2**40 + 2**20"),
]
# What defines a carrier `n` of the value `v`, and what takes the value out of `c`.
CARRIERS = {
    "tuple": ("{n} = (1, {v})", "{c}[1]"),
    "list": ("{n} = [{v}]", "{c}[0]"),
    "dict": ("{n} = {{'a': {v}}}", "{c}['a']"),
    "dict order": ("{n} = dict.fromkeys([7, 8], 1) | {{7: {v}}}", "list({c}.values())[0]"),
    "defaultdict": ("{n} = collections.defaultdict(lambda: {v})", "{c}['a']"),
    "deque": ("{n} = collections.deque([{v}])", "{c}[0]"),
    "array": ("{n} = np.empty(1, object); {n}[0] = {v}", "{c}[0]"),
    "namespace": ("{n} = types.SimpleNamespace(a={v})", "{c}.a"),
    "module": ("{n} = types.ModuleType('cfg'); {n}.a = {v}", "{c}.a"),
    "getattr": ("{n} = types.SimpleNamespace(ab={v})", "getattr({c}, 'a' + 'b')"),
    "named tuple": ("{n} = collections.namedtuple('N', 'a b')(1, {v})", "{c}.b"),
    "tuple default": ("class {n}(typing.NamedTuple):\n    a: object = {v}", "{c}().a"),
    "tuple method": (
        "class T{n}(typing.NamedTuple):\n    a: int\n    def f(s): return {v}\n{n} = T{n}(1)",
        "{c}.f()",
    ),
    "tuple attribute": ("T{n} = collections.namedtuple('N', 'a'); T{n}.b = [{v}]; {n} = T{n}(1)", "{c}.b[0]"),
    "tuple subclass": (
        "class T{n}(tuple):\n    def __getitem__(s, i): return {v}\n{n} = T{n}((1,))",
        "{c}[0]",
    ),
    "list subclass": ("class T{n}(list): pass\n{n} = T{n}(); {n}.a = {v}", "{c}.a"),
    "int subclass": ("class T{n}(int):\n    def __neg__(s): return {v}\n{n} = T{n}(1)", "(-{c})"),
    "enum": ("class T{n}(enum.Enum):\n    A = [{v}]\n{n} = T{n}.A", "{c}.value[0]"),
    "enum sibling": (
        "class T{n}(enum.Enum):\n    A = 1\n    B = [{v}]\n{n} = T{n}.A",
        "type({c})['B'].value[0]",
    ),
    "enum class": ("class {n}(enum.Enum):\n    A = [{v}]", "{c}['A'].value[0]"),
    "enum property": (
        "class T{n}(enum.Enum):\n    A = 1\n    top = property(lambda s: {v})\n{n} = T{n}.A",
        "{c}.top",
    ),
    "enum attribute": ("{n} = enum.Enum('E', 'A').A; {n}.top = {v}", "{c}.top"),
    "class": ("class {n}:\n    a = [{v}]", "{c}.a[0]"),
    "base class": ("class T{n}:\n    a = [{v}]\nclass {n}(T{n}): pass", "{c}().a[0]"),
    "metaclass": ("class T{n}(type):\n    a = [{v}]\nclass {n}(metaclass=T{n}): pass", "{c}.a[0]"),
    "constructor": ("class {n}:\n    def __init__(s): s.a = {v}", "{c}().a"),
    "slots": ("class T{n}:\n    __slots__ = ('a',)\n{n} = T{n}(); {n}.a = {v}", "{c}.a"),
    "property": ("class T{n}:\n    @property\n    def a(s): return {v}\n{n} = T{n}()", "{c}.a"),
    "callable": ("class T{n}:\n    def __call__(s): return {v}\n{n} = T{n}()", "{c}()"),
    "dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass T{n}:\n    a: object\n{n} = T{n}({v})",
        "{c}.a",
    ),
    "function": ("def {n}():\n    return {v}", "{c}()"),
    "lambda": ("_, {n} = (lambda: 1), (lambda: {v})", "{c}()"),
    "inner lambda": ("def {n}():\n    return [(lambda: {v})() for _ in 'a'][0]", "{c}()"),
    "default": ("def {n}(a={v}):\n    return a", "{c}()"),
    "named default": ("def {n}(*, a={v}):\n    return a", "{c}()"),
    "closure": ("{n} = (lambda a: lambda: a)({v})", "{c}()"),
    "exec": ("exec('''def {n}(): return {v}''')", "{c}()"),
    "either": (
        "def T{n}(): pass\ndef U{n}(): pass\nT{n}.a = {v}; U{n}.a = 1\n"
        "{n} = lambda c=1: (T{n} if c else U{n}).a",
        "{c}()",
    ),
    "function attribute": ("def {n}(): pass\n{n}.a = {v}", "{c}.a"),
    "wraps": ("{n} = functools.wraps(tl.exp)(lambda: {v})", "{c}()"),
    "partial": ("{n} = functools.partial(operator.getitem, [{v}])", "{c}(0)"),
    "bound builtin": ("{n} = {{1: {v}}}.get", "{c}(1)"),
    "cached": ("{n} = functools.cache(lambda: {v})", "{c}()"),
    "constexpr": ("{n} = [tl.constexpr([{v}])]", "{c}[0].value[0]"),
    "constexpr function": ("@triton.constexpr_function\ndef {n}():\n    return [{v}]", "{c}()[0]"),
    "jit attribute": ("@triton.jit\ndef {n}():\n    pass\n{n}.a = {v}", "{c}.a"),
}
# How the carrier `o` reaches the kernel, which stores `{read}`, the value in `{c}`.
KERNEL = "@triton.jit\ndef kernel(x, C: tl.constexpr):\n    tl.store(x, {})\n"
TAKE = "@triton.constexpr_function\ndef take(c):\n    return {take}\n"
DELIVERIES = {
    "argument": ("C = {o}\n" + KERNEL.format("{read}"), "C"),
    "argument of a helper": ("C = {o}\n" + TAKE + KERNEL.format("take(C)"), ""),
    "global": ("G = tl.constexpr({o})\n" + KERNEL.format("{read}"), "G"),
    "module": ("m = types.ModuleType('m'); m.o = {o}\n" + KERNEL.format("{read}"), "m.o"),
    "helper": ("@triton.constexpr_function\ndef f():\n    return {read}\n" + KERNEL.format("f()"), "{o}"),
    "default": (
        TAKE + "@triton.jit\ndef f(D: tl.constexpr = {o}):\n    return take(D)\n" + KERNEL.format("f()"),
        "",
    ),
    "closure": (
        TAKE + "def make(K):\n    @triton.jit\n    def f():\n        return take(K)\n    return f\n"
        "f = make(tl.constexpr({o}))\n" + KERNEL.format("f()"),
        "",
    ),
    "aggregate": (
        "@aggregate\nclass P:\n    a: tl.constexpr\n    @triton.constexpr_function\n    def __init__(s):\n"
        "        s.a = tl.constexpr({read})\n" + KERNEL.format("P().a"),
        "{o}",
    ),
}


# Where a model's `f` uses the value `{read}`. What it registers with torch, it takes back through `undo`.
OPERATOR = """
@torch.library.custom_op("pairs::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
op.register_fake(lambda x: torch.empty_like(x))
f = op
"""
LIBRARY = """
library = torch.library.Library("pairs", "FRAGMENT"); undo.callback(library._destroy)
library.define("{name}(Tensor x) -> Tensor")
def f(x):
    return torch.ops.pairs.{name}(x)
"""
SITES = {
    "number": "K = {read}\ndef f(x):\n    return x * K",
    "variable's name": "K = int({read})\ndef f(x):\n    kernel_idx = K * x\n    return kernel_idx",
    "constant": "K = {read}\ndef f(x):\n    return x * torch.tensor([K] * 4, dtype=x.dtype)",
    "allow_in_graph": "@torch.compiler.allow_in_graph\ndef g(x):\n    return x * {read}\nf = lambda x: g(x)",
    "under torch's name": """
@torch.compiler.allow_in_graph
@functools.wraps(torch.nn.functional.softsign)
def g(x):
    return x * {read}
f = lambda x: g(x)""",
    "tensor's method": """
undo.enter_context(mock.patch.object(torch.Tensor, "norm", lambda x: x * {read}))
f = lambda x: x.norm()""",
    "backward formula": OPERATOR + "op.register_autograd(lambda ctx, grad: grad * {read})",
    "saved by a formula": OPERATOR
    + """
def keep(ctx, inputs, output):
    ctx.factor = {read}
op.register_autograd(lambda ctx, grad: grad * ctx.factor, setup_context=keep)""",
    "triton_op": """
@torch.library.triton_op("pairs::op", mutates_args=())
def f(x: torch.Tensor) -> torch.Tensor:
    return x * {read}
f.register_autograd(lambda ctx, grad: grad)""",
    "composite operator": LIBRARY.format(name="composite")
    + 'library.impl("composite", lambda x: x * {read}, "CompositeImplicitAutograd")',
    "formula of a library": LIBRARY.format(name="plain")
    + """
library.impl("plain", lambda x: x.clone(), "CompositeExplicitAutograd")
torch.library.register_autograd("pairs::plain", lambda ctx, grad: grad * {read}, lib=library)""",
    "text": """
@torch.library.custom_op("pairs::text", mutates_args=())
def op(x: torch.Tensor, text: str) -> torch.Tensor:
    return x * int(text.split()[-1])
op.register_fake(lambda x, text: torch.empty_like(x)); op.register_autograd(lambda ctx, grad: (grad, None))
K = "kernel_idx = " + str(int({read}))
f = lambda x: op(x, K)""",
    "autograd function": """
K = {read}
class F(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, grad: grad * K)
f = lambda x: F.apply(x)""",
    "decomposition": """
table = torch._inductor.decomposition.select_decomp_table()
undo.enter_context(mock.patch.dict(table, {{torch.ops.aten.erfinv.default: lambda x: x * {read}}}))
f = lambda x: x.erfinv()""",
    "autocast's default": """
undo.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
torch.set_autocast_dtype("cpu", torch.float16 if {read} in (2, 240) else torch.bfloat16)
def f(x):
    with torch.autocast("cpu"):
        return (x @ x).float()""",
}
NESTS = [
    "model = lambda x: f(x)",
    "model = lambda x: checkpoint(lambda t: f(t).sin(), x, use_reentrant=False)",
    "g = lambda t: checkpoint(lambda u: f(u), t, use_reentrant=False)\n"
    "model = lambda x: checkpoint(g, x, use_reentrant=False)",
    "region = torch.compiler.nested_compile_region(lambda t: f(t) + 1)\nmodel = lambda x: region(x)",
    "model = lambda x: torch.cond(x.sum() > 0, lambda t: f(t) + 1, lambda t: t + 2, (x,))",
    "class Model(torch.nn.Module):\n    def forward(self, x):\n        return f(x @ x)\nmodel = Model()",
]
MODEL_HEAD = """
import contextlib, torch, torch._inductor.decomposition
from unittest import mock
from torch.utils.checkpoint import checkpoint
undo = contextlib.ExitStack()
"""


def _hidden(choose, values, depths):
    """The definitions of each of two values' carriers, the outermost's name, and how to unwrap that."""
    carriers = choose.choices(list(CARRIERS.values()), k=choose.choice(depths))

    def definitions(value):
        inner = [value, *(f"n{depth}" for depth in range(len(carriers)))]
        lines = (text.format(n=inner[depth + 1], v=inner[depth]) for depth, (text, _) in enumerate(carriers))
        return "\n".join([HEAD, "C = None", *lines, f"top = {inner[-1]}", ""])

    def unwrap(text):
        for _, access in reversed(carriers):
            text = access.format(c=text)
        return text

    return map(definitions, choose.choice(values)), unwrap


def kernels(seed):
    """Two modules, each with a `kernel` and its constant `C`."""
    choose = random.Random(seed)
    heads, unwrap = _hidden(choose, VALUES, [1, 1, 2, 3])
    delivery, start = choose.choice(list(DELIVERIES.values()))
    return [
        head + delivery.format(o="top", read=unwrap(start.format(o="top")), take=unwrap("c"))
        for head in heads
    ]


def models(seed):
    """Two modules, each with a `model` and an `undo`, and whether it trains and has dynamic shapes."""
    choose = random.Random(seed)
    heads, unwrap = _hidden(choose, VALUES[:2], [0, 1, 1, 2])
    site = list(SITES.values())[seed % len(SITES)].format(read=unwrap("top"))
    nest = choose.choice(NESTS)
    return (
        [f"{head}{MODEL_HEAD}{site}\n{nest}" for head in heads],
        choose.random() < 0.8,
        choose.random() < 0.2,
    )
