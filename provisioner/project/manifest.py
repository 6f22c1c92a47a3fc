"""Read a manifest: provision's part, and the user's channels, indexes and dependencies."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput
from provisioner.pixi.text import DEFAULT_STACK
from provisioner.project.project import Project, subtable
from provisioner.project.settings import Settings, read_settings
from provisioner.project.stacks import feature_of, table_for
from provisioner.redact import redact, refuse_credentials
from provisioner.resolve.catalog import channel_name
from provisioner.resolve.constraints import Constraint
from provisioner.resolve.specs import Spec, parse_spec
from provisioner.rules.requirement_syntax import parse_requirements
from provisioner.rules.versions import dotted, version
from provisioner.sources.index import Indexes, Source, default_index, local_path, pytorch_index
from provisioner.sources.settings import Role, Setting, combine, gather

_KINDS = ("dependencies", "host-dependencies", "build-dependencies")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    project: Project
    text: str
    data: dict[str, Any]
    settings: Settings | None
    """Those of the project's stack. None until provision has written that stack."""

    @classmethod
    def read(cls, project: Project) -> "Manifest":
        text, data = project.read()
        stored = "provision" in subtable(data, "tool") and project.stack_name in project.stack_names(data)
        settings = read_settings(table_for(subtable(data, "tool", "provision"), project.stack_name)) if stored else None
        manifest = cls(project=project, text=text, data=data, settings=settings)
        for channel in manifest.all_channels:
            refuse_credentials(channel)
        return manifest

    @property
    def stack_names(self) -> list[str]:
        """Those that are stored."""
        return self.project.stack_names(self.data) if "provision" in subtable(self.data, "tool") else []

    @property
    def other_stacks(self) -> list[str]:
        return [name for name in self.stack_names if name != self.project.stack_name]

    @property
    def is_main(self) -> bool:
        """Whether the stack's settings are those that the other stacks share."""
        return self.project.stack_name in (DEFAULT_STACK, *self.stack_names[:1]) or not self.stack_names

    def settings_to_start_from(self) -> Settings:
        """Return the stack's settings, or for a new one those that the stacks share."""
        return self.settings or read_settings(
            table_for(subtable(self.data, "tool", "provision"), self.project.stack_name)
        )

    @property
    def feature_name(self) -> str:
        return feature_of(self.project.stack_name)

    @property
    def pixi(self) -> dict[str, Any]:
        return subtable(self.data, *self.project.pixi_keys)

    @property
    def standard(self) -> dict[str, Any]:
        """The [project] table of a pyproject.toml, whose dependencies pixi locks too."""
        return subtable(self.data, "project") if self.project.pixi_keys else {}

    @property
    def workspace(self) -> dict[str, Any]:
        return subtable(self.pixi, "workspace") or subtable(self.pixi, "project")

    @property
    def feature(self) -> dict[str, Any]:
        return subtable(self.pixi, "feature", self.feature_name)

    @property
    def platforms(self) -> list[str]:
        return [_named(entry, "platform") for entry in _list(self.workspace, "platforms")]

    @property
    def our_channels(self) -> tuple[str, ...]:
        return _channels(self.feature)

    @property
    def user_channels(self) -> tuple[str, ...]:
        tables = (*self.user_features(), self.workspace)
        return tuple(dict.fromkeys(channel for table in tables for channel in _channels(table)))

    @property
    def channels(self) -> list[str]:
        """Those of the stack's environment: provision's, then the user's."""
        return list(dict.fromkeys([*self.our_channels, *self.user_channels]))

    @property
    def all_channels(self) -> tuple[str, ...]:
        """Those of every environment."""
        return tuple(
            dict.fromkeys(channel for table in (self.workspace, *self.all_features()) for channel in _channels(table))
        )

    @property
    def has_pypi(self) -> bool:
        """Whether any environment has a PyPI dependency, counting pyproject.toml's own lists."""
        features = (self.pixi, *self.all_features())
        targets = [subtable(feature, "target", name) for feature in features for name in subtable(feature, "target")]
        project = self.standard
        return any(table.get("pypi-dependencies") for table in (*features, *targets)) or bool(
            project.get("dependencies") or project.get("optional-dependencies") or self.data.get("dependency-groups")
        )

    def all_features(self) -> list[dict[str, Any]]:
        return [subtable(self.pixi, "feature", name) for name in subtable(self.pixi, "feature")]

    def own_feature_names(self) -> list[str]:
        """Name the user's features in the stack's environment. A new stack starts with the default environment's."""
        ours = set(map(feature_of, (DEFAULT_STACK, self.project.stack_name, *self.stack_names)))
        return [
            name for entry in _list(self.environment(), "features") if (name := _named(entry, "feature")) not in ours
        ]

    def environment(self) -> dict[str, Any]:
        environments = subtable(self.pixi, "environments")
        entry = environments.get(self.project.stack_name, environments.get(DEFAULT_STACK, []))
        return entry if isinstance(entry, dict) else {"features": entry}

    def user_features(self) -> list[dict[str, Any]]:
        """Return the features that make up the stack's environment, except provision's."""
        top = [] if self.environment().get("no-default-feature") else [self.pixi]
        return [*(subtable(self.pixi, "feature", name) for name in self.own_feature_names()), *top]

    def user_tables(self, platform: str) -> list[dict[str, Any]]:
        """Return `user_features`, and their targets that apply to a platform."""
        return [table for feature in self.user_features() for table in for_platform(feature, platform)]

    def system(self) -> dict[str, str]:
        """Return the system requirements, as virtual packages: the glibc that a wheel needs, under the user's own."""
        glibc = self.settings.glibc if self.settings else ()
        return ({"__glibc": dotted(glibc)} if glibc else {}) | self.user_system()

    def user_system(self) -> dict[str, str]:
        found = {}
        rich = [entry for entry in _list(self.workspace, "platforms") if isinstance(entry, dict)]
        for table in (*rich, *(subtable(feature, "system-requirements") for feature in self.user_features())):
            for key, value in table.items():
                text = str(value.get("version", "") if isinstance(value, dict) else value)
                if key in ("libc", "glibc", "linux") and version(text):
                    found["__linux" if key == "linux" else "__glibc"] = text
        return found

    def exclude_newer(self) -> datetime | None:
        """Return the time after which pixi takes no package. Where torch has a time of its own, that one."""
        own = subtable(self.pixi, "exclude-newer").get("pytorch")
        own = own or subtable(self.pixi, "pypi-exclude-newer").get("torch")
        text = str(own or self.workspace.get("exclude-newer", "")).strip()
        if not text:
            return None
        ago = (
            re.findall(r"([0-9]{1,6})\s*([A-Za-z]+)\s*", text)
            if re.fullmatch(r"([0-9]{1,6}\s*[A-Za-z]+\s*)+", text)
            else []
        )
        try:
            if ago:
                return datetime.now(timezone.utc) - sum((int(count) * _unit(name) for count, name in ago), timedelta())
            moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        except (ValueError, OverflowError):
            raise BadInput(
                f"in the manifest, exclude-newer cannot be {text!r}", evidence='write it like "2026-03-01" or "14d"'
            ) from None
        # A date includes the whole of its day.
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc) + timedelta(days=":" not in text)

    def specs(self, platform: str) -> list[Spec]:
        """Return the conda dependencies of the stack's environment: provision's, then the user's."""
        return [*self.our_specs(platform), *self.user_specs(platform)]

    def our_specs(self, platform: str) -> list[Spec]:
        return list(self._specs([self.feature], platform, _KINDS))

    def user_specs(self, platform: str) -> list[Spec]:
        """Return the user's conda dependencies in the default environment."""
        return list(self._specs(self.user_features(), platform, _KINDS))

    def user_constraints(self, platforms: tuple[str, ...]) -> list[Constraint]:
        """Return the user's dependencies and constraints, each once where all platforms share it."""
        where: dict[tuple[Spec, bool], list[str]] = {}
        python = self.standard.get("requires-python")
        for platform in platforms:
            specs = [*self.user_specs(platform), *([_spec("python", python)] if python else [])]
            limits = self._specs(self.user_features(), platform, ("constraints",))
            for key in (*((spec, True) for spec in specs), *((spec, False) for spec in limits)):
                where.setdefault(key, []).append(platform)
        return [
            Constraint(
                kind="package",
                label=f'"{spec}" in {self.project.manifest.name}',
                origin="manifest",
                spec=spec,
                installs=installs,
                platform=platform,
            )
            for (spec, installs), some in where.items()
            for platform in ([""] if set(some) == set(platforms) else some)
        ]

    def _specs(self, features: list[dict[str, Any]], platform: str, kinds: tuple[str, ...]) -> Iterator[Spec]:
        shared = {name.lower(): value for name, value in subtable(self.workspace, "dependencies").items()}
        for feature in features:
            entries = {
                name.lower(): value
                for table in for_platform(feature, platform)
                for kind in kinds
                for name, value in subtable(table, kind).items()
            }
            for name, value in entries.items():
                if isinstance(value, dict) and value.get("workspace") and name in shared:
                    inherited = shared[name] if isinstance(shared[name], dict) else {"version": shared[name]}
                    value = inherited | {key: own for key, own in value.items() if key != "workspace"}
                # Packages from a path, a URL or git are pixi's to judge.
                if not isinstance(value, dict) or not {"path", "url", "git", "workspace"} & set(value):
                    yield _spec(name, value)


