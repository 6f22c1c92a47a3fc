"""Find a repository's extensions, the order to build them in, and the requirements to lock."""

import graphlib
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from provisioner.rules.known_packages import KnownPackages
from provisioner.scan.declarations import LOOKS_LIKE_REQUIREMENTS, Declarations
from provisioner.scan.imports import MAX_ENTRIES
from provisioner.scan.metadata import METADATA, read_folder
from provisioner.scan.package import Package
from provisioner.scan.requirements import Requirement, Requirements, classify, read_requirements
from provisioner.scan.switches import needed_switches
from provisioner.scan.tree import VENDORED, Tree, own_code
from provisioner.sources.extension import Extension, Folder

_IMPORT = re.compile(r"^([ \t]*)(?:from|import)[ \t]+([\w., \t]+)", re.M)


@dataclass(frozen=True, kw_only=True)
class FoundExtensions:
    extensions: list[Extension]
    passed_over: list[str]
    """Folders that compile, and that the repository does not seem to use."""


def find_extensions(tree: Tree, declarations: Declarations | None = None) -> FoundExtensions:
    """Find the folders that requirements name, and those that compile, but for examples, tests and vendored copies."""
    paths = list(tree.files_ending((".py", "pyproject.toml")))
    declarations = declarations or Declarations()
    named = _find_required_folders(tree, declarations)
    folders = (posixpath.dirname(path) or "." for path in paths if posixpath.basename(path) in METADATA)
    packages = {folder: Package(tree, folder) for folder in folders}
    chosen: dict[str, Requirement | None] = dict(named)
    passed_over = []
    if "." in packages and any(re.fullmatch(r"src/\w+/__init__\.py", path) for path in paths) and packages["."].name:
        chosen.setdefault(".", None)  # Its code imports only once it is installed.
    compiled = [folder for folder, package in packages.items() if package.compiles]
    imports = _Imports(tree, paths)
    for folder in compiled:
        within = [other for other in compiled if other != folder and (other == "." or folder.startswith(f"{other}/"))]
        vendored = any(VENDORED.fullmatch(part) for part in folder.split("/"))
        submodule = folder in tree.submodules and set(within) <= {"."} and packages[folder].builds_with_torch
        if not (within or vendored) or submodule or imports.any_of(packages[folder].modules, outside=folder):
            chosen.setdefault(folder, None)
        elif folder not in chosen:
            passed_over.append(folder)
    for folder in _find_unused([each for each in compiled if each in chosen], named, declarations, packages, imports):
        passed_over.append(folder)
        del chosen[folder]
    chosen |= dict.fromkeys(_find_required_by_name(tree, list(chosen), packages))
    passed_over = [folder for folder in passed_over if folder not in chosen]
    extensions: dict[str, Extension] = {}
    for folder, asked in chosen.items():
        name = Package(tree, folder).name
        variables = needed_switches(tree.setup_script(folder)) | dict(asked.variables if asked else ())
        extension = Extension(
            name=name, source=Folder(folder), settings=asked.settings if asked else (), variables=variables
        )
        if extensions.setdefault(name or f"/{folder}", extension) is not extension:
            passed_over.append(folder)
    return FoundExtensions(extensions=list(extensions.values()), passed_over=passed_over)


def _find_unused(
    compiled: Sequence[str],
    named: Collection[str],
    declarations: Declarations,
    packages: Mapping[str, Package],
    imports: "_Imports",
) -> list[str]:
    """Find the extensions that the instructions call optional, or that nothing imports while others are in use."""
    optional = {posixpath.normpath(entry.text.partition("[")[0]) for entry in declarations.optional}
    doubtful = [folder for folder in compiled if folder != "." and folder not in named]
    if not (doubtful and (compiled[1:] or optional)):
        return []
    # Each folder on the way may be the name by which the code imports it.
    used = [
        each
        for each in doubtful
        if imports.any_of({*packages[each].modules, *each.split("/")[1:]}, outside=each, at_start=each in optional)
    ]
    some_are_used = len(used) + len(compiled) > len(doubtful)
    return [folder for folder in doubtful if folder not in used and (some_are_used or folder in optional)]


def find_own_copies(tree: Tree, known: KnownPackages) -> dict[str, str]:
    """Return the folder of each known CUDA package that a repository has itself, if only as an empty submodule."""
    scripts = (path for path in tree.files_ending(METADATA, most=MAX_ENTRIES) if posixpath.basename(path) in METADATA)
    folders = dict.fromkeys(posixpath.dirname(path) or "." for path in scripts)
    names = {folder: Package(tree, folder).name or posixpath.basename(folder) for folder in folders}
    names |= {folder: posixpath.basename(folder) for folder in sorted(tree.submodules) if not tree.names_in(folder)}
    found = ((known.special(name), folder) for folder, name in reversed(names.items()))
    return {package.name: folder for package, folder in found if package}


def required_names(tree: Tree, folder: str) -> set[str]:
    """Return the packages and folders that a folder requires, and those that its setup.py imports."""
    entries = [entry for entry in read_folder(tree, folder, ("requirements.txt", *METADATA)) if not entry.extra]
    required = {wanted.name or wanted.location for wanted in classify(tree, {folder: entries}).packages}
    return required | {canonicalize_name(module) for module in Package(tree, folder).setup_imports}


