"""The key of a graph or a frame, in named parts. The first line of its entry holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torchext.keys.values import hash_of
from torchext.keys.withholding import TORCHS, WITHHELD, Words, digest_of

ANNOTATION = "the annotation "  # begins an option's name, and a program chooses the rest
FRAME, GRAPH, FORWARD, BACKWARD, VLLM = "frame", "graph", "forward", "backward", "vllm"  # the stages
EDITIONS = {FRAME: 5, GRAPH: 2, FORWARD: 2, BACKWARD: 2, VLLM: 2}  # of the keys that are made today
_WHAT = {
    FRAME: "a frame of this function",
    FORWARD: "a lowered forward graph",
    BACKWARD: "a lowered backward graph",
}


class Input(NamedTuple):
    """One of a graph's inputs, in words."""

    name: str
    dtype: str
    shape: str
    rest: str

    @property
    def is_weight(self) -> bool:
        return "_parameters[" in self.name


@dataclass(frozen=True)
class Key:
    family: str  # shared by the graphs that call the same operations: the near misses
    model: str
    inputs: str
    gpu: str
    builds: Mapping[str, str]
    options: Mapping[str, str]
    # The rest explain a miss, and are not part of the digest.
    profile: str
    described: Sequence[Input]
    stage: str = ""  # the first release has none
    operations: Sequence[str] = ()
    unaided: Sequence[str] = ()  # the options that the first packs' keys can do without
    edition: int = 1
    shared: Sequence[Sequence[int]] = ()  # the sets of inputs that have one storage
    clear_digest: str = ""  # from before its strings were withheld; earlier entries have those in clear

    @cached_property
    def digest(self) -> str:
        return self.clear_digest or hash_of([self.model, self.inputs, self.gpu, self.builds, self.options])

    @property
    def prefix(self) -> str:
        """How the store's keys for this graph begin."""
        return self.family + self.digest[:16]

    @property
    def what(self) -> str:
        return _WHAT.get(self.stage, "a graph")

    def withheld(self, words: Words) -> "Key":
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
    def from_json(cls, document: Mapping[str, Any]) -> "Key":
        return cls(**{**document, "described": [Input(*item) for item in document["described"]]})
