"""Record the extensions that come from git or an archive, whether the user or a requirement names them."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.errors import ProvisionError
from provisioner.extensions.fetch import pin, sources_of
from provisioner.extensions.named import with_known_settings
from provisioner.extensions.targets import describe, label, name_of, parse_target
from provisioner.port.needs import library_needs
from provisioner.project.requirements import FittedRequirement
from provisioner.requirements.names import leave_out
from provisioner.resolve.consent import address_of
from provisioner.rules.known_packages import KnownPackages
from provisioner.rules.requirement_syntax import name_in
from provisioner.rules.stack import COMPANIONS, PLATFORMS, Need
from provisioner.rules.versions import Version
from provisioner.scan.package import Package
from provisioner.scan.pip_file import Entry
from provisioner.scan.requirements import Requirement, Requirements, classify
from provisioner.scan.tree import Tree
from provisioner.sources.client import IndexClient, url_hashes
from provisioner.sources.extension import Archive, Extension, Folder, Git

log = logging.getLogger(__name__)

_TAKEN_OFF = "you took it off the list of extensions"


@dataclass(kw_only=True)
class FetchedExtensions:
    """The list of extensions, while requirements add to it."""

    extensions: list[Extension]
    """All of the project's, folders too."""
    before: Mapping[str, str]
    """The requirements that were extensions at the last change, each with that extension's name."""
    own_name: str
    index: IndexClient
    root: Path
    known: KnownPackages
    platforms: Collection[str]
    now: dict[str, str] = field(default_factory=dict)
    """The same for this change."""
    _read: set[str] = field(default_factory=set)
    _needed_on: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The platforms of each key in `now`."""

    def given(self) -> set[str]:
        """Name the packages that the user's extensions and the repository's own folders provide."""
        theirs = {canonicalize_name(extension.name) for extension in self.extensions} - set(self.before.values())
        return {*(theirs - set(self.now.values())), self.own_name} - {""}

    def has_own(self, folder: Folder) -> bool:
        """Tell whether a folder is on the list for its own sake, and not only because a requirement names it."""
        named = {*self.before.values(), *self.now.values()}
        return any(each.source == folder and each.name not in named for each in self.extensions)

    def from_urls(self, platform: str) -> set[str]:
        """Name the extensions that URLs have given so far."""
        return {name for key, name in self.now.items() if "://" in key and platform in self._needed_on[key]}

    def stands_in_for(self, fitted: FittedRequirement) -> bool:
        """Tell whether a name has already become an extension on that platform."""
        keys = (key for key, name in self.now.items() if name == fitted.name)
        return not fitted.source and any(fitted.platform in self._needed_on[key] for key in keys)

    def is_known(self, stated: Requirement) -> bool:
        """Return whether it is on the list of extensions, and so needs no consent."""
        return _key(stated) in self.before

    def add_url(self, stated: Requirement, fitted: FittedRequirement) -> FittedRequirement | None:
        """Record a URL as an extension and return None, or return the requirement for pixi to lock."""
        key, address = _key(stated), url_address(stated)
        self._needed_on[key].add(fitted.platform)
        sha256 = self._checked_hash(stated, address)
        exact = f"{address}#sha256={sha256}" if sha256 else address
        if key in self.before or key in self.now:
            return None if self._keep(key) else leave_out(replace(fitted, name=self.now[key]), _TAKEN_OFF)
        if address.endswith(".whl") or "://" not in address:
            name = fitted.name or canonicalize_name(label(Archive(address)).rpartition("-")[0])
            return replace(fitted, name=name, source={"url": exact} if "://" in address else {"path": address})
        try:
            source = _source(stated)
            assert not isinstance(source, Folder)
            source = replace(source, sha256=sha256) if isinstance(source, Archive) and sha256 else source
            source = pin(source, self.index)
            package = Package.at(sources_of(source, self.index))
        except ProvisionError as error:
            return leave_out(replace(fitted, name=fitted.name or address), str(error))
        name = package.name or fitted.name
        # pixi would run a setup.py to lock it, with the newest setuptools, under which many old ones fail.
        if package.is_extension or not (name and package.has_project_table):
            self._add(
                key,
                Extension(
                    name=name or canonicalize_name(label(source)),
                    source=source,
                    settings=stated.settings,
                    variables=dict(stated.variables),
                ),
            )
            return None
        where = {"url": exact}
        if isinstance(source, Git):
            where = {"git": source.url, "rev": source.revision, "subdirectory": source.subdirectory}
        return replace(fitted, name=name, source={key: value for key, value in where.items() if value})

    def add_named(self, fitted: FittedRequirement, source: Archive | Folder, settings: tuple[str, ...]) -> str:
        """Record what a name stands for as an extension, or return the reason why it is not to be built."""
        key = fitted.name + fitted.asked
        self._needed_on[key].add(fitted.platform)
        if key in self.now or (key in self.before and not self._is_outdated(key, source)):
            return "" if self._keep(key) else _TAKEN_OFF
        self._add(key, Extension(name=fitted.name, source=pin(source, self.index), settings=settings))
        return ""

    def keep_archives(self) -> None:
        """Keep the recorded archives, when the index cannot be asked whether they are still needed."""
        self.now |= {key: name for key, name in self.before.items() if "://" not in key}

    def new_requirements(self) -> Iterator[Requirements]:
        """Yield the requirements of each fetched extension that is still needed and has not been read."""
        for extension in self.kept():
            if (name := describe(extension.source)) not in self._read and (folder := self.folder(extension)):
                self._read.add(name)
                tree = Tree(folder)
                entries = [entry for entry in Package(tree).entries if not entry.extra]
                package = self.known.named(extension.name)
                entries += [Entry("setup.py", 1, "pip", text) for text in (package.requires if package else ())]
                yield classify(
                    tree, {".": [replace(entry, path=f"{extension.name}/{entry.path}") for entry in entries]}
                )

    def kept(self) -> list[Extension]:
        """Return the extensions, without those whose requirement has gone."""
        gone = set(self.before.values()) - set(self.now.values())
        return [self._on_its_platforms(each) for each in self.extensions if canonicalize_name(each.name) not in gone]

    def _on_its_platforms(self, extension: Extension) -> Extension:
        keys = [key for key, name in self.now.items() if name == canonicalize_name(extension.name)]
        needed = {platform for key in keys for platform in self._needed_on[key]}
        return (
            replace(extension, platforms=() if needed >= set(self.platforms) else tuple(sorted(needed)))
            if needed
            else extension
        )

    def folder(self, extension: Extension) -> Path | None:
        if isinstance(extension.source, Folder):
            return None
        try:
            return sources_of(extension.source, self.index)
        except ProvisionError as error:
            self._read.add(describe(extension.source))
            log.warning("the requirements of %s are not read: %s", name_of(extension), error)
            return None

    def _checked_hash(self, stated: Requirement, address: str) -> str:
        """Return the SHA-256 of a file that a requirement gives hashes for. Raise if it has none of them."""
        url, sha256 = address if "://" in address else (self.root / address).as_uri(), ""
        for hashes in (stated.hashes, url_hashes(stated.location)):
            if hashes and not (self.index.offline or stated.location.startswith("git")):
                sha256 = self.index.transport.copy(url, hashes)
        return sha256

    def _is_outdated(self, key: str, source: Archive | Folder) -> bool:
        """Tell whether the catalogue now names another release, as it does for a package that is tied to torch."""
        package = self.known.special(self.before[key])
        old = (each.source for each in self.extensions if canonicalize_name(each.name) == self.before[key])
        is_tied = package is not None and any(limit.releases and limit.torch for limit in package.limits)
        return is_tied and any(describe(each) != describe(source) for each in old)

    def _keep(self, key: str) -> bool:
        name = self.now.setdefault(key, self.before.get(key, ""))
        return any(canonicalize_name(extension.name) == name for extension in self.extensions)

    def _add(self, key: str, extension: Extension) -> None:
        """Record an extension. One of the same name gets the new source, and keeps what the user set."""
        self.now[key], extension = extension.name, with_known_settings(extension, self.known)
        for at, old in enumerate(self.extensions):
            if canonicalize_name(old.name) == extension.name:
                if not isinstance(old.source, Folder):
                    self.extensions[at] = replace(
                        old, source=extension.source, settings=old.settings or extension.settings
                    )
                return
        self.extensions.append(extension)


def pin_extension(extension: Extension, index: IndexClient, *, python: Version = ()) -> Extension:
    """Pin an extension to a commit, or to a version and hash, and give it its package's name."""
    source = pin(extension.source, index, python=python)
    if extension.name or isinstance(source, Folder):
        return replace(extension, source=source)
    name = Package.at(sources_of(source, index)).name
    return replace(extension, source=source, name=name or canonicalize_name(label(source)))


