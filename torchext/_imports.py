"""Runs a callback once a module has been imported, without importing it."""

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], object], *, at_once: bool = False) -> Callable[[], None]:
    """Returns a function that cancels the wait.

    The callback runs when the outermost import within the module's package has finished, so it may import
    anything there. If that is so already, it runs now. `at_once` does not wait for the package.
    """
    package = name if at_once else name.partition(".")[0]
    watcher = _Watcher(name, package, callback)
    sys.meta_path.insert(0, watcher)
    if outer := _import_under_way(package):
        watcher.wait_for(outer)
    else:
        watcher.fire_if_ready()
    return watcher.cancel


def _import_under_way(package: str) -> ModuleSpec | None:
    """This thread's outermost. Dynamo's imports Triton, and so runs the callbacks that wait for that."""
    specs = [
        frame.f_globals.get("__spec__")
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "<module>"
    ]
    running = (spec for spec in reversed(specs) if spec and getattr(spec, "_initializing", False))
    return next((spec for spec in running if _is_within(spec.name, package)), None)


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


class _Watcher:
    def __init__(self, name: str, package: str, callback: Callable[[], object]) -> None:
        self._name, self._package = name, package
        self._callbacks = [callback]
        self._thread = threading.local()

    def cancel(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def fire_if_ready(self, finished: ModuleType | None = None) -> None:
        module = sys.modules.get(self._name)
        ready = module and (module is finished or not getattr(module.__spec__, "_initializing", False))
        if ready and self in sys.meta_path and self._callbacks:
            self.cancel()
            self._callbacks.pop()()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_within(name, self._package) or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, loader: Any, module: ModuleType) -> None:
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        try:
            loader.exec_module(module)
        finally:
            self._thread.depth -= 1
        if not self._thread.depth:
            self._finished(module)

    def wait_for(self, spec: ModuleSpec) -> None:
        """An import that began before this watched. Its end shows only in that the spec is marked."""
        kind, self._thread.depth = type(spec), 1  # that of an earlier watcher, perhaps

        def mark(spec: ModuleSpec, name: str, value: object) -> None:
            if is_over := name == "_initializing" and not value:
                spec.__class__, self._thread.depth = kind, 0
            kind.__setattr__(spec, name, value)
            if is_over and spec.name in sys.modules:
                self._finished(sys.modules[spec.name])

        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": mark})

    def _finished(self, module: ModuleType) -> None:
        # The import system binds a submodule to its parent only after this returns.
        parent, _, child = module.__name__.rpartition(".")
        if parent in sys.modules and module.__name__ in sys.modules:
            setattr(sys.modules[parent], child, sys.modules[module.__name__])
        self.fire_if_ready(module)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._loader
        self._watcher.execute(self._loader, module)
