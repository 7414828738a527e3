"""A graph as Dynamo hands it to the backend, and who asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchext import needs
from torchext.graphs import inspection
from torchext.graphs.entry import Entry
from torchext.graphs.key import Place
from torchext.graphs.outside import OutsideStrings
from torchext.graphs.sizes import Sizes, save_hint
from torchext.inductor import fleet, whole
from torchext.keys.sizes import Hint, varying
from torchext.lookup.other_ranks import OtherRanks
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
    original: "Request | None" = None  # where `gm` is a copy, whose inputs have lost their sources

    def __post_init__(self) -> None:
        self.name, self.input_names = inspection.graph_name(), inspection.input_names(self.gm)
        indices = inspection.gpu_indices(self.gm, self.inputs)
        self.place = Place(fleet.profiles_of_devices(indices), indices[0] if len(indices) == 1 else None)
        self.outside = OutsideStrings(self.gm)
        self.missed = False
        self.entry: Entry | None = None  # once it is in the store whole

    def leave_hint_of_sizes(self) -> None:
        """If this rank's sizes are new, and varied for another, it first sends Dynamo back."""
        if not (self.log.any_size or self.role is Role.BUILD):
            return
        sizes, others = self._sizes(), OtherRanks.current
        self._widen(sizes, others.hints_for(ours := sizes.signature))
        needed = [*others.keep(ours), *([ours] if self.log.any_size and varying(ours.hint) else [])]
        self.log.entries += [save_hint(self.server.store, each) for each in needed]

    def try_other_sizes(self) -> None:
        """Sends Dynamo back if a build has left a hint that some of these sizes vary."""
        if not self.role.is_for_others and any(self.server.store.keys(self.place.hints)):
            self._widen(sizes := self._sizes(), sizes.stored_hints(self.server.store))

    def _widen(self, sizes: Sizes, hints: list[Hint]) -> None:
        if hints and needs.ANY_SIZE.is_available() and sizes.widen(hints):
            OtherRanks.current.tell_of_widening()
            raise whole.TraceAgain

    def start_compile_processes(self) -> None:
        if self.place.device is not None and not self.server.strict:
            whole.start_compile_processes()

    def _sizes(self) -> Sizes:
        values = [node.meta.get("example_value") for node in self.gm.graph.find_nodes(op="placeholder")]
        return Sizes(self.name, values, (self.original or self).input_names, self.place, self.outside.words)
