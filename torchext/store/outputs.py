"""What happens to a file that is already where an output goes: none is replaced in silence."""

import filecmp
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

from torchext import files
from torchext.errors import TorchextError, UsageError
from torchext.store.pack import Pack


def check_same_kind(path: str | os.PathLike[str], kind: str, read: Callable[[Path], object]) -> None:
    """An output takes the place only of its own kind of file, for which `read` gives something true."""
    try:
        if not files.is_taken(path) or read(Path(path)):
            return
    except TorchextError:
        pass
    raise UsageError(
        f"{path} exists, and is not {kind}, so it is not replaced", hint="remove it, or choose another output"
    )


def keep_replaced_pack(path: Path, new: str) -> None:
    """Gives the pack at `path` a second name, before the file `new` takes its place."""
    if not files.is_taken(path) or filecmp.cmp(path, new, shallow=False):
        return
    kept = path.with_name(f"{path.name}.{Pack(path).sha256()[:12]}.old")
    try:
        os.link(path, kept)
    except OSError:  # the file system has no links, or the name is taken
        with files.replacing(kept, durable=True) as file:
            shutil.copyfile(path, file.name)
    warnings.warn(f"{path} held another pack, which is kept as {kept.name}", stacklevel=2)
