"""How a build and the gate differ from a node. All else is the same code."""

from enum import Enum
from typing import NamedTuple


class _Policy(NamedTuple):
    stores: bool  # a graph that was compiled goes to the cache
    falls_back: bool  # one that cannot be stored is left to stock Inductor, with its lazy backward
    forgives: bool  # a torch that cannot store graphs is a warning


class Role(Enum):
    NODE = _Policy(stores=True, falls_back=True, forgives=True)
    VERIFY = _Policy(stores=False, falls_back=True, forgives=False)  # each start must hit by itself
    BUILD = _Policy(stores=True, falls_back=False, forgives=False)
    # A build of kernels alone: no node's Dynamo will present a snapshot under the same key.
    FORECAST = _Policy(stores=False, falls_back=False, forgives=False)
