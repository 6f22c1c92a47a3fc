"""Describe the lock's PyPI packages in pip's terms, and map conda names to PyPI names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.utils import canonicalize_name

from provisioner.errors import BadInput
from provisioner.pixi.lock import MAX_LOCK_BYTES, Wheel
from provisioner.pixi.text import LOCK, NAME_MAP, read_text
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest, for_platform
from provisioner.project.project import subtable
from provisioner.redact import redact
from provisioner.rules.known_packages import conda_name_map, known_packages

MAP_KEY = "conda-pypi-map"
_INDEX_OPTIONS = {"index-url", "extra-index-urls", "find-links"}
_REMOTE = re.compile(r"(direct\+|git\+)?(https?|ssh|git)://")


def name_map_files(manifest: Manifest) -> dict[str, str]:
    """Return the map's text by its path, where the manifest refers to it."""
    if NAME_MAP not in _maps(manifest.workspace).values():
        return {}
    known = manifest.settings.known if manifest.settings else known_packages()
    return {NAME_MAP: json.dumps(conda_name_map(known), sort_keys=True) + "\n"}


def wanted_maps(manifest: Manifest) -> dict[str, object]:
    """Return the value for conda-pypi-map: the user's own entries, and ours for each other channel.

    pixi asks its online service about a channel that has no entry, and refuses an entry for one that is not in use.
    """
    own = {channel: path for channel, path in _maps(manifest.workspace).items() if path != NAME_MAP}
    channels = manifest.all_channels if manifest.has_pypi else ()
    return own | {channel: NAME_MAP for channel in channels if channel not in own}


def _maps(workspace: Mapping[str, object]) -> dict[str, object]:
    return subtable(workspace, MAP_KEY) if isinstance(workspace.get(MAP_KEY), dict) else {}


@dataclass(frozen=True, kw_only=True)
class LockedRequirement:
    name: str
    version: str
    url: str
    """For a local package, its path as the lock has it."""
    sha256: str = ""
    local: bool = False
    editable: bool = False
    isolated: bool = True
    on_default_index: bool = False
    direct: bool = False
    """Whether the manifest names its very file."""
    own_index: bool = False
    """Whether the manifest names an index for this package alone."""

    @property
    def file_name(self) -> str:
        return unquote(self.url.rpartition("/")[2])

    @property
    def exact(self) -> str:
        """A requirement for the lock's URL and hash."""
        return f"{self.name} @ {self.url}" + (f"#sha256={self.sha256}" if self.sha256 else "")

    @property
    def pinned(self) -> str:
        """NAME==VERSION where that can mean only the lock's package, else `exact`."""
        return f"{self.name}=={self.version}" if self.on_default_index else self.exact


def pypi_options(locked: Locked) -> list[dict[str, Any]]:
    """Return every [pypi-options] table in the manifest."""
    manifest = locked.manifest
    return [subtable(table, "pypi-options") for table in (manifest.pixi, manifest.workspace, *manifest.all_features())]


def builds_from_source(locked: Locked) -> bool:
    """Return whether pixi may build conda packages from source for this project."""
    preview = locked.manifest.workspace.get("preview")
    return preview is True or "pixi-build" in str(preview)


def has_local_packages(locked: Locked) -> bool:
    """Return whether any environment of the lock has a PyPI package from a folder or a file."""
    locations = re.findall(r"(?m)^- pypi: (.+)", read_text(locked.project.lock, MAX_LOCK_BYTES))
    return not all(_REMOTE.match(location) for location in locations)


def requirements(locked: Locked, platform: str) -> list[LockedRequirement]:
    features = [locked.manifest.feature, *locked.manifest.user_features()]
    options = [subtable(table, "pypi-options") for table in (*features, locked.manifest.workspace)]
    declared: dict[str, dict[str, Any]] = {
        canonicalize_name(name): entry
        for feature in features
        for table in for_platform(feature, platform)
        for name, entry in subtable(table, "pypi-dependencies").items()
        if isinstance(entry, dict)
    }
    other_index = any(_INDEX_OPTIONS & set(table) for table in options)
    unisolated = [table.get("no-build-isolation") or [] for table in options]

    def requirement(name: str, wheel: Wheel) -> LockedRequirement:
        location, entry = wheel.location.removeprefix("direct+"), declared.get(name, {})
        local = not _REMOTE.match(location)
        from_git = location.startswith("git+")
        direct = local or from_git or location != wheel.location or bool({"url", "index"} & set(entry))
        url = _git_url(location) if from_git else location if local else location.partition("#")[0]
        return LockedRequirement(
            name=name,
            version=wheel.version,
            url=url if local else public_url(url),
            sha256=""
            if local or from_git
            else wheel.sha256 or parse_qs(location.partition("#")[2]).get("sha256", [""])[0],
            local=local,
            editable=bool(entry.get("editable")),
            isolated=not any(
                names is True or canonicalize_name(name) in map(canonicalize_name, names) for names in unisolated
            ),
            direct=location != wheel.location,
            own_index="index" in entry,
            on_default_index=not (direct or other_index),
        )

    wheels = {canonicalize_name(name): wheel for name, wheel in locked.lock.wheels.get(platform, {}).items()}
    return [requirement(name, wheels[name]) for name in sorted(wheels)]


def public_url(url: str) -> str:
    """Remove a URL's user and password, which pip and conda take from .netrc. Refuse a URL with a token."""
    if "ssh://" in url:
        return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", url)
    plain = re.sub(r"(?<=://)[^/]*@", "", url)
    if redact(plain) != plain:
        raise BadInput(
            f"a URL in {LOCK} holds a credential",
            cause="credential-in-url",
            evidence=redact(plain),
            fix="take it out of the manifest, and give it to: pixi auth login",
        )
    return plain


def _git_url(location: str) -> str:
    """Convert pixi's URL?branch=B&subdirectory=S#COMMIT to pip's URL@COMMIT#subdirectory=S."""
    parts = urlsplit(location)
    folder = parse_qs(parts.query).get("subdirectory")
    commit = f"@{parts.fragment}" if parts.fragment else ""
    return f"{parts.scheme}://{parts.netloc}{parts.path}{commit}" + (f"#subdirectory={folder[0]}" if folder else "")
