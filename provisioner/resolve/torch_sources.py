"""Where torch comes from: wheels, a conda channel, or a Python that already has it."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Literal, Protocol, TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from provisioner.resolve.catalog import CONDA_FORGE, Catalog
from provisioner.resolve.constraints import Constraints
from provisioner.resolve.specs import Spec, parse_spec
from provisioner.rules.packages import (
    CARRIED,
    CXX11_ABI_WHEELS,
    Package,
    carried_by,
    torch_cuda,
    torch_origin,
    wheel_cuda,
    wheel_cudnn,
)
from provisioner.rules.requirement_syntax import select_for_platform
from provisioner.rules.stack import Stack, TorchOrigin
from provisioner.rules.torch import caps, known_wheels, oldest_created
from provisioner.rules.versions import Version, dotted, version
from provisioner.sources.index import File, Index, pytorch_index

TorchFrom = Literal["conda", "wheels", "installed"]
_PYTHONS: list[Version] = [(3, minor) for minor in range(8, 20)]
_AT_ONCE = 8
# A companion is uploaded within days of the torch that it was built with.
_SAME_RELEASE = timedelta(days=7)
_T = TypeVar("_T")
_R = TypeVar("_R")
# Enough to tell, since a newer release may have dropped a GPU. Each one more is solved when nothing fits.
_MINORS_TRIED = 2
_FIRST_FOR_ARM = (2, 7)


@dataclass(frozen=True, kw_only=True)
class TorchBuild:
    version: Version
    cuda: Version
    python: Version
    origin: TorchOrigin | None
    cudnn: Version = ()
    """The cuDNN inside it, as far as that is known."""
    index: str = ""
    """For a wheel, the index that has it."""


@dataclass(frozen=True)
class WheelPin:
    name: str
    version: str
    """A PyPI specifier, such as ==2.11.0+cu130."""
    index: str = ""
    """Empty for the project's main index."""


@dataclass(frozen=True, kw_only=True)
class Pins:
    conda: tuple[Spec, ...] = ()
    wheels: tuple[WheelPin, ...] = ()
    needless: frozenset[str] = frozenset()
    """The conda packages whose headers and libraries come with this torch."""
    cudnn: Version = ()
    """The cuDNN that comes with it, where conda's is needless."""


class TorchSource(Protocol):
    @property
    def name(self) -> TorchFrom: ...

    @property
    def channels(self) -> tuple[str, ...]:
        """Those that must come before conda-forge."""

    def builds(self, platform: str, constraints: Constraints) -> list[TorchBuild]:
        """Return its CUDA builds. It may leave out those that the constraints forbid, to read less."""

    def pins(self, build: TorchBuild, platform: str, companions: Sequence[Spec]) -> Pins | None:
        """Return how to ask for a build with torchvision or torchaudio. None where it has no such companion."""


