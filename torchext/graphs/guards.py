"""The guards that a compile adds. An entry keeps those over its integer inputs, which a node can check."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchext.graphs import inspection
from torchext.graphs.entry import Unstorable
from torchext.needs import private
from torchext.patching import Patches


class Guards:
    """Of a graph that is being looked up, with these inputs."""

    def __init__(self, gm: Any, inputs: Sequence[Any]) -> None:
        self._context = context = torch._guards.TracingContext.get()
        self._shapes = context.fake_mode.shape_env
        self._sizes = private("_inductor.codecache").FxGraphCache._filter_backed_symints(inputs)
        self.hints = [int(size.node.hint) for size in self._sizes]
        self._own = {symbol for size in self._sizes for symbol in size.node._expr.free_symbols}
        # Of two sizes that Dynamo has found equal it passes one, and guards may name the other.
        self._own |= {size.node.expr for size in self._sizes if size.node.expr.is_Symbol}
        values = (node.meta.get("example_value") for node in inspection.all_nodes(gm) if node.users)
        floats = (each.node._expr for each in values if isinstance(each, torch.SymFloat))
        symbols = {symbol for each in floats for symbol in each.free_symbols if not symbol.is_integer}
        self._floats = {each for each in symbols if not each.name.startswith("zuf")}  # data decides those
        self._before = len(self._shapes.guards), len(context.guards_context.aotautograd_guards)

    @property
    def has_floats(self) -> bool:
        return bool(self._floats)

    def hold(self, guards: str) -> bool:
        """Tried on plain numbers, so that one that fails leaves no trace in Dynamo's own."""
        return bool(self._shapes.evaluate_guards_expression(guards, self.hints)) and not self._are_forbidden(
            guards
        )

    def adopt(self, guards: str) -> None:
        self._shapes.evaluate_guards_expression(guards, self._sizes)

    def beyond_a_node(self) -> str | None:
        """What the compile so far relies on, and no node could check before it."""
        if self._context.guards_context.aotautograd_guards[self._before[1] :]:
            return "which of its inputs are the same or overlap"
        guarded = [guard.expr.free_symbols for guard in self._shapes.guards]
        if not self._floats.isdisjoint({*self._shapes.replacements}.union(*guarded)):
            return "the value of a float"
        if any(self._symbols(guard) - self._own for guard in self._shapes.guards[self._before[0] :]):
            return "a number that is none of its inputs"
        return None

    def expression(self) -> str | None:
        """Torch's own leaves out a guard over a size that has since been found equal to another."""
        if what := self.beyond_a_node():
            raise Unstorable(f"its code depends on {what}")
        guards = [guard for guard in self._shapes.guards if self._symbols(guard) <= self._own]
        return self._shapes.produce_guards_expression(self._sizes, guards=guards) or None

    def _symbols(self, guard: Any) -> set[Any]:
        return set(self._shapes.replace(guard.expr).free_symbols)

    def _are_forbidden(self, guards: str) -> bool:
        """By `mark_dynamic`, which has Dynamo raise once a size is guarded beyond what it says."""
        if not (constraints := dict(self._constraints())):
            return False
        conditions = []

        def note(condition: Any) -> bool:
            conditions.append(condition.node.expr if condition.node.hint else ~condition.node.expr)
            return bool(condition.node.hint)

        with Patches() as patches, self._shapes.suppress_guards():
            patches.set(torch.SymBool, "__bool__", note)
            bool(self._shapes.evaluate_guards_expression(guards, self._sizes))
        known = {guard.expr for guard in self._shapes.guards}
        for each in conditions:
            if len(symbols := each.free_symbols) == 1 and (
                constraint := constraints.get(next(iter(symbols)))
            ):
                is_new = each not in known and self._shapes._maybe_evaluate_static(each) is None
                fixes_it = each.is_Equality and each.lhs.is_Symbol
                if is_new and (fixes_it or hasattr(constraint, "vr")):
                    return True
        return False

    def _constraints(self) -> Iterator[tuple[Any, Any]]:
        for tracked in self._shapes.tracked_fakes or ():
            sizes = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
            for size, constraint in zip(getattr(tracked.fake, "shape", ()), sizes, strict=False):
                if constraint and not constraint.warn_only and isinstance(size, torch.SymInt):
                    yield size.node.expr, constraint
