"""Install a resolved toolchain with pixi, and the headers for a Python that has none."""

import asyncio
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import rattler
import tomlkit
from rattler.package_streaming import download_and_extract

from provisioner.errors import MachineLacks, NetworkOrDisk
from provisioner.folders import pixi_cache, user_cache
from provisioner.install.downloads import Progress, as_downloads, cached_folder, check_disk, is_cached
from provisioner.install.installed import is_plain_path
from provisioner.install.repair import damaged_in_cache
from provisioner.install.with_pixi import run_pixi_install
from provisioner.machine.python import Python
from provisioner.pixi.lock import lock_text
from provisioner.pixi.runner import end_orphans, get_pixi
from provisioner.pixi.text import LOCK
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.project.editing import spec_table
from provisioner.project.project import Project
from provisioner.redact import redact
from provisioner.resolve.catalog import CONDA_FORGE, ChannelCatalog
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import Spec
from provisioner.rules.packages import Package
from provisioner.rules.versions import dotted
from provisioner.state import appearing_whole, content_digest, discard, exclusive
from provisioner.toolchain.store import RECORD, Toolchain, prefix_in, read_record, ready_in, toolchains_folder

log = logging.getLogger(__name__)
_TIMEOUT = 900


def headers_folder(python: Python) -> Path:
    """Return the folder for borrowed include/ and libs/. It holds no Python, so that none can get onto PATH."""
    return user_cache() / "python-headers" / f"{_minor(python)}-{host_platform()}"


def headers_package(python: Python, catalog: ChannelCatalog) -> Package:
    fitting = [
        package
        for package in catalog.packages(CONDA_FORGE, host_platform(), "python")
        if package.numbers[:2] == python.version[:2] and package.version == dotted(package.numbers)
        if package.build.endswith(("_cpython", f"_cp{_minor(python).replace('.', '')}"))
        if package.build.endswith("t") == _minor(python).endswith("t") and "debug" not in package.build
    ]
    if not fitting:
        raise MachineLacks(
            f"{python.executable} has no Python.h, and conda-forge has no Python {_minor(python)} to take it from",
            cause="python-headers-missing",
            fix=f"copy include and libs from an installed Python {_minor(python)} into {python.base_prefix}",
        )
    return max(fitting, key=lambda package: (package.numbers == python.version[:3], package.numbers))


def fetch_headers(python: Python, package: Package, catalog: ChannelCatalog) -> None:
    folder = headers_folder(python)
    with exclusive(folder):
        if folder.exists():
            return
        if catalog.offline:
            raise NetworkOrDisk("Python's headers are not in the cache", fix="run once without --offline")
        client = rattler.Client.from_config(catalog.config, timeout=_TIMEOUT)
        with appearing_whole(folder) as draft:
            sha256 = bytes.fromhex(package.sha256) or None
            try:
                asyncio.run(download_and_extract(client, package.url, draft / "all", sha256))
            except (OSError, RuntimeError) as error:
                raise NetworkOrDisk(
                    "Python's headers could not be fetched", evidence=redact(str(error)), fix="run the command again"
                ) from None
            keep_headers(draft / "all", draft)


def keep_headers(unpacked: Path, folder: Path) -> None:
    """Keep only an unpacked Python's headers (include/python3.12 on Linux, include on Windows) and libs."""
    header = next((unpacked / "include").rglob("Python.h"), None)
    if not header:
        raise MachineLacks("conda-forge's Python package has no Python.h", cause="python-headers-missing")
    header.parent.rename(folder / "include")
    if (unpacked / "libs").is_dir():
        (unpacked / "libs").rename(folder / "libs")
    shutil.rmtree(unpacked)


def _minor(python: Python) -> str:
    """Return 3.13, or 3.13t for a free-threaded build, whose headers differ."""
    return dotted(python.version[:2]) + ("t" if python.free_threaded else "")


def folder_for(resolution: Resolution) -> Path:
    """Name a toolchain's folder after its pins, so that two runs that want it install it once."""
    choice = resolution.choices[host_platform()]
    identity = ascii([host_platform(), resolution.toolkit, resolution.channels, sorted(map(str, choice.pins))])
    cuda = dotted(choice.stack.cuda[:2])
    folder = toolchains_folder() / f"cuda-{cuda}-{content_digest(f'{cuda}{identity}', 8)}"
    if not (WINDOWS or is_plain_path(folder)):
        raise MachineLacks(
            f"nothing would build with a toolchain in {folder.parent}",
            cause="space-in-path",
            evidence="conda's gcc cannot link from a path with a space or a special character",
            fix="set PROVISION_CACHE_DIR to a folder with a plain name",
        )
    return folder


