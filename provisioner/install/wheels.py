"""The lock's PyPI packages: which an environment lacks, and what fetching them takes."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.folders import discard
from provisioner.install.sources import mirrored
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.project.pypi import LockedRequirement, requirements
from provisioner.sources.mirrors import pixi_config

_TIMEOUT = 10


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
