"""Read Python requirements, version limits and environment markers, in one way for every command."""

import re
from collections.abc import Iterable, Mapping

from packaging.markers import InvalidMarker, Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion
from packaging.version import Version as Release

from provisioner.rules.versions import Version, dotted

MACHINES = {"linux-64": "x86_64", "linux-aarch64": "aarch64", "win-64": "AMD64"}
_CLAUSE = re.compile(r"(===?|~=|!=|<=?|>=?|[=^~])?\s*v?([0-9][\w.!]*)[^\s,|]*")


def parse_requirement(text: str) -> Requirement | None:
    """Return None for text that pip would not understand."""
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def parse_requirements(texts: Iterable[object]) -> list[Requirement]:
    """Return those that pip would understand. pip and pixi report the others themselves."""
    return [requirement for text in texts if (requirement := parse_requirement(str(text)))]


def name_in(requirement: str) -> str:
    """Return the name that a pip or conda requirement starts with, as it is spelled. The rest need not be valid."""
    return re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0]


def parse_release(text: str) -> Release | None:
    try:
        return Release(text)
    except InvalidVersion:
        return None


def parse_limits(text: str) -> SpecifierSet:
    """Read limits such as ">=1.2,<2". Those that are not valid allow every version."""
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        return SpecifierSet()


def split_clauses(limits: str) -> list[tuple[str, str]]:
    """Split pip's, conda's or Poetry's limits into signs and versions: "==1.2.*" gives [("==", "1.2")]."""
    return [(sign, number.rstrip(".")) for sign, number in _CLAUSE.findall(limits)]


def full_python_version(python: Version) -> str:
    """Return three numbers. Where the patch release is not known, it is taken to be the latest."""
    return dotted(python if len(python) > 2 else (*python, 99))


def marker_environment(platform: str, python: Version) -> dict[str, str]:
    """Return the values that markers test, for a conda platform and a Python."""
    windows = platform.startswith("win")
    return {
        "os_name": "nt" if windows else "posix",
        "sys_platform": "win32" if windows else "linux",
        "platform_system": "Windows" if windows else "Linux",
        "platform_machine": MACHINES.get(platform, ""),
        "python_version": dotted(python[:2]),
        "python_full_version": full_python_version(python),
    }


def marker_holds(marker: Marker | str | None, environment: Mapping[str, str], extra: str = "") -> bool | None:
    """Evaluate a marker. An empty one holds, and one that pip would not understand gives None."""
    try:
        if isinstance(marker, str):
            marker = Marker(marker.strip()) if marker.strip() else None
        return not marker or marker.evaluate({**environment, "extra": extra})
    except (InvalidMarker, UndefinedComparison, UndefinedEnvironmentName, RecursionError):
        return None


def select_for_platform(
    requirements: Iterable[Requirement], platform: str, python: Version, extras: Iterable[str] = ()
) -> list[Requirement]:
    """Return the requirements whose markers hold on a platform, for the latest patch release of a Python."""
    environment, chosen = marker_environment(platform, python[:2]), ("", *extras)
    return [each for each in requirements if any(marker_holds(each.marker, environment, extra) for extra in chosen)]


def public_clauses(requirement: Requirement) -> list[str]:
    """Return a requirement's limits without local versions: "==2.5.1+cu118" gives "==2.5.1"."""
    return [str(clause).partition("+")[0] for clause in requirement.specifier]
