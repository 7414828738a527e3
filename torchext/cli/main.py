"""Parses the command line, runs one command, and prints its result or its error."""

import argparse
import json
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from typing import Any

from torchext import __version__
from torchext.cli.parser import Parser
from torchext.cli.result import Result, say, write
from torchext.errors import Explained, TorchextError, UsageError, nearest
from torchext.processes import fill_standard_streams, stop_children

# Each is a module beside this one with `add_arguments(parser)` and `run(args) -> Result`.
COMMANDS = {
    "build": "compile a command, a model, an LLVM IR file or recorded kernels for a fleet",
    "verify": "check that a pack is intact and that a node would compile nothing",
    "inspect": "show what a pack is for, and what it, a cache or a fat kernel holds",
    "doctor": "report on the toolchain, the GPUs and the settings",
    "cache": "measure, prune or clear the cache",
    "pack": "compare, merge, thin, push or pull packs",
    "run": "run a command, vLLM, SGLang, Primus or a Neuron job on top of packs",
    "wheel": "find or install a prebuilt wheel that fits this torch",
}
_TAKE_A_COMMAND = ("build", "verify")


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
    fill_standard_streams()
    try:
        with warnings.catch_warnings(), _ending_on_signals():
            warnings.showwarning = _show_warning
            result = _run(arguments, as_json)
    except (Explained, OSError) as raised:
        error = raised if isinstance(raised, Explained) else TorchextError(str(raised))
        say(f"error: {error}")
        result = Result({"error": error.to_json()}, exit_code=error.exit_code)
    except KeyboardInterrupt as interrupt:
        say("interrupted")
        [number] = interrupt.args or [signal.SIGINT]
        result = Result({"error": TorchextError("interrupted").to_json()}, exit_code=128 + number)
    fault = write(sys.stdout, [json.dumps(result.document, indent=2)] if as_json else result.lines)
    is_lost = fault and not isinstance(fault, BrokenPipeError)  # under `| head`, the reader has had enough
    write(sys.stderr, [f"error: the result cannot be printed: {fault}"] if is_lost else [])
    return result.exit_code or int(bool(is_lost))


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Each is an interrupt, so that temporary files are removed and the result is printed."""

    def interrupt(number: int, _: object) -> None:
        stop_children()  # threads may be waiting for them
        raise KeyboardInterrupt(number)

    with ExitStack() as stack:
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            # One that is ignored, as under nohup, stays so.
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) != signal.SIG_IGN
            ):
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _run(arguments: list[str], as_json: bool) -> Result:
    chosen = next((argument for argument in arguments if not argument.startswith("-")), None)
    if chosen is not None and chosen not in COMMANDS:
        guess = nearest(chosen, COMMANDS)
        raise UsageError(f"unknown command {chosen!r}", hint=f"torchext {guess or '--help'}")
    args = parse(chosen, arguments)
    args.json = as_json
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        result: Result = import_module(f"torchext.cli.{chosen}").run(args)
    return result


def parse(chosen: str | None, arguments: list[str]) -> argparse.Namespace:
    """The user's own command, where `chosen` takes one, becomes `words`."""
    words = None
    if chosen in _TAKE_A_COMMAND and "--" in arguments:
        at = arguments.index("--")
        arguments, words = arguments[:at], arguments[at + 1 :]
    return build_parser(chosen).parse_args(arguments, argparse.Namespace(words=words))


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    say(f"warning: {message}")
