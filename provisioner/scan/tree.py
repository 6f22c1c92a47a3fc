"""Walk a project's own files, and read them."""

import logging
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from provisioner.scan.source import OTHER_TARGET, SourceFile

log = logging.getLogger(__name__)

MAX_BYTES = 2_000_000

LIBRARY = re.compile(r"cutlass|cub|cccl|thrust|eigen3?|glm|pybind11|fmt|boost", re.I)
VENDORED = re.compile(
    rf"_?(?:(?:third|3rd)[-_]?part(?:y|ies)|vendor(?:ed|s)?|extern(?:als?)?|deps|dependencies|{LIBRARY.pattern})", re.I
)
PRODUCTS = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|dist|.*\.egg-info|_?build|(?:cmake-)?build[-_.](?:debug|release|temp).*",
    re.I,
)
_NOT_BUILT = re.compile(r"docs?|examples?|samples?|tests?|benchmarks?", re.I)
# A folder that holds one of these is an environment, a cache or a build's output, whatever its name.
MARKERS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt", "CACHEDIR.TAG", ".ninja_log"}
_GENERATED = re.compile(r"(?:#![^\n]*\n)?\s*(?:#|//|/\*)[^\n]*Written by provision")
_ASIDE = re.compile(r"docs?|examples?|samples?|tutorials?|notebooks?|(?:unit_?)?tests?|testing|benchmarks?", re.I)
_NOT_RUN = re.compile(r"setup\.py|conftest\.py|test_.*|.*_test\.py")


def is_product(folder: Path) -> bool:
    """Whether a folder is version control's, an environment or a build's output, and so no input to a build."""
    if folder.name in (".git", ".pixi", "__pycache__", "node_modules") or folder.name.endswith(".egg-info"):
        return True
    built_by_setuptools = folder.name == "build" and any(folder.glob("temp.*"))
    return built_by_setuptools or any(os.path.exists(folder / marker) for marker in MARKERS)


@cache
def _warn_once(path: Path, message: str) -> None:
    """One command reads a tree several times."""
    log.warning("%s", message)


