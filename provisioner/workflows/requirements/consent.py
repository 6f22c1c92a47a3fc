"""The channels, indexes and URLs that only a repository's files name. None is contacted without consent."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from provisioner.redact import redact
from provisioner.scan.repo.entry import Entry, inside
from provisioner.sources.index import default_index
from provisioner.workflows.reporter import Reporter

log = logging.getLogger(__name__)

NO_CONSENT = "it is on {}, which needs your consent"
# PyTorch's own index, and those of packages that are built for one torch or CUDA.
_FOR_ONE_TORCH = re.compile(r"pytorch\.org/|/whl/(?:nightly|test|cpu|rocm|torch_stable)|/torch-?[0-9]|/cu[0-9]{2,3}\b")


@dataclass(kw_only=True)
class SourceConsent:
    reporter: Reporter
    yes: bool
    agreed: list[str]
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

    def allows(self, address: str) -> bool:
        if address in self.agreed and address not in self.used:
            log.info("using %s, which the repository's files name", address)
            self.used.append(address)
        return self._needs_none(address)

    def _needs_none(self, address: str) -> bool:
        return address in self.agreed or bool(re.match(r"(git\+)?file:", address))


def other_indexes(places: Sequence[Entry]) -> list[Entry]:
    """Without the usual one, and without those whose wheels are for a torch that is not ours to take."""
    indexes = [entry for entry in places if entry.kind != "channel" and address_of(entry.text) != default_index()]
    for entry in indexes:
        if _FOR_ONE_TORCH.search(entry.text):
            log.info("%s: %s is not used, since provision chooses torch and CUDA", entry.place, address_of(entry.text))
    return [entry for entry in indexes if not _FOR_ONE_TORCH.search(entry.text)]


def index_options(indexes: Sequence[Entry], consent: SourceConsent) -> dict[str, Any]:
    """pixi's [pypi-options]. It looks in an extra index before the usual one."""
    extra, links = [], []
    for entry in indexes:
        address = address_of(entry.text)
        if entry.kind == "find-links" and (folder := inside(".", entry.text)):
            links.append({"path": folder})
        elif "://" not in address:
            log.warning("%s: %s is not used, since it is outside the project", entry.place, address)
        elif consent.allows(address):
            links += [{"url": address}] if entry.kind == "find-links" else []
            extra += [address] if entry.kind != "find-links" else []
    options = {"extra-index-urls": list(dict.fromkeys(extra)), "find-links": links}
    return {key: value for key, value in options.items() if value}


def address_of(url: str) -> str:
    """Without a user, password or query: pixi and git find credentials in their own stores."""
    plain = re.split("[?#]", url.strip())[0].rstrip("/")
    if "ssh://" in plain:
        return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", plain)
    return redact(re.sub(r"(?<=://)[^/]*@", "", plain))
