"""What Python raises when Triton has moved something, as an error of ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchext.patching import MissingHookPoint

# A module, an attribute or a parameter that is gone.
MOVED = (ImportError, AttributeError, TypeError)


@contextmanager
def probing() -> Iterator[None]:
    try:
        yield
    except MOVED as error:
        hint = "use a Triton release that this torchext supports"
        raise MissingHookPoint(f"{type(error).__name__}: {error}", hint=hint) from error
