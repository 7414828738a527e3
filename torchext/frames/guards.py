"""Dynamo's guards, kept as the calls that built their C++ tree, and built again around a live frame.

None is dropped. One that holds an object is given the live one, once that has the recorded print.
"""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchext.frames.facts import KEYS
from torchext.frames.order import BY_POSITION
from torchext.frames.prints import PLAIN, Prints, Stale
from torchext.graphs.entry import Unstorable
from torchext.keys.withholding import digested
from torchext.needs import private
from torchext.patching import Patches

Step = tuple[Any, ...]  # what to do, the number of the manager to do it to, and its arguments
Scope = Mapping[str, Any]


def _nth(keys: Any, index: int) -> Any:
    return list(dict.keys(keys) if isinstance(keys, dict) else keys)[index]


# How each kind of manager gets its value from its parent's.
_ACCESSORS: dict[str, Callable[..., Any]] = {
    "framelocals": lambda of, key: of[key[0]],
    "getattr": lambda of, attr: getattr(of, attr),
    "generic_getattr": lambda of, attr: object.__getattribute__(of, attr),
    "get_generic_dict": lambda of: of.__dict__,
    "getitem": lambda of, key: of[key],
    "dict_getitem": lambda of, key: dict.__getitem__(of, key) if isinstance(of, dict) else of[key],
    "list_getitem": lambda of, key: list.__getitem__(of, key),
    "tuple_getitem": lambda of, key: tuple.__getitem__(of, key),
    "set_getitem": _nth,
    "get_key": _nth,
    "get_value": lambda of, index: dict.__getitem__(of, _nth(of, index)),
    "type": type,
    "type_dict": lambda of: dict(of.__dict__),
    "type_mro": lambda of: of.__mro__,
    "code": lambda of: of.__code__,
    "closure": lambda of: of.__closure__,
    "func_defaults": lambda of: of.__defaults__,
    "func_kwdefaults": lambda of: of.__kwdefaults__,
    "tensor_property_storage_offset": lambda of, idx: of.storage_offset(),
    "grad": lambda of: of.grad,
    "weakref_call": lambda of: of(),
    "call_function_no_args": lambda of: of(),
    "lambda": lambda of, python_lambda: python_lambda(of),
}
# Guards whose arguments mean the same in any process.
_PORTABLE = {
    *(
        "length_check",
        "dict_length_check",
        "not_none",
        "no_hasattr",
        "dict_contains",
        "set_contains",
        "lambda",
    ),
    *("dual_level_match", "float_is_nan", "complex_is_nan", "dimension_marking", "default_device"),
    *("dynamic_indices", "fake_tensor_match", "ordered_dict_order"),
}
_SINGLETONS = ("true_match", "false_match", "none_match")


def _shape(tensor: Any, sizes: Sequence[int | None], strides: Sequence[int | None], prints: Prints) -> str:
    def known(ours: Sequence[int], guarded: Sequence[int | None]) -> list[Any]:
        return [
            "any" if wanted is None else size for size, wanted in zip(ours, [*guarded, *ours], strict=False)
        ]

    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return prints.outline(tensor)
    layout = f"{known(tensor.shape, sizes)} with strides {known(tensor.stride(), strides)}".replace("'", "")
    return f"{tensor.dtype} {layout} on {prints.outline(tensor.device)}, requires_grad={tensor.requires_grad}"


def _state(guard: Any) -> dict[str, Any]:
    # A graph's entry says if its code depends on the threads.
    return {name: value for name, value in json.loads(guard.__getstate__()).items() if name != "num_threads"}


