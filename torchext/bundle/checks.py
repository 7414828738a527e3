"""The check that every code object passes before it is stored."""

from collections.abc import Iterable, Iterator

from torchext.bundle import _shim
from torchext.bundle.code_object import CodeObject
from torchext.bundle.slices import Launch
from torchext.errors import BuildError, BundleError, UsageError
from torchext.targets import TargetId


def check_code_object(
    code: bytes, launch: Launch, target: str, signature: Iterable[tuple[str, str]] | None = None
) -> None:
    """Raises BuildError unless `code` is `launch`'s kernel, for `target`, and takes `signature`.

    Pointers may follow the signature's arguments. Needing more LDS than the target has is no error. Such a
    config is stored, and the node prunes it as it would Triton's own.
    """
    try:
        problems = list(_launch_problems(CodeObject.parse(code), launch, target))
        if signature is not None:
            problems += _signature_problems(code, launch, signature)
    except BundleError as error:
        problems = [error.message, *error.evidence]
    if problems:
        raise BuildError(
            f"the {target} code object of {launch.symbol} is not what was asked for", evidence=problems
        )


def _launch_problems(parsed: CodeObject, launch: Launch, target: str) -> Iterator[str]:
    if parsed.target != str(TargetId.parse(target)):
        yield f"its code is for {parsed.target}"
    if not parsed.text:
        yield "it has no machine code"
    if parsed.undefined:  # clang turns an unknown intrinsic into a call, and lld allows it
        yield f"it uses {', '.join(parsed.undefined)}, which it does not define"
    kernel = parsed.kernel(launch.symbol)
    if kernel.wave_size != launch.wave_size:
        yield f"its wave size is {kernel.wave_size}, and the launch has {launch.wave_size}"
    if not 0 < launch.threads <= kernel.max_workgroup_size:
        yield f"it allows {kernel.max_workgroup_size} threads, and the launch has {launch.threads}"


def _signature_problems(code: bytes, launch: Launch, signature: Iterable[tuple[str, str]]) -> Iterator[str]:
    try:
        found = _shim.count_hidden_arguments(
            code, launch.symbol, tuple((name, kind) for name, kind in signature)
        )
    except UsageError:
        return  # a type that only Triton's launcher can lay out; the loader refuses such a kernel
    if launch.scratch and not found:
        yield "it needs global scratch, and takes no pointer for it"
