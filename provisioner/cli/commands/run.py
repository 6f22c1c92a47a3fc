"""The commands that start a program in an environment: run and shell."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import (
    GpuOption,
    InstallMsvc,
    Offline,
    PythonOption,
    ToolkitOption,
    Verbose,
    YesOption,
)
from provisioner.errors import BadInput
from provisioner.process import quote

if TYPE_CHECKING:
    from provisioner.machine.environment import Environment


def run_command(
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="A program or a pixi task, and its arguments.")
    ],
    python: PythonOption = None,
    gpu: GpuOption = None,
    toolkit: ToolkitOption = "",
    yes: YesOption = False,
    install_msvc: InstallMsvc = False,
    offline: Offline = False,
    verbose: Verbose = False,
) -> None:
    """Run a command in the project's environment.

    With --python, run it with that Python and a toolchain for its torch.

    Examples:
      provision run python train.py
      provision run --python .venv python app.py
    """
    from provisioner.cli.exec import replace_process
    from provisioner.workflows.run import launch, run

    output.start(verbose=verbose)
    chosen = chosen_environment(
        "run",
        words,
        python=python,
        gpus=gpu or (),
        toolkit=toolkit,
        yes=yes,
        install_msvc=install_msvc,
        offline=offline,
    )
    raise typer.Exit(replace_process(launch(words, dict(chosen.variables)) if chosen else run(words, offline=offline)))


def shell_command(
    python: PythonOption = None,
    gpu: GpuOption = None,
    toolkit: ToolkitOption = "",
    yes: YesOption = False,
    install_msvc: InstallMsvc = False,
    offline: Offline = False,
    verbose: Verbose = False,
) -> None:
    """Start your shell in the project's environment.

    With --python, start it with that Python and a toolchain for its torch. `exit` leaves it.

    Examples:
      provision shell
      provision shell --python .venv
    """
    from provisioner.cli.exec import replace_process
    from provisioner.workflows.shell import shell, shell_for

    output.start(verbose=verbose)
    chosen = chosen_environment(
        "shell", (), python=python, gpus=gpu or (), toolkit=toolkit, yes=yes, install_msvc=install_msvc, offline=offline
    )
    raise typer.Exit(replace_process(shell_for(chosen) if chosen else shell(offline=offline)))


def chosen_environment(
    verb: str,
    words: Sequence[str],
    *,
    python: str | None,
    gpus: Sequence[str],
    toolkit: str,
    yes: bool,
    install_msvc: bool,
    offline: bool,
) -> "Environment | None":
    """Return the environment of --python or of the active Python, with its toolchain. Return None in a project."""
    if python is None and _in_project():
        if gpus or toolkit:
            raise BadInput(
                "--gpu and --toolkit go with --python; a project keeps its own",
                fix=f"provision update {quote(_flags(None, gpus, toolkit))}",
            )
        return None
    from provisioner.cli.terminal import Terminal
    from provisioner.resolve.request import parse_gpus
    from provisioner.workflows.context import Context
    from provisioner.workflows.toolchain import environment_for, offer_active_python

    def as_typed(*more: str) -> str:
        flags = _flags(python, gpus, "" if "--toolkit" in more else toolkit)
        consent = ["--yes"] if yes and "--yes" not in more else []
        return f"provision {verb} {quote([*flags, *consent, *more, *words])}"

    context = Context(reporter=Terminal(), offline=offline, yes=yes, install_msvc=install_msvc)
    targets = parse_gpus(gpus)
    if python is None:
        python = offer_active_python(context.reporter, as_typed)
    return environment_for(python, context, command=as_typed, gpus=targets, toolkit=toolkit, changes_python=False)


def _flags(python: str | None, gpus: Sequence[str], toolkit: str) -> list[str]:
    pairs = [("--python", python), *(("--gpu", gpu) for gpu in gpus), ("--toolkit", toolkit)]
    return [word for flag, value in pairs if value for word in (flag, value)]


def _in_project() -> bool:
    from provisioner.project.project import find_project

    try:
        find_project()
    except BadInput as error:
        if error.findings[0].cause != "no-project":
            raise
        return False
    return True
