"""A graph's key: its structure, and torch's account of all else that the code depends on, less the host.

It is kept in parts, so that a miss can say which of them differs.
"""

import hashlib
import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchext.compiler.fingerprint import Opaque
from torchext.graphs import groups, inspection, overlooked
from torchext.graphs.description import users_code
from torchext.graphs.structure import THE_GPU, Structure, is_the_gpu
from torchext.keys.key import GraphKey, Input, hash_of
from torchext.needs import private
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


class Place(NamedTuple):
    """Where a graph runs."""

    profiles: Sequence[Profile]
    device: int | None  # the index of its GPU, if it has just one; several stay in the key
    groups: Sequence[str] = ()  # the names of its process groups, unless they stay in the key
    form: str = "graphs"  # or "frames"
    is_for_a_pack: bool = (
        False  # then it takes no earlier entry, which holds strings in clear and lists nothing
    )

    @property
    def kind(self) -> str:
        return f"{self.form}/{self.profiles[0].target}"

    @property
    def hints(self) -> str:
        return f"hints/{self.profiles[0].target}"


def pickler_class(stock: type, index: int | None) -> type:
    """Torch's pickler for keys, which leaves out device `index` and takes no code of the user's by name."""

    class Pickler(stock):  # type: ignore[misc]
        neutral: Callable[[str], str] | None = None  # how the first packs' keys changed each string
        is_earlier = False
        guarded: Collection[str] = ()  # the symbols that are inputs, and so are in an entry's guards

        def persistent_id(self, value: Any) -> str | None:
            if type(value) is str and self.neutral:
                return text if (text := self.neutral(value)) != value else None
            if type(value) is torch.memory_format and not self.is_earlier:
                return str(value)  # pickle would name whichever module happened to import torch first
            if type(value) is torch.SymInt and not self.is_earlier and (name := str(value)) in self.guarded:
                return str(
                    getattr(self, "_symint_name_map", {}).get(name, name)
                )  # torch adds a number's value
            if callable(value) and not self.neutral and (code := users_code(value)):
                return code
            return THE_GPU if is_the_gpu(value, index) else None

    return Pickler


def make_key(details: Any, dumps: Callable[[Any], bytes], place: Place, names: Sequence[str]) -> GraphKey:
    """`details` is torch's account of a graph, before AOTAutograd or after it. Raises `Opaque`."""

    def digest(value: Any) -> str:
        return hashlib.sha256(dumps(value)).hexdigest()

    def text(value: Any) -> str:
        plain = plain_text(value)
        return plain if plain is not None and len(plain) <= 100 else "#" + digest(plain or value)[:32]

    parts = {name: value for name, value in vars(details).items() if name not in _REPLACED}
    gm, inputs, aot_config = parts.pop("gm"), parts.pop("example_inputs"), parts.pop("aot_config", None)
    builds = local_builds(parts.pop("torch_version"))
    for config, prefix in _CONFIGS.items():
        values = parts.pop(config, {})
        values = pickle.loads(values) if isinstance(values, bytes) else values
        parts |= in_the_code(values, prefix)
    operations = inspection.operations(gm)
    if aot_config:
        if getattr(details, "compile_on_one_rank", False):
            raise Opaque("the process groups that compile_on_one_rank puts in it")
        stage, applied = "graph", transforms(gm, inputs, operations, details.grad_enabled)
        static = [*range(aot_config.num_params_buffers), *(aot_config.static_input_indices or ())]
        parts["autocast"] = overlooked.autocast()
        parts |= overlooked.decompositions(aot_config.decompositions or {})
        # Where Dynamo found each input changes no code, and a wrapper such as FSDP changes it.
        context = replace(aot_config, aot_autograd_arg_pos_to_source=None)
    else:
        arguments = parts["fx_kwargs"] = {**parts["fx_kwargs"], "boxed_forward_device_index": None}
        stage, applied = "backward" if arguments.get("is_backward") else "forward", []
        static, parts["grad_enabled"] = (
            arguments.get("static_input_idxs") or [],
            not arguments.get("is_inference"),
        )
        # An object, such as a device mesh, is only passed on.
        inputs = [getattr(each, "script_class_name", each) for each in inputs]
        context = stage == "backward" and private("_inductor.utils").get_donated_idxs()
    structure = Structure(gm, dumps, place.device, place.groups, applied)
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
    return GraphKey(
        family=hash_of(operations)[:16],
        model=digest((stage, structure.digest, context)),
        inputs=digest(inputs),
        gpu="; ".join(profile.identity for profile in place.profiles),
        builds=builds,
        options={name: text(value) for name, value in parts.items()} | described,
        profile=", ".join(profile.name for profile in place.profiles),
        described=[_describe(*pair) for pair in zip(_padded(names, len(inputs)), inputs, strict=True)],
        stage=stage,
        edition=2,
        operations=operations,
        unaided=sorted(structure.unaided | unaided),
        shared=shared,
    )


def local_builds(torch_digest: bytes) -> dict[str, str]:
    local = local_software()
    return {
        "torch": f"{local.torch} ({torch_digest.hex()[:16]})",
        "Triton": local.triton,
        "Python": local.python,
    }


def in_the_code(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {prefix + name: value for name, value in config.items() if not _NOT_IN_THE_CODE.match(name)}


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


def plain_text(value: Any) -> str | None:
    """The text of plain data, whatever the order of its sets; None for anything else."""
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    if type(value) not in (list, tuple, set, frozenset, dict):
        return None
    found = [plain_text(item) for item in (value.items() if type(value) is dict else value)]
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
