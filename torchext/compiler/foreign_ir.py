"""Reads an LLVM IR file that came without a recipe, and decides which targets it can be trusted on."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchext import files
from torchext.bundle import Launch, Signature
from torchext.compiler.llvm_ir import LlvmIr
from torchext.compiler.respell import attributes_of
from torchext.errors import BuildError, UsageError
from torchext.targets import target_like

_MAX_IR_MIB, _MAX_JSON_MIB = 64, 1
_KERNEL = re.compile(r'^define [^@\n]*amdgpu_kernel void @"?([\w.$]+)"?\((.*)\)([^)\n]*)\{', re.MULTILINE)
_PROCESSOR = re.compile(r"gfx[0-9a-f]{3,4}\b")  # Triton 2 lists it between the triple and the features
_METADATA = {"shared": int, "global_scratch_size": int, "global_scratch_align": int, "enable_fp_fusion": bool}
_SCALARS = {"half": "fp16", "bfloat": "bf16", "float": "fp32", "double": "fp64"}
# What shows that IR was lowered for one wave size. 0x27000 and 0x31027000 are buffer descriptors' flags.
_WAVE_EVIDENCE = {
    64: r"\+wavefrontsize64|llvm\.amdgcn\.(?:ballot\.i64|s?mfma)|update\.dpp.*i32 32[23],|rsrc.*i32 159744\)",
    32: r"\+wavefrontsize32|llvm\.amdgcn\.(?:ballot\.i32|s?wmma|permlanex16)|rsrc.*i32 822243328\)",
}
_USES_WAVES = re.compile(
    r"llvm\.amdgcn\.(?:ballot|ds\.b?permute|ds\.swizzle|mbcnt|mov\.dpp|permlane|read(?:first)?lane|update\.dpp"
    r"|wave\.|writelane|make\.buffer\.rsrc|s\.waitcnt)[\w.]*"
)
# These exist on several targets and mean FNUZ on gfx942 but OCP elsewhere.
_FP8 = re.compile(r"llvm\.amdgcn\.[\w.]*\.(?:fp8|bf8)\b[\w.]*")


@dataclass(frozen=True)
class ForeignIr:
    text: str
    symbol: str
    signature: Signature
    threads: int
    origin: str | None  # the target that it was lowered for, if that is known
    wave_size: int | None
    lds: int | None  # None if it uses dynamic LDS of an unknown size
    metadata: dict[str, Any]  # from the JSON file that Triton keeps beside its IR, if there is one

    @classmethod
    def read(cls, path: Path, *, wave_size: int | None = None, lds: int | None = None) -> "ForeignIr":
        # Triton 2 gave AMD kernels NVIDIA's mark too, for which LLVM now changes the calling convention.
        text = re.sub(r"^!nvvm\.annotations = .*\n", "", _read_text(path), flags=re.MULTILINE)
        kernels = _KERNEL.findall(text)
        if len(kernels) != 1:
            raise UsageError(
                f"{path} defines {len(kernels)} amdgpu_kernel functions, and a fat kernel holds one"
            )
        symbol, parameters, trailer = kernels[0]
        attributes = attributes_of(trailer, text)
        threads = re.search(r'"amdgpu-flat-work-group-size"="\d+, ?(\d+)"', attributes)
        metadata = _triton_metadata(path, symbol)
        origin = _origin(text, attributes) or next(iter(_PROCESSOR.findall(str(metadata.get("arch")))), None)
        shown = target_like(origin).wave_size if origin else _evident_wave_size(text)
        if wave_size not in (None, *([shown] if shown else [32, 64])):
            raise UsageError(f"a wave size of {wave_size} was given, and {path} needs {shown or '32 or 64'}")
        if lds is None:
            dynamic = re.search(r"^@\S+ = external .*addrspace\(3\) global \[0 x", text, re.MULTILINE)
            lds = metadata.get("shared") if dynamic else 0
        elif lds < 0:
            raise UsageError(f"{lds} is not a number of bytes of LDS")
        signature = _signature(
            parameters, from_triton='producer: "triton"' in text or "LLVMDialectModule" in text
        )
        # Without the attribute, LLVM builds for up to 1024 threads. 256 suits every target.
        return cls(
            text,
            symbol,
            signature,
            int(threads[1]) if threads else 256,
            origin,
            wave_size or shown,
            lds,
            metadata,
        )

    def for_targets(self, targets: tuple[str, ...]) -> list[LlvmIr]:
        """BuildError if this IR would be wrong on one. An intrinsic that one lacks is left to LLVM."""
        for target in targets:
            if misfit := self._misfit(target, targets):
                raise BuildError(
                    f"{self.symbol} does not fit {target}",
                    evidence=[misfit],
                    hint="build from the kernel's Python, which is lowered again for each target",
                )
        if self.lds is None:
            warnings.warn(
                f"{self.symbol} uses dynamic LDS of an unknown size, so it gets all of it", stacklevel=2
            )
        return [self._retargeted(target) for target in targets]

    def _misfit(self, target: str, targets: tuple[str, ...]) -> str | None:
        wave_size, lds = target_like(target).wave_size, target_like(target).lds
        if self.wave_size not in (None, wave_size):
            return f"it was lowered for a wave size of {self.wave_size}, and {target} has {wave_size}"
        if self.wave_size is None and (use := _USES_WAVES.search(self.text)):
            return f"it uses {use[0]} and does not show what it was lowered for: give the wave size"
        if self.threads % wave_size:
            return f"its {self.threads} threads are not whole waves of {wave_size}"
        if (self.lds or 0) > lds:
            return f"it needs {self.lds} bytes of LDS, and {target} has {lds}"
        if (use := _FP8.search(self.text)) and len(
            {each == "gfx942" for each in (self.origin or target, *targets)}
        ) > 1:
            return f"it uses {use[0]}, whose fp8 formats on gfx942 differ from those of other targets"
        return None

    def _retargeted(self, target: str) -> LlvmIr:
        text, facts = self.text, target_like(target)
        if target != self.origin:
            text = re.sub(r' "target-(?:cpu|features)"="[^"]*"', "", text)
            text = re.sub(
                r'^target triple = "amdgpu[^-]*-', 'target triple = "amdgcn-', text, flags=re.MULTILINE
            )
            if target.startswith("gfx12"):  # Y and Z share a register there, and must be told apart
                text = re.sub(r' "amdgpu-no-workgroup-id-[xyz]"', "", text)
        launch = Launch(
            self.symbol,
            warps=self.threads // facts.wave_size,
            wave_size=facts.wave_size,
            lds=facts.lds if self.lds is None else self.lds,
            scratch=self.metadata.get("global_scratch_size") or 0,
            scratch_align=self.metadata.get("global_scratch_align") or 1,
        )
        # Contraction changes results, so it is on only where Triton's metadata says that it was.
        return LlvmIr(
            text,
            target,
            launch,
            self.signature,
            {"enable_fp_fusion": bool(self.metadata.get("enable_fp_fusion"))},
        )


def _read(path: Path, mebibytes: int) -> bytes:
    descriptor, status = files.open_for_reading(path)
    with open(descriptor, "rb") as file:
        if status.st_size > mebibytes << 20:
            raise OSError(f"it has {status.st_size:,} bytes, and the limit is {mebibytes} MiB")
        return file.read(status.st_size)


def _read_text(path: Path) -> str:
    try:
        data = _read(path, _MAX_IR_MIB)
        if data.startswith(b"BC\xc0\xde"):
            raise UsageError(f"{path} is LLVM bitcode", hint=f"llvm-dis {path}")
        text = data.decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"cannot read {path} as LLVM IR", hint="save it as UTF-8 text") from None
    except OSError as error:
        raise UsageError(f"cannot read {path} as LLVM IR", evidence=[str(error)]) from None
    return "".join(f"{line.strip()}\n" for line in re.split(r"\r\n|\r|\n", text))


def _triton_metadata(path: Path, symbol: str) -> dict[str, Any]:
    """A file that names no kernel, or another, is not about this one."""
    path = path.with_suffix(".json")
    try:
        document = json.loads(_read(path, _MAX_JSON_MIB))
    except FileNotFoundError:
        return {}
    except (OSError, RecursionError, ValueError) as error:
        warnings.warn(f"{path} cannot be read, and is not used: {error}", stacklevel=2)
        return {}
    if not isinstance(document, dict) or document.get("name") != symbol:
        return {}
    for name, kind in _METADATA.items():
        value: Any = document.get(name)
        if value is not None and not (type(value) is kind and value in range(1 << 32)):
            raise UsageError(
                f"{name} is {json.dumps(value):.80} in {path}",
                hint="give " + ("true or false" if kind is bool else "a whole number of bytes"),
            )
    return document


def _origin(text: str, attributes: str) -> str | None:
    if cpu := re.search(r'"target-cpu"="(gfx\w+)"', attributes):
        return cpu[1]
    triple = re.search(r'^target triple = "amdgpu(\d+)\.(\w+)-', text, re.MULTILINE)
    return f"gfx{triple[1]}{triple[2]}" if triple else None


def _evident_wave_size(text: str) -> int | None:
    return next((size for size, evidence in _WAVE_EVIDENCE.items() if re.search(evidence, text)), None)


def _signature(parameters: str, from_triton: bool) -> Signature:
    flat = re.sub(r"\([^()]*\)", "", parameters)
    kinds = [parameter.split()[0] for parameter in flat.split(",") if parameter.strip()]
    if from_triton and kinds[-2:] == ["ptr", "ptr"]:
        del kinds[-2:]  # its two scratch pointers, which the loader supplies
    return tuple(
        (f"arg{index}", "*void" if kind == "ptr" else _SCALARS.get(kind, kind))
        for index, kind in enumerate(kinds)
    )
