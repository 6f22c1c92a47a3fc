"""The commands that compile extensions: build and wheel."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from provisioner.errors import ProvisionError

if TYPE_CHECKING:
    from provisioner.extensions.wheels import LabelledWheel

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
    """Build and install extensions, in a project or for a Python that you already have."""
    output.start(as_json, verbose)
    from provisioner.cli.terminal import Terminal
    from provisioner.extensions.request import Options
    from provisioner.workflows import build
    from provisioner.workflows.context import Context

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
    context = Context(reporter=reporter, offline=offline, dry_run=dry_run, yes=yes, install_msvc=install_msvc)
    try:
        if build.build_if_recorded(request, reporter):
            return
        prepared = build.prepare(request, context)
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


def wheel_command(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the wheels.", show_default=False)],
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
    """Build wheels to hand to others. Each names the torch, CUDA and glibc that it needs."""
    output.start(as_json, verbose)
    from provisioner.cli.terminal import Terminal
    from provisioner.extensions.request import Options, log_path
    from provisioner.extensions.targets import describe
    from provisioner.workflows.build import BuildRequest, check_out_folder, make_wheels, prepare
    from provisioner.workflows.context import Context

    out = out.expanduser().absolute()
    check_out_folder(out)
    options = Options(
        root=Path(),
        logs=Path(),
        port=port,
        force=force,
        jobs=jobs,
        offline=offline,
        command=own_command,
    )
    request = BuildRequest(
        targets=targets or (),
        python=python,
        gpus=gpus or (),
        toolkit=toolkit,
        install_msvc=install_msvc,
        settings=settings or (),
        options=options,
    )
    reporter, failures = Terminal(), []
    context = Context(reporter=reporter, offline=offline, yes=yes, install_msvc=install_msvc)
    prepared = prepare(request, context, changes_python=False)
    output.result["wheels"] = []
    for extension, outcome in make_wheels(prepared, out, reporter):
        if isinstance(outcome, ProvisionError):
            failures.append(outcome)
            output.failure(outcome)
            if (log := log_path(extension, prepared.options)).exists():
                output.note(f"the whole log is in {log}")
        else:
            _show_wheel(outcome, describe(extension.source))
    if failures:
        raise typer.Exit(shared_exit_code(failures))


def _show_wheel(wheel: "LabelledWheel", source: str) -> None:
    from provisioner.rules.versions import dotted

    glibc = dotted(wheel.glibc)
    output.say(f"{'replaced' if wheel.replaced else 'wrote'} {wheel.path}")
    output.say(f"  needs {wheel.torch}" + (f" and glibc {glibc} or newer" if glibc else ""))
    if wheel.architectures:
        later = any(entry.endswith("+PTX") for entry in wheel.architectures)
        reach = "it runs on later GPUs too" if later else "with no PTX, it runs on no later generation of GPU"
        output.say(f"  has device code for {', '.join(wheel.architectures)}; {reach}")
    entry = {"name": wheel.name, "version": wheel.version, "source": source, "path": str(wheel.path)}
    output.result["wheels"].append(entry | {"torch": wheel.torch, "glibc": glibc, "architectures": wheel.architectures})
