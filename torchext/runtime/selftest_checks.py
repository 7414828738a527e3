"""The checks that the self-test makes on one GPU, in that GPU's own process."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch

from torchext.errors import TorchextError
from torchext.runtime import background, hip, hook
from torchext.runtime.fat_kernel import FatKernel
from torchext.runtime.selftest import Outcome
from torchext.runtime.selftest_cases import Case, cases, run_fat_kernel, run_on_tensors
from torchext.runtime.stats import stats

CompileKernel = Callable[..., FatKernel]


def check_device(index: int, log: str, compile_kernel: CompileKernel) -> None:
    """Appends each outcome to `log`. A check's start is logged too, since a GPU fault ends the process."""
    target = hip.devices()[index].profile.target
    with open(log, "a", buffering=1, encoding="utf-8") as file, hip.on_device(index):

        def note(outcome: Outcome) -> None:
            file.write(json.dumps(asdict(outcome)) + "\n")

        for name, check in _checks(target, compile_kernel):
            if check is None:
                note(Outcome(name, "skipped", "torch is not a ROCm build"))
                continue
            note(Outcome(name, "started"))
            try:
                check()
            except Exception as error:
                kind = (
                    "" if isinstance(error, TorchextError | AssertionError) else f"{type(error).__name__}: "
                )
                note(Outcome(name, "failed", f"{kind}{error}"))
            else:
                note(Outcome(name, "passed"))


def _checks(target: str, compile_kernel: CompileKernel) -> Iterator[tuple[str, Callable[[], None] | None]]:
    known = cases()
    for name, case in known.items():
        yield name, functools.partial(check_loader, case, target, compile_kernel)
    rocm = hip.torch_has_hip()
    yield "hook", functools.partial(check_hook, known["softmax"]) if rocm else None
    yield "torch.compile", functools.partial(check_backend, "cuda") if rocm else None


def check_loader(case: Case, target: str, compile_kernel: CompileKernel) -> None:
    kernel = compile_kernel(case.kernel, signature=case.signature, constexprs=case.constexprs, archs=[target])
    case.check(run_fat_kernel(case, kernel))


def check_hook(case: Case) -> None:
    def served() -> int:
        counts = stats()
        return counts.hits + sum(counts.misses.values())

    before = served()
    with hook.enable(packs=[], strict=False):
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
    background.wait()
