"""Watches what a trace does with that which another process has in another order, or at another address.

Dynamo keeps a dict's or a set's contents in one attribute, and an address in another. Each read of those
counts as depending on it, unless it is for one of the operations listed here.
"""

import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchext.frames.prints import has_fixed_hash
from torchext.graphs.entry import Unstorable
from torchext.needs import private
from torchext.patching import Patches

BY_POSITION = re.compile(r"___set_getitem|\blist\((?!dict\.keys\()")  # in a source's name, a set's member
# Dynamo's functions, and Python's builtins, whose outcome is the same in any order. See `_operation`.
_LOOKUPS = {
    *("sq_contains", "sq_length", "mp_length", "len"),
    *("is_python_constant", "has_new_items", "install_dict_contains_guard", "install_set_contains_guard"),
    *("getitem_const", "getitem_const_raise_exception_if_absent", "maybe_getitem_const", "mp_subscript"),
    *("mp_ass_subscript", "realize_key_vt", "get", "setdefault", "safely"),
    *("getitem", "getitem_or_default", "setitem", "contains"),
}
_OF_SETS = {
    *("add", "remove", "discard", "clear", "copy", "update", "union", "isdisjoint", "_ordering_test"),
    *(
        name + end
        for name in ("intersection", "difference", "symmetric_difference")
        for end in ("", "_update")
    ),
    *(f"nb_{how}{name}" for name in ("or", "and", "xor", "subtract") for how in ("", "inplace_")),
    *(how + name for name in ("or", "and", "xor", "sub") for how in ("", "i")),
    *("richcompare", "eq", "ne", "lt", "le", "gt", "ge", "issubset", "issuperset", "tp_init", "hash"),
}
_BUILTINS = {len, bool, set, frozenset, sorted, min, max, isinstance, type} | {
    getattr(operator, name)
    for name in "contains not_ eq ne lt le gt ge or_ and_ xor sub ior iand ixor isub".split()  # noqa: SIM905
}
_AFFIXES = re.compile(r"^(__(?!get__)|tp_(?!init)|dict_|get_python_)|(__|_impl)$")
_ABSENT = object()
_SET_ORDER = "it depends on the order of a set, which differs in each process; sorted() gives one order"


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """As far as the instruction that Dynamo is tracing."""
    while frame and frame.f_code.co_name not in ("step", "_compile"):
        yield frame
        frame = frame.f_back


