"""provision create and update, and the steps that add and remove share with them: read, plan, lock and install."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from provisioner.checks.preflight import check_all_but_msvc
from provisioner.errors import BadInput, ProvisionError
from provisioner.extensions.fetch import sources_of
from provisioner.extensions.named import count_compiled_files
from provisioner.extensions.targets import describe, name_of
from provisioner.findings import Finding, errors, join_lines
from provisioner.install.sizes import locked_sizes, planned_sizes
from provisioner.port.plan import plan_port
from provisioner.portable.plan import host_platform
from provisioner.process import quote
from provisioner.project.checking import overrides
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest, location_of
from provisioner.project.moves import lock_moves, pinned_moves
from provisioner.project.project import Project
from provisioner.project.requirements import prebuilt_packages
from provisioner.project.settings import Settings, parse_entry_point
from provisioner.requirements.repository import log_passed_over, read_repository, requirement_findings
from provisioner.resolve.search import Resolution
from provisioner.rules.versions import version
from provisioner.scan.imports import Code
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Folder
from provisioner.sources.settings import link_urls
from provisioner.workflows.command_line import Change, CommandLine, list_dropped, merge_request
from provisioner.workflows.context import Context, working_in
from provisioner.workflows.extensions import offer_submodules
from provisioner.workflows.imports import unprovided_findings
from provisioner.workflows.install import Ready, conclude, save_toolkit_choice, set_up
from provisioner.workflows.msvc import ensure_msvc
from provisioner.workflows.planning import Draft, Plan, has_stack, open_catalog, plan_project, toolset_findings
from provisioner.workflows.prebuilt import PrebuiltUnfit
from provisioner.workflows.stacks import choose_stack, existing_stack, looks_misspelt
from provisioner.workflows.toolchain import named_toolkit
from provisioner.workflows.writing import lock_project

if TYPE_CHECKING:
    from provisioner.workflows.repairing import LockAgain

log = logging.getLogger(__name__)

_GO_ON = "the project's files are written; go on with: provision install"


@dataclass(frozen=True, kw_only=True)
class Changed:
    reached: Literal["dry-run", "locked", "locked-for-others", "unsuited", "installed"]
    """The last step that was done. It is unsuited where one of several stacks cannot run here."""
    waiting: bool = False
    """Whether some requirements await an update that may install."""
    ready: Ready = field(default_factory=Ready)


def create(project: Project, change: Change, context: Context, arguments: Sequence[str] = ()) -> Changed:
    """Make a project, or give one a new request. `arguments` are repeated in the commands that are suggested."""
    with working_in(project, dry_run=context.dry_run):
        draft = Draft.read(Manifest.read(project))
        stored = draft.settings.request
        asked = merge_request(stored, change.fields, afresh=True)
        if lost := list_dropped(stored, asked):
            log.info("the new request drops %s; `provision update` would keep what is stored", ", ".join(lost))
        command = CommandLine(
            verb="create", change=change, context=context, stored=stored, asked=asked, arguments=arguments
        )
        try:
            return _carry_out_and_repair(draft, command)
        except ProvisionError as error:
            is_locked = bool(Manifest.read(project).settings)
            raise error if is_locked else _own_manifest_error(draft, command, error) from None


def update(project: Project, change: Change, context: Context) -> Changed:
    with working_in(project, dry_run=context.dry_run):
        manifest = Manifest.read(project)
        if not manifest.stack_names:
            raise BadInput("the project's create never finished", cause="no-project", fix="provision create")
        if not change.fields or looks_misspelt(project.stack_name, manifest.stack_names):
            existing_stack(project, project.stack_name)
        bare = (
            not (change.fields or change.build or change.find_links or change.force or change.entry_points)
            and change.requirements is None
            and change.port is None
        )
        return update_draft(replace(Draft.read(manifest), seek_newer=bare), change, context)


def update_draft(draft: Draft, change: Change, context: Context) -> Changed:
    """Plan, lock and install a draft. The caller holds the project's lock."""
    stored = draft.settings.request
    asked = merge_request(stored, change.fields, afresh=False)
    command = CommandLine(verb="update", change=change, context=context, stored=stored, asked=asked)
    return _carry_out_and_repair(draft, command)


