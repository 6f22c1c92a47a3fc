"""An extension to build: what the scan finds, a project records, and `build` takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Folder:
    path: str
    """Relative to the project and with forward slashes where it is recorded, else absolute."""


@dataclass(frozen=True)
class Git:
    url: str
    revision: str = ""
    """A full commit where it is recorded."""
    subdirectory: str = ""


@dataclass(frozen=True)
class Archive:
    """A source archive on the Python index."""

    requirement: str
    """NAME==VERSION where it is recorded."""
    sha256: str = ""
    is_wheel: bool = False
    """Whether it is a pure Python wheel, which is installed as it is."""


@dataclass(frozen=True, kw_only=True)
class Extension:
    name: str = ""
    """The package's name, where it is known before the build."""
    source: Folder | Git | Archive
    editable: bool = True
    """Whether a folder's Python files are imported where they lie."""
    settings: tuple[str, ...] = ()
    """KEY=VALUE pairs for the build backend."""
    variables: Mapping[str, str] = field(default_factory=dict)
    patches: tuple[str, ...] = ()
    """Hand-written patches, relative to the project. They are applied to a copy of the sources."""
    platforms: tuple[str, ...] = ()
    """Where it is built. Empty for all of the project's."""
