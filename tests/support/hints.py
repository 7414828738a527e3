"""The hints in torchext's source, as their words. A \\0 stands for each value that is filled in."""

import ast

from support.tools import TESTS


def hints():
    """Each with its place. Those that are passed on from another error, or guess at a typo, are left out."""
    for path in sorted(TESTS.parent.glob("torchext/**/*.py")):
        tree = ast.parse(path.read_text())
        constants = {each.targets[0].id: each.value for each in tree.body if _is_named(each)}
        for node in ast.walk(tree):
            for given in _given(node):
                for words in _alternatives(given, constants):
                    yield words, f"{path.relative_to(TESTS.parent)}:{given.lineno}"


def _is_named(node):
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)


def _given(node):
    if (isinstance(node, ast.keyword) and node.arg == "hint") or (
        _is_named(node) and node.targets[0].id == "hint"
    ):
        yield node.value
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "lack":
        yield node.args[1]
    elif isinstance(node, ast.ClassDef) and node.name == "Reason":  # each miss's cure
        yield from (
            each.value.elts[1] for each in node.body if _is_named(each) and hasattr(each.value, "elts")
        )
    elif isinstance(node, ast.FunctionDef) and node.name in ("cure", "_advice"):
        yield from (each.value for each in ast.walk(node) if isinstance(each, ast.Return) and each.value)


def _alternatives(node, constants):
    match node:
        case ast.Constant(str(words)):
            yield words
        case ast.JoinedStr(parts):
            yield "".join(next(_alternatives(part, constants), "\0") for part in parts)
        case ast.FormattedValue(ast.Name() as name):
            yield from _alternatives(name, constants)
        case ast.Name(name) if name in constants:
            yield from _alternatives(constants[name], constants)
        case ast.BinOp(_, _, end):
            yield from _alternatives(end, constants)
        case ast.IfExp() | ast.BoolOp():
            sides = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.values
            yield from (words for part in sides for words in _alternatives(part, constants))
