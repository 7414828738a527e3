"""What each node calls on which others, with no names of variables or groups, and no index of its GPU."""

import hashlib
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from torchext.graphs.description import Description, account_for, custom_overloads, is_foreign, unspecialised
from torchext.graphs.inspection import all_nodes
from torchext.keys.key import ANNOTATION
from torchext.keys.values import Opaque
from torchext.needs import private

THE_GPU = "the graph's GPU"
# What a program, or AOTAutograd, notes on a node for the stages that follow. Torch's key has none of them.
_NOTES = ("recompute", "user_cache_hash", "user_visible_output_idxs", "original_output_strides")
_SIDE_TABLE = ("kernel_idx", "constant_args_idx")


class Structure:
    """`dumps` is torch's pickler for keys. Raises `Opaque` if the graph runs what cannot be described."""

    def __init__(
        self,
        gm: Any,
        dumps: Callable[[Any], bytes],
        index: int | None,
        groups: Sequence[str],
        transforms: Collection[str],
    ) -> None:
        self._dumps, self._index, self._groups = dumps, index, groups
        self._is_lowered, self._description = not transforms, Description(transforms)
        self._targets: dict[Any, str] = {}
        self._numbers: dict[Any, int] = {}
        # By name, for a miss to tell: the user's operators and kernels, and what else torch's key lacks.
        self.parts: dict[str, list[str]] = {}
        self.unaided: set[str] = set()  # those parts for which torch's key was enough
        modules = {module: number for number, module in enumerate(gm.modules())}
        lines = [
            self._line(node, module, modules)
            for module in modules
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
        ]
        self.digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()

    def _line(self, node: Any, module: Any, modules: dict[Any, int]) -> str:
        self._numbers[node] = len(self._numbers)
        args, kwargs, target = node.args, dict(node.kwargs), ""
        if node.op in ("get_attr", "call_module"):
            target = self._held(operator.attrgetter(node.target)(module), modules)
        elif node.op in ("call_function", "call_method"):
            if (target := self._targets.get(node.target, "")) == "":
                target = self._targets[node.target] = self._target(node)
            if user_kernel(node):
                kwargs |= dict.fromkeys(_SIDE_TABLE, self._kernel(*user_kernel(node)))
            elif not custom_overloads(node.target):
                args, kwargs = without_device(node, args, kwargs, self._index)
        notes = {name: node.meta[name] for name in _NOTES if node.meta.get(name)}
        for name, value in (notes | node.meta.get("custom", {})).items():
            if name != "call_id":  # a counter of this process
                text = f"{self._numbers[node]} {self._value(value)}"
                self._add(f"{ANNOTATION}{name}", text, is_unaided=name == "fallback_to_eager")
        return f"{node.op} {target} {self._value(args)} {self._value(kwargs)}"

    def _held(self, value: Any, modules: dict[Any, int]) -> str:
        if isinstance(value, torch.fx.GraphModule):
            return f"graph {modules[value]}"
        if isinstance(value, torch.Tensor) or type(value).__module__ == "torch.utils._pytree":
            return self._value(value)
        # Such as a device mesh. A lowered graph is given this process's own when it is loaded.
        if not self._is_lowered or isinstance(value, torch.nn.Module):
            raise Opaque(f"a {type(value).__name__}")
        return type(getattr(value, "real_obj", value)).__qualname__

    def _target(self, node: Any) -> str:
        target = node.target
        if node.op == "call_method":
            if is_foreign(method := getattr(torch.Tensor, target, None)):
                self._add(f"Tensor.{target}", self._description.describe(method))
            return str(target)
        name = f"{getattr(target, '__module__', None)}.{getattr(target, '__name__', None)}"
        vouched = (
            node.meta.get("user_cache_hash")
            or name in torch._inductor.config.unsafe_marked_cacheable_functions
        )
        if vouched or name.startswith("einops."):
            account_for(target)
        if vouched or (name.startswith("builtins.") and isinstance(target, types.BuiltinFunctionType)):
            return name
        if name.startswith("einops."):
            self._add("einops", sys.modules["einops"].__version__, is_unaided=True)
            return name
        for each in custom_overloads(target):
            python = self._description.traced_python(each)
            self._add(f"the operator {each.name()}", self._description.describe((each, python)), not python)
        return self._value(target)

    def _kernel(self, kernel: Any, constants: Any) -> str:
        """All that Inductor reads of it but its source, which torch's key has."""
        function = kernel.fn if (configs := getattr(kernel, "configs", None)) else kernel
        lists = [getattr(kernel, name, None) for name in ("reset_to_zero", "restore_value")]
        more = (
            *lists,
            {p.name: p.default for p in function.params if p.has_default},
            unspecialised(function),
        )
        name = f"the Triton kernel {function.__name__}"
        self._add(
            name, self._value(([each.all_kwargs() for each in configs or ()], more)), is_unaided=not any(more)
        )
        return f"{name} {len(self.parts[name])} {self._value(constants)}"

    def _add(self, name: str, text: str, is_unaided: bool = False) -> None:
        if is_unaided and name not in self.parts:
            self.unaided.add(name)
        elif not is_unaided:
            self.unaided.discard(name)
        self.parts.setdefault(name, []).append(text)

    def _value(self, value: Any) -> str:
        if isinstance(value, torch.fx.Node):
            return f"%{self._numbers[value]}"
        if type(value) is str and value in self._groups:
            return f"group {self._groups.index(value)}"
        if type(value) in (type(None), bool, int, str):
            return repr(value)
        if isinstance(value, tuple | list):
            return (
                f"{type(value).__name__}{getattr(value, '_fields', '')}({', '.join(map(self._value, value))})"
            )
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._value(k)}: {self._value(v)}' for k, v in value.items())}}}"
        if isinstance(value, slice):
            return f"slice {self._value((value.start, value.stop, value.step))}"
        if is_the_gpu(value, self._index):
            return THE_GPU
        is_data = not callable(value) or type(value).__module__ == "torch._dynamo.utils"  # NumPy's functions
        if is_data and not isinstance(value, float | torch.dtype):
            return hashlib.sha256(self._dumps(value)).hexdigest()
        return self._description.describe(value)


