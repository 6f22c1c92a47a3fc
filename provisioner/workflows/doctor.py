"""provision check and provision doctor. They run none of a project's code, and write nothing."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner.errors import BadInput, CheckFailed, MachineLacks
from provisioner.findings import Finding, errors, errors_first
from provisioner.machine.gpus import probe_driver
from provisioner.machine.python import Python, find_python, inactive_venv
from provisioner.machine.survey import Machine, survey
from provisioner.portable.plan import STACK, host_platform, load_target
from provisioner.process import quote
from provisioner.project.project import FOLDER, Project, find_project, nearest_project

if TYPE_CHECKING:
    from provisioner.project.locked import Locked


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    machine: Machine
    findings: list[Finding]
    project: Path | None = None
    """The project that was judged, if any."""


def check() -> list[Finding]:
    """Find where the files of the project around this folder disagree. Nothing is fetched."""
    from provisioner.project.checking import check_project, interruption
    from provisioner.project.locked import Locked

    try:
        project = find_project()
        stacks = map(project.with_stack, project.stack_names())
        return interruption(project) or check_project([Locked.read(stack) for stack in stacks])
    except (BadInput, CheckFailed) as error:
        if error.findings[0].cause == "no-project":
            raise
        # A damaged file is what this command looks for, so it is a finding and not a failure.
        return error.findings


def doctor(
    python: str | None, *, timeout: float, choose: Callable[[Project], Project] = lambda project: project
) -> Diagnosis:
    """Examine the Python that is named, or else the project around this folder, or else the active Python."""
    project = _project_here() if python is None else None
    if project:
        with suppress(CheckFailed):
            project = choose(project)
        return _examine_project(project, timeout)
    machine = survey(find_python(python), os.environ, timeout=timeout)

    # The checks load after the survey, so that torch's import starts sooner.
    from provisioner.checks.diagnosis import diagnose
    from provisioner.checks.python import with_toolchain_offer

    found = with_toolchain_offer(diagnose(machine), machine.python, machine.gpus)
    if python is None and not machine.python.torch and (venv := inactive_venv()):
        fix = quote(["provision", "doctor", "--python", venv])
        found = [each.with_fix(fix) if each.cause == "torch-missing" else each for each in found]
    return Diagnosis(machine=machine, findings=found)


def _project_here() -> Project | None:
    try:
        return nearest_project()
    except BadInput as error:
        fault = error.findings[0]
        fix = "\nor: ".join(filter(None, [fault.fix, "provision doctor --python python"]))
        raise BadInput.of([fault.with_fix(fix)]) from None


def _examine_project(project: Project, timeout: float) -> Diagnosis:
    from provisioner.checks.builds import activation_findings
    from provisioner.checks.diagnosis import diagnose
    from provisioner.checks.python import with_repair_offer
    from provisioner.install import installed
    from provisioner.project.locked import Locked

    unexamined = Python(executable=installed.python_in(project.prefix), environ=os.environ)
    machine, found = Machine(platform=host_platform(), python=unexamined, driver=probe_driver()), []
    try:
        locked = Locked.read(project)
        trusted = _trusted_environment(project)
        found = _check_lock_and_machine(locked, trusted=bool(trusted))
        found += _check_for_changes(locked, trusted[0]) if trusted else [_not_examined(project)]
    except (BadInput, CheckFailed, MachineLacks) as error:
        # A damaged or uninstalled project is what this command looks for, so it is a finding and not a failure.
        found, trusted = [*found, *error.findings], None
    if trusted:
        prefix, variables = trusted
        machine = survey(installed.python_in(prefix), variables, timeout=timeout)
        inside = list(activation_findings(variables)) or with_repair_offer(diagnose(machine))
        # What was said of the lock has the fix that suits a project.
        said = {finding.cause for finding in found}
        found += [finding for finding in inside if finding.cause not in said]
    return Diagnosis(machine=machine, findings=errors_first(found), project=project.root)


def _trusted_environment(project: Project) -> tuple[Path, Mapping[str, str]] | None:
    """Return the environment and its variables, unless it could have come with a clone."""
    from provisioner.install import installed

    own, active = installed.own_prefix(project), os.environ.get("PROVISION_PREFIX")
    # Whoever has activated an environment has chosen to run it.
    is_same_stack = os.environ.get(STACK, project.stack_name) == project.stack_name
    if active and is_same_stack and (Path(active).is_relative_to(project.root) or Path(active).resolve() == own):
        return Path(active), os.environ
    if conda := installed.active_conda_prefix(project):
        return conda, _activate_safely(conda, installed.conda_activation(conda))
    return (own, _activate_safely(own, project.root / FOLDER)) if own else None


def _check_lock_and_machine(locked: "Locked", *, trusted: bool) -> list[Finding]:
    """Return what `install` would say before it downloads anything."""
    from provisioner.checks.preflight import machine_findings
    from provisioner.project.checking import drift, lock_findings

    needs = locked.on_host()
    found = [*lock_findings(locked), *drift(locked)]
    if not errors(found):
        found += machine_findings(needs if trusted else replace(needs, toolkit_choice=""))
    return found


def _check_for_changes(locked: "Locked", prefix: Path) -> list[Finding]:
    from provisioner.install.installed import conda_marker
    from provisioner.install.repair import find_strays

    if not (strays := find_strays(locked, prefix)):
        return []
    lists = {"replaced or removed": strays.displaced, "not in the lock": strays.extras}
    finding = Finding(
        cause="differs-from-lock",
        severity="warning",
        summary="pip or uv has changed the environment",
        evidence="\n".join(f"{what}: {', '.join(names)}" for what, names in lists.items() if names),
        fix=quote(["provision", "install", *(["--conda", str(prefix)] if conda_marker(prefix).exists() else [])]),
    )
    return [finding]


def _not_examined(project: Project) -> Finding:
    """Warn that the environment was not examined. Raises MachineLacks where there is none at all."""
    from provisioner.install.installed import installed_prefix

    return Finding(
        cause="not-installed",
        severity="warning",
        summary="the environment was not examined, only the lock and this machine",
        evidence=f"{installed_prefix(project)} was not made by this release here, and could have come with a clone",
        fix="provision install",
    )


def _activate_safely(prefix: Path, activation: Path) -> Mapping[str, str]:
    """Return the variables of this release's activation, without running the packages' scripts or the manifest's."""
    from provisioner.portable.activation import system, with_changes

    base = system.leave(os.environ)
    path = os.pathsep.join([*system.path_folders(str(prefix)), base.get("PATH", "")])
    base = {**base, "CONDA_PREFIX": str(prefix), "PATH": path}
    target = load_target(str(activation), str(prefix), base)
    return with_changes(system.changes_for(target, base), base)
