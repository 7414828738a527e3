"""What remains of a job once `torchext run` is gone."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from support.launching import TORCHEXT
from support.stores import make_pack

# A child, a daemon with no environment, and a process with a folder of its own that keeps writing.
JOB = """
sleep 600 & echo $!
(env -i setsid sleep 600 >/dev/null 2>&1 & echo $!)
"$0" -c '
import os, time
from torchext.processes import Scratch
scratch = Scratch()
print(os.getpid(), flush=True)
while True:
    os.makedirs(os.environ["TORCHEXT_CACHE_DIR"], exist_ok=True)
    time.sleep(0.002)
' & echo $$
read -r _
"""


@contextmanager
def started(temporary, *flags):
    """`torchext run`, and a descriptor for each process of its job."""
    temporary.mkdir()
    command = [*TORCHEXT, "run", "--no-log", *flags, "--", "sh", "-c", JOB, sys.executable]
    environ = {**os.environ, "TMPDIR": str(temporary), "TORCHEXT_CACHE_DIR": f"{temporary}-cache"}
    with subprocess.Popen(command, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as wrapper:
        job = [os.pidfd_open(int(wrapper.stdout.readline())) for _ in range(4)]
        try:
            yield wrapper, job
        finally:
            for process in job:
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(process, signal.SIGKILL)
                os.close(process)


def living(job):
    return len(job) - len(select.select(job, [], [], 0)[0])


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this Python was built without pidfd_open")
def test_sigkill_ends_the_whole_job_and_no_other_and_a_normal_end_spares_daemons(tmp_path):
    tune = ["--tune", "--pack", make_pack(tmp_path / "p")]
    with started(tmp_path / "a", *tune) as (killed, job), started(tmp_path / "b") as (spared, other):
        assert len(os.listdir(tmp_path / "a")) == 3
        killed.kill()
        deadline = time.monotonic() + 60
        while (living(job) or os.listdir(tmp_path / "a")) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (living(job), os.listdir(tmp_path / "a"), living(other)) == (0, [], 4)
        spared.stdin.close()
        spared.wait(60)
        time.sleep(0.5)
        assert living(other) == 3
