"""One execution of a user's command, as one rank on one profile: its processes, output and messages."""

import collections
import os
import pickle
import re
import secrets
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torchext import settings
from torchext.isolation import uploads
from torchext.isolation.layers import Isolation
from torchext.job import journal
from torchext.processes.logs import Log
from torchext.processes.supervision import supervised
from torchext.redaction import redact
from torchext.targets import Profile
from torchext.targets.installed import is_rocm_torch
from torchext.virtual import messages, native
from torchext.virtual.command import Command
from torchext.virtual.properties import DEVICE_COUNT, DeviceProperties

_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_ERROR = re.compile(rb"(^|[])] +)[\w.]*(Error|Exception): ")  # a traceback's end, after any prefix of a log
_LINES_SHOWN = 20
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Setting:
    """What all the runs of one command share."""

    command: Command
    isolation: Isolation
    serve: bytes
    variables: Callable[[Profile], Mapping[str, str]]
    log: Log | None


@dataclass(eq=False)
class Run:
    profile: Profile
    rank: int
    compiled: set[object] = field(default_factory=set)  # the keys of its graphs and kernels
    steps: int = 0
    ending: str = ""  # why it was stopped
    is_server: bool = False
    served: messages.Served | None = None
    is_urgent: bool = False  # another rank is waiting for it
    state: str = "queued"  # then "running" and "over"
    active: float = 0.0  # when it started, or last compiled
    # Its processes, by their connections. Those that compile or join a group must all stop before it does.
    working: set[Connection] = field(default_factory=set)
    compiling: collections.Counter[Connection] = field(default_factory=collections.Counter)
    events: list[journal.Event] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.profile.name}, rank {self.rank}" if self.rank else self.profile.name

    def start(self, setting: Setting, steps: int | None) -> None:
        self._log, self._resources = setting.log, ExitStack()
        self._connections: list[Connection] = []
        self._tail, self._partial = collections.deque[bytes](maxlen=_LINES_SHOWN), b""
        self._first_error: list[bytes] = []
        self._directory = directory = setting.isolation.root / secrets.token_hex(3)
        self.layer = directory / "layer"
        for name in ("tmp", "journal", "bin"):
            (directory / name).mkdir(parents=True)
        _write_rocminfo(directory / "bin", self.profile)
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address := f"\0torchext-{secrets.token_hex(8)}")
        self._listener.listen()
        assignment = messages.Assignment(
            self.profile,
            setting.command.label,
            self.rank,
            steps,
            address,
            setting.serve,
        )
        (directory / "assignment").write_bytes(pickle.dumps(assignment))
        streams: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        words, environ = setting.isolation.command(setting.command.words), self._environment(setting)
        self.process = self._resources.enter_context(supervised(words, env=environ, **streams))
        self._output = [self.process.stdout]
        os.set_blocking(self.process.stdout.fileno(), False)
        self.state, self.active = "running", time.monotonic()

    def _environment(self, setting: Setting) -> dict[str, str]:
        directory, command, variables = self._directory, setting.command, setting.variables(self.profile)
        environ = {name: value for name, value in os.environ.items() if not name.startswith("_TORCHEXT_")}
        environ.pop("TRITON_INTERPRET", None)
        environ |= {
            **uploads.variables(directory),
            **setting.isolation.variables(self.layer),
            messages.ASSIGNMENT: str(directory / "assignment"),
            messages.GPUS: str(command.gpus or ""),
            journal.VARIABLE: str(directory / "journal"),
            settings.ENABLE: "0",
            "TMPDIR": str(directory / "tmp"),
            # A warm cache would hide kernels from the build.
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            "TRITON_CACHE_DIR": str(directory / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            # Whatever the virtual GPU does not answer must not reach a real one.
            "ROCR_VISIBLE_DEVICES": "",
            **({"CUDA_VISIBLE_DEVICES": ""} if os.path.exists("/dev/nvidiactl") else {}),
            **{name: value.replace("\0", str(directory)) for name, value in variables.items()},
        }
        programs = os.pathsep.join(str(each / "bin") for each in (directory, setting.isolation.root))
        firsts = {"PATH": programs, "PYTHONPATH": Path(__file__).with_name("site")}
        environ |= {
            name: os.pathsep.join(filter(None, [str(first), environ.get(name)]))
            for name, first in firsts.items()
        }
        if is_rocm_torch():  # for a script that sets PYTHONPATH: HIP's callers bind when they are loaded
            environ["LD_PRELOAD"] += f" {native.LIBRARY}"
        if command.world:
            environ |= _launchers_variables(command.world, self.rank)
        return environ

    @property
    def sources(self) -> list[Any]:
        """What to wait on."""
        return [self._listener, *self._output, *self._connections]

    def read(self, source: Any) -> Iterator[tuple[Connection, Any]]:
        """Takes what is ready there, and yields the messages."""
        if source is self._listener:
            peer, _ = source.accept()
            _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            with peer:
                self._connections += [Connection(peer.detach())] if user == os.geteuid() else []
        elif source in self._output:
            self._keep(os.read(source.fileno(), _LONGEST_LINE))
        else:
            try:
                while source.poll():
                    yield source, source.recv()[1]
            except (EOFError, OSError):
                self._connections.remove(source)
                self.working.discard(source)
                self.compiling.pop(source, None)
                source.close()

    def _keep(self, data: bytes) -> None:
        self._output = self._output if data else []
        *lines, self._partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        if not data or len(self._partial) > _LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        self._tail += (lines := [line for line in lines if line.strip()])
        self._first_error = self._first_error or [*filter(_ERROR.search, lines)][:1]
        if self._log:
            self._log.write(b"".join(b"[%s] %s\n" % (self.name.encode(), line) for line in lines))

    def last_lines(self) -> list[str]:
        """Also its first error. A server's last lines only say that another of its processes has died."""
        lines = [*(line + b" [...]" for line in self._first_error if line not in self._tail), *self._tail]
        return [redact(_COLOUR.sub(b"", line).decode(errors="replace"))[:300] for line in lines]

    def kill(self) -> None:
        """Also those of its processes that have left its group, as daemons do."""
        mark = os.fsencode(f"{messages.ASSIGNMENT}={self._directory}/")
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._keep(b"")
        for connection in self._connections:
            connection.close()
        self._resources.close()
        self.state, self.events = "over", list(journal.events(self._directory / "journal"))
        for name in ("tmp", "inductor", "triton", "cache"):  # later ranks may still want what its layer has
            shutil.rmtree(self._directory / name, ignore_errors=True)


def _write_rocminfo(directory: Path, profile: Profile) -> None:
    """Libraries such as AITER ask that program for the GPU."""
    text = f"Agent 1\n  Name: {profile.target}\n  Device Type: GPU\n  Compute Unit: {profile.compute_units}"
    text += f"\n  Pool 1\n    Size: {(size := DeviceProperties.of(profile).total_memory >> 10)}({size:#x}) KB"
    (directory / "rocminfo").write_text(f"#!/bin/sh\necho {shlex.quote(text)}\n")
    (directory / "rocminfo").chmod(0o755)


def _launchers_variables(world: messages.World, rank: int) -> dict[str, str]:
    """A program may ask torchrun's, Slurm's or Open MPI's."""
    node, local = divmod(rank, world.per_node)
    numbers = {
        **dict.fromkeys(("SLURM_PROCID", "OMPI_COMM_WORLD_RANK"), rank),
        **dict.fromkeys(("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"), world.size),
        **dict.fromkeys(("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"), local % DEVICE_COUNT),
        **dict.fromkeys(("SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"), world.per_node),
        **dict.fromkeys(("NNODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"), world.nodes),
        **dict.fromkeys(("NODE_RANK", "SLURM_NODEID"), node),
    }
    return world.variables(rank) | {name: str(number) for name, number in numbers.items()}
