"""Runs one operator on the virtual GPU.

Its meta kernel gives the results' shapes. Where the inputs are small and known, its CPU kernel gives
their values. Integers and truth values steer a program, so where those are not known they are guessed, in
ways that agree with each other. No guess reaches the compiler, which would build it into a graph.
"""

import collections
import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchext.errors import BuildError
from torchext.gpu import host_weights, layouts, memory, sparse
from torchext.gpu.failures import user_frame
from torchext.gpu.reads import note_on_read
from torchext.gpu.shapes import SHAPES
from torchext.gpu.stand_ins import refusal
from torchext.gpu.state import VirtualGpu

aten = torch.ops.aten

_GUESSES_IN_ONE_PLACE = 10_000
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = {"set_", "as_strided_", "is_set_to", "is_pinned"}
_OVERWRITING = {"copy_", "fill_", "zero_"}
_UNINITIALIZED = {"empty", "empty_strided"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm"}
_CHOOSING = {"argmax", "argmin", "max", "min", "topk", "multinomial"}


@dataclass(frozen=True)
class _Operator:
    call: Any
    name: str
    is_view: bool
    has_values: bool
    is_foreign: bool  # an extension's, for the GPU alone

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A number that C++ wrapped in a tensor arrives unwrapped, and few operators take it back so."""
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return args
        first = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        return tuple(
            torch.tensor(arg, dtype=torch.result_type(first, arg), device="cpu")
            if isinstance(arg, int | float) and isinstance(argument.type, torch.TensorType)
            else arg
            for arg, argument in zip(args, self.call._schema.arguments, strict=False)
        )

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, bool]]:
        """Each tensor that a call changes, and whether its earlier values do not matter."""
        return [
            (tensor, argument.is_out or self.name in _OVERWRITING)
            for at, argument in enumerate(self.call._schema.arguments)
            if argument.is_write
            for tensor in tree_leaves(args[at] if at < len(args) else kwargs.get(argument.name))
            if tensor is not None
        ]


@functools.cache
def _operator(call: Any) -> _Operator:
    if isinstance(call, str):
        call = torch._library.utils.lookup_op(call)
    name = call._schema.name.removeprefix("aten::")
    is_random = torch.Tag.nondeterministic_seeded in call.tags
    is_view, has_values = call.is_view or name in _ONLY_METADATA, not is_random and name not in _UNINITIALIZED
    is_foreign = call.namespace != "aten" and not call.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    return _Operator(call, name, is_view, has_values, is_foreign)


def evaluate(name: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = _operator(name)
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisablePythonDispatcher(),
    ):
        if operator.name == "record_stream":
            return None
        if operator.is_view:  # these kernels touch no data, so the CPU's serve any device
            return operator.call.redispatch(_CPU, *args, **kwargs)
        if operator.name.startswith("_to_sparse"):
            return sparse.on_host(operator.call, args, kwargs)
        if operator.name == "resize_":
            return _resize(args[0], _meta(args[0]).resize_(*args[1:], **kwargs))
        if operator.name == "copy_" and torch.nn.parameter.is_lazy(args[1]):
            return args[0]  # it has no elements yet, and raises if it is asked for its shape
        if operator.name == "copy_" and not args[0].is_cuda:
            values = _read(operator, args[1])
            is_done = not memory.has_values(args[1]) and host_weights.blank(args[0])
            return args[0] if is_done else args[0].copy_(values)
        return _compute(operator, operator.with_tensors(args), kwargs)


def _compute(operator: _Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if memory.is_virtual(leaf)]
    index = kwargs["device"].index if kwargs.get("device") else inputs[0].device.index
    written = operator.written(args, kwargs)
    if operator.name in _PRODUCTS:
        memory.take_workspace(index)
    if operator.is_foreign and not operator.call._schema.returns:  # its schema says it all
        for tensor, _ in written:
            memory.forget(tensor)
        return None
    originals: dict[int, tuple[Any, Any]] = {}

    def call(convert: Callable[[Any], Any], device: str) -> Any:
        def stand_in(tensor: Any) -> Any:
            made = convert(tensor) if tensor.is_cuda or device == "meta" else tensor
            originals[id(made)] = made, tensor
            return made

        new_args, new_kwargs = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
        kernel = SHAPES.get(operator.call.name().removeprefix("aten::")) if device == "meta" else None
        return (kernel or operator.call)(
            *new_args, **{**new_kwargs, **({"device": device} if "device" in kwargs else {})}
        )

    def adopt(result: Any) -> Any:
        if id(result) in originals:
            return originals[id(result)][1]
        return memory.allocate(result.shape, result.stride(), result.dtype, index)

    try:
        shapes = layouts.as_on_a_gpu(operator.call, call(_meta, "meta"), args, kwargs)
    except RuntimeError as error:
        outs = [kwargs[argument.name] for argument in operator.call._schema.arguments if argument.is_out]
        if _needs_values(operator):
            shapes = call(functools.partial(_read, operator), "cpu")
        elif not isinstance(error, NotImplementedError):
            raise
        elif outs:
            # Inductor calls `out` variants that have no meta kernel, with results of the right shape.
            for out in outs:
                memory.forget(out)
            return outs[0] if len(outs) == 1 else tuple(outs)
        elif operator.is_foreign:
            raise NotImplementedError(f"{operator.name} has no fake implementation to answer it") from None
        else:
            shapes = _on_zeros(operator, call, inputs)
    for made, tensor in originals.values():
        if made.shape != tensor.shape:  # an `out` argument
            _resize(tensor, made)
    results = tree_map_only(torch.Tensor, adopt, shapes)
    changed = [tensor for tensor, _ in written if tensor.is_cuda]
    outputs = [*changed, *(leaf for leaf in tree_leaves(results) if memory.is_virtual(leaf))]

    replaced = {id(tensor) for tensor, overwritten in written if overwritten and memory.fills_storage(tensor)}

    def all_read(test: Callable[[Any], bool]) -> bool:  # an `out` may be an operand as well
        return not collections.Counter(id(t) for t in inputs if not test(t)) - collections.Counter(replaced)

    def values(tensor: Any) -> Any:
        is_kept = memory.has_values(tensor) or any(tensor is each for each in changed)
        return memory.values(tensor) if is_kept else torch.zeros_like(_meta(tensor), device="cpu")

    is_known, is_given = all_read(memory.is_known), all_read(memory.has_values)
    steers = not (any(t.is_floating_point() or t.is_complex() for t in outputs) or _is_compiling())
    is_open = operator.name in _CHOOSING and not (is_given and operator.has_values)
    if is_open and _choose(operator, args, kwargs, outputs):
        return results
    is_wanted = (is_given or steers) and operator.has_values and (outputs or written)
    if is_wanted and _affordable([*inputs, *outputs]):
        try:
            computed = call(values, "cpu")
        except (RuntimeError, IndexError):
            pass  # the CPU lacks this operator or type, so the values stay unknown
        else:
            for output, value in zip(tree_leaves(results), tree_leaves(computed), strict=True):
                if memory.is_virtual(output) and output.shape == value.shape and id(value) not in originals:
                    memory.values(output).copy_(value)
            for output in outputs:
                memory.mark(output, guessed=not is_known)
            return results
    for tensor, _ in written:
        memory.forget(tensor)
    return results


def _choose(operator: _Operator, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]) -> bool:
    """Guesses indices that go round: experts get equal loads, and a token is unlikely to end a text."""
    source, indices = args[0], outputs[-1]
    names = (argument.name for argument in operator.call._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    is_value = operator.name in ("max", "min") and "dim" not in given
    if is_value or _is_compiling() or not (source.dim() and source.numel() and memory.is_small(indices)):
        return False
    dimension = given.get("dim", None if operator.name.startswith("arg") else -1)
    choices = source.numel() if dimension is None else source.size(dimension)
    for output in outputs:
        memory.forget(output)
    turns = torch.arange(indices.numel(), device="cpu").view(indices.shape)
    memory.values(indices).copy_((turns + choices // 2) % choices)
    memory.mark(indices, guessed=True)
    return True


def _meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _resize(tensor: Any, like: Any) -> Any:
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    needed = offset * tensor.element_size() + _meta(like).untyped_storage().nbytes()
    if needed > storage.nbytes():
        storage = memory.allocate_storage(needed, tensor.device.index)
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, offset, like.shape, like.stride()
    )


def _on_zeros(operator: _Operator, call: Callable[..., Any], inputs: list[Any]) -> Any:
    """With no meta kernel, the CPU's gives the shapes. It lacks some types that a GPU's has."""
    try:
        return call(lambda tensor: torch.zeros_like(_meta(tensor), device="cpu"), "cpu")
    except NotImplementedError as error:
        half = next((t.dtype for t in inputs if t.dtype in (torch.float16, torch.bfloat16)), None)
        if not half or "backend" in str(error):
            raise refusal(f"operator {operator.call.name()}") from None

    def widened(tensor: Any) -> Any:
        return torch.zeros_like(
            _meta(tensor), device="cpu", dtype=torch.float32 if tensor.dtype == half else None
        )

    return tree_map_only(
        torch.Tensor, lambda t: t.to(half) if t.dtype == torch.float32 else t, call(widened, "cpu")
    )


def _needs_values(operator: _Operator) -> bool:
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.call.tags))


def _is_compiling() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def _affordable(tensors: list[Any]) -> bool:
    """A graph's constants must keep their values, whatever their size."""
    return _is_compiling() or all(map(memory.is_small, tensors))


def _read(operator: _Operator, tensor: Any) -> Any:
    """Its values. The model's own code gets guesses or zeros for unknown ones, so that it goes on."""
    if memory.is_known(tensor):
        return memory.values(tensor)
    gpu = VirtualGpu.current
    if _is_compiling():
        raise BuildError(
            f"compiling {gpu.label} needs a tensor's values, which a virtual GPU does not have",
            hint="turn freezing off, or record the model on one node",
        )
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    frame = user_frame(stack[::-1])
    place = f"{frame.filename}:{frame.lineno}" if frame else f"the operator {operator.name}"
    gpu.guesses += 1
    if not place.startswith(gpu.readers):
        gpu.reads[place] += 1
        if gpu.reads[place] > _GUESSES_IN_ONE_PLACE:
            gpu.leave_loop(place)
        gives_floats = tensor.is_floating_point() and operator.name in ("copy_", "_local_scalar_dense")
        gpu.note(note_on_read(place, stack, gives_floats))
    if memory.has_values(tensor):
        return memory.values(tensor)
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
