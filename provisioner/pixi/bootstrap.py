"""Finding a pixi that is new enough, or getting one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from provisioner import process
from provisioner.folders import on_path, pixi_home
from provisioner.pixi.runner import EXE, OLDEST_PIXI, Pixi, fetched_pixi
from provisioner.pixi.text import LOCK
from provisioner.rules.versions import Version, dotted, version

# From 0.71 pixi locks a platform with system requirements under a name such as p1. Only from this release on does it
# reliably match such a name to the manifest; an older pixi calls the lock stale, and would write the old form back.
_READS_NAMED_PLATFORMS: Version = (0, 72, 2)


class Needed(NamedTuple):
    version: Version
    reason: str = ""

    def __str__(self) -> str:
        return f"pixi {dotted(self.version)} or newer"


def needed_pixi(manifest: Path) -> Needed:
    """`provision run` comes here, so the files are only searched, not parsed."""
    needs = [Needed(OLDEST_PIXI)]
    if floor := re.search(r"""^\s*requires-pixi\s*=\s*["']\s*>=\s*([0-9.]+)""", _start_of(manifest), re.M):
        needs.append(Needed(version(floor[1]), f"{manifest.name} requires it"))
    if re.search(r"^- name: .+\n  subdir: ", _start_of(manifest.with_name(LOCK)), re.M):
        needs.append(Needed(_READS_NAMED_PLATFORMS, f"{LOCK} has the form that pixi writes from 0.71 on"))
    return max(needs, key=lambda needed: needed.version)


def find_pixi(manifest: Path) -> Pixi | None:
    oldest = needed_pixi(manifest).version
    users = [Path(path)] if (path := on_path("pixi")) else []
    for program in (*users, pixi_home() / "bin" / EXE, fetched_pixi(manifest.parent)):
        if (found := pixi_version(program)) >= oldest:
            return Pixi(program, manifest, found)
    return None


def get_pixi(manifest: Path, *, offline: bool = False) -> Pixi:
    """The user's pixi if it is new enough for this project, else one fetched from conda-forge."""
    if found := find_pixi(manifest):
        return replace(found, offline=offline)
    from provisioner.pixi.fetch import fetch_pixi
    from provisioner.state import exclusive

    program, needed = fetched_pixi(manifest.parent), needed_pixi(manifest)
    with exclusive(program.parent):
        # Another run may have fetched it while we waited.
        if pixi_version(program) < needed.version:
            fetch_pixi(program, manifest.parent, needed.version, needed.reason, offline=offline)
    return Pixi(program, manifest, pixi_version(program), offline)


def pixi_version(program: Path) -> Version:
    told = re.search(r"^pixi ([0-9.]+)", process.run([program, "--version"], timeout=20).output, re.M)
    return version(told[1]) if told else ()


def _start_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(20_000)
