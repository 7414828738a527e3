"""Whether a program that is about to start would compile. The gate's keeper and a node both ask here.

A compiler may have any name, so its words decide: native source or objects, and a flag that asks for code.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from torchext.redaction import WITHHELD, is_shell, redact_value

_SOURCE = re.compile(
    r"[^-].*\.(c|cc|cp|cpp|cxx|c\+\+|C|i|ii|hipi?|cui?|cl|[sS]|ll|bc|ptx|mlir|[fF](90)?|rs|zig)"
)
_OBJECT = re.compile(r"[^-].*\.(o|cubin|hsaco)")
_LANGUAGE = re.compile(r"-x ?(c|c\+\+|hip|cu|cuda|cl|ir|assembler|cpp)(-[\w-]+)?")
_ASKS_FOR_CODE = re.compile(
    r"-[cS]|-o.*|--output(-file)?(=.*)?|--?(shared|compile|genco|cubin|ptx|fatbin)|-cc1(as)?|-O[0-3sz]|-fPIC"
    r"|--?(std|offload-arch|emit)[=-].*"
)
_ASKS_FOR_NONE = re.compile(
    r"--version|--help|-###|-E|-MM?|-fsyntax-only|--?print-.*|-dump(\w*version|machine)"
)
# These need no flag to make code of a source.
_COMPILER = re.compile(
    r"([\w.+-]+-)?(c\+\+|cc|g\+\+|gcc|(amd)?clang(\+\+)?|hipcc|nvcc|tcc|gfortran|rustc|cc1(plus)?|llc|as|ptxas)"
    r"(-[\d.]+)?"
)
# These give the same flags other meanings. What they start is judged in its turn.
_NO_COMPILER = re.compile(
    r"(python|pypy)[\d.]*|torchrun|torchext|[ef]?grep|rg|wc|head|tail|cut|sort|uniq|od|cmp|diff|patch|ls|stat"
    r"|du|find|touch|install|cp|mv|rm|ln|cat|echo|printf|test|\[|sed|[gm]?awk|tar|(un)?zip|g(un)?zip|xz|zstd"
    r"|curl|wget|rsync|scp|git|\w+sum|(llvm-)?(objdump|objcopy|readelf|nm|strip|ar)|hipify.*|clang-format.*"
)
_SHOWN = 3
IN_A_MODULES_BUILD = "_TORCHEXT_READS"  # a variable of tools whose miss is counted: see csrc/modules


class Compile(NamedTuple):
    """It holds names of files only, and none that may be a secret."""

    tool: str
    inputs: str


def compile_in(program: str, words: Sequence[str], find: Callable[[str], Path]) -> Compile | None:
    """`words` follow the program's name. `find` gives the file that the program would open by a name."""
    names = [os.path.basename(program), os.path.basename(os.path.realpath(find(program)))]
    if not _any(_COMPILER, names):  # a launcher, such as env or ccache, has the program before its flags
        names += map(os.path.basename, takewhile(lambda word: not _ASKS_FOR_CODE.fullmatch(word), words))
    known = next((name for name in names if _any(_COMPILER, [name]) or _any(_NO_COMPILER, [name])), "")
    if _NO_COMPILER.fullmatch(known) or script_in(program, words) is not None:
        return None
    words = [*_with_response_files(words, find)]
    if _any(_ASKS_FOR_NONE, words) or not (_any(_COMPILER, names[:2]) or _any(_ASKS_FOR_CODE, words)):
        return None
    pairs = [*pairwise(["", *words])]
    files = [word for flag, word in pairs if flag != "-o" and (known or os.path.exists(find(word)))]
    inputs = [*filter(_SOURCE.fullmatch, files)]
    if not inputs and not {"-t", os.devnull} & {*words}:  # with those, ctypes only looks for a library
        is_piped = _any(_LANGUAGE, [*words, *map(" ".join, pairs)])
        inputs = [*filter(_OBJECT.fullmatch, files)] or (["stdin"] if is_piped else [])
    shown = [*dict.fromkeys(map(_shown, inputs))]
    listed = ", ".join(shown[:_SHOWN]) + (" and more" if shown[_SHOWN:] else "")
    return Compile(_shown(names[0] if known in names[:2] else known or names[0]), listed) if inputs else None


def script_in(program: str, words: Sequence[str]) -> str | None:
    """The commands that a shell is given with -c."""
    if is_shell(program):
        for flag, following in pairwise(words):
            if re.fullmatch(r"-[a-z]*c[a-z]*", flag):
                return following
            if not re.fullmatch(r"[-+].*|pipefail|errexit|nounset", flag):  # a script's file
                break
    return None


def _any(pattern: re.Pattern[str], words: Sequence[str]) -> bool:
    return any(map(pattern.fullmatch, words))


def _with_response_files(words: Sequence[str], find: Callable[[str], Path], depth: int = 4) -> Iterator[str]:
    for word in words:
        more = None
        with suppress(OSError, ValueError):
            if depth and word.startswith("@") and (file := find(word[1:])).is_file():
                with file.open(errors="replace") as text:
                    more = shlex.split(text.read(1 << 20))
        yield from [word] if more is None else _with_response_files(more, find, depth - 1)


def _shown(path: str) -> str:
    name = os.path.basename(path)
    return name if redact_value("", name) == name else WITHHELD + os.path.splitext(name)[1]
