"""Options that several commands share."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Annotated

from typer import Option

from provisioner.errors import BadInput
from provisioner.rules.stack import PLATFORMS

if TYPE_CHECKING:
    from provisioner.workflows.context import Context

Json = Annotated[bool, Option("--json", help="Print one JSON object; progress goes to standard error.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each command that is run, and tools' own output.")]
Offline = Annotated[bool, Option("--offline", help="Use only what is cached.")]
Stack = Annotated[
    str | None,
    Option("--stack", metavar="NAME", help="One of several stacks. Default: the one that suits this machine."),
]
NoVerify = Annotated[bool, Option("--no-verify", help="Install, but do not verify by compiling.")]
FindLinks = Annotated[
    list[str] | None,
    Option("--find-links", "-f", metavar="PLACE", help="A folder or page of prebuilt wheels to consider. Repeatable."),
]
InstallMsvc = Annotated[
    bool, Option("--install-msvc", help="On Windows, install MSVC if none fits. Accepts Microsoft's licence.")
]


def _value(name: str, metavar: str, about: str, *choices: str) -> object:
    """Declare an option that takes a value. The shell completes `choices`."""
    return Option(name, metavar=metavar, help=about, autocompletion=(lambda: list(choices)) if choices else None)


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The options of every command that may download or install a toolchain."""

    install_msvc: InstallMsvc = False
    offline: Offline = False
    verbose: Verbose = False

    def make_context(self, *, yes: bool = False, dry_run: bool = False, verify: bool = True) -> "Context":
        from provisioner.cli.terminal import Terminal
        from provisioner.workflows.context import Context

        return Context(
            reporter=Terminal(),
            offline=self.offline,
            install_msvc=self.install_msvc,
            yes=yes,
            dry_run=dry_run,
            verify=verify,
        )


@dataclass(frozen=True, kw_only=True)
class PythonOptions(CommonOptions):
    """The options of the commands that can take an existing Python in place of a project."""

    python: Annotated[
        str | None, _value("--python", "EXE", "A Python that has torch, or its environment's folder.")
    ] = None
    stack: Stack = None
    gpu: Annotated[list[str], _value("--gpu", "GPU", "With --python: a name or a capability. Repeatable.")] = field(
        default_factory=list
    )
    toolkit: Annotated[
        str, _value("--toolkit", "SOURCE", "With --python: conda-forge, nvidia, system, or a folder.")
    ] = ""
    yes: Annotated[bool, Option("--yes", "-y", help="Consent to makers' pages and NVIDIA's channel.")] = False

    def __post_init__(self) -> None:
        refuse_stack_with_python(self.stack, self.python)


@dataclass(frozen=True, kw_only=True)
class FixOptions(PythonOptions):
    yes: Annotated[bool, Option("--yes", "-y", help="Make the repairs, and consent to their sources.")] = False


@dataclass(frozen=True, kw_only=True)
class ChangeOptions(CommonOptions):
    """The options of the commands that change a project."""

    dry_run: Annotated[bool, Option("--dry-run", help="Show the stack, and write nothing.")] = False
    no_install: Annotated[bool, Option("--no-install", help="Write and lock, but do not install.")] = False
    no_verify: NoVerify = False
    yes: Annotated[bool, Option("--yes", "-y", help="Consent to other channels and indexes, if needed.")] = False
    as_json: Json = False


@dataclass(frozen=True, kw_only=True)
class PackageOptions(ChangeOptions):
    """The options of the commands that may bring CUDA packages into a project."""

    find_links: FindLinks = None
    force: Annotated[bool, Option("--force", help="Compile CUDA packages, even where a prebuilt one fits.")] = False


@dataclass(frozen=True, kw_only=True)
class StackOptions(PackageOptions):
    """The options of create and update."""

    stack: Annotated[str | None, _value("--stack", "NAME", "A further stack of this name, or the one to change.")] = (
        None
    )
    cuda: Annotated[
        str | None, _value("--cuda", "VERSION", "Such as 12, 12.9 or cu129. Default: the newest that fits.")
    ] = None
    torch: Annotated[str | None, _value("--torch", "VERSION", "Default: the newest that fits.")] = None
    torch_from: Annotated[
        str | None,
        _value(
            "--torch-from", "SOURCE", "conda or wheels. Default: conda where it meets every need.", "conda", "wheels"
        ),
    ] = None
    python: Annotated[str | None, _value("--python", "VERSION", "Default: the nearest to 3.12.")] = None
    gcc: Annotated[str | None, _value("--gcc", "VERSION", "Default: 12 or older, where it fits.")] = None
    driver: Annotated[
        str | None, _value("--driver", "VERSION", "The NVIDIA driver that it has to run on. Default: this machine's.")
    ] = None
    toolkit: Annotated[
        str | None, _value("--toolkit", "SOURCE", "Where nvcc comes from: conda-forge, nvidia, system, or a folder.")
    ] = None
    platform: Annotated[
        list[str], _value("--platform", "NAME", "linux-64, win-64 or linux-aarch64. Repeatable.", *PLATFORMS)
    ] = field(default_factory=list)
    gpu: Annotated[list[str], _value("--gpu", "GPU", 'A name ("RTX 4090") or a capability (8.9). Repeatable.')] = field(
        default_factory=list
    )
    package: Annotated[list[str], _value("--with", "SPEC", "One more conda package. Repeatable.")] = field(
        default_factory=list
    )
    channel: Annotated[
        list[str], _value("--channel", "NAME", "One more channel, with consent to use it. Repeatable.")
    ] = field(default_factory=list)
    scan: Annotated[bool | None, Option("--scan/--no-scan", help="Fit the stack to the sources here. Default: on.")] = (
        None
    )
    ccache: Annotated[bool | None, Option("--ccache/--no-ccache", help="Cache compiles on Linux. Default: on.")] = None
    requirements: Annotated[
        bool | None,
        Option("--requirements/--no-requirements", help="Lock the repository's own. Default: on in a new project."),
    ] = None
    port: Annotated[
        bool | None, Option("--port/--no-port", help="Build copies of old sources that are fitted to the stack.")
    ] = None
    entry: Annotated[
        list[str], _value("--entry", "FILE", "A script or module that must import. Repeatable. Default: found.")
    ] = field(default_factory=list)
    build: Annotated[bool, Option("--build/--no-build", help="Build the extensions too. Default: off.")] = False


def refuse_stack_with_python(stack: str | None, python: str | None) -> None:
    if stack is not None and python is not None:
        raise BadInput("--stack names a project's stack, so it does not go with --python")


def as_typed(*more: str) -> str:
    """Return the user's own command with more flags."""
    from provisioner.process import quote

    return quote(["provision", *sys.argv[1:], *more])


def with_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of its `options` dataclass. The help lists inherited fields last."""
    own = dict(inspect.signature(function).parameters)
    group = own.pop("options").annotation
    names = list(dict.fromkeys(name for base in group.__mro__ for name in inspect.get_annotations(base)))
    fields = inspect.signature(group).parameters
    added = [fields[name].replace(default=False if fields[name].default is False else None) for name in names]

    @wraps(function)
    def command(**values: object) -> None:
        given = {name: value for name in names if (value := values.pop(name)) is not None}
        function(options=group(**given), **values)

    command.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*own.values(), *added)}
    return command
