"""The Python indexes that a manifest names, and its own PyPI dependency on torch."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput
from provisioner.pixi.text import ENVIRONMENT
from provisioner.project.manifest import FEATURE, Manifest, for_platform
from provisioner.project.project import subtable
from provisioner.redact import redact
from provisioner.resolve.constraints import Constraint
from provisioner.resolve.specs import parse_spec
from provisioner.sources.index import Indexes, Source, default_index, local_path, pytorch_index
from provisioner.sources.settings import Role, Setting, combine, gather


def declared_indexes(manifest: Manifest) -> Indexes:
    """Read the indexes that the user wrote for the default environment."""
    root, name, features = manifest.project.root, manifest.project.manifest.name, manifest.user_features()
    indexes = read_options([subtable(table, "pypi-options") for table in (*features, manifest.workspace)], root, name)
    own = [
        Setting("explicit", url, name, root, packages=(canonicalize_name(package),))
        for package, _, entry in _entries(manifest, features)
        for url in _urls([entry["index"]] if "index" in entry else [])
    ]
    return combine(indexes, gather(own))


def recorded_indexes(manifest: Manifest, without: Collection[Source] = ()) -> Indexes:
    """Read the indexes that the last change wrote into [feature.provision]."""
    place = f"[feature.provision.pypi-options] of {manifest.project.manifest.name}"
    found = read_options([subtable(manifest.feature, "pypi-options")], manifest.project.root, place)
    # The default index is written only where pixi would otherwise take find-links to rule it out.
    gone = (*without, Source(default_index()))
    extra, main = (tuple(source for source in some if source not in gone) for some in (found.extra, found.main))
    return Indexes(extra=extra, main=main)


def read_options(tables: Sequence[Mapping[str, Any]], root: Path, place: str) -> Indexes:
    """Read [pypi-options] tables, given in the order that pixi searches them."""
    settings = []
    for table in tables:
        links = table.get("find-links", [])
        if isinstance(links, list):
            links = [link.get("url", link.get("path")) if isinstance(link, dict) else None for link in links]
        listed: dict[Role, Any] = {
            "find-links": links,
            "extra-index": table.get("extra-index-urls", []),
            "index": [table["index-url"]] if "index-url" in table else [],
        }
        settings += [Setting(role, url, place, root) for role, urls in listed.items() for url in _urls(urls)]
    return gather(settings)


def write_options(order: Sequence[Source], links: Sequence[Source], declared: Indexes, root: Path) -> dict[str, Any]:
    """Return the [pypi-options] that, ahead of the user's own, make pixi search these indexes in this order."""
    urls = list(dict.fromkeys(source.url for source in order))
    links = [source for source in dict.fromkeys(links) if source not in declared.extra]
    main = [source.url for source in declared.main] or urls[-1:]
    following = [*(source.url for source in declared.extra if source.url in urls), *main]
    count = next((n for n in range(len(urls)) if [*dict.fromkeys([*urls[:n], *following])] == urls), len(urls))
    # With find-links and no index-url, pixi asks no index.
    names_main = main and not declared.main and (links or main != [default_index()])
    options = {
        "index-url": main[0] if names_main else "",
        "extra-index-urls": urls[:count],
        "find-links": [location_of(source.url, root) for source in links],
    }
    for url in (*urls[:count], *(main if names_main else ()), *(source.url for source in links)):
        if redact(url) != url:
            raise BadInput(
                f"an index's URL holds a credential: {redact(url)}",
                cause="credential-in-url",
                evidence="it would be written to the manifest and the lock, which are committed",
                fix="give it as the URL's user and password, or in your .netrc",
            )
    return {key: value for key, value in options.items() if value}


