"""A command's writes go to a layer of its own (csrc/sandbox), and the kernel refuses any that do not."""

import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchext._imports import when_imported
from torchext.errors import BuildError, UnsupportedError, UsageError
from torchext.files import discard
from torchext.patching import Patches
from torchext.processes import run_tool

LOCKS = ("landlock", "mounts")
LIBRARY = Path(__file__).with_name("libtorchext_sandbox.so")
_LOCKING = """
import ctypes, os, signal, sys
library, lock, count, *rest = sys.argv[1:]
writable, command = rest[: int(count)], rest[int(count) :]
paths = (ctypes.c_char_p * (len(writable) + 1))(*map(os.fsencode, writable))
if ctypes.CDLL(library, use_errno=True)["torchext_lock_by_" + lock](paths):
    sys.exit(lock + ": " + os.strerror(ctypes.get_errno()))
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    os.execvp(command[0], command)
except OSError as error:
    sys.exit(f"{command[0]} cannot be started: {error.strerror}")
"""


class Layers:
    """`directory` is ours, and empty. It and `ours` are written in place, and all runs share `shared`."""

    def __init__(
        self, directory: Path, ours: Iterable[Path], shared: Iterable[Path], *, is_optional: bool
    ) -> None:
        if any(character in str(directory) for character in ": \n"):
            raise UsageError(
                f"LD_PRELOAD cannot name a file in {directory}", hint="set TMPDIR to a plainer path"
            )
        self._directory, self._library = directory.resolve(), directory / LIBRARY.name
        self._library.symlink_to(LIBRARY)
        self.root = (directory / "w").resolve()
        self._writable = [str(self.root), *(str(path.resolve()) for path in ours)]
        self._shared = [str(path.resolve()) for path in shared]
        _make_layer(self.root / "shared")
        self._lock = self._find_lock(directory / "canary", is_optional)

    def command(self, words: Sequence[str]) -> list[str]:
        return self._locked(self._lock, words) if self._lock else list(words)

    def variables(self, run: Path, preload: str | None) -> dict[str, str]:
        """For a run that has that directory.

        Its TMPDIR leads to the layer's part for the user's own. So a program that does not see the layer can
        write there, and one that does also finds what the user has staged.
        """
        _make_layer(layer := layer_of(run))
        temporary = self._directory.parent.relative_to("/")
        for tree in ("new", "gone"):
            (layer / tree / temporary).mkdir(parents=True, exist_ok=True)
        os.mkfifo(layer / "gone" / temporary / self._directory.name)  # or `rm -r $TMPDIR/*` would take all
        (run / "tmp").symlink_to(layer / "new" / temporary)
        table = {
            **dict.fromkeys(self._writable, ""),
            **dict.fromkeys(self._shared, self.root / "shared"),
            "": layer,
        }
        return {
            "_TORCHEXT_LAYERS": "\n".join(f"{prefix}\n{where}" for prefix, where in table.items()),
            "LD_PRELOAD": " ".join(filter(None, [str(self._library), preload])),
            "TMPDIR": str(run / "tmp"),
        }

    def _locked(self, lock: str, words: Sequence[str]) -> list[str]:
        writable = self._writable
        return [sys.executable, "-ISc", _LOCKING, str(LIBRARY), lock, str(len(writable)), *writable, *words]

    def _find_lock(self, canary: Path, is_optional: bool) -> str | None:
        """The first under which a write really fails."""
        reasons: list[str] = []
        for lock in LOCKS:
            try:
                run_tool(
                    self._locked(
                        lock, ["/bin/sh", "-c", 'true >"$0"; true >"$1"', str(canary), str(self.root / lock)]
                    ),
                    b"",
                    lock,
                )
            except BuildError as error:
                reasons += error.evidence[-1:]
            else:
                if not canary.exists():
                    return lock
                reasons.append(f"{lock}: a write got through")
                canary.unlink()
        if is_optional:
            return None
        raise UnsupportedError(
            "this machine cannot keep the command from your files, and it would write zeros over checkpoints",
            evidence=reasons,
            hint="use a kernel with Landlock or user namespaces; --allow-writes relies on redirection alone",
        )


def layer_of(run: Path) -> Path:
    return run / "layer"


def _make_layer(layer: Path) -> None:
    for tree in ("new", "gone"):
        (layer / tree).mkdir(parents=True, exist_ok=True)


def patch_safetensors(patches: Patches) -> None:
    """It renames its file with a bare system call, so it is told where that really is."""

    def really(original: Any) -> Any:
        def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            # The tensors may be mapped from the very file that they replace.
            with open(unfinished := f"{os.fsdecode(filename)}.{secrets.token_hex(3)}", "xb") as file:
                try:
                    result = original(tensors, os.readlink(f"/proc/self/fd/{file.fileno()}"), *args, **kwargs)
                    os.replace(unfinished, filename)
                finally:
                    discard(unfinished)
            return result

        return serialize_file

    when_imported("safetensors", lambda: patches.wrap(sys.modules["safetensors"], "serialize_file", really))


def contents(layer: Path) -> list[tuple[Path, Path]]:
    """Each file and directory that a run has made so far: where it is, and its path."""
    root = layer / "new"
    return [(path, path.relative_to(root)) for path in sorted(root.rglob("*"))]


def adopt(layer: Path, made: Iterable[tuple[Path, Path]]) -> None:
    """Links from another run's `contents` what this one lacks."""
    for source, path in made:
        with suppress(OSError):  # that run has gone on, and may have removed it
            if not os.path.lexists(target := layer / "new" / path):
                is_directory = os.path.isdir(source) and not os.path.islink(source)
                target.mkdir() if is_directory else os.link(source, target, follow_symlinks=False)
