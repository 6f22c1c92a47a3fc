"""Apply changes to a file's bytes, show them as a diff, and keep its line numbers for the compiler.

The changes say which lines differ, so this takes linear time, which difflib does not.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate

from provisioner.port.cpp.tokens import Tokens
from provisioner.port.edits import Change, EditableFile
from provisioner.scan.source import SourceFile

_CONTEXT = 3
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


@dataclass(frozen=True)
class Block:
    """The old lines from `first` up to `stop`, counted from 0, and the lines that replace them."""

    first: int
    stop: int
    new: list[bytes]


def apply(data: bytes, changes: Sequence[Change], base: int = 0) -> bytes:
    """Apply changes that are in order and do not overlap. `data` starts at the file's offset `base`."""
    pieces, at = [], 0
    for change in changes:
        pieces += [data[at : change.start - base], change.new]
        at = change.end - base
    return b"".join([*pieces, data[at:]])


def lines_of(data: bytes) -> list[bytes]:
    """Split into lines as git does: only a line feed ends one."""
    return _LINE.findall(data)


def blocks(data: bytes, changes: Sequence[Change]) -> Iterator[Block]:
    lines = lines_of(data)
    starts = [0, *accumulate(map(len, lines))]
    groups: list[tuple[int, int, list[Change]]] = []
    for change in changes:
        first, last = (min(bisect_right(starts, offset), len(lines)) - 1 for offset in (change.start, change.end))
        if groups and first < groups[-1][1]:
            first, _, members = groups.pop()
            members.append(change)
        else:
            members = [change]
        groups.append((first, last + 1, members))
    for first, stop, members in groups:
        new = lines_of(apply(data[starts[first] : starts[stop]], members, starts[first]))
        while new and stop > first and new[-1] == lines[stop - 1]:
            new.pop()
            stop -= 1
        if new and stop > first and new[0] == lines[first]:
            new, first = new[1:], first + 1
        yield Block(first, stop, new)


def unified(path: str, data: bytes, changes: Sequence[Change]) -> bytes:
    """Write a unified diff. With no `diff --git` line, git takes its path as relative to the current folder."""
    lines = lines_of(data)
    hunks: list[list[Block]] = []
    for block in blocks(data, changes):
        if hunks and block.first - hunks[-1][-1].stop <= 2 * _CONTEXT:
            hunks[-1].append(block)
        else:
            hunks.append([block])
    out, shift = [b"--- %s\n+++ %s\n" % (_quoted(f"a/{path}"), _quoted(f"b/{path}"))], 0
    for hunk in hunks:
        start, stop = max(hunk[0].first - _CONTEXT, 0), min(hunk[-1].stop + _CONTEXT, len(lines))
        growth = sum(len(block.new) - (block.stop - block.first) for block in hunk)
        out.append(b"@@ -%d,%d +%d,%d @@\n" % (start + 1, stop - start, start + 1 + shift, stop - start + growth))
        for block in hunk:
            out += _marked(b" ", lines[start : block.first])
            out += _marked(b"-", lines[block.first : block.stop])
            out += _marked(b"+", block.new)
            start = block.stop
        out += _marked(b" ", lines[start:stop])
        shift += growth
    return b"".join(out)


def _marked(sign: bytes, lines: Sequence[bytes]) -> list[bytes]:
    return [sign + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n") for line in lines]


def _quoted(path: str) -> bytes:
    name = os.fsencode(path)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], name)
    if escaped != name:
        return b'"%s"' % escaped
    return name + b"\t" if b" " in name else name


def origins_by_comparing(old: bytes, new: bytes) -> list[int]:
    """Return, for each line of `new`, the number of the same or the nearest line of `old`."""
    old_lines, new_lines = ([line.rstrip() for line in lines_of(data)] for data in (old, new))
    return [
        line
        for _, first, stop, new_first, new_stop in SequenceMatcher(None, old_lines, new_lines).get_opcodes()
        for line in _origins(first, stop, new_stop - new_first)
    ]


def origins_of_blocks(old: bytes, blocks: list[Block]) -> list[int]:
    origins: list[int] = []
    at = 0
    for block in blocks:
        origins += [*range(at + 1, block.first + 1), *_origins(block.first, block.stop, len(block.new))]
        at = block.stop
    return [*origins, *range(at + 1, len(lines_of(old)) + 1)]


def _origins(first: int, stop: int, count: int) -> list[int]:
    """Number `count` lines that replace a block. Added lines come before a changed one, so the last are paired."""
    return [max(line, first + (stop > first), 1) for line in range(stop - count + 1, stop + 1)]


def numbered(data: bytes, origins: list[int]) -> bytes:
    """Add #line directives, so that the compiler reports each line under its number in `origins`."""
    if origins == list(range(1, len(origins) + 1)):
        return data
    source = EditableFile.of(SourceFile.decode("", data))
    tokens = Tokens(source.text)
    # A directive in a branch that is left out has no effect, so the count is set again after each branch.
    branch_ends = (end.last for end in tokens.directives if end.kind in ("else", "elif", "endif"))
    changes: list[Change] = []
    shift, in_doubt = 0, False
    next_end = next(branch_ends, len(tokens.words))
    # Compilers disagree about a directive among a macro's arguments.
    for index in tokens.outermost("("):
        while next_end < index:
            in_doubt, next_end = bool(changes), next(branch_ends, len(tokens.words))
        offset = tokens.lines[index]
        line = source.line_at(offset)
        origin = origins[min(line, len(origins)) - 1]
        if origin - line != shift or in_doubt:
            changes.append(source.change((offset, offset, f"#line {origin}\n")))
            shift, in_doubt = origin - line, False
    return apply(data, changes)
