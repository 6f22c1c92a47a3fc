"""Find the newest release of a package with which a fault goes away. Nothing is installed or locked meanwhile."""

import logging
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.errors import ProvisionError
from provisioner.extensions.requirements import allows_installed
from provisioner.requirements.pypi import IndexFitter
from provisioner.rules.requirement_syntax import parse_release, select_for_platform
from provisioner.rules.stack import Stack
from provisioner.sources.index import File

log = logging.getLogger(__name__)

Works = Callable[[Sequence[Path]], bool]
"""Tells whether a fault is gone with these folders first on sys.path."""

_MOST_STEPS = 9
_MOST_COMPANIONS = 12
_LARGEST_BYTES = 300_000_000


def newest_that_works(count: int, guess: int, works: Callable[[int], bool]) -> int | None:
    """Search releases that are numbered from the newest, at 0. Both the newest and the oldest may fail.

    From the guess, it takes ever longer steps both ways until one works, and then halves the way to the newer failure.
    """
    steps = (guess + sign * (2**power - 1) for power in range(count.bit_length() + 1) for sign in (1, -1))
    near = list(dict.fromkeys(at for at in steps if 0 <= at < count))[:_MOST_STEPS]
    order = list(dict.fromkeys([*near, count - 1])) if count else []
    good = next(filter(works, order), None)
    if good is None:
        return None
    bad = max((at for at in order[: order.index(good)] if at < good), default=-1)
    while good - bad > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if works(middle) else (good, middle)
    return good


@dataclass(kw_only=True)
class Stepper:
    index: IndexFitter
    stack: Stack
    installed: Mapping[str, str]
    fixed: Collection[str]
    """The packages that must not move."""
    scratch: Path
    _unpacked: dict[str, Path] = field(default_factory=dict)

    def step_back(self, name: str, limits: str, date: datetime | None, works: Works) -> str:
        """Return that release, or "". `date` gives the first guess."""
        current = parse_release(self.installed[name])
        older = [file for file in self._releases(name, limits) if current and file.release < current]
        dated = (at for at, file in enumerate(older) if date and file.uploaded and file.uploaded <= date)
        found = newest_that_works(len(older), next(dated, 0), lambda at: self._try(name, older[at], works))
        return "" if found is None else str(older[found].release)

    def newest_if_it_works(self, name: str, limits: str, works: Works) -> str:
        current = parse_release(self.installed[name])
        newer = [file for file in self._releases(name, limits)[:1] if current and file.release > current]
        return str(newer[0].release) if newer and self._try(name, newer[0], works) else ""

    def _try(self, name: str, file: File, works: Works) -> bool:
        log.info("trying %s %s", name, file.release)
        try:
            files = self._with_companions(name, file)
            return bool(files) and works(list(map(self._unpack, files)))
        except (ProvisionError, zipfile.BadZipFile) as error:
            log.debug("%s", error)
            return False

    def uploaded(self, name: str) -> datetime | None:
        """Return when an installed package was published."""
        release = parse_release(self.installed.get(name, ""))
        return next((file.uploaded for file in self.index.client.files(name) if file.release == release), None)

    def _releases(self, name: str, limits: str) -> list[File]:
        """List one wheel of each release, the newest first."""
        wheels = self.index.wheels(name, limits, self.stack.platform, self.stack.python)
        by_release = {file.release: file for file in wheels if not file.release.is_prerelease}
        return [by_release[release] for release in sorted(by_release, reverse=True)]

    def _with_companions(self, name: str, file: File) -> list[File]:
        """Add the wheels that a release needs in place of what is installed. Return none if that cannot be."""
        chosen = {name: file}
        pending = [file]
        for each in pending:
            for needed in select_for_platform(
                self.index.client.requirements(each) or (), self.stack.platform, self.stack.python
            ):
                other = canonicalize_name(needed.name)
                if other in chosen or (other in self.installed and allows_installed(needed, self.installed[other])):
                    continue
                if other in self.fixed or len(chosen) > _MOST_COMPANIONS:
                    return []
                # One with no wheel may not be needed for the import.
                for newest in self._releases(other, str(needed.specifier))[:1]:
                    pending.append(chosen.setdefault(other, newest))
        return [] if sum(self.index.client.size(each.url) for each in pending) > _LARGEST_BYTES else pending

    def _unpack(self, file: File) -> Path:
        if file.url not in self._unpacked:
            folder, wheel = self.scratch / str(len(self._unpacked)), self.scratch / "download.whl"
            with wheel.open("wb") as stream:
                self.index.client.transport.copy(file.url, file.stated_hashes, stream)
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
            self._unpacked[file.url] = folder
        return self._unpacked[file.url]
