"""After a miss, the same kernel for the fleet's other targets."""

import pickle
import sys
from collections.abc import Sequence

from torchext.compiler.build import ensure
from torchext.compiler.codegen import Codegen
from torchext.compiler.recipe import Recipe
from torchext.errors import TorchextError
from torchext.processes import python_command
from torchext.runtime import background
from torchext.runtime.stats import warn_once
from torchext.store import Cache, Store


def build_behind(recipe: Recipe, targets: Sequence[str], store: Store, codegen: Codegen) -> None:
    if left_out := [target for target in targets if not recipe.covers(target)]:
        warn_once(f"{recipe.name} is not built for {', '.join(left_out)}: {recipe.limit}")
    if covered := [target for target in targets if recipe.covers(target)]:
        work = pickle.dumps((recipe, covered, store.cache.path, codegen))
        background.submit(f"the build of {recipe.name}", python_command(f"{__name__}:main"), work)


def main() -> str | None:
    recipe, targets, cache, codegen = pickle.load(sys.stdin.buffer)
    try:
        # Under locks of their own: a node that needs one of these now must not wait for a niced process.
        ensure(recipe, targets, Store(Cache(cache)), codegen, lock_scope="behind").raise_failures()
    except TorchextError as error:
        return str(error)
    return None
