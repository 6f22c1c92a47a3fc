"""The record of one built wheel. It holds no path of a checkout, so it is true on any machine."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from provisioner.extensions.request import Binary


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a build depended on: the questions of `Snapshot`, each with a digest of its answer."""

    compiled: Mapping[str, str] = field(default_factory=dict)
    packaged: Mapping[str, str] = field(default_factory=dict)
    """What is only copied into the wheel. An editable install reads it where it lies, so it may change."""
    made: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What the build puts among the sources, with the contents that it may have. A compiled module may have any."""
    searched: Sequence[str] = ()
    """The headers and libraries that compilers and linkers were told to look for."""
    unknown: str = ""
    """Why these may not be all the inputs, if so."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a wheel's files lie among the sources. Paths are relative."""

    packages: Mapping[str, str]
    """The folder or file of each top-level module."""
    placed: Mapping[str, str]
    """The files of those packages that the build made, each with its place."""
    links: Mapping[str, str] = field(default_factory=dict)
    """The links that the build made among the sources, each with what it names."""


@dataclass(frozen=True, kw_only=True)
class WheelRecord:
    name: str
    version: str
    requires: Sequence[str]
    wheel: str
    """The file's name."""
    sha256: str
    binaries: Sequence[Binary]
    """Their paths are relative to site-packages."""
    packages: Sequence[str]
    """Its top-level names."""
    inputs: Inputs
    variable_names: Sequence[str]
    """Those that the build looked up."""
    variables: str
    """A digest of their values."""
    layout: Layout | None
    """None where it cannot be installed as editable."""
    tools: Sequence[str] = ()
    """The build tools that were fetched for it, each at its version."""
    compiles: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)
    """For each source file, the flags that an editor needs. Each is an option with its value."""

    def as_data(self) -> dict[str, Any]:
        binaries = [{**asdict(binary), "path": binary.path.as_posix()} for binary in self.binaries]
        layout = vars(self.layout) if self.layout else None
        return {**vars(self), "binaries": binaries, "inputs": vars(self.inputs), "layout": layout}

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "WheelRecord":
        binaries = [
            replace(Binary(**binary), path=Path(binary["path"]), architectures=tuple(binary["architectures"] or ()))
            for binary in data["binaries"]
        ]
        layout = Layout(**data["layout"]) if data["layout"] else None
        return cls(**{**data, "binaries": binaries, "inputs": Inputs(**data["inputs"]), "layout": layout})
