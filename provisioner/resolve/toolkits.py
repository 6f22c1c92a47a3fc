"""Where nvcc comes from: conda-forge (from CUDA 12.0), a label of NVIDIA's channel, or the machine."""

import re
from dataclasses import dataclass
from typing import Protocol

from provisioner.resolve.catalog import CONDA_FORGE, Catalog
from provisioner.resolve.specs import Spec, series
from provisioner.rules.cuda import release
from provisioner.rules.versions import Version, dotted, version

HEADERS = (
    "cuda-cudart-dev",
    "cuda-cccl",
    "libcublas-dev",
    "libcusparse-dev",
    "libcusolver-dev",
    "libcurand-dev",
    "cuda-nvrtc-dev",
)
MORE_HEADERS = ("libcufft-dev", "cuda-nvtx-dev", "cuda-profiler-api", "cuda-nvml-dev", "cuda-cuobjdump")
IN_TOOLKIT = (*HEADERS, *MORE_HEADERS, "libnpp-dev", "libnvjpeg-dev")
"""What NVIDIA's installer brings."""
_LAST_PATCH = 3


class ToolkitSource(Protocol):
    @property
    def name(self) -> str:
        """One of request.SOURCES."""

    @property
    def channels(self) -> tuple[str, ...]:
        """Those that must come before all others."""

    def minors(self, platform: str) -> list[Version]:
        """Return the CUDA versions that it has a compiler for."""

    def pins(self, platform: str, cuda: Version, torch_cuda: Version) -> list[list[Spec]]:
        """Return ways to ask for the toolkit, the best first."""

    def conveniences(self, platform: str) -> list[Spec]:
        """Return packages to add where they fit."""


@dataclass(frozen=True)
class CondaForge:
    catalog: Catalog
    name = "conda-forge"
    channels = ()

    def minors(self, platform: str) -> list[Version]:
        return sorted(
            {package.numbers[:2] for package in self.catalog.packages(CONDA_FORGE, platform, nvcc_name(platform))}
        )

    def pins(self, platform: str, cuda: Version, torch_cuda: Version) -> list[list[Spec]]:
        # Every CUDA package here depends on cuda-version, so that one pin holds them all to the minor.
        return [[series("cuda-version", cuda), series(nvcc_name(platform), cuda), *map(Spec, HEADERS)]]

    def conveniences(self, platform: str) -> list[Spec]:
        return [Spec(name) for name in MORE_HEADERS]


def nvcc_name(platform: str) -> str:
    """Return nvcc's package. On Windows, plain cuda-nvcc would also activate a toolset of its own choice."""
    return "cuda-nvcc_win-64" if platform == "win-64" else "cuda-nvcc"


def cuda_version_pin(catalog: Catalog, platform: str, cuda: Version) -> list[Spec]:
    """Return the pin that holds conda-forge's CUDA libraries to a minor when nvcc comes from elsewhere."""
    for name in ("cuda-version", "cudatoolkit"):
        if any(package.numbers[:2] == cuda for package in catalog.packages(CONDA_FORGE, platform, name)):
            return [series(name, cuda)]
    return []


@dataclass(frozen=True)
class NvidiaLabel:
    catalog: Catalog
    label: str
    name = "nvidia"

    @property
    def channels(self) -> tuple[str, ...]:
        return (self.label,)

    def minors(self, platform: str) -> list[Version]:
        return [label_version(self.label)[:2]] if self._pin(platform, "cuda-nvcc") else []

    def pins(self, platform: str, cuda: Version, torch_cuda: Version) -> list[list[Spec]]:
        # NVIDIA's packages depend on one another with >=, and a name that the label lacks would come from
        # conda-forge at any version. So each is pinned to the label's own build, or left out.
        nvcc = self._pin(platform, nvcc_name(platform)) or self._pin(platform, "cuda-nvcc")
        parts = [pin for name in (*HEADERS, "cuda-driver-dev") for pin in self._pin(platform, name)]
        return self.runtime_variants(platform, cuda, [*nvcc, *parts])

    def runtime_variants(self, platform: str, cuda: Version, pins: list[Spec]) -> list[list[Spec]]:
        pins = [*pins, *cuda_version_pin(self.catalog, platform, cuda)]
        # pytorch-cuda 12.1 requires the libraries of label 12.1.0 and the libnvjitlink of 12.1.1.
        patched = [[*pins, Spec("libnvjitlink", "12.1.*", channel=CONDA_FORGE)]] if cuda == (12, 1) else []
        return [pins, *patched]

    def conveniences(self, platform: str) -> list[Spec]:
        return [pin for name in (*MORE_HEADERS, "cuda-nvtx") for pin in self._pin(platform, name)]

    def _pin(self, platform: str, name: str) -> list[Spec]:
        newest = max(
            self.catalog.packages(self.label, platform, name), key=lambda package: package.numbers, default=None
        )
        return [Spec(name, f"=={newest.version}")] if newest else []


def labels_for(cuda: Version) -> list[str]:
    """Return the labels that may hold a CUDA version, the likeliest first. The channel has no list of them."""
    if len(cuda) > 2 and cuda[2] <= _LAST_PATCH:
        return [_label(cuda)]
    known = version((release(cuda[:2]) or {}).get("label", ""))
    return [_label((*cuda[:2], patch)) for patch in range(known[2] if known else _LAST_PATCH, -1, -1)]


def label_version(channel: str) -> Version:
    """Return the CUDA version of a label, or () for any other channel."""
    match = re.search(r"(?:^|/)nvidia/label/cuda-([0-9.]+)$", channel)
    return version(match[1]) if match else ()


def _label(cuda: Version) -> str:
    return f"nvidia/label/cuda-{dotted(cuda)}"


@dataclass(frozen=True)
class SystemToolkit:
    catalog: Catalog
    versions: tuple[Version, ...]
    runtime: NvidiaLabel | None = None
    """Where the `pytorch` channel's torch gets its CUDA libraries."""
    name = "system"

    @property
    def channels(self) -> tuple[str, ...]:
        return self.runtime.channels if self.runtime else ()

    def minors(self, platform: str) -> list[Version]:
        return list(self.versions)

    def pins(self, platform: str, cuda: Version, torch_cuda: Version) -> list[list[Spec]]:
        if self.runtime:
            return self.runtime.runtime_variants(platform, cuda, [])
        same = cuda_version_pin(self.catalog, platform, cuda)
        older = [Spec("cuda-version", f">={dotted(min(torch_cuda, cuda))},<={dotted(cuda)}")]
        return [same, older] if same else [older]

    def conveniences(self, platform: str) -> list[Spec]:
        return []
