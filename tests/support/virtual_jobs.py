"""Jobs that the tests run on a virtual GPU. Importing this module does not import torch."""

import contextlib
import dataclasses
import functools
import importlib
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing import Pipe
from pathlib import Path

from torchext import settings
from torchext.errors import Explained, UsageError
from torchext.gpu import startup
from torchext.gpu.state import VirtualGpu
from torchext.processes import send
from torchext.processes.child import python_running
from torchext.progress import Progress
from torchext.rehearsal import call_main
from torchext.rehearsal.command import Call
from torchext.rehearsal.supervisor import run_command
from torchext.sandbox.access import Access
from torchext.targets import PROFILES

_check = startup.check


@dataclasses.dataclass
class Raised:
    kind: str
    text: str


def run_on_gpus(
    profiles, function, label="a test", env=None, on_message=lambda *_: None, seconds=600, words=(), **options
):
    """Its result on each, with no hook of a build's. It may write to the tests' temporary directories."""
    clusters, _ = run_command(
        dataclasses.replace(Call.of(function, label), idle=seconds, **({"words": words} if words else {})),
        profiles,
        dict,
        access=Access(),
        on_message=on_message,
        variables=lambda _: env or {},
        progress=Progress(),
        ours=[_temporary_root()],
        **options,
    )
    return [cluster.runs[0].returned.value for cluster in clusters]


def _temporary_root():
    cache, temporary = settings.cache_dir(), Path(tempfile.gettempdir())
    return next((each for each in cache.parents if each.parent == temporary), cache)


def run_cases(cases, gpu="mi300x", preload=(), env=None):
    """Each of `cases` (name -> ("module:function", arguments)) in a process of its own, after one import."""
    words = tuple(python_running(__name__, "main_for_forks"))
    return run_on_gpus([PROFILES[gpu]], functools.partial(_in_forks, cases, preload), env=env, words=words)[0]


def main_for_forks():
    """The virtual GPU's check runs a backward, after which no fork could."""
    startup.check = id
    call_main.main()


def _in_forks(cases, preload):
    startup.check = _check
    for module in preload:
        importlib.import_module(module)
    results = {}
    for name, (function, arguments) in cases.items():
        ours, theirs = Pipe()
        if not (pid := os.fork()):
            try:
                os.environ.update(
                    {each: tempfile.mkdtemp() for each in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
                )
                _check(VirtualGpu.current)
                theirs.send(case(function, arguments))
            finally:
                os._exit(0)
        theirs.close()
        results[name] = ours.recv()
        os.waitpid(pid, 0)
    return results


def case(function, arguments):
    try:
        return pkgutil.resolve_name(function)(*arguments)
    except Explained as error:
        return Raised(type(error).__name__, str(error))
    except Exception as error:
        return Raised(type(error).__name__, traceback.format_exc())


def trace(source, options):
    """What Dynamo makes of a source: the inputs of each graph, and the worker's notes."""
    import torch

    from torchext.workloads import SourceOptions, parse_source
    from torchext.workloads.calling import call_model

    graphs = []

    def backend(gm, inputs, **settings):
        values = [node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder")]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        described = [
            (
                tuple(size if type(size) is int else "?" for size in t.shape),
                str(t.dtype).removeprefix("torch."),
            )
            for t in tensors
            if not isinstance(t, torch.nn.Parameter)
        ]
        parameters = sum(isinstance(t, torch.nn.Parameter) for t in tensors)
        devices = {t.device.type for t in tensors}
        graphs.append({"inputs": described, "parameters": parameters, "devices": devices, **settings})
        return gm.forward

    call_model(parse_source(source, SourceOptions.parse(**options)), backend)
    return {"graphs": graphs, "notes": VirtualGpu.current.notes}


def converse(count):
    import torch

    for number in range(count):
        send(number)
    print("what a model prints stays in the worker's log")
    return torch.cuda.get_device_properties(0).multi_processor_count


def misbehave(how):
    if VirtualGpu.current.profile.name != "mi300x":
        time.sleep(600)
    print("its last words", file=sys.stderr, flush=True)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "refuse":
        raise UsageError("the job's own error", evidence=["its evidence"], hint="its hint")
    while how == "spin":
        pass
    time.sleep(600)


def generate_as_documented(folder, pack):
    """The manual's program for `--decode`, with the backend that a node uses."""
    import torch
    import transformers

    import torchext

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        inputs = {name: torch.ones(1, 8, dtype=torch.int64) for name in ("input_ids", "attention_mask")}

    class Enough(transformers.StoppingCriteria):
        def __call__(self, tokens, scores):
            if tokens.shape[1] == 12:  # without values, generate would never see that it is done
                raise StopIteration
            return False

    with torchext.enable([pack], strict=True), contextlib.suppress(StopIteration):
        model.compile(backend="multiarch")
        settings = {"cache_implementation": "static", "max_cache_len": 32, "disable_compile": True}
        model.generate(**inputs, **settings, max_new_tokens=8, stopping_criteria=[Enough()])
    return torchext.stats()


def peak_memory(source, backend):

    from torchext.workloads.calling import call_model

    call_model(source, backend)
    VirtualGpu.current.note(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")
