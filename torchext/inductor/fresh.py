"""For the gate: a graph that has hit is compiled all the same, without its kernels, and the code is compared.

The key is meant to make that needless. So a flaw in it shows here, before a roll-out.
"""

import hashlib
import itertools
import os
import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchext.graphs.entry import graphs_in
from torchext.needs import private
from torchext.patching import Patches

# Comments, and the index in a stream's variable, which is that of the device that it was built on.
_NO_CODE = re.compile(r"(?m)(^|\s)#(?!\w).*|(?<='backend_hash': )'\w+'|(?<=stream)\d+")


@contextmanager
def without_kernels() -> Iterator[None]:
    """Inductor writes the wrapper of a graph, and does not load it."""

    def unloaded(key: str, path: str, *_: Any, **__: Any) -> Any:
        runner = types.SimpleNamespace(recursively_apply_fns=_nothing, partitions=[])  # for CUDA graphs
        return types.SimpleNamespace(key=key, __file__=path, call=_nothing, runner=runner)

    def writing(original: Callable[..., Any]) -> Callable[..., Any]:
        def compile_to_module(*args: Any) -> Any:
            with Patches() as patches:
                patches.set(
                    private("_inductor.codecache").PyCodeCache, "load_by_key_path", staticmethod(unloaded)
                )
                return original(*args)

        return compile_to_module

    with Patches() as patches:
        patches.wrap(private("_inductor.graph").GraphLowering, "_compile_to_module_lines", writing)
        yield


def code_of(result: Any) -> list[str]:
    """The lines of AOTAutograd's or Inductor's result, with its constants and what its wrappers do."""
    lines: list[str] = []
    for graph in graphs_in(result):
        lines += filter(str.strip, _NO_CODE.sub("", graph.source_code).splitlines())
        lines += (f"{name} = {_values(each)}" for name, each in sorted((graph.constants or {}).items()))
    if metadata := getattr(result, "runtime_metadata", None):
        lines += (f"an input's change: {each.mutation_type.name}" for each in metadata.input_info)
        lines += (f"an output: {each.output_type.name} {each.base_idx}" for each in metadata.output_info)
    return lines


def first_difference(stored: list[str], fresh: list[str], shown: Callable[[str], str]) -> str | None:
    for was, now in itertools.zip_longest(stored, fresh, fillvalue="nothing"):
        if was != now:
            lines = [shown(was), shown(now)]
            start = max(len(os.path.commonprefix(lines)) - 60, 0)  # noqa: RUF071
            was, now = (line[start : start + 120].strip() for line in lines)
            return f"the stored code has `{was}` where a fresh compile has `{now}`"
    return None


def _values(tensor: Any) -> str:
    with private("utils._python_dispatch")._disable_current_modes():
        data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return f"{tensor.dtype} {list(tensor.shape)} #{hashlib.sha256(data).hexdigest()[:16]}"


def _nothing(_: object) -> None:
    pass
