"""Patches of torch and Triton: checked, applied together or not at all, and undoable."""

import gc
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchext.errors import UnsupportedError

SUPPORTED = "use a torch and Triton release that this torchext supports"
MOVED = (ImportError, AttributeError, TypeError)  # a module, an attribute or a parameter that is gone
_ABSENT = object()
_originals: dict[type, dict[str, Any]] = {}  # of each class's members that are patched now


class MissingHookPoint(UnsupportedError):
    """This torch or Triton lacks something that a patch needs."""


def lacking(what: str) -> MissingHookPoint:
    return MissingHookPoint(what, hint=SUPPORTED)


@contextmanager
def probing() -> Iterator[None]:
    """What Python raises when a library has moved something, as an error of ours."""
    try:
        yield
    except MOVED as error:
        raise lacking(f"{type(error).__name__}: {error}") from error


@contextmanager
def without_collections() -> Iterator[None]:
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def expect(what: str, found: object, wanted: object) -> None:
    """How a patch reports that it did not take effect."""
    if found != wanted:
        raise lacking(f"a self-check failed: {what} is {found!r}, not {wanted!r}")


def require(owner: Any, name: str, parameters: Iterable[str] = ()) -> Any:
    """`owner.name`, once it is known to exist and to take `parameters`."""
    label = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    found = getattr(owner, name, _ABSENT)
    if found is _ABSENT:
        raise lacking(f"{label} does not exist in this release")
    if absent := [p for p in parameters if p not in inspect.signature(found).parameters]:  # type: ignore[arg-type]
        raise lacking(f"{label} does not take {', '.join(absent)} in this release")
    return found


class Patches:
    """A group of patches. As a context manager it undoes them on exit; `keep()` hands them on.

    with Patches() as patches:
        patches.wrap(module, "f", lambda original: ..., needs=["x"])
        patches.set(module, "LIMIT", 0)
        return patches.keep()  # an error above leaves nothing patched
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute that must already exist."""
        current = require(owner, name)
        # A class keeps descriptors such as staticmethod in its namespace, and may only inherit the name.
        before = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else current
        setattr(owner, name, value)
        if isinstance(owner, type) and name not in _originals.setdefault(owner, {}):
            _originals[owner][name] = before
            self._undo.callback(_originals[owner].pop, name)
        self._undo.callback(_restore, owner, name, before)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any], needs: Iterable[str] = ()) -> None:
        """Replace a function that takes the parameters `needs` with `make(original)`."""
        self.set(owner, name, make(require(owner, name, needs)))

    def set_variable(self, name: str, value: str | None) -> None:
        """Set an environment variable, or with None remove it."""
        self._undo.callback(_put_variable, name, os.environ.get(name))
        _put_variable(name, value)

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.callback(callback)

    def keep(self) -> "Patches":
        """Move the patches to a new group, which the caller undoes later."""
        kept = Patches()
        kept._undo = self._undo.pop_all()
        return kept

    def undo(self) -> None:
        self._undo.close()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def unpatched(kind: type) -> dict[str, Any]:
    """The class's namespace, as it would be without our patches."""
    return {
        name: value
        for name, value in {**vars(kind), **_originals.get(kind, {})}.items()
        if value is not _ABSENT
    }


def _restore(owner: Any, name: str, before: Any) -> None:
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _put_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
