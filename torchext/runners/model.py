"""Requests, plans, and the shape that every runner has."""

import argparse
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from torchext import settings
from torchext.redaction import redact_command, redact_value
from torchext.runners.system import System, describe
from torchext.runners.tuning import Tuning
from torchext.store.address import PackAddress

Found = TypeVar("Found")
Content = str | Path | Mapping[str, str | Path]  # text, something to copy, or a directory of those by name


@dataclass(frozen=True)
class Request:
    args: tuple[str, ...] = ()  # what follows "--"
    packs: tuple[str, ...] = ()  # absolute paths and URLs
    strict: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # the values of the runner's own arguments

    @property
    def local_packs(self) -> list[Path]:
        return [
            Path(source.location) for source in map(PackAddress.parse, self.packs) if not source.is_remote
        ]


@dataclass(frozen=True)
class Variable:
    name: str
    value: str | None  # None: left unset
    reason: str
    advised: str | None  # differs from `value` where the user's setting won

    def shown(self, value: str | None) -> str | None:
        return value and redact_value(self.name, value)


@dataclass(frozen=True)
class File:
    path: Path
    reason: str
    content: Content


@dataclass(frozen=True)
class Lack:
    what: str
    hint: str


@dataclass
class Plan:
    """What a run would do, and why. Making one changes nothing."""

    system: System
    command: list[str] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)  # created anew; none is ever overwritten
    notes: list[str] = field(default_factory=list)  # shown in a dry run
    warnings: list[str] = field(default_factory=list)  # shown in a real run too
    lacking: list[Lack] = field(default_factory=list)  # any of these stops a real run
    directory: Path | None = None  # this run's own, for its log and counts; must not exist yet
    log: Path | None = None
    checkpoints: Path | None = None
    remote: bool = False  # the work runs on other machines, so this one needs no GPU
    signal_group: bool = False  # the command is a script that passes no signal on
    tuning: Tuning | None = None

    @property
    def environ(self) -> dict[str, str]:
        """The variables that the plan gives a value."""
        return {name: item.value for name, item in self.variables.items() if item.value is not None}

    def advise(self, name: str, value: str | None, reason: str) -> str | None:
        """Sets a variable unless the user has, and returns the value that holds."""
        self.variables[name] = Variable(name, self.system.setting(name) or value, reason, value)
        return self.variables[name].value

    def set(self, name: str, value: str, reason: str) -> None:
        """Sets a variable to what the user asked for in this request, or to a merge that keeps theirs."""
        self.variables[name] = Variable(name, value, reason, value)

    def write(self, path: Path, content: Content, reason: str) -> None:
        self.files.append(File(path, reason, content))

    def lack(self, what: str, hint: str) -> None:
        self.lacking.append(Lack(what, hint))

    def serve(self, request: Request) -> None:
        """Turns the Triton hook on in the command and its children, with the request's packs."""
        enabled = self.advise(settings.ENABLE, "1", "serves Triton kernels from packs and the cache")
        if not settings.parse_flag(settings.ENABLE, enabled):
            self.warnings.append(f"{settings.ENABLE} is {enabled}, so no kernel is served from a pack")
        if request.packs:
            self.set(settings.PACKS, settings.join_packs(request.packs), "the packs to serve")
        if request.strict:
            self.set(settings.STRICT, "1", "a miss is an error")

    def to_json(self) -> dict[str, Any]:
        return {
            "gpus": [{"name": gpu.name, "target": gpu.target} for gpu in self.system.gpus],
            "command": redact_command(self.command),
            "variables": [
                asdict(item) | {key: item.shown(getattr(item, key)) for key in ("value", "advised")}
                for item in self.variables.values()
            ],
            "files": [
                {"path": str(file.path), "reason": file.reason}
                | ({"text": file.content} if isinstance(file.content, str) else {})
                for file in self.files
            ],
            "log": self.log and str(self.log),
            "checkpoints": self.checkpoints and str(self.checkpoints),
            "notes": self.notes,
            "warnings": self.warnings,
            "lacking": [asdict(lack) for lack in self.lacking],
        }

    def __str__(self) -> str:
        sections = {
            "variables": [line for item in self.variables.values() for line in _variable_lines(item)],
            "files": [line for file in self.files for line in _file_lines(file)],
            "notes": self.notes,
            "warnings": self.warnings,
            "this machine lacks": [line for lack in self.lacking for line in (lack.what, f"  {lack.hint}")],
        }
        lines = [f"for: {describe(self.system.gpus)}", f"command: {shlex.join(redact_command(self.command))}"]
        lines += [f"log: {self.log}"] if self.log else []
        lines += [f"checkpoints: {self.checkpoints}"] if self.checkpoints else []
        for title, items in sections.items():
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)


def _variable_lines(item: Variable) -> list[str]:
    if item.value is None:
        return [f"{item.name} is left unset", f"  {item.reason}"]
    yours = (
        f"yours, in place of {item.shown(item.advised) or 'unset'}: " if item.value != item.advised else ""
    )
    return [f"{item.name}={shlex.quote(item.shown(item.value) or '')}", f"  {yours}{item.reason}"]


def _file_lines(file: File) -> list[str]:
    text = file.content if isinstance(file.content, str) else ""
    return [f"{file.path}: {file.reason}", *(f"  | {line}" for line in text.splitlines())]


class Runner(ABC, Generic[Found]):
    """Looks at the machine in `detect` and decides in `plan`. The class's docstring is its help text."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Declares the runner's own options. Their values arrive in `Request.options`."""

    @abstractmethod
    def detect(self, request: Request, system: System) -> Found:
        """Reads whatever `plan` needs beyond `system`. It writes nothing."""

    @abstractmethod
    def plan(self, request: Request, system: System, found: Found) -> Plan:
        """Decides from its arguments alone. What is missing goes in `Plan.lacking`."""
