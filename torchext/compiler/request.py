"""One call of `triton.compile` for an AMD target, and the identity of the kernel that it asks for."""

import sys
import traceback
from collections import namedtuple
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource

from torchext.compiler.fingerprint import Fingerprint
from torchext.compiler.options import backend_of, parse_options, user_libraries
from torchext.compiler.recipe import Identity
from torchext.compiler.variables import read_variables
from torchext.errors import BuildError
from torchext.keys.values import Opaque
from torchext.keys.withholding import SHORT, Words
from torchext.targets.installed import triton_identity

if TYPE_CHECKING:
    from torchext.compiler.trace import Trace

_Specialisation = namedtuple("_Specialisation", ["constants", "signature"])
GENERATED = "torch._inductor.runtime.compile_tasks."  # the modules of Inductor's kernels
ASSUMPTIONS = {("tt.divisibility", 16): ":16", ("tt.pointer_range", 32): ":2g"}


class Unservable(BuildError):
    """Only Triton's own pipeline can do what this compile asks for."""


class KernelRequest:
    def __init__(self, src: Any, target: str, options: Mapping[str, Any] | None) -> None:
        if not isinstance(src, ASTSource):
            raise Unservable("it is compiled from an IR file, not from Python")
        self.src = src
        self.target = target
        self._variables, debugging = read_variables()
        if debugging:
            raise Unservable(f"{debugging} is set")
        given = {**(options or {}), **src.parse_options()}
        self.options, self._portable = parse_options(given, target, self._variables)
        if reason := self._needs_stock_pipeline():
            raise Unservable(reason)
        self.opaque: Opaque | None = None  # what the kernel reads that only its front end can tell
        self.identity = self._identify()

    @cached_property
    def trace(self) -> "Trace":
        """The front end's result for this target. A hit needs neither it nor what it imports."""
        from torchext.compiler.trace import trace_front_end

        return trace_front_end(self.src, self.target, self.options)

    @property
    def libraries(self) -> dict[str, str]:
        return user_libraries(self.options, self.target)

    @property
    def constants(self) -> dict[str, Any]:
        return {self.src.fn.arg_names[p[0]]: value for p, value in self.src.constants.items() if len(p) == 1}

    @property
    def signature(self) -> tuple[tuple[str, str], ...]:
        """The run-time arguments, with tuples flattened. Each type ends with what the code assumes of it."""
        constants = self.src.constants
        return tuple(
            (name, kind + self._assumptions(path))
            for path, name, kind in self._leaves()
            if kind != "constexpr" and not any(path[: end + 1] in constants for end in range(len(path)))
        )

    def refuse_outside_strings(self, code: str) -> None:
        """Raises `Unservable` if `code` holds a string that the kernel is given, and no caller's file has."""
        if found := [each for each in self.withheld if len(each) > SHORT and str(each) in code]:
            frames = traceback.walk_stack(sys._getframe())
            callers = [(frame.f_code, frame.f_globals) for frame, _ in frames]
            callers.append((self.src.fn.fn.__code__, self.src.fn.fn.__globals__))
            words = Words(each for each, module in callers if GENERATED not in str(module.get("__name__")))
            if not all(map(words.is_in_source, found)):
                raise Unservable(
                    f"{self.src.fn.__name__} would hold a string from outside the source",
                    hint="it may be a secret: keep that constexpr out of messages and the kernel's name",
                )

    def _assumptions(self, path: tuple[int, ...]) -> str:
        return "".join(ASSUMPTIONS.get(tuple(each), "") for each in sorted(self.src.attrs.get(path, ())))

    def _needs_stock_pipeline(self) -> str | None:
        if getattr(knobs.runtime, "add_stages_inspection_hook", None) is not None:
            return "another tool changes Triton's stages through add_stages_inspection_hook"
        mode = getattr(self.options, "instrumentation_mode", None)
        if mode or getattr(backend_of(self.target), "instrumentation", None):
            return "Triton's instrumentation is on"
        if self.options.arch != self.target:
            return f"its options name {self.options.arch} and its target {self.target}"
        return None

    def _identify(self) -> Identity:
        fingerprint = Fingerprint()
        try:
            if not type(self.src).__module__.startswith("triton."):
                raise Opaque(f"a {type(self.src).__name__}")
            source = fingerprint.describe(self.src.fn)
            specialisation = self._specialisation(fingerprint)
        except Opaque as opaque:
            self.opaque = opaque
            source = f"output:{self.trace.output}"
            specialisation = dict(self.signature)
        # Its own literals, for the strings that it compares a constant with.
        words = Words(more=self.src.fn.fn.__code__.co_consts)
        given = fingerprint.strings.union(each for each in self.constants.values() if type(each) is str)
        self.withheld = {each for each in given if each not in words}
        specialisation = {name: words.withhold(text) for name, text in specialisation.items()}
        if any(
            len(each) > SHORT for each in self.withheld
        ):  # so that no earlier recipe, which may hold it, is taken
            source += " withheld"
        self.refuse_outside_strings(name := self._symbol())
        return Identity(name, triton_identity(), source, specialisation, self._variables, self._portable)

    def _symbol(self) -> str:
        return str(self.src.fn.repr(_Specialisation(self.constants, self.src.signature))).rpartition(".")[2]

    def _specialisation(self, fingerprint: Fingerprint) -> dict[str, str]:
        # A tuple's text has the field names of a named tuple.
        described = {name: str(kind) for name, kind in self.src.signature.items()}
        for path, value in self.src.constants.items():
            # The constant tl.float32 is spelt as the type of a run-time float.
            is_ambiguous = type(value) is tl.dtype and path[0] not in self.src.fn.constexprs
            described[self._name(path)] = "constexpr " * is_ambiguous + fingerprint.describe(value)
        for path, attributes in self.src.attrs.items():
            name = self._name(path)
            for attribute, value in sorted(attributes):
                described[name] = f"{described.get(name, '')} {attribute}={value}"
        return described

    def _name(self, path: tuple[int, ...]) -> str:
        name: str = self.src.fn.arg_names[path[0]]
        return ".".join([name, *map(str, path[1:])]) if path[1:] else name

    def _leaves(self) -> Iterator[tuple[tuple[int, ...], str, str]]:
        def walk(path: tuple[int, ...], name: str, kind: Any) -> Iterator[tuple[tuple[int, ...], str, str]]:
            if isinstance(kind, tuple):
                for index, member in enumerate(kind):
                    yield from walk((*path, index), f"{name}.{index}", member)
            else:
                yield path, name, str(kind)

        for index, name in enumerate(self.src.fn.arg_names):
            if name in self.src.signature:
                yield from walk((index,), name, self.src.signature[name])
