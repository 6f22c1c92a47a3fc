"""Ask for consent before contacting anything but conda-forge, the user's own indexes and what the manifest names."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from provisioner.errors import MachineLacks
from provisioner.redact import redact
from provisioner.rules.versions import Version, dotted

if TYPE_CHECKING:
    from provisioner.sources.index import Source

log = logging.getLogger(__name__)

NO_CONSENT = "it is on {}, which needs your consent"


class Prompter(Protocol):
    def can_ask(self) -> bool:
        """Return whether somebody is there to answer."""

    def confirm(self, question: str) -> bool:
        """Ask for yes or no. The answer is no where nobody is there."""

    def ask(self, question: str, default: str) -> str: ...


@dataclass(frozen=True, kw_only=True)
class ExtraChannels:
    """What a stack needs from beyond conda-forge and the project's own index."""

    cuda: Version
    channels: tuple[str, ...]
    """The label, and `pytorch` where that has the better torch."""
    index: str = ""
    """PyTorch's, where torch's wheel is there."""
    toolkit_is_enough: bool = False
    """Whether an installed toolkit would do in place of all of them."""
    installed: str = ""
    """The folder of that toolkit, if this machine has it."""
    worth_asking: bool = True
    """False where they are not expected to help, and are read only if consent is already given."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.channels, "PyTorch's index") if self.index else self.channels


Ask = Callable[[ExtraChannels], str]
"""Gives "nvidia" to use the channels and the index, "system" to use the installed toolkit, or "" for neither."""


class Consent:
    """The answers of one command. Nothing is asked twice, and a refusal ends the questions of its kind."""

    def __init__(self, prompter: Prompter, *, yes: bool) -> None:
        self._prompter, self._yes = prompter, yes
        self._channel_answers: dict[ExtraChannels, str] = {}
        self._channels_refused = False
        self.agreed: list[str] = []
        """The addresses, from a repository's files or the catalogue, that may be contacted."""
        self.used: list[str] = []
        """Those of them that were needed."""
        self.refused: dict[str, str] = {}
        """The addresses that may not, each with the file and line that name it."""
        self.missed: dict[str, str] = {}
        """Those of them that were needed."""

    def ask_for_channels(self, extra: ExtraChannels) -> str:
        """Ask about NVIDIA's and PyTorch's own sources, and return the answer as `Ask` describes it."""
        if self._yes:
            return "nvidia"
        if extra not in self._channel_answers:
            self._channel_answers[extra] = self._decide_on_channels(extra) if extra.worth_asking else ""
        return self._channel_answers[extra]

    def _decide_on_channels(self, extra: ExtraChannels) -> str:
        cuda, channels = dotted(extra.cuda), " and ".join(extra.sources)
        toolkit = extra.installed if extra.toolkit_is_enough else ""
        if self._channels_refused or not self._prompter.can_ask():
            if toolkit:
                log.info("using the installed CUDA %s toolkit at %s; --yes would use %s", cuda, toolkit, channels)
            return "system" if toolkit else ""
        usual = "conda-forge and the Python index have" if extra.index else "conda-forge alone has"
        log.info("%s no such stack for CUDA %s. Other sources have their own terms of use.", usual, cuda)
        if extra.index:
            log.info("PyTorch's index is %s", extra.index)
        if toolkit:
            log.info("  1  download it from %s, so that the lock holds it for the whole team", channels)
            log.info("  2  use the toolkit at %s; each teammate then installs their own", toolkit)
            answer = self._prompter.ask("Which one (1, 2, or n for neither)", "n").strip().lower()
            choice = {"1": "nvidia", "y": "nvidia", "yes": "nvidia", "2": "system"}.get(answer, "")
        else:
            choice = "nvidia" if self._prompter.confirm(f"Use {channels}?") else ""
        self._channels_refused = not choice
        return choice

    def recall(self, addresses: Iterable[str]) -> None:
        """Accept the addresses that a project records as agreed to."""
        self.agreed = list(dict.fromkeys([*self.agreed, *addresses]))

    def ask_for_addresses(self, named: Iterable[tuple[str, str]]) -> None:
        """Ask one question about all of these. Each is an address, and the file and line that name it or what it is."""
        new = {address: place for address, place in named if not self._is_allowed(address)}
        if not new:
            return
        listed = "".join(f"\n  {redact(address)}  ({place})" for address, place in new.items())
        question = f"These places would be contacted, and have their own terms of use:{listed}\nUse them?"
        if self._yes or (not self.refused and self._prompter.confirm(question)):
            self.agreed += new
        else:
            self.refused = new | self.refused

    def require_indexes(self, indexes: Sequence["Source"], *, fix: str) -> None:
        """Raise unless these indexes may be used. Without them, a public package could stand in for a private one."""
        named = {address_of(source.url): source.place for source in indexes}
        self.ask_for_addresses(named.items())
        if lacking := [address for address in named if not self.use(address)]:
            raise MachineLacks(
                "the repository's files name a Python index that needs your consent, and no other may stand in for it",
                cause="consent-needed",
                evidence="\n".join(f"{named[address]}: {address}" for address in lacking),
                fix=fix,
            )

    def use(self, address: str) -> bool:
        """Return whether an address may be contacted, and if so, note that it is needed."""
        if address in self.refused:
            self.missed[address] = self.refused[address]
        if address in self.agreed and address not in self.used:
            log.info("using %s", address)
            self.used.append(address)
        return self._is_allowed(address)

    def _is_allowed(self, address: str) -> bool:
        return address in self.agreed or bool(re.match(r"(git\+)?file:", address))


def address_of(url: str) -> str:
    """Return a URL without its user, password or query. pixi and git find credentials in their own stores."""
    plain = re.split("[?#]", url.strip())[0].rstrip("/")
    if "ssh://" in plain:
        return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", plain)
    return redact(re.sub(r"(?<=://)[^/]*@", "", plain))
