"""What the resolver asks of conda channels and Python indexes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from provisioner.errors import Unreachable
from provisioner.resolve.specs import Spec
from provisioner.rules.packages import Package
from provisioner.rules.versions import Version
from provisioner.sources.index import Index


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
        """Every build of a package on one channel."""

    def solve(
        self, channels: Sequence[str], platform: str, specs: Sequence[Spec], limits: Sequence[Spec], cuda: Version
    ) -> Solved | Unsolvable:
        """The packages that pixi would choose. `limits` restrict packages without asking for them."""
