"""In CI no test goes quiet, however it skips."""

import shutil
from xml.etree import ElementTree

import pytest

from support import tools

MODULE = "import pytest; pytest.importorskip('no_such_package')"
TESTS = """
import unittest, pytest
from support.node import RocmNode, rocm_torch

@pytest.fixture(scope="module")
def tool():
    pytest.skip("needs a tool")

def test_fixture(tool): pass
def test_fixture_again(tool): pass
def test_call(): pytest.skip("needs a tool")
def test_unittest(): raise unittest.SkipTest("needs a tool")

@pytest.mark.skipif(True, reason="needs a tool")
def test_mark(): pass

@pytest.mark.parametrize("case", [])
def test_no_cases(case): pass

@pytest.mark.xfail(reason="needs an AMD GPU")
def test_xfail(): assert False

def test_gpu(): pytest.skip("needs an AMD GPU")

def test_node(tmp_path, monkeypatch):
    monkeypatch.setattr(rocm_torch, "is_possible", lambda: False)
    RocmNode(tmp_path, [])
"""


@pytest.mark.parametrize(
    ("ci", "row", "skipped"),
    [("", "", None), ("true", "", {"test_gpu"}), ("true", "2.13", {"test_gpu", "test_node"})],
    ids=["by hand", "CI", "CI's row of the matrix"],
)
def test_in_ci_a_skip_fails_unless_its_cause_is_listed(tmp_path, ci, row, skipped):
    shutil.copy(tools.TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_each_way.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text(MODULE)
    env = {"CI": ci, "TORCHEXT_TEST_ROW": row, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    flags = ["--continue-on-collection-errors", "--junit-xml=report.xml", f"--basetemp={tmp_path}/temporary"]
    done = tools.python("-m", "pytest", *flags, cwd=tmp_path, env=env)

    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    outcomes = {case.get("name"): case[0] for case in cases}
    failures = [each.text for each in outcomes.values() if each.tag != "skipped"]
    assert (done.returncode, len(outcomes)) == (1 if ci else 0, 10), done.stdout
    assert {name for name, each in outcomes.items() if each.tag == "skipped"} == (skipped or outcomes.keys())
    assert all(text.startswith("CI may not skip this: ") for text in failures)
