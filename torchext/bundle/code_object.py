"""What an AMDGPU code object says about itself. The shim checks the ELF; this reads its metadata."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from torchext.bundle import _shim
from torchext.bundle.slices import Launch
from torchext.errors import BundleError
from torchext.targets import TARGETS

# The low byte of the ELF's flags, which is what HIP goes by. Other processors are named by their metadata.
_PROCESSORS = {
    0x30: "gfx908",
    0x3F: "gfx90a",
    0x4C: "gfx942",
    0x4F: "gfx950",
    0x41: "gfx1100",
    0x46: "gfx1101",
    0x43: "gfx1150",
    0x4A: "gfx1151",
    0x48: "gfx1200",
    0x4E: "gfx1201",
    0x49: "gfx1250",
}
# Where each setting's two bits lie in the flags. They read: unsupported, either, off, on.
_SETTINGS = {"sramecc": 10, "xnack": 8}


def processor_of(flags: int) -> str:
    return _PROCESSORS.get(flags & 0xFF, f"processor {flags & 0xFF:#x}")


@dataclass(frozen=True)
class Parameter:
    offset: int
    size: int
    kind: str  # "global_buffer", "by_value", ...


@dataclass(frozen=True)
class KernelInfo:
    symbol: str
    vgprs: int  # with the accumulation registers; HIP reports this as the kernel's registers
    agprs: int
    sgprs: int
    vgpr_spills: int
    sgpr_spills: int
    static_lds: int
    private_bytes: int  # for each thread; Triton reports a quarter of this as `n_spills`
    wave_size: int
    max_workgroup_size: int
    parameters: tuple[Parameter, ...]  # those that a launch supplies, not those that HIP fills in


@dataclass(frozen=True)
class CodeObject:
    target: str  # with the settings that the code requires, if any
    version: int
    producer: str
    kernels: tuple[KernelInfo, ...]
    undefined: tuple[str, ...]  # the first few symbols that it uses and does not define
    text: bytes = field(repr=False)

    @classmethod
    def parse(cls, code: bytes) -> "CodeObject":
        import msgpack  # a kernel hit never gets here

        flags, abi_version, text, comment, packed, undefined = _shim.read_code_object(bytes(code))
        try:
            metadata = msgpack.unpackb(packed)
            kernels = tuple(map(_kernel_info, metadata["amdhsa.kernels"]))
            target = _target(flags, metadata.get("amdhsa.target", ""))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BundleError("the code object's metadata is damaged", evidence=[repr(error)[:200]]) from None
        compiler = re.search(rb"clang version ([\w.]+)", comment)
        producer = f"clang {compiler[1].decode()}" if compiler else ""
        return cls(target, abi_version + 2, producer, kernels, undefined, text)

    def kernel(self, symbol: str) -> KernelInfo:
        for kernel in self.kernels:
            if kernel.symbol == symbol:
                return kernel
        present = ", ".join(kernel.symbol for kernel in self.kernels) or "none"
        raise BundleError(f"the code object has no kernel named {symbol}", evidence=[f"it has {present}"])

    def occupancy(self, launch: Launch) -> int | None:
        """The waves a SIMD that registers and LDS allow: 0 if the kernel does not fit, None if not known."""
        processor = self.target.partition(":")[0]
        if processor not in TARGETS:
            return None
        kernel, target = self.kernel(launch.symbol), TARGETS[processor]
        # A SIMD hands out its vector registers in 64 blocks, which are half as deep for waves twice as wide.
        block = target.vgprs * target.wave_size / kernel.wave_size / 64
        limits = [target.waves, 64 // math.ceil(max(kernel.vgprs, 1) / block)]
        if target.wave_size == 64:  # from gfx10 on, every wave has its own scalar registers
            limits.append(800 // max(kernel.sgprs, 1))
        if lds := kernel.static_lds + launch.lds:
            # Four SIMDs share the LDS of one compute unit, or on RDNA that of a pair.
            workgroups = (target.lds * (1 if target.instinct else 2)) // lds if lds <= target.lds else 0
            limits.append(math.ceil(workgroups * launch.warps / 4))
        return min(limits)


def _target(flags: int, triple: str) -> str:
    named = re.search(r"gfx[^:]+", triple)
    processor = _PROCESSORS.get(flags & 0xFF) or (named[0] if named else f"processor {flags & 0xFF:#x}")
    states = ((name, flags >> shift & 3) for name, shift in _SETTINGS.items())
    return processor + "".join(f":{name}{'-+'[state - 2]}" for name, state in states if state >= 2)


def _number(fields: dict[str, Any], key: str, least: int = 0) -> int:
    value = fields.get(key, 0)
    if type(value) is not int or value < least:
        raise ValueError(f"{key} is {value!r}")
    return value


def _kernel_info(fields: dict[str, Any]) -> KernelInfo:
    return KernelInfo(
        symbol=str(fields[".name"]),
        vgprs=_number(fields, ".vgpr_count"),
        agprs=_number(fields, ".agpr_count"),
        sgprs=_number(fields, ".sgpr_count"),
        vgpr_spills=_number(fields, ".vgpr_spill_count"),
        sgpr_spills=_number(fields, ".sgpr_spill_count"),
        static_lds=_number(fields, ".group_segment_fixed_size"),
        private_bytes=_number(fields, ".private_segment_fixed_size"),
        wave_size=_number(fields, ".wavefront_size", least=1),
        max_workgroup_size=_number(fields, ".max_flat_workgroup_size"),
        parameters=tuple(
            Parameter(_number(item, ".offset"), _number(item, ".size"), item[".value_kind"])
            for item in fields.get(".args", ())
            if not item[".value_kind"].startswith("hidden_")
        ),
    )
