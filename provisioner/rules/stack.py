"""The versions that have to agree, and what a project's sources ask of them."""

import re
from dataclasses import dataclass
from typing import Literal

from provisioner.rules.versions import Span, Version, dotted

PLATFORMS = ("linux-64", "linux-aarch64", "win-64")

TorchOrigin = Literal["conda-forge", "pytorch", "wheel"]
Subject = Literal["cuda", "torch", "python", "gcc", "package"]

COMPANIONS = ("torchaudio", "torchvision")
"""Compiled against one build of torch, so they have to come from where torch does, and never from pip."""

_TORCH = r"torch|pytorch|torchvision|torchaudio|triton|pytorch-triton|python|pip|setuptools|wheel|ninja|cuda-toolkit"
_CUDA_LIBRARIES = "cublas|cudnn|cufft|cufile|curand|cusolver|cusparse|cusparselt|nccl|nvjitlink|nvtx|nvshmem|nvvm"
_STACK_PACKAGES = {
    "pypi": re.compile(rf"{_TORCH}|nvidia-(?:{_CUDA_LIBRARIES}|cuda-[a-z-]+?)(?:-cu[0-9]+)?|nvidia-pyindex"),
    "conda": re.compile(
        rf"{_TORCH}|pytorch-(?:cpu|gpu|cuda|mutex)|libtorch|torchtriton|cpuonly|python_abi|ccache"
        rf"|cuda|cuda[0-9]+|cuda-(?!python).*|cudatoolkit.*|nvcc.*|nsight-.*|gds-tools"
        rf"|(?:lib)?(?:{_CUDA_LIBRARIES}|npp|nvjpeg|nvfatbin)(?:-dev|-static)?"
        r"|(?:gcc|gxx|binutils|sysroot|kernel-headers|ld)(?:_.*)?|(?:c-|cxx-)compiler|compilers|lib(?:gcc|stdcxx|gomp).*"
        r"|vs20[0-9]{2}.*|vc|vc14.*|ucrt|_.*|mkl.*|blas|(?:intel|llvm)-openmp"
    ),
}


def is_stack_package(name: str, kind: str) -> bool:
    """Tell whether provision chooses a package itself. `kind` is "pypi" or "conda"."""
    return bool(_STACK_PACKAGES[kind].fullmatch(name))


@dataclass(frozen=True, kw_only=True)
class Gpu:
    capability: Version
    name: str = ""
    suffix: str = ""
    """What the user wrote after the capability, in torch's spelling: "a", "+PTX" or "a+PTX"."""

    @property
    def entry(self) -> str:
        """Such as 8.6 or 9.0a."""
        return dotted(self.capability) + self.suffix

    def __str__(self) -> str:
        return self.name or f"compute capability {self.entry}"


@dataclass(frozen=True, kw_only=True)
class NvccLimits:
    """What an installed nvcc says of itself. It outranks the tables."""

    gcc_max: Version = ()
    msvc: Span | None = None
    architectures: tuple[Version, ...] = ()
    any_compiler: bool = False
    """Whether it is given -allow-unsupported-compiler, which lifts its own upper limits and no others."""


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Any part may be unknown, which is the empty value; no rule judges what is unknown."""

    platform: str = ""
    cuda: Version = ()
    """nvcc's version."""
    nvcc_limits: NvccLimits = NvccLimits()
    torch: Version = ()
    torch_cuda: Version = ()
    torch_cpu_only: bool = False
    torch_origin: TorchOrigin | None = None
    torch_architectures: tuple[Version, ...] = ()
    """What torch's own kernels were built for, where it has been asked."""
    arm_variant: str = ""
    """Of conda-forge's CUDA packages on ARM: "tegra" for Jetson, or "sbsa" for servers, which is the default."""
    gcc: Version = ()
    msvc: Version = ()
    """The toolset, such as 14.39."""
    glibc: Version = ()
    """Of the headers that the compiler reads: the sysroot's, with conda's gcc."""
    cudnn: Version = ()
    python: Version = ()
    setuptools: Version = ()
    mkl: Version = ()
    gpus: tuple[Gpu, ...] = ()
    driver: Version = ()
    driver_cuda: Version = ()
    """The newest CUDA that the driver reports."""

    @property
    def windows(self) -> bool:
        return self.platform.startswith("win")


@dataclass(frozen=True, kw_only=True)
class Need:
    """A limit on one version, or one more package."""

    subject: Subject
    allowed: Span = Span()
    package: str = ""
    """A conda-forge package's name, and after a space any limits, where the subject is "package"."""
    linux_only: bool = False
    windows_only: bool = False
    why: str
    path: str
    """Relative to the project, with forward slashes."""
    line: int
    declared: bool = False
    """The project's metadata names this version. Nothing shows that another one fails."""
    liftable: bool = False
    """`provision port` has an edit for every place that sets this limit."""

    @property
    def name(self) -> str:
        return self.package.partition(" ")[0]

    def applies_to(self, platform: str) -> bool:
        return not (self.linux_only if platform.startswith("win") else self.windows_only)

    def __str__(self) -> str:
        what = self.name or f"{'CUDA' if self.subject == 'cuda' else self.subject} {self.allowed}"
        place = f"{self.path}:{self.line}" if self.line else self.path.rstrip("/")
        return f"{place} {'declares' if self.declared else 'needs'} {what}: {self.why}"
