"""The extensions that are fetched: from git or as an archive, recorded by the user or named by a requirement."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.errors import ProvisionError
from provisioner.extensions.fetch import pin, sources_of
from provisioner.extensions.targets import describe, label, parse_target
from provisioner.project.requirements import FittedRequirement
from provisioner.requirements.names import leave_out
from provisioner.resolve.consent import address_of
from provisioner.rules.versions import Version
from provisioner.scan.package import Package
from provisioner.scan.requirements import Requirement, Requirements, classify
from provisioner.scan.tree import Tree
from provisioner.sources.client import IndexClient, url_hashes
from provisioner.sources.extension import Archive, Extension, Folder, Git

log = logging.getLogger(__name__)

_TAKEN_OFF = "you took it off the list of extensions"


@dataclass(kw_only=True)
class FetchedExtensions:
    extensions: list[Extension]
    """All of the project's, folders too."""
    before: Mapping[str, str]
    """The requirements that were extensions at the last change, each with that extension's name."""
    own_name: str
    index: IndexClient
    root: Path
    now: dict[str, str] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def provides(self, name: str, wanted: Requirement) -> bool:
        """Whether an extension that the user or the repository's folders gave answers a requirement."""
        theirs = {canonicalize_name(extension.name) for extension in self.extensions} - set(self.before.values())
        return bool(name) and (
            name in theirs - set(self.now.values()) or (name == self.own_name and not wanted.version)
        )

    def is_known(self, wanted: Requirement) -> bool:
        """One that is on the list needs no consent: the manifest names it."""
        return _key(wanted) in self.before

    def add_url(self, wanted: Requirement, taken: FittedRequirement) -> FittedRequirement | None:
        """None where it is an extension. Anything else is for pixi to lock."""
        key, address = _key(wanted), url_address(wanted)
        sha256 = self._checked_hash(wanted, address)
        exact = f"{address}#sha256={sha256}" if sha256 else address
        if key in self.before or key in self.now:
            return None if self._keep(key) else leave_out(replace(taken, name=self.now[key]), _TAKEN_OFF)
        if address.endswith(".whl") or "://" not in address:
            name = taken.name or canonicalize_name(label(Archive(address)).rpartition("-")[0])
            return replace(taken, name=name, source={"url": exact} if "://" in address else {"path": address})
        try:
            source = _source(wanted)
            assert not isinstance(source, Folder)
            source = replace(source, sha256=sha256) if isinstance(source, Archive) and sha256 else source
            source = pin(source, self.index)
            package = Package.at(sources_of(source, self.index))
        except ProvisionError as error:
            return leave_out(replace(taken, name=taken.name or address), str(error))
        name = package.name or taken.name
        # pixi would run a setup.py to lock it, with the newest setuptools, under which many old ones fail.
        if package.is_extension or not (name and package.has_project_table):
            self._add(
                key, Extension(name=name or canonicalize_name(label(source)), source=source, settings=wanted.settings)
            )
            return None
        where = {"url": exact}
        if isinstance(source, Git):
            where = {"git": source.url, "rev": source.revision, "subdirectory": source.subdirectory}
        return replace(taken, name=name, source={key: value for key, value in where.items() if value})

    def add_archive(self, taken: FittedRequirement, archive: Archive, settings: tuple[str, ...]) -> str:
        """Gives the reason where it is not to be built."""
        key = taken.name + taken.asked
        if key in self.before or key in self.now:
            return "" if self._keep(key) else _TAKEN_OFF
        self._add(key, Extension(name=taken.name, source=archive, settings=settings))
        return ""

    def keep_archives(self) -> None:
        """For when the index cannot be asked whether they are still needed."""
        self.now |= {key: name for key, name in self.before.items() if "://" not in key}

    def new_requirements(self) -> Iterator[Requirements]:
        """Those of the fetched extensions that have not been read yet, and that something still asks for."""
        for extension in self.kept():
            if (name := describe(extension.source)) not in self._read and (folder := self.folder(extension)):
                self._read.add(name)
                tree = Tree(folder)
                entries = [entry for entry in Package(tree).entries if not entry.extra]
                yield classify(
                    tree, {".": [replace(entry, path=f"{extension.name}/{entry.path}") for entry in entries]}
                )

    def kept(self) -> list[Extension]:
        """Without those whose requirement has gone."""
        gone = set(self.before.values()) - set(self.now.values())
        return [extension for extension in self.extensions if canonicalize_name(extension.name) not in gone]

    def folder(self, extension: Extension) -> Path | None:
        if isinstance(extension.source, Folder):
            return None
        try:
            return sources_of(extension.source, self.index)
        except ProvisionError as error:
            self._read.add(describe(extension.source))
            log.warning("the requirements of %s are not read: %s", extension.name or label(extension.source), error)
            return None

    def _checked_hash(self, wanted: Requirement, address: str) -> str:
        """Return the SHA-256 of a file that a requirement gives hashes for. Raise if it has none of them."""
        url, sha256 = address if "://" in address else (self.root / address).as_uri(), ""
        for hashes in (wanted.hashes, url_hashes(wanted.location)):
            if hashes and not (self.index.offline or wanted.location.startswith("git")):
                sha256 = self.index.transport.copy(url, hashes)
        return sha256

    def _keep(self, key: str) -> bool:
        name = self.now.setdefault(key, self.before.get(key, ""))
        return any(canonicalize_name(extension.name) == name for extension in self.extensions)

    def _add(self, key: str, extension: Extension) -> None:
        """One of the same name gets the new source, and keeps what the user set."""
        self.now[key] = extension.name
        for at, old in enumerate(self.extensions):
            if canonicalize_name(old.name) == extension.name:
                if not isinstance(old.source, Folder):
                    self.extensions[at] = replace(
                        old, source=extension.source, settings=old.settings or extension.settings
                    )
                return
        self.extensions.append(extension)


def pin_extension(extension: Extension, index: IndexClient, *, python: Version = ()) -> Extension:
    """At a commit, or at a version and hash, and with its package's name."""
    source = pin(extension.source, index, python=python)
    if extension.name or isinstance(source, Folder):
        return replace(extension, source=source)
    name = Package.at(sources_of(source, index)).name
    return replace(extension, source=source, name=name or canonicalize_name(label(source)))


def url_address(wanted: Requirement) -> str:
    """The repository or file that a requirement's URL leads to, whatever its revision."""
    try:
        source = _source(wanted)
    except ProvisionError:
        return address_of(wanted.location)
    return source.url if isinstance(source, Git) else address_of(wanted.location)


def _source(wanted: Requirement) -> Folder | Git | Archive:
    fragment = wanted.location.partition("#")[2]
    return parse_target(address_of(wanted.location) + (f"#{fragment}" if fragment else ""))


def _key(wanted: Requirement) -> str:
    below = [part for part in wanted.location.partition("#")[2].split("&") if part.startswith("subdirectory=")]
    return "#".join([address_of(wanted.location), *below])
