"""Gives the recipes in a cache or a pack more targets, with none of the workload's code."""

from collections.abc import Sequence

from torchext.building.session import BuildSession
from torchext.compiler.recipe import Recipe
from torchext.errors import BuildError, UnsupportedError
from torchext.store import Cache, Pack
from torchext.store.entry import FORECASTS, GRAPHS, KERNELS, MODULES, RECIPES, form_of
from torchext.store.provenance import profile_of_graph
from torchext.targets import Profile, targets_of
from torchext.targets.installed import local_software, triton_identity


def submit_recipes(session: BuildSession, source: Pack | Cache, profiles: Sequence[Profile]) -> None:
    """The session's store must include `source`. The output also gets all that a cache holds."""
    if isinstance(source, Pack) and (differences := source.manifest.software.differences(local_software())):
        raise UnsupportedError(
            f"{source.name} was built with other software than this",
            evidence=[f"{what}: {theirs} in the pack, {ours} here" for what, theirs, ours in differences],
            hint="run this in the image that built the pack",
        )
    keys, foreign = _submit_each(source, targets_of(profiles), session)
    if not (keys or any(form_of(kind) == MODULES for kind in source.kinds())):
        raise BuildError(
            f"{source.path} holds no recipe for Triton {triton_identity()}",
            evidence=[f"it holds recipes for Triton {build}" for build in sorted(set(foreign.values()))],
            hint="record a workload with: torchext run -- COMMAND",
        )
    for build in foreign.values():
        session.note(f"the kernels that were recorded with Triton {build} are left out")
    if orphans := len(set(source.keys(KERNELS)) - set(source.keys(RECIPES))):
        session.note(
            f"{orphans} kernel(s) have no recipe, as those from LLVM IR do not, and get no new target"
        )
    kinds = source.kinds()
    graphs = {
        key: profile_of_graph(source.get(kind, key) or b"")
        for kind in kinds
        if form_of(kind) == GRAPHS
        for key in source.keys(kind)
    }
    built_for = (
        {each.identity for each in source.manifest.origin.requests} if isinstance(source, Pack) else ()
    )
    for profile in profiles:
        own = [key for key, identity in graphs.items() if identity == profile.identity]
        if profile.identity not in built_for:
            session.credit(profile, keys, own)
        if graphs and not own:
            session.note(
                f"{profile.target} has kernels but no graphs for {profile.name}: its nodes will run "
                "Inductor, which may choose other configs there; build from the model to cover both"
            )
    if isinstance(source, Cache):
        for kind in set(kinds) - {FORECASTS}:  # the backend's own bookkeeping
            for key in source.keys(kind):
                if key not in foreign and source.get(kind, key) is not None:
                    session.include(kind, key)


def _submit_each(
    source: Pack | Cache, targets: Sequence[str], session: BuildSession
) -> tuple[list[str], dict[str, str]]:
    """The keys that were submitted, and the Triton build of each that is another's."""
    keys, foreign = [], {}
    for key in source.keys(RECIPES):
        if (data := source.get(RECIPES, key)) is None:
            raise BuildError(
                f"the recipe {key} in {source.path} is damaged",
                hint="fetch the pack again, or record the workload into a new cache",
            )
        recipe = Recipe.from_bytes(data)
        if recipe.identity.triton == triton_identity():
            keys.append(key)
            session.submit(recipe, targets, recorded=True)
        else:
            foreign[key] = recipe.identity.triton
    return keys, foreign
