import os
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.launching import TORCHEXT, torchext
from support.stores import TIMEOUT
from torchext.job import journal, stats

JOB = """
import os, sys
from torchext.job import journal, misses, stats
journal.join()
stats.count_hit("kernel", "a")
if os.fork() == 0:
    stats.count_hit("kernel", "a")
    misses.Miss("graph", "f", misses.Reason.OTHER_SHAPE, "why").count()
    journal.write("seconds", "graph", "1.5")
    os._exit(0)
os.wait()
input()
journal.write("seconds", "graph", "2")
sys.exit(7)
"""


def counts(path):
    """Those that are not 0."""
    samples = [each for family in text_string_to_metric_families(path.read_text()) for each in family.samples]
    assert {each.labels.pop("run") for each in samples} == {path.stem}
    return {(each.name, *each.labels.values()): each.value for each in samples if each.value}


def test_the_file_follows_all_processes_while_the_job_runs(tmp_path):
    path = tmp_path / 'my "job".prom'
    expected = {
        ("torchext_hits_total", "kernel"): 2,
        ("torchext_misses_total", "graph", "other shape"): 1,
        ("torchext_compile_seconds_total", "graph"): 1.5,
    }
    command = [*TORCHEXT, "run", "--no-log", "--metrics", path, "--", sys.executable, "-c", JOB]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as job:
        deadline = time.monotonic() + TIMEOUT
        while not path.exists() or counts(path) != expected:
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        job.communicate(b"\n")
    assert (job.returncode, counts(path)) == (
        7,
        {**expected, ("torchext_compile_seconds_total", "graph"): 3.5},
    )


@pytest.mark.parametrize("name", ["absent/a.prom", "folder", "new/", "link", "pipe"])
def test_a_file_that_cannot_be_kept_stops_the_job_before_it_starts(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to("notes")
    os.mkfifo(tmp_path / "pipe")
    done = torchext("run", "--metrics", name, "--", "echo", "ran", cwd=tmp_path)
    assert (done.returncode, done.stdout, (tmp_path / "link").read_text()) == (2, "", "mine")
    assert f"cannot write the metrics to {name}" in done.stderr


def test_a_later_fault_only_warns_and_a_dry_run_writes_nothing(tmp_path):
    (tmp_path / "gone").mkdir()
    arguments = ["--metrics", "gone/a.prom", "--", "rm", "-r", "gone"]
    assert "kept in gone/a.prom" in torchext("run", "--dry-run", *arguments, cwd=tmp_path).stdout
    assert not os.listdir(tmp_path / "gone")
    done = torchext("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("the metrics are not up to date")) == (0, 1)


def test_a_line_that_is_being_written_is_read_once_when_it_is_whole(tmp_path):
    offsets, seen = {}, []
    for piece in (b'["a"]\n["b', b'"]', b"\n", b""):
        with open(tmp_path / "0.events", "ab") as file:
            file.write(piece)
        seen.append([*journal.events(tmp_path, offsets=offsets)])
    assert seen == [[("a",)], [], [("b",)], []]


def test_a_kernels_seconds_are_not_its_graphs_too(monkeypatch):
    now, written = [0], []
    monkeypatch.setattr(stats, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(journal, "write", lambda *event: written.append(event[1:]))
    with stats.count_seconds("graph"):
        now[0] += 1
        for _ in range(2):
            with stats.count_seconds("kernel"):
                now[0] += 10
    assert written == [("kernel", "10.000"), ("kernel", "10.000"), ("graph", "1.000")]
