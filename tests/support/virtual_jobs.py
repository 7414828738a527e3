"""Jobs that the tests run on a virtual GPU. Importing this module does not import torch."""

import dataclasses
import os
import pkgutil
import signal
import sys
import time
import traceback

from torchext.errors import Explained, UsageError
from torchext.inductor.virtual import run_job
from torchext.targets import PROFILES


@dataclasses.dataclass
class Raised:
    kind: str
    text: str


def run_cases(cases, gpu="mi300x", **options):
    """Each of `cases` (name -> ("module:function", arguments)) in a worker of its own, after one import."""
    seats = [dataclasses.replace(PROFILES[gpu], name=name) for name in cases]
    results = run_job(seats, f"{__name__}:case", cases, label="a test", **options)
    return dict(zip(cases, results, strict=True))


def case(cases, worker):
    function, arguments = cases[worker.profile.name]
    try:
        return pkgutil.resolve_name(function)(*arguments)
    except Explained as error:
        return Raised(type(error).__name__, str(error))
    except Exception as error:
        return Raised(type(error).__name__, traceback.format_exc())


def trace(source, options):
    """What Dynamo makes of a source: the inputs of each graph, and the worker's notes."""
    import torch

    from torchext.inductor.sources import SourceOptions, parse_source
    from torchext.inductor.sources.workload import run_source
    from torchext.inductor.virtual import Worker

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

    run_source(parse_source(source, SourceOptions.parse(**options)), backend)
    return {"graphs": graphs, "notes": Worker.current.notes}


def converse(payload, worker):
    import torch

    for number in range(payload):
        worker.send(number)
    print("what a model prints stays in the worker's log")
    return os.getppid(), torch.cuda.get_device_properties(0).multi_processor_count


def misbehave(how, worker):
    if worker.profile.name != "mi300x":
        time.sleep(600)
    print("its last words", file=sys.stderr, flush=True)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "refuse":
        raise UsageError("the job's own error", evidence=["its evidence"], hint="its hint")
    time.sleep(600)
