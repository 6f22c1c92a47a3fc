"""provision shell"""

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


def command(
    python: PythonOption = None,
    gpu: GpuOption = None,
    toolkit: ToolkitOption = "",
    yes: YesOption = False,
    install_msvc: InstallMsvc = False,
    offline: Offline = False,
    verbose: Verbose = False,
) -> None:
    """Start your shell in the project's environment, or with a toolchain for --python. `exit` leaves it."""
    from provisioner.cli.exec import become
    from provisioner.workflows.shell import shell, shell_for

    output.start(verbose=verbose)
    chosen = chosen_environment(
        "shell", (), python=python, gpus=gpu or (), toolkit=toolkit, yes=yes, install_msvc=install_msvc, offline=offline
    )
    raise typer.Exit(become(shell_for(chosen) if chosen else shell(offline=offline)))
