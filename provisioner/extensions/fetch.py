"""Pin a git URL or a requirement, and keep its sources in the user's cache. None of their code runs."""

import logging
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packaging.requirements import Requirement

from provisioner import process
from provisioner.errors import BadInput, MachineLacks, NetworkOrDisk, ProvisionError
from provisioner.extensions.targets import describe, label
from provisioner.folders import user_cache
from provisioner.rules.versions import Version
from provisioner.scan.package import Package
from provisioner.sources.extension import Archive, Folder, Git
from provisioner.state import appearing_whole, content_digest, draft_folder, read_note, write_note

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
_USER = re.compile(r"^(https?://)[^/]*@([^/@]+/)")
_UNREACHABLE = re.compile(r"(?i)could not resolve|failed to connect|timed out|connection (?:refused|reset)|no space")
log = logging.getLogger(__name__)

_Source = TypeVar("_Source", bound=Folder | Git | Archive)


def remote_commit(source: Git) -> str:
    """Return the commit of a branch or a tag. Empty for an abbreviated commit, which only a clone can resolve."""
    name = source.revision or "HEAD"
    names = [f"refs/tags/{name}^{{}}", f"refs/tags/{name}", f"refs/heads/{name}", name]
    listing = _git(source, "ls-remote", "--", source.url, *names)
    commits = {reference: commit for commit, reference in re.findall(r"(?m)^([0-9a-f]+)\t(\S+)$", listing)}
    commit = next((commits[name] for name in names if name in commits), "")
    if not commit and not re.fullmatch(r"[0-9a-fA-F]{4,64}", name):
        raise BadInput(f"{source.url} has no branch or tag {name}")
    return str(commit)


def remote_tags(source: Git) -> list[str]:
    return re.findall(r"(?m)\trefs/tags/([^\s^]+)$", _git(source, "ls-remote", "--tags", "--", source.url))


def check_out(source: Git, folder: Path) -> str:
    """Fill an empty folder with the revision and its submodules, and return the full commit."""
    _git(source, "init", "--quiet", cwd=folder)
    # Relative submodules start from the origin.
    _git(source, "remote", "add", "--", "origin", without_password(source.url), cwd=folder)
    try:
        _git(source, "fetch", "--depth=1", "origin", source.revision, cwd=folder)
    except ProvisionError:
        _git(source, "fetch", "--tags", "origin", cwd=folder)
    _git(source, "checkout", "--quiet", "--detach", f"{source.revision}^{{commit}}", "--", cwd=folder)
    if (folder / ".gitmodules").exists():
        # A repository on this machine may have its submodules there too.
        local = ("-c", "protocol.file.allow=always") if source.url.startswith("file:") else ()
        update = (*local, "submodule", "update", "--init", "--recursive")
        try:
            _git(source, *update, "--depth=1", cwd=folder)
        except ProvisionError:
            _git(source, *update, "--force", cwd=folder)
    return _git(source, "rev-parse", "HEAD", cwd=folder).strip()


def copy_repository(source: Git, folder: Path) -> None:
    """Fill an empty folder with a bare repository that has the commit, its history and the tags, and no address."""
    _git(source, "init", "--quiet", "--bare", "--template=", cwd=folder)
    wanted = (f"{source.revision}:refs/heads/packed", "+refs/heads/*:refs/heads/*")
    _git(source, "fetch", "--quiet", "--tags", "--", without_password(source.url), *wanted, cwd=folder)
    _git(source, "symbolic-ref", "HEAD", "refs/heads/packed", cwd=folder)
    (folder / "FETCH_HEAD").unlink(missing_ok=True)


def references(folder: Path) -> str:
    """List the commits of HEAD and of every branch and tag. Empty outside a repository."""
    result = process.run(["git", "show-ref", "--head"], cwd=folder)
    return result.output if result.ok else ""


def without_password(url: str) -> str:
    return _USER.sub(r"\1\2", url)


