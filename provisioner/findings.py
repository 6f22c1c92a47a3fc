"""What every check reports."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault: what is wrong, what shows it, and what to do. `evidence` and `fix` may hold several lines."""

    cause: str
    severity: Severity = "error"
    summary: str
    evidence: str = ""
    fix: str = ""
    """A line that starts with "or" opens an alternative."""

    def as_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Finding)}

    def with_fix(self, fix: str) -> "Finding":
        """Return the finding with another fix, and so without any repair that it carried."""
        return replace(Finding(**self.as_json()), fix=fix)


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    """Drop repeats and put errors before warnings, otherwise keeping the order."""
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")


def join_lines(*parts: str) -> str:
    """Join the parts that are not empty, one to a line."""
    return "\n".join(filter(None, parts))


def label_fix(fix: str) -> list[tuple[str, str]]:
    """Split a fix into its first choice, labelled "try", and its alternatives, labelled " or". Lines are aligned."""
    choices = re.split(r"(?:^|\n)or[:,]? ", fix)
    return [
        (" or" if index else "try", choice.replace("\n", "\n     "))
        for index, choice in enumerate(filter(None, choices))
    ]
