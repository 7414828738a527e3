"""torchext wheel: find or install a prebuilt wheel that fits a torch, or build one."""

import argparse
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchext.cli.display import show_progress
from torchext.cli.result import Result
from torchext.errors import UnsupportedError, UsageError
from torchext.redaction import redact
from torchext.runners import detect
from torchext.targets import parse_archs
from torchext.wheels.catalog import PACKAGES, find_package
from torchext.wheels.install import Installer, download, plan_source_build
from torchext.wheels.interpreter import probe_interpreter
from torchext.wheels.matching import built_for_torch
from torchext.wheels.resolve import filename_of, from_index, from_releases

_SHOWN_CANDIDATES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="NAME", help=", ".join(PACKAGES))
    parser.add_argument("--install", action="store_true", help="install the wheel")
    parser.add_argument(
        "--build", action="store_true", help="build from source; with --install, only if no wheel exists"
    )
    parser.add_argument("--index", help="an index or folder of yours, in place of the release page")
    parser.add_argument("--python", default=sys.executable, help="the Python or environment to serve")
    parser.add_argument("--arch", action="append", help="the GPUs that a ROCm build is for")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each answer (default: 120)"
    )


def run(args: argparse.Namespace) -> Result:
    package = find_package(args.package)
    archs = parse_archs(args.arch) if args.arch else None
    if not 0 < args.timeout <= 86400:
        raise UsageError(f"--timeout is {args.timeout:g}", hint="give seconds, from above 0 to a day")
    interpreter = probe_interpreter(args.python, args.timeout)
    installer = Installer(package, interpreter, detect(), args.timeout)
    document: dict[str, Any] = {"package": package.name, "interpreter": asdict(interpreter)}
    document |= {"wheel": None, "rejected": {}, "source_build": None, "installed_by": None}
    lines = [f"for {interpreter}"]
    if args.install or not args.build:
        if args.index is None:
            resolution = from_releases(package, interpreter, args.timeout)
        else:
            resolution = from_index(package, interpreter, args.timeout, args.index)
        document["rejected"] = resolution.rejected
        if resolution.wheel:
            return _use_wheel(resolution.wheel, args, installer, document, lines)
        reasons = [f"  {name}: {reason}" for name, reason in resolution.rejected.items()]
        lines += [f"no wheel of {package.name} fits", *reasons[-_SHOWN_CANDIDATES:]]
        if len(reasons) > _SHOWN_CANDIDATES:
            lines.append(f"  and {len(reasons) - _SHOWN_CANDIDATES} more, which --json lists")
    source = plan_source_build(package, interpreter, archs, installer.system)
    if source.left_out:
        warnings.warn(f"{package.name}'s source does not accept {', '.join(source.left_out)}", stacklevel=1)
    document["source_build"] = {**asdict(source), "command": source.command(interpreter)}
    if not args.build:
        lines += ["to build it, add --build, or run:", f"  {source.command(interpreter)}"]
        return Result(document, lines, UnsupportedError.exit_code)
    document["installed_by"] = tool = installer.build(source)
    return Result(document, [*lines, f"built {source.requirement} with {tool}, and it imports"])


def _use_wheel(
    wheel: str | Path,
    args: argparse.Namespace,
    installer: Installer,
    document: dict[str, Any],
    lines: list[str],
) -> Result:
    document["wheel"] = redact(str(wheel))
    lines.append(document["wheel"])
    torch = built_for_torch(filename_of(wheel))
    if torch is None:
        lines.append("its name does not say which torch it is for, so only installing it can tell")
    elif torch != installer.interpreter.torch_minor:
        lines.append(f"it is built for torch {torch}, whose ABI this torch shares")
    if args.install:
        with tempfile.TemporaryDirectory(prefix="torchext-wheel-") as scratch:
            with show_progress() as progress:
                file = download(wheel, Path(scratch), args.timeout, progress)
            document["installed_by"] = installer.install(file)
        lines.append(f"installed with {document['installed_by']}, and it imports")
    return Result(document, lines)
