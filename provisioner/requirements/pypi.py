"""Fit requirements to what the Python index offers, and tell pixi where each package comes from."""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput, CheckFailed, NoStack, ProvisionError
from provisioner.extensions.fetch import pin, sources_of
from provisioner.project.editing import Additions
from provisioner.project.locked import Locked
from provisioner.project.manifest import (
    Manifest,
    as_requirements,
    declared_indexes,
    declared_requirements,
    location_of,
    names_in_other_environments,
    write_options,
)
from provisioner.project.requirements import FittedRequirement
from provisioner.project.settings import Settings
from provisioner.requirements.names import leave_out, looser_limits, pypi_name, relax
from provisioner.resolve.search import Resolution
from provisioner.rules.requirement_syntax import parse_limits, select_for_platform
from provisioner.rules.stack import is_stack_package
from provisioner.rules.versions import Version, dotted, version
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient
from provisioner.sources.extension import Archive
from provisioner.sources.index import File, Source, choose_file, local_path
from provisioner.sources.transport import hash_mismatch

_DEPTH = 2
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexFitter:
    client: IndexClient
    root: Path
    glibc: Version = ()
    """Where the manifest asks for a newer one than pixi assumes."""
    fixed_glibc: Version = ()
    """The one that the user has written there, if any. Nothing may need a newer one."""

    @classmethod
    def of(cls, manifest: Manifest, index: IndexClient) -> "IndexFitter":
        glibc, fixed = (version(system.get("__glibc", "")) for system in (manifest.system(), manifest.user_system()))
        return cls(index, manifest.project.root, glibc, fixed)

    def _no_wheel(self, fitted: FittedRequirement, python: Version) -> str:
        wheels = [wheel for wheel in self.client.wheels(fitted.name) if wheel.suits(python)]
        floor = min(filter(None, (wheel.oldest_glibc(fitted.platform) for wheel in wheels)), default=())
        if floor and not any(wheel.runs_on(fitted.platform, self.glibc) for wheel in wheels):
            return (
                f'its wheels need a newer Linux; to allow that, put libc = "{dotted(floor)}" in [system-requirements]'
            )
        return f"it has no wheel for Python {dotted(python[:2])}"

    def glibc_for(self, fitted: FittedRequirement, python: Version) -> Version:
        """Return the glibc that a requirement's wheels need, where none of them fits the present one."""
        if self.has_wheel(fitted.name, fitted.version, fitted.platform, python):
            return ()
        wheels = replace(self, glibc=(99,)).wheels(fitted.name, fitted.version, fitted.platform, python)
        return min((wheel.oldest_glibc(fitted.platform) for wheel in wheels), default=())

    def has_wheel(self, name: str, limits: str, platform: str, python: Version) -> bool:
        return bool(self.wheels(name, limits, platform, python))

    def usable(self, name: str, platform: str, python: Version) -> list[File]:
        """Return the wheels that fit, and the source archives."""
        files = self.client.files(name)
        return [file for file in files if file.suits(python) and (not file.tags or file.runs_on(platform, self.glibc))]

    def reference(self, file: File) -> dict[str, str]:
        """Return one file as a manifest names it."""
        hashed = f"{file.url}#sha256={self.client.sha256(file)}" if not file.url.startswith("file:") else file.url
        return location_of(hashed, self.root)

    def wheels(self, name: str, limits: str, platform: str, python: Version) -> list[File]:
        allowed, released = parse_limits(limits), set(self.client.wheels(name))
        return [file for file in self.usable(name, platform, python) if file in released and file.release in allowed]

    def leads_to_archive(self, fitted: FittedRequirement, python: Version, present: Collection[str]) -> bool:
        """Guess whether it, or a package a few steps below it, has no wheel."""
        level, seen = {fitted.name: fitted.version}, {*present}
        for _ in range(_DEPTH):
            seen.update(level)
            below: dict[str, str] = {}
            for name, limits in level.items():
                wheels = self.wheels(name, limits, fitted.platform, python)
                if not wheels:
                    return True
                needs = self.client.requirements(max(wheels, key=lambda wheel: wheel.release)) or []
                for needed in select_for_platform(needs, fitted.platform, python):
                    below[canonicalize_name(needed.name)] = str(needed.specifier)
            level = {
                name: limits
                for name, limits in below.items()
                if name not in seen and not is_stack_package(name, "pypi")
            }
        return False

    def may_not_build(self, name: str, release: str) -> bool:
        """Return whether an archive is older than this Python, or needs the torch that pixi's build lacks."""
        if self.has_compiled_wheels(name):
            return True
        try:
            return Package.at(sources_of(Archive(f"{name}=={release}"), self.client)).builds_with_torch
        except ProvisionError as error:
            if error.findings[0].cause == "hash-mismatch":
                raise
            return False

    def has_compiled_wheels(self, name: str, limits: str = "") -> bool:
        """Return whether it has compiled wheels, for any Python and platform."""
        allowed, wheels = parse_limits(limits), self.client.wheels(name)
        return any(wheel.release in allowed and all(tag.platform != "any" for tag in wheel.tags) for wheel in wheels)

    def fit(self, fitted: FittedRequirement, python: Version) -> FittedRequirement | Archive:
        """Fit a requirement to the wheels on offer, or return an archive for us to build, as pixi lacks torch."""
        name = fitted.name

        def has_wheel(limits: str) -> bool:
            return self.has_wheel(name, limits, fitted.platform, python)

        if not self.client.has(name):
            return leave_out(fitted, "the Python index has no such package")
        if fitted.hashes:
            return self._fit_hashed(fitted, python)
        if has_wheel(fitted.version) or parse_limits(fitted.version).prereleases:
            return fitted
        no_wheel = self._no_wheel(fitted, python)
        if self.has_compiled_wheels(name, fitted.version) and has_wheel(""):
            return relax(fitted, no_wheel, has_wheel)
        for limits in (fitted.version, *looser_limits(fitted.version)):
            if has_wheel(limits):
                return relax(fitted, f"there is no such release for Python {dotted(python[:2])}", has_wheel)
            try:
                archive = pin(Archive(name + limits), self.client, python=python)
                package = Package.at(sources_of(archive, self.client))
            except BadInput:
                continue
            if not package.is_extension:
                return relax(fitted, "there is no such release", limits.__eq__) if limits != fitted.version else fitted
            if has_wheel("") and not (package.builds_with_torch and limits == fitted.version):
                return relax(fitted, no_wheel, has_wheel)
            if package.builds_with_torch or not self.has_compiled_wheels(name):
                return archive
            break
        # Only pixi may know the mirror that has its archive.
        return leave_out(fitted, no_wheel) if self.has_compiled_wheels(name) else fitted

    def _fit_hashed(self, fitted: FittedRequirement, python: Version) -> FittedRequirement | Archive:
        """Take one of the files that the requirement's hashes allow, and never another."""
        limits = parse_limits(fitted.version)
        usable = [
            file for file in self.usable(fitted.name, fitted.platform, python) if limits.contains(file.release, True)
        ]
        allowed = [file for file in usable if self._has_hash(file, fitted.hashes)]
        if usable and not allowed:
            found = [f"sha256:{self.client.sha256(file)}" for file in usable[-3:]]
            raise hash_mismatch(f"{fitted.name}{fitted.version} of {fitted.place}", fitted.hashes, found)
        if not allowed:
            return leave_out(fitted, f"no file of it is for Python {dotted(python[:2])}, and its hashes allow no other")
        best = max(allowed, key=lambda file: (file.release, bool(file.tags)))
        exact, sha256 = f"=={best.release}", self.client.sha256(best)
        if not best.tags:
            archive = Archive(fitted.name + exact, sha256)
            if Package.at(sources_of(archive, self.client)).is_extension:
                return archive
        fitted = replace(fitted, asked=exact, version=exact, hashes=(f"sha256:{sha256}",))
        # pixi may take any wheel of the release, and records only a hash that the index states.
        rivals = [file for file in usable if file.release == best.release and (file.tags or not best.tags)]
        pixi_agrees = all(file in allowed and "sha256" in file.hashes for file in rivals)
        return fitted if pixi_agrees else replace(fitted, source=self.reference(best))

    def _has_hash(self, file: File, hashes: Collection[str]) -> bool:
        if all(text.partition(":")[0] in file.hashes for text in hashes):
            return any(f"{name}:{digest}" in hashes for name, digest in file.hashes.items())
        with suppress(CheckFailed):
            return bool(self.client.transport.copy(file.url, hashes))
        return False


