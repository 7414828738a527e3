"""What becomes of a graph, whoever compiles it: a hit, a miss, and an entry or the reason for none."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from torchext.errors import StrictMiss
from torchext.graphs.cache import why_key
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.key import Place
from torchext.job.journal import note_miss, warn_once
from torchext.job.misses import UNSTORABLE, Miss, cure
from torchext.job.stats import count_hit
from torchext.keys.key import GraphKey
from torchext.keys.withholding import TORCHS, Words
from torchext.lookup.log import GraphLog
from torchext.lookup.role import Role

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


class Outcome:
    """A program that did not ask for our backend `is_stock`.

    Unless a pack was built from a command, such a program's kernels may be all that was recorded.
    """

    def __init__(
        self,
        name: str,
        place: Place,
        server: "KernelServer",
        role: Role,
        log: GraphLog,
        is_stock: bool,
        words: Words = TORCHS,
    ) -> None:
        self._name, self._server, self._words = name, server, words
        self._place = place._replace(is_for_a_pack=role is Role.BUILD or server.tunes)
        self._policy, self._log, self._is_stock = role.value, log, is_stock
        self._timings = log.guessed_timings()
        self._key: GraphKey | None = None
        self._is_counted = False
        self.entry: Entry | None = None  # once it is in the store
        self.as_stock = is_stock and role is Role.NODE and not server.store.has_command

    def count_hit(self, store_key: str) -> None:
        self._log.entries.append((self._place.kind, store_key))
        count_hit("graph", self._name)

    def count_miss(self, miss: Miss) -> None:
        """Once. Under `strict` it raises."""
        if self._is_counted:
            return
        self._is_counted = True
        replace(miss, name=self._name).count()
        if self._server.strict and not (self.as_stock or (self._is_stock and miss.reason == UNSTORABLE)):
            raise StrictMiss(
                f"the graph of {self._name} would have to be compiled for {self._place.profiles[0].name}",
                evidence=[f"{miss.reason}: {miss.detail}"],
                hint=cure(miss, self._place.profiles[0].name, self._server.store.has_command),
            )
        if self._key:
            note_miss(self._key.prefix)

    def keep(self, record: Callable[[], tuple[str, Entry]]) -> None:
        """`record` gives a key for the store and the entry, or raises `Unstorable`."""
        try:
            if self._log.guessed_timings() != self._timings:  # that would keep every node from the fastest
                raise Unstorable(
                    "its kernels are chosen by timing, so only a node can; their candidates are stored"
                )
            if self._policy.stores:
                name, entry = record()
                entry = replace(entry, key=entry.key.withheld(self._words), name=self._name)
                self._server.store.cache.put(self._place.kind, name, entry.to_bytes())
                self._log.entries.append((self._place.kind, name))
                self.entry = entry
        except Unstorable as error:
            self.refuse(str(error))
        except Exception as error:  # an entry of a kind that a later torch makes
            if not self._policy.forgives:
                raise
            warn_once(self._words.shown(f"graphs are not stored: {type(error).__name__}: {error}"))

    def refuse(self, why: str) -> None:
        why = self._words.shown(why)
        self._log.refusals.append(f"the graph of {self._name} {UNSTORABLE}: {why}")
        if self._key and self._policy.stores and self._policy.elsewhere:
            # A node could not tell this from a miss.
            self._server.store.cache.put(self._place.hints, why_key(self._key), why.encode())
            self._log.entries.append((self._place.hints, why_key(self._key)))
