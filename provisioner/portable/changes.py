"""Changes to environment variables, applied so that they can be taken back."""

from __future__ import annotations

import binascii
import json
import os
import zlib
from typing import Mapping

from .plan import WINDOWS, Problem

UNDO = "_PROVISION_UNDO"
PROBLEM, CAUSE = "PROVISION_PROBLEM", "PROVISION_CAUSE"
WARNING = "PROVISION_WARNING"
"""Holds what the user should know of an activation that can still build."""


class Changes:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        """Overwritten. An empty value removes the variable."""
        self.paths: dict[str, list[str]] = {}
        """Put first in a list of folders."""
        self.flags: dict[str, list[str]] = {}
        """Put last in a list of flags."""
        self.problems: list[Problem] = []
        """Why the result will not be able to build."""

    def prepend(self, name: str, *folders: str) -> None:
        if folders:
            self.paths[name] = list(dict.fromkeys([*folders, *self.paths.get(name, [])]))

    def append_flags(self, name: str, *flags: str) -> None:
        if flags:
            self.flags.setdefault(name, []).extend(flags)


def key(name: str) -> str:
    """Return a variable's name as os.environ holds it."""
    return name.upper() if WINDOWS else name


def apply(changes: Changes, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment after the changes, holding a record of how to undo them."""
    result = dict(environ)
    values, lists = {}, {}
    for name, value in changes.values.items():
        values[key(name)] = [result.get(key(name)), zlib.crc32(os.fsencode(value))]
        _put(result, key(name), value)
    for separator, group in ((os.pathsep, changes.paths), (" ", changes.flags)):
        for name, items in group.items():
            old = _split(result.get(key(name), ""), separator)
            added = _split(separator.join(items), separator)
            lists[key(name)] = [separator, added]
            _put(result, key(name), separator.join(old + added if separator == " " else added + old))
    # Compressed, since cmd.exe cannot set a variable of more than 8191 characters.
    record = zlib.compress(json.dumps([values, lists], sort_keys=True).encode())
    result[UNDO] = binascii.b2a_base64(record, newline=False).decode().rstrip("=")
    return result


def undo(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without an earlier activation. What has been changed since then stays."""
    result = dict(environ)
    try:
        values, lists = json.loads(zlib.decompress(binascii.a2b_base64(result.pop(UNDO) + "==")))
    except (KeyError, ValueError, zlib.error):
        return result
    for name, (separator, added) in lists.items():
        items = _split(result.get(name, ""), separator)
        step = -1 if separator == " " else 1
        items = items[::step]
        for item in added:
            if item in items:
                items.remove(item)
        _put(result, name, separator.join(items[::step]))
    for name, (old, checksum) in values.items():
        if zlib.crc32(os.fsencode(result.get(name, ""))) == checksum:
            result.pop(name, None)
            if old is not None:
                result[name] = old
    return result


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Return what a shell has to set. An empty value is one to remove."""
    return {
        name: after.get(name, "") for name in sorted({*before, *after}) if before.get(name, "") != after.get(name, "")
    }


def _split(text: str, separator: str) -> list[str]:
    return text.split(separator) if text else []


def _put(environ: dict[str, str], name: str, value: str) -> None:
    if value:
        environ[name] = value
    else:
        environ.pop(name, None)
