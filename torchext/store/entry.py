"""What every tier agrees on: kinds, keys, checksums and counters."""

from __future__ import annotations

import functools
import hashlib
import json
import re

KERNELS = "kernels"
RECIPES = "recipes"
MAX_ENTRY_BYTES = 256 << 20

_KIND = re.compile(
    r"kernels|recipes|helpers|forecasts|(?:frames|graphs|hints|tuning)/[a-z0-9][a-z0-9_-]{0,31}"
)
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


def target_of(kind: str) -> str | None:
    """The target that a kind of frames, graphs, hints or tuning belongs to."""
    return kind.partition("/")[2] or None


def is_retired(kind: str, data: bytes) -> bool:
    """A frame of edition 2, the first that frames had. No node uses it, and it may hold a secret."""
    try:
        return kind.startswith("frames/") and json.loads(data.partition(b"\n")[0])["key"]["edition"] == 2
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def checksum(kind: str, key: str, data: bytes) -> bytes:
    """Covers the name too, so that a sound entry under another's name is damage."""
    digest = hashlib.sha256(f"{kind}\0{key}\0".encode())
    digest.update(data)
    return digest.digest()
