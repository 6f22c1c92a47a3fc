"""The plan step: choose a stack for a project on this machine, and fit its requirements to it. It writes nothing."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from provisioner.checks.preflight import driver_errors
from provisioner.checks.visual_studio import chosen_toolset, msvc_findings
from provisioner.errors import BadInput, CheckFailed, ProvisionError
from provisioner.extensions.prebuilt import page_address
from provisioner.findings import Finding, errors
from provisioner.machine.gpus import probe_driver
from provisioner.pixi.lock import read_lock
from provisioner.portable.plan import host_platform
from provisioner.project.editing import Kind
from provisioner.project.generated import read_record
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest, names_pytorch_index, torch_limits
from provisioner.project.requirements import read_repository_record
from provisioner.project.settings import Settings, read_settings, settings_table
from provisioner.project.stacks import carry_over
from provisioner.requirements.conda import spec_of
from provisioner.requirements.fetched import package_needs
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.pythons import count_kept_pins
from provisioner.requirements.repository import (
    FittedRepository,
    Repository,
    fit_repository,
    read_repository,
)
from provisioner.resolve.catalog import Catalog, ChannelCatalog, channel_name
from provisioner.resolve.conflicts import Command
from provisioner.resolve.consent import Ask
from provisioner.resolve.constraints import Constraint, constraints_of
from provisioner.resolve.offers import offers
from provisioner.resolve.request import Request, parse_channel
from provisioner.resolve.resolver import ChosenStack, resolve
from provisioner.resolve.search import Channels, Finder, Resolution
from provisioner.resolve.specs import parse_spec
from provisioner.rules.cuda import nearest_release, newest_cuda_for
from provisioner.rules.judge import judge
from provisioner.rules.stack import PLATFORMS, Need, Stack
from provisioner.rules.tables import span
from provisioner.rules.versions import Span, Version, driver_text, version
from provisioner.rules.wanted import Wanted
from provisioner.scan.pip_file import Entry
from provisioner.sources.extension import Folder
from provisioner.workflows.context import Context
from provisioner.workflows.indexes import project_indexes
from provisioner.workflows.toolchain import installed_toolkits, toolkit_folders

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A project as a command wants it to be, before it is planned and locked."""

    manifest: Manifest
    settings: Settings
    previous: Locked | None
    """The project as it is on disk, if it is locked."""
    seek_newer: bool = False
    """Whether to look for newer versions. Otherwise the locked CUDA and torch stay if they still fit."""
    edited: bool = False
    """Whether the user's own dependencies or extensions were edited, as add and remove do."""
    unlimited: tuple[tuple[Kind, str], ...] = ()
    """New dependencies with no limits. The versions that get locked become their lower limits."""
    added: tuple[str, ...] = ()
    """The known CUDA packages that are new, or are to be chosen again."""
    repairing: bool = False
    """Whether the edit is a round of repairs, for which the stack never moves."""
    undone: tuple[str, ...] = ()
    """The keys of repairs that did not help. Unlike those that the user removes, they may be tried again."""

    @classmethod
    def read(cls, manifest: Manifest) -> "Draft":
        """Start from a project's files. A lock that cannot be read is an error, since pixi would overwrite it."""
        previous = None
        with suppress(CheckFailed):
            if manifest.settings:
                previous = Locked.read(manifest.project)
            else:
                read_lock(manifest.project.lock, manifest.project.stack_name)
        return cls(manifest=manifest, settings=manifest.settings_to_start_from(), previous=previous)

    @classmethod
    def edit(cls, locked: Locked) -> "Draft":
        """Start an edit of a locked project's dependencies."""
        return cls(manifest=locked.manifest, settings=locked.settings, previous=locked, edited=True)

    @property
    def stacks_to_keep(self) -> dict[str, Stack]:
        """By platform, the locked stacks to prefer. A change of GPUs or packages is no reason to move CUDA or torch."""
        if self.seek_newer or not self.previous:
            return {}
        old, new = self.previous.settings.request, self.settings.request
        same = (old.cuda, old.torch, old.scan) == (new.cuda, new.torch, new.scan)
        return {platform: self.previous.stack(platform) for platform in self.previous.plans} if same else {}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that the lock step needs."""

    draft: Draft
    catalog: ChannelCatalog
    stack: ChosenStack
    settings: Settings
    """As they are to be stored."""
    fitted: FittedRepository | None

    @property
    def resolution(self) -> Resolution:
        return self.stack.outcome.resolution


def open_catalog(draft: Draft, context: Context, places: Sequence[Entry] | None, *, consent_fix: str) -> ChannelCatalog:
    """Open a project's channels as pixi would read them, and its Python indexes with those that `places` name.

    With None for `places`, the requirement files are read if they are needed. `consent_fix` tells how to give consent.
    """
    manifest = draft.manifest
    context.consent.recall(draft.settings.sources)
    return ChannelCatalog(
        manifest.project.root,
        offline=context.offline,
        system=manifest.system(),
        exclude_newer=manifest.exclude_newer(),
        indexes=partial(project_indexes, manifest, places),
        obtain_consent=partial(context.consent.require_indexes, fix=consent_fix),
    )


def plan_project(
    draft: Draft,
    repository: Repository | None,
    catalog: ChannelCatalog,
    context: Context,
    command: Command,
    *,
    may_install: bool = True,
) -> Plan:
    """Choose the stack, then fit the repository to it. `command` writes the commands that are suggested."""
    advice = partial(_runnable_command, draft, command)
    choose = partial(_choose_stack, may_ask=context.yes or context.reporter.can_ask())
    stack = choose(draft, repository, catalog, context.consent.ask_for_channels, advice)

    def command_if_it_solves(request: Request) -> str:
        other = replace(draft, settings=replace(draft.settings, request=request))
        try:
            choose(other, repository, catalog, lambda extra: "nvidia" if context.yes else "", advice)
        except ProvisionError as error:
            # What a source has cannot be read without consent, so torch is left open.
            blocked = error.findings[0].cause == "consent-needed" and not request.torch
            return command(request, "--yes") if blocked else ""
        return command(request)

    if _is_for_this_machine(draft, stack.request):
        context.reporter.warn(_warn_of_old_driver(draft.settings.request, stack, command_if_it_solves))
    settings, fitted = replace(draft.settings, request=stack.request), None
    if repository:
        fit = partial(
            fit_repository,
            repository,
            catalog=catalog,
            consent=context.consent,
            refit=context.yes or draft.seek_newer,
            edited=draft.edited,
            added=draft.added,
            dry_run=context.dry_run,
            may_install=may_install,
        )
        fitted = fit(settings, stack.outcome.resolution)
        # Only now are the sources of new extensions at hand, which may need header libraries or torchvision.
        if _fetched_needs(fitted.settings, catalog) != _fetched_needs(draft.settings, catalog):
            with_extensions = replace(draft, settings=replace(draft.settings, extensions=fitted.settings.extensions))
            before, stack = (
                stack,
                choose(with_extensions, repository, catalog, context.consent.ask_for_channels, advice),
            )
            if _versions(stack) != _versions(before):
                fitted = fit(replace(settings, request=stack.request), stack.outcome.resolution)
        settings = fitted.settings
    resolution = stack.outcome.resolution
    channels = (*resolution.channels, *(fitted.locking.record.channels if fitted else ()))
    if draft.manifest.feature and draft.manifest.our_channels != channels:
        log.info("the channels change, for every platform, to: %s", ", ".join(channels))
    return Plan(draft=draft, catalog=catalog, stack=stack, settings=settings, fitted=fitted)


def plan_other_stacks(
    first: Plan, before: Sequence[Manifest], context: Context, *, may_install: bool
) -> Iterator[Plan]:
    """Plan each further stack again, for what the first one's change means for it. Its versions stay if they can.

    `before` are their manifests as the command found them. Each plan has to be written before the next is asked for.
    """
    changed = first.draft.previous.manifest if first.draft.previous else first.draft.manifest
    for old in before:
        assert old.settings
        context.reporter.using_stack(old.project.stack_name, "")
        log.info("bringing the stack %s up to date", old.project.stack_name)
        table = settings_table(old.settings)
        if changed.is_main:
            own = read_repository_record(old.project).fetched.values()
            table = carry_over(
                settings_table(changed.settings_to_start_from()), settings_table(first.settings), table, own
            )
        draft = replace(Draft.read(Manifest.read(old.project)), settings=read_settings(table))
        edited = first.draft.edited and bool(draft.previous)
        draft = replace(draft, edited=edited, repairing=edited)
        repository = read_repository(draft.manifest, draft.settings)
        draft = replace(draft, settings=repository.settings) if repository else draft
        consent_fix = "run it again with --yes"
        catalog = open_catalog(draft, context, repository.places if repository else [], consent_fix=consent_fix)
        yield plan_project(
            draft,
            repository,
            catalog,
            context,
            lambda request, *more: request.command("update", *more),
            may_install=may_install,
        )


def has_stack(draft: Draft, context: Context) -> bool:
    """Tell whether the request alone has a stack that needs no more consent."""
    catalog = open_catalog(draft, context, [], consent_fix="")
    try:
        _choose_stack(draft, None, catalog, lambda extra: "", lambda request, *more: "", may_ask=False)
    except ProvisionError:
        return False
    return True


def _choose_stack(
    draft: Draft, repository: Repository | None, catalog: ChannelCatalog, ask: Ask, command: Command, *, may_ask: bool
) -> ChosenStack:
    """`may_ask` says whether consent to makers' pages can be had. Without it they are no reason for a stack."""
    manifest, request, keep = draft.manifest, draft.settings.request, draft.stacks_to_keep
    asked, gpus_from = request, "as asked" if request.gpus else "the default, as no GPU is named or present"
    request = replace(request, platforms=request.platforms or _default_platforms(manifest))
    if manifest.feature and not request.torch_from:
        request = replace(request, torch_from="conda")
    driver_cuda = _driver_cuda() if _is_for_this_machine(draft, request) else ()
    if request.driver:
        driver_cuda = min(
            newest_cuda_for(request.driver, windows=name == "win-64") or (11, 0) for name in request.platforms
        )
    # A project keeps its list, whoever updates it.
    if not (request.gpus or request.driver or manifest.settings) and (present := probe_driver().gpus):
        request, gpus_from = replace(request, gpus=tuple(dict.fromkeys(present))), "this machine's"

    from_specs = [parse_channel(spec.channel) for spec in map(parse_spec, request.packages) if spec.channel]
    pins = [*manifest.user_constraints(request.platforms), *torch_limits(manifest, request.platforms)]
    finder = Finder(
        catalog=catalog,
        request=request,
        channels=Channels(
            named=tuple(map(channel_name, (*request.channels, *from_specs))),
            workspace=manifest.user_channels,
            agreed=manifest.our_channels,
            for_packages=bool(request.packages),
            pytorch_index=names_pytorch_index(manifest),
        ),
        installed=lambda: toolkit_folders(installed_toolkits()),
        driver_cuda=driver_cuda if len(request.cuda) < 2 else (),
        distance=lambda stack: _differs(stack, keep.get(stack.platform)) or _lacks_toolset(stack, request, keep),
        python=next((stack.python[:2] for stack in keep.values()), ()),
    )

    def as_typed(changed: Request, *more: str) -> str:
        """Leave out what the user left to this machine."""
        defaults = {
            key: getattr(asked, key)
            for key in ("platforms", "gpus", "torch_from")
            if getattr(changed, key) == getattr(request, key)
        }
        return command(replace(changed, **defaults), *more)

    open_choice = request.toolkit == "system" and len(request.cuda) < 2
    installed = (
        [minor for minor in finder.installed() if minor in Span(request.cuda, request.cuda)] if open_choice else []
    )
    wanted = list(repository.cuda_packages(draft.settings, Stack(gpus=request.gpus))) if repository else []
    needs = [*_gather_needs(draft, repository), *_fetched_needs(draft.settings, catalog), *_limits_of(wanted)]
    # The locked stack has been weighed against the versions that the repository declares.
    settled = [need for need in needs if draft.edited and (need.declared or draft.repairing) and not need.package]
    needs = [need for need in needs if need not in settled or all(_meets(stack, need) for stack in keep.values())]
    stated = (
        [*repository.declared.packages, *repository.typed]
        if repository and not (keep or len(request.python) > 1)
        else []
    )
    kept_pins = (
        count_kept_pins(stated, request.platforms, IndexFitter.of(manifest, catalog.index), catalog) if stated else {}
    )
    prebuilt = {} if keep else _ways_to_prebuilt(wanted, draft.settings, may_ask=may_ask and not catalog.offline)
    outcome = resolve(
        finder, constraints_of(request, pins, driver_cuda, installed), needs, ask, as_typed, prebuilt, kept_pins
    )
    request = replace(request, torch_from="wheels" if outcome.resolution.torch_from == "wheels" else "")
    if outcome.resolution.toolkit == "system":
        minors = {choice.stack.cuda[:2] for choice in outcome.resolution.choices.values()}
        request = replace(request, toolkit="system", cuda=min(minors) if len(minors) == 1 else request.cuda)
    choices = outcome.resolution.choices
    kept = all(name in keep and not _differs(choice.stack, keep[name]) for name, choice in choices.items())
    return ChosenStack(kept=kept, request=request, outcome=outcome, gpus_from=gpus_from, driver_cuda=driver_cuda)


