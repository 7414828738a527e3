"""Parses the command line, runs one command, and prints its result or its error."""

import argparse
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from typing import Any, NoReturn

from torchext import __version__
from torchext.cli.result import Result, printable
from torchext.errors import Explained, TorchextError, UsageError, nearest

# Each is a module beside this one with `add_arguments(parser)` and `run(args) -> Result`.
COMMANDS = {
    "build": "compile a model, an LLVM IR file or recorded kernels for a fleet",
    "verify": "check that a pack is intact and that a node would compile nothing",
    "inspect": "show what a pack, a cache or a fat kernel holds",
    "doctor": "report on the toolchain, the GPUs and the settings",
    "cache": "measure, prune or clear the cache",
    "pack": "merge, thin, push or pull packs",
    "run": "run a command, vLLM, SGLang, Primus or a Neuron job on top of packs",
    "wheel": "find or install a prebuilt wheel that fits this torch",
}


class Parser(argparse.ArgumentParser):
    """Raises in place of exiting. Subparsers inherit this, and with it the --json flag."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(**{**options, "allow_abbrev": False})
        self.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document"
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, hint=f"{self.prog} --help")


def build_parser(chosen: str | None) -> Parser:
    """The parser, with the arguments of the `chosen` command alone, so that no other is imported."""
    parser = Parser(prog="torchext", description="Compile once for every AMD GPU in a fleet.")
    parser.add_argument("--version", action="version", version=f"torchext {__version__}")
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if name == chosen:
            import_module(f"torchext.cli.{name}").add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    as_json = "--json" in ours
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            result = _run(arguments, as_json)
    except (Explained, OSError) as raised:
        error = raised if isinstance(raised, Explained) else TorchextError(str(raised))
        print(printable(f"error: {error}"), file=sys.stderr)
        result = Result({"error": error.to_json()}, exit_code=error.exit_code)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        result = Result({"error": TorchextError("interrupted").to_json()}, exit_code=128 + signal.SIGINT)
    _print(result, as_json)
    return result.exit_code


def _run(arguments: list[str], as_json: bool) -> Result:
    chosen = next((argument for argument in arguments if not argument.startswith("-")), None)
    if chosen is not None and chosen not in COMMANDS:
        guess = nearest(chosen, COMMANDS)
        raise UsageError(f"unknown command {chosen!r}", hint=f"torchext {guess or '--help'}")
    args = build_parser(chosen).parse_args(arguments)
    args.json = as_json
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        result: Result = import_module(f"torchext.cli.{chosen}").run(args)
    return result


def _print(result: Result, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    try:
        for line in [json.dumps(result.document, indent=2)] if as_json else map(printable, result.lines):
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would meet it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)
