"""Parse a TARGET as the user types it: a folder, a git URL, a source archive or a requirement."""

import os
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput
from provisioner.extensions.source_folder import find_source
from provisioner.sources.extension import Archive, Extension, Folder, Git

Source = Folder | Git | Archive

_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_URL = re.compile(r"(?i)(?:git\+)?(?:https?|ssh|git|file)://")
_SSH_SHORTHAND = re.compile(r"(?:git\+)?([\w.-]+@[\w.-]+):(?!//)/?(.+)")
_NAMED_URL = re.compile(r"[\w.-]+(?:\[[^\]]*\])?\s*@\s*(\S+://.+)")
# The page that a browser shows for a branch or a commit of GitHub or GitLab.
_WEB_PAGE = re.compile(r"(https?://[^/]+/.+?/.+?)(?:/-)?/(?:tree|commit)/([^/]+)/?(.*)")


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
