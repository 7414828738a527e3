"""A server that spans several nodes runs whole on one machine. Each rank gets the device and the neighbours
that it has on its own node.
"""

import os
import socket
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch.distributed as dist

from torchext.gpu.properties import DEVICE_COUNT
from torchext.gpu.stand_ins import nothing
from torchext.gpu.state import Barrier, Fetch, Group, Post, VirtualGpu
from torchext.patching import Patches
from torchext.rehearsal import messages

_LAYOUT = "_TORCHEXT_VLLM_NODES"  # a rank that is the first of its node, and how many a node has

# None of these is in vLLM's key.
_ON_ONE_NODE: dict[str, Any] = {
    "nnodes": 1,
    "node_rank": 0,
    "headless": False,
    "master_addr": "127.0.0.1",
    "data_parallel_backend": "mp",
    **dict.fromkeys(f"data_parallel_{name}" for name in ("address", "size_local", "rank", "start_rank")),
    **{f"data_parallel_{name}_lb": False for name in ("external", "hybrid", "multi_port_external")},
}


def gather(arguments: Any) -> None:
    """Makes those of any one node, parsed or as `EngineArgs`, into those of a node that has all ranks."""
    given = vars(arguments)
    if given.get("distributed_executor_backend") == "external_launcher":  # then torchrun starts each rank
        return
    if layout := _layout_of(given):
        os.environ[_LAYOUT] = "{} {}".format(*layout)
    given.update({name: value for name, value in _ON_ONE_NODE.items() if name in given})
    if given.get("distributed_executor_backend") == "ray":
        given["distributed_executor_backend"] = "mp"


def _layout_of(given: dict[str, Any]) -> tuple[int, int] | None:
    replica = 1
    for kind in ("tensor", "pipeline", "prefill_context"):
        replica *= given.get(f"{kind}_parallel_size") or 1
    ranks, nodes = replica * (given.get("data_parallel_size") or 1), given.get("nnodes") or 1
    if ranks % nodes:
        raise SystemExit(f"torchext: --nnodes {nodes} does not divide the server's {ranks} ranks")
    if given.get("data_parallel_external_lb") or given.get("data_parallel_rank") is not None:
        return 0, min(replica, ranks // nodes)  # each replica is a server of its own
    if nodes > 1:
        return 0, ranks // nodes
    uses_ray = "ray" in (given.get("distributed_executor_backend"), given.get("data_parallel_backend"))
    if (replicas := given.get("data_parallel_size_local")) and not uses_ray:
        return replica * (given.get("data_parallel_start_rank") or 0), replica * replicas
    if uses_ray or replicas == 0:  # the command does not say, so each node is taken to be filled in turn
        gpus = messages.assignment().gpus or DEVICE_COUNT
        return 0, gpus // replica * replica or gpus
    return None


def place(rank: int) -> tuple[int, int]:
    """Its node and its device."""
    if _LAYOUT not in os.environ:
        return 0, rank
    first, per_node = map(int, os.environ[_LAYOUT].split())
    return divmod(rank - first, per_node)


def find_neighbours(patches: Patches, module: Any) -> None:
    def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
        is_torchs = isinstance(group, dist.ProcessGroup)
        ranks = dist.get_process_group_ranks(group) if is_torchs else range(group.world_size)
        return [place(rank)[0] == place(ranks[source_rank])[0] for rank in ranks]

    patches.set(module, "in_the_same_node_as", in_the_same_node_as)


def meet_privately(patches: Patches, module: Any) -> None:
    """Torch's store would listen on every address."""

    def listening(create: Any) -> Any:
        def call(host: str, port: int, listen_socket: Any = None, **kwargs: Any) -> Any:
            if kwargs.get("is_master") and listen_socket is None:
                listen_socket = socket.create_server(("127.0.0.1", port))
                port = listen_socket.getsockname()[1]
            return create(host, port, listen_socket, **kwargs)

        return call

    patches.wrap(module, "create_tcp_store", listening, needs=["host", "port", "listen_socket"])


def place_replicas(patches: Patches, module: Any) -> None:
    """Each data-parallel replica goes on by itself, since a virtual GPU's sums do not reach the others."""
    config = module.ParallelConfig

    def placing(index: Any) -> Any:
        return lambda *args, **kwargs: place(index(*args, **kwargs))[1]

    def no_group(_: Any, return_store: bool = False) -> Any:
        return (None, None) if return_store else None

    def sync_dp_state(_: Any, dp_group: Any, has_unfinished: bool, pending_pause: bool) -> tuple[bool, bool]:
        return has_unfinished, pending_pause

    patches.wrap(config, "get_local_gpu_index", placing)
    patches.set(config, "stateless_init_dp_group", no_group)
    patches.set(config, "sync_dp_state", sync_dp_state)


def assume_equal_batches(patches: Patches, module: Any) -> None:
    patches.set(module, "_skip_dp_coordination", ContextVar("skip_dp_coordination", default=True))


class _Rccl:
    disabled, nccl_version = False, 0

    def __getattr__(self, name: str) -> Any:
        return nothing


def exchange_no_tokens(patches: Patches, module: Any) -> None:
    """Replicas pass tokens to each other's experts through RCCL alone. vLLM shapes the results itself."""

    def without_rccl(exchange: Any) -> Any:
        def call(communicator: Any, *args: Any, **kwargs: Any) -> Any:
            with Patches() as meanwhile:
                meanwhile.set(communicator, "pynccl_comm", _Rccl())
                return exchange(communicator, *args, **kwargs)

        return call

    for name in ("all_gatherv", "_reduce_scatterv"):
        patches.wrap(module.CudaCommunicator, name, without_rccl)


def number_ranks_apart(patches: Patches, module: Any) -> None:
    """Each replica of a dense model counts its ranks from 0, and must not get another's messages."""

    def shifted(first: int, pass_on: Any, message: Any) -> Any:
        match message:
            case Group(ranks):
                message = Group(tuple(first + rank for rank in ranks))
            case Post(sender, channel, value):
                message = Post(first + sender, channel, value)
            case Fetch(receiver, sender, channel) if not isinstance(channel, Barrier):
                message = Fetch(first + receiver, first + sender, channel)
        return pass_on(message)

    def numbering(init_device: Any) -> Any:
        def call(worker: Any) -> Any:
            config, gpu = worker.parallel_config, VirtualGpu.current
            first = config.data_parallel_index * config.world_size
            if config.distributed_executor_backend != "external_launcher":
                gpu.tell(Group((first + worker.rank,)))
            for name in ("tell", "ask") if first and config.data_parallel_size == 1 else ():
                patches.set(gpu, name, partial(shifted, first, getattr(gpu, name)))
            return init_device(worker)

        return call

    patches.wrap(module.Worker, "init_device", numbering)
