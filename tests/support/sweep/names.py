"""Uses each public name of torch.cuda, torch.accelerator and torch.distributed, as rank 0 of two."""

import contextlib
import datetime
import inspect
import os
import random
import types
import warnings

import torch
import torch.distributed as dist
from torch import cuda

from support.sweep.forks import in_fork
from torchext.gpu.state import VirtualGpu


def _tensor(size=4):
    return torch.ones(size, device="cuda")


def _pair():
    return [_tensor(), _tensor()]


def _captured():
    with cuda.graph(graph := cuda.CUDAGraph()):
        _tensor()
    return graph


def _accelerator_graph():
    with torch.Stream(), (graph := torch.accelerator.Graph()):
        _tensor()
    return graph


def _recorded():
    (event := cuda.Event(enable_timing=True)).record()
    return event


def _layer():
    return torch.nn.Linear(4, 4, device="cuda")


# A value for each parameter without a default, by its name.
_VALUES = {
    **dict.fromkeys(("tensor", "input_tensor", "input", "output", "obj"), _tensor),
    **dict.fromkeys(
        ("tensor_list", "tensors", "input_list", "input_tensor_list", "output_tensor_list"), _pair
    ),
    **dict.fromkeys(("device", "seed", "debug_mode", "res", "group_rank", "global_rank"), int),
    **dict.fromkeys(("stream_ptr", "data_ptr", "size"), lambda: 512),
    **dict.fromkeys(("hook", "cb", "callback", "handler"), lambda: lambda *_: None),
    **dict.fromkeys(("name", "msg", "scheme"), lambda: "a"),
    **dict.fromkeys(("path", "debug_path"), lambda: os.devnull),
    **dict.fromkeys(("event", "end_event"), _recorded),
    "output_tensor": lambda: _tensor(8),
    "object_list": lambda: [1, 2],
    "peer_device": lambda: 1,
    "fraction": lambda: 0.5,
    "stream": lambda: cuda.Stream(),
    "pool": lambda: cuda.MemPool(),
    "cuda_graph": lambda: cuda.CUDAGraph(),
    "mem_ptr": lambda: cuda.caching_allocator_alloc(512),
    "new_state": lambda: cuda.get_rng_state(),
    "new_states": lambda: cuda.get_rng_state_all(),
    "generator": lambda: cuda.default_generators[0],
    "group": lambda: dist.group.WORLD,
    "backend": lambda: "nccl",
    "device_type": lambda: "cuda",
    "mesh_shape": lambda: (2,),
    "timeout": lambda: datetime.timedelta(seconds=1),
    "reduceOp": lambda: dist.ReduceOp.SUM,
    "ranks_per_subgroup_list": lambda: [[0], [1]],
    "ranks_to_exclude": lambda: [1],
    "url": lambda: "env://",
}

# Where those do not serve. Each takes the function.
_CALLS = {
    "cuda.make_graphed_callables": lambda f: f(_layer(), (_tensor(),))(_tensor()).sum().backward(),
    "cuda.CUDAPluggableAllocator": lambda f: f("libc.so.6", "malloc", "free"),
    "cuda.change_current_allocator": lambda f: f(cuda.CUDAPluggableAllocator("libc.so.6", "malloc", "free")),
    "cuda.CudaError": lambda f: f(0),
    "cuda.CUDAGraph().retain_object": lambda f: f(1),
    "cuda.nvtx.range_end": lambda f: f(cuda.nvtx.range_start("a")),
    "cuda.cudart().cudaHostRegister": lambda f: cuda.check_error(f(torch.ones(4).data_ptr(), 16, 0)),
    "cuda.cudart().cudaHostUnregister": lambda f: cuda.check_error(f(0)),
    "cuda.cudart().cudaGetErrorString": lambda f: f(cuda.cudart().cudaError(0)),
    **{f"cuda.cudart().cuda{name}": lambda f: f(0) for name in ("MemGetInfo", "Error", "StreamDestroy")},
    "cuda.cudart().cudaStreamCreate": lambda f: f(torch.zeros(1, dtype=torch.int64).data_ptr()),
    "cuda.Event().from_ipc_handle": lambda f: f(0, bytes(64)),
    "cuda.default_generators[0].manual_seed": lambda f: f(1),
    "cuda.default_generators[0].set_offset": lambda f: f(4),
    "cuda.default_generators[0].philox_state": lambda f: f(4),
    "cuda.default_generators[0].set_state": lambda f: f(cuda.get_rng_state()),
    "cuda.default_generators[0].graphsafe_set_state": lambda f: f(cuda.default_generators[0].clone_state()),
    **{
        f"distributed.{name}": lambda f: f(_tensor(), 1)
        for name in ("send", "isend", "recv", "irecv", "reduce")
    },
    **{f"distributed.{name}_object_list": lambda f: f([1], 1) for name in ("send",)},
    "distributed.recv_object_list": lambda f: f([], 1),
    "distributed.broadcast": lambda f: f(_tensor(), 0),
    "distributed.gather": lambda f: f(_tensor(), _pair()),
    "distributed.scatter": lambda f: f(_tensor(), _pair()),
    "distributed.gather_object": lambda f: f(1, [None, None]),
    "distributed.scatter_object_list": lambda f: f([None], [1, 2]),
    **{
        f"distributed.gather_{name}": lambda f: f(_tensor(), _tensor(8)) for name in ("single", "into_tensor")
    },
    **{
        f"distributed.reduce_scatter_{name}": lambda f: f(_tensor(), _tensor(8))
        for name in ("single", "tensor")
    },
    "distributed.all_gather_coalesced": lambda f: f([_pair(), _pair()], _pair()),
    "distributed.P2POp": lambda f: f(dist.isend, _tensor(), 1),
    "distributed.batch_isend_irecv": lambda f: [w.wait() for w in f([dist.P2POp(dist.isend, _tensor(), 1)])],
    "distributed.monitored_barrier": lambda f: f(dist.new_group(backend="gloo")),
    "distributed.DeviceMesh": lambda f: f("cuda", [0, 1]),
    "distributed.Backend": lambda f: f("nccl"),
    "distributed.new_subgroups": lambda f: f(1),
    "distributed.split_group": lambda f: dist.all_reduce(_tensor(), group=f(split_ranks=[[0, 1]])),
    "distributed.get_node_local_rank": lambda f: f(0),
    "distributed.set_debug_level": lambda f: f(dist.DebugLevel.OFF),
    "distributed.init_process_group": lambda f: (dist.destroy_process_group(), f(rank=0, world_size=2)),
    "distributed.rendezvous": lambda f: f("env://", 0, 2),
}