def location_of(url: str, root: Path) -> dict[str, str]:
    """Return a file or a folder as a manifest names it: by a relative path where it is in the project."""
    if not url.startswith("file:"):
        return {"url": url}
    path = local_path(url)
    return {"path": (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()}


def declared_requirements(manifest: Manifest, platform: str) -> list[Requirement]:
    """Return the user's PyPI dependencies in the default environment."""
    entries = _entries(manifest, manifest.user_features(), [platform])
    standard = subtable(manifest.data, "project").get("dependencies") if manifest.pixi != manifest.data else None
    listed = _parsed(standard if isinstance(standard, list) else [])
    return [*(wanted for name, _, entry in entries for wanted in as_requirements({name: entry})), *listed]


def as_requirements(entries: Mapping[str, Any]) -> list[Requirement]:
    """Convert pixi's PyPI dependencies. One from a path, a URL or git gets a URL that says only that."""
    texts = []
    for name, value in entries.items():
        entry = value if isinstance(value, dict) else {"version": value}
        extras = ",".join(map(str, entry["extras"])) if isinstance(entry.get("extras"), list) else ""
        limits = " @ file:" if {"path", "url", "git"} & set(entry) else str(entry.get("version", "*"))
        texts.append(f"{name}[{extras}]{'' if limits == '*' else limits}")
    return list(_parsed(texts))


def names_in_other_environments(manifest: Manifest) -> set[str]:
    """Return the index's packages that are asked for by environments without [feature.provision]."""
    features = []
    for name, value in subtable(manifest.pixi, "environments").items():
        environment = value if isinstance(value, dict) else {"features": value}
        listed = environment.get("features", [])
        if name != ENVIRONMENT and isinstance(listed, list) and FEATURE not in listed:
            features += [subtable(manifest.pixi, "feature", str(feature)) for feature in listed]
            features += [] if environment.get("no-default-feature") else [manifest.pixi]
    entries = _entries(manifest, [table for table in features if "pypi-options" not in table])
    return {canonicalize_name(name) for name, _, entry in entries if not {"path", "url", "git", "index"} & set(entry)}


def names_pytorch_index(manifest: Manifest) -> bool:
    """Whether the project already takes a package from PyTorch's index, which is consent to read it."""
    named = [entry["index"] for _, _, entry in _entries(manifest, _features(manifest)) if "index" in entry]
    sources = (*declared_indexes(manifest).sources, *recorded_indexes(manifest).sources)
    return any(
        f"{url}/".startswith(f"{pytorch_index()}/") for url in (*_urls(named), *(source.url for source in sources))
    )


def torch_limits(manifest: Manifest, platforms: Sequence[str]) -> Iterator[Constraint]:
    """The user's version of torch holds for either source, since conda's pytorch meets a PyPI dependency on it."""
    for name, platform, entry in _entries(manifest, manifest.user_features(), platforms):
        text = re.sub(r"\+[\w.]+|\s", "", str(entry.get("version", "*")))
        if name == "torch" and text != "*":
            label = f'"torch {text}" in {manifest.project.manifest.name}'
            spec = parse_spec(f"pytorch {text}")
            yield Constraint(
                kind="package", label=label, origin="manifest", spec=spec, installs=False, platform=platform
            )


def _entries(
    manifest: Manifest, features: list[dict[str, Any]], platforms: Sequence[str] = ()
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each PyPI dependency's name, platform and table."""
    for feature in features:
        for platform in platforms or manifest.platforms:
            for table in for_platform(feature, platform):
                for name, entry in subtable(table, "pypi-dependencies").items():
                    yield name.lower(), platform, entry if isinstance(entry, dict) else {"version": entry}


def _parsed(texts: Iterable[object]) -> Iterator[Requirement]:
    """Leave out what is not a requirement, which pixi reports."""
    for text in texts:
        with suppress(InvalidRequirement):
            yield Requirement(str(text))


def _features(manifest: Manifest) -> list[dict[str, Any]]:
    return [manifest.feature, *manifest.user_features()]


def _urls(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise BadInput(
            "in the manifest, an index must be a URL in quotes, and extra-index-urls a list of them",
            evidence='find-links is a list of { url = "..." } or { path = "..." }',
        )
    return values
