"""How a patch group reports that it did not take effect."""

from torchext.errors import UnsupportedError


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise UnsupportedError(
            f"a self-check failed: {what} is {found!r}, not {wanted!r}",
            hint="use a torch and Triton release that this torchext supports",
        )
