"""The checks that the self-test makes on one GPU, in that GPU's own process."""

import functools
from collections.abc import Callable, Iterator

import torch

from torchext.building.kernels import compile_kernel
from torchext.doctor.results import CheckResult
from torchext.doctor.selftest_cases import Case, cases, run_fat_kernel, run_on_tensors
from torchext.errors import TorchextError
from torchext.hooks.enabling import enable
from torchext.job import queue
from torchext.job.stats import stats
from torchext.loader import hip
from torchext.processes import send
from torchext.targets.installed import is_rocm_torch


def check_device(index: int) -> None:
    """Sends each result. A check's start is sent too, since a GPU fault ends the process."""
    target = hip.devices()[index].profile.target
    with hip.on_device(index):
        for name, check in _checks(target):
            if check is None:
                send(CheckResult(name, "skipped", "torch is not a ROCm build"))
                continue
            send(CheckResult(name, "started"))
            try:
                check()
            except Exception as error:
                is_worded = isinstance(error, TorchextError | AssertionError)
                kind = "" if is_worded else f"{type(error).__name__}: "
                send(CheckResult(name, "failed", f"{kind}{error}"))
            else:
                send(CheckResult(name, "passed"))


def _checks(target: str) -> Iterator[tuple[str, Callable[[], None] | None]]:
    known = cases()
    for name, case in known.items():
        yield name, functools.partial(check_loader, case, target)
    yield "hook", functools.partial(check_hook, known["softmax"]) if is_rocm_torch() else None
    yield "torch.compile", functools.partial(check_backend, "cuda") if is_rocm_torch() else None


def check_loader(case: Case, target: str) -> None:
    kernel = compile_kernel(case.kernel, signature=case.signature, constexprs=case.constexprs, archs=[target])
    case.check(run_fat_kernel(case, kernel))


def check_hook(case: Case) -> None:
    def served() -> int:
        counts = stats()
        return counts.hits + sum(counts.misses.values())

    before = served()
    with enable(packs=[], strict=False):
        case.check(run_on_tensors(case, functools.partial(case.kernel[case.grid], **case.constexprs)))
    if served() == before:
        raise TorchextError("Triton compiled the kernel without asking the hook")


def check_backend(device: str) -> None:
    def model(x: torch.Tensor) -> torch.Tensor:
        return (x.tanh() * 3).softmax(1).square().sum(1)

    x = torch.linspace(-2, 2, 8 * 200, device=device).view(8, 200).requires_grad_()
    compiled, eager = torch.compile(model, backend="multiarch")(x), model(x)
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (compiled, eager)))
    queue.wait()
