"""The commands that choose a project's packages: create, update, add, remove and list."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from provisioner.cli import output
from provisioner.cli.options import (
    ChangeOptions,
    FindLinks,
    FixOptions,
    Json,
    NoVerify,
    Offline,
    PackageOptions,
    StackOptions,
    Verbose,
    as_typed,
    with_options,
)
from provisioner.errors import BadInput

if TYPE_CHECKING:
    from provisioner.project.editing import Kind
    from provisioner.project.project import Project
    from provisioner.workflows.change import Changed
    from provisioner.workflows.command_line import Change
    from provisioner.workflows.context import Context

Pypi = Annotated[bool, Option("--pypi", help="PyPI packages.")]
Conda = Annotated[bool, Option("--conda", help="conda packages.")]


@with_options
def create_command(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Default: the current folder.")] = None,
    *,
    options: StackOptions,
) -> None:
    """Choose a stack for this folder, then lock and install it.

    It also locks the repository's requirements, and verifies the environment by compiling.

    Examples:
      provision create --build --port
      provision create --stack cluster --gpu V100 --driver 470
      provision create my-project --cuda 12.9 --gpu "RTX 4090"
    """
    from provisioner.project.project import project_in
    from provisioner.workflows.change import create

    output.start(options.as_json, options.verbose)
    context = context_of(options)
    project = _named_stack(project_in((folder or Path()).expanduser()), options.stack, context)
    show_end(create(project, change_of(options), context, [str(folder)] if folder else []))


@with_options
def update_command(*, options: StackOptions) -> None:
    """Choose the stack again, and show what moved.

    Options change the stored request: --with, --channel and --platform add to it, the others replace their part,
    and the value "any" frees a version.

    Examples:
      provision update --dry-run
      provision update --cuda 12.9 --torch any
    """
    from provisioner.project.project import find_project
    from provisioner.workflows.change import update

    output.start(options.as_json, options.verbose)
    context = context_of(options)
    show_end(update(_named_stack(find_project(), options.stack, context), change_of(options), context))


def _named_stack(project: "Project", name: str | None, context: "Context") -> "Project":
    from provisioner.pixi.text import DEFAULT_STACK
    from provisioner.project.stacks import parse_stack_name

    project = project if name is None else project.with_stack(parse_stack_name(name))
    context.reporter.using_stack(project.stack_name, "", is_alone=project.stack_name == DEFAULT_STACK)
    return project


@with_options
def add_command(
    specs: Annotated[list[str] | None, typer.Argument(metavar="[SPEC]...", help='Such as tqdm or "numpy<2".')] = None,
    pypi: Pypi = False,
    conda: Conda = False,
    extension: Annotated[
        bool, Option("--extension", help="Each is a folder, a git URL or a requirement, to record and build.")
    ] = False,
    settings: Annotated[
        list[str] | None,
        Option("--config-settings", "-C", metavar="KEY=VALUE", help="With --extension: a setting for its build."),
    ] = None,
    no_build: Annotated[bool, Option("--no-build", help="Record an extension, but do not build it.")] = False,
    *,
    options: PackageOptions,
) -> None:
    """Add packages or extensions, keeping the stack.

    By default a package comes from conda, or else from PyPI. A known CUDA package is prebuilt where one fits.
    With no SPEC, take in what `pixi add` or an edit of the manifest has added.

    Examples:
      provision add tqdm "numpy<2"
      provision add flash-attn
      provision add --extension ./ops
    """
    from provisioner.project.project import find_project
    from provisioner.workflows.command_line import Change
    from provisioner.workflows.dependencies import add, add_extensions

    output.start(options.as_json, options.verbose)
    kind = kind_of(pypi=pypi, conda=conda)
    if extension and (kind or not specs):
        raise BadInput("--extension takes a folder, a git URL or a requirement, and neither --pypi nor --conda")
    if settings and not extension:
        raise BadInput("--config-settings goes with --extension")
    change = Change(
        install=not options.no_install,
        build=not (no_build or options.no_install),
        find_links=options.find_links or (),
        force=options.force,
    )
    project = find_project()
    if extension:
        show_end(add_extensions(project, specs or (), settings or (), change, context_of(options)))
    else:
        show_end(add(project, specs or (), kind, change, context_of(options)))


def kind_of(*, pypi: bool, conda: bool) -> "Kind | None":
    if pypi and conda:
        raise BadInput("give --pypi or --conda, and not both")
    return "pypi" if pypi else "conda" if conda else None


@with_options
def remove_command(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Packages, or extensions by name or folder.")],
    pypi: Pypi = False,
    conda: Conda = False,
    *,
    options: ChangeOptions,
) -> None:
    """Remove packages or extensions, keeping the stack.

    Examples:
      provision remove tqdm
    """
    from provisioner.project.project import find_project
    from provisioner.workflows.command_line import Change
    from provisioner.workflows.dependencies import remove

    output.start(options.as_json, options.verbose)
    change = Change(install=not options.no_install)
    show_end(remove(find_project(), names, kind_of(pypi=pypi, conda=conda), change, context_of(options)))


@with_options
def fix_command(
    entry: Annotated[
        list[str] | None, Option("--entry", metavar="FILE", help="A script or module that must import. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the repairs, but make none.")] = False,
    find_links: FindLinks = None,
    no_verify: NoVerify = False,
    as_json: Json = False,
    *,
    options: FixOptions,
) -> None:
    """Find what does not import, and repair it.

    In a project it adds missing packages, steps back those that are too new, and records each repair for the team.
    With --python it also rebuilds extensions that do not fit, and offers a torch that does.

    Examples:
      provision fix
      provision fix --yes --entry tools/train.py
      provision fix --python .venv
    """
    from provisioner.cli.terminal import ready_line
    from provisioner.project.project import nearest_project
    from provisioner.workflows.fix import fix
    from provisioner.workflows.stacks import choose_stack

    output.start(as_json, options.verbose)
    context = options.make_context(yes=options.yes, dry_run=dry_run, verify=not no_verify)
    project = nearest_project() if options.python is None else None
    if not project:
        _fix_python(options, entry or (), find_links or (), context)
        return
    if options.gpu or options.toolkit or find_links:
        raise BadInput("--gpu, --toolkit and --find-links go with --python; `provision update` changes a project's")
    ready = fix(choose_stack(project, options.stack, context.reporter), entry or (), context)
    output.say("dry run: nothing was changed" if dry_run else ready_line(ready))


def _fix_python(options: FixOptions, entry_points: Sequence[str], links: Sequence[str], context: "Context") -> None:
    from provisioner.text import counted
    from provisioner.workflows.build import BuildRequest
    from provisioner.workflows.fix_python import fix_python
    from provisioner.workflows.toolchain import offer_active_python

    request = BuildRequest(
        targets=(),
        python=offer_active_python(context.reporter, as_typed) if options.python is None else options.python,
        gpus=options.gpu,
        toolkit=options.toolkit,
        port=True,
        force=False,
        jobs=None,
        settings=(),
        command=as_typed,
        find_links=links,
        imports_later=True,
    )
    output.result.setdefault("findings", [])
    made = fix_python(request, entry_points, context)
    checked = "torch, the extensions or the entry points" if entry_points else "torch or the extensions"
    output.say(f"made {counted(len(made), 'repair')}" if made else f"nothing to mend in {checked}")
    if not (made or entry_points):
        output.say("to check one of your own scripts or modules too, name it with --entry")


def list_command(
    platform: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Default: this machine's. Repeatable.")
    ] = None,
    offline: Offline = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the stacks on offer, and which suit this machine.

    Examples:
      provision list
      provision list --platform win-64
    """
    from provisioner.resolve.request import parse_each, parse_platform
    from provisioner.rules.versions import dotted
    from provisioner.workflows.list import list_stacks

    output.start(as_json, verbose)
    entries: list[dict[str, Any]] = output.result.setdefault("stacks", [])
    for listing in list_stacks(Path.cwd(), parse_each(platform or (), parse_platform), offline=offline):
        rows = []
        for listed in listing.stacks:
            offer, stack = listed.offer, listed.offer.stack
            versions = {
                "cuda": dotted(stack.cuda[:2]),
                "torch": dotted(stack.torch),
                "torch_from": offer.torch_from,
                "torch_cuda": dotted(stack.torch_cuda),
                "python": dotted(stack.python[:2]),
            }
            entries.append(
                {"platform": listing.platform, **versions, "other_torch": list(map(dotted, offer.other_torches))}
                | {"needs": offer.needs, "suits": listed.suits, "why": listed.why}
            )
            others = dict.fromkeys(dotted(torch[:2]) for torch in offer.other_torches if torch[:2] != stack.torch[:2])
            rows.append([*versions.values(), ", ".join(others), offer.needs, listed.why])
        output.say(listing.platform if rows else f"{listing.platform}: no stack is on offer")
        if rows:
            output.table(["CUDA", "torch", "From", "Built for", "Python", "Other torch", "Needs", "This machine"], rows)
            output.say()
        output.findings(listing.warnings)
    output.say("next: provision create --cuda VERSION --torch-from SOURCE")


