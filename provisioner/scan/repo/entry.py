"""One thing that a requirements file or a package's metadata states."""

import posixpath
import re
from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True)
class Entry:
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

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


def inside(folder: str, path: str) -> str | None:
    """A path as seen from a folder of the project, or None where it is a URL or leads out of the project."""
    path = path.replace("\\", "/")
    joined = posixpath.normpath(posixpath.join(folder, path))
    return None if re.match(r"/|~|\w+:", path) or re.match(r"\.\.(/|$)", joined) or "\0" in path else joined
