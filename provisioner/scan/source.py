"""A source file's text, and on which operating systems the code under a condition is used."""

import ast
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from provisioner.text import plain_text

Systems = frozenset[str]
"""The operating systems on which something applies."""

LINUX, WINDOWS = frozenset({"linux"}), frozenset({"windows"})
EVERYWHERE, NOWHERE = LINUX | WINDOWS, LINUX & WINDOWS

OTHER_TARGET = re.compile(
    r"(?<![a-z])(?:rocm|hip|hipcc|mlu|npu|musa|mps|xpu|sycl|parrots|darwin|macos|apple|android)(?![a-z])", re.I
)
"""In the name of a file, a macro or a switch: it is about another framework, accelerator or system."""
OTHER_SUFFIXES = (".hip", ".mu", ".muh", ".mlu", ".mm", ".metal", ".sycl")

Truth = bool | None
"""None where reading cannot tell."""


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    path: str
    text: str
    """With "\\n" as the only line ending."""
    data: bytes = b""

    @classmethod
    def decode(cls, path: str, data: bytes) -> "SourceFile":
        return cls(path=path, text=plain_text(data), data=data)

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_at(self, offset: int) -> int:
        return bisect_right(self.line_starts, max(offset, 0))


def without_comments(text: str) -> str:
    """Remove what follows a # that starts a word. Every line stays a line."""
    return re.sub(r"(?m)(^|\s)#.*", r"\1", text)


def is_other_target(path: str) -> bool:
    """Tell whether a file or header is, by its name, for another framework, accelerator or system."""
    return path.endswith(OTHER_SUFFIXES) or bool(OTHER_TARGET.search(path))


def truth(node: ast.expr, leaf: Callable[[ast.expr], Truth]) -> Truth:
    """Evaluate a condition made with `and`, `or` and `not`. `leaf` judges its other parts."""
    if isinstance(node, ast.BoolOp):
        values = [truth(part, leaf) for part in node.values]
        decisive = isinstance(node.op, ast.Or)
        return decisive if decisive in values else None if None in values else not decisive
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        value = truth(node.operand, leaf)
        return None if value is None else not value
    return leaf(node)


def branches(systems: Systems, condition: Callable[[str], Truth]) -> tuple[Systems, Systems]:
    """Return the systems on which a condition surely holds, and those on which it surely does not."""
    values = {system: condition(system) for system in systems}
    return (
        frozenset(system for system, value in values.items() if value),
        frozenset(system for system, value in values.items() if value is False),
    )
