"""What an install downloads: from where, whether the disk has room, and whether the hashes agree."""

import asyncio
import hashlib
import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import rattler
from packaging.utils import canonicalize_name
from rattler.package_streaming import download_to_writer

from provisioner.errors import NetworkOrDisk
from provisioner.folders import pixi_cache
from provisioner.pixi.runner import CHECKS_WHEEL_HASHES, Pixi
from provisioner.pixi.sources import manifest_logins
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.project.pypi import LockedRequirement, requirements
from provisioner.redact import redact
from provisioner.rules.packages import Package
from provisioner.rules.versions import dotted
from provisioner.sources.logins import login_for
from provisioner.sources.mirrors import addresses, mirrored_part, pixi_config, show_sources
from provisioner.state import discard

# Installed bytes for each byte downloaded, between the 2.6 and 3.1 measured on a CUDA 12.9 and an 11.8 stack.
UNPACKED = 2.9
# The same for the wheels of torch and its CUDA libraries.
UNPACKED_WHEEL = 1.7
# The share of an environment that cannot be hard-linked from the cache, since it holds the environment's path.
_COPIED = 0.1
_TIMEOUT = 10
log = logging.getLogger(__name__)

_AT_ONCE, _ATTEMPTS, _DOWNLOAD_TIMEOUT = 8, 3, 6 * 3600


def show_downloads(project: Project, packages: Sequence[Package], wheels: Sequence[LockedRequirement] = ()) -> None:
    """A lock can name any host, so each is shown before it is contacted, as is each mirror."""
    config = pixi_config(project.root)
    remote = [wheel.url for wheel in wheels if not wheel.local]
    hosts = [mirrored_part(url, config.mirrors) or "://".join(urlsplit(url)[:2]) for url in remote]
    if urls := [*(package.channel for package in packages), *hosts]:
        show_sources(urls, config, project.root)


def mirrored(url: str, mirrors: Mapping[str, Sequence[str]]) -> str:
    """For conda and pip, which do not read pixi's mirrors and apply none of their own to a lock's URLs."""
    plain = (address for address in addresses(url, mirrors) if address.startswith(("http://", "https://", "file://")))
    return next(plain, url)


def check_disk(prefix: Path, missing: Sequence[Package], *, pkgs: Path | None = None, wheel_bytes: int = 0) -> None:
    """`missing` are the conda packages that the environment lacks, and `wheel_bytes` the wheels to download."""
    pkgs = pkgs or pixi_cache("conda-packages")
    cache, prefix, wheels = _existing(pkgs), _existing(prefix), UNPACKED_WHEEL * wheel_bytes
    download = UNPACKED * sum(package.size for package in missing if not is_cached(package, pkgs)) + wheels
    whole = UNPACKED * sum(package.size for package in missing)
    same_disk = cache.stat().st_dev == prefix.stat().st_dev
    needs = {prefix: download + _COPIED * whole} if same_disk else {cache: download, prefix: whole + wheels}
    for folder, needed in needs.items():
        if (free := shutil.disk_usage(folder).free) < needed:
            raise NetworkOrDisk(
                f"there is not enough disk space in {folder}",
                cause="disk",
                evidence=f"about {needed / 1e9:.2f} GB is needed, and {free / 1e9:.2f} GB is free",
                fix="free some space, or put the project and PIXI_CACHE_DIR on a larger disk",
            )


def is_full(path: Path) -> bool:
    """With a margin for the files that a failed program removes."""
    return shutil.disk_usage(_existing(path)).free < 1_000_000


def cached_folder(package: Package, pkgs: Path | None = None) -> Path:
    return (pkgs or pixi_cache("conda-packages")) / f"{package.name}-{package.version}-{package.build}"


def is_cached(package: Package, pkgs: Path | None = None) -> bool:
    return cached_folder(package, pkgs).is_dir()


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def site_folders(prefix: Path) -> list[Path]:
    return [*prefix.glob("lib/python*/site-packages"), *prefix.glob("Lib/site-packages")]


def missing_wheels(locked: Locked, prefix: Path | None) -> list[LockedRequirement]:
    """Those that are not installed at their locked version. With no prefix, all."""
    if not locked.lock.wheels.get(host_platform()):
        return []
    folders = (folder.stem for site in (site_folders(prefix) if prefix else ()) for folder in site.glob("*.dist-info"))
    installed = {canonicalize_name(name): version for name, _, version in (stem.rpartition("-") for stem in folders)}
    return [
        wheel
        for wheel in requirements(locked, host_platform())
        # The lock has no version for a package that works its own out when it is built.
        if wheel.name not in installed or wheel.version not in ("", installed[canonicalize_name(wheel.name)])
    ]


