"""Installing the lock's PyPI packages into a conda environment."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from provisioner import process
from provisioner.errors import NetworkOrDisk
from provisioner.install.damage import damaged_wheels
from provisioner.install.downloads import mirrored, missing_wheels, site_folders
from provisioner.install.installed import conda_variables, python_in
from provisioner.pixi.failures import failure
from provisioner.pixi.sources import manifest_logins
from provisioner.portable.plan import host_platform
from provisioner.portable.torch_pin import PIN_TORCH
from provisioner.project.locked import Locked
from provisioner.project.pypi import LockedRequirement, requirements
from provisioner.sources.logins import netrc_variables
from provisioner.sources.mirrors import pixi_config
from provisioner.state import read_note, write_note

log = logging.getLogger(__name__)


def wheels_to_install(locked: Locked, prefix: Path, *, suspect: bool, read_contents: bool) -> list[LockedRequirement]:
    """Those that are missing, are another file than the lock's, or in a suspect environment are damaged."""
    wanted = requirements(locked, host_platform())
    names = {wheel.name for wheel in missing_wheels(locked, prefix)}
    if suspect:
        damaged = damaged_wheels(site_folders(prefix), [wheel.name for wheel in wanted], read_contents=read_contents)
        for name, file in damaged.items():
            log.info("repairing %s: %s is missing or altered", name, file)
        names |= set(damaged)
    done = _installed(prefix)
    return [wheel for wheel in wanted if wheel.name in names or done.get(wheel.name) != wheel.exact]


def refuse_offline(wheels: Sequence[LockedRequirement]) -> None:
    if remote := [wheel.name for wheel in wheels if not wheel.local]:
        raise NetworkOrDisk(f"pip needs the network for {', '.join(remote)}", fix="run once without --offline")


def remove_dropped_wheels(locked: Locked, prefix: Path) -> None:
    """Before conda runs, since a package that moves from PyPI to conda has the same files. The user's own stay."""
    done, wanted = _installed(prefix), {wheel.name for wheel in requirements(locked, host_platform())}
    if (dropped := sorted(set(done) - wanted)) and any(prefix.glob("conda-meta/pip-[0-9]*.json")):
        log.info("removing with pip: %s", ", ".join(dropped))
        _pip(locked, prefix, "uninstall", "--yes", *dropped)
        write_note(_note(prefix), {name: exact for name, exact in done.items() if name in wanted})


def install_wheels(locked: Locked, prefix: Path, wheels: Sequence[LockedRequirement], *, offline: bool) -> None:
    mirrors = pixi_config(locked.project.root).mirrors
    # As in pixi, those that build without isolation come last, since they may import the others.
    for isolated in (True, False):
        if batch := [wheel for wheel in wheels if wheel.isolated == isolated]:
            log.info("installing with pip: %s", ", ".join(wheel.name for wheel in batch))
            flags = [*([] if isolated else ["--no-build-isolation"]), *(["--no-index"] if offline else [])]
            words = [word for wheel in batch for word in _words(locked, wheel, mirrors)]
            _pip(locked, prefix, "install", "--no-deps", "--force-reinstall", *flags, *words)
    write_note(_note(prefix), {wheel.name: wheel.exact for wheel in requirements(locked, host_platform())})


def _pip(locked: Locked, prefix: Path, verb: str, *arguments: str) -> None:
    # Activation holds pip to the installed torch, which here may have to change.
    variables = conda_variables(prefix, {**os.environ, PIN_TORCH: "0"})
    command = [str(python_in(prefix)), "-I", "-m", "pip", "--disable-pip-version-check", verb, *arguments]
    with netrc_variables(manifest_logins(locked.project.manifest)) as logins:
        result = process.run(command, cwd=locked.project.root, env=variables | logins)
    if not result.ok:
        raise failure(verb, result.output, "pip")


def _words(locked: Locked, wheel: LockedRequirement, mirrors: Mapping[str, Sequence[str]]) -> list[str]:
    if not wheel.local:
        return [replace(wheel, url=mirrored(wheel.url, mirrors)).exact]
    place = wheel.url if "://" in wheel.url else str(locked.project.root / wheel.url)
    return ["--editable", place] if wheel.editable else [place]


def _installed(prefix: Path) -> dict[str, str]:
    return dict(read_note(_note(prefix)) or {})


def _note(prefix: Path) -> str:
    return str(prefix / "provision" / "pypi.json")
