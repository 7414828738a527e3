"""A command in the sandbox, with no torch, from a process of its own that a test can put restrictions on."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from torchext.processes import Scratch
from torchext.sandbox.access import Access, Refusal
from torchext.sandbox.keeper import Ended
from torchext.sandbox.network import Reached
from torchext.sandbox.sandbox import Sandbox

_directory = tempfile.TemporaryDirectory(prefix="programs-") if __name__ != "__main__" else None


class Done(NamedTuple):
    status: int
    output: str
    messages: list

    @property
    def refused(self):
        """The values of --allow-host that the report would give."""
        reached = {each.allow for each in self.messages if isinstance(each, Reached)}
        return {each.allow for each in self.messages if isinstance(each, Refusal)} - reached


@functools.cache
def static(name):
    """tests/support/NAME.c, as a program that no preloaded library reaches."""
    program = f"{_directory.name}/{name}"
    subprocess.run(["cc", "-static", "-o", program, Path(__file__).with_name(f"{name}.c")], check=True)
    return program


def in_namespaces(flags):
    """A wrapper. With a network of its own, nothing can leave a test whose guard fails."""
    import pytest  # the process that this file starts does without it

    if subprocess.run(["unshare", flags, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return ["unshare", flags, "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]


def confined(*words, allow=(), wrapper=(), env=None, cwd=None, is_gate=False):
    """Raises the sandbox's error, if it has one."""
    environ = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    done = subprocess.run(
        [*wrapper, sys.executable, "-m", __name__],
        input=pickle.dumps(([*map(str, words)], Access.parse(allow), is_gate)),
        env={**environ, "PYTHONPATH": str(Path(__file__).parents[1]), **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        check=True,
        timeout=300,
    )
    messages, output = pickle.loads(done.stdout)
    if not isinstance(messages[-1], Ended):
        raise messages[-1]
    return Done(messages[-1].status, output, messages)


def python(code, *words, **options):
    done = confined(sys.executable, "-c", code, *words, **options)
    assert done.status == 0, (done.output, done.messages)
    return done


if __name__ == "__main__":
    words, access, is_gate = pickle.load(sys.stdin.buffer)
    with closing(Scratch()) as scratch:
        sandbox, messages = Sandbox(scratch, access, tells_of_compilers=is_gate), []
        with sandbox.start(words, os.environ, sandbox.root / "run") as (keeper, printed):
            while not (messages and isinstance(messages[-1], Ended | BaseException | str)):
                messages.append(keeper.recv()[1])
            keeper.close()
            output = printed.read().decode()
    pickle.dump((messages, output), sys.stdout.buffer)
