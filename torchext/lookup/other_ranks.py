"""What a build knows of the sizes that other ranks have met. A node knows nothing."""

from typing import ClassVar

from torchext.keys.sizes import Hint, Signature


class OtherRanks:
    current: ClassVar["OtherRanks"]

    def hints_for(self, signature: Signature) -> list[Hint]:
        return []

    def keep(self, signature: Signature) -> list[Signature]:
        """Those whose hints the pack needs, now that this graph is in it."""
        return []

    def tell_of_widening(self) -> None:
        pass


OtherRanks.current = OtherRanks()
