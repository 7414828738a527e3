"""Installs a wheel, or builds from source, with uv and then pip. Neither is let near torch."""

import hashlib
import os
import shlex
import tempfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchext.errors import TorchextError, UnsupportedError
from torchext.processes.foreground import run_in_foreground
from torchext.progress import Progress
from torchext.runners.system import System, find_program
from torchext.targets import Archs, choose_fleet, targets_of
from torchext.wheels.catalog import Package
from torchext.wheels.interpreter import Interpreter, check_import, missing_modules
from torchext.wheels.resolve import filename_of
from torchext.wheels.web import fetch

_BUILD_NEEDS = ("ninja", "packaging", "psutil", "setuptools", "wheel")
_MIB = 1 << 20


@dataclass(frozen=True)
class SourceBuild:
    environ: dict[str, str]
    requirement: str
    left_out: tuple[str, ...]  # the fleet's targets that the source does not accept

    def command(self, interpreter: Interpreter) -> str:
        """The build as a line for a shell."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environ.items()]
        return " ".join([*variables, shlex.join(_pip(interpreter, self.arguments))])

    @property
    def arguments(self) -> list[str]:
        # An installer's cache would hand back a build for another torch or fleet.
        flags = ["--no-deps", "--force-reinstall", "--no-build-isolation", "--no-cache-dir"]
        return [*flags, "--no-binary", self.requirement.partition("==")[0], self.requirement]


def plan_source_build(
    package: Package, interpreter: Interpreter, archs: Archs | None, system: System
) -> SourceBuild:
    environ, left_out = {package.force_build: "TRUE"}, []
    if interpreter.hip and archs is None and (theirs := system.setting(package.archs_variable)):
        environ[package.archs_variable] = theirs
    elif interpreter.hip:
        fleet = targets_of(choose_fleet(archs, local=system.found))
        left_out = [target for target in fleet if package.targets and target not in package.targets]
        if len(left_out) == len(fleet):
            raise UnsupportedError(
                f"{package.name} cannot be built for {', '.join(fleet)}",
                evidence=[f"its source accepts {', '.join(package.targets or ())}"],
            )
        environ[package.archs_variable] = package.archs_separator.join(t for t in fleet if t not in left_out)
    return SourceBuild(environ, f"{package.name}=={package.releases[0].version}", tuple(left_out))


def download(wheel: str | Path, directory: Path, seconds: float, progress: Progress) -> Path:
    if isinstance(wheel, Path):
        return wheel
    path, digest = directory / filename_of(wheel), hashlib.sha256()
    with fetch(wheel, seconds) as response, path.open("wb") as file:
        length = int(response.headers.get("Content-Length") or 0)
        for chunk in response.iter_bytes(_MIB):
            file.write(chunk)
            digest.update(chunk)
            progress.update("downloading, MiB", file.tell() // _MIB, length // _MIB or None)
    expected = urllib.parse.parse_qs(urllib.parse.urlsplit(wheel).fragment).get("sha256")
    if expected and expected[0].lower() != digest.hexdigest():
        raise TorchextError(
            f"{path.name} is not the file that the index lists",
            evidence=[f"listed sha256 {expected[0]}", f"received      {digest.hexdigest()}"],
            hint="nothing was installed; ask the index's owner",
        )
    return path


@dataclass(frozen=True)
class Installer:
    package: Package
    interpreter: Interpreter
    system: System
    seconds: float  # for each question to the interpreter; an installation itself has no limit

    def install(self, wheel: Path) -> str:
        """Returns the name of the tool that did it."""
        self._try_out(wheel)
        self._add(self.package.needs)
        tool = self._run(["--no-deps", "--force-reinstall", str(wheel)], {})
        self._check()
        return tool

    def build(self, source: SourceBuild) -> str:
        self._add([*self.package.needs, *_BUILD_NEEDS])
        scripts = os.path.dirname(self.interpreter.executable)  # where ninja is
        path = os.pathsep.join([self.system.environ.get("PATH", os.defpath), scripts])
        tool = self._run(source.arguments, {**source.environ, "PATH": path})
        self._check()
        return tool

    def _try_out(self, wheel: Path) -> None:
        """Loads the extension from a scratch copy, so that a wrong wheel never replaces a working one."""
        hint = "nothing was installed; build from source with --build"
        environment = Path(self.interpreter.executable).parent.parent  # /tmp may be mounted noexec
        place = environment if os.access(environment, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix="torchext-wheel-", dir=place) as scratch:
            try:
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(scratch)
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise TorchextError(
                    f"{wheel.name} is not a wheel", evidence=[str(error)], hint=hint
                ) from None
            # flash-attn's Triton build has no extension.
            if any(Path(scratch).glob(f"{self.package.extension}.*")):
                check_import(
                    self.interpreter, self.package.extension, self.seconds, hint=hint, first=Path(scratch)
                )

    def _add(self, modules: Sequence[str]) -> None:
        if missing := missing_modules(self.interpreter, dict.fromkeys(modules), self.seconds):
            with tempfile.NamedTemporaryFile("w", suffix=".txt") as pin:
                print(f"torch=={self.interpreter.torch}", file=pin, flush=True)
                self._run(["--constraint", pin.name, *missing], {})

    def _check(self) -> None:
        hint = f"it is installed; add what it asks for, or remove it: pip uninstall {self.package.name}"
        check_import(self.interpreter, self.package.module, self.seconds, hint=hint)

    def _run(self, arguments: list[str], environ: Mapping[str, str]) -> str:
        commands = {}
        if uv := find_program("uv", self.system):
            commands["uv"] = [uv, "pip", "install", "--python", self.interpreter.executable, *arguments]
        if not missing_modules(self.interpreter, ["pip"], self.seconds):
            commands["pip"] = _pip(self.interpreter, arguments)
        if not commands:
            raise UnsupportedError(
                f"{self.interpreter.executable} has no pip, and uv is not on PATH", hint="install either"
            )
        failures = []
        for tool, command in commands.items():
            code = run_in_foreground(command, {**self.system.environ, **environ}, None, stdout=2, group=True)
            if code == 0:
                return tool
            failures.append(f"exit code {code}: {shlex.join(command)}")
            if code > 128:  # stopped by a signal, so the user does not want a second try
                break
        raise TorchextError("the installation failed", evidence=failures, hint="its own output is above")


def _pip(interpreter: Interpreter, arguments: list[str]) -> list[str]:
    return [interpreter.executable, "-m", "pip", "install", *arguments]
