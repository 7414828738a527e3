"""--like PACK builds and gates the sources that a pack records."""

import shlex
import sys
from dataclasses import replace

import pytest

from support import tools
from support.stores import BUILDS, FIXTURES, cli
from torchext.building.sources import contribution_of
from torchext.cli.like import read_like
from torchext.cli.main import main
from torchext.rehearsal.command import Command
from torchext.store import Pack, write_pack
from torchext.store.provenance import COMMAND, MODEL, RECORDING, Contribution
from torchext.targets import PROFILES, parse_archs
from torchext.workloads import SourceOptions, parse_source

PROGRAM = """
import sys, torch

def make():
    return (lambda x: x.cos() @ x), torch.ones(8, 8)

if __name__ == "__main__":
    torch.compile(lambda x: x @ x)(torch.ones(int(open("size").read()), 1, 1, device="cuda"))
"""


@pytest.fixture
def recording(tmp_path, monkeypatch):
    """Writes a pack, for another torch, that records these sources for each GPU."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text(PROGRAM)

    def write(**sources):
        made = [replace(s, profile=PROFILES[gpu].identity) for gpu, own in sources.items() for s in own]
        software = replace(BUILDS, torch="2.0")
        write_pack("old.pack", [], software=software, profiles=sources, contributions=made)
        return Pack("old.pack")

    return write


def command(text, *flags):
    return Contribution(COMMAND, text, flags)


def read(pack, archs):
    return read_like(pack, parse_archs(archs))


def test_each_source_comes_back_as_it_was_given(recording):
    options = {"coordinate_descent_tuning": True, "sizes": [1, "a b"], "name": "x=y", "none": None}
    given = [
        Command.parse(["env", "a b", "$HOME", "", "it's\n", "--", "--json"], steps=2, idle=1.5, ranks=[1, 3]),
        parse_source("a.py:make", SourceOptions.parse(train=True, optimizer="SGD(lr=1)", options=options)),
        parse_source(
            "hf:a/b", SourceOptions.parse(seq_lens="1..9,64", batch_sizes=[1, 8], dynamic="batch,seq")
        ),
    ]
    parts, _ = read(recording(mi300x=[contribution_of(each, True) for each in given]), "mi300x")
    assert [source for source, _ in parts] == given


def test_withheld_words_are_named_and_recorded_ones_run_without_being_shown(recording, capsys):
    given = [Command.parse(["env", "--lr", "3", "--prompt", text]) for text in ("a cat", "a dog", "***")]
    recording(mi300x=[contribution_of(given[0])])
    code, report = cli(capsys, "build", "--like", "old.pack")
    assert (code, report["error"]["evidence"]) == (2, ["word 5 was withheld: --prompt ***"])
    assert "--record-command" in report["error"]["hint"]
    again = [contribution_of(each, record_command=True) for each in given]
    parts, _ = read(recording(mi300x=[contribution_of(given[0]), *again]), "mi300x")
    assert sorted(source.words for source, _ in parts) == sorted(each.words for each in given)
    said = capsys.readouterr().err
    assert ("-- env --lr 3 --prompt '***'" in said, "a cat" in said) == (True, False)


def test_a_gpu_gets_its_own_sources_and_a_new_one_gets_all(recording, capsys):
    fp8, bf16, more = command("env fp8"), command("env bf16"), command("env more", "--steps", "2")
    pack = recording(mi250=[bf16], mi300x=[fp8, more], mi300a=[fp8, Contribution(RECORDING)])
    parts, left_out = read(pack, "mi250,mi300x,mi300a,mi355x")
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  for mi250, mi355x: -- env bf16",
        "  for mi300x, mi300a, mi355x: -- env fp8",
        "  for mi300x, mi300a, mi355x: --steps 2 -- env more",
    ]
    assert (len(parts), len(left_out)) == (3, 1)


@pytest.mark.parametrize(
    ("recorded", "words"),
    [
        (command("touch --api-key '***'"), "keeps no secret"),
        (Contribution(MODEL, "a.py:make", ("--option=post_grad_custom_pre_pass=<function>",)), "no object"),
        (command("touch b", "--allow-writes"), "unrecognized"),
        (command("touch b", "--allow-host", "all"), "unrecognized"),
        (command("touch b", "--log", "notes.txt"), "unrecognized"),
        (command("touch b", "-o", "other.pack"), "unrecognized"),
        (command("touch b", "--help"), "unrecognized"),
        (command("touch 'b"), "cannot read the command"),
        (Contribution(MODEL, "gone.py:make"), "no file gone.py"),
    ],
)
def test_what_cannot_be_run_as_it_was_stops_all_before_any_runs(recording, capsys, recorded, words):
    recording(mi300x=[command("false"), recorded])
    for arguments in (["build", "-o", "new.pack"], ["verify", "old.pack"]):
        code, report = cli(capsys, *arguments, "--like", "old.pack")
        assert (code, words in report["error"]["message"]) == (2, True)


def test_a_pack_without_sources_and_a_second_source_are_refused(recording, capsys):
    recording(mi300x=[command("true")])
    for more in (["a.py:make"], ["--train"], ["--steps", "3"], ["--lds", "1"], ["--", "env"]):
        assert main(["build", "--like", "old.pack", *more]) == 2
        assert "--like takes the sources" in capsys.readouterr().err
    code, report = cli(capsys, "build", "--like", FIXTURES / "v1.pack")
    assert (code, "records no command" in report["error"]["message"]) == (2, True)


@pytest.mark.slow
def test_a_pack_is_made_again_for_this_torch_and_a_new_gpu_whole_or_not_at_all(recording, tmp_path):
    script = command(shlex.join([sys.executable, "a.py"]))
    recording(
        mi300x=[script, Contribution(MODEL, "a.py:make", ("--dtype", "bfloat16"))], mi250=[command("false")]
    )
    build = ["build", "--codegen", "triton", "--like"]
    (tmp_path / "size").write_text("4")
    assert "for different builds" in tools.torchext(*build, "old.pack", "-o", "old.pack").stderr
    assert tools.torchext(*build, "old.pack", "--arch", "mi300x,mi250", "-o", "new.pack").returncode == 1
    assert not (tmp_path / "new.pack").exists()

    tools.document(*build, "old.pack", "--arch", "mi300x", "-o", "new.pack")
    tools.document(*build, "new.pack", "--arch", "mi355x", "-o", "new.pack")
    gate = tools.document("verify", "new.pack", "--like", "new.pack")
    assert [(each["profile"], each["graph_hits"]) for each in gate["starts"]] == [
        ("mi300x", 1),
        ("mi355x", 1),
    ] * 2
    shown = tools.document("inspect", "new.pack")
    assert [[each["label"] for each in profile["graphs"]] for profile in shown["profiles"]] == [
        ["<lambda> (a.py:5), inference: x bfloat16[8, 8]", "<lambda> (a.py:8), inference: x float32[4, 1, 1]"]
    ] * 2
    assert all(all(source["peak_memory"].values()) for source in shown["sources"])

    (tmp_path / "size").write_text("5")
    failed = tools.torchext("verify", "new.pack", "--like", "new.pack", "--arch", "mi355x")
    assert (failed.returncode, "is [5, 1, 1] here, and was [4, 1, 1]" in failed.stdout) == (1, True)
    recording(mi250=[script])  # a GPU that the older pack had
    assert "not for mi250" in tools.torchext("verify", "new.pack", "--like", "old.pack").stdout
