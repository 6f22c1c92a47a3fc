"""Describe where a rule applies, and the edit that mends it as a change to the file's bytes."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from provisioner.port.table import Rule
from provisioner.scan.source import NOWHERE, SourceFile, Systems
from provisioner.text import decode, encoding_of

Splice = tuple[int, int, str]
"""A range of a file's text, and what replaces it."""

# Python's codecs for text with a byte order mark would write the mark again before each edit.
_CODEC_AFTER_MARK = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
}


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


class EditableFile(SourceFile):
    """A source file whose edits keep its encoding, its line endings and every other byte."""

    @classmethod
    def of(cls, source: SourceFile) -> "EditableFile":
        return cls(path=source.path, text=source.text, data=source.data)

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
            byte_range=(self._layout.byte_at(start), self._layout.byte_at(end)),
            found=found or " ".join(self.text[start : min(end, start + 80)].split()),
            systems=systems & rule.systems,
            possible=(systems | possible) & rule.systems,
            changes=tuple(map(self.change, splices)),
        )

    def change(self, splice: Splice) -> Change:
        """Turn an edit of the text into one of the bytes."""
        start, end, text = splice
        return Change(self._layout.byte_at(start), self._layout.byte_at(end), self._layout.encode(text))

    @cached_property
    def _layout(self) -> "_ByteLayout":
        return _ByteLayout(self.data)


class _ByteLayout:
    """Where each character of a file's text lies in its bytes."""

    def __init__(self, data: bytes) -> None:
        raw, encoding = decode(data), encoding_of(data)
        mark = data[: len("".encode(encoding))]
        self._codec = _CODEC_AFTER_MARK.get(mark, encoding)
        ending = re.search("\r\n?|\n", raw)
        self._newline = ending[0] if ending else "\n"
        self._width = len(" ".encode(self._codec))
        self._wide: list[int] = []
        """The offsets of the characters that may take more than `_width` bytes."""
        excess, dropped = [len(mark)], 0
        for match in re.finditer(r"\r\n|[^\x00-\x7f]", raw):
            self._wide.append(match.start() - dropped)
            dropped += len(match[0]) - 1
            excess.append(len(match[0].encode(self._codec, "surrogateescape")) - self._width)
        self._extra = list(accumulate(excess))

    def byte_at(self, offset: int) -> int:
        return offset * self._width + self._extra[bisect_left(self._wide, offset)]

    def encode(self, text: str) -> bytes:
        return text.replace("\n", self._newline).encode(self._codec)
