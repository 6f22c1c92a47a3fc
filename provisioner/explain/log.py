"""Read a build log into searchable text, however it was saved, wrapped, coloured or translated.

Searches run on `Log.dense`: the log's ASCII characters in lower case, with no white space or quotes. A line break can
then fall anywhere or be missing, and text in an unknown code page drops out. Offsets into it map back to the lines.
"""

import io
import json
import re
import string
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, islice

from provisioner.errors import BadInput
from provisioner.redact import printable
from provisioner.rules.tables import table
from provisioner.text import to_utf8

_JSON = re.compile(rb'\s{0,100}(?:\{\s{0,100}"|\[\s{0,100}["{])')
_TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "error", "stream")
_BREAK = re.compile(rb"\\[nx]")
# A backslash that no literal would hold unescaped, as in a Windows path.
_PATH = re.compile(rb"""\\(?![nrt'"/]|x[0-9a-f]{2}|u[0-9a-fA-F]{4})|(?i:bin\\nvcc|scripts\\ninja)""")
_LITERAL = re.compile(rb"""\bb['"]|\\x1b|\\u001b|\\n['"]""")
_QUOTED = re.compile(rb"""\s{0,40}b?(['"])(.*)\1,?\s{0,4}""")
_STRING_ESCAPE = re.compile(rb"\\(?:x(..)|u(....)|(.))")
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
# How `cat -v` shows a byte above 127.
_META = re.compile(rb"M-(\^?)(.)")
_SPELT_OUT = {
    **dict.fromkeys((b"^[[", rb"\033[", rb"\e[", b"#x1B[", b"&#27;[", "␛[".encode(), "←[".encode()), b"\x1b["),
    b"^M\n": b"\n",
}
_ENTITIES = {
    **dict.fromkeys((b"&#x27;", b"&#39;", b"&#039;", b"&apos;"), b"'"),
    **dict.fromkeys((b"&quot;", b"&#34;"), b'"'),
    **{b"&lt;": b"<", b"&gt;": b">", b"&nbsp;": b" ", b"&#x2F;": b"/", b"&#x60;": b"`", b"&amp;": b"&"},
}
_NAMED = re.compile(rb"&(?:#[0-9]{2,5}|#x[0-9a-fA-F]{2,4}|[lr][sd]quo);")
_ASCII = bytes(range(128))
MAX_BYTES = 128_000_000
_PIECE = 8192
_QUOTE = 240
_CONTEXT = 4
"""How many pieces on each side of a fault tell its situation."""
_WRAP_WIDTHS = range(20, 301)

