"""What counts as a compile, and that the gate's keeper hears of one however it is started."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support.sandbox import confined, static
from torchext.sandbox.programs import Compile, compile_in
from torchext.sandbox.starts import Unseen

KEY = "hf_Zq8XvT2kLm9RwB4nYc7PdJ3sGf6HaE1u"


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.c", "a.cpp", "a.cu", "a.o", "b.o", "c.o", "d.o"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("line", "tool", "inputs"),
    [
        ("gcc a.c", "gcc", "a.c"),
        ("/opt/rocm/bin/hipcc -O3 -shared --offload-arch=gfx942 /tmp/x/a.hip -o a.so", "hipcc", "a.hip"),
        ("tool -c a.cpp", "tool", "a.cpp"),
        ("tool -oa.so a.cu", "tool", "a.cu"),
        ("tool -x hip - -o a.so", "tool", "stdin"),
        ("tool -shared a.o b.o c.o d.o -o a.so", "tool", "a.o, b.o, c.o and more"),
        ("ccache g++ -MMD -MF a.d -c a.cc", "g++", "a.cc"),
        ("env -i A=1 clang-22 -c a.c", "clang-22", "a.c"),
        ("ptxas a.ptx", "ptxas", "a.ptx"),
        ("sh wrapper.sh -c a.c", "sh", "a.c"),
        (f"cc -DKEY={KEY} -c /{KEY}/a.c {KEY}.c", "cc", "a.c, ***.c"),
    ],
)
def test_a_compile_is_known_by_what_is_asked(line, tool, inputs):
    program, *words = shlex.split(line)
    assert compile_in(program, words, Path) == (tool, inputs)


@pytest.mark.parametrize(
    "line",
    [
        "hipcc --version",
        "gcc -v",
        "gcc -print-file-name=libm.so",
        "gcc -E -dM -x c /dev/null",
        "gcc -Wl,-t -o /tmp/probe -lm",
        "ld -t -o /dev/null -lm",
        "ninja --version",
        "cat a.c",
        "wc -c a.c",
        "timeout 5 grep -o main a.c",
        "curl -o a.c localhost",
        "tool a.c",
        "./train.sh -c config.yaml -o out",
        "env python3 train.py --data a.c -o out",
        "ping -c 1 example.rs",
        "timeout 5 sh -c 'cat a.c'",
        "bash -c 'echo cc -c a.c'",
    ],
)
def test_a_question_or_another_use_of_a_source_is_no_compile(line):
    program, *words = shlex.split(line)
    assert compile_in(program, words, Path) is None


ROUTES = r"""
for name in plain bare renamed listed wrapped made spawned descriptor static; do
    echo 'int main(void) { return 0; }' > $name.c
done
cc --version; cc -print-search-dirs; make --version; cat plain.c
cc plain.c -o plain
env -i PATH=/nowhere:/usr/bin:/bin cc -pipe -c bare.c || true  # it cannot write, since it has left the layer
ln -s "$(command -v cc)" tool; ./tool renamed.c
echo '-c listed.c' > flags; cc @flags
printf '#!/bin/sh\nexec cc -c "$1.c"\n' > wrapper; chmod +x wrapper; ./wrapper wrapped
printf 'all:\n\tcc -c made.c\n' > Makefile; make
"$1" -S -c "
import ctypes.util, os, shutil
ctypes.util.find_library('absent'), ctypes.util._findLib_gcc('m'), ctypes.util._findLib_ld('m')
os.waitpid(os.posix_spawnp('cc', ['cc', '-c', 'spawned.c'], os.environ), 0)
os.execve(os.open(shutil.which('cc'), os.O_RDONLY), [shutil.which('cc'), '-c', 'descriptor.c'], os.environ)"
"$2" cc -c static.c
"""


def test_the_keeper_tells_once_of_each_compile_by_any_route(tmp_path):
    done = confined(
        "sh", "-ec", ROUTES, "sh", sys.executable, static("container"), cwd=tmp_path, is_gate=True
    )
    assert done.status == 0, done.output
    routes = "plain bare renamed listed wrapped made spawned descriptor static"
    assert [each.inputs for each in done.messages if isinstance(each, Compile)] == [
        f"{name}.c" for name in routes.split()
    ]


@pytest.mark.parametrize(
    ("is_gate", "is_old", "expected"), [(True, False, [Compile]), (False, False, []), (True, True, [Unseen])]
)
def test_only_the_gate_listens_and_it_says_when_it_cannot(tmp_path, is_gate, is_old, expected):
    wrapper = [static("container"), "--old"] if is_old else []
    done = confined(
        shutil.which("cc"), "-c", "a.c", allow="all", wrapper=wrapper, cwd=tmp_path, is_gate=is_gate
    )
    assert done.status == 0
    assert [type(each) for each in done.messages if isinstance(each, Compile | Unseen)] == expected
