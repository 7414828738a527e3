"""Each compiler that this process's Python starts is a miss, which `strict` raises before the compiler runs.

These are patches, since an audit hook cannot be removed, and would slow every call of `id`.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

from torchext.errors import StrictMiss
from torchext.job.misses import Miss, Reason
from torchext.patching import Patches
from torchext.sandbox.programs import IN_A_MODULES_BUILD, Compile, compile_in, script_in

# They build a kernel whose miss is counted already, or Triton's C helper.
_OURS = ("torchext.processes.tools", "torchext.hooks.triton_patches")
_DRY_RUNS = {"ninja": ("-n", "-v"), "make": ("-n",), "gmake": ("-n",)}
_BEFORE_A_COMMAND = re.compile(r"\w+=.*|if|then|else|do|exec|command|time|!|\{|\[\d+/\d+\]", re.DOTALL)
_LAUNCHERS = ("env", "nice", "nohup", "timeout", "stdbuf", "taskset", "numactl")
_OF_A_LAUNCHER = re.compile(r"-.*|\w+=.*|\d\S*", re.DOTALL)
_SECONDS_FOR_A_DRY_RUN = 60

_installed = Patches()
_strictness: dict[object, bool] = {}  # the last one holds
_thread = threading.local()


def miss_of(found: Compile) -> Miss:
    detail = f"it compiles {found.inputs}; a pack holds only what the builders that torchext knows make"
    return Miss("graph", f"that runs {found.tool}", Reason.COMPILED_ON_THE_NODE, detail)


def count_compilers(patches: Patches, strict: bool) -> None:
    """Until `patches` are undone."""

    def stop() -> None:
        del _strictness[token]
        if not _strictness:
            _installed.undo()

    if not _strictness:
        _installed.wrap(subprocess.Popen, "_execute_child", functools.partial(_checking, _of_popen))
        for name in _STARTERS.keys() & vars(os).keys():
            _installed.wrap(os, name, functools.partial(_checking, _STARTERS[name]))
    _strictness[token := object()] = strict
    patches.on_undo(stop)


def _of_popen(_: Any, args: Any, executable: Any, *more: Any) -> Iterator[Compile]:
    directory, environ, shell = more[3], more[4], more[7]
    words = [args] if isinstance(args, str | bytes | os.PathLike) else args
    if not isinstance(words, Sequence):  # reading it might use it up
        return iter(())
    words = ["/bin/sh", "-c", *words] if shell else words
    return _compiles(executable or words[0], words, environ, directory)


def _of_exec(path: Any, argv: Any, env: Any = None, **_: Any) -> Iterator[Compile]:
    return _compiles(f"/proc/self/fd/{path}" if isinstance(path, int) else path, argv, env)


_STARTERS: dict[str, Callable[..., Iterator[Compile]]] = {
    "system": lambda command: _compiles("/bin/sh", ["sh", "-c", command]),
    "_spawnvef": lambda mode, path, argv, env, function: _compiles(path, argv, env),
    **dict.fromkeys(("execv", "execve", "_execvpe", "posix_spawn", "posix_spawnp"), _of_exec),
}


def _checking(started: Callable[..., Iterator[Compile]], original: Any) -> Any:
    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        # One of these may call another.
        if getattr(_thread, "is_starting", False) or not _strictness or IN_A_MODULES_BUILD in os.environ:
            return original(*args, **kwargs)
        _thread.is_starting = True
        try:
            found: list[Compile] = []
            with suppress(TypeError, ValueError, IndexError, OSError):  # the original says what is wrong
                found += started(*args, **kwargs)
            if found and not any(
                frame.f_globals.get("__name__") in _OURS for frame, _ in traceback.walk_stack(None)
            ):
                _count(found)
            return original(*args, **kwargs)
        finally:
            _thread.is_starting = False

    return start


def _is_strict() -> bool:
    return [False, *_strictness.values()][-1]


def _count(found: list[Compile]) -> None:
    for each in found:
        (miss := miss_of(each)).count()
        if _is_strict():
            raise StrictMiss(
                f"{each.tool} would run: {miss.reason}", evidence=[miss.detail], hint=miss.cure()
            )


def _compiles(program: Any, argv: Any, environ: Any = None, directory: Any = None) -> Iterator[Compile]:
    program, words = os.fsdecode(program), [*map(os.fsdecode, argv)][1:]
    environ = {os.fsdecode(name): os.fsdecode(value) for name, value in (environ or os.environ).items()}
    directory = os.fsdecode(directory or ".")
    program = program if "/" in program else shutil.which(program, path=environ.get("PATH")) or program
    if (script := script_in(program, words)) is not None:
        yield from _in_script(script, environ, directory)
    elif flags := _DRY_RUNS.get(os.path.basename(program)):
        # A dry run of make still runs its `+` lines and `$(shell)`, so only strict asks for one.
        may_ask = _is_strict() or program.endswith("ninja")
        if may_ask and not {"-n", "-t", "-q", "--version", "--help", "--dry-run"} & {*words}:
            yield from _in_script(
                _planned([program, *flags, *words], environ, directory), environ, directory, False
            )
    elif found := compile_in(program, words, Path(directory).joinpath):
        yield found
    elif os.path.basename(program) in _LAUNCHERS:
        launched = [*dropwhile(_OF_A_LAUNCHER.fullmatch, words)]
        yield from _compiles(launched[0], launched, environ, directory) if launched else ()


def _planned(command: list[str], environ: Mapping[str, str], directory: str) -> str:
    """What a build tool would run, since it does so out of Python's sight. That may be nothing."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            command,
            env=environ,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS_FOR_A_DRY_RUN,
        ).stdout
    return ""


def _in_script(
    script: str, environ: Mapping[str, str], directory: str, plans: bool = True
) -> Iterator[Compile]:
    """`plans` is off within a dry run, which has covered the build tools that it names."""
    script = re.sub(r"\$\{?(\w+)\}?", lambda name: environ.get(name[1], name[0]), script)
    for words in _commands(script):
        if words[0] == "cd":
            directory = os.path.join(directory, os.path.expanduser(words[-1]))
        elif plans or os.path.basename(words[0]) not in _DRY_RUNS:
            yield from _compiles(words[0], words, environ, directory)


def _commands(script: str) -> Iterator[list[str]]:
    lines = (line for line in script.replace("\\\n", " ").splitlines() if not line.lstrip().startswith("#"))
    lexer = shlex.shlex("\n".join([*lines, ""]), posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words: list[str] = []
    with suppress(ValueError):  # a quote that is left open
        for word in lexer:
            if word and not word.strip("();|&\n"):
                yield from [words] if words else []
                words = []
            elif words or not _BEFORE_A_COMMAND.fullmatch(word):
                words.append(word)
