"""Find damaged packages, and those that pip or uv put beside the lock. pixi and conda look for neither."""

import base64
import csv
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PathDistribution, distributions
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from provisioner.install.downloads import cached_folder, is_cached, site_folders
from provisioner.install.installed import conda_marker
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.rules.packages import Package
from provisioner.rules.requirement_syntax import name_in
from provisioner.state import discard, file_digest, read_note, write_note

_BLOCK = 4096
_NOTE = "provision/installed.json"
log = logging.getLogger(__name__)


def damaged_packages(prefix: Path, *, read_contents: bool) -> dict[Path, str]:
    """Map each damaged package's record to its first bad file. Raise ValueError for a broken record."""
    records = _conda_files(prefix)
    owners = Counter(entry["_path"] for entries in records.values() for entry in entries)
    found = {}
    for record, entries in records.items():
        for entry in entries:
            # Where two packages hold one file, only one of them can match.
            if not _is_intact(prefix, entry, read_contents and owners[entry["_path"]] == 1):
                found[record] = entry["_path"]
                break
    return found


def conda_metadata(prefix: Path) -> dict[Path, bool]:
    """Map each Python metadata folder that a conda package installed to whether it is unchanged."""
    entries = [entry for listed in _conda_files(prefix).values() for entry in listed if "-info" in entry["_path"]]
    owners = Counter(entry["_path"] for entry in entries)
    found: dict[Path, bool] = {}
    for entry in entries:
        if match := re.match(r"(.*?site-packages)/([^/]+\.(?:dist|egg)-info)(/|$)", entry["_path"]):
            folder = (prefix / match[1]).resolve() / match[2]
            found[folder] = found.get(folder, True) and _is_intact(prefix, entry, owners[entry["_path"]] == 1)
    return found


def has_cut_record(prefix: Path) -> bool:
    """Return whether a package's record stops short of its closing brace. Parsing them all would slow every install."""
    for record in (prefix / "conda-meta").glob("*.json"):
        with record.open("rb") as file:
            file.seek(max(0, record.stat().st_size - 4))
            if not file.read().rstrip().endswith(b"}"):
                return True
    return False


def damaged_in_cache(packages: Iterable[Package], cache: Path, *, read_contents: bool) -> list[Package]:
    """Find the packages whose unpacked copies in a cache lack files, or with `read_contents` have altered ones."""
    cached = (package for package in packages if is_cached(package, cache))
    return [
        package
        for package in cached
        if not cached_copy_is_whole(cached_folder(package, cache), read_contents=read_contents)
    ]


def cached_copy_is_whole(folder: Path, *, read_contents: bool) -> bool:
    try:
        json.loads((folder / "info" / "index.json").read_bytes())
        listing = folder / "info" / "paths.json"
        if not listing.exists():
            # Old packages list their files without hashes.
            names = (folder / "info" / "files").read_text(encoding="utf-8").splitlines()
            return all(os.path.lexists(folder / name) for name in names)
        return all(_is_intact(folder, entry, read_contents) for entry in json.loads(listing.read_bytes())["paths"])
    except (OSError, ValueError, LookupError, TypeError):
        return False


def damaged_wheels(sites: Iterable[Path], names: Collection[str], *, read_contents: bool) -> dict[str, str]:
    """Map each damaged PyPI package among `names` to its first bad file."""
    found = {}
    for wheel in distributions(path=list({str(site.resolve()) for site in sites})):
        name = str(canonicalize_name("".join(wheel.metadata.get_all("Name") or ())))
        # Not wheel.files, which leaves out what is missing.
        rows = csv.reader((wheel.read_text("RECORD") or "").splitlines()) if name in names else ()
        for file, digest, size in (row for row in rows if len(row) == 3):
            kind, _, encoded = digest.partition("=")
            expected = base64.urlsafe_b64decode(f"{encoded}==").hex() if kind == "sha256" else ""
            entry = {"_path": file, "path_type": "hardlink", "sha256": expected}
            site = Path(str(wheel.locate_file("")))
            # A wheel's RECORD can be in place before its files are, so a full disk may have cut one short.
            if not file.endswith(".pyc") and not (
                _is_intact(site, entry, read_contents) and _has_size(site / file, size)
            ):
                found[name] = file
                break
    return found


def remove_cut_bytecode(prefix: Path) -> None:
    """Delete each .pyc that ends at a disk block's end. A full disk leaves those, and importing them fails."""
    for library in (*prefix.glob("lib/python3*"), prefix / "Lib"):
        for folder, _, names in os.walk(library) if not library.is_symlink() else ():
            for name in names if folder.endswith("__pycache__") else ():
                with suppress(OSError):
                    if os.stat(path := os.path.join(folder, name)).st_size % _BLOCK == 0:
                        os.unlink(path)


def _has_size(path: Path, size: str) -> bool:
    return not (size.isdecimal() and path.is_file()) or path.stat().st_size == int(size)


def _conda_files(prefix: Path) -> dict[Path, list[dict[str, Any]]]:
    try:
        return {
            path: _entries(json.loads(path.read_bytes())["paths_data"])
            for path in sorted((prefix / "conda-meta").glob("*.json"))
        }
    except (LookupError, TypeError) as error:
        raise ValueError("a record is incomplete") from error


def _entries(paths: dict[str, Any]) -> list[dict[str, Any]]:
    """List a record's files, except .pyc files, which Python rewrites."""
    return [entry for entry in paths["paths"] if not entry["_path"].endswith(".pyc")]


