"""A repository's requirements, each with the place that states it."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast
from urllib.parse import parse_qs, unquote

from packaging import requirements as pep508
from packaging.utils import canonicalize_name

from provisioner.scan.declarations import Declarations, without_outranked
from provisioner.scan.documents import is_document
from provisioner.scan.metadata import package_name, read_folder
from provisioner.scan.pip_file import Entry, inside
from provisioner.scan.tree import Tree
from provisioner.sources.index import Indexes
from provisioner.sources.settings import Role, Setting, combine, gather, nearest_settings

_URL = re.compile(r"(?:([\w.-]+)\s*(?:\[([^\]]*)\])?\s*@\s*)?((?:git\+git@|[\w+]+://)\S+?)(?:;?\s+;?\s*(.*))?")
_PATH = re.compile(r"(?:([\w.-]+)\s*@\s*)?(?:file:)?([^\[;#<>=]+?)(?:\[([^\]]*)\])?(?:#egg=[\w.-]+)?\s*(?:;(.*))?")
_CONDA_NAME = re.compile(r"(?:(\S+)::)?([\w.-]+)\s*(.*)")
# Where conda-build unpacks a package's sources.
_CONDA_BUILD = re.compile(r"_[0-9]+/work(?:/|$)|/conda-bld/|/feedstock_root/")
# The version that setuptools-scm or versioneer gives a commit that is no release.
_UNRELEASED = re.compile(r"\+(?:[\w.]*\.)?(?:g[0-9a-f]{7,40}|dirty|unknown|untagged|editable)\b")
_CHECKOUT = "{} was installed from someone's own checkout, and a published package of that name may be a stranger's"
_PLACES = ("channel", "index", "extra-index", "find-links", "no-index")


@dataclass(frozen=True, kw_only=True)
class Requirement:
    kind: Literal["pypi", "conda", "url", "folder"]
    name: str
    """Canonical. A URL or a folder may have none."""
    version: str = ""
    """In pip's syntax, or for a conda package in conda's, with any build string."""
    extras: tuple[str, ...] = ()
    marker: str = ""
    location: str = ""
    """A URL, a path in the project, or a conda package's channel."""
    settings: tuple[str, ...] = ()
    hashes: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    place: str
    """FILE:LINE"""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    packages: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    places: list[Entry] = field(default_factory=list)
    """The channels and indexes that the files name."""
    unread: list[Entry] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    """All that they were read from."""


def read_requirements(
    tree: Tree, built: Collection[str], manifest: str = "", more: Declarations | None = None
) -> Requirements:
    """Read the requirements of the top folder and of the `built` ones, with the extras that any of them asks for.

    `manifest` is the file whose dependencies pixi reads itself. `more` is what the repository declares elsewhere.
    """
    stated = {folder: read_folder(tree, folder) for folder in dict.fromkeys([".", *built])}
    stated["."] = [entry for entry in stated["."] if (entry.path, entry.kind, entry.extra) != (manifest, "pip", "")]
    if more:
        read = {entry.path for entries in stated.values() for entry in entries}
        for folder, entries in more.files.items():
            stated.setdefault(folder, []).extend(entry for entry in entries if entry.path not in read)
        stated["."] += without_outranked(more.firm, [entry for entries in stated.values() for entry in entries])
    extras: dict[str, set[str]] = {folder: set() for folder in stated}
    names = {package_name(entries): folder for folder, entries in stated.items()}
    while True:
        counted = {
            folder: [entry for entry in entries if _is_wanted(entry, extras[folder], folder in built)]
            for folder, entries in stated.items()
        }
        found = classify(tree, counted)
        before = sum(map(len, extras.values()))
        for wanted in found.packages:
            folder = wanted.location if wanted.kind == "folder" else names.get(wanted.name or "-", "")
            extras.get(folder, set()).update(wanted.extras)
        if sum(map(len, extras.values())) == before:
            # Whether an instruction holds depends on the prose around it, and that may be edited freely.
            in_files = [entry for entry in found.entries if not (more and is_document(entry.path))]
            return replace(found, entries=[*in_files, *(more.stated if more else ())])


def indexes_in_files(root: Path, places: Iterable[Entry]) -> Indexes:
    """Combine the indexes that a folder's requirement files name with those of its uv or Poetry settings."""
    settings = []
    for entry in (entry for entry in places if entry.kind != "channel"):
        # pip looks for a relative folder beside the file first.
        beside = (root / entry.path).parent
        start = beside if os.path.exists(beside / entry.text) else root
        settings.append(Setting(cast(Role, entry.kind), entry.text, entry.place, start))
    return combine(gather(settings, needs_consent=True), gather(nearest_settings(root), needs_consent=True))


