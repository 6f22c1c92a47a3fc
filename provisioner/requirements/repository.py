"""Read a repository's requirements and extensions, fit them to the chosen stack, and say what became of each."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from provisioner import process
from provisioner.errors import NetworkOrDisk
from provisioner.findings import Finding
from provisioner.project.editing import user_names
from provisioner.project.generated import read_record
from provisioner.project.manifest import Manifest, location_of
from provisioner.project.requirements import (
    FittedRequirement,
    RepositoryRecord,
    digest_of,
    input_digests,
    read_repository_record,
)
from provisioner.project.settings import Settings
from provisioner.redact import redact
from provisioner.requirements.conda import CondaSolver, no_second_torch, spec_of
from provisioner.requirements.fetched import FetchedExtensions, pin_extension
from provisioner.requirements.fitting import Fitting
from provisioner.requirements.locking import Locking
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.catalog import Catalog, ChannelCatalog
from provisioner.resolve.consent import Consent
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import parse_spec
from provisioner.rules.stack import COMPANIONS, Need
from provisioner.scan.metadata import package_name
from provisioner.scan.pip_file import COMPUTED, INVALID, Entry
from provisioner.scan.repository import Repo, folder_of, in_build_order, read_repo, required_names
from provisioner.scan.requirements import indexes_in_files
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Extension

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Repository:
    manifest: Manifest
    repo: Repo
    before: RepositoryRecord
    """What the last change decided."""
    requirements: bool
    """Whether they are locked."""

    @property
    def places(self) -> Sequence[Entry]:
        """The indexes and channels that the files name, where the requirements are locked."""
        return self.repo.requirements.places if self.requirements else []

    @property
    def folders(self) -> list[str]:
        return [folder for folder in map(folder_of, self.repo.extensions) if folder not in ("", ".")]

    @property
    def needs(self) -> list[Need]:
        """torchvision and torchaudio come with the stack."""
        named = {stated.name: stated for stated in reversed(self.repo.requirements.packages) if self.requirements}
        places = {name: named[name].place.rpartition(":") for name in COMPANIONS if name in named}
        return [
            Need(subject="package", package=name, why="it requires it", path=path, line=int(line))
            for name, (path, _, line) in places.items()
        ]


@dataclass(frozen=True, kw_only=True)
class FittedRepository:
    settings: Settings
    locking: Locking
    repository: Repository
    fitting: Fitting | None
    """None where requirements are not locked, or the last change's choices still hold."""


def read_repository(
    manifest: Manifest, stored: Settings, *, requirements: bool | None = None, build: bool = False
) -> Repository | None:
    """Read the requirements and extensions, which needs no stack. Return None for a project that never asked for them.

    `requirements` and `build` are the command's flags.
    """
    project, is_new = manifest.project, manifest.settings is None
    before = read_repository_record(project)
    if not (is_new or requirements or build or stored.requirements or stored.extensions or before.found):
        return None
    repo = read_repo(
        Tree(project.root, read_record(project).files), stored.extensions, before.found, project.manifest.name
    )
    if requirements is None:
        declared = repo.requirements
        requirements = stored.requirements or (is_new and bool(declared.packages or declared.unread or repo.extensions))
    return Repository(manifest=manifest, repo=repo, before=before, requirements=requirements)


