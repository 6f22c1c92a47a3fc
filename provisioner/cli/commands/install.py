"""The commands that write or remove what a lock describes: install, export and clean."""

from typing import Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import InstallMsvc, Json, NoVerify, Offline, Verbose


def install_command(
    conda: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_PATH", help="Install into this environment with conda, mamba or micromamba."),
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Check every file, and restore what is damaged.")] = False,
    toolkit: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="This machine's toolkit, for a project that uses an installed one."),
    ] = None,
    build: Annotated[
        bool, typer.Option("--build/--no-build", help="Build the recorded extensions. Default: on.", show_default=False)
    ] = True,
    no_verify: NoVerify = False,
    install_msvc: InstallMsvc = False,
    offline: Offline = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check this machine, install exactly the lock, verify it, and build the recorded extensions."""
    from provisioner.cli.terminal import Terminal, ready_line
    from provisioner.project.project import find_project
    from provisioner.workflows.context import Context
    from provisioner.workflows.install import install

    output.start(as_json, verbose)
    output.result["extensions"] = []
    context = Context(reporter=Terminal(), offline=offline, verify=not no_verify, install_msvc=install_msvc)
    ready = install(find_project(), context, conda=conda, repair=repair, build=build, toolkit=toolkit)
    output.say(ready_line(ready))


def export_command(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="conda, docker or github.", show_default=False)],
    offline: Offline = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write conda's files, a Dockerfile or a GitHub workflow from the lock, and keep them current from then on."""
    from provisioner.workflows.export import export

    # An export uses no network, so --offline has nothing to change.
    output.start(as_json, verbose)
    root, files = export(kind)
    output.result["files"] = files
    output.say(f"wrote {', '.join(files)} in {root}")


def clean_command(
    everything: Annotated[
        bool, typer.Option("--all", help="Remove it. Projects and your Pythons stay as they are.")
    ] = (False),
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what provision keeps outside projects, and its size."""
    from provisioner.workflows.clean import kept, removable_size, remove

    output.start(as_json, verbose)
    entries = kept()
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
