"""The commands that write or remove what a lock describes: install, export and clean."""

from typing import Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import CommonOptions, Json, NoVerify, Offline, Verbose, with_options
from provisioner.errors import BadInput

_EXPORTS = ["conda", "docker", "github", "kernel"]


@with_options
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
    """
    from provisioner.cli.terminal import ready_line
    from provisioner.project.project import find_project
    from provisioner.workflows.install import install

    output.start(as_json, options.verbose)
    output.result["extensions"] = []
    context = options.make_context(verify=not no_verify)
    ready = install(find_project(), context, conda=conda, repair=repair, build=build, toolkit=toolkit)
    output.say(ready_line(ready))


def export_command(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="conda, docker, github or kernel.", autocompletion=lambda: _EXPORTS)
    ],
    python: Annotated[str | None, typer.Option(metavar="EXE", help="For kernel: a Python that has torch.")] = None,
    offline: Offline = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write conda's files, a Dockerfile or a GitHub workflow.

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