def change_of(options: StackOptions) -> "Change":
    from provisioner.workflows.command_line import Change

    changes = parse_changes(options)
    if options.build and options.no_install:
        raise BadInput("--build needs the environment that --no-install leaves out")
    if options.build and not options.dry_run:
        output.result["extensions"] = []
    return Change(
        fields=changes,
        toolkit_folder="" if changes.get("toolkit") else options.toolkit or "",
        install=not options.no_install,
        requirements=options.requirements,
        port=options.port,
        build=options.build,
        entry_points=options.entry,
        find_links=options.find_links or (),
        force=options.force,
        names_stack=options.stack is not None,
    )


def context_of(options: ChangeOptions) -> "Context":
    return options.make_context(yes=options.yes, dry_run=options.dry_run, verify=not options.no_verify)


def show_end(changed: "Changed") -> None:
    from provisioner.cli.terminal import ready_line
    from provisioner.portable.plan import host_platform
    from provisioner.project.stacks import for_stack

    step = "provision update" if changed.waiting else "provision install"
    lines = {
        "dry-run": "dry run: nothing was written",
        "locked": f"not installed; next: {step}",
        "locked-for-others": f"not installed, since this machine is {host_platform()}; next: {step}",
        "unsuited": f"not installed, since it does not suit this machine; on one that it suits: {step}",
        "installed": ready_line(changed.ready, "commit the project's files; "),
    }
    output.say(for_stack(lines[changed.reached], output.settings.stack))


