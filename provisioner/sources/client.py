"""The index client: decide which source a name belongs to, list its files there, and unpack archives."""

import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import parse_qsl

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version as Release
from unearth import Link
from unearth.collector import IndexHTMLParser, IndexPage, parse_html_page, parse_json_response
from unearth.errors import UnpackError
from unearth.preparer import unpack_archive

from provisioner.errors import BadInput, Unreachable
from provisioner.portable.plan import WINDOWS
from provisioner.redact import redact
from provisioner.rules.requirement_syntax import parse_requirements
from provisioner.rules.versions import Version, dotted
from provisioner.sources.extension import Archive
from provisioner.sources.index import (
    File,
    Indexes,
    Source,
    choose_file,
    default_index,
    is_public,
    local_path,
    pytorch_index,
)
from provisioner.sources.logins import split_login
from provisioner.sources.mirrors import addresses, show_sources
from provisioner.sources.transport import JSON, NotCached, Transport
from provisioner.state import any_length

_ARCHIVE = re.compile(r"(?i)(.+?)-(v?[0-9][^-]*(?:-[0-9]+)?)\.(?:tar\.gz|tgz|tar\.bz2|tar\.xz|tar|zip)")
# A folder that holds one of these is a store of public packages, whatever else it holds.
_IN_EVERY_STORE = ("pip", "setuptools", "numpy", "torch")


