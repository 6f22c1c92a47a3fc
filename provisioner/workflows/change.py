"""The steps that create, update, add and remove share: resolve, show, write, lock and install."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from provisioner.checks.preflight import driver_errors
from provisioner.errors import CheckFailed, ProvisionError
from provisioner.findings import Finding
from provisioner.install.sizes import locked_sizes, planned_sizes
from provisioner.pixi.lock import read_lock
from provisioner.pixi.runner import get_pixi
from provisioner.portable.plan import host_platform, toolkit_choice_file
from provisioner.project.checking import overrides
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.moves import lock_moves, pinned_moves
from provisioner.resolve.catalog import Catalog
from provisioner.resolve.consent import Ask
from provisioner.resolve.request import Request
from provisioner.resolve.search import Resolution
from provisioner.rules.cuda import nearest_release
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, driver_text, version
from provisioner.workflows.change_options import Change
from provisioner.workflows.context import Context
from provisioner.workflows.extensions import offer_submodules
from provisioner.workflows.install import Ready, save_toolkit_choice, set_up
from provisioner.workflows.msvc import ensure_msvc
from provisioner.workflows.planning import Planned, named_toolkit, open_catalog, plan, toolset_findings
from provisioner.workflows.reporter import Reporter
from provisioner.workflows.requirements import notes
from provisioner.workflows.requirements.repository import Repository, fit_repository, read_repository
from provisioner.workflows.writing import Writing, write_stack

log = logging.getLogger(__name__)

_GO_ON = "the project's files are written; go on with: provision install"


def runnable_command(change: Change, suggested: Request, *more: str) -> str:
    """Write the command for another request, or where the driver cannot run its CUDA, what has to come first."""
    platforms = suggested.platforms or change.manifest.platforms or (host_platform(),)
    command = change.command(suggested, *more)
    if host_platform() not in platforms or not _errors(Stack(platform=host_platform(), cuda=suggested.cuda)):
        return command
    # With no CUDA asked for, a newer driver is all that the request lacks.
    then = f"then: {command}" if change.request.cuda else "and run this again"
    return f"{_update(suggested.cuda)}, {then}\n{_compile_only(suggested.cuda)}"


def driver_warnings(change: Change, planned: Planned, plan: Callable[[Change], Planned]) -> list[Finding]:
    """Warn of a stack that the driver cannot run, with a request that `plan` finds a stack for and that it can."""
    choice = planned.outcome.resolution.choices.get(host_platform())
    if not choice or not (found := _errors(choice.stack)):
        return []
    older = replace(change.request, cuda=planned.driver_cuda[:1])
    commands = (_solving(change, request, plan) for request in (older, replace(older, torch=())) if older.cuda)
    ways = [next(filter(None, commands), ""), _update(choice.stack.cuda)]
    fix = "\nor: ".join(filter(None, ways))
    return [replace(found[0], severity="warning", fix=f"{fix}\n{_compile_only(choice.stack.cuda)}")]


def _solving(change: Change, request: Request, plan: Callable[[Change], Planned]) -> str:
    try:
        plan(replace(change, request=request))
    except ProvisionError as error:
        # What a source has cannot be read without consent, so torch is left open.
        blocked = error.findings[0].cause == "consent-needed" and not request.torch
        return change.command(request, "--yes") if blocked else ""
    return change.command(request)


def _errors(stack: Stack) -> list[Finding]:
    return [] if os.environ.get("CONDA_OVERRIDE_CUDA") else driver_errors(stack)


def _update(cuda: Version) -> str:
    row = nearest_release((*cuda, 0)[:2])
    paired = version(row.get("win" if host_platform() == "win-64" else "linux", ""))
    return f"update the NVIDIA driver to {driver_text(paired)} or newer" if paired else "update the NVIDIA driver"


def _compile_only(cuda: Version) -> str:
    return f"or: set CONDA_OVERRIDE_CUDA={cuda[0]}, to only compile here"


@dataclass(frozen=True, kw_only=True)
class Changed:
    reached: Literal["dry-run", "locked", "locked-for-others", "installed"]
    """A project that has no stack for this machine is only locked for others."""
    waiting: bool = False
    """Whether some requirements await an update that may install."""
    ready: Ready = field(default_factory=Ready)


def apply(change: Change) -> Changed:
    """The caller has the project to itself."""
    manifest, options, project = change.manifest, change.options, change.manifest.project
    context, reporter = change.context, change.context.reporter
    nvcc = ""
    if options.toolkit_folder:
        toolkit = named_toolkit(options.toolkit_folder, change.request.cuda if "cuda" in options.changes else ())
        change = replace(change, request=replace(change.request, toolkit="system", cuda=version(toolkit.version)[:2]))
        nvcc = toolkit.nvcc
    if options.port is not None:
        change = replace(change, stored=replace(change.stored, port=options.port))
    old, empty_submodules = _previous(manifest), _offer_submodules(change, reporter)
    repository = read_repository(change)
    agreeing = change.command(change.request, "--yes")
    consent = context.consent
    consent.recall(change.stored.sources)
    places = repository.repo.requirements.places if repository and repository.requirements else []
    catalog = open_catalog(manifest, partial(consent.require_indexes, fix=agreeing), places, offline=context.offline)
    planned = _plan(change, old, repository, catalog, consent.ask_for_channels)
    reporter.warn(
        driver_warnings(
            change,
            planned,
            lambda other: _plan(other, old, repository, catalog, lambda extra: "nvidia" if context.yes else ""),
        )
    )
    resolution = planned.outcome.resolution
    settings, fitted = replace(change.stored, request=planned.request), None
    if repository:
        fitted = fit_repository(repository, settings, resolution, catalog, consent, change)
        settings = fitted.settings
    channels = (*resolution.channels, *(fitted.locking.record.channels if fitted else ()))
    if manifest.feature and manifest.our_channels != channels:
        log.info("the channels change, for every platform, to: %s", ", ".join(channels))
    no_toolset = [
        finding
        for choice in resolution.choices.values()
        for finding in toolset_findings(choice.stack, catalog, change.verb)
    ]
    doubts = [replace(finding, severity="warning") for finding in no_toolset]
    if context.dry_run:
        reporter.stack(planned, resolution, planned_sizes(resolution, project, catalog.index))
        if repository and fitted:
            fitted.locking.additions()
            notes.report(repository, fitted, resolution, change, reporter)
        reporter.findings([*doubts, *empty_submodules])
        if old:
            reporter.moves(pinned_moves(old, resolution))
        return Changed(reached="dry-run")

    pixi = get_pixi(project.manifest, offline=context.offline)
    writing = Writing(change=change, settings=settings, resolution=resolution, pixi=pixi, catalog=catalog)
    locked = write_stack(writing, fitted.locking if fitted else None)
    if nvcc:
        save_toolkit_choice(project, nvcc)
    elif {"toolkit", "cuda"} & set(options.changes) and planned.request != change.stored.request:
        with suppress(FileNotFoundError):
            os.remove(toolkit_choice_file(str(project.root)))
    if not (change.edit and planned.kept):
        reporter.stack(planned, _as_locked(resolution, locked), locked_sizes(locked, catalog.index))
    if repository and fitted:
        notes.report(repository, fitted, resolution, change, reporter)
    if old:
        reporter.moves(lock_moves(old, locked))
    reporter.findings([*dict.fromkeys(overrides(locked)), *empty_submodules])
    reporter.locked(project.root)

    waiting = bool(fitted and fitted.locking.record.waiting)
    if not options.install or host_platform() not in locked.plans:
        reporter.findings(doubts)
        return Changed(reached="locked-for-others" if options.install else "locked", waiting=waiting)
    ready = _install(change, locked, no_toolset, context)
    ready = replace(ready, missing=tuple(dict.fromkeys((*ready.missing, *planned.outcome.lacking))))
    return Changed(reached="installed", waiting=waiting, ready=ready)


def _offer_submodules(change: Change, reporter: Reporter) -> list[Finding]:
    manifest, options, context = change.manifest, change.options, change.context
    if not change.edit and (change.verb == "create" or options.build):
        may_fetch = not (context.dry_run or context.offline)
        return offer_submodules(manifest.project.root, reporter, yes=context.yes, may_fetch=may_fetch)
    return []


def _plan(change: Change, old: Locked | None, repository: Repository | None, catalog: Catalog, ask: Ask) -> Planned:
    stays = change.keep_stack and _same_versions(change.request, change.stored.request)
    return plan(
        change.manifest,
        change.request,
        catalog,
        keep={platform: old.stack(platform) for platform in old.plans} if old and stays else {},
        ask=ask,
        command=partial(runnable_command, change),
        port=change.stored.port,
        needs=repository.needs if repository else (),
        folders=repository.folders if repository else (),
    )


def _install(change: Change, locked: Locked, no_toolset: list[Finding], context: Context) -> Ready:
    with _files_stay():
        if no_toolset:
            stack = locked.stack(host_platform())
            ensure_msvc(stack, context, lacking=no_toolset)
        return set_up(
            locked, context, build=change.options.build, check_imports=change.verb == "create" and change.request.scan
        )


def _same_versions(request: Request, stored: Request) -> bool:
    """A change of GPUs or packages is no reason to move CUDA or torch."""
    return (request.cuda, request.torch, request.scan) == (stored.cuda, stored.torch, stored.scan)


def _previous(manifest: Manifest) -> Locked | None:
    """The project as it stands. A lock that cannot be read is an error, since pixi would overwrite it."""
    with suppress(CheckFailed):
        if manifest.settings:
            return Locked.read(manifest.project)
        read_lock(manifest.project.lock, manifest.project.stack_name)
    return None


def _as_locked(resolution: Resolution, locked: Locked) -> Resolution:
    """pixi keeps what is already locked where it can, so its packages may be older than those of our solve."""
    choices = {
        platform: replace(
            choice,
            stack=replace(locked.stack(platform), gpus=choice.stack.gpus),
            packages=dict(locked.lock.packages[platform]),
        )
        for platform, choice in resolution.choices.items()
    }
    return replace(resolution, choices=choices)


@contextmanager
def _files_stay() -> Iterator[None]:
    """Once the lock is written, a failure says how to go on from there."""
    try:
        yield
    except ProvisionError as error:
        error.findings[0] = replace(error.findings[0], fix=f"{error.findings[0].fix}\n{_GO_ON}".strip())
        raise
    except KeyboardInterrupt:
        log.info(_GO_ON)
        raise