def _is_for_this_machine(draft: Draft, request: Request) -> bool:
    """Tell whether this machine's driver counts. It does not for one of several stacks that it cannot run anyway."""
    host, previous = host_platform(), draft.previous
    if request.driver or host not in request.platforms:
        return False
    return not (
        previous and draft.manifest.other_stacks and host in previous.plans and driver_errors(previous.stack(host))
    )


def _meets(stack: Stack, need: Need) -> bool:
    return not need.applies_to(stack.platform) or getattr(stack, need.subject) in need.allowed


def _default_platforms(manifest: Manifest) -> tuple[str, ...]:
    listed = tuple(dict.fromkeys(platform for platform in manifest.platforms if platform in PLATFORMS))
    if not listed and host_platform() not in PLATFORMS:
        raise BadInput(
            f"{host_platform()} has no CUDA", fix="name the platforms to lock for, such as --platform linux-64"
        )
    return listed or (host_platform(),)


def _driver_cuda() -> Version:
    driver = probe_driver()
    if known := version(os.environ.get("CONDA_OVERRIDE_CUDA", "")) or driver.cuda:
        return known
    return newest_cuda_for(driver.version, windows=host_platform() == "win-64")[:1] if driver.version else ()


def _gather_needs(draft: Draft, repository: Repository | None) -> list[Need]:
    """Return what the sources and the requirements need of a stack, without what porting would lift."""
    project, scanned = draft.manifest.project, []
    if draft.settings.request.scan and project.root.is_dir():
        from provisioner.port.needs import scan

        scanned = scan(project.root, read_record(project).files, repository.folders if repository else ())
    packages = {need.package for need in scanned}
    required = [need for need in (repository.needs if repository else ()) if need.package not in packages]
    return [need for need in (*scanned, *required) if not (draft.settings.port and need.liftable)]


