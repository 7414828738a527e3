"""One frame while Dynamo traces it, and then as the body of an entry."""

import inspect
import json
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from torchext.frames import pickling
from torchext.frames.facts import Facts
from torchext.frames.guards import Tape
from torchext.frames.prints import Prints, digest
from torchext.frames.reads import Reads
from torchext.graphs import inspection
from torchext.graphs.description import custom_overloads, is_foreign
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.key import Place, transforms
from torchext.graphs.structure import without_device
from torchext.needs import private
from torchext.patching import Patches


@dataclass
class Graph:
    """One that the frame calls."""

    name: str
    sources: Sequence[Any]  # of its tensors
    operations: Sequence[str]
    expressions: list[str]  # for the Python that it runs while it is compiled
    numbers: set[int]
    place: Place
    entry: Entry | None = None


class Recording:
    current: ClassVar["Recording | None"] = None

    def __init__(
        self, code: types.CodeType, local: Mapping[str, Any], module: dict[str, Any], device: int
    ) -> None:
        self._code, self._local, self._module, self._device = code, local, module, device
        self._tape, self.reads = Tape(), Reads()
        self._graphs: dict[str, Graph] = {}
        self._resumes: dict[int, tuple[Any, ...]] = {}
        self._sizes: list[tuple[Any, str, Any]] = []
        self._output: Any = None

    def attach(self, patches: Patches) -> None:
        pgo, resumes = private("_dynamo.pgo"), private("_dynamo.resume_execution").ContinueExecutionCache

        def guarding(original: Any) -> Any:
            def build(manager: Any, f_code: Any, output_graph: Any, *args: Any, **kwargs: Any) -> None:
                self._output = types.SimpleNamespace(
                    traced=list(dict.fromkeys(output_graph.tracing_context.traced_code)),
                    installed=sorted(output_graph.installed_globals),
                    imports=dict(output_graph.import_sources),
                    is_wrapped=output_graph.torch_function_subclass_inlined
                    or output_graph.shape_env.specializations,
                )
                with Patches() as taping:
                    self._tape.attach(taping)
                    original(manager, f_code, output_graph, *args, **kwargs)

            return build

        def resuming(original: Any) -> Any:
            def lookup(*args: Any) -> Any:
                self._resumes[id(made := original(*args))] = args
                return made

            return staticmethod(lookup)

        def sizing(original: Any) -> Any:
            def update(tx: Any, name: str, entry: Any, **kwargs: Any) -> Any:
                owner = None if tx.f_code is self._code else pgo.CodeId.make(tx.f_code, tx.closure)
                self._sizes.append((owner, name, merged := original(tx, name, entry, **kwargs)))
                return merged

            return update

        Recording.current = self
        patches.on_undo(lambda: setattr(Recording, "current", None))
        patches.wrap(private("_dynamo.guards").CheckFunctionManager, "__init__", guarding)
        patches.wrap(resumes, "lookup", resuming)
        patches.wrap(pgo, "update_automatic_dynamic", sizing)
        self.reads.attach(patches)

    def add_graph(self, gm: Any, inputs: Sequence[Any], place: Place) -> Graph:
        """Before a compile changes it. The caller sets its entry."""
        placeholders = zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True)
        sources = [
            getattr(node, "_dynamo_source", None) for node, each in placeholders if torch.is_tensor(each)
        ]
        graph = Graph(gm.meta.get("backend_id"), sources, inspection.operations(gm), [], set(), place)
        self._graphs[graph.name] = graph
        self.reads.safely(self._inspect, graph, gm, inputs)
        return graph

    def _inspect(self, graph: Graph, gm: Any, inputs: Sequence[Any]) -> None:
        if any(isinstance(each, list | tuple | dict) for each in inputs) or "cudagraph_annotation" in gm.meta:
            raise Unstorable("Inductor wraps its graph in code that is not stored")
        if inspection.has_collectives(gm):
            raise Unstorable("its graph names process groups")
        if any(
            torch.is_tensor(node.meta.get("example_value"))
            for node in inspection.all_nodes(gm)
            if node.op == "get_attr"
        ):
            raise Unstorable("a tensor's values are written into its graph")
        applied, expressions = transforms(gm, inputs, torch.is_grad_enabled()), set()
        for node in inspection.all_nodes(gm):
            values: list[Any] = []
            torch.fx.node.map_aggregate((node.args, node.kwargs), values.append)
            graph.numbers.update(each for each in values if type(each) is int)
            if node.op == "call_method" and is_foreign(getattr(torch.Tensor, node.target, None)):
                raise Unstorable(f"Tensor.{node.target} has been replaced")
            expressions |= {f"operator({str(each)!r}, {applied})" for each in custom_overloads(node.target)}
            if is_foreign(node.target):
                expressions.add(f"source({node.target.__module__!r})")
            if without_device(node, node.args, node.kwargs, self._device) != (node.args, node.kwargs):
                self.reads.is_for_one_device = True
        graph.expressions = sorted(expressions)
        self.reads.is_for_one_device |= inspection.gpu_indices(gm, inputs) not in ([], [self._device])

    def finish(self, guarded: Any) -> tuple[str, bytes]:
        """A digest that tells it from the same code's other frames, and the body. Raises `Unstorable`."""
        reads, output, prints = self.reads, self._output, Prints(self._device)
        if reads.refusal or output.is_wrapped:
            raise Unstorable(reads.refusal or "Dynamo wraps its graph in code that is not stored")
        installed = {name: self._installed(name) for name in output.installed}
        graphs = [graph for name, graph in self._graphs.items() if name in installed]
        root = guarded.guard_manager.root
        steps = self._tape.steps(root, self._local, self._module, prints)

        reads.asked.update(self._tape.keys, *(code.co_names for code in output.traced))
        facts = Facts(reads.asked, self._local, self._module, prints)
        numbers = reads.add_to(facts, (source for graph in graphs for source in graph.sources))
        facts.add("G", "shadows")
        prints.of_code(self._code)
        reads.add_code(facts, prints, output.traced)
        for graph in graphs:
            tensors = ", ".join(f"V[{numbers[source]}]" for source in graph.sources)
            for expression in (*graph.expressions, f"inputs({graph.operations}, {tensors})"):
                if facts.is_absent(facts.add(expression, "text")):
                    raise Unstorable(f"{expression[:100]} cannot be described")
            if graph.numbers & reads.addresses:
                raise Unstorable("an object's address is written into its graph")

        names = {name: _new_name(name, what) for name, what in installed.items()}
        body = {
            "code": guarded.code,
            "installed": installed | {alias: ("module", name) for alias, name in output.imports.items()},
            "steps": steps,
            "state": root.get_local_state(),
            "asked": sorted(reads.asked - reads.addresses, key=repr),
            "facts": facts.facts,
            "device": self._device if reads.is_for_one_device else None,
            "sizes": self._sizes,
        }
        data = pickling.dumps(body, self._code, self._device, names, reads.addresses)
        told = [step[2:] for step in steps if step[0] not in ("manager", "lambda")]
        return digest(told, [fact[3] for fact in facts.facts], body["device"]), data

    def _installed(self, name: str) -> tuple[Any, ...]:
        """How to make one of the globals that Dynamo has added."""
        value = self._module[name]
        if graph := self._graphs.get(name):
            if graph.entry is None:
                raise Unstorable("its graph is not stored whole")
            device = graph.place.device
            index = "current" if device == self._device else device
            return "graph", json.dumps(graph.entry.key.to_json()), graph.entry.guards, index
        if name.startswith("__builtins_dict"):
            return ("builtins",)
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, dict) and value.get("_tuple_new") is tuple.__new__:
            return "namedtuple", value["__name__"]  # the globals of its constructor
        if name.startswith("__resume_at"):
            code = (
                inspect.getclosurevars(value).nonlocals["code"]
                if value.__name__ == "_make_fn"
                else value.__code__
            )
            origin, *args = self._resumes.get(id(code), [None])
            if origin is self._code:
                return "resume", *args
        what = re.sub(r"[\d_]+(c[\d/]+)?", " ", name).strip() or "an object"
        raise Unstorable(f"it needs what Dynamo made for this process ({what})")


def _new_name(name: str, what: tuple[Any, ...]) -> str:
    """Dynamo's counters will give the old one out again."""
    if what[0] in ("builtins", "module", "namedtuple"):
        return "_".join(["__torchext", *what]).replace(".", "_dot_")
    return f"__{what[0]}_{digest(name)[:8]}_{pickling.UNIQUE}"