# Not the question mark: a code page puts it for what it lacks.
_KEPT = re.compile(r"[!#-&(->@-_a-~]")
_DROPPED = bytes(code for code in range(128) if not _KEPT.match(chr(code)))
_FOLDED = bytes.maketrans(string.ascii_uppercase.encode() + b"\\", string.ascii_lowercase.encode() + b"/")
# UTF-16 appended to a UTF-8 file leaves single NULs, and 0x04 for Cyrillic: neither marks a binary.
_BINARY = re.compile(rb"[\x01-\x03\x05\x06\x0e-\x1a\x1c-\x1f]|\x00(?=\x00\x00)")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
# A web page or a CI viewer loses the escape character and keeps the rest.
_BARE_COLOUR = re.compile(r"\[(?:[0-9]{1,2}(?:;[0-9]{1,3}){0,8}m(?:.?\[K)?|m.?\[K)")
# A terminal's "copy as HTML".
_TAG = re.compile(r'<(?:/?b|/font|/span|/?pre|(?:font color|span style|span class)="[^"<>\n]{0,80}")>')
_MARGIN = re.compile(
    r"""\n(?=[ \t]{0,40}[0-9\[(\#>│|DEIW])(?:[ \t]{0,40}(?:
        \[?(?:[0-9]{4}-[0-9]{2}-[0-9]{2}[T ])?[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]{1,9})?(?:Z|[+-][0-9:]{4,5})?\]?
          (?:\ -(?=\ )|\ std(?:out|err)\ [FP](?=\ ))?
        | \(\w{1,40}\ pid=[0-9]{1,8}[^)\n]{0,30}\) | \[pod/[^\]\n]{1,150}\]            # Ray, vLLM, kubectl
        | (?:ERROR|INFO|WARNING)\ [0-9]{2}-[0-9]{2}\ [0-9:]{8}\ \[[\w./]{1,80}:[0-9]{1,5}\]
        | \#[0-9]{1,3}\ [0-9]{1,5}\.[0-9]{1,3}(?=\ )                                   # Docker
        | (?:[0-9]\.[0-9]{3}|[0-9]{2}\.[0-9]{2}|[0-9]{3,5}\.[0-9])(?=\ )             # its summary of a failed step
        | [0-9]{1,3}>                                                                   # MSBuild
        | \[\ {0,5}[0-9]{1,5}\.[0-9]{1,6}s?\] | \[(?:build|stdout|stderr)\]
        | \[(?:rank|default)[0-9]{1,4}\]: | \#\#\[[a-z]{1,9}\] | DEBUG(?=\ ) | [>│|](?=\ )
    )){1,5}""",
    re.VERBOSE,
)
# What `gh run view --log` and Docker Compose put first, each with a piece of it that is quick to look for.
_NAMED_MARGINS = {
    "\t": re.compile(r"\n[^\t\n]{1,120}\t[^\t\n]{1,120}\t\ufeff?(?=[0-9]{4}-[0-9]{2}-)"),
    " |": re.compile(r"\n[A-Za-z](?=([\w.-]{1,60}))\1 {1,30}\|(?!\S)"),
}


def _extract_text(data: bytes) -> bytes:
    """Take the log's text out of a notebook, a JSON log, a printed literal or a web page."""
    data = _unescape_literals(_from_json(data) if _JSON.match(data) else data)
    if b"M-bM-^@" in data:
        data = _META.sub(lambda match: bytes([match[2][0] ^ (0xC0 if match[1] else 0x80)]), data)
    for spelling, meaning in (_SPELT_OUT | (_ENTITIES if b"&" in data else {})).items():
        data = data.replace(spelling, meaning)
    # Those that are left stand for curly quotes and the like, which no signature reads.
    return _NAMED.sub(b"'", data)


def _from_json(data: bytes) -> bytes:
    try:
        document = json.loads(data)
        cells = document.get("cells") if isinstance(document, dict) else None
        texts = _outputs(cells) if isinstance(cells, list) else _strings(document)
        return "".join(texts).encode(errors="replace")
    except (ValueError, RecursionError):
        return b"".join(map(_from_record, io.BytesIO(data)))


def _from_record(line: bytes) -> bytes:
    """Read one line of a log that has a JSON object on each line, as Docker's and journald's have."""
    try:
        return "".join(_strings(json.loads(line))).encode(errors="replace") if _JSON.match(line) else line
    except (ValueError, RecursionError):
        return line


def _outputs(cells: list[object]) -> Iterator[str]:
    """Yield what a notebook's cells printed. Their code and prose may quote errors that never happened."""
    for cell in cells:
        outputs = cell.get("outputs") if isinstance(cell, dict) else None
        for output in outputs if isinstance(outputs, list) else ():
            if isinstance(output, dict):
                data = output.get("data")
                shown = data.get("text/plain") if isinstance(data, dict) else None
                raised = f"{output['ename']}: {output.get('evalue')}" if "ename" in output else None
                yield from _strings(output.get("text") or output.get("traceback") or shown or raised)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value if value.endswith("\n") else f"{value}\n"
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        text = next((value[key] for key in _TEXT_KEYS if key in value), None)
        yield from _strings(list(value.values()) if text is None else [text, value.get("stack")])


