import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from racing import kernels
from racing.race import in_new_process, median
from racing.report import STARTS
from support.fake_hip import MI300X
from support.node import RocmNode

PROGRAM = Path(__file__).with_name("first_call.py")
LATER_CALLS = 15


@pytest.mark.parametrize("model", ["smollm2", "training"])
def test_start_of_a_model(race, results, tmp_path, model):
    pack, warm, job = tmp_path / "model.pack", RocmNode(tmp_path, [MI300X]), [sys.executable, PROGRAM, model]
    quiet = {"FAKE_HIP_LOG": "", "XDG_STATE_HOME": tmp_path}
    warm.run(job, "eager", env=quiet)  # downloads the model; a build's downloads are not kept
    RocmNode(tmp_path, []).torchext("build", "--arch=mi300x", "-o", pack, "--", *job, "compiled", env=quiet)

    def start(env=None, node=None, how="compiled"):
        node, started = node or RocmNode(tmp_path, [MI300X]), time.time()
        done = node.run(job, how, LATER_CALLS, env={**quiet, "HF_HUB_OFFLINE": 1, **(env or {})})
        times = json.loads(done.stdout)
        return {**times, "whole": times["ended"] - started}

    def from_warm_caches():
        """Torch's own key for a graph is not the same in every process, and a miss warms another."""
        return next(each for each in (start(node=warm) for _ in range(5)) if each["found"] == "stock")

    cold = start(node=warm)
    served = {"TORCHEXT_ENABLE": 1, "TORCHEXT_PACKS": pack, "TORCHEXT_STRICT": 1}
    samples = race(
        {
            "a pack, with --skip-tracing": partial(start, {**served, "TORCHEXT_SKIP_TRACING": 1}),
            "a pack": partial(start, served),
            "stock warm caches": from_warm_caches,
            "eager mode": partial(start, how="eager"),
        }
    )
    frames, graphs, caches, eager = samples.values()
    found = [{sample["found"] for sample in each} for each in (frames, graphs, eager, [cold])]
    assert found == [{"frames"}, {"graphs"}, {None}, {None}]
    results.compare(f"{model}: first call with --skip-tracing", "stock warm caches", frames, caches, 8)
    results.compare(f"{model}: whole process", "eager mode", frames, eager, 1 / 1.2, measure="whole")
    results.compare(f"{model}: first call without it", "stock warm caches", graphs, caches, 1.3)
    later = {"measure": "later", "unit": "ms", "scale": 1e3}
    results.compare(f"{model}: a later call", "stock Inductor", frames, caches, 1, **later)
    for how, each in {**samples, "a cold start": [cold]}.items():
        times = {"First call": median(each), "Whole process": median(each, "whole")}
        results.note(STARTS, Model=model, Start=how, **times)


def test_a_kernel_hit(race, results, corpus, tmp_path):
    in_new_process(kernels.torchext_build, corpus, ["gfx942"], "triton", caches=tmp_path)
    in_new_process(kernels.hits, corpus, None, caches=tmp_path)
    look_up = partial(in_new_process, kernels.hits, corpus)
    samples = race(
        {
            "triton": partial(look_up, None, caches=tmp_path),
            "pack": partial(look_up, tmp_path / "torchext.pack"),
            "inductor": partial(look_up, tmp_path / "torchext.pack", "torch._inductor.runtime"),
        }
    )
    compare = partial(
        results.compare, peer="Triton's disk cache", theirs=samples["triton"], unit="ms", scale=1e3
    )
    compare("A kernel hit", ours=samples["pack"], target=2)
    compare("The first hit of a function on a new node", ours=samples["pack"], target=1.5, measure="first")
    compare("The same, for Inductor", ours=samples["inductor"], target=1.5, measure="first")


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
