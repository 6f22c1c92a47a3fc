"""Fetch the build tools that a Python lacks. They go into the user's cache, and only the build sees them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.extensions import pip
from provisioner.extensions.requirements import Installed, applicable, sort_requirements
from provisioner.extensions.session import Session
from provisioner.findings import Finding
from provisioner.folders import user_cache
from provisioner.rules.known_packages import build_tools
from provisioner.rules.stack import COMPANIONS
from provisioner.rules.versions import version
from provisioner.state import appearing_whole, content_digest

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

log = logging.getLogger(__name__)

# What is compiled against these has to be compiled against the installed ones, whatever version the package names.
_COMPILED_AGAINST = ("torch", "numpy", *COMPANIONS)


def lacking_tools(declared: Sequence[str], imported: set[str], installed: Installed) -> tuple[list[str], list[Finding]]:
    """Return the tools to fetch, from those declared and those that setup.py imports, and warnings about torch."""
    implied = [name for module, name in build_tools().items() if module in imported]
    lacking, torch = [], []
    for requirement in applicable(
        [*declared, *implied, *_setuptools(declared, imported, installed)], installed.markers
    ):
        name = canonicalize_name(requirement.name)
        requirement.marker = None
        if name in ("torch", *COMPANIONS):
            torch.append(str(requirement))
        elif name in installed.programs and name not in implied:
            continue
        elif not installed.satisfies(requirement) and not (name in _COMPILED_AGAINST and name in installed.versions):
            lacking.append(str(requirement))
    return sorted(set(lacking)), sort_requirements(torch, installed).warnings


def _setuptools(declared: Sequence[str], imported: set[str], installed: Installed) -> list[str]:
    """Return the setuptools and wheel to fetch.

    DIST_EXTRA_CONFIG came with 65.4, bdist_wheel with 70.1, and pkg_resources left with 82.
    """
    wishes = [wish for wish in applicable(declared, installed.markers) if wish.name.lower() == "setuptools"]
    if not all(wish.specifier.contains("81") or wish.specifier.contains("99") for wish in wishes):
        return ["wheel"]
    if not all(wish.specifier.contains("81") for wish in wishes):
        return []
    # torch up to 2.1 imports `packaging` from pkg_resources.
    if () < version(installed.versions.get("torch", "")) < (2, 2):
        return ["setuptools>=65.4,<70", "wheel"]
    wanted = "setuptools>=65.4,<82" if "pkg_resources" in imported else "setuptools>=65.4"
    if not installed.satisfies(Requirement(wanted)):
        return ["setuptools>=70.1,<82"]
    return [] if installed.satisfies(Requirement("setuptools>=70.1")) else ["wheel"]


def tools_folder(session: Session, requirements: Sequence[str], index: "IndexClient") -> Path:
    """Return a folder for sys.path with these tools, and whatever they need that the Python lacks."""
    identity = ascii([str(session.environment.python), session.python.version, requirements, index.indexes.identity])
    folder = user_cache() / "build-tools" / content_digest(identity, 16)
    if folder.is_dir():
        return folder
    # A tool may be another version of something installed, since it only stands in front of it during the build.
    installed = session.installed()
    free = replace(installed, locked=installed.locked & set(_COMPILED_AGAINST))
    pins = pip.resolve(session, requirements, free, index)
    log.info("fetching build tools, which stay outside the environment: %s", ", ".join(pins))
    with appearing_whole(folder) as draft:
        if pins:
            pip.install(session, pins, installed, index, target=draft)
    return folder
