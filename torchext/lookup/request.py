"""A graph as Dynamo hands it to the backend, and who asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchext import needs
from torchext.graphs import inspection
from torchext.graphs.entry import Entry
from torchext.graphs.key import Place
from torchext.graphs.outside import OutsideStrings
from torchext.graphs.sizes import Sizes
from torchext.inductor import fleet, whole
from torchext.lookup.role import GraphLog, Role

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


@dataclass
class Request:
    gm: Any
    inputs: Sequence[Any]
    server: "KernelServer"
    role: Role
    log: GraphLog
    before_compile: Callable[[], None]  # called once it may be compiled, before anything changes it

    def __post_init__(self) -> None:
        self.name, self.input_names = inspection.graph_name(), inspection.input_names(self.gm)
        indices = inspection.gpu_indices(self.gm, self.inputs)
        self.place = Place(fleet.profiles_of_devices(indices), indices[0] if len(indices) == 1 else None)
        self.outside = OutsideStrings(self.gm)
        self.missed = False
        self.entry: Entry | None = None  # once it is in the store whole

    def leave_hint_of_sizes(self) -> None:
        if self.log.any_size:
            self.log.entries += self._sizes().save(self.server.store)

    def try_other_sizes(self) -> None:
        """Sends Dynamo back if a build has left a hint that some of these sizes vary."""
        has_hints = not self.role.is_for_others and any(self.server.store.keys(self.place.hints))
        if has_hints and needs.ANY_SIZE.is_available() and self._sizes().widen(self.server.store):
            raise whole.TraceAgain

    def start_compile_processes(self) -> None:
        if self.place.device is not None and not self.server.strict:
            whole.start_compile_processes()

    def _sizes(self) -> Sizes:
        values = [node.meta.get("example_value") for node in self.gm.graph.find_nodes(op="placeholder")]
        return Sizes(values, self.input_names, self.place, self.outside.words)