def lock_again(project: Project, change: Change, context: Context) -> "LockAgain":
    """Return the function with which the repairs lock, install and probe the project with other settings."""

    def again(edit: Callable[[Settings], Settings], undone: Sequence[str]) -> Ready:
        locked = Locked.read(project)
        draft = replace(Draft.edit(locked), settings=edit(locked.settings), repairing=True, undone=tuple(undone))
        request, same = locked.settings.request, Change(build=change.build, names_stack=True)
        command = CommandLine(verb="update", change=same, context=context, stored=request, asked=request)
        return _carry_out(draft, command).ready

    return again


def _carry_out_and_repair(draft: Draft, command: CommandLine) -> Changed:
    """After add and remove, the entry points are only checked."""
    changed, context = _carry_out(draft, command), command.context
    if draft.edited or not changed.ready.probed:
        return replace(changed, ready=conclude(changed.ready, context.reporter))
    from provisioner.workflows.repairing import repair

    again = lock_again(changed.ready.probed.prober.locked.project, command.change, context)
    return replace(changed, ready=repair(changed.ready, again, context, approve=lambda repairs: True))


def _carry_out(draft: Draft, command: CommandLine) -> Changed:
    change, context, project = command.change, command.context, draft.manifest.project
    reporter, nvcc = context.reporter, ""
    if change.toolkit_folder:
        toolkit = named_toolkit(change.toolkit_folder, command.asked.cuda if "cuda" in change.fields else ())
        asked = replace(command.asked, toolkit="system", cuda=version(toolkit.version)[:2])
        command, nvcc = replace(command, asked=asked), toolkit.nvcc
    port = draft.settings.port if change.port is None else change.port
    links = tuple(dict.fromkeys([*draft.settings.find_links, *_as_recorded(change.find_links, project)]))
    settings = replace(draft.settings, request=command.asked, port=port, find_links=links)
    settings = replace(settings, entry_points=parse_entry_points(change.entry_points, project) or settings.entry_points)
    draft = replace(
        draft, settings=replace(settings, compile=("*",)) if change.force and not draft.edited else settings
    )
    empty_submodules = []
    if not draft.edited and (command.verb == "create" or change.build):
        may_fetch = not (context.dry_run or context.offline)
        empty_submodules = offer_submodules(project.root, reporter, yes=context.yes, may_fetch=may_fetch)

    looks = not draft.edited and bool(
        change.requirements or change.entry_points or (not draft.manifest.stack_names and command.asked.scan)
    )
    repository = read_repository(
        draft.manifest,
        draft.settings,
        requirements=change.requirements,
        build=change.build,
        look=looks and not context.offline,
        undone=draft.undone,
    )
    draft = replace(draft, settings=repository.settings) if repository else draft
    places = repository.places if repository else []
    catalog = open_catalog(draft, context, places, consent_fix=command.with_flags("--yes"))
    plan = plan_project(draft, repository, catalog, context, command.with_request, may_install=change.install)
    stacks = [choice.stack for choice in plan.resolution.choices.values()]
    no_toolset = [finding for stack in stacks for finding in toolset_findings(stack, catalog, command.verb)]
    toolset_warnings = [replace(finding, severity="warning") for finding in no_toolset]
    if context.dry_run:
        reporter.stack(plan.stack, plan.resolution, planned_sizes(plan.resolution, project, catalog.index))
        if plan.fitted:
            plan.fitted.locking.agree_with_conda()
        _report_repository(plan, command)
        reporter.findings([*toolset_warnings, *empty_submodules])
        if draft.previous:
            reporter.moves(pinned_moves(draft.previous, plan.resolution))
        if others := draft.manifest.other_stacks:
            log.info("a dry run does not show what would move in the other stacks: %s", ", ".join(others))
        return Changed(reached="dry-run")

    others_before = [
        Draft.read(Manifest.read(project.with_stack(name))).previous for name in draft.manifest.other_stacks
    ]
    locked = lock_project(plan, context, may_install=change.install)
    if nvcc:
        save_toolkit_choice(project, nvcc)
    elif {"toolkit", "cuda"} & set(change.fields) and plan.stack.request != command.stored:
        with suppress(FileNotFoundError):
            os.remove(project.toolkit_choice)
    if not (draft.edited and plan.stack.kept):
        reporter.stack(plan.stack, _as_locked(plan.resolution, locked), locked_sizes(locked, catalog.index))
    _report_repository(plan, command)
    if draft.previous:
        reporter.moves(lock_moves(draft.previous, locked))
    for other in filter(None, others_before):
        if moves := lock_moves(other, Locked.read(other.project)):
            reporter.moves(moves, other_stack=other.project.stack_name)
    reporter.findings([*dict.fromkeys(overrides(locked)), *empty_submodules])
    reporter.locked(project.root)

    waiting = bool(plan.fitted and plan.fitted.locking.record.waiting)
    if change.install and locked.manifest.other_stacks and not (change.names_stack or command.verb == "create"):
        chosen = choose_stack(project, None, reporter)
        locked, no_toolset = (locked, no_toolset) if chosen == project else (Locked.read(chosen), [])
    if not change.install or host_platform() not in locked.plans:
        reporter.findings(toolset_warnings)
        return Changed(reached="locked-for-others" if change.install else "locked", waiting=waiting)
    if (
        locked.manifest.other_stacks
        and not draft.repairing
        and (faults := errors(check_all_but_msvc(locked.on_host())))
    ):
        log.info("%s", faults[0].summary)
        return Changed(reached="unsuited", waiting=waiting)
    try:
        with _advise_install_on_failure():
            if no_toolset:
                ensure_msvc(locked.stack(host_platform()), context, lacking=no_toolset)
            check_imports = command.verb == "create" and command.asked.scan
            ready = set_up(
                locked, context, build=change.build, check_imports=check_imports, verify_later=draft.repairing
            )
    except PrebuiltUnfit as unfit:
        if not unfit.compilable or any(map(locked.settings.compiles, unfit.compilable)):
            raise
        reporter.warn(replace(finding, severity="warning", fix="") for finding in unfit.findings)
        log.info("%s will be compiled instead", ", ".join(unfit.compilable))
        settings = replace(locked.settings, compile=(*locked.settings.compile, *unfit.compilable))
        again = replace(Draft.edit(locked), settings=settings, added=tuple(unfit.compilable))
        same = (
            replace(change, names_stack=True)
            if locked.project == project
            else Change(build=change.build, names_stack=True)
        )
        return _carry_out(again, replace(command, change=same, asked=settings.request))
    missing = tuple(dict.fromkeys((*ready.missing, *plan.stack.outcome.lacking)))
    return Changed(reached="installed", waiting=waiting, ready=replace(ready, missing=missing))


