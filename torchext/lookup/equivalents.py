"""Stored kernels with another key than the one that was asked for, and the same code."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torchext.compiler.options import LIBRARIES, portable_options, resolve_options
from torchext.compiler.recipe import SAME_BUT_OPTIONS, SAME_NAME, Identity, Recipe
from torchext.compiler.request import KernelRequest
from torchext.errors import PackError
from torchext.patching import MOVED
from torchext.store import Store
from torchext.store.entry import RECIPES


@dataclass
class _Namesake:
    identity: Identity
    signature: tuple[tuple[str, str], ...]
    outputs: dict[str, str]  # by target, once they have been needed


# An autotuned kernel has thousands of namesakes, and each is read once.
_namesakes: WeakKeyDictionary[Store, dict[str, _Namesake]] = WeakKeyDictionary()


def equivalent_keys(request: KernelRequest, store: Store) -> Iterator[str]:
    """The cheapest to find come first."""
    wanted = request.identity
    # A target may override an option, as gfx950 does kpack. Its slice then lies under the recorded value.
    for key, other in _near(request, SAME_BUT_OPTIONS, store):
        if _has_same_options(request, other.identity):
            yield key
    # Other Python may give the same output: after an edit to a comment, or as another release described it.
    for key, other in _near(request, SAME_NAME, store):
        theirs = (other.identity.triton, other.identity.variables, other.signature)
        is_alike = theirs == (wanted.triton, wanted.variables, request.signature)
        if (
            is_alike
            and _has_same_options(request, other.identity)
            and _has_same_output(request, key, other, store)
        ):
            yield key


def _near(request: KernelRequest, digits: int, store: Store) -> Iterator[tuple[str, _Namesake]]:
    known = _namesakes.setdefault(store, {})
    for key in store.keys(RECIPES, request.identity.key[:digits]):
        if key not in known and (recipe := _recipe(key, store)):
            known[key] = _Namesake(recipe.identity, recipe.signature, {})
        if key in known and key != request.identity.key:
            yield key, known[key]


def _recipe(key: str, store: Store) -> Recipe | None:
    with suppress(PackError):
        return Recipe.from_bytes(store.get(RECIPES, key) or b"")
    return None


def _has_same_options(request: KernelRequest, other: Identity) -> bool:
    wanted, target = request.identity.options, request.target
    with suppress(Exception):  # options that this target refuses are not the ones it asked for
        return other.options == wanted or (
            other.options.get(LIBRARIES) == wanted.get(LIBRARIES)
            and portable_options(resolve_options(other.options, target, request.libraries), target) == wanted
        )
    return False


def _has_same_output(request: KernelRequest, key: str, other: _Namesake, store: Store) -> bool:
    target = request.target
    with suppress(*MOVED):  # a Triton whose front end we cannot run still gets its misses explained
        from torchext.compiler.trace import output_digest

        if target not in other.outputs and (recipe := _recipe(key, store)) and recipe.covers(target):
            other.outputs[target] = output_digest(
                recipe.sources.get(target) or recipe.rejections[target], target
            )
        return other.outputs.get(target) == request.trace.output
    return False
