"""No output replaces a file in silence."""

import pytest

from support.launching import torchext
from support.stores import BUILDS, cli, contents, kernel, make_pack
from torchext import FatKernel, runners
from torchext.bundle import Bundle
from torchext.errors import UsageError
from torchext.store import Pack
from torchext.targets import Software

ACTIONS = [["merge", "-o"], ["thin", "--arch", "gfx942", "-o"], ["pull", "-o"], ["push"]]


@pytest.mark.parametrize("action", ACTIONS[:2], ids=str)
def test_a_pack_that_is_no_input_keeps_what_it_held(tmp_path, capsys, action):
    new, old = (make_pack(tmp_path / name, [name], ["gfx942"]) for name in ("new", "old"))
    both = contents(Pack(old)) | contents(Pack(new))
    for _ in range(2):
        assert cli(capsys, "pack", action[0], new, *action[1:], old)[0] == 0
        assert contents(Pack(old)) == both


@pytest.mark.parametrize(
    ("action", "options"),
    [
        (ACTIONS[0], {"software": Software("9", BUILDS.triton, BUILDS.python)}),
        (ACTIONS[1], {"targets": ["gfx90a"]}),
    ],
)
def test_a_pack_that_cannot_be_added_to_stays_as_it_was(tmp_path, capsys, action, options):
    new, old = make_pack(tmp_path / "new"), make_pack(tmp_path / "old", ["c"], **options)
    before = old.read_bytes()
    code, report = cli(capsys, "pack", action[0], new, *action[1:], old)
    assert (code != 0, "remove" in report["error"]["hint"], old.read_bytes()) == (True, True, before)


@pytest.mark.parametrize("action", ACTIONS[2:], ids=str)
def test_a_copy_keeps_the_pack_that_it_replaces_under_another_name(tmp_path, action):
    new, old = make_pack(tmp_path / "new"), make_pack(tmp_path / "old", ["c"])
    before = old.read_bytes()
    first, second = (torchext("pack", action[0], new, *action[1:], old) for _ in range(2))
    [kept] = tmp_path.glob("old.*.old")
    assert (old.read_bytes(), kept.read_bytes()) == (new.read_bytes(), before)
    assert (f"kept as {kept.name}" in first.stderr, second.stderr) == (True, "")


def test_a_file_of_another_kind_is_never_an_output(tmp_path, capsys):
    pack, script = make_pack(tmp_path / "p"), tmp_path / "train.py"
    script.write_text("precious")
    before, plan = pack.read_bytes(), runners.plan("command", ["true"])
    for action in ACTIONS:
        assert "remove it" in cli(capsys, "pack", action[0], pack, *action[1:], script)[1]["error"]["hint"]
    with pytest.raises(UsageError, match="is not a fat kernel"):
        FatKernel(Bundle.from_bytes(kernel("a", "gfx942"))).save(script)
    with pytest.raises(UsageError, match="is not a file of torchext's metrics"):
        runners.run(plan, log=False, metrics=script)
    with pytest.raises(UsageError, match="would damage"):
        runners.run(plan, log=pack)
    assert (script.read_text(), pack.read_bytes()) == ("precious", before)


def test_a_kernel_that_is_replaced_is_named_and_metrics_are_kept_again(tmp_path, recwarn):
    for name in "aab":
        FatKernel(Bundle.from_bytes(kernel(name, "gfx942"))).save(tmp_path / "k")
        runners.run(runners.plan("command", ["true"]), log=False, metrics=tmp_path / "m.prom")
    assert [str(each.message) for each in recwarn] == [f"{tmp_path}/k held a for gfx942, and is replaced"]
