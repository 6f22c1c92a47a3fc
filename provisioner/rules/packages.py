"""Rules over the packages of a solve or a lock."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from provisioner.findings import Finding, errors_first
from provisioner.rules.judge import judge
from provisioner.rules.stack import COMPANIONS, Stack, TorchOrigin
from provisioner.rules.versions import Version, dotted, undotted, version

# The parts of a toolkit whose version is the toolkit's. Libraries such as cuBLAS have their own numbers.
_COMPONENT = re.compile(r"cuda-(nvcc|cudart|cccl(?!-impl)|nvrtc|crt|nvvm|driver-dev|version)([-_].+)?")
_NVCC = re.compile(r"cuda-nvcc(-impl|_.+)?")
# From here on CCCL has its own numbers: CUDA 13.4 comes with CCCL 13.3.4.
_CCCL_APART = (13, 3)
_TORCH_HEADERS = ("cuda-cudart-dev", "libcublas-dev", "libcusparse-dev", "libcusolver-dev")
CXX11_ABI_WHEELS = (2, 7)
"""From this torch, PyPI's wheels have the C++11 ABI, which conda-forge's builds always have."""
CARRIED = {
    "libcublas-dev": "nvidia-cublas",
    "libcusparse-dev": "nvidia-cusparse",
    "libcusolver-dev": "nvidia-cusolver",
    "libcurand-dev": "nvidia-curand",
    "libcufft-dev": "nvidia-cufft",
    "cuda-nvrtc-dev": "nvidia-(cuda-)?nvrtc",
    "cuda-nvtx-dev": "nvidia-nvtx",
    "cudnn": "nvidia-cudnn",
}
"""conda packages, and the names of NVIDIA's wheels that hold the same headers and libraries."""


@dataclass(frozen=True, kw_only=True)
class Package:
    name: str
    version: str
    build: str
    url: str = ""
    size: int = 0
    md5: str = ""
    sha256: str = ""
    depends: tuple[str, ...] = ()

    @property
    def numbers(self) -> Version:
        return version(self.version)

    @property
    def channel(self) -> str:
        return self.url.rsplit("/", 2)[0]


def torch_cuda(torch: Package) -> Version:
    """Return the CUDA that a pytorch package was built with, or () for a CPU build."""
    if match := re.match(r"(?:py[0-9.]+_)?cuda([0-9]+\.[0-9]|[0-9]{2,})", torch.build):
        return version(match[1]) if "." in match[1] else undotted(match[1])
    return ()


def torch_origin(torch: Package) -> TorchOrigin:
    return "pytorch" if torch.build.startswith("py") else "conda-forge"


def wheel_cuda(wheels: Mapping[str, str]) -> Version:
    """Return the CUDA of torch's wheel, from its label or from the runtime beside it.

    `wheels` holds versions by name.
    """
    if label := wheels.get("torch", "").partition("+")[2]:
        return undotted(match[1]) if (match := re.match(r"cu([0-9]{2,3})\b", label)) else ()
    return (_wheel_version(wheels, "cuda-toolkit") or _wheel_version(wheels, "nvidia-cuda-runtime"))[:2]


def wheel_cudnn(wheels: Mapping[str, str]) -> Version:
    return _wheel_version(wheels, CARRIED["cudnn"])


def carried_by(wheels: Mapping[str, str]) -> frozenset[str]:
    """Return the conda packages that these wheels make needless."""
    return frozenset(name for name, wheel in CARRIED.items() if _wheels_named(wheels, wheel))


def _wheels_named(wheels: Mapping[str, str], pattern: str) -> list[str]:
    return [name for name in wheels if re.fullmatch(f"{pattern}(-cu[0-9]+)?", name)]


def _wheel_version(wheels: Mapping[str, str], pattern: str) -> Version:
    return max((version(wheels[name]) for name in _wheels_named(wheels, pattern)), default=())


def stack_of(packages: Mapping[str, Package], known: Stack, wheels: Mapping[str, str] = {}) -> Stack:
    """Return the stack that packages make. `known` gives the rest: platform, GPUs, an installed toolkit or torch."""

    def numbers(pattern: str | re.Pattern[str]) -> Version:
        return next((package.numbers for name, package in packages.items() if re.fullmatch(pattern, name)), ())

    stack = replace(
        known,
        cuda=known.cuda or numbers(_NVCC),
        gcc=numbers("gxx_impl_linux-.+") or numbers("gxx_linux-.+"),
        glibc=numbers("sysroot_linux-.+"),
        cudnn=numbers("cudnn") or known.cudnn,
        arm_variant=packages["arm-variant"].build if "arm-variant" in packages else "",
        python=numbers("python") or known.python,
        setuptools=numbers("setuptools"),
        mkl=numbers("mkl"),
    )
    if torch := packages.get("pytorch"):
        built = torch_cuda(torch)
        return replace(
            stack, torch=torch.numbers, torch_cuda=built, torch_cpu_only=not built, torch_origin=torch_origin(torch)
        )
    if "torch" in wheels:
        built = wheel_cuda(wheels)
        stack = replace(stack, torch=version(wheels["torch"]), torch_cuda=built, torch_cpu_only=not built)
        return replace(stack, torch_origin="wheel", cudnn=wheel_cudnn(wheels) or stack.cudnn)
    return stack


