"""provision verify"""

from typing import Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import Json, Offline, Verbose


def command(
    full: Annotated[
        bool, typer.Option("--full", help="Also build through CMake, and torch/extension.h through nvcc and the JIT.")
    ] = False,
    python: Annotated[
        str | None, typer.Option("--python", metavar="EXE", help="Test this Python as it is, with no project.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Verify that the environment builds CUDA extensions, and that they run."""
    output.start(as_json, verbose)
    from provisioner.cli.terminal import Terminal
    from provisioner.workflows.install import verify

    # Verifying uses no network, so --offline has nothing to change.
    verify(python, Terminal(), full=full)
