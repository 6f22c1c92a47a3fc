"""An environment.yml's conda packages: the channels that they need, and those that PyPI has to stand in for."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from provisioner.errors import BadInput
from provisioner.project.requirements import Taken
from provisioner.resolve.catalog import CONDA_FORGE, channel_name
from provisioner.resolve.channels import vendor
from provisioner.scan.repo.entry import Entry
from provisioner.scan.repo.requirements import Requirement
from provisioner.workflows.requirements.conda import CondaSide, conda_version, pip_version
from provisioner.workflows.requirements.consent import NO_CONSENT, address_of
from provisioner.workflows.requirements.names import pypi_name
from provisioner.workflows.requirements.relaxing import left_out

log = logging.getLogger(__name__)

# Names in an environment.yml that are no channel for pixi.
_NO_CHANNEL = ("", "defaults", "nodefaults", "default", "main", "pkgs/main", "anaconda")
_FEWEST_EXPORTED = 10
_CONDA_BUILD = re.compile(r"[\w*][= ](?!pypi_0$)\w[\w.*]*$")


@dataclass(frozen=True)
class CondaRequirements:
    wanted: Mapping[str, Sequence[Requirement]]
    """By platform."""

    def channels_to_try(self, places: Sequence[Entry], sides: Mapping[str, CondaSide]) -> dict[str, str]:
        """The repository's other channels, each with its place, where it needs a package that ours do not have."""
        named = {entry.text: entry.place for entry in places if entry.kind == "channel"}
        named |= {wanted.location: wanted.place for some in self.wanted.values() for wanted in some if wanted.location}
        known = {CONDA_FORGE, *_NO_CHANNEL, *(channel for side in sides.values() for channel in side.channels)}
        others = {_channel(text): place for text, place in named.items() if _channel(text) not in known}
        if others and (self._exported or not self._missing(sides)):
            log.info("the repository's channels are not needed: %s", ", ".join(others))
            return {}
        return others

    def useful(self, channels: Sequence[str], sides: Mapping[str, CondaSide]) -> list[str]:
        """For each package that ours lack, the first of these channels that has it."""
        missing = self._missing(sides) if channels else []
        firsts = (next((channel for channel in channels if side.has(channel, name)), "") for side, name in missing)
        return list(dict.fromkeys(filter(None, firsts)))

    def came_along(self, side: CondaSide) -> list[str]:
        """What an exported environment lists that is no Python package on the channels."""
        names = [wanted.name for wanted in self.wanted[side.stack.platform] if self._exported]
        return [name for name in names if not side.is_python_package(name)]

    def fit(self, side: CondaSide, others: Collection[str], refused: Collection[str]) -> list[Taken]:
        """`others` are the repository's channels. One of kind "pypi" has yet to be fitted to the index."""
        platform, skipped, asked, unread = side.stack.platform, self.came_along(side), [], []
        for name, wanted in {wanted.name: wanted for wanted in self.wanted[platform]}.items():
            taken = Taken(name=name, kind="conda", platform=platform, place=wanted.place)
            try:
                limits = conda_version(name, wanted.version)
            except BadInput:
                unread.append(left_out(taken, f"conda would not understand {wanted.version}"))
                continue
            if name not in skipped:
                asked.append(side.for_this_python(replace(taken, asked=limits, version=limits)))
        private = [channel for channel in others if not vendor(channel)]
        # A build string of conda's own says that the package did not come from PyPI.
        built = {wanted.name for wanted in self.wanted[platform] if _CONDA_BUILD.search(wanted.version)}
        return unread + [
            _instead(taken, side, private, refused, taken.name in built) if taken.status == "left-out" else taken
            for taken in side.fit(asked)
        ]

    def _missing(self, sides: Mapping[str, CondaSide]) -> list[tuple[CondaSide, str]]:
        pairs = ((sides[platform], wanted.name) for platform, some in self.wanted.items() for wanted in some)
        return [(side, name) for side, name in pairs if not side.builds(name)]

    @property
    def _exported(self) -> bool:
        """`conda env export` lists every library of one machine, each as NAME=VERSION=BUILD."""
        some = next(iter(self.wanted.values()))
        return sum(bool(re.fullmatch(r"=[^=]+=[^=]+", wanted.version)) for wanted in some) >= _FEWEST_EXPORTED


def _instead(taken: Taken, side: CondaSide, private: Sequence[str], refused: Collection[str], built: bool) -> Taken:
    """A stranger's package on PyPI must not stand in for one of the same name on a private channel."""
    known = bool(side.builds(taken.name))
    if not known:
        unasked = " or ".join(channel for channel in private if channel in refused)
        taken = left_out(taken, NO_CONSENT.format(unasked) if unasked else "no channel has it")
    name = pypi_name(taken.name)
    if not (name and (side.is_python_package(taken.name) if known else not (private or built))):
        return taken
    why = f"taken from PyPI, since {'conda has no build that fits' if known else taken.why}"
    return replace(taken, name=name, kind="pypi", version=pip_version(taken.asked), status="locked", why=why)


def _channel(text: str) -> str:
    try:
        return channel_name(address_of(text) if "://" in text else text.strip().lower())
    except BadInput:
        return ""
