"""provision build NAME: take a stored build or a prebuilt wheel where one fits, and else find the sources."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.checks.extensions import host_of
from provisioner.errors import BadInput, MachineLacks, NoStack, ProvisionError
from provisioner.extensions import fetch, named, targets
from provisioner.extensions.builder import stored_build
from provisioner.extensions.cache import freshness, store
from provisioner.extensions.prebuilt import Prebuilt, WheelSearch, page_address
from provisioner.extensions.prebuilt_install import (
    DoesNotLoad,
    fitting_version,
    install_prebuilt,
    installed_build,
)
from provisioner.extensions.request import Built, Copy, Options, folder_of, log_path
from provisioner.extensions.requirements import applicable, special_names, with_extras
from provisioner.extensions.session import Session, open_session
from provisioner.machine.environment import Environment
from provisioner.machine.python import Python, read_python
from provisioner.rules.known_packages import Page
from provisioner.rules.stack import Stack
from provisioner.rules.wanted import Wanted
from provisioner.scan.package import Package
from provisioner.scan.repository import find_own_copies
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Archive, Extension, Folder
from provisioner.workflows.context import Context

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ByName:
    """Gets packages by their names, for one Python."""

    stack: Stack
    """Its GPUs are those that were named or are present."""
    environment: Callable[[], Environment]
    """Returns the Python, with no toolchain unless it has its own."""
    toolchain_at_hand: Callable[[], Environment | None]
    """Returns the Python with a toolchain, if that takes no download."""
    options: Options
    context: Context
    links: Sequence[str]
    compile_only: bool
    makes_wheels: bool = False

    def check(self, extensions: Sequence[Extension]) -> None:
        """Refuse what cannot work on this stack, before anything is downloaded."""
        seen: dict[str, str] = {}
        for extension in filter(targets.is_named, extensions):
            name = Requirement(targets.describe(extension.source)).name
            if (package := self.options.known.special(name)) and seen.setdefault(package.name, name) != name:
                raise BadInput(
                    f"{seen[package.name]} and {name} are the same package, and a Python holds one build of it"
                )
            if self.options.known.special(name) and (why := (wanted := self._wanted(extension)).refusal()):
                raise NoStack(f"{wanted} cannot work here", cause="package-unsupported", evidence=why)

    def obtain(
        self, extension: Extension, others: Sequence[Extension], build_first: Callable[[Extension], None]
    ) -> Built | Extension:
        """Install a package without compiling it, or else return its sources. `others` are the targets to come."""
        wanted = self._wanted(extension, tell=True)
        if self._compiles(wanted):
            return self._source(extension, wanted, others)
        if built := self._from_store(extension, wanted, others):
            return built
        log_to = log_path(extension, self.options)
        with open_session(self.environment(), self._python, log_to) as session:
            log_to.unlink(missing_ok=True)
            is_new = self.compile_only or self._was_compiled(wanted)
            if not is_new and (built := installed_build(session, wanted, self.options)):
                return built
            search = self._search(wanted, session, session.scratch)
            for found in self._wheels(search, others):
                for needed in self.lacking(with_extras(found.requires, wanted.extras), wanted.name):
                    build_first(needed)
                wheel, _ = search.download(found.file, found.sha256)
                try:
                    return install_prebuilt(session, wanted, found, wheel, self.options, self.context.reporter.findings)
                except DoesNotLoad as failure:
                    log.info("passed over %s: it does not load: %s", found.file.name, failure)
        return self._source(extension, wanted, others)

    def preview(self, extension: Extension, others: Sequence[Extension]) -> Prebuilt | Extension | str:
        """Return what `obtain` would take first, or the version that is installed and fits. No package's code runs."""
        wanted, python = self._wanted(extension, tell=True), None if self.options.is_project else self._python
        if self._compiles(wanted):
            return self._source(extension, wanted, others)
        if python and not self.compile_only and (present := fitting_version(python, wanted)):
            return present
        with tempfile.TemporaryDirectory(prefix="pv") as scratch:
            found = next(self._wheels(self._search(wanted, None, Path(scratch)), others), None)
        return found or self._source(extension, wanted, others)

    def is_prebuilt(self, extension: Extension) -> bool:
        with tempfile.TemporaryDirectory(prefix="pv") as scratch:
            return any(self._wheels(self._search(self._wanted(extension), None, Path(scratch)), []))

    def lacking_for(self, extension: Extension) -> list[Extension]:
        """Do as `lacking` does, with the requirements that an extension's sources state."""
        folder = self.sources(extension) if self.options.dependencies else None
        entries = Package.at(folder).entries if folder else []
        return self.lacking(
            [each.text for each in entries if each.kind == "pip" and not each.extra], targets.name_of(extension)
        )

    def sources(self, extension: Extension) -> Path | None:
        """Return an extension's folder, fetching it if needed. If that fails, the build will say why."""
        source, index = extension.source, self.options.index
        if isinstance(source, Folder):
            return folder_of(source, self.options)
        with suppress(ProvisionError):
            return fetch.sources_of(fetch.pin(source, index, python=self.stack.python), index)
        return None

    def lacking(self, requirements: Iterable[str], name: str) -> list[Extension]:
        """Return the known CUDA packages that a package requires and the Python lacks. pip would get them wrong."""
        known = self.options.known
        package = known.named(name)
        special = special_names([*requirements, *(package.requires if package else ())], known)
        if not (special and self.options.dependencies):
            return []
        with open_session(self.environment(), self._python, self.options.logs / "unused.log") as session:
            installed = session.installed()
        needed = [each for each in applicable(special, installed.markers) if not installed.has_any_build(each, known)]
        return [Extension(source=Archive(str(each).partition(";")[0].strip())) for each in needed]

    def _compiles(self, wanted: Wanted) -> bool:
        if self.compile_only and not wanted.package.has_sources and wanted.package.is_special and not self.makes_wheels:
            log.info("%s is never compiled, so its wheel is installed again", wanted.name)
            return False
        return self.compile_only

    @cached_property
    def _python(self) -> Python:
        environment = self.environment()
        return read_python(environment.python, {**environment.variables, "PYTHONDONTWRITEBYTECODE": "1"})

    def _wanted(self, extension: Extension, *, tell: bool = False) -> Wanted:
        requirement = Requirement(targets.describe(extension.source))
        wanted = named.wanted_by_name(requirement, self.stack, self.options.known, self.options.index, typed=True)
        if tell and wanted.name != canonicalize_name(requirement.name):
            log.info("%s means %s%s", requirement.name, wanted.name, " for this stack" * bool(wanted.package.variants))
        if tell and (why := wanted.refusal()):
            raise NoStack(f"{wanted} cannot work here", cause="package-unsupported", evidence=why)
        return wanted

    def _search(self, wanted: Wanted, session: Session | None, downloads: Path) -> WheelSearch:
        reads_python = session or not self.options.is_project
        host = host_of(self._python if reads_python else None, self.stack)
        return WheelSearch(wanted=wanted, host=host, index=self.options.index, downloads=downloads, dry_run=not session)

    def _wheels(self, search: WheelSearch, others: Sequence[Extension]) -> Iterator[Prebuilt]:
        def may_contact(page: Page) -> bool:
            address, wanted = page_address(page), search.wanted
            if self.options.known.is_own(wanted.package, "pages") or self._has_consent(address, wanted, others):
                return True
            log.info("its makers publish wheels at %s; with --yes, they are tried first", address)
            return False

        yield from search.in_links(self.links)
        yield from search.on_index()
        yield from search.on_pages(may_contact)

    def _has_consent(self, address: str, wanted: Wanted, others: Sequence[Extension]) -> bool:
        """Ask once, about all that this package and the targets after it may need."""
        everything = [wanted, *map(self._wanted, filter(targets.is_named, others))]
        known, consent = self.options.known, self.context.consent
        places = [
            place for each in everything for place in named.addresses_of(each, known, compile_only=self.compile_only)
        ]
        consent.ask_for_addresses(places)
        return consent.use(address) or address not in dict(places)

    def _source(self, extension: Extension, wanted: Wanted, others: Sequence[Extension]) -> Extension:
        if (repository := named.git_source(wanted)) and not self._has_consent(repository.url, wanted, others):
            assert self.options.command
            raise MachineLacks(
                f"the sources of {wanted.name} are at {repository.url}, and that needs your consent",
                cause="consent-needed",
                evidence=wanted.why_not_on_index,
                fix=self.options.command("--yes"),
            )
        source = named.source_of(wanted, self.options.index)
        if repository:
            log.info("%s comes from %s, since %s", wanted.name, targets.describe(source), wanted.why_not_on_index)
        name = wanted.name if wanted.package.is_special else extension.name
        return named.with_known_settings(replace(extension, name=name, source=source), self.options.known)

    def _from_store(self, extension: Extension, wanted: Wanted, others: Sequence[Extension]) -> Built | None:
        if not store.may_have(wanted.name) or not (environment := self.toolchain_at_hand()):
            return None
        try:
            source = self._source(extension, wanted, others)
        except ProvisionError:
            return None  # A prebuilt wheel may need none of that.
        return stored_build(environment, source, Copy(), self.options, self.context.reporter.findings)

    def _was_compiled(self, wanted: Wanted) -> bool:
        """Return whether provision compiled the installed package. Only the build can tell whether that is current."""
        environment = self.environment()
        return wanted.name in freshness.installed_builds(environment.prefix, environment.python)


def own_copy(name: str, options: Options) -> Path | None:
    """Find a known CUDA package's sources in the repository around the current folder."""
    top = options.root if options.is_project else targets.repository_of(options.root)
    package = options.known.special(name)
    if not package or not (options.is_project or os.path.exists(top / ".git") or os.path.exists(top / ".gitmodules")):
        return None
    folder = find_own_copies(Tree(top, warn=False), options.known).get(package.name)
    if folder:
        log.info("%s is taken from this repository's own %s", name, folder)
    return top / folder if folder else None
