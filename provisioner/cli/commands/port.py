"""provision port"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import Json, Offline, Verbose

if TYPE_CHECKING:
    from provisioner.rules.stack import Stack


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
