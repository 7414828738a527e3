"""Which code generator turns LLVM IR into machine code, and which writer fuses the results."""

from dataclasses import dataclass

from torchext import settings
from torchext.bundle import Bundle, Slice
from torchext.compiler.toolchain import Toolchain, find_clangs, find_toolchain
from torchext.errors import BuildError, BundleError, UnsupportedError
from torchext.targets.installed import triton_version


@dataclass(frozen=True)
class Codegen:
    name: str  # as it was asked for: auto, clang or triton
    toolchain: Toolchain | None  # None for the embedded pair: Triton's LLVM and our own writer

    @property
    def producer(self) -> str:
        return self.toolchain.producer if self.toolchain else embedded_producer()

    def accepts(self, cached: Slice) -> bool:
        """A build that names its generator rebuilds the other one's slices."""
        return self.name in ("auto", cached.producer.partition(" ")[0])

    def fuse(self, bundle: Bundle) -> bytes:
        if self.toolchain and bundle.slices:
            try:
                return self.toolchain.fuse(bundle)
            except OSError:
                pass  # no room for its temporary files; our own writer needs none
            except (BuildError, BundleError):
                # A bundler garbles the name of a processor that is newer than itself.
                if all(map(self.toolchain.knows, bundle.targets)):
                    raise
        return bundle.to_bytes()


def fuse_here(bundle: Bundle) -> bytes:
    """For work that compiles nothing: by this machine's bundler, if it has one and may use it."""
    embedded = (settings.text(settings.CODEGEN) or "").lower() == "triton"
    return Codegen("auto", None if embedded else find_toolchain()).fuse(bundle)


def embedded_producer() -> str:
    return f"triton {triton_version()}"


def choose_codegen(name: str | None = None) -> Codegen:
    name = settings.codegen(name)
    toolchain = None if name == "triton" else find_toolchain()
    if toolchain is None and (name == "clang" or (name == "auto" and settings.text(settings.CLANG))):
        raise UnsupportedError(
            "no working clang was found",
            evidence=[f"{candidate.clang}: {candidate.reason}" for candidate in find_clangs()],
            hint=f"install clang and its bundler, name one in {settings.CLANG}, or use --codegen triton",
        )
    return Codegen(name, toolchain)
