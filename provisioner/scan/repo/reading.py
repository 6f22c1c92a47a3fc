"""A repository as provision takes it: the extensions to build, and the requirements to lock."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from provisioner.extensions import Extension, Folder
from provisioner.scan.repo.extensions import find_extensions
from provisioner.scan.repo.files import names_in
from provisioner.scan.repo.requirements import Requirements, read_requirements
from provisioner.scan.tree import Tree

_LOOKS_LIKE_REQUIREMENTS = re.compile(r".*requirement.*\.txt|(?:env|conda).*\.ya?ml", re.I)


@dataclass(frozen=True, kw_only=True)
class Repo:
    extensions: list[Extension]
    requirements: Requirements
    found: list[str]
    """The folders that count as extensions, whether or not the user has kept them on the list."""
    taken_off: dict[str, str]
    """Those of them that the user has taken off the list, by their package's name."""
    passed_over: list[str]
    other_files: list[str]
    """Files at the top that look like requirements, and that nothing includes."""


def read_repo(
    tree: Tree, recorded: Sequence[Extension] = (), found_before: Collection[str] = (), manifest: str = ""
) -> Repo:
    """The recorded list is the user's: it gains only folders that are newly found, and loses only those that went."""
    found = find_extensions(tree)
    by_folder = {folder_of(extension): extension for extension in found.extensions}
    extensions = []
    for extension in recorded:
        folder = folder_of(extension)
        if folder in by_folder and not extension.name:
            extension = replace(extension, name=by_folder[folder].name)
        if not (folder in found_before and not (tree.root / folder).exists()):
            extensions.append(extension)
    taken = {key for extension in extensions for key in (folder_of(extension), extension.name) if key}
    extensions += [
        extension
        for folder, extension in by_folder.items()
        if folder not in found_before and taken.isdisjoint((folder, extension.name))
    ]
    requirements = read_requirements(tree, list(filter(None, map(folder_of, extensions))), manifest)
    read = {entry.path for entry in requirements.entries} | {"requirements.txt", "environment.yml"}
    near = [*names_in(tree, "."), *(f"requirements/{name}" for name in names_in(tree, "requirements"))]
    alike = filter(_LOOKS_LIKE_REQUIREMENTS.fullmatch, sorted(near))
    # An extension in a submodule that this clone has not fetched is not one that the user took off the list.
    unfetched = [folder for folder in found_before if (tree.root / folder).is_dir() and not names_in(tree, folder)]
    return Repo(
        extensions=extensions,
        requirements=requirements,
        found=sorted({*by_folder, *unfetched}),
        taken_off={
            extension.name: folder
            for folder, extension in by_folder.items()
            if extension.name and extension.name not in {kept.name for kept in extensions}
        },
        passed_over=[folder for folder in found.passed_over if folder not in taken],
        other_files=[name for name in alike if name not in read and (file := tree.read(name)) and file.text.strip()],
    )


def folder_of(extension: Extension) -> str:
    """Empty for one that is fetched."""
    return extension.source.path if isinstance(extension.source, Folder) else ""