def classify(tree: Tree, entries: Mapping[str, Iterable[Entry]]) -> Requirements:
    """Parse entries into requirements. They are keyed by the folder that their relative paths start from."""
    found = Requirements()
    for folder, some in entries.items():
        for entry in some:
            found.entries.append(entry)
            if entry.kind in _PLACES:
                found.places.append(entry)
            elif entry.kind == "unread":
                found.unread.append(entry)
            elif entry.kind not in ("name", "python"):
                try:
                    wanted = _parse_conda(entry) if entry.kind == "conda" else _parse_pip(entry, tree, folder)
                    (found.constraints if entry.kind == "constraint" else found.packages).append(wanted)
                except ValueError as error:
                    found.unread.append(replace(entry, kind="unread", text=str(error)))
    return found


def _is_wanted(entry: Entry, extras: Collection[str], built: bool) -> bool:
    return (not entry.extra or canonicalize_name(entry.extra) in extras) and (built or entry.kind != "build")


def _parse_conda(entry: Entry) -> Requirement:
    text, _, marker = entry.text.partition(";")
    if not (match := _CONDA_NAME.fullmatch(text.strip())):
        raise ValueError(f"conda would not understand {text}")
    if re.search(r"[= ](?:dev_0|<develop>)$", match[3]) or match[1] == "<develop>":
        raise ValueError(_CHECKOUT.format(match[2]))
    return Requirement(
        kind="conda",
        name=match[2].lower(),
        version=match[3],
        marker=marker.strip(),
        location=match[1] or "",
        place=entry.place,
    )


def _parse_pip(entry: Entry, tree: Tree, folder: str) -> Requirement:
    text = entry.text.strip()
    blank = Requirement(
        kind="pypi", name="", settings=entry.settings, hashes=entry.hashes, variables=entry.variables, place=entry.place
    )
    if url := _URL.fullmatch(text):
        return _parse_url(replace(blank, kind="url", location=url[3], marker=url[4] or ""), url[1] or "", url[2] or "")
    path = _PATH.fullmatch(text)
    if path and (re.search(r"^\.|[/\\]", path[2]) or path[2].endswith((".whl", ".tar.gz", ".zip"))):
        location = inside(folder, path[2].strip())
        if location is None:
            raise ValueError(f"{path[2]} is outside the project")
        if not (tree.root / location).exists():
            raise ValueError(f"{path[2]} does not exist")
        local = replace(blank, location=location, marker=(path[4] or "").strip(), extras=_parse_extras(path[3] or ""))
        return (
            replace(local, kind="folder") if (tree.root / location).is_dir() else _parse_url(local, path[1] or "", "")
        )
    try:
        # People write conda's single equals sign here too.
        parsed = pep508.Requirement(re.sub(r"^([\w.\[\], -]+?)\s*=\s*(?=[0-9][\w.*]*$)", r"\1==", text))
    except pep508.InvalidRequirement:
        raise ValueError(f"pip would not understand {text}") from None
    if _UNRELEASED.search(str(parsed.specifier)):
        raise ValueError(_CHECKOUT.format(parsed.name))
    wanted = replace(
        blank,
        name=canonicalize_name(parsed.name),
        version=str(parsed.specifier),
        extras=_parse_extras(",".join(parsed.extras)),
        marker=str(parsed.marker or ""),
    )
    beside = posixpath.normpath(posixpath.join(folder, parsed.name))
    is_folder = not parsed.specifier and not {"setup.py", "pyproject.toml"}.isdisjoint(tree.names_in(beside))
    return replace(wanted, kind="folder", location=beside) if is_folder else wanted


def _parse_url(wanted: Requirement, name: str, extras: str) -> Requirement:
    address, _, fragment = wanted.location.partition("#")
    egg, _, egg_extras = parse_qs(fragment).get("egg", [""])[0].rstrip("]").partition("[")
    file = unquote(address.rpartition("/")[2])
    name = name or re.split("[=<>]", egg)[0] or (file.partition("-")[0] if file.endswith(".whl") else "")
    if address.startswith("file:") and not address.endswith(".git"):
        # `pip freeze` in a conda environment writes the folder in which conda's package was built.
        if not (name and _CONDA_BUILD.search(address)):
            raise ValueError(f"{address} is outside the project")
        return replace(wanted, kind="pypi", name=canonicalize_name(name), location="")
    return replace(wanted, kind="url", name=canonicalize_name(name), extras=_parse_extras(extras or egg_extras))


def _parse_extras(text: str) -> tuple[str, ...]:
    return tuple(sorted({canonicalize_name(extra.strip()) for extra in text.split(",") if extra.strip()}))
