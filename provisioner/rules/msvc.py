"""Which MSVC toolsets a stack accepts, with which flags, and what to ask of Microsoft's installer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from provisioner.findings import Finding
from provisioner.rules.cuda import WAIVED, nearest_release, release
from provisioner.rules.stack import Stack
from provisioner.rules.tables import rows, severity, span, table
from provisioner.rules.torch import floors
from provisioner.rules.versions import Span, Version, dotted, version

_COMPONENT = "Microsoft.VisualStudio.Component."

# It brings vcvarsall.bat, which a side-by-side toolset alone may not.
CORE_COMPONENT = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"


@dataclass(frozen=True, kw_only=True)
class Installation:
    """New Build Tools, or a change to the Visual Studio that is there. None of them restarts the machine."""

    verb: Literal["install", "modify", "repair"]
    components: tuple[str, ...] = ()
    toolset: Version = ()
    """The one that it adds, if any."""
    product: str = ""
    """The name of the Visual Studio to change, and below, its folder and its channel."""
    folder: str = ""
    channel: str = ""

    @property
    def arguments(self) -> list[str]:
        """For the bootstrapper where the verb is install, else for the installer's setup.exe."""
        added = [word for component in self.components for word in ("--add", component)]
        if self.verb == "install":
            workload = ["--add", table("msvc")["fresh"]["workload"], "--includeRecommended"]
            return ["--passive", "--wait", "--norestart", *workload, *added]
        channel = ["--channelId", self.channel] if self.channel else []
        return [self.verb, "--installPath", self.folder, *channel, *added, "--passive", "--norestart"]

    @property
    def winget_arguments(self) -> list[str]:
        return ["install", "-e", "--id", table("msvc")["fresh"]["winget"], "--override", " ".join(self.arguments)]

    @property
    def action(self) -> str:
        what = f"MSVC {dotted(self.toolset)}" if self.toolset else "a Windows SDK"
        return {
            "install": f"install Visual Studio {table('msvc')['fresh']['year']} Build Tools with {what}",
            "modify": f"add {what} to {self.product}",
            "repair": f"repair {self.product}",
        }[self.verb]

    @property
    def terms(self) -> str:
        """What a person has to know before agreeing."""
        installer = table("msvc")["installer"]
        return (
            f"It takes {installer['size'][self.verb]} and an administrator's approval, and does not restart Windows. "
            f"Going on accepts Microsoft's licence: {installer['licence']}"
        )


@dataclass(frozen=True, kw_only=True)
class ExitCode:
    says: str
    """Follows the words "Microsoft's installer"."""
    fix: str
    done: bool = False
    network_or_disk: bool = False


def exit_code(code: int) -> ExitCode:
    """Look up an exit code of the installer or of winget. Windows reports it as signed or as unsigned."""
    installer = table("msvc")["installer"]
    rows = (row for row in installer["exit"] if code % 2**32 in [known % 2**32 for known in row["codes"]])
    return ExitCode(**{name: value for name, value in next(rows, installer["other_exit"]).items() if name != "codes"})


@dataclass(frozen=True, kw_only=True)
class Component:
    """A toolset as the Visual Studio Installer names it."""

    toolset: Version
    id: str


def component_for(toolsets: Span, year: int) -> Component | None:
    """Return the best toolset in the range that this release of Visual Studio can add.

    An unknown year counts as 2022.
    """
    for row in table("msvc")["component"]:
        if version(row["msvc"]) in toolsets and (year or table("msvc")["fresh"]["year"]) in row["years"]:
            return Component(toolset=version(row["msvc"]), id=_COMPONENT + row["id"])
    return None


def new_build_tools(toolsets: Span) -> Installation | None:
    """Plan new Build Tools, for a machine with no Visual Studio that offers a toolset in the range."""
    component = component_for(toolsets, table("msvc")["fresh"]["year"])
    if not component:
        return None
    return Installation(verb="install", components=(component.id,), toolset=component.toolset)


def install_build_tools(toolsets: Span) -> str:
    """Say how to install Build Tools with a toolset in the range."""
    installation = new_build_tools(toolsets)
    if not installation:
        return f"add MSVC {toolsets} under Individual components in the Visual Studio Installer"
    *words, override = installation.winget_arguments
    return f'{installation.action}:\n  winget {" ".join(words)} "{override}"'


def sdk_component(year: int) -> str:
    name: str = table("msvc")["older_sdk_components"].get(str(year), table("msvc")["sdk_component"])
    return _COMPONENT + name


def known_toolsets() -> list[Version]:
    spans = [span(row["msvc"]) for row in table("msvc")["toolset"]]
    return [(14, minor) for toolsets in spans for minor in range(toolsets.low[1], toolsets.high[1] + 1)]


