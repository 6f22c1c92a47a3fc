"""The commands that write or remove what a lock describes: install, pack, export and clean."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import CommonOptions, Json, NoVerify, Offline, Stack, Verbose, with_options
from provisioner.errors import BadInput

_EXPORTS = ["conda", "docker", "devcontainer", "apptainer", "github", "kernel"]


@with_options
def install_command(
    stack: Stack = None,
    conda: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_PATH", help="Install into this environment with conda, mamba or micromamba."),
    ] = None,
    pack_file: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="A pack to install from, with no network.")
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Check every file, and restore what is damaged.")] = False,
    toolkit: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="This machine's toolkit, for a project that uses an installed one."),
    ] = None,
    build: Annotated[
        bool, typer.Option("--build/--no-build", help="Build the recorded extensions. Default: on.")
    ] = True,
    no_verify: NoVerify = False,
    as_json: Json = False,
    *,
    options: CommonOptions,
) -> None:
    """Install exactly what the project's lock holds.

    It checks this machine first, then verifies the environment and builds the recorded extensions.

    Examples:
      provision install
      provision install --conda my-env
      provision install --from cluster.pack
    """
    from provisioner.cli.terminal import ready_line
    from provisioner.project.project import find_project
    from provisioner.workflows.install import install
    from provisioner.workflows.stacks import choose_stack

    output.start(as_json, options.verbose)
    output.result["extensions"] = []
    context = options.make_context(verify=not no_verify)
    project, pack = find_project(), None
    if pack_file:
        from provisioner.pack.archive import Pack

        if conda is not None:
            raise BadInput("--from installs with pixi, so it does not go with --conda")
        pack, context = Pack.read(pack_file.expanduser()), replace(context, offline=True)
        if stack is None and pack.contents.stack in project.stack_names():
            stack = pack.contents.stack
            context.reporter.using_stack(stack, "which the pack is for", is_alone=len(project.stack_names()) == 1)
    project = choose_stack(project, stack, context.reporter)
    ready = install(project, context, conda=conda, repair=repair, build=build, toolkit=toolkit, pack=pack)
    output.say(ready_line(ready))


def pack_command(
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The file to write.")],
    stack: Stack = None,
    platform: Annotated[
        str | None, typer.Option(metavar="NAME", help="The platform that it is for. Default: this one.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write one file with all that a machine with no network needs.

    It holds a stack's packages, pixi, build tools, fetched sources and built extensions. In a clone at the same commit,
    `provision install --from FILE` installs it.

    Examples:
      provision pack --out project.pack
      provision pack --stack cluster --platform linux-64 --out cluster.pack
    """
    from provisioner.process import quote
    from provisioner.project.project import find_project
    from provisioner.resolve.request import parse_platform
    from provisioner.workflows.pack import pack
    from provisioner.workflows.stacks import choose_stack

    output.start(as_json, verbose)
    context, path = CommonOptions().make_context(), out.expanduser().absolute()
    project = choose_stack(find_project(), stack, context.reporter)
    contents = pack(project, path, "" if platform is None else parse_platform(platform), context)
    size, files = path.stat().st_size, [{"kind": each.kind, "name": each.name} for each in contents.items]
    output.result.update(path=str(path), bytes=size, platform=contents.platform, files=files)
    output.say(f"wrote {path}: {len(files)} files, {output.size(size)}, for {contents.platform}")
    output.say(f"next, in a clone at this commit: {quote(['provision', 'install', '--from', path.name])}")


def export_command(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help=f"One of {', '.join(_EXPORTS)}.", autocompletion=lambda: _EXPORTS)
    ],
    python: Annotated[str | None, typer.Option(metavar="EXE", help="For kernel: a Python that has torch.")] = None,
    offline: Offline = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write conda's files, an image's definition or a GitHub workflow.

    They are made from the lock, and kept current from then on. A Jupyter kernel gives any Python its toolchain.

    Examples:
      provision export docker
      provision export kernel --python .venv
    """
    from provisioner.workflows.export import export
    from provisioner.workflows.kernel import export_kernel

    # An export uses no network, so --offline has nothing to change.
    output.start(as_json, verbose)
    if (kind.strip().lower() == "kernel") != (python is not None):
        raise BadInput("kernel and --python go together", fix="provision export kernel --python python")
    file = export_kernel(python) if python is not None else None
    root, files = (file.parent, [file.name]) if file else export(kind)
    output.result["files"] = files
    output.say(f"wrote {', '.join(files)} in {root}")


def clean_command(
    everything: Annotated[
        bool, typer.Option("--all", help="Remove it. Projects and your Pythons stay as they are.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show or remove what provision keeps outside projects.

    Examples:
      provision clean
      provision clean --all
    """
    from provisioner.workflows.clean import list_kept, removable_size, remove

    output.start(as_json, verbose)
    entries = list_kept()
    total = removable_size(entries)
    listed = [
        {"what": entry.what, "path": str(entry.path), "bytes": entry.size, "removable": entry.removable}
        for entry in entries
    ]
    output.result.update(entries=listed, bytes=total, removed=False)
    if not entries:
        output.say("provision keeps nothing outside projects")
        return
    output.table(["", "", ""], [(output.size(entry.size), entry.what, str(entry.path)) for entry in entries])
    if everything:
        remove(entries)
        output.result["removed"] = True
        output.say(f"removed {output.size(total)}; what was built still imports")
    else:
        output.say(f"{output.size(total)} in all; to remove it: provision clean --all")
