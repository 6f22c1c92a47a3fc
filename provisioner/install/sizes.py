"""Work out how much a stack downloads, and how far a running pixi has got."""

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.errors import Unreachable
from provisioner.install.downloads import (
    UNPACKED,
    UNPACKED_WHEEL,
    Caches,
    Download,
    as_downloads,
    locked_downloads,
    show_hosts,
    total_size,
    with_sizes,
)
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.project.pypi import LockedRequirement
from provisioner.resolve.search import Resolution
from provisioner.resolve.trial import Choice
from provisioner.rules.requirement_syntax import select_for_platform
from provisioner.rules.versions import Version
from provisioner.sources.index import File, Index, choose_file

# An unfinished download never shows as more than this share of its size.
_NEARLY = 0.95


@dataclass(frozen=True, kw_only=True)
class StackSize:
    packages: int
    download: int
    """In bytes, less what this machine has cached."""
    disk: int
    complete: bool
    """Whether every file and its size are known."""


def locked_sizes(locked: Locked, index: Index) -> dict[str, StackSize]:
    """Return the size of each platform's locked packages."""
    files = {platform: locked_downloads(locked, platform) for platform in locked.plans}
    show_hosts(locked.project, [file for some in files.values() for file in some if not file.is_conda])
    return {platform: _measure(some, platform, locked.project, index) for platform, some in files.items()}


def planned_sizes(resolution: Resolution, project: Project, index: Index) -> dict[str, StackSize]:
    """Return the size of each platform's stack before there is a lock."""
    sizes = {}
    for platform, choice in resolution.choices.items():
        wheels, complete = _stack_wheels(choice, platform, index)
        sizes[platform] = _measure(as_downloads(choice.packages.values(), wheels), platform, project, index, complete)
    return sizes


def _measure(files: list[Download], platform: str, project: Project, index: Index, complete: bool = True) -> StackSize:
    files, caches = with_sizes(files, project, index), Caches.of(project)
    wanted = [file for file in files if platform != host_platform() or not caches.hold(file)]
    return StackSize(
        packages=len(files),
        download=total_size(wanted),
        disk=int(sum(file.unpacked_size for file in files)),
        complete=complete and all(file.size or file.is_conda for file in wanted),
    )


def _stack_wheels(choice: Choice, platform: str, index: Index) -> tuple[list[LockedRequirement], bool]:
    """Find the wheels for a stack's pins and for all that they require. Also return whether all were found."""
    pins = [Requirement(pin.name if pin.version == "*" else pin.name + pin.version) for pin in choice.wheels]
    found = find_wheels(pins, platform, choice.stack.python, index, {pin.name: pin.index for pin in choice.wheels})
    wheels = [
        LockedRequirement(name=name, version=str(file.release), url=file.url, local=file.url.startswith("file:"))
        for name, file in found.items()
        if file
    ]
    return wheels, len(wheels) == len(found)


def find_wheels(
    pending: Sequence[Requirement],
    platform: str,
    python: Version,
    index: Index,
    own_indexes: Mapping[str, str] = {},
    *,
    present: Collection[str] = (),
) -> dict[str, File | None]:
    """Find the newest wheel for each requirement, and for all that they require in turn unless it is `present`."""
    found: dict[str, File | None] = {}

    def read(name: str, wanted: Requirement) -> tuple[File | None, list[Requirement]]:
        with suppress(Unreachable):
            files = index.wheels(name, own_indexes.get(name) or index.index_of(name))
            fitting = [file for file in files if file.runs_on(platform) and file.suits(python)]
            if (file := choose_file(fitting, wanted.specifier)) and (required := index.requirements(file)) is not None:
                return file, select_for_platform(required, platform, python, wanted.extras)
        return None, []

    with ThreadPoolExecutor(8) as pool:
        while new := {name: wanted for wanted in pending if (name := canonicalize_name(wanted.name)) not in found}:
            pending = []
            for name, (file, required) in zip(new, pool.map(read, new, new.values()), strict=True):
                found[name] = file
                pending += [each for each in required if canonicalize_name(each.name) not in present]
    return found


class DownloadMeter:
    """Measures a running pixi's downloads. Its own bars would need the terminal, where its errors could show a token.

    A file that has reached the cache counts in full. The others are estimated from what has been unpacked so far.
    """

    def __init__(self, wanted: Sequence[Download], caches: Caches) -> None:
        self._caches, self._pending = caches, list(wanted)
        self._conda_total = total_size(file for file in wanted if file.is_conda)
        self._wheel_total = total_size(wanted) - self._conda_total
        self._old_drafts = set(self._drafts())
        self._done, self._next_look = 0.0, 0.0

    def bytes_done(self, pid: int) -> float:
        """Return how many bytes the pixi with this process id has fetched. The number never falls."""
        if (start := time.monotonic()) >= self._next_look:
            self._pending = [file for file in self._pending if not self._caches.hold(file)]
            self._done = max(self._done, self._conda_done(pid) + self._wheels_done())
            # torch alone unpacks to thousands of files, so looking is kept to a tenth of the time.
            self._next_look = start + 10 * (time.monotonic() - start)
        return self._done

    def _conda_done(self, pid: int) -> float:
        finished = self._conda_total - total_size(file for file in self._pending if file.is_conda)
        with suppress(psutil.Error, AttributeError, OSError, ValueError):
            written: int = psutil.Process(pid).io_counters().write_bytes
            return max(finished, min(written / UNPACKED, _NEARLY * self._conda_total))
        return finished

    def _wheels_done(self) -> float:
        left = total_size(file for file in self._pending if not file.is_conda)
        unpacked = sum(map(_folder_size, set(self._drafts()) - self._old_drafts)) if left else 0
        return self._wheel_total - left + min(unpacked / UNPACKED_WHEEL, _NEARLY * left)

    def _drafts(self) -> Iterable[Path]:
        """List the folders into which uv unpacks wheels while it downloads them."""
        return self._caches.pypi.glob(".tmp*")


def _folder_size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        with suppress(OSError):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size
