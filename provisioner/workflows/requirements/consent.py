"""The channels, indexes and URLs that only a repository's files name. None is contacted without consent."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from provisioner.errors import MachineLacks
from provisioner.redact import redact
from provisioner.sources.index import Source
from provisioner.workflows.reporter import Reporter

log = logging.getLogger(__name__)

NO_CONSENT = "it is on {}, which needs your consent"


@dataclass(kw_only=True)
class SourceConsent:
    reporter: Reporter
    yes: bool
    agreed: list[str]
    fix: str
    """The command that gives consent."""
    refused: dict[str, str] = field(default_factory=dict)
    """Each with the place that names it."""
    used: list[str] = field(default_factory=list)

    def ask(self, named: Iterable[tuple[str, str]]) -> None:
        """One question for all of them, given as address and place. After one refusal there are no more questions."""
        new = {address: place for address, place in named if not self._needs_none(address)}
        if not new:
            return
        listed = "".join(f"\n  {redact(address)}  ({place})" for address, place in new.items())
        question = f"The repository's files name places that have their own terms of use:{listed}\nUse them?"
        if self.yes or (not self.refused and self.reporter.confirm(question)):
            self.agreed += new
        else:
            self.refused = new | self.refused

    def require(self, indexes: Sequence[Source]) -> None:
        """Raise unless these indexes may be used. Without them, a public package could stand in for a private one."""
        named = {address_of(source.url): source.place for source in indexes}
        self.ask(named.items())
        if lacking := [address for address in named if not self.allows(address)]:
            raise MachineLacks(
                "the repository's files name a Python index that needs your consent, and no other may stand in for it",
                cause="consent-needed",
                evidence="\n".join(f"{named[address]}: {address}" for address in lacking),
                fix=self.fix,
            )

    def allows(self, address: str) -> bool:
        if address in self.agreed and address not in self.used:
            log.info("using %s, which the repository's files name", address)
            self.used.append(address)
        return self._needs_none(address)

    def _needs_none(self, address: str) -> bool:
        return address in self.agreed or bool(re.match(r"(git\+)?file:", address))


def address_of(url: str) -> str:
    """Without a user, password or query: pixi and git find credentials in their own stores."""
    plain = re.split("[?#]", url.strip())[0].rstrip("/")
    if "ssh://" in plain:
        return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", plain)
    return redact(re.sub(r"(?<=://)[^/]*@", "", plain))
