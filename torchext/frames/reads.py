"""Watches Dynamo trace one frame, and turns all that it read into facts."""

import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from torchext.frames.calls import Calls
from torchext.frames.facts import KEYS, Facts, expression_for, place_of
from torchext.frames.order import BY_POSITION, Order, translator
from torchext.frames.prints import PLAIN, Prints, is_fixed, name_of, nested
from torchext.graphs.entry import Unstorable
from torchext.keys.values import Opaque
from torchext.needs import private
from torchext.patching import MissingHookPoint, Patches

# Of the functions whose results Dynamo takes for constants: those that are safe to call again,
_QUESTIONS = re.compile(
    r"_?(is|are|get|has|current|len)_.*|.*_(enabled|available|count|dtype)|find_spec|version"
)
# and those that follow from their arguments, or from the state that is guarded.
_DERIVED = re.compile(
    r".*(_nesting|_dual_level|_inference_mode)|_(pair|single|triple)|annotate|guard_.*|sym_.*"
)
_PURE = ("math", "re", "_operator", "torch.fx.experimental.symbolic_shapes")
_MADE_BY_THE_TRACE = ("CONSTANT", "SYNTHETIC_LOCAL", "TEMP_LOCAL", "EPHEMERAL")
_HOOKS = re.compile(r"_hooks(_with_kwargs|_always_called)?$")  # dicts whose keys are counters
_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}>")
_INDEXED = re.compile(r"cuda:\d|index=\d")


