"""provision list: the stacks on offer, and which suit this machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from provisioner.checks.preflight import suitability
from provisioner.errors import Unreachable
from provisioner.findings import Finding
from provisioner.portable.plan import host_platform
from provisioner.resolve.catalog import ChannelCatalog
from provisioner.resolve.offers import Offer, offers, wheel_offers
from provisioner.rules.stack import PLATFORMS


@dataclass(frozen=True)
class Listed:
    offer: Offer
    suits: bool | None
    """None for another platform than this machine's."""
    why: str


@dataclass(frozen=True)
class Listing:
    platform: str
    stacks: Sequence[Listed]
    warnings: Sequence[Finding]


def list_stacks(folder: Path, platforms: Sequence[str], *, offline: bool) -> Iterator[Listing]:
    """List the stacks on offer for each platform, by default this machine's."""
    catalog, host = ChannelCatalog(folder, offline=offline), host_platform()
    for platform in platforms or ([host] if host in PLATFORMS else PLATFORMS):
        found, warnings = offers(catalog, platform), []
        try:
            found += wheel_offers(catalog, platform)
        except Unreachable as failure:
            first = failure.findings[0]
            summary = f"torch's wheels are not listed: {first.summary}"
            warnings.append(replace(first, severity="warning", summary=summary))
        stacks = [Listed(offer, *(suitability(offer.stack) if platform == host else (None, ""))) for offer in found]
        yield Listing(platform, stacks, warnings)
