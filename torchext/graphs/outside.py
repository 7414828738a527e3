"""The strings from outside the code that a graph is given. Its entry must hold none of them."""

import re
import types
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from torchext.graphs import inspection
from torchext.graphs.description import Description, custom_overloads
from torchext.graphs.entry import Unstorable
from torchext.graphs.structure import user_kernel
from torchext.keys.values import Opaque
from torchext.keys.withholding import SHORT, Words
from torchext.needs import private

_FREE_TEXT = re.compile(r"assert|print|record_function")  # any other operator of torch's takes only options
_DECOMPOSITIONS = ("torch._decomp.decompositions", "torch._refs", "torch._inductor.decomposition")
_MESSAGE = "an assertion failed, and its message is withheld, since it is not in the source"


class OutsideStrings:
    """Made from Dynamo's graph, before a compile changes that."""

    def __init__(self, gm: Any) -> None:
        nodes = list(inspection.all_nodes(gm))
        targets = {(user_kernel(node) or [node.target])[0] for node in nodes if node.op == "call_function"}
        self.words = Words(
            [*inspection.traced_code(), *(code for each in targets for code in _python_of(each))]
        )
        self._given = {each for node in nodes for each in _strings((node.args, node.kwargs))}
        self._given |= {each for node in nodes for each in _strings([*node.meta.get("custom", {}).items()])}
        inputs = gm.graph.find_nodes(op="placeholder")
        self._inputs = dict(zip(inspection.input_names(gm), (node.name for node in inputs), strict=True))
        self._taker: Any = None  # an operator or a kernel that is called with one

    def take_from(self, gm: Any) -> None:
        """`gm` is on its way to Inductor, which would write an assertion's message even into a kernel."""
        for node in inspection.all_nodes(gm):
            name = str(node.target)
            if node.op != "call_function" or not (_FREE_TEXT.search(name) or _is_users(node)):
                continue
            for text in _strings((node.args, node.kwargs, *_read_by_kernel(node))):
                if self.words.is_in_source(text):
                    continue
                if not (name.startswith("aten.") and "assert" in name):
                    self._taker = name
                elif not _is_torchs_message(text):
                    node.args = tuple(_MESSAGE if each is text else each for each in node.args)
                    node.graph.owning_module.recompile()

    def left_out_of(self, error: object) -> str:
        """An error's message, which may have one without quotes."""
        message = str(error)
        for text in sorted(map(str, self._given), key=len, reverse=True):
            if len(text) > SHORT and text in message and text not in self.words:
                message = message.replace(text, "<text>")
        return message

    def check(self, body: bytes) -> None:
        """Raises `Unstorable` if that pickle holds one."""
        if self._taker:
            raise Unstorable(
                f"{self._taker} is given a string that is not in the source, and may be a secret"
            )
        for text in self._given:
            spelt = text if isinstance(text, bytes) else text.encode(errors="replace")
            if len(text) > SHORT and spelt in body and not self.words.is_in_source(text):
                raise Unstorable("it holds a string that is not in the source, and may be a secret")
        for place, name in self._inputs.items():
            if self.words.withhold(place) != place and name.encode() in body:
                raise Unstorable(f"it holds the name of {place}, which may be a secret")


def _strings(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _is_users(node: Any) -> bool:
    """A higher-order operator has the one that it wraps among its arguments."""
    return bool(user_kernel(node)) or any(map(custom_overloads, (node.target, *node.args[:2])))


def _read_by_kernel(node: Any) -> list[Any]:
    if not (launch := user_kernel(node)):
        return []
    with suppress(Opaque):
        (description := Description()).describe(launch[0].fn if hasattr(launch[0], "configs") else launch[0])
    return [launch[1], [each.kwargs for each in getattr(launch[0], "configs", ())], [*description.strings]]


def _python_of(target: Any) -> Iterator[types.CodeType]:
    """What AOTAutograd runs of the user's, and Dynamo has not traced."""
    while type(target).__module__.startswith("triton.") and hasattr(target, "fn"):
        target = target.fn
    functions = [target]
    for each in custom_overloads(target):
        definition = private("_library.custom_ops").OPDEFS.get(each.name())
        functions += [getattr(definition, name, None) for name in ("_init_fn", "_backward_fn")]
        functions += each.py_kernels.values()
    return (each.__code__ for each in functions if isinstance(each, types.FunctionType))


def _is_torchs_message(text: str | bytes) -> bool:
    modules = (vars(import_module(name)).values() for name in _DECOMPOSITIONS)
    codes = (each.__code__ for values in modules for each in values if type(each) is types.FunctionType)
    return str(text).startswith("Runtime assertion failed") or Words(codes).is_in_source(text)
