"""List the places that pixi may contact to lock a manifest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from provisioner import toml
from provisioner.resolve.catalog import channel_url
from provisioner.sources.logins import Login, login_for, stored_logins
from provisioner.sources.mirrors import pixi_config, show_sources
from provisioner.sources.settings import user_indexes

_CHANNELS = ("channels", "channel")
_ADDRESSES = ("index-url", "extra-index-urls", "index", "url", "git")
_NEVER_CONTACTED = ("tool", "tasks", "activation")


def show_manifest_sources(manifest: Path) -> None:
    """Name the channels and indexes of every environment, since pixi locks them all."""
    show_sources(_sources(_pixi_table(manifest), ""), pixi_config(manifest.parent), manifest.parent)


def manifest_addresses(manifest: Path) -> list[str]:
    """Return the URLs of a manifest's indexes and files."""
    return list(_sources(_pixi_table(manifest), "", channels=False))


def manifest_logins(manifest: Path) -> dict[str, Login]:
    """Return the logins for those URLs that pixi would not find: pip's, uv's and the requirement files'."""
    root, urls = manifest.parent, [url for url in manifest_addresses(manifest) if url.startswith("http")]
    if not urls:
        return {}
    from provisioner.scan.requirements import indexes_in_files, read_requirements
    from provisioner.scan.tree import Tree

    files = indexes_in_files(root, read_requirements(Tree(root), ()).places)
    known = {**files.logins, **user_indexes(project=root).logins}
    logins = {url.partition("#")[0]: login for url in urls if (login := login_for(url, known))}
    # pip takes a user with no password to mean the keyring.
    return {url: login if login[1] else next(stored_logins(url, login[0]), login) for url, login in logins.items()}


def _pixi_table(manifest: Path) -> Any:
    try:
        data = toml.loads(manifest.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return {}  # pixi says what is wrong with it.
    return data if manifest.name == "pixi.toml" else data.get("tool", {}).get("pixi", {})


def _sources(value: Any, key: str, *, channels: bool = True) -> Iterator[str]:
    if isinstance(value, dict):
        for name in value.keys() - _NEVER_CONTACTED:
            yield from _sources(value[name], name, channels=channels)
    elif isinstance(value, list):
        for item in value:
            yield from _sources(item, key, channels=channels)
    elif isinstance(value, str) and key in _ADDRESSES and "://" in value:
        yield value
    elif isinstance(value, str) and channels and key in _CHANNELS and value[:1].isalpha():
        yield channel_url(value)
