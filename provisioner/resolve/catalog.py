"""Read and solve conda channels through py-rattler, with pixi's configuration."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast
from urllib.parse import urlsplit

import rattler
from rattler.exceptions import GatewayError, InvalidChannelError, SolverError

from provisioner.errors import BadInput, Unreachable, cache_failure
from provisioner.folders import pixi_cache
from provisioner.redact import redact
from provisioner.resolve.specs import Spec, match_spec
from provisioner.rules.packages import Package
from provisioner.rules.versions import Version, dotted
from provisioner.sources.index import Index, Indexes, Source
from provisioner.sources.mirrors import pixi_config, show_sources
from provisioner.sources.settings import user_indexes

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

CONDA_FORGE = "conda-forge"
_METADATA_TIMEOUT = 300
# What pixi assumes of a machine, unless the manifest says otherwise.
_LINUX = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}
_WINDOWS = {"__win": "10.0"}
_DISK_ERROR = re.compile(
    r"(?i)permission denied|access is denied|read-only file|no space left|not enough space|file too large|"
    r"quota exceeded|not a directory|file exists|failed to create directory"
)
_T = TypeVar("_T")


class NoSuchChannel(Unreachable):
    pass


@dataclass(frozen=True)
class Solved:
    packages: Mapping[str, Package]


@dataclass(frozen=True)
class Unsolvable:
    account: str
    """The solver's own."""


class Catalog(Protocol):
    @property
    def index(self) -> Index:
        """Python indexes, through the same mirrors."""

    def packages(self, channel: str, platform: str, name: str) -> list[Package]:
        """Return every build of a package on one channel."""

    def solve(
        self, channels: Sequence[str], platform: str, specs: Sequence[Spec], limits: Sequence[Spec], cuda: Version
    ) -> Solved | Unsolvable:
        """Return the packages that pixi would choose. `limits` restrict packages without asking for them."""


