"""Contenders that build or look up kernels. Each runs in a new process, and is timed after its imports."""

import multiprocessing
import os
import statistics
import tarfile
import time
import timeit
from pathlib import Path

_cases = []


def load_corpus(generated_in, select=None, copies=1):
    from dataclasses import replace

    from support.corpus import direct, generated

    cases = [*direct.cases(), *generated.cases(generated_in)]
    cases = [case for case in cases if select is None or case.name in select]
    # Another value of an option that the AMD back end ignores makes another kernel of the same cost.
    more = [{"max_num_imprecise_acc_default": copy} for copy in range(copies)]
    return [replace(case, options={**case.options, **option}) for option in more for case in cases]


def _stock(job):
    index, target = job
    _cases[index].stock(target)


def stock_triton(generated_in, targets, processes):
    from triton.runtime.cache import triton_key

    _cases.extend(load_corpus(generated_in))
    started = time.perf_counter()
    triton_key()  # once, before the pool forks
    jobs = [(index, target) for target in targets for index in range(len(_cases))]
    if processes == 1:
        list(map(_stock, jobs))
    else:
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            pool.map(_stock, jobs, chunksize=1)
    seconds = time.perf_counter() - started
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    with tarfile.open(archive := cache.with_suffix(".tar.gz"), "w:gz") as tar:
        tar.add(cache, "triton")
    size = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    return {"seconds": seconds, "bytes": size, "archive_bytes": archive.stat().st_size}


def torchext_build(generated_in, targets, codegen, select=None, copies=1):
    from torchext.building.session import BuildSession
    from torchext.store import Store
    from torchext.targets import parse_archs

    cases = load_corpus(generated_in, select, copies)
    started = time.perf_counter()
    with BuildSession(Store.open(), codegen) as session:
        for case in cases:
            session.submit(case.recipe(), targets)
        session.wait()
        seconds = time.perf_counter() - started
        report = session.finish(session.store.cache.path.with_suffix(".pack"), parse_archs(targets))
    assert report.built == len(cases) * len(targets)
    return {"seconds": seconds, "bytes": report.output.stat().st_size, "slices": report.built}


def hits(generated_in, pack, caller="a_program"):
    """The median hit of a process's first look-up of each kernel, and of its later ones."""
    import triton

    import torchext
    from torchext.compiler.options import gpu_target

    if pack:
        torchext.enable([pack], strict=True)
    cases, target, passes = load_corpus(generated_in), gpu_target("gfx942"), []
    space = {"__name__": caller, "triton": triton}  # Inductor's kernels are also written to a file
    compile = eval("lambda *args, **kwargs: triton.compile(*args, **kwargs)", space)
    for _ in range(6):
        passes.append([])
        for case in cases:
            started = time.perf_counter()
            compile(case.src, target=target, options=dict(case.options))
            passes[-1].append(time.perf_counter() - started)
    first, *later = map(statistics.median, passes)
    return {"first": first, "seconds": statistics.median(later)}


def launches():
    """Microseconds of host time a launch, on the tests' stand-in for HIP, which returns at once."""
    import torch

    import torchext
    from support import fake_hip
    from support.corpus import direct

    os.environ.update(
        fake_hip.FakeNode(Path(os.environ["TRITON_CACHE_DIR"]).parent, [fake_hip.MI300X]).environ,
        FAKE_HIP_LOG="",
    )
    driver, x = fake_hip.activate(), torch.zeros(1024)
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    stock, hooked = (type(direct.add)(direct.add.fn) for _ in range(2))
    compiled = stock[(4,)](x, x, x, 1024, BLOCK=256)
    torchext.enable()
    types = ["*fp32:16:2g"] * 3 + ["i32:16"]
    fat = torchext.compile_kernel(direct.add, signature=types, constexprs={"BLOCK": 256}, archs="mi300x")
    calls = {
        "stock": lambda: stock[(4,)](x, x, x, 1024, BLOCK=256),
        "hooked": lambda: hooked[(4,)](x, x, x, 1024, BLOCK=256),
        "compiled": lambda: compiled[(4, 1, 1)](x, x, x, 1024, 256),
        "fat": lambda: fat[(4,)](x, x, x, 1024),
    }
    turns = [
        {name: timeit.timeit(call, number=1000) * 1e3 for name, call in calls.items()} for _ in range(50)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def bundles_from_ir(paths, targets, by_torch):
    """`built` lists the files that gave a bundle with every target."""
    import torch._inductor.rocm_multiarch_utils as theirs

    import torchext
    from torchext.bundle import Bundle
    from torchext.compiler.toolchain import find_toolchain

    if by_torch:
        toolchain = find_toolchain()
        os.environ["CCC_OVERRIDE_OPTIONS"] = "#+-nogpulib"  # it expects ROCm's clang, with device libraries
        theirs.get_rocm_compiler, theirs.get_rocm_bundler = lambda: toolchain.clang, lambda: toolchain.bundler
    import triton  # noqa: F401

    build, built = torchext.compile_llvm_ir, []
    started = time.perf_counter()
    for path in map(Path, paths):
        output = Path(os.environ["TRITON_CACHE_DIR"]).with_name(f"{path.stem}.hipfb")
        if by_torch:
            theirs.compile_multiarch_bundle_from_llvm_ir(str(path), str(output), targets)
        else:
            build(path, archs=targets, wave_size=64).save(output)
        built.append((path, output))
    seconds = time.perf_counter() - started
    whole = [
        str(p)
        for p, out in built
        if out.exists() and len(Bundle.from_bytes(out.read_bytes()).slices) == len(targets)
    ]
    return {"seconds": seconds, "built": whole}
