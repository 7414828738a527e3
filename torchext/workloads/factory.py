"""Imports a user's factory and checks what it returns."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchext.errors import UsageError, did_you_mean
from torchext.workloads.model import Inputs, Model
from torchext.workloads.placement import place_inputs, place_model
from torchext.workloads.source import ModelSource

_CONTRACT = "return (model, example_inputs), the inputs being a tensor, a tuple, a dict or a list of those"


def load_factory(source: ModelSource) -> Model:
    made = _find(source)()
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise UsageError(f"{source.label} returned {_describe(made)}", hint=_CONTRACT)
    model, inputs, optimizer = made[0], made[1], made[2] if len(made) == 3 else None
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"{source.label} returned {_describe(model)} as its model", hint=_CONTRACT)
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"{source.label} returned {_describe(optimizer)} as its optimizer", hint=_CONTRACT)
    is_several = isinstance(inputs, list) and inputs and all(isinstance(i, tuple | Mapping) for i in inputs)
    input_sets = [_arguments(source, one) for one in (inputs if is_several else [inputs])]
    dtype = getattr(torch, source.options.dtype) if source.options.dtype else None
    place_model(model, dtype)
    return Model(model, [place_inputs(one, dtype) for one in input_sets], optimizer)


def _arguments(source: ModelSource, inputs: Any) -> Inputs:
    if isinstance(inputs, torch.Tensor):
        return (inputs,), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    raise UsageError(f"{source.label} returned {_describe(inputs)} as its inputs", hint=_CONTRACT)


def _describe(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return "None" if value is None else f"one {type(value).__name__}{length}"


def _find(source: ModelSource) -> Any:
    sys.argv[:] = [source.location]
    found = _import_file(Path(source.location)) if source.kind == "file" else _import_module(source.location)
    for name in source.factory.split("."):
        if not hasattr(found, name):
            raise UsageError(
                f"{source.location} has no {name}",
                hint=did_you_mean(name, [known for known in dir(found) if not known.startswith("_")]),
            )
        found = getattr(found, name)
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise UsageError(
            f"{source.label} is not a function without arguments", evidence=[str(error)]
        ) from None
    return found


def _import_module(name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {name}", hint="give a path, as in model.py:make") from None


def _import_file(path: Path) -> Any:
    """Under the name that `import` would give it, with its neighbours importable, as for a script."""
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])
    name = ".".join(part.replace(".", "_") for part in parts)
    if parts[0] in sys.modules and getattr(sys.modules.get(name), "__file__", None) != str(path):
        name = f"_factory_{path.stem}"  # such as a file named random.py
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
