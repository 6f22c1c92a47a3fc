"""Read a repository's requirements and extensions, fit them to the chosen stack, and say what became of each."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement as Parsed

from provisioner import process
from provisioner.errors import BadInput, MachineLacks, NetworkOrDisk, NoStack
from provisioner.findings import Finding
from provisioner.portable.plan import host_platform
from provisioner.project.editing import user_names
from provisioner.project.generated import read_record
from provisioner.project.manifest import Manifest, location_of
from provisioner.project.requirements import (
    FittedRequirement,
    RepositoryRecord,
    digest_of,
    input_digests,
    read_repository_record,
    record_to_start_from,
)
from provisioner.project.settings import Settings
from provisioner.redact import redact
from provisioner.repairs import RecordedRepair
from provisioner.requirements.conda import CondaSolver, no_second_torch, spec_of
from provisioner.requirements.cuda_packages import CudaPackages
from provisioner.requirements.fetched import FetchedExtensions, pin_extension
from provisioner.requirements.fitting import Fitting
from provisioner.requirements.locking import Locking
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.settling import settle
from provisioner.requirements.undeclared import Undeclared, names_of
from provisioner.resolve.catalog import Catalog, ChannelCatalog
from provisioner.resolve.consent import Consent
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import parse_spec
from provisioner.rules.requirement_syntax import name_in, parse_limits
from provisioner.rules.stack import COMPANIONS, Need, Stack, is_stack_package
from provisioner.rules.versions import Version, dotted
from provisioner.rules.wanted import Wanted
from provisioner.scan.declarations import read_declarations
from provisioner.scan.imports import Import
from provisioner.scan.metadata import package_name
from provisioner.scan.package import Package
from provisioner.scan.pip_file import COMPUTED, INVALID, Entry, PipFiles
from provisioner.scan.repository import Repo, folder_of, in_build_order, read_repo, required_names
from provisioner.scan.requirements import Requirement, Requirements, classify, indexes_in_files
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Extension, Folder
from provisioner.sources.index import ASSUMED_GLIBC

log = logging.getLogger(__name__)

_MOST_SIDE_SCRIPTS = 40


@dataclass(frozen=True, kw_only=True)
class Repository:
    manifest: Manifest
    repo: Repo
    before: RepositoryRecord
    """What the last change decided."""
    requirements: bool
    """Whether they are locked."""
    typed: Sequence[Requirement] = ()
    """The requirements in [tool.provision], which are always locked."""
    settings: Settings
    """The stored ones, with the entry points and repairs that reading the code has given."""
    undeclared: Undeclared
    side_scripts: Mapping[str, Sequence[Import]] = field(default_factory=dict)

    @property
    def declared(self) -> Requirements:
        return self.repo.requirements if self.requirements else Requirements()

    def cuda_packages(self, settings: Settings, stack: Stack) -> Iterator[tuple[Wanted, str]]:
        """Yield the known packages that are asked for by name, each with its place."""
        built = [settings.known.named(each.name) for each in self.repo.extensions if folder_of(each)]
        for stated in (*self.typed, *self.declared.packages):
            package = settings.known.special(stated.name) if stated.kind in ("pypi", "conda") else None
            if package and package not in built and not is_stack_package(stated.name, "pypi"):
                limits = parse_limits(stated.version if stated.kind == "pypi" else "")
                requirement = Parsed(f"{package.name}{limits}")
                yield Wanted.of(package, requirement, stack, keep_variant=False), stated.place

    @property
    def places(self) -> Sequence[Entry]:
        """The indexes and channels that the files name, where the requirements are locked."""
        return self.declared.places

    @property
    def folders(self) -> list[str]:
        return [folder for folder in map(folder_of, self.repo.extensions) if folder not in ("", ".")]

    @property
    def needs(self) -> list[Need]:
        """torchvision and torchaudio come with the stack."""
        named = {stated.name: stated for stated in reversed(self.declared.packages)}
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
    manifest: Manifest,
    stored: Settings,
    *,
    requirements: bool | None = None,
    build: bool = False,
    look: bool = False,
    undone: Collection[str] = (),
) -> Repository | None:
    """Read the requirements and extensions, which needs no stack. Return None for a project that never asked for them.

    `requirements` and `build` are the command's flags. With `look`, the code is read too, for its entry points and
    for what they import.
    """
    project, is_new = manifest.project, not manifest.stack_names
    before = record_to_start_from(manifest, stored)
    before = replace(before, repaired=[key for key in before.repaired if key not in undone])
    in_use = (
        stored.entry_points
        or stored.requirements
        or stored.extensions
        or stored.own_requirements
        or before.found
        or before.requirements
    )
    if not (is_new or requirements or build or in_use or look):
        return None
    tree = Tree(project.root, read_record(project).files)
    wants_all = requirements is not False and (is_new or requirements or (look and stored.requirements))
    declarations = read_declarations(tree) if wants_all or stored.instructions or look else None
    instructions = bool(stored.instructions or (wants_all and declarations and declarations.adds_anything))
    if declarations and not instructions:
        declarations = replace(declarations, firm=[], files={}, stated=[])
    settings = replace(stored, instructions=instructions and requirements is not False)
    side: dict[str, list[Import]] = {}

    def read(extensions: Sequence[Extension]) -> Undeclared:
        repo = read_repo(tree, extensions, before.found, project.manifest.name, declarations)
        own = [
            *user_names(manifest, stored, host_platform()),
            *map(name_in, stored.cuda_packages),
            *names_of(stored.repairs),
        ]
        return Undeclared(tree=tree, repo=repo, known=stored.known, others=own)

    undeclared = read(stored.extensions)
    if look:
        settings, side = _with_entry_points(settings, undeclared)
        new = undeclared.repairs(settings.entry_points) if requirements is not False else []
        settings = with_repairs(settings, [each for each in new if each.key not in before.repaired], tree)
        undeclared = read(settings.extensions) if settings.extensions != stored.extensions else undeclared
    repo = undeclared.repo
    if requirements is None:
        declared = repo.requirements
        requirements = stored.requirements or (is_new and bool(declared.packages or declared.unread or repo.extensions))
    return Repository(
        manifest=manifest,
        repo=repo,
        before=before,
        requirements=requirements,
        typed=_own_requirements(settings, manifest, tree),
        settings=settings,
        undeclared=undeclared,
        side_scripts=side,
    )


def read_undeclared(manifest: Manifest, settings: Settings) -> Undeclared:
    """Read all that a repository says, whether or not the project locks it."""
    project = manifest.project
    tree = Tree(project.root, read_record(project).files, warn=False)
    found = read_repository_record(project).found
    repo = read_repo(tree, settings.extensions, found, project.manifest.name, read_declarations(tree))
    return Undeclared(tree=tree, repo=repo, known=settings.known)


def _with_entry_points(settings: Settings, undeclared: Undeclared) -> tuple[Settings, dict[str, list[Import]]]:
    """Return the settings with entry points, and what each side script would need besides."""
    if settings.entry_points:
        return settings, {}
    found = undeclared.entry_points()
    side = {target: undeclared.unprovided([target]) for target in list(found.side)[:_MOST_SIDE_SCRIPTS]}
    side = {target: [each for each in needs if each in found.side[target]] for target, needs in side.items()}
    return replace(settings, entry_points=tuple(found.main)), {target: needs for target, needs in side.items() if needs}


def with_repairs(settings: Settings, repairs: Sequence[RecordedRepair], tree: Tree) -> Settings:
    """Add repairs. The folder of one that records a package joins the list of extensions."""
    new = [each for each in repairs if each.key not in {old.key for old in settings.repairs}]
    folders = [each.target for each in new if each.action == "record" and each.target not in settings.extension_folders]
    extensions = [Extension(name=Package(tree, folder).name, source=Folder(folder)) for folder in folders]
    return replace(settings, repairs=(*settings.repairs, *new), extensions=(*settings.extensions, *extensions))


def _own_requirements(settings: Settings, manifest: Manifest, tree: Tree) -> list[Requirement]:
    """Parse the requirements in [tool.provision]. A repair's place is the one that its reason starts with."""
    entries = []
    for text, why in settings.own_requirements:
        cited = re.match(r"(\S+):([0-9]+) ", why)
        path, line = (cited[1], int(cited[2])) if cited else (manifest.project.manifest.name, _line_of(text, manifest))
        entries += [each for each in PipFiles(tree).line(path, line, text) if each.kind in ("pip", "unread")]
    found = classify(tree, {".": entries})
    if found.unread:
        raise BadInput(f"in [tool.provision], {found.unread[0].text}")
    return [replace(each, kind="pypi", location="") if each.kind == "folder" else each for each in found.packages]


