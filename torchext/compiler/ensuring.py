"""Brings one kernel up to a set of targets in the store: look up, lock, build what lacks, fuse, store."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torchext.bundle import Bundle, Slice
from torchext.compiler.codegen import Codegen
from torchext.compiler.recipe import Recipe
from torchext.errors import BuildError, BundleError, PackError, TorchextError
from torchext.store import Store
from torchext.store.entry import KERNELS, RECIPES

SliceBuilder = Callable[[Recipe, str, Codegen], Slice]


@dataclass(frozen=True)
class KernelResult:
    bundle: Bundle  # the slices and rejections of the targets that were asked for
    built: tuple[str, ...] = ()
    failed: Mapping[str, TorchextError] = field(default_factory=dict)

    def raise_failures(self) -> None:
        if self.failed:
            raise build_error([(self.bundle.name, target, error) for target, error in self.failed.items()])


def build_error(failures: list[tuple[str, str, TorchextError]], shown: int = 4) -> BuildError:
    """One error for each (kernel, target, cause) of a build."""
    (name, target, first), *others = failures
    evidence = [first.message, *first.evidence]
    evidence += [f"also {name} for {target}: {error.message}" for name, target, error in others[:shown]]
    evidence += [f"and {len(others) - shown} more"] if len(others) > shown else []
    return BuildError(f"{name} could not be built for {target}", evidence=evidence, hint=first.hint)


def build_here(recipe: Recipe, target: str, codegen: Codegen) -> Slice:
    from torchext.compiler.slices import build_slice  # imports Triton, which a pool's parent need not

    return build_slice(recipe, target, codegen)


def ensure(
    recipe: Recipe,
    targets: Iterable[str],
    store: Store,
    codegen: Codegen,
    builder: SliceBuilder = build_here,
    lock_scope: str = "build",
) -> KernelResult:
    """Each slice has its own lock, so a node waits for no other GPU's slice. Nor for another `lock_scope`."""
    wanted = sorted(set(targets))
    empty = Bundle(recipe.name, recipe.signature, ())
    built, failed = empty, {}

    def held() -> Bundle:
        """A refusal that came after the front end is tried again: who asks for that slice gets the error."""
        bundle = look_up(recipe.key, wanted, store, codegen, recipe.identity.options) or empty
        return bundle.only([*bundle.targets, *(bundle.rejections.keys() - recipe.sources.keys())])

    with ExitStack() as locks:
        found = held()
        if lacking := _lacking(found, wanted):
            for target in lacking:
                locks.enter_context(store.cache.lock(f"{lock_scope} {recipe.key} {target}"))
            found = held()
        for target in _lacking(found, wanted):
            try:
                built = built.merge(_answer(recipe, target, codegen, builder))
            except TorchextError as error:
                failed[target] = error
        if built.answered:
            try:
                add_to_cache(recipe.key, built, store, codegen)
            except TorchextError as error:
                built, failed = empty, {**failed, **dict.fromkeys(built.answered, error)}
        # What this cache holds must be rebuildable without the packs that were in use when it was filled.
        home = store.cache if built.answered else store
        if built.answered or found.answered:
            _keep_recipe(recipe, home.get(RECIPES, recipe.key), store)
    return KernelResult(found.merge(built), built.answered, failed)


def _keep_recipe(recipe: Recipe, stored: bytes | None, store: Store) -> None:
    """A stored recipe gains the targets that it did not list."""
    data = recipe.to_bytes()
    if stored is not None and stored != data:
        with suppress(PackError):
            data = Recipe.from_bytes(stored).extended_by(recipe).to_bytes()
    if data != stored:
        store.cache.put(RECIPES, recipe.key, data)


def without_stale(bundle: Bundle, options: Mapping[str, Any]) -> Bundle:
    """clang once flushed denormals where Triton ignores `allow_flush_denorm`. Those slices are misses."""
    if not options.get("allow_flush_denorm"):
        return bundle
    from torchext.compiler.lowering import flushes_denormals

    def sound(each: Slice) -> bool:
        return (
            not each.producer.startswith("clang") or "keeps_denormals" in each.metadata or flushes_denormals()
        )

    return replace(bundle, slices=tuple(filter(sound, bundle.slices)))


def look_up(
    key: str, targets: Iterable[str], store: Store, codegen: Codegen, options: Mapping[str, Any] | None = None
) -> Bundle | None:
    """What the store has for `targets`, each from the best tier that has it. `options` are the kernel's."""
    found, lacking = None, list(targets)
    for data in store.find(KERNELS, key):
        with suppress(BundleError):
            bundle = without_stale(Bundle.from_bytes(data).only(lacking), options or {})
            bundle = replace(bundle, slices=tuple(filter(codegen.accepts, bundle.slices)))
            found = bundle.merge(found) if found else bundle
            if not (lacking := _lacking(found, lacking)):
                break
    return found


def add_to_cache(key: str, bundle: Bundle, store: Store, codegen: Codegen) -> None:
    def with_ours(current: bytes | None) -> bytes:
        merged = bundle
        with suppress(BundleError):
            merged = Bundle.from_bytes(current).merge(bundle) if current else bundle
        return codegen.fuse(merged)

    store.cache.update(KERNELS, key, with_ours)


def _lacking(bundle: Bundle, targets: Iterable[str]) -> list[str]:
    return [target for target in targets if target not in bundle.answered]


def _answer(recipe: Recipe, target: str, codegen: Codegen, builder: SliceBuilder) -> Bundle:
    if target in recipe.rejections:
        return Bundle(recipe.name, recipe.signature, (), {target: recipe.rejections[target]})
    if not recipe.covers(target):
        raise BuildError(
            f"its recipe does not hold for {target}", evidence=[recipe.limit], hint="record it there"
        )
    try:
        return Bundle(recipe.name, recipe.signature, (builder(recipe, target, codegen),))
    except TorchextError:
        raise
    except Exception as error:
        raise BuildError(f"Triton failed with {type(error).__name__}", evidence=[str(error)]) from error
