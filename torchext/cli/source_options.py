"""The flags that say how a model is built and called. `build` and `verify` share them."""

import argparse
import ast
from dataclasses import fields
from typing import Any

from torchext.errors import UsageError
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
    add("--batch-size", dest="batch_sizes", action="append", metavar="N,...", help="default: 1")
    add("--seq-len", dest="seq_lens", action="append", metavar="N,...", help="default: 128")
    add("--decode", metavar="N", help="generate's prefill and decode, with a static cache of N tokens")
    add("--model-class", metavar="NAME", help="such as AutoModel (default: the config's architecture)")
    add("--trust-remote-code", action="store_true", help="run the code that the model brings")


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
