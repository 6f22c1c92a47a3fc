"""What a manifest says: ours, and the parts of the user's that bear on the stack."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from provisioner.errors import BadInput
from provisioner.pixi.text import ENVIRONMENT
from provisioner.project.project import Project, subtable
from provisioner.project.settings import Settings, read_settings
from provisioner.redact import refuse_credentials
from provisioner.resolve.catalog import channel_name
from provisioner.resolve.constraints import Constraint
from provisioner.resolve.specs import Spec, parse_spec
from provisioner.rules.versions import version

FEATURE = "provision"
_KINDS = ("dependencies", "host-dependencies", "build-dependencies")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    project: Project
    text: str
    data: dict[str, Any]
    settings: Settings | None
    """None until provision has written to it."""

    @classmethod
    def read(cls, project: Project) -> "Manifest":
        text, data = project.read()
        stored = "provision" in subtable(data, "tool")
        settings = read_settings(subtable(data, "tool", "provision")) if stored else None
        manifest = cls(project=project, text=text, data=data, settings=settings)
        for channel in manifest.all_channels:
            refuse_credentials(channel)
        return manifest

    @property
    def pixi(self) -> dict[str, Any]:
        return dict(self.project.pixi_table(self.data))

    @property
    def workspace(self) -> dict[str, Any]:
        return subtable(self.pixi, "workspace") or subtable(self.pixi, "project")

    @property
    def feature(self) -> dict[str, Any]:
        return subtable(self.pixi, "feature", FEATURE)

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
    def all_channels(self) -> tuple[str, ...]:
        """Those of every environment."""
        return tuple(
            dict.fromkeys(channel for table in (self.workspace, *self._features()) for channel in _channels(table))
        )

    @property
    def has_pypi(self) -> bool:
        """Whether any environment has a PyPI dependency. pixi reads pyproject.toml's own lists as such."""
        features = (self.pixi, *self._features())
        targets = [subtable(feature, "target", name) for feature in features for name in subtable(feature, "target")]
        project = subtable(self.data, "project") if self.pixi != self.data else {}
        return any(table.get("pypi-dependencies") for table in (*features, *targets)) or bool(
            project.get("dependencies") or project.get("optional-dependencies") or self.data.get("dependency-groups")
        )

    def _features(self) -> list[dict[str, Any]]:
        return [subtable(self.pixi, "feature", name) for name in subtable(self.pixi, "feature")]

    def default_environment(self) -> dict[str, Any]:
        default = subtable(self.pixi, "environments").get(ENVIRONMENT, [])
        return default if isinstance(default, dict) else {"features": default}

    def user_features(self) -> list[dict[str, Any]]:
        """The tables that make the default environment, but for ours."""
        environment = self.default_environment()
        names = [_named(entry, "feature") for entry in _list(environment, "features") if entry != FEATURE]
        top = [] if environment.get("no-default-feature") else [self.pixi]
        return [*(subtable(self.pixi, "feature", name) for name in names), *top]

    def system(self) -> dict[str, str]:
        """The user's system requirements, as virtual packages."""
        found = {}
        rich = [entry for entry in _list(self.workspace, "platforms") if isinstance(entry, dict)]
        for table in (*rich, *(subtable(feature, "system-requirements") for feature in self.user_features())):
            for key, value in table.items():
                text = str(value.get("version", "") if isinstance(value, dict) else value)
                if key in ("libc", "glibc", "linux") and version(text):
                    found["__linux" if key == "linux" else "__glibc"] = text
        return found

    def exclude_newer(self) -> datetime | None:
        """The time after which pixi takes no package. Where torch has a time of its own, that one."""
        own = subtable(self.pixi, "exclude-newer").get("pytorch") or subtable(self.pixi, "pypi-exclude-newer").get(
            "torch"
        )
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

    def our_specs(self, platform: str) -> list[Spec]:
        return list(self._specs([self.feature], platform, _KINDS))

    def user_specs(self, platform: str) -> list[Spec]:
        """The user's conda dependencies in the default environment."""
        return list(self._specs(self.user_features(), platform, _KINDS))

    def user_wants(self, platforms: tuple[str, ...]) -> list[Constraint]:
        """The user's dependencies and constraints, each once where all platforms share it."""
        where: dict[tuple[Spec, bool], list[str]] = {}
        python = subtable(self.data, "project").get("requires-python") if self.pixi != self.data else None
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
    """A feature's own table and its targets that apply to a platform, the most general first."""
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
    """A list entry that is a name, or a table that holds one."""
    name = entry.get(key) if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        raise BadInput(f"in the manifest, {entry!r} is not a {key}")
    return name
