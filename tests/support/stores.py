"""Entries, packs and child processes for the store's tests."""

import contextlib
import hashlib
import json
import multiprocessing
import os
from pathlib import Path

from torchext.bundle import Bundle
from torchext.cli.main import main
from torchext.store import Pack, write_pack
from torchext.targets import Software

FIXTURES = Path(__file__).parent.parent / "store" / "fixtures"
BUILDS = Software("2.14.1", "3.8.0 (0123456789abcdef)", "cpython-311-x86_64-linux-gnu", "7.2")
FORK = multiprocessing.get_context("fork")
TIMEOUT = 120


def key(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def kernel(name, *targets):
    """A real fat kernel under another name, with some of its targets: gfx90a, gfx942 and gfx950."""
    pack = Pack(FIXTURES / "v1.pack")
    bundle = Bundle.from_bytes(pack.get("kernels", next(pack.keys("kernels")))).only(targets)
    return Bundle(name, bundle.signature, bundle.slices).to_bytes()


def make_pack(path, names=("a", "b"), targets=("gfx90a", "gfx942"), *, more=(), software=BUILDS, **options):
    entries = [("kernels", key(name), kernel(name, *targets)) for name in names]
    entries += [("recipes", key(name), json.dumps({"name": name}).encode()) for name in names]
    entries += [(f"graphs/{target}", key(names), f"graph for {target}".encode()) for target in targets]
    write_pack(path, [*entries, *more], software=software, **{"profiles": targets, **options})
    return path


def contents(tier):
    return {(kind, each): tier.get(kind, each) for kind in tier.kinds() for each in tier.keys(kind)}


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    with open(path, "r+b") as file:
        file.write(data)


def cli(capsys, *arguments):
    """The exit code and the JSON document of a command."""
    capsys.readouterr()
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


@contextlib.contextmanager
def running(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def in_processes(count, function):
    """What `function(number)` returns in each of `count` processes that start together."""
    barrier, results = FORK.Barrier(count), FORK.Queue()

    def work(number):
        barrier.wait(TIMEOUT)
        try:
            results.put((number, function(number), None))
        except BaseException as error:
            results.put((number, None, f"{type(error).__name__}: {error}"))

    with contextlib.ExitStack() as stack:
        for number in range(count):
            stack.enter_context(running(work, number))
        outcomes = sorted(results.get(timeout=TIMEOUT) for _ in range(count))
    assert [error for _, _, error in outcomes if error] == []
    return [result for _, result, _ in outcomes]


def snapshot(directory):
    """Changes whenever anything under `directory` is written, created, removed or touched."""
    paths = [Path(directory), *Path(directory).rglob("*")]
    return {path: os.lstat(path).st_ctime_ns for path in paths}