@dataclass(frozen=True)
class Wheels:
    catalog: Catalog
    variants: Sequence[Version] = ()
    """The CUDA minors to look for on PyTorch's index."""
    name: TorchFrom = "wheels"
    channels = ()
    _files: dict[tuple[TorchBuild, str], File] = field(default_factory=dict)

    def builds(self, platform: str, constraints: Constraints) -> list[TorchBuild]:
        # PyPI's torch for Windows is built for the CPU only.
        own = "" if platform.startswith("win") and self._index.is_default() else self._index.index_of("torch")
        indexes = [*filter(None, [own]), *map(pytorch_index, self.variants)]
        found: dict[TorchBuild, TorchBuild] = {}
        for builds in _in_parallel(lambda index: self._builds_on(index, platform, constraints), indexes):
            for build in builds:
                found.setdefault(replace(build, index=""), build)
        return list(found.values())

    def pins(self, build: TorchBuild, platform: str, companions: Sequence[Spec]) -> Pins | None:
        others = [self.companion(spec, build, platform) for spec in companions]
        if not all(others):
            return None
        file = self._files[build, platform]
        brought = {} if platform.startswith("win") else self._required_versions(file, platform, build.python) or {}
        return Pins(
            wheels=(self._pin("torch", file, build.index), *filter(None, others), *self._pin_numpy(build, platform)),
            needless=carried_by(brought),
            cudnn=wheel_cudnn(brought),
        )

    def companion(self, spec: Spec, build: TorchBuild, platform: str) -> WheelPin | None:
        """Return the torchvision or torchaudio that was built with this torch, else the newest that accepts it."""
        torch = self._files[build, platform]
        index = build.index if torch.release.local else self._index.index_of(spec.name)
        files = {
            file.release: file
            for file in self._index.wheels(spec.name, index)
            if file.runs_on(platform) and file.suits(build.python) and spec.allows(file.release.public)
            if file.release.local in (torch.release.local, None)
        }
        ranked = []
        for file, required in zip(files.values(), _in_parallel(self._index.requirements, files.values()), strict=True):
            accepted = _accepted_torch(spec.name, file, select_for_platform(required or [], platform, build.python))
            if accepted is not None and torch.release in accepted:
                exact = any(limit.operator == "==" for limit in accepted)
                later = bool(file.uploaded and torch.uploaded and file.uploaded > torch.uploaded + _SAME_RELEASE)
                ranked.append(((exact, not later, file.release), file))
        return self._pin(spec.name, max(ranked, key=lambda pair: pair[0])[1], index) if ranked else None

    def _builds_on(self, index: str, platform: str, constraints: Constraints) -> list[TorchBuild]:
        releases: dict[Release, list[File]] = {}
        for file in self._index.wheels("torch", index):
            if file.runs_on(platform):
                releases.setdefault(file.release, []).append(file)
        wanted = [
            files
            for release, files in releases.items()
            if release.release >= oldest_created() and constraints.allow("torch", release.release, platform)
        ]
        builds = []
        for files, cuda in zip(
            wanted, _in_parallel(lambda files: self._read_cuda(files[-1], platform), wanted), strict=True
        ):
            for file in files if cuda else ():
                for python in filter(file.suits, _PYTHONS):
                    numbers = file.release.release
                    cudnn = (9,) if numbers >= (2, 4) else (8,)
                    build = TorchBuild(
                        version=numbers, cuda=cuda, python=python, origin="wheel", cudnn=cudnn, index=index
                    )
                    self._files[build, platform] = file
                    builds.append(build)
        return builds

    def _read_cuda(self, file: File, platform: str) -> Version:
        """Read a wheel's CUDA from its label, else from the runtime that it requires. A CPU build gives ()."""
        if file.release.local or platform.startswith("win"):
            return wheel_cuda({"torch": str(file.release)})
        brought = self._required_versions(file, platform, next(filter(file.suits, _PYTHONS), _PYTHONS[0]))
        if brought is not None:
            return wheel_cuda(brought)
        tabled = {known.torch: known.default_cuda for known in known_wheels()}
        return tabled.get(file.release.release, ()) if platform == "linux-64" else ()

    def _required_versions(self, file: File, platform: str, python: Version) -> dict[str, str] | None:
        """Return the least version of each package that a wheel requires, by name."""
        required = self._index.requirements(file)
        if required is None:
            return None
        brought = {}
        for needed in select_for_platform(required, platform, python):
            least = [limit.version for limit in needed.specifier if limit.operator in ("==", ">=", "~=")]
            brought[str(canonicalize_name(needed.name))] = least[0] if least else ""
            if canonicalize_name(needed.name) == "cuda-toolkit":
                brought |= {f"nvidia-{extra}": "" for extra in needed.extras if f"nvidia-{extra}" not in brought}
        return brought

    def _pin_numpy(self, build: TorchBuild, platform: str) -> list[WheelPin]:
        """Return a pin for NumPy, which torch's wheel does not require but warns without."""
        stack = Stack(platform=platform, torch=build.version, torch_origin="wheel")
        limits = [f"<{dotted(cap.below)}" for cap in caps(stack) if cap.package == "numpy"]
        offered = self._index.wheels("numpy", self._index.index_of("numpy"))
        return [WheelPin("numpy", ",".join(limits) or "*")] if offered else []

    @property
    def _index(self) -> Index:
        return self.catalog.index

    def _pin(self, name: str, file: File, index: str) -> WheelPin:
        """Pin a wheel, and name its index only if pixi's own search would not lead there."""
        searched = not index.startswith(pytorch_index()) and index == self._index.index_of(name)
        return WheelPin(name, f"=={file.release}", "" if searched else index)


def _accepted_torch(name: str, file: File, required: Sequence[Requirement]) -> SpecifierSet | None:
    for needed in required:
        if canonicalize_name(needed.name) == "torch" and needed.specifier:
            return needed.specifier
    # torchaudio is numbered like the torch that it was built with. From 2.11 it names none, and loads in later ones.
    if name == "torchaudio" and file.release.major >= 2:
        stable = file.release.release >= (2, 11)
        return SpecifierSet(f">={dotted(file.release.release[:2])}" if stable else f"=={file.release.public}")
    return None


def _in_parallel(function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))


