"""The model and trainer presets of the installed Primus, against which a job's names are checked."""

from collections.abc import Mapping
from pathlib import Path

from torchext.errors import UsageError, nearest
from torchext.runners.primus.document import Tree, merge, read_tree
from torchext.targets.installed import package_root


def find_presets(cli: str | None) -> Path | None:
    """The `configs` directory of the checkout that holds `cli`, or of an installed Primus."""
    homes = [parent / "primus" for parent in Path(cli).resolve().parents[:2]] if cli else []
    configs = (home / "configs" for home in [*homes, package_root("primus")] if home)
    return next((directory for directory in configs if (directory / "models").is_dir()), None)


def preset_file(name: str) -> str:
    return name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml"


def spell_model(presets: Path, framework: str, model: str) -> str:
    """The preset's own spelling of `model`: its names mix letter cases."""
    directory, name = presets / "models" / framework, preset_file(model)
    if (directory / name).is_file():
        return name
    known = {file.stem.lower(): file.name for file in directory.glob("*.yaml")}
    stem = name.lower().removesuffix(".yaml")
    if stem not in known:
        guess = nearest(stem, known)  # in any letter case, but shown as the file spells it
        raise UsageError(
            f"Primus has no {framework} model {model!r}",
            evidence=[f"its models are in {directory}"],
            hint=f"did you mean {known[guess]}?" if guess else None,
        )
    return known[stem]


def read_defaults(presets: Path, framework: str, config: str, model: str, environ: Mapping[str, str]) -> Tree:
    """The settings that overrides are laid over."""
    return merge(
        read_tree(presets / "models" / framework / preset_file(model), environ),
        read_tree(presets / "modules" / framework / preset_file(config), environ),
    )
