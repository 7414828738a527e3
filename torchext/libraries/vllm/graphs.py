"""vLLM's compiled models, each with Dynamo's and Inductor's output, come from the store and go to it.

An entry's body is a line of JSON, then the file that vLLM saved. vLLM runs such a file without its guards.
Ours may have been made from other weights, so the line has what Dynamo read of the model, to be checked.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from torchext import needs
from torchext.files import memory_file
from torchext.graphs import replacements
from torchext.graphs.dependencies import first_changed
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.key import Place
from torchext.graphs.operators import adding_fallbacks
from torchext.hooks import other_backends, triton_hook
from torchext.inductor.fleet import is_rocm_node, profiles_of_devices
from torchext.job.journal import warn_once
from torchext.job.misses import Reason
from torchext.job.stats import count_seconds
from torchext.keys.differences import Change, Difference
from torchext.keys.values import Opaque, hash_of, plain_text
from torchext.keys.withholding import TORCHS, digested
from torchext.lookup.entries import Entries, Hit
from torchext.lookup.role import GraphLog, Role
from torchext.needs import private
from torchext.patching import MissingHookPoint, Patches, probing, require
from torchext.store.entry import split_head, with_head

_MODEL = "L['self']"  # in the names of Dynamo's guards


def serve(patches: Patches, role: Role, log: GraphLog) -> None:
    """Once `vllm.compilation.decorators` has been imported."""

    def through_the_store(load: Any) -> Any:
        def try_load(model: Any, path: str) -> Any:
            if not ((server := triton_hook.active()) and is_rocm_node()):
                return load(model, path)
            try:
                with probing():
                    needs.VLLM_GRAPHS.check()
                    compiled = _CompiledModel(model, server, role, log)
            except MissingHookPoint as error:
                _fall_back(error, log)
                return load(model, path)
            with log.watching():
                return compiled.look_up(partial(load, model), path)

        return try_load

    try:
        patches.wrap(
            sys.modules["vllm.compilation.decorators"],
            "_try_load_aot_compiled_fn",
            through_the_store,
            needs=["model", "aot_compilation_path"],
        )
    except MissingHookPoint as error:
        _fall_back(error, log)


def _fall_back(error: MissingHookPoint, log: GraphLog) -> None:
    why = f"this vLLM compiles its graphs as usual, and only its kernels are served: {error.message}"
    warn_once(why)
    with log.watching():
        log.refusals.append(why)


class _CompiledModel:
    def __init__(self, model: Any, server: Any, role: Role, log: GraphLog) -> None:
        from torchext.libraries.vllm.key import make_key

        place = Place(profiles_of_devices([]), torch.cuda.current_device())
        self._entries = Entries(f"vLLM's {type(model).__name__}", place, server, role, log)
        self._model, self._key, self._role, self._log = model, make_key(model, place), role, log
        self._aot_compile, self._save = (
            require(model, name) for name in ("aot_compile", "save_aot_compiled_function")
        )
        self._read: dict[str, str] = {}
        # vLLM compiles in its own way, so nobody sees which of these it calls.
        self._replaced = replacements.among_the_operations() | replacements.in_the_compilers()

    def look_up(self, load: Callable[[str], Any], path: str) -> Any:
        """What vLLM has at `path` comes second. Given None, vLLM compiles the model and saves it there."""
        found = self._entries.find(self._key, partial(self._check, load))
        if isinstance(found, Hit):
            self._entries.count_hit(found)
            return found.result
        if (own := load(path)) is None:
            self._model.aot_compile = partial(self._compile, found)
            self._model.save_aot_compiled_function = partial(self._store, Path(path))
        return own

    def _check(self, load: Callable[[str], Any], name: str, entry: Entry) -> Hit | Difference:
        head, saved = split_head(entry.body)
        for module, digest in head["sources"].items():
            if _source_digest(module) != digest:
                return Difference(Reason.OTHER_MODEL, f"the source of {module} has changed")
        for place, was in head["read"].items():
            if digested(value := _describe(place, self._model) or "missing") != digested(was):
                shown = place.replace(_MODEL, "model").replace("._modules", "")
                return Difference(Reason.OTHER_MODEL, str(Change(shown, value, was)))
        if entry.depends is not None and (change := first_changed(entry.depends, self._replaced)):
            return Difference(Reason.OTHER_MODEL, change)
        with memory_file(saved) as path, Patches() as patches:
            # That compares the GPUs' brand names and Python's patch level. The key has all else.
            patches.set(private("_dynamo.package").SystemInfo, "check_compatibility", lambda *_: None)
            loaded = load(str(path))
        if loaded is None:
            return Difference(Reason.DAMAGED, "vLLM's log says why it does not load")
        return Hit(name, entry, loaded)

    def _compile(self, miss: Difference, *args: Any, **kwargs: Any) -> Any:
        def noting_guards(original: Any) -> Any:
            def build(manager: Any, f_code: Any, output_graph: Any, *more: Any, **named: Any) -> None:
                self._note(guard.name for guard in output_graph.guards)
                original(manager, f_code, output_graph, *more, **named)

            return build

        self._entries.count_miss(miss)
        with count_seconds("graph"), adding_fallbacks(), other_backends.accounted_for(), Patches() as patches:
            patches.wrap(private("_dynamo.guards").CheckFunctionManager, "__init__", noting_guards)
            if self._role.is_for_others:
                patches.wrap(private("_inductor.scheduler").Scheduler, "speedup_by_combo_kernel", _untimed)
            return self._aot_compile(*args, **kwargs)

    def _note(self, places: Iterable[str]) -> None:
        described = {place: _describe(place, self._model) for place in set(places) if _MODEL in place}
        self._read |= {place: TORCHS.withhold(text) for place, text in described.items() if text}

    def _store(self, path: Path) -> None:
        def record() -> tuple[str, Entry]:
            if not path.exists():
                raise Unstorable("vLLM could not save it, and its log says why")
            if not self._read:
                raise Unstorable("this torch does not tell what Dynamo read of the model")
            modules = {each.module for each in self._model.aot_compiled_fn.source_info().inlined_sources}
            head = {"sources": {name: _source_digest(name) for name in modules}, "read": self._read}
            body = with_head(head, path.read_bytes())
            try:
                depends = replacements.described(self._replaced)
            except Opaque as error:
                raise Unstorable(f"its entry would have to describe {error}") from None
            return self._key.prefix + hash_of([head, depends])[:32], Entry(
                self._key, None, {}, body, depends=depends
            )

        with suppress(OSError):
            path.unlink()  # one that did not load
        self._save()
        with self._log.watching():
            self._entries.keep(record)


def _untimed(original: Any) -> Any:
    """vLLM has Inductor time each merger of independent kernels. A build makes them all."""
    return torch._inductor.config.patch(benchmark_combo_kernel=False)(original)


@cache
def _source_digest(module: str) -> str:
    try:
        return hashlib.sha256(Path(inspect.getfile(sys.modules[module])).read_bytes()).hexdigest()
    except (KeyError, TypeError, OSError):
        return ""


def _describe(place: str, model: Any) -> str | None:
    try:
        value = eval(place, {"L": {"self": model}})
    except Exception:
        return None
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} with strides {list(value.stride())}"
    return plain_text(value) or getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"
