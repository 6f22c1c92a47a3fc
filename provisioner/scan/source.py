"""What the parts of the source scan share: a source file, what is found in it, and reasoning about conditions."""

import ast
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from provisioner.port.table import Rule
from provisioner.rules.stack import Need, Subject
from provisioner.rules.versions import Span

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

Splice = tuple[int, int, str]
"""A range of a file's text, and what replaces it."""

_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, order=True)
class Change:
    """A range of a file's bytes, and what replaces it."""

    start: int
    end: int
    new: bytes


@dataclass(frozen=True, kw_only=True)
class Occurrence:
    """One place to which a rule of the table applies."""

    rule: Rule
    path: str
    line: int
    byte_range: tuple[int, int]
    found: str
    systems: Systems
    """Where it is surely compiled or run."""
    possible: Systems
    """Where it may be: also behind a switch that is not about versions."""
    changes: tuple[Change, ...]
    """What mends it. Empty where no edit is safe."""
    in_macro: bool = False
    """It is in a macro's body, which nothing may expand."""
    quoted: bool = False
    """A macro makes a string or a name of it, which an edit changes too."""

    @property
    def why(self) -> str:
        return self.rule.why.replace("{}", self.found)


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    path: str
    text: str
    """With "\\n" as the only line ending."""
    data: bytes = b""

    @classmethod
    def decode(cls, path: str, data: bytes) -> "SourceFile":
        text = _UNDECODED.sub("\ufffd", _decoded(data)[0])
        return cls(path=path, text=text.replace("\r\n", "\n").replace("\r", "\n"), data=data)

    def need(
        self, line: int, systems: Systems, subject: Subject, why: str, allowed: Span = Span(), package: str = ""
    ) -> Need:
        return Need(
            subject=subject,
            allowed=allowed,
            package=package,
            linux_only=systems == LINUX,
            windows_only=systems == WINDOWS,
            why=why,
            path=self.path,
            line=line,
        )

    def occurrence(
        self,
        rule: Rule,
        start: int,
        end: int,
        systems: Systems,
        *,
        possible: Systems = NOWHERE,
        found: str = "",
        splices: Iterable[Splice] = (),
    ) -> Occurrence:
        return Occurrence(
            rule=rule,
            path=self.path,
            line=self.line_at(start),
            byte_range=(self.byte_at(start), self.byte_at(end)),
            found=found or " ".join(self.text[start : min(end, start + 80)].split()),
            systems=systems & rule.systems,
            possible=(systems | possible) & rule.systems,
            changes=tuple(map(self.change, splices)),
        )

    def change(self, splice: Splice) -> Change:
        """In the file's own encoding and line ending."""
        start, end, text = splice
        return Change(self.byte_at(start), self.byte_at(end), self._layout.encode(text))

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_at(self, offset: int) -> int:
        return bisect_right(self.line_starts, max(offset, 0))

    def byte_at(self, offset: int) -> int:
        layout = self._layout
        return offset * layout.width + layout.extra[bisect_left(layout.wide, offset)]

    @cached_property
    def _layout(self) -> "_Layout":
        return _Layout(self.data)


class _Layout:
    """How the characters of a file's text lie in its bytes."""

    def __init__(self, data: bytes) -> None:
        raw, self.codec, mark = _decoded(data)
        ending = re.search("\r\n?|\n", raw)
        self.newline = ending[0] if ending else "\n"
        self.width = len(" ".encode(self.codec))
        self.wide: list[int] = []
        """The offsets of the characters that may take more than `width` bytes."""
        excess, dropped = [mark], 0
        for match in re.finditer(r"\r\n|[^\x00-\x7f]", raw):
            self.wide.append(match.start() - dropped)
            dropped += len(match[0]) - 1
            excess.append(len(match[0].encode(self.codec, "surrogateescape")) - self.width)
        self.extra = list(accumulate(excess))

    def encode(self, text: str) -> bytes:
        return text.replace("\n", self.newline).encode(self.codec)


def _decoded(data: bytes) -> tuple[str, str, int]:
    """The text, its codec, and the length of its byte order mark. A byte that is not UTF-8 stays one character."""
    codec: str = json.detect_encoding(data)
    mark = {"utf-8-sig": 3, "utf-16": 2, "utf-32": 4}.get(codec, 0)
    if mark:
        codec = "utf-8" if mark == 3 else codec + ("-le" if data[0] == 0xFF else "-be")
    return data[mark:].decode(codec, "surrogateescape" if codec == "utf-8" else "replace"), codec, mark


def is_other_target(path: str) -> bool:
    """Tell whether a file or header is, by its name, for another framework, accelerator or system."""
    return path.endswith(OTHER_SUFFIXES) or bool(OTHER_TARGET.search(path))


def truth(node: ast.expr, leaf: Callable[[ast.expr], Truth]) -> Truth:
    """The value of a condition made with `and`, `or` and `not`, whose other parts `leaf` judges."""
    if isinstance(node, ast.BoolOp):
        values = [truth(part, leaf) for part in node.values]
        decisive = isinstance(node.op, ast.Or)
        return decisive if decisive in values else None if None in values else not decisive
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        value = truth(node.operand, leaf)
        return None if value is None else not value
    return leaf(node)


def branches(systems: Systems, condition: Callable[[str], Truth]) -> tuple[Systems, Systems]:
    """Among `systems`, where a condition surely holds and where it surely does not."""
    values = {system: condition(system) for system in systems}
    return (
        frozenset(system for system, value in values.items() if value),
        frozenset(system for system, value in values.items() if value is False),
    )
