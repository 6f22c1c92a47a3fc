"""Options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object; progress goes to standard error.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each command that is run, and tools' own output.")]
Offline = Annotated[bool, Option("--offline", help="Use only what is cached.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Install, but do not verify by compiling.")]
InstallMsvc = Annotated[
    bool, Option("--install-msvc", help="On Windows, install MSVC if none fits. Accepts Microsoft's licence.")
]

# For the commands that can take a Python that exists, in place of a project.
PythonOption = Annotated[
    str | None,
    Option("--python", metavar="EXE", help="A Python that has torch, or its environment's folder."),
]
GpuOption = Annotated[
    list[str] | None,
    Option("--gpu", metavar="GPU", help="With --python: a name or a capability. Repeatable."),
]
ToolkitOption = Annotated[
    str,
    Option("--toolkit", metavar="SOURCE", help="With --python: conda-forge, nvidia, system, or a folder."),
]
YesOption = Annotated[bool, Option("--yes", "-y", help="With --python: consent to NVIDIA's channel, if needed.")]

# For the commands that change a project.
DryRun = Annotated[bool, Option("--dry-run", help="Show the stack, and write nothing.")]
NoInstall = Annotated[bool, Option("--no-install", help="Write and lock, but do not install.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Consent to other channels and indexes, if needed.")]


def _value(name: str, metavar: str, about: str) -> object:
    """Declare an option that takes a value."""
    return Option(name, metavar=metavar, help=about)


@dataclass(frozen=True, kw_only=True)
class StackOptions:
    """The options of create and update. add and remove take some of them."""

    cuda: Annotated[
        str | None, _value("--cuda", "VERSION", "Such as 12, 12.9 or cu129. Default: the newest that fits.")
    ] = None
    torch: Annotated[str | None, _value("--torch", "VERSION", "Default: the newest that fits.")] = None
    torch_from: Annotated[
        str | None, _value("--torch-from", "SOURCE", "conda or wheels. Default: conda where it meets every need.")
    ] = None
    python: Annotated[str | None, _value("--python", "VERSION", "Default: the nearest to 3.12.")] = None
    gcc: Annotated[str | None, _value("--gcc", "VERSION", "Default: 12 or older, where it fits.")] = None
    toolkit: Annotated[
        str | None, _value("--toolkit", "SOURCE", "Where nvcc comes from: conda-forge, nvidia, system, or a folder.")
    ] = None
    platform: Annotated[list[str], _value("--platform", "NAME", "linux-64, win-64 or linux-aarch64. Repeatable.")] = (
        field(default_factory=list)
    )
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
    build: Annotated[bool, Option("--build/--no-build", help="Build the extensions too. Default: off.")] = False
    dry_run: DryRun = False
    no_install: NoInstall = False
    no_verify: NoVerify = False
    yes: Yes = False
    install_msvc: InstallMsvc = False
    offline: Offline = False
    as_json: Json = False
    verbose: Verbose = False


def with_stack_options(function: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field as a parameter, and give the function all of them as its `options`."""

    @wraps(function)
    def command(**values: object) -> None:
        given = {each.name: values.pop(each.name) for each in fields(StackOptions)}
        function(options=StackOptions(**{name: value for name, value in given.items() if value is not None}), **values)  # type: ignore[arg-type]

    own = [each for each in inspect.signature(function).parameters.values() if each.name != "options"]
    added = [
        each.replace(default=False if each.default is False else None)
        for each in inspect.signature(StackOptions).parameters.values()
    ]
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return command