def _versions(chosen: ChosenStack) -> list[tuple[object, ...]]:
    stacks = (choice.stack for choice in chosen.outcome.resolution.choices.values())
    return [(stack.torch, stack.torch_origin, stack.torch_cuda, stack.python[:2]) for stack in stacks]


def _limits_of(wanted: Sequence[tuple[Wanted, str]]) -> Iterator[Need]:
    for each, place in wanted:
        path, _, line = place.rpartition(":")
        yield from each.needs(path, int(line))


def _ways_to_prebuilt(
    wanted: Sequence[tuple[Wanted, str]], settings: Settings, *, may_ask: bool
) -> dict[str, list[Constraint]]:
    """For each package that would otherwise compile, list the stacks that its makers or conda-forge build it for."""
    ways = {}
    for each, _ in wanted:
        package = each.package
        if package.kernels and not (package.prebuilt and each.is_on_index) and not settings.compiles(package.name):
            pages = [
                page for page in package.pages if page.published and (may_ask or page_address(page) in settings.sources)
            ]
            spec = spec_of(next(iter(package.conda_names), package.name), str(each.limits))
            ways[package.name] = [
                *(
                    Constraint(kind="torch", label=package.name, origin="scan", span=span(page.published))
                    for page in pages
                ),
                Constraint(kind="package", label=package.name, origin="scan", spec=spec),
            ]
    return ways


