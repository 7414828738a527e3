"""`retain_graph=True` for a backward that was compiled before it was called.

Inductor lets a backward overwrite the tensors saved for it. Torch gives that up when the first
call retains the graph, but only if it compiles then; a backward compiled earlier raises instead.
"""

from collections.abc import Callable
from typing import Any

import torch


def allow_retain_graph(result: Any) -> None:
    """Have the backward of AOTAutograd's entry `result` work on copies while the graph is retained."""
    donated = result.runtime_metadata.bw_donated_idxs
    if not donated or result.compiled_bw is None:
        return
    graph = result.compiled_bw.result
    run: Callable[[list[Any]], Any] = graph.current_callable
    is_retained = torch._C._autograd._get_current_graph_task_keep_graph
    clone = torch._prims_common.clone_preserve_strides

    def run_on_copies(inputs: list[Any]) -> Any:
        if is_retained():
            for position in donated:
                inputs[position] = clone(inputs[position])
        return run(inputs)

    graph.current_callable = run_on_copies
    result.runtime_metadata.bw_donated_idxs = []