class Reads:
    def __init__(self) -> None:
        self.calls, self._order = Calls(), Order(self.safely)
        self._of_sources: dict[tuple[Any, str], str] = {}  # expressions, each with the source of its `_`
        self._sources: dict[Any, str] = {}  # each with how to describe it
        self._expressions: dict[str, str] = {}
        self._classes: dict[type, None] = {}
        self._seen: set[type] = set()
        self._listed: set[Any] = set()  # the sources of objects whose `__dict__` was used as a whole
        self._not_global: dict[str, set[str]] = {}  # names, by an expression for their globals
        self._devices: list[Any] = []
        self._found_devices: list[Any] = []  # those that came from a tensor or a variable
        self._is_listing_keys = False
        self.asked: set[Any] = set()
        self.strings: set[Any] = set()  # all that it met, asked for or not
        self.names: set[str] = set()  # in the code that it entered, even before it started again
        self.addresses: set[int] = set()
        self.refusal: str | None = None
        self.is_for_one_device = False

    def attach(self, patches: Patches) -> None:
        variables = private("_dynamo.variables")
        getter = (
            "tp_getattro_impl" if hasattr(variables.VariableTracker, "tp_getattro_impl") else "var_getattr"
        )
        watchers: dict[str, Callable[..., None]] = {
            "ConstantVariable.__init__": self._constant,
            f"ConstantVariable.{getter}": self._constant_attribute,
            f"PythonModuleVariable.{getter}": self._module_attribute,
            "torch.BaseTorchVariable.call_obj_hasattr": self._torchs_attribute,
            "TensorVariable.method_attr_device": lambda of, _: self._found_devices.append(of.device),
            "UserDefinedClassVariable.__init__": lambda _, value, *__, **___: self._class(value),
            "UserDefinedObjectVariable.__init__": lambda _, value, *__, **___: self._class(type(value)),
            "functions.invoke_and_store_as_constant": lambda _, function, __, *args: self._ask(
                function, *args
            ),
        }
        if getter in vars(variables.TorchInGraphFunctionVariable):
            watchers[f"TorchInGraphFunctionVariable.{getter}"] = self._torchs_attribute
        else:  # `getattr` looks for itself
            watchers["TorchInGraphFunctionVariable.__init__"] = self._overloads
        if "call_obj_hasattr" in vars(variables.PythonModuleVariable):
            watchers["PythonModuleVariable.call_obj_hasattr"] = lambda module, _, name: self._of_module(
                module, f"hasattr((_), {name!r})", "text"
            )
        if hasattr(variables, "EnumVariable"):
            watchers["EnumVariable.__init__"] = watchers["UserDefinedObjectVariable.__init__"]
        if hasattr(variables.dicts, "SideEffectsProxyDict"):  # else a `__dict__` is read as any dict is
            places = "dicts.SideEffectsProxyDict.__iter__", "dicts.SideEffectsProxyDict.__len__"
            watchers |= dict.fromkeys(places, lambda proxy: self._listed.add(proxy.item.source))
        counts_defaults = "__defaults__" in variables.functions.bind_args_cached.__code__.co_consts
        if torch._dynamo.config.skip_guards_on_constant_func_defaults or not counts_defaults:
            watchers["functions.bind_args_cached"] = self._defaults
        for place, watcher in watchers.items():
            owner, _, name = place.rpartition(".")
            patches.wrap(attrgetter(owner)(variables), name, partial(self._before, watcher=watcher))
        patches.wrap(variables.builder.VariableBuilder, "__call__", self._reading)
        base = private("_dynamo.symbolic_convert").InstructionTranslatorBase
        patches.wrap(base, "load_builtin", partial(self._before, watcher=self._builtin))
        patches.wrap(base, "run", partial(self._before, watcher=self._entering))
        for kind in (variables.TorchInGraphFunctionVariable, variables.SkipFunctionVariable):
            patches.wrap(kind, "call_function", partial(self._after, watcher=self._folded))
        patches.wrap(
            variables.PolyfilledFunctionVariable,
            "call_function",
            partial(self._after, watcher=self._polyfilled),
        )
        # Not `call_dir` and the like, which Dynamo looks up once in a process.
        patches.wrap(
            variables.BuiltinVariable, "call_function", partial(self._after, watcher=self._inspecting)
        )
        output = private("_dynamo.output_graph").OutputGraph
        patches.wrap(output, "__init__", partial(self._before, watcher=self._start))
        self._order.attach(patches)

    def _start(self, *_: Any, **__: Any) -> None:
        """Dynamo starts again for each graph break that it finds."""
        self.calls, self._sources, self._of_sources, self._order.sources = Calls(), {}, {}, {}
        self._classes = {}

    def _entering(self, tx: Any) -> None:
        self.names.update(tx.f_code.co_names, [getattr(tx.f_code, "co_qualname", "")])

    def _reading(self, original: Any) -> Any:
        def build(builder: Any, value: Any) -> Any:
            self.safely(self._read, builder, value)
            # Dynamo makes a constant of each key, whether or not the program wants it.
            before, self._is_listing_keys = self._is_listing_keys, isinstance(value, Mapping)
            try:
                return original(builder, value)
            finally:
                self._is_listing_keys = before

        return build

    def _before(self, original: Any, watcher: Callable[..., None]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.safely(watcher, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def _after(self, original: Any, watcher: Callable[..., None]) -> Any:
        def call_function(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result = original(function, tx, args, kwargs)
            self.safely(watcher, function, args, kwargs, result)
            return result

        return call_function

    def safely(self, watcher: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return watcher(*args, **kwargs)
        except Exception as error:  # Dynamo must trace just as it does unwatched
            self.refusal = why_refused(error)
            return None

    def _read(self, builder: Any, value: Any) -> None:
        output, source = builder.tx.output, builder.source
        self._note_strings(value)
        self._seen.add(value if isinstance(value, type) else type(value))
        if type(value) is torch.device:
            self._found_devices.append(value)
        if not _can_be_read(source):
            return
        skips = getattr(output.tracing_context.guards_context, "skip_install", False)
        if skips or private("_dynamo.source").is_from_skip_guard_source(source):
            self._sources[source] = "whole"
        elif type(value) not in PLAIN:  # that is guarded if it is used
            is_hooks = isinstance(value, dict) and _HOOKS.search(source.name)
            self._sources.setdefault(source, "size" if is_hooks else "read")

    def _constant(self, _: Any, value: Any = None, **__: Any) -> None:
        self._note_strings(value)
        if type(value) in KEYS and not self._is_listing_keys:
            self.asked.add(value)
            if type(value) is str and _ADDRESS.search(value):
                raise Unstorable("it makes a text with an object's address")
        elif type(value) is torch.device and value.index is not None:
            self._devices.append(value)

    def _note_strings(self, value: Any) -> None:
        if type(value) in (str, bytes):
            self.strings.add(value)
        elif type(value) is re.Pattern:
            self.strings.add(value.pattern)
        elif type(value) in (tuple, frozenset, set, slice):
            for each in (value.start, value.stop, value.step) if type(value) is slice else value:
                self._note_strings(each)

    def _class(self, kind: type) -> None:
        self._seen.add(kind)
        if not (is_fixed(kind) or kind.__module__.startswith(("torch._dynamo", "torch.fx.graph_module"))):
            self._classes[kind] = None
            self.calls.watch(kind)
            if vars(kind).get("_is_protocol"):  # `isinstance` looks for these
                self.asked.update(typing._get_protocol_attrs(kind))  # type: ignore[attr-defined]

    def _builtin(self, tx: Any, instruction: Any) -> None:
        name, is_root = tx.f_globals.get("__name__"), tx.f_globals is tx.output.global_scope
        if is_root or name in sys.modules:
            self._not_global.setdefault("G" if is_root else f"vars(module({name!r}))", set()).add(
                instruction.argval
            )

    def class_names(self) -> set[str]:
        """Those that the trace can have looked for in a registry."""
        return {name_of(base) for kind in self._seen for base in kind.__mro__}

    def _module_attribute(self, module: Any, _: Any, name: str) -> None:
        if not (module.source and name in vars(module.value)):
            self._of_module(module, f"getattr((_), {name!r})", "whole")
        elif type(vars(module.value)[name]) in PLAIN:  # it has no guard unless it is used
            self._of_module(module, f"hasattr((_), {name!r})", "text")

    def _inspecting(self, builtin: Any, args: Any, _: Any, result: Any) -> None:
        if builtin.fn is dir and args:
            self._of_module(args[0], "dir((_))", "text")
        elif builtin.fn is getattr and _can_be_read(args[0].source) and not result.source:
            name = args[1].as_python_constant()
            if name in ("__name__", "__qualname__", "__module__", "__doc__"):
                self._of_sources[args[0].source, f"(_).{name}"] = "whole"

    def _of_module(self, module: Any, expression: str, how: str) -> None:
        """It may be one that cannot be imported, as a namespace of operators is."""
        if module.python_type() is not types.ModuleType:
            return
        if _can_be_read(module.source):
            self._of_sources[module.source, expression] = how
        else:
            self._expressions[expression.replace("(_)", expression_for(module.value))] = how

    def _torchs_attribute(self, function: Any, _: Any, name: str) -> None:
        if isinstance(function.value, torch._ops.OpOverloadPacket):
            self._expressions[f"hasattr(torch.ops.{function.value}, {name!r})"] = "text"

    def _overloads(self, _: Any, value: Any, *__: Any, **___: Any) -> None:
        if isinstance(value, torch._ops.OpOverloadPacket):
            schemas = f"torch._C._jit_get_schemas_for_operator({value._qualified_op_name!r})"
            self._expressions[f"sorted(each.overload_name for each in {schemas})"] = "text"

    def _constant_attribute(self, constant: Any, _: Any, name: str) -> None:
        self.is_for_one_device |= type(constant.value) is torch.device and name != "type"

    def _folded(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, home = getattr(function.value, "__name__", ""), str(getattr(function.value, "__module__", ""))
        if home in _PURE or _DERIVED.fullmatch(name) or not _is_known(result):
            return
        if name.startswith(("can_use", "_can_use")):
            raise Unstorable(f"it asks {name}(), which a virtual GPU may answer otherwise")
        if not all(map(_is_known, (*args, *kwargs.values()))):
            if home.startswith("torch.distributed"):
                raise Unstorable(f"it asks {name}() about a process group")
        elif _QUESTIONS.fullmatch(name) or getattr(function, "can_constant_fold_through", bool)():
            if name != "_assert":
                self._ask(function.value, args, kwargs)
        elif result.as_python_constant() is not None:
            raise Unstorable(f"the result of {name}() is written into it")

    def _defaults(self, function: Any, _: Any, source: Any, *__: Any) -> None:
        if function.__defaults__ and _can_be_read(source):
            # Dynamo may take a function for a method.
            source = source.base if getattr(source, "member", "") == "__func__" else source
            self._of_sources[source, "getattr((_), '__func__', (_)).__defaults__"] = "whole"

    def _polyfilled(self, function: Any, args: Any, *_: Any) -> None:
        """The interpreter's settings. `inspect` only bounds a loop by one, which Inductor's import raises."""
        is_setting = not args and getattr(function.fn, "__module__", "") == "sys"
        if is_setting and translator().f_globals.get("__name__") != "inspect":
            self._ask(function.fn, (), {})

    def _ask(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        texts = [
            *map(self._literal, args),
            *(f"{name}={self._literal(each)}" for name, each in kwargs.items()),
        ]
        self._expressions[f"{expression_for(function)}({', '.join(texts)})"] = "exact"

    def _literal(self, variable: Any) -> str:
        value = variable.as_python_constant() if _is_known(variable) else variable
        if type(value) not in (type(None), bool, int, float, str, torch.dtype, torch.device):
            raise Unstorable(f"a result for a {type(value).__name__} is written into it")
        self.is_for_one_device |= type(value) is torch.device and value.index is not None
        return repr(value)

    def add_to(self, facts: Facts, prints: Prints, inputs: Iterable[Any]) -> dict[Any, int]:
        """Gives the number of each source, among them `inputs`."""
        numbers: dict[Any, int] = {}

        def number_of(source: Any) -> int:
            if source not in numbers:
                template, how = source._name_template, self._sources.get(source, "")
                if isinstance(source, private("_dynamo.source").NonSerializableSetGetItemSource):
                    rank = prints.positions(facts.values[base := number_of(source.base)]).index(source.index)
                    numbers[source] = facts.add(f"member((_), {rank})", how, base)
                elif BY_POSITION.search(template):
                    raise Unstorable("it takes a set's member by its position")
                elif isinstance(source, torch._guards.ChainedSource):
                    numbers[source] = facts.add(template.format("(_)"), how, number_of(source.base))
                else:
                    numbers[source] = facts.add(template, how)
            return numbers[source]

        ordered = [*filter(_can_be_read, self._order.sources)]
        for source in (*self._sources, *inputs, *ordered, *(each for each, _ in self._of_sources)):
            if facts.is_absent(number := number_of(source)):
                raise Unstorable(f"{place_of(facts.facts, number)} cannot be read again")
        for source in filter(self._listed.__contains__, self._sources):
            facts.add("list(vars((_)))", "text", numbers[source])
        for source in ordered:
            is_hooks = _HOOKS.search(source.name) and {*map(type, facts.values[numbers[source]])} <= {int}
            facts.add("(_)", "size" if is_hooks else "order", numbers[source])
        for (source, expression), how in self._of_sources.items():
            facts.add(expression, how, numbers[source])
        for namespace, names in self._not_global.items():
            facts.add(f"defined({namespace}, *{sorted(names)})", "text")
        for expression, how in self._expressions.items():
            facts.add(expression, how)
        self.addresses = set(map(id, facts.values))
        found = set(map(id, self._found_devices))
        self.is_for_one_device |= "get_device" in self.asked or not found.issuperset(map(id, self._devices))
        self.is_for_one_device |= any(_INDEXED.search(each) for each in self.asked if type(each) is str)
        return numbers

    def add_code(self, facts: Facts, prints: Prints, traced: Sequence[types.CodeType]) -> None:
        """Each file that the trace entered, and by name the classes and functions to which no guard leads."""
        modules = {
            vars(each).get("__file__"): name
            for name, each in [*sys.modules.items()][::-1]
            if isinstance(each, types.ModuleType)
        }
        for name in dict.fromkeys(
            modules[each.co_filename] for each in traced if each.co_filename in modules
        ):
            if name.partition(".")[0] not in ("torch", "torchext"):  # the key has torch's digest
                facts.add(f"source({name!r})", "text")
        for kind in self._classes:
            if kind not in prints.classes:
                facts.add(expression_for(kind), "whole")
        covered = set(map(id, nested(prints.codes.values())))
        for code in traced:
            if "__hash__" in code.co_names and code.co_name != "__hash__":
                raise Unstorable("it calls __hash__(), whose result differs in each process")
            home = modules.get(code.co_filename) or code.co_filename.removeprefix("<frozen ").rstrip(">")
            if id(code) not in covered and not home.startswith("torch._dynamo"):
                name = getattr(code, "co_qualname", code.co_name)
                facts.add(f"by_name({home!r}, {name!r})", "whole")
                if id(code) not in (covered := set(map(id, nested(prints.codes.values())))):
                    raise Unstorable(f"it calls {name}(), which no name leads to")


def why_refused(error: Exception) -> str:
    """Any other error's message may quote a secret."""
    if isinstance(error, Opaque):
        return f"it would have to describe {error}"
    is_ours = isinstance(error, Unstorable | MissingHookPoint)
    return str(error) if is_ours else f"torchext met a {type(error).__name__}"


def _can_be_read(source: Any) -> bool:
    return bool(source) and source.guard_source.name not in _MADE_BY_THE_TRACE


def _is_known(variable: Any) -> bool:
    """Without making Dynamo look at a value that it has not yet needed."""
    return bool(variable.is_realized() and variable.is_python_constant())
