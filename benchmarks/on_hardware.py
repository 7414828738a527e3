"""Eager, Inductor and multiarch on this machine's GPU: start time, step time and agreement of results.

    python benchmarks/on_hardware.py [file.py:factory] [--pack PACK] [--device cpu]

Each backend runs in a new process with empty Inductor and Triton caches. multiarch runs twice: the second
start has the torchext cache that the first one filled. Exits 1 if a result differs from eager's.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchext.cli.result import table

EXAMPLE = f"{Path(__file__).parents[1] / 'examples/transformer.py'}:make"
RUNS = {
    "eager": "eager",
    "Inductor": "inductor",
    "multiarch, first": "multiarch",
    "multiarch, second": "multiarch",
}


def measure(args):
    path, _, factory = args.source.rpartition(":")
    torch.manual_seed(0)
    model, inputs = runpy.run_path(path)[factory]()[:2]
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(args.device), inputs)
    if isinstance(model, torch.nn.Module):
        model = model.to(args.device).eval()
    call = model if args.backend == "eager" else torch.compile(model, backend=args.backend)
    wait = torch.get_device_module(args.device).synchronize

    def step():
        started = time.perf_counter()
        with torch.no_grad():
            output = call(**inputs) if isinstance(inputs, dict) else call(*inputs)
        wait()
        return time.perf_counter() - started, output

    start, output = step()
    tensors = [leaf.cpu() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    if args.backend == "multiarch":
        import torchext

        torchext.wait()  # builds for the rest of the fleet would compete with the steps
    torch.save((start, statistics.median(step()[0] for _ in range(args.steps)), tensors), args.result)


def difference(tensors, expected):
    """The largest error over the largest value, and whether that is within rounding for the type."""
    errors = [
        (float((a.double() - b.double()).abs().max() / b.double().abs().max().clamp_min(1e-30)), b.dtype)
        for a, b in zip(tensors, expected, strict=True)
    ]
    agree = all(error <= (1e-3 if dtype.itemsize > 2 else 5e-2) for error, dtype in errors)
    return max(error for error, _ in errors), agree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", nargs="?", default=EXAMPLE)
    parser.add_argument("--pack", default="")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--backend", help=argparse.SUPPRESS)
    parser.add_argument("--result", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.backend:
        return measure(args)
    rows, expected = [], None
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, backend) in enumerate(RUNS.items()):
            environ = {
                "TORCHEXT_PACKS": args.pack,
                "TORCHEXT_CACHE_DIR": f"{directory}/torchext",
                "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor{index}",
                "TRITON_CACHE_DIR": f"{directory}/triton{index}",
            }
            command = [sys.executable, *sys.argv, "--backend", backend, "--result", f"{directory}/result"]
            subprocess.run(command, env={**os.environ, **environ}, check=True)
            start, step, tensors = torch.load(f"{directory}/result")
            expected = expected or tensors
            error, agrees = difference(tensors, expected)
            rows.append(
                [name, f"{start:.2f}", f"{step * 1e3:.3f}", f"{error:.1e}", "yes" if agrees else "NO"]
            )
    device = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    print(f"{device}, torch {torch.__version__}")
    print(*table(["backend", "start (s)", "step (ms)", "error", "agrees"], rows), sep="\n")
    return any(row[-1] == "NO" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
