"""The short job file. Values are read as they were typed, so a name of 007 or a time of 4:00 survives."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from torchext import settings
from torchext.errors import UsageError, did_you_mean
from torchext.redaction import redact_line, redact_value
from torchext.runners.primus.document import Tree, construct, expand, explaining, flatten, nest, read_node

FRAMEWORKS = ("torchtitan", "megatron")
LAUNCHERS = ("direct", "container", "slurm", "slurm-direct")

_DIGITS: TypeAdapter[str] = TypeAdapter(Annotated[str, Field(pattern=r"^[0-9]+(_[0-9]+)*([eE][0-9])?$")])
_FOLDED = BeforeValidator(lambda text: _fold(text).replace("_", "-"))
_CHOICES = {"framework": FRAMEWORKS, "launcher": LAUNCHERS}
# The type of a value that is one word, and what to say if it is not of that type.
_COUNT = (
    # 1.000 and 1,000 mean other things in other countries.
    Annotated[int, Field(ge=1, lt=2**53), BeforeValidator(lambda text: float(_DIGITS.validate_python(text)))],
    "a whole number above 0, without separators",
)
_WORDS: dict[str, tuple[Any, str]] = {
    "name": (
        Annotated[str, Field(pattern=r"^\w[\w.+-]*$")],
        "letters, digits, dots and dashes, since it names a directory",
    ),
    "mock_data": (bool, "true or false"),
    "lr": (Annotated[float, Field(gt=0, allow_inf_nan=False)], "a number above 0, such as 3e-4 or 0.0003"),
    **{key: (Annotated[Literal[known], _FOLDED], " or ".join(known)) for key, known in _CHOICES.items()},
}


@dataclass(frozen=True)
class Job:
    # What to train: an existing experiment, or the keys after it.
    experiment: Path | None = None
    name: str | None = None
    framework: str | None = None
    model: str | None = None
    data: str | None = None
    mock_data: bool | None = None
    steps: int | None = None
    micro_batch_size: int | None = None
    global_batch_size: int | None = None
    seq_len: int | None = None
    lr: float | None = None
    checkpoint_interval: int | None = None
    workspace: Path | None = None
    # The rest holds for both.
    overrides: Tree = field(default_factory=dict)
    launcher: str = "direct"
    nodes: int = 1
    gpus_per_node: int | None = None
    image: str | None = None
    volumes: tuple[str, ...] = ()
    slurm: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)


_KEYS = [item.name for item in fields(Job)]
_TRAINING_KEYS = _KEYS[_KEYS.index("name") : _KEYS.index("overrides")]


def read_job(path: Path, environ: Mapping[str, str]) -> Job:
    """A file that is itself an experiment stands for the job that names it."""
    node = read_node(path)
    if any(key.value in ("modules", "extends", "exp_name") for key, _ in node.value):
        return Job(experiment=path)
    with explaining(path):
        values = _Reader(path, environ).job(node)
    if "experiment" in values:
        if clashing := [key for key in _TRAINING_KEYS if key in values]:
            raise UsageError(
                f"{path} names an experiment, which already decides {', '.join(clashing)}",
                hint="change the experiment's settings under 'overrides'",
            )
        return Job(**values)
    if lacking := [key for key in ("name", "framework", "model") if key not in values]:
        raise UsageError(
            f"{path} lacks {', '.join(lacking)}",
            hint="a job needs name, framework and model, or else an experiment",
        )
    if values["framework"] == "megatron" and "data" in values:  # always a path there, less its suffix
        values["data"] = re.sub(r"\.(bin|idx)$", "", os.path.abspath(path.parent / values["data"]))
    return Job(**{"workspace": path.parent / "output", **values})


class _Reader:
    """One method for each kind of value. Each raises ValueError with what it expected."""

    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self._path, self._environ = path, environ

    def job(self, node: yaml.Node) -> dict[str, Any]:
        readers: dict[str, Callable[[yaml.Node], Any]] = {
            "experiment": self.path,
            "model": self.text,
            "data": self.data,
            "workspace": self.path,
            "overrides": self.overrides,
            "image": self.text,
            "volumes": self.volumes,
            "slurm": lambda value: tuple(word for line in self.lines(value) for word in shlex.split(line)),
            "env": self.env,
        }
        values = {}
        for key, where, value in self._entries(node, _fold):
            if key not in _KEYS:
                raise UsageError(
                    f"{where}: unknown key {redact_value('', key)!r}",
                    evidence=[f"keys: {', '.join(_KEYS)}"],
                    hint=did_you_mean(key, _KEYS) or "Primus's own settings go under 'overrides'",
                )
            try:
                if not value.tag.endswith(":null"):
                    values[key] = readers[key](value) if key in readers else self.word(key, value)
            except UsageError:
                raise
            except ValueError as error:
                shown = f" is {redact_line(value.value)!r}" if isinstance(value, yaml.ScalarNode) else ""
                raise UsageError(f"{where}: {key}{shown}: {error}") from None
        return values

    def _entries(self, node: yaml.Node, fold: Callable[[str], str]) -> Iterator[tuple[str, str, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("expected indented 'key: value' lines")
        seen = set()
        for key, value in node.value:
            name, where = fold(str(key.value)), f"{self._path}, line {key.start_mark.line + 1}"
            if name in seen:
                raise UsageError(f"{where}: {name} is given twice", hint="keep one")
            seen.add(name)
            yield name, where, value

    def text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError("expected a single value")
        text = expand(node.value, self._environ).strip()
        if not text or not text.isprintable():
            raise ValueError("expected one line of text")
        return text

    def word(self, key: str, node: yaml.Node) -> Any:
        text, (kind, expected) = self.text(node), _WORDS.get(key, _COUNT)
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError:
            guess = did_you_mean(text.lower(), _CHOICES.get(key, ()))
            raise ValueError("; ".join(filter(None, [f"expected {expected}", guess]))) from None

    def path(self, node: yaml.Node) -> Path:
        return Path(os.path.abspath(self._path.parent / os.path.expanduser(self.text(node))))

    def data(self, node: yaml.Node) -> str:
        text, path = self.text(node), self.path(node)
        return str(path) if "/" in text or path.is_dir() else text

    def lines(self, node: yaml.Node) -> list[str]:
        return [self.text(item) for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])]

    def volumes(self, node: yaml.Node) -> tuple[str, ...]:
        volumes = []
        for line in self.lines(node):
            source, _, rest = line.partition(":")
            if source.startswith((".", "~")):
                source = os.path.abspath(self._path.parent / os.path.expanduser(source))
            volumes.append(f"{source}:{rest or source}")  # a lone path would be an empty volume to Docker
        return tuple(volumes)

    def env(self, node: yaml.Node) -> dict[str, str]:
        variables = {}
        for name, where, value in self._entries(node, str.strip):
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise UsageError(f"{where}: {redact_line(name)!r} is not the name of a variable")
            if name == settings.PACKS:
                raise UsageError(f"{where}: packs named here would not be mounted", hint="use --pack")
            variables[name] = self.text(value) if value.value else ""
        return variables

    def overrides(self, node: yaml.Node) -> Tree:
        """Primus ignores a key that it does not know, so keys are brought to its spelling."""
        dotted: Tree = {}
        for name, where, value in self._entries(node, _fold_override):
            for key, item in flatten({name: self._setting(value)}).items():
                if key in dotted:
                    raise UsageError(f"{where}: {key} is given twice", hint="keep one")
                dotted[key] = item
        return nest(dotted)

    def _setting(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.overrides(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._setting(item) for item in node.value]
        value = construct(node)
        plain = isinstance(node, yaml.ScalarNode) and node.style is None
        # YAML 1.1 takes 3e-4 for text.
        return float(value) if plain and isinstance(value, str) and re.fullmatch(_NUMBER, value) else value


_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"


def _fold_override(key: str) -> str:
    """A few of Primus's keys, such as conv_L_cache, have capitals, but none begins with one."""
    return ".".join(_fold(part) if part[:1].isupper() else part.replace("-", "_") for part in key.split("."))


def _fold(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())
