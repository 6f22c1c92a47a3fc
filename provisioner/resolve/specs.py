"""Requirements on conda packages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

import rattler
from rattler.exceptions import InvalidMatchSpecError, InvalidVersionSpecError

from provisioner.errors import BadInput
from provisioner.rules.packages import Package
from provisioner.rules.versions import Version, dotted


@dataclass(frozen=True)
class Spec:
    name: str
    version: str = "*"
    build: str = ""
    channel: str = ""

    def __str__(self) -> str:
        where = f"{self.channel}::" if self.channel else ""
        return f"{where}{self.name} {self.version} {self.build}".strip().removesuffix(" *")

    def allows(self, version: str) -> bool:
        return _version_spec(self.version).matches(rattler.Version(version))

    def is_met_by(self, package: Package) -> bool:
        """Return whether a package meets it. A build given as a regular expression is left to pixi."""
        return self.allows(package.version) and (self.build[:1] == "^" or fnmatchcase(package.build, self.build or "*"))


def series(name: str, numbers: Version) -> Spec:
    return Spec(name, f"{dotted(numbers)}.*")


def merge_specs(specs: Iterable[Spec]) -> list[Spec]:
    """Return one spec for each name, which meets all those given for it. Sorted by name."""
    by_name: dict[str, list[Spec]] = {}
    for spec in specs:
        by_name.setdefault(spec.name, []).append(spec)
    return [_all_of(by_name[name]) for name in sorted(by_name)]


def _all_of(specs: list[Spec]) -> Spec:
    limits = list(dict.fromkeys(spec.version for spec in specs if spec.version != "*"))
    version = ",".join(f"({limit})" if "|" in limit and len(limits) > 1 else limit for limit in limits) or "*"
    build = next((spec.build for spec in specs if spec.build), "")
    return Spec(specs[0].name, version, build, next((spec.channel for spec in specs if spec.channel), ""))


@cache
def parse_spec(text: str) -> Spec:
    """Read conda's syntax: "numpy", "numpy>=1.26", "numpy=1.26" or "channel::numpy 1.26.* py312*"."""
    channel, _, rest = text.rpartition("::")
    try:
        match = rattler.MatchSpec(rest)
    except InvalidMatchSpecError as error:
        raise BadInput(f"{text!r} is not a conda package spec", evidence=str(error)) from None
    spec = Spec(match.name.normalized, match.version or "*", match.build or "", channel.strip())
    if "/" in rest or match.extras or match.condition or not re.fullmatch(r"[\w.*+]*", spec.build):
        raise BadInput(f"{text!r} is not a conda package spec", evidence='write it like numpy or "numpy>=1.26"')
    return spec


@cache
def match_spec(spec: Spec) -> rattler.MatchSpec:
    where = f"{spec.channel}::" if spec.channel else ""
    build = f', build="{spec.build}"' if spec.build else ""
    try:
        return rattler.MatchSpec(f'{where}{spec.name}[version="{spec.version}"{build}]')
    except InvalidMatchSpecError as error:
        raise BadInput(f"{str(spec)!r} is not a conda package spec", evidence=str(error)) from None


@cache
def _version_spec(text: str) -> rattler.VersionSpec:
    try:
        return rattler.VersionSpec(text)
    except InvalidVersionSpecError as error:
        raise BadInput(f"{text!r} is not a version requirement", evidence=str(error)) from None
