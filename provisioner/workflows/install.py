"""provision install and provision verify: from a locked project to a verified environment."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner import process
from provisioner.checks.preflight import check_machine, fit_to_machine
from provisioner.errors import AlreadyReported, BadInput, CheckFailed, MachineLacks
from provisioner.findings import errors
from provisioner.install import installed, verified, with_pixi
from provisioner.install.installed import (
    conda_environment,
    conda_unfinished,
    environment_of,
    python_in,
    unfinished_marker,
)
from provisioner.install.repair import dropped_extensions, find_strays, note_exact, remove_strays
from provisioner.install.with_conda import find_conda, install_with_conda
from provisioner.install.with_pixi import ignore_state, place_environment
from provisioner.machine.environment import Environment, existing_environment
from provisioner.machine.python import find_python
from provisioner.pixi.runner import get_pixi
from provisioner.pixi.text import DEFAULT_STACK
from provisioner.portable.plan import WINDOWS, host_platform, write_if_changed
from provisioner.project.checking import drift, lock_findings
from provisioner.project.locked import Locked, host_plan
from provisioner.project.project import Project, find_project
from provisioner.rules.path_lengths import path_findings
from provisioner.rules.versions import version
from provisioner.state import exclusive, write_note
from provisioner.verify.stages import stage_names, verify_environment
from provisioner.workflows.context import Context, Reporter, working_in
from provisioner.workflows.msvc import ensure_msvc
from provisioner.workflows.stacks import choose_stack
from provisioner.workflows.toolchain import named_toolkit

if TYPE_CHECKING:
    from provisioner.extensions.request import Built
    from provisioner.pack.archive import Pack
    from provisioner.workflows.probing import Probed, ProjectProber

UNCHANGED = "nothing has changed since it passed"


def verify(python: str | None, stack: str | None, reporter: Reporter, *, full: bool) -> None:
    """Verify the project's environment, or a Python as it is. A failed stage raises CheckFailed."""
    environment = (
        installed.environment(choose_stack(find_project(), stack, reporter))
        if python is None
        else existing_environment(find_python(python), os.environ)
    )
    run_stages(environment, reporter, full=full)


def _verify_once(locked: Locked, prefix: Path, environment: Environment, context: Context, *, again: bool) -> None:
    """Verify an environment, unless that is turned off or its latest pass still holds."""
    if not context.verify:
        skip_stages(context.reporter, "--no-verify")
    elif not again and verified.is_verified(locked, prefix, environment):
        skip_stages(context.reporter, UNCHANGED)
    else:
        verified.forget_verified(prefix)
        run_stages(environment, context.reporter, full=False)
        verified.note_verified(locked, prefix, environment)


def skip_stages(reporter: Reporter, reason: str) -> None:
    reporter.verify_skipped(stage_names(full=False), reason)


def run_stages(environment: Environment, reporter: Reporter, *, full: bool) -> None:
    names = stage_names(full=full)
    reporter.verifying(names)
    verify_environment(environment, names, reporter.stage)


@dataclass(frozen=True, kw_only=True)
class Ready:
    activate: str = ""
    """For a conda environment, the command that activates it."""
    unbuilt: int = 0
    """How many recorded extensions may need building."""
    has_extensions: bool = False
    missing: tuple[str, ...] = ()
    """In a project with no entry points, the modules without which its scripts cannot start."""
    probed: "Probed[ProjectProber] | None" = None
    verify: Callable[[], None] | None = None
    """The verification, where it was put off until the repairs are over."""


Finish = Callable[[Path, Callable[[], Environment]], Ready]
"""The last step of an install. It takes the prefix, and a function that activates it."""


def install(
    project: Project,
    context: Context,
    *,
    conda: str | None,
    repair: bool,
    build: bool,
    toolkit: str | None,
    pack: "Pack | None" = None,
) -> Ready:
    if pack:
        from provisioner.pack.unpacking import check_pack

        # Before the project's lock is taken, which would make a file.
        check_pack(pack, Locked.read(project))
    with working_in(project):
        locked = Locked.read(project)
        plan = host_plan(locked)
        if broken := errors(lock_findings(locked)):
            raise CheckFailed.of(broken)
        if toolkit and plan.toolkit != "system":
            raise BadInput("--toolkit does not apply: this project's lock holds its own nvcc")
        if toolkit:
            save_toolkit_choice(project, named_toolkit(toolkit, version(plan.cuda)).nvcc)
        return conclude(set_up(locked, context, conda=conda, repair=repair, build=build, pack=pack), context.reporter)


