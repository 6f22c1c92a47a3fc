"""The places that pixi may contact to lock a manifest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from provisioner import toml
from provisioner.resolve.catalog import channel_url
from provisioner.sources.mirrors import pixi_config, show_sources

_CHANNELS = ("channels", "channel")
_ADDRESSES = ("index-url", "extra-index-urls", "index", "url", "git")
_NEVER_CONTACTED = ("tool", "tasks", "activation")


def show_manifest_sources(manifest: Path) -> None:
    """pixi locks every environment, so it also reads channels and indexes that the stack does not use."""
    data = toml.loads(manifest.read_text(encoding="utf-8-sig"))
    table = data if manifest.name == "pixi.toml" else data.get("tool", {}).get("pixi", {})
    show_sources(_sources(table, ""), pixi_config(manifest.parent), manifest.parent)


def _sources(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name in value.keys() - _NEVER_CONTACTED:
            yield from _sources(value[name], name)
    elif isinstance(value, list):
        for item in value:
            yield from _sources(item, key)
    elif isinstance(value, str) and key in _ADDRESSES and "://" in value:
        yield value
    elif isinstance(value, str) and key in _CHANNELS and value[:1].isalpha():
        yield channel_url(value)
