"""The commands that start a program in an environment: run and shell."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import PythonOptions, with_options
from provisioner.errors import BadInput
from provisioner.process import quote

if TYPE_CHECKING:
    from provisioner.machine.environment import Environment
    from provisioner.project.project import Project


@with_options
def run_command(
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="A program or a pixi task, and its arguments.")
    ],
    *,
    options: PythonOptions,
) -> None:
    """Run a command in the project's environment.

    With --python, run it with that Python and a toolchain for its torch.

    Examples:
      provision run python train.py
      provision run --python .venv python app.py
    """
    from provisioner.cli.exec import replace_process
    from provisioner.workflows.run import launch, run

    output.start(verbose=options.verbose)
    chosen = _choose_environment("run", words, options)
    program = launch(words, dict(chosen.variables)) if chosen else run(_stack(options), words, offline=options.offline)
    raise typer.Exit(replace_process(program))


@with_options
def shell_command(*, options: PythonOptions) -> None:
    """Start your shell in the project's environment.

    With --python, start it with that Python and a toolchain for its torch. `exit` leaves it.

    Examples:
      provision shell
      provision shell --python .venv
    """
    from provisioner.cli.exec import replace_process
    from provisioner.workflows.shell import shell, shell_for

    output.start(verbose=options.verbose)
    chosen = _choose_environment("shell", (), options)
    raise typer.Exit(replace_process(shell_for(chosen) if chosen else shell(_stack(options), offline=options.offline)))


def _stack(options: PythonOptions) -> "Project":
    from provisioner.project.project import find_project
    from provisioner.workflows.stacks import choose_stack

    return choose_stack(find_project(), options.stack, options.make_context().reporter)


def _choose_environment(verb: str, words: Sequence[str], options: PythonOptions) -> "Environment | None":
    """Return the environment of --python or of the active Python, with its toolchain. Return None in a project."""
    from provisioner.project.project import nearest_project

    python, gpus, toolkit = options.python, options.gpu, options.toolkit
    if python is None and (options.stack is not None or nearest_project()):
        if gpus or toolkit:
            raise BadInput(
                "--gpu and --toolkit go with --python; a project keeps its own",
                fix=f"provision update {quote(_flags(None, gpus, toolkit))}",
            )
        return None
    from provisioner.resolve.request import parse_gpus
    from provisioner.workflows.toolchain import ExistingPython, offer_active_python

    def as_typed(*more: str) -> str:
        flags = _flags(python, gpus, "" if "--toolkit" in more else toolkit)
        consent = ["--yes"] if options.yes and "--yes" not in more else []
        return f"provision {verb} {quote([*flags, *consent, *more, *words])}"

    context = options.make_context(yes=options.yes)
    targets = parse_gpus(gpus)
    if python is None:
        python = offer_active_python(context.reporter, as_typed)
    existing = ExistingPython.read(
        python, context, command=as_typed, gpus=targets, toolkit=toolkit, changes_python=False
    )
    return existing.with_toolchain()


def _flags(python: str | None, gpus: Sequence[str], toolkit: str) -> list[str]:
    pairs = [("--python", python), *(("--gpu", gpu) for gpu in gpus), ("--toolkit", toolkit)]
    return [word for flag, value in pairs if value for word in (flag, value)]
