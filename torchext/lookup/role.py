"""How a build and the gate differ from a node. All else is the same code."""

from enum import Enum
from typing import NamedTuple


class _Policy(NamedTuple):
    stores: bool  # a graph that was compiled goes to the cache
    runs_backward: bool  # so that of a lowered graph can wait until it is called, as under stock Inductor
    elsewhere: bool  # the code is for other machines, whose threads are not known
    forgives: bool  # a torch that cannot store graphs is a warning


class Role(Enum):
    NODE = _Policy(stores=True, runs_backward=True, elsewhere=False, forgives=True)
    # Each start must hit by itself.
    VERIFY = _Policy(stores=False, runs_backward=True, elsewhere=False, forgives=False)
    BUILD = _Policy(stores=True, runs_backward=True, elsewhere=True, forgives=False)
    # A build of kernels alone: no node's Dynamo will present a snapshot under the same key.
    FORECAST = _Policy(stores=False, runs_backward=False, elsewhere=True, forgives=False)
