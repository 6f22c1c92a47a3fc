"""Telling pixi where each PyPI package comes from, so that its lock agrees with the index client."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput, NoStack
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
from provisioner.project.settings import Settings
from provisioner.resolve.search import Resolution
from provisioner.rules.requirement_syntax import select_for_platform
from provisioner.sources.client import IndexClient, stated_hashes
from provisioner.sources.extension import Archive
from provisioner.sources.index import File, Source, choose_file, local_path
from provisioner.workflows.requirements.index import IndexSide
from provisioner.workflows.requirements.names import pypi_name

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class LockSources:
    """pixi takes a name from the first index that has it, but lets every index compete with a folder of links.

    So a package that a folder owns, or that is tied to one index, is written into the manifest as one file.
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
        wanted = {platform: self._wanted(platform, entries) for platform, entries in pypi.items()}
        options = {key: value for key, value in additions.pypi_options.items() if key == "no-build"}
        archives = any(isinstance(extension.source, Archive) for extension in self.settings.extensions)
        others = names_in_other_environments(self.manifest)
        if not (archives or others or any(wanted.values()) or any(pypi.values())):
            return replace(additions, pypi_options=options)
        self._refuse_other_environments(others)
        for platform, entries in pypi.items():
            in_conda = [*self.resolution.choices[platform].packages]
            in_conda += [
                spec.name for spec in (*additions.conda.get(platform, ()), *self.manifest.user_specs(platform))
            ]
            self._files[platform] = {}
            entries |= self._references(wanted[platform], platform, set(map(pypi_name, in_conda)))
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

    def _wanted(self, platform: str, entries: Mapping[str, Any]) -> list[Requirement]:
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
        side, python = IndexSide.of(self.manifest, self.index), self.resolution.choices[platform].stack.python
        has_folders = self.index.folders or self.index.indexes.pinned
        settled = in_conda | {canonicalize_name(wanted.name) for wanted in pending if wanted.url}
        asked: dict[str, tuple[SpecifierSet, set[str]]] = {}
        while pending and has_folders:
            wanted = pending.pop(0)
            name = str(canonicalize_name(wanted.name))
            limits, extras = asked.get(name, (SpecifierSet(), set()))
            now = (limits & wanted.specifier, extras | wanted.extras)
            if name in settled or wanted.url or now == asked.get(name) or not self.index.is_private(name):
                continue
            asked[name] = now
            file = choose_file(side.usable(name, platform, python), now[0])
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
                self.index.transport.copy(file.url, stated_hashes(file))
            references[name] = side.reference(file) | ({"extras": sorted(asked[name][1])} if asked[name][1] else {})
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
        """Those without [feature.provision] do not get its indexes, and pixi locks them too."""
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
