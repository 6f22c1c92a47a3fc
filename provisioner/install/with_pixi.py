"""Install exactly the lock with pixi, and repair an environment that a fault left damaged."""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import tomlkit

from provisioner.errors import MachineLacks, NetworkOrDisk
from provisioner.folders import pixi_cache
from provisioner.install import verified
from provisioner.install.downloads import (
    Caches,
    Download,
    Progress,
    as_downloads,
    cached_folder,
    check_disk,
    check_hashes,
    is_full,
    locked_downloads,
    missing_wheels,
    remove_from_cache,
    show_hosts,
    site_folders,
    total_size,
    with_sizes,
)
from provisioner.install.installed import has_moved, is_plain_path, prefix_note, unfinished_marker
from provisioner.install.repair import (
    damaged_in_cache,
    damaged_packages,
    damaged_wheels,
    has_cut_record,
    remove_cut_bytecode,
)
from provisioner.install.sizes import DownloadMeter
from provisioner.pixi.failures import failure
from provisioner.pixi.runner import HAS_OFFLINE_MODE, Pixi
from provisioner.pixi.text import read_text
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.project.git_files import is_committed
from provisioner.project.locked import Locked
from provisioner.project.project import MAX_MANIFEST_BYTES, Project
from provisioner.project.pypi import LockedRequirement, requirements
from provisioner.project.trust import note_installed_here, refuse_outside, secure_state, was_installed_here
from provisioner.rules.packages import Package
from provisioner.rules.versions import dotted
from provisioner.state import DISCARDED, discard

log = logging.getLogger(__name__)
_ATTEMPTS = 3
# pixi retries an error status itself, but not a download that is cut short.
_CUT_SHORT = r"(?i)end of file|unexpected eof|connection (reset|closed)|error decoding response|timed out|io error"
# While these files are there, pixi does not look at the environment.
_MARKERS = ("pixi", ".pixi-environment-fingerprint")


def place_environment(project: Project, pixi: Pixi) -> Path:
    """Return the environment's path. It goes into pixi's cache if gcc could not link from the project's path."""
    ignore_state(project)
    prefix = _ask_prefix(project, pixi)
    if (
        not is_plain_path(prefix)
        and is_plain_path(pixi_cache("detached-environments", project.root))
        and _detach(project)
    ):
        prefix = _ask_prefix(project, pixi)
        log.info("the project's path has a space or a special character, so the environment goes in %s", prefix)
    # pixi links to detached environments, and leaves that link as it is when the project has moved.
    link = project.root / ".pixi" / "envs"
    if link.is_symlink() and link.resolve() != prefix.parent.resolve():
        link.unlink()
    # Microsoft's compiler copes, so on Windows there is no reason to stop.
    if not is_plain_path(prefix) and not WINDOWS:
        raise MachineLacks(
            f"nothing would build in {prefix}",
            cause="space-in-path",
            evidence="conda's gcc cannot link from a path with a space or a special character",
            fix="pixi config set --global detached-environments /a/plain/folder",
        )
    return prefix


def ignore_state(project: Project) -> None:
    """Make the state folder, which git ignores whatever the project's .gitignore says."""
    secure_state(project)
    project.stack_state.mkdir(parents=True, exist_ok=True)
    (project.state / ".gitignore").write_text("*\n")


def _ask_prefix(project: Project, pixi: Pixi) -> Path:
    environments = cast(list[dict[str, Any]], pixi.json("info")["environments_info"])
    return Path(next(entry["prefix"] for entry in environments if entry["name"] == project.stack_name))


def _detach(project: Project) -> bool:
    """Turn on pixi's setting for this checkout alone. A committed configuration is left as it is."""
    config = project.root / ".pixi" / "config.toml"
    refuse_outside(project.root, ".pixi/config.toml")
    config.parent.mkdir(exist_ok=True)
    if not config.exists():
        with (config.parent / ".gitignore").open("a") as file:
            file.write("\n*\n")
    elif is_committed(project, config):
        return False
    document = tomlkit.parse(read_text(config, MAX_MANIFEST_BYTES) if config.exists() else "")
    document["detached-environments"] = True
    config.write_text(tomlkit.dumps(document), encoding="utf-8")
    return True


