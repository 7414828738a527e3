"""Which GPUs a module has code for, by the ELF headers of the code objects within it."""

import re

from torchext.bundle.code_object import processor_of

_HEADER = re.compile(rb"\x7fELF\x02\x01\x01\x40.{10}\xe0\x00.{28}(.)", re.DOTALL)  # for HSA, on an AMDGPU
_IN_MLIR = re.compile(rb"\\7FELF.{0,160}", re.DOTALL)  # as FlyDSL keeps them
_COMPRESSED = re.compile(rb"CCOB[\x01-\x09]\x00[\x00-\x01]\x00")


def processors_in(data: bytes) -> set[str]:
    unescaped = (
        re.sub(rb"\\([0-9A-F]{2}|\\)", lambda each: bytes.fromhex(each[1].decode().replace("\\", "5C")), text)
        for text in _IN_MLIR.findall(data)
    )
    return {processor_of(flags[0]) for part in (data, *unescaped) for flags in _HEADER.findall(part)}


def misfit(data: bytes, target: str) -> str | None:
    """Why a GPU of `target` must not load it. One with no device code suits any."""
    if target in (found := processors_in(data)):
        return None
    if found:
        return f"its device code is for {', '.join(sorted(found))}, not {target}"
    return (
        "its device code is compressed, so its target cannot be checked" if _COMPRESSED.search(data) else None
    )
