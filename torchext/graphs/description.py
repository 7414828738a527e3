"""The Python that torch runs while it compiles a graph, described as exactly as a kernel's.

Torch's key has only the name of a custom operator, and so misses its backward formula and its decomposition.
"""

import functools
import inspect
import site
import sys
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from torchext.compiler.fingerprint import Fingerprint
from torchext.keys.values import Opaque
from torchext.needs import private
from torchext.targets.installed import file_digest

_TORCHS_OPERATORS = (
    *("aten", "prim", "prims", "higher_order", "inductor", "inductor_prims", "rngprims", "debugprims"),
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"),
    *("fsdp", "mkl", "mkldnn", "onednn", "quantized", "_quantized", "profiler", "streams"),
)
_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, complex)
_TUNER = (
    *("fn", "values", "configs", "keys", "reset_to_zero", "restore_value"),
    *("early_config_prune", "perf_model", "configs_top_k"),
)
# What AOTAutograd may do to an operator, and the dispatcher's keys for the kernels that it then runs.
TRANSFORMS = {
    "trace": ("CompositeImplicitAutograd", "Functionalize"),
    "autocast": ("AutocastCUDA", "AutocastCPU"),
    "vmap": ("FuncTorchBatched",),
    "autograd": ("Autograd", "AutogradCUDA", "AutogradCPU"),
}
_accounted = ContextVar[set[types.CodeType]]("accounted")


def is_foreign(function: Any) -> bool:
    """Whether this is Python of the user's or of another library's, whatever name it has been given."""
    if not isinstance(function, types.FunctionType):
        return False
    home = function.__globals__.get("__name__")
    return not _is_torchs(home) and home not in ("contextlib", "functools")  # these only wrap another


def _is_torchs(module: object) -> bool:
    return str(module).partition(".")[0] in ("torch", "torchext")  # a virtual GPU stands in for some of torch


def custom_overloads(target: Any) -> list[Any]:
    if isinstance(target, torch._ops.OpOverloadPacket):
        overloads = (getattr(target, name) for name in sorted(target.overloads()))
        return [each for each in overloads if custom_overloads(each)]
    is_custom = isinstance(target, torch._ops.OpOverload) and target.namespace not in _TORCHS_OPERATORS
    return [target] if is_custom else []


class Description(Fingerprint):
    """Takes torch's own functions by name. `transforms` are those still to come: none, once lowered."""

    def __init__(self, transforms: Collection[str] = ()) -> None:
        super().__init__()
        self._transforms = transforms

    def traced_python(self, operator: Any, *, is_nested: bool = False) -> tuple[Any, ...]:
        """What AOTAutograd would run in place of a custom operator, or around it. Empty for a plain call.

        One that a formula or another operator calls is not differentiated.
        """
        if not (transforms := set(self._transforms) - ({"autograd"} if is_nested else set())):
            return ()
        name = operator.name()
        found = [*operator.py_kernels.values(), *operator.python_key_table.values()]
        if definition := private("_library.custom_ops").OPDEFS.get(name):
            found += definition._torch_dispatch_fns.values()
            if "autograd" in transforms:
                found += definition._backward_fn, definition._setup_context_fn
                transforms.remove("autograd")
        else:
            found += (
                private("_library.simple_registry").singleton.find(name).torch_dispatch_rules._data.values()
            )
        for key in (key for transform in sorted(transforms) for key in TRANSFORMS[transform]):
            if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):  # which does not give it back
                raise Opaque(f"the {key} kernel of {name}")
        return tuple(filter(None, found))

    def _compound(self, value: Any, kind: type) -> str:
        if isinstance(value, _VALUES) or (_is_torchs(kind.__module__) and hasattr(kind, "__members__")):
            return repr(value)
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return self._operator(value)
        if isinstance(value, private("_library.custom_ops").CustomOpDef):
            return self._describe(value._opoverload)
        if kind is functools.partial:
            return f"partial {self._describe((value.func, value.args, value.keywords))}"
        if kind.__module__ == "triton.runtime.autotuner":
            return self._tuner(value)
        if name := _torchs_name(value):
            return name
        if kind is types.FunctionType and not is_foreign(value) and value.__closure__:  # torch's decorator
            cells = tuple(cell.cell_contents for cell in value.__closure__)
            return f"{value.__code__.co_name} {self._describe(cells)}"
        return super()._compound(value, kind)

    def _python_function(self, function: Any) -> str:
        account_for(function)
        return super()._python_function(function)

    def _operator(self, operator: Any) -> str:
        if not _is_torchs(type(operator).__module__):
            raise Opaque(f"the higher-order operator {operator}")
        lowerings = private("_inductor.lowering").lowerings
        parts = [
            (str(each._schema), sorted(map(str, each.tags)), self.traced_python(each, is_nested=True))
            for each in custom_overloads(operator)
        ]
        lowered = [foreign_part(lowerings.get(each)) for each in custom_overloads(operator)]
        return f"{operator} {self._describe((parts, lowered))}" if parts else str(operator)

    def _tuner(self, tuner: Any) -> str:
        """`@triton.autotune`, `@triton.heuristics` or a config, as far as torch reads them."""
        if hasattr(tuner, "all_kwargs"):
            return f"Config {self._describe(tuner.all_kwargs())}"
        return f"{type(tuner).__name__} {self._describe(tuple(getattr(tuner, n, None) for n in _TUNER))}"

    def _jit_function(self, function: Any) -> str:
        return f"{super()._jit_function(function)} {unspecialised(function)}"


