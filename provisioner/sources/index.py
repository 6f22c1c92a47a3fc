"""Python indexes: where they are, and the files that they offer."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.version import Version as Release

from provisioner.redact import refuse_credentials
from provisioner.rules.requirement_syntax import MACHINES, full_python_version, parse_limits
from provisioner.rules.versions import Version

# What pixi assumes of a Linux machine.
ASSUMED_GLIBC = (2, 28)


@dataclass(frozen=True)
class Source:
    url: str
    """Without a user and password. A folder has a file: URL."""
    flat: bool = False
    """Whether it lists every package's files together, as pip's --find-links does."""
    place: str = field(default="", compare=False)
    """The setting or the line that names it."""
    needs_consent: bool = field(default=False, compare=False)
    personal: bool = field(default=False, compare=False)
    """Whether only this user's settings name it, and nothing that a team shares."""
    may_be_absent: bool = field(default=False, compare=False)
    """Whether it is a page that its makers publish only for some stacks."""

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")


@dataclass(frozen=True, kw_only=True)
class Indexes:
    """What one tool's settings name, or several tools' together. With no `main`, the default index is the main one."""

    extra: tuple[Source, ...] = ()
    main: tuple[Source, ...] = ()
    no_index: bool = False
    """Whether the default index is ruled out, even with no `main`."""
    pinned: Mapping[str, Source] = field(default_factory=dict)
    """By name, the packages that may come from one source only."""
    displaced: tuple[Source, ...] = ()
    """The main indexes that a repository's files replace. They still serve the stack's own wheels."""
    makers: tuple[Source, ...] = ()
    """Public pages of wheels for one torch or CUDA. They hide no other index, and a lock does not use them."""
    logins: Mapping[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """The user and password that were in each URL."""

    @property
    def identity(self) -> str:
        """A text that changes with the places that a package could come from."""
        return ascii([self.no_index, [source.url for source in self.sources], sorted(self.pinned)])

    @property
    def sources(self) -> tuple[Source, ...]:
        return (*self.extra, *self.main, *self.pinned.values())


@dataclass(frozen=True, kw_only=True)
class File:
    """A wheel, or with no tags a source archive."""

    release: Release
    tags: frozenset[Tag]
    url: str
    hashes: Mapping[str, str] = field(default_factory=dict, compare=False)
    """By algorithm, as the index states them."""
    requires_python: str = ""
    has_metadata: bool = False
    """Whether the index serves its metadata as a file."""
    uploaded: datetime | None = None
    yanked: bool = False

    @property
    def name(self) -> str:
        return unquote(self.url.rpartition("/")[2])

    @property
    def stated_hashes(self) -> list[str]:
        """The best hash that its index states, as ALGORITHM:DIGEST, if it states one."""
        known = (name for name in ("sha256", "sha512", "sha384", "sha224", "sha1", "md5") if name in self.hashes)
        return [f"{name}:{self.hashes[name]}" for name in known][:1]

    def runs_on(self, platform: str, glibc: Version = ()) -> bool:
        """Return whether a wheel is for a platform. `glibc` counts where it is newer than pixi assumes."""
        if {"any", "win_amd64" if platform == "win-64" else f"linux_{MACHINES[platform]}"} & self._platforms:
            return True
        return () < self.oldest_glibc(platform) <= max(glibc, ASSUMED_GLIBC)

    def oldest_glibc(self, platform: str) -> Version:
        """Return the glibc that a wheel needs, or () unless it is a manylinux wheel for this platform."""
        pattern = rf"manylinux(?:[0-9]+|_([0-9]+)_([0-9]+))_{MACHINES[platform]}"
        matches = filter(None, (re.fullmatch(pattern, name) for name in self._platforms))
        return min(((int(match[1] or 2), int(match[2] or 17)) for match in matches), default=())

    def suits(self, python: Version) -> bool:
        """Return whether an ordinary CPython of this minor version can install it."""
        fits = not self.tags or any((tag.interpreter, tag.abi) in _python_tags(python[:2]) for tag in self.tags)
        return fits and _allows(self.requires_python, python)

    @property
    def _platforms(self) -> set[str]:
        return {tag.platform for tag in self.tags}


class Index(Protocol):
    """What choosing a stack asks. Each method raises Unreachable."""

    def index_of(self, name: str) -> str:
        """Return the URL of the index that a package of the stack comes from."""

    def wheels(self, name: str, index: str = "") -> list[File]:
        """Return the released wheels that are not yanked: on one index, or else wherever the name belongs."""

    def requirements(self, wheel: File) -> list[Requirement] | None:
        """Return None where the server gives no way to read them short of the whole wheel."""

    def size(self, url: str) -> int:
        """Return a file's size, or 0 where its server does not tell."""

    def is_default(self) -> bool:
        """Return whether the default index is the only one that serves the stack."""


def choose_file(files: Sequence[File], limits: SpecifierSet) -> File | None:
    """Return the newest that the limits allow, as pip would: a wheel before an archive, and yanked only if pinned."""
    pinned = any(clause.operator in ("==", "===") and "*" not in clause.version for clause in limits)
    offered = [file for file in files if pinned or not file.yanked]
    allowed = set(limits.filter(file.release for file in offered))
    return max(
        (file for file in offered if file.release in allowed),
        key=lambda file: (not file.yanked, file.release, bool(file.tags)),
        default=None,
    )


def is_public(name: str) -> bool:
    """Return whether a package is one of the stack's, whose names nobody has for their own."""
    return bool(re.fullmatch(r"pip|setuptools|wheel|numpy|torch(vision|audio)?|triton|cuda-toolkit|nvidia-.*", name))


def local_path(url: str) -> Path:
    from urllib.request import url2pathname

    parts = urlsplit(url)
    share = f"//{parts.netloc}" if parts.netloc not in ("", "localhost") else ""
    return Path(url2pathname(share + parts.path))


@cache
def default_index() -> str:
    """Return PyPI's URL."""
    from unearth import PackageFinder

    return PackageFinder().sources[0]["url"].rstrip("/")


def pytorch_index(cuda: Version = ()) -> str:
    """Return PyTorch's own index for one CUDA minor, or the folder that holds them all."""
    root = os.environ.get("PROVISION_TORCH_INDEX", "").strip()
    refuse_credentials(root)
    if not root:
        from torchruntime.installer import get_install_commands

        root = get_install_commands("cu128", ["torch"])[0][-1].removesuffix("cu128")
    return root.rstrip("/") + (f"/cu{cuda[0]}{cuda[1]}" if cuda else "")


@cache
def _python_tags(python: Version) -> set[tuple[str, str]]:
    own = f"cp{python[0]}{python[1]}"
    tags = (*cpython_tags(python, [own], ["any"]), *compatible_tags(python, own, ["any"]))
    return {(tag.interpreter, tag.abi) for tag in tags}


@cache
def _allows(requires_python: str, python: Version) -> bool:
    return full_python_version(python[:2]) in parse_limits(requires_python)
