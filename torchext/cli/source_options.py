"""The flags that say how a model is called or a command is run. `build` and `verify` share them."""

import argparse
import ast
from dataclasses import fields
from typing import Any

from torchext.errors import UsageError
from torchext.rehearsal.command import Command
from torchext.sandbox.access import Access
from torchext.workloads.options import MODES, NO_LITERAL, SourceOptions


def add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how the nodes call the model").add_argument
    add("--dtype", help="bfloat16, float16, float32 or float64 (default: the model's own)")
    add("--dynamic", metavar="DIMS", help="auto (torch.compile's default), none, all, or batch,seq")
    add("--mode", help=f"torch.compile's mode: {', '.join(MODES)}")
    add(
        "--option",
        dest="options",
        action="append",
        metavar="NAME=VALUE",
        help="an Inductor option; repeatable",
    )
    add("--inference-mode", action="store_true", help="under torch.inference_mode, not torch.no_grad")
    add("--train", action="store_true", help="forward and backward")
    add("--autocast", metavar="DTYPE", help="under torch.autocast: bfloat16 or float16")
    add("--optimizer", metavar="CALL", help="also a compiled step of, for example, 'AdamW(lr=3e-4)'")

    add = parser.add_argument_group("hf: sources").add_argument
    add(
        "--batch-size",
        dest="batch_sizes",
        action="append",
        metavar="N,...",
        help="or a range, such as 1..16 (default: 1)",
    )
    add("--seq-len", dest="seq_lens", action="append", metavar="N,...", help="or a range (default: 128)")
    add("--decode", metavar="N", help="generate's prefill and decode, with a static cache of N tokens")
    add("--model-class", metavar="NAME", help="such as AutoModel (default: the config's architecture)")
    add("--trust-remote-code", action="store_true", help="run the code that the model brings")
    add_command_options(parser)
    parser.add_argument(
        "--any-size", action="store_true", help="let dynamic graphs serve a process's first input too"
    )


def add_access(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the sandbox, in which a command or a model runs").add_argument
    add(
        "--allow-host",
        action="append",
        metavar="HOST[:PORT]",
        help="open this host, a unix socket's path, or all; repeatable. The job can then write there, "
        "and what it computes here is nonsense",
    )
    add(
        "--allow-writes",
        action="store_true",
        help="run it even where the kernel cannot keep it from your files",
    )
    add("--log", metavar="FILE", help="append its output to this file")


def access_of(args: argparse.Namespace) -> Access:
    return Access.parse(args.allow_host, args.allow_writes, args.log)


def add_like(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--like",
        metavar="PACK",
        help="in place of SOURCE: run the commands and models that this pack records",
    )


def add_command_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a command, after --").add_argument
    add("--steps", type=int, metavar="N", help="stop after this many steps of its optimizer")
    add(
        "--idle",
        type=float,
        metavar="SECONDS",
        help=f"stop when nothing new is compiled for so long (default: {Command.idle:g})",
    )
    add("--nnodes", type=int, metavar="N", help="for a launcher other than torchrun: its nodes")
    add("--nproc-per-node", type=int, metavar="N", help="and its ranks on each (default: 8)")
    add("--gpus", type=int, metavar="N", help="the GPUs that it sees (default: 1, or 8 under a launcher)")
    add("--ranks", metavar="LIST", help="trace these too, such as 3,8-15, or all")


def command_of(args: argparse.Namespace) -> Command | None:
    """None if a SOURCE is meant."""
    given = {field.name: getattr(args, field.name) for field in fields(Command)[1:]}
    if args.words is None:
        if flags := [
            name for name, value in given.items() if value not in (None, False) and name != "any_size"
        ]:
            raise UsageError(f"--{flags[0].replace('_', '-')} is for a command", hint="give one after --")
        return None
    if args.source is not None:
        raise UsageError(
            f"there is both a SOURCE, {args.source}, and a command", hint="build each into the same pack"
        )
    if source_options(args) != SourceOptions(any_size=args.any_size):
        raise UsageError("a command calls its model itself, so the flags that say how do not apply")
    return Command.parse(args.words, **given)


def source_options(args: argparse.Namespace) -> SourceOptions:
    given = {field.name: getattr(args, field.name) for field in fields(SourceOptions)}
    return SourceOptions.parse(**{**given, "options": args.options and dict(map(_option, args.options))})


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise UsageError(f"--option takes NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except NO_LITERAL:
        return name, value
