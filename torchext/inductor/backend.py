"""`torch.compile(model, backend="multiarch")`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchext.inductor.attach import attach
from torchext.inductor.fleet import fleet, is_rocm_node, other_gpus
from torchext.inductor.forecast.spool import Forecast
from torchext.inductor.graphs import GraphCache, compile_graph, survey
from torchext.inductor.graphs.compile import stock_inductor
from torchext.runtime import hook
from torchext.targets import Archs


def split_options(options: Mapping[str, Any] | None) -> tuple[Archs | None, dict[str, Any]]:
    """The fleet that `options` names, and the options that are Inductor's."""
    rest = dict(options or {})
    return rest.pop("archs", None), rest


class _Backend:
    __name__ = "multiarch"

    def __init__(self) -> None:
        self._used: list[Any] = []

    def __call__(
        self,
        gm: Any,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        archs, options = split_options(options)
        inductor = stock_inductor(mode, options, name)
        if inductor not in self._used:
            self._used.append(inductor)
        server = _server() if is_rocm_node() else None
        if server is None:
            forecast = Forecast(gm, example_inputs, mode, options, fleet(archs))
            forecast.capture()
            compiled = inductor(gm, example_inputs)
        else:
            # This node builds for its own GPUs, and a graph on its CPU stays there on every node.
            others = other_gpus(archs)
            on_gpu = survey.gpu_indices(gm, example_inputs)
            forecast = Forecast(gm, example_inputs, mode, options, others if on_gpu else ())
            cache = GraphCache(server.store, strict=server.strict)
            compiled = compile_graph(
                gm, example_inputs, cache, mode=mode, options=options, name=name, on_miss=forecast.capture
            )
        forecast.submit()
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`, to drop CUDA graphs."""
        for inductor in self._used:
            inductor.reset()
        self._used.clear()


def _server() -> Any:
    """The hook's server. None where this Triton cannot be hooked, which `enable` has warned of."""
    if hook.active() is None:
        hook.enable()
        if hook.active() is not None:
            attach()
    return hook.active()


multiarch = _Backend()