def _unescape_literals(data: bytes) -> bytes:
    """Unescape each line that a program printed as one string literal, such as a subprocess's output."""
    parts, done, at = [], 0, 0
    while found := _BREAK.search(data, at):
        start = data.rfind(b"\n", 0, found.start()) + 1
        at = data.find(b"\n", found.end()) % (len(data) + 1)
        line = data[start:at]
        single = line.replace(b"\\\\", b"")
        if (single.count(b"\\n") > 1 or _LITERAL.search(single)) and not _PATH.search(single):
            quoted = _QUOTED.fullmatch(line)
            parts += [data[done:start], _STRING_ESCAPE.sub(_unescape_one, quoted[2] if quoted else line)]
            done = at
    return b"".join([*parts, data[done:]])


def _unescape_one(escape: re.Match[bytes]) -> bytes:
    if escape[1]:
        return bytes([int(escape[1], 16)])
    return chr(int(escape[2], 16)).encode(errors="replace") if escape[2] else _LETTERS.get(escape[3], escape[3])


def _translate(text: bytes) -> bytes:
    present = frozenset(text.translate(None, _ASCII))
    for needed, foreign, english in _translations():
        if needed <= present:
            text = text.replace(foreign, english)
    return text


@cache
def _translations() -> list[tuple[frozenset[int], bytes, bytes]]:
    """List each foreign message as (its bytes above 127, its bytes, its English), the longest first."""
    spellings = {
        spelling: english.encode()
        for language in table("translations", "explain").values()
        for foreign, english in language["words"].items()
        for page in ("utf-8", *language["pages"])
        if b"?" not in (spelling := foreign.encode(page, "replace"))
    }
    return [
        (frozenset(foreign.translate(None, _ASCII)), foreign, spellings[foreign])
        for foreign in sorted(spellings, key=len, reverse=True)
    ]