def for_platform(table: dict[str, Any], platform: str) -> list[dict[str, Any]]:
    """Return a feature's own table and its targets that apply to a platform, the most general first."""
    selectors = ("win",) if platform.startswith("win") else ("unix", "linux")
    return [table, *(subtable(table, "target", name) for name in (*selectors, platform))]


def _spec(name: str, value: Any) -> Spec:
    fields = value if isinstance(value, dict) else {"version": value}
    texts = [fields.get(key, "") for key in ("version", "build", "channel")]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput(f"in the manifest, the version of {name} must be in quotes")
    refuse_credentials(texts[2])
    wanted = parse_spec(f"{name} {''.join(texts[0].split())}").version
    return Spec(name, wanted, texts[1], channel_name(texts[2]))


def _channels(table: dict[str, Any]) -> tuple[str, ...]:
    entries = _list(table, "channels")
    if not all(type(entry.get("priority", 0)) is int for entry in entries if isinstance(entry, dict)):
        raise BadInput("in the manifest, a channel's priority must be a whole number, without quotes")
    ranked = sorted(entries, key=lambda entry: -entry.get("priority", 0) if isinstance(entry, dict) else 0)
    return tuple(channel_name(_named(entry, "channel")) for entry in ranked)


def _unit(name: str) -> timedelta:
    days = {"y": 365.25, "M": 30.44, "mon": 30.44, "w": 7, "d": 1, "h": 1 / 24, "m": 1 / 1440, "s": 1 / 86400}
    for start, length in days.items():
        if name.startswith(start):
            return timedelta(days=length)
    raise ValueError(name)


