"""What a command hands back, and the pieces that commands draw it with."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

_IN_A_CELL = str.maketrans({"\n": "\\n", "\t": "\\t"})
_NEVER_WRAPPED = 1 << 30


@dataclass(frozen=True)
class Result:
    document: dict[str, Any]  # printed under --json
    lines: Sequence[str] = ()  # printed otherwise, each through `printable`
    exit_code: int = 0


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a name from a pack cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """Text from a pack must not pass for a line of ours."""
    return " ".join(text.split())


def write(stream: TextIO | None, lines: Iterable[str]) -> OSError | None:
    """A stream that is closed or full must not cost the work, so its fault is returned."""
    if stream is not None:
        try:
            for line in lines:  # the locale may be ASCII
                encoding = stream.encoding or "utf-8"
                stream.write(printable(f"{line}\n").encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError as fault:  # Python would meet it again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            return fault
    return None


def say(line: str) -> None:
    write(sys.stderr, [line])


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> list[str]:
    """Aligned lines. The first `left` columns are set to the left, and the others to the right."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Text("\n".join(printable(str(cell)).translate(_IN_A_CELL) for cell in column))
        for column in zip(header, *rows, strict=True)
    ]
    sides = (Column(justify="left" if index < left else "right") for index in range(len(header)))
    grid = Table.grid(*sides, padding=(0, 2))
    grid.add_row(*columns)  # a cell for each value would take seconds for a large pack
    console = Console(file=(drawn := io.StringIO()), width=_NEVER_WRAPPED, height=1, color_system=None)
    console.print(grid)
    return [line.rstrip() for line in drawn.getvalue().splitlines()]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