class ChannelCatalog:
    def __init__(
        self,
        project: Path | None = None,
        *,
        offline: bool = False,
        system: Mapping[str, str] = {},
        exclude_newer: datetime | None = None,
        indexes: Callable[[], Indexes] | None = None,
        obtain_consent: Callable[[Sequence[Source]], None] | None = None,
    ) -> None:
        """Set up the channels. `system` overrides virtual packages such as __glibc. `indexes` default to the user's."""
        self._indexes = indexes or (lambda: user_indexes(project=project))
        self._obtain_consent = obtain_consent
        self.config = pixi_config(project)
        self._project = project
        self.offline = offline
        self._system, self._exclude_newer = system, exclude_newer
        self._cache = pixi_cache("repodata", project)
        formats = dict(self.config.repodata_config)
        self._gateway = rattler.Gateway(
            self._cache,
            self._source_config(formats),
            {url: self._source_config(formats | own) for url, own in formats.items() if isinstance(own, dict)},
            client=rattler.Client.from_config(self.config, timeout=_METADATA_TIMEOUT),
        )
        self._packages: dict[tuple[str, str, str], list[Package]] = {}
        self._shown: set[str] = set()
        self._solves: dict[object, Solved | Unsolvable] = {}

    @cached_property
    def index(self) -> "IndexClient":
        from provisioner.sources.client import IndexClient

        return IndexClient(
            self._indexes,
            self._project,
            offline=self.offline,
            before=self._exclude_newer,
            obtain_consent=self._obtain_consent,
        )

    def packages(self, channel: str, platform: str, name: str) -> list[Package]:
        if (channel, platform, name) not in self._packages:
            self._announce([channel])
            query = self._gateway.query(
                [channel], _subdirs(platform), [name], recursive=False, channel_relations="disabled"
            )
            records = [record for subdir in self._run(query, [channel]) for record in subdir]
            self._packages[channel, platform, name] = [
                as_package(record) for record in records if self._in_time(record)
            ]
        return self._packages[channel, platform, name]

    def solve(
        self, channels: Sequence[str], platform: str, specs: Sequence[Spec], limits: Sequence[Spec], cuda: Version
    ) -> Solved | Unsolvable:
        key = (tuple(channels), platform, frozenset(specs), frozenset(limits), cuda[:1])
        if key not in self._solves:
            try:
                records = self.solve_records(channels, platform, specs, limits, cuda)
                self._solves[key] = Solved({package.name: package for package in map(as_package, records)})
            except SolverError as error:
                self._solves[key] = Unsolvable(str(error))
        return self._solves[key]

    def solve_records(
        self, channels: Sequence[str], platform: str, specs: Sequence[Spec], limits: Sequence[Spec], cuda: Version
    ) -> list[rattler.RepoDataRecord]:
        self._announce([*channels, *(spec.channel for spec in specs if spec.channel)])
        versions = _WINDOWS if platform.startswith("win") else _LINUX
        versions = {name: self._system.get(name, default) for name, default in versions.items()}
        if cuda:
            versions["__cuda"] = self._system.get("__cuda", dotted(cuda[:1]))
        virtual = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(text), rattler.BuildString("0"))
            for name, text in versions.items()
        ]
        solving = rattler.solve(
            list(channels),
            [match_spec(spec) for spec in specs],
            self._gateway,
            _subdirs(platform),
            virtual_packages=virtual,
            constraints=[match_spec(limit) for limit in limits],
            channel_relations="disabled",
            exclude_newer=self._exclude_newer,
        )
        return self._run(solving, channels)

    def _source_config(self, formats: Mapping[str, Any]) -> rattler.SourceConfig:
        """Convert pixi's repodata-config. Gateway.from_config would too, but has no way to stay offline."""
        return rattler.SourceConfig(
            zstd_enabled=not formats.get("disable-zstd"),
            bz2_enabled=not formats.get("disable-bzip2"),
            sharded_enabled=not formats.get("disable-sharded"),
            cache_action="force-cache-only" if self.offline else "cache-or-fetch",
        )

    def _in_time(self, record: rattler.RepoDataRecord) -> bool:
        return not (self._exclude_newer and record.timestamp and record.timestamp > self._exclude_newer)

    def _announce(self, channels: Sequence[str]) -> None:
        if new := set(channels) - self._shown:
            show_sources(map(channel_url, new), self.config, self._project)
            self._shown |= new

    def _run(self, work: Coroutine[Any, Any, _T], channels: Sequence[str]) -> _T:
        try:
            return asyncio.run(work)
        except GatewayError as error:
            text = str(error)
            reason = text.splitlines()[-1].removeprefix("Caused by:").strip()
            named = next((channel for channel in channels if channel in text), " or ".join(channels))
            if _DISK_ERROR.search(reason) and "error sending request" not in text:
                raise cache_failure(self._cache, reason) from None
            if self.offline:
                raise Unreachable(f"the metadata of {named} is not cached", fix="run once without --offline") from None
            kind = NoSuchChannel if re.search("could not find subdir|404", text) else Unreachable
            raise kind(
                f"cannot read the channel {named}",
                evidence=reason,
                fix="check the name, the network, and pixi's mirrors, proxy and credentials; --offline uses the cache",
                detail=text,
            ) from None


def channel_url(channel: str) -> str:
    try:
        # rattler takes a URL with no host or a bad port for a channel's name.
        parts = urlsplit(channel)
        if parts.scheme in ("http", "https") and not (parts.hostname and parts.port != 0):
            raise ValueError("it names no host")
        return str(rattler.Channel(channel).base_url).rstrip("/")
    except (InvalidChannelError, ValueError) as error:
        raise BadInput(f"{redact(channel)!r} is not a channel's name or URL", evidence=str(error)) from None


def channel_name(channel: str) -> str:
    """Return the short name of a channel that has one, else its URL."""
    channel_url(channel)
    return channel.rstrip("/").removeprefix(channel_url(CONDA_FORGE).removesuffix(CONDA_FORGE))


def as_package(record: rattler.RepoDataRecord) -> Package:
    return Package(
        name=record.name.normalized,
        version=str(record.version),
        build=str(record.build),
        url=record.url,
        size=record.size or 0,
        md5=(record.md5 or b"").hex(),
        sha256=(record.sha256 or b"").hex(),
        depends=tuple(record.depends),
    )


def _subdirs(platform: str) -> list[rattler.Subdir]:
    return [rattler.Subdir(cast(Any, platform)), rattler.Subdir("noarch")]
