"""Build logs with known causes, and what consoles, editors and web pages do to them."""

import html
import json
import re
import textwrap

from provisioner import toml
from tests.support.cli import REPOSITORY

FOLDER = REPOSITORY / "tests" / "fixtures" / "logs"

CAPTURED = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.log"))}
"""Printed by real tools in broken environments. A name begins with the cause, or with "success"."""


def _written(file, mark):
    table = toml.loads((FOLDER / file).read_text(encoding="utf-8"))
    return {f"{cause}.{mark}{number}": text for cause, texts in table.items() for number, text in enumerate(texts)}


WRITTEN = _written("written.toml", "") | _written("variants.toml", "v") | _written("installs.toml", "i")
LOGS = CAPTURED | WRITTEN
WORDINGS = _written("wordings.toml", "w")
"""Tried only as they stand, to keep the suite quick."""


def cause_of(name):
    return name.split(".")[0]


def prefixed(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


def wrapped(width):
    return lambda text: "\n".join(
        line[at : at + width] for line in text.splitlines() for at in range(0, len(line) or 1, width)
    )


def coloured(text):
    return re.sub(r"error:?|warning:|FAILED:|'[^' ]*'", "\x1b[01;31m\x1b[K\\g<0>\x1b[m\x1b[K", text)


def crlf(text):
    return text.replace("\n", "\r\n")


def notebook(text, kind="stream"):
    lines = coloured(text).splitlines(keepends=True)
    output = {"output_type": kind, "text" if kind == "stream" else "traceback": lines}
    cell = {"cell_type": "code", "source": ["# or: unsupported GNU version\n"], "outputs": [output]}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=1)


def docker_json(text):
    return "".join(json.dumps({"log": line, "stream": "stderr"}) + "\n" for line in text.splitlines(keepends=True))


stamped = prefixed("2026-03-01T09:15:02.1234567Z ")

MANGLINGS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: crlf(text).encode("utf-16"),
    "utf-16-le, no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-16 after utf-8": lambda text: b"PS> build\r\n" + crlf(text).encode("utf-16-le"),
    **{
        page: lambda text, page=page: crlf(text).encode(page, "replace")
        for page in ("cp1252", "cp850", "cp866", "gbk", "cp949")
    },
    # Tools quote in ASCII under this code page.
    "shift_jis": lambda text: re.sub("[\u2018\u2019\u201c\u201d]", "'", text).encode("shift_jis", "replace"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "leading NULs": lambda text: bytes(300) + text.encode(),
    "notebook": notebook,
    "notebook's traceback": lambda text: notebook(text, "error"),
    "docker's json": docker_json,
    "bytes literal": lambda text: repr(coloured(text).encode()),
    "string in a message": lambda text: f"output was: {text!r}",
    "html": html.escape,
    "caret colours": lambda text: coloured(text).replace("\x1b", "^["),
    "gh run view": prefixed("build (3.12)\tInstall the package\t2026-03-01T09:15:02.1234567Z "),
    "compose": prefixed("trainer-1  | "),
    "ray": prefixed("(Worker pid=4312) "),
    "crlf": crlf,
    "cr": lambda text: text.replace("\n", "\r"),
    "colours": coloured,
    "colours without the escape": lambda text: coloured(text).replace("\x1b", ""),
    "pip's indent": prefixed("      "),
    "timestamps": stamped,
    "docker": prefixed("#14 52.31 "),
    "quoted": prefixed("> "),
    "wrapped at 80": wrapped(80),
    "wrapped at 37": wrapped(37),
    "wrapped at words": lambda text: "\n".join(textwrap.fill(line, 72) for line in text.splitlines()),
    "wrapped, then stamped": lambda text: stamped(wrapped(100)(text)),
    "stamped, then wrapped": lambda text: wrapped(120)(stamped(text)),
    "wrapped, then indented": lambda text: prefixed("    ")(wrapped(79)(text)),
    "line breaks to spaces": lambda text: " ".join(text.split()),
    "line breaks deleted": lambda text: text.replace("\n", ""),
    "all at once": lambda text: crlf(stamped(coloured(prefixed("  ")(wrapped(90)(text))))).encode("utf-16"),
}
