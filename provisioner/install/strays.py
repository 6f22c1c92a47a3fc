"""Finding and removing what pip or uv has put in an environment beside the lock. pixi and conda do not look."""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.install.damage import conda_metadata
from provisioner.install.downloads import site_folders
from provisioner.install.installed import conda_marker
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.state import discard, read_note, write_note

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Strays:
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
    if read_note(_note(prefix)) == _state(locked, prefix):
        return Strays()
    try:
        of_conda = conda_metadata(prefix)
    except ValueError:
        return Strays()  # Damaged records are for --repair to mend.
    wheels = set(map(canonicalize_name, locked.lock.wheels.get(host_platform(), ())))
    recorded = {canonicalize_name(extension.name) for extension in locked.settings.extensions}
    in_lock = {*wheels, *map(_name, of_conda)} - recorded
    with_conda = conda_marker(prefix).exists()

    def is_the_locks(folder: Path) -> bool:
        if folder in of_conda:
            return of_conda[folder]
        installer = (PathDistribution(folder).read_text("INSTALLER") or "").strip()
        return installer == "uv-pixi" or (with_conda and _name(folder) in wheels)

    # Without a RECORD, nothing tells which files are a package's.
    added = [folder for folder in _folders(prefix) if (folder / "RECORD").exists() and not is_the_locks(folder)]
    # pixi itself replaces a conda package that the lock also has from PyPI.
    changed = [folder for folder, intact in of_conda.items() if not intact and _name(folder) not in wheels]
    displaced = set(map(_name, (*added, *changed))) & in_lock
    others = [folder for folder in added if _name(folder) not in displaced]
    kept = set(map(_name, others)) if with_conda else _built_and_required(others, recorded | _built_names(prefix))
    return Strays([folder for folder in added if _name(folder) not in kept], sorted(displaced))


def note_exact(locked: Locked, prefix: Path) -> None:
    """Remember that there are no strays, since reading conda's records would slow every install."""
    write_note(_note(prefix), _state(locked, prefix))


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
    """Name those among `names` or from a folder or git, and what they require with any extra."""
    origins = {_name(folder): read_note(folder / "direct_url.json") or {} for folder in folders}
    pending = [*names, *(name for name, origin in origins.items() if "dir_info" in origin or "vcs_info" in origin)]
    by_name, kept = {_name(folder): folder for folder in folders}, set()
    while pending:
        if (name := pending.pop()) in by_name and name not in kept:
            kept.add(name)
            required = PathDistribution(by_name[name]).requires or ()
            pending += [canonicalize_name(re.split(r"[^\w.-]", text.strip())[0]) for text in required]
    return kept


def _built_names(prefix: Path) -> set[str]:
    """Name what `provision build` has installed."""
    notes = (read_note(path) or {} for path in prefix.glob("provision/built/*.json"))
    return {canonicalize_name(note.get("record", {}).get("name", "")) for note in notes}


def _folders(prefix: Path) -> list[Path]:
    return sorted({info for site in site_folders(prefix) for info in site.resolve().glob("*.*-info")})


def _name(folder: Path) -> str:
    return canonicalize_name(folder.stem.partition("-")[0])


def _state(locked: Locked, prefix: Path) -> list[str]:
    folders = [f"{folder.name} {folder.lstat().st_mtime_ns}" for folder in _folders(prefix)]
    return [*folders, *(extension.name for extension in locked.settings.extensions)]


def _note(prefix: Path) -> str:
    return str(prefix / "provision" / "exact.json")
