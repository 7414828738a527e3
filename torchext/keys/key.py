"""A graph's key as plain data, which the first line of its entry holds. Reading that needs no torch."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torchext.keys.withholding import TORCHS, WITHHELD, Words, digest_of

ANNOTATION = "the annotation "  # begins an option's name, and a program chooses the rest


class Input(NamedTuple):
    """One of a graph's inputs, in words."""

    name: str
    dtype: str
    shape: str
    rest: str


@dataclass(frozen=True)
class GraphKey:
    family: str  # shared by the graphs that call the same operations: the near misses
    model: str
    inputs: str
    gpu: str
    builds: Mapping[str, str]
    options: Mapping[str, str]
    # The rest explain a miss, and are not part of the digest.
    profile: str
    described: Sequence[Input]
    stage: str = (
        ""  # "frame", "graph", "vllm", or if lowered "forward" or "backward"; the first packs have none
    )
    operations: Sequence[str] = ()
    unaided: Sequence[str] = ()  # the options that the first packs' keys can do without
    edition: int = 1  # see `released_keys`
    shared: Sequence[Sequence[int]] = ()  # the sets of inputs that have one storage
    clear_digest: str = ""  # from before its strings were withheld; earlier entries have those in clear

    @cached_property
    def digest(self) -> str:
        return self.clear_digest or hash_of([self.model, self.inputs, self.gpu, self.builds, self.options])

    @property
    def prefix(self) -> str:
        """How the store's keys for this graph begin."""
        return self.family + self.digest[:16]

    def withheld(self, words: Words) -> "GraphKey":
        """As it is stored."""

        def shown(name: str) -> str:
            label = name.removeprefix(ANNOTATION)
            is_kept = label == name or label in words or WITHHELD.fullmatch(label)
            return name if is_kept else ANNOTATION + digest_of(label)

        options = {shown(name): TORCHS.withhold(text) for name, text in self.options.items()}
        described = [each._replace(name=words.withhold(each.name)) for each in self.described]
        return replace(self, options=options, described=described, clear_digest=self.digest)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "GraphKey":
        return cls(**{**document, "described": [Input(*item) for item in document["described"]]})


def hash_of(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
