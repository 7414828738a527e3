"""torchext doctor: the toolchain, the GPUs and the settings, as a report that can be pasted into a bug."""

import argparse
import platform
import textwrap
import warnings
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from torchext import __version__, needs
from torchext.cli.display import show_progress
from torchext.cli.result import Result, size, table
from torchext.compiler.toolchain import find_clangs
from torchext.doctor.facts import Node, find_codegen, find_lacking, find_node, find_notes, find_settings
from torchext.doctor.selftest import check_devices
from torchext.errors import TorchextError, UnsupportedError, UsageError
from torchext.files import is_taken
from torchext.loader.hip import Device
from torchext.store.outputs import check_same_kind
from torchext.targets import read_profile, write_profile
from torchext.targets.installed import local_software


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run", action="store_true", help="build and launch kernels on each GPU, and compare them with eager"
    )
    parser.add_argument(
        "--write-profile",
        metavar="FILE",
        help="write this node's exact profile, for --arch on a build machine",
    )


def run(args: argparse.Namespace) -> Result:
    node = find_node()
    if args.write_profile is not None:
        _require_gpu(node, "take a profile from")
    if args.run:
        _require_gpu(node, "test")
    parts = [_software(), _needs(), _toolchain(), _gpus(node), _settings(), _notes(node)]
    if args.write_profile is not None:
        parts.append(_write_profile(node, args.write_profile))
    if args.run and not any(part.exit_code for part in parts):
        parts.append(_self_test(node))
    exit_code = min((part.exit_code for part in parts if part.exit_code), default=0)
    return Result(
        {"ok": not exit_code, **{key: value for part in parts for key, value in part.document.items()}},
        [line for part in parts if part.lines for line in ("", *part.lines)][1:],
        exit_code,
    )


def _require_gpu(node: Node, purpose: str) -> None:
    if node.devices:
        return
    if node.error:
        evidence = [node.error.message, *node.error.evidence]
    else:
        evidence = [f"HIP finds no device ({node.runtime.path if node.runtime else ''})"]
    raise UnsupportedError(
        f"there is no AMD GPU to {purpose}",
        evidence=evidence,
        hint="run this on a node; in a container, pass it /dev/kfd and /dev/dri",
    )


def _indented(text: object, depth: int = 1) -> list[str]:
    return textwrap.indent(str(text), "  " * depth).splitlines()


def _software() -> Result:
    software = local_software()
    found = {"torchext": __version__, **software.to_json(), "system": platform.platform()}
    absent = {"hip": "not a ROCm build of torch"}
    first, *rows = ((name, value or absent.get(name, "not installed")) for name, value in found.items())
    return Result({"builds": found}, table(first, rows, left=2))


def _needs() -> Result:
    lacking, count = find_lacking(), len(needs.FEATURES)
    lines = [f"  {needs.FEATURES[name].without}: {why}" for name, why in lacking.items()]
    return Result(
        {"lacking": lacking}, [f"features: {count - len(lacking)} of {count} are available", *lines]
    )


def _toolchain() -> Result:
    codegen = find_codegen()
    failed = isinstance(codegen, TorchextError)
    lines = (
        ["code generator: none", *_indented(f"error: {codegen}")]
        if failed
        else [f"code generator: {codegen}"]
    )
    candidates: list[dict[str, Any]] = []
    for found in find_clangs():
        tools = (
            asdict(found.toolchain)
            if found.toolchain
            else {"clang": found.clang, "bundler": None, "version": None}
        )
        candidates.append({**tools, "rejected": found.reason or None})
        verdict = (
            f"{tools['version']}, with {tools['bundler']}" if found.toolchain else f"rejected: {found.reason}"
        )
        lines += _indented(f"{found.clang}: {verdict}")
    if not candidates:
        lines.append("  no clang was found")
    if isinstance(codegen, TorchextError):
        document = {"producer": None, "error": codegen.to_json(), "candidates": candidates}
        return Result({"toolchain": document}, lines, codegen.exit_code)
    return Result({"toolchain": {"producer": codegen, "error": None, "candidates": candidates}}, lines)


def _gpus(node: Node) -> Result:
    runtime = node.runtime
    lines = [
        f"HIP runtime: {runtime.version or 'unknown version'}, {runtime.path}"
        if runtime
        else "HIP runtime: none"
    ]
    if node.error:
        lines += _indented("\n".join([node.error.message, *node.error.evidence]))
    rows = [
        (gpu.index, gpu.name, gpu.target_id, gpu.profile.name, gpu.profile.compute_units, size(gpu.memory))
        for gpu in node.devices
    ]
    header = ("GPU", "name", "target ID", "profile", "compute units", "memory")
    lines += _indented("\n".join(table(header, rows, left=4)) if rows else "no AMD GPU; building needs none")
    gpus = [asdict(gpu) for gpu in node.devices]
    for gpu in gpus:
        del gpu["profile"]["software"]
    error = node.error.to_json() if node.error else None
    return Result(
        {"hip": {"runtime": asdict(runtime) if runtime else None, "error": error, "gpus": gpus}}, lines
    )


def _settings() -> Result:
    found = find_settings()
    lines = table(
        ("setting", "origin", "value"), [(item.name, item.origin, item.value) for item in found], left=3
    )
    errors = [item.error for item in found if item.error]
    document = {
        item.name: {
            "value": item.value,
            "origin": item.origin,
            "error": item.error.to_json() if item.error else None,
        }
        for item in found
    }
    exit_code = max((error.exit_code for error in errors), default=0)
    return Result({"settings": document}, [*lines, *(f"error: {error}" for error in errors)], exit_code)


def _notes(node: Node) -> Result:
    notes = find_notes(node)
    return Result({"notes": notes}, [f"note: {note}" for note in notes])


def _write_profile(node: Node, path: str) -> Result:
    profile = node.devices[0].profile
    if any(device.profile != profile for device in node.devices):
        raise UsageError(
            "this node's GPUs have different profiles, and a file holds one",
            evidence=[f"GPU {device.index}: {device.profile.name}" for device in node.devices],
            hint="choose a GPU for each file: HIP_VISIBLE_DEVICES=0 torchext doctor --write-profile FILE",
        )
    check_same_kind(path, "a profile file", read_profile)
    old, profile = is_taken(path) and read_profile(path), replace(profile, software=local_software())
    write_profile(profile, path)
    if old and asdict(old) != asdict(profile):
        warnings.warn(f"{path} held another profile, of {old.name}, and is replaced", stacklevel=1)
    return Result({"profile_file": path}, [f"wrote {profile.name} to {path}; build with --arch {path}"])


def _self_test(node: Node) -> Result:
    with show_progress() as progress:
        progress.update("testing each GPU", 0)
        results = check_devices(node.devices)
    lines, document = ["self-test"], []
    for device, checks in zip(node.devices, results, strict=True):
        counts = Counter(result.status for result in checks)
        lines += _indented(
            f"{_label(device)}: {', '.join(f'{count} {status}' for status, count in counts.items())}"
        )
        for result in checks:
            if result.status != "passed":
                lines += _indented(
                    f"{result.check} {result.status}: {result.detail}".replace("\n", "\n  "), 2
                )
        document.append({"gpu": device.index, "checks": [asdict(result) for result in checks]})
    statuses = {result.status for checks in results for result in checks}
    exit_code = 1 if "failed" in statuses else 0 if "passed" in statuses else UnsupportedError.exit_code
    return Result({"self_test": document}, lines, exit_code)


def _label(device: Device) -> str:
    return f"GPU {device.index} ({device.target_id})"
