"""Small programs whose outcome on a virtual GPU the tests look at. Only workers import this."""

import copy
import io
import os
import re
import runpy
import types

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton.language as tl
from torch import nn
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from torchext.gpu import memory, startup
from torchext.gpu.state import VirtualGpu


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def _empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def _attention(query, key, **options):
    with _Operators() as seen:
        F.scaled_dot_product_attention(query, key, key, **options)
    return next((kind for kind in ("flash", "efficient") if any(kind in name for name in seen.names)), "math")


def attention():
    half, single, fewer = (
        _empty(2, 8, 32, 64),
        _empty(2, 8, 32, 64, dtype=torch.float32),
        _empty(2, 2, 32, 64),
    )
    mask = _empty(2, 1, 32, 32, dtype=torch.bool)
    found = {
        "half": _attention(half, half),
        "float": _attention(single, single),
        "mask": _attention(half, half, attn_mask=mask),
        "mask of another type": _attention(half, half, attn_mask=mask.float()),
        "grouped": _attention(half, fewer, enable_gqa=True),
        "grouped with a mask": _attention(half, fewer, attn_mask=mask, enable_gqa=True),
        "causal, not square": _attention(_empty(2, 8, 4, 64), half, is_causal=True),
        "head of 512": _attention(_empty(1, 1, 8, 512), _empty(1, 1, 8, 512)),
        "head of 520": _attention(_empty(1, 1, 8, 520), _empty(1, 1, 8, 520)),
        "float64": _attention(half.double(), half.double()),
    }
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        found["the user's order"] = _attention(half, half)
    return found


def _generated(model, *inputs):
    CachingAutotuner.precompile = lambda *args, **kwargs: None
    return "\n".join(run_and_get_code(torch.compile(model), *inputs)[1])


def code_under_inference_mode():
    query = _empty(2, 8, 32, 64)
    with torch.inference_mode():
        return _generated(lambda q: F.scaled_dot_product_attention(q, q, q) + 1, query)


def code_with_constants():
    def model(x):
        table = torch.tensor([float(i * i) for i in range(16)], device=x.device)
        return x * torch.tensor(0.375, device=x.device) + table + torch.ones(16, device=x.device) * 2.5

    code = _generated(model, _empty(4, 16, dtype=torch.float32))
    modules = torch._inductor.codecache.PyCodeCache.modules
    constants = [v for m in modules for name, v in vars(m).items() if re.match("_tensor_constant", name)]
    return code, [(constant.device.type, constant.tolist()) for constant in constants]


def libraries(suggest_nhwc):
    os.environ["PYTORCH_MIOPEN_SUGGEST_NHWC"] = suggest_nhwc
    image = _empty(2, 8, 16, 16, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    convolved = nn.Conv2d(8, 8, 3).cuda()(image)
    with torch._subclasses.FakeTensorMode(), _Operators() as seen:
        nn.BatchNorm2d(8, device="cuda")(_empty(2, 8, 4, 4, dtype=torch.float32))
    with torch.autocast("cuda", torch.bfloat16):
        product = image[0, 0] @ image[0, 0]
        types_ = str(product.dtype), str(product.softmax(0).dtype)
    return {
        "channels last": convolved.is_contiguous(memory_format=torch.channels_last),
        "batch norm": [name for name in seen.names if "batch_norm" in name],
        "autocast": types_,
    }


def values():
    ones = torch.ones(4, device="cuda")
    ones[1:3] += torch.arange(2, device="cuda")
    saved = io.BytesIO()
    torch.save(ones, saved)
    saved.seek(0)
    loaded = torch.load(saved)
    known = [
        ones.tolist(),
        copy.deepcopy(ones).tolist(),
        loaded.tolist(),
        ones[(ones % 2 == 0) | False].tolist(),
    ]
    notes = list(VirtualGpu.current.notes)
    ones[:1].copy_(torch.rand(1, device="cuda"))
    return {
        "known": known,
        "loaded on": str(loaded.device),
        "notes before": notes,
        "out is an operand": memory.is_known(torch.add(ones, 1, out=ones)),
        "guess": ones.sum().item(),
        "notes after": VirtualGpu.current.notes,
    }


def devices():
    with torch.cuda.device(7):
        inside = str(torch.zeros(1, device="cuda").device)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        pinned = torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    side.record_event(torch.cuda.Event(enable_timing=True)).synchronize()
    assert min(torch.cuda.mem_get_info()) > torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    torch.manual_seed(0)
    torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).copysign(-1)
    properties = torch.cuda.get_device_properties(0)
    return inside, str(pinned.device), properties.gcnArchName, torch.cuda.get_device_capability()


