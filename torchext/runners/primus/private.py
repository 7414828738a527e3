"""Carries the values that may be secrets to Primus, in variables whose names mean nothing to it.

Any user of a node can read a command line. Primus spells out there, and in its output, each variable that
--env names, and for a container also those of `SPELT_OUT`. So a value travels under another name, and a
script gives it its own name back.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torchext.errors import UsageError
from torchext.redaction import redact_value
from torchext.runners.primus.document import REFERENCE, expand

SPELT_OUT = re.compile(r"HF_TOKEN|WANDB_API_KEY|(PRIMUS|NCCL|RCCL|GLOO|IONIC|HIPBLASLT)_\w*", re.ASCII)
_NUMERIC = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")  # Primus makes a number of such a variable


def not_plain(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if redact_value(name, value) != value}


def carrier(name: str | int) -> str:
    return f"_TORCHEXT_{name}_SECRET"


def exports(names: Iterable[str]) -> str:
    return "".join(f'export {name}="${carrier(name)}"\n' for name in sorted(names))


def with_references(value: Any, environ: Mapping[str, str], carried: dict[str, str], key: str = "") -> Any:
    """An experiment with a ${REFERENCE} in place of each value that is not plain. `carried` gains those."""
    if isinstance(value, dict):
        return {name: with_references(item, environ, carried, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [with_references(item, environ, carried, key) for item in value]
    defaults = dict(REFERENCE.findall(str(value)))
    if not isinstance(value, str | int) or not not_plain({**defaults, key: _literal(str(value))}):
        return value
    text = expand(str(value), environ)
    if _NUMERIC.fullmatch(text) and not re.fullmatch(r"-?[1-9]\d*", text):
        raise UsageError(
            f"{key} may be a secret, and Primus would change it on the way, since it reads as a number",
            hint="give it as a variable, in the job's 'env' or in your shell",
        )
    carried[name := carrier(len(carried))] = text
    return f"${{{name}}}"


def _literal(text: str) -> str:
    """What the file itself holds."""
    return REFERENCE.sub(lambda reference: reference[2] or "", text).strip()
