import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from racing import kernels, models
from racing.race import in_new_process, median


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_start_of_a_model(race, results, tmp_path, name):
    model, pack, label = f"hf:{name}", tmp_path / "model.pack", name.split("/")[1].removesuffix("-Instruct")
    start = partial(in_new_process, models.start, model, "mi300x")
    in_new_process(models.prebuild, model, "mi300x", pack)
    start(None, caches=tmp_path / "warm")
    samples = race(
        {
            "from a pack": partial(start, pack),
            "cold Inductor and Triton": partial(start, None),
            "their own warm caches": partial(
                start, None, 1, caches=tmp_path / "warm"
            ),  # a pool only slows a hit
        }
    )
    (_, ours), (cold, from_nothing), (warm, from_caches) = samples.items()
    assert all(sample["cache_hits"] for sample in (*ours, *from_caches))
    results.compare(f"Start {label} from a pack", cold, ours, from_nothing, 5)
    results.compare(f"Start {label} from a pack", warm, ours, from_caches, 1)
    for how, each in samples.items():
        parts = {
            "Imports": median(each, "imports"),
            "Dynamo": median(each, "dynamo"),
            "Backend": median(each),
        }
        results.note(
            "Parts of a start, in seconds", Model=label, Start=how, **parts, Peak_MiB=median(each, "peak_mib")
        )


def test_a_kernel_hit(race, results, corpus, tmp_path):
    in_new_process(kernels.torchext_build, corpus, ["gfx942"], "triton", caches=tmp_path)
    in_new_process(kernels.hits, corpus, None, caches=tmp_path)
    look_up = partial(in_new_process, kernels.hits, corpus)
    samples = race(
        {
            "triton": partial(look_up, None, caches=tmp_path),
            "pack": partial(look_up, tmp_path / "torchext.pack"),
        }
    )
    compare = partial(
        results.compare, peer="Triton's disk cache", ours=samples["pack"], theirs=samples["triton"]
    )
    compare("A kernel hit", target=2, unit="ms", scale=1e3)
    compare("The first hit of a function on a new node", target=None, measure="first", unit="ms", scale=1e3)


def test_host_time_of_a_launch(race, results):
    samples = race({"all": partial(in_new_process, kernels.launches)})["all"]
    for work, ours, peer, theirs in [
        ("Launch with the hook on", "hooked", "the same @triton.jit launch without it", "stock"),
        ("Launch a FatKernel", "fat", "Triton's launcher on a compiled kernel", "compiled"),
    ]:
        costs = ([{"cost": sample[name]} for sample in samples] for name in (ours, theirs))
        results.compare(work, peer, *costs, 1 if ours == "fat" else None, measure="cost", unit="µs")


def test_help(race, results):
    def run():
        started = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("torchext"), "--help"], check=True, capture_output=True
        )
        return {"seconds": time.perf_counter() - started}

    results.note(
        "The command line",
        Command="`torchext --help`",
        Seconds=median(race({"help": run})["help"]),
        Target=0.2,
    )
