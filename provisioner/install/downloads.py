"""List the files that an install fetches, and check their hosts, their hashes and the room for them."""

import asyncio
import hashlib
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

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
from provisioner.sources.index import Index
from provisioner.sources.logins import login_for
from provisioner.sources.mirrors import addresses, mirrored_part, pixi_config, show_sources
from provisioner.state import discard
from provisioner.text import counted

log = logging.getLogger(__name__)

Progress = Callable[[int], AbstractContextManager[Callable[[float], None]]]
"""Takes the bytes to download, and yields a function that shows how many of them are done."""

# Installed bytes for each byte downloaded, between the 2.6 and 3.1 measured on a CUDA 12.9 and an 11.8 stack.
UNPACKED = 2.9
# The same for the wheels of torch and its CUDA libraries.
UNPACKED_WHEEL = 1.7
# The share of an environment that cannot be hard-linked from the cache, since it holds the environment's path.
_COPIED = 0.1
_AT_ONCE, _ATTEMPTS, _DOWNLOAD_TIMEOUT = 8, 3, 6 * 3600


@dataclass(frozen=True)
class Download:
    """One file that an install fetches: a conda package, or a PyPI package's wheel, archive or repository."""

    package: Package | LockedRequirement
    size: int = 0
    """0 where it is not known. A lock holds no size for a PyPI package, so `with_sizes` asks for it."""

    @property
    def url(self) -> str:
        return self.package.url

    @property
    def file_name(self) -> str:
        return unquote(self.url.rpartition("/")[2])

    @property
    def sha256(self) -> str:
        return self.package.sha256

    def has_hash(self, sha256: str, md5: str) -> bool:
        """Tell whether a file with these hashes is the lock's, by the best hash that the lock has."""
        own_md5 = self.package.md5 if isinstance(self.package, Package) else ""
        return self.sha256 == sha256 if self.sha256 else own_md5 in ("", md5)

    @property
    def is_conda(self) -> bool:
        return isinstance(self.package, Package)

    @property
    def unpacked_size(self) -> float:
        return self.size * (UNPACKED if self.is_conda else UNPACKED_WHEEL)


class Caches(NamedTuple):
    """The folders in which pixi keeps what it has fetched."""

    conda: Path
    pypi: Path

    @classmethod
    def of(cls, project: Project) -> "Caches":
        return cls(pixi_cache("conda-packages", project.root), pixi_cache("pypi-wheels", project.root))

    def hold(self, download: Download) -> bool:
        package = download.package
        return is_cached(package, self.conda) if isinstance(package, Package) else _is_in_uv_cache(package, self.pypi)


def locked_downloads(locked: Locked, platform: str) -> list[Download]:
    """List every file that an install of the lock fetches into an empty cache."""
    return as_downloads(locked.lock.packages[platform].values(), requirements(locked, platform))


def as_downloads(packages: Iterable[Package], wheels: Iterable[LockedRequirement] = ()) -> list[Download]:
    """List the files of some packages. A PyPI package from a local folder or file has none to fetch."""
    conda = [Download(package, package.size) for package in packages]
    return conda + [Download(wheel) for wheel in wheels if not wheel.local]


def with_sizes(downloads: Sequence[Download], project: Project, index: Index | None = None) -> list[Download]:
    """Ask the servers for the sizes of the PyPI files: through `index`, or else with the manifest's logins."""
    urls = [download.url for download in downloads if not download.is_conda]
    if not urls:
        return list(downloads)
    from provisioner.sources.transport import Transport

    server = index or Transport(project.root, manifest_logins(project.manifest))
    with ThreadPoolExecutor(2 * _AT_ONCE) as pool:
        sizes = dict(zip(urls, pool.map(server.size, urls), strict=True))
    return [replace(download, size=sizes.get(download.url, download.size)) for download in downloads]


def total_size(downloads: Iterable[Download]) -> int:
    return sum(download.size for download in downloads)


def show_hosts(project: Project, downloads: Sequence[Download]) -> None:
    """Name each host and mirror before it is contacted, since a lock can name any."""
    config = pixi_config(project.root)
    urls = [
        package.channel
        if isinstance(package, Package)
        else mirrored_part(package.url, config.mirrors) or "://".join(urlsplit(package.url)[:2])
        for package in (download.package for download in downloads)
    ]
    if urls:
        show_sources(urls, config, project.root)


def mirrored(url: str, mirrors: Mapping[str, Sequence[str]]) -> str:
    """Return a URL on its first mirror. conda and pip do not read pixi's mirrors."""
    plain = (address for address in addresses(url, mirrors) if address.startswith(("http://", "https://", "file://")))
    return next(plain, url)