def toolset_range(stack: Stack) -> Span:
    """Return the MSVC toolsets that pass every rule, for a stack whose CUDA is known."""
    known = known_toolsets()
    fitting = [toolset for toolset in known if not any(msvc_within_limits(replace(stack, msvc=toolset)))]
    # A CUDA too old for this torch suits no toolset. Another rule says so, and nvcc's own range is what is left.
    fitting = fitting or [toolset for toolset in known if toolset in _nvcc_range(stack)[0]]
    low = fitting[0]
    if stack.torch_origin == "conda-forge":
        low = max(low, version(table("msvc")["conda_forge_floor"]))
    # Where the newest known toolset fits, later ones may too, as far as nvcc allows.
    return Span(low, _nvcc_range(stack)[0].high if fitting[-1] == known[-1] else fitting[-1])


@dataclass(frozen=True, kw_only=True)
class WindowsFlag:
    """A flag that torch does not pass, and that builds on Windows need."""

    name: str
    """What both spellings have in common."""
    nvcc: str
    cl: str
    cause: str
    needed_by: str
    """Such as "CUDA 13.0 with torch 2.10"."""
    patched: bool
    """Whether this build of torch has been mended, so that the flag is only harmless."""


def needed_flags(stack: Stack) -> Iterator[WindowsFlag]:
    parts = {"cuda": f"CUDA {dotted(stack.cuda[:2])}", "torch": f"torch {dotted(stack.torch[:2])}"}
    for row in rows("msvc", "flag", cuda=stack.cuda, torch=stack.torch):
        define = row.get("define")
        yield WindowsFlag(
            name=define or row["cl"].lstrip("/"),
            nvcc=f"-D{define}" if define else f"-Xcompiler={row['cl']}",
            cl=f"/D{define}" if define else row["cl"],
            cause=row["cause"],
            needed_by=" with ".join(text for part, text in parts.items() if part in row),
            patched="cuda" not in row and stack.torch_origin == "conda-forge" and stack.torch >= (2, 10),
        )


def windows_flags(stack: Stack) -> tuple[list[str], list[str]]:
    """Return the extra flags for nvcc, and for cl."""
    flags = list(needed_flags(stack))
    return [flag.nvcc for flag in flags], [flag.cl for flag in flags]


def msvc_within_limits(stack: Stack) -> Iterator[Finding]:
    if not stack.msvc:
        return
    toolset, cuda = dotted(stack.msvc[:2]), dotted(stack.cuda[:2])
    if stack.cuda:
        allowed, guessed = _nvcc_range(stack)
        if stack.msvc not in allowed:
            too_new = allowed.above(stack.msvc)
            waived = too_new and stack.nvcc_limits.any_compiler
            last = max(known for known in known_toolsets() if known in allowed)
            yield Finding(
                cause="msvc-too-new" if too_new else "msvc-too-old",
                severity=severity(guessed or waived),
                summary=f"MSVC {toolset} is too {'new' if too_new else 'old'} for CUDA {cuda}",
                evidence=f"nvcc {cuda} accepts toolsets {Span(allowed.low, last)}, whatever the year of Visual Studio"
                + (WAIVED if waived else ""),
                fix="add a toolset in that range with the Visual Studio Installer, or change the CUDA version",
            )
        for row in rows("msvc", "toolset", msvc=stack.msvc):
            if Span(version(row.get("stl_cuda", ""))).below(stack.cuda):
                yield Finding(
                    cause="msvc-stl-needs-newer-cuda",
                    severity=severity(row.get("guessed")),
                    summary=f"the standard library of MSVC {toolset} refuses CUDA {cuda}",
                    evidence=f"it needs CUDA {row['stl_cuda']} or newer (error STL1002)",
                    fix=f"add an older toolset to Visual Studio, or use CUDA {row['stl_cuda']} or newer",
                )
    floor = floors(stack.torch)
    if floor and stack.msvc < version(floor["msvc"]):
        yield Finding(
            cause="msvc-too-old",
            severity=severity("msvc" in floor.get("guessed", ())),
            summary=f"MSVC {toolset} is too old for torch {dotted(stack.torch[:2])}",
            evidence=f"torch {dotted(stack.torch[:2])} is C++{floor['std']}: it needs toolset {floor['msvc']} or newer",
            fix="add a newer toolset with the Visual Studio Installer",
        )


def _nvcc_range(stack: Stack) -> tuple[Span, bool]:
    """Return the toolsets that nvcc accepts, and whether that is a guess."""
    if stack.nvcc_limits.msvc:
        return stack.nvcc_limits.msvc, False
    row = nearest_release(stack.cuda)
    allowed = span(row["msvc"])
    if not release(stack.cuda):
        return allowed, True
    if not row.get("msvc_guessed"):
        return allowed, False
    stated = [other for other in table("cuda")["release"] if other is row or not other.get("msvc_guessed")]
    at = stated.index(row)
    neighbours = [span(other["msvc"]).high for other in stated[max(at - 1, 0) : at + 2]]
    return allowed, neighbours != [allowed.high] * 3
