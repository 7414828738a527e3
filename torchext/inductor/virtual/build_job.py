"""The worker's side of a build: a job runs with a backend that records graphs and kernels."""

import pkgutil
from typing import Any

from torchext.inductor.graphs import GraphCache, compile_graph
from torchext.inductor.virtual.job import Worker
from torchext.inductor.virtual.messages import BuildJob, Traced
from torchext.inductor.virtual.recording import recording
from torchext.runtime.serving import Server

_TIMED = "a graph whose kernels are chosen by timing is not stored; its candidates are"


def run(job: BuildJob, worker: Worker) -> Traced:
    timings = worker.timings

    def is_untimed() -> bool:
        """A stored guess would keep every node from finding the fastest kernel."""
        if worker.timings != timings:
            worker.note(_TIMED)
        return worker.timings == timings

    graphs = GraphCache(job.store, worker.profile, keep=is_untimed)

    def multiarch(gm: Any, example_inputs: Any, **settings: Any) -> Any:
        nonlocal timings
        timings = worker.timings
        worker.alive()
        return compile_graph(gm, example_inputs, graphs, **settings)

    with recording(worker, Server(job.store, codegen=job.codegen)):
        pkgutil.resolve_name(job.function)(job.payload, multiarch)
    return Traced(tuple(graphs.recorded), (*worker.notes, *graphs.refused))
