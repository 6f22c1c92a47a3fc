"""Read pip's requirements files into entries, with the files that they include."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from optparse import Values
from typing import Literal

from provisioner.scan.tree import Tree

Kind = Literal[
    "name",
    "python",
    "pip",
    "build",
    "constraint",
    "conda",
    "channel",
    "index",
    "extra-index",
    "find-links",
    "no-index",
    "unread",
]
""""build" is needed only to build the package. "unread" could not be read, and its text says why."""
COMPUTED = "part of its requirements is computed when it runs, and is installed with it, outside the lock"
INVALID = "its syntax is not valid"
MAX_FILES = 100
MAX_LINES = 5000
_LONGEST_LINE = 50_000
# Text copied from a web page or a word processor.
_PASTED = str.maketrans({"\xa0": " ", "\t": " ", "\u200b": None, "\ufeff": None, "\u201c": '"', "\u201d": '"'})
_INDEX = re.compile(r"(?:index.url|(?<!\S)-i)[ =]{1,9}(https?://\S+)")


@dataclass(frozen=True)
class Entry:
    """One statement in a repository's files, such as a requirement or an index, with its file and line."""

    path: str
    """Of the file, relative to the project."""
    line: int
    kind: Kind
    text: str
    extra: str = ""
    """The package's extra that it belongs to."""
    settings: tuple[str, ...] = ()
    """pip's --config-settings."""
    hashes: tuple[str, ...] = ()
    """pip's --hash, each as ALGORITHM:DIGEST."""
    variables: tuple[tuple[str, str], ...] = ()
    """Those that an install command sets."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


def inside(folder: str, path: str) -> str | None:
    """Join a path to a folder of the project. Return None where it is a URL or leads out of the project."""
    path = path.replace("\\", "/")
    joined = posixpath.normpath(posixpath.join(folder, path))
    return None if re.match(r"/|~|\w+:", path) or re.match(r"\.\.(/|$)", joined) or "\0" in path else joined


class PipFiles:
    """Reads each file once."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._seen: set[tuple[str, Kind]] = set()

    def file(self, path: str, kind: Kind = "pip") -> Iterator[Entry]:
        import pip_requirements_parser as pip

        if (path, kind) in self._seen or not (source := self._tree.read(path)):
            return
        self._seen.add((path, kind))
        lines = source.text.translate(_PASTED).split("\n")
        if len(lines) > MAX_LINES * 20 or sum("--hash" not in line for line in lines) > MAX_LINES:
            yield Entry(path, 1, "unread", f"it has more than {MAX_LINES} lines")
            return
        for at in (at for at, line in enumerate(lines) if len(line) > _LONGEST_LINE):
            lines[at] = ""
            yield Entry(path, at + 1, "unread", f"it is longer than {_LONGEST_LINE} characters")
        # A blank after a backslash would end the line. pip's pattern for comments is slow on long runs of blanks.
        for line in pip.preprocess("\n".join(re.sub(" {80,}", " ", line.rstrip()) for line in lines)):
            if isinstance(line, pip.TextLine):
                yield from self.line(path, line.line_number, line.line, kind)

    def line(self, path: str, number: int, text: str, kind: Kind = "pip") -> Iterator[Entry]:
        # `conda list --export` writes a file that is often named requirements.txt.
        if exported := re.fullmatch(r"([\w.-]+)=([\w.+!]+)=([\w.]+|<develop>)", text):
            from_pypi = exported[3] == "pypi_0"
            yield Entry(
                path, number, kind if from_pypi else "conda", "==".join(exported.group(1, 2)) if from_pypi else text
            )
            return
        try:
            requirement, options = _parse(text.translate(_PASTED).strip())
        except ValueError:
            yield Entry(path, number, "unread", f"pip would not understand {text[:200]}")
            # Its index still counts, or a public package could stand in for a private one.
            yield from (Entry(path, number, "extra-index", url) for url in _INDEX.findall(text))
            return
        hashes = tuple(sorted(text.lower() for text in options.hashes or ()))
        for wanted in filter(None, [requirement, *options.editables]):
            yield Entry(path, number, kind, wanted, settings=tuple(options.settings or ()), hashes=hashes)
        places: dict[Kind, list[str]] = {
            "index": [options.index_url] if options.index_url else [],
            "extra-index": options.extra_index_urls,
            "find-links": options.find_links,
            "no-index": [""] if options.no_index else [],
        }
        yield from (Entry(path, number, place, url) for place, urls in places.items() for url in urls)
        for target in options.requirements:
            yield from self.included(path, number, target, kind)
        for target in options.constraints:
            yield from self.included(path, number, target, "constraint")

    def included(self, path: str, number: int, target: str, kind: Kind = "pip") -> Iterator[Entry]:
        # conda's manual writes `-r file:requirements.txt`.
        relative = target.removeprefix("file:") if not target.startswith("file:/") else target
        file = inside(posixpath.dirname(path), relative)
        if file is None:
            yield Entry(path, number, "unread", f"{target} is not in the project")
        elif len(self._seen) >= MAX_FILES:
            yield Entry(path, number, "unread", f"more than {MAX_FILES} files are included")
        elif not self._tree.read(file):
            yield Entry(path, number, "unread", f"{target} is missing, unreadable or too large")
        else:
            yield from self.file(file, kind)


def _parse(text: str) -> tuple[str, Values]:
    import pip_requirements_parser as pip

    parser = pip.build_parser()
    parser.add_option("-C", "--config-settings", dest="settings", action="append")
    # pip refuses these two in a file, but people write them, and provision never isolates an extension's build.
    parser.add_option("--no-build-isolation", "--no-deps", action="store_true")
    parser.exit = _refuse
    requirement, rest = pip.break_args_options(text)
    words = shlex.shlex(rest, posix=True)
    # Backslashes are those of Windows paths, and a # is a URL's.
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    options, more = parser.parse_args(list(words))
    if more and not options.editables:
        raise ValueError(text)
    options.editables = [" ".join([*options.editables, *more])] if options.editables else []
    return requirement.strip(), options


def _refuse(status: int, message: str) -> None:
    raise ValueError(message)