# The first waits for a person. The others are DDP's, and a type.
_UNUSED = {f"distributed.{name}" for name in ("breakpoint", "Reducer", "Logger", "GroupName")}


def _torchs(base):
    """The class that the virtual GPU has replaced."""
    return base and base.__subclasses__()[0]


def _owners():
    """Each with the function that makes it, and what lists its names."""
    natives = torch._C
    modules = {name: getattr(torch, name) for name in ("cuda", "accelerator", "distributed")}
    modules |= {f"cuda.{name}": getattr(cuda, name) for name in ("nvtx", "profiler")}
    owners = {name: (lambda module=module: module, module) for name, module in modules.items()}
    objects = {
        "cuda.Stream()": (cuda.Stream, _torchs(natives._CudaStreamBase)),
        "cuda.Event()": (_recorded, _torchs(natives._CudaEventBase)),
        "cuda.CUDAGraph()": (_captured, _torchs(natives._CUDAGraph)),
        "cuda.MemPool()": (cuda.MemPool, _torchs(natives._MemPool)),
        "cuda.default_generators[0]": (lambda: cuda.default_generators[0], torch.Generator),
        "cuda.get_device_properties()": (
            cuda.get_device_properties,
            getattr(natives, "_CudaDeviceProperties", None),
        ),
        "cuda.cudart()": (cuda.cudart, getattr(natives, "_cudart", None)),
        "accelerator.Graph()": (_accelerator_graph, _torchs(getattr(natives, "_acceleratorGraph", None))),
    }
    return owners | {name: pair for name, pair in objects.items() if pair[1]}


def _is_used(name, value):
    """Not what is only imported there, nor the native classes of c10d, which its functions make."""
    home = getattr(value, "__module__", None) or "torch"
    home = "torch" if home == "functools" else home
    is_native = (
        isinstance(value, type) and home.startswith(("torch._C", "torch.distributed")) and name not in _CALLS
    )
    return (
        callable(value)
        and home.startswith("torch")
        and not (is_native and name.startswith("dist"))
        and name not in _UNUSED
    )


def _use(name, make, attribute):
    dist.init_process_group("nccl", rank=0, world_size=2, device_id=torch.device("cuda", 0))
    if not _is_used(name, value := getattr(make(), attribute)):
        return
    if name in _CALLS:
        result = _CALLS[name](value)
    else:
        parameters = []
        with contextlib.suppress(ValueError):
            parameters = inspect.signature(value).parameters.values()
        needed = [
            each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name
        ]
        result = value(*(_VALUES[each]() for each in needed))
    if hasattr(result, "__enter__"):
        with result:
            _tensor()


def walk(share=1):
    """For each name, None or what it raised."""
    warnings.simplefilter("ignore")
    VirtualGpu.current.ask = lambda question: None  # as if the other rank had ended
    return {
        f"{owner}.{name}": in_fork(_use, f"{owner}.{name}", make, name)
        for owner, (make, listed) in _owners().items()
        for name in getattr(listed, "__all__", None) or dir(listed)
        if not name.startswith("_") and not isinstance(getattr(listed, name, None), types.ModuleType)
        if random.Random(name).random() < share
    }
