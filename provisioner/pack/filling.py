"""Put into a pack all that a stack's lock and its extensions need."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.extensions import fetch
from provisioner.extensions.backend import build_system, lacking_tools
from provisioner.extensions.cache import store
from provisioner.extensions.cache.freshness import Note
from provisioner.extensions.requirements import PROGRAMS, Installed, sort_requirements
from provisioner.install.downloads import Download, Progress, download_each, locked_downloads, total_size, with_sizes
from provisioner.install.sizes import find_wheels
from provisioner.pack.archive import Writer
from provisioner.pixi.fetch import portable_pixi
from provisioner.pixi.runner import find_pixi, needed_pixi
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.project.pypi import LockedRequirement, requirements
from provisioner.requirements.names import pypi_name
from provisioner.rules.requirement_syntax import marker_environment, parse_requirements, select_for_platform
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient
from provisioner.sources.extension import Archive, Folder, Git
from provisioner.sources.index import local_path
from provisioner.state import content_digest

log = logging.getLogger(__name__)


def files_to_pack(locked: Locked, platform: str) -> list[Download]:
    """List the lock's files that come from a server."""
    return [
        each
        for each in locked_downloads(locked, platform)
        if each.url.startswith(("http://", "https://", "s3://", "oci://"))
    ]


def git_source(wheel: LockedRequirement) -> Git | None:
    address, _, fragment = wheel.url.partition("#")
    url, _, commit = address.removeprefix("git+").rpartition("@")
    return Git(url, commit, parse_qs(fragment).get("subdirectory", [""])[0]) if address.startswith("git+") else None


def fill(
    writer: Writer, locked: Locked, platform: str, notes: Sequence[Note], index: IndexClient, progress: Progress
) -> None:
    """`notes` describe the builds that this machine has made for that platform."""
    project = locked.project
    own = find_pixi(project.manifest) if platform == host_platform() else None
    oldest = needed_pixi(project.manifest).version
    with portable_pixi(own.program if own else None, project.root, platform, oldest) as files:
        for name, path in files.items():
            writer.add_file("pixi", name, path)
    for note in notes:
        if wheel := store.stored_wheel(note.key, note.record):
            writer.add_file("built", wheel.name, wheel, key=note.key, record=note.record.as_data())
        else:
            why = note.record.inputs.unknown or "the store does not have it"
            log.warning("%s will be compiled again where the pack is installed: %s", note.record.name, why)
    for extension in locked.settings.extensions_for(platform):
        if not isinstance(extension.source, Folder) and not writer.has(
            "sources", (top := fetch.top_of(extension.source, index)).name
        ):
            writer.add_folder("sources", top.name, top)
    for source in filter(None, map(git_source, requirements(locked, platform))):
        if not writer.has("git", name := content_digest(source.url, 20)):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                fetch.copy_repository(source, Path(folder))
                writer.add_folder("git", name, Path(folder), url=source.url)
    _add_spare_wheels(writer, locked, platform, notes, index)
    _warn_of_local_files(locked, platform)
    downloads = with_sizes(files_to_pack(locked, platform), project, index)
    with progress(total_size(downloads)) as show:
        download_each(downloads, project.manifest, lambda each: writer.adding("locked", each.file_name), show)


def _add_spare_wheels(writer: Writer, locked: Locked, platform: str, notes: Sequence[Note], index: IndexClient) -> None:
    """Add the build tools, and the extensions' requirements, that the lock does not hold."""
    python, installed = locked.stack(platform).python, _as_installed(locked, platform)
    built = {canonicalize_name(each.name) for each in locked.settings.extensions}
    groups = [(texts, set[str]()) for texts in _isolated_build_tools(locked, platform, index)]
    for extension in locked.settings.extensions_for(platform):
        source = extension.source
        folder = locked.project.root / source.path if isinstance(source, Folder) else fetch.sources_of(source, index)
        tools = lacking_tools(build_system(folder)["requires"], Package.at(folder).setup_imports, installed)[0]
        groups.append((tools, {*installed.versions, *built}))
    for record in (note.record for note in notes):
        lacking = sort_requirements(record.requires, installed, locked.settings.known).for_pip
        groups += [(list(record.tools), set(installed.versions)), (lacking, {*installed.versions, *built})]
    # provision's own pip may be too new for this Python.
    groups += [(["pip>=22.2"], set())] if built and python < (3, 10) else []
    for texts, present in groups:
        wanted = [each for each in _requirements(texts, platform, python) if canonicalize_name(each.name) not in built]
        for name, file in find_wheels(wanted, platform, python, index, present=present).items():
            if not file:
                log.warning("a build may ask for %s, which has no wheel to pack", name)
            elif not writer.has("spare", file.name):
                with writer.adding("spare", file.name) as member:
                    index.transport.copy(file.url, file.stated_hashes, member)


def _requirements(texts: Sequence[str], platform: str, python: tuple[int, ...]) -> list[Requirement]:
    """Parse requirements, and join those of one name."""
    joined: dict[str, Requirement] = {}
    for each in select_for_platform(parse_requirements(texts), platform, python):
        joined.setdefault(canonicalize_name(each.name), each).specifier &= each.specifier
    return list(joined.values())


def _as_installed(locked: Locked, platform: str) -> Installed:
    packages = locked.lock.packages[platform]
    versions = {
        pypi: each.version for name, each in packages.items() if name not in PROGRAMS and (pypi := pypi_name(name))
    }
    versions |= locked.wheel_versions(platform)
    return Installed(
        versions=versions,
        locked=frozenset(versions),
        programs=frozenset(PROGRAMS).intersection(packages),
        markers=marker_environment(platform, locked.stack(platform).python),
    )


def _isolated_build_tools(locked: Locked, platform: str, index: IndexClient) -> Iterator[list[str]]:
    """Yield what pixi fetches for each of the lock's PyPI packages that it has to build."""
    for wheel in requirements(locked, platform):
        if not wheel.isolated or wheel.file_name.endswith(".whl"):
            continue
        folder = locked.project.root / wheel.url
        if not wheel.local:
            folder = fetch.sources_of(git_source(wheel) or Archive(wheel.url, wheel.sha256), index)
        system = build_system(folder)
        is_setuptools = system["build-backend"].startswith("setuptools.")
        # hatchling and others ask for it only once they run.
        editables = ["editables"] if wheel.editable and not is_setuptools and system["requires"] else []
        yield [*system["requires"], *editables, *(["setuptools", "wheel"] if is_setuptools else [])]


def _warn_of_local_files(locked: Locked, platform: str) -> None:
    root = locked.project.root
    urls = [
        *(each.url for each in locked.lock.packages[platform].values()),
        *(each.url for each in requirements(locked, platform)),
    ]
    paths = (
        local_path(url) if url.startswith("file:") else root / url
        for url in urls
        if not re.match(r"(?!file:)[\w+]{2,}://", url)
    )
    for folder in sorted({path.parent for path in paths if not path.resolve().is_relative_to(root)}):
        log.warning(
            "the lock takes files from %s, which are not packed; the other machine needs that folder too", folder
        )
