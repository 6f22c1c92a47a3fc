"""Bringing a conda environment to exactly the lock, with no solve."""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from provisioner.errors import BadInput, NetworkOrDisk
from provisioner.install.conda import Conda, writable
from provisioner.install.conda_hooks import add_activation
from provisioner.install.conda_pip import install_wheels, refuse_offline, remove_dropped_wheels, wheels_to_install
from provisioner.install.damage import cached_copy_is_whole, damaged_packages, remove_cut_bytecode
from provisioner.install.disk import check_disk, is_cached
from provisioner.install.installed import conda_marker, conda_unfinished
from provisioner.install.placement import usable
from provisioner.install.sources import mirrored, show_downloads
from provisioner.install.wheels import download_sizes
from provisioner.portable.plan import WINDOWS, host_platform, read_cache
from provisioner.project.install_order import in_install_order
from provisioner.project.locked import Locked
from provisioner.project.pypi import public_url, requirements
from provisioner.rules.packages import Package
from provisioner.sources.mirrors import pixi_config

log = logging.getLogger(__name__)

_ANOTHER = "choose another name or path for --conda"


def install_with_conda(locked: Locked, conda: Conda, prefix: Path, *, repair: bool, offline: bool) -> None:
    packages = locked.lock.packages[host_platform()]
    _check_place(locked, conda, prefix)
    unfinished = conda_unfinished(prefix)
    surplus = _surplus(prefix, packages)
    suspect = repair or unfinished.exists()
    if suspect:
        remove_cut_bytecode(prefix)
        damaged = _damaged(conda, prefix, read_contents=repair)
        surplus |= damaged
        # Wherever pip has a record mamba runs it, and stops if that fails.
        for record in (prefix / "conda-meta").glob("pip-[0-9]*.json") if damaged & {"python", "pip"} else ():
            record.unlink()
    if "python" in surplus:
        # Packages of pure Python are linked into the folders of one version.
        surplus |= {name for name, record in _records(prefix).items() if record["noarch"] or name == "pip"}
    surplus &= set(_records(prefix))
    present = set(_records(prefix)) - surplus
    missing = [package for package in in_install_order(packages) if package.name not in present]
    wanted = [package for package in missing if not any(_in_cache(package, cache) for cache in conda.caches)]
    if offline and wanted:
        raise NetworkOrDisk(
            f"{len(wanted)} packages are not in {conda.name}'s cache",
            evidence=", ".join(package.name for package in wanted[:10]),
            fix="run once without --offline",
        )
    if "python" in present:
        wheels = wheels_to_install(locked, prefix, suspect=suspect, read_contents=repair)
    else:
        wheels = requirements(locked, host_platform())
    if offline:
        refuse_offline(wheels)
    show_downloads(locked.project, wanted, wheels)
    wheel_bytes = sum(download_sizes(wheels, locked.project))
    check_disk(prefix, missing, pkgs=next(filter(writable, conda.caches), conda.caches[0]), wheel_bytes=wheel_bytes)

    # The marker comes first, so that whatever a killed run leaves is still known to be ours.
    conda_marker(prefix).parent.mkdir(parents=True, exist_ok=True)
    conda_marker(prefix).write_text(json.dumps({"project": str(locked.project.root)}), encoding="utf-8")
    if surplus or missing or wheels:
        unfinished.touch()
        (prefix / "conda-meta").mkdir(exist_ok=True)
        (prefix / "conda-meta" / "history").touch()
    if "python" in present:
        remove_dropped_wheels(locked, prefix)
    if surplus:
        log.info("removing what differs from the lock: %s", ", ".join(sorted(surplus)))
        conda.run("remove", prefix, ["--force", "--offline", *sorted(surplus)])
    if missing:
        cached = len(missing) - len(wanted)
        log.info("installing %d packages with %s, %d of them from its cache", len(missing), conda.name, cached)
        _install(locked, conda, prefix, missing, offline=offline)
    add_activation(locked.project, prefix)
    install_wheels(locked, prefix, wheels, offline=offline)
    unfinished.unlink(missing_ok=True)


