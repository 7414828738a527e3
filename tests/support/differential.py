"""differential.py FOLDER build|node FIRST COUNT [KIND ...]: stores generated programs, or runs them.

A node runs each with frames and from graphs alone, and prints a line of JSON. A result is wrong if neither
eager mode nor a fresh compile gives it. The graphs call ATen, so no C++ is compiled.
"""

import contextlib
import functools
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from support import generated
from support.frames import LITE, imported, is_close, serving
from torchext import stats
from torchext.hooks import dynamo
from torchext.lookup.role import Role
from torchext.store import Store

# Of the program that is running.
LIBRARY = CHANGED = UNDO = None
NAMES, LOG = [], []
KEPT = []  # a library that is collected takes its successor's operators out of `torch.ops`


def changing(part):
    return part == CHANGED


def patch(*arguments):
    UNDO.enter_context(mock.patch.object(*arguments))


def define(schema, function, name=None, logged=False):
    """`function` is its fake too."""
    NAMES.append(name := name or f"op{len(NAMES)}")
    LIBRARY.define(name + schema)
    kernel = (lambda x: LOG.append(1) or function(x)) if logged else function
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{LIBRARY.ns}::{name}", function, lib=LIBRARY)
    return getattr(getattr(torch.ops, LIBRARY.ns), name)


def effect(operator):
    UNDO.callback(_register_effectful_op(operator.default, _EffectType.ORDERED).destroy)


def fallback(operator):
    from torch._inductor import lowering

    UNDO.enter_context(mock.patch.dict(lowering.lowerings))
    lowering.make_fallback(operator.default, lowering.require_contiguous, warn=False)


def layer():
    torch.manual_seed(0)
    return torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0).requires_grad_(False)


def views(names, *starts):
    """Of one storage, but for a start of None."""
    storage = torch.arange(8.0)
    found = (torch.full((2,), 50.0) if start is None else storage[start : start + 2] for start in starts)
    return dict(zip(names.split(), found, strict=True))


def run(seed, text, changed, compile_=lambda function: function):
    """Each call's result and its arguments afterwards, and how many effects there were; or the error."""
    global LIBRARY, CHANGED, UNDO
    LIBRARY, CHANGED, NAMES[:], LOG[:] = (
        torch.library.Library(f"generated{seed}", "FRAGMENT"),
        changed,
        [],
        [],
    )
    KEPT.append(LIBRARY)
    with contextlib.ExitStack() as UNDO, imported(program=text) as program:
        UNDO.callback(LIBRARY._destroy)
        call, found = compile_(program.call), []
        for arguments in map(program.arguments, range(2)):
            try:
                found += [call(torch.linspace(-2, 2, 32).reshape(4, 8), **arguments), *arguments.values()]
            except Exception as error:
                return type(error).__name__
        return [*found, len(LOG)]


def fresh(*program):
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        return run(*program, functools.partial(torch.compile, options=LITE))


def is_same(found, expected):
    return found == expected if str in (type(found), type(expected)) else is_close(found, expected)


def served(folder, role, *program):
    with serving(Store.open([], folder), role) as seen:
        found = run(*program, functools.partial(torch.compile, backend=seen.backend, options=LITE))
    return found, seen


def node(folder, seed, text, changed):
    program, report = (seed, text, changed), {"wrong": [], "hit": []}
    eager, compiled = run(*program), functools.cache(lambda: fresh(*program))
    if changed is None and "not as a fresh" in str(served(folder, Role.VERIFY, *program)[1].misses):
        report["wrong"].append("the gate")
    shutil.copytree(folder, copy := folder.with_suffix(".copy"))
    for form, store in (("frames", folder), ("graphs", copy)):
        before = stats().graph_hits
        with mock.patch.object(dynamo, "patch") if form == "graphs" else contextlib.nullcontext():
            found, seen = served(store, Role.NODE, *program)
        if not (is_same(found, eager) or is_same(found, compiled())):
            report["wrong"].append(form)
        if stats().graph_hits > before and not seen.misses:
            report["hit"].append(form)
        report[form] = [str(miss) for miss in seen.misses[:1]]
        shutil.rmtree(store)
    return report


def main(folder, role, first, count, *kinds):
    for seed in range(int(first), int(first) + int(count)):
        text, parts, changed = generated.generate(seed, kinds or generated.KINDS)
        (store := Path(folder, str(seed))).mkdir(parents=True, exist_ok=True)
        if role == "build":
            served(store, Role.BUILD, seed, text, None)
        else:
            report = node(store, seed, text, changed)
            if changed is not None and parts[changed] == "fallback":  # other code, with the same result
                report["wrong"] = report["wrong"] or report["hit"]
            print(json.dumps({"seed": seed, "kinds": parts, "changed": changed, **report}), flush=True)


if __name__ == "__main__":
    from support import differential  # the one that the programs import

    differential.main(*sys.argv[1:])
