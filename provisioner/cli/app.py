"""The list of commands, and the one handler of their failures.

A command's module imports the library inside its function, so that --help and each command load only what they use.
"""

import importlib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from provisioner import __version__
from provisioner.cli import output
from provisioner.errors import BadInput, NetworkOrDisk, ProvisionError

COMMANDS = (
    "create",
    "install",
    "build",
    "run",
    "shell",
    "port",
    "wheel",
    "add",
    "remove",
    "update",
    "check",
    "verify",
    "list",
    "export",
    "doctor",
    "explain",
    "clean",
)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a repeated option that takes one value, since all but the last would be dropped."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                ctx.fail(f"{option.opts[0]} is given more than once, and takes one value; run the command for each")
        return super().parse_args(ctx, args)


def _show_version(wanted: bool) -> None:
    if wanted:
        output.say(f"provision {__version__}")
        raise typer.Exit


@app.callback()
def provision(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Build PyTorch CUDA extensions, with a toolchain that agrees."""


def invoke(arguments: list[str]) -> int:
    output.set_up()
    for name in set(arguments[:1]) & set(COMMANDS) or COMMANDS:
        module = importlib.import_module(f"provisioner.cli.commands.{name}")
        app.command(name, cls=_Command, context_settings=getattr(module, "CONTEXT", None))(module.command)
    try:
        code = _call(arguments)
    except ProvisionError as error:
        output.failure(error)
        code = error.exit_code
    output.finish()
    return code


def _call(arguments: list[str]) -> int:
    try:
        return app(arguments or ["--help"], prog_name="provision", standalone_mode=False) or 0
    except typer.Abort:
        print(file=sys.stderr)
        raise KeyboardInterrupt from None
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise NetworkOrDisk(f"{where}{error.strerror or error}", cause="disk") from error
    except Exception as error:
        # typer does not export the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        output.start("--json" in arguments)
        command = getattr(getattr(error, "ctx", None), "command_path", "provision")
        raise BadInput(error.format_message(), fix=f"{command} --help") from error
