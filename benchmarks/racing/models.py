"""Contenders that compile a model. Both sides run on the virtual GPU."""

import os
import resource
import sys
import time
from functools import partial

import torchext
from support.virtual_jobs import run_on_gpus
from torchext.targets import parse_archs
from torchext.workloads import parse_source


def prebuild(model, archs, output=None, codegen="triton"):
    started = time.perf_counter()
    torchext.prebuild(model, archs, output, codegen=codegen)
    return {"seconds": time.perf_counter() - started}


def prebuild_ranks(script, nodes):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        str(nodes),
        "--nproc-per-node",
        "8",
    ]
    built = prebuild([*launcher, script], "mi300x")
    times = os.times()
    return {**built, "cpu_seconds": times.user + times.system + times.children_user + times.children_system}


def compile_each(model, archs):
    started, source = time.perf_counter(), parse_source(model)
    directories = {name: os.environ[name] for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    work = partial(compile_as_stock, source, directories, len(os.sched_getaffinity(0)))
    peaks = [run_on_gpus(parse_archs(arch), work, label=model)[0] for arch in archs]
    return {"seconds": time.perf_counter() - started, "peak_mib": max(peaks)}


def compile_as_stock(source, directories, threads):
    import torch
    from torch._inductor import async_compile, config

    from support.inductor_node import become_a_node
    from torchext.workloads.calling import call_model

    os.environ.update(directories)
    become_a_node()
    config.strict_static_triton_launcher = False
    # Forked compile processes keep the virtual GPU, and save the peer an import of torch in each.
    config.compile_threads, config.worker_start_method = threads, "fork"
    inductor = torch._TorchCompileInductorWrapper(None, None, None)
    call_model(source, lambda gm, inputs, **_: inductor(gm, inputs))
    async_compile.shutdown_compile_workers()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
