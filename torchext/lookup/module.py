"""The look-up of a module: a call of a builder is answered from the store, or built and stored."""

import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from torchext import files
from torchext.errors import BuildError, StrictMiss
from torchext.job import journal, stats
from torchext.job.misses import Miss, Reason
from torchext.keys.differences import Difference, first_few
from torchext.keys.values import hash_of
from torchext.modules import reads
from torchext.modules.differences import between
from torchext.modules.request import Request
from torchext.patching import Patches
from torchext.store import Store
from torchext.store.entry import MODULES, form_of
from torchext.store.module import Module, pieces_of

Build = Callable[[Path], Path]  # builds in an empty folder, and gives the file

_COMPARED = 32
_LONGEST_BUILD = 2 * 3600  # seconds that a rank waits for another's
_ERROR = re.compile(r"^.*\b(?:error: |undefined reference to |: not found).*$", re.MULTILINE)
_one_at_a_time = threading.RLock()  # a build changes this process's variables


class ModuleServer:
    is_rehearsal = False  # whether this is a build or the gate, for which a user's own caches must not count

    def __init__(self, store: Store, strict: bool, is_recorder: bool) -> None:
        self.store, self.strict, self.is_recorder = store, strict, is_recorder

    def look_up(self, request: Request, build: Build, folder: Path, filename: str) -> Path:
        """The module's file, below `folder`."""
        if (data := self.find(request)) is None:
            with self.store.cache.lock(f"module {request.prefix}", longer=_LONGEST_BUILD), _one_at_a_time:
                found = self._search(request)  # another rank may have built it meanwhile
                data = found if isinstance(found, bytes) else self.build(request, build, folder)
        return self.unpack(data, folder, filename)

    @staticmethod
    def unpack(data: bytes, folder: Path, filename: str) -> Path:
        """It lies there by its content, so nodes of all kinds may share `folder`."""
        path = folder / f"torchext-{hashlib.sha256(data).hexdigest()[:32]}" / filename
        if not (path.is_file() and path.read_bytes() == data):
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as file:
                file.write(data)
                os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode | 0o111)
        return path

    def ignores(self, path: Path) -> bool:
        """Whether it is in a builder's cache that a node will not have."""
        return self.is_rehearsal and path.is_relative_to(Path.home())

    def knows(self, request: Request) -> bool:
        return any(self.store.keys(request.kind, request.prefix))

    def find(self, request: Request) -> bytes | None:
        """Counts a hit or a miss. Under `strict` a miss raises."""
        found, name = self._search(request), request.shown
        if isinstance(found, bytes):
            stats.count_hit("module", name)
            return found
        why = found or self._nearest(request)
        self.count_miss(Miss("module", name, why.reason, why.detail), request.builder, request.target)
        journal.note_miss(request.prefix)
        return None

    def count_miss(self, miss: Miss, builder: str, target: str) -> None:
        miss.count()
        if self.strict:
            raise StrictMiss(
                f"{builder} would have to build {miss.name}",
                evidence=[f"{miss.reason}: {miss.detail}"],
                hint=miss.cure(target),
            )

    def _search(self, request: Request) -> bytes | Difference | None:
        """The first that passes, or why the nearest did not. None if nothing is stored for the request."""
        misses = []
        for key in self.store.keys(request.kind, request.prefix):
            for module in filter(None, map(Module.from_bytes, self.store.find(request.kind, key))):
                if changed := [*reads.changed(module.reads, request.places)]:
                    misses.append((len(changed), Difference(Reason.OTHER_SOURCE, first_few(changed))))
                    continue
                if fault := module.fault_of(data := module.file_in(self.store)):
                    misses.append((0, Difference(Reason.DAMAGED, fault)))
                    continue
                self._use(request, key, module)
                return data
            if self.store.was_damaged(request.kind, key):
                misses.append((0, Difference(Reason.DAMAGED, "its entry failed its checksum")))
        return min(misses)[1] if misses else None

    def _nearest(self, request: Request) -> Difference:
        def distance(module: Module) -> tuple[bool, int, Difference]:
            if module.target != request.target:
                detail = f"it is built for {module.target}, not {request.target}"
                return True, 0, Difference(Reason.OTHER_GPU, detail)
            found = [*between(request.parts, module.parts)]
            found = found or [Difference(Reason.OTHER_OPTION, "a flag that is not shown differs")]
            return (
                False,
                len(found),
                Difference(found[0].reason, first_few((d.detail for d in found), 3, "; ")),
            )

        near = min(map(distance, islice(self._namesakes(request), _COMPARED)), default=None)
        return (
            near[2]
            if near
            else Difference(Reason.NEVER_SEEN, f"no pack or cache has it for {request.builder}")
        )

    def _namesakes(self, request: Request) -> Iterator[Module]:
        kinds = (kind for kind in self.store.kinds() if form_of(kind) == MODULES)
        for kind in sorted(kinds, key=request.kind.__ne__):
            for key in self.store.keys(kind, request.family):
                if not journal.was_missed(key[: len(request.prefix)]):
                    yield from filter(None, [Module.from_bytes(self.store.get(kind, key) or b"")])

    @stats.count_seconds("module")
    def build(self, request: Request, build: Build, folder: Path) -> bytes:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="torchext-", dir=folder) as scratch:
            watch = reads.Watch(request, Path(scratch))
            try:
                with watch.watching(), Patches() as patches:
                    patches.set_variable("HIPCC_COMPILE_FLAGS_APPEND", _uncompressed(request))
                    data = build(Path(scratch)).read_bytes()
            except Exception as error:
                if self.is_rehearsal and (first := _first_error(error)):
                    self.note(f"{request.label} does not compile: {first}")  # the program may go on without
                    raise ModuleError(f"{request.label} does not compile", evidence=[first]) from None
                raise
            try:
                self.keep(request, data, watch.reads())
            except reads.Unwatched as why:
                self.note(f"{request.label} {Reason.UNSTORABLE}: {why}")
        return data

    def keep(self, request: Request, data: bytes, read: reads.Reads) -> None:
        """Stores what was built after a miss."""
        pieces, cache = [*pieces_of(data)], self.store.cache
        module = Module(
            request.builder,
            request.shown,
            request.target,
            request.parts,
            read,
            len(data),
            [key for key, _ in pieces],
        )
        if fault := module.fault_of(data):
            raise ModuleError(f"{request.label} is not what was asked for", evidence=[fault])
        for key, piece in pieces:
            cache.put(module.kind_of_pieces, key, piece)
        cache.put(request.kind, key := request.prefix + hash_of(read)[:24], module.to_bytes())
        stats.count_build("module", module.name)
        self._use(request, key, module)

    def note(self, text: str) -> None:
        journal.warn_once(text)

    def _use(self, request: Request, key: str, module: Module) -> None:
        self.use(request.kind, key)
        for piece in module.pieces:
            self.use(module.kind_of_pieces, piece)

    def use(self, kind: str, key: str) -> None:
        """For a build, which puts that entry in its pack."""


class ModuleError(BuildError, RuntimeError):
    """Programs catch the RuntimeError of a builder."""


def _uncompressed(request: Request) -> str | None:
    """So that its target can be checked. A pack compresses it anyway."""
    flags = os.environ.get("HIPCC_COMPILE_FLAGS_APPEND")
    is_asked = "--offload-compress" in f"{flags} {request.flags}"
    return f"{flags or ''} --no-offload-compress" if is_asked else flags


def _first_error(error: BaseException | None) -> str | None:
    """A builder's exception holds all that its tools printed, or has a cause that does."""
    while error:
        printed = [getattr(error, name, None) or b"" for name in ("stderr", "output")]
        with suppress(TypeError):
            if found := _ERROR.search("\n".join([*map(os.fsdecode, printed), str(error)])):
                return found[0].strip()
        error = error.__cause__
    return None
