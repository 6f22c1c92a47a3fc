"""Read an index's pages and files, from a folder or over HTTP: with mirrors, logins, hashes and a cache."""

import hashlib
import os
import re
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import formatdate
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import requests
from cachecontrol import CacheControlAdapter
from cachecontrol.caches import FileCache
from cachecontrol.heuristics import BaseHeuristic
from remotezip import RangeNotSupported, RemoteZip, RemoteZipError
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth

from provisioner.errors import CheckFailed, Unreachable, cache_failure
from provisioner.folders import pixi_cache
from provisioner.redact import redact
from provisioner.sources.index import default_index, local_path
from provisioner.sources.logins import BEARER, Login, login_for, stored_logins
from provisioner.sources.mirrors import addresses, mirrored_part, pixi_config, show_sources
from provisioner.sources.settings import pip_options

JSON = "application/vnd.pypi.simple.v1+json"
_TIMEOUT = 60
_FOREVER = "max-age=2000000000"
_REFUSALS = (401, 403)
_CHUNK = 1 << 20
_SIZE_TIMEOUT = 10
_CONNECTIONS = 16
_sizes: dict[str, int] = {}
"""By address. `create` shows the sizes, and its install needs them again."""


class Transport:
    """Reads URLs as pixi and pip are set up to."""

    def __init__(
        self, project: Path | None, logins: Mapping[str, Login], *, offline: bool = False, prefix: Path | None = None
    ) -> None:
        """pip's certificates, trusted hosts and proxy apply as it is set up for the environment at `prefix`."""
        self.config, self.logins = pixi_config(project), dict(logins)
        self._project, self._offline, self._pip = project, offline, pip_options(prefix)
        self._cache = FileCache(pixi_cache("repodata", project) / "simple")
        self._connections = HTTPAdapter(pool_maxsize=_CONNECTIONS)
        weakref.finalize(self, self._connections.close)

    def address(self, url: str) -> str:
        """Return where a URL is asked for first: on its mirror, if it has one."""
        return addresses(url, self.config.mirrors)[0]

    def page(self, url: str, absent: tuple[int, ...] = (404,)) -> requests.Response | None:
        """Fetch a page through the cache. Return None where the server answers with one of `absent`."""
        headers = {"Accept": f"{JSON}, text/html; q=0.1"} | ({"Cache-Control": _FOREVER} if self._offline else {})
        kind = _CacheOnly if self._offline else CacheControlAdapter
        adapter = kind(self._cache, heuristic=_AlwaysStore())
        # That a private index lacks a name has to be known offline too.
        adapter.controller.cacheable_status_codes = (*adapter.controller.cacheable_status_codes, *absent)
        return self._get(url, adapter, absent, headers=headers)

    def copy(self, url: str, hashes: Iterable[str], file: IO[bytes] | None = None) -> str:
        """Read a whole file, into `file` if given, and return its SHA-256.

        It must have one of `hashes`, each ALGORITHM:DIGEST, unless there is none.
        """
        wanted = {text.lower() for text in hashes}
        names = {"sha256", *(text.partition(":")[0] for text in wanted)} & hashlib.algorithms_guaranteed
        digests = {name: hashlib.new(name, usedforsecurity=False) for name in names if "shake" not in name}
        for chunk in self._chunks(url):
            for digest in digests.values():
                digest.update(chunk)
            if file:
                file.write(chunk)
        actual = {f"{name}:{digest.hexdigest()}" for name, digest in digests.items()}
        if wanted and not wanted & actual:
            raise hash_mismatch(url, wanted, actual)
        return digests["sha256"].hexdigest()

    def metadata(self, url: str, identity: str, *, has_file: bool) -> bytes | None:
        """Return a wheel's METADATA, or None where the server gives no way to read it short of the whole wheel."""
        with self.reading(url):
            if url.startswith("file:"):
                with zipfile.ZipFile(local_path(url)) as archive:
                    return _metadata_in(archive)
            self._show_mirror(url)
            # A file never changes, so its metadata is kept for good.
            key = f"metadata {addresses(url, self.config.mirrors)} {identity}"
            if (content := self._cache.get(key)) is None and (content := self._remote_metadata(url, has_file)):
                self._cache.set(key, content)
            return content

    def size(self, url: str) -> int:
        """Return a remote file's size without fetching it, or 0 where its server does not tell."""
        address = self.address(url)
        if self._offline:
            remembered = self._cache.get(f"size {address}") or b""
            return int(remembered) if remembered.isdigit() else 0
        if address not in _sizes and (size := self._ask_size(address)):
            _sizes[address] = size
            with suppress(OSError):
                self._cache.set(f"size {address}", str(size).encode())
        return _sizes.get(address, 0)

    @contextmanager
    def reading(self, url: str, place: str = "") -> Iterator[None]:
        """Turn a failure to read a URL into an error for the user. `place` is the setting that names it."""
        what = "PyPI" if url == default_index() else redact(url)
        try:
            yield
        except NotCached:
            raise Unreachable(f"the metadata of {what} is not cached", fix="run once without --offline") from None
        except (OSError, RemoteZipError, zipfile.BadZipFile, ValueError) as error:
            from_source = isinstance(error, requests.RequestException) or url.startswith("file:")
            if isinstance(error, OSError) and not from_source:
                raise cache_failure(Path(self._cache.directory), str(error)) from None
            fix = "check the network, pixi's mirrors and proxy, and your .netrc; --offline uses the cache"
            if getattr(getattr(error, "response", None), "status_code", 0) in _REFUSALS:
                fix = f"put a login for {urlsplit(url).hostname} into your .netrc"
            why = f"\nit is named in {place}, and no other index may stand in for it" if place else ""
            raise Unreachable(f"cannot read {what}", evidence=redact(str(error))[:300] + why, fix=fix) from None

    def _chunks(self, url: str) -> Iterator[bytes]:
        with self.reading(url):
            if url.startswith("file:"):
                with local_path(url).open("rb") as file:
                    yield from iter(partial(file.read, _CHUNK), b"")
                return
            self._show_mirror(url)
            adapter = _NoNetwork() if self._offline else HTTPAdapter(max_retries=2)
            response = self._get(url, adapter, (), stream=True, headers={"Accept-Encoding": "identity"})
            assert response is not None
            with response:
                # Some servers call a .tar.gz an encoding of a .tar, though its hash is that of the compressed file.
                response.raw.headers.pop("Content-Encoding", None)
                yield from response.iter_content(_CHUNK)

    def _get(self, url: str, adapter: HTTPAdapter, absent: tuple[int, ...], **more: Any) -> requests.Response | None:
        """Ask the first mirror that answers."""
        *first, last = addresses(url, self.config.mirrors)

        def fetch(address: str) -> requests.Response | None:
            session = self._session(adapter)
            response = session.get(address, **self._options(address), **more)
            if response.status_code in _REFUSALS and response.status_code not in absent:
                for login in stored_logins(address, (login_for(address, self.logins) or ("",))[0]):
                    self.logins[address] = login
                    response.close()
                    response = session.get(address, **self._options(address), **more)
                    if response.status_code not in _REFUSALS:
                        break
            if not response.ok:
                response.close()
            if response.status_code in absent:
                return None
            response.raise_for_status()
            return response

        for address in first:
            with suppress(requests.RequestException):
                return fetch(address)
        return fetch(last)

    def _ask_size(self, address: str) -> int:
        options: dict[str, Any] = {**self._options(address), "timeout": _SIZE_TIMEOUT}
        session, headers = (
            self._session(HTTPAdapter(max_retries=1, pool_maxsize=_CONNECTIONS)),
            {"Accept-Encoding": "identity"},
        )
        with suppress(requests.RequestException, ValueError):
            # Some stores sign a link for GET alone. Its body is not read.
            for method in ("HEAD", "GET"):
                with session.request(method, address, headers=headers, stream=method == "GET", **options) as answer:
                    if answer.ok and (size := int(answer.headers.get("Content-Length", 0))):
                        return size
        return 0

    def _remote_metadata(self, url: str, has_file: bool) -> bytes | None:
        if has_file and (response := self.page(f"{url}.metadata", absent=(403, 404))):
            return response.content
        if self._offline:
            raise NotCached
        address = self.address(url)
        # PyPI's own servers refuse a range that counts from the end.
        options = {"support_suffix_range": False, "allow_redirects": True, **self._options(address)}
        try:
            with RemoteZip(address, session=self._session(HTTPAdapter(max_retries=2)), **options) as archive:
                return _metadata_in(archive)
        except RangeNotSupported:
            return None

    def _session(self, adapter: HTTPAdapter) -> requests.Session:
        """Return a session that shares its connections with the others, since a new one costs more than a request."""
        session, pips = requests.Session(), self._pip["proxy"]
        adapter.poolmanager, adapter.proxy_manager = self._connections.poolmanager, self._connections.proxy_manager
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        proxies = {"http": self.config.proxy_http or pips, "https": self.config.proxy_https or pips}
        session.proxies = {scheme: str(url) for scheme, url in proxies.items() if url}
        return session

    def _options(self, address: str) -> dict[str, Any]:
        parts, pip = urlsplit(address), self._pip
        unchecked = self.config.tls_no_verify or not {parts.hostname, parts.netloc}.isdisjoint(pip["trusted_hosts"])
        login = login_for(address, dict(self.logins))
        return {
            "timeout": _TIMEOUT,
            "verify": not unchecked and (pip["cert"] or os.environ.get("SSL_CERT_FILE") or True),
            "cert": pip["client_cert"],
            "auth": _signer(*login) if login else None,
        }

    def _show_mirror(self, url: str) -> None:
        if source := mirrored_part(url, self.config.mirrors):
            show_sources([source], self.config, self._project)


