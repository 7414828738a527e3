"""A frame on its way to Dynamo: a look-up in place of the trace, or a trace that is recorded."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from torchext.frames import key as frame_key
from torchext.frames.comparison import Output, difference
from torchext.frames.graphs import joined, where
from torchext.frames.prints import Prints, Stale
from torchext.frames.reads import why_refused
from torchext.frames.recording import Recording
from torchext.frames.stored import StoredFrame
from torchext.graphs.cache import Hit, find_again, search, why_key
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.inspection import code_name
from torchext.graphs.key import Place
from torchext.graphs.misses import is_fault_of_gpu
from torchext.hooks import triton_hook
from torchext.hooks.backend import Backend, inductor_settings
from torchext.inductor import imports
from torchext.inductor.aot_cache import load_without_graph
from torchext.inductor.fleet import is_rocm_node, profiles_of_devices
from torchext.job import misses
from torchext.job.misses import Miss
from torchext.job.stats import count_hit
from torchext.keys.differences import differences
from torchext.keys.key import GraphKey
from torchext.keys.withholding import TORCHS, Words
from torchext.lookup.log import GraphLog
from torchext.lookup.role import Role
from torchext.needs import private
from torchext.patching import Patches, without_collections

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


def patch(patches: Patches, role: Role, log: GraphLog) -> None:
    convert = private("_dynamo.convert_frame")

    def serving(original: Any) -> Any:
        signature = inspect.signature(original)

        def _compile(*args: Any, **kwargs: Any) -> Any:
            def trace() -> Any:
                imports.for_a_trace()
                return original(*args, **kwargs)

            call = signature.bind(*args, **kwargs).arguments
            if Recording.current:
                Recording.current.reads.refusal = "another function was compiled while it was traced"
                return trace()
            server, settings = triton_hook.active(), _settings(call)
            is_ours = str(call["globals"].get("__name__")).startswith("torchext.")  # no node has those
            is_replaced = role is Role.NODE and Backend.replacement
            if not (server and settings and is_rocm_node()) or is_replaced or is_ours:
                return trace()
            return _Frame(call, *settings, server, role, log).run(trace)

        return _compile

    patches.wrap(convert, "_compile", serving)


def _settings(call: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Inductor's, and the call's own. None for another backend, or where a tool takes part in the trace."""
    convert, hooks = private("_dynamo.convert_frame"), call["hooks"]
    tools = (
        call["export"],
        call.get("package"),
        hooks.guard_filter_fn,
        hooks.guard_export_fn,
        convert._bytecode_hooks,
    )
    if any(tools) or convert.get_compile_pg() or torch._dynamo.config.error_on_recompile:
        return None
    if convert.exceeds_recompile_limit(call["cache_size"], call["compile_id"])[0]:
        return None
    backend = convert.innermost_backend(call["compiler_fn"])
    more = {"fullgraph": call["one_graph"], "error_on_graph_break": convert._get_error_on_graph_break()}
    if ddp := getattr(getattr(backend, "__self__", None), "bucket_bytes_cap", None):
        backend, more["DDP's bucket"] = convert.innermost_backend(backend.__self__.backend_compile_fn), ddp
    config = inductor_settings(backend)
    return None if config is None else (config, more)


