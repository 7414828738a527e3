"""What it means that a run is over."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from torchext.errors import BuildError, Explained
from torchext.gpu.reads import is_read
from torchext.processes.supervision import describe_exit, failure
from torchext.rehearsal.command import Call
from torchext.rehearsal.run import Run
from torchext.sandbox.access import Refusal

ENDED = "the command ended"
_UNREACHED = re.compile(
    r"(?i)Connect(ion)?(Refused)?Error|connection refused|(not|to|'t) connect\b|connecting to"
    r"|ProxyError|URLError|gaierror|name resolution|service not known|Operation not permitted"
)
_TOO_FEW_GPUS = re.compile(r"(?i)invalid device (id|ordinal)|\b(gpus?|devices)\b")


def fatal_refusal(run: Run) -> Refusal | None:
    """The one that it died of, going by its last traceback. Without one, any since it last got further."""
    errors = "\n".join(line for line in run.output.errors if "CalledProcessError" not in line)
    if (
        not run.refused
        or (run.status or 0) <= 0
        or not (_UNREACHED.search(errors) if errors else run.is_stuck)
    ):
        return None
    return max(reversed(run.refused), key=lambda each: (each.allow or each.what).rsplit(":", 1)[0] in errors)


def fault_of(run: Run, notes: Iterable[str], log: Path | None) -> Explained | None:
    """None if what it compiled is to be kept."""
    command, refusal = run.command, fatal_refusal(run)
    if refusal and not (run.compiled and not run.is_server):
        return _refused(run, refusal, "died of that", log)
    if refusal:
        run.ending = f"it died when it was kept from {refusal.what}"
        return None
    if run.status and any(map(run.output.mentions, ("No space left on device", "Disk quota exceeded"))):
        return BuildError(
            f"the temporary directory, {tempfile.gettempdir()}, is full",
            evidence=_evidence(run, log),
            hint="it takes all that the command writes or changes; name a larger one in TMPDIR",
        )
    if run.error:
        return run.error
    if isinstance(command, Call) and not run.returned:
        status = 0 if run.hang or run.ending else run.status or 0
        how = run.hang or run.ending or describe_exit(status)
        return failure(f"{command.label} on the virtual {run.name} {how}", run.output.last_words(), status)
    if run.status:
        message = f"{command.label} {describe_exit(run.status)} on the virtual {run.name}"
        return BuildError(message, evidence=_evidence(run, log), hint=_advice(run, notes))
    if run.is_server and not (run.served and run.served.requests):
        return BuildError(
            f"{command.label} did not answer its requests on the virtual {run.name}",
            evidence=[run.served.what if run.served else run.ending or ENDED, *_evidence(run, log, notes)],
        )
    return None


def compiled_nothing(run: Run, notes: Iterable[str], log: Path | None) -> BuildError:
    if causes := [each for each in run.refused if run.ending or not each.is_vacant]:
        return _refused(run, causes[-1], f"compiled nothing ({run.ending or ENDED})", log)
    return BuildError(
        f"{run.command.label} compiled nothing on the virtual {run.name}: {run.ending or ENDED}",
        evidence=_evidence(run, log, notes),
        hint="it must call torch.compile or launch a Triton kernel, in a Python that has torchext",
    )


def _refused(run: Run, refusal: Refusal, outcome: str, log: Path | None) -> BuildError:
    return BuildError(
        f"{refusal.what} is closed to a build, and {run.command.label} {outcome} on the virtual {run.name}",
        evidence=_evidence(run, log, but=refusal),
        hint=refusal.cure,
    )


def _evidence(run: Run, log: Path | None, notes: Iterable[str] = (), but: Refusal | None = None) -> list[str]:
    return [
        *(run.error.evidence if run.error else run.output.last_lines()),
        *notes,
        *(f"refused: {each}" for each in run.refused if each != but),
        *([f"all of its output is in {log}"] if log else []),
    ]


def _advice(run: Run, notes: Iterable[str]) -> str | None:
    if any(map(run.output.mentions, ("Permission denied", "Read-only file system"))):
        return "a program that passes by libc, as static ones do, can write only under $TMPDIR here"
    if not (run.command.gpus or run.command.world) and _TOO_FEW_GPUS.search("\n".join(run.output.errors)):
        return "outside a launcher it sees one GPU; --gpus N shows it N"
    if run.compiled and any(map(is_read, notes)):
        cure = f"--steps {run.steps} stops before it" if run.steps else "record a real run on one node"
        return f"values are guessed there; if that is the cause, {cure}"
    return None
