"""Walk a project's own files, and read them."""

import logging
import os
import posixpath
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from provisioner.scan.python import PythonFile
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
_NOT_THE_PROGRAM = re.compile(
    r"docs?|examples?|samples?|tutorials?|notebooks?|(?:unit_?)?tests?|testing|benchmarks?", re.I
)
_NOT_RUN = re.compile(r"setup\.py|conftest\.py|test_.*|.*_test\.py")


def is_product(folder: Path) -> bool:
    """Tell whether a folder is version control's, an environment or a build's output, and so no input to a build."""
    if folder.name in (".git", ".pixi", "__pycache__", "node_modules") or folder.name.endswith(".egg-info"):
        return True
    built_by_setuptools = folder.name == "build" and any(folder.glob("temp.*"))
    return built_by_setuptools or any(os.path.exists(folder / marker) for marker in MARKERS)


@cache
def _warn_once(path: Path, message: str) -> None:
    """Warn only once, although a command reads a tree several times."""
    log.warning("%s", message)


class Tree:
    def __init__(self, root: Path, skip: Collection[str] = (), *, warn: bool = True) -> None:
        """Without `warn`, the caller reports `unread`."""
        self.root, self._warn = root, warn
        self.unread: dict[str, str] = {}
        """The files and folders that were wanted and could not be read, each with the reason."""
        self._skip = {path.replace("\\", "/") for path in skip}
        self._setup_scripts: dict[str, PythonFile | None] = {}

    def read(self, path: str) -> SourceFile | None:
        """Read a file. Return None if it is missing, unreadable, too large or written by provision."""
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

    def setup_script(self, folder: str) -> PythonFile | None:
        """Read a folder's setup.py, once."""
        path = posixpath.normpath(posixpath.join(folder, "setup.py"))
        if path not in self._setup_scripts:
            source = self.read(path)
            self._setup_scripts[path] = PythonFile(source) if source else None
        return self._setup_scripts[path]

    def names_in(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except OSError:
            return []

    def name_unread(self, path: str, why: str) -> None:
        """Record that something is passed over, and tell the user."""
        self.unread[path] = why
        if self._warn:
            _warn_once(self.root / path, f"{path} is not read: {why}")

    def own_files(self, top: str = "") -> Iterator[str]:
        """List the files that the project's build may use, a folder's own before its subfolders', in order of name.

        `top` is a folder to start from, with a final slash.
        """
        return (path for path in self._files(top, own=True) if not OTHER_TARGET.search(path, len(top)))

    def extension_folders(self) -> list[str]:
        """List the folders whose setup.py uses torch's builder, vendored ones too, each with a final slash."""
        folders = (path.removesuffix("setup.py") for path in self.by_name.get("setup.py", ()))
        return [
            folder
            for folder in folders
            if not any(LIBRARY.fullmatch(name) for name in folder.split("/")) and self._builds_extension(folder)
        ]

    def all_files(self) -> Iterator[str]:
        """List vendored trees, tests and examples too, but no environment, hidden folder or build folder."""
        return self._files("", own=False)

    def files_ending(self, endings: tuple[str, ...], *, most: int | None = None) -> Iterator[str]:
        """List such files outside tests, examples and docs, shallowest first. `most` limits the entries looked at."""
        for folder, names in self._walk("", (PRODUCTS, _NOT_THE_PROGRAM), shallowest_first=True, most=most):
            yield from (folder + name for name in names if name.endswith(endings))

    def carries(self, header: str) -> bool:
        """Tell whether a header is in the tree, vendored parts included, or belongs to a submodule, fetched or not."""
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

    def _files(self, top: str, *, own: bool) -> Iterator[str]:
        skipped = (PRODUCTS, VENDORED, _NOT_BUILT) if own else (PRODUCTS,)
        for folder, names in self._walk(top, skipped, own_only=own):
            if ".gitmodules" in names:
                self.submodules.update(self._submodules_of(folder))
            yield from (folder + name for name in names)

    def _walk(
        self,
        top: str,
        skipped: Sequence[re.Pattern[str]],
        *,
        own_only: bool = False,
        shallowest_first: bool = False,
        most: int | None = None,
    ) -> Iterator[tuple[str, list[str]]]:
        """Yield each folder, with a final slash, and its files' names in order. Links to folders are not followed."""
        pending, seen = deque([top]), 0
        while pending:
            folder = pending.popleft()
            try:
                with os.scandir(os.path.join(self.root, folder)) as listing:
                    is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in islice(listing, most)}
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    self.name_unread(folder or ".", str(error.strerror))
                continue
            if folder != top and (MARKERS & is_folder.keys() or (own_only and self._is_foreign(folder, is_folder))):
                continue
            names = sorted(is_folder)
            yield folder, [name for name in names if not is_folder[name]]
            below = [
                f"{folder}{name}/"
                for name in names
                if is_folder[name] and not any(pattern.fullmatch(name) for pattern in skipped)
            ]
            if shallowest_first:
                pending.extend(below)
            else:
                pending.extendleft(reversed(below))
            seen += len(names)
            if most and seen >= most:
                why = f"imports are checked in the shallowest {most:,} files"
                self.name_unread(f"what follows {folder or './'}", why)
                return

    def _is_foreign(self, folder: str, names: Collection[str]) -> bool:
        """Tell whether a folder is another project, which the user need not build.

        Where the top of the tree is an extension, that is the one to build. Otherwise every extension below counts,
        a submodule too.
        """
        repository = ".git" in names or folder[:-1] in self.submodules
        if self._builds_extension(""):
            return repository or "setup.py" in names
        return repository and not self._builds_extension(folder)

    def _builds_extension(self, folder: str) -> bool:
        """Tell whether a folder has a setup.py that compiles with torch's own builder."""
        script = self.setup_script(folder)
        return script is not None and script.mentions("cpp_extension")


def own_code(paths: Iterable[str]) -> list[str]:
    """List the Python files that are neither vendored, tests nor build scripts."""

    def is_own(path: str) -> bool:
        *folders, name = path.split("/")
        return name.endswith(".py") and not _NOT_RUN.fullmatch(name) and not any(map(VENDORED.fullmatch, folders))

    return list(filter(is_own, paths))
