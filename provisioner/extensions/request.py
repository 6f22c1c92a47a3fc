"""The options and the result of a build, and the variables that it runs with."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from provisioner.extensions.targets import label
from provisioner.findings import Finding
from provisioner.portable.common import architecture_variables, parse_architectures
from provisioner.rules.known_packages import KnownPackages, known_packages
from provisioner.rules.versions import Version
from provisioner.rules.wanted import fill
from provisioner.sources.extension import Extension, Folder

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient
    from provisioner.sources.index import Indexes

Warn = Callable[[Iterable[Finding]], None]
Status = Literal["built", "stored", "current", "prebuilt"]
Loading = Literal["loaded", "loaded-with-stub", "needs-driver", "failed"]
_ARCHITECTURES = "TORCH_CUDA_ARCH_LIST"


@dataclass(frozen=True)
class Editable:
    """Installed so that Python files are imported from the source folder."""


@dataclass(frozen=True)
class Copy:
    """Installed whole."""


@dataclass(frozen=True)
class WheelDir:
    """Not installed: the wheel goes into a folder."""

    folder: Path


Destination = Editable | Copy | WheelDir


@dataclass(frozen=True, kw_only=True)
class Options:
    root: Path
    """What folders and patches are relative to, and where the result has to import."""
    logs: Path
    port: bool = False
    force: bool = False
    """Compile, even where the installed or a stored build would do."""
    dependencies: bool = True
    recorded: bool = False
    """Whether a project's manifest lists the extensions."""
    imports_later: bool = False
    """Whether a package that does not import is left to the probe of the entry points, which can repair it."""
    shares_sources: bool = False
    """Whether other stacks build from the same folders, so that no binary may be put among the sources."""
    jobs: int | None = None
    offline: bool = False
    stamp: str = ""
    """A digest of the project's activation settings. When it changes, an installed build is checked in full."""
    command: Callable[..., str] | None = None
    """Returns the user's own command with more flags, for advice."""
    indexes: Callable[[], "Indexes"] | None = None
    """Reads where archives, requirements and build tools come from. By default, the user's own settings say."""
    prefix: Path | None = None
    """The user's own environment, whose pip.conf counts. None in a project."""
    known: KnownPackages = field(default_factory=known_packages)

    @property
    def is_project(self) -> bool:
        return self.prefix is None

    @cached_property
    def index(self) -> "IndexClient":
        from provisioner.sources.client import IndexClient
        from provisioner.sources.settings import user_indexes

        return IndexClient(self.indexes or user_indexes, self.root, offline=self.offline, prefix=self.prefix)


@dataclass(frozen=True, kw_only=True)
class Binary:
    path: Path
    module: str
    loading: Loading
    architectures: tuple[str, ...]
    """In torch's spelling."""


@dataclass(frozen=True, kw_only=True)
class LabelledWheel:
    path: Path
    name: str
    version: str
    torch: str
    """Its requirement on torch."""
    glibc: Version
    """The oldest that it runs on. Empty where it holds no Linux binary."""
    architectures: Sequence[str]
    """The device code that all of its CUDA binaries have."""
    replaced: bool


@dataclass(frozen=True, kw_only=True)
class Built:
    name: str
    version: str
    status: Status
    editable: bool
    jobs: int
    binaries: list[Binary]
    log: Path
    wheel: LabelledWheel | None = None
    """What was written to a WheelDir."""
    origin: str = ""
    """Where a prebuilt wheel came from."""


def destination(extension: Extension) -> Editable | Copy:
    return Editable() if extension.editable and isinstance(extension.source, Folder) else Copy()


def folder_of(source: Folder, options: Options) -> Path:
    return Path(os.path.realpath(options.root / source.path))


def log_path(extension: Extension, options: Options) -> Path:
    name = label(extension.source)
    if isinstance(extension.source, Folder):
        folder = folder_of(extension.source, options)
        # Several extensions of one repository may lie in folders of one name.
        name = "-".join(folder.relative_to(options.root).parts) if options.root in folder.parents else folder.name
    plain = re.sub(r"[^\w.-]", "_", name)[-60:]
    return options.logs / f"build-{plain}.log"


def package_variables(architectures: Sequence[str], known: KnownPackages) -> dict[str, str]:
    numbers = architecture_variables(list(architectures))["CUDAARCHS"]
    capabilities = ";".join(entry.removesuffix("+PTX").removesuffix("a") for entry in architectures)
    values = {"architectures": numbers, "capabilities": capabilities}
    return {name: fill(value, **values) for name, value in known.variables().items()}


def build_variables(activated: Mapping[str, str], extension: Extension, known: KnownPackages) -> dict[str, str]:
    """Return a build's variables: the extension's over the user's over ours. The architectures are always ours."""
    listed = architectures({**activated, **extension.variables})
    ours = package_variables(listed, known)
    chosen = {name for name, value in known.variables().items() if value != ours[name]}
    kept = {name: value for name, value in ours.items() if value and (name in chosen or name not in activated)}
    own = architecture_variables(listed) if listed and _ARCHITECTURES in extension.variables else {}
    return {**activated, **kept, **own, **extension.variables}


def architectures(variables: Mapping[str, str]) -> list[str]:
    """Return the architecture list. It is empty where names such as Ampere stand for numbers."""
    try:
        return parse_architectures(variables.get(_ARCHITECTURES, ""))
    except ValueError:
        return []