def in_pixis_cache(wheel: LockedRequirement, cache: Path) -> bool:
    """uv files a package by index and name, and then by the rest of its file's name. A git source is not looked for."""
    if wheel.local or wheel.url.startswith("git+"):
        return True
    rest = wheel.file_name.removesuffix(".whl").partition("-")[2] if wheel.file_name.endswith(".whl") else ""
    # A long name is cut short, and ends in a digest.
    entry = f"{wheel.version}-*.http" if len(rest) > 64 else f"{rest}.http"
    patterns = [f"wheels-v*/{index}/{wheel.name}/{entry}" for index in ("pypi", "*/*")]
    if not rest:
        patterns = [f"sdists-v*/{index}/{wheel.name}/{wheel.version}" for index in ("pypi", "index/*")]
        patterns += [] if wheel.on_default_index else ["sdists-v*/url/*"]
    return any(any(cache.glob(pattern)) for pattern in patterns)


def remove_from_cache(names: Collection[str], cache: Path) -> None:
    """Delete uv's unpacked copies of some packages, and the entries that point at them. The rest may be anyone's."""
    for info in list(cache.glob("archive-v*/*/*.dist-info")):
        if canonicalize_name(info.name.partition("-")[0]) in names and info.exists():
            discard(info.parent)
    for name in names:
        for entry in [*cache.glob(f"wheels-v*/pypi/{name}"), *cache.glob(f"wheels-v*/*/*/{name}")]:
            discard(entry)


def download_sizes(wheels: Sequence[LockedRequirement], project: Project) -> list[int]:
    """pixi.lock does not hold a wheel's size, so its server is asked. One that does not tell counts as 0."""
    if not wheels:
        return []
    import requests

    config = pixi_config(project.root)
    proxies = {scheme: str(url) for scheme, url in (("http", config.proxy_http), ("https", config.proxy_https)) if url}

    def size(wheel: LockedRequirement) -> int:
        if wheel.local or wheel.url.startswith("git+"):
            return 0
        with suppress(requests.RequestException, ValueError, KeyError):
            url = mirrored(wheel.url, config.mirrors)
            answer = requests.head(url, proxies=proxies, allow_redirects=True, timeout=_TIMEOUT)
            return int(answer.headers["Content-Length"]) if answer.ok else 0
        return 0

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(size, wheels))


def check_hashes(pixi: Pixi, wheels: Sequence[LockedRequirement]) -> None:
    """Read each file from its index before pixi does, unless pixi has cached it since such a check."""
    root = pixi.manifest.parent
    if pixi.offline:
        return
    # The lock has no hash of its own for a file that the manifest names.
    wheels = [wheel for wheel in wheels if wheel.direct or pixi.version < CHECKS_WHEEL_HASHES]
    cache = pixi_cache("pypi-wheels", root)
    checked = cache / "checked-by-provision"
    pending = [
        wheel
        for wheel in wheels
        if wheel.sha256 and not ((checked / wheel.sha256).exists() and in_pixis_cache(wheel, cache))
    ]
    if not pending:
        return
    newer = dotted(CHECKS_WHEEL_HASHES)
    log.info(
        "checking the hashes of %d PyPI packages; with pixi %s or newer this needs no download", len(pending), newer
    )
    for wheel, digest in zip(pending, asyncio.run(_digests(pending, pixi.manifest)), strict=True):
        if digest != wheel.sha256:
            raise NetworkOrDisk(
                f"{wheel.file_name} does not have the hash in the lock",
                cause="hash-mismatch",
                evidence=f"the lock has {wheel.sha256}, and the download has {digest}",
                fix="check that the index, mirror or proxy serves the file that was locked",
            )
        checked.mkdir(parents=True, exist_ok=True)
        (checked / digest).touch()


async def _digests(wheels: Sequence[LockedRequirement], manifest: Path) -> list[str]:
    root, logins = manifest.parent, manifest_logins(manifest)
    client, turns = (
        rattler.Client.from_config(pixi_config(root), timeout=_DOWNLOAD_TIMEOUT),
        asyncio.Semaphore(_AT_ONCE),
    )

    async def digest(wheel: LockedRequirement) -> str:
        if login_for(wheel.url, logins):
            from provisioner.sources.transport import Transport

            async with turns:
                return await asyncio.to_thread(Transport(root, logins).copy, wheel.url, ())
        for _ in range(_ATTEMPTS):
            whole = hashlib.sha256()
            try:
                async with turns:
                    await download_to_writer(client, wheel.url, SimpleNamespace(write=whole.update))
                return whole.hexdigest()
            except (OSError, RuntimeError) as error:
                reason = redact(str(error))
        raise NetworkOrDisk(
            f"{wheel.file_name} could not be downloaded",
            evidence=reason,
            fix="check the network, and pixi's mirrors, proxy and credentials",
        )

    return await asyncio.gather(*map(digest, wheels))
