"""Writing packs: from a build, by merging, and by thinning. All three stream, in the order of the index."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import heapq
import itertools
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from torchext import files
from torchext.bundle import Bundle
from torchext.errors import BundleError, PackError, UsageError
from torchext.progress import Progress
from torchext.store import entry, layout, locks
from torchext.store.layout import Member, Record
from torchext.store.manifest import MAX_MANIFEST_BYTES, Manifest, Origin, RequestedProfile, distinct
from torchext.store.pack import Pack
from torchext.store.provenance import Contribution, joined
from torchext.targets import Profile, Software, parse_archs

PathLike = str | os.PathLike[str]
Fuse = Callable[[Bundle], bytes]  # writes a fat kernel that has gained or lost slices
_Item = tuple[Member, bytes]  # stored and expanded


def write_pack(
    path: PathLike,
    entries: Iterable[tuple[str, str, bytes]],
    *,
    software: Software,
    profiles: Iterable[Profile | str],
    extend: bool = False,
    shard: tuple[int, int] | None = None,
    lacking: Iterable[tuple[str, str]] = (),
    contributions: Iterable[Contribution] = (),
    fuse: Fuse = Bundle.to_bytes,
) -> Manifest:
    """Write (kind, key, data) entries, given in any order, as the pack at `path`.

    `extend` adds them to the pack that is there. `shard` is (I, N) for one part of a split build.
    `lacking` names each (key, target) that was wanted and left out. Both make `verify` fail until
    the rest has been added.
    """
    requests = distinct(RequestedProfile.of(parse_archs(profile)[0], shard) for profile in profiles)
    origin = Origin(software, requests, frozenset(lacking), joined(contributions))
    with _writing(path) as file, tempfile.TemporaryFile(dir=os.path.dirname(file.name)) as spool:
        streams = [_sorted(entries, spool)]
        if extend and (old := _existing(path)):
            origin = old.manifest.origin.joined(origin, old.name, "this build")
            streams.insert(0, old.scan())
        return _write(file, _merged(streams, fuse), origin)


def check_output(path: PathLike, software: Software) -> None:
    """Raise now what `write_pack(..., extend=True)` would raise after a long build."""
    with output_path(path) as destination, tempfile.TemporaryFile(dir=destination.parent):
        if old := _existing(path):
            old.manifest.origin.joined(Origin(software), old.name, "this build")


def merge_packs(
    sources: Sequence[PathLike],
    output: PathLike,
    progress: Progress | None = None,
    fuse: Fuse = Bundle.to_bytes,
) -> Manifest:
    """Kernels are merged slice by slice. Where two packs hold the same thing, the later one wins.

    A pack that is at `output` already is the first of them, as for a build.
    """
    with _writing(output) as file:
        packs = [Pack(source) for source in sources]
        packs[:0] = others = _other_pack(output, packs)
        for first, second in itertools.combinations(
            {pack.manifest.software: pack for pack in packs}.values(), 2
        ):
            first.manifest.origin.joined(second.manifest.origin, first.name, second.name)
        origin = functools.reduce(lambda a, b: a.joined(b, "", ""), (pack.manifest.origin for pack in packs))
        manifest = _write(file, _merged(_scans(packs, progress), fuse), origin)
    _say_added(others)
    return manifest


def thin_pack(
    source: PathLike,
    targets: Iterable[str],
    output: PathLike,
    progress: Progress | None = None,
    fuse: Fuse = Bundle.to_bytes,
) -> Manifest:
    """Keep the slices, graphs and tuning of `targets`. Recipes stay, so that targets can be added again."""
    kept = frozenset(targets)
    with _writing(output) as file:
        pack = Pack(source)
        if absent := kept.difference(pack.manifest.targets):
            raise UsageError(
                f"{pack.name} has nothing for {', '.join(sorted(absent))}",
                evidence=[f"it holds {', '.join(pack.manifest.targets) or 'no target'}"],
                hint=f"torchext build {pack.name} --arch {','.join(sorted(absent))} -o {pack.name}",
            )
        origin = pack.manifest.origin.only(kept)
        for old in (others := _other_pack(output, [pack])):
            if more := sorted(set(old.manifest.targets) - kept):
                raise UsageError(
                    f"{old.name} is another pack, which would lose {', '.join(more)}",
                    hint="remove it, or choose another output",
                )
            origin = old.manifest.origin.joined(origin, old.name, pack.name)
        *earlier, scan = _scans([*others, pack], progress)
        manifest = _write(file, _merged([*earlier, _thinned(scan, kept, fuse)], fuse), origin)
    _say_added(others)
    return manifest


def _other_pack(output: PathLike, inputs: Sequence[Pack]) -> list[Pack]:
    """The pack at `output`, if there is one that is no input."""
    old = _existing(output)
    return [old] if old and not any(old.path.samefile(pack.path) for pack in inputs) else []


def _say_added(others: Sequence[Pack]) -> None:
    for old in others:
        warnings.warn(f"{old.name} was there, and keeps what it held; to start anew, remove it", stacklevel=3)


def bundle_of(member: Member, data: bytes) -> Bundle:
    try:
        return Bundle.from_bytes(data)
    except BundleError as error:
        name = layout.member_name(member.kind, member.key)
        raise PackError(f"{name} is not a fat kernel", evidence=[error.message, *error.evidence]) from None


@contextlib.contextmanager
def output_path(path: PathLike) -> Iterator[Path]:
    """The file that `path` leads to, in a directory that exists. Failures to write it become PackError."""
    user, slash, _ = os.path.expanduser(path).partition("/")
    if slash and user.startswith("~") and not os.path.isdir(user):
        raise UsageError(f"{path} is in the home of {user[1:]}, and there is no such user")
    destination = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if (destination.exists() and not destination.is_file()) or os.fspath(path).endswith("/"):
            raise UsageError(f"{path} is not a file", hint="name the pack's file, such as model.pack")
        destination.parent.mkdir(parents=True, exist_ok=True)
        yield destination
    except OSError as error:
        raise PackError(
            f"cannot write {path}: {error.strerror or error}",
            evidence=["the file that was there is unchanged"] if os.path.exists(destination) else [],
        ) from None


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[BinaryIO]:
    """The file that will replace `path`. Read the old pack only once this is open.

    Other writers wait. Where locks do not work, the later writer removes the earlier one's file, so that
    one of them fails where it would have undone the other's work.
    """
    with output_path(path) as destination:
        lock = destination.with_name(f".{destination.name}.lock")
        with locks.hold(lock, locks.Patience(total=3600)):
            try:
                with files.replacing(destination, durable=True) as file:
                    files.discard_rivals(destination, own=os.path.basename(file.name))
                    with contextlib.suppress(OSError):
                        shutil.copymode(destination, file.name)
                    yield file
            except FileNotFoundError as error:
                if error.filename2 is None:  # not the rename
                    raise
                raise PackError(
                    f"cannot write {path}: another process wrote it at the same time",
                    hint="run this again; or give each job a pack, and join them with `torchext pack merge`",
                ) from None


def _existing(path: PathLike) -> Pack | None:
    if not files.is_taken(os.path.expanduser(path)):
        return None
    try:
        return Pack(path)
    except PackError as error:
        raise PackError(
            f"cannot add to {path}",
            evidence=[error.message, *error.evidence],
            hint="remove it, or choose another output",
        ) from None


def _scans(packs: Sequence[Pack], progress: Progress | None) -> list[Iterator[_Item]]:
    total, done = sum(pack.manifest.count for pack in packs), itertools.count(1)

    def scan(pack: Pack) -> Iterator[_Item]:
        for item in pack.scan():
            if progress:
                progress.update("entries", next(done), total)
            yield item

    return [scan(pack) for pack in packs]


def _name(item: _Item) -> tuple[str, str]:
    return item[0].kind, item[0].key


def _item(kind: str, key: str, data: bytes) -> _Item:
    entry.check_name(kind, key)
    if len(data) > entry.MAX_ENTRY_BYTES:
        name = layout.member_name(kind, key)
        raise PackError(f"{name} has {len(data):,} bytes, and the limit is {entry.MAX_ENTRY_BYTES:,}")
    return Member.of(kind, key, data), data


def _sorted(entries: Iterable[tuple[str, str, bytes]], spool: BinaryIO) -> Iterator[_Item]:
    places = []
    for kind, key, data in entries:
        member, _ = _item(kind, key, data)
        places.append((kind, key, spool.tell(), len(member.stored), member.size, member.crc))
        spool.write(member.stored)
    for kind, key, offset, stored_size, size, crc in sorted(places):
        spool.seek(offset)
        member = Member(kind, key, spool.read(stored_size), size, crc)
        yield member, member.expand()


def _merged(streams: Iterable[Iterator[_Item]], fuse: Fuse) -> Iterator[_Item]:
    items = (each for each in heapq.merge(*streams, key=_name) if not entry.is_retired(each[0].kind, each[1]))
    for _, copies in itertools.groupby(items, key=_name):
        yield functools.reduce(functools.partial(_combined, fuse), copies)


def _combined(fuse: Fuse, earlier: _Item, later: _Item) -> _Item:
    if later[0].kind != entry.KERNELS or earlier[1] == later[1]:
        return later
    return _item(*_name(later), fuse(bundle_of(*earlier).merge(bundle_of(*later))))


def _thinned(items: Iterator[_Item], targets: frozenset[str], fuse: Fuse) -> Iterator[_Item]:
    for member, data in items:
        if member.kind == entry.KERNELS:
            bundle = bundle_of(member, data)
            present = answered_targets(bundle)
            if present <= targets:
                yield member, data
            elif present & targets:
                yield _item(member.kind, member.key, fuse(bundle.only(targets)))
        elif entry.target_of(member.kind) in (None, *targets):
            yield member, data


def processor(target_id: str) -> str:
    return target_id.partition(":")[0]


def answered_targets(bundle: Bundle) -> set[str]:
    """The targets for which a node gets an answer: a slice, or the compiler's refusal."""
    return set(map(processor, bundle.answered))


