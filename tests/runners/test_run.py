import os
import pty
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support.launching import TORCHEXT, document, node, torchext, write_program
from support.stores import make_pack
from torchext import runners
from torchext.cli.main import main
from torchext.errors import TorchextError, UnsupportedError, UsageError
from torchext.store import Cache

PYTHON = [sys.executable, "-S", "-c"]
COUNT_SIGNALS = """
import signal, sys, time
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, lambda number, _: seen.append(number))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.3)
print("seen", *seen)
sys.exit(40 + len(seen))
"""


def test_the_child_gets_the_hook_its_packs_and_strict(tmp_path):
    (tmp_path / "a.pack").touch()
    packs = ["--pack", "a.pack", "--pack", "http://127.0.0.1:1/b.pack"]
    finished = torchext("run", *packs, "--strict", "--", "env", cwd=tmp_path)
    assert {
        "TORCHEXT_ENABLE=1",
        "TORCHEXT_STRICT=1",
        f"TORCHEXT_PACKS={tmp_path}/a.pack,http://127.0.0.1:1/b.pack",
    } <= set(finished.stdout.splitlines())


def test_arguments_arrive_untouched_by_any_shell_or_parser():
    words = ["$HOME", "a b", "*", "--json", "--", "--help", "", "; echo x", "vllm"]
    finished = torchext("run", "--", *PYTHON, "import sys; print(sys.argv[1:])", *words)
    assert finished.stdout == f"{words}\n"


def test_output_is_shown_and_logged_and_the_exit_code_returned(tmp_path):
    log = tmp_path / "job.log"
    log.write_text("earlier\n")
    finished = torchext("run", "--log", log, "--", "sh", "-c", "echo o$((1+1)); echo e$((1+2)) >&2; exit 7")
    assert (finished.returncode, finished.stdout) == (7, "o2\n")
    assert finished.stderr.startswith("e3\n")
    lines = log.read_text().splitlines()
    assert lines[0] == "earlier"
    assert {"o2", "e3"} <= set(lines)
    assert lines[-1] == finished.stderr.splitlines()[-1]


def test_the_last_line_counts_hits_and_misses_over_all_processes():
    worker = "from torchext.job.stats import count_hit; count_hit('kernel', 'k')"
    command = ["sh", "-c", '"$0" -c "$1" & "$0" -c "$1"; wait', sys.executable, worker]
    outcome = runners.run(runners.plan("command", command))
    assert outcome.stats.hits == 2
    assert outcome.log.read_text().endswith(f"torchext: {outcome.stats.summary()}\n")


def test_a_job_that_missed_its_pack_ends_with_the_cause_and_the_cure(tmp_path):
    job = """from torchext.job.misses import Miss
for kind in ("kernel", "graph"): Miss(kind, "f", "other shape", "x is [2] here").count()"""
    command = ["--", sys.executable, "-c", job]
    done = torchext("run", "--no-log", "--pack", make_pack(tmp_path / "p"), *command)
    cause, more, cure, _ = done.stderr.splitlines()
    assert cause == "torchext: missed graph f: other shape (x is [2] here)"
    assert ("and 1 more" in more, "build --arch GPUS -o PACK -- COMMAND" in cure) == (True, True)
    assert len(torchext("run", "--no-log", *command).stderr.splitlines()) == 1  # a recording


def test_a_frames_miss_shows_without_json(tmp_path):
    job = "from torchext.job.misses import Miss\n"
    job += "Miss('frame', 'f', 'outside its guards', 'M.x differs').count()"
    done = torchext("run", "--no-log", "--pack", make_pack(tmp_path / "p"), "--", sys.executable, "-c", job)
    assert done.stderr.splitlines()[0] == "torchext: traced frame f: outside its guards (M.x differs)"


def test_json_keeps_the_childs_output_off_stdout():
    finished = torchext("run", "--json", "--", "echo", "hello")
    assert document(finished)["exit_code"] == 0
    assert finished.stderr.startswith("hello\n")
    assert "\nhello\n" in Path(document(finished)["log"]).read_text()


def test_options_may_stand_on_either_side_of_the_runners_name():
    arguments = ["--pack", "/a", "--dry-run", "vllm", "--pack", "/b", "--json", "--", "serve", "--strict"]
    plan = document(torchext("run", *arguments))["plan"]
    variables = {variable["name"]: variable["value"] for variable in plan["variables"]}
    assert (variables["TORCHEXT_PACKS"], variables.get("TORCHEXT_STRICT")) == ("/a,/b", None)


def test_no_log_leaves_no_file(tmp_path):
    assert torchext("run", "--no-log", "--", "echo", "x").stdout == "x\n"
    assert not (tmp_path / "state").exists()


def test_a_log_that_fills_up_does_not_stop_the_job():
    finished = torchext("run", "--log", "/dev/full", "--", "echo", "x")
    assert (finished.returncode, finished.stdout) == (0, "x\n")
    assert finished.stderr.count("/dev/full ends here") == 1


