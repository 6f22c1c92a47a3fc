"""provision add and provision remove: edit the manifest, then update with the same stack."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import BadInput, NoStack
from provisioner.extensions.targets import describe, label, parse_target
from provisioner.pixi.lock import Lock
from provisioner.project.editing import Kind, with_dependency, without_dependency
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project
from provisioner.project.requirements import FittedRequirement, read_repository_record
from provisioner.project.settings import Settings, extension_table, read_extensions, refuse_credential
from provisioner.resolve.catalog import CONDA_FORGE, ChannelCatalog
from provisioner.resolve.request import parse_channel, parse_each, parse_package
from provisioner.resolve.specs import Spec, parse_spec
from provisioner.rules.requirement_syntax import parse_requirement
from provisioner.rules.stack import COMPANIONS
from provisioner.rules.versions import version
from provisioner.scan.package import Package
from provisioner.scan.repository import folder_of
from provisioner.scan.tree import Tree
from provisioner.sources.client import url_hashes
from provisioner.sources.extension import Archive, Extension, Folder
from provisioner.sources.index import is_public
from provisioner.workflows.change import Changed, apply
from provisioner.workflows.change_options import Change, ChangeOptions, DependencyEdit
from provisioner.workflows.context import Context
from provisioner.workflows.planning import open_catalog
from provisioner.workflows.project_lock import working_in
from provisioner.workflows.requirements.conda import CondaSide, no_second_torch, spec_of
from provisioner.workflows.requirements.fetched import pinned
from provisioner.workflows.requirements.index import IndexSide
from provisioner.workflows.requirements.names import pypi_name

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Adding:
    locked: Locked
    manifest: Manifest
    settings: Settings
    catalog: ChannelCatalog
    unlimited: list[tuple[Kind, str]] = field(default_factory=list)

    def package(self, text: str, kind: Kind | None) -> None:
        if "://" in text or text.startswith((".", "git@")) or os.path.isabs(text):
            self._located(text)
            return
        on_pypi = parse_requirement(text) if kind != "conda" else None
        if kind == "pypi" and not on_pypi:
            raise BadInput(f"{text!r} is not a PyPI requirement", evidence='write it like tqdm or "tqdm>=4.66"')
        spec = spec_of(on_pypi.name.lower(), str(on_pypi.specifier)) if on_pypi else parse_spec(text)
        if spec.name in ("torch", "pytorch", "python"):
            flag = f"--{spec.name.removeprefix('py') if spec.name != 'python' else 'python'}"
            number = spec.version.lstrip("=<>~").partition(",")[0].removesuffix(".*")
            fix = f"provision update {flag} {number if version(number) else 'any'}"
            raise BadInput(f"{spec.name} is part of the stack, which provision chooses", fix=fix)
        if spec.name in COMPANIONS:
            log.info("adding %s to the stack, since it has to match torch", spec.name)
            others = (other for other in self.settings.request.packages if parse_spec(other).name != spec.name)
            self.settings = replace(
                self.settings, request=replace(self.settings.request, packages=(*others, str(spec)))
            )
        elif on_pypi and (kind == "pypi" or on_pypi.extras or self._belongs_to_pypi(spec)):
            self._from_pypi(on_pypi)
        elif not (spec.channel or self._conda_has(spec)):
            raise self._not_in_conda(spec, tried_pypi=bool(on_pypi))
        else:
            fields = {"version": spec.version, "build": spec.build, "channel": spec.channel}
            table = {key: value for key, value in fields.items() if value}
            self._put("conda", spec.name, table)
            request = self.settings.request
            if spec.channel and parse_channel(spec.channel) not in (*request.channels, CONDA_FORGE):
                channels = (*request.channels, parse_channel(spec.channel))
                self.settings = replace(self.settings, request=replace(request, channels=channels))

    def with_versions(self, manifest: Manifest, lock: Lock) -> Manifest:
        for kind, name in self.unlimited:
            listed = (lock.packages if kind == "conda" else lock.wheels).values()
            versions = [packages[name].version.partition("+")[0] for packages in listed if name in packages]
            if len(versions) == len(listed):
                manifest = with_dependency(manifest, kind, name, f">={min(versions, key=version)}")
        return manifest

    def _put(self, kind: Kind, name: str, table: Mapping[str, object]) -> None:
        value = str(table["version"]) if list(table) == ["version"] else table
        self.manifest = with_dependency(self.manifest, kind, name, value)
        self.unlimited += [(kind, name)] if value == "*" else []
        log.info("adding %s from %s", name, "conda" if kind == "conda" else "PyPI")

    def _sides(self, without: str) -> list[CondaSide]:
        channels = [*self.manifest.our_channels, *self.manifest.user_channels]
        return [
            CondaSide(
                catalog=self.catalog,
                channels=list(dict.fromkeys(channels)),
                stack=self.locked.stack(platform),
                pins=[
                    spec
                    for spec in (*self.manifest.our_specs(platform), *self.manifest.user_specs(platform))
                    if spec.name != without
                ],
                limits=no_second_torch(self.locked.lock.packages[platform]),
            )
            for platform in self.locked.plans
        ]

    def _belongs_to_pypi(self, spec: Spec) -> bool:
        """A package of conda's must not stand in for a private one of its name."""
        index, name = self.catalog.index, canonicalize_name(spec.name)
        return (not is_public(name) and index.is_private(name)) or (not self._conda_has(spec) and index.has(name))

    def _not_in_conda(self, spec: Spec, *, tried_pypi: bool) -> NoStack:
        sides = self._sides(spec.name)
        builds = [[build for build in side.builds(spec.name) if spec.is_met_by(build)] for side in sides]
        if not all(builds):
            where = ", ".join(sides[0].channels) + " or the Python index" * tried_pypi
            platform = sides[builds.index([])].stack.platform
            return NoStack(f"no package matches {spec} for {platform} on {where}", cause="package-not-found")
        if sides[0].limits and any(needed.split()[0] == "pytorch" for needed in builds[0][-1].depends):
            fix = process.quote(["provision", "add", "--pypi", pypi_name(spec.name) or spec.name])
            return NoStack(f"conda's {spec.name} would bring a second torch beside this project's wheel", fix=fix)
        return NoStack(
            f"{spec} conflicts with the locked stack, or with another of the project's packages",
            fix=process.quote(["provision", "update", "--with", str(spec)]) + "    # may move the stack",
        )

    def _conda_has(self, spec: Spec) -> bool:
        return all(side.builds(spec.name) and side.solve([spec]) for side in self._sides(spec.name))

    def _from_pypi(self, wanted: Requirement) -> None:
        name, limits, platform = canonicalize_name(wanted.name), str(wanted.specifier), next(iter(self.locked.plans))
        if wanted.marker:
            raise BadInput(f"{wanted} has a marker", evidence="in the manifest, put it under [target.PLATFORM] instead")
        in_conda = {pypi_name(conda): package for conda, package in self.locked.lock.packages[platform].items()}
        if (package := in_conda.get(name)) and not (spec := spec_of(package.name, limits)).allows(package.version):
            # pixi holds PyPI to what conda has chosen.
            if self._conda_has(spec):
                self._put("conda", package.name, {"version": spec.version})
                return
        elif not package:
            index = IndexSide.of(self.manifest, self.catalog.index)
            if not index.has(name):
                raise NoStack(
                    f"the Python index has no package {name}", cause="package-not-found", fix="check its name"
                )
            taken = FittedRequirement(name=name, kind="pypi", platform=platform, place="", version=limits)
            if isinstance(archive := index.fit(taken, self.locked.stack(platform).python), Archive):
                log.info("%s has to be compiled, so it is recorded as an extension", name)
                self.settings = with_extension(self.settings, Extension(name=name, source=archive))
                return
        self._put(
            "pypi", name, {"version": limits or "*"} | ({"extras": sorted(wanted.extras)} if wanted.extras else {})
        )

    def _located(self, text: str) -> None:
        """A wheel is pixi's to lock. Sources are an extension, whether or not they compile."""
        address = text.rpartition(" ")[2].strip()
        refuse_credential(address)
        if not address.partition("#")[0].endswith(".whl"):
            extension = Extension(source=parse_target(text))
            if isinstance(extension.source, Folder):
                extension = in_project(extension, extension.source, self.locked.project)
            self.settings = with_extension(self.settings, pinned(extension, self.catalog.index))
            return
        name = canonicalize_name(address.replace("\\", "/").rpartition("/")[2].partition("-")[0])
        if "://" in address and (hashes := url_hashes(address)):
            self.catalog.index.transport.copy(address.partition("#")[0], hashes)
        where = {"url": address} if "://" in address else {"path": _relative(Path(address), self.locked.project)}
        self._put("pypi", name, where)


