"""A node counts the compilers that Python starts, and under strict refuses them."""

import ctypes.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import tools
from torchext import StrictMiss, enable, stats
from torchext.job.compilers import count_compilers
from torchext.job.misses import Reason
from torchext.patching import Patches
from torchext.processes import run_tool

WORDS = ["cc", "-c", "a.c"]
STARTS = {
    "run": lambda: subprocess.run(WORDS),
    "run by posix_spawn": lambda: subprocess.run([shutil.which("cc"), *WORDS[1:]], close_fds=False),
    "shell": lambda: subprocess.run("true && A=1 $TOOL -c 'a.c' 2>&1 | cat", shell=True),
    "system": lambda: os.system("# it's built here\ncd . ; cc -c \\\n a.c"),
    "popen": lambda: os.popen("cc -c a.c").close(),
    "spawn": lambda: os.spawnlp(os.P_WAIT, "cc", *WORDS),
    "posix_spawn": lambda: os.waitpid(os.posix_spawnp("cc", WORDS, os.environ), 0),
    "make": lambda: subprocess.run(["make"]),
    "launched": lambda: subprocess.run(["env", "A=1", "sh", "-c", "make"]),
    "ninja": lambda: subprocess.run(["ninja", "-v"]),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOL", "cc")
    Path("a.c").touch()
    Path("Makefile").write_text("a.o: a.c\n\t@cc -c a.c\n")
    Path("build.ninja").write_text("rule cc\n  command = cc -c $in\nbuild a.o: cc a.c\n")


def counted():
    return stats().graph_misses.get(Reason.COMPILED_ON_THE_NODE, 0)


@pytest.mark.parametrize("how", STARTS)
def test_strict_refuses_a_compiler_before_it_runs_and_otherwise_it_is_counted(how):
    if how == "ninja" and not shutil.which(how):
        pytest.skip("needs ninja")
    with enable(strict=False):
        before = counted()
        with enable(strict=True), pytest.raises(StrictMiss, match=r"(?s)cc would run.*a\.c.*into the image"):
            STARTS[how]()
        assert (Path("a.o").exists(), counted() - before) == (False, 1)
        STARTS[how]()
        assert (Path("a.o").exists(), counted() - before) == (True, 1 if how in ("make", "launched") else 2)


def test_without_strict_no_line_of_a_makefile_runs_twice():
    Path("Makefile").write_text("all:\n\t+echo ran >> log\n")
    with enable(strict=False):
        subprocess.run(["make"], check=True)
    assert Path("log").read_text() == "ran\n"


@pytest.mark.parametrize("start", ["execv", "execvp", "execl"])
def test_strict_refuses_to_become_a_compiler(start):
    with enable(strict=True), pytest.raises(StrictMiss):
        getattr(os, start)("./absent/cc", *(WORDS if start == "execl" else [WORDS]))


def test_questions_finished_builds_and_our_own_tools_pass():
    with enable(strict=True):
        before = counted()
        run_tool(WORDS, b"", "cc")
        subprocess.run(["make"], check=True)
        subprocess.run("cc --version; cc -print-search-dirs; cat a.c", shell=True, check=True)
        assert ctypes.util.find_library("absent") is None
        assert counted() == before


def test_hooks_that_end_in_any_order_leave_nothing_behind():
    stock = os.system, subprocess.Popen._execute_child
    count_compilers(first := Patches(), strict=False)
    count_compilers(second := Patches(), strict=True)
    first.undo()
    with pytest.raises(StrictMiss):
        subprocess.run(WORDS)
    second.undo()
    assert (os.system, subprocess.Popen._execute_child) == stock


def test_a_graph_for_the_cpu_is_refused():
    import torch

    torch.compiler.reset()
    with enable(strict=True), pytest.raises(StrictMiss, match="build that code into the image"):
        torch.compile(lambda x: x + 1)(torch.ones(2))


def test_a_process_that_has_not_imported_triton_is_strict_too():
    program = (
        "import os, sys, torchext._autoload as a; a.autoload()\n"
        "try: os.system('cc -c a.c')\n"
        "except BaseException as error: print(type(error).__name__, 'triton' in sys.modules)"
    )
    done = tools.python("-c", program, env={"TORCHEXT_ENABLE": "1", "TORCHEXT_STRICT": "1"})
    assert done.stdout == "StrictMiss False\n"
