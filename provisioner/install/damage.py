"""Finding the packages whose files are missing or altered, in an environment or in the cache. pixi does not look."""

import base64
import csv
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from provisioner.state import file_digest

_BLOCK = 4096


def damaged_packages(prefix: Path, *, read_contents: bool) -> dict[Path, str]:
    """For the record of each damaged package, the first file that shows it. Raises ValueError for a broken record."""
    records = _records(prefix)
    owners = Counter(entry["_path"] for entries in records.values() for entry in entries)
    found = {}
    for record, entries in records.items():
        for entry in entries:
            # Where two packages hold one file, only one of them can match.
            if not _intact(prefix, entry, read_contents and owners[entry["_path"]] == 1):
                found[record] = entry["_path"]
                break
    return found


def conda_metadata(prefix: Path) -> dict[Path, bool]:
    """For each Python metadata folder that a conda package installed, whether it is still that package's."""
    entries = [entry for listed in _records(prefix).values() for entry in listed if "-info" in entry["_path"]]
    owners = Counter(entry["_path"] for entry in entries)
    found: dict[Path, bool] = {}
    for entry in entries:
        if match := re.match(r"(.*?site-packages)/([^/]+\.(?:dist|egg)-info)(/|$)", entry["_path"]):
            folder = (prefix / match[1]).resolve() / match[2]
            found[folder] = found.get(folder, True) and _intact(prefix, entry, owners[entry["_path"]] == 1)
    return found


def has_cut_record(prefix: Path) -> bool:
    """Whether a package's record stops short of its closing brace. Parsing them all would slow every install."""
    for record in (prefix / "conda-meta").glob("*.json"):
        with record.open("rb") as file:
            file.seek(max(0, record.stat().st_size - 4))
            if not file.read().rstrip().endswith(b"}"):
                return True
    return False


def cached_copy_is_whole(folder: Path, *, read_contents: bool) -> bool:
    try:
        json.loads((folder / "info" / "index.json").read_bytes())
        listing = folder / "info" / "paths.json"
        if not listing.exists():
            # Old packages list their files without hashes.
            names = (folder / "info" / "files").read_text(encoding="utf-8").splitlines()
            return all(os.path.lexists(folder / name) for name in names)
        return all(_intact(folder, entry, read_contents) for entry in json.loads(listing.read_bytes())["paths"])
    except (OSError, ValueError, LookupError, TypeError):
        return False


def damaged_wheels(sites: Iterable[Path], names: Collection[str], *, read_contents: bool) -> dict[str, str]:
    """For each PyPI package among `names` that is damaged in these folders, the first file that shows it."""
    from importlib.metadata import distributions

    found = {}
    for wheel in distributions(path=list({str(site.resolve()) for site in sites})):
        name = re.sub(r"[-_.]+", "-", "".join(wheel.metadata.get_all("Name") or ())).lower()
        # Not wheel.files, which leaves out what is missing.
        rows = csv.reader((wheel.read_text("RECORD") or "").splitlines()) if name in names else ()
        for file, digest, size in (row for row in rows if len(row) == 3):
            kind, _, encoded = digest.partition("=")
            expected = base64.urlsafe_b64decode(f"{encoded}==").hex() if kind == "sha256" else ""
            entry = {"_path": file, "path_type": "hardlink", "sha256": expected}
            site = Path(str(wheel.locate_file("")))
            # A wheel's RECORD can be in place before its files are, so a full disk may have cut one short.
            if not file.endswith(".pyc") and not (_intact(site, entry, read_contents) and _has_size(site / file, size)):
                found[name] = file
                break
    return found


def remove_cut_bytecode(prefix: Path) -> None:
    """On a full disk Python can leave a .pyc that ends at a block's end, and then fails on every import of it."""
    for library in (*prefix.glob("lib/python3*"), prefix / "Lib"):
        for folder, _, names in os.walk(library) if not library.is_symlink() else ():
            for name in names if folder.endswith("__pycache__") else ():
                with suppress(OSError):
                    if os.stat(path := os.path.join(folder, name)).st_size % _BLOCK == 0:
                        os.unlink(path)


def _has_size(path: Path, size: str) -> bool:
    return not (size.isdecimal() and path.is_file()) or path.stat().st_size == int(size)


def _records(prefix: Path) -> dict[Path, list[dict[str, Any]]]:
    try:
        return {
            path: _entries(json.loads(path.read_bytes())["paths_data"])
            for path in sorted((prefix / "conda-meta").glob("*.json"))
        }
    except (LookupError, TypeError) as error:
        raise ValueError("a record is incomplete") from error


def _entries(paths: dict[str, Any]) -> list[dict[str, Any]]:
    """Python rewrites .pyc files as it pleases."""
    return [entry for entry in paths["paths"] if not entry["_path"].endswith(".pyc")]


def _intact(root: Path, entry: dict[str, Any], read_contents: bool) -> bool:
    path = root / entry["_path"]
    if not os.path.lexists(path):
        return False
    expected = entry.get("sha256_in_prefix") or entry.get("sha256")
    if not (read_contents and expected and entry.get("path_type") == "hardlink") or path.suffix == ".pyc":
        return True
    return path.is_file() and file_digest(path) == str(expected)
