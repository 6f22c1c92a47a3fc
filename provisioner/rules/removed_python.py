"""The table of names that Python and its libraries have removed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from packaging.requirements import Requirement

from provisioner.rules.requirement_syntax import parse_release
from provisioner.rules.tables import table


@dataclass(frozen=True, kw_only=True, eq=False)
class RemovedName:
    name: str
    gone: Requirement
    equivalent: str = ""
    """An expression that means exactly the same, if there is one."""
    advice: str = ""
    hold: bool = False
    """Whether its package is to be held at a release that still has it."""

    @property
    def first(self) -> str:
        """The first release without it."""
        return next(clause.version for clause in self.gone.specifier if clause.operator == ">=")

    @property
    def since(self) -> str:
        return f"{self.gone.name} {self.first}"

    @property
    def last_python(self) -> str:
        """The last Python that has it, where Python itself removed it."""
        if self.gone.name != "python":
            return ""
        major, minor = map(int, self.first.split("."))
        return f"{major}.{minor - 1}"

    def is_gone(self, installed: Mapping[str, str]) -> bool:
        release = parse_release(installed.get(self.gone.name, ""))
        return release is not None and self.gone.specifier.contains(release, True)


@cache
def removed_names() -> dict[str, RemovedName]:
    found: dict[str, RemovedName] = {}
    for row in table("removed_python")["removed"]:
        gone = Requirement(row["gone"])
        found |= {
            name: RemovedName(name=name, gone=gone, equivalent=text) for name, text in row.get("exact", {}).items()
        }
        for name, text in row.get("inexact", {}).items():
            found[name] = RemovedName(name=name, gone=gone, advice=text, hold=row.get("hold", False))
    return found


def removed_name(used: str) -> RemovedName | None:
    """Return the row for a dotted name, or for the module or object that it is part of."""
    parts, rows = used.split("."), removed_names()
    starts = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((rows[name] for start in starts for name in (start, f"{start}.*") if name in rows), None)


def equivalents(names: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Pair each of these names that has an exact equivalent with it."""
    rows = filter(None, map(removed_names().get, sorted(names)))
    return tuple((row.name, row.equivalent) for row in rows if row.equivalent)