def without_device(node: Any, args: Any, kwargs: dict[str, Any], index: int | None) -> tuple[Any, Any]:
    """Where torch takes a device, it takes its name or its number too."""

    def as_device(value: Any) -> Any:
        is_ours = index is not None and type(value) in (int, str) and value in (index, f"cuda:{index}")
        return torch.device("cuda", index) if is_ours else value

    if node.target in ("to", "cuda") and len(args) > 1:
        args = (args[0], as_device(args[1]), *args[2:])
    return args, {**kwargs, "device": as_device(kwargs["device"])} if "device" in kwargs else kwargs


def is_the_gpu(value: Any, index: int | None) -> bool:
    return type(value) is torch.device and index is not None and value == torch.device("cuda", index)


def user_kernel(node: Any) -> tuple[Any, ...]:
    """The Triton kernel that a node launches and its constant arguments, which lie in a table."""
    if not (isinstance(node.target, torch._ops.HigherOrderOperator) and _SIDE_TABLE[0] in node.kwargs):
        return ()
    table = private("_higher_order_ops.triton_kernel_wrap").kernel_side_table
    kernel, constants = (node.kwargs[name] for name in _SIDE_TABLE)
    return table.get_kernel(kernel), table.get_constant_args(constants)


def users_text(gm: Any) -> Iterator[str]:
    """The strings that a graph's code quotes, which only look like torch's own words."""
    for node in all_nodes(gm):
        values = (node.args, node.kwargs)
        if launch := user_kernel(node):
            function = launch[0].fn if hasattr(launch[0], "configs") else launch[0]
            wrapper = private("_inductor.codegen.wrapper")
            yield wrapper.user_defined_triton_kernel_transitive_closure_source_code(function)
            values = (values, launch[1])
        found: list[Any] = []
        torch.fx.node.map_aggregate(values, found.append)
        yield from (value for value in found if isinstance(value, str))
