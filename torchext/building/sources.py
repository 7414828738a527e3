"""The source of a build, as a command to run and as a pack's record, with no path that was not typed."""

import ast
import shlex
from dataclasses import replace
from functools import partial

from torchext.building import commands
from torchext.compiler.foreign_ir import ForeignIr
from torchext.rehearsal.command import Call, Command
from torchext.store import Cache, Pack, provenance
from torchext.store.provenance import Contribution
from torchext.workloads import ModelSource
from torchext.workloads.options import NO_LITERAL

Source = ModelSource | Command | ForeignIr | Pack | Cache


def command_for(source: ModelSource | Command) -> Command:
    if isinstance(source, Command):
        return source
    return Call.of(partial(commands.call_model, source), source.label, source.options.serves_any_size)


def contribution_of(source: Source, record_command: bool = False) -> Contribution:
    """A pack gets the words that may be secrets only with `record_command`. The label never has them."""
    if isinstance(source, ModelSource):
        options = sorted((source.options.options or {}).items())
        flags = (*source.options.flags(), *(f"--option={name}={_spelt(value)}" for name, value in options))
        typed = Contribution(provenance.MODEL, source.name, flags)
    elif isinstance(source, Command):
        typed = Contribution(provenance.COMMAND, shlex.join(source.words), tuple(source.flags()))
    elif isinstance(source, ForeignIr):
        return Contribution(provenance.LLVM_IR, source.symbol)
    else:
        return Contribution(provenance.PACK if isinstance(source, Pack) else provenance.RECORDING)
    made = typed.withholding(record_command)
    return made if record_command else replace(made, typed=())


def _spelt(value: object) -> str:
    """As `--option` reads it. A pass or another object has no spelling, and its repr may hold an address."""
    if isinstance(value, str):
        return value
    try:
        ast.literal_eval(repr(value))
    except NO_LITERAL:
        return f"<{type(value).__name__}>"
    return repr(value)
