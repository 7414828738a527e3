"""Carries a plan out: its files, its log, its command, and the counts of all its processes."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchext import settings
from torchext.errors import TorchextError, UnsupportedError
from torchext.job import journal
from torchext.job.misses import advice
from torchext.job.stats import Stats
from torchext.processes import Scratch
from torchext.processes.foreground import run_in_foreground
from torchext.processes.logs import Log, open_log, open_named_log
from torchext.runners.model import Content, Plan


@dataclass(frozen=True)
class Outcome:
    exit_code: int  # 128 plus the signal's number, if one ended the command
    stats: Stats
    log: Path | None
    checkpoints: Path | None
    tuned: int | None = None  # results that the pack has gained


def run(
    plan: Plan,
    *,
    log: str | os.PathLike[str] | bool = True,
    stdout: int = 1,
    metrics: str | os.PathLike[str] | None = None,
) -> Outcome:
    """Runs `plan` to its end.

    `log` is a file to append to, True for the plan's own or a new one, or False for none.
    `stdout` is the descriptor on which the command's standard output is shown.
    `metrics` is a file that keeps the counts while it runs, for Prometheus.
    """
    if plan.lacking:
        raise UnsupportedError(
            f"this machine lacks {plan.lacking[0].what}",
            evidence=[f"it also lacks {lack.what}: {lack.hint}" for lack in plan.lacking[1:]],
            hint=plan.lacking[0].hint,
        )
    for message in plan.warnings:
        warnings.warn(message, stacklevel=2)
    with contextlib.ExitStack() as stack:
        named = None if isinstance(log, bool) else stack.enter_context(open_named_log(Path(log)))
        if metrics is not None:
            from torchext.runners.metrics import Metrics  # a container's copy of torchext lacks its library

            kept = Metrics(metrics)
        directory = _create_run(plan, stack)
        file = open_log(plan.log) if log is True else named
        writer = Log(stack.enter_context(file)) if file else None
        if writer:
            writer.write(_encode(f"{plan}\n\n"))
        journal_directory(directory).mkdir()
        environ = {**plan.system.environ, **plan.environ, journal.VARIABLE: str(journal_directory(directory))}
        if metrics is not None:
            stack.enter_context(kept.following(journal_directory(directory)))
        temporary = [] if plan.directory else [directory]
        if plan.tuning:
            temporary.append(stack.enter_context(contextlib.closing(plan.tuning.begin())).path)
        print(end="", flush=True)
        try:
            exit_code = run_in_foreground(
                plan.command, environ, writer, stdout=stdout, group=plan.signal_group, folders=temporary
            )
        except OSError as error:
            raise UnsupportedError(
                f"{plan.command[0]} cannot be started",
                evidence=[error.strerror or str(error)],
                hint="a script needs a #! line that names an installed interpreter",
            ) from None
        stats = Stats.of(journal.events(journal_directory(directory)))
        if writer:
            writer.write(_encode("".join(f"torchext: {line}\n" for line in closing_lines(plan, stats))))
        return Outcome(
            exit_code,
            stats,
            Path(file.name) if file else None,
            plan.checkpoints,
            plan.tuning.finish() if plan.tuning else None,
        )


def closing_lines(plan: Plan, stats: Stats) -> list[str]:
    """A run that records or tunes is meant to miss."""
    is_meant_to_hit = settings.PACKS in plan.environ and not plan.tuning
    gpu = next((each.name for each in plan.system.gpus), "GPU")
    return [*(advice(stats.details, stats.frame_details, gpu) if is_meant_to_hit else ()), stats.summary()]


def journal_directory(run_directory: Path) -> Path:
    return run_directory / "journal"


def _create_run(plan: Plan, stack: contextlib.ExitStack) -> Path:
    """Writes the plan's files, and returns the run's directory."""
    try:
        if directory := plan.directory:
            directory.mkdir(parents=True)
        else:
            directory = stack.enter_context(contextlib.closing(Scratch())).path
        for file in plan.files:
            _create(file.path, file.content)
    except FileExistsError as error:
        raise TorchextError(
            f"{error.filename} exists, and nothing is overwritten",
            hint="if another run took it after this plan was made, start again",
        ) from None
    except OSError as error:
        raise TorchextError(
            "the files of this run cannot be written", evidence=[str(error)], hint="choose a writable place"
        ) from None
    return directory


def _create(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Mapping):
        path.mkdir(exist_ok=True)
        for name, entry in content.items():
            _create(path / name, entry)
    elif isinstance(content, Path) and content.is_dir():
        shutil.copytree(content, path, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        with path.open("xb") as file:
            file.write(content.read_bytes() if isinstance(content, Path) else _encode(content))


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