def recurrent():
    x = torch.empty(2, 5, 8, device="cuda", requires_grad=True)
    outputs = [kind(8, 4, batch_first=True).cuda()(x)[0] for kind in (nn.LSTM, nn.GRU, nn.RNN)]
    sum(outputs).sum().backward()
    return [tuple(tensor.shape) for tensor in (*outputs, x.grad)]


def data_parallel():
    dist.init_process_group("nccl", rank=0, world_size=2)
    model = (
        nn.Sequential(nn.Conv2d(4, 8, 1), nn.SyncBatchNorm(8)).cuda().to(memory_format=torch.channels_last)
    )
    ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    with torch.autocast("cuda"):
        output = ddp(_empty(2, 4, 3, 3))
    output.sum().backward()
    unanswered = [
        name
        for kind in ("Reducer", "Logger")
        for name in dir(getattr(torch._C._distributed_c10d, kind))
        if not (hasattr(getattr(dist, kind), name) or "pybind" in name)
    ]
    gradients = [(tuple(each.grad.shape), str(each.grad.dtype)) for each in model[1].parameters()]
    return (tuple(output.shape), str(output.dtype)), gradients, ddp._get_ddp_logging_data(), unanswered


def questions_in_forward():
    def model(x):
        units = torch.cuda.get_device_properties(x.device).multi_processor_count
        if torch.cuda.is_available() and torch.version.hip and torch.cuda.get_device_capability() == (9, 4):
            with torch.cuda.device(torch.cuda.current_device()):
                return x + units
        return x

    return torch.compile(model, backend="eager", fullgraph=True)(torch.zeros(1, device="cuda")).item()


def frozen():
    model = nn.Sequential(nn.Conv2d(3, 4, 1, device="cuda"), nn.BatchNorm2d(4, device="cuda")).eval()
    CachingAutotuner.precompile = lambda *args, **kwargs: None
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        try:
            torch.compile(model)(_empty(1, 3, 4, 4, dtype=torch.float32))
        except Exception as error:
            return str(error)
    return "compiled"


def undone_patch():
    torch.cuda._get_device_properties = lambda index: types.SimpleNamespace(
        multi_processor_count=1, gcnArchName="gfx900", warp_size=64
    )
    torch._dynamo.device_interface.caching_worker_device_properties.clear()
    torch._inductor.runtime.hints.DeviceProperties.create.cache_clear()
    startup.check(VirtualGpu.current)


def _interpret(kernel, *args, stream, **kwargs):
    # The interpreter has no device library.
    kernel.fn.fn.__globals__["libdevice"] = tl
    config = kernel.configs[0]
    args, grid = kernel._interpret_args_grid(args, config)
    host = [memory.values(a) if isinstance(a, torch.Tensor) else a for a in args]
    blocks = {name: size for name, size in config.kwargs.items() if name in kernel.fn.arg_names}
    kernel.fn[grid](*host, **blocks)
    _interpret.kernels.add(kernel.fn.fn.__name__)


def interpreted(example):
    """Errors of the generated kernels against eager, relative to each tensor's largest value."""
    torch.manual_seed(0)
    block = runpy.run_path(example)["Block"](width=32, heads=2)
    x, weights = torch.randn(2, 8, 32, requires_grad=True), torch.randn(2, 8, 32)
    on_gpu, gpu_x = copy.deepcopy(block).cuda(), x.detach().cuda().requires_grad_()
    _interpret.kernels = set()
    CachingAutotuner.run = _interpret
    with sdpa_kernel(SDPBackend.MATH):  # so that attention is generated too
        expected, found = block(x), torch.compile(on_gpu)(gpu_x)
    expected.backward(weights)
    found.backward(weights.cuda())
    pairs = {"output": (expected, found), "input": (x.grad, gpu_x.grad)}
    pairs |= {name: (p.grad, on_gpu.get_parameter(name).grad) for name, p in block.named_parameters()}
    errors = {name: float((a - b.cpu()).abs().max() / a.abs().max()) for name, (a, b) in pairs.items()}
    return errors, sorted(_interpret.kernels), VirtualGpu.current.notes