def _is_intact(root: Path, entry: dict[str, Any], read_contents: bool) -> bool:
    path = root / entry["_path"]
    if not os.path.lexists(path):
        return False
    expected = entry.get("sha256_in_prefix") or entry.get("sha256")
    if not (read_contents and expected and entry.get("path_type") == "hardlink") or path.suffix == ".pyc":
        return True
    return path.is_file() and file_digest(path) == str(expected)


@dataclass(frozen=True)
class Strays:
    """What pip or uv has changed in an environment, compared with the lock."""

    folders: list[Path] = field(default_factory=list)
    """The metadata folders of the packages to remove."""
    displaced: list[str] = field(default_factory=list)
    """The locked packages that were replaced or removed."""

    @property
    def extras(self) -> list[str]:
        return sorted(set(map(_name, self.folders)) - set(self.displaced))

    def __bool__(self) -> bool:
        return bool(self.folders or self.displaced)


def find_strays(locked: Locked, prefix: Path) -> Strays:
    """Compare the installed Python packages with the lock, unless they are as `note_exact` left them.

    A package that was built from sources stays, with all that it requires. In a conda environment every addition does.
    """
    if read_note(prefix / _NOTE) == _state(locked, prefix):
        return Strays()
    try:
        of_conda = conda_metadata(prefix)
    except ValueError:
        return Strays()  # Damaged records are for --repair to mend.
    wheels = set(map(canonicalize_name, locked.lock.wheels.get(host_platform(), ())))
    recorded = {canonicalize_name(extension.name) for extension in locked.settings.extensions_for(host_platform())}
    in_lock = {*wheels, *map(_name, of_conda)} - recorded
    with_conda = conda_marker(prefix).exists()

    def is_from_lock(folder: Path) -> bool:
        if folder in of_conda:
            return of_conda[folder]
        installer = (PathDistribution(folder).read_text("INSTALLER") or "").strip()
        return installer == "uv-pixi" or (with_conda and _name(folder) in wheels)

    # Without a RECORD, nothing tells which files are a package's.
    added = [folder for folder in _folders(prefix) if (folder / "RECORD").exists() and not is_from_lock(folder)]
    # pixi itself replaces a conda package that the lock also has from PyPI.
    changed = [folder for folder, intact in of_conda.items() if not intact and _name(folder) not in wheels]
    displaced = set(map(_name, (*added, *changed))) & in_lock
    others = [folder for folder in added if _name(folder) not in displaced]
    kept = set(map(_name, others)) if with_conda else _built_and_required(others, recorded | _built_names(prefix))
    return Strays([folder for folder in added if _name(folder) not in kept], sorted(displaced))


def note_exact(locked: Locked, prefix: Path) -> None:
    """Remember that there are no strays, since reading conda's records would slow every install."""
    write_note(prefix / _NOTE, _state(locked, prefix))


def dropped_extensions(locked: Locked, prefix: Path) -> set[str]:
    """Name the extensions that have left the project since `note_exact`, unless the lock now has their names."""
    host, before = host_platform(), (read_note(prefix / _NOTE) or {}).get("extensions", ())
    listed = (extension.name for extension in locked.settings.extensions_for(host_platform()))
    return set(before) - {"", *listed, *locked.lock.packages[host], *locked.lock.wheels.get(host, ())}


def remove_strays(strays: Strays, prefix: Path) -> None:
    """Delete the packages' files. pip cannot, where two have one name."""
    if strays.displaced:
        log.info("restoring what pip or uv replaced or removed: %s", ", ".join(strays.displaced))
    if strays.extras:
        log.info("removing what the lock lacks: %s; `provision add` locks a package", ", ".join(strays.extras))
    top = prefix.resolve()
    for folder in strays.folders:
        listed = (folder.parent / file for file in PathDistribution(folder).files or ())
        files = {path.parent.resolve() / path.name for path in listed}
        files = {file for file in files if file.is_relative_to(top) and folder not in file.parents}
        for file in files:
            for path in (file, *file.parent.glob(f"__pycache__/{file.stem}.*.pyc")):
                if not path.is_dir():
                    path.unlink(missing_ok=True)
        # An empty folder would still import, as a namespace package.
        for parent in {file.parent for file in files}:
            for empty in (parent / "__pycache__", parent):
                with suppress(OSError):
                    os.removedirs(empty)
        discard(folder)


def _built_and_required(folders: list[Path], names: Iterable[str]) -> set[str]:
    """Name the packages in `names` or from a folder or git, and all that they require with any extra."""
    origins = {_name(folder): read_note(folder / "direct_url.json") or {} for folder in folders}
    pending = [*names, *(name for name, origin in origins.items() if "dir_info" in origin or "vcs_info" in origin)]
    by_name, kept = {_name(folder): folder for folder in folders}, set()
    while pending:
        if (name := pending.pop()) in by_name and name not in kept:
            kept.add(name)
            required = PathDistribution(by_name[name]).requires or ()
            pending += [canonicalize_name(name_in(text)) for text in required]
    return kept


def _built_names(prefix: Path) -> set[str]:
    """Name what `provision build` has installed."""
    notes = (read_note(path) or {} for path in prefix.glob("provision/built/*.json"))
    return {canonicalize_name(note.get("record", {}).get("name", "")) for note in notes}


def _folders(prefix: Path) -> list[Path]:
    return sorted({info for site in site_folders(prefix) for info in site.resolve().glob("*.*-info")})


def _name(folder: Path) -> str:
    return canonicalize_name(folder.stem.partition("-")[0])


def _state(locked: Locked, prefix: Path) -> dict[str, list[str]]:
    return {
        "folders": [f"{folder.name} {folder.lstat().st_mtime_ns}" for folder in _folders(prefix)],
        "extensions": [extension.name for extension in locked.settings.extensions_for(host_platform())],
    }