def fit_repository(
    repository: Repository,
    settings: Settings,
    resolution: Resolution,
    catalog: ChannelCatalog,
    consent: Consent,
    *,
    refit: bool,
    edited: bool,
) -> FittedRepository:
    """Fit the requirements to a stack. What was decided for the same files and stack stays, unless `refit` is set.

    `edited` says that the user added a package. If the earlier decisions stay, none gives way to it.
    """
    offline = catalog.offline
    manifest, repo, before = repository.manifest, repository.repo, repository.before
    solvers = _conda_solvers(manifest, settings, resolution, catalog)
    index = IndexFitter.of(manifest, catalog.index)
    fetched = FetchedExtensions(
        extensions=[pin_extension(extension, catalog.index) for extension in repo.extensions],
        before=before.fetched,
        own_name=package_name(entry for entry in repo.requirements.entries if "/" not in entry.path),
        index=catalog.index,
        root=manifest.project.root,
    )
    record, fitting = RepositoryRecord(found=repo.found), None
    settings = replace(settings, requirements=repository.requirements, extensions=tuple(fetched.extensions))
    if repository.requirements:
        users = {platform: user_names(manifest, settings, platform) for platform in solvers}
        inputs = input_digests(repo.requirements.entries)

        def key(now: Settings) -> str:
            stacks = [
                (solver.stack.platform, solver.stack.python[:2], solver.stack.torch) for solver in solvers.values()
            ]
            declared = {stated.name for stated in repo.requirements.packages}
            decided = sorted(declared & {name for names in users.values() for name in names})
            sources = sorted((extension.name, repr(extension.source)) for extension in now.extensions)
            indexes = sorted({source.url for source in catalog.index.indexes.sources if not source.is_local})
            return digest_of(
                [inputs, stacks, index.glibc, now.request.torch_from, decided, now.sources, sources, *indexes]
            )

        same = key(settings) == before.fitted_to
        if same and (offline or not (refit or before.waiting)):
            record = replace(before, found=repo.found)
            solvers = {
                name: replace(solver, channels=[*solver.channels, *record.channels]) for name, solver in solvers.items()
            }
        else:
            fitting = Fitting(
                solvers=solvers,
                index=index,
                consent=consent,
                fetched=fetched,
                users=users,
                not_built=repo.taken_off,
                offline=offline,
            )
            try:
                fitting.fit(repo.requirements)
            except NetworkOrDisk as error:
                fix = f"{error.findings[0].fix}\n--no-requirements leaves the repository's requirements out"
                raise NetworkOrDisk.of([replace(error.findings[0], fix=fix.strip())]) from None
            settings = replace(settings, extensions=tuple(fetched.kept()), sources=tuple(consent.used))
            record = RepositoryRecord(
                inputs=inputs,
                found=repo.found,
                fetched=fetched.now,
                fitted_to=key(settings),
                requirements=fitting.results,
                channels=fitting.channels,
                pypi_options=_named_by_files(manifest, repo),
                computed=any(entry.text == COMPUTED for entry in fitting.unread),
            )
    else:
        settings = replace(settings, sources=())
    settings = replace(settings, extensions=tuple(_sort_for_building(settings.extensions, manifest, fetched)))
    locking = Locking(
        record=record,
        solvers=solvers,
        index=index,
        may_relax=not edited or fitting is not None,
        constraints=fitting.constraints if fitting else (),
    )
    return FittedRepository(settings=settings, locking=locking, repository=repository, fitting=fitting)


def _named_by_files(manifest: Manifest, repo: Repo) -> dict[str, object]:
    """Return the indexes that the files name, so that a later change can tell them from those of a user's settings."""
    root = manifest.project.root
    sources = indexes_in_files(root, repo.requirements.places).sources
    options = {
        "extra-index-urls": [redact(source.url) for source in sources if not (source.flat or source.is_local)],
        "find-links": [location_of(redact(source.url), root) for source in sources if source.flat],
    }
    return {key: value for key, value in options.items() if value}


def _conda_solvers(
    manifest: Manifest, settings: Settings, resolution: Resolution, catalog: Catalog
) -> dict[str, CondaSolver]:
    extra = [spec for spec in map(parse_spec, settings.request.packages) if spec.name not in COMPANIONS]
    return {
        platform: CondaSolver(
            catalog=catalog,
            channels=list(dict.fromkeys([*resolution.channels, *manifest.user_channels])),
            stack=choice.stack,
            pins=[*choice.pins, *extra, *manifest.user_specs(platform)],
            wheel_limits=[spec_of(pin.name, pin.version) for pin in choice.wheels if pin.version.startswith("<")],
            limits=no_second_torch(choice.packages),
        )
        for platform, choice in resolution.choices.items()
    }


def _sort_for_building(
    extensions: tuple[Extension, ...], manifest: Manifest, fetched: FetchedExtensions
) -> list[Extension]:
    needs = {}
    for at, extension in enumerate(extensions if len(extensions) > 1 else ()):
        top = manifest.project.root if folder_of(extension) else fetched.folder(extension)
        needs[at] = required_names(Tree(top), folder_of(extension) or ".") if top else set()
    return in_build_order(extensions, needs)


