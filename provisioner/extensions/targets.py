"""Parse a TARGET (a folder, a git URL, an archive or a requirement), and find a folder's empty git submodules."""

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import BadInput
from provisioner.findings import Finding
from provisioner.scan.package import Package
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Archive, Extension, Folder, Git

Source = Folder | Git | Archive

_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_URL = re.compile(r"(?i)(?:git\+)?(?:https?|ssh|git|file)://")
_SSH_SHORTHAND = re.compile(r"(?:git\+)?([\w.-]+@[\w.-]+):(?!//)/?(.+)")
_NAMED_URL = re.compile(r"[\w.-]+(?:\[[^\]]*\])?\s*@\s*(\S+://.+)")
# The page that a browser shows for a branch or a commit of GitHub or GitLab.
_WEB_PAGE = re.compile(r"(https?://[^/]+/.+?/.+?)(?:/-)?/(?:tree|commit)/([^/]+)/?(.*)")
_BUILD_FILES = ("setup.py", "pyproject.toml")
_SHOWN = 5


def parse_target(text: str) -> Source:
    """Parse a TARGET. A name that is both a folder and a package means the folder."""
    text = text.strip()
    if named := _NAMED_URL.fullmatch(text):
        text = named[1]
    path = os.path.expanduser(text)
    if text.lower().endswith(".whl"):
        raise BadInput(f"{text} is a wheel, which is already built", fix="install it with pip, or give its sources")
    if os.path.isfile(path) and path.lower().endswith(_ARCHIVES):
        return Archive(Path(path).absolute().as_uri())
    if os.path.exists(path):
        return Folder(str(find_source(Path(text))))
    if shorthand := _SSH_SHORTHAND.fullmatch(text):
        text = f"ssh://{shorthand[1]}/{shorthand[2]}"
    if _URL.match(text):
        return _url(text)
    if not text or re.search(r"^[.~]|[/\\]", text) or text.lower().endswith(_ARCHIVES):
        raise BadInput(
            f"{text or repr(text)} does not exist",
            fix="give the folder that holds the extension's setup.py or pyproject.toml, a requirement or a git URL",
        )
    return _requirement(text)


def _url(text: str) -> Git | Archive:
    try:
        parts = urlsplit(text)
        parts.port  # noqa: B018 (reading it validates it)
    except ValueError as error:
        raise BadInput(f"{text} is not a valid URL", evidence=str(error)) from None
    if parts.path.lower().endswith(_ARCHIVES) and not parts.scheme.startswith("git"):
        # Another kind of hash stays in the URL, and is checked from there.
        sha256 = parse_qs(parts.fragment).get("sha256", [""])[0].lower()
        return Archive(text if re.search(r"#(md5|sha(?!256)\w+)=", text) else text.partition("#")[0], sha256)
    path, _, revision = parts.path.partition("@")
    url = f"{parts.scheme.removeprefix('git+')}://{parts.netloc}{path.rstrip('/')}"
    if page := _WEB_PAGE.fullmatch(url):
        return Git(page[1], page[2], page[3])
    return Git(url, revision, parse_qs(parts.fragment).get("subdirectory", [""])[0].strip("/"))


def _requirement(text: str) -> Archive:
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        raise BadInput(
            f"{text} does not exist as a folder, and is neither a requirement nor a git URL",
            evidence=str(error).partition("\n")[0],
        ) from None
    if canonicalize_name(requirement.name) == "torch":
        raise BadInput("torch is what extensions are built against, and is never replaced")
    return Archive(str(requirement))


def describe(source: Source) -> str:
    """Write a source as it could be typed again."""
    if isinstance(source, Git):
        revision = f"@{source.revision}" if source.revision else ""
        return f"git+{source.url}{revision}" + (f"#subdirectory={source.subdirectory}" if source.subdirectory else "")
    return source.path if isinstance(source, Folder) else source.requirement


def is_named(extension: Extension) -> bool:
    """Tell whether it is only a package's name and limits, and not sources that were spelled out or recorded."""
    source = extension.source
    return isinstance(source, Archive) and not source.sha256 and "://" not in source.requirement


