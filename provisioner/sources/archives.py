"""Source archives, from an index or a URL."""

import tarfile
import zipfile
from pathlib import Path
from urllib.parse import parse_qsl

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from unearth import Link
from unearth.errors import UnpackError
from unearth.preparer import unpack_archive

from provisioner.errors import BadInput
from provisioner.rules.versions import Version, dotted
from provisioner.sources.client import IndexClient, stated_hashes
from provisioner.sources.extension import Archive
from provisioner.sources.index import File, choose_file
from provisioner.sources.logins import split_login


def find_archive(source: Archive, index: IndexClient, python: Version = ()) -> File:
    """Return the archive with the recorded hash, or else the newest that fits."""
    requirement = Requirement(source.requirement)
    name = canonicalize_name(requirement.name)
    archives = [file for file in index.files(name) if not file.tags]
    fitting = [file for file in archives if not python or file.suits(python)]
    recorded = [file for file in fitting if source.sha256 == file.hashes.get("sha256")]
    if best := choose_file(recorded, requirement.specifier) or choose_file(fitting, requirement.specifier):
        return best
    if not index.has(name):
        raise BadInput(
            f"{requirement.name} does not exist as a folder, and the Python index has no such package",
            evidence=f"asked: {', '.join(asked.url for asked in (*index.folders, *index.order)) or 'nothing'}",
        )
    versions = sorted({file.release for file in archives}, reverse=True)
    raise BadInput(
        f"the Python index has no source archive for {requirement}"
        + (f" and Python {dotted(python[:2])}" if python else ""),
        evidence=f"{index.index_of(name)} has "
        + (f"the sources of {', '.join(map(str, versions[:8]))}" if versions else "only wheels of it"),
        fix="give the package's git URL, or a folder with its sources",
    )


def unpack(source: Archive, index: IndexClient, folder: Path, downloads: Path) -> str:
    """Fill a folder with an archive's files, once its hash is checked, and return its SHA-256."""
    if "://" in source.requirement:
        (url, login), hashes = split_login(source.requirement), url_hashes(source.requirement)
        index.transport.logins |= {url: login} if login else {}
    else:
        found = find_archive(source, index)
        url, hashes = found.url, stated_hashes(found)
    name = Link(url).filename
    path = downloads / f"archive{''.join(Path(name).suffixes[-2:])}"
    with path.open("wb") as file:
        sha256 = index.transport.copy(url, [f"sha256:{source.sha256}"] if source.sha256 else hashes, file)
    try:
        unpack_archive(path, folder)
    except (UnpackError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise BadInput(f"{name} is not an archive that can be read", evidence=str(error)) from None
    return sha256


def url_hashes(url: str) -> list[str]:
    """Return the hash in a URL's fragment, as ALGORITHM:DIGEST, if it has one."""
    pairs = parse_qsl(url.partition("#")[2])
    return [f"{name}:{digest}" for name, digest in pairs if name == "md5" or name.startswith("sha")]
