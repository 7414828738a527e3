"""Runs Triton's front end for one target, and notes every question that it asks about that target.

The front end learns of its target in three ways: the options, the back end's helper functions, and
the active driver (`tl.target_info`). Another target that gives the same answers gets the same output.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton._C.libtriton import ir
from triton.compiler import CompilationError
from triton.compiler.compiler import filter_traceback
from triton.runtime import driver

from torchext.compiler.exclusive import exclusively
from torchext.compiler.options import backend_of, gpu_target
from torchext.files import memory_file
from torchext.patching import Patches

# A question takes a target and its options. Each is kept with the answer that the traced target gave.
Question = Callable[[str, Any], Any]

_DIRECTORY = re.compile(r'(?<=loc\(")[^"]*/(?=[^"/]*":\d)')
# Inductor names a kernel's file after a hash that covers the device's index and properties.
_GENERATED_MODULE = re.compile(r"\bc[a-z2-7]{51}(?=[.:])")
_SYMBOL_OR_STRING = re.compile(r'@?"(?:[^"\\]|\\.)*"|@[\w.$-]+')


@dataclass(frozen=True)
class Trace:
    target: str
    text: str  # MLIR with no directory in it; empty if the kernel was refused
    error: Exception | None
    answers: dict[Any, tuple[Question, Any]]

    @property
    def rejection(self) -> dict[str, str]:
        causes, cause = [], self.error
        while isinstance(cause, CompilationError):
            causes.append(cause)
            cause = cause.__cause__
        innermost = causes[-1] if causes else self.error
        return {
            "type": type(innermost).__name__,
            "message": "\n".join(map(str, filter(None, [innermost, cause]))),
        }

    @cached_property
    def output(self) -> str:
        return output_digest(self.text or self.rejection, self.target)

    def holds_for(self, target: str, options: Any) -> bool:
        return all(ask(target, options) == answer for ask, answer in self.answers.values())


def new_context(target: str) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    backend_of(target).load_dialects(context)
    return context


def parse_module(text: str, target: str) -> Any:
    context = new_context(target)
    with memory_file(text.encode()) as path:
        module = ir.parse_mlir_module(str(path), context)
    module.context = context
    return module


def output_digest(output: str | Mapping[str, str], target: str) -> str:
    """Of a rejection, or of MLIR without its locations and its functions' names, which may hold addresses."""
    symbols: dict[str, int] = {}

    def numbered(token: re.Match[str]) -> str:
        return f"@{symbols.setdefault(token[0], len(symbols))}" if token[0][0] == "@" else token[0]

    if isinstance(output, str):
        text = _SYMBOL_OR_STRING.sub(numbered, parse_module(output, target).str_nodebug())
    else:
        text = repr(sorted(output.items()))
    return hashlib.sha256(text.encode()).hexdigest()


def with_numbered_callees(text: str) -> str:
    """Triton names a callee after the constants that it is given."""
    callees = re.findall(rf"tt\.func private ({_SYMBOL_OR_STRING.pattern})", text)
    names = {name: f"@callee.{number}" for number, name in enumerate(callees)}
    return _SYMBOL_OR_STRING.sub(lambda token: names.get(token[0], token[0]), text)


def trace_front_end(src: Any, target: str, options: Any) -> Trace:
    answers: dict[Any, tuple[Question, Any]] = {}

    def answer(topic: Any, ask: Question) -> Any:
        if topic not in answers:
            answers[topic] = (ask, ask(target, options))
        return answers[topic][1]

    class WatchedOptions:
        def __getattr__(self, name: str) -> Any:
            return answer(name, lambda _, resolved: getattr(resolved, name))

    def watched_helper(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: answer(
            object(),
            lambda t, resolved: backend_of(t).get_codegen_implementation(resolved)[name](*args, **kwargs),
        )

    helpers = {name: watched_helper(name) for name in backend_of(target).get_codegen_implementation(options)}
    modules = answer("<modules>", lambda t, _: backend_of(t).get_module_map())
    context = new_context(target)
    try:
        with _driver_reporting(lambda: answer("<driver>", lambda t, _: gpu_target(t))):
            module = src.make_ir(gpu_target(target), WatchedOptions(), helpers, modules, context)
    except CompilationError as error:
        filter_traceback(error)
        return Trace(target, "", error, answers)
    return Trace(target, _GENERATED_MODULE.sub("inductor", _DIRECTORY.sub("", str(module))), None, answers)


@contextmanager
def diagnostics_as_errors() -> Iterator[None]:
    """MLIR prints why a module is invalid. For a target that nobody asked about, this raises it instead."""
    tracing_thread = threading.get_ident()

    def silenced(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def verify(module: Any) -> bool:
            if threading.get_ident() != tracing_thread:
                return original(module)
            with memory_file(b"") as path, open(path, "wb") as said, open(os.dup(2), "wb") as stderr:
                try:
                    os.dup2(said.fileno(), 2)
                    valid = original(module)
                finally:
                    os.dup2(stderr.fileno(), 2)
                text = path.read_text(errors="replace")
                if valid:
                    stderr.write(text.encode())  # a warning, or another thread's
                    return True
            # The first error, without its place and the source line that follows it.
            raise RuntimeError(re.split(r"\n(?=\s|\S+: |$)", text.partition("error: ")[2])[0])

        return verify

    with exclusively(), Patches() as patches:
        patches.wrap(ir.module, "verify", silenced)
        yield


@contextmanager
def _driver_reporting(current_target: Callable[[], Any]) -> Iterator[None]:
    """`tl.target_info` asks the active driver, not `target=`. Other threads keep the real driver."""
    tracing_thread = threading.get_ident()

    def active(original: Any) -> property:
        class Driver:
            get_current_target = staticmethod(current_target)

            def __getattr__(self, name: str) -> Any:
                return getattr(original.fget(driver), name)

        return property(
            lambda config: Driver() if threading.get_ident() == tracing_thread else original.fget(config)
        )

    with exclusively(), Patches() as patches:
        patches.wrap(type(driver), "active", active)
        yield
