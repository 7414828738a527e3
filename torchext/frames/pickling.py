"""A frame's pickle. It refers to the live frame's code and GPU, and has no names from Dynamo's counters."""

import enum
import io
import marshal
import pickle
import re
import secrets
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from torchext.frames.outside import Outside, joined
from torchext.frames.prints import PLAIN, Prints, name_of, nested
from torchext.graphs.entry import Unstorable
from torchext.graphs.structure import is_the_gpu
from torchext.keys.withholding import Text
from torchext.needs import private

UNIQUE = "\0"  # in a new name, becomes another text at each load


class CurrentIndex(int):
    """Among a code's constants, the index of the current GPU. At each load it becomes the loader's."""


def dumps(
    value: Any,
    head: Any,
    code: types.CodeType,
    device: int,
    names: Mapping[str, str],
    addresses: Collection[int],
    outside: Outside,
    resumes: Mapping[int, tuple[Any, ...]],
) -> bytes:
    """Two pickles. The first has `head`, and where to find the outside strings that `value` needs."""
    own = {id(each): number for number, each in enumerate(nested([code]))}
    old_names = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)")
    prints = Prints(device)

    class Pickler(pickle.Pickler):
        binds = True

        def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
            kind = type(value)
            if kind in (str, bytes) and self.binds and (number := outside.number(value)) is not None:
                return "outside", number
            if kind is str and self.binds and len(pieces := outside.pieces(value)) > 1:
                return "joined", pieces
            if kind is str and (text := old_names.sub(lambda old: names[old[0]], value)) != value:
                return "text", text
            if kind is CurrentIndex:
                return ("index",)
            if kind is int and value in addresses:
                raise Unstorable("an object's address is written into it")
            if kind is types.CodeType and id(value) in own:
                return "own code", own[id(value)]
            if kind is types.CodeType and id(value) in resumes:  # Dynamo must know where it comes from
                return "resume", *resumes[id(value)]
            if kind is dict and _is_namespace(value):
                return "globals", value["__name__"]
            if kind is types.CodeType:
                for each in filter(_is_mutable, value.co_consts):
                    raise Unstorable(f"it holds a {type(each).__name__} of this process")
                bare = marshal.dumps(value.replace(co_consts=(), co_names=()))
                return "code", bare, value.co_consts, value.co_names
            if kind is types.FunctionType and "<" in value.__qualname__:  # a guard
                if not value.__module__.startswith("torch._dynamo"):
                    raise Unstorable(f"it holds the local function {name_of(value)}")
                cells = [each.cell_contents for each in value.__closure__ or ()]
                return "function", value.__code__, value.__module__, value.__defaults__, cells
            if isinstance(value, types.ModuleType):
                return "module", value.__name__
            return ("device",) if is_the_gpu(value, device) else None

        def reducer_override(self, value: Any) -> Any:
            """A copy of any other object could be told from the original."""
            if isinstance(value, enum.Enum) and value.name in type(value).__members__:
                return getattr, (type(value), value.name)  # not by its value, which may be any string
            is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | enum.Enum)
            if is_named or type(value) in (*PLAIN, slice, torch.device):
                return NotImplemented
            if type(value).__module__.startswith(("torch._dynamo", "torch._C", "torch._functorch")):
                return NotImplemented
            raise Unstorable(f"it holds {prints.outline(value)}")

    Pickler(stream := io.BytesIO(), protocol=5).dump(value)
    Pickler.binds = False
    Pickler(first := io.BytesIO(), protocol=5).dump((head, outside.needed))
    return first.getvalue() + stream.getvalue()


def _is_namespace(value: dict[Any, Any]) -> bool:
    name = value.get("__name__")
    return isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is value


def _is_mutable(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return type(value) in (list, set, bytearray) or (type(value) is dict and not _is_namespace(value))


def loads(
    data: bytes, code: types.CodeType, device: int, bind: Callable[[Any, Sequence[Any]], list[Text]]
) -> Any:
    """`bind` takes the first pickle's two parts, and gives the live strings."""
    own, unique, stream = list(nested([code])), secrets.token_hex(4), io.BytesIO(data)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: tuple[Any, ...]) -> Any:
            match saved:
                case ("text", text):
                    return sys.intern(text.replace(UNIQUE, unique))
                case ("outside", number):
                    return live[number]
                case ("joined", pieces):
                    return joined(pieces, live)
                case ("own code", number):
                    return own[number]
                case ("resume", *args):
                    return private("_dynamo.resume_execution").ContinueExecutionCache.lookup(*args)
                case ("code", bare, constants, names):
                    return marshal.loads(bare).replace(co_consts=constants, co_names=names)
                case ("function", body, module, defaults, cells):
                    closure = tuple(map(types.CellType, cells))
                    return types.FunctionType(body, vars(import_module(module)), None, defaults, closure)
                case ("globals", name):
                    return vars(import_module(name))
                case ("module", name):
                    return import_module(name)
                case ("index",):
                    return device
                case ("device",):
                    return torch.device("cuda", device)
            raise pickle.UnpicklingError(f"unknown reference {saved[0]!r}")

    live = bind(*Unpickler(stream).load())
    return Unpickler(stream).load()
