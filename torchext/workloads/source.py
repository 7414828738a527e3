"""The forms of SOURCE that name a model."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchext.errors import UnsupportedError, UsageError
from torchext.workloads.options import HF_ONLY, SourceOptions

_FORMS = "a model is file.py:factory, module:factory or hf:NAME"


@dataclass(frozen=True)
class ModelSource:
    label: str  # as the user wrote it
    kind: Literal["file", "module", "hf"]
    location: str  # an absolute path, a module's name or a hub name
    factory: str
    options: SourceOptions
    is_typed: bool = True  # or else the label holds a path that we found for a function

    @property
    def name(self) -> str:
        """The label, for a pack to keep."""
        if self.kind != "file":
            return self.label
        if self.is_typed:
            return os.path.normpath(self.label)
        path = os.path.relpath(self.location)
        return f"{os.path.basename(path) if path.startswith(os.pardir) else path}:{self.factory}"


def parse_source(source: str | Callable[[], Any], options: SourceOptions | None = None) -> ModelSource:
    """Refuses whatever can be refused before a worker starts."""
    options = options or SourceOptions()
    text = _name_of(source) if callable(source) else source
    if not isinstance(text, str | os.PathLike):
        raise UsageError(f"a {type(text).__name__} is not a source", hint=_FORMS)
    text = os.fspath(text).strip()
    if text.lower().startswith("hf:"):
        return _hub_source(text, options)
    if given := [name for name in HF_ONLY if getattr(options, name)]:
        raise UsageError(
            f"{given[0].replace('_', ' ')} can be set for hf: sources only",
            hint="a factory returns its own inputs, and may return a list of input sets",
        )
    location, _, factory = text.rpartition(":")
    if not location or not _is_dotted_name(factory):
        hint = f"name the factory: {text}:make" if text.endswith(".py") else _FORMS
        raise UsageError(f"{text!r} does not name a model", hint=hint)
    if _is_dotted_name(location) and not location.endswith(".py"):
        return ModelSource(text, "module", location, factory, options)
    path = Path(os.path.expanduser(location)).absolute()
    if not path.is_file():
        raise UsageError(f"there is no file {location}", hint=_FORMS)
    return ModelSource(text, "file", str(path), factory, options, is_typed=not callable(source))


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _hub_source(text: str, options: SourceOptions) -> ModelSource:
    name = os.path.expanduser(text[len("hf:") :].strip())
    if not name:
        raise UsageError(
            "hf: lacks a name", hint="give a hub name or a folder, as in hf:distilbert/distilgpt2"
        )
    if importlib.util.find_spec("transformers") is None:
        raise UnsupportedError(f"{text} needs transformers", hint="pip install transformers")
    if os.path.exists(name) or name.startswith((".", os.sep)):
        folder = Path(name).parent if Path(name).name == "config.json" else Path(name)
        if not (folder / "config.json").is_file():
            raise UsageError(f"there is no config.json in {folder}")
        name = str(folder.absolute())
    return ModelSource(text, "hf", name, "", options)


def _name_of(factory: Callable[[], Any]) -> str:
    """The name under which a worker, which is another process, finds `factory`."""
    name = getattr(factory, "__qualname__", "")
    module = sys.modules.get(getattr(factory, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or file is None or not _is_dotted_name(name):
        raise UsageError(
            f"a worker cannot import {name or 'a ' + type(factory).__name__}",
            hint="give a function defined at the top level of a file, which returns (model, example_inputs)",
        )
    in_package = module.__package__ and module.__spec__
    return f"{module.__spec__.name if module.__spec__ and in_package else file}:{name}"
