"""Runs torch's own samples of its operators and modules, forward and backward, and describes the results.

Samples are made on the CPU from a fixed seed, so a virtual GPU and the stand-in node get the same ones.
"""

import gc
import importlib
import itertools
import json
import random
import sys
import types
import unittest
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from support.sweep.forks import in_fork, worded

DTYPES = (torch.float32, torch.bfloat16, torch.int64)
SAMPLES = 6  # of one entry and type, spread over all that it has


def entries():
    """By name, a function that yields (label, dtype, a function of the device)."""
    sys.modules.setdefault(
        "expecttest", types.SimpleNamespace(TestCase=unittest.TestCase)
    )  # only a base class
    from torch.testing._internal import common_methods_invocations as operators
    from torch.testing._internal.common_modules import module_db

    foreach = [
        each
        for name, value in vars(operators).items()
        if name.startswith("foreach_") and name.endswith("_op_db")
        for each in value
    ]
    found = {info.full_name: partial(_of_operator, info) for info in (*operators.op_db, *foreach)}
    return found | {info.name: partial(_of_module, info) for info in module_db}


def _spread(samples):
    samples = list(itertools.islice(samples, 400))
    return sorted(
        random.Random(0).sample([*enumerate(samples)], min(SAMPLES, len(samples))), key=lambda pair: pair[0]
    )


def _types(supported):
    return [dtype for dtype in DTYPES if dtype in supported] or sorted(supported, key=str)[:1]


def _of_operator(info):
    for dtype in _types(info.supported_dtypes("cuda")):
        has_gradient = (
            info.supports_autograd
            and dtype.is_floating_point
            and dtype in info.supported_backward_dtypes("cuda")
        )
        torch.default_generator.manual_seed(0)
        for number, sample in _spread(info.sample_inputs("cpu", dtype, requires_grad=has_gradient)):
            yield (
                f"{dtype} {number}",
                partial(_call, lambda _: info.op, (sample.input, *sample.args), sample.kwargs),
            )


def _of_module(info):
    def made(constructor, is_training, device, dtype):
        module = info.module_cls(*_moved(constructor.args, device), **_moved(constructor.kwargs, device))
        return module.to(device, dtype).train(is_training)

    for dtype, is_training in itertools.product(DTYPES[:2], {True, not info.train_and_eval_differ}):
        torch.default_generator.manual_seed(0)
        samples = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=True, training=is_training
        )
        for number, sample in _spread(each for each in samples if each.forward_input):
            make = partial(made, sample.constructor_input, is_training, dtype=dtype)
            given = sample.forward_input
            yield (
                f"{dtype} {number}{'' if is_training else ' eval'}",
                partial(_call, make, given.args, given.kwargs),
            )


def _moved(values, device, layout=None):
    """With their strides. `layout` gives those of four or five dimensions others."""

    def move(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        plain = value.detach()
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return plain.to(device).requires_grad_(value.requires_grad)
        if layout and plain.dim() > 1:
            plain = layout(plain)
        whole = torch.empty(0, dtype=plain.dtype).set_(plain.untyped_storage()).to(device, copy=True)
        return (
            whole.as_strided(plain.shape, plain.stride(), plain.storage_offset())
            .detach()
            .requires_grad_(value.requires_grad)
        )

    return tree_map(move, values, is_leaf=lambda value: isinstance(value, torch.Size))


def _permuted(tensor):
    """The second dimension innermost, as in a channels-last image. A matrix is transposed."""
    at = 1 if tensor.dim() > 2 else 0
    return tensor.movedim(at, -1).contiguous().movedim(-1, at)


def _call(make, args, kwargs, device, layout):
    function, (args, kwargs) = make(device), _moved((args, kwargs), device, layout)
    torch.default_generator.manual_seed(0)
    outputs = _tensors(function(*args, **kwargs))
    yield outputs
    inputs = _tensors((args, kwargs, [*getattr(function, "parameters", list)()]))
    inputs, outputs = ([each for each in part if each.requires_grad] for part in (inputs, outputs))
    if inputs and outputs:
        yield _tensors(
            torch.autograd.grad(
                outputs, inputs, [each.detach().clone() for each in outputs], allow_unused=True
            )
        )


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _described(tensor):
    has_strides = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel()
    return [
        str(tensor.dtype),
        [] if tensor.is_nested else [*tensor.shape],
        [*tensor.stride()] if has_strides else [],
    ]


def _run(samples, device, write):
    torch.cuda._is_in_bad_fork = bool  # neither runtime minds
    for (label, call), layout in itertools.product(samples(), (None, _permuted)):
        steps = call(device, layout)
        for half in ("forward", "backward"):
            key = f"{label}{' permuted' if layout else ''} {half}"
            try:
                if (results := next(steps, None)) is not None:
                    write(key, [*map(_described, results)])
            except Exception as error:
                write(key, worded(error))


def walk(path, devices, share, names=()):
    """Takes `names`, and that share of the other entries. Each line of JSON has one call's result."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    known = entries()
    importlib.import_module("torch._dynamo")  # or many a fork would
    torch.ones(1, device="cuda")
    torch.autograd.set_multithreading_enabled(False)
    gc.freeze()
    chosen = [name for name in known if name in names or random.Random(name).random() < share]
    with open(path, "w", buffering=1) as file:

        def write(*line):
            print(json.dumps(line), file=file)

        for name, device in itertools.product(chosen, devices):
            if failure := in_fork(_run, known[name], device, partial(write, name, device)):
                write(name, device, "process", failure)


def lacking():
    """How many of ATen's operators have a GPU kernel, and those that nothing gives shapes for."""
    from torchext.gpu.shapes import SHAPES

    others = (
        "Meta",
        "CPU",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
        "CompositeImplicitAutograd",
    )
    names = [
        name
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
        if name.startswith("aten::")
    ]
    return len(names), sorted(
        {
            name.removeprefix("aten::").partition(".")[0]
            for name in names
            if not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in others)
            and not any(each.is_out for each in torch._library.utils.lookup_op(name)._schema.arguments)
            and name.removeprefix("aten::") not in {*SHAPES, "record_stream"}
        }
    )
