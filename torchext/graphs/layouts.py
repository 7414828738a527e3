"""What a graph assumes about external kernels, and the check that a node agrees.

Inductor learns the strides of a convolution's or an attention's result, and AOTAutograd learns which
attention kernel runs, by asking torch with fake tensors. Torch answers from the GPU and the libraries
that it finds, so a build machine can be told something else than a node. An entry keeps the questions
with their answers, and the node asks them again before the graph is loaded: nothing has run by then.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchext.graphs.inspection import all_nodes
from torchext.graphs.operators import by_name, fake_of
from torchext.needs import private
from torchext.patching import Patches

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_ATTENTION = "aten.scaled_dot_product_attention.default"


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any
    requires_grad: bool

    def make(self) -> Any:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return tensor.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Assumption:
    operator: str
    arguments: tuple[Any, Any]  # positional and named, with a _Tensor for each tensor
    outcome: str
    dtypes: str = ""  # of the results; the first packs have none


class LayoutCalls:
    """The distinct calls to external kernels that a compile makes."""

    def __init__(self) -> None:
        self._calls: dict[str, tuple[str, tuple[Any, Any]]] = {}

    def add_attention(self, gm: Any) -> None:
        """AOTAutograd replaces these calls before Inductor sees them, so Dynamo's graph is read."""
        for node in all_nodes(gm):
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                arguments = torch.fx.node.map_arg(
                    (node.args, node.kwargs), lambda n: n.meta.get("example_value")
                )
                # Under autocast, the kernel is chosen for the result's type and not for the inputs'.
                dtype = getattr(node.meta.get("example_value"), "dtype", None)
                self._add(_ATTENTION, (list(arguments[0]), dict(arguments[1])), dtype)

    @contextmanager
    def record_layouts(self) -> Iterator[None]:
        fallbacks = private("_inductor.lowering").fallbacks

        def note(operator: Any, arguments: tuple[Any, Any]) -> None:
            custom = operator.namespace not in ("aten", "prim", "prims")
            if (custom or operator in fallbacks or "convolution" in str(operator)) and "c10d" not in str(
                operator
            ):
                self._add(str(operator), arguments)

        with fake_calls(note):
            yield

    def assumptions(self) -> list[Assumption]:
        """Each call with its outcome here, found as a node will find it."""
        answered = (Assumption(*call, *_outcome(*call)) for call in self._calls.values())
        return [assumption for assumption in answered if not assumption.outcome.startswith("raises")]

    def _add(self, operator: str, arguments: tuple[Any, Any], dtype: Any = None) -> None:
        try:
            plain = pytree.tree_map(lambda value: _describe(value, dtype), arguments)
        except _Unknown:
            return
        # Fake mode really runs an operator that takes no tensor, unless that has a fake.
        if any(isinstance(value, _Tensor) for value in pytree.tree_leaves(plain)) or fake_of(
            by_name(operator)
        ):
            self._calls.setdefault(repr((operator, plain)), (operator, plain))


def first_wrong(assumptions: Iterable[Assumption]) -> str | None:
    """The first assumption that does not hold in this process, in words."""
    for assumption in assumptions:
        outcome, dtypes = _outcome(assumption.operator, assumption.arguments)
        stored = assumption.outcome
        if outcome == stored and assumption.dtypes:
            outcome, stored = dtypes, assumption.dtypes
        if outcome != stored:
            return f"{assumption.operator} {outcome} here; the stored graph assumes that it {stored}"
    return None


class _Unknown(Exception):
    """A value that cannot be written down."""


def _describe(value: Any, floats_as: Any = None) -> Any:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        shape, strides = (tuple(map(_describe, sizes)) for sizes in (value.shape, value.stride()))
        dtype = floats_as if floats_as and value.dtype.is_floating_point else value.dtype
        return _Tensor(shape, strides, dtype, value.device, value.requires_grad and floats_as is not None)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and value.node.hint is not None:
        return value.node.pytype(value.node.hint)
    if isinstance(value, _PLAIN):
        return value
    raise _Unknown


def _outcome(operator: str, arguments: tuple[Any, Any]) -> tuple[str, str]:
    called: list[str] = []
    try:
        function = by_name(operator)
        with (
            torch._guards.tracing(None),
            torch.inference_mode(False),
            torch._C._DisableAutocast(),
            torch._subclasses.FakeTensorMode(),
            fake_calls(lambda op, _: called.append(op.__name__)),
        ):
            args, kwargs = pytree.tree_map_only(_Tensor, _Tensor.make, arguments)
            results = [
                leaf for leaf in pytree.tree_leaves(function(*args, **kwargs)) if torch.is_tensor(leaf)
            ]
    except Exception as error:
        return f"raises {type(error).__name__}", ""
    outcome = "gives " + ", ".join(f"{list(r.shape)} with strides {list(r.stride())}" for r in results)
    if operator == _ATTENTION:
        outcome += " by " + next((name for name in called if "attention" in name), "plain arithmetic")
    return outcome, "gives " + ", ".join(str(result.dtype) for result in results)


@contextmanager
def fake_calls(note: Callable[[Any, tuple[Any, Any]], None]) -> Iterator[None]:
    def noting(dispatch: Any) -> Any:
        def noted(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if isinstance(func, torch._ops.OpOverload):
                note(func, (args, kwargs or {}))
            return dispatch(mode, func, types, args, kwargs or {})

        return noted

    with Patches() as patches:
        patches.wrap(torch._subclasses.FakeTensorMode, "dispatch", noting)
        yield
