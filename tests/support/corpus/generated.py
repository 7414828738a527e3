"""Kernels that the installed Inductor generates for an MI300X, in a form that any process can compile."""

import functools
import importlib.util
import pickle
import re
import sys
from pathlib import Path

from support.corpus.case import Case


def _programs():
    import torch
    from torch.nn import functional

    def tensor(*shape, dtype=torch.float32, **more):
        return torch.empty(*shape, dtype=dtype, device="cuda", **more)

    x, half, ids = tensor(256, 768), tensor(256, 768, dtype=torch.bfloat16), tensor(256, dtype=torch.long)
    wide, image, row = tensor(64, 50257), tensor(8, 32, 28, 28), tensor(768)
    return {
        "gelu": ("libdevice", lambda x, b: functional.gelu(x + b, approximate="tanh"), half, row),
        "log_gamma": ("libdevice", lambda x: torch.lgamma(x) + torch.erfinv(x), x),
        "embedding": ("pointwise", lambda table, ids: functional.embedding(ids, table) * 2, x, ids),
        "softmax": ("reduction", lambda x: torch.softmax(x * 0.125, -1), half),
        "layer_norm": ("reduction", lambda x, w: functional.layer_norm(x, (768,), w, w), x, row),
        "cumsum": ("scan", lambda x: x.cumsum(-1), x),
        "index_add": ("atomics", lambda x, ids: x.index_add(0, ids, x.sin()), x, ids),
        "mish": ("libdevice", functional.mish, x),
        "dropout": ("pointwise", lambda x: functional.dropout(x, 0.1) + x, x),
        "transpose": ("pointwise", lambda x: (x.t() + 1).contiguous(), x),
        "pad_and_cat": ("pointwise", lambda x: torch.cat([functional.pad(x, (1, 1)), x.relu()], 1), x),
        "max_pool": ("pointwise", lambda x: functional.max_pool2d(x, 3, 2, 1), image),
        "upsample": (
            "pointwise",
            lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
            image,
        ),
        "integers": ("pointwise", lambda ids: (ids // 7 + ids % 5) ^ (ids << 3), ids),
        "log_softmax": ("reduction", lambda x: torch.log_softmax(x, -1), wide),
        "variance": ("reduction", lambda x: torch.var_mean(x, -1), wide),
        "argmin": ("reduction", lambda x: x.argmin(0), x),
        "batch_norm": ("reduction", lambda x: functional.batch_norm(x, None, None, training=True), image),
        "any_nan": ("reduction", lambda x: (x.isnan() | x.isinf()).any(-1), half),
        "logcumsumexp": ("scan", lambda x: x.logcumsumexp(-1), x),
        "cummax": ("scan", lambda x: x.cummax(-1), x),
        "scatter_max": ("atomics", lambda x, ids: x.index_put((ids,), x.exp(), accumulate=True), x, ids),
        "to_fp8": ("fp8", lambda x: (x / x.abs().amax(-1, True)).to(torch.float8_e5m2), half),
    }


def capture(names):
    """Runs on the virtual GPU. Returns the first config of each kernel."""
    import torch

    from torchext.hooks import triton_hook
    from torchext.lookup.kernel import KernelServer
    from torchext.patching import Patches
    from torchext.store import Store

    server, found = KernelServer(Store.open(), codegen="triton"), {}
    for name, (kind, program, *inputs) in _programs().items():
        served = {}

        def keep(src, target, options, name=name, kind=kind, served=served):
            if src.name not in served:
                text = Path(src.fn.fn.__code__.co_filename).read_text()
                # Inductor's decorator and its set-up need a GPU.
                text = re.sub(r"^@triton_heuristics\..*?^(?=@triton\.jit)", "", text, flags=re.S | re.M)
                text = text.replace("triton_helpers.set_driver_to_gpu()", "")
                label = f"inductor_{name}{len(served) or ''}"
                found[label] = (
                    kind,
                    text,
                    src.name,
                    (src.signature, src.constants, src.attrs),
                    dict(options),
                )
                served[src.name] = server.compile(src, target, options)
            return server.compile(src, target, options)

        if names is None or name in names:
            with Patches() as patches:
                triton_hook.serve(patches, keeper := KernelServer(server.store))
                keeper.compile = keep
                torch.compile(program, dynamic=False, options={"triton.autotune_pointwise": False})(*inputs)
    return found


def generate(directory, names=None):
    from support.virtual_jobs import run_on_gpus
    from torchext.targets import parse_archs

    [found] = run_on_gpus(parse_archs("mi300x"), functools.partial(capture, names), label="the corpus")
    for label, (_, text, *_) in found.items():
        Path(directory, f"{label}.py").write_text(text)
    Path(directory, "cases.pickle").write_bytes(pickle.dumps(found))


def cases(directory):
    """Those that `generate` left in `directory`."""
    from triton.compiler import ASTSource

    loaded = []
    for label, (kind, _, name, arguments, options) in pickle.loads(
        Path(directory, "cases.pickle").read_bytes()
    ).items():
        spec = importlib.util.spec_from_file_location(label, Path(directory, f"{label}.py"))
        sys.modules[label] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        loaded.append(Case(kind, label, ASTSource(getattr(module, name), *arguments), options))
    return loaded
