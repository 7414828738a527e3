"""One call of `triton.compile` for an AMD target, and the identity of the kernel that it asks for."""

import hashlib
from collections import namedtuple
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from triton import knobs
from triton.compiler import ASTSource

from torchext.compiler.fingerprint import Fingerprint, Opaque
from torchext.compiler.identity import triton_build
from torchext.compiler.options import backend_of, portable_options, user_libraries
from torchext.compiler.recipe import Identity
from torchext.compiler.trace import Trace, trace_front_end
from torchext.compiler.variables import read_variables
from torchext.errors import BuildError

_Specialisation = namedtuple("_Specialisation", ["constants", "signature"])
ASSUMPTIONS = {("tt.divisibility", 16): ":16", ("tt.pointer_range", 32): ":2g"}


class Unservable(BuildError):
    """Only Triton's own pipeline can do what this compile asks for."""


class Request:
    def __init__(self, src: Any, target: str, options: Mapping[str, Any] | None) -> None:
        if not isinstance(src, ASTSource):
            raise Unservable("it is compiled from an IR file, not from Python")
        self.src = src
        self.target = target
        self.options = backend_of(target).parse_options({**(options or {}), **src.parse_options()})
        self._variables, debugging = read_variables()
        if reason := (f"{debugging} is set" if debugging else self._needs_stock_pipeline()):
            raise Unservable(reason)
        self.opaque = ""  # what the kernel reads that only its front end can tell
        self.identity = self._identify()

    @cached_property
    def trace(self) -> Trace:
        """The front end's result for this target. A hit does not need it."""
        return trace_front_end(self.src, self.target, self.options)

    @property
    def libraries(self) -> dict[str, str]:
        return user_libraries(self.options, self.target)

    @property
    def signature(self) -> tuple[tuple[str, str], ...]:
        """The run-time arguments, with tuples flattened. Each type ends with what the code assumes of it."""
        return tuple(
            (
                name,
                kind
                + "".join(ASSUMPTIONS.get(tuple(each), "") for each in sorted(self.src.attrs.get(path, ()))),
            )
            for path, name, kind in self._leaves()
            if kind != "constexpr"
            and not any(path[:end] in self.src.constants for end in range(len(path) + 1))
        )

    def _needs_stock_pipeline(self) -> str | None:
        if knobs.runtime.add_stages_inspection_hook is not None:
            return "another tool changes Triton's stages through add_stages_inspection_hook"
        if self.options.instrumentation_mode or getattr(backend_of(self.target), "instrumentation", None):
            return "Triton's instrumentation is on"
        if self.options.arch != self.target:
            return f"its options name {self.options.arch} and its target {self.target}"
        return None

    def _identify(self) -> Identity:
        # Triton notes the globals that it checks at each launch while it computes this.
        self.src.fn.cache_key  # noqa: B018
        fingerprint = Fingerprint()
        try:
            source = fingerprint.describe(self.src.fn)
            specialisation = self._specialisation(fingerprint)
        except Opaque as opaque:
            self.opaque = str(opaque)
            outcome = self.trace.text or repr(self.trace.rejection)
            source, specialisation = (
                f"output:{hashlib.sha256(outcome.encode()).hexdigest()}",
                dict(self.signature),
            )
        options = portable_options(self.options, self.target)
        return Identity(self._symbol(), triton_build(), source, specialisation, self._variables, options)

    def _symbol(self) -> str:
        function = self.src.fn
        constants = {function.arg_names[p[0]]: v for p, v in self.src.constants.items() if len(p) == 1}
        return str(function.repr(_Specialisation(constants, self.src.signature))).rpartition(".")[2]

    def _specialisation(self, fingerprint: Fingerprint) -> dict[str, str]:
        described = {name: kind for _, name, kind in self._leaves()}
        for name, kind in self.src.signature.items():
            if isinstance(kind, tuple):
                described[name] = repr(kind)  # with the field names of a named tuple
        for path, value in self.src.constants.items():
            described[self._name(path)] = fingerprint.describe(value)
        for path, attributes in self.src.attrs.items():
            for attribute, value in sorted(attributes):
                name = self._name(path)
                described[name] = f"{described.get(name, '')} {attribute}={value}"
        return described

    def _name(self, path: tuple[int, ...]) -> str:
        return ".".join([self.src.fn.arg_names[path[0]], *map(str, path[1:])])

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
