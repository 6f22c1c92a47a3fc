"""Sort a repository's requirements into the stack's own, conda's, PyPI's and extensions, and fit each."""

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
    """The state of one fitting. It asks the channels and the index, and runs no package's code."""

    solvers: dict[str, CondaSolver]
    index: IndexFitter
    consent: Consent
    fetched: FetchedExtensions
    users: Mapping[str, frozenset[str]]
    """By platform, the packages that the manifest names itself, and so decides."""
    not_built: Mapping[str, str]
    """The repository's own packages that are not built, each with its folder."""
    offline: bool
    results: list[FittedRequirement] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    left_to_stack: dict[str, None] = field(default_factory=dict)
    left_to_manifest: dict[str, None] = field(default_factory=dict)
    exported_libraries: dict[str, None] = field(default_factory=dict)
    """What an exported environment lists that is not a Python package on the channels."""
    constraints: list[FittedRequirement] = field(default_factory=list)
    unread: list[Entry] = field(default_factory=list)

    def fit(self, declared: Requirements) -> None:
        indexes = self.index.client.indexes
        for page in (page for page in indexes.makers if not page.personal):
            log.info("%s: %s is not used, since provision chooses torch and CUDA", page.place, address_of(page.url))
        listed = [stated for stated in declared.packages if stated.kind == "conda"]
        conda = CondaRequirements({platform: self._select(listed, platform) for platform in self.solvers})
        channels = conda.channels_to_try(declared.places, self.solvers)
        named = [(address_of(source.url), source.place) for source in indexes.sources if source.needs_consent]
        self.consent.ask_for_addresses([*named, *self._urls(declared.packages), *channels.items()])
        for address, _ in named:
            self.consent.use(address)
        self.unread += declared.unread
        self.channels = conda.useful_channels(list(filter(self.consent.use, channels)), self.solvers)
        moved = []
        for platform, solver in self.solvers.items():
            solver = self.solvers[platform] = replace(solver, channels=[*solver.channels, *self.channels])
            self.exported_libraries |= dict.fromkeys(conda.exported_libraries(solver))
            result = conda.fit(solver, channels, self.consent.refused)
            self.results += [fitted for fitted in result if fitted.kind == "conda"]
            moved += [fitted for fitted in result if fitted.kind == "pypi"]
            limits = (limit for limit in self._select(declared.constraints, platform) if limit.kind == "pypi")
            self.constraints += filter(
                None, (self._start_fitting(limit, platform) for limit in limits if limit.version)
            )
        pending = [stated for stated in declared.packages if stated.kind != "conda"]
        # A fetched extension brings requirements of its own, and they may be extensions too.
        while True:
            for more in self.fetched.new_requirements():
                pending += more.packages
                self.unread += more.unread
            if not (pending or moved):
                return
            self.consent.ask_for_addresses(self._urls(pending))
            self._fit_pypi(pending, moved, declared.constraints)
            pending, moved = [], []

    def _urls(self, packages: Iterable[Requirement]) -> list[tuple[str, str]]:
        urls = (stated for stated in packages if stated.kind == "url" and "://" in url_address(stated))
        return [
            (url_address(stated), stated.place)
            for stated in urls
            if any(self._select([stated], platform) for platform in self.solvers) and not self.fetched.is_known(stated)
        ]

    def _select(self, packages: Iterable[Requirement], platform: str) -> list[Requirement]:
        """Return the requirements that apply on a platform, and that nothing else decides."""
        solver, kept = self.solvers[platform], []
        for stated in packages:
            name = pypi_name(stated.name) if stated.kind == "conda" else stated.name
            if stated.kind == "folder" or not self._applies(stated, platform) or self.fetched.provides(name, stated):
                continue
            chosen = is_stack_package(stated.name, "conda" if stated.kind == "conda" else "pypi")
            pinned = {pin.name for pin in solver.pins}
            if chosen or (stated.name == "cmake" and "cmake" in pinned):
                self.left_to_stack[stated.name] = None
            elif self.users[platform].isdisjoint((name, stated.name)):
                kept.append(stated)
            else:
                self.left_to_manifest[stated.name] = None
        return kept

    def _applies(self, stated: Requirement, platform: str) -> bool:
        holds = marker_holds(stated.marker, marker_environment(platform, self.solvers[platform].stack.python[:2]))
        if holds is None:
            path, _, line = stated.place.rpartition(":")
            self.unread.append(Entry(path, int(line), "unread", f"pip would not understand {stated.marker}"))
        return bool(holds)

    def _fit_pypi(
        self, declared: Sequence[Requirement], moved: list[FittedRequirement], limits: Sequence[Requirement]
    ) -> None:
        merged: dict[tuple[str, str], FittedRequirement] = {}
        for platform in self.solvers:
            stated_here = self._select(declared, platform)
            names = {stated.name for stated in stated_here}
            constraints = [limit for limit in limits if limit.name in names and limit.kind == "pypi"]
            for stated in (*stated_here, *self._select(constraints, platform)):
                if fitted := self._start_fitting(stated, platform):
                    merged[platform, fitted.name] = _merge(merged.get((platform, fitted.name)), fitted)
        for fitted in moved:
            merged.setdefault((fitted.platform, fitted.name), fitted)
        new = list(filter(None, map(self._with_earlier, merged.values())))
        if self.offline:
            why = "--offline cannot tell whether it fits"
            self.results += [
                replace(fitted, status="waiting", why=why) if fitted.status == "locked" else fitted for fitted in new
            ]
            self.fetched.keep_archives()
            return
        names = {fitted.name for fitted in new if not fitted.source and fitted.status == "locked"}
        if names:
            self.index.client.has(min(names))  # The first call does the shared set-up, so it goes before the threads.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.index.client.has, names))  # This fetches the index's pages side by side.
        settings = {stated.name: stated.settings for stated in declared if stated.settings}
        for fitted in new:
            result = self._on_index(fitted)
            if isinstance(result, Archive):
                why_not = self.fetched.add_archive(fitted, result, settings.get(fitted.name, ()))
                self.results += [leave_out(fitted, why_not)] if why_not else []
            else:
                self.results.append(result)

    def _with_earlier(self, fitted: FittedRequirement) -> FittedRequirement | None:
        """Merge a fetched extension's requirement with an earlier one. Return None to leave that as it is."""
        key = (fitted.kind, fitted.platform, fitted.name)
        earlier = next((other for other in self.results if (other.kind, other.platform, other.name) == key), None)
        if not earlier:
            return fitted
        if earlier.why or fitted.status != "locked":
            return None
        self.results.remove(earlier)
        return _merge(earlier, fitted)

    def _start_fitting(self, stated: Requirement, platform: str) -> FittedRequirement | None:
        """Return a requirement as it is before the index is asked, or None if it became an extension."""
        name = intended_name(stated.name)
        fitted = FittedRequirement(name=name, kind="pypi", platform=platform, place=stated.place, extras=stated.extras)
        if stated.kind == "url":
            address = url_address(stated)
            if "://" in address and not (self.consent.use(address) or self.fetched.is_known(stated)):
                return leave_out(
                    replace(fitted, name=name or address),
                    NO_CONSENT.format(address) if name else "it needs your consent",
                )
            return self.fetched.add_url(stated, fitted)
        if name in self.not_built:
            return leave_out(
                fitted, f"it is the repository's own {self.not_built[name]}, which is not on the list of extensions"
            )
        if name != stated.name:
            return replace(fitted, why=f"it stands for {stated.name}")
        fitted = replace(fitted, asked=stated.version, version=stated.version, hashes=stated.hashes)
        python = self.solvers[platform].stack.python
        return leave_out(fitted, "it is part of Python") if is_part_of_python(name, python) else fitted

    def _on_index(self, fitted: FittedRequirement) -> FittedRequirement | Archive:
        in_conda = any(
            pypi_name(other.name) == fitted.name and other.kind == "conda" and other.status == "locked"
            for other in self.results
        )
        if fitted.status != "locked" or in_conda or fitted.source or fitted.name in COMPANIONS:
            return fitted
        solver = self.solvers[fitted.platform]
        result = self.index.fit(fitted, solver.stack.python)
        lacking = isinstance(result, FittedRequirement) and result.status == "left-out" and not fitted.hashes
        if lacking and solver.is_python_package(fitted.name) and not self.index.client.is_private(fitted.name):
            others = [other for other in self.results if (other.kind, other.platform) == ("conda", fitted.platform)]
            [other] = solver.fit([replace(fitted, kind="conda", extras=())], specs_of(others))
            if other.status == "locked":
                return replace(other, why="taken from conda, since PyPI has no wheel that fits")
        return result


def _merge(first: FittedRequirement | None, second: FittedRequirement) -> FittedRequirement:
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
