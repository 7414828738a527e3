"""What the self-test computes on a GPU, and what eager torch on the CPU says it should get."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from torchext.doctor import selftest_kernels as kernels
from torchext.loader import hip
from torchext.loader.fat_kernel import FatKernel
from torchext.targets.installed import is_rocm_torch


@dataclass(frozen=True)
class Case:
    """A kernel whose first argument, which starts as zeros, should become `expected`."""

    kernel: Any
    types: str  # of the run-time arguments
    constexprs: Mapping[str, int]
    grid: tuple[int, ...]
    inputs: tuple[Any, ...]
    expected: torch.Tensor
    tolerance: float = 0.0

    @property
    def signature(self) -> dict[str, str]:
        return dict(zip(self.kernel.arg_names, self.types.split(), strict=False))

    def check(self, result: torch.Tensor) -> None:
        torch.testing.assert_close(result.cpu(), self.expected, rtol=self.tolerance, atol=self.tolerance)


def cases() -> dict[str, Case]:
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 2, 256, generator=generator)
    numbers = torch.randint(0, 16, (2, 256), generator=generator, dtype=torch.int32)
    a, b = torch.randn(2, 64, 64, generator=generator)
    q, k, v = torch.randn(3, 32, 32, generator=generator).half()
    short, rows, fp8 = x[:, :200].contiguous(), torch.tensor([63, 0, 17]), x[0].to(torch.float8_e5m2)
    values = (-7, 2**40 + 1, 0.375, 0.1, True)
    row = {"N": 256}

    def matmul(kind: str, dtype: torch.dtype) -> Case:
        left, right = a.to(dtype), b.to(dtype)
        types = f"*fp32 *{kind} *{kind} i32"
        return Case(
            kernels.matmul, types, {"N": 32}, (2, 2), (left, right, 64), left.float() @ right.float(), 1e-3
        )

    masked_sum = torch.cat([(x + y).flatten()[:500], torch.zeros(12)])
    normalised = F.layer_norm(x.bfloat16().float(), (256,), eps=1e-5)
    attended = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True, scale=0.25)
    return {
        "add": Case(kernels.add, "*fp32 *fp32 *fp32 i32", {"BLOCK": 256}, (2,), (x, y, 500), masked_sum),
        "scalars": Case(
            kernels.scalars,
            "*fp64 i8 i64 fp32 fp64 u1",
            {},
            (1,),
            values,
            torch.tensor(values, dtype=torch.double),
        ),
        "gelu": Case(kernels.gelu, "*fp32 *fp32", row, (2,), (x,), F.gelu(x, approximate="tanh"), 1e-5),
        "softmax": Case(kernels.softmax, "*fp32 *fp32 i32", row, (2,), (short, 200), short.softmax(1), 1e-5),
        "layer_norm": Case(
            kernels.layer_norm, "*fp32 *bf16 fp32", row, (2,), (x.bfloat16(), 1e-5), normalised, 1e-4
        ),
        "argmax": Case(kernels.argmax, "*i64 *fp32", row, (2,), (x,), x.argmax(1)),
        "cumsum": Case(kernels.cumsum, "*i32 *i32", row, (2,), (numbers,), numbers.cumsum(1).int()),
        "gather": Case(kernels.gather, "*fp32 *fp32 *i64", {"N": 64}, (3,), (a, rows), a[rows]),
        "histogram": Case(
            kernels.histogram, "*i32 *i32", row, (2,), (numbers,), numbers.flatten().bincount().int()
        ),
        "fp8": Case(kernels.widen, "*fp16 *fp8e5", row, (1,), (fp8,), fp8.half()),
        "matmul_fp16": matmul("fp16", torch.float16),
        "matmul_bf16": matmul("bf16", torch.bfloat16),
        "attention": Case(
            kernels.attention,
            "*fp32 *fp16 *fp16 *fp16 fp32",
            {"N": 32},
            (1,),
            (q, k, v, 0.25),
            attended,
            5e-3,
        ),
    }


def run_on_tensors(case: Case, launch: Callable[..., Any]) -> torch.Tensor:
    """Needs a ROCm torch. It uses a side stream, as programs that overlap their work do."""
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros_like(case.expected, device="cuda")
        launch(out, *(item.cuda() if isinstance(item, torch.Tensor) else item for item in case.inputs))
        return out.cpu()


def run_fat_kernel(case: Case, kernel: FatKernel) -> torch.Tensor:
    """Runs on the current GPU: with tensors where torch has HIP, and otherwise with HIP's own memory."""
    if is_rocm_torch():
        return run_on_tensors(case, kernel[case.grid])
    with ExitStack() as allocations:

        def upload(tensor: torch.Tensor) -> hip.DeviceMemory:
            data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
            memory = allocations.enter_context(hip.DeviceMemory(len(data)))
            memory.write(data)
            return memory

        out = upload(torch.zeros_like(case.expected))
        kernel[case.grid](
            out, *(upload(item) if isinstance(item, torch.Tensor) else item for item in case.inputs)
        )
        return torch.frombuffer(bytearray(out.read()), dtype=case.expected.dtype).view(case.expected.shape)
