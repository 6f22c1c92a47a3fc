"""Sources from a git URL."""

import os
import re
from pathlib import Path

from provisioner import process
from provisioner.errors import BadInput, MachineLacks, NetworkOrDisk, ProvisionError
from provisioner.extensions import Git

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
_USER = re.compile(r"^(https?://)[^/]*@([^/@]+/)")
_UNREACHABLE = re.compile(r"(?i)could not resolve|failed to connect|timed out|connection (?:refused|reset)|no space")


def remote_commit(source: Git) -> str:
    """The commit that a branch or a tag names. Empty for an abbreviated commit, which only a clone can tell."""
    name = source.revision or "HEAD"
    names = [f"refs/tags/{name}^{{}}", f"refs/tags/{name}", f"refs/heads/{name}", name]
    listing = _git(source, "ls-remote", "--", source.url, *names)
    commits = {reference: commit for commit, reference in re.findall(r"(?m)^([0-9a-f]+)\t(\S+)$", listing)}
    commit = next((commits[name] for name in names if name in commits), "")
    if not commit and not re.fullmatch(r"[0-9a-fA-F]{4,64}", name):
        raise BadInput(f"{source.url} has no branch or tag {name}")
    return str(commit)


def check_out(source: Git, folder: Path) -> str:
    """Fill an empty folder with the revision and its submodules, and give the full commit."""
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
