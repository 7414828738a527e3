"""The parent of a command. It answers for the command's calls, and outlives torchext only to end them all."""

import ctypes
import errno
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from torchext.errors import UnsupportedError
from torchext.processes import send
from torchext.processes.family import descendants, kill_all
from torchext.processes.supervision import supervised
from torchext.sandbox import gateway
from torchext.sandbox.access import Access
from torchext.sandbox.layers import LIBRARY
from torchext.sandbox.network import Network
from torchext.sandbox.starts import Starts, Unseen
from torchext.sandbox.watch import Watch

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


@dataclass(frozen=True)
class Orders:
    words: Sequence[str]
    environ: Mapping[str, str]
    access: Access
    root: Path
    lifeline: int  # when this can be read, the command is to end
    layer: Path | None  # the command's, if its compilers are to be told of


class Began(NamedTuple):
    pid: int


class Ended(NamedTuple):
    """The command has, and so have all the processes that it started."""

    status: int


def keep(orders: Orders) -> NoReturn:
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    network = Network(orders.access, orders.root, _tell)
    watch = Watch(network, Starts(orders.layer, _tell) if orders.layer else None)
    with ExitStack() as stack:
        (mark := orders.root / "keepers" / str(os.getpid())).touch()
        stack.callback(mark.unlink, missing_ok=True)
        stack.callback(watch.objects.remove)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN))
        environ = {**orders.environ, **gateway.variables(listener, orders.access, orders.root)}
        _in_background(_serve_gateway, listener, network, orders.root)

        starter = _watched_thread(watch, is_optional=orders.access.is_open)
        # With a preexec_fn it forks. A vfork may hold the GIL, which the answer to its execve needs.
        starting = supervised(orders.words, env=environ, preexec_fn=os.getpid if watch.starts else None)
        command = starter.submit(stack.enter_context, starting).result()
        _tell(Began(command.pid))
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _kill_all)
        _in_background(_outlive, orders.lifeline)
        while (ended := os.wait())[0] != command.pid:
            continue
        command.returncode = os.waitstatus_to_exitcode(ended[1])
        _kill_all()
        with suppress(ChildProcessError):
            while True:
                os.wait()
    _tell(Ended(command.returncode))
    os._exit(0)


def _watched_thread(watch: Watch, is_optional: bool) -> ThreadPoolExecutor:
    """A filter holds for one thread and all that it starts, so another thread can answer it."""
    library, watched = ctypes.CDLL(str(LIBRARY), use_errno=True), ThreadPoolExecutor(1)

    def call(name: str, *arguments: int) -> int:
        if (result := library[name](*arguments)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(result)

    try:
        listener = watched.submit(call, "torchext_watch", bool(watch.starts)).result()
        _in_background(watch.serve, library, listener)
        watched.submit(call, "torchext_try_watch").result()
    except OSError as error:
        # A process can have one watcher. Within a command of ours, that one's keeper answers for this too.
        if is_optional or (error.errno == errno.EBUSY and "_TORCHEXT_LAYERS" in os.environ):
            if watch.starts:
                _tell(Unseen("compilers that Python did not start itself; seeing those needs Linux 5.5"))
            return ThreadPoolExecutor(1)
        raise UnsupportedError(
            "this machine cannot keep the command from the network and from other processes",
            evidence=[f"seccomp's user notification: {error.strerror}"],
            hint="use Linux 5.5 or later; with --allow-host all it runs, and can reach and change anything",
        ) from None
    return watched


def _serve_gateway(listener: socket.socket, network: Network, root: Path) -> NoReturn:
    def attend(connection: socket.socket) -> None:
        from torchext.sandbox.proxy import Proxy  # most commands never come here

        with connection, suppress(OSError):
            Proxy(connection, network, root)

    while True:
        _in_background(attend, listener.accept()[0])


def _outlive(lifeline: int) -> None:
    with suppress(OSError):
        os.read(lifeline, 1)
    _kill_all()


def _kill_all(*_: object) -> None:
    kill_all(lambda: descendants([os.getpid()]))


def _tell(message: object) -> None:
    with suppress(OSError):  # torchext is gone
        send(message)


def _in_background(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
