"""The JSON file in which a node states its exact profile, for `--arch` on the build machine."""

import json
import os
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torchext.errors import UsageError, did_you_mean
from torchext.targets.installed import Software
from torchext.targets.processors import TargetId, target_like
from torchext.targets.profiles import Profile

_FORMAT = 1
_MAX_BYTES = 64 * 1024
_FIELDS = [field.name for field in fields(Profile) if field.name != "software"]
_NUMBERS = [name for name in _FIELDS if name not in ("name", "target")]


def write_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    document = {"format": _FORMAT, **asdict(profile)}
    document["builds"] = document.pop("software")
    try:
        Path(path).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the profile to {path}", evidence=[str(error)]) from None


def read_profile(path: str | os.PathLike[str]) -> Profile:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        # Given bytes, json detects UTF-8 and UTF-16 and skips a byte-order mark.
        return _from_document(json.loads(data, object_pairs_hook=_folded))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a readable profile file",
            evidence=[str(error)],
            hint="write one on a node with: torchext doctor --write-profile FILE",
        ) from None


def _folded(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if (key := key.strip().lower()) in document:
            raise ValueError(f"{key!r} is given twice")
        document[key] = value.strip() if isinstance(value, str) else value
    return document


def _check_keys(document: Any, what: str, known: list[str]) -> None:
    if not isinstance(document, dict):
        raise ValueError(f"{what} is not a JSON object")
    for key in document:
        if key not in known:
            raise ValueError(f"unknown key {key!r}\n{did_you_mean(key, known) or ''}")


def _number(value: Any) -> int:
    """304, 304.0 and "304" alike; 0 for anything else."""
    match = re.fullmatch(r"([0-9]{1,10})(\.0*)?", str(value))
    return int(match[1]) if match else 0


def _from_document(document: Any) -> Profile:
    if isinstance(document, dict) and _number(document.get("format", _FORMAT)) != _FORMAT:
        raise ValueError(f"its format is {document['format']!r}, and this torchext reads format {_FORMAT}")
    _check_keys(document, "it", ["format", *_FIELDS, "builds"])
    builds = document.get("builds", {})
    _check_keys(builds, "'builds'", [field.name for field in fields(Software)])
    if lacking := [key for key in ("name", "target", *_NUMBERS) if key not in document]:
        raise ValueError(f"it lacks {', '.join(lacking)}")
    numbers = {key: _number(document[key]) for key in _NUMBERS}
    for key, number in numbers.items():
        if not 0 < number < 2**31:
            raise ValueError(f"{key} is {document[key]!r}, not a positive whole number")
    name, target = str(document["name"] or "").lower(), TargetId.parse(str(document["target"])).processor
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
        raise ValueError(f"the name {name!r} is not up to 64 letters, digits, dots and dashes")
    if not re.fullmatch(r"gfx\d{2,3}[0-9a-f]", target):
        raise ValueError(f"the target {target!r} is not an AMD processor, such as gfx942")
    if numbers["wave_size"] != (wave_size := target_like(target).wave_size):
        raise ValueError(f"wave_size is {document['wave_size']}, and {target} has {wave_size}")
    return Profile(name, target, software=Software.from_json(builds), **numbers)