def _fetched_needs(settings: Settings, catalog: ChannelCatalog) -> list[Need]:
    """Return the conda packages that the extensions from git and archives need."""
    fetched = [extension for extension in settings.extensions if not isinstance(extension.source, Folder)]
    return [
        need for each in fetched if settings.request.scan for need in package_needs(each, settings.known, catalog.index)
    ]


def _runnable_command(draft: Draft, command: Command, suggested: Request, *more: str) -> str:
    """Write the command for another request, or where the driver cannot run its CUDA, what has to come first."""
    platforms = suggested.platforms or draft.manifest.platforms or (host_platform(),)
    text = command(suggested, *more)
    if (
        suggested.driver
        or host_platform() not in platforms
        or not _driver_errors(Stack(platform=host_platform(), cuda=suggested.cuda))
    ):
        return text
    # With no CUDA asked for, a newer driver is all that the request lacks.
    then = f"then: {text}" if draft.settings.request.cuda else "and run this again"
    return _advise_newer_driver(suggested.cuda, f", {then}")


def _warn_of_old_driver(
    asked: Request, planned: ChosenStack, command_if_it_solves: Callable[[Request], str]
) -> list[Finding]:
    """Warn of a stack that the driver cannot run, and suggest a request whose stack it can."""
    choice = planned.outcome.resolution.choices.get(host_platform())
    if not choice or not (found := _driver_errors(choice.stack)):
        return []
    older = replace(asked, cuda=planned.driver_cuda[:1])
    commands = map(command_if_it_solves, (older, replace(older, torch=())) if older.cuda else ())
    ways = [next(filter(None, commands), ""), _advise_newer_driver(choice.stack.cuda)]
    return [replace(found[0], severity="warning", fix="\nor: ".join(filter(None, ways)))]


