"""Decode files and logs that people save: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import json
import re

_INVALID_BYTE = re.compile("[\udc80-\udcff]")


def encoding_of(data: bytes) -> str:
    """Return the codec's name. json's detector is the standard library's only one, and takes a code page for UTF-8."""
    return json.detect_encoding(data)


def decode(data: bytes) -> str:
    """Return the text with its own line endings. A byte that is not valid UTF-8 is kept, as one lone surrogate."""
    encoding = encoding_of(data)
    return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def plain_text(data: bytes) -> str:
    """Return the text with "\\n" as its only line ending, and U+FFFD for each invalid byte."""
    return _INVALID_BYTE.sub("\ufffd", decode(data)).replace("\r\n", "\n").replace("\r", "\n")


def to_utf8(data: bytes) -> bytes:
    """Convert to UTF-8 with no byte order mark. Text in a legacy code page keeps its bytes."""
    return decode(data).encode("utf-8", "surrogateescape")


def is_utf8(data: bytes) -> bool:
    return encoding_of(data).startswith("utf-8") and not _INVALID_BYTE.search(decode(data))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