def test_only_old_unnamed_logs_are_removed(tmp_path):
    first = runners.run(runners.plan("command", ["true"])).log
    old, recent, other = (first.with_name(name) for name in ("run-old.log", "run-recent.log", "mine.log"))
    for file, age in ((old, 15), (recent, 13), (other, 15)):
        file.touch()
        os.utime(file, (time.time() - age * 86400,) * 2)
    runners.run(runners.plan("command", ["true"]))
    assert [file.exists() for file in (old, recent, other)] == [False, True, True]


def test_large_binary_output_is_passed_on_whole(tmp_path):
    script = "import sys; sys.stdout.buffer.write(bytes(range(256)) * 20000)"
    shown = subprocess.run([*TORCHEXT, "run", "--", *PYTHON, script], capture_output=True, check=True).stdout
    assert shown == bytes(range(256)) * 20000


def test_a_closed_pipe_ends_the_child_as_it_would_unwrapped():
    with subprocess.Popen([*TORCHEXT, "run", "--", "yes"], stdout=subprocess.PIPE) as wrapper:
        wrapper.stdout.readline()
        wrapper.stdout.close()
        assert wrapper.wait(60) == 128 + signal.SIGPIPE


def test_a_process_left_behind_does_not_hold_the_run(tmp_path):
    finished = torchext("run", "--", "sh", "-c", "sleep 600 & echo $!")
    os.kill(int(finished.stdout), signal.SIGKILL)
    assert finished.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_the_child_once(number):
    with subprocess.Popen(
        [*TORCHEXT, "run", "--", *PYTHON, COUNT_SIGNALS],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job's shell ignores some
    ) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        wrapper.send_signal(number)
        assert wrapper.stdout.read() == f"seen {int(number)}\n"
        assert wrapper.wait(60) == 41


@pytest.mark.filterwarnings("ignore:.*forkpty:DeprecationWarning")
def test_on_a_terminal_the_child_sees_one_and_gets_ctrl_c_once():
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        script = f"import os; assert os.isatty(1) and os.isatty(2)\n{COUNT_SIGNALS}"
        os.execv(sys.executable, [*TORCHEXT, "run", "--", *PYTHON, script])
    shown = b""
    while b"ready" not in shown:
        shown += os.read(terminal, 1024)
    os.write(terminal, b"\x03")
    status = os.waitpid(pid, 0)[1]
    os.close(terminal)
    assert os.waitstatus_to_exitcode(status) == 41


def test_death_by_signal_is_reported_as_a_shell_does():
    assert runners.run(runners.plan("command", ["sh", "-c", "kill -9 $$"])).exit_code == 137


def test_a_dry_run_runs_and_writes_nothing(tmp_path):
    finished = torchext("run", "--dry-run", "--pack", "gone.pack", "--", "touch", "made", cwd=tmp_path)
    assert finished.returncode == 0
    assert "command: touch made" in finished.stdout
    assert f"this machine lacks:\n  the pack {tmp_path}/gone.pack" in finished.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ([], 2, "there is no command"),
        (["python", "train.py"], 2, "torchext run -- python ..."),
        (["vlm", "--", "serve"], 2, "did you mean vllm?"),
        (["vllm", "serve", "model"], 2, "go after --"),
        (["--pack", "", "--", "true"], 2, "empty"),
        (["--", "no-such-program"], 3, "lacks an executable 'no-such-program'"),
        (["--pack", "/no/such.pack", "--", "true"], 3, "lacks the pack /no/such.pack"),
    ],
)
def test_mistakes_are_explained_in_one_document(arguments, code, text, capfd):
    assert main(["run", "--json", *arguments]) == code
    shown = capfd.readouterr()
    assert text in shown.err
    assert shown.out.startswith('{\n  "error"')


def test_a_script_without_an_interpreter_is_explained(tmp_path):
    script = write_program(tmp_path / "job", "", interpreter="/no/such/python")
    with pytest.raises(UnsupportedError, match="#! line"):
        runners.run(runners.plan("command", [script]))


def test_the_users_variables_win_and_flags_win_over_them():
    system = node(TORCHEXT_ENABLE="off", TORCHEXT_STRICT="0", TORCHEXT_PACKS="/a.pack:/b.pack")
    plan = runners.plan("command", ["true"], strict=True, system=system)
    assert plan.environ == {
        "TORCHEXT_ENABLE": "off",
        "TORCHEXT_STRICT": "1",
        "TORCHEXT_PACKS": "/a.pack,/b.pack",
    }
    assert plan.warnings == ["TORCHEXT_ENABLE is off, so no kernel is served from a pack"]


def test_a_pinned_pack_is_found_by_its_path(tmp_path):
    (tmp_path / "a.pack").touch()
    plan = runners.plan("command", ["true"], packs=f"{tmp_path}/a.pack#sha256={'0' * 64}")
    assert plan.lacking == []


