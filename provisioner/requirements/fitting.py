"""Sorting a repository's requirements: provision's own to choose, conda's, PyPI's, and those that are extensions."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from packaging.specifiers import SpecifierSet

from provisioner.project.requirements import FittedRequirement
from provisioner.requirements.conda import CondaRequirements, CondaSolver, specs_of
from provisioner.requirements.fetched import FetchedExtensions, url_address
from provisioner.requirements.names import is_part_of_python, is_stack_package, leave_out, pypi_name
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.consent import (
    NO_CONSENT,
    Consent,
    address_of,
)
from provisioner.rules.known_packages import intended_name
from provisioner.rules.requirement_syntax import marker_environment, marker_holds
from provisioner.rules.stack import COMPANIONS
from provisioner.scan.pip_file import Entry
from provisioner.scan.requirements import Requirement, Requirements
from provisioner.sources.extension import Archive
from provisioner.sources.transport import hash_mismatch

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Fitting:
    """Asks the channels and the index, and runs no package's code."""

    sides: dict[str, CondaSolver]
    index: IndexFitter
    consent: Consent
    fetched: FetchedExtensions
    users: Mapping[str, frozenset[str]]
    """By platform, the packages that the manifest names itself, and so decides."""
    taken_off: Mapping[str, str]
    """The repository's own packages that are not built, each with its folder."""
    offline: bool
    taken: list[FittedRequirement] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    ours: dict[str, None] = field(default_factory=dict)
    overruled: dict[str, None] = field(default_factory=dict)
    came_along: dict[str, None] = field(default_factory=dict)
    """What an exported environment lists that is not a Python package on the channels."""
    constraints: list[FittedRequirement] = field(default_factory=list)
    unread: list[Entry] = field(default_factory=list)

    def fit(self, stated: Requirements) -> None:
        indexes = self.index.index.indexes
        for page in (page for page in indexes.makers if not page.personal):
            log.info("%s: %s is not used, since provision chooses torch and CUDA", page.place, address_of(page.url))
        listed = [wanted for wanted in stated.packages if wanted.kind == "conda"]
        conda = CondaRequirements({platform: self._wanted(listed, platform) for platform in self.sides})
        channels = conda.channels_to_try(stated.places, self.sides)
        named = [(address_of(source.url), source.place) for source in indexes.sources if source.needs_consent]
        self.consent.ask_for_addresses([*named, *self._urls(stated.packages), *channels.items()])
        for address, _ in named:
            self.consent.use(address)
        self.unread += stated.unread
        self.channels = conda.useful(list(filter(self.consent.use, channels)), self.sides)
        moved = []
        for platform, side in self.sides.items():
            side = self.sides[platform] = replace(side, channels=[*side.channels, *self.channels])
            self.came_along |= dict.fromkeys(conda.came_along(side))
            fitted = conda.fit(side, channels, self.consent.refused)
            self.taken += [taken for taken in fitted if taken.kind == "conda"]
            moved += [taken for taken in fitted if taken.kind == "pypi"]
            limits = (limit for limit in self._wanted(stated.constraints, platform) if limit.kind == "pypi")
            self.constraints += filter(None, (self._taken(limit, platform) for limit in limits if limit.version))
        pending = [wanted for wanted in stated.packages if wanted.kind != "conda"]
        # A fetched extension brings requirements of its own, and they may be extensions too.
        while True:
            for more in self.fetched.new_requirements():
                pending += more.packages
                self.unread += more.unread
            if not (pending or moved):
                return
            self.consent.ask_for_addresses(self._urls(pending))
            self._fit_pypi(pending, moved, stated.constraints)
            pending, moved = [], []

    def _urls(self, packages: Iterable[Requirement]) -> list[tuple[str, str]]:
        urls = (wanted for wanted in packages if wanted.kind == "url" and "://" in url_address(wanted))
        return [
            (url_address(wanted), wanted.place)
            for wanted in urls
            if any(self._wanted([wanted], platform) for platform in self.sides) and not self.fetched.is_known(wanted)
        ]

    def _wanted(self, packages: Iterable[Requirement], platform: str) -> list[Requirement]:
        """Those that apply on a platform, and that nothing else decides."""
        side, kept = self.sides[platform], []
        for wanted in packages:
            name = pypi_name(wanted.name) if wanted.kind == "conda" else wanted.name
            if wanted.kind == "folder" or not self._applies(wanted, platform) or self.fetched.provides(name, wanted):
                continue
            chosen = is_stack_package(wanted.name, "conda" if wanted.kind == "conda" else "pypi")
            pinned = {pin.name for pin in side.pins}
            if chosen or (wanted.name == "cmake" and "cmake" in pinned):
                self.ours[wanted.name] = None
            elif self.users[platform].isdisjoint((name, wanted.name)):
                kept.append(wanted)
            else:
                self.overruled[wanted.name] = None
        return kept

    def _applies(self, wanted: Requirement, platform: str) -> bool:
        holds = marker_holds(wanted.marker, marker_environment(platform, self.sides[platform].stack.python[:2]))
        if holds is None:
            path, _, line = wanted.place.rpartition(":")
            self.unread.append(Entry(path, int(line), "unread", f"pip would not understand {wanted.marker}"))
        return bool(holds)

    def _fit_pypi(
        self, stated: Sequence[Requirement], moved: list[FittedRequirement], limits: Sequence[Requirement]
    ) -> None:
        merged: dict[tuple[str, str], FittedRequirement] = {}
        for platform in self.sides:
            wanted_here = self._wanted(stated, platform)
            names = {wanted.name for wanted in wanted_here}
            constraints = [limit for limit in limits if limit.name in names and limit.kind == "pypi"]
            for wanted in (*wanted_here, *self._wanted(constraints, platform)):
                if taken := self._taken(wanted, platform):
                    merged[platform, taken.name] = _both(merged.get((platform, taken.name)), taken)
        for taken in moved:
            merged.setdefault((taken.platform, taken.name), taken)
        new = list(filter(None, map(self._with_earlier, merged.values())))
        if self.offline:
            why = "--offline cannot tell whether it fits"
            self.taken += [
                replace(taken, status="waiting", why=why) if taken.status == "locked" else taken for taken in new
            ]
            self.fetched.keep_archives()
            return
        names = {taken.name for taken in new if not taken.source and taken.status == "locked"}
        if names:
            self.index.has(min(names))  # What concerns all names is settled once, before the threads start.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.index.has, names))  # This fetches the index's pages side by side.
        settings = {wanted.name: wanted.settings for wanted in stated if wanted.settings}
        for taken in new:
            fitted = self._on_index(taken)
            if isinstance(fitted, Archive):
                why_not = self.fetched.add_archive(taken, fitted, settings.get(taken.name, ()))
                self.taken += [leave_out(taken, why_not)] if why_not else []
            else:
                self.taken.append(fitted)

    def _with_earlier(self, taken: FittedRequirement) -> FittedRequirement | None:
        """A fetched extension may ask for a package that has been fitted. One that had to give way stays as it is."""
        key = (taken.kind, taken.platform, taken.name)
        earlier = next((other for other in self.taken if (other.kind, other.platform, other.name) == key), None)
        if not earlier:
            return taken
        if earlier.why or taken.status != "locked":
            return None
        self.taken.remove(earlier)
        return _both(earlier, taken)

    def _taken(self, wanted: Requirement, platform: str) -> FittedRequirement | None:
        """None for one that has become an extension."""
        name = intended_name(wanted.name)
        taken = FittedRequirement(name=name, kind="pypi", platform=platform, place=wanted.place, extras=wanted.extras)
        if wanted.kind == "url":
            address = url_address(wanted)
            if "://" in address and not (self.consent.use(address) or self.fetched.is_known(wanted)):
                return leave_out(
                    replace(taken, name=name or address),
                    NO_CONSENT.format(address) if name else "it needs your consent",
                )
            return self.fetched.add_url(wanted, taken)
        if name in self.taken_off:
            return leave_out(
                taken, f"it is the repository's own {self.taken_off[name]}, which is not on the list of extensions"
            )
        if name != wanted.name:
            return replace(taken, why=f"it stands for {wanted.name}")
        taken = replace(taken, asked=wanted.version, version=wanted.version, hashes=wanted.hashes)
        python = self.sides[platform].stack.python
        return leave_out(taken, "it is part of Python") if is_part_of_python(name, python) else taken

    def _on_index(self, taken: FittedRequirement) -> FittedRequirement | Archive:
        in_conda = any(
            pypi_name(other.name) == taken.name and other.kind == "conda" and other.status == "locked"
            for other in self.taken
        )
        if taken.status != "locked" or in_conda or taken.source or taken.name in COMPANIONS:
            return taken
        side = self.sides[taken.platform]
        fitted = self.index.fit(taken, side.stack.python)
        lacking = isinstance(fitted, FittedRequirement) and fitted.status == "left-out" and not taken.hashes
        if lacking and side.is_python_package(taken.name) and not self.index.index.is_private(taken.name):
            others = [other for other in self.taken if (other.kind, other.platform) == ("conda", taken.platform)]
            [other] = side.fit([replace(taken, kind="conda", extras=())], specs_of(others))
            if other.status == "locked":
                return replace(other, why="taken from conda, since PyPI has no wheel that fits")
        return fitted


def _both(first: FittedRequirement | None, second: FittedRequirement) -> FittedRequirement:
    if not first or second.source:
        return second
    if first.source:
        return first
    limits = str(SpecifierSet(first.version) & SpecifierSet(second.version))
    hashes = [text for text in first.hashes or second.hashes if text in (second.hashes or first.hashes)]
    if first.hashes and not hashes:
        raise hash_mismatch(f"{first.name} of {second.place}", first.hashes, second.hashes)
    extras = tuple(sorted({*first.extras, *second.extras}))
    return replace(first, asked=limits, version=limits, extras=extras, hashes=tuple(hashes))
