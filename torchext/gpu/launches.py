"""Patch group: Inductor's compiled code runs to its end without launching, timing or capturing."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, compile_fx
from torch._inductor.runtime import benchmarking, triton_heuristics

from torchext.gpu import memory
from torchext.gpu.properties import current_properties
from torchext.gpu.stand_ins import GUESSED_TIME
from torchext.gpu.state import Timed, VirtualGpu
from torchext.hooks import searches, triton_hook
from torchext.hooks.tuning import has_winner
from torchext.patching import Patches, expect
from torchext.targets import Profile

_ITEM = re.compile(r"\b(u\d+) = .*\.item\(\)$", re.MULTILINE)
_SUM = re.compile(r"if not \(\((u\d+(?: \+ u\d+)+)\) == ([^u\n]+)\):")
_EXCHANGE = re.compile(r"all_to_all_single.*, \[([u\d, ]+)\], \[([u\d, ]+)\]")


def _run(kernel: Any, *args: Any, **kwargs: Any) -> None:
    """A launch compiles every candidate, if that is not done yet, and then only picks among them."""
    if not kernel.launchers:
        kernel.precompile()
    if not hasattr(kernel, "has_run") and not has_winner(kernel):
        _tell_of_search(kernel)
    if not hasattr(kernel, "has_run") and max(len(kernel.launchers), len(kernel.configs or ())) > 1:
        memory.allocate_storage(current_properties().L2_cache_size)  # as timing does, to flush that cache
    kernel.has_run = True
    del kernel.launchers[1:]
    for name, argument in zip(kernel.fn.arg_names, args, strict=False):
        if kernel.custom_kernel or not name.startswith("in_ptr"):
            memory.forget(argument)


def _tell_of_search(kernel: Any) -> None:
    searches_on = searches.would_descend(kernel) or kernel.inductor_meta.get("combo_tuning_groups")
    if searches_on and (server := triton_hook.active()):
        server.timings.leave_open(f"the search for the fastest config of {kernel.fn.__name__}")
        if not server.is_recorder:
            VirtualGpu.current.note(
                "what a node without --strict compiles as it searches for faster configs; "
                "`torchext run --tune` stores the fastest"
            )


def _benchmark(benchmarker: Any, _callable: Callable[[], Any], *args: Any, **kwargs: Any) -> float:
    _callable()
    VirtualGpu.current.timings += 1
    VirtualGpu.current.tell(Timed())
    return GUESSED_TIME


def _uncaptured(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return model


def _with_even_splits(source: str) -> str:
    """Code that reads the sizes of a split from a tensor checks their sum, so there they get equal shares.

    So do the sizes that its `all_to_all` receives, as if every rank sent the same.
    """
    shares: dict[str, str] = {}
    for terms, total in _SUM.findall(source):
        names = terms.split(" + ")
        shares |= {name: f"(({total}) + {number}) // {len(names)}" for number, name in enumerate(names)}
    for lists in _EXCHANGE.findall(source):
        for ours, theirs in itertools.permutations(each.split(", ") for each in lists):
            shares = {
                name: shares[other] for name, other in zip(ours, theirs, strict=False) if other in shares
            } | shares
    return _ITEM.sub(
        lambda line: f"{line[0]}; {line[1]} = {shares[line[1]]}" if line[1] in shares else line[0], source
    )


def _loading(original: Any) -> Any:
    def load_by_key_path(key: str, path: str, *args: Any, **kwargs: Any) -> Any:
        source = Path(path).read_text("utf-8")
        if (changed := _with_even_splits(source)) == source:
            return original(key, path, *args, **kwargs)
        (even := Path(path).with_suffix(".even.py")).write_text(changed, "utf-8")
        module = original(key, str(even), *args, **kwargs)
        module.__file__ = path  # which is what the stored graph is made from
        return module

    return staticmethod(load_by_key_path)


def install(patches: Patches) -> None:
    patches.set(triton_heuristics.CachingAutotuner, "run", _run)
    # The static launcher loads through HIP. Without it the same kernels go through Triton's driver.
    patches.set(
        triton_heuristics.StaticTritonCompileResult, "can_statically_launch", staticmethod(lambda *_: None)
    )
    patches.set(type(benchmarking.benchmarker), "benchmark_gpu", _benchmark)
    patches.wrap(codecache.PyCodeCache, "load_by_key_path", _loading, needs=["key", "path"])
    patches.wrap(compile_fx, "cudagraphify", lambda _: _uncaptured, needs=["model"])


def check(profile: Profile) -> None:
    before = VirtualGpu.current.timings
    tensor = torch.empty(1, device="cuda")
    expect("a benchmark", benchmarking.benchmarker.benchmark(torch.neg, (tensor,), {}), GUESSED_TIME)
    VirtualGpu.current.timings = before
