"""Dynamo's graph, with the state that it was captured under, carried to a virtual GPU.

The graph still calls torch's public functions, so tracing it there on GPU tensors makes the choices
that the GPU would (attention, norms, layouts), even if it was captured on the CPU.
"""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from torchext.errors import UnsupportedError
from torchext.graphs import inspection
from torchext.keys.values import hash_of
from torchext.needs import private

_HINT = "prebuild the model with `torchext build`, or record a run on one node"
_CONFIGS = ("_inductor.config", "_functorch.config")
_NODE_NOTES = ("unbacked_bindings", "custom", "recompute", "ac_graph_id")


@dataclass(frozen=True)
class _Input:
    """A graph's input. Its sizes may be symbolic."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: Any
    on_gpu: bool
    requires_grad: bool
    is_parameter: bool
    value: Any  # the symbol of a Python float that Dynamo passes as a tensor

    def make(self) -> Any:
        device = "cuda:0" if self.on_gpu else "cpu"
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        if not isinstance(self.offset, int) or self.offset:
            extent = self.offset + tensor.untyped_storage().nbytes() // tensor.element_size()
            tensor = tensor.new_empty(extent).as_strided(self.shape, self.strides, self.offset).detach()
        tensor._is_param, tensor.item_memo = self.is_parameter, self.value
        return tensor.requires_grad_(self.requires_grad)


def take(gm: Any, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]) -> tuple[str, bytes]:
    """A digest that is the same in every run of the same graph, and the snapshot."""
    from_cpu = not inspection.gpu_indices(gm, inputs)
    device_type = "cpu" if from_cpu else "cuda"
    autocasts = torch.is_autocast_enabled(device_type)  # its dtype is in later releases' key even if not
    placeholders = gm.graph.find_nodes(op="placeholder")
    # The pieces of a graph that DDP has split come with fake inputs instead of Dynamo's notes.
    values = [node.meta.get("example_value", value) for node, value in zip(placeholders, inputs, strict=True)]
    state = {
        "inputs": [_describe(value, from_cpu) for value in values],
        "static": [
            bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")) for node in placeholders
        ],
        "grad": torch.is_grad_enabled(),
        "autocast": (torch.get_autocast_dtype(device_type if autocasts else "cuda"), autocasts),
        "dtype": torch.get_default_dtype(),
        "precision": torch.backends.cuda.matmul.fp32_precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "configs": {name: _changed(private(name)) for name in _CONFIGS},
        "compile": {"mode": mode, "options": dict(options)},
    }
    copy = _bare_copy(gm, from_cpu)
    code = [module.code for module in copy.modules() if isinstance(module, torch.fx.GraphModule)]
    graph = _dumps({**state, "graph": copy})
    return hash_of([code, repr(state)]), pickle.dumps((_user_code(gm), graph))


def replay(snapshot: bytes, backend: Callable[..., Any]) -> None:
    """On a virtual GPU: hand the graph to `backend`, as Dynamo did where it was captured."""
    (modules, libraries, kernels, constants), graph = pickle.loads(snapshot)
    for library in libraries:
        torch.ops.load_library(library)
    for module in modules:
        import_module(module)
    table = private("_higher_order_ops.triton_kernel_wrap").kernel_side_table
    table.id_to_kernel = {
        index: getattr(import_module(home), name) for index, (home, name) in kernels.items()
    }
    table.kernel_to_id = {kernel: index for index, kernel in table.id_to_kernel.items()}
    table.constant_args = constants
    _compile(graph, backend)


def _compile(graph: bytes, backend: Callable[..., Any]) -> None:
    shape_env = private("fx.experimental.symbolic_shapes").ShapeEnv()
    fake_mode = torch._subclasses.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    state = private("fx._graph_pickler").GraphPickler.loads(graph, fake_mode)
    with fake_mode:
        inputs = [item.make() if isinstance(item, _Input) else item for item in state["inputs"]]
    # Dynamo has settled which floats are constants, and there is none here to be sent back about them.
    for symbol in shape_env.var_to_range:
        private("_dynamo.symbolic_convert").TensorifyState.specialize(str(symbol))
    gm = state["graph"]
    for module in gm.modules():
        module.recompile()
    # AOTAutograd saves parameters for the backward freely, and knows them only by these marks of Dynamo's.
    gm.meta["dynamo_compile_id"], gm._param_name_to_source = None, {}
    for node, value, static in zip(
        gm.graph.find_nodes(op="placeholder"), inputs, state["static"], strict=True
    ):
        node._dynamo_source = private("_dynamo.source").LocalSource(node.name)
        node.meta |= {
            "example_value": value,
            "tensor_dict": {"_dynamo_static_input_type": static and "unguarded"},
        }
    torch.set_default_dtype(state["dtype"])
    torch.backends.cuda.matmul.fp32_precision = state["precision"]
    torch.use_deterministic_algorithms(state["deterministic"])
    with ExitStack() as stack:
        for name, values in state["configs"].items():
            stack.enter_context(private(name).patch(values))
        stack.enter_context(torch.set_grad_enabled(state["grad"]))
        stack.enter_context(torch.autocast("cuda", *state["autocast"]))
        stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(fake_mode)))
        stack.enter_context(private("_dynamo.utils").get_metrics_context())
        backend(gm, inputs, **state["compile"])


def _describe(value: Any, from_cpu: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if type(value) is not torch._subclasses.FakeTensor or value.layout != torch.strided:
        raise UnsupportedError(
            f"its graph takes a {type(value).__name__} with layout {value.layout}", hint=_HINT
        )
    # Python's floats and an optimizer's step counts stay on the CPU on a node too.
    is_scalar = value.dim() == 0 and value.is_floating_point() and not value.requires_grad
    return _Input(
        tuple(value.shape),
        value.stride(),
        value.storage_offset(),
        value.dtype,
        not is_scalar if from_cpu else value.is_cuda,
        value.requires_grad,
        isinstance(value, torch.nn.Parameter),
        value.item_memo if isinstance(value.item_memo, torch.SymFloat) else None,
    )


def _changed(config: Any) -> dict[str, Any]:
    """The plain settings that the program has changed. The defaults depend on the GPU."""
    changed = config._get_dict(ignored_prefixes=["_", "compile_threads", "trace."], skip_default=True)
    return {name: value for name, value in changed.items() if isinstance(value, bool | int | float | str)}


def _bare_copy(gm: Any, from_cpu: bool) -> Any:
    """The graph without Dynamo's notes, and with the device that it ran on replaced by the first GPU."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device) and (value.type == "cuda" or (from_cpu and value.type == "cpu")):
            return torch.device("cuda", 0)
        if isinstance(value, str) and (value.startswith("cuda:") or (from_cpu and value == "cpu")):
            return "cuda"
        return value

    graph, attributes = torch.fx.Graph(), {}
    graph.output(graph.graph_copy(gm.graph, {}))
    for node in graph.nodes:
        node.type, node.meta = None, {name: node.meta[name] for name in _NODE_NOTES if name in node.meta}
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        if node.op in ("get_attr", "call_module"):
            held = private("fx.graph_module")._get_attr(gm, node.target)
            if not isinstance(held, torch.fx.GraphModule):
                raise UnsupportedError(f"its graph holds a {type(held).__name__} of this process", hint=_HINT)
            attributes[node.target] = _bare_copy(held, from_cpu)
    return torch.fx.GraphModule(attributes, graph)


