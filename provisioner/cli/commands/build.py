"""The commands that compile extensions: build and wheel."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from provisioner import process
from provisioner.cli import output
from provisioner.cli.options import Json, PythonOptions, with_options

if TYPE_CHECKING:
    from provisioner.workflows.build import BuildRequest

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="A folder, a requirement or a git URL."),
]


@dataclass(frozen=True, kw_only=True)
class BuildOptions(PythonOptions):
    """The options of build and wheel."""

    port: Annotated[bool, Option("--port", help="Build a copy of old sources that is fitted to the stack.")] = False
    force: Annotated[bool, Option("--force", help="Compile, even if it is current or stored.")] = False
    jobs: Annotated[
        int | None,
        Option("--jobs", "-j", min=1, metavar="N", help="Files to compile at once. Default: MAX_JOBS, or what fits."),
    ] = None
    settings: Annotated[
        list[str] | None,
        Option("--config-settings", "-C", metavar="KEY=VALUE", help="A setting for the build backend. Repeatable."),
    ] = None
    as_json: Json = False


@with_options
def build_command(
    targets: Targets = None,
    editable: Annotated[
        bool | None,
        Option("--editable/--no-editable", "-e", help="Import a folder where it lies. Default: only in a project."),
    ] = None,
    no_deps: Annotated[bool, Option("--no-deps", help="Do not install the package's requirements.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be built, and change nothing.")] = False,
    *,
    options: BuildOptions,
) -> None:
    """Build and install extensions, in a project or for any Python.

    With no TARGET, build the project's recorded extensions, or else the package in the current folder.

    Examples:
      provision build
      provision build --python .venv causal-conv1d
    """
    output.start(options.as_json, options.verbose)
    from provisioner.workflows.build import describe_targets, plan_build
    from provisioner.workflows.extensions import build_extensions

    request = replace(_make_request(targets, options), editable=editable, dependencies=not no_deps)
    context = options.make_context(yes=options.yes, dry_run=dry_run)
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


def _show_plan(sources: list[str]) -> None:
    output.result["targets"] = sources
    for source in sources:
        output.say(f"would build {source}")
    output.say("dry run: nothing was built or installed")


@with_options
def wheel_command(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the wheels.")],
    targets: Targets = None,
    *,
    options: BuildOptions,
) -> None:
    """Build wheels to hand to others.

    Each names the torch, CUDA and glibc that it needs.

    Examples:
      provision wheel --out dist
      provision wheel --out dist --python .venv --gpu 8.9 ./ops
    """
    output.start(options.as_json, options.verbose)
    from provisioner.workflows.build import plan_build
    from provisioner.workflows.extensions import build_extensions

    request = replace(_make_request(targets, options), out=out.expanduser().absolute())
    context = options.make_context(yes=options.yes)
    plan = plan_build(request, context)
    output.result["wheels"] = []
    output.result.setdefault("findings", [])
    build_extensions(plan, context.reporter)


def _make_request(targets: list[str] | None, options: BuildOptions) -> "BuildRequest":
    from provisioner.workflows.build import BuildRequest

    return BuildRequest(
        targets=targets or (),
        python=options.python,
        gpus=options.gpu,
        toolkit=options.toolkit,
        port=options.port,
        force=options.force,
        jobs=options.jobs,
        settings=options.settings or (),
        command=lambda *more: process.quote(["provision", *sys.argv[1:], *more]),
    )