def in_project(extension: Extension, folder: Folder, project: Project) -> Extension:
    path = _relative(Path(folder.path), project)
    return replace(extension, source=Folder(path), name=Package(Tree(project.root), path).name)


def _relative(path: Path, project: Project) -> str:
    if not path.resolve().is_relative_to(project.root):
        raise BadInput(
            f"{path} is outside the project, so a teammate's clone would not have it",
            fix=f"record its git URL, or build it here alone: {process.quote(['provision', 'build', path])}",
        )
    return path.resolve().relative_to(project.root).as_posix()


def with_extension(settings: Settings, new: Extension) -> Settings:
    """It takes the place of one of the same name or source, and keeps that one's other keys."""
    extensions = list(settings.extensions)
    for at, old in enumerate(extensions):
        if old.source == new.source or (new.name and canonicalize_name(old.name) == new.name):
            extensions[at] = replace(old, name=new.name, source=new.source, settings=new.settings or old.settings)
            break
    else:
        extensions.append(new)
    # What the manifest could not be read back with is refused now.
    return replace(settings, extensions=read_extensions(list(map(extension_table, extensions))))


def add(
    project: Project,
    specs: Sequence[str],
    kind: Kind | None,
    options: ChangeOptions,
    context: Context,
    *,
    build: bool,
) -> Changed:
    """With no kind, a package comes from conda where conda has one that fits. `build` is for new extensions."""
    with working_in(project, dry_run=context.dry_run):
        locked = Locked.read(project)
        catalog = _open(locked, context)
        adding = Adding(locked=locked, manifest=locked.manifest, settings=locked.settings, catalog=catalog)
        for text in parse_each(specs, parse_package):
            adding.package(text, kind)
        edit = DependencyEdit(saved=locked.manifest, with_versions=adding.with_versions)
        options = replace(options, build=build and adding.settings.extensions != locked.settings.extensions)
        return _apply(
            adding.manifest, replace(adding.settings, sources=tuple(context.consent.agreed)), edit, options, context
        )


