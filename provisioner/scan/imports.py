"""The modules that a repository's code imports as soon as it starts, and that Python would not find in it."""

import ast
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, TypedDict, cast

from provisioner.scan.python import PythonFile
from provisioner.scan.tree import Tree, own_code

MAX_ENTRIES = 20_000
_MODULE_FILES = (".py", ".pyx", ".so", ".pyd")
_INDENTED = re.compile(r"(?m)^[ \t]+(?:try: *)?(?:import|from) +([A-Za-z_]\w*)(?=[\w.]*(?: +import| +as|,|$))")
_CHANGES_PATH = re.compile(r"\bsys\.path\b|\baddsitedir\b")


@dataclass(frozen=True)
class Import:
    module: str
    place: str
    name: str = field(default="", compare=False)
    """In full, with its dots."""


class _File(TypedDict):
    """What is remembered of one Python file."""

    stamp: list[int]
    imports: dict[str, int]
    """The line of each dotted name. `from a import b` gives "a.b", and `from . import b` gives ".b"."""
    later: dict[str, int]
    """The same for the top-level modules that it imports within a function, a `try` or an `if`."""
    script: bool
    path_words: list[str] | None
    """The folder names that it may add to sys.path. None where it leaves that alone."""


class Code:
    """A repository's Python files. An import within a function, a `try` or an `if` is taken to be optional.

    `remembered` holds each file's imports by its size and time, and is brought up to date. Files within the `foreign`
    folders are read only where an import leads there.
    """

    def __init__(self, tree: Tree, remembered: MutableMapping[str, Any], foreign: Collection[str] = ()) -> None:
        self._tree, self._remembered = tree, remembered
        paths = list(tree.files_ending(_MODULE_FILES, most=MAX_ENTRIES))
        own = own_code(path for path in paths if not path.startswith(tuple(f"{folder}/" for folder in foreign)))
        self._own = {path: file for path in own if (file := self._file(path))}
        self._search = _SearchPath(tree, paths, self._own)

    def outside_imports(self) -> list[Import]:
        """List the modules that Python would not find in the repository, each with its shallowest use."""
        found: dict[str, Import] = {}
        for path, file in self._own.items():
            for name, line in file["imports"].items():
                module = name.partition(".")[0]
                if module and module not in found and self._search.folder_with(name, path, file) is None:
                    found[module] = Import(module, f"{path}:{line}", name)
        return list(found.values())

    @cached_property
    def mentioned(self) -> dict[str, str]:
        """The top-level modules that are imported anywhere, optionally too, each with a place."""
        uses = (
            (path, use)
            for path, file in self._own.items()
            for use in (*file["imports"].items(), *file["later"].items())
        )
        return {name.partition(".")[0]: f"{path}:{line}" for path, (name, line) in reversed(list(uses))}

    def chain(self, targets: Iterable[str]) -> list[Import]:
        """List the outside modules that starting these scripts or modules imports, through the repository's own."""
        return self._follow(targets)[0]

    def reached(self, targets: Iterable[str]) -> list[str]:
        """List the repository's own files that starting them imports."""
        return self._follow(targets)[1]

    def _follow(self, targets: Iterable[str]) -> tuple[list[Import], list[str]]:
        found: dict[str, Import] = {}
        files: list[str] = []
        for target in targets:
            pending = self.files_of(target)
            start = [posixpath.dirname(target)] if target.endswith(".py") else []
            for path in pending:
                file = self._file(path)
                for name, line in file["imports"].items() if file else ():
                    assert file
                    if name.startswith("."):
                        dots = len(name) - len(name.lstrip("."))
                        folder: str | None = posixpath.normpath(posixpath.join(path, *[".."] * dots))
                    else:
                        folder = self._search.folder_with(name, path, file, start)
                    if folder is None:
                        found.setdefault(name, Import(name.partition(".")[0], f"{path}:{line}", name))
                    else:
                        pending += [
                            each for each in self._search.files(folder, name.lstrip(".")) if each not in pending
                        ]
            files += pending
        return list(found.values()), files

    def files_of(self, target: str) -> list[str]:
        """Return the files that a script or a dotted module is, with its packages'. None where it is not here."""
        if target.endswith(".py"):
            return [target] if self._file(target) else []
        folders = ("", "src", *sorted(self._tree.names_in(".")))
        found = (self._search.files(folder, target) for folder in folders if re.fullmatch(r"[\w.]+", target))
        last = target.replace(".", "/")
        return next(
            (files for files in found if files and files[-1].endswith((f"{last}.py", f"{last}/__init__.py"))), []
        )

    def scripts(self) -> list[str]:
        """List the files that are written to be run: with a test of __name__, or imported by nothing."""
        imported = {
            part
            for file in self._own.values()
            for name in (*file["imports"], *file["later"])
            for part in name.split(".")
        }
        stems = {path: posixpath.basename(path).removesuffix(".py") for path in self._own}
        return [
            path
            for path, stem in stems.items()
            if stem != "__init__" and (self._own[path]["script"] or stem not in imported)
        ]

    def packages(self) -> list[str]:
        inits = (path.removeprefix("src/") for path in self._own)
        return [path.partition("/")[0] for path in inits if re.fullmatch(r"\w+/__init__\.py", path)]

    def _file(self, path: str) -> _File | None:
        try:
            status = os.stat(self._tree.root / path)
        except OSError:
            return None
        stamp, known = [status.st_size, status.st_mtime_ns], self._remembered.get(path)
        if not isinstance(known, dict) or known.get("stamp") != stamp or "later" not in known:
            self._remembered[path] = _read(self._tree, path, stamp)
        return cast(_File, self._remembered[path])