def hash_mismatch(what: str, wanted: Iterable[str], actual: Iterable[str]) -> CheckFailed:
    return CheckFailed(
        f"{redact(what)} does not have the hash that was stated for it",
        cause="hash-mismatch",
        evidence=f"stated: {', '.join(sorted(wanted)[:3])}\nfound: {', '.join(sorted(actual)[:3])}",
        fix="find out why the file differs, before you change the hash",
    )


def _metadata_in(archive: zipfile.ZipFile) -> bytes | None:
    names = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
    return archive.read(names[0]) if names else None


def _signer(user: str, password: str) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
    def with_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {password}"
        return request

    return with_token if user == BEARER else HTTPBasicAuth(user.encode(), password.encode())


class NotCached(requests.ConnectionError):
    pass


class _NoNetwork(HTTPAdapter):
    def send(self, *arguments: Any, **options: Any) -> requests.Response:
        raise NotCached


class _CacheOnly(CacheControlAdapter, _NoNetwork):
    pass


class _AlwaysStore(BaseHeuristic):
    """Keeps, for --offline, a page that its server gives no lifetime."""

    def update_headers(self, response: Any) -> dict[str, str]:
        lasts = re.search(r"max-age=[1-9]", response.headers.get("cache-control", "")) and "date" in response.headers
        return {} if lasts else {"cache-control": "max-age=1", "date": formatdate(usegmt=True)}

    def warning(self, response: Any) -> None:
        return None
