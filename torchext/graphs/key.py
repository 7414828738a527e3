"""A graph's key: torch's own account of what the code depends on, less the host and the device index.

It is kept in parts, so that a miss can say which of them differs.
"""

import hashlib
import json
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torchext.graphs import inspection
from torchext.graphs.device_index import without_index
from torchext.targets import Profile
from torchext.targets.installed import local_software

# Settings that name places on this host, or that are read when a graph is loaded and not when it is written.
_NOT_IN_THE_CODE = re.compile(
    r"worker_|quiesce_|bundle|global_cache_dir|rocm\.(arch|rocm_home|ck_dir)|cpp\.cxx|aot_inductor\."
    r"|(use|strict)_static_\w+_launcher|static_launch_user|keep_static_cubin"
    r"|enable_(remote_)?autograd_cache|strict_autograd_cache"
)
_CONFIGS = {"inductor_config": "", "inductor_config_comms": "comms.", "autograd_config": "functorch."}
# The profile and the Triton build stand for the first; an entry that needs the others says so.
_REPLACED = ("system_info", "cpp_runtime_thread_count", "default_cuda_device_index")
# These choose layouts and kernels in torch's C++, and torch's key overlooks them.
_VARIABLES = (
    "PYTORCH_MIOPEN_SUGGEST_NHWC",
    "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM",
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
)
ATTENTION_LIBRARY = "torch.backends.cuda.preferred_rocm_fa_library()"
# Positions in a table of this process. The kernels and constants that they stand for are in the key.
_SIDE_TABLE = re.compile(r"\b(kernel_idx|constant_args_idx) = \d+")


class Input(NamedTuple):
    """One of a graph's inputs, in words."""

    name: str
    dtype: str
    shape: str
    rest: str


@dataclass(frozen=True)
class GraphKey:
    family: str  # shared by the graphs that call the same operations: the near misses
    model: str
    inputs: str
    gpu: str
    builds: Mapping[str, str]
    options: Mapping[str, str]
    # For people. These two are not part of the digest.
    profile: str
    described: Sequence[Input]

    @cached_property
    def digest(self) -> str:
        return hash_of([self.model, self.inputs, self.gpu, self.builds, self.options])

    @property
    def prefix(self) -> str:
        """How the store's keys for this graph begin."""
        return self.family + self.digest[:16]

    def earlier_forms(self, profiles: Sequence[Profile]) -> Iterator["GraphKey"]:
        """This key as the earliest packs have it: with a figure for registers, and no attention library."""
        options = {name: value for name, value in self.options.items() if name != ATTENTION_LIBRARY}
        for figure in (None, 65536, 131072):
            gpus = (
                p.identity.replace(" threads", f" registers={figure or p.registers} threads")
                for p in profiles
            )
            yield replace(self, gpu="; ".join(gpus), options=options)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "GraphKey":
        return cls(**{**document, "described": [Input(*item) for item in document["described"]]})


