"""Patch group: a rank runs without the others. Its groups keep their backends' names, and connect to nothing.

What one rank broadcasts or sends really arrives, by way of the build, if it is an object or a few integers.
For all else, every other rank is taken to have what this one has, and the result counts as a guess.
"""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from torchext.gpu import ddp, memory
from torchext.gpu.device import define
from torchext.gpu.operators import replace
from torchext.gpu.stand_ins import nothing, refused, untraced
from torchext.gpu.state import Barrier, Fetch, Group, Peer, Post, VirtualGpu
from torchext.needs import private
from torchext.patching import Patches

_BACKEND = "virtual"
_MOST_SENT = 64 << 20  # bytes
_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_")


def _host(tensor: Any) -> Any:
    """Its values, or None."""
    return tensor if tensor.is_cpu else memory.values(tensor) if memory.has_values(tensor) else None


def _put(tensor: Any, values: Any, *, guessed: bool = True) -> None:
    if tensor.is_cpu and values is not None:
        tensor.detach().copy_(values.view(tensor.shape))
    elif values is not None and memory.is_small(tensor):
        is_sure = not guessed and (memory.is_known(tensor) or memory.fills_storage(tensor))
        memory.values(tensor).copy_(values.view(tensor.shape))
        memory.mark(tensor, guessed=not is_sure)
    else:
        memory.forget(tensor)


def _is_sent(tensor: Any) -> bool:
    """Both sides must agree on this."""
    return bool(tensor.nbytes <= _MOST_SENT and (tensor.is_cpu or not tensor.is_floating_point()))


def _post(tensor: Any, channel: Any) -> None:
    if not _is_sent(tensor):
        return
    posted = None
    if (values := _host(tensor)) is not None and tensor.numel():
        data = values.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        posted = data, tensor.is_cpu or memory.is_known(tensor)
    VirtualGpu.current.tell(Post(dist.get_rank(), channel, posted))


def _fetch(tensor: Any, sender: int, channel: Any) -> None:
    posted = VirtualGpu.current.ask(Fetch(dist.get_rank(), sender, channel)) if _is_sent(tensor) else None
    if posted and len(posted[0]) == tensor.nbytes:
        _put(tensor, torch.frombuffer(bytearray(posted[0]), dtype=tensor.dtype), guessed=not posted[1])
    else:
        memory.forget(tensor)


def _exchange(name: str, given: dict[str, Any], group: Any, ranks: tuple[int, ...]) -> None:
    """The operator's first argument is what it writes, and its second, if any, what it reads."""
    first, second = (tree_leaves(value) for value in list(given.values())[:2])
    me = dist.get_rank()
    if "barrier" in name:
        if ranks[0] == 0:
            VirtualGpu.current.ask(Fetch(me, 0, Barrier(ranks)))
    elif name == "send":
        VirtualGpu.current.tell(Peer(peer := ranks[given["dst"]]))
        _post(first[0], (ranks, peer, given["tag"]))
    elif name == "recv_":
        VirtualGpu.current.tell(Peer(peer := ranks[given["src"]]))
        _fetch(first[0], peer, (ranks, me, given["tag"]))
    elif name in ("broadcast_", "scatter_") and (root := ranks[given["root_rank"]]) != me:
        _fetch(first[0], root, ranks if name == "broadcast_" else (ranks, me))
    elif name == "broadcast_":
        _post(first[0], ranks)
    elif name == "scatter_":
        for rank, part in zip(ranks, second, strict=True):
            _post(part, (ranks, rank))
        _put(first[0], _host(second[group.rank()]))
    elif name in _IN_PLACE:
        is_sum = given["reduce_op"].op() == int(dist.ReduceOp.SUM)
        for tensor in first:
            values = _host(tensor)
            _put(tensor, values * len(ranks) if is_sum and values is not None else values)
    else:
        _guess(name, first, second, group)


def _guess(name: str, outputs: list[Any], inputs: list[Any], group: Any) -> None:
    """Gathering repeats this rank's tensor. Scattering repeats the part of it that is this rank's own."""
    size, has_parts = group.size(), "scatter" in name or "alltoall" in name
    if has_parts and len(inputs) >= size and len(inputs) % size == 0 and "coalesced" not in name:
        inputs, has_parts = inputs[group.rank() :: size], False
    for number, output in enumerate(outputs):
        source = inputs[number % len(inputs)]
        values = (
            _host(source)
            if isinstance(source, torch.Tensor) and (output.is_cpu or memory.is_small(output))
            else None
        )
        if values is not None and values.numel():
            values = values.detach().reshape(-1)
            values = values.tensor_split(size)[group.rank()] if has_parts else values
            values = values.repeat(-(-output.numel() // max(len(values), 1)))[: output.numel()]
        _put(output, values if values is not None and values.numel() == output.numel() else None)


def _kernel(schema: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    group = dist.ProcessGroup.unbox(given["process_group"])
    name = schema.name.removeprefix("c10d::")
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if group.size() > 1:
            _exchange(name, given, group, _members(group))
        elif any(word in name for word in ("gather", "scatter", "alltoall")):  # a rank alone gets its own
            for output, source in zip(tree_leaves(args[0]), tree_leaves(args[1]), strict=True):
                output.detach().copy_(source.detach().reshape(output.shape))
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return (None, work, (args[0], work))[len(schema.returns)]


@functools.cache
def _members(group: Any) -> tuple[int, ...]:
    VirtualGpu.current.tell(Group(ranks := tuple(dist.get_process_group_ranks(group))))
    return ranks


def _fake_backend(options: Any, _: Any) -> Any:
    fake = torch._C._distributed_c10d.FakeProcessGroup
    return fake._create_internal(options.group_rank, options.group_size, fake.Options())


def _faking(original: Any) -> Any:
    """Only what is made is fake. The program is told the backend that it asked for."""
    c10d = private("distributed.distributed_c10d")

    def helper(size: int, rank: Any, ranks: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        VirtualGpu.current.tell(Group(()))
        group, store = original(size, rank, ranks, _BACKEND, *args, **kwargs)
        if store is not None:
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
        return group, store

    return helper


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[tuple[Any, int, int]]:
    rank = rank if rank >= 0 else int(os.environ["RANK"])
    yield dist.HashStore(), rank, world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    c10d = private("distributed.distributed_c10d")
    dist.Backend.register_backend(_BACKEND, _fake_backend, extended_api=True, devices=["cpu", "cuda"])
    patches.wrap(c10d, "_new_process_group_helper", _faking, needs=["backend"])
    patches.set(c10d, "rendezvous", _rendezvous)
    # RCCL has ranks outside a new group take part in making it, and a fake backend cannot.
    define(patches, c10d, "_get_split_source", nothing)
    if hasattr(dist, "shrink_group"):
        define(patches, dist, "shrink_group", refused("torch.distributed.shrink_group"))
    ddp.install(patches)
    for name in torch._C._dispatch_get_all_op_names():
        schema = name.startswith("c10d::") and torch._library.utils.lookup_op(name)._schema
        if schema and any(argument.name == "process_group" for argument in schema.arguments):
            for key in ("CPU", "CUDA"):
                replace(name, untraced(functools.partial(_kernel, schema)), key)
