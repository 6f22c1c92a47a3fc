"""Fixes that a program can carry out. Each knows the command with which a person would do the same."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from provisioner.findings import Finding, join_lines
from provisioner.process import quote


@dataclass(frozen=True, kw_only=True)
class AddPackages:
    """Add packages to the project."""

    names: tuple[str, ...]
    """Known CUDA packages, which come from wherever a build fits."""
    from_pypi: tuple[str, ...] = ()

    @property
    def command(self) -> str:
        lists = ((("--pypi",), self.from_pypi), ((), self.names))
        return "\n".join(quote(["provision", "add", *flags, *names]) for flags, names in lists if names)


@dataclass(frozen=True, kw_only=True)
class FixPython:
    """Mend a Python that provision did not make."""

    python: Path
    gpus: tuple[str, ...] = ()
    """Those that it is for, and that this machine does not have."""

    @property
    def command(self) -> str:
        return quote(
            ["provision", "fix", "--python", self.python, *(word for gpu in self.gpus for word in ("--gpu", gpu))]
        )


@dataclass(frozen=True, kw_only=True)
class InstallTorch:
    """Install a torch wheel into a Python that provision did not make."""

    python: Path
    version: tuple[int, ...]
    """A release, or only its minor."""
    cuda: tuple[int, ...]
    names: tuple[str, ...]
    """torch, and the installed packages that must match it, such as torchvision."""
    index: str
    """Empty for the user's own index."""
    replaces_torch: bool
    has_pip: bool
    """uv makes environments without it."""

    @property
    def command(self) -> str:
        python = str(self.python)
        installer = [python, "-m", "pip", "install"] if self.has_pip else ["uv", "pip", "install", "--python", python]
        force = ["--force-reinstall"] if self.replaces_torch else []
        index = ["--index-url", self.index] if self.index else []
        release = ".".join(map(str, self.version)) + ".*" * (len(self.version) < 3)
        return quote([*installer, *force, f"torch=={release}", *self.names[1:], *index])


Action = Literal["add", "hold", "restore", "record", "leave-out"]
PythonAction = Literal["install", "build", "rebuild", "reinstall", "remove", "upgrade", "copy"]
"""What only a Python of the user's gets."""


@dataclass(frozen=True, kw_only=True)
class RecordedRepair:
    """One change. A project keeps it, so that a teammate repeats it without a search."""

    action: Action | PythonAction
    target: str
    """A line of a requirements file, a removed name, a folder or a package's name."""
    why: str = ""

    @property
    def key(self) -> str:
        return f"{self.action} {self.target}"


Repair = AddPackages | FixPython


@dataclass(frozen=True, kw_only=True)
class RepairableFinding(Finding):
    """A finding whose `fix` opens with the command of its repair. `with_repair` makes one."""

    repair: Repair


def with_repair(finding: Finding, repair: Repair | None) -> Finding:
    """Return the finding with a repair, if there is one. Its own `fix` follows the repair's command."""
    if repair is None:
        return finding
    advised = finding.with_fix(join_lines(repair.command, finding.fix))
    return RepairableFinding(**advised.as_json(), repair=repair)