def conclude(ready: Ready, reporter: Reporter, fix: str = "provision fix") -> Ready:
    """Report on the entry points, and raise if one does not import."""
    if ready.verify:
        ready.verify()
    if ready.probed:
        reporter.probed(ready.probed.verdicts)
        if failure := ready.probed.failure():
            raise CheckFailed.of([failure.with_fix(failure.fix or fix)])
    return ready


def set_up(
    locked: Locked,
    context: Context,
    *,
    conda: str | None = None,
    repair: bool = False,
    build: bool = True,
    check_imports: bool = False,
    verify_later: bool = False,
    for_others: bool = False,
    pack: "Pack | None" = None,
) -> Ready:
    """Install and verify a lock, and build the recorded extensions. The caller holds the project's lock.

    `conda` is the name or path of a conda environment to use in place of pixi's. `check_imports` checks them even in
    a project that has neither requirements nor extensions. With `for_others` it only has to compile here: it need not
    suit this machine's GPUs, and is neither verified nor probed.
    """
    with _naming_stack_that_suits(locked):
        needs = locked.on_host()
        context.reporter.warn([*check_machine(needs, only_compiles=for_others), *drift(locked)])
    ensure_msvc(needs.stack, context)
    finish = partial(_finish, locked, context, build=build, check_imports=check_imports)
    if for_others:
        finish = partial(_finish_for_others, locked, context, build=build)
    if conda is None:
        return _with_pixi(locked, context, finish, repair=repair, verify_later=verify_later or for_others, pack=pack)
    return _with_conda(locked, conda.strip(), context, finish, repair=repair)


@contextmanager
def _naming_stack_that_suits(locked: Locked) -> Iterator[None]:
    try:
        yield
    except MachineLacks as error:
        others = (each for each in locked.every_stack() if each is not locked and host_platform() in each.plans)
        if other := next((each for each in others if not any(fit_to_machine(each.on_host())[:2])), None):
            first, instead = error.findings[0], f"provision install --stack {other.project.stack_name}"
            error.findings[0] = first.with_fix("\nor: ".join(filter(None, [instead, first.fix])))
        raise


def save_toolkit_choice(project: Project, nvcc: str) -> None:
    """Keep this machine's choice, which the manifest does not hold."""
    ignore_state(project)
    write_note(project.toolkit_choice, os.path.abspath(nvcc))


def _with_pixi(
    locked: Locked, context: Context, finish: Finish, *, repair: bool, verify_later: bool, pack: "Pack | None"
) -> Ready:
    reporter, manifest = context.reporter, locked.project.manifest
    if pack:
        from provisioner.pack import unpacking
    pixi = unpacking.pixi_from(pack, manifest) if pack else get_pixi(manifest, offline=context.offline)
    prefix = place_environment(locked.project, pixi)
    _warn_of_long_paths(locked, prefix, reporter)
    with unpacking.serving(pack, locked, pixi) if pack else nullcontext(pixi) as installer:
        run = partial(with_pixi.install, locked, installer, prefix, reporter.downloading, repair=repair)
        _make_exact(locked, prefix, unfinished_marker(locked.project), run)
    if pack:
        unpacking.unpack_for_builds(pack, locked, prefix.resolve())
    reporter.installed(prefix.resolve())
    activate = cache(lambda: environment_of(locked, pixi))

    def verify() -> None:
        if context.verify and not repair and verified.is_untouched(locked, prefix):
            skip_stages(reporter, UNCHANGED)
            return
        _verify_once(locked, prefix, activate(), context, again=repair)
        if context.verify:
            verified.note_untouched(locked, prefix)

    if verify_later:
        return replace(finish(prefix.resolve(), activate), verify=verify)
    verify()
    return finish(prefix.resolve(), activate)