def parse_entry_points(texts: Sequence[str], project: Project) -> tuple[str, ...]:
    """Read --entry. A path is relative to the current folder, or else to the project."""
    found = []
    for text in texts:
        is_file = text.lower().endswith(".py") or os.path.isfile(text)
        paths = (Path(os.path.abspath(start / text.replace("\\", "/"))) for start in (Path.cwd(), project.root))
        path = next((path.parent.resolve() / path.name for path in paths if path.is_file()), None)
        if is_file and not (path and path.is_relative_to(project.root)):
            raise BadInput(f"--entry {text} is not a file in the project")
        found.append(parse_entry_point(path.relative_to(project.root).as_posix() if is_file and path else text))
        if not Code(Tree(project.root, warn=False), {}).files_of(found[-1]):
            raise BadInput(f"--entry {text} is neither a Python script nor a module of the project")
    return tuple(dict.fromkeys(found))


def _own_manifest_error(draft: Draft, command: CommandLine, error: ProvisionError) -> ProvisionError:
    """Name a repository's own pixi.toml where a stack exists without it, and say how to set it aside."""
    manifest, root = draft.manifest, draft.manifest.project.root
    if manifest.stack_names or not manifest.workspace or manifest.project.pixi_keys or isinstance(error, BadInput):
        return error
    blank = replace(draft, manifest=replace(manifest, text="", data={}))
    if not has_stack(blank, command.context):
        return error
    mover = ["git", "mv"] if (root / ".git").exists() else ["move" if host_platform() == "win-64" else "mv"]
    present = [name for name in ("pixi.toml", "pixi.lock") if (root / name).exists()]
    moves = [
        quote([*mover, os.path.relpath(root / name), os.path.relpath(root / name.replace(".", ".original."))])
        for name in present
    ]
    first = error.findings[0]
    obstacle = Finding(
        cause=first.cause,
        summary="the repository's own pixi.toml stands in the way: its channels and pins apply to the stack too",
        evidence=join_lines(first.summary, first.evidence),
        fix=join_lines(*moves, command.with_flags(), "or: change its channels and dependencies to suit this request"),
    )
    if "pixi.toml" in first.summary:
        obstacle = replace(obstacle, summary=first.summary, evidence=first.evidence)
    return type(error).of([obstacle])


