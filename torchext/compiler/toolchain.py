"""Finding clang and clang-offload-bundler, proving that they work, and running them."""

import functools
import glob
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchext import settings
from torchext.bundle import Bundle, Launch, Slice
from torchext.compiler.respell import TRIPLE
from torchext.errors import BuildError, TorchextError
from torchext.processes import run_tool

_SECONDS_TO_PROBE = 60
_PROBE = (
    f'target triple = "{TRIPLE}"\ndefine amdgpu_kernel void @probe(ptr addrspace(1) %p) {{\n  ret void\n}}\n'
)


@dataclass(frozen=True)
class Toolchain:
    clang: str
    bundler: str
    version: str

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def producer(self) -> str:
        return f"clang {self.version}"

    def compile(self, text: str, target: str, features: Sequence[str] = (), fuse_all: bool = False) -> bytes:
        """A relocatable object. Triton's IR is optimised already, so only the back end runs.

        `fuse_all` also fuses the multiplies and adds that the back end makes, which no flag in IR reaches.
        """
        command = [
            self.clang,
            *("--no-default-config", "-target", TRIPLE, f"-mcpu={target}", "-nogpulib", "-O3"),
            *("-mcode-object-version=5", "-fverify-intermediate-code", "-fno-crash-diagnostics"),
            *("-fno-addrsig", "-fdebug-compilation-dir=.", "-mllvm", "-trap-unreachable", "-w"),
            *("-Xclang", "-disable-llvm-passes", "-c", "-o", "-"),
            *(flag for feature in features for flag in ("-Xclang", "-target-feature", "-Xclang", feature)),
        ]
        if not fuse_all:
            return run_tool([*command, "-x", "ir", "-"], text.encode(), self.producer)
        # clang takes -ffp-contract only for source code, so the IR is linked into an empty C file.
        bitcode = run_tool([*command, "-emit-llvm", "-x", "ir", "-"], text.encode(), self.producer)
        linked = ("-Xclang", "-mlink-bitcode-file", "-Xclang", "/dev/stdin", "-x", "c", os.devnull)
        return run_tool([*command, "-ffp-contract=fast", *linked], bitcode, self.producer)

    def knows(self, target: str) -> bool:
        try:
            return bool(self.compile(_PROBE, target))
        except BuildError:
            return False

    def fuse(self, bundle: Bundle) -> bytes:
        entries = bundle.entries()
        with tempfile.TemporaryDirectory(prefix="torchext-") as directory:
            inputs = [Path(directory, str(index)) for index in range(len(entries))]
            for path, (_, data) in zip(inputs, entries, strict=True):
                path.write_bytes(data)
            command = [
                *(self.bundler, "--type=o", "--bundle-align=4096", "--output=-"),
                f"--targets={','.join(name for name, _ in entries)}",
                *(f"--input={path}" for path in inputs),
            ]
            fused = run_tool(command, b"", "clang-offload-bundler")
        # The bundler has been known to drop an entry and report success.
        if Bundle.from_bytes(fused).entries() != entries:
            raise BuildError(f"{self.bundler} did not keep every slice of {bundle.name}")
        return fused


@dataclass(frozen=True)
class Candidate:
    clang: str
    toolchain: Toolchain | None
    reason: str = ""  # why it was rejected


def find_toolchain() -> Toolchain | None:
    return next((found.toolchain for found in find_clangs() if found.toolchain), None)


def find_clangs() -> Iterator[Candidate]:
    """Each clang on this machine, best first, probed as its turn comes."""
    return map(_probe, _clangs())


def find_tool(name: str) -> str | None:
    """An LLVM tool such as llvm-objdump: ROCm's or the chosen clang's, or else the newest on PATH."""
    paired = (_beside(clang, name) for clang in _clangs())
    return next(filter(None, paired), None) or next(iter(_on_path(name)), None)


def _clangs() -> list[str]:
    if chosen := settings.text(settings.CLANG):
        chosen = os.path.expanduser(chosen)
        return [
            os.path.abspath(
                os.path.join(chosen, "clang") if os.path.isdir(chosen) else shutil.which(chosen) or chosen
            )
        ]
    roots = [*filter(None, map(settings.text, ("ROCM_HOME", "ROCM_PATH"))), "/opt/rocm", *_rocm_wheels()]
    rocm = [os.path.join(root, bin, "clang") for root in roots for bin in ("llvm/bin", "lib/llvm/bin")]
    distinct: dict[str, str] = {}
    for path in (*rocm, *_on_path("clang")):
        if os.access(path, os.X_OK):
            distinct.setdefault(os.path.realpath(path), path)
    return list(distinct.values())


def _on_path(name: str) -> list[str]:
    """With or without a version suffix. The newest comes first, since it is nearest to Triton's LLVM."""
    found = [
        path
        for directory in os.get_exec_path()
        for path in sorted(glob.glob(os.path.join(glob.escape(os.path.abspath(directory)), f"{name}*")))
        if re.fullmatch(rf"{name}(-\d+)?", os.path.basename(path))
    ]
    return sorted(found, key=_apparent_version, reverse=True)


def _rocm_wheels() -> list[str]:
    specs = map(importlib.util.find_spec, ("_rocm_sdk_devel", "_rocm_sdk_core"))
    return [location for spec in specs if spec for location in spec.submodule_search_locations or ()]


def _apparent_version(tool: str) -> int:
    return max(
        map(int, re.findall(r"llvm-(\d+)", os.path.realpath(tool)) + re.findall(r"-(\d+)$", tool)), default=0
    )


def _beside(clang: str, name: str) -> str | None:
    suffix = "".join(re.findall(r"-\d+$", clang))
    places = (Path(clang).with_name(name + suffix), Path(clang).resolve().with_name(name))
    return next((str(path) for path in places if os.access(path, os.X_OK)), None)


@functools.cache
def _probe(clang: str) -> Candidate:
    try:
        banner = run_tool([clang, "--version"], b"", "it", _SECONDS_TO_PROBE).decode(errors="replace")
        if not (version := re.search(r"clang version (\d+\.\d+\.\d+)", banner)):
            return Candidate(clang, None, "it does not say that it is clang")
        if not (bundler := _beside(clang, "clang-offload-bundler")):
            return Candidate(clang, None, "it has no clang-offload-bundler beside it")
        toolchain = Toolchain(clang, bundler, version[1])
        code = toolchain.compile(_PROBE, "gfx942")
        toolchain.fuse(
            Bundle("probe", (), (Slice("gfx942", code, Launch("probe", 1, 64, 0), toolchain.producer),))
        )
    except (TorchextError, OSError) as error:
        return Candidate(clang, None, str(error))
    return Candidate(clang, toolchain)