def log_passed_over(fitted: FittedRepository, *, brief: bool) -> None:
    """Name the requirements, files and extensions that were not used. `brief` omits the stack's own packages."""
    repository, fitting = fitted.repository, fitted.fitting
    repo, found_before = repository.repo, list(repository.before.found)
    if fitting and fitting.left_to_stack and not brief:
        log.info("left to the stack, whatever versions the repository names: %s", ", ".join(fitting.left_to_stack))
    if fitting and fitting.left_to_manifest:
        log.info("left to the manifest, which names them too: %s", ", ".join(fitting.left_to_manifest))
    if fitting and fitting.exported_libraries:
        names = ", ".join(fitting.exported_libraries)
        log.info("left out of the exported environment, since they are no Python packages on the channels: %s", names)
    if (fitting or not repository.manifest.settings) and repo.other_files:
        log.info("not read, since requirements.txt does not include them: %s", ", ".join(repo.other_files))
    if found_before != repo.found or not found_before:
        for folder in repo.passed_over:
            adding = process.quote(["provision", "add", "--extension", folder])
            log.info("%s compiles too, but seems to be a copy or not in use; to build it: %s", folder, adding)


def requirement_findings(fitted: FittedRepository, consent_fix: str) -> list[Finding]:
    """Warn of each requirement that is not locked as asked, the most serious first. Earlier warnings do not recur."""
    record = fitted.locking.record
    said = {
        _describe(requirement)
        for requirement in fitted.repository.before.requirements
        if requirement.status != "waiting"
    }
    platforms: dict[str, list[FittedRequirement]] = {}
    for requirement in sorted(record.requirements, key=lambda requirement: requirement.status == "locked"):
        if requirement.why and _describe(requirement) not in said:
            platforms.setdefault(_describe(requirement), []).append(requirement)
    found = list(_unread_findings(fitted, consent_fix))
    for line, some in platforms.items():
        only = (
            ""
            if len(some) == len(fitted.locking.solvers)
            else f", on {' and '.join(requirement.platform for requirement in some)}"
        )
        cause = "requirement-relaxed" if _is_relaxed(some[0]) else "requirement-changed"
        cause = cause if some[0].status == "locked" else "requirement-left-out"
        found.append(Finding(cause=cause, severity="warning", summary=f"{some[0].place}: {line}{only}"))
    return found


def _describe(requirement: FittedRequirement) -> str:
    asked = requirement.name + (f"={requirement.asked}" if requirement.asked[:1].isdigit() else requirement.asked)
    if requirement.status != "locked":
        return f"{asked} is {'not locked yet' if requirement.status == 'waiting' else 'left out'}: {requirement.why}"
    verb = "relaxed" if requirement.asked else "held"
    now = f" is {verb} to {requirement.version or 'any version'}" if _is_relaxed(requirement) else ""
    return f"{asked}{now}: {requirement.why}"


def _is_relaxed(requirement: FittedRequirement) -> bool:
    return requirement.version.removeprefix("==") != requirement.asked.removeprefix("==")


def _unread_findings(fitted: FittedRepository, consent_fix: str) -> Iterator[Finding]:
    if not fitted.fitting:
        return
    if refused := fitted.fitting.consent.refused:
        yield Finding(
            cause="consent-needed",
            severity="warning",
            summary="the repository's files name places that were not contacted, since that needs your consent",
            evidence="\n".join(f"{place}: {address}" for address, place in refused.items()),
            fix=consent_fix,
        )
    once = {entry.path if entry.text == COMPUTED else entry: entry for entry in fitted.fitting.unread}
    for entry in once.values():
        if entry.text == INVALID and "/" not in entry.path and fitted.settings.request.scan:
            continue  # The scan has said so.
        summary = (
            f"{entry.place}: {entry.text}" if entry.text == COMPUTED else f"{entry.place} is left out: {entry.text}"
        )
        yield Finding(cause="requirement-left-out", severity="warning", summary=redact(summary))
