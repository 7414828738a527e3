"""Each change is made after the build, and alters eager's result. No stored frame may hide it."""

import os
import sys  # noqa: F401
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import torch

from support.frames import LITE, RELEASE, imported, is_close, needs_frames, outcome, serving
from torchext import StrictMiss
from torchext.lookup.role import Role
from torchext.store import Store

pytestmark = [needs_frames, pytest.mark.slow]
LIBRARY = """
import abc, contextvars, dataclasses, enum, functools, os, sys, types, typing, torch
import torch.nn.functional as F

__version__ = "1.0"
SCALE, ZERO, PAIR, TABLE, NUMBERS, KINDS, FLAGS = 2.0, 0.0, (1, 2), {"a": 1.5}, {1: 2}, {int: 2}, {"on"}
STEPS, ANSWER, FIRST, SECOND = [1, 2], [3], [0], [0]
OFFSET = torch.ones(4)
LEVEL = contextvars.ContextVar("level", default=1)
activation = F.gelu

def helper(x, by=3, *, extra=1): return x * by + extra
def other(x, by=3, *, extra=1): return x * by - extra
def adder(n): return lambda x: x + n
add, bound = adder(1), functools.partial(helper, by=5)

def doubling(function):
    @functools.wraps(function)
    def call(*args): return 2 * function(*args)
    return call

@functools.lru_cache
def cached(): return ANSWER[0]

@torch.compiler.assume_constant_result
def constant(): return NUMBERS[1]

class Mode(enum.Enum): LOW = 1; HIGH = 2
class Point(typing.NamedTuple): x: int; y: int = 1
class Marker(abc.ABC): pass

@dataclasses.dataclass
class Made:
    by: float = 1.25
    def apply(self, x): return x * self.by

class Options:
    shared, nested = 1.5, {"deep": (1, 2)}
    def __init__(self): self.own, self.mode, self.hidden = 0.5, Mode.LOW, 4
    @property
    def derived(self): return self.hidden + 1
    @staticmethod
    def static(x): return x + 1
    @classmethod
    def of_class(cls, x): return x * cls.shared
    @doubling
    def wrapped(self, x): return x + 2

class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x): return x * 2
    @staticmethod
    def backward(context, gradient): return gradient * 2

@torch.library.custom_op("frames_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor: return x * 3
triple.register_fake(lambda x: torch.empty_like(x))
triple.register_autograd(lambda context, gradient: gradient * 3)

def caught(read, error):
    try: return read()
    except error: return 0

def environment():
    return len(os.environ.get("FRAMES_A", "")) + len(os.getenv("FRAMES_B", "")) + ("FRAMES_C" in os.environ)
"""
PROGRAM = """
import importlib.util, os, sys, torch, library
from torch import nn
from library import Made, Marker, Mode, Options, Point, caught

GAIN = 1.5

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.norm = nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)
        self.register_buffer("shift", torch.ones(4))
    def forward(self, x): return self.norm(self.act(self.linear(x))) + self.shift

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.options, self.name = nn.ModuleList([Block(), Block()]), Options(), "own"
        self.tail = nn.Sequential(nn.Linear(4, 4), nn.Softmax(dim=-1))

    def forward(self, x, y, count):
        o, key = self.options, "".join(["com", "puted"])
        y.add_(1)
        x = x * 1
        for block in self.blocks: x = block(x)
        x = library.triple(library.Double.apply(self.tail(x))) + library.OFFSET
        library.FIRST.append(1)
        numbers = [
            GAIN, count, self.training, library.SCALE, library.TABLE["a"], library.TABLE.get("b", 0),
            caught(lambda: library.TABLE["c"], KeyError), caught(lambda: library.NUMBERS[7], KeyError),
            caught(lambda: library.KINDS[float], KeyError), caught(lambda: library.TABLE[key], KeyError),
            caught(lambda: o.absent, AttributeError), caught(lambda: library.absent, AttributeError),
            caught(lambda: Options.late, AttributeError), caught(lambda: self.absent, AttributeError),
            hasattr(library, "feature"), getattr(library, "optional", 0), getattr(o, key, 0),
            getattr(self, "optional", 0), getattr(y, "marked", 0), hasattr(library.helper, "marked"),
            "off" in library.FLAGS, sum(library.STEPS), len(library.SECOND), library.environment(),
            o.own, o.shared, o.derived, o.nested["deep"][1], o.mode.value, getattr(o, self.name), abs(-3),
            Point(1).y, library.cached(), library.constant(), library.LEVEL.get(), isinstance(o, Marker),
            "frames_optional" in sys.modules, importlib.util.find_spec("frames_absent") is None,
            torch.distributed.is_initialized(),
            torch.backends.cudnn.benchmark, torch.is_grad_enabled(), torch.__version__ == "0",
        ]
        functions = [
            library.helper, library.activation, library.add, library.bound, o.static, o.of_class, o.wrapped,
            Made().apply, torch.sin, lambda x: x.cos(), lambda x: 1 / torch.full_like(x, library.ZERO),
            lambda x: torch.tensor(library.PAIR), lambda x: torch.ones(1),
        ]
        return [function(x) for function in functions], [y + number for number in numbers]

def make():
    torch.manual_seed(0)
    return Model(), [torch.randn(2, 4), torch.randn(2, 4), 3]
"""
EDITS = {
    "the frame's own code": ("program", "x = x * 1", "x = x * 2"),
    "a method that it calls": ("program", "+ self.shift", "- self.shift"),
    "a function of a library": ("library", "return x * by + extra", "return x * by + 2 * extra"),
    "a decorator": ("library", "return 2 * function", "return 3 * function"),
    "a backward": ("library", "return gradient * 2", "return gradient * 5"),
    "a dataclass's default": ("library", "by: float = 1.25", "by: float = 2.25"),
    "a named tuple's default": ("library", "y: int = 1", "y: int = 2"),
    "an enum's value": ("library", "LOW = 1", "LOW = 3"),
}
PATCHES = """
program.GAIN = 2.5
program.abs = lambda n: n
library.len = lambda n: 7
library.SCALE = 3.0
library.ZERO = -0.0
library.PAIR = (1.0, 2.0)
library.TABLE["a"] = 2.5
library.TABLE["b"] = 1
library.TABLE["c"] = 1
library.TABLE["computed"] = 1
library.NUMBERS[7] = 1
library.NUMBERS[1] = 5
library.KINDS[float] = 1
library.FLAGS.add("off")
library.STEPS.append(3)
library.SECOND = library.FIRST
library.ANSWER[0] = 4
library.OFFSET = torch.ones(4, dtype=torch.float64)
library.LEVEL.set(2)
library.absent = 1
library.feature = True
library.optional = 1
library.activation = F.relu
library.helper = library.other
library.helper.__code__ = library.other.__code__
library.helper.__defaults__ = (4,)
library.helper.__kwdefaults__["extra"] = 2
library.helper.marked = True
library.add = library.adder(2)
library.add.__closure__[0].cell_contents = 2
library.bound.keywords["by"] = 6
library.cached = functools.lru_cache(lambda: 9)
library.Double.backward = staticmethod(lambda context, gradient: gradient * 5)
library.Double.forward = staticmethod(lambda context, x: x * 5)
library.triple.register_autograd(lambda context, gradient: gradient * 5)
library.Made.apply = lambda self, x: x
library.Made.__init__.__defaults__ = (2.0,)
library.Point.__new__.__defaults__ = (5,)
library.Marker.register(library.Options)
library.Options.shared = 2.5
library.Options.late = 1
library.Options.nested["deep"] = (1, 3)
library.Options.derived = property(lambda self: 9)
library.Options.static = staticmethod(lambda x: x + 5)
library.Options.of_class = classmethod(lambda cls, x: x)
library.Options.wrapped = library.doubling(lambda self, x: x)
library.Options.wrapped.__wrapped__.__code__ = (lambda self, x: x).__code__
library.Options.__getattr__ = lambda self, name: 1
model.options.own = 1.5
model.options.hidden = 5
model.options.shared = 2.5
model.options.static = lambda x: x
model.options.absent = 1
model.options.computed = 1
model.options.mode = library.Mode.HIGH
model.options.__class__ = type("Options", (library.Options,), {"shared": 9})
model.name = "hidden"
model.absent = 1
model.optional = 1
model.eval()
model.double(); inputs[0] = inputs[0].double()
model.blocks[0].act = nn.ReLU()
model.blocks[0].act.approximate = "tanh"
model.blocks[0].norm.eps = 0.5
model.blocks[0].linear.bias = None
model.blocks[0].linear.weight.requires_grad_(False)
model.blocks[0].forward = lambda x: x
model.blocks[0].linear.forward = lambda x: x
model.blocks[1] = model.blocks[0]
model.blocks[1].linear.weight = model.blocks[0].linear.weight
model.blocks.append(program.Block())
model.tail[1].dim = 0
model.tail.append(nn.Tanh())
program.Block.forward = lambda self, x: x
program.Block.__call__ = lambda self, x: x
model.blocks[0].register_forward_hook(lambda module, args, result: result * 2)
model.blocks[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
model.blocks[0].linear.register_forward_hook(lambda module, args, result: result * 2)
model.tail[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
model.blocks[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
nn.utils.parametrize.register_parametrization(model.tail[0], "weight", nn.Tanh())
undo.enter_context(nn.modules.module.register_module_forward_pre_hook(double_the_input_of_norms))
patch(nn.GELU, "forward", nn.Tanh.forward)
patch(nn.Linear, "forward", lambda self, x: x @ self.weight)
patch(nn.Sequential, "forward", lambda self, x: self[0](x))
patch(nn.ModuleList, "__iter__", lambda self: iter([self[0]]))
patch(F, "gelu", lambda x, approximate: x)
patch(F, "softmax", F.log_softmax)
patch(torch, "sin", torch.tanh)
patch(torch.Tensor, "cos", lambda x: x * 2)
patch(torch, "__version__", "0")
variable("FRAMES_A")
variable("FRAMES_B")
variable("FRAMES_C")
undo.enter_context(mock.patch.dict(sys.modules, frames_optional=library))
patch(sys, "path", [*sys.path, str(folder)]); (folder / "frames_absent.py").touch()
undo.enter_context(torch.no_grad())
undo.enter_context(torch.inference_mode())
undo.enter_context(torch.autocast("cpu"))
undo.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
torch.set_default_dtype(torch.float64); undo.callback(torch.set_default_dtype, torch.float32)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1); undo.callback(destroy)
inputs[2] = 4
inputs[0] = torch.ones(3, 4)
inputs[1] = inputs[0]
inputs[1] = inputs[0].view(2, 4)
inputs[1] = model.blocks[0].shift.expand(1, 4)
inputs[1].marked = 1
""".strip().splitlines()
if RELEASE < (2, 14):  # Dynamo breaks the graph there
    PROGRAM = PROGRAM.replace("library.LEVEL.get(), ", "")
    PATCHES.remove("library.LEVEL.set(2)")
