"""provision add and provision remove: an edit of the manifest, then an update that keeps the stack."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.build.targets import describe, label, parse_target
from provisioner.errors import BadInput
from provisioner.extensions import Extension, Folder
from provisioner.project.extensions import refuse_credential
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project
from provisioner.project.requirements import read_repository_record
from provisioner.project.requirements_editing import Kind, without_dependency
from provisioner.project.settings import Settings
from provisioner.resolve.catalog import ChannelCatalog
from provisioner.resolve.request import parse_each, parse_package
from provisioner.resolve.specs import parse_spec
from provisioner.scan.repo.reading import folder_of
from provisioner.workflows.adding import Adding, in_project, with_extension
from provisioner.workflows.change import Changed, apply
from provisioner.workflows.change_options import Change, ChangeOptions, DependencyEdit
from provisioner.workflows.planning import open_catalog
from provisioner.workflows.reporter import Reporter
from provisioner.workflows.requirements.consent import SourceConsent
from provisioner.workflows.requirements.fetched import pinned
from provisioner.workflows.working import working_in


def add(
    project: Project,
    specs: Sequence[str],
    kind: Kind | None,
    options: ChangeOptions,
    reporter: Reporter,
    *,
    build: bool,
) -> Changed:
    """With no kind, a package comes from conda where conda has one that fits. `build` is for new extensions."""
    with working_in(project, dry_run=options.dry_run):
        locked = Locked.read(project)
        catalog, consent = _open(locked, options, reporter)
        adding = Adding(locked=locked, manifest=locked.manifest, settings=locked.settings, catalog=catalog)
        for text in parse_each(specs, parse_package):
            adding.package(text, kind)
        edit = DependencyEdit(saved=locked.manifest, with_versions=adding.with_versions)
        options = replace(options, build=build and adding.settings.extensions != locked.settings.extensions)
        return _apply(adding.manifest, replace(adding.settings, sources=tuple(consent.agreed)), edit, options, reporter)


def add_extensions(
    project: Project, targets: Sequence[str], settings: Sequence[str], options: ChangeOptions, reporter: Reporter
) -> Changed:
    with working_in(project, dry_run=options.dry_run):
        locked = Locked.read(project)
        stored, python = locked.settings, locked.stack(next(iter(locked.plans))).python
        catalog, consent = _open(locked, options, reporter)
        for text in parse_each(targets, str):
            extension = Extension(source=parse_target(text), settings=tuple(settings))
            if isinstance(extension.source, Folder):
                extension = in_project(extension, extension.source, project)
            refuse_credential(describe(extension.source))
            stored = with_extension(stored, pinned(extension, catalog.index, python=python))
        stored = replace(stored, sources=tuple(consent.agreed))
        return _apply(locked.manifest, stored, DependencyEdit(saved=locked.manifest), options, reporter)


def remove(
    project: Project, names: Sequence[str], kind: Kind | None, options: ChangeOptions, reporter: Reporter
) -> Changed:
    with working_in(project, dry_run=options.dry_run):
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
        return _apply(manifest, settings, DependencyEdit(saved=locked.manifest), options, reporter)


def _open(locked: Locked, options: ChangeOptions, reporter: Reporter) -> tuple[ChannelCatalog, SourceConsent]:
    agreed = list(locked.settings.sources)
    consent = SourceConsent(reporter=reporter, yes=options.yes, agreed=agreed, fix="run it again with --yes")
    return open_catalog(locked.manifest, consent.require, offline=options.offline), consent


def _apply(
    manifest: Manifest, settings: Settings, edit: DependencyEdit, options: ChangeOptions, reporter: Reporter
) -> Changed:
    change = Change(
        verb="update",
        manifest=manifest,
        stored=settings,
        request=settings.request,
        keep_stack=True,
        options=options,
        edit=edit,
    )
    return apply(change, reporter)


def _is_called(extension: Extension, name: str, project: Project) -> bool:
    folder = folder_of(extension)
    by_path = bool(folder) and (project.root / folder).resolve() in (Path(name).resolve(), project.root / name)
    return by_path or canonicalize_name(name) == canonicalize_name(extension.name or label(extension.source))


def _not_removable(name: str, locked: Locked) -> BadInput:
    plain = canonicalize_name(name)
    for taken in read_repository_record(locked.project).taken:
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