def _list(table: dict[str, Any], key: str) -> list[Any]:
    value = table.get(key, [])
    if not isinstance(value, list):
        raise BadInput(f"in the manifest, {key} must be a list")
    return value


def _named(entry: Any, key: str) -> str:
    """Return the name in a list entry, which is a string or a table."""
    name = entry.get(key) if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        raise BadInput(f"in the manifest, {entry!r} is not a {key}")
    return name


def declared_indexes(manifest: Manifest) -> Indexes:
    """Read the indexes that the user wrote for the default environment."""
    root, name, features = manifest.project.root, manifest.project.manifest.name, manifest.user_features()
    indexes = read_options([subtable(table, "pypi-options") for table in (*features, manifest.workspace)], root, name)
    own = [
        Setting("explicit", url, name, root, packages=(canonicalize_name(package),))
        for package, _, entry in _pypi_entries(manifest, features)
        for url in _urls([entry["index"]] if "index" in entry else [])
    ]
    return combine(indexes, gather(own))


def recorded_indexes(manifest: Manifest, without: Collection[Source] = ()) -> Indexes:
    """Read the indexes that the last change wrote into [feature.provision]."""
    place = f"[feature.{manifest.feature_name}.pypi-options] of {manifest.project.manifest.name}"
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
    entries = _pypi_entries(manifest, manifest.user_features(), [platform])
    standard = manifest.standard.get("dependencies")
    listed = parse_requirements(standard if isinstance(standard, list) else [])
    return [*(wanted for name, _, entry in entries for wanted in as_requirements({name: entry})), *listed]


