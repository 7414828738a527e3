"""What every tier agrees on: kinds, keys, checksums and counters."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

KERNELS, RECIPES, HELPERS, FORECASTS = PLAIN_KINDS = "kernels", "recipes", "helpers", "forecasts"
# A kind of these names a target too.
FORMS = "binaries", "frames", "graphs", "hints", "modules", "tuning"
BINARIES, FRAMES, GRAPHS, HINTS, MODULES, TUNING = FORMS
ANY = "any"  # in place of a target, for a module that is the same on all
MAX_ENTRY_BYTES = 256 << 20

_KIND = re.compile(rf"{'|'.join(PLAIN_KINDS)}|(?:{'|'.join(FORMS)})/[a-z0-9][a-z0-9_-]{{0,31}}")
_KEY = re.compile(r"[0-9a-f]{64}")
_SUFFIXES = {KERNELS: ".hipfb", RECIPES: ".json"}


@functools.lru_cache(maxsize=256)
def is_kind(text: str) -> bool:
    return _KIND.fullmatch(text) is not None


def is_key(text: str) -> bool:
    return _KEY.fullmatch(text) is not None


def check_kind(kind: str) -> None:
    if not is_kind(kind):
        raise ValueError(f"not a kind of entry: {kind!r:.80}")


def check_name(kind: str, key: str) -> None:
    """Kinds and keys become paths, so nothing else may pass for one."""
    check_kind(kind)
    if not is_key(key):
        raise ValueError(f"a key is 64 lower-case hex digits, not {key!r}")


def suffix(kind: str) -> str:
    return _SUFFIXES.get(kind, ".bin")


def kind_for(form: str, target: str) -> str:
    return f"{form}/{target}"


def form_of(kind: str) -> str:
    """The kind without its target."""
    return kind.partition("/")[0]


def target_of(kind: str) -> str | None:
    """None if the kind serves all."""
    return target if (target := kind.partition("/")[2]) not in ("", ANY) else None


def with_head(head: Mapping[str, Any], body: bytes) -> bytes:
    """A graph's or a frame's entry: one line of JSON that is safe to read, and then what is not."""
    return json.dumps(head, sort_keys=True).encode() + b"\n" + body


def split_head(data: bytes) -> tuple[dict[str, Any], bytes]:
    """The head is empty if there is none."""
    line, _, body = data.partition(b"\n")
    with suppress(ValueError, RecursionError):
        if isinstance(head := json.loads(line), dict):
            return head, body
    return {}, body


def key_field(data: bytes, name: str) -> Any:
    """Of the key in an entry's head, or None."""
    key = split_head(data)[0].get("key")
    return key.get(name) if isinstance(key, dict) else None


def is_retired(kind: str, data: bytes) -> bool:
    """A frame of edition 2, the first that frames had. No node uses it, and it may hold a secret."""
    return form_of(kind) == FRAMES and key_field(data, "edition") == 2


def checksum(kind: str, key: str, data: bytes) -> bytes:
    """Covers the name too, so that a sound entry under another's name is damage."""
    digest = hashlib.sha256(f"{kind}\0{key}\0".encode())
    digest.update(data)
    return digest.digest()
