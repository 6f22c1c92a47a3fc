"""Fit a known CUDA package to a project's stack: a wheel, conda-forge's build, or else its sources."""

import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement as Parsed
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from provisioner.errors import BadInput, NoStack
from provisioner.extensions import named
from provisioner.extensions.prebuilt import Prebuilt, WheelSearch, page_address
from provisioner.machine.binaries import host_glibc
from provisioner.portable.plan import host_platform
from provisioner.project.requirements import FittedRequirement
from provisioner.project.settings import Settings
from provisioner.requirements.conda import CondaSolver, spec_of, specs_of
from provisioner.requirements.names import leave_out
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.catalog import CONDA_FORGE
from provisioner.resolve.consent import NO_CONSENT, Consent
from provisioner.resolve.specs import Spec
from provisioner.rules.binary_fit import Host, label_misfit, uses_cxx11_abi
from provisioner.rules.known_packages import KnownPackage, Page
from provisioner.rules.packages import Package
from provisioner.rules.requirement_syntax import parse_limits, parse_release
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version
from provisioner.rules.wanted import Wanted
from provisioner.scan.repository import find_own_copies
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Archive, Git
from provisioner.sources.index import ASSUMED_GLIBC, File
from provisioner.sources.settings import link_urls

log = logging.getLogger(__name__)

Fitted = FittedRequirement | Git | Archive


