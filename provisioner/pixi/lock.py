"""Read pixi.lock, and write one where pixi may not solve."""

import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import rattler
from rattler.exceptions import ParseCondaLockError

from provisioner.errors import BadInput, CheckFailed
from provisioner.pixi.text import DEFAULT_STACK, LOCK, has_bom, read_text, refuse_merge_markers
from provisioner.redact import redact, refuse_credentials
from provisioner.resolve.catalog import as_package, channel_url
from provisioner.rules.packages import Package

MAX_LOCK_BYTES = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Wheel:
    name: str
    version: str
    location: str
    sha256: str = ""


@dataclass(frozen=True, kw_only=True)
class Lock:
    """One stack's part of pixi.lock. Packages are listed by platform, then by name."""

    channels: tuple[str, ...]
    packages: Mapping[str, Mapping[str, Package]]
    wheels: Mapping[str, Mapping[str, Wheel]]
    chosen_entries: Mapping[str, str] = field(default_factory=dict)
    """For a platform that is locked in several different ways, pixi's name for the one that is here."""


def read_lock(path: Path, stack_name: str = DEFAULT_STACK) -> Lock:
    if not path.exists():
        raise CheckFailed(f"{LOCK} is missing", cause="stale-lock", fix="provision update, then commit it")
    text = read_text(path, MAX_LOCK_BYTES)
    refuse_merge_markers(path, text, fix=f"git checkout --theirs {LOCK}, then: provision update")
    try:
        environment = _parse(path, text).environment(stack_name)
        if environment is None:
            raise CheckFailed(f"{LOCK} has no {stack_name} environment", cause="stale-lock", fix="provision update")
        packages: dict[str, dict[str, Package]] = {}
        wheels, names, chosen = {}, {}, {}
        # pixi may name a platform p1 or p2, and lock one subdir for several kinds of machine. Ours has CUDA.
        for platform in sorted(environment.platforms(), key=_cuda_first):
            subdir, records = str(platform.subdir), environment.conda_repodata_records_for_platform(platform) or []
            conda = {package.name: package for package in map(as_package, records)}
            pypi = {wheel.name: _wheel(wheel) for wheel in environment.pypi_packages_for_platform(platform) or []}
            if subdir not in packages:
                packages[subdir], wheels[subdir], names[subdir] = conda, pypi, platform.name
            elif (conda, pypi) != (packages[subdir], wheels[subdir]):
                chosen[subdir] = names[subdir]
    except ParseCondaLockError as error:
        if newer := re.search(r"newer lockfile format version ([0-9]+)", str(error)):
            raise BadInput(
                f"{LOCK} has format {newer[1]}, which a newer pixi wrote",
                cause="newer-format",
                fix="upgrade provision; that pixi can still install and run the project",
            ) from None
        raise BadInput(
            f"{LOCK} is damaged",
            cause="damaged-lock",
            evidence=redact(str(error))[:300],
            fix=f"git checkout {LOCK}, or delete it and run: provision update",
        ) from None
    channels = tuple(str(channel).rstrip("/") for channel in environment.channels())
    for channel in {*channels, *(package.channel for locked in packages.values() for package in locked.values())}:
        refuse_credentials(channel)
    return Lock(channels=channels, packages=packages, wheels=wheels, chosen_entries=chosen)


def lock_text(
    channels: Sequence[str],
    records: Mapping[str, Sequence[rattler.RepoDataRecord]],
    environments: Collection[str] = (DEFAULT_STACK,),
) -> str:
    """Write our own solves as a lock, for when pixi may not use the network."""
    platforms = {name: rattler.LockPlatform(name) for name in records}
    lock = rattler.LockFile(list(platforms.values()))
    for environment in environments:
        lock.set_channels(environment, [rattler.LockChannel(f"{channel_url(channel)}/") for channel in channels])
        for name, platform in platforms.items():
            for record in records[name]:
                lock.add_conda_package(environment, platform, record)
    return _as_text(lock)


def without_environments(path: Path, names: Collection[str]) -> str:
    """Return a lock's text without these environments and the packages that only they have. pixi would keep them."""
    entry = rf"""(?m)^  ['"]?(?:{"|".join(map(re.escape, names))})['"]?:\n(?:    .*\n)+"""
    before, header, rest = read_text(path, MAX_LOCK_BYTES).partition("\nenvironments:\n")
    environments, end, packages = rest.partition("\npackages:")
    with tempfile.TemporaryDirectory() as folder:
        text = before + header + re.sub(entry, "", f"{environments}\n") + end[1:] + packages
        Path(folder, LOCK).write_text(text, encoding="utf-8")
        return _as_text(rattler.LockFile.from_path(Path(folder, LOCK)))


def _as_text(lock: rattler.LockFile) -> str:
    with tempfile.TemporaryDirectory() as folder:
        lock.to_path(Path(folder, LOCK))
        return Path(folder, LOCK).read_text(encoding="utf-8")


def _cuda_first(platform: rattler.LockPlatform) -> tuple[bool, str]:
    return not any(str(name).startswith("__cuda") for name in platform.virtual_packages), platform.name


def _parse(path: Path, text: str) -> rattler.LockFile:
    if not has_bom(path):
        return rattler.LockFile.from_path(path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, LOCK).write_text(text, encoding="utf-8")
        return rattler.LockFile.from_path(Path(folder, LOCK))


def _wheel(locked: rattler.PypiLockedPackage) -> Wheel:
    # For a package with no hash, such as one from a path or git, rattler gives a wrapper around nothing.
    digest = None
    with suppress(AttributeError):
        digest = cast(Any, locked.hashes).sha256
    return Wheel(
        name=locked.name, version=str(locked.version or ""), location=locked.location, sha256=(digest or b"").hex()
    )
