"""A pack and a cache of 5,000 and of 50,000 kernels: opening, hits, merge, verify and prune.

The kernels are renamed copies of a real one with two slices, each with its recipe. Every step runs in a new
process, and is measured after its imports. Prints one JSON document, and exits 1 on a broken promise.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from torchext.bundle import Bundle
from torchext.store import Cache, Pack, Store, pruning, write_pack
from torchext.store.verification import verify_pack
from torchext.store.writing import merge_packs

SAMPLE = Path(__file__).parent.parent / "tests/store/fixtures/v1.pack"
SPAWN = multiprocessing.get_context("spawn")
TARGETS = ("gfx90a", "gfx942")
OPEN_SECONDS, OPEN_MB = 0.5, 150
SAME = 1.5  # the largest ratio that counts as equal, for a hit and for the cost per kernel
STREAMING_BYTES = 1024  # of memory for each further kernel, which is itself twenty times that


def key(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


def entries(numbers):
    sample = Pack(SAMPLE)
    name = next(sample.keys("kernels"))
    bundle, recipe = Bundle.from_bytes(sample.get("kernels", name)).only(TARGETS), sample.get("recipes", name)
    for number in numbers:
        yield "kernels", key(number), replace(bundle, name=f"kernel_{number}").to_bytes()
        yield "recipes", key(number), recipe


def serve(store, name):
    assert Bundle.from_bytes(store.get("kernels", name)).select("gfx942:sramecc+:xnack-")


def fill(directory, count, shard):
    cache = Cache(directory / "cache")

    def cached(numbers):
        for entry in entries(numbers):
            cache.put(*entry)
            yield entry

    options = {"software": Pack(SAMPLE).manifest.software, "profiles": TARGETS, "shard": (shard, 2)}
    write_pack(directory / f"shard{shard}", cached(range(shard - 1, count, 2)), **options)


def merge(directory, count):
    manifest = merge_packs([directory / "shard1", directory / "shard2"], directory / "pack")
    assert manifest.count == 2 * count


def verify(directory, count):
    assert verify_pack(Pack(directory / "pack")).ok


def open_and_serve(directory, count):
    serve(Store.open(directory / "pack", directory / "empty", strict=True), key(count // 2))


def prune(directory, count):
    cache = Cache(directory / "cache")
    size = sum(cache.main.file(kind, key(0)).stat().st_size for kind in ("kernels", "recipes"))
    assert (
        abs(pruning.prune(cache.main, size * count // 2).removed.entries["kernels"] - count / 2) < count / 50
    )


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def measure(step, *arguments):
    import filelock  # noqa: F401  (an import, like the others)

    before, wall, cpu = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    step(*arguments)
    return {
        "seconds": round(time.perf_counter() - wall, 4),
        "cpu_seconds": round(time.process_time() - cpu, 4),
        "peak_mb": round(megabytes("VmHWM") - before, 1),
    }


def in_new_process(step, *arguments):
    with SPAWN.Pool(1) as pool:
        return pool.apply(measure, (step, *arguments))


def hits(directories):
    """Median microseconds for random kernels, with the sizes interleaved."""
    stores = {}
    for count, directory in directories.items():
        stores[count, "pack"] = Store.open(directory / "pack", directory / "empty", strict=True)
        stores[count, "cache"] = Store.open([], directory / "cache")
    choose, times = random.Random(0), {count: {} for count in directories}
    for _ in range(3000):
        for (count, tier), store in stores.items():
            for label, action in (("get", lambda store, name: store.get("kernels", name)), ("hit", serve)):
                name, start = key(choose.randrange(count)), time.perf_counter()
                action(store, name)
                times[count].setdefault(f"{tier}_{label}", []).append(time.perf_counter() - start)
    return {
        count: {label: round(statistics.median(each) * 1e6, 1) for label, each in series.items()}
        for count, series in times.items()
    }


def broken_promises(results, small, large):
    few, many = results[small], results[large]
    if many["open_and_serve"]["seconds"] >= OPEN_SECONDS or many["open_and_serve"]["peak_mb"] >= OPEN_MB:
        yield f"opening and serving takes over {OPEN_SECONDS} s or {OPEN_MB} MB"
    for label, microseconds in many["microseconds"].items():
        if microseconds > SAME * few["microseconds"][label]:
            yield f"{label} grows with the number of kernels"
    for step in ("merge", "verify", "prune"):
        if many[step]["cpu_seconds"] / large > SAME * few[step]["cpu_seconds"] / small:
            yield f"{step} grows faster than linearly"
        if (many[step]["peak_mb"] - few[step]["peak_mb"]) * 1e6 > STREAMING_BYTES * (large - small):
            yield f"{step} does not stream"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, nargs=2, default=[5_000, 50_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--directory", help="on the file system to test; default: the temporary one")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.directory) as scratch:
        directories = {count: Path(scratch, str(count)) for count in args.kernels}
        results = {count: {} for count in directories}

        def run(*steps):
            for step in steps:
                for count, directory in directories.items():
                    results[count][step.__name__] = in_new_process(step, directory, count)

        with SPAWN.Pool(2) as pool:
            pool.starmap(fill, [(directories[n], n, shard) for n in directories for shard in (1, 2)], 1)
        run(merge, verify, open_and_serve)
        for count, microseconds in hits(directories).items():
            size = os.path.getsize(directories[count] / "pack")
            results[count].update(microseconds=microseconds, pack_mb=round(size / 1e6, 1))
        run(prune)
    broken = list(broken_promises(results, *args.kernels))
    print(json.dumps({"kernels": results, "broken": broken}, indent=2))
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
