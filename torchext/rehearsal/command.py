"""A command, the user's own or one of ours that calls a function, and how to run it."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torchext.errors import UnsupportedError, UsageError, did_you_mean
from torchext.gpu.properties import DEVICE_COUNT
from torchext.processes.child import python_running
from torchext.redaction import redact_command, redact_line
from torchext.rehearsal.messages import World
from torchext.sandbox.access import ADVICE, LAUNCHERS

_SECONDS_UNTIL_HUNG = 1800.0


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    steps: int | None = None
    idle: float = 120.0
    nnodes: int | None = None
    nproc_per_node: int | None = None
    gpus: int | None = None
    ranks: str | None = None
    any_size: bool = False

    @classmethod
    def parse(cls, words: Sequence[str | os.PathLike[str]], **given: Any) -> "Command":
        """Refuses whatever can be refused before it runs. None stands for the default."""
        known = [field.name for field in fields(cls)][1:]
        for name in given.keys() - set(known):
            raise UsageError(f"a command has no option {name!r}", hint=did_you_mean(name, known))
        if not all(isinstance(word, str | os.PathLike) and "\0" not in os.fspath(word) for word in words):
            raise UsageError("a command is a list of strings")
        if not isinstance(given.get("ranks"), str | None):
            given["ranks"] = ",".join(map(str, given["ranks"]))
        command = cls(
            tuple(os.fspath(word) for word in words), **{k: v for k, v in given.items() if v is not None}
        )
        command._check()
        return command

    @property
    def label(self) -> str:
        return shlex.join(redact_command(list(self.words)))

    @property
    def world(self) -> World | None:
        """As the flags give it. torchrun tells its own when it runs."""
        is_given = self.nnodes or self.nproc_per_node
        return World(self.nnodes or 1, self.nproc_per_node or DEVICE_COUNT) if is_given else None

    def chosen_ranks(self, size: int) -> list[int]:
        """Those of `ranks`."""
        if (self.ranks or "").strip().lower() == "all":
            return list(range(size))
        spans = [[*map(int, span.split("-"))] for span in re.findall(r"\d+(?:-\d+)?", self.ranks or "")]
        if beyond := [max(span) for span in spans if max(span) >= size]:
            raise UsageError(f"there is no rank {beyond[0]}: the command has {size}, counted from 0")
        return sorted({rank for span in spans for rank in range(min(span), max(span) + 1)})

    def flags(self) -> list[str]:
        words = []
        for field in fields(Command)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                flag = "--" + field.name.replace("_", "-")
                words += (
                    [flag]
                    if value is True
                    else [flag, f"{value:g}" if isinstance(value, float) else str(value)]
                )
        return words

    def _check(self) -> None:
        if not self.words:
            raise UsageError("there is no command to run", hint="give it after --, as in: -- python train.py")
        for name in ("steps", "idle", "nnodes", "nproc_per_node", "gpus"):
            value, kinds = getattr(self, name), (int, float) if name == "idle" else int
            if value is not None and not (isinstance(value, kinds) and value > 0):
                raise UsageError(f"--{name.replace('_', '-')} must be a positive number, not {value!r}")
        if (self.gpus or 0) > DEVICE_COUNT:
            raise UsageError(f"a virtual node has up to {DEVICE_COUNT} GPUs, not {self.gpus}")
        if self.ranks is not None and not re.fullmatch(
            r"(?i)\s*(all\s*|(\d+(-\d+)?([\s,]+|$))+)", self.ranks
        ):
            raise UsageError(f"cannot read the ranks {self.ranks!r}", hint="write them as 3,8-15, or all")
        program = self.words[0]
        if os.path.basename(program) in LAUNCHERS:
            raise UsageError(f"{program} would leave this machine's virtual GPU", hint=ADVICE)
        if not shutil.which(program):
            raise UnsupportedError(
                f"this machine lacks an executable {redact_line(program)!r}",
                hint="check the name and PATH; no shell is used, so give each argument as a word of its own. "
                "A SOURCE or a PACK goes before --, not after it",
            )


@dataclass(frozen=True, kw_only=True)
class Call(Command):
    """Runs a function that can be pickled. `idle` is the seconds of a `Silence` that mean a hang."""

    name: str  # of the model, for errors
    function: Callable[[], object]

    @classmethod
    def of(cls, function: Callable[[], object], name: str, any_size: bool = False) -> "Call":
        words = tuple(python_running("torchext.rehearsal.call_main", "main"))
        return cls(
            words,
            idle=_SECONDS_UNTIL_HUNG,
            gpus=DEVICE_COUNT,
            any_size=any_size,
            name=name,
            function=function,
        )

    @property
    def label(self) -> str:
        return self.name
