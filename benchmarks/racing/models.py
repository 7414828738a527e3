"""Contenders that compile or start a model. Both sides run on the virtual GPU."""

import os
import resource
import sys
import time
from functools import partial

import torchext
from torchext.targets import parse_archs
from torchext.virtual import Worker, run_on_gpus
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
    return prebuild([*launcher, script], "mi300x")


def compile_each(model, archs):
    started = time.perf_counter()
    peaks = [start(model, arch, None, hashed=True)["peak_mib"] for arch in archs]
    return {"seconds": time.perf_counter() - started, "peak_mib": max(peaks)}


def start(model, arch, pack, compile_threads=None, hashed=False):
    """`seconds` is spent in the backend: from Dynamo's graph until every kernel is ready to load."""
    source, started = parse_source(model), time.time()
    directories = {name: os.environ[name] for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    payload = (source, pack, directories, compile_threads or len(os.sched_getaffinity(0)), hashed)
    preload = ["torchext._backend", "torchext.workloads.calling", *source.preload]
    [result] = run_on_gpus(parse_archs(arch), partial(on_virtual_gpu, *payload), label=model, preload=preload)
    return {**result, "imports": result.pop("began") - started}


def on_virtual_gpu(source, pack, directories, threads, hashed):
    import torch
    from torch._inductor import async_compile, codecache, config
    from torch.utils._triton import triton_hash_with_backend
    from triton.runtime.cache import triton_key

    from support.inductor_node import become_a_node
    from torchext._backend import multiarch

    os.environ.update(directories)
    become_a_node()  # Inductor's static launcher, which its warm cache relies on
    config.strict_static_triton_launcher = False
    if not hashed:
        # The virtual GPU has hashed torch and Triton already. A node's start pays for those that it needs.
        codecache.torch_key.clear()
        for remembered in (triton_key, codecache.CacheBase.get_system, triton_hash_with_backend):
            remembered.cache_clear()
    began, spent = time.time(), []
    if pack:
        os.environ.update(
            TORCHEXT_PACKS=pack, TORCHEXT_STRICT="1", TORCHEXT_ARCHS=Worker.current.profile.name
        )
        compiler = multiarch
    else:
        # Forked compile processes keep the virtual GPU, and save the peer an import of torch in each.
        config.compile_threads, config.worker_start_method = threads, "fork"
        compiler = torch._TorchCompileInductorWrapper(None, None, None)

    def timed(gm, example_inputs, **_):
        started = time.perf_counter()
        compiled = compiler(gm, example_inputs)
        spent.append(time.perf_counter() - started)
        return compiled

    source.run(timed)
    async_compile.shutdown_compile_workers()
    counters = torch._dynamo.utils.counters
    tracing = sum(torch._dynamo.utils.compilation_time_metrics["_compile.compile_inner"]) - sum(spent)
    return {
        "began": began,
        "seconds": sum(spent),
        "dynamo": tracing,
        "cache_hits": counters["aot_autograd"]["autograd_cache_hit"],
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
