"""One frame while Dynamo traces it, and then as the body of an entry."""

import builtins
import dis
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from torchext.frames import order, pickling
from torchext.frames.comparison import Output
from torchext.frames.facts import Facts, place_of
from torchext.frames.graphs import CalledGraph, wrappers
from torchext.frames.guards import Tape
from torchext.frames.outside import Outside
from torchext.frames.prints import Prints, digest
from torchext.frames.reads import Reads
from torchext.frames.stored import code_id
from torchext.graphs.entry import Unstorable
from torchext.graphs.structure import is_the_gpu
from torchext.keys.withholding import Words, digest_of
from torchext.needs import private
from torchext.observation import Ran, observing
from torchext.patching import Patches


class Recording:
    current: ClassVar["Recording | None"] = None

    def __init__(
        self, code: types.CodeType, local: Mapping[str, Any], module: dict[str, Any], device: int
    ) -> None:
        self._code, self._local, self._module, self._device = code, local, module, device
        self._tape, self.reads = Tape(), Reads()
        self._graphs: dict[str, CalledGraph] = {}
        self.graph: CalledGraph | None = None  # the one that is being compiled
        self._resumes: dict[int, tuple[Any, ...]] = {}
        self._sizes: list[tuple[Any, str, Any]] = []
        self._output: Any = None
        self.words = Words([code])  # that may be stored and shown

    @contextmanager
    def watching(self, *, to_store: bool) -> Iterator[None]:
        """Around the trace. Without `to_store` it learns only what `output` needs."""
        with Patches() as patches:
            self._attach(patches, to_store)
            if to_store:
                self.reads.safely(self.reads.attach, patches)
            with observing(Ran(on_call=self._on_call) if to_store else None):
                yield

    def _on_call(self, frame: types.FrameType) -> None:
        if self._output is None:  # a look-up builds the guards again, and so runs what they run
            self.reads.safely(self.reads.calls.note, frame)

    def _attach(self, patches: Patches, to_store: bool) -> None:
        pgo, resumes = private("_dynamo.pgo"), private("_dynamo.resume_execution").ContinueExecutionCache

        def guarding(original: Any) -> Any:
            def build(manager: Any, f_code: Any, output_graph: Any, *args: Any, **kwargs: Any) -> None:
                self._output = types.SimpleNamespace(
                    traced=list(dict.fromkeys(output_graph.tracing_context.traced_code)),
                    installed=sorted(output_graph.installed_globals),
                    imports=dict(output_graph.import_sources),
                )
                # A guard in Python would spell a set's member by its position.
                natively = torch._dynamo.config.patch(use_lamba_guard_for_object_aliasing=False)
                with Patches() as taping, observing(None), natively:
                    if to_store:
                        self._tape.attach(taping)
                    original(manager, f_code, output_graph, *args, **kwargs)

            return build

        def compiling(original: Any) -> Any:
            def call_user_compiler(output: Any, gm: Any, inputs: Any) -> Any:
                with observing(None):  # the graph's entry accounts for that
                    self.graph = graph = self.reads.safely(CalledGraph, gm, inputs, self._device)
                    compiled = original(output, gm, inputs)
                if graph:
                    self._graphs[gm.meta["backend_id"]] = graph
                    self.reads.safely(graph.finish, compiled)
                return compiled

            return call_user_compiler

        def resuming(original: Any) -> Any:
            def lookup(*args: Any) -> Any:
                self._resumes[id(made := original(*args))] = args
                return made

            return staticmethod(lookup)

        def sizing(original: Any) -> Any:
            def update(tx: Any, name: str, entry: Any, **kwargs: Any) -> Any:
                owner = None if tx.f_code is self._code else code_id(tx.f_code, tx.closure)
                self._sizes.append((owner, name, merged := original(tx, name, entry, **kwargs)))
                return merged

            return update

        def marking(original: Any) -> Any:
            def reconstruct(source: Any, codegen: Any) -> None:
                """The code before each graph asks for the current stream, by its GPU's index."""
                original(source, codegen)
                if is_the_gpu(source.device, self._device):
                    loads = (each for each in codegen.get_instructions()[::-1] if each.opname == "LOAD_CONST")
                    next(loads).argval = pickling.CurrentIndex(self._device)

            return reconstruct

        Recording.current = self
        patches.on_undo(lambda: setattr(Recording, "current", None))
        patches.wrap(private("_dynamo.guards").CheckFunctionManager, "__init__", guarding)
        patches.wrap(private("_dynamo.output_graph").OutputGraph, "call_user_compiler", compiling)
        patches.wrap(resumes, "lookup", resuming)
        patches.wrap(pgo, "update_automatic_dynamic", sizing)
        patches.wrap(private("_dynamo.source").CurrentStreamSource, "reconstruct", marking)
        order.spell_members(patches, self.reads.safely)

    def output(self, guarded: Any) -> Output:
        """Raises `Unstorable`."""
        return Output(
            guarded.code, {name: self._installed(name) for name in self._output.installed}, self._sizes
        )

    def finish(self, guarded: Any) -> tuple[str, bytes]:
        """A digest that tells it from the same code's other frames, and the body. Raises `Unstorable`."""
        reads, output, prints = self.reads, self._output, Prints(self._device)
        if reads.refusal:
            raise Unstorable(reads.refusal)
        installed = self.output(guarded).installed
        graphs = [graph for name, graph in self._graphs.items() if name in installed]
        # The pickle's own words, and Dynamo's names for globals, are no more from outside than the code's.
        codes = [self._code, *output.traced, pickling.dumps.__code__]
        classes = reads.class_names()
        self.words = prints.words = words = Words(
            codes, [*installed, *output.imports, *classes, torch.__version__]
        )
        root = guarded.guard_manager.root
        steps = self._tape.steps(root, self._local, self._module, prints)

        asked = reads.asked.union(classes, self._tape.keys, *(code.co_names for code in output.traced))
        known = {*asked, *installed, *vars(builtins), *_globals_of(self._code)}
        for name in _globals_of(guarded.code) - known:
            if not isinstance(self._module.get(name), types.ModuleType):
                raise _made_here(name)
        facts = Facts(asked, self._local, self._module, prints)
        numbers = reads.add_to(facts, prints, (source for graph in graphs for source in graph.sources))
        prints.of_code(self._code)
        reads.add_code(facts, prints, output.traced)
        reads.calls.add_to(facts, prints, reads.strings, [each for graph in graphs for each in graph.targets])
        for graph in graphs:
            tensors = ", ".join(f"V[{numbers[source]}]" for source in graph.sources)
            for expression in (*sorted(graph.expressions), f"inputs({graph.operations}, {tensors})"):
                if facts.is_absent(facts.add(expression, "text")):
                    raise Unstorable(f"{expression[:100]} cannot be described")
            if graph.numbers & reads.addresses:
                raise Unstorable("an object's address is written into its graph")

        names = {name: _new_name(n, what) for n, (name, what) in enumerate(installed.items())}
        shown = (each if type(each) is int or each in words else digest_of(each) for each in asked)
        head = {
            "installed": {
                name: what for name, what in installed.items() if what[0] not in ("graph", "resume")
            }
            | {alias: ("module", name) for alias, name in output.imports.items()},
            "asked": sorted({*shown} - reads.addresses, key=repr),
            "marks": prints.marks(),
            "device": self._device
            if reads.is_for_one_device or any(each.is_for_one_device for each in graphs)
            else None,
        }
        body = {
            "code": guarded.code,
            "installed": installed,
            "steps": steps,
            "state": self._tape.state(root),
            "facts": facts.facts,
            "sizes": self._sizes,
        }
        met = reads.strings.union(reads.calls.strings, filter(_is_text, self._tape.keys)) - reads.names
        outside = Outside(met, words, self._places(facts))
        data = pickling.dumps(
            body, head, self._code, self._device, names, reads.addresses, outside, self._resumes
        )
        told: list[Any] = [step[2:] for step in steps if step[0] not in ("manager", "lambda")]
        told += [graph.pieces for graph in graphs]
        needed = [each for each, _ in outside.needed]
        return digest(told, [fact[3] for fact in facts.facts], head["device"], needed), data

    def _places(self, facts: Facts) -> Iterator[tuple[str, Any]]:
        for at, each in enumerate(facts.values):
            if "V[" not in (
                place := place_of(facts.facts, at, in_words=False)
            ):  # which no fact has filled yet
                yield place, each
        yield from self._tape.places

    def _installed(self, name: str) -> tuple[Any, ...]:
        """How to make one of the globals that Dynamo has added."""
        value = self._module[name]
        if graph := self._graphs.get(name):
            return "graph", graph.pieces, graph.glue, *wrappers(value)
        if name.startswith("__builtins_dict"):
            return ("builtins",)
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, dict) and value.get("_tuple_new") is tuple.__new__:
            return "namedtuple", value["__name__"]  # the globals of its constructor
        if name.startswith("__resume_at"):
            code = getattr(value, "__code__", value)
            if code.co_name == "_make_fn":
                code = inspect.getclosurevars(value).nonlocals["code"]
            origin, *args = self._resumes.get(id(code), [None])
            if origin is self._code:
                return "resume", *args
        raise Unstorable(self.reads.refusal) if self.reads.refusal else _made_here(name)


def _made_here(name: str) -> Unstorable:
    what = re.sub(r"[\d_]+(c[\d/]+)?", " ", name).strip() or "an object"
    return Unstorable(f"it needs what Dynamo made for this process ({what})")


def _globals_of(code: types.CodeType) -> set[str]:
    """Dynamo adds some to the module without listing them as installed."""
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}


def _is_text(value: Any) -> bool:
    return type(value) in (str, bytes)


def _new_name(number: int, what: tuple[Any, ...]) -> str:
    """Dynamo's counters will give the old one out again."""
    if what[0] in ("builtins", "module", "namedtuple"):
        return "_".join(["__torchext", *what]).replace(".", "_dot_")
    return f"__{what[0]}_{number}_{pickling.UNIQUE}"
