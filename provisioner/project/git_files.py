"""Edit .gitignore and .gitattributes so that git commits a project's files, and ask git about them."""

import logging
import os
import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from provisioner import process
from provisioner.folders import on_path
from provisioner.pixi.text import LOCK
from provisioner.project.project import Project
from provisioner.project.transaction import Transaction
from provisioner.text import encoding_of, to_utf8

log = logging.getLogger(__name__)

# By the pattern of a line that makes them needless.
_IGNORED = {
    r"/?\.pixi(/\*?)?\s*$": ".pixi/*\n!.pixi/config.toml",
    r"(\*\*/|/)?compile_commands\.json\s*$": "/compile_commands.json",
}
_ATTRIBUTES = {
    r"/?pixi\.lock\b": "pixi.lock text eol=lf merge=binary linguist-generated=true",
    # A shell script with CRLF does not run, and a batch file without it can miss its labels.
    r"\.provision/\*\* ": ".provision/** text eol=lf\n.provision/*.bat text eol=crlf",
}
_FOLDED_SCRIPTS = b".provision/** text eol=lf linguist-generated=true"
# Reviews fold only these. The other files are code that teammates run, or hold flags and patches for it.
_DATA = re.compile(
    r"(\.provision/stacks/[^/]+/)?[^/]+\.yml|\.vsconfig|\.provision/(stacks/[^/]+/)?(generated|pypi-names|repository)\.json"
)


def write_git_files(transaction: Transaction, generated: Collection[str], former: Collection[str]) -> None:
    """Mark the data among the `generated` files, and keep git from ignoring any. `former` are those of the last run."""
    data = sorted(filter(_DATA.fullmatch, generated))
    marks = {rf"/?{re.escape(name)}\s.*linguist-generated": _mark(name) for name in data}
    if any(name.endswith(".bat") and "/stacks/" in name for name in generated):
        marks[r"\.provision/stacks/\*/\*\.bat "] = ".provision/stacks/*/*.bat text eol=crlf"
    unmarked = {_mark(name) for name in (*former, *generated) if name not in data}
    _edit(transaction, ".gitattributes", _ATTRIBUTES | marks, unmarked)
    _edit(transaction, ".gitignore", _IGNORED, set())
    # The last line that matches decides. A folder is opened only for our files, since the rest may be private.
    lines = [
        line
        for name in _ignored_paths(transaction.project, generated)
        for line in ([f"!/{name}/", f"/{name}/*"] if (transaction.project.root / name).is_dir() else [f"!/{name}"])
    ]
    if lines:
        _edit(transaction, ".gitignore", {rf"{re.escape(line)}\s*$": line for line in lines}, set(lines))


def uncommitted_ignored(project: Project, generated: Collection[str]) -> list[str]:
    """List the project's files that git ignores and does not hold, so that a clone would lack them."""
    return _check_ignore(project.root, _committed(project, generated)) if _is_in_repository(project.root) else []


def is_committed(project: Project, path: Path) -> bool:
    return _git(project.root, "ls-files", "--error-unmatch", str(path)).ok


def _committed(project: Project, generated: Collection[str]) -> list[str]:
    return sorted({project.manifest.name, LOCK, ".gitattributes", ".gitignore", *generated})


def _ignored_paths(project: Project, generated: Collection[str]) -> list[str]:
    """List the project's files and their folders that an ignore rule matches, each folder before its files."""
    files = _committed(project, generated)
    paths = sorted({*files, *(str(folder) for name in files for folder in PurePosixPath(name).parents)} - {"."})
    if _is_in_repository(project.root):
        return _check_ignore(project.root, ["--no-index", *paths])
    if not on_path("git"):
        # An editor or a desktop client may have a git of its own.
        return files if len((project.root / ".gitignore").read_bytes().split()) > 3 else []
    with tempfile.TemporaryDirectory() as empty:
        place = {"GIT_DIR": empty, "GIT_WORK_TREE": str(project.root)}
        _git(project.root, "init", "--quiet", "--template=", **place)
        return _check_ignore(project.root, paths, **place)


def _is_in_repository(root: Path) -> bool:
    """Tell whether git tracks a folder. One that an outer repository ignores whole is in none."""
    below = _git(root, "rev-parse", "--show-prefix")
    return below.ok and not (below.output.strip() and _git(root, "check-ignore", "--quiet", f"../{root.name}").ok)


def _check_ignore(root: Path, arguments: list[str], **variables: str) -> list[str]:
    answered = _git(root, "check-ignore", *arguments, **variables).output.splitlines()
    return [name for name in arguments if name in answered]


def _git(root: Path, *arguments: str, **variables: str) -> process.Result:
    # A git hook sets these for the repository's top folder.
    inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    command = [on_path("git") or "git", *arguments]
    return process.run(command, cwd=root, env=inherited | variables)


def _mark(name: str) -> str:
    return f"/{name} linguist-generated=true"


def _edit(transaction: Transaction, name: str, wanted: Mapping[str, str], unwanted: set[str]) -> None:
    content = transaction.read(name) or b""
    if encoding_of(content).startswith("utf-16"):
        log.warning("%s was UTF-16, which git cannot read, and is now UTF-8", name)
        content = to_utf8(content)
    lines = content.replace(_FOLDED_SCRIPTS, b".provision/** text eol=lf").splitlines(keepends=True)
    content = b"".join(line for line in lines if line.decode(errors="replace").strip() not in unwanted)
    plain = content.removeprefix(BOM_UTF8)
    missing = [text for pattern, text in wanted.items() if not re.search(f"^{pattern}".encode(), plain, re.M)]
    if missing and content and not content.endswith(b"\n"):
        missing.insert(0, "")
    added = "".join(f"{text}\n" for text in missing)
    transaction.write(name, content + (added.replace("\n", "\r\n") if b"\r\n" in content else added).encode())
