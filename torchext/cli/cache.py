"""torchext cache stats|prune|clear"""

import argparse
import re
from typing import Any

from torchext import settings
from torchext.cli.result import Result, size, table
from torchext.errors import PackError, UsageError
from torchext.store import Cache, pruning
from torchext.store.pruning import Usage

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    summaries = {
        "stats": "show what the cache holds",
        "prune": "remove the least recently used entries until the cache is within its limit",
        "clear": "remove every entry",
    }
    for name, summary in summaries.items():
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("directory", nargs="?", metavar="DIR", help=f"default: ${settings.CACHE_DIR}")
    prune = actions.choices["prune"]
    prune.add_argument("--max-size", metavar="SIZE", help="such as 500M or 20G; default: the cache's limit")
    prune.add_argument("--save", action="store_true", help="keep SIZE as this cache's limit")


def run(args: argparse.Namespace) -> Result:
    cache = Cache(args.directory or settings.cache_dir())
    # The cache in use need not exist yet. One that is named and absent is a typing mistake.
    if not cache.path.is_dir() and (args.directory or cache.path.exists()):
        raise UsageError(f"{cache.path} is not a directory")
    if args.action == "stats":
        return _stats(cache)
    if args.action == "clear":
        return _prune(cache, 0)
    max_size = pruning.limit(cache.main) if args.max_size is None else parse_size(args.max_size)
    if args.save:
        if args.max_size is None or max_size == 0:
            raise UsageError(
                "--save needs a --max-size above 0", hint="torchext cache prune --max-size 20G --save"
            )
        try:
            pruning.set_limit(cache.main, max_size)
        except OSError as error:
            raise PackError(f"cannot save the limit in {cache.path}: {error.strerror}") from None
    return _prune(cache, max_size)


def parse_size(text: str) -> int:
    """Units are powers of 1024, with or without the i and the B."""
    match = _SIZE.fullmatch(text.strip())
    # A bare 10, meant as gigabytes, would empty the cache.
    if match is None or (text.strip()[-1] in "0123456789." and float(match[1]) > 0):
        raise UsageError(f"{text!r} is not a size", hint="give a number and a unit, such as 500M or 1.5G")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def _stats(cache: Cache) -> Result:
    usage = sum(map(pruning.measure, cache.directories()), Usage())
    limit = pruning.limit(cache.main)
    overflow = next((str(each.path) for each in cache.directories() if each is not cache.main), None)
    rows = [(kind, usage.entries[kind], size(usage.sizes[kind])) for kind in sorted(usage.sizes)]
    lines = [f"{cache.path}: {_describe(usage)}; the limit is {size(limit)}"]
    if overflow:
        lines.append(f"what could not be written there is in {overflow}, and is counted")
    if rows:
        lines += ["", *table(("kind", "entries", "size"), rows)]
    return Result({"path": str(cache.path), "overflow": overflow, "limit": limit, **_document(usage)}, lines)


def _prune(cache: Cache, max_size: int) -> Result:
    results = [pruning.prune(directory, max_size) for directory in cache.directories()]
    removed = sum((result.removed for result in results), Usage())
    kept = sum((result.kept for result in results), Usage())
    undeletable = sum(result.undeletable for result in results)
    lines = [f"{cache.path}: removed {_describe(removed)}; kept {_describe(kept)}"]
    if undeletable:
        lines.append(f"{undeletable} files could not be removed: they are read-only or another user's")
    document = {"removed": _document(removed), "kept": _document(kept), "undeletable": undeletable}
    return Result({"path": str(cache.path), **document}, lines, exit_code=1 if undeletable else 0)


def _describe(usage: Usage) -> str:
    count = usage.entries.total()
    return f"{count} {'entry' if count == 1 else 'entries'}, {size(usage.sizes.total())}"


def _document(usage: Usage) -> dict[str, Any]:
    kinds = {
        kind: {"entries": usage.entries[kind], "bytes": usage.sizes[kind]} for kind in sorted(usage.sizes)
    }
    return {"entries": usage.entries.total(), "bytes": usage.sizes.total(), "kinds": kinds}
