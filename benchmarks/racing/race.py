"""Contenders take turns, round after round, so that a drift in the machine's speed touches them all."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass
class Comparison:
    """`ratios` holds the peer's cost over ours, one for each round: above 1, ours is better."""

    work: str
    peer: str
    unit: str
    ours: list
    theirs: list
    target: float | None

    @property
    def ratios(self):
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self):
        return statistics.median(self.ratios)


@dataclass
class Results:
    comparisons: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)  # title -> rows, each a dict

    def compare(self, work, peer, ours, theirs, target, *, measure="seconds", unit="s", scale=1):
        costs = ([sample[measure] * scale for sample in samples] for samples in (ours, theirs))
        self.comparisons.append(Comparison(work, peer, unit, *costs, target))

    def note(self, title, **row):
        self.tables.setdefault(title, []).append(row)


def interleave(benchmark, contenders, rounds):
    """Each contender's samples. pytest-benchmark drives the rounds, and keeps the samples in its JSON."""
    samples, order = {name: [] for name in contenders}, list(contenders)

    def one_round():
        for name in order:
            samples[name].append(contenders[name]())
        order.reverse()

    benchmark.pedantic(one_round, rounds=rounds)
    benchmark.extra_info.update(samples)
    return samples


def median(samples, measure="seconds"):
    return statistics.median(sample[measure] for sample in samples)


def in_new_process(function, *arguments, caches=None):
    """The dict that `function` returns in a new process, whose caches are empty unless `caches` has some.

    `peak_mib` is added: the most memory that any one of its processes held.
    """
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(caches or scratch)
        environ = {
            **{name: value for name, value in os.environ.items() if not name.startswith("TORCHEXT_")},
            **{name: os.environ[name] for name in ["TORCHEXT_CLANG"] if name in os.environ},
            "TORCHEXT_CACHE_DIR": str(directory / "torchext"),
            "TRITON_CACHE_DIR": str(directory / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            "PYTHONPATH": f"{ROOT / 'benchmarks'}:{ROOT / 'tests'}",
        }
        call = json.dumps([f"{function.__module__}:{function.__name__}", arguments], default=str)
        subprocess.run([sys.executable, "-m", __name__, call, f"{scratch}/result"], env=environ, check=True)
        return json.loads(Path(scratch, "result").read_text())


def _main():
    import pkgutil
    import resource

    function, arguments = json.loads(sys.argv[1])
    result = pkgutil.resolve_name(function)(*arguments)
    # This process's own ru_maxrss would start from that of the process that started it.
    own = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    peaks = (int(own[1]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    Path(sys.argv[2]).write_text(json.dumps({"peak_mib": max(peaks) / 1024, **result}))


if __name__ == "__main__":
    _main()
