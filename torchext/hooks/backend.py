"""The Dynamo backend of nodes, builds and the gate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from torchext import needs
from torchext.graphs.inspection import gpu_indices
from torchext.hooks import triton_hook
from torchext.inductor.fleet import fleet, is_rocm_node, other_gpus
from torchext.lookup import graph
from torchext.lookup.request import Request
from torchext.lookup.role import GraphLog, Role
from torchext.targets import Profile

# Takes a graph, its inputs, mode and options, and some profiles, before Inductor may change the graph. The
# function that it returns queues the build, once Inductor has succeeded: Dynamo may yet discard a graph.
Forecast = Callable[..., Callable[[], None]]


@dataclass(eq=False)
class Backend:
    role: Role
    forecast: Forecast | None = None  # for the GPUs of the fleet that are not here
    enable: Callable[[], object] | None = None  # turns the hook on, for a program that has not
    log: GraphLog = field(default_factory=GraphLog)
    _used: list[Any] = field(default_factory=list)

    __name__ = "multiarch"
    # In a worker, what a program gets that asks for a node's backend.
    replacement: ClassVar[Callable[..., Any] | None] = None

    def __call__(
        self,
        gm: Any,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
        stock: Any = None,
    ) -> Any:
        """`stock` is torch's own backend, where that is what the program asked for."""
        if Backend.replacement and self.role is Role.NODE:
            return Backend.replacement(gm, example_inputs, mode=mode, options=options, name=name, stock=stock)
        options = dict(options or {})
        archs = options.pop("archs", None)
        inductor = stock or _stock_inductor(mode, options, name)
        if inductor not in self._used:
            self._used.append(inductor)
        if self.enable and is_rocm_node() and triton_hook.active() is None:
            self.enable()
        server = triton_hook.active() if is_rocm_node() else None  # also None where `enable` has warned
        others: Sequence[Profile] = ()
        if self.forecast and server is None:
            others = fleet(archs)
        elif self.forecast and gpu_indices(gm, example_inputs):  # a CPU graph stays one on every node
            others = other_gpus(archs)
        submissions = []

        def before_compile() -> None:
            if self.forecast and others:
                submissions.append(self.forecast(gm, example_inputs, mode, options, others))

        if server and needs.GRAPHS.is_available(server.strict or self.role is not Role.NODE):
            example_inputs = [*example_inputs]
            request = Request(gm, example_inputs, server, self.role, self.log, before_compile)
            compiled = graph.compiled(request, inductor.config, name)
            example_inputs.clear()  # the compiler of its backward keeps this list for good
            if not request.missed:
                return compiled
        else:
            before_compile()
            compiled = inductor(gm, example_inputs)
        for submit in submissions:
            submit()
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to drop CUDA graphs."""
        for inductor in self._used:
            inductor.reset()
        self._used.clear()


def unserved(inductor: Any) -> Any:
    """Marks torch's wrapper of Inductor as one whose graphs have been through the backend."""
    inductor.is_unserved = True
    return inductor


def inductor_settings(wrapper: Any) -> dict[str, Any] | None:
    """What one of `torch.compile`'s backends changes in Inductor's config, if its graphs reach ours."""
    if type(wrapper) is torch._TorchCompileInductorWrapper:
        return dict(wrapper.config)
    function = getattr(wrapper, "compiler_fn", None)
    if not (isinstance(function, Backend) or (function and function is Backend.replacement)):
        return None
    options = {name: value for name, value in wrapper.kwargs.get("options", {}).items() if name != "archs"}
    return dict(_stock_inductor(wrapper.kwargs.get("mode"), options, None).config)


def _stock_inductor(mode: str | None, options: dict[str, Any], name: str | None) -> Any:
    """The backend that `torch.compile` makes of these arguments by default."""
    if not needs.DEFAULT_BACKEND.is_available():
        return _PlainInductor({**torch._inductor.list_mode_options(mode or "default"), **options})
    return unserved(torch._TorchCompileInductorWrapper(mode, dict(options), None, *([name] if name else [])))


@dataclass
class _PlainInductor:
    config: dict[str, Any]

    def __call__(self, gm: Any, example_inputs: Sequence[Any]) -> Any:
        return torch._inductor.compile(gm, example_inputs, self.config)

    def reset(self) -> None:
        pass
