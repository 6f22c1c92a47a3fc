"""What the Python index can give for a requirement: a wheel, an archive that pixi can build, or an extension."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.errors import BadInput, CheckFailed, ProvisionError
from provisioner.extensions.fetch import pin, sources_of
from provisioner.project.manifest import Manifest, location_of
from provisioner.project.requirements import FittedRequirement
from provisioner.rules.requirement_syntax import parse_limits, select_for_platform
from provisioner.rules.versions import Version, dotted, version
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient
from provisioner.sources.extension import Archive
from provisioner.sources.index import File
from provisioner.sources.transport import hash_mismatch
from provisioner.workflows.requirements.names import is_ours, left_out, looser, relaxed

_DEPTH = 2


@dataclass(frozen=True)
class IndexSide:
    index: IndexClient
    root: Path
    glibc: Version = ()
    """Where the manifest asks for a newer one than pixi assumes."""

    @classmethod
    def of(cls, manifest: Manifest, index: IndexClient) -> "IndexSide":
        return cls(index, manifest.project.root, version(manifest.system().get("__glibc", "")))

    def _no_wheel(self, taken: FittedRequirement, python: Version) -> str:
        wheels = [wheel for wheel in self.index.wheels(taken.name) if wheel.suits(python)]
        floor = min(filter(None, (wheel.oldest_glibc(taken.platform) for wheel in wheels)), default=())
        if floor and not any(wheel.runs_on(taken.platform, self.glibc) for wheel in wheels):
            return (
                f'its wheels need a newer Linux; to allow that, put libc = "{dotted(floor)}" in [system-requirements]'
            )
        return f"it has no wheel for Python {dotted(python[:2])}"

    def has(self, name: str) -> bool:
        return self.index.has(name)

    def has_wheel(self, name: str, limits: str, platform: str, python: Version) -> bool:
        return bool(self._wheels(name, limits, platform, python))

    def usable(self, name: str, platform: str, python: Version) -> list[File]:
        """Return the wheels that fit, and the source archives."""
        files = self.index.files(name)
        return [file for file in files if file.suits(python) and (not file.tags or file.runs_on(platform, self.glibc))]

    def reference(self, file: File) -> dict[str, str]:
        """Return one file as a manifest names it."""
        hashed = f"{file.url}#sha256={self.index.sha256(file)}" if not file.url.startswith("file:") else file.url
        return location_of(hashed, self.root)

    def _wheels(self, name: str, limits: str, platform: str, python: Version) -> list[File]:
        wanted, released = parse_limits(limits), set(self.index.wheels(name))
        return [file for file in self.usable(name, platform, python) if file in released and file.release in wanted]

    def leads_to_archive(self, taken: FittedRequirement, python: Version, present: Collection[str]) -> bool:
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
                for needed in select_for_platform(needs, taken.platform, python):
                    below[canonicalize_name(needed.name)] = str(needed.specifier)
            level = {name: limits for name, limits in below.items() if name not in seen and not is_ours(name, "pypi")}
        return False

    def may_not_build(self, name: str, release: str) -> bool:
        """Whether a source archive is older than this Python, or needs the torch that pixi's isolated build lacks."""
        if self.has_compiled_wheels(name):
            return True
        try:
            return Package.at(sources_of(Archive(f"{name}=={release}"), self.index)).builds_with_torch
        except ProvisionError as error:
            if error.findings[0].cause == "hash-mismatch":
                raise
            return False

    def has_compiled_wheels(self, name: str, limits: str = "") -> bool:
        """For any Python and platform."""
        wanted, wheels = parse_limits(limits), self.index.wheels(name)
        return any(wheel.release in wanted and all(tag.platform != "any" for tag in wheel.tags) for wheel in wheels)

    def fit(self, taken: FittedRequirement, python: Version) -> FittedRequirement | Archive:
        """An archive is for provision to build, since pixi would build it with no torch and stop if that failed."""
        name = taken.name

        def has_wheel(limits: str) -> bool:
            return self.has_wheel(name, limits, taken.platform, python)

        if not self.has(name):
            return left_out(taken, "the Python index has no such package")
        if taken.hashes:
            return self._fit_hashed(taken, python)
        if has_wheel(taken.version) or parse_limits(taken.version).prereleases:
            return taken
        no_wheel = self._no_wheel(taken, python)
        if self.has_compiled_wheels(name, taken.version) and has_wheel(""):
            return relaxed(taken, no_wheel, has_wheel)
        for limits in (taken.version, *looser(taken.version)):
            if has_wheel(limits):
                return relaxed(taken, f"there is no such release for Python {dotted(python[:2])}", has_wheel)
            try:
                archive = pin(Archive(name + limits), self.index, python=python)
                package = Package.at(sources_of(archive, self.index))
            except BadInput:
                continue
            if not package.is_extension:
                return relaxed(taken, "there is no such release", limits.__eq__) if limits != taken.version else taken
            if has_wheel(""):
                return relaxed(taken, no_wheel, has_wheel)
            if package.builds_with_torch or not self.has_compiled_wheels(name):
                return archive
            break
        # Only pixi may know the mirror that has its archive.
        return left_out(taken, no_wheel) if self.has_compiled_wheels(name) else taken

    def _fit_hashed(self, taken: FittedRequirement, python: Version) -> FittedRequirement | Archive:
        """Take one of the files that the requirement's hashes allow, and never another."""
        limits = parse_limits(taken.version)
        usable = [
            file for file in self.usable(taken.name, taken.platform, python) if limits.contains(file.release, True)
        ]
        allowed = [file for file in usable if self._has_hash(file, taken.hashes)]
        if usable and not allowed:
            found = [f"sha256:{self.index.sha256(file)}" for file in usable[-3:]]
            raise hash_mismatch(f"{taken.name}{taken.version} of {taken.place}", taken.hashes, found)
        if not allowed:
            return left_out(taken, f"no file of it is for Python {dotted(python[:2])}, and its hashes allow no other")
        best = max(allowed, key=lambda file: (file.release, bool(file.tags)))
        exact, sha256 = f"=={best.release}", self.index.sha256(best)
        if not best.tags:
            archive = Archive(taken.name + exact, sha256)
            if Package.at(sources_of(archive, self.index)).is_extension:
                return archive
        taken = replace(taken, asked=exact, version=exact, hashes=(f"sha256:{sha256}",))
        # pixi may take any wheel of the release, and records only a hash that the index states.
        rivals = [file for file in usable if file.release == best.release and (file.tags or not best.tags)]
        pixi_agrees = all(file in allowed and "sha256" in file.hashes for file in rivals)
        return taken if pixi_agrees else replace(taken, source=self.reference(best))

    def _has_hash(self, file: File, hashes: Collection[str]) -> bool:
        if all(text.partition(":")[0] in file.hashes for text in hashes):
            return any(f"{name}:{digest}" in hashes for name, digest in file.hashes.items())
        with suppress(CheckFailed):
            return bool(self.index.transport.copy(file.url, hashes))
        return False
