"""Calls a source's model through `torch.compile`, as a node's program would."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchext.errors import BuildError, UsageError, did_you_mean
from torchext.gpu.failures import describe, explained_cause
from torchext.gpu.operators import replace_kernels
from torchext.gpu.state import VirtualGpu
from torchext.hooks.backend import Backend
from torchext.job.stats import stats
from torchext.processes import send
from torchext.workloads.factory import load_factory
from torchext.workloads.model import Inputs, Model
from torchext.workloads.options import SourceOptions, parse_optimizer
from torchext.workloads.source import ModelSource

_MOST_GRAPHS = 64


class _Covered(BaseException):
    pass


class _Calls:
    """Cuts a call short once its graph is found, where that is all that there is to learn from it."""

    def __init__(self) -> None:
        self.graphs = 0  # compiled
        self.runs = 0  # of graphs, since the model was last called
        self.is_one_graph = True
        self.skips_at: int | None = None  # while this many are compiled

    def watching(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if self.skips_at == self.graphs and self.is_one_graph:
                raise _Covered
            self.runs += 1
            return compiled(*args)

        return run

    def counting(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.runs = 0
            result = model(*args, **kwargs)
            self.is_one_graph &= self.runs == 1
            self.skips_at = None
            return result

        return call


def call_model(source: ModelSource, backend: Callable[..., Any]) -> None:
    options = source.options
    calls = _Calls()

    def counting(*args: Any, **kwargs: Any) -> Any:
        calls.graphs += 1
        send(calls.graphs)
        replace_kernels()  # for what `forward` imported
        compiled = backend(*args, **kwargs)
        return calls.watching(compiled) if any(options.ranges) else compiled

    Backend.replacement = counting
    _call(_load(source), options, counting, calls)
    if not (
        torch._dynamo.utils.counters["stats"]["unique_graphs"] or (counts := stats()).hits or counts.misses
    ):
        raise BuildError(
            f"{source.label} has no graph and launches no Triton kernel",
            hint="the model must compute on tensors",
        )


def _call(model: Model, options: SourceOptions, backend: Callable[..., Any], calls: _Calls) -> None:
    replace_kernels()
    if isinstance(model.call, torch.nn.Module) and model.call.training != options.train:
        model.call.train(options.train)
    optimizer = _optimizer(model, options)
    starts: list[tuple[bool | None, Iterable[Inputs]]] = [*_starts(model.input_sets, options.dynamic)]
    starts += [(starts[0][0], model.ranges())] if model.ranges else []
    for dynamic, input_sets in starts:
        is_range = not isinstance(input_sets, list)
        torch.compiler.reset()
        compile_ = functools.partial(torch.compile, backend=backend, dynamic=dynamic, **_settings(options))
        compiled = (
            model.call
            if _compiles_itself(model.call, options)
            else compile_(getattr(model.call, "_orig_mod", model.call))
        )
        step = compile_(optimizer.step) if optimizer else None
        for inputs in input_sets:
            _mark_dimensions(inputs, options.dynamic)
            calls.skips_at = calls.graphs if is_range else None
            # A node meets only some of a range's graphs, and so stays within Dynamo's limit.
            limit = torch._dynamo.config.patch({"recompile_limit": _MOST_GRAPHS} if is_range else {})
            with _tolerating_guesses(), contextlib.suppress(_Covered), limit:
                _run_once(model, calls.counting(compiled), inputs, options)
                if step:
                    step()
            if isinstance(model.call, torch.nn.Module):
                model.call.zero_grad()


def _compiles_itself(model: Any, options: SourceOptions) -> bool:
    """Whether a node calls it as it is: its blocks are compiled, or all of it is and no flag says how."""
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if whole := _backends(vars(model).values() if modules else [model]):
        return whole == ["multiarch"] and (options.mode, options.dynamic, options.options) == (
            "default",
            ("auto",),
            None,
        )
    return any(_backends(vars(module).values()) for module in modules)


def _backends(values: Iterable[Any]) -> list[str]:
    """The backend of each that `torch.compile` made."""
    found = []
    for function in filter(inspect.isfunction, values):
        if hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable"):
            backend = inspect.getclosurevars(function).nonlocals.get("callback")
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
            found.append(getattr(backend, "compiler_name", ""))
    return found


def _load(source: ModelSource) -> Model:
    if source.kind != "hf":
        return load_factory(source)
    from torchext.workloads.huggingface import load_hub_model

    return load_hub_model(source)


def _settings(options: SourceOptions) -> dict[str, Any]:
    """torch.compile takes a mode or options, and a mode is a set of options."""
    if not options.options:
        return {"mode": options.mode}
    return {"options": {**torch._inductor.list_mode_options(options.mode), **options.options}}


def _starts(input_sets: list[Inputs], dynamic: tuple[str, ...]) -> list[tuple[bool | None, list[Inputs]]]:
    """The fresh starts to imitate: torch.compile's `dynamic` for each, and the calls that follow.

    By default a process specializes on the first shapes that it meets, and generalizes at the next. Any
    of the sets may come first.
    """
    alone: list[tuple[bool | None, list[Inputs]]] = [(False, [inputs]) for inputs in input_sets]
    if dynamic == ("none",):
        return alone
    if dynamic == ("auto",):
        return [(None, input_sets), *((None, calls) for _, calls in alone[1:])]
    return [(True if dynamic == ("all",) else None, input_sets)]


def _mark_dimensions(inputs: Inputs, dynamic: tuple[str, ...]) -> None:
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    for dimension, name in enumerate(("batch", "seq")):
        for tensor in tensors if name in dynamic else []:
            if tensor.dim() > dimension and (name == "batch" or tensor.dim() < 4):  # an image has no sequence
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)
                if tensor.size(dimension) == 1:
                    VirtualGpu.current.note(
                        f"torch specializes a {name} size of 1; give a larger one as well"
                    )


def _run_once(model: Model, compiled: Any, inputs: Inputs, options: SourceOptions) -> None:
    with contextlib.ExitStack() as modes:
        if not options.train:
            modes.enter_context(torch.inference_mode() if options.inference_mode else torch.no_grad())
        if options.autocast:
            modes.enter_context(torch.autocast("cuda", getattr(torch, options.autocast)))
        output = model.driver(compiled, inputs) if model.driver else compiled(*inputs[0], **inputs[1])
    if options.train:
        _backward(output)


def _backward(output: Any) -> None:
    loss = output.get("loss") if isinstance(output, Mapping) else None
    leaves = tree_leaves(output if loss is None else loss)
    roots = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not roots:
        raise UsageError("no output of the model needs a gradient", hint="leave out --train")
    torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])


def _optimizer(model: Model, options: SourceOptions) -> Any:
    if not options.optimizer:
        return model.optimizer if options.train else None
    name, arguments = parse_optimizer(options.optimizer)
    classes = {
        known.lower(): getattr(torch.optim, known) for known in torch.optim.__all__ if known[0].isupper()
    }
    if name.lower() not in classes:
        raise UsageError(f"torch.optim has no {name}", hint=did_you_mean(name.lower(), classes))
    try:
        return classes[name.lower()](model.call.parameters(), **arguments)
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"cannot make the optimizer {options.optimizer}", evidence=[str(error)]) from None


@contextlib.contextmanager
def _tolerating_guesses() -> Iterator[None]:
    """A model that was given zeros for its values is not at fault if it then raises."""
    gpu = VirtualGpu.current
    before = gpu.guesses
    try:
        yield
    except Exception as error:
        is_compilers = isinstance(error, torch._dynamo.exc.BackendCompilerFailed) or explained_cause(error)
        if gpu.guesses == before or is_compilers:
            raise
        gpu.note(f"nothing is prebuilt past an error on that path: {'; '.join(describe(error))}")
