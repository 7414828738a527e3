"""The manual's commands, run where this machine can and parsed where it cannot."""

import ast
import json
import re
import shlex
import sys

import pytest

from support import tools
from support.fake_hip import MI300X, FakeNode
from torchext.cli.main import build_parser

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
        assert build_parser(arguments[0]).parse_args(arguments).command_name == arguments[0]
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
from support import fake_hip
from support.kernels import scale

fake_hip.activate()
scale[(1,)](torch.zeros(64), 64, BLOCK=64)
"""


@pytest.mark.slow
def test_a_fleet_goes_from_build_to_roll_out(tmp_path, monkeypatch):
    """With a tiny model of the same family, a folder for the bucket, and a node that only records."""
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": 1,
        "n_embd": 64,
        "n_head": 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "serve.py").write_text(SERVE)
    (tmp_path / "bucket").mkdir()
    monkeypatch.chdir(tmp_path)
    node = FakeNode(tmp_path, [MI300X])
    stand_ins = {
        "hf:distilbert/distilgpt2": f"hf:{tmp_path}",
        "s3://fleet/packs": f"file://{tmp_path}/bucket",
    }
    stand_ins |= {"/packs/model.pack": "model.pack", "python serve.py": f"{sys.executable} serve.py"}
    text = "".join(section("docs/fleet.md", title) for title in ("3", "4", "5", "Record")).replace(
        " --strict --", " --"
    )
    for written, ours in stand_ins.items():
        text = text.replace(written, ours)
    for variables, arguments in commands(text):
        on_node = node.environ if arguments[0] == "run" else {}
        done = tools.torchext(
            *arguments, env={**on_node, **variables, "XDG_STATE_HOME": str(tmp_path / "state")}
        )
        assert done.returncode == 0, (arguments, done.stderr)
    assert "scale" in tools.torchext("inspect", "recorded.pack", "--arch", "mi250").stdout
