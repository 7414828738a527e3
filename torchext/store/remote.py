"""Remote packs: fetched once for all who share a cache, checked whole, and kept in that cache.

<cache>/v1/remotes/<digest>.pack    named by its pin, or by a hash of its URL
<cache>/v1/remotes/<hash>.json      when the remote was last asked, and what it said
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import shutil
import time
import warnings
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from torchext import files, settings
from torchext.errors import PackError, TorchextError, UsageError
from torchext.progress import Progress
from torchext.store.address import PackAddress
from torchext.store.cache import Cache
from torchext.store.directory import REMOTES, Directory, note_use
from torchext.store.locks import Patience
from torchext.store.outputs import check_same_kind, keep_replaced_pack
from torchext.store.pack import Pack
from torchext.store.transfer import download, transfer, upload
from torchext.store.writing import output_path

NODE_SILENCE = 30.0  # seconds without a byte, after which a transfer counts as stalled
_COMMAND_PATIENCE = Patience(silent=120.0, total=6 * 3600.0)
_SLOWEST_UPLOAD = 64_000  # bytes a second
FRESH_SECONDS = 60.0  # an answer, good or bad, stands this long, so that a node's ranks ask once
_PASSING_SECONDS = 5.0  # a failure that may pass stands only for the ranks that were waiting for it
_LONGEST_PAUSE = 3600.0  # that a registry can ask for

_log = logging.getLogger("torchext")


class _Unchanged(Exception):
    """The remote still has the version that was fetched earlier."""


class _Copy(Pack):
    def _note_damage(self, kind: str, key: str) -> None:
        super()._note_damage(kind, key)
        files.discard(self.path)  # the next process fetches it again


class _Waiting(Progress):
    """A node that waits long says what for."""

    def __init__(self, name: str) -> None:
        self._name, self._said = name, time.monotonic()

    def update(self, task: str, done: int, total: int | None = None) -> None:
        if time.monotonic() - self._said > NODE_SILENCE:
            self._said = time.monotonic()
            _log.warning("torchext: still fetching %s: %d of %s bytes", self._name, done, total or "its")


@dataclass(frozen=True)
class _Answer:
    asked: float = 0.0
    version: str | None = None
    error: str | None = None
    retry_after: float | None = None  # the error's

    @property
    def is_fresh(self) -> bool:
        return abs(time.time() - self.asked) < FRESH_SECONDS

    @property
    def pause(self) -> float:
        """How long its error stands."""
        if self.retry_after is None:
            return FRESH_SECONDS
        return min(max(self.retry_after, min(_PASSING_SECONDS, FRESH_SECONDS)), _LONGEST_PAUSE)

    @property
    def is_failing(self) -> bool:
        return bool(self.error) and abs(time.time() - self.asked) < self.pause


class _Mirror:
    """One remote pack's files in a cache."""

    def __init__(self, source: PackAddress, cache: Cache) -> None:
        self.source, self.cache = source, cache
        self.key = hashlib.sha256(os.fsencode(f"{source.location}#{source.sha256}")).hexdigest()
        self._pack_name = f"{source.sha256 or self.key}.pack"

    def lock(self, patience: Patience) -> contextlib.AbstractContextManager[None]:
        """The other ranks wait for as long as the download may take."""
        return self.cache.lock(f"remote {self.source.sha256 or self.key}", longer=patience.total)

    def copy(self) -> Pack | None:
        for directory in self.cache.directories():
            with contextlib.suppress(PackError, OSError):
                pack = _Copy(directory.root / REMOTES / self._pack_name, self.source.name)
                note_use(pack.path, pack.path.stat())
                return pack
        return None

    def answer(self) -> _Answer:
        answers = [_Answer()]
        for directory in self.cache.directories():
            with contextlib.suppress(OSError, ValueError, TypeError):
                fd, _ = files.open_for_reading(directory.root / REMOTES / f"{self.key}.json")
                with open(fd, "rb") as file:
                    answer = _Answer(**json.loads(file.read(1 << 16)))
                wait = None if answer.retry_after is None else float(answer.retry_after)
                answers.append(_Answer(float(answer.asked), answer.version, answer.error, wait))
        return max(answers, key=lambda answer: answer.asked)

    def settled(self) -> Pack | None:
        """The pack, if there is no need to ask the remote. Raises a failure that is still fresh."""
        copy, answer = self.copy(), self.answer()
        if copy and (self.source.is_pinned or answer.is_fresh or answer.is_failing):
            return copy
        if answer.is_failing:
            raise PackError(str(answer.error), hint=f"it is asked again after {answer.pause:.0f} s")
        return None

    def refresh(self, patience: Patience) -> Pack:
        copy = self.copy()
        known = self.answer().version if copy else None
        try:
            fetched, version = self._download(known, patience)
        except TorchextError as error:
            self._remember(_Answer(time.time(), known, str(error), getattr(error, "retry_after", None)))
            raise
        self._remember(_Answer(time.time(), version))
        pack = fetched or copy
        assert pack
        return pack

    def _download(self, known: str | None, patience: Patience) -> tuple[Pack | None, str | None]:
        causes = []
        for directory in self.cache.destinations():
            try:
                return self._download_to(directory, known, patience)
            except OSError as error:
                causes.append(f"{directory.path}: {error.strerror}")
        raise PackError(f"there is nowhere to keep {self.source.name}", evidence=causes)

    def _download_to(
        self, directory: Directory, known: str | None, patience: Patience
    ) -> tuple[Pack | None, str | None]:
        path = directory.make(directory.root / REMOTES) / self._pack_name
        pack, version = _receive(self.source, path, known, patience, _Waiting(self.source.name))
        if pack is None:
            return None, version
        for other in self.cache.directories():
            if other is not directory:
                files.discard(other.root / REMOTES / self._pack_name)
        self.cache.note_written(directory, pack.size)
        return _Copy(path, self.source.name), version

    def _remember(self, answer: _Answer) -> None:
        for directory in self.cache.destinations():
            with contextlib.suppress(OSError):
                with files.replacing(directory.make(directory.root / REMOTES) / f"{self.key}.json") as file:
                    file.write(json.dumps(asdict(answer)).encode())
                return


