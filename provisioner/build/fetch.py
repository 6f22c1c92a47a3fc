"""Pinning a git URL or a requirement, and keeping its sources in the user's cache. None of its code is run."""

import hashlib
import logging
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packaging.requirements import Requirement

from provisioner.build import git
from provisioner.build.sources import is_buildable
from provisioner.build.targets import describe, label
from provisioner.build.turns import appearing_whole
from provisioner.errors import BadInput, NetworkOrDisk
from provisioner.extensions import Archive, Folder, Git
from provisioner.folders import user_cache
from provisioner.portable.plan import read_cache, write_cache
from provisioner.rules.versions import Version

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

log = logging.getLogger(__name__)

_Source = TypeVar("_Source", bound=Folder | Git | Archive)


def pin(source: _Source, index: "IndexClient", *, python: Version = ()) -> _Source:
    """A git URL at a full commit; a requirement at one version, with its archive's hash. Offline: the last answer."""
    if isinstance(source, Folder) or _identity(source):
        return source
    indexes = "" if "://" in describe(source) else index.indexes.identity
    question = hashlib.sha256(ascii([source, python[:2], indexes]).encode()).hexdigest()[:24]
    note = str(_cache() / "pins" / question)
    if index.offline and not _is_local(source):
        answer = read_cache(note) or _refuse_offline(source)
    else:
        answer = _pin_git(source, index) if isinstance(source, Git) else _pin_archive(source, index, python)
        write_cache(note, answer)
    return replace(source, **answer)


def sources_of(source: Git | Archive, index: "IndexClient") -> Path:
    """The folder to build. It is shared, so it is only to be read."""
    top = top_of(source, index)
    folder = top / source.subdirectory if isinstance(source, Git) else top
    if not (folder.resolve().is_relative_to(top.resolve()) and is_buildable(folder)):
        below = sorted(script.parent.relative_to(top).as_posix() for script in top.glob("*/**/setup.py"))
        choices = [describe(replace(source, subdirectory=path)) for path in below] if isinstance(source, Git) else []
        raise BadInput(
            f"{describe(source)} has no setup.py, and no pyproject.toml that describes a package",
            fix="\n".join(f"give {choice}" for choice in sorted(choices, key=len)[:5]),
        )
    return folder


def top_of(source: Git | Archive, index: "IndexClient") -> Path:
    """The whole repository or archive."""
    source = pin(source, index)
    if not (_cache() / _identity(source)[:20]).is_dir():
        if index.offline and not _is_local(source):
            _refuse_offline(source)
        _download(source, index)
    return _cache() / _identity(source)[:20]


def _identity(source: Git | Archive) -> str:
    """The commit or the hash, where it is pinned."""
    text = source.revision if isinstance(source, Git) else source.sha256
    return text if git.COMMIT.fullmatch(text) else ""


def _pin_git(source: Git, index: "IndexClient") -> dict[str, str]:
    return {"revision": git.remote_commit(source) or _download(source, index)}


def _pin_archive(source: Archive, index: "IndexClient", python: Version) -> dict[str, str]:
    if "://" in source.requirement:
        return {"sha256": _download(source, index)}
    from provisioner.sources.archives import find_archive

    best, wanted = find_archive(source, index, python), Requirement(source.requirement)
    extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
    exact = replace(source, requirement=f"{wanted.name}{extras}=={best.release}")
    stated = "" if source.sha256 else best.hashes.get("sha256", "")
    return {
        "requirement": exact.requirement,
        "sha256": stated if git.COMMIT.fullmatch(stated) else _download(exact, index),
    }


def _download(source: Git | Archive, index: "IndexClient") -> str:
    """Fetch sources into the cache, and return their commit or hash."""
    log.info("fetching %s", describe(source))
    _cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_cache(), prefix=".", ignore_cleanup_errors=True) as holder:
        folder = Path(holder, "s")
        folder.mkdir()
        if isinstance(source, Git):
            identity = git.check_out(source, folder)
        else:
            from provisioner.sources.archives import unpack

            identity = unpack(source, index, folder, Path(holder))
        with appearing_whole(_cache() / identity[:20]) as draft:
            draft.rmdir()
            folder.rename(draft)
    return identity


def _is_local(source: Git | Archive) -> bool:
    return bool(re.match(r"(git\+)?file:", describe(source)))


def _refuse_offline(source: Git | Archive) -> dict[str, str]:
    raise NetworkOrDisk(f"the sources of {label(source)} are not cached", fix="run it again without --offline")


def _cache() -> Path:
    return user_cache() / "sources"
