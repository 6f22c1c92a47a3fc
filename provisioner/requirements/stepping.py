"""Find a release of a package with which a fault goes away. Nothing is installed or locked meanwhile."""

import logging
import tempfile
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner.errors import ProvisionError
from provisioner.extensions.requirements import allows_installed
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.uv import Unresolved, Uv
from provisioner.rules.known_packages import is_misleading
from provisioner.rules.requirement_syntax import parse_release, public_clauses, select_for_platform
from provisioner.rules.stack import Stack
from provisioner.sources.index import File, choose_file

log = logging.getLogger(__name__)

Works = Callable[[Sequence[Path]], bool]
"""Tells whether a fault is gone with these folders first on sys.path."""

Moves = dict[str, File]
"""A release of one package, and then those of the others that have to change with it."""

_MOST_STEPS = 9
_MOST_RESOLUTIONS = 5
_LARGEST_BYTES = 300_000_000


def nearest_that_works(count: int, guess: int, works: Callable[[int], bool]) -> int | None:
    """Search releases that are numbered from the nearest, at 0. Both the nearest and the farthest may fail.

    From the guess, it takes ever longer steps both ways until one works, and then halves the way to a nearer failure.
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
    requirements_of: Callable[[str], Sequence[Requirement]]
    """Of an installed package."""
    fixed: Collection[str]
    """The packages that must not move."""
    scratch: Path
    _unpacked: dict[str, Path] = field(default_factory=dict)
    _tried: dict[str, Moves] = field(default_factory=dict)

    def step_back(self, name: str, limits: str, date: datetime | None, works: Works) -> Moves:
        """Find the newest earlier release that works. `date` gives the first guess."""
        current = parse_release(self.installed[name])
        older = [file for file in self._releases(name, limits) if current and file.release < current]
        return self._search(name, older, _as_of(date, older), works)

    def step_forward(self, name: str, date: datetime | None, works: Works, *, search: bool) -> Moves:
        """Find a later release that works: the one of `date`, or else the nearest, since the code has to suit it.

        Without `search`, it gives up if the newest does not work.
        """
        current = parse_release(self.installed[name])
        newer = [file for file in self._releases(name, "") if current and file.release > current]
        if (at := _as_of(date, newer)) and (moves := self._try(name, newer[at], works)):
            return moves
        is_likely = search or (newer and self._try(name, newer[0], works))
        return self._search(name, newer[::-1], len(newer) - 1, works) if is_likely else {}

    def _search(self, name: str, files: Sequence[File], guess: int, works: Works) -> Moves:
        found = nearest_that_works(len(files), guess, lambda at: bool(self._try(name, files[at], works)))
        return {} if found is None else self._try(name, files[found], works)

    def _try(self, name: str, file: File, works: Works) -> Moves:
        if file.url not in self._tried:
            log.info("trying %s %s", name, file.release)
            self._tried[file.url] = {}
            try:
                moves = self._moves(name, file)
                if (folders := self._unpack_all(list(moves.values()))) and works(folders):
                    self._tried[file.url] = moves
            except (ProvisionError, Unresolved, zipfile.BadZipFile) as error:
                log.debug("%s", error)
        return self._tried[file.url]

    def _releases(self, name: str, limits: str) -> list[File]:
        """List one wheel of each release, the newest first."""
        wheels = self.index.wheels(name, limits, self.stack.platform, self.stack.python)
        by_release = {file.release: file for file in wheels if not file.release.is_prerelease}
        return [by_release[release] for release in sorted(by_release, reverse=True)]

    def _moves(self, name: str, file: File) -> Moves:
        """Meet a release's requirements, and keep every requirement that is met now. Raise if that cannot be."""
        needs = select_for_platform(self.index.client.requirements(file) or (), self.stack.platform, self.stack.python)
        changed, asked = {name: str(file.release)}, [name, *map(_bare, needs)]
        given = {other: each for other, each in self._versions.items() if other in self.fixed} | changed
        others = {
            other: (each, list(map(_bare, self._met[other])))
            for other, each in self._versions.items()
            if other not in given
        }
        limits = [_bare(each, extras=False) for other in given.keys() - {name} for each in self._met[other]]
        is_settled = all(self._is_met(each, self.installed) for each in needs)
        for _ in range(_MOST_RESOLUTIONS):
            after = {**self.installed, **changed}
            broken = [
                other
                for other in self._met.keys() - changed.keys()
                if not all(self._is_met(each, after) for each in self._met[other])
            ]
            if is_settled and not broken:
                return {name: file} | self._wheels_of({other: changed[other] for other in changed if other != name})
            asked += sorted(broken)
            picked = self._uv.resolve_near(asked, self.stack, self.index.glibc, given, others, limits)
            changed = {other: each for other, each in picked.items() if each != self._versions.get(other)}
            changed, is_settled = changed | {name: str(file.release)}, True
        raise Unresolved(f"too many packages would have to move with {name} {file.release}")

    def _wheels_of(self, releases: Mapping[str, str]) -> Moves:
        moves: Moves = {}
        for name, release in releases.items():
            files = self.index.usable(name, self.stack.platform, self.stack.python)
            file = choose_file(files, SpecifierSet(f"=={release}"))
            # A new package that has only sources may not be needed for the import.
            is_needed = name in self.installed or self.index.has_compiled_wheels(name)
            if is_misleading(name) or (is_needed and not (file and file.tags)):
                raise Unresolved(f"there is no wheel of {name} {release} to try")
            moves |= {name: file} if file and file.tags else {}
        return moves

    @staticmethod
    def _is_met(needed: Requirement, versions: Mapping[str, str]) -> bool:
        present = versions.get(canonicalize_name(needed.name))
        return present is not None and allows_installed(needed, present)

    @cached_property
    def _versions(self) -> dict[str, str]:
        parsed = ((name, parse_release(each)) for name, each in self.installed.items() if name != "python")
        return {name: release.public for name, release in parsed if release}

    @cached_property
    def _met(self) -> dict[str, list[Requirement]]:
        """What each installed package requires and has. A conflict that is there already is not the search's to end."""
        return {
            name: [each for each in self.requirements_of(name) if not each.url and self._is_met(each, self._versions)]
            for name in self._versions
        }

    @cached_property
    def _uv(self) -> Uv:
        return Uv(index=self.index.client, scratch=self.scratch)

    def _unpack_all(self, files: Sequence[File]) -> list[Path]:
        """Return a folder for each wheel, or none if they are too large."""
        with ThreadPoolExecutor(4) as pool:
            is_small = sum(pool.map(self.index.client.size, (each.url for each in files))) <= _LARGEST_BYTES
            return list(pool.map(self._unpack, files)) if is_small else []

    def _unpack(self, file: File) -> Path:
        if file.url not in self._unpacked:
            folder = tempfile.mkdtemp(dir=self.scratch)
            with tempfile.TemporaryFile(dir=self.scratch) as stream:
                self.index.client.transport.copy(file.url, file.stated_hashes, stream)
                with zipfile.ZipFile(stream) as archive:
                    archive.extractall(folder)
            self._unpacked[file.url] = Path(folder)
        return self._unpacked[file.url]


def _as_of(date: datetime | None, files: Sequence[File]) -> int:
    """Return the position of the newest release that there was at a date, or else 0."""
    return next((at for at, file in enumerate(files) if date and file.uploaded and file.uploaded <= date), 0)


def _bare(needed: Requirement, *, extras: bool = True) -> str:
    """Write a requirement with no marker, URL or local version, which `allows_installed` passes over too."""
    options = f"[{','.join(sorted(needed.extras))}]" if extras and needed.extras else ""
    return needed.name + options + ",".join(public_clauses(needed))
