"""Many processes on one cache: without faults, under random kills, and under every kind of damage.

Prints one JSON document, and exits 1 if a wrong byte was served, a job stopped, an entry was lost, or a
kernel was built twice without a fault.
"""

import argparse
import collections
import contextlib
import errno
import fcntl
import functools
import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import filelock  # noqa: F401  (once here, and not in each of a thousand forks)
import platformdirs  # noqa: F401

from torchext.store import Cache, Pack, Store, pruning, write_pack
from torchext.targets import Software

FORK = multiprocessing.get_context("fork")
KILLED = (-signal.SIGKILL, -signal.SIGPROF)
DEADLINE = 120  # seconds; a worker that takes longer to finish has hung


def key(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def code(number):
    """The one right content of a kernel: 1 to 64 KiB."""
    return hashlib.shake_128(b"%d" % number).digest(1024 * (1 + number % 64))


class Phase:
    """A cache, its workers, and their log. A line is one appending write, so a kill cannot tear it."""

    def __init__(self, directory):
        directory.mkdir()
        self.directory, self.cache = directory, Cache(directory / "cache")
        self.finishing = FORK.RawValue("b", 0)  # an Event has a lock, which a kill could leave held
        self._log = os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.stopped = 0

    def log(self, event, detail):
        os.write(self._log, f"{event} {detail}\n".encode())

    def events(self):
        found = collections.defaultdict(list)
        for line in (self.directory / "log").read_text().splitlines():
            event, detail = line.split()
            found[event].append(detail)
        return found

    def start(self, work, number):
        process = FORK.Process(target=work, args=(number,), daemon=True)
        process.start()
        return process

    def finish(self, workers, expected=()):
        self.finishing.value = 1
        deadline = time.monotonic() + DEADLINE
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
            self.stopped += worker.exitcode not in (0, *expected)
            worker.kill()

    def serve(self, store, number, kind="kernels"):
        """What a node does for one kernel."""
        name = key(number)
        if (data := store.get(kind, name)) is None:
            with store.cache.lock(name):
                if (data := store.get(kind, name)) is None:
                    self.log("built", number)
                    time.sleep(0.002)
                    data = store.cache.update(kind, name, lambda old: code(number))
                    self.log("stored", number)
        self.log("served" if data == code(number) else "wrong", number)

    def report(self, kept):
        """`kept` are the kernels that must be in the cache now."""
        events = self.events()
        return {
            "served": len(events["served"]),
            "built": len(events["built"]),
            "wrong": len(events["wrong"]),
            "stopped": self.stopped,
            "lost": sum(self.cache.get("kernels", key(number)) != code(number) for number in kept),
        }


def without_faults(phase, args):
    gate = FORK.Barrier(args.processes)

    def work(number):
        store = Store(Cache(phase.cache.path))
        order = list(range(args.kernels))
        if number % 2:  # the others go in step, as a job's ranks do
            random.Random(args.seed + number).shuffle(order)
        gate.wait(DEADLINE)
        for kernel in order:
            phase.serve(store, kernel)

    phase.finish([phase.start(work, number) for number in range(args.processes)])
    report = phase.report(range(args.kernels))
    return {**report, "built_twice": report["built"] - len(set(phase.events()["built"]))}


def under_kills(phase, args):
    """Workers build new kernels and add marks to shared entries, as builds add slices to fat kernels."""
    kills, shared = FORK.RawValue("q", 0), 512

    choose = random.Random(args.seed)

    def work(number):
        store, choose = Store(Cache(phase.cache.path)), random.Random(args.seed + number)

        def add(mark, old):
            time.sleep(choose.uniform(0, 1))  # with the lock held and the new file open
            return (old or b"") + f" {mark}".encode()

        for step in itertools.takewhile(lambda _: not phase.finishing.value, itertools.count()):
            phase.serve(store, 4 * kills.value + choose.randrange(32))
            slot, mark = choose.randrange(shared), f"{number}.{step}"
            store.cache.update("helpers", key(slot), functools.partial(add, mark))
            phase.log("marked", f"{slot}:{mark}")
            if store.cache.damaged:
                phase.log("torn", number)

    # SIGKILL mostly finds a worker waiting. SIGPROF ends one as abruptly, at some instant of its work.
    signal.signal(signal.SIGUSR1, lambda *_: signal.setitimer(signal.ITIMER_PROF, 1e-4))
    numbers, suspended = itertools.count(), []
    workers = [phase.start(work, next(numbers)) for _ in range(args.processes)]
    while kills.value < args.kills and not phase.stopped:
        time.sleep(choose.uniform(0, 0.02))
        victim = choose.choice(workers)
        if victim.is_alive():
            (blow,) = choose.choices([signal.SIGKILL, signal.SIGUSR1, signal.SIGSTOP], [20, 20, 1])
            os.kill(victim.pid, blow)
            suspended += [victim] * (blow == signal.SIGSTOP)
        for place, worker in enumerate(workers):
            if not worker.is_alive():
                kills.value += 1
                phase.stopped += worker.exitcode not in KILLED
                workers[place] = phase.start(work, next(numbers))
    asleep = [worker for worker in workers if worker in suspended and worker.is_alive()]
    # The others must get by without those that are suspended.
    phase.finish([worker for worker in workers if worker not in asleep], KILLED)
    for worker in asleep:
        os.kill(worker.pid, signal.SIGCONT)
    phase.finish(asleep, KILLED)

    events = phase.events()
    held = {
        f"{slot}:{mark}"
        for slot in range(shared)
        for mark in (phase.cache.get("helpers", key(slot)) or b"").decode().split()
    }
    return {
        **phase.report(set(map(int, events["stored"]))),
        "kills": kills.value,
        "suspensions": len(suspended),
        "writes_cut_off": len(list(phase.cache.path.rglob(".*.tmp"))),
        "updates": len(events["marked"]),
        "lost_updates": len(set(events["marked"]) - held),
        "torn": len(events["torn"]) + len(phase.cache.damaged),
    }


def flip(path, choose):
    with open(path, "r+b") as file:
        offset = choose.randrange(os.fstat(file.fileno()).st_size)
        os.pwrite(
            file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1 << choose.randrange(8)]), offset
        )