if RELEASE < (2, 13):
    PROGRAM = PROGRAM.replace('importlib.util.find_spec("frames_absent") is None,', "")
    PATCHES = [each for each in PATCHES if "frames_absent" not in each]


def double_the_input_of_norms(module, args):
    return args[0] * 2 if isinstance(module, torch.nn.LayerNorm) else None


def run(folder, change="", texts=None, backend=None):
    with (
        imported(**{"library": LIBRARY, "program": PROGRAM, **(texts or {})}) as program,
        ExitStack() as undo,
    ):
        model, inputs = program.make()
        names = {
            "program": program,
            "library": program.library,
            "model": model,
            "inputs": inputs,
            "undo": undo,
            "nn": torch.nn,
            "F": torch.nn.functional,
            "dist": torch.distributed,
            "folder": folder,
            "destroy": torch.distributed.destroy_process_group,
            "functools": program.library.functools,
            "patch": lambda *args: undo.enter_context(mock.patch.object(*args)),
            "variable": lambda name: undo.enter_context(mock.patch.dict(os.environ, {name: "1"})),
        }
        undo.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
        exec(change, {**globals(), **names})
        if backend:
            model.compile(backend=backend, options=LITE)
        return outcome(model, inputs)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store.open([], tmp_path_factory.mktemp("built"))
    with serving(store, Role.BUILD) as seen:
        run(None, backend=seen.backend)
    assert not seen.traced, "\n".join(seen.traced)
    return store


