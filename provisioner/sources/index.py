"""Python indexes: the wheels that a project has there, and what each requires. No whole wheel is downloaded."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Protocol

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.version import Version as Release

from provisioner.redact import refuse_credentials
from provisioner.rules.versions import Version, dotted, version

_MACHINES = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}
# What pixi assumes of a Linux machine.
_GLIBC = (2, 28)


@dataclass(frozen=True, kw_only=True)
class WheelFile:
    release: Release
    tags: frozenset[Tag]
    url: str
    sha256: str = ""
    requires_python: str = ""
    has_metadata: bool = False
    """Whether the index serves its metadata as a file."""
    uploaded: datetime | None = None

    def runs_on(self, platform: str) -> bool:
        return any(_platform_fits(tag.platform, platform) for tag in self.tags)

    def suits(self, python: Version) -> bool:
        """Whether an ordinary CPython of this minor version can install it."""
        return any(_python_fits(tag, python) for tag in self.tags) and _allows(self.requires_python, python)


class Index(Protocol):
    def wheels(self, index: str, project: str) -> list[WheelFile]:
        """The released wheels that are not yanked. Raises Unreachable."""

    def has(self, index: str, project: str) -> bool: ...

    def requirements(self, wheel: WheelFile) -> list[Requirement] | None:
        """None where the server gives no way to read them short of the whole wheel."""


@cache
def default_index() -> str:
    """PyPI's."""
    from unearth import PackageFinder

    return PackageFinder().sources[0]["url"].rstrip("/")


def pytorch_index(cuda: Version = ()) -> str:
    """PyTorch's own index for one CUDA minor, or the folder that holds them all."""
    root = os.environ.get("PROVISION_TORCH_INDEX", "").strip()
    refuse_credentials(root)
    if not root:
        from torchruntime.installer import get_install_commands

        root = get_install_commands("cu128", ["torch"])[0][-1].removesuffix("cu128")
    return root.rstrip("/") + (f"/cu{cuda[0]}{cuda[1]}" if cuda else "")


def applying(requirements: Sequence[Requirement], platform: str, python: Version) -> list[Requirement]:
    """Those whose markers hold on a platform."""
    windows = platform.startswith("win")
    markers = {
        "os_name": "nt" if windows else "posix",
        "sys_platform": "win32" if windows else "linux",
        "platform_system": "Windows" if windows else "Linux",
        "platform_machine": _MACHINES.get(platform, "AMD64"),
        "python_version": dotted(python[:2]),
        "python_full_version": dotted((*python[:2], 99)),
        "extra": "",
    }
    return [needed for needed in requirements if not needed.marker or needed.marker.evaluate(markers)]


@cache
def _platform_fits(tag: str, platform: str) -> bool:
    if tag == "any" or platform not in _MACHINES:
        return tag in ("any", "win_amd64")
    match = re.fullmatch(rf"(?:linux|manylinux[0-9]+|manylinux_([0-9]+)_([0-9]+))_{_MACHINES[platform]}", tag)
    return bool(match and (not match[1] or (int(match[1]), int(match[2])) <= _GLIBC))


def _python_fits(tag: Tag, python: Version) -> bool:
    own = f"cp{python[0]}{python[1]}"
    if tag.abi == "abi3":
        return version(f"3.{tag.interpreter[3:]}") <= python[:2]
    return tag.interpreter in (own, "py3") and tag.abi in (own, "none")


@cache
def _allows(requires_python: str, python: Version) -> bool:
    try:
        return dotted((*python[:2], 99)) in SpecifierSet(requires_python)
    except InvalidSpecifier:
        return True