@dataclass(kw_only=True)
class CudaPackages:
    settings: Settings
    solvers: Mapping[str, CondaSolver]
    index: IndexFitter
    consent: Consent
    dry_run: bool
    kept: Sequence[FittedRequirement] = ()
    """Earlier choices for this very stack, which stay."""
    glibc: Version = ()
    """The newest that a chosen wheel needs."""

    def package(self, name: str) -> KnownPackage | None:
        """Return the row of a name that the index alone would get wrong. A private index keeps its names."""
        package = self.settings.known.special(name)
        return package if package and not self.index.client.is_private(name) else None

    def family(self, name: str) -> str:
        """Return one name for all the spellings and variants of a known package, and any other name as it is."""
        package = self.settings.known.special(name)
        return package.name if package else name

    @cached_property
    def own_copies(self) -> dict[str, str]:
        return find_own_copies(Tree(self.index.root), self.settings.known)

    def addresses(self, name: str, limits: str, platform: str) -> list[tuple[str, str]]:
        """Return the places that a requirement may need consent for."""
        if not self.package(name) or self.family(name) in self.own_copies or self._kept(name, platform):
            return []
        wanted = self._wanted(name, limits, (), platform)
        wanted = wanted.unpinned() if wanted.refusal() else wanted
        # The index usually has a wheel of these, so their pages are asked about only once that has failed.
        no_pages = self.settings.compiles(wanted.package.name) or (wanted.package.prebuilt and wanted.is_on_index)
        return [] if wanted.refusal() else named.addresses_of(wanted, self.settings.known, compile_only=no_pages)

    def is_for_another_stack(self, url: str, platform: str) -> bool:
        """Tell whether a URL is that of a known package's wheel, which cannot run on this platform's stack."""
        stack = self.solvers[platform].stack
        try:
            name, release, _, tags = parse_wheel_filename(unquote(url.rpartition("/")[2]))
        except InvalidWheelFilename:
            return False
        file = File(release=release, tags=tags, url=url)
        fits = file.suits(stack.python) and file.runs_on(platform, (99,))
        return bool(self.package(name)) and not (fits and not label_misfit(release.local or "", self._host(stack, ())))

    def fit(self, fitted: FittedRequirement, others: Sequence[FittedRequirement]) -> Fitted | None:
        """Return None for a requirement that the index alone can settle. `others` are those of the same platform."""
        if not (self.package(fitted.name) or self._links):
            return None
        if kept := self._kept(fitted.name, fitted.platform):
            return kept
        wanted = self._wanted(fitted.name, fitted.version, fitted.extras, fitted.platform)
        if not wanted.package.is_special:
            return None if self.settings.compiles(wanted.name) else self._prebuilt(wanted, fitted, others)
        if wanted.is_another_kind and wanted.is_on_index and not wanted.refusal():
            return None
        if wanted.name != fitted.name:
            log.info("%s means %s for this stack on %s", fitted.name, wanted.name, fitted.platform)
        result = self._choose(wanted, fitted, others)
        if isinstance(result, FittedRequirement) and result.status == "left-out" and fitted.version:
            relaxed = replace(fitted, version="", why=result.why)
            other = self._choose(wanted.unpinned(), relaxed, others)
            if not isinstance(other, FittedRequirement):
                log.warning("%s: %s is relaxed to any version: %s", fitted.place, wanted, result.why)
            return result if isinstance(other, FittedRequirement) and other.status == "left-out" else other
        return result

    def has_conda_build(self, name: str, limits: str, platform: str) -> bool:
        wanted = self._wanted(name, limits, (), platform)
        return not self.settings.compiles(wanted.package.name) and bool(self._conda_build(wanted, ()))

    def _choose(self, wanted: Wanted, fitted: FittedRequirement, others: Sequence[FittedRequirement]) -> Fitted:
        if why := wanted.refusal():
            return leave_out(fitted, why)
        package = wanted.package
        compiles = self.settings.compiles(package.name) and package.has_sources
        if not compiles and (found := self._prebuilt(wanted, fitted, others)):
            return found
        repository = named.git_source(wanted)
        if repository and not (self.settings.known.is_own(package, "git") or self.consent.use(repository.url)):
            return leave_out(fitted, NO_CONSENT.format(repository.url))
        try:
            source = named.source_of(wanted, self.index.client)
        except (BadInput, NoStack) as error:
            return leave_out(fitted, f"{error}: {error.findings[0].evidence}".rstrip(": "))
        if repository and repository.url not in self.settings.sources:
            log.info("%s comes from %s, since %s", package.name, repository.url, wanted.why_not_on_index)
        return source

    def _prebuilt(
        self, wanted: Wanted, fitted: FittedRequirement, others: Sequence[FittedRequirement]
    ) -> FittedRequirement | None:
        host = self._host(wanted.stack, others)
        with tempfile.TemporaryDirectory(prefix="pv") as scratch:
            search = WheelSearch(
                wanted=wanted, host=host, index=self.index.client, downloads=Path(scratch), dry_run=self.dry_run
            )
            places: list[Callable[[], Prebuilt | Package | None]] = [lambda: next(search.in_links(self._links), None)]
            if wanted.package.is_special:
                places += [
                    lambda: next(search.on_index(), None),
                    lambda: self._conda_build(wanted, others) if wanted.package.kernels else None,
                    lambda: next(search.on_pages(lambda page: self._may_contact(wanted, page)), None),
                ]
            found = next(filter(None, (place() for place in places)), None)
        if found is None:
            return None
        exact = f"=={found.version if isinstance(found, Package) else found.file.release}"
        # Within what was asked, an exact version is nothing to warn of.
        chosen = replace(fitted, version=exact, asked=exact if fitted.version == fitted.asked else fitted.asked)
        if isinstance(found, Package):
            return replace(chosen, name=found.name, kind="conda", extras=())
        self.glibc = max(self.glibc, found.glibc, found.file.oldest_glibc(fitted.platform))
        chosen = replace(chosen, name=wanted.name, extras=wanted.extras)
        if found.on_index and not wanted.package.kernels:
            return chosen
        file = replace(found.file, hashes={"sha256": found.sha256 or found.file.hashes.get("sha256", "not read")})
        hashes = (f"sha256:{file.hashes['sha256']}",)
        return replace(chosen, hashes=hashes, source={} if found.on_index else self.index.reference(file))

    def _conda_build(self, wanted: Wanted, others: Sequence[FittedRequirement]) -> Package | None:
        """Return conda-forge's CUDA build, if one solves with the stack."""
        solver, package = self.solvers[wanted.stack.platform], wanted.package
        beside = specs_of([other for other in others if other.kind == "conda"])
        for name in () if package.conda_namesake else package.conda_names or [package.name]:
            builds = filter(_is_cuda_build, solver.builds(name, [CONDA_FORGE]))
            versions = {
                each.version for each in builds if (release := parse_release(each.version)) and wanted.allows(release)
            }
            spec = Spec(name, "|".join(f"=={text}" for text in sorted(versions)))
            if versions and (solved := solver.solve([*beside, spec])) and _is_cuda_build(solved[name]):
                return solved[name]
        return None

    def _may_contact(self, wanted: Wanted, page: Page) -> bool:
        self.consent.ask_for_addresses(named.addresses_of(wanted, self.settings.known))
        return self.settings.known.is_own(wanted.package, "pages") or self.consent.use(page_address(page))

    def _kept(self, name: str, platform: str) -> FittedRequirement | None:
        family = self.family(name)
        same = (each for each in self.kept if each.platform == platform and self.family(each.name) == family)
        return next((each for each in same if each.status == "locked" and self.package(name)), None)

    def _wanted(self, name: str, limits: str, extras: Iterable[str], platform: str) -> Wanted:
        stack = replace(self.solvers[platform].stack, gpus=self.settings.request.gpus)
        requirement = Parsed(f"{name}[{','.join(extras)}]{parse_limits(limits)}")
        return named.wanted_by_name(requirement, stack, self.settings.known, self.index.client, typed=True)

    def _host(self, stack: Stack, others: Sequence[FittedRequirement]) -> Host:
        """Describe a platform's machines. This one's glibc is allowed, and the project then records the need."""
        own = host_glibc() if stack.platform == host_platform() else ()
        glibc = () if stack.windows else self.index.fixed_glibc or max(own, self.index.glibc, ASSUMED_GLIBC)
        solver = self.solvers[stack.platform]
        limits = [spec_of("numpy", other.version) for other in others if other.name == "numpy"]
        limits += [spec for spec in (*solver.pins, *solver.wheel_limits) if spec.name == "numpy"]
        before_2 = not all(any(map(limit.allows, ("2.0.0", "2.2.6", "2.99"))) for limit in limits)
        return Host(stack=stack, glibc=glibc, cxx11_abi=uses_cxx11_abi(stack), numpy="1.26.4" if before_2 else "")

    @cached_property
    def _links(self) -> list[str]:
        return link_urls(self.settings.find_links, self.index.root)


def _is_cuda_build(package: Package) -> bool:
    return any(
        re.match(r"__cuda|cuda-version|cudatoolkit|cuda-cudart|pytorch .*cuda", each) for each in package.depends
    )