class IndexClient:
    """A name belongs to the first source that has it, and no later one is asked. One that fails stops the search."""

    def __init__(
        self,
        read_indexes: Callable[[], Indexes],
        project: Path | None = None,
        *,
        offline: bool = False,
        prefix: Path | None = None,
        before: datetime | None = None,
        obtain_consent: Callable[[Sequence[Source]], None] | None = None,
    ) -> None:
        """Settings are read on first use. `before` leaves out the files that were uploaded later.

        `obtain_consent` is called before the sources that need it are contacted, and raises if it is refused.
        """
        self.offline, self.prefix = offline, prefix
        self._read_indexes, self._project, self.before = read_indexes, project, before
        self._obtain_consent = obtain_consent
        self._pages: dict[str, dict[str, list[File]] | None] = {}
        self._owners: dict[str, list[Source]] = {}

    @cached_property
    def indexes(self) -> Indexes:
        return self._read_indexes()

    @cached_property
    def transport(self) -> Transport:
        return Transport(self._project, self.indexes.logins, offline=self.offline, prefix=self.prefix)

    @cached_property
    def folders(self) -> list[Source]:
        """The folders and pages of links, which come before the indexes. A user's may be absent, as for pip."""
        indexes = self.indexes
        named = [source for source in (*indexes.extra, *indexes.main) if source.flat]
        named += [source for source in indexes.extra if source.is_local and not source.flat]
        self._check_usable(named)
        return [
            source for source in named if not (source.personal and source.is_local) or local_path(source.url).exists()
        ]

    @cached_property
    def order(self) -> list[Source]:
        """The indexes in the order that they are asked: those that also carry the public packages come last."""
        indexes, default = self.indexes, Source(default_index())
        main = indexes.main or ([] if indexes.no_index else [default])
        named = [*(source for source in indexes.extra if not source.is_local), *main]
        # pixi's mirror of the default index stays out of the manifest and the lock.
        mirrors = addresses(default.url, self.transport.config.mirrors)
        plain = (
            default if source.url in mirrors and (source.personal or source.needs_consent) else source
            for source in named
        )
        sources = [source for source in dict.fromkeys(plain) if not source.flat]
        others = [source for source in sources if source != default]
        self._check_usable(others)
        if len(others) > 1:
            others.sort(key=self._carries_public)
        return others + [source for source in sources if source == default]

    def owners(self, name: str) -> list[Source]:
        """Return where a package comes from: the folders that have it, or else the first index that has it."""
        if name not in self._owners:
            if pinned := self.indexes.pinned.get(name):
                self._check_usable([pinned])
                self._owners[name] = [pinned] if self.listing(pinned, name) is not None else []
            else:
                self._owners[name] = self.folders_of(name) or self._first_index(name)
        return self._owners[name]

    def folders_of(self, name: str, *, stores: bool = True) -> list[Source]:
        """Return the folders that own a name.

        A store of public packages comes after every private index, and leaves its mere copies to the public one.
        """
        having = [source for source in self.folders if self.listing(source, name)]
        if not having or not self.order or not all(map(self._is_store, having)):
            return having
        if not stores or is_public(name) or self.is_on_private_index(name) or self._is_copied(name, having):
            return []
        return having

    def prefetch(self, names: Collection[str]) -> None:
        """Fetch these packages' pages side by side."""
        if names:
            self.has(min(names))  # The first call does the shared set-up, so it goes before the threads.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.has, names))

    def has(self, name: str) -> bool:
        return bool(self.owners(name))

    def is_private(self, name: str) -> bool:
        """Return whether a source of the user's own has it. No index with the public packages is asked for it."""
        return bool(name in self.indexes.pinned or self.folders_of(name)) or self.is_on_private_index(name)

    def is_on_private_index(self, name: str) -> bool:
        return any(self.listing(source, name) is not None for source in self.order if not self._carries_public(source))

    def files(self, name: str) -> list[File]:
        return self.files_on(self.owners(name), name)

    def files_on(self, sources: Iterable[Source], name: str) -> list[File]:
        return [file for source in sources for file in self.listing(source, name) or ()]

    def wheels(self, name: str, index: str = "") -> list[File]:
        owned = not index or index in (source.url for source in self.folders)
        files = self.files(name) if owned else self.files_on([Source(index)], name)
        return [file for file in files if file.tags and not (file.yanked or file.release.is_prerelease)]

    def index_of(self, name: str) -> str:
        sources = self.owners(name) or self.indexes.displaced or self.order[-1:] or self.folders
        return sources[0].url if sources else ""

    def origin_of(self, name: str) -> str:
        """Name a package's index or folder, for a message."""
        return self.describe(self.index_of(name))

    def describe(self, url: str) -> str:
        return "PyPI" if url == default_index() else str(local_path(url)) if url.startswith("file:") else redact(url)

    def is_default(self) -> bool:
        return self.order == [Source(default_index())] and not self.folders_of("torch")

    def requirements(self, wheel: File) -> list[Requirement] | None:
        metadata = self.transport.metadata(wheel.url, str(wheel.hashes), has_file=wheel.has_metadata)
        return None if metadata is None else parse_requirements(parse_email(metadata)[0].get("requires_dist", []))

    def summary(self, wheel: File) -> str:
        metadata = self.transport.metadata(wheel.url, str(wheel.hashes), has_file=wheel.has_metadata)
        return parse_email(metadata or b"")[0].get("summary", "")

    def size(self, url: str) -> int:
        return self.transport.size(url)

    def sha256(self, file: File) -> str:
        """Return a file's hash as its index states it, or else by reading it."""
        return file.hashes.get("sha256") or self.transport.copy(file.url, file.stated_hashes)

    def listing(self, source: Source, name: str) -> list[File] | None:
        """Return a package's files on one source, or None where it does not know the name."""
        url = source.url if source.flat else f"{source.url}/{name}/"
        if url not in self._pages:
            with self.transport.reading(source.url, source.place):
                links = _local_links(source, url) if source.is_local else self._remote_links(source, url)
                self._pages[url] = None if links is None else self._by_name(links, "" if source.flat else name)
        page = self._pages[url]
        return None if page is None else page.get(name, None if source.flat else [])

    def _check_usable(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if "${" in source.url or not source.url.startswith(("https://", "http://", "file:")):
                raise BadInput(
                    f"{source.place} names an index that cannot be used: {redact(source.url)}",
                    evidence="it takes a folder or an http(s) URL; a variable may be the URL, its user or its password",
                )
        if self._obtain_consent and (waiting := [source for source in sources if source.needs_consent]):
            self._obtain_consent(waiting)

    def _first_index(self, name: str) -> list[Source]:
        return next(([source] for source in self.order if self.listing(source, name) is not None), [])

    def _carries_public(self, source: Source) -> bool:
        return source.url == default_index() or self.listing(source, "pip") is not None

    def _is_store(self, source: Source) -> bool:
        return source.is_local and any(self.listing(source, name) for name in _IN_EVERY_STORE)

    def _is_copied(self, name: str, stores: Sequence[Source]) -> bool:
        """Return whether an index has one of the very files that these folders hold of a package."""
        try:
            theirs = self.files_on(self._first_index(name), name)
        except Unreachable:
            return False
        hashes = {file.name: file.hashes.get("sha256") for file in theirs}
        ours = self.files_on(stores, name)
        return any((stated := hashes.get(file.name)) and stated == self.sha256(file) for file in ours)

    def _remote_links(self, source: Source, url: str) -> list[Link] | None:
        index, config = source.url, self.transport.config
        # PyTorch's index has one folder for each CUDA, and refuses to say whether another exists.
        variant = index != default_index() and index.startswith(pytorch_index())
        same_server = variant and self.transport.address(index).startswith(self.transport.address(pytorch_index()))
        shown = [] if source.may_be_absent else [pytorch_index() if same_server else index]
        show_sources(shown, config, self._project, usual=[default_index()])
        usual = () if source.flat else (403, 404) if variant else (404,)
        try:
            response = self.transport.page(url, absent=(403, 404) if source.may_be_absent else usual)
        except NotCached:
            if not variant:
                raise
            return None
        if response is None:
            return None
        kind = response.headers.get("Content-Type", "")
        page = IndexPage(Link(response.url), response.content, "utf-8", kind)
        try:
            return list(parse_json_response(page) if kind.startswith(JSON) else _dated_links(page))
        except (AttributeError, TypeError):
            raise ValueError("its answer is not a page of an index") from None

    def _by_name(self, links: Sequence[Link], only: str) -> dict[str, list[File]]:
        files: dict[str, list[File]] = {}
        for link in links:
            if self.before and link.upload_time and link.upload_time > self.before:
                continue
            with suppress(ValueError):
                name, release, tags = _parse_file_name(link.filename, only)
                stated = {key: values[0].lower() for key, values in (link.hash_option or {}).items()}
                files.setdefault(name, []).append(
                    File(
                        release=release,
                        tags=tags,
                        url=link.url_without_fragment,
                        hashes=stated,
                        requires_python=link.requires_python or "",
                        has_metadata=bool(link.dist_info_metadata),
                        uploaded=link.upload_time,
                        yanked=link.yank_reason is not None,
                    )
                )
        return files


def _dated_links(page: IndexPage) -> Iterator[Link]:
    """Read an HTML page with the upload times that PyTorch's index gives, and unearth drops."""
    parser = IndexHTMLParser()
    parser.feed(page.content.decode(errors="replace") if b"data-upload-time" in page.content else "")
    times = {Link(each.get("href") or "").filename: each.get("data-upload-time") for each in parser.anchors}
    for link in parse_html_page(page):
        with suppress(ValueError):
            # Python 3.10 reads neither a Z nor every length of fraction.
            stated = datetime.fromisoformat((times.get(link.filename) or "")[:19])
            link.upload_time = stated.replace(tzinfo=timezone.utc)
        yield link


def _local_links(source: Source, url: str) -> list[Link] | None:
    path = local_path(url)
    local_path(source.url).stat()
    if not path.exists():
        return None
    if path.is_file() or (not source.flat and (path := path / "index.html").is_file()):
        return list(_links_in(path))
    folder = local_path(url)
    return [link for name in sorted(os.listdir(folder)) for link in _links_in(folder / name)]


def _links_in(path: Path) -> Iterator[Link]:
    if path.suffix in (".html", ".htm"):
        yield from parse_html_page(IndexPage(Link(path.as_uri()), path.read_bytes(), "utf-8", "text/html"))
    else:
        yield Link(path.as_uri())


def _parse_file_name(text: str, expected: str) -> tuple[str, Release, frozenset[Tag]]:
    """Raise ValueError for what is neither a wheel nor a source archive."""
    if text.endswith(".whl"):
        name, release, _, tags = parse_wheel_filename(text)
        return name, release, tags
    # A name may hold a dash before a digit, so the expected one is taken off first.
    known = expected if canonicalize_name(text[: len(expected)]) == expected else ""
    if not (match := _ARCHIVE.fullmatch("x" + text[len(known) :] if known else text)):
        raise ValueError(text)
    return known if known and match[1] == "x" else canonicalize_name(match[1]), Release(match[2]), frozenset()


def find_archive(source: Archive, index: IndexClient, python: Version = ()) -> File:
    """Return the archive with the recorded hash, or else the newest that fits."""
    requirement = Requirement(source.requirement)
    name = canonicalize_name(requirement.name)
    archives = [file for file in index.files(name) if bool(file.tags) == source.is_wheel]
    archives = [file for file in archives if all(tag.platform == "any" for tag in file.tags)]
    fitting = [file for file in archives if not python or file.suits(python)]
    recorded = [file for file in fitting if source.sha256 == file.hashes.get("sha256")]
    if best := choose_file(recorded, requirement.specifier) or choose_file(fitting, requirement.specifier):
        return best
    if not index.has(name):
        raise BadInput(
            f"{requirement.name} does not exist as a folder, and the Python index has no such package",
            evidence=f"asked: {', '.join(asked.url for asked in (*index.folders, *index.order)) or 'nothing'}",
        )
    versions = sorted({file.release for file in archives}, reverse=True)
    raise BadInput(
        f"the Python index has no source archive for {requirement}"
        + (f" and Python {dotted(python[:2])}" if python else ""),
        evidence=f"{index.index_of(name)} has "
        + (f"the sources of {', '.join(map(str, versions[:8]))}" if versions else "only wheels of it"),
        fix="give the package's git URL, or a folder with its sources",
    )


def unpack(source: Archive, index: IndexClient, folder: Path, downloads: Path) -> str:
    """Fill a folder with an archive's files, once its hash is checked, and return its SHA-256."""
    if "://" in source.requirement:
        (url, login), hashes = split_login(source.requirement), url_hashes(source.requirement)
        index.transport.logins |= {url: login} if login else {}
    else:
        found = find_archive(source, index)
        url, hashes = found.url, found.stated_hashes
    name = Link(url).filename
    path = downloads / f"archive{'.zip' if source.is_wheel else ''.join(Path(name).suffixes[-2:])}"
    with path.open("wb") as file:
        sha256 = index.transport.copy(url, [f"sha256:{source.sha256}"] if source.sha256 else hashes, file)
    try:
        (_unpack_at_any_length if WINDOWS else unpack_archive)(path, folder)
    except (UnpackError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise BadInput(f"{name} is not an archive that can be read", evidence=str(error)) from None
    return sha256


def _unpack_at_any_length(archive: Path, folder: Path) -> None:
    """Unpack without links, which Windows reserves for administrators. unearth stops at 260 characters there."""
    unpacked = any_length(archive.with_name("unpacked"))
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(unpacked)
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = PureWindowsPath(member.name)
                if name.anchor or ".." in name.parts:
                    raise UnpackError(f"{member.name} leads out of its folder")
                if member.isfile() and (content := tar.extractfile(member)):
                    (unpacked / name).parent.mkdir(parents=True, exist_ok=True)
                    (unpacked / name).write_bytes(content.read())
    tops = list(unpacked.glob("*"))
    for entry in list(tops[0].iterdir()) if len(tops) == 1 and tops[0].is_dir() else tops:
        entry.rename(folder / entry.name)


def url_hashes(url: str) -> list[str]:
    """Return the hash in a URL's fragment, as ALGORITHM:DIGEST, if it has one."""
    pairs = parse_qsl(url.partition("#")[2])
    return [f"{name}:{digest}" for name, digest in pairs if name == "md5" or name.startswith("sha")]