def test_secrets_are_passed_on_and_never_shown():
    pack = "https://me:hunter2@127.0.0.1/a.pack?sig=hunter2"
    plan = runners.plan("command", ["env", "HF_TOKEN=hunter2", "--api-key", "hunter2"], packs=pack)
    assert plan.environ["TORCHEXT_PACKS"] == pack
    assert "hunter2" not in f"{plan} {plan.to_json()}"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--", "HF_TOKEN=hunter2", "python"],
        ["HF_TOKEN=hunter2", "python"],
        ["vllm", "serve", "--api-key", "hunter2"],
        ["--dry-run", "neuron", "--", "env"],
    ],
)
def test_mistakes_and_the_users_variables_show_no_secret(arguments, capfd, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--license hunter2")
    main(["run", *arguments])
    shown = "".join(capfd.readouterr())
    assert ("***" in shown, "hunter2" in shown) == (True, False)


def test_a_plan_for_other_gpus_is_not_run_here():
    system = runners.System(named=node("mi300x").found, found=node("mi250").found)
    with pytest.raises(UnsupportedError, match=r"lacks 8 x mi300x \(gfx942\): it has 8 x mi250"):
        runners.run(runners.plan("command", ["/bin/true"], system=system))


def test_a_plans_file_is_never_overwritten(tmp_path):
    plan = runners.plan("command", ["true"])
    plan.write(tmp_path / "config", "new", "a test")
    (tmp_path / "config").write_text("old")
    with pytest.raises(TorchextError, match="exists"):
        runners.run(plan)
    assert (tmp_path / "config").read_text() == "old"


def test_results_of_tuning_outlast_a_pack_that_cannot_take_them(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pack = make_pack(tmp_path / "p")
    job = """import os, sys
from torchext.store import Cache
Cache(os.environ["TORCHEXT_CACHE_DIR"]).put("tuning/gfx942", "0" * 64, b"1")
os.remove(sys.argv[1])"""
    with pytest.raises(TorchextError, match="the results are kept") as raised:
        runners.run(runners.plan("command", [sys.executable, "-c", job, pack], packs=pack, tune=True))
    [kept] = tmp_path.glob("torchext-*")
    assert (str(kept) in raised.value.hint, Cache(kept).get("tuning/gfx942", "0" * 64)) == (True, b"1")


def test_python_callers_get_usage_errors():
    with pytest.raises(UsageError, match="one string"):
        runners.plan("command", "python train.py")
    with pytest.raises(UsageError, match="unknown option 'jobs'"):
        runners.plan("primus", jobs="a.yaml")
    with pytest.raises(UsageError, match="'job' is required"):
        runners.plan("primus")


def test_another_package_adds_a_runner_by_entry_point(tmp_path):
    (tmp_path / "greeter.py").write_text(
        "from torchext.runners import Plan, Runner\n"
        "class Greeter(Runner):\n"
        "    def add_arguments(self, parser): parser.add_argument('--whom', default='you')\n"
        "    def detect(self, request, system): return 'hello'\n"
        "    def plan(self, request, system, found):\n"
        "        return Plan(system, ['echo', found, request.options['whom'], *request.args])\n"
    )
    info = tmp_path / "greeter-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: greeter\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torchext.runners]\ngreet = greeter:Greeter\nbroken = gone:X\n")
    environ = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert torchext("run", "greet", "--whom", "me", "--", "!", env=environ).stdout == "hello me !\n"
    broken = torchext("run", "broken", env=environ)
    assert broken.returncode == 3
    assert "No module named 'gone'" in broken.stderr


def test_a_plan_says_which_pack_lacks_its_gpu(tmp_path):
    old, new = (make_pack(tmp_path / gpu, profiles=[gpu]) for gpu in ("mi250", "mi300x"))

    def plan(gpu, *packs):
        return runners.plan("command", ["true"], packs=packs, system=runners.detect(gpu))

    assert (plan("mi325x", new).notes, plan("mi325x", new).warnings) == ([], [])
    both = plan("mi300x", old, new)
    assert (both.notes, both.warnings) == ([f"{old} lacks mi300x: it was built for mi250"], [])
    shown = torchext("run", "--dry-run", "--arch", "mi300x-cpx", "--pack", new, "--", "true").stdout
    assert f"{new} lacks mi300x-cpx" in shown
    assert "torchext build --like PACK --arch mi300x-cpx -o PACK" in shown
    remote = plan("mi300x", old, "oci://me:s3cr3t@127.0.0.1:1/job")
    assert remote.warnings == []
    assert "`torchext verify oci://***@127.0.0.1:1/job --arch mi300x`" in remote.notes[1]
    with pytest.raises(UsageError, match="does not name a pack in a registry"):
        plan("mi300x", "oci://job")