def assert_noticed(store, *arguments):
    expected = run(*arguments)
    assert not is_close(expected, run(None)), "the change must matter"
    with serving(store, Role.NODE, traces=False) as seen, suppress(StrictMiss):
        torch.testing.assert_close(run(*arguments, backend=seen.backend), expected)
    assert seen.hits or "does not load" not in seen.why


def test_an_unchanged_program_in_another_place_is_not_traced(store):
    with serving(store, Role.NODE, traces=False) as seen, suppress(StrictMiss):
        results = run(
            None, "variable('FRAMES_UNREAD'); model.unread = library.unread = 1", backend=seen.backend
        )
    assert (seen.why, seen.hits) == ("", 1), seen.why
    torch.testing.assert_close(results, run(None))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit(store, tmp_path, edit):
    name, old, new = EDITS[edit]
    assert_noticed(
        store, tmp_path, "", {name: {"library": LIBRARY, "program": PROGRAM}[name].replace(old, new)}
    )


@pytest.mark.parametrize("change", PATCHES)
def test_a_change_at_run_time(store, tmp_path, change):
    assert_noticed(store, tmp_path, change, None)


@pytest.mark.parametrize(
    ("change", "texts", "why"),
    [
        ("library.SCALE = 3.0", {}, "G['library'].SCALE is 3.0 here, and was 2.0"),
        ("model.tail[0].register_forward_hook(print)", {}, "a hook in _forward_hooks[0, 0] here"),
        ("variable('FRAMES_B')", {}, "FRAMES_B"),
        ("library.Options.shared = 2.5", {}, "has changed: Options.shared differs"),
        ("del library.Options.nested", {}, "has changed: Options has lost a member"),
        ("patch(torch.nn.Module, 'extra_repr', lambda _: '')", {}, "has changed: Module.extra_repr differs"),
        ("setattr(library.Options, 'hunter' + '2x', 1)", {}, "has changed: Options.<text> differs"),
        ("inputs[0] = torch.ones(3, 4)", {}, "L['x'] is torch.float32 [3, 4] with strides [4, 1] on"),
        (
            "",
            {"library": LIBRARY.replace('"1.0"', '"1.1"')},
            "the source of library is 1.1 here, and was 1.0",
        ),
        ("", {"library": LIBRARY + "# a remark"}, "the source of library (1.0) has changed"),
        ("undo.enter_context(torch._inductor.config.patch(size_asserts=False))", {}, "size_asserts is False"),
    ],
)
def test_a_miss_says_what_changed(store, change, texts, why):
    with serving(store, Role.NODE, traces=False) as seen, pytest.raises(StrictMiss):
        run(None, change, texts, seen.backend)
    assert why in seen.why
