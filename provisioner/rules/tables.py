"""Load the TOML tables in each package's data/ folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from provisioner import toml
from provisioner.findings import Severity
from provisioner.rules.versions import Span, Version

Row = dict[str, Any]


def data_folder(package: str) -> Path:
    return Path(__file__).parent.parent / package / "data"


@cache
def table(name: str, package: str = "rules") -> Row:
    """Load data/NAME.toml of one of our packages."""
    return toml.loads((data_folder(package) / f"{name}.toml").read_text(encoding="utf-8"))


def rows(name: str, key: str, **values: Version) -> list[Row]:
    """Return the rows whose spans hold the values. A row with a span for an unknown value does not apply."""
    return [row for row in table(name)[key] if holds(row, **values)]


def holds(row: Row, **values: Version) -> bool:
    return all(value and value in span(row[field]) for field, value in values.items() if field in row)


@cache
def span(text: str) -> Span:
    return Span.parse(text)


def severity(guessed: object) -> Severity:
    """Return "warning" for a limit that no source states, and "error" otherwise."""
    return "warning" if guessed else "error"


@dataclass(frozen=True, kw_only=True)
class Cause:
    id: str
    platform: Literal["linux", "windows", "both"]
    summary: str
    sign: str
    """What a person sees when it happens."""
    fix: str
    """The direct fix, in the user's present environment."""
    when: Mapping[str, str] = field(default_factory=dict)
    """Wordings of the fix for particular situations."""
    mended_by: Literal["", "toolchain", "port", "stack"] = ""
    repaired: Literal["", "torch", "import"] = ""
    """Whether `fix --python` mends it: by installing a torch, or where an import shows it."""


@cache
def causes() -> Mapping[str, Cause]:
    """Return the causes by id, the most common first."""
    return {name: Cause(id=name, **row) for name, row in table("causes").items()}