def _install(locked: Locked, conda: Conda, prefix: Path, packages: Sequence[Package], *, offline: bool) -> None:
    mirrors = pixi_config(locked.project.root).mirrors
    urls = [public_url(mirrored(package.url, mirrors)) for package in packages]
    # Every conda checks an MD5 in such a file, and only recent ones a SHA-256.
    lines = [f"{url}#{package.md5 or package.sha256}".rstrip("#") for url, package in zip(urls, packages, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "explicit.txt")
        listing.write_text("\n".join(["@EXPLICIT", *lines, ""]), encoding="utf-8")
        channel = ["--override-channels", "--channel", urls[0].rsplit("/", 2)[0]]
        conda.run("install", prefix, ["--file", listing, *channel, *(["--offline"] if offline else [])])


def _check_place(locked: Locked, conda: Conda, prefix: Path) -> None:
    marker = conda_marker(prefix)
    if prefix == conda.base.resolve():
        raise BadInput(f"{prefix} is {conda.name}'s base environment", fix=_ANOTHER)
    # An empty `provision` folder is what a run leaves that was killed before it wrote the marker.
    if prefix.exists() and not marker.exists() and (prefix.is_file() or set(prefix.rglob("*")) - {marker.parent}):
        raise BadInput(f"{prefix} is there already, and provision did not make it", fix=_ANOTHER)
    if not usable(prefix) and not WINDOWS:
        raise BadInput(
            f"nothing would build in {prefix}",
            cause="space-in-path",
            evidence="conda's gcc cannot link from a path with a space or a special character",
            fix=_ANOTHER,
        )
    owner = Path((read_cache(str(marker)) or {}).get("project") or locked.project.root)
    if owner != locked.project.root and owner.is_dir() and _surplus(prefix, locked.lock.packages[host_platform()]):
        raise BadInput(f"{prefix} holds the stack of another project, {owner}", fix=_ANOTHER)


def _records(prefix: Path) -> dict[str, dict[str, Any]]:
    """conda's record of each installed package. One that a killed run cut short counts as not installed."""
    records = {}
    for path in (prefix / "conda-meta").glob("*.json"):
        if record := read_cache(str(path)):
            records[record["name"]] = {key: record.get(key) for key in ("version", "build", "md5", "noarch")}
        else:
            path.unlink()
    return records


def _surplus(prefix: Path, packages: Mapping[str, Package]) -> set[str]:
    def is_locked(name: str, record: Mapping[str, Any]) -> bool:
        package = packages.get(name)
        if not package or (package.version, package.build) != (record["version"], record["build"]):
            return False
        return not (package.md5 and record["md5"]) or bool(package.md5 == record["md5"])

    return {name for name, record in _records(prefix).items() if not is_locked(name, record)}


def _damaged(conda: Conda, prefix: Path, *, read_contents: bool) -> set[str]:
    log.info("checking the environment's files")
    try:
        damaged = damaged_packages(prefix, read_contents=read_contents)
    except ValueError:
        log.info("the environment's records are damaged, so every package is installed again")
        return set(_records(prefix))
    names = set()
    for record_file, path in damaged.items():
        record = read_cache(str(record_file))
        names.add(record["name"])
        log.info("repairing %s: %s is missing or altered", record["name"], path)
        # Files are hard links, so an edit in place has changed the cache's copy too.
        source = Path(record.get("link", {}).get("source", ""))
        cached = any(source.parent.is_relative_to(cache) for cache in conda.caches)
        if cached and not cached_copy_is_whole(source, read_contents=read_contents):
            shutil.rmtree(source, ignore_errors=True)
    return names


def _in_cache(package: Package, cache: Path) -> bool:
    """mamba files a package under its channel's host and path, where conda has it at the top."""
    archive = "/".join(package.url.split("/")[-2:])
    nested = (cache.glob(f"{scheme}/{'*/' * depth}{archive}") for scheme in ("http", "https") for depth in range(1, 6))
    return is_cached(package, cache) or (cache / Path(archive).name).exists() or any(map(any, nested))
