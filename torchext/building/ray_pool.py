"""Builds slices on a Ray cluster. No files are shared: recipes go out, and slices come back."""

from collections.abc import Callable
from typing import Any, TypeVar

from torchext.compiler.codegen import Codegen, choose_codegen
from torchext.errors import BuildError, TorchextError, UnsupportedError

_T = TypeVar("_T")
_RETRIES = 3


class RayPool:
    def __init__(self, address: str, count: int | None) -> None:
        try:
            import ray
        except ImportError:
            raise UnsupportedError("--ray needs Ray", hint="pip install ray") from None
        self._ray = ray
        self._ours = not ray.is_initialized()
        try:
            if self._ours:
                ray.init(address=address, log_to_driver=False, logging_level="error")
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UnsupportedError(f"cannot reach Ray at {address}", evidence=[str(error)]) from None
        self.count = count or max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_on_worker)

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        try:
            outcome: _T = self._ray.get(self._task.remote(function, arguments))
        except self._ray.exceptions.RayError as error:
            raise BuildError("a Ray worker failed", evidence=str(error).splitlines()[-3:]) from None
        if isinstance(outcome, TorchextError):
            raise outcome
        return outcome

    def close(self) -> None:
        if self._ours:
            self._ray.shutdown()


def _on_worker(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Lowering refuses a recipe of another Triton build, so the generator is all that is left to compare."""
    try:
        return function(*(_local(each) if isinstance(each, Codegen) else each for each in arguments))
    except TorchextError as error:
        return error


def _local(wanted: Codegen) -> Codegen:
    found = choose_codegen(wanted.name if wanted.toolchain else "triton")
    if wanted.toolchain and found.producer != wanted.producer:
        raise BuildError(
            f"a Ray worker would build with {found.producer}, and the driver with {wanted.producer}",
            hint="run the workers in the driver's image, or use --codegen triton",
        )
    return found
