"""Which C++ and CUDA files include which, and on which systems a CUDA build reaches each."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property

from provisioner.port.cpp.preprocessor import Branches
from provisioner.port.cpp.tokens import Tokens
from provisioner.port.edits import EditableFile
from provisioner.rules.stack import Stack
from provisioner.scan.source import EVERYWHERE, NOWHERE, OTHER_SUFFIXES, SourceFile, Systems, is_other_target
from provisioner.scan.tree import LIBRARY, Tree

COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")
SUFFIXES = (*COMPILED, ".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".ipp", ".tpp")

# Every file is read with this, which is far quicker than the lexer and only has to find #include lines.
_INCLUDE = re.compile(r"""//[^\n]*|/\*.*?(?:\*/|\Z)|#[ \t]{0,40}include[ \t]{0,40}[<"]([^>"\n]{1,300})[>"]""", re.S)


def included_headers(source: SourceFile) -> Iterable[str]:
    return filter(None, _INCLUDE.findall(source.text)) if "include" in source.text else ()


class Includes:
    """The given files, and those of the tree that they include, short of well-known libraries."""

    def __init__(self, tree: Tree, paths: Iterable[str]) -> None:
        self._tree = tree
        self.files: dict[str, EditableFile] = {}
        self.included: dict[str, list[tuple[str, list[str]]]] = {}
        """For each file, in order: a header as it is written, and the files of the project that it may be."""
        pending = [path for path in paths if path.lower().endswith(SUFFIXES)]
        seen = set(pending)
        for path in pending:
            if source := tree.read(path):
                self.files[path] = EditableFile.of(source)
                self.included[path] = [(header, self.locate(path, header)) for header in included_headers(source)]
                reached = [file for file in self.children(path) if file not in seen]
                seen.update(reached)
                pending += dict.fromkeys(reached)

    def children(self, path: str) -> Iterator[str]:
        return (file for _, files in self.included.get(path, ()) for file in files)

    @cached_property
    def includers(self) -> dict[str, list[str]]:
        includers: dict[str, list[str]] = {}
        for path in self.included:
            for file in self.children(path):
                includers.setdefault(file, []).append(path)
        return includers

    def with_includers(self, paths: Iterable[str]) -> set[str]:
        return _closure(paths, lambda path: self.includers.get(path, ()))

    def with_included(self, paths: Iterable[str]) -> set[str]:
        return _closure(paths, self.children)

    def compiled_with(self, mark: str) -> set[str]:
        """Return the files that are compiled together with one that matches a regular expression."""
        return self.with_included(
            self.with_includers(path for path, source in self.files.items() if re.search(mark, source.text))
        )

    def lacking(self, gives: Callable[[str], bool]) -> set[str]:
        """Return the files that may be compiled with no header, before or within them, for which `gives` is true."""
        giving = self.with_includers(
            path
            for path, included in self.included.items()
            if any(gives(header) for header, files in included if not files)
        )

        def reached_without(path: str) -> Iterator[str]:
            for header, files in self.included.get(path, ()):
                yield from files
                if not giving.isdisjoint(files) if files else gives(header):
                    return

        # A header that neither includes nor is included is a fragment, and leans on what comes before it.
        unreached = (path for path, included in self.included.items() if included and path not in self.includers)
        tops = [*unreached, *(path for path in self.files if path.endswith(COMPILED))]
        return _closure(tops, reached_without) - giving

    def locate(self, path: str, header: str) -> list[str]:
        """Find the files of the project that a header, included from `path`, may be."""
        header = posixpath.normpath(header.replace("\\", "/"))
        namesakes = self._tree.by_name.get(header.rpartition("/")[2], [])
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), header))
        if beside in self._tree.paths:
            found = [beside]
        else:
            found = [file for file in namesakes if f"/{file}".endswith(f"/{header}")]
            nearest = max((len(posixpath.commonpath([path, file])) for file in found), default=0)
            found = [file for file in found if len(posixpath.commonpath([path, file])) == nearest]
        return [file for file in found if not any(map(LIBRARY.fullmatch, file.split("/")[:-1]))]


def _closure(start: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    pending = list(start)
    found = set(pending)
    while pending:
        new = set(following(pending.pop())) - found
        found |= new
        pending += new
    return found


def reached_systems(
    tree: Tree, includes: Includes, wanted: Collection[str], passed: Mapping[str, str], stack: Stack
) -> dict[str, Systems]:
    """Return, for each of the `wanted` files, the systems on which a chain of #include lines may lead to it."""
    above = includes.with_includers(wanted)
    tops = {path for path in above if path.endswith(COMPILED) or path not in includes.includers}
    # Headers that only include each other have no top.
    tops |= above - includes.with_included(tops)
    if any(not path.endswith(COMPILED) for path in tops):
        tops -= _headers_of_other_targets(tree, includes)

    @cache
    def headers_of(path: str) -> dict[str, Systems] | None:
        """Map each #include of a file to its systems. Return None if the file needs another vendor's headers."""
        text = includes.files[path].text
        tokens = Tokens(text[: text.rfind("include") + 400])
        branches, found = Branches(tokens, passed, stack), dict[str, Systems]()
        outside = {header for header, files in includes.included[path] if not files}
        for index, header in tokens.includes:
            branch = branches.at(index)
            if branch.sure == EVERYWHERE and header in outside and is_other_target(header):
                return None
            found[header] = found.get(header, NOWHERE) | branch.alive
        return found

    reached = dict.fromkeys(above, NOWHERE)
    pending = [(path, EVERYWHERE) for path in tops]
    while pending:
        path, systems = pending.pop()
        if systems <= reached.get(path, EVERYWHERE) or (headers := headers_of(path)) is None:
            continue
        reached[path] |= systems
        for header, files in includes.included[path]:
            pending += [(file, systems & headers.get(header, EVERYWHERE)) for file in files]
    return reached


def _headers_of_other_targets(tree: Tree, includes: Includes) -> set[str]:
    others = (path for path in tree.paths - includes.files.keys() if is_other_target(path))
    sources = filter(None, (tree.read(path) for path in others if path.endswith((*SUFFIXES, *OTHER_SUFFIXES))))
    return {
        file
        for source in sources
        for header in included_headers(source)
        for file in includes.locate(source.path, header)
        if not file.endswith(COMPILED)
    }