def _driver_errors(stack: Stack) -> list[Finding]:
    return [] if os.environ.get("CONDA_OVERRIDE_CUDA") else driver_errors(stack)


def _advise_newer_driver(cuda: Version, then: str = "") -> str:
    paired = version(nearest_release((*cuda, 0)[:2]).get("win" if host_platform() == "win-64" else "linux", ""))
    to = f" to {driver_text(paired)} or newer" if paired else ""
    return f"update the NVIDIA driver{to}{then}\nor: set CONDA_OVERRIDE_CUDA={cuda[0]}, to only compile here"


def _differs(stack: Stack, kept: Stack | None) -> int:
    """Count the parts that would move: CUDA's minor, torch, and the CUDA that torch is built for."""
    if not kept:
        return 0
    return sum((stack.cuda[:2] != kept.cuda[:2], stack.torch != kept.torch, stack.torch_cuda != kept.torch_cuda))


def _lacks_toolset(stack: Stack, request: Request, keep: Mapping[str, Stack]) -> bool:
    """Return whether the CUDA minor is left open, and this machine's Visual Studio cannot build for this one."""
    if keep or len(request.cuda) > 1 or not (stack.windows and stack.platform == host_platform()):
        return False
    return not _has_toolset(Stack(platform=stack.platform, cuda=stack.cuda, torch=stack.torch[:2]))


@cache
def _has_toolset(stack: Stack) -> bool:
    return bool(chosen_toolset(stack, os.environ))


def toolset_findings(stack: Stack, catalog: Catalog, verb: str) -> list[Finding]:
    """Say why this machine has no toolset for a stack, and suggest a stack that suits one that it has."""
    if not (stack.windows and stack.platform == host_platform()) or chosen_toolset(stack, os.environ):
        return []

    def alternative(toolset: Version) -> str:
        offered = [offer.stack for offer in offers(catalog, stack.platform) if not offer.needs]
        suited = [
            other for other in offered if not errors(judge(replace(other, msvc=toolset, gpus=stack.gpus, cudnn=())))
        ]
        return Request(cuda=suited[0].cuda[:2]).command(verb) if suited else ""

    return msvc_findings(stack, os.environ, alternatives=alternative)