class _SearchPath:
    """The folders of a repository that are on sys.path when one of its files runs."""

    def __init__(self, tree: Tree, paths: Collection[str], files: Mapping[str, _File]) -> None:
        self._names = cache(partial(_module_names, tree))
        self._imported = {name.partition(".")[0] for file in files.values() for name in file["imports"]}
        self._with_scripts = {posixpath.dirname(path) for path, file in files.items() if file["script"]}
        changing = [path for path, file in files.items() if file["path_words"] is not None]
        words = {word for path in changing for word in files[path]["path_words"] or ()}
        named = {folder for path in paths for folder in _folders_above(path) if posixpath.basename(folder) in words}
        named |= {word for word in words if word.strip(".") and self._names(word)}
        self._shared = sorted({"", "src", *named, *(folder for path in changing for folder in _folders_above(path))})
        self._own_name = tree.root.name

    def folder_with(self, name: str, path: str, file: _File, first: Sequence[str] = ()) -> str | None:
        """Return the folder on sys.path that holds the dotted `name`, which the file at `path` imports, if any does."""
        module, member, *_ = *name.split("."), ""
        own_folder = posixpath.dirname(path) if file["script"] else ""
        for folder in dict.fromkeys(
            [*first, own_folder, *filter(self._may_start_in, _folders_above(path)), *self._shared]
        ):
            entry, place = self._names(folder).get(module), posixpath.join(folder, module)
            # A wrapper that is named like the package that it imports does not mean itself.
            if entry and (self._is_package(place, member) if entry == module else f"{place}.py" != path):
                return folder
        return ".." if module == self._own_name and self._is_package("", member) else None

    def files(self, folder: str, name: str) -> list[str]:
        """Return the Python files that importing a dotted name from a folder runs."""
        parts, found = name.split(".")[folder == ".." :], list[str]()
        folder = "" if folder in (".", "..") else folder
        for part in parts:
            entry = self._names(folder).get(part)
            if entry != part:
                return found + ([posixpath.join(folder, entry)] if entry and entry.endswith(".py") else [])
            folder = posixpath.join(folder, part)
            found += [f"{folder}/__init__.py"] if "__init__" in self._names(folder) else []
        return found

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
            case ast.ImportFrom(name, names, level):
                imported = ["." * level + ".".join(filter(None, [name, alias.name])) for alias in names]
            case _:
                imported = []
        for name in imported:
            lines.setdefault(name, statement.lineno)
    later = {match[1]: text.count("\n", 0, match.start()) + 1 for match in list(_INDENTED.finditer(text))[:200]}
    about_paths = "\n".join(line for line in text.split("\n") if re.search("(?i)path|dir|__file__", line))
    words = re.findall(r"""(?<=["'/\\])[\w.-]+(?=["'/\\])""", about_paths) if _CHANGES_PATH.search(text) else None
    return _File(stamp=stamp, imports=lines, later=later, script="__main__" in text, path_words=words)
