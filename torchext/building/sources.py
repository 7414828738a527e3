"""What a pack says of the source of a build. It holds no secret, and no path that the user did not type."""

import ast

from torchext.compiler.foreign_ir import ForeignIr
from torchext.redaction import redact, redact_variable
from torchext.store import Cache, Pack, provenance
from torchext.store.provenance import Contribution
from torchext.virtual.command import Command
from torchext.workloads import ModelSource
from torchext.workloads.options import NO_LITERAL

Source = ModelSource | Command | ForeignIr | Pack | Cache


def contribution_of(source: Source) -> Contribution:
    if isinstance(source, ModelSource):
        options = source.options.options or {}
        plain = {name: _spelt(value) for name, value in options.items()}
        settings = [
            f"--option={name}={redact_variable(name, value)}" for name, value in sorted(plain.items())
        ]
        return Contribution(provenance.MODEL, redact(source.name), (*source.options.flags(), *settings))
    if isinstance(source, Command):
        return Contribution(provenance.COMMAND, source.label, tuple(source.flags()))
    if isinstance(source, ForeignIr):
        return Contribution(provenance.LLVM_IR, source.symbol)
    return Contribution(provenance.PACK if isinstance(source, Pack) else provenance.RECORDING)


def _spelt(value: object) -> str:
    """As `--option` reads it. A pass or another object has no spelling, and its repr may hold an address."""
    if isinstance(value, str):
        return value
    try:
        ast.literal_eval(repr(value))
    except NO_LITERAL:
        return f"<{type(value).__name__}>"
    return repr(value)
