"""The index settings of pip, uv and pixi that a lock does not follow."""

import configparser
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
import rattler

from provisioner import toml
from provisioner.folders import project_settings
from provisioner.project.manifest import Manifest
from provisioner.project.manifest_indexes import indexes
from provisioner.project.project import subtable
from provisioner.sources.index import default_index
from provisioner.sources.mirrors import addresses, pixi_config

log = logging.getLogger(__name__)

_VARIABLES = (
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
)
_KEYS = ("index-url", "extra-index-url", "extra-index-urls", "index")


def warn_of_ignored_indexes(manifest: Manifest) -> None:
    """Only the settings' names are shown, since their values may hold passwords."""
    mirrors = pixi_config(manifest.project.root).mirrors
    used = {
        address for index in indexes(manifest) or [default_index()] for address in (index, *addresses(index, mirrors))
    }
    ignored = [name for name, value in _settings(manifest) if str(value).rstrip("/") not in used]
    if ignored:
        _warn(", ".join(dict.fromkeys(ignored)))


@cache
def _warn(names: str) -> None:
    log.warning(
        "the lock ignores %s: pixi takes indexes from the manifest's [pypi-options], and mirrors from its config",
        names,
    )


def _settings(manifest: Manifest) -> Iterator[tuple[str, object]]:
    yield from ((name, os.environ[name]) for name in _VARIABLES if os.environ.get(name))
    root = manifest.project.root
    tables = {str(path): _pip_settings(path) for path in _pip_files()}
    tables |= {str(path): _toml(path) for path in (root / "uv.toml", *_user_files("uv", "uv.toml"))}
    tables["pyproject.toml's [tool.uv]"] = subtable(_toml(root / "pyproject.toml"), "tool", "uv")
    pixi = [*(_toml(path) for path, _ in rattler.Config.config_search_paths("pixi")), project_settings(root)]
    tables["pixi's [pypi-config]"] = {
        key: value for layer in pixi for key, value in subtable(layer, "pypi-config").items()
    }
    for where, table in tables.items():
        yield from ((f"{key} in {where}", table[key]) for key in _KEYS if table.get(key))


def _pip_files() -> list[Path]:
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    named = [Path(path)] if (path := os.environ.get("PIP_CONFIG_FILE")) else []
    legacy = Path.home() / ("pip" if sys.platform == "win32" else ".pip") / name
    return [*named, *_user_files("pip", name), legacy, Path("/etc", name)]


def _user_files(program: str, name: str) -> list[Path]:
    user = platformdirs.user_config_path(program, appauthor=False, roaming=True)
    return [user / name, platformdirs.site_config_path(program, appauthor=False) / name]


def _pip_settings(path: Path) -> dict[str, object]:
    parser = configparser.RawConfigParser()
    with suppress(configparser.Error, ValueError):
        parser.read(path, encoding="utf-8-sig")
    return {key.replace("_", "-"): value for section in parser.sections() for key, value in parser.items(section)}


def _toml(path: Path) -> dict[str, object]:
    with suppress(OSError, ValueError):
        return toml.loads(path.read_text(encoding="utf-8-sig"))
    return {}
