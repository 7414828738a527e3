"""What the runs of one build share, and how each is started under its keeper."""

import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

from torchext.processes import Scratch
from torchext.processes.child import python_running
from torchext.processes.supervision import OWN_GROUP, fill_standard_streams, starting
from torchext.sandbox import gateway, trackers
from torchext.sandbox.access import Access, Rule
from torchext.sandbox.keeper import Orders, keep
from torchext.sandbox.layers import Layers, layer_of


class Sandbox:
    """A command writes to `ours` in place. With `tells_of_compilers`, its keeper sends each `Compile`."""

    def __init__(
        self, scratch: Scratch, access: Access, ours: Iterable[Path] = (), tells_of_compilers: bool = False
    ) -> None:
        self._scratch, self._access, self.tells_of_compilers = scratch, access, tells_of_compilers
        self._layers = Layers(scratch.path, ours, _downloads(), is_optional=access.allow_writes)
        self.root = self._layers.root
        (self.root / "keepers").mkdir()
        gateway.make_certificate(self.root)

    @contextmanager
    def start(
        self, words: Sequence[str], environ: Mapping[str, str], directory: Path, *sockets: str
    ) -> Iterator[tuple[Connection, IO[bytes]]]:
        """Gives the keeper's connection and the command's output. `directory` is the run's own, under `root`.

        Whatever is sent to the keeper ends the command, and so does the end of the block or of this process.
        The command may also reach `sockets`.
        """
        fill_standard_streams()
        environ = {
            **environ,
            **trackers.variables(directory),
            **self._layers.variables(directory, environ.get("LD_PRELOAD")),
            "HF_HUB_DISABLE_XET": "1",  # it would pass by the layer and the gateway
        }
        access = replace(self._access, hosts=(*self._access.hosts, *map(Rule, sockets)))
        ours, theirs = Pipe()
        with theirs, starting:
            layer = layer_of(directory) if self.tells_of_compilers else None
            orders = Orders(self._layers.command(words), environ, access, self.root, theirs.fileno(), layer)
            keeper = subprocess.Popen(
                [*python_running("torchext.processes.child", "serve"), str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *self._scratch.holders],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                **OWN_GROUP,
            )
        with keeper, ours:
            ours.send((keep, (orders,)))
            assert keeper.stdout
            yield ours, keeper.stdout


def _downloads() -> list[Path]:
    """What one rank fetches from the Hub serves the others."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    places = [home, *map(os.environ.get, ("HF_HUB_CACHE", "HF_DATASETS_CACHE"))]
    return [Path(os.path.expanduser(place)) for place in places if place]
