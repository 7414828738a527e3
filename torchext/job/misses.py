"""What was not in the store: why, what cures it, and how both are worded."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from torchext.job import journal

NOT_COMPARED = "not compared"  # an event at the gate, and no miss
_MISSES_SHOWN = 8
_FRAMES_SHOWN = 4
_ADD_GPU = "torchext build --like PACK --arch {gpu} -o PACK"
_IN_THE_IMAGE = "build the pack in this node's image: torchext build --like PACK -o NEW"
_FROM_THE_CODE = "build again from the code that this job runs: torchext build --like PACK -o NEW"
_ON_THIS_NODE = "record a run on this node: torchext run -- COMMAND"
_FROM_THE_COMMAND = (
    "build again from this job's command: torchext build --arch GPUS -o PACK -- COMMAND. "
    "Let it run as far as this call, and add --any-size if sizes vary"
)


class Reason(str, Enum):
    """The words by which `stats()` counts a miss, and its cure."""

    cure: str

    def __new__(cls, words: str, cure: str = "") -> "Reason":
        reason = str.__new__(cls, words)
        reason._value_, reason.cure = words, cure
        return reason

    __str__ = str.__str__

    NEVER_SEEN = "never seen", _FROM_THE_COMMAND
    DAMAGED = "damaged", "torchext verify tells whether a pack is intact; a cache mends itself without strict"
    OTHER_OPTION = "other option", "build with the options and variables that this job uses"
    OTHER_SOURCE = "other source", _FROM_THE_CODE
    COMPILED_ON_THE_NODE = (
        "compiled on the node",
        "build that code into the image, or through torch.utils.cpp_extension",
    )
    FOUND_BY_TIMING = (
        "found by timing",
        "run once on a node, without strict: torchext run --tune --pack PACK -- COMMAND",
    )
    # Kernels only
    NO_SUCH_TARGET = "no such target", f"{_ADD_GPU}; for a recording, leave out --like"
    OTHER_SPECIALISATION = "other specialisation", _FROM_THE_COMMAND
    OTHER_TRITON_BUILD = "other Triton build", _IN_THE_IMAGE
    LEFT_TO_TRITON = "left to Triton", "run without strict"
    FLUSHES_DENORMALS = "flushes denormals", "build it again: torchext build PACK --arch {gpu} -o PACK"
    # Not for kernels
    OTHER_MODEL = "other model", _FROM_THE_CODE
    OTHER_DTYPE = "other dtype", _FROM_THE_COMMAND
    OTHER_SHAPE = "other shape", _FROM_THE_COMMAND
    OTHER_INPUT = "other input", _FROM_THE_COMMAND
    OUTSIDE_GUARDS = "outside its guards", _FROM_THE_COMMAND
    OTHER_GPU = "other GPU", _ADD_GPU
    OTHER_TORCH = "other torch", _IN_THE_IMAGE
    OTHER_TRITON = "other Triton", _IN_THE_IMAGE
    OTHER_PYTHON = "other Python", _IN_THE_IMAGE
    OTHER_HIP = "other HIP", _IN_THE_IMAGE
    OTHER_LAYOUT = "other layout", _ON_THIS_NODE
    OTHER_DEVICE = "other device", _ON_THIS_NODE
    OTHER_CPU = "other CPU", _ON_THIS_NODE
    OTHER_RANK = "other rank", "build from this job's command, and name this rank in --ranks"
    UNSTORABLE = (
        "cannot be stored",
        "remove the cause, or compile this function with backend=torch._inductor.compile, "
        "whose kernels are still served",
    )
    UNTUNED = "not tuned", "nothing: this run adds the tuned graph to the pack"
    # At the gate only
    LEFT_TO_INDUCTOR = (
        "left to Inductor",
        'compile it with torch.compile\'s default backend, or with backend="multiarch"',
    )
    NOT_AS_FRESH = (
        "not as a fresh compile",
        "its key lacks something, so please report it. Meanwhile build a new pack, "
        "with an empty TORCHEXT_CACHE_DIR, and give each variant its own TORCH_COMPILE_CACHE_KEY_TAG",
    )


@dataclass(frozen=True)
class Miss:
    kind: str  # "kernel", "graph", "frame" or "module"
    name: str
    reason: str  # a `Reason`, unless it comes from a container that runs another release
    detail: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.reason}" + (f" ({self.detail})" if self.detail else "")

    def count(self) -> None:
        logging.getLogger("torchext").info("torchext: missed %s", self)
        journal.write("miss", self.kind, self.name, str(self.reason), self.detail)

    def cure(self, gpu: str = "GPU") -> str | None:
        return next((each.cure.format(gpu=gpu) for each in Reason if each == self.reason), None)


def advice(misses: Sequence[Miss], frames: Sequence[Miss], gpu: str) -> Iterator[str]:
    """The first few, and the first one's cure. Kernels miss with their graph, and are then only counted."""
    yield from (f"traced {miss}" for miss in frames[:_FRAMES_SHOWN])
    lines = grouped(misses)
    shown = min(sum(miss.kind != "kernel" for miss in misses) or len(lines), _MISSES_SHOWN)
    yield from (f"missed {line}" for line in lines[:shown])
    if more := len(lines[shown:]) + len(frames[_FRAMES_SHOWN:]):
        yield f"and {more} more misses, which --json lists"
    if misses and (cure := misses[0].cure(gpu)):
        yield f"hint: {cure}"


def grouped(misses: Iterable[Miss]) -> list[str]:
    """A line for each miss of a module or a graph, which is the cause of its kernels'. Then one a kernel."""
    groups: dict[object, list[Miss]] = {}
    for miss in sorted(misses, key=lambda miss: miss.kind == "kernel"):
        groups.setdefault(miss.name if miss.kind == "kernel" else miss, []).append(miss)
    return [
        f"{first}" + (f", and {len(others)} more of its configs" if others else "")
        for first, *others in groups.values()
    ]
