import os
import shutil
from functools import partial
from pathlib import Path

from racing import kernels, models
from racing.race import in_new_process, median
from support.corpus import TARGETS
from torchext.targets import TARGETS as ALL_TARGETS

CORES = len(os.sched_getaffinity(0))
MEMORY = "Peak memory of the largest process"


def test_corpus_for_four_targets(race, results, corpus):
    contenders = {
        "stock Triton, one target after another": (kernels.stock_triton, 1),
        "torchext, embedded": (kernels.torchext_build, "triton"),
        "stock Triton in a process pool": (kernels.stock_triton, CORES),
        "torchext, clang": (kernels.torchext_build, "clang"),
        "torchext, by default": (kernels.torchext_build, "auto"),
    }
    samples = race(
        {name: partial(in_new_process, f, corpus, TARGETS, x) for name, (f, x) in contenders.items()}
    )
    (serial, alone), (_, embedded), (pool, pooled), (_, clang), (_, default) = samples.items()
    work = f"Build the corpus, {embedded[0]['slices']} slices"
    results.compare(f"{work}, embedded", serial, embedded, alone, 2.0)
    results.compare(f"{work}, with clang", serial, clang, alone, 1.5)
    results.compare(f"{work}, embedded", pool, embedded, pooled, 1.1)
    results.compare(f"{work}, by default", pool, default, pooled, 1)
    size = {"measure": "bytes", "unit": "MB", "scale": 1e-6}
    results.compare("The corpus's pack", "Triton's cache directories", embedded, alone, 10, **size)
    archives = [{"bytes": sample["archive_bytes"]} for sample in alone]
    results.compare("The corpus's pack", "their tar.gz", embedded, archives, None, **size)
    for name, each in samples.items():
        results.note(MEMORY, Work="Build the corpus", By=name, MiB=median(each, "peak_mib"))


def test_llvm_ir_to_a_bundle(race, results, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    targets, paths = ["gfx90a", "gfx942"], []
    for case in kernels.load_corpus(corpus):
        files = {Path(path).suffix: path for path in case.stock(targets[0]).metadata_group.values()}
        shutil.copy(files[".json"], tmp_path / f"{case.name}.json")
        paths.append(shutil.copy(files[".llir"], tmp_path / f"{case.name}.ll"))
    buildable = in_new_process(kernels.bundles_from_ir, paths, targets, True)["built"]
    assert buildable, "the peer builds nothing: it needs ld.lld beside clang"
    run = partial(in_new_process, kernels.bundles_from_ir, buildable, targets)
    samples = race({"torch": partial(run, True), "torchext": partial(run, False)})
    assert samples["torchext"][0]["built"] == buildable
    work = f"LLVM IR to a bundle of 2, for the {len(buildable)} of {len(paths)} kernels that the peer builds"
    results.compare(work, "PyTorch's rocm_multiarch_utils", samples["torchext"], samples["torch"], 1.5)


def test_a_model_for_two_profiles(race, results):
    model, archs = "hf:distilbert/distilgpt2", ["mi250", "mi300x"]
    samples = race(
        {
            "one cold Inductor compile for each": partial(in_new_process, models.compile_each, model, archs),
            "torchext, embedded": partial(in_new_process, models.prebuild, model, archs),
            "torchext, auto": partial(in_new_process, models.prebuild, model, archs, None, "auto"),
        }
    )
    (peer, theirs), (_, embedded), (_, auto) = samples.items()
    results.compare("distilgpt2 for 2 profiles, embedded", peer, embedded, theirs, 1.5)
    results.compare("distilgpt2 for 2 profiles, auto with clang", peer, auto, theirs, 1.5)


def test_growth_with_targets_and_kernels(race, results, corpus):
    select = ["add", "axpy", "gelu", "softmax", "rms_norm", "cumulative_sum", "scatter_add", "matmul_fp32"]
    sizes = [(1, 1), (2, 1), (4, 1), (6, 1), (2, 10)]
    run = partial(in_new_process, kernels.torchext_build, corpus)
    samples = race(
        {f"{n}x{copies}": partial(run, [*ALL_TARGETS][:n], "triton", select, copies) for n, copies in sizes}
    )
    for (targets, copies), each in zip(sizes, samples.values(), strict=True):
        row = {"Kernels": copies * len(select), "Targets": targets, "Seconds": median(each)}
        results.note("Growth of a build", **row, Peak_MiB=median(each, "peak_mib"))