def package_needs(extension: Extension, known: KnownPackages, index: IndexClient) -> list[Need]:
    """Return the header libraries that a fetched extension needs, and torchvision or torchaudio if it requires them."""
    if isinstance(extension.source, Folder):
        return []
    try:
        needs = list(_needs_of_sources(sources_of(extension.source, index)))
    except ProvisionError:
        return []  # Whoever reads its requirements, or builds it, says why.
    name, package = name_of(extension), known.named(name_of(extension))
    listed = [*package.headers, *(each for each in package.requires if each in COMPANIONS)] if package else []
    needs += [Need(subject="package", package=each, why="the catalogue says so", path="", line=0) for each in listed]
    systems = {platform.startswith("win") for platform in extension.platforms or PLATFORMS}
    return [
        replace(
            need,
            path=f"{name}/{need.path}",
            linux_only=need.linux_only or True not in systems,
            windows_only=need.windows_only or False not in systems,
        )
        for need in {need.name: need for need in reversed(needs)}.values()
    ]


@cache
def _needs_of_sources(folder: Path) -> list[Need]:
    stated = {canonicalize_name(name_in(entry.text)): entry for entry in Package.at(folder).entries if not entry.extra}
    companions = [
        Need(subject="package", package=name, why="it requires it", path=entry.path, line=entry.line)
        for name, entry in stated.items()
        if name in COMPANIONS and entry.kind == "pip"
    ]
    return [*library_needs(folder), *companions]


def url_address(stated: Requirement) -> str:
    """Return the repository or file that a requirement's URL leads to, whatever its revision."""
    try:
        source = _source(stated)
    except ProvisionError:
        return address_of(stated.location)
    return source.url if isinstance(source, Git) else address_of(stated.location)


def _source(stated: Requirement) -> Folder | Git | Archive:
    fragment = stated.location.partition("#")[2]
    return parse_target(address_of(stated.location) + (f"#{fragment}" if fragment else ""))


def _key(stated: Requirement) -> str:
    below = [part for part in stated.location.partition("#")[2].split("&") if part.startswith("subdirectory=")]
    return "#".join([address_of(stated.location), *below])