class Tree:
    def __init__(self, root: Path, skip: Collection[str] = (), *, warn: bool = True) -> None:
        """Without `warn`, the caller reports `unread`."""
        self.root, self._warn = root, warn
        self.unread: dict[str, str] = {}
        """The files and folders that were wanted and could not be read, each with the reason."""
        self._skip = {path.replace("\\", "/") for path in skip}

    def read(self, path: str) -> SourceFile | None:
        """None for what is missing, unreadable, too large or our own work."""
        file = os.path.join(self.root, path)
        if path in self._skip or not os.path.isfile(file):
            return None
        try:
            with open(file, "rb") as stream:
                if os.fstat(stream.fileno()).st_size > MAX_BYTES:
                    self.name_unread(path, f"it is larger than {MAX_BYTES // 10**6} MB")
                    return None
                data = stream.read()
        except OSError as error:
            self.name_unread(path, str(error.strerror))
            return None
        source = SourceFile.decode(path, data)
        return None if _GENERATED.match(source.text, 0, 400) else source

    def name_unread(self, path: str, why: str) -> None:
        """Record that something is passed over, and tell the user."""
        self.unread[path] = why
        if self._warn:
            _warn_once(self.root / path, f"{path} is not read: {why}")

    def own_files(self, top: str = "") -> Iterator[str]:
        """The files that the project's build may use, a folder's own before its subfolders', in order of name.

        `top` is a folder to start from, with a final slash.
        """
        return (path for path in self._walk(top, own=True) if not OTHER_TARGET.search(path, len(top)))

    def extension_folders(self) -> list[str]:
        """Every folder with a setup.py that compiles, vendored ones too, each with a final slash."""
        folders = (path.removesuffix("setup.py") for path in self.by_name.get("setup.py", ()))
        return [
            folder
            for folder in folders
            if not any(LIBRARY.fullmatch(name) for name in folder.split("/")) and self._builds_extension(folder)
        ]

    def all_files(self) -> Iterator[str]:
        """Vendored trees, tests and examples too; still no environment, hidden folder or build folder."""
        return self._walk("", own=False)

    def carries(self, header: str) -> bool:
        """Whether a header is in the tree, vendored parts included, or belongs to a submodule, fetched or not."""
        library = header.split("/")[0].lower()
        if any(path.rpartition("/")[2].lower() == library for path in self.submodules):
            return True
        return any(f"/{path}".endswith(f"/{header}") for path in self.by_name.get(header.rpartition("/")[2], ()))

    @cached_property
    def submodules(self) -> set[str]:
        """The paths in .gitmodules. A walk adds those of the nested ones that it meets."""
        return set(self._submodules_of(""))

    def _submodules_of(self, folder: str) -> list[str]:
        source = self.read(f"{folder}.gitmodules")
        paths = re.findall(r"(?mi)^[ \t]*path[ \t]*=(.+)", source.text) if source else []
        return [folder + path.strip().strip('"').rstrip("/") for path in paths]

    @cached_property
    def by_name(self) -> dict[str, list[str]]:
        """The paths of all files, by their last part."""
        paths: dict[str, list[str]] = {}
        for path in self.all_files():
            paths.setdefault(path.rpartition("/")[2], []).append(path)
        return paths

    @cached_property
    def paths(self) -> set[str]:
        return {path for paths in self.by_name.values() for path in paths}

    def _walk(self, top: str, *, own: bool) -> Iterator[str]:
        pending = [top]
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(os.path.join(self.root, folder)) as listing:
                    entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in listing}
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    self.name_unread(folder or ".", str(error.strerror))
                continue
            if folder != top and (not MARKERS.isdisjoint(entries) or (own and self._is_foreign(folder, entries))):
                continue
            if ".gitmodules" in entries:
                self.submodules.update(self._submodules_of(folder))
            names = sorted(entries)
            yield from (folder + name for name in names if not entries[name])
            for name in reversed(names):
                unwanted = (PRODUCTS, VENDORED, _NOT_BUILT) if own else (PRODUCTS,)
                if entries[name] and not any(pattern.fullmatch(name) for pattern in unwanted):
                    pending.append(f"{folder}{name}/")

    def _is_foreign(self, folder: str, names: Collection[str]) -> bool:
        """Whether a folder is another project, which the user need not build.

        Where the top of the tree is an extension, that is the one to build. Otherwise every extension below counts,
        a submodule too.
        """
        repository = ".git" in names or folder[:-1] in self.submodules
        if self.is_extension:
            return repository or "setup.py" in names
        return repository and not self._builds_extension(folder)

    @cached_property
    def is_extension(self) -> bool:
        """Whether the top of the tree has a setup.py that compiles with torch's own builder."""
        return self._builds_extension("")

    def _builds_extension(self, folder: str) -> bool:
        setup = self.read(f"{folder}setup.py")
        return bool(setup and "cpp_extension" in setup.text)


def walk(tree: Tree, endings: tuple[str, ...], *, most: int | None = None) -> Iterator[str]:
    """`most` limits the files and folders that are looked at."""
    pending, seen = deque([""]), 0
    while pending:
        folder = pending.popleft()
        try:
            with os.scandir(os.path.join(tree.root, folder)) as listing:
                entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in islice(listing, most)}
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                tree.name_unread(folder or ".", str(error.strerror))
            continue
        if folder and not MARKERS.isdisjoint(entries):
            continue
        for name in sorted(entries):
            if not entries[name] and name.endswith(endings):
                yield folder + name
            elif entries[name] and not (PRODUCTS.fullmatch(name) or _ASIDE.fullmatch(name)):
                pending.append(f"{folder}{name}/")
        seen += len(entries)
        if most and seen >= most:
            tree.name_unread(f"what follows {folder or './'}", f"imports are checked in the shallowest {most:,} files")
            return


def own_code(paths: Iterable[str]) -> list[str]:
    """List the Python files that are neither vendored, tests nor build scripts."""

    def is_own(path: str) -> bool:
        *folders, name = path.split("/")
        return name.endswith(".py") and not _NOT_RUN.fullmatch(name) and not any(map(VENDORED.fullmatch, folders))

    return list(filter(is_own, paths))