class Order:
    """`safely` calls a watcher, and takes what that raises for a refusal."""

    def __init__(self, safely: Callable[..., Any]) -> None:
        self._safely = safely
        self.sources: dict[Any, None] = {}  # of the dicts and sets whose order was used
        self._addresses: set[int] = set()

    def attach(self, patches: Patches) -> None:
        variables = private("_dynamo.variables")
        self._on_read(patches, variables.ConstDictVariable, "items", self._dict)
        self._on_read(patches, _base_of_sets(), "items", self._set)

        def calling(original: Any) -> Any:
            def call_builtin(builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
                result = original(builtin, tx, args, kwargs)
                if builtin.fn is hash:
                    self._safely(_hashed, args[0])
                elif builtin.fn is id and isinstance(result, variables.ConstantVariable):
                    address = vars(result)["value"]
                    if not self._addresses:  # most traces are spared this
                        self._on_read(patches, variables.ConstantVariable, "value", self._number)
                    self._addresses.add(address)
                return result

            return call_builtin

        def cloning(original: Any) -> Any:
            """That takes the contents past the attribute."""
            return lambda variable, **changes: original(variable, **{"items": variable.items, **changes})

        patches.wrap(variables.BuiltinVariable, "call_function", calling)
        patches.wrap(variables.ConstDictVariable, "clone", cloning)

    def _on_read(self, patches: Patches, kind: type, name: str, watcher: Callable[..., None]) -> None:
        def read(variable: Any) -> Any:
            if (value := vars(variable).get(name, _ABSENT)) is _ABSENT:
                raise AttributeError(name)
            self._safely(watcher, variable, value, sys._getframe(1))
            return value

        before = vars(kind).get(name, _ABSENT)
        setattr(kind, name, property(read, lambda variable, value: vars(variable).update({name: value})))
        patches.on_undo(lambda: delattr(kind, name) if before is _ABSENT else setattr(kind, name, before))

    def _dict(self, variable: Any, _: Any, frame: FrameType) -> None:
        if variable.source and not _is_blind(frame, {len, bool}):
            self.sources[variable.source] = None

    def _set(self, variable: Any, items: Any, frame: FrameType) -> None:
        if len(items) < 2 or _is_blind(frame, _BUILTINS, "compile_subgraph", "check_inlineable"):
            return
        traced = translator()
        if traced.f_code.co_name.startswith("set_") and traced.f_globals is vars(
            private("_dynamo.polyfills")
        ):
            return  # one of `_OF_SETS`, written in Python
        if variable.python_type() in (set, frozenset) and not all(_is_fixed(each.vt) for each in items):
            raise Unstorable(_SET_ORDER)
        if variable.source:
            self.sources[variable.source] = None

    def _number(self, _: Any, value: Any, frame: FrameType) -> None:
        """An address may be a key, or be compared for equality."""
        if type(value) is int and value in self._addresses:
            at = translator().current_instruction
            is_compared = at.opname in ("CONTAINS_OP", "IS_OP") or at.argval in ("==", "!=")
            if not (is_compared or _is_blind(frame, {id}, "compile_subgraph", "hash", "eq")):
                raise Unstorable("it computes with an object's address")


def spell_members(patches: Patches, safely: Callable[..., Any]) -> None:
    """Dynamo's bytecode takes a set's member by its position. A string is guarded, so it can be spelt."""

    def spelling(original: Any) -> Any:
        def reconstruct(source: Any, codegen: Any) -> None:
            def is_spelt() -> bool:
                root = codegen.tx.output.root_tx
                scope = {"G": root.f_globals, "L": root.f_locals}
                members, member = (each.get_value(scope, {}, {}) for each in (source.base, source))
                if type(member) is str:
                    codegen.append_output(codegen.create_load_const(member))
                elif len(members) > 1 and not all(map(has_fixed_hash, members)):
                    raise Unstorable(_SET_ORDER)
                return type(member) is str

            if not safely(is_spelt):
                original(source, codegen)

        return reconstruct

    patches.wrap(private("_dynamo.source").NonSerializableSetGetItemSource, "reconstruct", spelling)


def translator() -> Any:
    """That of the function that Dynamo is tracing."""
    return private("_dynamo.symbolic_convert").InstructionTranslator.current_tx().output.current_tx


def _base_of_sets() -> type:
    kinds = inspect.getmro(private("_dynamo.variables").SetVariable)
    return next(each for each in kinds[::-1] if "set_items" in vars(each))


def _operation(frame: FrameType) -> str:
    """Without what each release puts around it: `__hash__`, `hash_impl` and `tp_hash_impl` are one."""
    name = frame.f_locals.get("name") if frame.f_code.co_name == "call_method" else frame.f_code.co_name
    return _AFFIXES.sub("", str(name))


def _is_blind(frame: FrameType, builtins: set[Any], *more: str) -> bool:
    """The innermost operation decides."""
    sets = _base_of_sets(), private("_dynamo.variables.dicts").DictViewVariable
    for each in callers(frame):
        if (name := _operation(each)) in more or name in _LOOKUPS or (name == "init" and each is frame):
            return True
        if "truth_fn" in each.f_code.co_freevars:  # an `if`
            return True
        if name in _OF_SETS and more and isinstance(each.f_locals.get("self"), sets):
            return True
        if name == "iter":
            return False
        if name == "call_function" and "self" in (local := each.f_locals):
            function = inspect.getattr_static(local["self"], "fn", getattr(type(local["self"]), "_fn", None))
            return function in builtins and "key" not in local.get("kwargs", ())
    return False


def _is_fixed(variable: Any) -> bool:
    return bool(variable.is_python_constant()) and has_fixed_hash(variable.as_python_constant())


def _hashed(variable: Any) -> None:
    """A class's own `__hash__` only files its object under a key."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in ("hash_impl", "tp_hash_impl", "get_python_hash"):
        frame = frame.f_back
    if not (frame or _is_fixed(variable)):
        raise Unstorable("it calls hash(), whose result differs in each process")