def unspecialised(kernel: Any) -> list[tuple[str, bool, bool]]:
    found = (
        (p.name, p.do_not_specialize, p.do_not_specialize_on_alignment) for p in getattr(kernel, "params", ())
    )
    return [each for each in found if any(each[1:])]


def users_code(value: Any) -> str | None:
    """The description of a function in a setting, of which a pickle would hold only the name."""
    is_users = is_foreign(value) and str(value.__module__).partition(".")[0] not in sys.stdlib_module_names
    return Description().describe(value) if is_users else None


def described_or_versioned(function: Any) -> str:
    """For what no later form of a graph shows. Its package's version may stand for one that is `Opaque`."""
    try:
        return Description().describe(function)
    except Opaque:
        home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", "")
        version = getattr(sys.modules.get(home.partition(".")[0]), "__version__", None)
        if not version or home.startswith("unittest"):
            raise
        account_for(function)
        name, path = (
            getattr(function, "__qualname__", type(function).__qualname__),
            inspect.getfile(sys.modules[home]),
        )
        is_installed = path.startswith(tuple(site.getsitepackages()))
        return f"{name} {version}" + ("" if is_installed else f" {file_digest(path).hex()}")


def account_for(value: Any) -> None:
    """Something that is stored stands for this function, or for this object's methods."""
    members = (
        [value]
        if inspect.isfunction(value)
        else [m for kind in type(value).__mro__ for m in vars(kind).values()]
    )
    codes = [each.__code__ for each in members if inspect.isfunction(each)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    _accounted.get(set()).update(codes)


@contextmanager
def accounting(codes: set[types.CodeType]) -> Iterator[None]:
    """`codes` gains all that is described or accounted for meanwhile."""
    token = _accounted.set(codes)
    try:
        yield
    finally:
        _accounted.reset(token)


def foreign_part(function: Any) -> Any:
    """The function under torch's decorators, if it is not torch's own."""
    while function is not None and not is_foreign(function):
        function = getattr(function, "__wrapped__", None) or getattr(function, "func", None)
    return function


def _torchs_name(value: Any) -> str | None:
    if not callable(value) or is_foreign(value):
        return None
    module = getattr(getattr(value, "__objclass__", value), "__module__", None)
    name = getattr(value, "__qualname__", None)
    if not (name and _is_torchs(module)) or isinstance(value, types.MethodType):
        return None
    if "<" in name and getattr(sys.modules[str(module)], value.__name__, None) is not value:
        return None
    if module == "torch.distributed.distributed_c10d":
        raise Opaque(f"what {name}() answers")
    return f"{module}.{value.__name__}"
