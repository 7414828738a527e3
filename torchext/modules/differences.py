"""How two requests for a module differ."""

from collections.abc import Iterator

from torchext.job.misses import Reason
from torchext.keys.differences import Difference, changes, first_few
from torchext.modules.places import shown
from torchext.store.module import Parts

_OF_BUILDS = {"torch": Reason.OTHER_TORCH, "Python": Reason.OTHER_PYTHON, "HIP": Reason.OTHER_HIP}


def between(here: Parts, stored: Parts) -> Iterator[Difference]:
    """The most telling comes first."""
    for change in changes(here["builds"], stored["builds"]):
        yield Difference(_OF_BUILDS.get(change.part, Reason.OTHER_CPU), str(change))
    for use, ours, theirs in changes(here["flags"], stored["flags"]):
        words = (ours or "").split(), (theirs or "").split()
        new, gone = ([word for word in one if word not in other] for one, other in (words, words[::-1]))
        sides = [f"{first_few(new)} only here"] * bool(new) + [f"{first_few(gone)} only there"] * bool(gone)
        yield Difference(Reason.OTHER_OPTION, f"{use}: {', '.join(sides) or 'another order'}")
    for change in changes(here["sources"], stored["sources"]):
        yield Difference(Reason.OTHER_SOURCE, str(change._replace(part=shown(change.part))))
