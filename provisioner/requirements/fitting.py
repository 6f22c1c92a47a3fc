"""Sort a repository's requirements into the stack's own, conda's, PyPI's and extensions, and fit each."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput
from provisioner.extensions.targets import describe
from provisioner.machine.binaries import host_glibc
from provisioner.portable.plan import host_platform
from provisioner.project.requirements import FittedRequirement
from provisioner.requirements.conda import CondaRequirements, CondaSolver, conda_version, pip_version, specs_of
from provisioner.requirements.cuda_packages import CudaPackages, Fitted
from provisioner.requirements.fetched import FetchedExtensions, url_address
from provisioner.requirements.names import is_part_of_python, leave_out, pypi_name
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.consent import (
    NO_CONSENT,
    Consent,
    address_of,
)
from provisioner.rules.requirement_syntax import marker_environment, marker_holds, name_in
from provisioner.rules.stack import COMPANIONS, is_stack_package
from provisioner.rules.versions import Version
from provisioner.scan.pip_file import Entry
from provisioner.scan.requirements import Requirement, Requirements
from provisioner.sources.extension import Archive, Folder, Git
from provisioner.sources.index import ASSUMED_GLIBC
from provisioner.sources.transport import hash_mismatch

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Fitting:
    """The state of one fitting. It asks the channels and the index, and runs no package's code."""

    solvers: dict[str, CondaSolver]
    index: IndexFitter
    consent: Consent
    fetched: FetchedExtensions
    cuda: CudaPackages
    typed: Sequence[Requirement]
    """Those of [tool.provision]."""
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
        packages = [*self.typed, *map(self._known_from_conda, declared.packages)]
        listed = [stated for stated in packages if stated.kind == "conda"]
        conda = CondaRequirements({platform: self._select(listed, platform) for platform in self.solvers})
        channels = conda.channels_to_try(declared.places, self.solvers)
        named = [(address_of(source.url), source.place) for source in indexes.sources if source.needs_consent]
        self.consent.ask_for_addresses([*named, *self._addresses(packages), *channels.items()])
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
        self._fit_all([stated for stated in packages if stated.kind != "conda"], moved, declared.constraints)

    def add(self, platform: str, stated: Requirement | None, archive: tuple[str, Archive] | None) -> None:
        """Fit a requirement that only resolving has shown, or record a package as an extension."""
        if archive:
            self._record(FittedRequirement(name=archive[0], kind="pypi", platform=platform, place=""), archive[1], ())
        if stated:
            self.results = [each for each in self.results if (each.platform, each.name) != (platform, stated.name)]
            self.consent.ask_for_addresses(self._addresses([stated]))
        fitted = self._start_fitting(stated, platform) if stated and self._select([stated], platform) else None
        self._fit_all([], [fitted] if fitted else [], ())

    def allow_glibc(self, needed: Version, platform: str) -> bool:
        """Allow a newer glibc if this machine has it and the manifest fixes none. Return whether that is a change."""
        index = self.index
        if (
            index.fixed_glibc
            or platform != host_platform()
            or not max(index.glibc, ASSUMED_GLIBC) < needed <= host_glibc()
        ):
            return False
        self.index = self.cuda.index = replace(index, glibc=needed)
        self.cuda.glibc = max(self.cuda.glibc, needed)
        return True

    def _fit_all(
        self, pending: list[Requirement], moved: list[FittedRequirement], limits: Sequence[Requirement]
    ) -> None:
        # A fetched extension brings requirements of its own, and they may be extensions too.
        while True:
            for more in self.fetched.new_requirements():
                pending += more.packages
                self.unread += more.unread
            if not (pending or moved):
                return
            self.consent.ask_for_addresses(self._addresses(pending))
            self._fit_pypi(pending, moved, limits)
            pending, moved = [], []

    def _known_from_conda(self, stated: Requirement) -> Requirement:
        """Restate a CUDA package of conda's for the index, unless conda-forge has a build that fits."""
        package = self.cuda.package(stated.name) if stated.kind == "conda" and "://" not in stated.location else None
        if not package or is_stack_package(stated.name, "conda"):
            return stated
        try:
            limits = pip_version(conda_version(stated.name, stated.version))
        except BadInput:
            return stated
        on_forge = not self.offline and all(
            self.cuda.has_conda_build(package.name, limits, each) for each in self.solvers
        )
        if on_forge and stated.name in (package.conda_names[:1] or [package.name]):
            return replace(stated, location="")
        return replace(stated, kind="pypi", version=limits, location="")

    def _addresses(self, packages: Iterable[Requirement]) -> list[tuple[str, str]]:
        """Return the places that these requirements name or stand for, and that may need consent."""
        places = []
        for platform in self.solvers:
            for stated in map(partial(self._without_misfit_url, platform), self._select(packages, platform)):
                if stated.kind == "pypi" and not self.offline:
                    places += self.cuda.addresses(stated.name, stated.version, platform)
                elif stated.kind == "url" and "://" in url_address(stated) and not self.fetched.is_known(stated):
                    places.append((url_address(stated), stated.place))
        return places

    def _without_misfit_url(self, platform: str, stated: Requirement) -> Requirement:
        """Put a known package's name in place of the URL of its wheel for another torch, CUDA or Python."""
        misfits = stated.kind == "url" and self.cuda.is_for_another_stack(url_address(stated), platform)
        return replace(stated, kind="pypi", location="", hashes=()) if misfits else stated

    def _select(self, packages: Iterable[Requirement], platform: str) -> list[Requirement]:
        """Return the requirements that apply on a platform, and that nothing else decides."""
        solver, kept, family = self.solvers[platform], [], self.cuda.family
        given, users = set(map(family, self.fetched.given())), set(map(family, self.users[platform]))
        for stated in packages:
            name = pypi_name(stated.name) if stated.kind == "conda" else stated.name
            if (name or stated.name) in self.cuda.settings.targets("leave-out") and stated not in self.typed:
                continue
            if stated.kind == "folder" or not self._applies(stated, platform) or family(name) in given:
                continue
            chosen = is_stack_package(stated.name, "conda" if stated.kind == "conda" else "pypi")
            # torch brings its own triton, except on Windows.
            chosen = chosen and not (family(name) == "triton" and solver.stack.windows and stated.kind == "pypi")
            # conda's ninja is the program alone, and some code imports the module.
            chosen = chosen and not (stated.name == "ninja" and stated in self.typed)
            pinned = {pin.name for pin in solver.pins}
            if chosen or (stated.name == "cmake" and "cmake" in pinned):
                self.left_to_stack[stated.name] = None
            elif users.isdisjoint((family(name), stated.name)):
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
        spelled_out = {each: set(map(self.cuda.family, self.fetched.from_urls(each))) for each in self.solvers}
        unmet = (
            each
            for each in merged.values()
            if each.source or self.cuda.family(each.name) not in spelled_out[each.platform]
        )
        unbuilt = (each for each in unmet if not self.fetched.stands_in_for(each))
        new = list(filter(None, map(self._with_earlier, unbuilt)))
        if self.offline:
            why = "--offline cannot tell whether it fits"
            self.results += [
                replace(fitted, status="waiting", why=why) if fitted.status == "locked" else fitted for fitted in new
            ]
            self.fetched.keep_archives()
            return
        names = {fitted.name for fitted in new if not fitted.source and fitted.status == "locked"}
        self.index.client.prefetch([name for name in names if not self.cuda.settings.known.special(name)])
        settings = {stated.name: stated.settings for stated in declared if stated.settings}
        for fitted in new:
            result = self._on_index(fitted, new)
            if isinstance(result, FittedRequirement):
                self.results.append(result)
            elif not (isinstance(result, Folder) and self.fetched.has_own(result)):
                self._record(fitted, result, settings.get(fitted.name, ()))

    def _with_earlier(self, fitted: FittedRequirement) -> FittedRequirement | None:
        """Merge a fetched extension's requirement with an earlier one. Return None to leave that as it is."""
        key = (fitted.kind, fitted.platform, fitted.name)
        if self.cuda.package(fitted.name):
            same = (other for other in self.results if self.cuda.family(other.name) == self.cuda.family(fitted.name))
            return None if any(other.platform == fitted.platform for other in same) else fitted
        earlier = next((other for other in self.results if (other.kind, other.platform, other.name) == key), None)
        if not earlier:
            return fitted
        if earlier.why or fitted.status != "locked":
            return None
        self.results.remove(earlier)
        return _merge(earlier, fitted)

    def _start_fitting(self, stated: Requirement, platform: str) -> FittedRequirement | None:
        """Return a requirement as it is before the index is asked, or None if it became an extension."""
        stated = self._without_misfit_url(platform, stated)
        name = self._intended_name(stated)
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
            fitted = replace(fitted, why=f"it stands for {stated.name}")
            return replace(fitted, asked=stated.version, version=stated.version) if self.cuda.package(name) else fitted
        fitted = replace(fitted, asked=stated.version, version=stated.version, hashes=stated.hashes)
        python = self.solvers[platform].stack.python
        return leave_out(fitted, "it is part of Python") if is_part_of_python(name, python) else fitted

    def _intended_name(self, stated: Requirement) -> str:
        """Correct a module's or a mistaken name. A variant that the user typed, or that has hashes, stays."""
        package = self.cuda.settings.known.named(stated.name) if stated.kind == "pypi" else None
        if (
            not package
            or package.name == stated.name
            or (not self.offline and self.index.client.is_private(stated.name))
        ):
            return stated.name
        typed = [canonicalize_name(name_in(text)) for text in self.cuda.settings.cuda_packages]
        stays = package.is_variant(stated.name) and (stated.name in typed or stated.hashes)
        return stated.name if stays else package.name

    def _record(self, fitted: FittedRequirement, source: Folder | Git | Archive, settings: tuple[str, ...]) -> None:
        """Record what a name stands for as an extension. Whatever is not to be built stays a requirement."""
        if isinstance(source, Git):
            stated = Requirement(kind="url", name=fitted.name, location=describe(source), place=fitted.place)
            self.results += filter(None, [self.fetched.add_url(replace(stated, settings=settings), fitted)])
            return
        try:
            why_not = self.fetched.add_named(fitted, source, settings)
        except BadInput as error:
            why_not = str(error)
        self.results += [leave_out(fitted, why_not)] if why_not else []

    def _own_copy(self, fitted: FittedRequirement) -> FittedRequirement | Folder | None:
        folder = self.cuda.own_copies.get(self.cuda.family(fitted.name)) if self.cuda.package(fitted.name) else None
        if folder and not os.listdir(self.index.root / folder):
            return leave_out(fitted, f"it is the repository's own {folder}, a git submodule that is empty")
        return Folder(folder) if folder else None

    def _on_index(self, fitted: FittedRequirement, others: Sequence[FittedRequirement]) -> Fitted | Folder:
        in_conda = any(
            pypi_name(other.name) == fitted.name and other.kind == "conda" and other.status == "locked"
            for other in self.results
        )
        if fitted.status != "locked" or in_conda or fitted.source or fitted.name in COMPANIONS:
            return fitted
        solver, known = self.solvers[fitted.platform], self.cuda.settings.known
        others = [other for other in (*self.results, *others) if other.platform == fitted.platform]
        if special := self._own_copy(fitted) or (None if fitted.hashes else self.cuda.fit(fitted, others)):
            return special
        if not self.index.client.has(fitted.name) and (package := known.providing(fitted.name.replace("-", "_"))):
            fitted = replace(fitted, name=package.name, asked="", version="", why=f"it stands for {fitted.name}")
        self.allow_glibc(self.index.glibc_for(fitted, solver.stack.python), fitted.platform)
        result = self.index.fit(fitted, solver.stack.python)
        lacking = isinstance(result, FittedRequirement) and result.status == "left-out" and not fitted.hashes
        if lacking and solver.is_python_package(fitted.name) and not self.index.client.is_private(fitted.name):
            beside = specs_of([other for other in others if other.kind == "conda"])
            [other] = solver.fit([replace(fitted, kind="conda", extras=())], beside)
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
