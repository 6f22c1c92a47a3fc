"""Source archives, from the configured Python index or a URL."""

import hashlib
import logging
import ssl
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import httpx2
from packaging.requirements import Requirement
from unearth import Link, PackageFinder, TargetPython
from unearth.auth import MultiDomainBasicAuth
from unearth.errors import HashMismatchError, UnpackError
from unearth.fetchers import Fetcher, PyPIClient
from unearth.preparer import download_link, unpack_archive

from provisioner.build.pip import index_settings
from provisioner.errors import BadInput, CheckFailed, NetworkOrDisk
from provisioner.extensions import Archive
from provisioner.project.project import find_project
from provisioner.rules.versions import Version, dotted
from provisioner.sources.mirrors import addresses, mirrored_part, pixi_config, show_sources

# It warns of each index that lacks a package, though another has it.
logging.getLogger("unearth").addHandler(logging.NullHandler())


def best_archive(source: Archive, python: Version) -> Archive:
    """The newest release that fits. Its hash is empty where the index does not state it."""
    if "://" in source.requirement:
        return source
    with _finder(source, python) as finder:
        link, version = _best_link(finder, source, python)
    requirement = Requirement(source.requirement)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return Archive(f"{requirement.name}{extras}=={version}", (link.hash_option or {}).get("sha256", [""])[0])


def unpack(source: Archive, folder: Path, downloads: Path) -> str:
    """Fill a folder with the archive's files, and give the archive's hash."""
    with _finder(source, ()) as finder:
        link = Link(source.requirement) if "://" in source.requirement else _best_link(finder, source, ())[0]
        file = download_link(finder.session, link, downloads, {"sha256": [source.sha256]} if source.sha256 else None)
        try:
            unpack_archive(file, folder)
        except (UnpackError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise BadInput(f"{link.filename} is not an archive that can be read", evidence=str(error)) from None
        return hashlib.sha256(file.read_bytes()).hexdigest()


def _best_link(finder: PackageFinder, source: Archive, python: Version) -> tuple[Link, str]:
    requirement = Requirement(source.requirement)
    archives = [package for package in finder.find_matches(requirement) if not package.link.is_wheel]
    recorded = [package for package in archives if source.sha256 in (package.link.hash_option or {}).get("sha256", ())]
    if best := next(iter(recorded or archives), None):
        return best.link, str(best.version)
    known = finder.find_all_packages(requirement.name)
    if not known:
        raise BadInput(
            f"{requirement.name} does not exist as a folder, and the Python index has no such package",
            evidence=f"asked, as pip is set up: {', '.join(index['url'] for index in finder.sources)}",
        )
    versions = list(dict.fromkeys(str(package.version) for package in known if not package.link.is_wheel))
    raise BadInput(
        f"the Python index has no source archive for {requirement}"
        + (f" and Python {dotted(python[:2])}" if python else ""),
        evidence=f"it has the sources of {', '.join(versions[:8])}" if versions else "it has only wheels",
        fix="give the package's git URL, or a folder with its sources",
    )


@contextmanager
def _finder(source: Archive, python: Version) -> Iterator[PackageFinder]:
    settings = index_settings()
    try:
        with _client(settings) as client:
            finder = PackageFinder(
                cast(Fetcher, client),
                index_urls=settings.get("index-url", []),
                target_python=TargetPython(py_ver=python or None),
                ignore_compatibility=not python,
            )
            for url in settings.get("extra-index-url", []):
                finder.add_index_url(url)
            if settings.get("no-index", ["0"])[0].lower() in ("1", "true", "yes", "on"):
                finder.sources.clear()
            client.auth = MultiDomainBasicAuth(prompting=False, index_urls=[index["url"] for index in finder.sources])
            for link in settings.get("find-links", []):
                if "://" in link or Path(link).exists():
                    finder.add_find_links(link)
            yield finder
    except HashMismatchError as error:
        raise CheckFailed(
            f"the archive of {source.requirement} does not have the hash that was recorded for it",
            cause="hash-mismatch",
            evidence=str(error),
        ) from None
    except (UnpackError, httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise NetworkOrDisk(f"could not fetch {source.requirement}", evidence=str(error)) from None


def _client(settings: dict[str, list[str]]) -> PyPIClient:
    project = None
    with suppress(BadInput):
        project = find_project().root
    certificates = " ".join(settings.get("cert", []))
    return PyPIClient(
        trusted_hosts=settings.get("trusted-host", []),
        verify=ssl.create_default_context(cafile=certificates) if certificates else True,
        timeout=60,
        follow_redirects=True,
        event_hooks={"request": [_through_mirror(project)], "response": [_refuse_server_errors]},
    )


def _through_mirror(project: Path | None) -> Callable[[httpx2.Request], None]:
    """pixi's mirrors, so that an archive comes from where the lock's packages do."""
    config = pixi_config(project)

    def redirect(request: httpx2.Request) -> None:
        if source := mirrored_part(str(request.url), config.mirrors):
            show_sources([source], config, project)
            request.url = httpx2.URL(addresses(str(request.url), config.mirrors)[0])
            request.headers["Host"] = request.url.netloc.decode()
            # Whatever there was is for the host that the mirror stands for.
            request.headers.pop("Authorization", None)

    return redirect


def _refuse_server_errors(response: httpx2.Response) -> None:
    """unearth would take an index that is down for one that lacks the package."""
    if response.is_server_error:
        response.raise_for_status()
