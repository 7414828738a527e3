"""`run --metrics FILE`: a job's counts in Prometheus's text format, as node_exporter collects them."""

import logging
import os
import signal
import stat
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily

from torchext import files
from torchext.errors import UsageError
from torchext.job import journal
from torchext.job.misses import Reason
from torchext.store.outputs import check_same_kind

_SECONDS_BETWEEN_WRITES = 2.0
_FAMILIES = {
    "hit": ("torchext_hits", "Look-ups that a pack or a cache answered.", ["kind"]),
    "miss": ("torchext_misses", "Look-ups that none answered.", ["kind", "reason"]),
    "seconds": ("torchext_compile_seconds", "Time spent compiling, summed over processes.", ["kind"]),
}


def _holds_our_counts(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(b"# HELP torchext_")


class Metrics:
    """Once the job has started, no fault of the file stops it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = named = Path(os.path.expanduser(path)).absolute()
        self._has_warned = False
        self._run = named.stem.encode(errors="replace").decode()
        self._totals = defaultdict[tuple[str, ...], float](
            int, {("seconds", kind): 0 for kind in ("kernel", "graph", "module")}
        )
        # So that a sum over a job without misses is 0, not absent.
        for kind in ("kernel", "graph", "frame", "module"):
            self._totals.update({("hit", kind): 0, ("miss", kind, Reason.NEVER_SEEN): 0})
        try:  # a rename would put it in the place of a link, such as /dev/stdout
            if os.fspath(path).endswith("/") or (named.exists() and not stat.S_ISREG(named.lstat().st_mode)):
                raise OSError(0, "it is not a plain file")
            check_same_kind(named, "a file of torchext's metrics", _holds_our_counts)
            self._write()
        except OSError as error:
            raise UsageError(
                f"cannot write the metrics to {path}: {error.strerror}",
                hint="name a file in a directory that exists, such as metrics/train.prom",
            ) from None

    def collect(self) -> Iterator[CounterMetricFamily]:
        for event, (name, text, labels) in _FAMILIES.items():
            # node_exporter refuses a series that two jobs' files both have.
            family = CounterMetricFamily(name, text, labels=["run", *labels])
            for (what, *values), total in sorted(self._totals.items()):
                if what == event:
                    family.add_metric([self._run, *values], round(total, 3))
            yield family

    @contextmanager
    def following(self, directory: Path) -> Iterator[None]:
        """The journal there."""
        ended, offsets = threading.Event(), dict[Path, int]()

        def follow() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the main thread passes them on
            while not ended.wait(_SECONDS_BETWEEN_WRITES):
                self._update(journal.events(directory, offsets=offsets))

        (thread := threading.Thread(target=follow, name="torchext-metrics", daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self._update(journal.events(directory, offsets=offsets))

    def _update(self, events: Iterator[journal.Event]) -> None:
        for event in events:
            match event:
                case ("hit", kind, _):
                    self._totals["hit", kind] += 1
                case ("miss", kind, _, reason, _):
                    self._totals["miss", kind, reason] += 1
                case ("seconds", kind, seconds):
                    self._totals["seconds", kind] += float(seconds)
        try:
            self._write()
        except OSError as error:
            if not self._has_warned:
                logging.getLogger("torchext").warning("torchext: the metrics are not up to date: %s", error)
            self._has_warned = True

    def _write(self) -> None:
        with files.replacing(self._path) as file:
            file.write(generate_latest(self))
