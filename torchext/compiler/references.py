"""The names that a function can read. Triton compiles a kernel's source, and Python runs a helper's code."""

import ast
import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass

Chain = tuple[str, tuple[str, ...]]  # `a.b.c`

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


@dataclass(frozen=True)
class References:
    chains: tuple[Chain, ...]  # those that may start outside the function
    attributes: frozenset[str]  # read from anything else, such as a parameter or a result
    assigned: frozenset[str] = frozenset()  # locals that hide a global only once they are set
    imports: bool = False


@functools.lru_cache(maxsize=4096)
def references_in_source(source: str) -> References:
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    named = [
        *arguments.posonlyargs,
        *arguments.args,
        *arguments.kwonlyargs,
        arguments.vararg,
        arguments.kwarg,
    ]
    parameters = {argument.arg for argument in named if argument}
    chains: set[Chain] = set()
    assigned, others = set(), set()
    body: list[ast.AST] = list(function.body)
    # Triton evaluates a callee's defaults in its module, where no parameter hides a global.
    defaults: list[ast.AST] = [node for node in (*arguments.defaults, *arguments.kw_defaults) if node]
    for nodes, hidden in ((body, parameters), (defaults, set())):
        while nodes:
            node = nodes.pop()
            attributes = []
            while isinstance(node, ast.Attribute):
                attributes.append(node.attr)
                node = node.value
            if not isinstance(node, ast.Name):
                others.update(attributes)
                nodes.extend(ast.iter_child_nodes(node))
            elif not isinstance(node.ctx, ast.Load):
                assigned.add(node.id)
                chains.add((node.id, ()))  # `X += 1` reads a global X
            elif node.id in hidden:
                others.update(attributes)
            else:
                chains.add((node.id, tuple(reversed(attributes))))
    return References(tuple(sorted(chains)), frozenset(others), frozenset(assigned))


@functools.lru_cache(maxsize=4096)
def references_in_code(code: types.CodeType) -> References:
    chains: list[list[str]] = []
    others, imports, chain = set(), False, None
    for step in _instructions(code):
        if step.opname in _LOADS or (step.opname in _CELL_LOADS and step.argval in code.co_freevars):
            chains.append(chain := [step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if chain:
                chain.append(step.argval)
            if not chain or step.is_jump_target:  # `(a if c else b).x` reads `a.x` too
                others.update([step.argval])
                chain = None
        elif step.opname != "EXTENDED_ARG" or step.is_jump_target:
            imports |= step.opname == "IMPORT_NAME"
            chain = None
    found = sorted({(first, tuple(rest)) for first, *rest in chains})
    return References(tuple(found), frozenset(others), imports=imports)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
