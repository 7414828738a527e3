"""Compiled graphs in the store, so that a node skips AOTAutograd and Inductor.

key       what a graph's code depends on
entry     the stored form, and its move to another device
layouts   what a graph assumes about external kernels
misses    why no entry matched
cache     looking up and recording
compile   all of that, attached to AOTAutograd's own cache
"""

from torchext.inductor.graphs.cache import GraphCache
from torchext.inductor.graphs.compile import compile_graph

__all__ = ["GraphCache", "compile_graph"]