def install(locked: Locked, pixi: Pixi, prefix: Path, progress: Progress, *, repair: bool) -> None:
    """Install what the environment lacks of the lock. After a fault, or with `repair`, its files are checked too."""
    project, packages = locked.project, locked.lock.packages[host_platform()].values()
    caches, unfinished = Caches.of(project), unfinished_marker(project)
    suspect = repair or unfinished.exists() or has_cut_record(prefix)
    afresh, damaged = _inspect(project, prefix, suspect=suspect, read_contents=repair)

    records = {_record(prefix, package): package for package in packages}
    present = set() if afresh else set((prefix / "conda-meta").glob("*.json"))
    missing = [package for record, package in records.items() if record not in present or record in damaged]
    wheels = missing_wheels(locked, None if afresh else prefix)
    # Files are hard links, so an edit in place has changed the cache's copy too.
    spoilt = damaged_in_cache(missing, caches.conda, read_contents=repair) if suspect else []
    needed = as_downloads(missing, wheels)
    wanted = [file for file in needed if file.package in spoilt or not caches.hold(file)]
    if pixi.offline and wanted:
        raise _not_cached(sorted(file.package.name for file in wanted))
    _refuse_own_indexes(pixi, wheels)
    if not pixi.pack_variables:
        # pixi asks a package's own index even for a file that it has cached.
        show_hosts(project, [*wanted, *as_downloads((), [wheel for wheel in wheels if wheel.own_index])])
        wanted = with_sizes(wanted, project)
    check_disk(prefix, caches.conda, missing, wanted)
    check_hashes(
        project, pixi, locked_downloads(locked, host_platform()) if _lock_is_newer(locked) else needed, progress
    )

    # Nothing has been touched so far. From here the marker tells the next run not to trust what it finds.
    if suspect or missing or wheels or present != set(records) or _lock_is_newer(locked):
        unfinished.touch()
        for marker in _MARKERS:
            (prefix / "conda-meta" / marker).unlink(missing_ok=True)
    for package in spoilt:
        log.info("the cache's copy of %s is damaged, so it is downloaded again", package.name)
        discard(cached_folder(package, caches.conda))
    if afresh:
        discard(prefix)
    for leftover in prefix.parent.glob(f".*{DISCARDED}"):
        discard(leftover)
    # The activation scripts of release 0.1 keep bytecode here, and fail if a full disk has cut it short.
    shutil.rmtree(prefix / "provision" / "bytecode", ignore_errors=True)
    if suspect or not verified.has_passed(prefix):
        remove_cut_bytecode(prefix)
    for record, file in damaged.items():
        # Without its record, pixi sees a package as not installed. Those that the lock lacks, it removes by theirs.
        if record in records:
            log.info("repairing %s: %s is missing or altered", records[record].name, file)
            record.unlink()
    if count := len(missing) + len(wheels):
        packages_text = "1 package" if count == 1 else f"{count} packages"
        log.info("installing %s, %d from the cache", packages_text, count - len(wanted))
    run_pixi_install(project, pixi, wanted, progress, prefix=prefix)
    if suspect:
        _repair_wheels(locked, pixi, prefix, progress, read_contents=repair)
    prefix_note(project).write_text(str(prefix), encoding="utf-8")
    note_installed_here(project)
    unfinished.unlink(missing_ok=True)


