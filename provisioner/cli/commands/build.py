"""The commands that work on an extension's sources: build, wheel and port."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from provisioner.cli import output
from provisioner.cli.options import FindLinks, Json, Offline, PythonOptions, Verbose, as_typed, with_options
from provisioner.cli.output import record_package

if TYPE_CHECKING:
    from provisioner.rules.stack import Stack
    from provisioner.workflows.build import BuildRequest, Preview

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="A folder, a package's name or a git URL."),
]


@dataclass(frozen=True, kw_only=True)
class BuildOptions(PythonOptions):
    """The options of build and wheel."""

    port: Annotated[bool, Option("--port", help="Build a copy of old sources that is fitted to the stack.")] = False
    force: Annotated[bool, Option("--force", help="Compile, even if it is current, stored or prebuilt.")] = False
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
    files: Annotated[
        list[Path] | None,
        Option("--requirement", "-r", metavar="FILE", help="All that a requirements file lists. Repeatable."),
    ] = None,
    no_deps: Annotated[bool, Option("--no-deps", help="Do not install the package's requirements.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be built, and change nothing.")] = False,
    find_links: FindLinks = None,
    *,
    options: BuildOptions,
) -> None:
    """Build and install extensions, in a project or for any Python.

    With no TARGET, build the project's recorded extensions, or else the package in the current folder.

    Examples:
      provision build
      provision build --python .venv causal-conv1d
      provision build --python .venv -r requirements.txt
    """
    output.start(options.as_json, options.verbose)
    from provisioner.workflows.build import plan_build, preview_targets
    from provisioner.workflows.extensions import build_extensions
    from provisioner.workflows.requirement_files import preview_ordinary

    request = replace(
        _make_request(targets, options), editable=editable, dependencies=not no_deps, find_links=find_links or ()
    )
    request = replace(request, requirement_files=files or ())
    context = options.make_context(yes=options.yes, dry_run=dry_run)
    plan = plan_build(request, context)
    if dry_run:
        if (
            plan.ordinary
            and plan.by_name
            and (lacking := preview_ordinary(plan.ordinary, plan.by_name, context.reporter))
        ):
            output.say(f"pip would install {', '.join(lacking)}")
        _show_plan(preview_targets(plan))
        return
    output.result.setdefault("findings", [])
    try:
        build_extensions(plan, context.reporter)
    finally:
        if len(entries := output.result.get("extensions", ())) == 1:
            output.result.update(entries[0])
            if entries[0]["status"] == "built":
                output.say(f"the log is in {entries[0]['log']}")


def _show_plan(previews: Iterable["Preview"]) -> None:
    output.result.update(targets=[], packages=[])
    for each in previews:
        output.result["targets"].append(each.source)
        later = ", if its binaries pass their checks" if each.unchecked else ""
        what = record_package(each.name, each.source, each.files)
        verb = "keep" if each.installed else "install" if each.files is None else "build"
        output.say(f"would {verb} {each.source}\n  {each.name}: {what}{later}")
    output.say("dry run: nothing was built or installed")


@with_options
def wheel_command(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the wheels.")],
    targets: Targets = None,
    *,
    options: BuildOptions,
) -> None:
    """Build wheels to hand to others.

    Each names the torch, CUDA and glibc that it needs. In a project, it builds them for every stack.

    Examples:
      provision wheel --out dist
      provision wheel --out dist --python .venv --gpu 8.9 ./ops
    """
    output.start(options.as_json, options.verbose)
    from provisioner.workflows.wheel import build_wheels

    request = replace(_make_request(targets, options), out=out.expanduser().absolute())
    output.result.update(wheels=[], findings=[])
    build_wheels(request, options.make_context(yes=options.yes))


def _make_request(targets: list[str] | None, options: BuildOptions) -> "BuildRequest":
    from provisioner.workflows.build import BuildRequest

    return BuildRequest(
        targets=targets or (),
        python=options.python,
        stack=options.stack,
        gpus=options.gpu,
        toolkit=options.toolkit,
        port=options.port,
        force=options.force,
        jobs=options.jobs,
        settings=options.settings or (),
        command=as_typed,
    )


def port_command(
    path: Annotated[Path, typer.Argument(metavar="[DIR]", help="The sources. Default: the current folder.")] = Path(
        "."
    ),
    torch: Annotated[str | None, typer.Option(metavar="VERSION", help="Default: the project's, or any recent.")] = None,
    cuda: Annotated[str | None, typer.Option(metavar="VERSION", help="Default: the project's, or any recent.")] = None,
    platform: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Default: the project's, or this one. Repeatable.")
    ] = None,
    write: Annotated[bool, typer.Option("--write", help="Change the files: all of them, or none.")] = False,
    offline: Offline = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Fit old C++, CUDA and build scripts to a newer stack.

    It prints a diff, and changes the files only with --write.

    Examples:
      provision port
      provision port ./ops --torch 2.9 --cuda 12.9 --write
    """
    from provisioner.findings import errors
    from provisioner.resolve.request import parse_cuda, parse_each, parse_platform, parse_torch
    from provisioner.workflows.port import port

    output.start(as_json, verbose)
    ported = port(
        path,
        torch=parse_torch(torch) if torch is not None else (),
        cuda=parse_cuda(cuda) if cuda is not None else (),
        platforms=parse_each(platform or (), parse_platform),
        write=write,
    )
    plan = ported.port
    output.result["edits"] = [asdict(edit) for edit in plan.edits]
    if not as_json and not write:
        _print_diff(plan.diff())
    target = "; ".join(map(_describe_stack, ported.stacks))
    if not plan.files:
        output.note(f"no edits for {target}")
    elif write:
        output.note(f"wrote {plan.summary}, for {target}")
    else:
        where = "" if ported.base == Path.cwd().resolve() else f", or git apply in {ported.base}"
        output.note(f"{plan.summary}, for {target}; --write applies them{where}")
    output.findings(plan.findings, stream=sys.stderr)
    if errors(plan.findings):
        raise typer.Exit(1)


def _print_diff(diff: bytes) -> None:
    """Give a pipe or a file the sources' own bytes, and a terminal text that cannot control it."""
    if sys.stdout.isatty():
        for line in diff.decode(errors="replace").splitlines():
            output.say(line)
    else:
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()


def _describe_stack(stack: "Stack") -> str:
    from provisioner.rules.versions import dotted

    torch = f"torch {dotted(stack.torch[:2])}" if stack.torch else "a recent torch"
    cuda = f"CUDA {dotted(stack.cuda[:2])}" if stack.cuda else "a recent CUDA"
    return f"{torch} and {cuda} on {stack.platform}"
