"""A stored graph (docs/formats.md): one line of JSON, then a pickle without device index or group names.

The line says whom the entry serves and is safe to read. The pickle is code.
"""

import copy
import io
import pickle
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchext.graphs import groups
from torchext.graphs.device_index import is_portable, with_index, without_index
from torchext.graphs.key import Place
from torchext.graphs.layouts import Assumption
from torchext.graphs.structure import is_the_gpu
from torchext.job.misses import Reason
from torchext.keys.differences import Difference
from torchext.keys.key import Key
from torchext.keys.values import hash_of
from torchext.needs import private
from torchext.store.entry import split_head, with_head

_FORMAT = 1
_OPTIONAL = ("untimed", "depends", "hints")
_KERNEL_PATH = re.compile(r"^(\s*# kernel path:).*", re.MULTILINE)
# Text for logs only. It quotes the model's source and the environment of the process that compiled it.
_LOGS_OF_ENTRY = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")
_LOGS_OF_GRAPH = ("runnable_graph_str", "inductor_post_grad_graph_str")


class Unstorable(Exception):
    """This graph would not work in another process."""


def _vector_isa() -> str:
    return f"{platform.machine()} {private('_inductor.cpu_vec_isa').pick_vec_isa()}"


# What C++ kernels are written for: (the text that shows the dependence, this host's value).
_HOST: dict[str, tuple[str, Callable[[], object]]] = {
    "vector instructions": ("at::vec::", _vector_isa),
    "CPU threads": ("#pragma omp parallel", torch.get_num_threads),
}
_GROUPS = "the process groups"


def _here(condition: str, place: Place) -> str:
    if groups.RANK.fullmatch(condition):
        return groups.rank_here(condition, place.groups)
    places = {"device": place.device, _GROUPS: ", ".join(place.groups)}
    return str(places[condition] if condition in places else _HOST[condition][1]())


@dataclass(frozen=True)
class Entry:
    key: Key
    guards: str | None  # an expression over the graph's symbolic sizes
    conditions: Mapping[str, str]  # what else the code is written for
    body: bytes
    untimed: Mapping[str, str] | None = None  # the decisions left open, by their keys, if that is known
    name: str = ""  # of the function that it was first made for; only people read it
    depends: Mapping[str, str] | None = None  # see `dependencies`; earlier entries have none
    hints: Sequence[int] | None = None  # the sizes that a build compiled it for; a node's entry has none

    @classmethod
    def record(
        cls,
        key: Key,
        result: Any,
        assumptions: Sequence[Assumption],
        place: Place,
        quoted: Sequence[str],
        ranks: Iterable[str],
        for_any_threads: bool,
    ) -> "Entry":
        """`result` is AOTAutograd's bundled cache entry, or for a lowered graph Inductor's output.

        `quoted` is the user's text in its code, and `ranks` are those that the compiler asked for.
        """
        result = _for_storage(result)
        code = "\n".join(graph.source_code for graph in graphs_in(result))
        if private("_inductor.runtime.cache_dir_utils").cache_dir() in code:
            raise Unstorable("its code names files in Inductor's cache directory, as cpp_wrapper's does")
        needed = {*ranks, *(name for name, (sign, _) in _HOST.items() if sign in code)}
        if for_any_threads and "num_threads(" not in code:
            needed.discard("CPU threads")
        if place.device is not None and not is_portable(code, place.device, quoted):
            needed.add("device")
        if not groups.is_portable(code, place.groups):
            needed.add(_GROUPS)
        conditions = {name: _here(name, place) for name in sorted(needed)}
        stream = io.BytesIO()
        try:
            with private("utils._python_dispatch")._disable_current_modes():
                _Pickler(stream, place).dump((result, list(assumptions)))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise Unstorable(f"it cannot be pickled: {error}") from error
        return cls(key, result.guards_expr or None, conditions, stream.getvalue())

    def unmet_condition(self, place: Place) -> Difference | None:
        for name, stored in self.conditions.items():
            if (here := _here(name, place)) != stored:
                reason = Reason.OTHER_CPU if name in _HOST else Reason.OTHER_RANK
                reason = Reason.OTHER_DEVICE if name == "device" else reason
                return Difference(reason, f"its code is written for {name} {stored}, not {here}")
        return None

    def load(self, place: Place) -> tuple[Any, list[Assumption]]:
        """The result for that device and those groups, and what it assumes."""
        index = place.device
        with private("utils._python_dispatch")._disable_current_modes():
            result, assumptions = _Unpickler(io.BytesIO(self.body), place).load()
        for graph in graphs_in(result):
            # The wrapper's file is named after its text, and one that exists is not written again.
            graph.cache_key = private("_inductor.codecache").code_hash(graph.source_code)
            if index is not None and graph.device_idxs:
                graph.device_idxs = type(graph.device_idxs)([index])
        metadata: Any = getattr(result, "runtime_metadata", None)
        if index is not None and getattr(metadata, "graphsafe_rng_state_index", None) is not None:
            metadata.graphsafe_rng_state_index = index
        return result, assumptions

    def store_key(self, assumptions: Sequence[Assumption]) -> str:
        """A graph's entries for different shapes or nodes lie side by side, the best tuned first."""
        outcomes = [assumption.outcome + assumption.dtypes for assumption in assumptions]
        digest = hash_of([self.key.digest, self.guards, self.conditions, outcomes, self.depends])
        return f"{self.key.prefix}{len(self.untimed or ()):08x}{digest[:24]}"

    def to_bytes(self) -> bytes:
        head = {"format": _FORMAT, "key": self.key.to_json(), "guards": self.guards, "needs": self.conditions}
        head |= {name: value for name in _OPTIONAL if (value := getattr(self, name)) is not None}
        head |= {"name": self.name} if self.name else {}
        return with_head(head, self.body)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Entry | None":
        """None for bytes that are not an entry of this format."""
        head, body = split_head(data)
        try:
            others = head["needs"].keys() - {"device", _GROUPS, *_HOST}
            if head["format"] != _FORMAT or not all(map(groups.RANK.fullmatch, others)):
                return None
            optional: dict[str, Any] = {name: head.get(name) for name in _OPTIONAL}
            return cls(Key.from_json(head["key"]), head["guards"], head["needs"], body, **optional)
        except (ValueError, TypeError, KeyError, AttributeError):
            return None


