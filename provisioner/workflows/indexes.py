"""Which Python indexes a command uses: a manifest's, those that a repository's files name, and the user's own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from provisioner.project.manifest import Manifest, declared_indexes, read_options, recorded_indexes
from provisioner.project.project import Project
from provisioner.project.requirements import read_repository_record, stated_requirements
from provisioner.scan.pip_file import Entry
from provisioner.scan.requirements import indexes_in_files, read_requirements
from provisioner.scan.tree import Tree
from provisioner.sources.index import Indexes, Source, default_index
from provisioner.sources.settings import combine, user_indexes


def project_indexes(manifest: Manifest, places: Iterable[Entry] | None = None) -> Indexes:
    """Combine a project's indexes. `places` are those of its requirement files, where they have been read.

    What an earlier change recorded stays, so that a teammate who lacks the setting never locks a public namesake.
    It goes when the file that named it no longer does.
    """
    root, settings = manifest.project.root, manifest.settings
    if places is None and settings and settings.requirements:
        places = stated_requirements(manifest.project, settings).places
    declared, files = declared_indexes(manifest), indexes_in_files(root, places or ())
    earlier = read_options([read_repository_record(manifest.project).pypi_options], root, "").extra
    recorded, user = recorded_indexes(manifest, without=earlier), user_indexes(project=root)
    displaced = (
        (user.main or (Source(default_index()),)) if (files.main or files.no_index) and not declared.main else ()
    )
    if displaced or any(source.url != default_index() for source in declared.main):
        user = replace(user, main=())
    indexes = combine(declared, recorded, files, user)
    known = {default_index(), *(source.url for layer in (declared, recorded, user) for source in layer.sources)}

    def agreed(source: Source) -> Source:
        return replace(source, needs_consent=False) if source.url in known else source

    return replace(
        indexes,
        extra=tuple(map(agreed, indexes.extra)),
        main=tuple(map(agreed, indexes.main)),
        pinned={name: agreed(source) for name, source in indexes.pinned.items()},
        displaced=displaced,
    )


def read_indexes(project: Project) -> Indexes:
    return project_indexes(Manifest.read(project))


def python_indexes(prefix: Path, built: Sequence[Path], listed: Indexes | None = None) -> Indexes:
    """Combine the indexes for a Python of the user's, with those of -r and of the folders to be built."""
    layers = [listed] if listed else []
    layers += [indexes_in_files(folder, read_requirements(Tree(folder), ()).places) for folder in built]
    layers += [indexes_in_files(folder, ()) for folder in (Path.cwd(), prefix)]
    user = user_indexes(prefix=prefix)
    return combine(*layers, replace(user, main=()) if any(layer.main for layer in layers) else user)
