"""A graph's key: its structure, and torch's account of all else that the code depends on, less the host.

It is kept in parts, so that a miss can say which of them differs.
"""

import hashlib
import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from torchext.graphs import groups, inspection, overlooked
from torchext.graphs.description import users_code
from torchext.graphs.structure import THE_GPU, Structure, is_the_gpu
from torchext.keys.key import BACKWARD, EDITIONS, FORWARD, GRAPH, Input, Key
from torchext.keys.values import Opaque, hash_of, part_text
from torchext.needs import private
from torchext.store.entry import GRAPHS, HINTS, kind_for
from torchext.targets import Profile
from torchext.targets.installed import local_software

# Settings that name places on this host, or that are read when a graph is loaded and not when it is written.
_NOT_IN_THE_CODE = re.compile(
    r"worker_|quiesce_|bundle|global_cache_dir|rocm\.(arch|rocm_home|ck_dir)|cpp\.cxx|aot_inductor\."
    r"|(use|strict)_static_\w+_launcher|static_launch_user|keep_static_cubin"
    r"|enable_(remote_)?autograd_cache|strict_autograd_cache"
)
# Torch sets this from $CI, and reads it as a graph runs. Released keys have it, so it stays, with one value.
SET_BY_CI = "functorch.error_on_custom_op_aliasing"
_CONFIGS = {"inductor_config": "", "inductor_config_comms": "comms.", "autograd_config": "functorch."}
# The profile and the Triton build stand for the first; an entry that needs the others says so.
_REPLACED = ("system_info", "cpp_runtime_thread_count", "default_cuda_device_index")


class Place(NamedTuple):
    """Where a graph runs."""

    profiles: Sequence[Profile]
    device: int | None  # the index of its GPU, if it has just one; several stay in the key
    groups: Sequence[str] = ()  # the names of its process groups, unless they stay in the key
    form: str = GRAPHS  # or FRAMES
    is_for_a_pack: bool = False  # what is found here is shipped

    @property
    def kind(self) -> str:
        return kind_for(self.form, self.profiles[0].target)

    @property
    def hints(self) -> str:
        return kind_for(HINTS, self.profiles[0].target)

    def key(self, stage: str, family: object, **parts: Any) -> Key:
        """For this GPU and this software. The near misses of a key are those with the same `family`."""
        local, torchs = local_software(), private("_inductor.codecache").torch_key().hex()[:16]
        return Key(
            stage=stage,
            edition=EDITIONS[stage],
            family=hash_of(family)[:16],
            gpu="; ".join(profile.identity for profile in self.profiles),
            profile=", ".join(profile.name for profile in self.profiles),
            builds={"torch": f"{local.torch} ({torchs})", "Triton": local.triton, "Python": local.python},
            **{"inputs": "", "described": [], **parts},
        )


def pickler_class(stock: type, index: int | None) -> type:
    """Torch's pickler for keys, which leaves out device `index`, and takes `stand_in`'s text for a value."""

    class Pickler(stock):  # type: ignore[misc]
        stand_in: Callable[[Any], str | None]

        def persistent_id(self, value: Any) -> str | None:
            return self.stand_in(value) or (THE_GPU if is_the_gpu(value, index) else None)

    return Pickler


def _stand_in(guarded: Collection[str], pickler: Any, value: Any) -> str | None:
    """`guarded` are the symbols that are inputs, and so are in an entry's guards."""
    if type(value) is torch.memory_format:
        return str(value)  # pickle would name whichever module happened to import torch first
    if type(value) is torch.SymInt and (name := str(value)) in guarded:
        return str(getattr(pickler, "_symint_name_map", {}).get(name, name))  # torch adds a number's value
    return users_code(value)


