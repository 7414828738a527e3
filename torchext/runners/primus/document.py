"""YAML files as people save them, and Primus's two additions to YAML: `extends` and `${VAR:default}`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from torchext.errors import UsageError
from torchext.redaction import WITHHELD, redact_value

Tree = dict[str, Any]

REFERENCE = re.compile(r"\$\{([^:{}]+)(?::([^}]*))?\}")
_MAX_BYTES = 1 << 20
_MAX_NODES = 100_000  # after aliases are expanded


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse `path` into an error that names the line."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        mark = error.problem_mark or error.context_mark
        raise UsageError(
            f"{path}, line {mark.line + 1 if mark else 1}: this is not valid YAML",
            evidence=[_unquoted(problem)],
            hint="use spaces, not tabs" if "'\\t'" in problem else "write each setting as 'key: value'",
        ) from None
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"{path} cannot be read", evidence=[_unquoted(str(error))]) from None


def _unquoted(problem: str) -> str:
    """To YAML, a password that starts with * or ! is an alias or a tag, which its messages quote."""
    return re.sub(r"""(alias|anchor|tag|handle|base \d+:|float:) ['"].*['"]""", rf"\1 {WITHHELD}", problem)


def read_node(path: Path) -> yaml.MappingNode:
    """The file's syntax tree, which still has the lines and each value as it was typed."""
    with explaining(path), path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is over 1 MiB, so it is no job or experiment")
        try:
            text = yaml.reader.Reader(data).buffer.removesuffix("\0")
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n") + 1
            raise UsageError(
                f"{path}, line {line}: this is not UTF-8 text", hint="save the file as UTF-8"
            ) from None
        # Text pasted from a web page has no-break spaces, which YAML would take for letters.
        node = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), yaml.SafeLoader)
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("it is empty" if node is None else "it is not a list of 'key: value' lines")
        _check_size(node)
        return node


def _check_size(root: yaml.Node) -> None:
    pending = [root]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            pending += [item[1] if isinstance(item, tuple) else item for item in node.value]
    raise ValueError("its aliases refer to themselves, or expand to too much")


def construct(node: yaml.Node) -> Any:
    return yaml.SafeLoader("").construct_document(node)


def read_tree(path: Path, environ: Mapping[str, str], _within: tuple[Path, ...] = ()) -> Tree:
    """The file, laid over those that it extends. References to variables stay as they are."""
    if path.resolve() in _within:
        raise UsageError(f"{path} extends itself", evidence=map(str, _within))
    with explaining(path):
        tree: Tree = construct(read_node(path))
    bases = tree.pop("extends", None) or []
    merged: Tree = {}
    for base in bases if isinstance(bases, list) else [bases]:
        inherited = read_tree(path.parent / expand(str(base), environ), environ, (*_within, path.resolve()))
        inherited.pop("env", None)  # Primus reads it from the outermost file alone
        merged = merge(merged, inherited)
    return merge(merged, tree)


def merge(base: Tree, over: Tree) -> Tree:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def nest(dotted: Mapping[str, Any]) -> Tree:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    tree: Tree = {}
    for name, value in dotted.items():
        first, _, rest = name.partition(".")
        tree = merge(tree, {first: nest({rest: value}) if rest else value})
    return tree


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """The reverse of `nest`."""
    dotted: Tree = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        dotted |= flatten(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return dotted


def expand(text: str, environ: Mapping[str, str]) -> str:
    def value(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if name not in environ and default is None:
            shown = text if text == reference[0] else redact_value("", text)
            raise UsageError(
                f"{shown!r} needs the variable {name}, which is not set",
                hint=f"set it, or give a default: ${{{name}:default}}",
            )
        return environ.get(name, default)

    return REFERENCE.sub(value, text)