@dataclass(frozen=True, kw_only=True)
class Line:
    """A line with its wraps undone, split at the place that was looked up."""

    number: int
    before: str
    after: str

    def __str__(self) -> str:
        before, after = printable(self.before).lstrip(), printable(self.after).rstrip()
        room = max(_QUOTE - len(after), _QUOTE // 2)
        before = before if len(before) <= room else f"...{before[-room:]}"
        after = after if len(after) <= _QUOTE else f"{after[:_QUOTE]}..."
        return f"line {self.number}: {before}{after}"


def densify(text: str) -> bytes:
    """Return the form that searches run on: lower-case ASCII, with no white space or quotes."""
    return text.encode("ascii", "ignore").translate(_FOLDED, _DROPPED)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(
            f"the log is larger than the limit of {MAX_BYTES // 10**6} MB",
            fix="pass the part around the first FAILED: or error",
        )


class Log:
    def __init__(self, log: str | bytes) -> None:
        check_size(len(log))
        data = log.encode(errors="replace") if isinstance(log, str) else log
        if data.startswith(bytes(4)):  # A file that was truncated while a build wrote to it.
            data = data.lstrip(b"\0") or data
        data = to_utf8(data)
        if isinstance(log, bytes) and len(_BINARY.findall(data[:_PIECE])) > len(data[:_PIECE]) / 20:
            raise BadInput("this is a binary file, not a build log", fix="if it is compressed, unpack it first")
        reader = io.BytesIO(_extract_text(data))
        self._pieces = list(iter(lambda: reader.read(_PIECE) + reader.readline(_PIECE), b""))
        dense = [densify(_clean(piece)) for piece in self._pieces]
        self._starts = [0, *accumulate(map(len, dense))]
        self._numbers = list(accumulate((piece.count(b"\n") for piece in self._pieces), initial=1))
        self.dense = b"".join(dense)
        self._cleaned = lru_cache(maxsize=256)(_clean)

    def line(self, offset: int) -> Line:
        """Return the line that holds an offset of `dense`."""
        raw, text, at, number = self._around(offset)
        index = text.count("\n", 0, at)
        column = at - text.rfind("\n", 0, at) - 1
        lines = [line.rstrip("\r") for line in text.split("\n")]
        wrapped = _find_wrapped_lines(raw) | _find_wrapped_lines(text)
        first = last = index
        while first - 1 in wrapped:
            first -= 1
        while last in wrapped:
            last += 1
        # A wrapped line that pip then indented has the indent in its middle.
        indent = min(len(line) - len(line.lstrip(" ")) for line in lines[first : last + 1])
        before = "".join(line[indent:] for line in [*lines[first:index], lines[index][:column]])
        after = lines[index][column:] + "".join(line[indent:] for line in lines[index + 1 : last + 1])
        return Line(number=number + index, before=before.split("\r")[-1][-2000:], after=after.split("\r")[0][:2000])

    def text_around(self, offset: int) -> tuple[str, str]:
        """Return the text before and after an offset, with its wraps undone. The log's opening is always there."""
        raw, text, at, number = self._around(offset, _CONTEXT)
        wrapped = _find_wrapped_lines(raw) | _find_wrapped_lines(text)
        lines = f"{text[:at]}\0{text[at:]}".split("\n")
        joined = "".join(line.rstrip("\r") + ("" if index in wrapped else "\n") for index, line in enumerate(lines))
        before, _, after = joined.replace("\r", "\n").partition("\0")
        return (f"{self._cleaned(self._pieces[0])}\n{before}" if number > 1 else before), after

    def lines_with(self, words: re.Pattern[bytes], start: int = 0) -> Iterator[tuple[int, int, str]]:
        """Yield the start, end and text of each line, from `start` on, whose dense form has the words."""
        for index in range(max(bisect_right(self._starts, start) - 1, 0), len(self._pieces)):
            low, high = self._starts[index : index + 2]
            for line in _clean(self._pieces[index]).splitlines() if words.search(self.dense, low, high) else ():
                end = low + len(densify(line))
                if end > start and words.search(self.dense, low, end):
                    yield low, end, line
                low = end

    def spelling(self, start: int, end: int) -> str:
        """Return a short stretch of `dense` as the log has it, with its capitals, quotes and white space."""
        _, text, at, _ = self._around(start)
        kept = list(islice(_KEPT.finditer(text, at), end - start))
        return text[at : kept[-1].end()] if kept else ""

    def _around(self, offset: int, reach: int = 1) -> tuple[str, str, int, int]:
        """Return the raw and the cleaned text around an offset, its place in the latter, and their first line."""
        index = bisect_right(self._starts, offset) - 1
        first = max(index - reach, 0)
        pieces = self._pieces[first : index + reach + 1]
        cleaned = list(map(self._cleaned, pieces))
        text, skipped = "".join(cleaned), sum(map(len, cleaned[: index - first]))
        place = next(islice(_KEPT.finditer(text, skipped), offset - self._starts[index], None))
        return b"".join(pieces).decode(errors="replace"), text, place.start(), self._numbers[first]


def _clean(piece: bytes) -> str:
    """Remove the colours and prefixes that terminals and CI services add. Every line stays a line."""
    text = _translate(piece.replace(b"\0", b"")).decode(errors="replace")
    text = _TAG.sub("", _BARE_COLOUR.sub("", _ESCAPE.sub("", text)))
    text = f"\n{text}"
    for sign, margin in _NAMED_MARGINS.items():
        text = margin.sub("\n", text) if sign in text else text
    return _MARGIN.sub("\n", text)[1:]


def _find_wrapped_lines(text: str) -> set[int]:
    """Find the lines that run on into the next: several reach the same width, and none passes it."""
    lengths = [len(line.rstrip("\r")) for line in text.split("\n")]
    width = max(lengths)
    full = {index for index, length in enumerate(lengths[:-1]) if length == width}
    return full if width in _WRAP_WIDTHS and len(full) > 1 else set()
