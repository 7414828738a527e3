"""The TORCHEXT_* variables. Each is read when it is needed, and an empty one counts as unset."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torchext.errors import UsageError

ARCHS = "TORCHEXT_ARCHS"
CACHE_DIR = "TORCHEXT_CACHE_DIR"
CLANG = "TORCHEXT_CLANG"
CODEGEN = "TORCHEXT_CODEGEN"
ENABLE = "TORCHEXT_ENABLE"
FETCH_TIMEOUT = "TORCHEXT_FETCH_TIMEOUT"
HIP_LIBRARY = "TORCHEXT_HIP_LIBRARY"
PACKS = "TORCHEXT_PACKS"
SKIP_TRACING = "TORCHEXT_SKIP_TRACING"
STRICT = "TORCHEXT_STRICT"
VARIABLES = (
    ARCHS,
    CACHE_DIR,
    CLANG,
    CODEGEN,
    ENABLE,
    FETCH_TIMEOUT,
    HIP_LIBRARY,
    PACKS,
    SKIP_TRACING,
    STRICT,
)
TUNE = "_TORCHEXT_TUNE"  # `run --tune` sets it

CODEGENS = ("auto", "clang", "triton")


def text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def flag(variable: str) -> bool:
    return parse_flag(variable, text(variable))


def parse_flag(variable: str, value: str | None) -> bool:
    value = (value or "").strip().lower() or "0"
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise UsageError(f"{variable} is {value!r}, which is neither on nor off", hint="set it to 1 or 0")


def cache_dir() -> Path:
    if chosen := text(CACHE_DIR):
        return Path(os.path.expanduser(chosen)).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("torchext")


def fetch_timeout(default: float = 1800.0) -> float:
    """The seconds that a pack's download may take in all, however steadily it comes."""
    value = text(FETCH_TIMEOUT) or default
    with suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise UsageError(f"{FETCH_TIMEOUT} is {value!r}", hint="set it to a number of seconds, such as 3600")


def packs() -> list[str]:
    return split_packs(text(PACKS))


def split_packs(value: str | None) -> list[str]:
    """Paths and URLs, separated by commas. Paths may be separated by colons too, as in PATH."""
    # The pieces of such a URL must not reach a log as paths.
    if re.search(r"(?:^|[,:\s])(?:https?|s3|oci):/?[^/]*@", value or ""):
        raise UsageError(f"a URL in {PACKS} lacks the two slashes after its scheme")
    found: list[str] = []
    # A password may hold commas.
    for url, path in re.findall(r"\s*(?:([A-Za-z][\w+.-]*://(?:[^/@]*@)?[^,]*)|([^,:]+))", value or ""):
        found += [url.strip() or os.path.expanduser(path.strip())] if (url + path).strip() else []
    return found


def join_packs(packs: Iterable[str | os.PathLike[str]]) -> str:
    """The value of TORCHEXT_PACKS that names `packs` from any working directory."""
    items = []
    for pack in (os.fspath(each) for each in packs):
        is_url = "://" in pack
        item = pack if is_url else os.path.abspath(os.path.expanduser(pack))
        if split_packs(item) != [item]:
            raise UsageError(
                f"{'a URL' if is_url else item} cannot be passed on in {PACKS}",
                evidence=["commas and colons separate the entries of that variable"],
                hint="write the comma as %2C" if is_url else "rename it, or give a link to it",
            )
        items.append(item)
    return ",".join(items)


def codegen(chosen: str | None = None) -> str:
    name = (chosen or text(CODEGEN) or "auto").strip().lower()
    if name not in CODEGENS:
        raise UsageError(f"unknown code generator {name!r}", hint=f"choose one of {', '.join(CODEGENS)}")
    return name
