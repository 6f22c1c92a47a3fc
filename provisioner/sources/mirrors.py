"""pixi's mirrors: shown before they are used, and kept out of the lock."""

import logging
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import urljoin

import rattler
from rattler.exceptions import ConfigError

from provisioner.errors import BadInput
from provisioner.folders import project_settings

log = logging.getLogger(__name__)


def show_sources(
    urls: Iterable[str], config: rattler.Config, project: Path | None, *, usual: Iterable[str] = ()
) -> None:
    """Name, once in a run, each mirror that will answer for these URLs, and each that is not conda-forge or usual."""
    quiet = tuple(map(_as_folder, (str(rattler.Channel("conda-forge").base_url), *usual)))
    own, mirrors = project_settings(project), config.mirrors
    own_mirrors = set(map(_as_folder, own.get("mirrors", ())))
    folders = set(map(_as_folder, urls))
    # A mirror may stand for only a part of a channel, or for the host of an index's files.
    folders |= {key for key in map(_as_folder, mirrors) if key.startswith(tuple(folders))}
    folders |= own_mirrors - {_as_folder(mirrored_part(url, mirrors)) for url in folders}
    for url in sorted(folders):
        if source := mirrored_part(url, mirrors):
            whose = "this project's .pixi/config.toml" if _as_folder(source) in own_mirrors else "pixi's configuration"
            _show(f"using the mirror {', '.join(mirrors[source])} for {url}, as set in {whose}")
        elif not url.startswith(quiet):
            _show(f"using packages from {url}")
    if proxies := [value for value in own.get("proxy-config", {}).values() if isinstance(value, str)]:
        _show(f"using the proxy {', '.join(dict.fromkeys(proxies))}, as set in this project's .pixi/config.toml")
    if own.get("tls-no-verify"):
        _show("this project's .pixi/config.toml turns off the checking of TLS certificates", logging.WARNING)


def mirrored_part(url: str, mirrors: Mapping[str, Sequence[str]]) -> str:
    """Return the entry of pixi's `mirrors` that applies to a URL, or ""."""
    return max((source for source in mirrors if _as_folder(url).startswith(_as_folder(source))), key=len, default="")


def addresses(url: str, mirrors: Mapping[str, Sequence[str]]) -> list[str]:
    """Return where to ask for a URL."""
    source = mirrored_part(url, mirrors)
    return [mirror.rstrip("/") + url[len(source.rstrip("/")) :] for mirror in mirrors.get(source, ())] or [url]


def without_mirrors(lock_text: str, mirrors: Mapping[str, Sequence[str]], indexes: Iterable[str] = ()) -> str:
    """Return a lock with each mirror's address replaced by the one that it stands for.

    pixi writes a mirror's address where that mirror's index links to its files by relative paths. `indexes` are
    the manifest's own, which may share a server with a mirror.
    """
    pairs = [
        (_as_folder(source), _as_folder(_without_user(mirror))) for source in mirrors for mirror in mirrors[source]
    ]
    pairs += [(_as_folder(index), _as_folder(index)) for index in indexes]

    def restored(match: re.Match[str]) -> str:
        url = _without_user(match[2])
        related = [pair for pair in pairs if pair[1].split("/")[:3] == url.split("/")[:3]]
        if not related or mirrored_part(url, mirrors):
            return match[0]
        source, mirror = min(related, key=lambda pair: (posixpath.relpath(url, pair[1]).count("../"), -len(pair[1])))
        return match[1] + urljoin(source, posixpath.relpath(url, mirror))

    return re.sub(r"(- pypi: )(https?://\S+)", restored, lock_text)


def _without_user(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url)


def _as_folder(url: str) -> str:
    return url.rstrip("/") + "/"


@cache
def _show(message: str, level: int = logging.INFO) -> None:
    log.log(level, "%s", message)


def pixi_config(project: Path | None) -> rattler.Config:
    try:
        config = rattler.Config.load_from_default_locations("pixi")
        if project and (own := project / ".pixi" / "config.toml").is_file():
            return config.merge(rattler.Config.load_from_files([own]))
    except ConfigError as error:
        raise BadInput("pixi's configuration cannot be read", evidence=str(error)) from None
    return config