class ExpectedWheels:
    """The wheels that our table expects on PyTorch's index, to tell whether asking for consent is worthwhile."""

    name: TorchFrom = "wheels"
    channels = ()

    def builds(self, platform: str, constraints: Constraints) -> list[TorchBuild]:
        releases = known_wheels()
        asked, newest = constraints.exact("torch"), releases[-1]
        if asked > newest.torch and asked[0] == newest.torch[0]:
            releases.append(replace(newest, torch=asked))
        by_cuda: dict[Version, dict[Version, tuple[Version, list[Version]]]] = {}
        for known in releases:
            pythons = [python for python in _PYTHONS if python in known.pythons and constraints.allow("python", python)]
            exists = platform != "linux-aarch64" or known.torch >= _FIRST_FOR_ARM
            if pythons and exists and constraints.allow("torch", known.torch, platform):
                for cuda in known.cudas:
                    by_cuda.setdefault(cuda, {})[known.torch[:2]] = known.torch, pythons
        return [
            TorchBuild(version=torch, cuda=cuda, python=python, origin="wheel")
            for cuda, by_minor in by_cuda.items()
            for torch, pythons in list(by_minor.values())[-_MINORS_TRIED:]
            for python in pythons
        ]

    def pins(self, build: TorchBuild, platform: str, companions: Sequence[Spec]) -> Pins:
        return Pins(needless=frozenset() if platform.startswith("win") else frozenset(CARRIED))


@dataclass(frozen=True)
class CondaTorch:
    catalog: Catalog
    channel: str = CONDA_FORGE
    companions_from: Wheels | None = None
    """Where to take torchvision and torchaudio from on Linux, in place of the channel."""
    name: TorchFrom = "conda"

    @property
    def channels(self) -> tuple[str, ...]:
        return () if self.channel == CONDA_FORGE else (self.channel,)

    def builds(self, platform: str, constraints: Constraints) -> list[TorchBuild]:
        return list(filter(None, map(_conda_build, self.catalog.packages(self.channel, platform, "pytorch"))))

    def pins(self, build: TorchBuild, platform: str, companions: Sequence[Spec]) -> Pins | None:
        # Only the build string selects a CUDA build: cuda-version and pytorch-cuda do not.
        major, minor = build.cuda
        pattern = f"*cuda{major}.{minor}*" if build.origin == "pytorch" else f"cuda{major}{minor}*"
        torch = Spec("pytorch", f"=={dotted(build.version)}", pattern)
        if not self.companions_from or platform.startswith("win"):
            return Pins(conda=(torch, *companions))
        wheels = [_find_companion_for_conda(self.companions_from, spec, build, platform) for spec in companions]
        return Pins(conda=(torch,), wheels=tuple(filter(None, wheels))) if all(wheels) else None


@cache
def _conda_build(package: Package) -> TorchBuild | None:
    cuda, python = torch_cuda(package), re.search(r"py3\.?([0-9]{1,2})(?![0-9t])", package.build)
    released = package.version == dotted(package.numbers) and package.numbers >= oldest_created()
    if not (cuda and python and released) or any(re.search(r"_cp3[0-9]+t$", needed) for needed in package.depends):
        return None
    cudnn = re.search(r"cudnn([0-9.]+)", package.build)
    return TorchBuild(
        version=package.numbers,
        cuda=cuda,
        python=(3, int(python[1])),
        origin=torch_origin(package),
        cudnn=version(cudnn[1]) if cudnn else (),
    )


def _find_companion_for_conda(wheels: Wheels, companion: Spec, build: TorchBuild, platform: str) -> WheelPin | None:
    """Find a companion's wheel that loads beside conda's torch: one for the same release, ABI and CUDA.

    On import, torchvision compares CUDA's major version with torch's, and torchaudio the minor too.
    """
    if build.origin != "conda-forge" or build.version < CXX11_ABI_WHEELS:
        return None
    digits = 1 if companion.name == "torchvision" else 2
    for twin in wheels.builds(platform, Constraints.exactly("torch", build.version)):
        if (twin.python, twin.cuda[:digits]) == (build.python, build.cuda[:digits]):
            return wheels.companion(companion, twin, platform)
    return None


@dataclass(frozen=True)
class InstalledTorch:
    stack: Stack
    dev_packages: Sequence[str] = ()
    """The conda packages that hold the headers and libraries which it lacks."""
    name: TorchFrom = "installed"
    channels = ()

    def builds(self, platform: str, constraints: Constraints) -> list[TorchBuild]:
        stack = self.stack
        return [
            TorchBuild(
                version=stack.torch, cuda=stack.torch_cuda[:2], python=stack.python[:2], origin=stack.torch_origin
            )
        ]

    def pins(self, build: TorchBuild, platform: str, companions: Sequence[Spec]) -> Pins:
        conda = tuple(map(parse_spec, self.dev_packages))
        return Pins(conda=conda, needless=frozenset(CARRIED) - set(self.dev_packages))
