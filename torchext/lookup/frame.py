"""The look-up of a frame, which takes the place of Dynamo's trace."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from torchext.frames.comparison import Output, difference
from torchext.frames.graphs import joined, where
from torchext.frames.key import make_key
from torchext.frames.prints import Prints, Stale
from torchext.frames.reads import why_refused
from torchext.frames.recording import Recording
from torchext.frames.stored import StoredFrame
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.inspection import code_name
from torchext.graphs.key import Place
from torchext.inductor import fleet
from torchext.inductor.whole import load_without_graph
from torchext.job.misses import Miss, Reason
from torchext.job.stats import count_hit
from torchext.keys.differences import Difference
from torchext.keys.key import Key
from torchext.keys.withholding import TORCHS, Words
from torchext.lookup.checks import check_graph, damaged
from torchext.lookup.entries import Entries, Hit, search
from torchext.lookup.role import GraphLog, Role
from torchext.patching import without_collections
from torchext.store.entry import FRAMES

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


class Frame:
    """`call` has the arguments of Dynamo's compile. `config` is Inductor's, and `more` the call's own."""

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
        self._store, self._role, self._log = server.store, role, log
        self._looks_up = not (role.is_for_others or server.tunes)
        code, device = call["code"], fleet.current_device()
        self._frame = code, call["locals"], call["globals"], device
        self._name, self._place = code_name(code), Place(fleet.profiles_of_devices([]), device, form=FRAMES)
        self._entries = Entries(self._name, self._place, server, role, log, Words([code]))
        self._nearest: tuple[int, Difference] | None = None  # with the checks that it passed

    def look_up(self, trace: Callable[[], Any]) -> Any:
        """What Dynamo's compile returns. `trace` is that compile."""
        # A look-up makes many objects and no garbage, and a full collection walks all of torch's.
        with without_collections():
            key = self._make_key()
            found = self._entries.find(key, self._check) if isinstance(key, Key) and self._looks_up else key
        if isinstance(found, Hit):
            count_hit("frame", self._name)
            return found.result if self._role is Role.NODE else self._compare(found.result, trace)

        miss = self._nearest[1] if self._nearest else found if isinstance(found, Difference) else None
        if not (isinstance(key, Key) and self._role.stores):
            return self._trace(trace, miss)
        recording = Recording(*self._frame)
        with recording.watching(to_store=True):
            result = self._trace(trace, miss)
        if result.guarded_code:
            self._save(key, recording, result.guarded_code)
        return result

    def is_stored(self) -> bool:
        """Whether there is a frame with its key, whatever the guards would say."""
        key = self._make_key()
        return isinstance(key, Key) and any(self._store.keys(self._place.kind, key.prefix))

    def _make_key(self) -> Key | Difference:
        code, _, module, _ = self._frame
        try:
            return make_key(code, module.get("__name__", ""), self._place, self._config, self._more)
        except Exception as error:
            why = self._entries.words.shown(f"its key would have to describe {error}")
            self._log.traced(f"{self._name}: {why}")
            return Difference(Reason.UNSTORABLE, why)

    def _check(self, name: str, entry: Entry) -> Hit | Difference:
        prints = Prints(self._place.device)
        try:
            found = self._with_graphs(name, entry, StoredFrame(entry.body, *self._frame, prints))
        except (Stale, Unstorable, ImportError) as error:
            found = Difference(Reason.OUTSIDE_GUARDS, str(error))
        except Exception as error:
            found = damaged("does not load", error)
        if not isinstance(found, Hit) and (self._nearest is None or prints.checks >= self._nearest[0]):
            self._nearest, self._entries.words = (prints.checks, found), prints.words
        return found

    def _with_graphs(self, name: str, entry: Entry, frame: StoredFrame) -> Hit | Difference:
        results: dict[str, list[Any]] = {symbol: [] for symbol in frame.graphs}
        for symbol, (pieces, _) in frame.graphs.items():
            for key, guards, place in (where(piece, self._place) for piece in pieces):
                # The frame has those guards among its own, and can check no others.
                check = partial(check_graph, key, place, partial(operator.eq, guards), lambda _: True)
                if not isinstance(found := search(self._store, place, [key], check), Hit):
                    return found or Difference(Reason.NEVER_SEEN, "its graph is no longer stored")
                results[symbol].append(found.result)
        if self._role is not Role.NODE:
            return Hit(name, entry, frame.output)
        graphs = {
            symbol: joined([load_without_graph(each, self._config) for each in results[symbol]], glue)
            for symbol, (_, glue) in frame.graphs.items()
        }
        for _ in chain(*results.values()):
            count_hit("graph", self._name)
        call = self._call
        return Hit(
            name,
            entry,
            frame.install(graphs, call["closure"], call["compile_id"], call["hooks"].guard_fail_fn),
        )

    def _compare(self, stored: Output, trace: Callable[[], Any]) -> Any:
        """The gate traces a frame that hits, so its graphs are looked up as well."""
        recording = Recording(*self._frame)
        with recording.watching(to_store=False):
            result = trace()
        why: str | None = "Dynamo gives up on it, though a frame is stored"
        if result.guarded_code:
            try:
                why = difference(stored, recording.output(result.guarded_code), Prints(self._place.device))
            except Unstorable as error:
                why = f"a frame is stored, but now {error}"
        if why:
            Miss("graph", self._name, Reason.NOT_AS_FRESH, self._entries.words.shown(why)).count()
        return result

    def _trace(self, trace: Callable[[], Any], miss: Difference | None) -> Any:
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
                Miss("frame", self._name, miss.reason, self._entries.words.shown(miss.detail)).count()

    def _save(self, key: Key, recording: Recording, guarded: Any) -> None:
        try:
            digest, body = recording.finish(guarded)
        except Exception as error:
            why = recording.words.shown(why_refused(error))
            self._log.traced(f"{self._name}: {why}")
            with self._log.watching():
                self._entries.leave_reason(key, why)
            return
        # They are tried in the order in which Dynamo made them, so fixed sizes come before dynamic ones.
        name = f"{key.prefix}{self._call['compile_id'].frame_compile_id:08x}{digest}"
        # A build keeps one that is there, so that a second build writes the same pack.
        data = None if self._role is Role.NODE else self._store.get(self._place.kind, name)
        data = data or Entry(key.withheld(TORCHS), None, {}, body, name=self._name).to_bytes()
        with self._log.watching():
            self._entries.put(self._place.kind, name, data)