def _write(file: BinaryIO, items: Iterator[_Item], origin: Origin) -> Manifest:
    index, manifest = _write_entries(file, items, origin)
    document = manifest.to_bytes()
    if excess := "its manifest is too long" if len(document) > MAX_MANIFEST_BYTES else manifest.excess():
        raise PackError("the pack would be too large", evidence=[excess], hint="use several packs")
    file.writelines(layout.ending(index, document, manifest.entries, file.tell()))
    return manifest


def _write_entries(file: BinaryIO, items: Iterator[_Item], origin: Origin) -> tuple[bytes, Manifest]:
    entries, slices, producers = (collections.Counter[str]() for _ in range(3))
    index, expanded, lacking = bytearray(), 0, set(origin.lacking)
    for member, data in items:
        if member.kind == entry.KERNELS:
            bundle = bundle_of(member, data)
            slices.update(processor(each.target) for each in bundle.slices)
            producers.update(each.producer for each in bundle.slices)
            lacking.difference_update((member.key, target) for target in answered_targets(bundle))
        record = Record.of(member, file.tell())
        file.writelines((record.place.local_header(), member.stored))
        index += record.to_bytes()
        entries[member.kind] += 1
        expanded += member.size
    origin, digest = replace(origin, lacking=frozenset(lacking)), hashlib.sha256(index).hexdigest()
    return bytes(index), Manifest(origin, dict(entries), dict(slices), dict(producers), expanded, digest)
