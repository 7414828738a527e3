"""Measuring a cache directory and keeping it within its size limit.

Only files whose place and name are ours are counted or removed. Removal is safe beside running
jobs: a reader keeps the file that it opened, and a later one has a miss.
"""

from __future__ import annotations

import collections
import os
import random
import re
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchext import files
from torchext.store import entry
from torchext.store.directory import LOCKS, REMOTES, Directory, is_entry_file

DEFAULT_LIMIT = 10 << 30

_LIMIT_FILE = "max-size"
_SCANS_PER_FILL = 16
_ABANDONED = 3600.0  # seconds after which nobody is coming back for a temporary or lock file
_LOCK = re.compile(r"[0-9a-f]{64}\.lock")
_REMOTE = re.compile(r"[0-9a-f]{64}\.(pack|json)")


class _File(NamedTuple):
    kind: str
    path: str
    size: int
    used: int


@dataclass
class Usage:
    entries: collections.Counter[str] = field(default_factory=collections.Counter)
    sizes: collections.Counter[str] = field(default_factory=collections.Counter)

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.entries + other.entries, self.sizes + other.sizes)

    def add(self, file: _File) -> None:
        self.entries[file.kind] += not (file.kind == REMOTES and file.path.endswith(".json"))
        self.sizes[file.kind] += file.size


@dataclass
class Pruned:
    removed: Usage = field(default_factory=Usage)
    kept: Usage = field(default_factory=Usage)
    undeletable: int = 0


def limit(directory: Directory) -> int:
    try:
        fd, _ = files.open_for_reading(directory.root / _LIMIT_FILE)
        with open(fd, "rb") as file:
            size = int(file.read(32))
    except (OSError, ValueError):
        return DEFAULT_LIMIT
    return size if size > 0 else DEFAULT_LIMIT


def set_limit(directory: Directory, size: int) -> None:
    with files.replacing(directory.make(directory.root) / _LIMIT_FILE) as file:
        file.write(b"%d\n" % size)


def is_due(max_size: int, written: int) -> bool:
    """Chosen at random, so that writers scan once per sixteenth of the limit and share no counter."""
    return random.SystemRandom().random() * max_size < written * _SCANS_PER_FILL


def measure(directory: Directory) -> Usage:
    usage = Usage()
    for group in _groups(directory):
        for file in group:
            usage.add(file)
    return usage


def prune(directory: Directory, max_size: int, *, spare: float | None = None) -> Pruned:
    """Remove the least recently used entries, except those used in the last `spare` seconds.

    One pass finds the age at which to cut and another cuts, so no list of entries is held.
    """
    _sweep(directory)
    by_second: collections.Counter[int] = collections.Counter()
    for group in _groups(directory):
        by_second[max(file.used for file in group)] += sum(file.size for file in group)
    cut, excess = _cut(by_second, max_size)
    recent = float("inf") if spare is None else time.time() - spare

    pruned = Pruned()
    for group in _groups(directory):
        used = max(file.used for file in group)
        doomed = used < recent and (used < cut or (used == cut and excess > 0))
        for file in group:
            gone = doomed and files.discard(file.path)
            (pruned.removed if gone else pruned.kept).add(file)
            pruned.undeletable += doomed and not gone
            if gone and used == cut:
                excess -= file.size
    return pruned


def _cut(by_second: collections.Counter[int], max_size: int) -> tuple[float, int]:
    """The last second to prune, and how many of that second's bytes must go."""
    if max_size == 0:
        return max(by_second, default=0) + 1, 0
    excess = by_second.total() - max_size
    for second in sorted(by_second):
        if excess <= by_second[second]:
            return second, excess
        excess -= by_second[second]
    return float("-inf"), 0


def _groups(directory: Directory) -> Iterator[list[_File]]:
    """Files that stay or go together. A hit reads no recipe, so a recipe ages with its kernel."""
    others = [kind for kind in directory.kinds() if kind not in (entry.KERNELS, entry.RECIPES)]
    for family in ([entry.KERNELS, entry.RECIPES], *([kind] for kind in others)):
        for shard in sorted({shard for kind in family for shard in directory.shards(kind)}):
            yield from _by_key(
                file
                for kind in family
                for file in _scan(kind, directory.root / kind / shard, partial(is_entry_file, kind, shard))
            )
    yield from _by_key(_scan(REMOTES, directory.root / REMOTES, _REMOTE.fullmatch))


def _by_key(found: Iterator[_File]) -> Iterator[list[_File]]:
    groups = collections.defaultdict(list)
    for file in found:
        groups[os.path.basename(file.path)[:64]].append(file)
    return iter(groups.values())


def _scan(kind: str, folder: Path, is_ours: Callable[[str], object]) -> Iterator[_File]:
    for name in filter(is_ours, files.names_in(folder)):
        path = f"{folder}/{name}"
        try:
            status = os.lstat(path)
        except OSError:
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield _File(kind, path, status.st_size, int(status.st_mtime))


def _sweep(directory: Directory) -> None:
    """Remove what killed processes left behind."""
    folders = [directory.root / LOCKS, directory.root / REMOTES]
    for kind in directory.kinds():
        folders += (directory.root / kind / shard for shard in directory.shards(kind))
    for folder in folders:
        for file in _scan("", folder, _is_leftover):
            if time.time() - file.used > _ABANDONED:
                files.discard(file.path)


def _is_leftover(name: str) -> bool:
    if name.startswith("."):
        return files.TEMPORARY.fullmatch(name) is not None and entry.is_key(name[1:65])
    return name.endswith(".lock") and _LOCK.fullmatch(name) is not None
