"""Process groups in a graph: their names are taken out like the device's index, and the rank is not.

A name counts groups, or hashes their members, so ranks that run the same code spell it differently.
"""

import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchext.graphs.inspection import all_nodes
from torchext.needs import private
from torchext.patching import Patches

RANK = re.compile(r"rank(?: in process group (\d+))?")  # the conditions of an entry that this module writes
_COLLECTIVE = re.compile(r"(_?c10d_functional(_autograd)?|_dtensor|symm_mem)\.")
_CALL = re.compile(rf"^(?!\s*#).*\btorch\.ops\.{_COLLECTIVE.pattern}.*", re.MULTILINE)
_LOGGERS = (
    "torch._logging",
    "torch._dynamo.utils",
    "torch._dynamo.repro",
    "torch._utils_internal",
    "torchext.",
    "logging",
)


def _registered() -> dict[str, Any]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    return {name: group for group, name in private("distributed.distributed_c10d")._world.pg_names.items()}


def names_in(gm: Any) -> tuple[str, ...]:
    """In order of use. There are none if one is also a string that means something else there."""
    if not (registered := _registered()):
        return ()
    found: dict[bool, list[Any]] = {True: [], False: []}
    for node in all_nodes(gm):
        is_collective = bool(_COLLECTIVE.match(str(node.target)))
        torch.fx.node.map_aggregate((node.args, node.kwargs), found[is_collective].append)
    names, others = ([x for x in found[side] if type(x) is str and x in registered] for side in (True, False))
    return () if set(names) & set(others) else tuple(dict.fromkeys(names))


def sizes(names: Sequence[str]) -> list[int]:
    return [_registered()[name].size() for name in names]


def mark(number: int) -> str:
    return f"\0group {number}\0"


def without_names(code: str, names: Sequence[str]) -> str:
    def replace(line: re.Match[str]) -> str:
        return re.sub(r"'(\w+)'", lambda m: mark(names.index(m[1])) if m[1] in names else m[0], line[0])

    return _CALL.sub(replace, code) if names and "torch.ops." in code else code


def with_names(code: str, names: Sequence[str]) -> str:
    return re.sub("\0group (\\d+)\0", lambda match: repr(names[int(match[1])]), code)


def is_portable(code: str, names: Sequence[str]) -> bool:
    """Whether `without_names` finds every place where the code passes one."""
    left = re.sub(r"(?m)^\s*#.*", "", without_names(code, names))
    return not any(re.search(rf"""(?<![\w'"])(['"]){re.escape(name)}\1(?!:)""", left) for name in names)


def rank_here(condition: str, names: Sequence[str]) -> str:
    number = RANK.fullmatch(condition)[1]  # type: ignore[index]
    if not (registered := _registered()):
        return "none"
    return str(torch.distributed.get_rank(None if number is None else registered[names[int(number)]]))


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


@contextmanager
def watching_ranks(names: Sequence[str], asked: set[str]) -> Iterator[None]:
    """Adds a condition to `asked` whenever the compiler asks for a rank, as bucketing collectives does."""
    groups, thread = [_registered()[name] for name in names], threading.get_ident()

    def watched(original: Any) -> Any:
        def rank(group: Any) -> Any:
            frame, about = sys._getframe(1), group
            while frame.f_back and _module(frame).startswith("torch.distributed.distributed_c10d"):
                about = frame.f_locals["group"] if frame.f_code.co_name == "get_rank" else about
                frame = frame.f_back
            if threading.get_ident() == thread and not _module(frame).startswith(_LOGGERS):
                asked.add(f"rank in process group {groups.index(about)}" if about in groups else "rank")
            return original(group)

        return rank

    with Patches() as patches:
        if _registered():
            patches.wrap(torch.distributed.ProcessGroup, "rank", watched)
        yield
