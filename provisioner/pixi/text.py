"""Read pixi's text files, and find what editors and merges leave in them."""

import re
from codecs import BOM_UTF8
from pathlib import Path

from provisioner.errors import BadInput
from provisioner.findings import Finding
from provisioner.redact import redact
from provisioner.text import is_utf8, plain_text

LOCK = "pixi.lock"
NAME_MAP = ".provision/pypi-names.json"
DEFAULT_STACK = "default"
"""The name of a project's unnamed stack. Each stack is the pixi environment of its name."""


def read_text(path: Path, limit: int) -> str:
    if path.exists() and not path.is_file():
        raise BadInput(f"{path.name} is not a plain file")
    if path.stat().st_size > limit:
        raise BadInput(f"{path.name} is larger than the limit of {limit // 1_000_000} MB")
    data = path.read_bytes()
    if not is_utf8(data):
        raise BadInput(f"{path.name} is not UTF-8, which pixi requires", fix="save it as UTF-8")
    return plain_text(data)


def has_bom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(BOM_UTF8)) == BOM_UTF8


def bom_findings(manifest: Path) -> list[Finding]:
    """Report a byte order mark in the manifest or the lock. pixi cannot read past one, and does not say so."""
    return [
        Finding(
            cause="byte-order-mark",
            summary=f"{path.name} starts with a byte order mark (BOM), which pixi cannot read",
            fix="save it as UTF-8 without a BOM, or run: provision update",
        )
        for path in (manifest, manifest.with_name(LOCK))
        if has_bom(path)
    ]


def credential_findings(name: str, text: str) -> list[Finding]:
    """Report a password or token in the URLs of a committed file. ssh's user name does not count."""
    urls = re.findall(r"https?://[^\s\"']+", text)
    secret = next((url for url in urls if redact(url) != url), None)
    if not secret:
        return []
    return [
        Finding(
            cause="credential-in-url",
            summary=f"a URL in {name} holds a credential: {redact(secret)}",
            evidence="the manifest and the lock are committed",
            fix="take it out of the manifest, store it with `pixi auth login HOST`, then run: provision update",
        )
    ]


def refuse_merge_markers(path: Path, text: str, *, fix: str) -> None:
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith(("<<<<<<<", ">>>>>>>")):
            raise BadInput(
                f"{path.name} has merge conflict markers",
                cause="merge-conflict",
                evidence=f"line {number}: {line}",
                fix=fix,
            )