def in_build_order(extensions: Sequence[Extension], needs: Mapping[int, Collection[str]]) -> list[Extension]:
    """Put each extension after those that it needs, and otherwise keep the order. `needs` is keyed by position."""
    index: dict[str, int] = {}
    for at, extension in enumerate(extensions):
        index |= {key: at for key in (canonicalize_name(extension.name), folder_of(extension)) if key}
    before = {at: {index[name] for name in needs.get(at, ()) if name in index} - {at} for at in range(len(extensions))}
    while True:
        sorter = graphlib.TopologicalSorter(before)
        try:
            sorter.prepare()
            break
        except graphlib.CycleError as error:
            cycle = error.args[1]
            before[min(cycle)] -= set(cycle)
    ready: set[int] = set()
    order: list[int] = []
    while sorter.is_active():
        ready.update(sorter.get_ready())
        order.append(min(ready))
        ready.remove(order[-1])
        sorter.done(order[-1])
    return [extensions[at] for at in order]


def _find_required_folders(tree: Tree, declarations: Declarations) -> dict[str, Requirement]:
    """Return the folders that requirements and instructions name."""
    named: dict[str, Requirement] = {}
    pending = ["."]
    while pending:
        folder = pending.pop(0)
        entries = [entry for entry in read_folder(tree, folder) if not entry.extra]
        stated = {folder: entries}
        for start, more in (*declarations.files.items(), (".", declarations.firm)) if folder == "." else ():
            stated[start] = [*stated.get(start, ()), *more]
        for wanted in classify(tree, stated).packages:
            if wanted.kind == "folder" and wanted.location not in named:
                named[wanted.location] = wanted
                pending.append(wanted.location)
    return named


def _find_required_by_name(tree: Tree, chosen: Sequence[str], packages: Collection[str]) -> list[str]:
    """Find the repository's own packages that it requires. The index may have a stranger's under the same name."""
    others = [folder for folder in packages if not any(map(VENDORED.fullmatch, folder.split("/")))]
    by_name = {Package(tree, folder).name: folder for folder in reversed([*chosen, *others]) if folder != "."}
    reached = list(dict.fromkeys([".", *chosen]))
    for folder in reached if by_name else ():
        required = (by_name.get(name) for name in sorted(required_names(tree, folder)) if name)
        reached += [other for other in required if other and other not in reached]
    return [folder for folder in reached[1:] if folder not in chosen]


class _Imports:
    """The words in the import statements of a repository's own code. The files are read only if someone asks."""

    def __init__(self, tree: Tree, paths: Iterable[str]) -> None:
        self._tree, self._paths = tree, own_code(paths)
        self._words: dict[tuple[str, bool], set[str]] = {}

    def any_of(self, modules: Collection[str], *, outside: str, at_start: bool = False) -> bool:
        """With `at_start`, an indented import does not count."""
        wanted = {module.lower() for module in modules}
        for path in self._paths:
            if (path, at_start) not in self._words:
                source = self._tree.read(path)
                lines = _IMPORT.findall(source.text.lower()) if source else []
                texts = (text for indent, text in lines if not (at_start and indent))
                self._words[path, at_start] = set(re.findall(r"\w+", " ".join(texts)))
            if not path.startswith(f"{outside}/") and wanted & self._words[path, at_start]:
                return True
        return False


@dataclass(frozen=True, kw_only=True)
class Repo:
    extensions: list[Extension]
    requirements: Requirements
    declarations: Declarations
    found: list[str]
    """The folders that count as extensions, whether or not the user has kept them on the list."""
    taken_off: dict[str, str]
    """Those of them that the user has taken off the list, by their package's name."""
    passed_over: list[str]
    other_files: list[str]
    """Files at the top that look like requirements, and that nothing includes."""


def read_repo(
    tree: Tree,
    recorded: Sequence[Extension] = (),
    found_before: Collection[str] = (),
    manifest: str = "",
    declarations: Declarations | None = None,
) -> Repo:
    """Read the extensions and requirements. The recorded list gains only new folders, and loses only deleted ones."""
    found = find_extensions(tree, declarations)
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
    requirements = read_requirements(tree, list(filter(None, map(folder_of, extensions))), manifest, declarations)
    read = {entry.path for entry in requirements.entries} | {"requirements.txt", "environment.yml"}
    near = [*tree.names_in("."), *(f"requirements/{name}" for name in tree.names_in("requirements"))]
    alike = filter(LOOKS_LIKE_REQUIREMENTS.fullmatch, sorted(near))
    # An extension in a submodule that this clone has not fetched is not one that the user took off the list.
    unfetched = [folder for folder in found_before if (tree.root / folder).is_dir() and not tree.names_in(folder)]
    return Repo(
        extensions=extensions,
        requirements=requirements,
        declarations=declarations or Declarations(),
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
    """Return an extension's folder, or "" for one that is fetched."""
    return extension.source.path if isinstance(extension.source, Folder) else ""