def graphs_in(result: Any) -> list[Any]:
    if not hasattr(result, "compiled_fw"):
        return [result]
    return [half.result for half in (result.compiled_fw, result.compiled_bw) if half is not None]


def _for_storage(result: Any) -> Any:
    """A copy without live code, Triton's binaries or the traces of this host."""
    if not all(hasattr(graph, "source_code") for graph in graphs_in(result)):
        raise Unstorable("Inductor did not write a Python wrapper for it")
    result = copy.copy(result)
    if hasattr(result, "compiled_fw"):
        result.compiled_fw, result.compiled_bw = copy.copy(result.compiled_fw), copy.copy(result.compiled_bw)
        if any(graph.torchbind_constants for graph in graphs_in(result)):  # torch would load each as None
            raise Unstorable("it holds an object of this process")
        result.pre_save()
        for name in _LOGS_OF_ENTRY:
            setattr(result, name, None)
    else:
        result.prepare_for_serialization()
        result.torchbind_constants = dict.fromkeys(result.torchbind_constants)
    for graph in graphs_in(result):
        graph._triton_bundle = None
        # Only a compile calls that, and to unpickle it is to import all of Inductor's decompositions.
        graph.fx_kwargs = {name: value for name, value in graph.fx_kwargs.items() if name != "get_decomp_fn"}
        graph.source_code = _KERNEL_PATH.sub(r"\1", graph.source_code)
        for name in _LOGS_OF_GRAPH:
            setattr(graph, name, "")
    return result


class _Pickler(pickle.Pickler):
    """Leaves out the device and the groups' names, and keeps the GPU's constants as CPU data."""

    def __init__(self, stream: io.BytesIO, place: Place) -> None:
        super().__init__(stream, protocol=5)
        self._index, self._groups = place.device, place.groups

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch.Tensor):
            return self._constant(value)
        if isinstance(
            value, torch._guards.Source
        ):  # where an input was found, with dicts' keys; for messages
            return ("nothing",)
        if type(value) is str:
            neutral = value if self._index is None else without_index(value, self._index)
            neutral = groups.without_names(neutral, self._groups)
            return ("text", neutral) if neutral != value else None
        return ("device",) if is_the_gpu(value, self._index) else None

    def _constant(self, tensor: Any) -> tuple[Any, ...] | None:
        if private("_subclasses.fake_tensor").is_fake(tensor):
            raise Unstorable("it holds a constant whose values are not known")
        if tensor.device.type != "cuda":
            return None
        data = tensor.detach().cpu()
        if data.stride() != tensor.stride():
            raise Unstorable("it holds a constant that is not dense")
        return "constant", data, tensor.device


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, place: Place) -> None:
        super().__init__(stream)
        self._index, self._groups = place.device or 0, place.groups

    def find_class(self, module: str, name: str) -> Any:
        moved = module == "torchext.inductor.graphs.layouts"  # as the earliest packs have it
        return super().find_class(Assumption.__module__ if moved else module, name)

    def persistent_load(self, saved: tuple[Any, ...]) -> Any:
        match saved:
            case ("text", text):
                return groups.with_names(with_index(text, self._index), self._groups)
            case ("nothing",):
                return None
            case ("device",):
                return torch.device("cuda", self._index)
            case ("constant", data, device):
                return data.to(device)
        raise pickle.UnpicklingError(f"unknown reference {saved[0]!r}")