def fetch(source: PackAddress, cache: Cache) -> Pack:
    """The pack for a node. While the remote fails, a copy fetched earlier serves."""
    mirror = _Mirror(source, cache)
    if pack := mirror.settled():
        return pack
    patience = Patience(NODE_SILENCE, settings.fetch_timeout())
    with mirror.lock(patience):
        try:
            return mirror.settled() or mirror.refresh(patience)
        except TorchextError as error:
            if (pack := mirror.copy()) is None:
                raise
            _log.warning("torchext: using the copy that was fetched earlier: %s", error)
            return pack


def fetch_current(source: PackAddress, cache: Cache) -> Pack:
    """The pack for a command, which must report on what the remote holds now."""
    mirror, patience = _Mirror(source, cache), _patience_of_a_command()
    with mirror.lock(patience):
        return mirror.refresh(patience)


def _patience_of_a_command() -> Patience:
    return replace(_COMMAND_PATIENCE, total=settings.fetch_timeout(_COMMAND_PATIENCE.total))


def push(source: PackAddress, destination: PackAddress, progress: Progress) -> tuple[Pack, str | None]:
    """Check a local pack whole, and send it. Returns it, and the digest by which a registry knows it."""
    if destination.oci and destination.oci.digest:
        raise UsageError(f"{destination.name} names a digest", hint="push to a tag, which prints the digest")
    if not destination.is_remote:
        return pull(source, destination, progress), None
    pack = _checked(Path(source.location), source)
    pack.check_pin(destination)
    # Libraries tell of an upload only once a large part of it, or all, has arrived.
    silent = _COMMAND_PATIENCE.silent + os.path.getsize(pack.path) / _SLOWEST_UPLOAD
    patience = Patience(silent, _COMMAND_PATIENCE.total)
    digest, replaced = transfer("push to", destination, partial(upload, pack.path), patience, progress)
    if replaced:
        warnings.warn(f"this took the place of {replaced}", stacklevel=2)
    return pack, digest


def pull(source: PackAddress, destination: PackAddress, progress: Progress) -> Pack:
    """Make a local copy, checked whole."""
    with output_path(destination.location) as path:
        check_same_kind(path, "a usable pack", Pack)
        _receive(source, path, None, _patience_of_a_command(), progress, is_users=True)
        return Pack(path)


def _receive(
    source: PackAddress,
    path: Path,
    known: str | None,
    patience: Patience,
    progress: Progress,
    is_users: bool = False,
) -> tuple[Pack | None, str | None]:
    """Replace `path` with a checked copy of `source`, unless that still has the `known` version."""
    version = None
    with contextlib.suppress(_Unchanged), files.replacing(path, durable=True) as file:
        if source.is_remote:
            fetched, version = transfer(
                "fetch", source, partial(download, file.name, known), patience, progress
            )
            if not fetched:
                raise _Unchanged
        else:
            shutil.copyfile(Pack(source.location).path, file.name)
        pack = _checked(Path(file.name), source)
        if is_users:
            keep_replaced_pack(path, file.name)
        return pack, version
    return None, version


def _checked(path: Path, source: PackAddress) -> Pack:
    pack = Pack(path, source.name)
    pack.check_pin(source)
    for _ in pack.scan():
        pass
    return pack