def _git(source: Git, *arguments: str, cwd: Path | None = None) -> str:
    # Inherited from a git hook, these would aim the commands at the user's own repository.
    environ = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    if cwd is None:
        # The repository around the current folder may name programs for git to connect with.
        environ["GIT_DIR"] = os.devnull
    # A password is named on each command, so that git writes it into no file.
    user = _USER.match(source.url)
    signed_in = ("-c", f"url.{user[0]}.insteadOf={without_password(user[0])}") if user else ()
    command = ["git", "-c", "core.longpaths=true", *signed_in, *arguments]
    result = process.run(command, cwd=cwd, env={**environ, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"})
    if result.code == process.NOT_STARTED:
        raise MachineLacks("a git URL needs git, which is not on the PATH", fix="install git, or give a folder")
    if not result.ok:
        kind = NetworkOrDisk if _UNREACHABLE.search(result.output) else BadInput
        raise kind(
            f"git could not fetch {source.url}" + (f" at {source.revision}" if source.revision else ""),
            evidence="\n".join(result.output.strip().splitlines()[-4:]),
            fix="check the URL, the network, and that `git clone` of it needs no typed password",
        )
    return result.output


def pin(source: _Source, index: "IndexClient", *, python: Version = ()) -> _Source:
    """Pin a git URL to a commit, or a requirement to a version and a hash. Offline, repeat the last answer."""
    if isinstance(source, Folder) or _identity(source):
        return source
    indexes = "" if "://" in describe(source) else index.indexes.identity
    question = content_digest(ascii([source, python[:2], indexes]), 24)
    note = str(_cache() / "pins" / question)
    if index.offline and not _is_local(source):
        answer = read_note(note) or _refuse_offline(source)
    else:
        answer = _pin_git(source, index) if isinstance(source, Git) else _pin_archive(source, index, python)
        write_note(note, answer)
    return replace(source, **answer)


def sources_of(source: Git | Archive, index: "IndexClient") -> Path:
    """Return the folder to build, in the cache. It is shared, so it must not be changed."""
    top = top_of(source, index)
    folder = top / source.subdirectory if isinstance(source, Git) else top
    if not (folder.resolve().is_relative_to(top.resolve()) and Package.at(folder).is_buildable):
        below = sorted(script.parent.relative_to(top).as_posix() for script in top.glob("*/**/setup.py"))
        choices = [describe(replace(source, subdirectory=path)) for path in below] if isinstance(source, Git) else []
        raise BadInput(
            f"{describe(source)} has no setup.py, and no pyproject.toml that describes a package",
            fix="\n".join(f"give {choice}" for choice in sorted(choices, key=len)[:5]),
        )
    return folder


def top_of(source: Git | Archive, index: "IndexClient") -> Path:
    """Return the top folder of the repository or archive, fetching it if needed."""
    source = pin(source, index)
    if not cached_folder(source).is_dir():
        if index.offline and not _is_local(source):
            _refuse_offline(source)
        _download(source, index)
    return cached_folder(source)


def cached_folder(source: Git | Archive) -> Path:
    """Return where the files of a pinned source are kept."""
    return _cache() / _identity(source)[:20]


def _identity(source: Git | Archive) -> str:
    """Return the commit or the hash of a pinned source, and nothing for another."""
    text = source.revision if isinstance(source, Git) else source.sha256
    return text if COMMIT.fullmatch(text) else ""


def _pin_git(source: Git, index: "IndexClient") -> dict[str, str]:
    return {"revision": remote_commit(source) or _download(source, index)}


@cache
def _hash_at_url(source: Archive, index: "IndexClient") -> str:
    """Only a download tells, so a command asks once."""
    return _download(source, index)


def _pin_archive(source: Archive, index: "IndexClient", python: Version) -> dict[str, str]:
    if "://" in source.requirement:
        return {"sha256": _hash_at_url(source, index)}
    from provisioner.sources.client import find_archive

    best, wanted = find_archive(source, index, python), Requirement(source.requirement)
    extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
    exact = replace(source, requirement=f"{wanted.name}{extras}=={best.release}")
    stated = "" if source.sha256 else best.hashes.get("sha256", "")
    return {
        "requirement": exact.requirement,
        "sha256": stated if COMMIT.fullmatch(stated) else _download(exact, index),
    }


def _download(source: Git | Archive, index: "IndexClient") -> str:
    """Fetch sources into the cache, and return their commit or hash."""
    log.info("fetching %s", describe(source))
    with draft_folder(_cache()) as holder:
        folder = Path(holder, "s")
        folder.mkdir()
        if isinstance(source, Git):
            identity = check_out(source, folder)
        else:
            from provisioner.sources.client import unpack

            identity = unpack(source, index, folder, holder)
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