def check_disk(prefix: Path, cache: Path, missing: Iterable[Package], wanted: Sequence[Download]) -> None:
    """Refuse a disk that is too small. `missing` are the conda packages to install, and `wanted` the files to fetch."""
    cache, prefix = nearest_existing(cache), nearest_existing(prefix)
    download = sum(file.unpacked_size for file in wanted)
    wheels = sum(file.unpacked_size for file in wanted if not file.is_conda)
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
    """Return whether a disk is full, with a margin for the files that a failed program removes."""
    return shutil.disk_usage(nearest_existing(path)).free < 1_000_000


def cached_folder(package: Package, pkgs: Path | None = None) -> Path:
    return (pkgs or pixi_cache("conda-packages")) / f"{package.name}-{package.version}-{package.build}"


def is_cached(package: Package, pkgs: Path | None = None) -> bool:
    return cached_folder(package, pkgs).is_dir()


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the nearest folder above it that does."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def site_folders(prefix: Path) -> list[Path]:
    return [*prefix.glob("lib/python*/site-packages"), *prefix.glob("Lib/site-packages")]


def missing_wheels(locked: Locked, prefix: Path | None) -> list[LockedRequirement]:
    """List the PyPI packages that are not installed at their locked version. With no prefix, list all."""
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


def _is_in_uv_cache(wheel: LockedRequirement, cache: Path) -> bool:
    """Look in uv's cache, by index, name and the rest of the file's name. A git source counts as cached."""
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


def check_hashes(project: Project, pixi: Pixi, downloads: Sequence[Download], progress: Progress) -> None:
    """Read and hash the PyPI files that pixi would not check, unless it has cached them since such a check."""
    if pixi.offline or pixi.pack_variables:
        return
    caches = Caches.of(project)
    checked = caches.pypi / "checked-by-provision"
    pending = [
        download
        for download in downloads
        if isinstance(download.package, LockedRequirement) and download.sha256
        # The lock has no hash of its own for a file that the manifest names.
        if download.package.direct or pixi.version < CHECKS_WHEEL_HASHES
        if not ((checked / download.sha256).exists() and caches.hold(download))
    ]
    if not pending:
        return
    newer = dotted(CHECKS_WHEEL_HASHES)
    log.info(
        "checking the hashes of %s; with pixi %s or newer this needs no download",
        counted(len(pending), "PyPI package"),
        newer,
    )
    with progress(total_size(with_sizes(pending, project))) as show:
        asyncio.run(
            _download_all(pending, pixi.manifest, lambda download: nullcontext(None), show, _AT_ONCE, _ATTEMPTS)
        )
    checked.mkdir(parents=True, exist_ok=True)
    for wheel in pending:
        (checked / wheel.sha256).touch()


Destination = Callable[[Download], AbstractContextManager[IO[bytes] | None]]


def download_each(
    downloads: Sequence[Download], manifest: Path, into: Destination, show: Callable[[float], None]
) -> None:
    """Stream the files one after the other, and raise if one does not have the lock's hash."""
    # What has been written cannot be taken back, so a download that is cut short is not tried again.
    asyncio.run(_download_all(downloads, manifest, into, show, 1, 1))


async def _download_all(
    downloads: Sequence[Download],
    manifest: Path,
    into: Destination,
    show: Callable[[float], None],
    at_once: int,
    attempts: int,
) -> None:
    from provisioner.sources.transport import Transport

    root, logins = manifest.parent, manifest_logins(manifest)
    client = rattler.Client.from_config(pixi_config(root), timeout=_DOWNLOAD_TIMEOUT)
    slots, read = asyncio.Semaphore(at_once), {download.url: 0 for download in downloads}

    async def read_once(download: Download, file: IO[bytes] | None) -> None:
        sha256, md5, read[download.url] = hashlib.sha256(), hashlib.md5(usedforsecurity=False), 0

        def write(chunk: bytes) -> None:
            sha256.update(chunk)
            md5.update(b"" if download.sha256 else chunk)
            read[download.url] += file.write(chunk) if file else len(chunk)
            show(sum(read.values()))

        sink: Any = SimpleNamespace(write=write)
        if login_for(download.url, logins):
            await asyncio.to_thread(Transport(root, logins).copy, download.url, (), sink)
        else:
            await download_to_writer(client, download.url, sink)
        if not download.has_hash(sha256.hexdigest(), md5.hexdigest()):
            raise NetworkOrDisk(
                f"{download.file_name} does not have the hash in the lock",
                cause="hash-mismatch",
                evidence=f"the lock has {download.sha256 or 'an MD5'}, and the download has {sha256.hexdigest()}",
                fix="check that the index, mirror or proxy serves the file that was locked",
            )

    async def fetch(download: Download) -> None:
        for _ in range(attempts):
            try:
                async with slots:
                    with into(download) as file:
                        return await read_once(download, file)
            except (OSError, RuntimeError) as error:
                reason = redact(str(error))
        raise NetworkOrDisk(
            f"{download.file_name} could not be downloaded",
            evidence=reason,
            fix="check the network, and pixi's mirrors, proxy and credentials",
        )

    await asyncio.gather(*map(fetch, downloads))
