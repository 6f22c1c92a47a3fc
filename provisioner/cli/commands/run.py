"""provision run"""

from typing import Annotated

import typer

from provisioner.cli import output
from provisioner.cli.existing_python import (
    GpuOption,
    PythonOption,
    ToolkitOption,
    YesOption,
    chosen_environment,
)
from provisioner.cli.options import InstallMsvc, Offline, Verbose

# Everything from the command's name on is the command's own.
CONTEXT = {"allow_interspersed_args": False}


def command(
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
    """Run a command in the project's environment, or with a toolchain for --python."""
    from provisioner.cli.exec import become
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
    raise typer.Exit(become(launch(words, dict(chosen.variables)) if chosen else run(words, offline=offline)))