def _line_of(text: str, manifest: Manifest) -> int:
    """Return the line that has a value of [tool.provision], or else that table's own."""
    table = max(manifest.text.find("[tool.provision]"), 0)
    return manifest.text.count("\n", 0, max(manifest.text.find(f'"{text}"', table), table)) + 1


def fit_repository(
    repository: Repository,
    settings: Settings,
    resolution: Resolution,
    catalog: ChannelCatalog,
    consent: Consent,
    *,
    refit: bool,
    edited: bool,
    added: Collection[str] = (),
    dry_run: bool = False,
    may_install: bool = True,
) -> FittedRepository:
    """Fit the requirements to a stack. What was decided for the same files and stack stays, unless `refit` is set.

    `edited` says that the user added a package. If the earlier decisions stay, none gives way to it. `added` are the
    known packages among them, which have to be got.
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
        known=settings.known,
        platforms=list(solvers),
    )
    record, fitting = RepositoryRecord(found=repo.found), None
    settings = replace(settings, requirements=repository.requirements, extensions=tuple(fetched.extensions))
    declared = repository.declared
    resolved: Mapping[str, Mapping[str, str]] = {}
    if repository.requirements or repository.typed or (manifest.settings and manifest.settings.own_requirements):
        users = {platform: user_names(manifest, settings, platform) for platform in solvers}
        inputs = input_digests(declared.entries)

        def key(now: Settings) -> str:
            stacks = [
                (solver.stack.platform, solver.stack.python[:2], solver.stack.torch) for solver in solvers.values()
            ]
            stated = {stated.name for stated in declared.packages}
            decided = sorted(stated & {name for names in users.values() for name in names})
            sources = sorted((extension.name, repr(extension.source)) for extension in now.extensions)
            indexes = sorted({source.url for source in catalog.index.indexes.sources if not source.is_local})
            glibc = index.fixed_glibc or now.glibc
            parts = [inputs, stacks, glibc, now.request.torch_from, decided, now.sources, sources, *indexes]
            if (
                any(now.known.special(stated.name) for stated in (*repository.typed, *declared.packages))
                or now.find_links
            ):
                cudas = [(solver.stack.torch_cuda, now.request.gpus) for solver in solvers.values()]
                parts += [cudas, now.cuda_packages, now.compile, now.find_links, now.packages]
            parts += [[each.key for each in now.repairs if each.action != "restore"]] if now.repairs else []
            parts += (
                [sorted(each.name + each.version + each.location for each in declared.packages)]
                if now.instructions
                else []
            )
            return digest_of(parts)

        same = key(settings) == before.fitted_to
        if same and not added and (offline or not (refit or before.waiting)):
            record = replace(before, found=repo.found)
            solvers = {
                name: replace(solver, channels=[*solver.channels, *record.channels]) for name, solver in solvers.items()
            }
        else:
            kept = [
                each
                for each in before.requirements
                if edited and (settings.known.special(each.name) or each).name not in added
            ]
            cuda = CudaPackages(
                settings=settings, solvers=solvers, index=index, consent=consent, dry_run=dry_run, kept=kept
            )
            fitting = Fitting(
                cuda=cuda,
                typed=repository.typed,
                solvers=solvers,
                index=index,
                consent=consent,
                fetched=fetched,
                users=users,
                not_built=repo.taken_off,
                offline=offline,
            )
            try:
                fitting.fit(declared)
                record = RepositoryRecord(
                    requirements=fitting.results,
                    channels=fitting.channels,
                    pypi_options=_named_by_files(manifest, declared),
                )
                locking = Locking(
                    record=record, solvers=solvers, index=fitting.index, may_relax=True, constraints=fitting.constraints
                )
                settle(locking, fitting, manifest, resolution, may_install=may_install)
            except NetworkOrDisk as error:
                fix = f"{error.findings[0].fix}\n--no-requirements leaves the repository's requirements out"
                raise NetworkOrDisk.of([replace(error.findings[0], fix=fix.strip())]) from None
            _require(added, fitting)
            sources = dict.fromkeys([*(settings.sources if edited else ()), *consent.used])
            settings = replace(settings, extensions=tuple(fetched.kept()), sources=tuple(sources))
            settings = _with_glibc(settings, max(cuda.glibc, settings.glibc if edited else ()), index)
            index, resolved = fitting.index, locking.resolved
            record = replace(
                locking.record,
                inputs=inputs,
                found=repo.found,
                fetched=fetched.now,
                fitted_to=key(settings),
                computed=any(entry.text == COMPUTED for entry in fitting.unread),
            )
    else:
        settings = replace(settings, sources=())
    settings = replace(settings, extensions=tuple(_sort_for_building(settings.extensions, manifest, fetched)))
    locking = Locking(
        record=replace(
            record, repaired=list(dict.fromkeys([*before.repaired, *(each.key for each in settings.repairs)]))
        ),
        solvers=solvers,
        index=index,
        may_relax=not edited or fitting is not None,
        constraints=fitting.constraints if fitting else (),
        resolved=resolved,
    )
    return FittedRepository(settings=settings, locking=locking, repository=repository, fitting=fitting)


def _require(added: Collection[str], fitting: Fitting) -> None:
    """Raise unless each package that the user has just added is got, on at least one platform."""
    for name in added:
        results = [each for each in fitting.results if fitting.cuda.family(each.name) == name]
        if len(results) == len(fitting.solvers) and all(each.status != "locked" for each in results):
            why = results[0].why
            if "consent" in why:
                raise MachineLacks(
                    f"{name} cannot be added", cause="consent-needed", evidence=why, fix=f"provision add --yes {name}"
                )
            raise NoStack(f"{name} cannot be added", cause="package-unsupported", evidence=why)


def _with_glibc(settings: Settings, needed: Version, index: IndexFitter) -> Settings:
    """Record the glibc that the chosen wheels need, where pixi would assume an older one."""
    glibc = needed if needed > ASSUMED_GLIBC and not index.fixed_glibc else ()
    if glibc > settings.glibc:
        log.warning(
            "a wheel needs glibc %s, which this machine has. A teammate's Linux has to be as new; to forbid that, put "
            'libc = "%s" in [system-requirements]',
            dotted(glibc),
            dotted(ASSUMED_GLIBC),
        )
    return replace(settings, glibc=glibc)


def _named_by_files(manifest: Manifest, declared: Requirements) -> dict[str, object]:
    """Return the indexes that the files name, so that a later change can tell them from those of a user's settings."""
    root = manifest.project.root
    sources = indexes_in_files(root, declared.places).sources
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
            log.info("%s compiles too, but seems to be optional, a copy or not in use; to build it: %s", folder, adding)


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
    if refused := fitted.fitting.consent.missed:
        yield Finding(
            cause="consent-needed",
            severity="warning",
            summary="some places were not contacted, since that needs your consent",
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
