"""Load the rules of data/rules.toml, from which both a project's needs and its edits follow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from provisioner.rules.stack import Stack, Subject
from provisioner.rules.tables import table
from provisioner.rules.versions import Span, version

_SUBJECTS: tuple[Subject, ...] = ("torch", "cuda", "gcc", "python")


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """The head of data/rules.toml explains each field."""

    id: str
    kind: str = "tokens"
    subject: Subject | None = None
    allowed: Span = Span()
    systems: frozenset[str] = frozenset({"linux", "windows"})
    why: str
    source: str = ""
    cause: str = "source-error"
    effect: str = "breaks"
    newer_only: bool = False
    with_torch: bool = False
    package: str = ""
    edits: Mapping[str, str] = field(default_factory=dict)
    find: Sequence[str] = ()
    but: Sequence[str] = ()
    hints: Sequence[str] = ()
    unless: Sequence[str] = ()
    include: Sequence[str] = ()
    helper: str = ""
    alias: str = "#define {old} {new}"
    alongside: str = ""
    given_by: Sequence[str] = ()
    not_given_by: Sequence[str] = ()

    def applies(self, stack: Stack) -> bool:
        """Tell whether a stack breaks on such code.

        An unknown version counts as the newest, and an unknown platform as any.
        """
        if stack.platform and system_of(stack) not in self.systems:
            return False
        if self.subject is None or self.subject == "package":
            return True
        value = getattr(stack, self.subject)
        return value not in self.allowed if value else bool(self.allowed.high)

    def counts_in(self, text: str) -> bool:
        hinted = not self.hints or any(hint in text for hint in self.hints)
        return hinted and not any(word in text for word in self.unless)

    def is_sure(self, stack: Stack) -> bool:
        """Tell whether the stack names the version that the rule is about."""
        return self.subject in (None, "package") or bool(getattr(stack, str(self.subject)))

    def may_edit(self, stack: Stack) -> bool:
        """Tell whether the replacement is known to compile on a stack."""
        return self.is_sure(stack) or not self.newer_only


def system_of(stack: Stack) -> str:
    return "windows" if stack.windows else "linux"


def rule_table() -> dict[str, Any]:
    return table("rules", "port")


@cache
def rules(*kinds: str) -> list[Rule]:
    """Return the rules of the given kinds, or all, in the table's order."""
    return [rule for rule in _rules() if not kinds or rule.kind in kinds]


@cache
def _rules() -> list[Rule]:
    library = {"kind": "header", "subject": "package", "why": "it includes {}", "id": "library"}
    rows = [*rule_table()["rule"], *_thrust_rows(), *(library | row for row in rule_table()["library"])]
    rows += _removed_rows()
    return [_rule(dict(row)) for row in rows]


def _thrust_rows() -> Iterator[dict[str, Any]]:
    thrust = rule_table()["thrust"]
    for header, names in thrust["names"].items():
        yield {
            "id": "include-thrust",
            "kind": "implied",
            "cuda": "-11.8",
            "effect": "may break",
            "hints": ["thrust"],
            "find": [f"thrust::{name}" for name in names],
            "given_by": [f"thrust/{header}.h", *(thrust["containers"] if header in thrust["common"] else ())],
            "why": f"other Thrust headers may not bring {{}} with them; include <thrust/{header}.h>",
            "source": thrust["source"],
        }


def _removed_rows() -> Iterator[dict[str, Any]]:
    # Not every release was compared, and a macro may spell a name that no header holds. So these set no need.
    for subject, title in (("torch", "torch"), ("cuda", "CUDA")):
        for release, names in table("removed", "port")[subject].items():
            major, minor = version(release)
            yield {
                "id": "removed-name",
                "kind": "removed",
                subject: f"-{major}.{minor - 1}" if minor else f"-{major - 1}",
                "effect": "may break",
                "find": names.split(),
                "why": f"{title} {release} no longer has {{}}; see its release notes for the successor",
                "source": "the headers of successive releases",
            }


def _rule(row: dict[str, Any]) -> Rule:
    for subject in _SUBJECTS:
        if subject in row:
            row |= {"subject": subject, "allowed": Span.parse(row.pop(subject))}
    if row.get("subject") == "torch":
        row.setdefault("cause", "torch-api-removed")
    if "system" in row:
        row["systems"] = frozenset({row.pop("system")})
    return Rule(**row)
