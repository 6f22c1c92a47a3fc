"""Read why uv, which resolves PyPI packages for pixi, could not lock. Only this module knows uv's wording."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packaging.utils import canonicalize_name

from provisioner.rules.versions import Version
from provisioner.sources.index import ASSUMED_GLIBC

# From 0.71 pixi adds the system requirements to the name, as in win-64-cuda-13.
_PLATFORM = re.compile(r"for platform '([a-z]+-\w+)")
_DEPENDS = re.compile(r"(\S+) depends? on ([\w.-]+)([<>=!~][\w.*<>=!~,]*[\w*])")
_BUILD_FAILED = re.compile(r"(?i)failed to build|build backend (returned|failed)")


class Dependency(NamedTuple):
    parent: str
    """As uv writes it, such as legacy==1.0."""
    name: str
    limits: str


@dataclass(frozen=True, kw_only=True)
class LockFailure:
    platform: str
    """Empty where none is named."""
    mentions: Sequence[str]
    """Each word of the explanation as a package's name, in the order of last mention. uv ends with what it missed."""
    dependencies: Sequence[Dependency]
    """The limits that one package sets on another."""
    needs_other_torch: bool
    lacks_wheel: bool
    build_failed: bool
    unbuilt: tuple[str, str] | None
    """The name and version of the archive whose build failed."""
    edges: Sequence[tuple[str, str]]
    """Each package's name, with that of one that it depends on."""
    absent: Sequence[str]
    """The names that the index lacks."""
    glibc: Version
    """The oldest that a wheel which does not fit asks for."""


def parse_lock_failure(output: str) -> LockFailure:
    text = " ".join(output.split())
    platform = _PLATFORM.search(text)
    # pixi's heading comes before uv's explanation, and its own advice after it.
    explanation = text.split("Caused by", 1)[-1].partition("diagnostic help")[0].partition(" hint: ")[0]
    words = [canonicalize_name(word.rstrip(".")) for word in re.findall(r"[\w.-]+", explanation)]
    unbuilt = re.search(r"Failed to (?:download and )?build `([\w.-]+)==([\w.+!]+)`", text)
    edges = re.findall(r"([\w.-]+)(?:[<>=!]\S*)? depends? on ([\w.-]+)", text)
    newer = [(2, int(minor)) for minor in re.findall(r"manylinux_2_([0-9]+)", text) if int(minor) > ASSUMED_GLIBC[1]]
    return LockFailure(
        unbuilt=(canonicalize_name(unbuilt[1]), unbuilt[2]) if unbuilt else None,
        edges=[(canonicalize_name(parent), canonicalize_name(name.rstrip("."))) for parent, name in edges],
        absent=list(map(canonicalize_name, re.findall(r"([\w.-]+) was not found in the package registry", text))),
        glibc=min(newer, default=()) if "matching platform tag" in text else (),
        platform=platform[1] if platform else "",
        mentions=list(dict.fromkeys(reversed(words)))[::-1],
        dependencies=[
            Dependency(parent, canonicalize_name(name), limits) for parent, name, limits in _DEPENDS.findall(text)
        ],
        needs_other_torch=bool(re.search(r"depends on torch[<>=~]", text)),
        lacks_wheel="no usable wheels" in text,
        build_failed=bool(_BUILD_FAILED.search(text)),
    )
