"""torchext inspect PATH: what a pack, a cache or a fat kernel holds. Nothing in it is run."""

import argparse
import fnmatch
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchext import files
from torchext.bundle import MAX_BYTES, Bundle, Slice
from torchext.cli.purpose import purpose_lines
from torchext.cli.result import Result, one_line, size, table
from torchext.compiler.toolchain import find_tool
from torchext.contents.entries import usage
from torchext.contents.purpose import purpose, read_all
from torchext.errors import BundleError, UnsupportedError
from torchext.processes import run_tool
from torchext.store import Cache, Pack, open_tier
from torchext.store.entry import KERNELS
from torchext.targets import parse_archs, targets_of

_BUNDLE_MAGICS = (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
_COLUMNS = {
    "size": "bytes",
    "warps": "warps",
    "VGPRs": "vgprs",
    "AGPRs": "agprs",
    "SGPRs": "sgprs",
    "spills": "spills",
    "LDS": "lds",
    "waves/SIMD": "occupancy",
}


@dataclass
class _Holdings:
    document: dict[str, Any]
    lines: list[str]
    kernels: Iterator[tuple[str, Bundle]] = field(default_factory=lambda: iter(()))
    damaged: list[str] = field(default_factory=list)  # fills as `kernels` is read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a pack or its URL, a cache directory, or a .hipfb file")
    parser.add_argument("--arch", action="append", metavar="LIST", help="show only these targets")
    parser.add_argument(
        "--kernel", metavar="PATTERN", help="list kernels with such a name or key: '*softmax*'"
    )
    parser.add_argument("--asm", action="store_true", help="disassemble each slice")
    parser.add_argument("--extract", metavar="DIR", help="write each slice as DIR/KEY.TARGET.hsaco")


def run(args: argparse.Namespace) -> Result:
    targets = targets_of(parse_archs(args.arch)) if args.arch else None
    disassembler = _disassembler() if args.asm else None
    holdings = _open_bundle(args.path) or _open_tier(open_tier(args.path))
    kernels = []
    for key, bundle in holdings.kernels:
        shown = bundle.only(targets) if targets else bundle
        if _matches(args.kernel, bundle.name, key) and (shown.slices or shown.rejections):
            kernels.append(_describe(key, shown, disassembler, args.extract))
    kernels.sort(key=lambda kernel: (kernel["name"], kernel["key"]))

    profiles = [
        each
        for each in holdings.document.get("profiles", ())
        if each["target"] in (targets or [each["target"]])
    ]
    asks_for_kernels = args.kernel or args.asm or args.extract
    lines = list(holdings.lines)
    if "profiles" in holdings.document and not asks_for_kernels:
        lines += purpose_lines(holdings.document, profiles, kernels)
    if asks_for_kernels or not any(each["graphs"] for each in profiles):
        lines += ["", *_kernel_lines(kernels)]
    else:
        lines += ["", "--kernel '*' lists each kernel's registers, spills and occupancy."]
    lines += (f"damaged: {name}" for name in holdings.damaged)
    if args.extract:
        count = sum(len(kernel["slices"]) for kernel in kernels)
        lines.append(f"wrote {count} code objects to {args.extract}")
    document = {**holdings.document, "kernels": kernels, "damaged": holdings.damaged}
    return Result(document, lines, exit_code=1 if holdings.damaged else 0)


def _matches(pattern: str | None, name: str, key: str) -> bool:
    return pattern is None or fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(key, f"*{pattern}")


def _open_bundle(name: str) -> _Holdings | None:
    path = os.path.expanduser(name)
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        if not file.peek(32).startswith(_BUNDLE_MAGICS) and not path.endswith(".hipfb"):
            return None
        data = file.read(min(os.path.getsize(path), MAX_BYTES + 1))
    try:
        bundle = Bundle.from_bytes(data)
    except BundleError as error:
        raise BundleError(f"{name}: {error.message}", evidence=error.evidence, hint=error.hint) from None
    lines = [
        f"{name}: {'a bundle from another tool' if bundle.foreign else 'a fat kernel'}, {size(len(data))}"
    ]
    kernels = iter([(hashlib.sha256(data).hexdigest(), bundle)])
    return _Holdings({"path": name, "type": "bundle", "bytes": len(data)}, lines, kernels)


def _open_tier(tier: Pack | Cache) -> _Holdings:
    if isinstance(tier, Pack):
        document = {
            "path": tier.name,
            "type": "pack",
            "bytes": tier.size,
            "manifest": tier.manifest.to_json(),
        }
        holdings = _Holdings(document, [f"{tier.name}: a pack, {size(tier.size)}"])
    else:
        holdings = _Holdings({"path": str(tier.path), "type": "cache"}, [f"{tier.path}: a cache"])
    holdings.document["entries"] = {kind: sum(1 for _ in tier.keys(kind)) for kind in tier.kinds()}
    holdings.document |= purpose(tier, holdings.damaged)
    holdings.kernels = _kernels(tier, holdings.damaged)
    return holdings


def _kernels(tier: Pack | Cache, damaged: list[str]) -> Iterator[tuple[str, Bundle]]:
    for key, data in read_all(tier, KERNELS, damaged):
        try:
            yield key, Bundle.from_bytes(data)
        except BundleError:
            damaged.append(f"{KERNELS}/{key}")


def _describe(key: str, bundle: Bundle, disassembler: str | None, extract: str | None) -> dict[str, Any]:
    slices = []
    for number, each in enumerate(bundle.slices):
        described = {
            "target": each.target,
            "producer": each.producer,
            "bytes": len(each.code),
            **usage(each),
        }
        if disassembler:
            described["asm"] = _disassemble(disassembler, each.code)
        if extract:
            described["file"] = str(_extract(Path(os.path.expanduser(extract)), key, number, each))
        slices.append(described)
    signature = [list(argument) for argument in bundle.signature]
    rejections = {target: dict(why) for target, why in bundle.rejections.items()}
    return {
        "name": bundle.name,
        "key": key,
        "signature": signature,
        "slices": slices,
        "rejections": rejections,
    }


def _disassemble(tool: str, code: bytes) -> str:
    output = run_tool([tool, "--disassemble", "-"], code, "llvm-objdump").decode(errors="replace")
    return output.partition(".text:")[2].strip() or output


def _disassembler() -> str:
    if tool := find_tool("llvm-objdump"):
        return tool
    raise UnsupportedError(
        "--asm needs llvm-objdump, and none was found",
        hint="install LLVM or ROCm; or use --extract, and disassemble the files elsewhere",
    )


def _extract(directory: Path, key: str, number: int, each: Slice) -> Path:
    # A bundle chooses its names. Only a plain processor's is fit for a path; others get a number.
    label = each.target if re.fullmatch(r"gfx[0-9a-f]{3,4}", each.target) else str(number)
    path = directory / f"{key}.{label}.hsaco"
    directory.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as file:
        file.write(each.code)
    return path


def _kernel_lines(kernels: list[dict[str, Any]]) -> Iterator[str]:
    if not kernels:
        yield "no kernels"
        return
    slices = [(kernel, each) for kernel in kernels for each in kernel["slices"]]
    rows = [
        (kernel["name"], kernel["key"][-8:], each["target"], each["producer"], *_cells(each))
        for kernel, each in slices
    ]
    yield from table(("kernel", "key ends", "target", "producer", *_COLUMNS), rows, left=4)
    for kernel in kernels:
        for target, why in kernel["rejections"].items():
            reason = " ".join(map(str, why.values()))
            yield one_line(
                f"{kernel['name']} ({kernel['key'][-8:]}) does not compile for {target}: {reason:.200}"
            )
    for kernel, each in slices:
        if "asm" in each:
            yield from (
                "",
                one_line(f"; {kernel['name']} ({kernel['key'][-8:]}) for {each['target']}"),
                each["asm"],
            )


def _cells(each: dict[str, Any]) -> Iterator[object]:
    for name in _COLUMNS.values():
        value = each.get(name)
        yield "-" if value is None else size(value) if name in ("bytes", "lds") else value
