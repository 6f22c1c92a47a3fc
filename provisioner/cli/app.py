"""The list of commands, and the one handler of their failures.

A command's module imports the library inside its function, so that --help and each command load only what they use.
Its docstring is its help, and ends with examples.
"""

import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from provisioner import __version__
from provisioner.cli import output
from provisioner.errors import BadInput, NetworkOrDisk, ProvisionError

# Each command, in the order of the help, with its module in commands/. Its function there is NAME_command.
COMMANDS = {
    "create": "project",
    "install": "install",
    "fix": "project",
    "build": "build",
    "run": "run",
    "shell": "run",
    "port": "build",
    "wheel": "build",
    "add": "project",
    "remove": "project",
    "update": "project",
    "check": "check",
    "verify": "check",
    "list": "project",
    "export": "install",
    "pack": "install",
    "doctor": "check",
    "explain": "check",
    "clean": "install",
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a repeated option that takes one value, since all but the last would be dropped."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in () if ctx.resilient_parsing else given:
            if given.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                ctx.fail(f"{option.opts[0]} is given more than once, and takes one value; run the command for each")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if each.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the parameters with their help alone. typer would add types, ranges and defaults."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for each in self.get_params(ctx):
            about = getattr(each, "help", "")
            if each.param_type_name == "argument":
                sections["Arguments"].append((str(each.metavar), about))
            elif record := each.get_help_record(ctx):
                sections["Options"].append((record[0], about))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Show the examples, without wrapping them."""
        formatter.write(f"\nExamples:{self.epilog}\n")


def _show_version(wanted: bool) -> None:
    if wanted:
        output.say(f"provision {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Build PyTorch CUDA extensions, with a toolchain that agrees.

    A stack is a set of CUDA, torch, Python and compiler versions that work together. Start with `provision create` in
    a repository, or with `provision doctor` for a Python that you already have.
    """


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Return the command line with these commands, importing only their modules."""
    app = typer.Typer(
        callback=_top_level,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in names:
        function = getattr(importlib.import_module(f"provisioner.cli.commands.{COMMANDS[name]}"), f"{name}_command")
        about, _, examples = (inspect.getdoc(function) or "").partition("\n\nExamples:")
        # The options after run's program belong to that program.
        settings = {"allow_interspersed_args": name != "run"}
        app.command(name, cls=_Command, help=about, epilog=examples, context_settings=settings)(function)
    return app


def invoke(arguments: list[str]) -> int:
    """Run a command line, print its failure or its JSON result, and return the exit code."""
    output.set_up()
    try:
        code = _call(arguments)
    except ProvisionError as error:
        output.failure(error)
        code = error.exit_code
    output.finish()
    return code


def _call(arguments: list[str]) -> int:
    app = make_app(COMMANDS.keys() & arguments[:1] or COMMANDS)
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
