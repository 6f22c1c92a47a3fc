"""The commands that compile extensions: build and wheel."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from provisioner import process
from provisioner.cli import output
from provisioner.cli.options import (
    GpuOption,
    InstallMsvc,
    Json,
    Offline,
    PythonOption,
    ToolkitOption,
    Verbose,
    YesOption,
)

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="A folder, a requirement or a git URL."),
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


def build_command(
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
    """Build and install extensions, in a project or for any Python.

    With no TARGET, build the project's recorded extensions, or else the package in the current folder.

    Examples:
      provision build
      provision build --python .venv causal-conv1d
    """
    output.start(as_json, verbose)
    from provisioner.cli.terminal import Terminal
    from provisioner.workflows.build import BuildRequest, describe_targets, plan_build
    from provisioner.workflows.context import Context
    from provisioner.workflows.extensions import build_extensions

    request = BuildRequest(
        targets=targets or (),
        python=python,
        gpus=gpus or (),
        toolkit=toolkit,
        port=port,
        force=force,
        jobs=jobs,
        settings=settings or (),
        command=own_command,
        editable=editable,
        dependencies=not no_deps,
    )
    context = Context(reporter=Terminal(), offline=offline, dry_run=dry_run, yes=yes, install_msvc=install_msvc)
    plan = plan_build(request, context)
    if dry_run:
        _show_plan(describe_targets(plan))
        return
    output.result.setdefault("findings", [])
    try:
        build_extensions(plan, context.reporter)
    finally:
        if len(entries := output.result.get("extensions", ())) == 1:
            output.result.update(entries[0])
            if entries[0]["status"] == "built":
                output.say(f"the log is in {entries[0]['log']}")


def own_command(*more: str) -> str:
    """What the user typed, with more flags."""
    return process.quote(["provision", *sys.argv[1:], *more])


def _show_plan(sources: list[str]) -> None:
    output.result["targets"] = sources
    for source in sources:
        output.say(f"would build {source}")
    output.say("dry run: nothing was built or installed")


def wheel_command(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the wheels.")],
    targets: Targets = None,
    python: PythonOption = None,
    gpus: GpuOption = None,
    toolkit: ToolkitOption = "",
    port: Port = False,
    force: Force = False,
    jobs: Jobs = None,
    settings: Settings = None,
    yes: YesOption = False,
    install_msvc: InstallMsvc = False,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Build wheels to hand to others.

    Each names the torch, CUDA and glibc that it needs.

    Examples:
      provision wheel --out dist
      provision wheel --out dist --python .venv --gpu 8.9 ./ops
    """
    output.start(as_json, verbose)
    from provisioner.cli.terminal import Terminal
    from provisioner.workflows.build import BuildRequest, plan_build
    from provisioner.workflows.context import Context
    from provisioner.workflows.extensions import build_extensions

    request = BuildRequest(
        targets=targets or (),
        python=python,
        gpus=gpus or (),
        toolkit=toolkit,
        port=port,
        force=force,
        jobs=jobs,
        settings=settings or (),
        command=own_command,
        out=out.expanduser().absolute(),
    )
    context = Context(reporter=Terminal(), offline=offline, yes=yes, install_msvc=install_msvc)
    plan = plan_build(request, context)
    output.result["wheels"] = []
    output.result.setdefault("findings", [])
    build_extensions(plan, context.reporter)
