"""The Python indexes that a manifest names, and its own PyPI dependency on torch."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from provisioner.errors import BadInput
from provisioner.project.manifest import Manifest, for_platform
from provisioner.project.project import subtable
from provisioner.resolve.specs import parse_spec
from provisioner.resolve.wants import Want
from provisioner.sources.index import default_index, pytorch_index


def indexes(manifest: Manifest) -> tuple[str, ...]:
    """In the order that pixi searches them, so with the main one last. Empty where the manifest names none."""
    options = [subtable(table, "pypi-options") for table in (*_features(manifest), manifest.workspace)]
    own = [
        entry["index"]
        for name, _, entry in _entries(manifest, manifest.user_features())
        if name == "torch" and "index" in entry
    ]
    extra = _urls(own) + [url for table in options for url in _urls(table.get("extra-index-urls", []))]
    main = [url for table in options if "index-url" in table for url in _urls([table["index-url"]])]
    return tuple(dict.fromkeys([*extra, *(main[:1] or [default_index()])])) if extra or main else ()


def names_pytorch_index(manifest: Manifest) -> bool:
    """Whether the project already takes a package from PyTorch's index, which is consent to read it."""
    named = [entry["index"] for _, _, entry in _entries(manifest, _features(manifest)) if "index" in entry]
    return any(f"{url}/".startswith(f"{pytorch_index()}/") for url in (*_urls(named), *indexes(manifest)))


def torch_limits(manifest: Manifest, platforms: Sequence[str]) -> Iterator[Want]:
    """The user's version of torch holds for either source, since conda's pytorch meets a PyPI dependency on it."""
    for name, platform, entry in _entries(manifest, manifest.user_features(), platforms):
        text = re.sub(r"\+[\w.]+|\s", "", str(entry.get("version", "*")))
        if name == "torch" and text != "*":
            label = f'"torch {text}" in {manifest.project.manifest.name}'
            spec = parse_spec(f"pytorch {text}")
            yield Want(kind="package", label=label, origin="manifest", spec=spec, installs=False, platform=platform)


def _entries(
    manifest: Manifest, features: list[dict[str, Any]], platforms: Sequence[str] = ()
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each PyPI dependency's name, platform and table."""
    for feature in features:
        for platform in platforms or manifest.platforms:
            for table in for_platform(feature, platform):
                for name, entry in subtable(table, "pypi-dependencies").items():
                    yield name.lower(), platform, entry if isinstance(entry, dict) else {"version": entry}


def _features(manifest: Manifest) -> list[dict[str, Any]]:
    return [manifest.feature, *manifest.user_features()]


def _urls(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise BadInput("in the manifest, an index must be a URL in quotes, and extra-index-urls a list of them")
    return [value.rstrip("/") for value in values]
