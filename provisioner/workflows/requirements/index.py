"""What the Python index can give for a requirement: a wheel, an archive that pixi can build, or an extension."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from provisioner.build.fetch import pin, sources_of
from provisioner.errors import BadInput, ProvisionError
from provisioner.extensions import Archive
from provisioner.project.manifest import Manifest
from provisioner.project.manifest_indexes import indexes
from provisioner.project.project import subtable
from provisioner.project.requirements import Taken
from provisioner.rules.versions import Version, dotted, version
from provisioner.scan.repo.extensions import builds_with_torch, compiles
from provisioner.scan.tree import Tree
from provisioner.sources.index import Index, WheelFile, applying, default_index
from provisioner.workflows.requirements.names import is_ours
from provisioner.workflows.requirements.relaxing import left_out, looser, relaxed

_DEPTH = 2


@dataclass(frozen=True)
class IndexSide:
    index: Index
    url: str
    has_rivals: bool
    """Whether the manifest names other indexes too, which pixi reads first."""
    glibc: Version = ()
    """Where the manifest asks for a newer one than pixi assumes."""

    @classmethod
    def of(cls, manifest: Manifest, index: Index) -> "IndexSide":
        *others, main = indexes(manifest) or (default_index(),)
        tables = (*manifest.user_features(), manifest.feature, manifest.workspace)
        links = any("find-links" in subtable(table, "pypi-options") for table in tables)
        return cls(index, main, bool(others) or links, version(manifest.system().get("__glibc", "")))

    def _runs(self, wheel: WheelFile, platform: str) -> bool:
        return wheel.runs_on(platform) or () < _glibc_of(wheel, platform) <= self.glibc

    def _no_wheel(self, taken: Taken, python: Version) -> str:
        wheels = [wheel for wheel in self.index.wheels(self.url, taken.name) if wheel.suits(python)]
        floor = min(filter(None, (_glibc_of(wheel, taken.platform) for wheel in wheels)), default=())
        if floor and not any(self._runs(wheel, taken.platform) for wheel in wheels):
            return (
                f'its wheels need a newer Linux; to allow that, put libc = "{dotted(floor)}" in [system-requirements]'
            )
        return f"it has no wheel for Python {dotted(python[:2])}"

    def has(self, name: str) -> bool:
        return self.index.has(self.url, name)

    def has_wheel(self, name: str, limits: str, platform: str, python: Version) -> bool:
        return bool(self._wheels(name, limits, platform, python))

    def _wheels(self, name: str, limits: str, platform: str, python: Version) -> list[WheelFile]:
        wanted, wheels = _specifier(limits), self.index.wheels(self.url, name)
        return [
            wheel for wheel in wheels if self._runs(wheel, platform) and wheel.suits(python) and wheel.release in wanted
        ]

    def leads_to_archive(self, taken: Taken, python: Version, present: Collection[str]) -> bool:
        """Whether it, or a package a few steps below it, has no wheel. It is a guess: only pixi resolves."""
        level, seen = {taken.name: taken.version}, {*present}
        for _ in range(_DEPTH):
            seen.update(level)
            below: dict[str, str] = {}
            for name, limits in level.items():
                wheels = self._wheels(name, limits, taken.platform, python)
                if not wheels:
                    return True
                needs = self.index.requirements(max(wheels, key=lambda wheel: wheel.release)) or []
                for needed in applying(needs, taken.platform, python):
                    below[canonicalize_name(needed.name)] = str(needed.specifier)
            level = {name: limits for name, limits in below.items() if name not in seen and not is_ours(name, "pypi")}
        return False

    def may_not_build(self, name: str, release: str) -> bool:
        """Whether a source archive is older than this Python, or needs the torch that pixi's isolated build lacks."""
        if self.has_compiled_wheels(name):
            return True
        try:
            return builds_with_torch(Tree(sources_of(Archive(f"{name}=={release}"))))
        except ProvisionError:
            return False

    def has_compiled_wheels(self, name: str, limits: str = "") -> bool:
        """For any Python and platform."""
        wanted, wheels = _specifier(limits), self.index.wheels(self.url, name)
        return any(wheel.release in wanted and all(tag.platform != "any" for tag in wheel.tags) for wheel in wheels)

    def fit(self, taken: Taken, python: Version) -> Taken | Archive:
        """An archive is for provision to build, since pixi would build it with no torch and stop if that failed."""
        name = taken.name

        def has_wheel(limits: str) -> bool:
            return self.has_wheel(name, limits, taken.platform, python)

        if has_wheel(taken.version) or _specifier(taken.version).prereleases:
            return taken
        if not self.has(name):
            return left_out(taken, "the Python index has no such package")
        no_wheel = self._no_wheel(taken, python)
        if self.has_compiled_wheels(name, taken.version) and has_wheel(""):
            return relaxed(taken, no_wheel, has_wheel)
        for limits in (taken.version, *looser(taken.version)):
            if has_wheel(limits):
                return relaxed(taken, f"there is no such release for Python {dotted(python[:2])}", has_wheel)
            try:
                archive = pin(Archive(name + limits), python=python)
                tree = Tree(sources_of(archive))
            except BadInput:
                continue
            if not (compiles(tree) or builds_with_torch(tree)):
                return relaxed(taken, "there is no such release", limits.__eq__) if limits != taken.version else taken
            if has_wheel(""):
                return relaxed(taken, no_wheel, has_wheel)
            if builds_with_torch(tree) or not self.has_compiled_wheels(name):
                return archive
            break
        # Only pixi may know the mirror that has its archive.
        return left_out(taken, no_wheel) if self.has_compiled_wheels(name) else taken


def _glibc_of(wheel: WheelFile, platform: str) -> Version:
    """Empty for one that is not for this Linux platform."""
    machine = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}.get(platform)
    matches = (re.fullmatch(rf"manylinux_([0-9]+)_([0-9]+)_{machine}", tag.platform) for tag in wheel.tags)
    return min(((int(match[1]), int(match[2])) for match in matches if match), default=())


def _specifier(limits: str) -> SpecifierSet:
    try:
        return SpecifierSet(limits)
    except InvalidSpecifier:
        return SpecifierSet()