def _dispatch_keys() -> list[int]:
    """Those of this thread, which a tensor's guard takes with its own."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return [each.raw_repr() for each in keys]


def _has_traced_hooks() -> bool:
    utils = private("_functorch._aot_autograd.utils")
    return bool(utils.saved_tensors_hooks_are_inlineable(utils.top_saved_tensors_hooks()))


# For each guard that is made from the live value: what must be as it was.
_PRINTS: dict[str, Callable[[Prints, Any], Any]] = {
    "type_match": lambda prints, value: prints.of_class(type(value)),
    "id_match": Prints.exact,
    "equals_match": Prints.exact,
    **dict.fromkeys(_SINGLETONS, Prints.outline),
    "mapping_keys": lambda prints, value: prints.outline(list(value.keys())),
    "dict_version": Prints.outline,
}


class Tape:
    def __init__(self) -> None:
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any], Any]] = []
        self.keys: set[Any] = set()  # of the dicts that guards go through
        self.places: list[tuple[str, Any]] = []  # the source of each value that they reach, and the value

    def attach(self, patches: Patches) -> None:
        """While Dynamo builds a frame's guards."""
        native, guards = torch._C._dynamo.guards, private("_dynamo.guards")
        self._calls.clear()
        self._dispatch_keys = _dispatch_keys()
        for kind in (native.GuardManager, native.RootGuardManager, native.DictGuardManager):
            for name in list(vars(kind)):
                if name.startswith(("add_", "set_")) or (
                    name.endswith("_manager") and name != "clone_manager"
                ):
                    self._watch(patches, kind, name)
        for name in filter(re.compile(r"install_\w+_guard").fullmatch, vars(native).keys() & vars(guards)):
            self._watch(patches, guards, name)

        def as_text(original: Any) -> Any:
            def add(
                builder: Any, parts: Any, verbose: Any, closure_vars: Any = None, is_epilogue: bool = True
            ) -> None:
                before = len(self._calls)
                original(builder, parts, verbose, closure_vars, is_epilogue)
                if {*(closure_vars or ())} <= {*guards.SYMPY_INTERP, *guards._get_closure_vars()}:
                    self._calls[before:] = [
                        ("python", (builder.guard_manager.root, [*parts], is_epilogue), {}, None)
                    ]
                else:
                    self._calls[before:] = [("a function of this process", (None,), {}, None)]

            return add

        patches.wrap(guards.GuardBuilder, "add_python_lambda_leaf_guard_to_root", as_text)

    def _watch(self, patches: Patches, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._calls.append((name, args, kwargs, result := original(*args, **kwargs)))
            return result

        patches.set(owner, name, call)

    def state(self, root: Any) -> Any:
        """Of the thread, as the root saw it."""
        return root.get_local_state() if hasattr(root, "get_local_state") else self._dispatch_keys

    def steps(self, root: Any, local: Scope, module: Scope, prints: Prints) -> list[Step]:
        numbers, values, names = {id(root): 0}, [local], ["L"]
        firsts: dict[int, int] = {}
        steps: list[Step] = []
        for call, args, kwargs, result in self._calls:
            kind = call.removeprefix("add_").removeprefix("install_").removesuffix("_guard")
            if kind == "set_compile_on_one_rank" and not args[1]:
                continue
            if kind == "no_tensor_aliasing":
                steps.append((kind, 0, [numbers[id(each)] for each in args[0]]))
            elif kind == "object_aliasing":
                steps.append((kind, numbers[id(args[0])], numbers[id(args[1])]))
            elif kind == "storage_overlapping":
                steps.append((kind, 0, *([numbers[id(each)] for each in side] for side in args[:2])))
            elif kind.removesuffix("_manager") in (*_ACCESSORS, "globals_dict") and result is not None:
                if id(result) not in numbers:
                    at, kind, keys = numbers[id(args[0])], kind.removesuffix("_manager"), dict(kwargs)
                    names.append(keys.pop("source"))
                    for name in ("example_value", "guard_manager_enum", "f_globals"):
                        keys.pop(name, None)
                    numbers[id(result)] = len(values)
                    values.append(
                        value := module if kind == "globals_dict" else _ACCESSORS[kind](values[at], **keys)
                    )
                    if type(key := value if kind == "get_key" else keys.get("key")) in KEYS:
                        self.keys.add(key)
                    if kind == "set_getitem":
                        keys["index"] = prints.positions(values[at]).index(keys["index"])
                    is_ordered = isinstance(result, torch._C._dynamo.guards.DictGuardManager)
                    steps.append(("manager", at, kind, keys, names[-1], is_ordered and _size(value, prints)))
            elif (at := numbers.get(id(args[0]), -1)) < 0 or kwargs:
                raise Unstorable(f"Dynamo guards it with {call}, which cannot be stored")
            else:
                try:
                    steps.append((kind, at, *_leaf(kind, args[1:], values[at], prints)))
                except Unstorable as error:
                    raise Unstorable(f"{error} (at {names[at]})") from None
                if kind == "id_match":
                    steps[-1] += (firsts.setdefault(id(values[at]), at),)
        self.places = list(zip(names, values, strict=True))
        return steps


def _size(value: Any, prints: Prints) -> str:
    return f"{len(value)} items in a {prints.of_class(type(value))}"


def _leaf(kind: str, args: Sequence[Any], value: Any, prints: Prints) -> Sequence[Any]:
    if kind in ("id_match", "type_match") and args[0] != id(value if kind == "id_match" else type(value)):
        raise Unstorable("it depends on an object that is made anew at each access")
    if kind == "equals_match" and prints.exact(args[0]) != prints.exact(value):
        raise Unstorable("a value changed while it was traced")
    if kind in _PRINTS:
        return [prints.withheld(_PRINTS[kind](prints, value))]
    if kind == "autograd_saved_tensors_hooks" and not _has_traced_hooks():
        return args[:-2]
    if kind == "tensor_match" and not any(args[8:]):
        return (
            prints.of_class(args[6]),
            _shape(value, args[1], args[2], prints),
            *args[1:3],
            args[7].raw_repr(),
        )
    if kind == "global_state":
        return [_state(args[0])]
    if kind == "torch_function_mode_stack":
        return [[prints.of_class(type(mode)) for mode in args[0]]]
    if kind in _PORTABLE:
        return args[:-2]
    if kind == "python":
        if BY_POSITION.search(str(args)):
            raise Unstorable("a guard takes a set's member by its position")
        return args
    raise Unstorable(f"Dynamo guards it with {kind}, which cannot be stored")


class Guards:
    """Raises `Stale` unless they hold. `wrapper` is then what Dynamo would have made."""

    def __init__(
        self, steps: Sequence[Step], state: Any, local: Scope, module: Scope, prints: Prints
    ) -> None:
        self._dynamo, self._native = private("_dynamo.guards"), torch._C._dynamo.guards
        self.wrapper = wrapper = self._dynamo.GuardManagerWrapper()
        if type(state) is list:
            prints.expect("the thread's set of dispatch keys", _dispatch_keys(), state)
        else:
            wrapper.root.set_local_state(state)
        wrapper.global_scope, wrapper.verbose_code_parts = {"G": module}, []
        wrapper.closure_vars = {**self._dynamo.SYMPY_INTERP, **self._dynamo._get_closure_vars()}
        wrapper.held = self._held = list[Any]()  # so that no other object gets a guarded address
        self._managers, self._values, self._names = [wrapper.root], list[Any]([local]), ["L"]
        self._module, self._prints, self._firsts = module, prints, dict[int, int]()
        for kind, at, *args in steps:
            if kind == "manager":
                self._descend(at, *args)
            elif kind in _PRINTS:
                self._bind(kind, at, *args)
            elif kind in _PORTABLE:
                text = f"{self._names[at]}: {kind} {[each for each in args if type(each) in PLAIN]}"
                getattr(self._managers[at], f"add_{kind}_guard")(*args, [text], None)
            else:
                getattr(self, f"_{kind}")(at, *args)
        if not wrapper.root.check(local):
            failed = "; ".join(wrapper.root.check_verbose(local).verbose_code_parts)
            raise Stale(f"a guard fails: {prints.words.shown(failed)[:300]}")

    def _descend(self, at: int, kind: str, keys: dict[str, Any], name: str, size: str) -> None:
        if kind == "globals_dict":
            value, keys = self._module, {"f_globals": self._module}
        else:
            try:
                if kind == "set_getitem":
                    keys = {"index": self._prints.positions(self._values[at])[keys["index"]]}
                value = _ACCESSORS[kind](self._values[at], **keys)
            except Exception:
                self._prints.expect(name, "missing", "there")
        if size:
            self._prints.expect(name, _size(value, self._prints), size)
        # A manager skips a dict's constants while it is unchanged since its example, or its last pass.
        example = {} if isinstance(value, dict) and not size else value
        kinds = self._dynamo.GuardManagerType
        order = kinds.DICT_GUARD_MANAGER if size else kinds.GUARD_MANAGER
        add = getattr(self._managers[at], f"{kind}_manager")
        self._managers.append(add(**keys, source=name, example_value=example, guard_manager_enum=order))
        self._values.append(value)
        self._names.append(name)

    def _bind(self, kind: str, at: int, stored: str, first: int | None = None) -> None:
        value, name = self._values[at], self._names[at]
        try:
            self._prints.expect(name, _PRINTS[kind](self._prints, value), stored)
        except Unstorable:
            self._prints.expect(name, self._prints.outline(value), stored)
            raise Stale(f"{name} has changed") from None
        if first is not None and self._firsts.setdefault(id(value), at) != first:
            raise Stale(f"{name} is one object with other things than it was")
        args = [] if kind in _SINGLETONS else [value]
        if kind == "equals_match" and type(value) in (list, set):
            args = [copy.deepcopy(value)]
        elif kind in ("id_match", "type_match"):
            self._held.append(value if kind == "id_match" else type(value))
            args = [id(self._held[-1])]
        text = f"{name}: {kind} {digested(stored)[:100]}"
        getattr(self._managers[at], f"add_{kind}_guard")(*args, [text], None)

    def _tensor_match(self, at: int, kind: str, shape: str, sizes: Any, strides: Any, keys: int) -> None:
        value, name = self._values[at], self._names[at]
        self._prints.expect(name, _shape(value, sizes, strides, self._prints), shape)
        self._prints.expect(name, self._prints.of_class(type(value)), kind)
        self._managers[at].add_tensor_match_guard(
            value,
            sizes,
            strides,
            name,
            [name],
            None,
            type(value),
            torch._C.DispatchKeySet.from_raw_repr(keys),
        )
        if not isinstance(value, torch.nn.Parameter):
            self.wrapper.diff_guard_sources.add(name)

    def _global_state(self, at: int, stored: dict[str, Any]) -> None:
        for name, value in _state(guard := self._native.GlobalStateGuard()).items():
            self._prints.expect(f"torch's {name}", value, stored[name])
        self._managers[at].add_global_state_guard(guard, ["torch's global state"], None)

    def _torch_function_mode_stack(self, at: int, stored: list[str]) -> None:
        modes, name = torch.overrides._get_current_function_mode_stack(), "the stack of function modes"
        self._prints.expect(name, [self._prints.of_class(type(mode)) for mode in modes], stored)
        self._managers[at].add_torch_function_mode_stack_guard(modes, [name], None)

    def _autograd_saved_tensors_hooks(self, at: int, *args: Any) -> None:
        self._prints.expect(name := "tracing the hooks on saved tensors", _has_traced_hooks(), False)
        self._managers[at].add_autograd_saved_tensors_hooks_guard(*args, [name], None)

    def _python(self, at: int, parts: list[str], is_epilogue: bool) -> None:
        names, made = self.wrapper.closure_vars, dict[str, Any]()
        exec(self._dynamo.build_guard_function(parts, ", ".join(names))[1], {"G": self._module}, made)
        root = self._managers[at]
        add = root.add_epilogue_lambda_guard if is_epilogue else root.add_lambda_guard
        add(made["___make_guard_fn"](*names.values()), parts, None)

    def _no_tensor_aliasing(self, _: int, numbers: list[int]) -> None:
        names = [self._names[at] for at in numbers]
        managers = [self._managers[at] for at in numbers]
        self._native.install_no_tensor_aliasing_guard(managers, names, ["two tensors are one"], None)

    def _object_aliasing(self, at: int, other: int) -> None:
        text = f"{self._names[at]} is {self._names[other]}"
        self._native.install_object_aliasing_guard(self._managers[at], self._managers[other], [text], None)

    def _storage_overlapping(self, _: int, *sides: list[int]) -> None:
        managers = ([self._managers[at] for at in side] for side in sides)
        self._native.install_storage_overlapping_guard(*managers, ["the inputs that overlap"], None)