def _dumps(state: Mapping[str, Any]) -> bytes:
    pickling = private("fx._graph_pickler")

    def reducer_override(pickler: Any, value: Any) -> Any:
        if isinstance(value, torch.SymFloat):
            return _sym_float, (value.node.expr, value.node.shape_env, value.node.hint)
        return pickling.GraphPickler.reducer_override(pickler, value)

    pickler: Any = type("Pickler", (pickling.GraphPickler,), {"reducer_override": reducer_override})
    data: bytes = pickler.dumps(state, pickling.Options(ops_filter=None))
    return data


def _sym_float(expression: Any, shape_env: Any, hint: float) -> Any:
    return torch.SymFloat(private("fx.experimental.sym_node").SymNode(expression, shape_env, float, hint))


def _user_code(gm: Any) -> tuple[list[str], list[str], dict[int, tuple[str, str]], dict[int, Any]]:
    """What a worker must load for the graph's custom operators and Triton kernels."""
    table = private("_higher_order_ops.triton_kernel_wrap").kernel_side_table
    modules, kernels, constants = set(), {}, {}
    for node in inspection.all_nodes(gm):
        if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            modules |= _homes_of_operator(node.target)
        elif "kernel_idx" in node.kwargs and "constant_args_idx" in node.kwargs:
            kernel, arguments = node.kwargs["kernel_idx"], node.kwargs["constant_args_idx"]
            kernels[kernel] = _home_of_kernel(table.get_kernel(kernel))
            constants[arguments] = table.get_constant_args(arguments)
    return sorted(modules), sorted(torch.ops.loaded_libraries) if modules else [], kernels, constants


def _homes_of_operator(operator: Any) -> set[str]:
    name = getattr(operator, "overloadpacket", operator)._qualified_op_name
    if definition := private("_library.custom_ops").OPDEFS.get(name):
        function = definition._abstract_fn or definition._init_fn
    else:
        fake = private("_library.simple_registry").singleton.find(name).fake_impl.kernel
        function = getattr(fake, "func", None)
    return {_importable(function, name)} if function else set()


def _home_of_kernel(kernel: Any) -> tuple[str, str]:
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    home = _importable(function, function.__name__)
    for name, value in vars(sys.modules[home]).items():
        if value is kernel:
            return home, name
    raise UnsupportedError(f"the Triton kernel {function.__name__} is not a global of {home}", hint=_HINT)


def _importable(function: Any, what: str) -> str:
    if function.__module__ == "__main__":
        raise UnsupportedError(
            f"{what} is defined in the main script, which a worker cannot import",
            hint="move it to a module of its own",
        )
    return str(function.__module__)