def extras_of(source: Source) -> set[str]:
    is_requirement = isinstance(source, Archive) and not _URL.match(source.requirement)
    return Requirement(describe(source)).extras if is_requirement else set()


def name_of(extension: Extension) -> str:
    """Return an extension's recorded name, or else its source's short name."""
    return extension.name or label(extension.source)


def label(source: Source) -> str:
    """Return a short name, for use before the build has told the package's own."""
    if isinstance(source, Folder):
        return Path(source.path).name
    if isinstance(source, Git):
        return f"{source.url}/{source.subdirectory}".rstrip("/").rpartition("/")[2].removesuffix(".git")
    return re.split(r"[\s\[<>=!~;]|\.tar|\.tgz|\.zip", source.requirement.rpartition("/")[2])[0]


def find_source(path: Path | None, project_root: Path | None = None, *, python: str | Path | None = None) -> Path:
    """Return the folder to build. With no path, the nearest one from the current folder up to the project's.

    `python` is that of --python, for the commands that are suggested.
    """
    flags = ["--python", python] if python else []
    start = Path(os.path.abspath(os.path.expanduser(path or ".")))
    if start.name in _BUILD_FILES and start.is_file():
        return start.parent
    if not os.path.isdir(start):
        why = "is not a folder" if os.path.exists(start) else "does not exist"
        raise BadInput(f"{path} {why}", fix="give the folder that holds the extension's setup.py or pyproject.toml")
    above = [folder for folder in start.parents if not path and project_root and folder.is_relative_to(project_root)]
    for folder in (start, *above):
        if Package.at(folder).is_buildable:
            return folder
    if empty := [finding for finding in empty_submodules(start) if not _has_files(start)]:
        raise BadInput.of([replace(empty[0], severity="error")])
    below = [file.rpartition("/") for file in Tree(start).all_files()]
    folders = dict.fromkeys(
        os.path.relpath(start / folder) for folder, _, name in below if folder and name == "setup.py"
    )
    nearest = sorted(folders, key=len)[:_SHOWN]
    run = process.quote(["provision", "run", *flags, "python", "SCRIPT"])
    raise BadInput(
        f"{start} has no setup.py, and no pyproject.toml that describes a package",
        fix="\n".join(process.quote(["provision", "build", *flags, folder]) for folder in nearest)
        or f"give the extension's folder; a script that compiles by itself needs only `{run}`",
    )


def empty_submodule_paths(source: Path) -> list[str]:
    """List the whole repository's empty submodules, since bindings often compile files from above their folder."""
    top = repository_of(source)
    empty, pending, seen = [], [top], {top.resolve()}
    while pending:
        folder = pending.pop()
        for path in sorted(Tree(folder).submodules):
            submodule = folder / path
            if not os.path.isdir(submodule):
                continue  # git and archives both leave a folder, so this entry has outlived its submodule.
            if not _has_files(submodule):
                empty.append(submodule.relative_to(top).as_posix() if submodule.is_relative_to(top) else path)
            elif submodule.resolve() not in seen:
                seen.add(submodule.resolve())
                pending.append(submodule)
    return empty


def empty_submodules(source: Path) -> list[Finding]:
    top, empty = repository_of(source), empty_submodule_paths(source)
    if not empty:
        return []
    update = process.quote(["git", "-C", top, "submodule", "update", "--init", "--recursive"])
    return [
        Finding(
            cause="submodule-missing",
            severity="warning",
            summary="a git submodule is empty" if len(empty) == 1 else f"{len(empty)} git submodules are empty",
            evidence=", ".join(empty),
            fix=update
            if (top / ".git").exists()
            else "get the sources with `git clone --recursive`: an archive has no submodules",
        )
    ]


def repository_of(source: Path) -> Path:
    """Return the top of the nearest repository that has files. An empty submodule may hold a .git of its own."""
    for folder in (source, *source.parents):
        if (os.path.exists(folder / ".git") or os.path.exists(folder / ".gitmodules")) and _has_files(folder):
            return folder
    return source


def _has_files(folder: Path) -> bool:
    return bool(set(os.listdir(folder)) - {".git"})