def judge_packages(
    packages: Mapping[str, Package], wheels: Mapping[str, str], known: Stack, *, needless: Collection[str] = ()
) -> list[Finding]:
    """Apply every rule to conda packages and the `wheels` beside them. `needless` packages have come some other way."""
    stack = stack_of(packages, known, wheels)
    present = {*packages, *needless, *(() if "pytorch" in packages else carried_by(wheels))}
    own = _check_toolkit(packages, present, stack) if not known.cuda else []
    clashes = _check_clashing_packages(packages, wheels.get("torch") or dotted(known.torch))
    missing, companions = _check_required_packages(present, stack), _check_companion_wheels(wheels, stack)
    return errors_first([*judge(stack), *own, *missing, *clashes, *companions])


def _check_toolkit(packages: Mapping[str, Package], present: Collection[str], stack: Stack) -> Iterator[Finding]:
    if not stack.cuda:
        yield Finding(cause="cuda-toolkit-not-found", summary="there is no nvcc among the packages")
        return
    minor = stack.cuda[:2]
    parts = (package for name, package in packages.items() if _COMPONENT.fullmatch(name))
    strays = [part for part in parts if _is_of_other_release(part, minor)]
    if strays:
        yield Finding(
            cause="mixed-toolkit",
            summary=f"nvcc is CUDA {dotted(minor)}, and other parts of the toolkit are not",
            evidence=", ".join(f"{package.name} {package.version}" for package in strays),
        )
    missing = [name for name in _TORCH_HEADERS if name not in present]
    # Before 11.6, NVIDIA's packages held their own headers.
    if missing and minor >= (11, 6):
        yield Finding(cause="cuda-dev-headers-missing", summary=f"torch's headers need {', '.join(missing)}")


def _is_of_other_release(part: Package, minor: Version) -> bool:
    if part.name.startswith("cuda-cccl") and minor >= _CCCL_APART:
        return part.numbers[:2] < _CCCL_APART
    return part.numbers[:2] != minor


def _check_required_packages(present: Collection[str], stack: Stack) -> Iterator[Finding]:
    if not stack.torch:
        yield Finding(cause="torch-missing", summary="there is no pytorch among the packages")
    for name, cause in {"cudnn": "cudnn-missing", "ninja": "ninja-missing"}.items():
        if name not in present:
            yield Finding(cause=cause, summary=f"there is no {name} among the packages")
    if not (stack.windows or stack.gcc):
        yield Finding(cause="gxx-missing", summary="there is no g++ among the packages")


def _check_companion_wheels(wheels: Mapping[str, str], stack: Stack) -> Iterator[Finding]:
    """Check wheels of torchvision and torchaudio, which another PyPI package can bring unpinned."""
    for name in sorted(set(COMPANIONS) & set(wheels)):
        if stack.windows and "+cu" not in wheels[name]:
            why = "PyPI's build for Windows has no CUDA kernels"
        elif stack.torch_origin == "conda-forge" and stack.torch < CXX11_ABI_WHEELS:
            why = f"wheels before torch {dotted(CXX11_ABI_WHEELS)} have another C++ ABI than conda-forge's builds"
        else:
            continue
        yield Finding(
            cause="binary-torch-mismatch",
            severity="warning",
            summary=f"the wheel of {name} {wheels[name]} does not fit this torch",
            evidence=why,
            fix=f"provision update --with {name}" + ("" if stack.torch_origin == "wheel" else " --torch-from wheels"),
        )


def _check_clashing_packages(packages: Mapping[str, Package], other_torch: str) -> Iterator[Finding]:
    if other_torch and {"pytorch", "libtorch"} & set(packages):
        users = sorted(
            name
            for name, package in packages.items()
            if name != "pytorch" and any(needed.split()[0] in ("pytorch", "libtorch") for needed in package.depends)
        )
        yield Finding(
            cause="binary-torch-mismatch",
            summary=f"torch {other_torch} from PyPI would be installed over conda's pytorch",
            evidence="extensions would be built against one torch and loaded with another"
            + (f"; conda's is required by {', '.join(users)}" if users else ""),
            fix="keep one: remove torch, or what pins another version of it, from the PyPI dependencies, "
            "or take the conda packages that require torch from PyPI instead",
        )
    for name in packages:
        if re.fullmatch(r"vs20[0-9]{2}_win-64", name):
            yield Finding(
                cause="msvc-activation-package",
                severity="warning",
                summary=f"{name} activates a Visual Studio toolset of its own choosing",
                evidence="provision then replaces it, which slows activation and lengthens PATH",
                fix="remove the dependency that brings it, such as cxx-compiler or cuda-nvcc",
            )
