"""`build -- CMD` and `verify PACK -- CMD` run a program as it is, harm nothing and end."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode
from torchext import prebuild
from torchext.cli.main import main
from torchext.errors import BuildError, UnsupportedError, UsageError
from torchext.rehearsal.output import Output
from torchext.store import open_pack

TRAINING = [sys.executable, str(tools.TESTS / "support/commands/training.py")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    machine = RocmNode(home := tmp_path_factory.mktemp("job"), [])
    (home / "checkpoints").mkdir()
    for name in ("last", "best"):
        (home / f"checkpoints/{name}.pt").write_text(name)
    flags = ["--arch", "mi300x", "--codegen", "triton", "--steps", 3, "--log", home / "log", "--json"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(home)
        done = machine.torchext("build", *flags, "-o", home / "job.pack", "--", *TRAINING)
    return home, json.loads(done.stdout)


def test_an_endless_script_stops_after_its_steps_and_leaves_the_files(built):
    home, report = built
    [run] = report["runs"]
    assert (report["graphs"], run["steps"], run["ending"]) == (1, 3, "it reached --steps 3")
    assert any("a longer run might add" in note for note in report["notes"])
    assert "[mi300x] step 2\n" in Path(report["log"]).read_text()
    assert {path.name: path.read_text() for path in home.glob("checkpoints/*")} == {
        "last.pt": "last",
        "best.pt": "best",
    }
    [source] = open_pack(home / "job.pack").manifest.origin.contributions
    assert source.label == f"--steps 3 -- {shlex.join(TRAINING)}"


def test_plain_torch_compile_starts_under_strict_and_takes_the_memory_that_was_forecast(built):
    home, report = built
    node = RocmNode(home, [MI300X])
    done = node.torchext(
        "run", "--pack", home / "job.pack", "--strict", "--no-log", "--json", "--", *TRAINING, 3
    )
    assert json.loads(done.stdout)["stats"]["graph_hits"] == 1
    peak = int(done.stderr.partition("peak ")[2].split()[0])
    assert report["runs"][0]["peak_memory"] == pytest.approx(peak, rel=0.1)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def attempt(*words, **options):
        with pytest.raises(BuildError) as raised:
            prebuild(list(words), "mi300x", "job.pack", log=tmp_path / "log", **options)
        assert [path.name for path in tmp_path.iterdir()] == ["log"]
        return str(raised.value)

    return attempt


def test_a_failure_shows_the_end_of_the_output_and_words_pass_through_no_shell(attempt):
    said = attempt("sh", "-c", 'seq 100; echo "$0"; exit 3', "$(touch x) *", "--token", "hunter2")
    assert "--token '***' exited with status 3 on the virtual mi300x" in said
    assert ("\n  100\n  $(touch x) *\n" in said, "\n  50\n" in said) == (True, False)


@pytest.mark.parametrize(
    ("prefix", "exception"),
    [
        ("", "AssertionError"),
        ("[rank0]: ", "AttributeError: 'bool' object has no attribute 'strs_map'"),
        ("[default3]:", "torch._dynamo.exc.Unsupported: a graph break"),
        ("(Worker pid=7) ERROR 12:00:0{} [core.py:9] ", "StopIteration"),
    ],
)
def test_a_failure_shows_its_exception_however_much_is_printed_around_it(prefix, exception):
    def traceback(last):
        lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in <module>', "    Net", last]
        return [prefix.format(second) + line for second, line in enumerate(lines)]

    output, harmless = Output("mi300x", None, []), [f"KeyError: {number}" for number in range(9)]
    lines = [*(line for each in harmless for line in traceback(each)), *traceback(exception)]
    output.add("\n".join([*lines, *["Stopping: worker"] * 30, ""]).encode())
    shown = [line.removeprefix(prefix.format(3)) for line in output.last_lines()[:-20]]
    assert shown == [f"{each} [...]" for each in (harmless[0], *harmless[-2:], exception)]


def test_a_command_that_compiles_nothing_is_an_error(attempt):
    assert "compiled nothing on the virtual mi300x: the command ended" in attempt("touch", "made")


@pytest.mark.slow
def test_a_job_that_lacks_gpus_is_told_of_the_flag(attempt):
    code = "import amdsmi, torch; assert amdsmi.amdsmi_get_processor_handles()[1:], 'it needs 2 GPUs'"
    assert "hint: outside a launcher it sees one GPU; --gpus N" in attempt(sys.executable, "-c", code)
    assert "compiled nothing" in attempt(sys.executable, "-c", code, gpus=2)


GUESSING = """
import torch
weight = torch.nn.Parameter(torch.randn(8, device="cuda"))
optimizer, double = torch.optim.SGD([weight]), torch.compile(lambda x: x * 2)
double(weight.detach())
optimizer.step()
print(1 / weight.sum().item())
"""


@pytest.mark.slow
def test_a_job_that_dies_of_a_guess_is_told_where_to_stop(attempt, tmp_path):
    said = attempt(sys.executable, "-c", GUESSING, codegen="triton")
    assert said.endswith("hint: values are guessed there; if that is the cause, --steps 1 stops before it")
    assert (
        prebuild([sys.executable, "-c", GUESSING], "mi300x", codegen="triton", steps=1, log="log").graphs == 1
    )


def test_a_command_that_waits_for_ever_is_ended_with_its_daemons(attempt):
    said = attempt("sh", "-c", "setsid sleep 999 & echo $!; wait", idle=0.05)
    assert "nothing new was compiled for 0.75 s" in said
    daemon = Path("/proc", said.splitlines()[1].strip(), "cmdline")
    assert not daemon.exists() or daemon.read_bytes() == b""


def test_flags_give_the_world_of_another_launcher(attempt):
    said = attempt("sh", "-c", "echo $RANK $WORLD_SIZE $SLURM_NTASKS $WANDB_MODE", nnodes=4)
    assert "\n  0 32 32 disabled\n" in said


@pytest.mark.parametrize(
    ("words", "options", "kind", "text"),
    [
        ([], {}, UsageError, "no command"),
        (["python train.py"], {}, UnsupportedError, "no shell is used"),
        (["/usr/bin/srun", "python"], {}, UsageError, "--nnodes and --nproc-per-node"),
        (["true"], {"steps": 0}, UsageError, "--steps must be a positive number"),
        (["true"], {"ranks": "first"}, UsageError, "3,8-15"),
        (["true"], {"ranks": [8], "nnodes": 1}, UsageError, "there is no rank 8"),
        (["true"], {"step": 1}, UsageError, "did you mean steps"),
    ],
)
def test_a_mistake_is_named(words, options, kind, text, tmp_path):
    with pytest.raises(kind, match=text):
        prebuild(words, "mi300x", log=tmp_path / "log", **options)


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("build", "SOURCE, or -- and a command"),
        ("build --train -- true", "the flags that say how do not apply"),
        ("build m.py:make -- true", "both a SOURCE"),
        ("build m.py:make --steps 2", "--steps is for a command"),
    ],
)
def test_a_command_and_a_source_are_told_apart(line, text, capsys):
    assert (main(line.split()), text in capsys.readouterr().err) == (2, True)
