"""provision build"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from provisioner import process
from provisioner.cli import output
from provisioner.cli.existing_python import GpuOption, PythonOption, ToolkitOption, YesOption
from provisioner.cli.options import InstallMsvc, Json, Offline, Verbose
from provisioner.errors import ProvisionError

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="A folder, a requirement or a git URL.", show_default=False),
]
Port = Annotated[bool, Option("--port", help="Build a copy of old sources that is fitted to the stack.")]
Force = Annotated[bool, Option("--force", help="Compile, even if it is current or stored.")]
Jobs = Annotated[
    int | None,
    Option("--jobs", "-j", min=1, metavar="N", help="Files to compile at once. Default: MAX_JOBS, or what fits."),
]
Settings = Annotated[
    list[str] | None,
    Option("--config-settings", "-C", metavar="KEY=VALUE", help="A setting for the build backend. Repeatable."),
]


def command(
    targets: Targets = None,
    python: PythonOption = None,
    gpus: GpuOption = None,
    toolkit: ToolkitOption = "",
    editable: Annotated[
        bool | None,
        Option("--editable/--no-editable", "-e", help="Import a folder where it lies. Default: only in a project."),
    ] = None,
    no_deps: Annotated[bool, Option("--no-deps", help="Do not install the package's requirements.")] = False,
    port: Port = False,
    force: Force = False,
    jobs: Jobs = None,
    settings: Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be built, and change nothing.")] = False,
    yes: YesOption = False,
    install_msvc: InstallMsvc = False,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Build and install extensions, in a project or for a Python that you already have."""
    output.start(as_json, verbose)
    from provisioner.cli.consent import Consent
    from provisioner.cli.terminal import Terminal
    from provisioner.extensions.request import Options
    from provisioner.workflows import build

    options = Options(
        root=Path(),
        logs=Path(),
        port=port,
        force=force,
        dependencies=not no_deps,
        jobs=jobs,
        offline=offline,
        command=own_command,
    )
    request = build.BuildRequest(
        targets=targets or (),
        python=python,
        gpus=gpus or (),
        toolkit=toolkit,
        install_msvc=install_msvc,
        editable=editable,
        settings=settings or (),
        dry_run=dry_run,
        options=options,
    )
    reporter = Terminal()
    try:
        if build.build_if_recorded(request, reporter):
            return
        prepared = build.prepare(request, reporter, Consent(yes=yes))
        if dry_run:
            _show_plan(build.planned(prepared))
        elif failures := build.build(prepared, reporter):
            raise typer.Exit(shared_exit_code(failures))
    finally:
        if len(entries := output.result.get("extensions", ())) == 1:
            output.result.update(entries[0])
            if entries[0]["status"] == "built":
                output.say(f"the log is in {entries[0]['log']}")


def shared_exit_code(failures: Sequence[ProvisionError]) -> int:
    """Return the exit code that all the failures have, or else that of a failed build."""
    codes = {failure.exit_code for failure in failures}
    return codes.pop() if len(codes) == 1 else 1


def own_command(*more: str) -> str:
    """What the user typed, with more flags."""
    return process.quote(["provision", *sys.argv[1:], *more])


def _show_plan(sources: list[str]) -> None:
    output.result["targets"] = sources
    for source in sources:
        output.say(f"would build {source}")
    output.say("dry run: nothing was built or installed")