def add_extensions(
    project: Project, targets: Sequence[str], settings: Sequence[str], options: ChangeOptions, context: Context
) -> Changed:
    with working_in(project, dry_run=context.dry_run):
        locked = Locked.read(project)
        stored, python = locked.settings, locked.stack(next(iter(locked.plans))).python
        catalog = _open(locked, context)
        for text in parse_each(targets, str):
            extension = Extension(source=parse_target(text), settings=tuple(settings))
            if isinstance(extension.source, Folder):
                extension = in_project(extension, extension.source, project)
            refuse_credential(describe(extension.source))
            stored = with_extension(stored, pinned(extension, catalog.index, python=python))
        stored = replace(stored, sources=tuple(context.consent.agreed))
        return _apply(locked.manifest, stored, DependencyEdit(saved=locked.manifest), options, context)


def remove(
    project: Project, names: Sequence[str], kind: Kind | None, options: ChangeOptions, context: Context
) -> Changed:
    with working_in(project, dry_run=context.dry_run):
        locked = Locked.read(project)
        manifest, settings = locked.manifest, locked.settings
        for name in parse_each(names, parse_package):
            less = without_dependency(manifest, (kind,) if kind else ("conda", "pypi"), name)
            kept = tuple(
                text for text in settings.request.packages if kind == "pypi" or parse_spec(text).name != name.lower()
            )
            extensions = tuple(other for other in settings.extensions if kind or not _is_called(other, name, project))
            after = replace(settings, request=replace(settings.request, packages=kept), extensions=extensions)
            if not less and after == settings:
                raise _not_removable(name, locked)
            manifest, settings = less or manifest, after
        return _apply(manifest, settings, DependencyEdit(saved=locked.manifest), options, context)


def _open(locked: Locked, context: Context) -> ChannelCatalog:
    context.consent.recall(locked.settings.sources)
    require = partial(context.consent.require_indexes, fix="run it again with --yes")
    return open_catalog(locked.manifest, require, offline=context.offline)


def _apply(
    manifest: Manifest, settings: Settings, edit: DependencyEdit, options: ChangeOptions, context: Context
) -> Changed:
    change = Change(
        verb="update",
        manifest=manifest,
        stored=settings,
        request=settings.request,
        keep_stack=True,
        options=options,
        context=context,
        edit=edit,
    )
    return apply(change)


def _is_called(extension: Extension, name: str, project: Project) -> bool:
    folder = folder_of(extension)
    by_path = bool(folder) and (project.root / folder).resolve() in (Path(name).resolve(), project.root / name)
    return by_path or canonicalize_name(name) == canonicalize_name(extension.name or label(extension.source))


def _not_removable(name: str, locked: Locked) -> BadInput:
    plain = canonicalize_name(name)
    for taken in read_repository_record(locked.project).requirements:
        if canonicalize_name(taken.name) == plain:
            return BadInput(
                f"{name} comes from {taken.place}", fix="take it out of that file, then run: provision update"
            )
    packages = [name for some in (*locked.lock.packages.values(), *locked.lock.wheels.values()) for name in some]
    there = plain in map(canonicalize_name, packages)
    return BadInput(
        f"{name} is not one of this project's own dependencies or extensions",
        evidence="it is part of the stack, or another package needs it" if there else "",
    )
