"""The store: packs, then read-only caches, then the writable cache."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
from collections.abc import Iterable, Iterator

from torchext import settings
from torchext.errors import PackError, TorchextError, UsageError
from torchext.files import names_in
from torchext.store.address import PackAddress
from torchext.store.cache import Cache
from torchext.store.directory import VERSION
from torchext.store.pack import Pack

_log = logging.getLogger("torchext")

PathLike = str | os.PathLike[str]


class Store:
    def __init__(self, cache: Cache, tiers: Iterable[Pack | Cache] = ()) -> None:
        given = tuple(tiers)
        self.cache = cache
        self.packs = tuple(tier for tier in given if isinstance(tier, Pack))
        shared = (tier for tier in given if isinstance(tier, Cache))
        self.tiers: tuple[Pack | Cache, ...] = (*self.packs, *shared, cache)

    @classmethod
    def open(
        cls,
        packs: PathLike | Iterable[PathLike] | None = None,
        cache_dir: PathLike | None = None,
        strict: bool = False,
    ) -> Store:
        """None stands for the setting. A pack that cannot be had is only a warning, unless `strict`."""
        cache = Cache(settings.cache_dir() if cache_dir is None else cache_dir)
        if packs is None:
            packs = settings.packs()
        tiers = []
        for source in dict.fromkeys([packs] if isinstance(packs, str | os.PathLike) else packs):
            try:
                tiers.append(open_tier(source, cache))
            except TorchextError as error:
                if strict:
                    raise
                _log.warning("torchext: going on without a pack: %s", error)
        return cls(cache, tiers)

    def get(self, kind: str, key: str) -> bytes | None:
        return next(self.find(kind, key), None)

    def find(self, kind: str, key: str) -> Iterator[bytes]:
        """Every tier's sound copy, best first. A tier is read only when its turn comes."""
        for tier in self.tiers:
            yield from tier.find(kind, key)

    def keys(self, kind: str, prefix: str = "") -> Iterator[str]:
        merged = heapq.merge(*(tier.keys(kind, prefix) for tier in self.tiers))
        return (key for key, _ in itertools.groupby(merged))

    def kinds(self) -> list[str]:
        return sorted({kind for tier in self.tiers for kind in tier.kinds()})

    def was_damaged(self, kind: str, key: str) -> bool:
        return any((kind, key) in tier.damaged for tier in self.tiers)


def open_tier(name: PathLike, cache: Cache | None = None) -> Pack | Cache:
    """The pack or read-only cache that a path or URL names.

    A node gives its `cache`, where a remote pack's recent copy will do. Otherwise the remote is asked.
    """
    source = PackAddress.parse(name)
    if source.is_remote:
        from torchext.store.remote import fetch, fetch_current

        return fetch(source, cache) if cache else fetch_current(source, Cache(settings.cache_dir()))
    path = os.path.expanduser(source.location)
    if os.path.isdir(path) and not source.sha256:
        if not os.path.isdir(os.path.join(path, VERSION)) and names_in(path):
            raise PackError(
                f"{source.name} is a directory, but not a torchext cache",
                hint="name a pack's file, or a directory that was used as TORCHEXT_CACHE_DIR",
            )
        return Cache(path, read_only=True)
    pack = Pack(source.location)
    pack.check_pin(source)
    return pack


def open_pack(name: PathLike) -> Pack:
    """The pack that a command was given."""
    tier = open_tier(name)
    if isinstance(tier, Cache):
        raise UsageError(f"{name} is a directory, not a pack", hint=f"torchext build {name} -o model.pack")
    return tier
