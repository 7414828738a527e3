"""Background builds in programs that are interrupted, killed, forked and launched many times over."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support import tools
from support.tasks import is_gone, until

PRELUDE = """
import json, multiprocessing, os, signal, sys, time, torchext
from pathlib import Path
from support import tasks
from torchext.job import queue

here = Path(__file__).parent

def submit():
    queue.submit("a build", "key", tasks.build_when_told, here)
    tasks.until((here / "started").exists)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a program in a session of its own, with an empty temporary directory."""
    (tmp_path / "tmp").mkdir()
    started = []

    def run(program, *launcher):
        (tmp_path / "program.py").write_text(PRELUDE + program)
        env = {**os.environ, "TMPDIR": tmp_path / "tmp", "PYTHONPATH": f"{tools.TESTS}:{tools.TESTS.parent}"}
        command = [sys.executable, *launcher, tmp_path / "program.py"]
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "start_new_session": True,
        }
        started.append(subprocess.Popen(command, env={**env, "MY_SECRET": "hunter2"}, **options))
        return started[-1]

    yield run
    for program in started:
        with program:
            program.kill()


def builders(directory):
    until((directory / "started").exists)
    return (directory / "started").read_text().split()


@pytest.mark.parametrize("waiting", ["time.sleep(600)", "torchext.wait()"])
def test_a_program_that_survives_ctrl_c_still_gets_its_builds(start, tmp_path, waiting):
    program = start(f"""
submit()
try:
    print(flush=True), {waiting}
except KeyboardInterrupt:
    (here / "go").touch()
torchext.wait()
print((here / "built").exists())
""")
    program.stdout.readline()
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=120)[0].strip() == "True"


@pytest.mark.parametrize(
    "ending",
    [
        "submit(); os.kill(os.getpid(), signal.SIGTERM)",
        "submit(); os.kill(os.getpid(), signal.SIGKILL)",
        "submit(); os._exit(0)",
        "os.fork() or (submit(), os._exit(0)); os.wait()",
    ],
)
def test_no_builder_and_no_folder_outlives_the_program(start, tmp_path, ending):
    start(ending).communicate(timeout=120)
    until(lambda: all(map(is_gone, builders(tmp_path))) and not os.listdir(tmp_path / "tmp"))
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_finishes_its_builds_when_its_parent_knows_nothing_of_them(start, tmp_path, method):
    program = start(
        f"if __name__ == '__main__': multiprocessing.get_context('{method}').Process(target=submit).start()"
    )
    assert "finishing 1 build(s)" in program.stderr.readline()
    (tmp_path / "go").touch()
    assert program.wait(120) == 0
    assert ((tmp_path / "built").exists(), os.listdir(tmp_path / "tmp")) == (True, [])


def test_the_queue_holds_nothing_of_the_environment(start, tmp_path):
    start("submit(); time.sleep(600)")
    builders(tmp_path)
    written = {path.suffix: path.read_bytes() for path in (tmp_path / "tmp").rglob("*") if path.is_file()}
    assert ".task" in written
    assert b"hunter2" not in b"".join(written.values())


def test_the_ranks_of_plain_torchrun_share_one_queue_which_the_last_removes(start, tmp_path):
    ranks = """
submit()
os.write(1, f"{queue._queue()}\\n".encode())
(here / os.environ["RANK"]).touch()
tasks.until(lambda: (here / "0").exists() and (here / "1").exists())
(here / "go").touch()
"""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    program = start(ranks, *launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    first, second = program.communicate(timeout=300)[0].split()
    assert (first, (tmp_path / "built").exists()) == (second, True)
    assert not list(tmp_path.glob("tmp/torchext-*"))


def test_a_failed_build_warns_once_costs_no_other_and_makes_wait_raise(start, tmp_path):
    output, log = start("""
for name in "bad1", "good1", "bad2", "good2":
    queue.submit(name, name, tasks.build_or_fail, here / name)
try:
    torchext.wait()
except torchext.BuildError as error:
    print(json.dumps(error.evidence))
torchext.wait()
""").communicate(timeout=120)
    assert json.loads(output) == ["bad1 fails at priority 19", "and 1 more"]
    assert log.count("this job is not affected") == 1
    assert sorted(path.name for path in tmp_path.glob("good*")) == ["good1", "good2"]