def to_download(resolution: Resolution) -> list[Package]:
    return [package for package in resolution.choices[host_platform()].packages.values() if not is_cached(package)]


def install_toolchain(
    resolution: Resolution, dev_packages: Sequence[str], catalog: ChannelCatalog, progress: Progress
) -> Toolchain:
    folder, choice = folder_for(resolution), resolution.choices[host_platform()]
    with exclusive(folder):
        toolchain = ready_in(folder) or _install(folder, resolution, catalog, progress)
        toolchain = replace(
            toolchain,
            serves=sorted({*toolchain.serves, dotted(choice.stack.torch_cuda[:2])}),
            packages=sorted({*toolchain.packages, *dev_packages}),
        )
        toolchain.save()
    return toolchain


def _install(folder: Path, resolution: Resolution, catalog: ChannelCatalog, progress: Progress) -> Toolchain:
    platform, prefix = host_platform(), prefix_in(folder)
    choice, earlier = resolution.choices[platform], read_record(folder)
    packages = list(choice.packages.values())
    if prefix.exists():
        log.info("an earlier install of this toolchain did not finish, or is damaged, so it is made again")
        _clear(folder, packages)
    wanted = to_download(resolution)
    if catalog.offline and wanted:
        raise NetworkOrDisk(
            "the toolchain is not in the cache",
            evidence=f"{len(wanted)} of its {len(packages)} packages have to be downloaded",
            fix="run once without --offline",
        )
    check_disk(prefix, pixi_cache("conda-packages"), packages, as_downloads(wanted))
    (folder / ".pixi").mkdir(parents=True, exist_ok=True)
    # The user's own setting would put the environment where `provision clean` does not look.
    (folder / ".pixi" / "config.toml").write_text("detached-environments = false\n", encoding="utf-8")
    manifest = folder / "pixi.toml"
    manifest.write_text(_manifest_text(resolution.channels, platform, choice.pins), encoding="utf-8")
    # Locked from the solve whose size was shown, which also needs no network.
    records = catalog.solve_records(resolution.channels, platform, choice.pins, [], choice.stack.cuda)
    (folder / LOCK).write_text(lock_text(resolution.channels, {platform: records}), encoding="utf-8")
    run_pixi_install(Project(manifest), get_pixi(manifest, offline=catalog.offline), as_downloads(wanted), progress)
    _drop_run_path(prefix)
    programs = [path for pattern in ("nvcc*", "ninja*", "*-c++") for path in _programs(prefix, pattern)]
    return Toolchain(
        folder=folder,
        platform=platform,
        source=resolution.toolkit,
        cuda=dotted(choice.stack.cuda),
        gcc=dotted(choice.stack.gcc),
        glibc=dotted(choice.stack.glibc),
        serves=[],
        packages=list(choice.packages),
        downloaded=sorted({*(earlier.downloaded if earlier else ()), *(str(cached_folder(new)) for new in wanted)}),
        programs=[str(path.relative_to(prefix)) for path in programs],
    )


def _programs(prefix: Path, pattern: str) -> list[Path]:
    return [*prefix.glob(f"bin/{pattern}"), *prefix.glob(f"Library/bin/{pattern}")]


def _clear(folder: Path, packages: Sequence[Package]) -> None:
    """Remove what a killed run left: its pixi, its environment, and packages that it had half unpacked."""
    end_orphans(folder)
    (folder / RECORD).unlink(missing_ok=True)
    for package in damaged_in_cache(packages, pixi_cache("conda-packages"), read_contents=False):
        discard(cached_folder(package))
    shutil.rmtree(prefix_in(folder))


def _manifest_text(channels: Sequence[str], platform: str, pins: Sequence[Spec]) -> str:
    dependencies = {pin.name: spec_table(pin) for pin in pins}
    workspace = {"name": "toolchain", "channels": list(channels), "platforms": [platform]}
    return tomlkit.dumps({"workspace": workspace, "dependencies": dependencies})


def _drop_run_path(prefix: Path) -> None:
    """Stop conda's gcc from making binaries load libraries from its own folder, which `clean` may remove."""
    for specs in prefix.glob("lib/gcc/*/*/*specs"):
        text = specs.read_text(encoding="utf-8")
        # A new file, since this one may be a hard link into pixi's cache.
        specs.unlink()
        specs.write_text(re.sub(rf"-rpath(?=\s+{re.escape(str(prefix))})", "-rpath-link", text), encoding="utf-8")
