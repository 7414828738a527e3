"""A kernel or a graph that was not in the store, and why. `stats()` counts misses by these words."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torchext.job import journal

NEVER_SEEN = "never seen"
DAMAGED = "damaged"
OTHER_OPTION = "other option"
# Kernels only
NO_SUCH_TARGET = "no such target"
OTHER_SPECIALISATION = "other specialisation"
OTHER_SOURCE = "other source"
OTHER_TRITON_BUILD = "other Triton build"
LEFT_TO_TRITON = "left to Triton"
FOUND_BY_TIMING = "found by timing"
FLUSHES_DENORMALS = "flushes denormals"
# Graphs only
OTHER_MODEL = "other model"
OTHER_DTYPE = "other dtype"
OTHER_SHAPE = "other shape"
OTHER_INPUT = "other input"
OUTSIDE_GUARDS = "outside its guards"
OTHER_GPU = "other GPU"
OTHER_SOFTWARE = {"torch": "other torch", "Triton": "other Triton", "Python": "other Python"}
OTHER_LAYOUT = "other layout"
OTHER_DEVICE = "other device"
OTHER_RANK = "other rank"
OTHER_CPU = "other CPU"
UNSTORABLE = "cannot be stored"
UNTUNED = "not tuned"  # only under `run --tune`
LEFT_TO_INDUCTOR = "left to Inductor"  # only `verify` counts this one
COMPILED_ON_THE_NODE = "compiled on the node"
NOT_AS_FRESH = "not as a fresh compile"
NOT_COMPARED = "not compared"  # an event of its own, and no miss


@dataclass(frozen=True)
class Miss:
    kind: str  # "kernel", "graph" or "frame"
    name: str
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.reason}" + (f" ({self.detail})" if self.detail else "")

    def count(self) -> None:
        logging.getLogger("torchext").info("torchext: missed %s", self)
        journal.write("miss", self.kind, self.name, self.reason, self.detail)


_RECORD = "or record a run without strict: torchext run -- COMMAND"
_IN_THE_IMAGE = "build the pack in this node's image: torchext build --like PACK -o NEW"
_WITH_THE_COMMAND = (
    "build again from this job's command: torchext build --arch GPUS -o PACK -- COMMAND. "
    "Let it run as far as this call, and add --any-size if sizes vary"
)
_MISSES_SHOWN = 8
ADD_GPU = "torchext build --like PACK --arch {gpu} -o PACK"
_CURES = {
    DAMAGED: "torchext verify tells whether a pack is intact; a cache mends itself without strict",
    NO_SUCH_TARGET: f"{ADD_GPU}; for a recording, leave out --like",
    FOUND_BY_TIMING: "run once on a node, without strict: torchext run --tune --pack PACK -- COMMAND",
    FLUSHES_DENORMALS: "build it again: torchext build PACK --arch {gpu} -o PACK",
    OTHER_GPU: ADD_GPU,
    OTHER_OPTION: "build with the options and variables that this job uses",
    **dict.fromkeys(
        (OTHER_SPECIALISATION, OTHER_DTYPE, OTHER_SHAPE, OTHER_INPUT, OUTSIDE_GUARDS),
        f"build with this job's dtypes and shapes, {_RECORD}",
    ),
    **dict.fromkeys(
        (OTHER_SOURCE, OTHER_MODEL),
        "build again from the code that this job runs: torchext build --like PACK -o NEW",
    ),
    **dict.fromkeys((OTHER_TRITON_BUILD, *OTHER_SOFTWARE.values()), _IN_THE_IMAGE),
    **dict.fromkeys(
        (OTHER_LAYOUT, OTHER_DEVICE, OTHER_CPU), "record a run on this node: torchext run -- COMMAND"
    ),
    OTHER_RANK: "build from this job's command, and name this rank in --ranks",
    NEVER_SEEN: f"build the pack from this job's model, {_RECORD}",
    UNTUNED: "nothing: this run adds the tuned graph to the pack",
    NOT_AS_FRESH: "its key lacks something, so please report it. Meanwhile build a new pack, "
    "with an empty TORCHEXT_CACHE_DIR, and give each variant its own TORCH_COMPILE_CACHE_KEY_TAG",
    LEFT_TO_TRITON: "run without strict",
    UNSTORABLE: "remove the cause, or compile this function with Inductor's own backend, "
    "whose kernels are still served",
    LEFT_TO_INDUCTOR: 'compile it with torch.compile\'s default backend, or with backend="multiarch"',
    COMPILED_ON_THE_NODE: "keep work for the CPU out of the graph, and build extensions into the image",
}


def cure(miss: Miss, gpu: str, by_command: bool = False) -> str:
    if by_command and _RECORD in _CURES[miss.reason]:
        return _WITH_THE_COMMAND
    return _CURES[miss.reason].format(gpu=gpu)


def advice(misses: Sequence[Miss], gpu: str, by_command: bool) -> Iterator[str]:
    """The first few, and the first one's cure. Kernels miss with their graph, and are then only counted."""
    lines = grouped(misses)
    shown = min(sum(miss.kind == "graph" for miss in misses) or len(lines), _MISSES_SHOWN)
    yield from (f"missed {line}" for line in lines[:shown])
    if lines[shown:]:
        yield f"and {len(lines) - shown} more misses, which --json lists"
    if misses and misses[0].reason in _CURES:  # a container may run another release
        yield f"hint: {cure(misses[0], gpu, by_command)}"


def grouped(misses: Iterable[Miss]) -> list[str]:
    """A line for each graph's miss, which is the cause of its kernels', and then one for each kernel."""
    groups: dict[object, list[Miss]] = {}
    for miss in sorted(misses, key=lambda miss: miss.kind != "graph"):
        groups.setdefault(miss.name if miss.kind == "kernel" else miss, []).append(miss)
    return [
        f"{first}" + (f", and {len(others)} more of its configs" if others else "")
        for first, *others in groups.values()
    ]