def _as_recorded(links: Sequence[str], project: Project) -> list[str]:
    """Return --find-links as a manifest holds them: a folder in the project by its relative path."""
    places = [next(iter(location_of(url, project.root).values())) for url in link_urls(links, Path.cwd())]
    for place in filter(os.path.isabs, places):
        log.warning("%s is outside the project, and teammates need it too", place)
    return places


def _list_packages(plan: Plan) -> Iterator[tuple[str, str, int | None]]:
    """Yield each prebuilt package and each extension: its name, its source, and how many files it compiles."""
    assert plan.fitted
    for each in prebuilt_packages(plan.fitted.locking.record.requirements, plan.settings):
        origin = (
            "conda-forge"
            if each.kind == "conda"
            else plan.catalog.index.origin_of(each.name)
            if not each.source
            else ""
        )
        source = (
            f"{each.name}{each.version} of {origin}" if origin else next(iter(each.source.values())).partition("#")[0]
        )
        yield each.name, source, None
    for extension in plan.settings.extensions:
        where, root, files = extension.source, plan.draft.manifest.project.root, 0
        with suppress(ProvisionError):
            folder = root / where.path if isinstance(where, Folder) else sources_of(where, plan.catalog.index)
            files = count_compiled_files(folder)
        yield name_of(extension), describe(where), files


def _report_repository(plan: Plan, command: CommandLine) -> None:
    """Say what became of the repository's requirements and extensions. add and remove say only what they changed."""
    draft, fitted, settings, reporter = plan.draft, plan.fitted, plan.settings, command.context.reporter
    if not fitted:
        return
    log_passed_over(fitted, brief=draft.edited)
    if not draft.edited:
        reporter.repository(fitted.locking.record.requirements, settings.extensions, list(_list_packages(plan)))
    elif draft.added or (draft.previous and draft.previous.settings.extensions != settings.extensions):
        reporter.repository((), settings.extensions, list(_list_packages(plan)))
    reporter.findings(requirement_findings(fitted, command.with_flags("--yes")))
    stored = draft.manifest.settings_to_start_from()
    if settings.entry_points != stored.entry_points or settings.repairs != stored.repairs:
        side = {
            target: sorted({each.module for each in needs}) for target, needs in fitted.repository.side_scripts.items()
        }
        reporter.recorded(
            settings.entry_points if settings.entry_points != stored.entry_points else (),
            side,
            settings.repairs,
            [each for each in settings.repairs if each not in stored.repairs],
        )
    if (command.context.dry_run or not command.change.install) and not draft.edited:
        reporter.findings(unprovided_findings(fitted))
    # A build of a ported copy says by itself what porting cannot mend.
    if settings.extensions and settings.request.scan and not (draft.edited or (settings.port and command.change.build)):
        port = plan_port(draft.manifest.project.root, *(choice.stack for choice in plan.resolution.choices.values()))
        if settings.port:
            reporter.findings([replace(finding, severity="warning") for finding in port.findings])
        else:
            reporter.findings(port.advice(command.with_flags("--port"), limits=False))


def _as_locked(resolution: Resolution, locked: Locked) -> Resolution:
    """Return the resolution with the lock's packages, which may be older: pixi keeps what is already locked."""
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
def _advise_install_on_failure() -> Iterator[None]:
    try:
        yield
    except ProvisionError as error:
        error.findings[0] = replace(error.findings[0], fix=f"{error.findings[0].fix}\n{_GO_ON}".strip())
        raise
    except KeyboardInterrupt:
        log.info(_GO_ON)
        raise
