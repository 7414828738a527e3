"""Taking the GPU's index out of code that torch generated, so that one copy serves every rank.

With another index put back, the code is what Inductor writes for that device, CUDA graphs and
templates included. Torch's own `compile_on_one_rank` covers neither, and follows the current
device instead of the tensors'.
"""

import re
from collections.abc import Iterable
from functools import cache

_MARK = "\0device\0"
# Every way in which FX and Inductor write the index: each of these is followed by it.
_SPELLINGS = (
    r"\bcuda:",
    r"\bdevice\(type='cuda', index=",
    r"\bDeviceProperties\(type='(?:hip|cuda)', index=",
    r"\btorch\.cuda\.(?:_DeviceGuard|set_device)\(",
    r"\bget_raw_stream\(",
    r"\btorch\.cuda\.default_generators\[",
)
# A number given to anything whose name speaks of devices.
_SUSPECT = re.compile(
    r"(?:cuda|device|stream|generator)\w*(?:\(|\[| ?= ?)\d+ ?(?:[,)\]]|$)|\bindex=\d|cuda:\d",
    re.IGNORECASE | re.MULTILINE,
)
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)


@cache
def _spelled(index: int) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(_SPELLINGS)}){index}(?!\\d)")


def without_index(text: str, index: int) -> str:
    return _spelled(index).sub(lambda match: match[1] + _MARK, text)


def with_index(text: str, index: int) -> str:
    return text.replace(_MARK, str(index))


def is_portable(code: str, index: int, quoted: Iterable[str] = ()) -> bool:
    """Whether `without_index` leaves nothing that looks like a device's number, and the user's text alone."""
    if any(_spelled(index).search(_COMMENT.sub("", text)) for text in quoted):
        return False
    return _SUSPECT.search(without_index(_COMMENT.sub("", code), index)) is None
