"""Which Python runs while torch compiles. What is stored must account for all of it."""

import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

# What a stock compile runs besides Python's own library. The key's builds stand for these.
_STOCK = frozenset(
    {"torch", "torchgen", "functorch", "torchext", "triton", "sympy", "mpmath", "numpy", "optree"}
)
_STOCK |= {"networkx", "jinja2", "markupsafe", "filelock", "fsspec", "typing_extensions", "packaging", "tqdm"}
# They call others' code, which shapes nothing.
_ASIDE = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "logging", "warnings", "weakref"}
_ASIDE |= {"_py_warnings", "traceback", "linecache"}
_TOOL = 4  # of sys.monitoring's, one that has no customary owner
_thread = threading.local()


@dataclass
class Ran:
    """Each piece of code, with its globals."""

    torchs: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    # Others' code that torch called. What that calls in turn is part of its description.
    foreign: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    on_call: Callable[[FrameType], object] | None = None  # hears each call of that, as it starts
    _settled: dict[int, CodeType] = field(default_factory=dict)


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_torchs_or_pythons(package: str) -> bool:
    return package in _STOCK or _is_pythons(package)


def _is_pythons(package: str) -> bool:
    """Or no module's, as the wrappers are that torch writes as it goes."""
    return package in sys.stdlib_module_names or package == "None" or package.startswith("namedtuple_")


@contextmanager
def observing(ran: Ran | None) -> Iterator[None]:
    """In this thread, in place of any observation around it. None observes nothing."""
    outer = getattr(_thread, "ran", None)
    gc.callbacks.append(_collecting)
    _observe(ran)
    try:
        yield
    finally:
        gc.callbacks.remove(_collecting)
        _observe(outer)


def _collecting(phase: str, _: object) -> None:
    _thread.is_collecting = phase == "start"


def _note(frame: FrameType) -> bool:
    """Whether nothing more is to be learnt from this code's calls."""
    if (ran := getattr(_thread, "ran", None)) is None:
        return False
    code, package = frame.f_code, package_of(frame.f_globals)
    if package == "torch":
        ran.torchs[code] = frame.f_globals
    elif not (
        is_torchs_or_pythons(package)
        or code.co_filename.startswith("<eval_with_key>")
        or code.co_name == "__del__"
    ):
        if not _is_called_by_torch(frame) or _interrupts(frame):
            return False
        ran.foreign[code] = frame.f_globals
        if ran.on_call:
            ran.on_call(frame)
            return False
    ran._settled[id(code)] = code
    return True


def _is_called_by_torch(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller and _is_pythons(package := package_of(caller.f_globals)) and package not in _ASIDE:
        caller = caller.f_back
    return caller is not None and (
        package == "torch" or caller.f_code.co_filename.startswith("<eval_with_key>")
    )


def _interrupts(frame: FrameType) -> bool:
    """Whether it is part of a garbage collection, or handles a signal or a weak reference's end."""
    names, rest, _, local = inspect.getargvalues(frame)
    return getattr(_thread, "is_collecting", False) or any(
        each is frame.f_back
        or (type(each) is dict and "uncollectable" in each)
        or (issubclass(type(each), weakref.ref) and each() is None)
        for each in (*(local[name] for name in names if name in local), *local.get(rest or "", ()))
    )


if sys.version_info >= (3, 12):

    def _started(*_: object) -> object:
        return sys.monitoring.DISABLE if _note(sys._getframe(1)) else None

    def _observe(ran: Ran | None) -> None:
        _thread.ran, monitoring = ran, sys.monitoring
        if monitoring.get_tool(_TOOL) != __name__:
            monitoring.use_tool_id(_TOOL, __name__)
            monitoring.register_callback(_TOOL, monitoring.events.PY_START, _started)
        monitoring.set_events(_TOOL, monitoring.events.PY_START if ran else 0)
        monitoring.restart_events()

else:

    def _observe(ran: Ran | None) -> None:
        if getattr(_thread, "ran", None) is None:
            _thread.tracer = sys.gettrace()  # a debugger's, or coverage's
        _thread.ran, settled = ran, ran._settled if ran else {}

        def started(frame: FrameType, *_: object) -> None:
            if id(frame.f_code) not in settled:
                _note(frame)

        sys.settrace(started if ran else _thread.tracer)