def make_key(
    details: Any,
    pickler: Any,
    place: Place,
    names: Sequence[str],
    stand_in: Callable[[Any], str | None] | None = None,
) -> Key:
    """`details` is torch's account of a graph, before AOTAutograd or after it. Raises `Opaque`."""

    def digest(value: Any) -> str:
        return hashlib.sha256(pickler.dumps(value)).hexdigest()

    guarded = {str(each) for each in details.example_inputs if isinstance(each, torch.SymInt)}
    pickler.stand_in = stand_in or partial(_stand_in, guarded, pickler)
    parts = {name: value for name, value in vars(details).items() if name not in _REPLACED}
    gm, inputs, aot_config = parts.pop("gm"), parts.pop("example_inputs"), parts.pop("aot_config", None)
    del parts["torch_version"]
    for config, prefix in _CONFIGS.items():
        values = parts.pop(config, {})
        values = pickle.loads(values) if isinstance(values, bytes) else values
        parts |= in_the_code(values, prefix)
    operations = inspection.operations(gm)
    if aot_config:
        if getattr(details, "compile_on_one_rank", False):
            raise Opaque("the process groups that compile_on_one_rank puts in it")
        stage, applied = GRAPH, transforms(gm, inputs, operations, details.grad_enabled)
        static = [*range(aot_config.num_params_buffers), *(aot_config.static_input_indices or ())]
        parts["autocast"] = overlooked.autocast()
        parts |= overlooked.decompositions(aot_config.decompositions or {})
        # Where Dynamo found each input changes no code, and a wrapper such as FSDP changes it.
        context = replace(aot_config, aot_autograd_arg_pos_to_source=None)
    else:
        arguments = parts["fx_kwargs"] = {**parts["fx_kwargs"], "boxed_forward_device_index": None}
        stage, applied = BACKWARD if arguments.get("is_backward") else FORWARD, []
        static, parts["grad_enabled"] = (
            arguments.get("static_input_idxs") or [],
            not arguments.get("is_inference"),
        )
        # An object, such as a device mesh, is only passed on.
        inputs = [getattr(each, "script_class_name", each) for each in inputs]
        context = stage == BACKWARD and private("_inductor.utils").get_donated_idxs()
    structure = Structure(gm, pickler.dumps, place.device, place.groups, applied)
    # Before 2.13 torch's account says whether autocast is on, and not its dtype.
    unaided = {"autocast"} if "autocast_state" in parts or not parts.get("autocast") else set()
    parts |= overlooked.settings(gm, inputs, static)
    shared = parts.pop(overlooked.SHARED, [])  # a whole graph is served only where that changes no code
    parts |= (
        {overlooked.SHARED: shared} if shared and not aot_config and "copy_.default" in operations else {}
    )
    if place.groups:
        parts["the sizes of its process groups"] = groups.sizes(place.groups)
    described = {
        name: "#" + hash_of(value)[:32]
        for name, value in (structure.parts | overlooked.inductors_extensions()).items()
    }
    return place.key(
        stage,
        family=operations,
        model=digest((stage, structure.digest, context)),
        inputs=digest(inputs),
        options={name: part_text(value, digest) for name, value in parts.items()} | described,
        described=[_describe(*pair) for pair in zip(_padded(names, len(inputs)), inputs, strict=True)],
        operations=operations,
        unaided=sorted(structure.unaided | unaided),
        shared=shared,
    )


def in_the_code(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found = {prefix + name: value for name, value in config.items() if not _NOT_IN_THE_CODE.match(name)}
    return found | {name: False for name in [SET_BY_CI] if name in found}


def transforms(gm: Any, inputs: Sequence[Any], operations: Sequence[str], grad_enabled: bool) -> list[str]:
    """What AOTAutograd would do to a graph's operators. `Opaque` if it would run what no graph shows."""
    tensors = list(inspection.all_tensors(gm, inputs))
    for tensor in filter(private("utils._python_dispatch").is_traceable_wrapper_subclass, tensors):
        raise Opaque(f"how a {type(tensor).__name__} dispatches")
    applies = {
        "trace": True,
        "autocast": torch._C._is_any_autocast_enabled() or "_enter_autocast" in operations,
        "vmap": any("vmap" in name for name in operations),
        "autograd": any(each.requires_grad and (grad_enabled or not each.is_leaf) for each in tensors),
    }
    return [name for name, is_used in applies.items() if is_used]


def _padded(names: Sequence[str], count: int) -> Sequence[str]:
    return names if len(names) == count else [f"input {number}" for number in range(count)]


def _describe(name: str, value: Any) -> Input:
    if not isinstance(value, torch.Tensor):
        return Input(name, type(value).__name__, "", "")
    rest = f"on {value.device.type}, strides {list(value.stride())}, requires_grad={value.requires_grad}"
    return Input(name, str(value.dtype).removeprefix("torch."), str(list(value.shape)), rest)