def hash_of(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def make_key(
    details: Any, dumps: Callable[[Any], bytes], profiles: Sequence[Profile], names: Sequence[str]
) -> GraphKey:
    """`details` is torch's AOTAutogradCacheDetails, and `dumps` pickles its parts for hashing."""

    def digest(value: Any) -> str:
        return hashlib.sha256(dumps(value)).hexdigest()

    def text(value: Any) -> str:
        plain = _plain(value)
        return plain if plain is not None and len(plain) <= 100 else "#" + digest(plain or value)[:32]

    parts = {name: value for name, value in vars(details).items() if name not in _REPLACED}
    gm, inputs, aot_config = parts.pop("gm"), parts.pop("example_inputs"), parts.pop("aot_config")
    local = local_software()
    builds = {
        "torch": f"{local.torch} ({parts.pop('torch_version').hex()[:16]})",
        "Triton": local.triton,
        "Python": local.python,
    }
    for config, prefix in _CONFIGS.items():
        values = parts.pop(config, {})
        values = pickle.loads(values) if isinstance(values, bytes) else values
        parts |= {prefix + name: value for name, value in values.items() if not _NOT_IN_THE_CODE.match(name)}
    parts |= _overlooked(gm, inputs)
    return GraphKey(
        family=hash_of(inspection.operations(gm))[:16],
        # Where Dynamo found each input changes no code, and a wrapper such as FSDP changes it.
        model=digest((gm, replace(aot_config, aot_autograd_arg_pos_to_source=None))),
        inputs=digest(inputs),
        gpu="; ".join(profile.identity for profile in profiles),
        builds=builds,
        options={name: text(value) for name, value in parts.items()},
        profile=", ".join(profile.name for profile in profiles),
        described=[_describe(*pair) for pair in zip(_padded(names, len(inputs)), inputs, strict=True)],
    )


def without_place(value: Any, index: int | None) -> str | None:
    """What stands in a key for a value that names device `index` or this process; None for any other."""
    if type(value) is str and len(value) > 5:
        neutral = _SIDE_TABLE.sub(r"\1", value if index is None else without_index(value, index))
        return neutral if neutral != value else None
    if type(value) is torch.device and value.type == "cuda" and index is not None and value.index == index:
        return "the graph's GPU"
    return None


@contextmanager
def without_tensor_types(gm: Any) -> Iterator[None]:
    """Dynamo annotates an input with its class, which differs between fake and real tensors."""
    typed = {
        node: node.type
        for node in inspection.all_nodes(gm)
        if isinstance(node.type, type) and issubclass(node.type, torch.Tensor)
    }
    _retype(dict.fromkeys(typed))
    try:
        yield
    finally:
        _retype(typed)


def _retype(types: Mapping[Any, Any]) -> None:
    for node, kind in types.items():
        node.type = kind
    for module in {node.graph.owning_module for node in types} - {None}:
        module.recompile()


def _overlooked(gm: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    cuda, distributed = torch.backends.cuda, torch.distributed
    found: dict[str, Any] = {name: os.environ.get(name) for name in _VARIABLES}
    found |= {
        "torch.backends.cudnn.enabled": torch.backends.cudnn.enabled,
        "torch.backends.cuda.flash_sdp_enabled": cuda.flash_sdp_enabled(),
        "torch.backends.cuda.mem_efficient_sdp_enabled": cuda.mem_efficient_sdp_enabled(),
        "torch.backends.cuda.math_sdp_enabled": cuda.math_sdp_enabled(),
    }
    # "Default" is AOTriton, and a ROCm build says so once it has been asked.
    if (library := cuda.preferred_rocm_fa_library().name) not in ("Default", "AOTriton"):
        found[ATTENTION_LIBRARY] = library
    # A graph that writes to an input is compiled for the other inputs that see the write.
    found["inputs that overlap"] = inspection.overlapping(inputs)
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and inspection.may_depend_on_rank(gm, inputs)
    ):
        found["rank"] = f"{distributed.get_rank()} of {distributed.get_world_size()}"
    return found


def _plain(value: Any) -> str | None:
    """The text of plain data, whatever the order of its sets; None for anything else."""
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    if type(value) not in (list, tuple, set, frozenset, dict):
        return None
    found = [_plain(item) for item in (value.items() if type(value) is dict else value)]
    items = [item for item in found if item is not None]
    if len(items) < len(found):
        return None
    return f"[{', '.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"


def _padded(names: Sequence[str], count: int) -> Sequence[str]:
    return names if len(names) == count else [f"input {number}" for number in range(count)]


def _describe(name: str, value: Any) -> Input:
    if not isinstance(value, torch.Tensor):
        return Input(name, type(value).__name__, "", "")
    rest = f"on {value.device.type}, strides {list(value.stride())}, requires_grad={value.requires_grad}"
    return Input(name, str(value.dtype).removeprefix("torch."), str(list(value.shape)), rest)