class _Frame:
    def __init__(
        self,
        call: Mapping[str, Any],
        config: Mapping[str, Any],
        more: Mapping[str, Any],
        server: "KernelServer",
        role: Role,
        log: GraphLog,
    ) -> None:
        self._call, self._config, self._more = call, config, more
        self._code, self._scopes = call["code"], (call["locals"], call["globals"])
        self._store, self._policy, self._log = server.store, role.value, log
        self._is_used, self._looks_up = role is Role.NODE, not (role.value.elsewhere or server.tunes)
        self._place = Place(profiles_of_devices([]), current_device(), form="frames")
        self._words = Words([self._code])
        self._name = code_name(self._code)
        self._nearest: tuple[int, Miss] | None = None

    def run(self, trace: Callable[[], Any]) -> Any:
        try:
            module = self._scopes[1].get("__name__", "")
            # A look-up makes many objects and no garbage, and a full collection walks all of torch's.
            with without_collections():
                key = frame_key.make_key(self._code, module, self._place, self._config, self._more)
        except Exception as error:
            self._refuse(why := self._words.shown(f"its key would have to describe {error}"))
            return self._trace(trace, self._miss(misses.UNSTORABLE, why))
        miss = None
        if self._looks_up:
            with without_collections():
                found = search(self._store, key, [key], self._place, self._open)
            if isinstance(found, Hit):
                count_hit("frame", self._name)
                return found.result if self._is_used else self._compare(found.result, trace)
            miss = self._nearest[1] if self._nearest else found or self._explain(key)
        if not self._policy.stores:
            return self._trace(trace, miss)
        recording = Recording(self._code, *self._scopes, self._place.device or 0)
        with recording.watching(to_store=True):
            result = self._trace(trace, miss)
        if result.guarded_code:
            self._save(key, recording, result.guarded_code)
        return result

    def _compare(self, stored: Output, trace: Callable[[], Any]) -> Any:
        """The gate traces a frame that hits, so its graphs are looked up as well."""
        recording = Recording(self._code, *self._scopes, self._place.device or 0)
        with recording.watching(to_store=False):
            result = trace()
        why: str | None = "Dynamo gives up on it, though a frame is stored"
        if result.guarded_code:
            try:
                why = difference(stored, recording.output(result.guarded_code), Prints(self._place.device))
            except Unstorable as error:
                why = f"a frame is stored, but now {error}"
        if why:
            Miss("graph", self._name, misses.NOT_AS_FRESH, self._words.shown(why)).count()
        return result

    def _trace(self, trace: Callable[[], Any], miss: Miss | None) -> Any:
        """There is nothing to store of a frame that Dynamo leaves to Python, so that is no miss."""
        try:
            result = trace()
            miss = miss if result.guarded_code else None
            return result
        except Exception:  # and no `StrictMiss`
            miss = None
            raise
        finally:
            if miss and self._looks_up:
                replace(miss, kind="frame", name=self._name, detail=self._words.shown(miss.detail)).count()

    def _miss(self, reason: str, detail: str) -> Miss:
        return Miss("frame", self._name, reason, detail)

    def _open(self, name: str, entry: Entry) -> Hit | Miss:
        prints = Prints(self._place.device)
        try:
            frame = StoredFrame(entry.body, self._code, *self._scopes, self._place.device or 0, prints)
            found = self._with_graphs(name, frame)
        except (Stale, Unstorable, ImportError) as error:
            found = self._miss(misses.OUTSIDE_GUARDS, str(error))
        except Exception as error:
            if is_fault_of_gpu(error):
                raise
            found = self._miss(misses.DAMAGED, f"its entry does not load: {type(error).__name__}: {error}")
        if isinstance(found, Miss) and (self._nearest is None or prints.checks >= self._nearest[0]):
            self._nearest, self._words = (prints.checks, found), prints.words
        return found

    def _with_graphs(self, name: str, frame: StoredFrame) -> Hit | Miss:
        results: dict[str, list[Any]] = {symbol: [] for symbol in frame.graphs}
        for symbol, (pieces, _) in frame.graphs.items():
            for piece in pieces:
                if not isinstance(found := find_again(self._store, *where(piece, self._place)), Hit):
                    return found or self._miss(misses.NEVER_SEEN, "its graph is no longer stored")
                results[symbol].append(found.result)
        if not self._is_used:
            return Hit(name, frame.output)
        graphs = {
            symbol: joined([load_without_graph(each, self._config) for each in results[symbol]], glue)
            for symbol, (_, glue) in frame.graphs.items()
        }
        for _ in chain(*results.values()):
            count_hit("graph", self._name)
        call = self._call
        return Hit(
            name, frame.install(graphs, call["closure"], call["compile_id"], call["hooks"].guard_fail_fn)
        )

    def _explain(self, key: GraphKey) -> Miss:
        kinds = (kind for kind in self._store.kinds() if kind.startswith("frames/"))
        stored = (
            self._store.get(kind, name) for kind in kinds for name in self._store.keys(kind, key.family)
        )
        others = [entry.key for data in stored if (entry := Entry.from_bytes(data or b""))]
        same = [other for other in others if other.options[frame_key.CODE] == key.options[frame_key.CODE]]
        if same and not (same := [other for other in same if other.edition == key.edition]):
            return self._miss(
                misses.NEVER_SEEN, "an earlier torchext checked too little of it; build it again"
            )
        if found := [miss for other in same for miss in differences(key, other, self._store.has_command)]:
            return min(found, key=lambda miss: (miss.reason != misses.OTHER_OPTION, len(miss.detail)))
        if others:
            return self._miss(misses.OTHER_SOURCE, "its code has changed")
        return self._miss(misses.NEVER_SEEN, "no pack or cache holds a frame of this function")

    def _save(self, key: GraphKey, recording: Recording, guarded: Any) -> None:
        try:
            digest, body = recording.finish(guarded)
        except Exception as error:
            self._refuse(why := recording.words.shown(why_refused(error)))
            kind, name, data = self._place.hints, why_key(key), why.encode(errors="replace")
        else:
            # They are tried in the order in which Dynamo made them, so fixed sizes come before dynamic ones.
            name = f"{key.prefix}{self._call['compile_id'].frame_compile_id:08x}{digest}"
            kind, data = (
                self._place.kind,
                Entry(key.withheld(TORCHS), None, {}, body, name=self._name).to_bytes(),
            )
        with self._log.watching():
            if self._is_used or self._store.get(kind, name) is None:  # so a second build writes the same pack
                self._store.cache.put(kind, name, data)
            self._log.entries.append((kind, name))

    def _refuse(self, why: str) -> None:
        self._log.traced(f"{self._name}: {why}")


def current_device() -> int:
    return int(torch.cuda.current_device())