def swap_for(make):
    def damage(path, choose):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "emptied": lambda path, choose: os.truncate(path, 0),
    "cut": lambda path, choose: os.truncate(path, choose.randrange(path.stat().st_size)),
    "bit flipped": flip,
    "zeroed": lambda path, choose: path.write_bytes(bytes(path.stat().st_size)),
    "extended": lambda path, choose: os.truncate(path, path.stat().st_size + 4096),
    "a terabyte long": lambda path, choose: os.truncate(path, 1 << 40),
    "another key's": lambda path, choose: shutil.copyfile(path.parents[4] / "decoy", path),
    "deleted": lambda path, choose: path.unlink(),
    "a pipe": swap_for(os.mkfifo),
    "a directory": swap_for(os.mkdir),
    "a looping link": swap_for(lambda path: path.symlink_to(path)),
    "folder deleted": lambda path, choose: shutil.rmtree(path.parent),
    "locks deleted": lambda path, choose: shutil.rmtree(path.parents[2] / "locks"),
    "pruned": lambda path, choose: pruning.prune(Cache(path.parents[3]).main, 4 << 20),
}
BROKEN_CALLS = [
    (fcntl, "flock", errno.ENOLCK),
    (fcntl, "flock", None),  # succeeds, and locks nothing
    (os, "pread", errno.ESTALE),
    (os, "unlink", errno.EBUSY),
    (os, "replace", errno.ENOSPC),
    (os, "utime", errno.EROFS),
]


def break_call(owner, name, number, choose):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        if choose.random() < 0.7:
            return real(*args, **kwargs)
        if number:
            raise OSError(number, os.strerror(number))
        return None

    setattr(owner, name, call)


def under_damage(phase, args):
    pack = phase.directory / "pack"
    entries = (("helpers", key(number), code(number)) for number in range(args.kernels))
    write_pack(pack, entries, software=Software(), profiles=[])
    members = [record.place for record in Pack(pack).records()]
    phase.cache.put("kernels", key("decoy"), b"another kernel")
    shutil.move(phase.cache.main.file("kernels", key("decoy")), phase.directory / "decoy")

    def work(number):
        store, choose = Store.open(pack, phase.cache.path, strict=True), random.Random(args.seed + number)
        if number % 2:
            break_call(*BROKEN_CALLS[number // 2 % len(BROKEN_CALLS)], choose)
        while not phase.finishing.value:
            phase.serve(store, choose.randrange(args.kernels), choose.choice(["kernels", "helpers"]))
            time.sleep(0.05)
        phase.log("damaged", sum(len(tier.damaged) for tier in store.tiers))

    choose, applied = random.Random(args.seed), collections.Counter()
    workers = [phase.start(work, number) for number in range(args.processes)]
    deadline = time.monotonic() + DEADLINE
    while (cases := [case for case in DAMAGE if applied[case] < args.damage]) and time.monotonic() < deadline:
        time.sleep(0.01)
        case, number = choose.choice(cases), choose.randrange(args.kernels)
        path = phase.cache.main.file("kernels", key(number))
        with contextlib.suppress(OSError, ValueError, IndexError):  # a worker got there first
            if path.is_dir():
                path.rmdir()
            if not path.is_file() or path.stat().st_size > 1 << 20:
                phase.cache.put("kernels", key(number), code(number))
            DAMAGE[case](path, choose)
            applied[case] += 1
        if choose.random() < 0.2:
            with open(pack, "r+b") as file:
                place = choose.choice(members)
                os.pwrite(
                    file.fileno(), b"\xa5\x5a", place.data_offset + choose.randrange(place.stored_size - 1)
                )
                applied["pack altered"] += 1
    phase.finish(workers)
    for number in range(args.kernels):  # one more job mends what is left
        phase.serve(Store(phase.cache), number)
    return {
        **phase.report(range(args.kernels)),
        "damage": dict(applied),
        "cases_not_run": sum(not applied[case] for case in DAMAGE),
        "counted_as_damaged": sum(map(int, phase.events()["damaged"])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=64)
    parser.add_argument("--kernels", type=int, default=300)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--damage", type=int, default=40, help="times that each case is applied")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="on the file system to test; default: the temporary one")
    args = parser.parse_args()
    logging.getLogger("torchext").setLevel(logging.ERROR)

    results = {}
    with tempfile.TemporaryDirectory(dir=args.directory) as scratch:
        os.environ["TMPDIR"] = scratch
        for run in (without_faults, under_kills, under_damage):
            start = time.monotonic()
            result = run(Phase(Path(scratch, run.__name__)), args)
            results[run.__name__] = {**result, "seconds": round(time.monotonic() - start, 1)}
    must_be_zero = ("wrong", "stopped", "lost", "built_twice", "lost_updates", "torn", "cases_not_run")
    broken = [
        f"{name}: {each}" for name, result in results.items() for each in must_be_zero if result.get(each)
    ]
    broken += [f"{name}: nothing served" for name, result in results.items() if not result["served"]]
    print(json.dumps({"processes": args.processes, **results, "broken": broken}, indent=2))
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
