"""torch from wheels: on the project's own index, and with consent on PyTorch's."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from provisioner.resolve.metadata import Catalog
from provisioner.resolve.specs import Spec
from provisioner.resolve.tables import table
from provisioner.resolve.torch.source import Pins, TorchBuild, TorchFrom, WheelPin
from provisioner.resolve.wants import Wants
from provisioner.rules.packages import carried_by, wheel_cuda, wheel_cudnn
from provisioner.rules.stack import Stack
from provisioner.rules.torch import caps, oldest_created
from provisioner.rules.versions import Version, dotted, version
from provisioner.sources.index import File, Index, applying, pytorch_index

_PYTHONS = [(3, minor) for minor in range(8, 20)]
_AT_ONCE = 8
# A companion is uploaded within days of the torch that it was built with.
_SAME_RELEASE = timedelta(days=7)
_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Wheels:
    catalog: Catalog
    variants: Sequence[Version] = ()
    """The CUDA minors to look for on PyTorch's index."""
    name: TorchFrom = "wheels"
    channels = ()
    _files: dict[tuple[TorchBuild, str], File] = field(default_factory=dict)

    def builds(self, platform: str, wants: Wants) -> list[TorchBuild]:
        # PyPI's torch for Windows is built for the CPU only.
        own = "" if platform.startswith("win") and self._index.is_default() else self._index.index_of("torch")
        indexes = [*filter(None, [own]), *map(pytorch_index, self.variants)]
        found: dict[TorchBuild, TorchBuild] = {}
        for builds in _in_parallel(lambda index: self._builds_on(index, platform, wants), indexes):
            for build in builds:
                found.setdefault(replace(build, index=""), build)
        return list(found.values())

    def pins(self, build: TorchBuild, platform: str, companions: Sequence[Spec]) -> Pins | None:
        others = [self.companion(spec, build, platform) for spec in companions]
        if not all(others):
            return None
        file = self._files[build, platform]
        brought = {} if platform.startswith("win") else self._brought(file, platform, build.python) or {}
        return Pins(
            wheels=(self._pin("torch", file, build.index), *filter(None, others), *self._numpy(build, platform)),
            needless=carried_by(brought),
            cudnn=wheel_cudnn(brought),
        )

    def companion(self, spec: Spec, build: TorchBuild, platform: str) -> WheelPin | None:
        """The torchvision or torchaudio that was built with this torch, else the newest that accepts it."""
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
            accepted = _accepted_torch(spec.name, file, applying(required or [], platform, build.python))
            if accepted is not None and torch.release in accepted:
                exact = any(limit.operator == "==" for limit in accepted)
                later = bool(file.uploaded and torch.uploaded and file.uploaded > torch.uploaded + _SAME_RELEASE)
                ranked.append(((exact, not later, file.release), file))
        return self._pin(spec.name, max(ranked, key=lambda pair: pair[0])[1], index) if ranked else None

    def _builds_on(self, index: str, platform: str, wants: Wants) -> list[TorchBuild]:
        releases: dict[Release, list[File]] = {}
        for file in self._index.wheels("torch", index):
            if file.runs_on(platform):
                releases.setdefault(file.release, []).append(file)
        wanted = [
            files
            for release, files in releases.items()
            if release.release >= oldest_created() and wants.allow("torch", release.release, platform)
        ]
        builds = []
        for files, cuda in zip(
            wanted, _in_parallel(lambda files: self._cuda(files[-1], platform), wanted), strict=True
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

    def _cuda(self, file: File, platform: str) -> Version:
        """From the release's label, else from the CUDA runtime that it requires. () for a CPU build."""
        if file.release.local or platform.startswith("win"):
            return wheel_cuda({"torch": str(file.release)})
        brought = self._brought(file, platform, next(filter(file.suits, _PYTHONS), _PYTHONS[0]))
        if brought is not None:
            return wheel_cuda(brought)
        known = [row["pypi"] for row in table("wheels")["release"] if file.release.public in row["torch"]]
        return version(known[0]) if known and platform == "linux-64" else ()

    def _brought(self, file: File, platform: str, python: Version) -> dict[str, str] | None:
        """The least version of each package that a wheel requires, by name."""
        required = self._index.requirements(file)
        if required is None:
            return None
        brought = {}
        for needed in applying(required, platform, python):
            least = [limit.version for limit in needed.specifier if limit.operator in ("==", ">=", "~=")]
            brought[str(canonicalize_name(needed.name))] = least[0] if least else ""
            if canonicalize_name(needed.name) == "cuda-toolkit":
                brought |= {f"nvidia-{extra}": "" for extra in needed.extras if f"nvidia-{extra}" not in brought}
        return brought

    def _numpy(self, build: TorchBuild, platform: str) -> list[WheelPin]:
        """torch's wheel does not require NumPy, and warns on every import without it."""
        stack = Stack(platform=platform, torch=build.version, torch_origin="wheel")
        limits = [f"<{dotted(cap.below)}" for cap in caps(stack) if cap.package == "numpy"]
        offered = self._index.wheels("numpy", self._index.index_of("numpy"))
        return [WheelPin("numpy", ",".join(limits) or "*")] if offered else []

    @property
    def _index(self) -> Index:
        return self.catalog.index

    def _pin(self, name: str, file: File, index: str) -> WheelPin:
        """pixi needs to be told only of an index that its own search would not lead to."""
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
