"""A stored frame in a process that has reached the same code."""

import types
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from torchext.frames import outside, pickling
from torchext.frames.comparison import Output
from torchext.frames.facts import Facts
from torchext.frames.graphs import without_modes
from torchext.frames.guards import Guards
from torchext.frames.prints import Prints, Stale
from torchext.keys.withholding import Text, Words
from torchext.needs import private


def code_id(code: types.CodeType, closure: Any) -> Any:
    """Under which Dynamo keeps the sizes that a function has met."""
    make = private("_dynamo.pgo").CodeId.make
    return make(*(code, closure)[: make.__code__.co_argcount])


class StoredFrame:
    """Raises `Stale` unless a trace would now give what is stored."""

    def __init__(
        self,
        body: bytes,
        code: types.CodeType,
        local: Mapping[str, Any],
        module: dict[str, Any],
        device: int,
        prints: Prints,
    ) -> None:
        self._code, self._local, self._module, self._device, self._prints = (
            code,
            local,
            module,
            device,
            prints,
        )
        self._stored = stored = pickling.loads(body, code, device, self._bind)
        self._guards = Guards(stored["steps"], stored["state"], local, module, prints).wrapper
        Facts(self._asked, local, module, prints).check(stored["facts"])
        self.output = Output(stored["code"], stored["installed"], stored["sizes"])
        # For each: its pieces, and the code that joins them.
        self.graphs = {
            name: args[:2] for name, (what, *args) in stored["installed"].items() if what == "graph"
        }

    def _bind(self, head: Mapping[str, Any], needed: Sequence[Any]) -> list[Text]:
        module, prints, self._asked = self._module, self._prints, head["asked"]
        prints.words, prints.stored_marks = Words([self._code], self._asked), head["marks"]
        if head["device"] is not None:
            prints.expect("the GPU's index, on which it depends,", self._device, head["device"])
        for name, (what, *args) in head["installed"].items():
            if what == "module":
                module[name] = import_module(*args)
            elif what == "namedtuple":
                module.setdefault(
                    name, {"_tuple_new": tuple.__new__, "__builtins__": {}, "__name__": args[0]}
                )
            elif what == "builtins":
                module[name] = private("_dynamo.output_graph").get_builtins_dict(module)
        facts, live = Facts((), self._local, module, prints), list[Text]()
        for digest, pieces in needed:
            if (text := outside.find(digest, facts.value_of(place := outside.joined(pieces, live)))) is None:
                raise Stale(f"{place} has another string than it had")
            live.append(text)
        return live

    def install(
        self, graphs: Mapping[str, Callable[..., Any]], closure: Any, compile_id: Any, on_failure: Any
    ) -> Any:
        """What Dynamo's compile of the frame would have returned."""
        code, utils, convert = self._code, private("_dynamo.utils"), private("_dynamo.convert_frame")
        made = dict(graphs)
        for name, (what, *args) in self._stored["installed"].items():
            if what == "resume":
                made[name] = self._resume(name, args)
            elif what == "graph" and args[2:]:
                made[name] = without_modes(made[name])
        output = self._stored["code"].replace(co_filename=code.co_filename)
        convert.orig_code_map[output] = code
        convert.output_codes.add(output)
        utils.CleanupManager.instance[output] = [
            utils.CleanupHook.create(self._module, *each) for each in made.items()
        ]

        # So that a later trace makes those sizes dynamic that it would have.
        pgo = private("_dynamo.pgo")
        own = code_id(code, closure)
        for owner, name, sizes in self._stored["sizes"]:
            pgo.get_code_state()[owner or own].automatic_dynamic[name] |= sizes

        self._guards.guard_fail_fn = on_failure
        self._guards.finalize()
        guarded = convert.GuardedCode(
            output, self._guards, compile_id, f"Torch-Compiled Region: {compile_id}"
        )
        return convert.wrap_guarded_code(guarded)

    def _resume(self, name: str, args: list[Any]) -> Any:
        code, module = (
            private("_dynamo.resume_execution").ContinueExecutionCache.lookup(self._code, *args),
            self._module,
        )

        def make(closure: Any = None) -> Any:
            return types.FunctionType(code, module, name, None, closure)

        private("_dynamo.eval_frame").skip_code(make.__code__)
        return make if code.co_freevars else make()
