"""Torch's store listens on every address, whichever it is given. This one keeps to the loopback."""

import socket
import sys

import torch.distributed as dist

_ports = set()  # a process may open one store several times


class TCPStore(dist.TCPStore):
    def __init__(self, host_name, port, world_size=None, is_master=False, *args, **kwargs):
        if is_master and port not in _ports and "master_listen_fd" not in kwargs:
            listener = socket.create_server(("127.0.0.1", port))
            port, kwargs["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, world_size, is_master, *args, **kwargs)
        _ports.add(self.port)


dist.TCPStore = sys.modules["torch.distributed.rendezvous"].TCPStore = TCPStore