def _with_conda(locked: Locked, name_or_path: str, context: Context, finish: Finish, *, repair: bool) -> Ready:
    reporter = context.reporter
    conda = find_conda()
    prefix = conda.prefix_of(name_or_path)
    _warn_of_long_paths(locked, prefix, reporter)
    # Not the prefix itself, which may be the project's folder, and that is already held.
    with exclusive(prefix / "conda-meta"):
        run = partial(install_with_conda, locked, conda, prefix, repair=repair, offline=context.offline)
        _make_exact(locked, prefix, conda_unfinished(prefix), run)
        reporter.installed(prefix)
        environment = conda_environment(locked, prefix)
        _verify_once(locked, prefix, environment, context, again=repair)
        ready = finish(prefix, lambda: environment)
    named = prefix.parent in (folder.resolve() for folder in conda.environment_folders)
    return replace(ready, activate=process.quote([conda.name, "activate", prefix.name if named else prefix]))


def _make_exact(locked: Locked, prefix: Path, unfinished: Path, install: Callable[[], None]) -> None:
    """Install the lock, and again if strays had to go. While `unfinished` exists, `install` checks every file."""
    install()
    for name in dropped_extensions(locked, prefix):
        from provisioner.extensions.pip import uninstall

        uninstall(python_in(prefix), name)
    if strays := find_strays(locked, prefix):
        unfinished.touch()
        remove_strays(strays, prefix)
        install()
    note_exact(locked, prefix)


def _finish(
    locked: Locked,
    context: Context,
    prefix: Path,
    activate: Callable[[], Environment],
    *,
    build: bool,
    check_imports: bool,
) -> Ready:
    """Build a repository's extensions and check its imports. Other projects load none of that code."""
    settings, reporter = locked.settings, context.reporter
    if locked.manifest.stack_names != [DEFAULT_STACK]:
        # For the activation scripts.
        write_if_changed(str(locked.project.state / "stack.txt"), f"{locked.project.stack_name}\n")
    in_use = settings.requirements or settings.extensions or settings.own_requirements or settings.entry_points
    if not (in_use or check_imports):
        return Ready()
    from provisioner.workflows.extensions import project_options
    from provisioner.workflows.imports import import_findings, missing_imports
    from provisioner.workflows.prebuilt import check_prebuilt

    options = replace(project_options(locked.project, offline=context.offline), known=settings.known)
    check_prebuilt(locked, prefix, activate, options, reporter)
    if settings.entry_points:
        from provisioner.workflows.probing import ProjectProber

        ready, built = _build_recorded(locked, context, prefix, activate, build=build)
        prober = ProjectProber.of(locked, prefix, activate, built=built, may_compile=build)
        return replace(ready, probed=prober.not_built() if ready.unbuilt else prober.probe())
    try:
        ready, _ = _build_recorded(locked, context, prefix, activate, build=build)
    except AlreadyReported:
        reporter.findings(import_findings(missing_imports(locked, prefix), settings.known))
        raise
    # After the builds, which install the requirements that a setup.py computes.
    missing = missing_imports(locked, prefix)
    reporter.findings(import_findings(missing, settings.known))
    # Deeper folders often hold demos and tools that have requirements of their own.
    return replace(ready, missing=tuple(module for module, place in missing.items() if "/" not in place))


def _finish_for_others(
    locked: Locked, context: Context, prefix: Path, activate: Callable[[], Environment], *, build: bool
) -> Ready:
    return _build_recorded(locked, context, prefix, activate, build=True)[0] if build else Ready()


def _build_recorded(
    locked: Locked, context: Context, prefix: Path, activate: Callable[[], Environment], *, build: bool
) -> tuple[Ready, list["Built"]]:
    from provisioner.workflows.extensions import build_extensions, project_options, recorded_plan

    if not locked.settings.extensions:
        return Ready(), []
    ready, options = Ready(has_extensions=True), project_options(locked.project, offline=context.offline)
    plan = recorded_plan(locked, prefix, activate, replace(options, imports_later=bool(locked.settings.entry_points)))
    if not build:
        current = list(filter(None, map(plan.current, plan.extensions)))
        return replace(ready, unbuilt=len(plan.extensions) - len(current)), current
    built = build_extensions(plan, context.reporter)
    if not find_strays(locked, prefix):
        note_exact(locked, prefix)
    return ready, built


def _warn_of_long_paths(locked: Locked, prefix: Path, reporter: Reporter) -> None:
    if WINDOWS:
        reporter.warn(path_findings(prefix, locked.project.root))
