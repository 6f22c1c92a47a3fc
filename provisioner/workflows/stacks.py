"""Choose which of a project's stacks a command works on."""

import os
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner.errors import BadInput, MachineLacks
from provisioner.install.installed import conda_stack, installed_prefix
from provisioner.pixi.text import DEFAULT_STACK
from provisioner.portable.plan import STACK, host_platform
from provisioner.project.project import Project
from provisioner.project.stacks import parse_stack_name

if TYPE_CHECKING:
    from provisioner.workflows.context import Reporter


def choose_stack(project: Project, asked: str | None, reporter: "Reporter") -> Project:
    """Return the stack that is asked for or activated, or else the one that suits this machine, and say which.

    One that is asked for goes without saying.
    """
    names = project.stack_names()
    conda = os.environ.get("CONDA_PREFIX")
    active = os.environ.get(STACK, "").strip().lower() or (conda_stack(Path(conda)) if conda else "")
    if asked is not None:
        name, why = existing_stack(project, asked).stack_name, ""
    elif len(names) == 1:
        name, why = names[0], "the only one"
    elif active in names:
        name, why = active, "which is the active one"
    else:
        name, why = _best(project, names)
    reporter.using_stack(name, why, is_alone=names == [DEFAULT_STACK])
    return project.with_stack(name)


def existing_stack(project: Project, asked: str) -> Project:
    name, names = parse_stack_name(asked), project.stack_names()
    if name not in names:
        ways = [f"--stack {close}" for close in get_close_matches(name, names, 1)]
        raise BadInput(
            f"this project has no stack named {name}",
            cause="no-such-stack",
            evidence=f"it has {', '.join(names)}",
            fix="\nor: ".join([*ways, f"provision create --stack {name}    # to add one"]),
        )
    return project.with_stack(name)


def looks_misspelt(name: str, names: Sequence[str]) -> bool:
    """Tell whether a name is so near an existing stack's that it is more likely a slip than a further stack."""
    return name not in names and bool(get_close_matches(name, names, 1, 0.8))


def stacks_for_this_platform(project: Project) -> list[Project]:
    from provisioner.project.generated import read_plans

    stacks = [project.with_stack(name) for name in project.stack_names()]
    return [stack for stack in stacks if host_platform() in read_plans(stack)] or stacks[:1]


def _best(project: Project, names: list[str]) -> tuple[str, str]:
    """Of stacks that suit equally, one that is installed comes first, and then the manifest's order."""
    from provisioner.checks.preflight import fit_to_machine
    from provisioner.machine.gpus import probe_driver
    from provisioner.project.locked import Locked

    host, ranks = host_platform(), {}
    for stack in stacks_for_this_platform(project):
        locked, is_absent = Locked.read(stack), True
        if host not in locked.plans:
            return stack.stack_name, f"though none is for {host}"
        with suppress(MachineLacks):
            is_absent = not installed_prefix(stack)
        ranks[stack.stack_name] = (*fit_to_machine(locked.on_host()), is_absent)
    name, driver = min(ranks, key=ranks.__getitem__), probe_driver()
    if ranks[name][0]:
        return name, "though none suits this machine"
    others = ", ".join(each for each in names if each != name)
    if not driver.gpus:
        return name, f"since there is no GPU here to go by; --stack takes {others}"
    return name, f"which suits {', '.join(map(str, dict.fromkeys(driver.gpus)))} with driver {driver.release}"
