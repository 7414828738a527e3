"""How hard a slice presses on the register file, for choosing between two code generators' slices."""

from dataclasses import dataclass, replace

from torchext.bundle import CodeObject, Slice


@dataclass(frozen=True)
class Pressure:
    spilt: int  # vector registers; scalar ones spill into those, and cost no memory traffic
    waves: int  # that one SIMD can hold
    limited_by_registers: bool

    @classmethod
    def of(cls, built: Slice) -> "Pressure":
        code = CodeObject.parse(built.code)
        kernel = code.kernel(built.launch.symbol)
        unburdened = replace(code, kernels=(replace(kernel, vgprs=1, sgprs=1),))
        waves = code.occupancy(built.launch) or 0
        return cls(kernel.vgpr_spills, waves, waves < (unburdened.occupancy(built.launch) or 0))

    def shortfall(self, other: "Pressure") -> str | None:
        """How this is worse than `other`, if it is. A spill outweighs a wave."""
        if self.spilt > other.spilt:
            return f"spills {self.spilt} registers, against {other.spilt}"
        if self.spilt == other.spilt and self.waves < other.waves:
            return f"fits {self.waves} waves a SIMD, against {other.waves}"
        return None
