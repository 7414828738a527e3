"""One execution of a user's command, as one rank on one profile: its processes, output and messages."""

import collections
import os
import pickle
import secrets
import shlex
import shutil
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from torchext import settings
from torchext.errors import BuildError, Explained
from torchext.gpu import native
from torchext.gpu.properties import DEVICE_COUNT, DeviceProperties
from torchext.job import journal
from torchext.job.compilers import miss_of
from torchext.processes.logs import Log
from torchext.processes.supervision import Silence
from torchext.redaction import secrets_in
from torchext.rehearsal import messages
from torchext.rehearsal.command import Call, Command
from torchext.rehearsal.output import LONGEST_LINE, Output
from torchext.sandbox import hub, keeper, layers, network
from torchext.sandbox.access import Refusal
from torchext.sandbox.programs import Compile
from torchext.sandbox.sandbox import Sandbox
from torchext.targets import Profile
from torchext.targets.installed import is_rocm_torch


@dataclass(frozen=True)
class Setting:
    """What all the runs of one command share."""

    sandbox: Sandbox
    serve: bytes
    variables: Callable[[Profile], Mapping[str, str]]
    log: Log | None


@dataclass(eq=False)
class Run:
    command: Command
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
    refused: collections.Counter[Refusal] = field(default_factory=collections.Counter)
    is_stuck: bool = False  # it has got no further since the last of those
    skipped: dict[str, None] = field(default_factory=dict)  # its requests to change the Hub
    returned: messages.Returned | None = None
    error: Explained | None = None
    hang: str = ""
    status: int | None = None  # once all its processes have ended; 0 if it was stopped

    @property
    def name(self) -> str:
        return f"{self.profile.name}, rank {self.rank}" if self.rank else self.profile.name

    def start(self, setting: Setting, steps: int | None) -> None:
        typed = [] if isinstance(self.command, Call) else [*self.command.words]
        self._resources, self.output = (
            ExitStack(),
            Output(self.name, setting.log, secrets_in(typed, os.environ)),
        )
        self._connections: list[Connection] = []
        self._directory = directory = setting.sandbox.root / secrets.token_hex(3)
        self.layer = layers.layer_of(directory)
        for name in ("journal", "bin"):
            (directory / name).mkdir(parents=True)
        _write_rocminfo(directory / "bin", self.profile)
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address := f"\0torchext-{secrets.token_hex(8)}")
        self._listener.listen()
        function = pickle.dumps(self.command.function) if isinstance(self.command, Call) else None
        given = messages.Assignment(
            self.profile,
            self.command.label,
            self.rank,
            steps,
            self.command.gpus,
            setting.sandbox.root,
            address,
            setting.serve,
            function,
            setting.sandbox.tells_of_compilers,
        )
        (directory / "assignment").write_bytes(pickle.dumps(given))
        started = setting.sandbox.start(
            self.command.words, self._environment(setting), directory, f"@{address[1:]}"
        )
        self._keeper, printed = self._resources.enter_context(started)
        self._printed, self._pid, self._is_stopped = [printed], 0, False
        self._silence = Silence(self.command.idle)
        self.state, self.active = "running", time.monotonic()

    def _environment(self, setting: Setting) -> dict[str, str]:
        directory, command, variables = self._directory, self.command, setting.variables(self.profile)
        environ = {name: value for name, value in os.environ.items() if not name.startswith("_TORCHEXT_")}
        environ.pop("TRITON_INTERPRET", None)
        environ |= {
            messages.ASSIGNMENT: str(directory / "assignment"),
            journal.VARIABLE: str(directory / "journal"),
            settings.ENABLE: "0",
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
        firsts = {"PATH": directory / "bin", "PYTHONPATH": Path(__file__).with_name("site")}
        if isinstance(command, Call):  # it starts its own agent, and sees all the virtual devices
            environ |= {"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": ""}
            del firsts["PYTHONPATH"]
        environ |= {
            name: os.pathsep.join(filter(None, [str(first), environ.get(name)]))
            for name, first in firsts.items()
        }
        if is_rocm_torch():
            environ |= native.loader_variables(directory / "bin", environ)
        if command.world:
            environ |= _launchers_variables(command.world, self.rank)
        return environ

    @property
    def sources(self) -> list[Any]:
        """What to wait on. Of those that are ready together, a compile is read before a refusal."""
        return [
            self._listener,
            *self._connections,
            *([self._keeper] if self.status is None else []),
            *self._printed,
        ]

    def messages(self) -> Iterator[tuple[Connection, Any]]:
        """Those that are waiting, and all that are left once its processes have ended."""
        while ready := wait(sources := self.sources, 0):
            for process, message in (
                each for source in sources if source in ready for each in self._read(source)
            ):
                self._hear(message)
                yield process, message
            if self.status is None:
                break

    def _read(self, source: Any) -> Iterator[tuple[Connection, Any]]:
        if source is self._listener:
            peer, _ = source.accept()
            _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            with peer:
                self._connections += [Connection(peer.detach())] if user == os.geteuid() else []
        elif source in self._printed:
            self.output.add(data := os.read(source.fileno(), LONGEST_LINE))
            self._printed = self._printed if data else []
        else:
            try:
                while source.poll():
                    kind, message = source.recv()
                    if kind != "message":  # from its keeper
                        raise message if kind == "error" else BuildError(f"the sandbox failed with {message}")
                    yield source, message
            except (EOFError, OSError):
                if source is not self._keeper:
                    self._connections.remove(source)
                    self.working.discard(source)
                    self.compiling.pop(source, None)
                    source.close()
                elif self.status is None:
                    raise BuildError(f"the sandbox of {self.command.label} was killed") from None

    def _hear(self, message: object) -> None:
        match message:
            case keeper.Began(pid):
                self._pid = pid
            case keeper.Ended(status):
                self.status = 0 if self._is_stopped and status == -signal.SIGKILL else status
            case Refusal():
                self.refused[message] = self.refused.pop(message, 0) + 1  # the latest comes last
                self.is_stuck = True
            case network.Reached(allow):
                for each in [each for each in self.refused if each.allow == allow]:
                    del self.refused[each]
            case Compile():
                self.events.append(("miss", *astuple(miss_of(message))))
            case hub.Skipped(request):
                self.skipped[request] = None
            case messages.Returned():
                self.returned = message
            case Explained():
                self.error = message
            case _:
                self._silence = Silence(self.command.idle)

    def abort_if_hung(self) -> None:
        """A `Call` then prints its stack."""
        if self._pid and not self.hang and (hang := self._silence.hang(self._pid)):
            self.hang = hang
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGABRT)

    def stop(self) -> None:
        with suppress(OSError):
            if not self._is_stopped:
                self._keeper.send(None)
        self._is_stopped = True

    def close(self) -> None:
        self._resources.close()
        self.output.add(b"")
        for connection in self._connections:
            connection.close()
        # A compiler that Python started is known both to the journal and to the keeper.
        written = collections.Counter(journal.events(self._directory / "journal"))
        self.state, self.events = "over", [*(written | collections.Counter(self.events)).elements()]
        for name in ("inductor", "triton", "cache"):  # later ranks may still want what its layer has
            shutil.rmtree(self._directory / name, ignore_errors=True)


def _write_rocminfo(directory: Path, profile: Profile) -> None:
    """AITER, FlyDSL and hipcc ask these programs for the GPU."""
    text = f"Agent 1\n  Name: {profile.target}\n  Device Type: GPU\n  Compute Unit: {profile.compute_units}"
    text += f"\n  Pool 1\n    Size: {(size := DeviceProperties.of(profile).total_memory >> 10)}({size:#x}) KB"
    for name, answer in {"rocminfo": text, "rocm_agent_enumerator": profile.target}.items():
        (directory / name).write_text(f"#!/bin/sh\necho {shlex.quote(answer)}\n")
        (directory / name).chmod(0o755)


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