def parse_changes(options: StackOptions) -> dict[str, Any]:
    """Return the fields of the request that the command line sets."""
    from provisioner.resolve import request as asked

    parsers = {
        "cuda": asked.parse_cuda,
        "torch": asked.parse_torch,
        "python": asked.parse_python,
        "gcc": asked.parse_gcc,
        "driver": asked.parse_driver,
    }
    changes: dict[str, Any] = {
        name: parse(text)
        for name, parse in parsers.items()
        if (text := getattr(options, name)) is not None and text != "any"
    }
    changes |= {name: () for name in parsers if getattr(options, name) == "any"}
    lists = {
        "platforms": asked.parse_each(
            (part for each in options.platform for part in each.split(",")), asked.parse_platform
        ),
        "gpus": asked.parse_gpus(options.gpu),
        "packages": asked.parse_each(options.package, asked.parse_package),
        "channels": asked.parse_each(options.channel, asked.parse_channel),
    }
    changes |= {name: values for name, values in lists.items() if values}
    changes |= {name: on for name in ("scan", "ccache") if (on := getattr(options, name)) is not None}
    if options.torch_from is not None:
        changes["torch_from"] = asked.parse_torch_from(options.torch_from)
    if options.toolkit:
        source = options.toolkit.strip().lower()
        changes["toolkit"] = source if source in asked.SOURCES else ""
    return changes
