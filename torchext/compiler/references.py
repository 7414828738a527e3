"""The names that a function can read. Triton compiles a kernel's source, and Python runs a helper's code."""

import ast
import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Chain = tuple[str, tuple[str, ...]]  # `a.b.c`

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


@dataclass(frozen=True)
class References:
    chains: tuple[Chain, ...]  # those that may start outside the function
    attributes: frozenset[str]  # read from anything else, such as a parameter or a result
    assigned: frozenset[str] = frozenset()  # locals that hide a global only once they are set
    imports: bool = False
    annotations: tuple[Chain, ...] = ()  # in the signature
    is_plain: bool = False  # its parameters are all positional, and it has no inner scope and no `a = b = c`


@functools.lru_cache(maxsize=4096)
def references_in_source(source: str) -> References:
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    special = [*arguments.posonlyargs, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg]
    named = [argument for argument in (*arguments.args, *special) if argument]
    chains: set[Chain] = set()
    annotations: set[Chain] = set()
    assigned: set[str] = set()
    others: set[str] = set()
    is_plain = not any(special)
    walks: list[tuple[list[Any], set[str], set[Chain], set[str], set[str]]] = [
        (list(function.body), {argument.arg for argument in named}, chains, assigned, others),
        # Triton evaluates a callee's defaults in its module, where no parameter hides a global.
        ([*arguments.defaults, *arguments.kw_defaults], set(), chains, assigned, others),
        ([function.returns, *(argument.annotation for argument in named)], set(), annotations, set(), set()),
    ]
    for nodes, hidden, found, stored, rest in walks:
        for node in nodes:  # it grows
            attributes: tuple[str, ...] = ()
            while (kind := type(node)) is ast.Attribute:
                attributes, node = (node.attr, *attributes), node.value
            if kind is not ast.Name:
                rest.update(attributes)
                if kind is list:
                    nodes += node
                elif kind is not ast.Constant:
                    for field in getattr(kind, "_fields", ()):
                        nodes.append(getattr(node, field))
                    if kind is ast.arguments or (kind is ast.Assign and len(node.targets) > 1):
                        is_plain = False
            elif type(node.ctx) is not ast.Load:
                stored.add(node.id)
                found.add((node.id, ()))  # `X += 1` reads a global X
            elif node.id in hidden:
                rest.update(attributes)
            else:
                found.add((node.id, attributes))
    return References(
        tuple(sorted(chains)), frozenset(others), frozenset(assigned), False, tuple(annotations), is_plain
    )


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
