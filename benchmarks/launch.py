"""Host time of one launch: FatKernel against Triton's own launcher, on the same code object.

With a ROCm torch it uses the GPU. Otherwise it uses the tests' stand-in for HIP, which returns at once, and
neither side asks torch for its stream. Prints one JSON document, and exits 1 if FatKernel is slower.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

import torchext
from torchext.runtime import hip, selftest_kernels

CALLS = 1000  # few enough to fit a GPU's queue


def use_stand_in(directory):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import fake_hip

    os.environ.update(fake_hip.FakeNode(directory, [fake_hip.MI300X]).environ, FAKE_HIP_LOG="")
    driver = fake_hip.activate()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0


def measure(rounds, device):
    add, x = selftest_kernels.add, torch.zeros(1024, device=device)
    compiled = add[(4,)](x, x, x, 1024, BLOCK=256)
    fat = torchext.compile_kernel(
        add,
        signature=["*fp32:16:2g"] * 3 + ["i32:16"],
        constexprs={"BLOCK": 256},
        archs=[hip.devices()[0].profile],
        codegen="triton",
    )
    launches = {
        "fat_kernel": lambda: fat[(4,)](x, x, x, 1024),
        "triton_compiled": lambda: compiled[(4, 1, 1)](x, x, x, 1024, 256),
        "triton_jit": lambda: add[(4,)](x, x, x, 1024, BLOCK=256),
    }
    samples = {name: [] for name in launches}
    for _ in range(rounds):  # interleaved, so that drift falls on all alike
        for name, launch in launches.items():
            start = time.thread_time()
            for _ in range(CALLS):
                launch()
            samples[name].append((time.thread_time() - start) / CALLS * 1e6)
            if device == "cuda":
                torch.cuda.synchronize()
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    rounds = parser.parse_args().rounds
    on_gpu = hip.torch_has_hip() and torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TORCHEXT_CACHE_DIR"] = directory
        if not on_gpu:
            use_stand_in(directory)
        times = measure(rounds, "cuda" if on_gpu else "cpu")
    hardware = torch.cuda.get_device_name() if on_gpu else "stand-in for HIP"
    print(json.dumps({"on": hardware, "triton": triton.__version__, "microseconds": times}, indent=2))
    return times["fat_kernel"] > times["triton_compiled"]


if __name__ == "__main__":
    sys.exit(main())
