"""The manual's commands, run where this machine can and parsed where it cannot."""

import ast
import os
import re
import shlex
import shutil
import sys

import pytest
import yaml

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode
from support.remotes import only_loopback as only_loopback
from support.remotes import registry
from torchext.cli.main import parse

ROOT = tools.TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted(ROOT.glob("docs/*.md"))]
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def _yaml_commands(node):
    """A CI step's `run`, or a container's `command`."""
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        if name in ("run", "command"):
            yield value if isinstance(value, str) else shlex.join(value)
        elif isinstance(value, dict | list):
            yield from _yaml_commands(value)


def commands(text):
    """The arguments of each torchext command in a block, with the variables that precede it."""
    in_yaml = [line for block in blocks(text, "yaml") for line in _yaml_commands(yaml.safe_load(block))]
    typed = re.findall(r"^\$ (.*)", "".join(blocks(text, "console")), re.MULTILINE)
    for block in [*blocks(text, "sh"), *in_yaml, *typed]:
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
    (tmp_path / "example.py").write_text(blocks(section("docs/kernels.md", "One kernel"), "python")[0])
    assert tools.python("example.py", cwd=tmp_path).returncode == 0
    assert "gfx942" in tools.torchext("inspect", tmp_path / "double.hipfb").stdout


@pytest.mark.slow
def test_a_fleet_goes_from_build_to_roll_out(tmp_path, monkeypatch):
    """As written, but for the registry's address. Each `run` is on a new stand-in node."""
    shutil.copy(ROOT / "examples/mlp.py", tmp_path / "train.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TORCHEXT_CODEGEN", "triton")
    machine, strict = RocmNode(tmp_path, []), []
    text = "".join(section("docs/fleet.md", title) for title in ("3", "4", "5", "Upgrade", "Record"))
    with registry(tmp_path) as address:
        for variables, arguments in commands(text.replace("registry.example.com", address)):
            where = RocmNode(tmp_path, [MI300X]) if arguments[0] == "run" else machine
            done = where.torchext(*arguments, env=variables, check="diff" not in arguments)
            if "diff" in arguments:  # the tuning is not in the new pack
                assert (done.returncode, "tuning for gfx942" in done.stdout) == (1, True), done.stdout
            if "--strict" in arguments:
                strict.append((done.stderr.splitlines()[-1], len(where.loads()), len(where.launches())))
    [(counts, kernels, launches)] = strict
    assert counts == f"torchext: kernels: {kernels} hit, 0 missed, 0 built; graphs: 1 hit, 0 missed"
    assert launches == 5 * kernels > 0  # each once a step, so none was timed
    assert "gfx90a" in machine.torchext("inspect", "recorded.pack", "--kernel", "*gelu*").stdout
