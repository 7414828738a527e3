"""The manual's commands, run where this machine can and parsed where it cannot."""

import ast
import re
import shlex
import sys

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode
from torchext.cli.main import parse

ROOT = tools.TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted(ROOT.glob("docs/*.md"))]
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(text):
    """The arguments of each torchext command in a shell block, with the variables that precede it."""
    for block in blocks(text, "sh"):
        for line in block.replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines():
            words = shlex.split(line, comments=True)
            if "torchext" in words:
                before, arguments = words[: words.index("torchext")], words[words.index("torchext") + 1 :]
                yield dict(word.split("=", 1) for word in before if "=" in word), arguments


def section(page, title):
    return re.search(rf"^## {title}.*?(?=^## |\Z)", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)[0]


@by_page
def test_every_example_is_well_formed_and_every_link_leads_somewhere(page):
    text = page.read_text()
    for _, arguments in commands(text):
        assert parse(arguments[0], arguments).command_name == arguments[0]
    for block in blocks(text, "python"):
        ast.parse(block)
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", re.sub(r"(?s)```.*?```|`.*?`", "", text)
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_example_of_one_kernel_runs(tmp_path):
    (tmp_path / "example.py").write_text(blocks(section("docs/compiler.md", "One kernel"), "python")[0])
    assert tools.python("example.py", cwd=tmp_path).returncode == 0
    assert "gfx942" in tools.torchext("inspect", tmp_path / "double.hipfb").stdout


SERVE = """
import torch
from support.kernels import scale

x = torch.compile(lambda x: x.sin())(torch.empty(64, device="cuda"))
scale[(1,)](x, 64, BLOCK=64)
"""


@pytest.mark.slow
def test_a_fleet_goes_from_build_to_roll_out(tmp_path, monkeypatch):
    """As written, with a folder for the bucket, on the stand-in node."""
    (tmp_path / "serve.py").write_text(SERVE)
    (tmp_path / "bucket").mkdir()
    monkeypatch.chdir(tmp_path)
    machine, node = RocmNode(tmp_path, []), RocmNode(tmp_path, [MI300X])
    text = "".join(section("docs/fleet.md", title) for title in ("3", "4", "5", "Record"))
    text = text.replace("s3://fleet/packs", f"file://{tmp_path}/bucket").replace(
        "python ", f"{sys.executable} "
    )
    for variables, arguments in commands(text):
        where = node if arguments[0] == "run" else machine
        where.torchext(*arguments, env={**variables, "XDG_STATE_HOME": tmp_path / "state"})
    assert "scale" in machine.torchext("inspect", "recorded.pack", "--arch", "mi250").stdout
