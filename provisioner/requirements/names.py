"""Packages' names in conda and on PyPI, and how a pin is relaxed."""

import re
from collections.abc import Callable
from dataclasses import replace

from provisioner.project.requirements import FittedRequirement
from provisioner.rules.known_packages import is_standard, name_on_index
from provisioner.rules.requirement_syntax import split_clauses
from provisioner.rules.versions import Version, version


def is_part_of_python(name: str, python: Version) -> bool:
    """Return whether Python has it. PyPI's argparse and typing are old copies that hide Python's own."""
    return is_standard(name, python) or name == "pkg-resources"


def pypi_name(conda: str) -> str:
    """Return a conda package's name on PyPI, or "" if it is not the Python package of its name."""
    return re.sub(r"[_.]+", "-", name_on_index(conda))


def looser_limits(limits: str) -> list[str]:
    """Return ever looser limits: the same major version, anything newer, then anything.

    Staying within a major version matters most for NumPy, which wheels that were built for 1 cannot load in 2.
    """
    clauses = split_clauses(limits)
    floors = [number for sign, number in clauses if sign not in ("<", "<=", "!=")]
    if not floors:
        return [""] if limits else []
    floor = max(floors, key=version)
    next_major = version(floor)[0] + 1
    ceilings = [version(number)[:1] for sign, number in clauses if sign == "<"]
    exact = any(sign not in ("<", ">", ">=", "!=") for sign, _ in clauses)
    within_major = exact or any(ceiling < (next_major,) for ceiling in ceilings)
    steps = [*([f">={floor},<{next_major}"] if within_major else []), *([f">={floor}"] if exact or ceilings else [])]
    return [*steps, ""]


def is_capped(fitted: FittedRequirement) -> bool:
    return any(sign not in (">", ">=", "!=") for sign, _ in split_clauses(fitted.version))


def relax(fitted: FittedRequirement, why: str, fits: Callable[[str], bool] = lambda limits: True) -> FittedRequirement:
    """Give a requirement the first looser limits that fit, or leave it out if none do."""
    limits = next(filter(fits, looser_limits(fitted.version)), None)
    return leave_out(fitted, why) if limits is None else replace(fitted, version=limits, why=fitted.why or why)


def leave_out(fitted: FittedRequirement, why: str) -> FittedRequirement:
    return replace(fitted, status="left-out", why=why)