def run_pixi_install(
    project: Project, pixi: Pixi, wanted: Sequence[Download], progress: Progress, *, prefix: Path | None = None
) -> None:
    """Run `pixi install`, showing the progress of the `wanted` files. Then check `prefix` for a full disk."""
    meter, total = DownloadMeter(wanted, Caches.of(project)), total_size(wanted)
    arguments = ("--locked", "--environment", project.stack_name)
    for attempts_left in reversed(range(_ATTEMPTS)):
        with progress(total) as show:
            result = pixi.attempt("install", *arguments, on_tick=lambda pid: show(meter.bytes_done(pid)))
            if result.ok:
                show(total)
        # On a full disk pixi may crash, or report success although it could not write a package's record.
        if prefix and (has_cut_record(prefix) or (not result.ok and is_full(prefix))):
            raise NetworkOrDisk(
                "the disk is full",
                cause="disk",
                evidence=f"not all of {prefix} could be written",
                fix="free some space, then run: provision install",
                detail=failure("install", result.output).detail,
            )
        if result.ok:
            return
        error = failure("install", result.output)
        if not (attempts_left and error.findings[0].cause == "network" and re.search(_CUT_SHORT, result.output)):
            raise error
        log.info("a download was cut short; trying again")


def _inspect(project: Project, prefix: Path, *, suspect: bool, read_contents: bool) -> tuple[bool, dict[Path, str]]:
    """Return whether the environment must be made again, and if not, its damaged packages."""
    if not prefix.exists():
        return False, {}
    if not was_installed_here(project) and prefix.is_relative_to(project.root) and is_committed(project, prefix):
        log.warning(
            "git holds files of the environment, so it is made again from the lock; run: git rm -r --cached .pixi"
        )
        return True, {}
    if has_moved(prefix):
        log.info("the project has moved, so its environment is made again; built extensions need rebuilding")
        return True, {}
    if not suspect:
        return False, {}
    log.info("checking the environment's files")
    try:
        return False, damaged_packages(prefix, read_contents=read_contents)
    except ValueError:
        log.info("the environment's records are damaged, so it is made again; built extensions need rebuilding")
        return True, {}


def _lock_is_newer(locked: Locked) -> bool:
    """Return whether pixi may replace a PyPI package by another file of the same version, which no record shows."""
    note = prefix_note(locked.project)
    if not locked.lock.wheels.get(host_platform()):
        return False
    return not note.exists() or note.stat().st_mtime_ns < locked.project.lock.stat().st_mtime_ns


def _repair_wheels(locked: Locked, pixi: Pixi, prefix: Path, progress: Progress, *, read_contents: bool) -> None:
    names = locked.lock.wheels.get(host_platform(), {})
    damaged = damaged_wheels(site_folders(prefix), names, read_contents=read_contents)
    if not damaged:
        return
    for name, file in damaged.items():
        log.info("repairing %s: %s is missing or altered", name, file)
    wheels = [wheel for wheel in requirements(locked, host_platform()) if wheel.name in damaged]
    _refuse_own_indexes(pixi, wheels)
    cache = pixi_cache("pypi-wheels", locked.project.root)
    if spoilt := damaged_wheels(cache.glob("archive-*/*"), damaged, read_contents=read_contents):
        if pixi.offline:
            raise _not_cached(list(spoilt))
        log.info("the cache's copy of %s is damaged too, so it is downloaded again", ", ".join(spoilt))
        remove_from_cache(spoilt, cache)
    check_hashes(locked.project, pixi, as_downloads((), wheels), progress)
    pixi.run("reinstall", "--locked", "--environment", locked.project.stack_name, *damaged)


def _refuse_own_indexes(pixi: Pixi, wheels: Sequence[LockedRequirement]) -> None:
    names = [wheel.name for wheel in wheels if wheel.own_index]
    if names and pixi.offline and pixi.version < HAS_OFFLINE_MODE:
        raise NetworkOrDisk(
            f"pixi {dotted(pixi.version)} needs the network to install {', '.join(names)}",
            evidence="it asks a package's own index, such as PyTorch's, even for a file that it has cached",
            fix=f"run it without --offline, or use pixi {dotted(HAS_OFFLINE_MODE)} or newer",
        )


def _not_cached(names: Sequence[str]) -> NetworkOrDisk:
    return NetworkOrDisk(
        "some of the lock's packages are missing from the cache, or damaged there",
        evidence=", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else ""),
        fix="run once without --offline",
    )


def _record(prefix: Path, package: Package) -> Path:
    return prefix / "conda-meta" / f"{package.name}-{package.version}-{package.build}.json"
