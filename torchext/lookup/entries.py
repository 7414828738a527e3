"""The entries of one graph or frame in the store: finding one, explaining a miss, and adding one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from torchext.errors import StrictMiss
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.key import Place
from torchext.job import journal
from torchext.job.misses import Miss, Reason
from torchext.job.stats import count_hit
from torchext.keys.differences import Difference, nearest
from torchext.keys.key import FRAME, GRAPH, Key
from torchext.keys.values import hash_of
from torchext.keys.withholding import TORCHS, Words
from torchext.lookup import earlier
from torchext.lookup.role import GraphLog, Role, UntilTuned
from torchext.store import Store
from torchext.store.entry import form_of

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer

_MOST_READ = 48  # entries, of each of the two searches for a near miss
_UNREADABLE = Difference(Reason.DAMAGED, "its entry is in a format that this torchext does not read")
_TIMED = "its kernels are chosen by timing, so only `torchext run --tune` on a node can store it"


class Hit(NamedTuple):
    name: str  # the key in the store
    entry: Entry
    result: Any


Check = Callable[[str, Entry], Hit | Difference]  # of an entry whose whole digest has matched


def search(store: Store, place: Place, keys: Iterable[Key], check: Check) -> Hit | Difference | None:
    """The first entry that passes, or why the first did not. None if nothing lies under any of `keys`."""
    miss = None
    for key in keys:
        for name in store.keys(place.kind, key.prefix):
            for data in store.find(place.kind, name):
                found: Hit | Difference
                if not ((entry := Entry.from_bytes(data)) and entry.key.digest == key.digest):
                    found = _UNREADABLE
                elif place.is_for_a_pack and earlier.is_unfit_to_ship(entry):
                    continue
                else:
                    found = check(name, entry)
                if isinstance(found, Hit):
                    return found
                miss = miss or found
            if miss is None and store.was_damaged(place.kind, name):
                miss = Difference(Reason.DAMAGED, f"{place.kind}/{name} fails its checksum")
    return miss


class Entries:
    """`name` is the function's, for people. `words` are the strings that may be stored and shown."""

    def __init__(
        self,
        name: str,
        place: Place,
        server: "KernelServer",
        role: Role,
        log: GraphLog,
        words: Words = TORCHS,
    ) -> None:
        self.name, self.words = name, words
        self.place = place._replace(is_for_a_pack=role is Role.BUILD or server.tunes)
        self._server, self._store, self._role, self._log = server, server.store, role, log
        self._timings = log.guessed_timings()
        self._is_counted = False
        self.key: Key | None = None

    def find(
        self, key: Key, check: Check, first_keys: Callable[[], Sequence[Key]] = tuple
    ) -> Hit | Difference:
        """`first_keys` gives those that the first release has for it."""
        self.key, store, place = key, self._store, self.place

        def keys() -> Iterator[Key]:
            yield key
            if any(store.keys(place.kind, key.family)):
                yield from earlier.keys_for(key, first_keys)

        if found := search(store, place, keys(), check):
            return found
        for reason in (Reason.UNSTORABLE, Reason.FOUND_BY_TIMING):
            if why := store.get(place.hints, _why_key(key, reason)):
                return Difference(reason, why.decode(errors="replace"))
        return earlier.refusal(store, place, key) or self._nearest(key, first_keys)

    def _nearest(self, key: Key, first_keys: Callable[[], Sequence[Key]]) -> Difference:
        """How `key` differs from the nearest one that was stored before this job."""
        near = list(self._stored_keys(key, key.family))
        if not near and key.stage != FRAME:  # dynamic shapes and types add operations, and change the family
            near = list(self._stored_keys(key, ""))
        if not near:
            return Difference(Reason.NEVER_SEEN, f"no pack or cache held {key.what} when this job began")
        pairs = [(ours, other) for other in near if (ours := earlier.in_form_of(other, key, first_keys))]
        if not pairs:
            return earlier.TOO_OLD
        if not (
            found := nearest((ours.withheld(self.words), other.withheld(self.words)) for ours, other in pairs)
        ):
            return Difference(Reason.NEVER_SEEN, "another process has only just stored it")
        flags = "; ".join(each.flags for each in found if each.flags)
        detail = "; ".join(each.detail for each in found)
        return Difference(found[0].reason, detail + (flags and f". If the source was a model, {flags}"))

    def _stored_keys(self, like: Key, prefix: str) -> Iterator[Key]:
        store, own = self._store, self.place.kind
        kinds = sorted((kind for kind in store.kinds() if form_of(kind) == self.place.form), key=own.__ne__)
        names = ((kind, name) for kind in kinds for name in store.keys(kind, prefix))
        prebuilt = ((kind, name) for kind, name in names if not journal.was_missed(name[: len(like.prefix)]))
        entries = (Entry.from_bytes(store.get(*each) or b"") for each in islice(prebuilt, _MOST_READ))
        return (each.key for each in entries if each and (each.key.stage or GRAPH) == like.stage)

    def count_hit(self, hit: Hit) -> None:
        self._log.entries.append((self.place.kind, hit.name))
        count_hit("graph", self.name)

    def count_miss(self, why: Difference) -> None:
        """Once. Under `strict` it raises."""
        if self._is_counted:
            return
        self._is_counted, gpu = True, self.place.profiles[0].name
        (miss := Miss("graph", self.name, why.reason, self.words.shown(why.detail))).count()
        if self._server.strict:
            raise StrictMiss(
                f"the graph of {self.name} would have to be compiled for {gpu}",
                evidence=[f"{miss.reason}: {miss.detail}"],
                hint=miss.cure(gpu),
            )
        if self.key:
            journal.note_miss(self.key.prefix)

    def keep(self, record: Callable[[], tuple[str, Entry]]) -> Entry | None:
        """`record` gives a key for the store and the entry, or raises `Unstorable`."""
        try:
            if self._log.guessed_timings() != self._timings:  # that would keep every node from the fastest
                self.refuse(_TIMED, Reason.FOUND_BY_TIMING)
            elif self._role.stores:
                name, entry = record()
                entry = replace(entry, key=entry.key.withheld(self.words), name=self.name)
                self.put(self.place.kind, name, entry.to_bytes())
                return entry
        except Unstorable as error:
            self.refuse(str(error))
        except Exception as error:  # an entry of a kind that a later torch makes
            if self._role is not Role.NODE:
                raise
            journal.warn_once(self.words.shown(f"graphs are not stored: {type(error).__name__}: {error}"))
        return None

    def refuse(self, why: str, reason: Reason = Reason.UNSTORABLE) -> None:
        why = self.words.shown(why)
        refusal = UntilTuned if reason is Reason.FOUND_BY_TIMING else str
        self._log.refusals.append(refusal(f"the graph of {self.name} {Reason.UNSTORABLE}: {why}"))
        if self.key and self._role is Role.BUILD:
            self.leave_reason(self.key, why, reason)

    def leave_reason(self, key: Key, why: str, reason: Reason = Reason.UNSTORABLE) -> None:
        """A node could not tell from a miss that something cannot be stored."""
        self.put(self.place.hints, _why_key(key, reason), why.encode(errors="replace"))

    def put(self, kind: str, name: str, data: bytes) -> None:
        self._store.cache.put(kind, name, data)
        self._log.entries.append((kind, name))


def _why_key(key: Key, reason: Reason) -> str:
    return hash_of([reason, key.digest])