def as_requirements(entries: Mapping[str, Any]) -> list[Requirement]:
    """Convert pixi's PyPI dependencies. One from a path, a URL or git gets a URL that says only that."""
    texts = []
    for name, value in entries.items():
        entry = value if isinstance(value, dict) else {"version": value}
        extras = ",".join(map(str, entry["extras"])) if isinstance(entry.get("extras"), list) else ""
        limits = " @ file:" if {"path", "url", "git"} & set(entry) else str(entry.get("version", "*"))
        texts.append(f"{name}[{extras}]{'' if limits == '*' else limits}")
    return parse_requirements(texts)


def names_in_other_environments(manifest: Manifest) -> set[str]:
    """Return the index's packages that are asked for by environments without [feature.provision]."""
    features = []
    for name, value in subtable(manifest.pixi, "environments").items():
        environment = value if isinstance(value, dict) else {"features": value}
        listed = environment.get("features", [])
        is_stack = isinstance(listed, list) and any(feature_of(each) in listed for each in manifest.stack_names)
        if name not in (DEFAULT_STACK, manifest.project.stack_name) and isinstance(listed, list) and not is_stack:
            features += [subtable(manifest.pixi, "feature", str(feature)) for feature in listed]
            features += [] if environment.get("no-default-feature") else [manifest.pixi]
    entries = _pypi_entries(manifest, [table for table in features if "pypi-options" not in table])
    return {canonicalize_name(name) for name, _, entry in entries if not {"path", "url", "git", "index"} & set(entry)}


def names_pytorch_index(manifest: Manifest) -> bool:
    """Return whether the project already takes a package from PyTorch's index, which is consent to read it."""
    named = [
        entry["index"]
        for _, _, entry in _pypi_entries(manifest, [manifest.feature, *manifest.user_features()])
        if "index" in entry
    ]
    sources = (*declared_indexes(manifest).sources, *recorded_indexes(manifest).sources)
    return any(
        f"{url}/".startswith(f"{pytorch_index()}/") for url in (*_urls(named), *(source.url for source in sources))
    )


def torch_limits(manifest: Manifest, platforms: Sequence[str]) -> Iterator[Constraint]:
    """Yield the user's PyPI limits on torch. They hold for conda's pytorch too, which meets that dependency."""
    for name, platform, entry in _pypi_entries(manifest, manifest.user_features(), platforms):
        text = re.sub(r"\+[\w.]+|\s", "", str(entry.get("version", "*")))
        if name == "torch" and text != "*":
            label = f'"torch {text}" in {manifest.project.manifest.name}'
            spec = parse_spec(f"pytorch {text}")
            yield Constraint(
                kind="package", label=label, origin="manifest", spec=spec, installs=False, platform=platform
            )


def _pypi_entries(
    manifest: Manifest, features: list[dict[str, Any]], platforms: Sequence[str] = ()
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Return each PyPI dependency's name, platform and table."""
    for feature in features:
        for platform in platforms or manifest.platforms:
            for table in for_platform(feature, platform):
                for name, entry in subtable(table, "pypi-dependencies").items():
                    yield name.lower(), platform, entry if isinstance(entry, dict) else {"version": entry}


def _urls(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise BadInput(
            "in the manifest, an index must be a URL in quotes, and extra-index-urls a list of them",
            evidence='find-links is a list of { url = "..." } or { path = "..." }',
        )
    return values
