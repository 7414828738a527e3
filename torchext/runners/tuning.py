"""`run --tune`: the command starts with empty caches, and what it times goes into its pack."""

import os
import secrets
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torchext import settings
from torchext.errors import TorchextError, UsageError
from torchext.processes import Scratch
from torchext.store import Cache, Pack, check_output, provenance, write_pack
from torchext.store.entry import FORECASTS, GRAPHS, TUNING, form_of


@dataclass(frozen=True)
class Tuning:
    pack: Path
    directory: Path

    @classmethod
    def of(cls, packs: list[Path], strict: bool) -> "Tuning":
        if strict:
            raise UsageError(
                "a run that tunes has to compile", hint=f"leave out --strict and {settings.STRICT}"
            )
        if not (files := [pack for pack in packs if not os.path.isdir(pack)]):
            raise UsageError(
                "there is no pack's file to take the results",
                hint="name it with --pack; fetch a remote one first, with: torchext pack pull",
            )
        return cls(files[0], Path(tempfile.gettempdir(), f"torchext-tune-{secrets.randbelow(10**15)}"))

    @property
    def variables(self) -> dict[str, str]:
        """A warm cache would hide a result."""
        caches = {
            settings.CACHE_DIR: "cache",
            "TORCHINDUCTOR_CACHE_DIR": "inductor",
            "TRITON_CACHE_DIR": "triton",
        }
        return {name: str(self.directory / part) for name, part in caches.items()} | {settings.TUNE: "1"}

    def begin(self) -> Scratch:
        check_output(self.pack, Pack(self.pack).manifest.software)
        scratch = Scratch(self.directory.name.removeprefix("torchext-"))
        if scratch.path != self.directory:
            scratch.close()
            raise TorchextError(f"{self.directory} cannot be this run's own", hint="start again")
        return scratch

    def finish(self) -> int:
        """How many results the pack has gained. They hold however the command ended."""
        cache = Cache(self.directory / "cache")
        names = [(kind, key) for kind in cache.kinds() if kind != FORECASTS for key in cache.keys(kind)]
        graphs = defaultdict(list)
        for kind, key in (name for name in names if form_of(name[0]) == GRAPHS):
            graphs[provenance.profile_of_graph(cache.get(kind, key) or b"")].append(key)
        made = [
            provenance.Contribution(provenance.RECORDING, profile=profile, graphs=provenance.listing(keys))
            for profile, keys in graphs.items()
            if profile
        ]
        entries = ((*name, data) for name in names if (data := cache.get(*name)) is not None)
        try:
            if names:
                software = Pack(self.pack).manifest.software
                write_pack(
                    self.pack, entries, software=software, profiles=(), extend=True, contributions=made
                )
        except TorchextError as error:
            kept = cache.path.rename(tempfile.mkdtemp(prefix="torchext-tuned-"))
            hint = f"the results are kept; add them with: torchext build {kept} -o PACK"
            raise type(error)(error.message, evidence=error.evidence, hint=hint) from None
        return sum(form_of(kind) == TUNING for kind, _ in names)
