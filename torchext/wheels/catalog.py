"""What is known about each package's releases, and about which torch can load which wheel."""

from dataclasses import dataclass

from packaging.utils import canonicalize_name

from torchext.errors import UsageError, did_you_mean

# A wheel loads on the torch minor that it was built for. Unsloth measured that these load another's too,
# on CUDA. 2.13 and 2.14 each broke the ABI again, and nothing is known of later versions or of ROCm.
CUDA_ABI_WINDOWS = {"2.11": "2.10", "2.12": "2.10"}


@dataclass(frozen=True)
class Release:
    version: str
    tag: str
    torch: tuple[str, ...] = ()  # the minors that it is known to have wheels for


@dataclass(frozen=True)
class Package:
    name: str
    repository: str
    releases: tuple[Release, ...]  # newest first
    extension: str  # the compiled module
    rocm_label: str  # what stands for "cu" in the name of a ROCm wheel
    needs: tuple[str, ...]  # modules that it imports; none of them depends on torch
    force_build: str
    archs_variable: str
    archs_separator: str
    targets: tuple[str, ...] | None = None  # those that its source accepts, if it has a list

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")


_RECENT = ("2.6", "2.7", "2.8", "2.9", "2.10")
PACKAGES = {
    package.name: package
    for package in (
        Package(
            "flash-attn",
            "Dao-AILab/flash-attention",
            (
                Release("2.8.3", "v2.8.3", ("2.4", "2.5", "2.6", "2.7", "2.8", "2.9")),
                Release("2.8.1", "v2.8.1", ("2.10",)),
            ),
            extension="flash_attn_2_cuda",
            rocm_label="rocm",
            needs=("einops",),
            force_build="FLASH_ATTENTION_FORCE_BUILD",
            archs_variable="GPU_ARCHS",
            archs_separator=";",
            targets=("gfx90a", "gfx942", "gfx950"),
        ),
        Package(
            "causal-conv1d",
            "Dao-AILab/causal-conv1d",
            (Release("1.6.1", "v1.6.1.post4", _RECENT),),
            extension="causal_conv1d_cuda",
            rocm_label="hip",
            needs=(),
            force_build="CAUSAL_CONV1D_FORCE_BUILD",
            archs_variable="HIP_ARCHITECTURES",
            archs_separator=",",  # the value is pasted after --offload-arch=
        ),
        Package(
            "mamba-ssm",
            "state-spaces/mamba",
            (Release("2.3.1", "v2.3.1", _RECENT),),
            extension="selective_scan_cuda",
            rocm_label="hip",
            needs=("einops", "packaging", "transformers"),
            force_build="MAMBA_FORCE_BUILD",
            archs_variable="HIP_ARCHITECTURES",
            archs_separator=",",
        ),
    )
}


def find_package(name: str) -> Package:
    wanted = canonicalize_name(name.strip())
    if wanted not in PACKAGES:
        raise UsageError(
            f"unknown package {name!r}",
            evidence=[f"packages: {', '.join(PACKAGES)}"],
            hint=did_you_mean(wanted, PACKAGES),
        )
    return PACKAGES[wanted]
