"""The user's own dependencies in a manifest: reading, adding and removing them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import tomlkit
from packaging.utils import canonicalize_name

from provisioner import toml
from provisioner.project.manifest import FEATURE, Manifest, for_platform
from provisioner.project.project import subtable
from provisioner.project.settings import Settings, inline_text
from provisioner.resolve.specs import parse_spec

Kind = Literal["conda", "pypi"]
TABLES: dict[Kind, str] = {"conda": "dependencies", "pypi": "pypi-dependencies"}


def user_names(manifest: Manifest, settings: Settings, platform: str) -> frozenset[str]:
    """The packages that the manifest asks for itself, in conda's spelling and in PyPI's."""
    tables = [table for feature in manifest.user_features() for table in for_platform(feature, platform)]
    names = [name for table in tables for key in TABLES.values() for name in subtable(table, key)]
    names += [parse_spec(package).name for package in settings.request.packages]
    names += map(_name_in, _standard(manifest, manifest.data))
    return frozenset({*(name.lower() for name in names), *map(canonicalize_name, names)})


def with_dependency(manifest: Manifest, kind: Kind, name: str, value: str | Mapping[str, Any]) -> Manifest:
    """It replaces any other of that name at the top, of either kind."""
    document = tomlkit.parse(manifest.text)
    pixi = _pixi(manifest, document)
    for other, key in TABLES.items():
        for spelled in _spellings(pixi.get(key, {}), name):
            if (other, spelled) != (kind, name):
                del pixi[key][spelled]
    _drop_standard(manifest, document, name)
    item = tomlkit.value(inline_text(value if isinstance(value, str) else dict(value)))
    if TABLES[kind] in pixi:
        pixi[TABLES[kind]][name] = item
        return _with_text(manifest, tomlkit.dumps(document))
    header = TABLES[kind] if manifest.project.manifest.name == "pixi.toml" else f"tool.pixi.{TABLES[kind]}"
    return _with_text(manifest, f"{tomlkit.dumps(document).rstrip()}\n\n[{header}]\n{tomlkit.dumps({name: item})}")


def without_dependency(manifest: Manifest, kinds: tuple[Kind, ...], name: str) -> Manifest | None:
    """None where the default environment has no such dependency of the user's."""
    document = tomlkit.parse(manifest.text)
    found = "pypi" in kinds and _drop_standard(manifest, document, name)
    for table in _user_tables(manifest, _pixi(manifest, document)):
        for key in (TABLES[kind] for kind in kinds):
            for spelled in _spellings(table.get(key, {}), name):
                del table[key][spelled]
                found = True
    return _with_text(manifest, tomlkit.dumps(document)) if found else None


def _user_tables(manifest: Manifest, pixi: Any) -> Iterator[Any]:
    names = [name for name in manifest.default_environment().get("features", ()) if name != FEATURE]
    for feature in (pixi, *(pixi.get("feature", {}).get(name, {}) for name in names)):
        yield feature
        yield from feature.get("target", {}).values()


def _standard(manifest: Manifest, data: Any) -> Any:
    """[project] dependencies, which pixi locks too where pyproject.toml is the manifest."""
    return [] if manifest.project.manifest.name == "pixi.toml" else data.get("project", {}).get("dependencies", [])


def _drop_standard(manifest: Manifest, document: Any, name: str) -> bool:
    listed = _standard(manifest, document)
    matching = [at for at, text in enumerate(listed) if canonicalize_name(_name_in(text)) == canonicalize_name(name)]
    for at in reversed(matching):
        del listed[at]
    return bool(matching)


def _name_in(requirement: object) -> str:
    return re.split(r"[^\w.-]", str(requirement).strip())[0]


def _spellings(table: Mapping[str, Any], name: str) -> list[str]:
    return [key for key in table if canonicalize_name(key) == canonicalize_name(name)]


def _pixi(manifest: Manifest, document: Any) -> Any:
    return document if manifest.project.manifest.name == "pixi.toml" else document["tool"]["pixi"]


def _with_text(manifest: Manifest, text: str) -> Manifest:
    return replace(manifest, text=text, data=toml.loads(text))