@dataclass(kw_only=True)
class LockSources:
    """Writes into the manifest where each package comes from, so that pixi's lock agrees with the index client.

    pixi takes a name from the first index that has it, but lets every index compete with a folder of links. So a
    package that a folder owns, or that is tied to one index, is written as one file.
    """

    index: IndexClient
    manifest: Manifest
    settings: Settings
    resolution: Resolution
    _overlooked: dict[str, set[str]] = field(default_factory=dict)
    """By platform, the folders' packages that only a lock showed to be needed."""
    _files: dict[str, dict[str, File]] = field(default_factory=dict)

    def add_to(self, additions: Additions) -> Additions:
        """Return the additions with the indexes and files that their packages need."""
        pypi = {platform: dict(additions.pypi.get(platform, {})) for platform in self.resolution.choices}
        required = {platform: self._requirements_on(platform, entries) for platform, entries in pypi.items()}
        options = {key: value for key, value in additions.pypi_options.items() if key == "no-build"}
        archives = any(isinstance(extension.source, Archive) for extension in self.settings.extensions)
        others = names_in_other_environments(self.manifest)
        if not (archives or others or any(required.values()) or any(pypi.values())):
            return replace(additions, pypi_options=options)
        self._refuse_other_environments(others)
        for platform, entries in pypi.items():
            in_conda = [*self.resolution.choices[platform].packages]
            in_conda += [
                spec.name for spec in (*additions.conda.get(platform, ()), *self.manifest.user_specs(platform))
            ]
            self._files[platform] = {}
            entries |= self._references(required[platform], platform, set(map(pypi_name, in_conda)))
        return replace(additions, pypi=pypi, pypi_options=self._options() | options)

    def overlooked_any(self, locked: Locked) -> bool:
        """Note the locked packages that a folder owns, and that only a public package or an archive asked for."""
        found = False
        for platform, files in self._files.items():
            noted = self._overlooked.setdefault(platform, set())
            for wheel in locked.lock.wheels.get(platform, {}).values():
                name = canonicalize_name(wheel.name)
                from_index = wheel.location.startswith("http") and name not in {*files, *noted}
                if from_index and self._needs_reference(name, stores=False):
                    noted.add(name)
                    found = True
        return found

    def warn_of_local_files(self) -> None:
        root = self.manifest.project.root
        used = {name: file.url for files in self._files.values() for name, file in files.items()}
        used |= {source.place: source.url for source in (self.index.order if self._files else ()) if source.is_local}
        paths = {name: local_path(url) for name, url in used.items() if url.startswith("file:")}
        if outside := [f"{name} ({path})" for name, path in paths.items() if not path.is_relative_to(root)]:
            log.warning("the lock names files outside the project, which teammates need too: %s", ", ".join(outside))

    def _requirements_on(self, platform: str, entries: Mapping[str, Any]) -> list[Requirement]:
        choice = self.resolution.choices[platform]
        stack = {pin.name: pin.version for pin in choice.wheels}
        declared = select_for_platform(declared_requirements(self.manifest, platform), platform, choice.stack.python)
        overlooked = map(Requirement, sorted(self._overlooked.get(platform, ())))
        return [*as_requirements(entries), *as_requirements(stack), *declared, *overlooked]

    def _needs_reference(self, name: str, *, stores: bool = True) -> bool:
        if name in self.index.indexes.pinned:
            return name not in declared_indexes(self.manifest).pinned
        return bool(self.index.folders_of(name, stores=stores))

    def _references(self, pending: list[Requirement], platform: str, in_conda: set[str]) -> dict[str, Any]:
        """Choose a file for each package that needs one, following the requirements of private packages."""
        fitter, python = IndexFitter.of(self.manifest, self.index), self.resolution.choices[platform].stack.python
        has_folders = self.index.folders or self.index.indexes.pinned
        settled = in_conda | {canonicalize_name(requirement.name) for requirement in pending if requirement.url}
        asked: dict[str, tuple[SpecifierSet, set[str]]] = {}
        while pending and has_folders:
            requirement = pending.pop(0)
            name = str(canonicalize_name(requirement.name))
            limits, extras = asked.get(name, (SpecifierSet(), set()))
            now = (limits & requirement.specifier, extras | requirement.extras)
            if name in settled or requirement.url or now == asked.get(name) or not self.index.is_private(name):
                continue
            asked[name] = now
            file = choose_file(fitter.usable(name, platform, python), now[0])
            if self._needs_reference(name):
                if not file:
                    raise NoStack(
                        f"{name}{now[0]} has no file for {platform} and this Python where your settings put it",
                        cause="package-not-found",
                        evidence=f"no other index may stand in for {self.index.index_of(name)}",
                    )
                self._files[platform][name] = file
            if file and file.tags:
                pending += select_for_platform(self.index.requirements(file) or (), platform, python, now[1])
        references = {}
        for name, file in self._files[platform].items():
            if file.url.startswith("file:") and file.hashes:
                self.index.transport.copy(file.url, file.stated_hashes)
            references[name] = fitter.reference(file) | ({"extras": sorted(asked[name][1])} if asked[name][1] else {})
        return references

    def _options(self) -> dict[str, Any]:
        index, declared, root = self.index, declared_indexes(self.manifest), self.manifest.project.root
        order = list(index.order)
        if any(choice.wheels for choice in self.resolution.choices.values()) and not index.has("torch"):
            order += index.indexes.displaced[:1]
        # A folder that only this user's settings name is written down once the lock depends on it.
        links = [
            source for source in index.folders if source.flat and not (source.personal and source.is_local and order)
        ]
        used = (file.url for files in self._files.values() for file in files.values())
        links += [Source(url.rpartition("/")[0], flat=True) for url in used if url.startswith("file:")]
        links += [
            source
            for extension in self.settings.extensions
            if isinstance(extension.source, Archive) and extension.name
            for source in index.folders_of(extension.name)
            if source.flat
        ]
        if not (order or links or declared.extra):
            raise BadInput(
                "the project needs PyPI packages, and your settings rule out every index",
                fix="name a folder of wheels with pip's find-links, or take no-index out of the settings",
            )
        return write_options(order, links, declared, root)

    def _refuse_other_environments(self, names: Iterable[str]) -> None:
        """Raise if an environment without [feature.provision], and so without its indexes, needs a private package."""
        declared = declared_indexes(self.manifest).sources
        for name in sorted(names):
            if self.index.is_private(name) and (owners := self.index.owners(name)) and owners[0] not in declared:
                where = location_of(owners[0].url, self.manifest.project.root)
                raise BadInput(
                    f"{name} is on a private index that the manifest's other environments do not name",
                    cause="private-package",
                    evidence="pixi would lock a public package of that name for them",
                    fix=f"add {next(iter(where.values()))} to the manifest's own [pypi-options]",
                )
