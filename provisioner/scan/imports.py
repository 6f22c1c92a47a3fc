"""The modules that a repository's code imports as soon as it starts, and that Python would not find in it."""

import ast
import os
import posixpath
import re
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypedDict

from provisioner.scan.python import PythonFile
from provisioner.scan.tree import Tree, own_code

MAX_ENTRIES = 20_000
_MODULE_FILES = (".py", ".pyx", ".so", ".pyd")
_CHANGES_PATH = re.compile(r"\bsys\.path\b|\baddsitedir\b")


@dataclass(frozen=True)
class Import:
    module: str
    place: str


class _File(TypedDict):
    """What is remembered of one Python file."""

    stamp: list[int]
    imports: dict[str, int]
    """The line of each dotted name. `from a import b` gives "a.b"."""
    script: bool
    path_words: list[str] | None
    """The folder names that it may add to sys.path. None where it leaves that alone."""


def outside_imports(tree: Tree, remembered: MutableMapping[str, Any], foreign: Collection[str] = ()) -> list[Import]:
    """List each with its shallowest use. One within a function, a `try` or an `if` is optional, and is left out.

    `remembered` holds each file's imports by its size and time, and is brought up to date. Files within the `foreign`
    folders are not read.
    """
    paths = list(tree.files_ending(_MODULE_FILES, most=MAX_ENTRIES))
    files: dict[str, _File] = {}
    for path in own_code(path for path in paths if not path.startswith(tuple(f"{folder}/" for folder in foreign))):
        try:
            status = os.stat(tree.root / path)
        except OSError:
            continue
        stamp, known = [status.st_size, status.st_mtime_ns], remembered.get(path)
        if not isinstance(known, dict) or known.get("stamp") != stamp:
            remembered[path] = _read(tree, path, stamp)
        files[path] = remembered[path]
    search = _SearchPath(tree, paths, files)
    found: dict[str, Import] = {}
    for path, file in files.items():
        for name, line in file["imports"].items():
            module = name.partition(".")[0]
            if module not in found and not search.finds(name, path):
                found[module] = Import(module, f"{path}:{line}")
    return list(found.values())


class _SearchPath:
    """The folders of a repository that are on sys.path when one of its files runs."""

    def __init__(self, tree: Tree, paths: Collection[str], files: Mapping[str, _File]) -> None:
        self._files, self._names = files, cache(partial(_module_names, tree))
        self._imported = {name.partition(".")[0] for file in files.values() for name in file["imports"]}
        self._with_scripts = {posixpath.dirname(path) for path, file in files.items() if file["script"]}
        changing = [path for path, file in files.items() if file["path_words"] is not None]
        words = {word for path in changing for word in files[path]["path_words"] or ()}
        named = {folder for path in paths for folder in _folders_above(path) if posixpath.basename(folder) in words}
        self._shared = {"", "src", *named, *(folder for path in changing for folder in _folders_above(path))}
        self._own_name = tree.root.name

    def finds(self, name: str, path: str) -> bool:
        """Tell whether the repository holds the dotted `name` that the file at `path` imports."""
        module, member, *_ = *name.split("."), ""
        if module == self._own_name and self._is_package("", member):
            return True
        own_folder = posixpath.dirname(path) if self._files[path]["script"] else ""
        for folder in {*self._shared, own_folder, *filter(self._may_start_in, _folders_above(path))}:
            entry, place = self._names(folder).get(module), posixpath.join(folder, module)
            # A wrapper that is named like the package that it imports does not mean itself.
            if entry and (self._is_package(place, member) if entry == module else f"{place}.py" != path):
                return True
        return False

    def _is_package(self, folder: str, member: str) -> bool:
        """Tell whether a folder is a package or holds `member`.

        A folder of logs, or a clone, imports too, but is neither.
        """
        return not self._names(folder).keys().isdisjoint(("__init__", member))

    def _may_start_in(self, folder: str) -> bool:
        is_package = "__init__" in self._names(folder) and folder not in self._with_scripts
        return not is_package and self._imported.isdisjoint(folder.split("/"))


def _folders_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _module_names(tree: Tree, folder: str) -> dict[str, str]:
    """Map each name that can be imported from a folder to its file or folder."""
    names = (name for name in sorted(tree.names_in(folder)) if "." not in name or name.endswith(_MODULE_FILES))
    return {name.partition(".")[0]: name for name in names}


def _read(tree: Tree, path: str, stamp: list[int]) -> _File:
    source = tree.read(path)
    text, module = (source.text, PythonFile(source).module) if source else ("", None)
    lines: dict[str, int] = {}
    for statement in module.body if module else ():
        match statement:
            case ast.Import(names):
                imported = [alias.name for alias in names]
            case ast.ImportFrom(str(name), names, 0):
                imported = [f"{name}.{alias.name}" for alias in names]
            case _:
                imported = []
        for name in imported:
            lines.setdefault(name, statement.lineno)
    about_paths = "\n".join(line for line in text.split("\n") if re.search("(?i)path|dir|__file__", line))
    words = re.findall(r"""(?<=["'/\\])[\w.-]+(?=["'/\\])""", about_paths) if _CHANGES_PATH.search(text) else None
    return _File(stamp=stamp, imports=lines, script="__main__" in text, path_words=words)
