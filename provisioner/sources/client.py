"""An Index over HTTP. unearth reads the simple API, CacheControl caches it, and remotezip reads inside a wheel."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import formatdate
from pathlib import Path
from typing import Any

import rattler
import requests
from cachecontrol import CacheControlAdapter
from cachecontrol.caches import FileCache
from cachecontrol.heuristics import BaseHeuristic
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion
from remotezip import RangeNotSupported, RemoteZip, RemoteZipError
from requests.adapters import HTTPAdapter
from unearth import Link
from unearth.collector import IndexPage, parse_html_page, parse_json_response

from provisioner.errors import Unreachable, cache_failure
from provisioner.redact import redact
from provisioner.sources.index import WheelFile, default_index, pytorch_index
from provisioner.sources.mirrors import addresses, mirrored_part, show_sources

_TIMEOUT = 60
_JSON = "application/vnd.pypi.simple.v1+json"
_FOREVER = "max-age=2000000000"


class IndexClient:
    def __init__(
        self,
        config: rattler.Config,
        project: Path | None,
        cache: Path,
        *,
        offline: bool,
        before: datetime | None = None,
    ) -> None:
        """`before` leaves out the files that were uploaded later."""
        self._config, self._project, self._offline, self._before = config, project, offline, before
        self._cache = FileCache(cache)
        self._pages: dict[str, requests.Response | None] = {}
        self._wheels: dict[tuple[str, str], list[WheelFile]] = {}
        self._requirements: dict[str, list[Requirement] | None] = {}

    def has(self, index: str, project: str) -> bool:
        return self._page(index, project) is not None

    def wheels(self, index: str, project: str) -> list[WheelFile]:
        if (index, project) not in self._wheels:
            found = map(self._wheel, self._links(index, project))
            self._wheels[index, project] = [wheel for wheel in found if wheel]
        return self._wheels[index, project]

    def requirements(self, wheel: WheelFile) -> list[Requirement] | None:
        if wheel.url not in self._requirements:
            if source := mirrored_part(wheel.url, self._config.mirrors):
                show_sources([source], self._config, self._project)
            # A file never changes, so its metadata is kept for good.
            key = f"requirements {addresses(wheel.url, self._config.mirrors)} {wheel.sha256}"
            with self._reading(wheel.url):
                lines = self._cache.get(key)
                if lines is None and (metadata := self._metadata(wheel)) is not None:
                    lines = "\n".join(parse_email(metadata)[0].get("requires_dist", [])).encode()
                    self._cache.set(key, lines)
            self._requirements[wheel.url] = None if lines is None else list(_parsed(lines.decode()))
        return self._requirements[wheel.url]

    def _links(self, index: str, project: str) -> list[Link]:
        response = self._page(index, project)
        if response is None:
            return []
        kind = response.headers.get("Content-Type", "")
        page = IndexPage(Link(response.url), response.content, "utf-8", kind)
        with self._reading(index):
            return list(parse_json_response(page) if kind.startswith(_JSON) else parse_html_page(page))

    def _page(self, index: str, project: str) -> requests.Response | None:
        url = f"{index}/{project}/"
        if url not in self._pages:
            # PyTorch's index has one folder for each CUDA, and refuses to say whether another exists.
            variant = index != default_index() and index.startswith(pytorch_index())
            whole = variant and addresses(index, self._config.mirrors)[0].startswith(
                addresses(pytorch_index(), self._config.mirrors)[0]
            )
            show_sources([pytorch_index() if whole else index], self._config, self._project, usual=[default_index()])
            with self._reading(index):
                try:
                    response = self._get(url, absent=(403, 404) if variant else (404,))
                except _NotCached:
                    if not variant:
                        raise
                    response = None
            self._pages[url] = response
        return self._pages[url]

    def _get(self, url: str, absent: tuple[int, ...]) -> requests.Response | None:
        """From the first mirror that answers."""
        headers = {"Accept": f"{_JSON}, text/html; q=0.1"} | ({"Cache-Control": _FOREVER} if self._offline else {})
        *first, last = addresses(url, self._config.mirrors)

        def fetch(address: str) -> requests.Response | None:
            adapter = (_CacheOnly if self._offline else CacheControlAdapter)(self._cache, heuristic=_AlwaysStore())
            with self._session(adapter) as session:
                response = session.get(address, headers=headers, timeout=_TIMEOUT)
            if response.status_code in absent:
                return None
            response.raise_for_status()
            return response

        for address in first:
            with suppress(requests.RequestException):
                return fetch(address)
        return fetch(last)

    def _metadata(self, wheel: WheelFile) -> bytes | None:
        if wheel.has_metadata and (response := self._get(f"{wheel.url}.metadata", absent=(403, 404))):
            return response.content
        if self._offline:
            raise _NotCached
        address = addresses(wheel.url, self._config.mirrors)[0]
        # PyPI's own servers refuse a range that counts from the end.
        options = {"support_suffix_range": False, "allow_redirects": True, "timeout": _TIMEOUT}
        try:
            with (
                self._session(HTTPAdapter(max_retries=2)) as session,
                RemoteZip(address, session=session, **options) as archive,
            ):
                names = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
                return bytes(archive.read(names[0])) if names else None
        except RangeNotSupported:
            return None

    def _session(self, adapter: HTTPAdapter) -> requests.Session:
        session, config = requests.Session(), self._config
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        session.verify = False if config.tls_no_verify else os.environ.get("SSL_CERT_FILE") or True
        proxies = {"http": config.proxy_http, "https": config.proxy_https}
        session.proxies = {scheme: str(url) for scheme, url in proxies.items() if url}
        return session

    def _wheel(self, link: Link) -> WheelFile | None:
        try:
            _, release, _, tags = parse_wheel_filename(link.filename)
        except (InvalidWheelFilename, InvalidVersion):
            return None
        late = self._before and link.upload_time and link.upload_time > self._before
        if release.is_prerelease or link.yank_reason is not None or late:
            return None
        return WheelFile(
            release=release,
            tags=tags,
            url=link.url_without_fragment,
            sha256=(link.hashes or {}).get("sha256") or link.hash or "",
            requires_python=link.requires_python or "",
            has_metadata=bool(link.dist_info_metadata),
            uploaded=link.upload_time,
        )

    @contextmanager
    def _reading(self, url: str) -> Iterator[None]:
        what = "PyPI" if url == default_index() else redact(url)
        try:
            yield
        except _NotCached:
            raise Unreachable(f"the metadata of {what} is not cached", fix="run once without --offline") from None
        except (requests.RequestException, RemoteZipError, zipfile.BadZipFile, ValueError) as error:
            raise Unreachable(
                f"cannot read {what}",
                evidence=redact(str(error))[:300],
                fix="check the network, pixi's mirrors and proxy, and your .netrc; --offline uses the cache",
            ) from None
        except OSError as error:
            raise cache_failure(Path(self._cache.directory), str(error)) from None


class _NotCached(requests.ConnectionError):
    pass


class _NoNetwork(HTTPAdapter):
    def send(self, *arguments: Any, **options: Any) -> requests.Response:
        raise _NotCached


class _CacheOnly(CacheControlAdapter, _NoNetwork):
    pass


class _AlwaysStore(BaseHeuristic):
    """Keeps, for --offline, a page that its server gives no lifetime."""

    def update_headers(self, response: Any) -> dict[str, str]:
        lasts = re.search(r"max-age=[1-9]", response.headers.get("cache-control", "")) and "date" in response.headers
        return {} if lasts else {"cache-control": "max-age=1", "date": formatdate(usegmt=True)}

    def warning(self, response: Any) -> None:
        return None


def _parsed(lines: str) -> Iterator[Requirement]:
    for line in lines.splitlines():
        with suppress(InvalidRequirement):
            yield Requirement(line)
