"""Names for files that hold on another machine: each is relative to a folder that both can find."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_PYTHONS = "<Python>"  # wherever a package is imported from


def _rocm() -> str:
    return os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class Places:
    """`own` are the folders of a module's sources, and those that it searches. They go by their number."""

    def __init__(self, own: Iterable[str]) -> None:
        system = (_rocm(), "/usr/include", "/usr/lib/x86_64-linux-gnu")
        folders = dict.fromkeys(map(os.path.abspath, own))
        self._own = [each for each in folders if not any(_within(each, other) for other in system)]
        self._folders = {f"<{number}>": folder for number, folder in enumerate(self._own)} | {
            "<ROCm>": os.path.abspath(_rocm()),
            "<Python's headers>": sysconfig.get_path("include"),
            "~": os.path.expanduser("~"),
        }
        self._imports = [os.path.abspath(each) for each in sys.path]
        self._homes: dict[str, str | None] = {}

    def name(self, path: str) -> str:
        """`path` is absolute, and as a tool spelt it: any `..` still follows the folder that it searched."""
        if "/../" in path and not self.is_own(path):
            path = os.path.realpath(path)
        found = [(len(folder), label) for label, folder in self._spellings() if _within(path, folder)]
        length, label = max(found, key=lambda each: each[0], default=(0, ""))
        return f"{label}/{os.path.normpath(path[length:].lstrip('/'))}"

    def path(self, name: str) -> str | None:
        label, _, rest = name.partition("/")
        folder = self._home_of(rest.partition("/")[0]) if label == _PYTHONS else self._folders.get(label)
        return name if not label else folder and f"{folder}/{rest}"

    def is_own(self, path: str) -> bool:
        return any(_within(path, folder) for folder in self._own)

    def _spellings(self) -> Iterator[tuple[str, str]]:
        spellings = (*self._folders.items(), *((_PYTHONS, each) for each in self._imports))
        return ((label, folder) for label, folder in spellings if folder != "/" or is_own_name(f"{label}/"))

    def _home_of(self, package: str) -> str | None:
        """A package that is not installed has none."""
        if package not in self._homes:
            holders = (each for each in self._imports if Path(each, package).exists())
            self._homes[package] = next(holders, None)
        return self._homes[package]


def is_own_name(name: str) -> bool:
    with suppress(ValueError):
        return int(name.partition(">/")[0].removeprefix("<")) >= 0
    return False


def shown(name: str) -> str:
    return name.partition("/")[2] if is_own_name(name) or name.startswith(_PYTHONS) else name
