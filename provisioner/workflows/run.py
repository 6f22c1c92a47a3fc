"""What `provision run` starts. Every run loads this, so it imports little."""

import os
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from provisioner.errors import BadInput

if TYPE_CHECKING:
    from provisioner.project.project import Project


class Launch(NamedTuple):
    command: Sequence[str]
    variables: dict[str, str]


def run(project: "Project", command: Sequence[str], *, offline: bool = False) -> Launch:
    """Prepare to start a program with exactly these arguments, or one of the manifest's tasks."""
    from provisioner.install.installed import activate, active_conda_prefix, installed_prefix
    from provisioner.pixi.runner import get_pixi
    from provisioner.pixi.text import DEFAULT_STACK

    if command[0] in _tasks(project):
        prefix = active_conda_prefix(project)
        if not prefix:
            installed_prefix(project)
            pixi = get_pixi(project.manifest, offline=offline)
            # Left to itself, pixi also finds a task that only one of the user's other environments has.
            environment = [] if project.stack_names() == [DEFAULT_STACK] else ["--environment", project.stack_name]
            return Launch(pixi.command("run", "--locked", *environment, *command), pixi.variables())
        if not shutil.which(command[0], path=str(prefix / "bin")):
            raise BadInput(f"{command[0]!r} is a task, which needs pixi's environment", fix="provision install")
    return launch(command, activate(project, offline=offline)[1], nor=", nor a task")


def run_in_only_stack(command: Sequence[str]) -> Launch | None:
    """Prepare to start a program in the project here, unless there is a stack to choose."""
    from provisioner.pixi.text import DEFAULT_STACK
    from provisioner.project.project import find_project

    project = find_project()
    return run(project, command) if project.stack_names() == [DEFAULT_STACK] else None


def run_as_before(python: str, command: Sequence[str]) -> Launch | None:
    """Prepare to start a program with the toolchain that this Python last had, if nothing has changed since."""
    from provisioner.toolchain.variables import recall, variables_for

    pairing = recall(python)
    return launch(command, variables_for(pairing, os.environ)) if pairing else None


def launch(command: Sequence[str], variables: dict[str, str], *, nor: str = "") -> Launch:
    program = shutil.which(command[0], path=variables.get("PATH"))
    if not program:
        raise BadInput(
            f"{command[0]!r} is not a program in the environment{nor}",
            cause="command-not-found",
            evidence="each word is passed as it is; for pipes or variables, run a shell with -c",
        )
    return Launch([program, *command[1:]], variables)


def _tasks(project: "Project") -> set[str]:
    from provisioner.project.project import subtable

    pixi = subtable(project.read()[1], *project.pixi_keys)
    features = [pixi, *(subtable(pixi, "feature", name) for name in subtable(pixi, "feature"))]
    targets = [subtable(feature, "target", name) for feature in features for name in subtable(feature, "target")]
    return {name for table in (*features, *targets) for name in subtable(table, "tasks")}
