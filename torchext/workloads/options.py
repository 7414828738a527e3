"""How a source's model is built and called."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torchext.errors import UsageError, did_you_mean

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
DYNAMIC = ("auto", "none", "all", "batch", "seq")
DEFAULT_TOKENS = 128
HF_ONLY = ("batch_sizes", "seq_lens", "decode", "model_class", "trust_remote_code")
NO_LITERAL = (MemoryError, RecursionError, SyntaxError, TypeError, ValueError)  # from ast.literal_eval

_HALVES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_DTYPES = {**_HALVES, "fp32": "float32", "float": "float32", "fp64": "float64", "double": "float64"}


@dataclass(frozen=True)
class SourceOptions:
    dtype: str | None = None
    batch_sizes: tuple[int | range, ...] = ()
    seq_lens: tuple[int | range, ...] = ()
    dynamic: tuple[str, ...] = ("auto",)
    mode: str = "default"
    inference_mode: bool = False
    train: bool = False
    autocast: str | None = None
    optimizer: str | None = None
    decode: int | None = None
    model_class: str | None = None
    trust_remote_code: bool = False
    options: Mapping[str, Any] | None = None  # Inductor's
    any_size: bool = False

    @classmethod
    def parse(cls, **given: Any) -> "SourceOptions":
        """Options from a command line or from keyword arguments. None stands for the default."""
        known = [field.name for field in fields(cls)]
        for name in given:
            _choice("option", name, known)
        values = {name: _PARSERS[name](value) for name, value in given.items() if value is not None}
        options = cls(**values)
        options._check()
        return options

    def flags(self) -> list[str]:
        """As the command line spells those that are not the default, Inductor's options aside."""
        words = []
        for field in fields(self):
            if field.name != "options" and (value := getattr(self, field.name)) != field.default:
                flag = "--" + field.name.replace("_", "-").replace("sizes", "size").replace("lens", "len")
                text = ",".join(map(_spelled, value)) if isinstance(value, tuple) else str(value)
                words += [flag] if value is True else [flag, text]
        return words

    @property
    def ranges(self) -> tuple[Sequence[int], Sequence[int]]:
        """The batch sizes and lengths of which any may come first. A prompt has any that leaves room."""
        batches, lengths = (
            sorted({size for each in sizes if isinstance(each, range) for size in each})
            for sizes in (self.batch_sizes, self.seq_lens)
        )
        return batches, lengths or range(
            1, self.decode - 1 if self.decode and self.dynamic == ("auto",) else 0
        )

    @property
    def serves_any_size(self) -> bool:
        return self.any_size or any(self.ranges)

    def _check(self) -> None:
        if self.dynamic == ("none",) and self.serves_any_size:
            raise UsageError("with --dynamic none, each size needs a graph of its own", hint="list the sizes")
        if self.optimizer and not self.train:
            raise UsageError("an optimizer step needs gradients", hint="add --train")
        if self.train and (self.decode or self.inference_mode):
            raise UsageError("training excludes --decode and --inference-mode", hint="build them one by one")
        if len(self.dynamic) != 1 and set(self.dynamic) != {"batch", "seq"}:
            raise UsageError("dynamic takes one of auto, none and all, or the dimensions batch and seq")
        if self.decode and self.decode < (longest := max(listed(self.seq_lens), default=DEFAULT_TOKENS)) + 2:
            raise UsageError(
                f"a cache of {self.decode} tokens leaves no room to decode after {longest}",
                hint="raise --decode, or lower --seq-len",
            )


def listed(sizes: Iterable[int | range]) -> list[int]:
    """With each range's largest size in its place."""
    return [each[-1] if isinstance(each, range) else each for each in sizes]


def _spelled(value: object) -> str:
    return f"{value[0]}..{value[-1]}" if isinstance(value, range) else str(value)


def parse_optimizer(text: str) -> tuple[str, dict[str, Any]]:
    """The class name and the arguments in "AdamW" or "AdamW(lr=3e-4)"."""
    try:
        node = ast.parse(str(text).strip(), mode="eval").body
        if isinstance(node, ast.Name):
            return node.id, {}
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.args:
            return node.func.id, {str(item.arg): ast.literal_eval(item.value) for item in node.keywords}
    except NO_LITERAL:
        pass
    raise UsageError(
        f"cannot read the optimizer {text!r}", hint="write it as 'AdamW(lr=3e-4, weight_decay=0.1)'"
    )


def _optimizer(text: str) -> str:
    parse_optimizer(text)
    return text


def _choice(what: str, name: str, known: Iterable[str]) -> str:
    if name not in (known := list(dict.fromkeys(known))):
        hint = did_you_mean(name, known) or f"choose from {', '.join(known)}"
        raise UsageError(f"unknown {what} {name!r}", hint=hint)
    return name


def _words(value: Any) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [word for item in value for word in _words(item)]
    return re.findall(r"[^\s,;\[\]()]+", str(value).lower())


def _sizes(what: str, value: Any) -> tuple[int | range, ...]:
    words = _words(value)
    spans = [[int(end) if end.isdecimal() else 0 for end in word.split("..", 1)] for word in words]
    if not spans or not all(0 < span[0] <= span[-1] for span in spans):
        raise UsageError(
            f"{what} must be positive whole numbers, not {','.join(words)!r}", hint="a range is 1..512"
        )
    return tuple(dict.fromkeys(range(span[0], span[1] + 1) if span[1:] else span[0] for span in spans))


def _cache_length(value: Any) -> int:
    length, *more = _sizes("cache lengths", value)
    if more or isinstance(length, range):
        raise UsageError("decode takes one cache length", hint="build each into the same pack")
    return length


def _dtype(value: Any, aliases: dict[str, str]) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _choice("dtype", aliases.get(name, name), aliases.values())


def _dynamic(value: Any) -> tuple[str, ...]:
    aliases = {"true": "all", "false": "none", "sequence": "seq"}
    return tuple(dict.fromkeys(_choice("dynamic setting", aliases.get(w, w), DYNAMIC) for w in _words(value)))


_PARSERS: dict[str, Any] = {
    "dtype": lambda value: _dtype(value, _DTYPES),
    "batch_sizes": lambda value: _sizes("batch sizes", value),
    "seq_lens": lambda value: _sizes("sequence lengths", value),
    "dynamic": _dynamic,
    "mode": lambda value: _choice("mode", str(value).strip().lower().replace("_", "-"), MODES),
    "inference_mode": bool,
    "train": bool,
    "autocast": lambda value: _dtype(value, _HALVES),
    "optimizer": _optimizer,
    "decode": _cache_length,
    "model_class": str,
    "trust_remote_code": bool,
    "options": dict,
    "any_size": bool,
}
