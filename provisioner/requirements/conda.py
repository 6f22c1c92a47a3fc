"""Fit the requirements that conda provides: their channels, their versions, and those that PyPI must supply."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from provisioner.errors import BadInput, NetworkOrDisk
from provisioner.project.requirements import FittedRequirement
from provisioner.requirements.names import leave_out, looser_limits, pypi_name, relax
from provisioner.resolve.catalog import CONDA_FORGE, Catalog, Solved, channel_name
from provisioner.resolve.consent import NO_CONSENT, address_of
from provisioner.resolve.search import vendor
from provisioner.resolve.specs import Spec, match_spec, parse_spec
from provisioner.rules.packages import Package
from provisioner.rules.stack import Stack
from provisioner.rules.versions import dotted
from provisioner.scan.pip_file import Entry
from provisioner.scan.requirements import Requirement

log = logging.getLogger(__name__)

# Names in an environment.yml that are no channel for pixi.
_NO_CHANNEL = ("", "defaults", "nodefaults", "default", "main", "pkgs/main", "anaconda")
_FEWEST_EXPORTED = 10
_CONDA_BUILD = re.compile(r"[\w*][= ](?!pypi_0$)\w[\w.*]*$")


@dataclass(frozen=True, kw_only=True)
class CondaSolver:
    """One platform's."""

    catalog: Catalog
    channels: Sequence[str]
    stack: Stack
    pins: Sequence[Spec]
    """The stack's and the user's."""
    limits: Sequence[Spec]
    wheel_limits: Sequence[Spec] = ()
    """What the stack asks of PyPI packages that conda may install too, such as NumPy."""

    def builds(self, name: str, channels: Sequence[str] = ()) -> list[Package]:
        platform = self.stack.platform
        return [
            build for channel in channels or self.channels for build in self.catalog.packages(channel, platform, name)
        ]

    def has(self, channel: str, name: str) -> bool:
        """False too for a channel that cannot be read."""
        try:
            return bool(self.builds(name, [channel]))
        except (BadInput, NetworkOrDisk):
            return False

    def is_python_package(self, name: str) -> bool:
        return any(needed.split()[0] == "python" for build in self.builds(name) for needed in build.depends)

    def solve(self, more: Sequence[Spec]) -> dict[str, Package] | None:
        stack = self.stack
        answer = self.catalog.solve(self.channels, stack.platform, [*self.pins, *more], self.limits, stack.cuda)
        return dict(answer.packages) if isinstance(answer, Solved) else None

    def fit(self, wanted: Sequence[FittedRequirement], beside: Sequence[Spec] = ()) -> list[FittedRequirement]:
        """Each as near to what it asks as solves with the stack and with those before it."""
        if not wanted or self.solve([*beside, *specs_of(wanted)]):
            return list(wanted)
        if len(wanted) > 1:
            first = self.fit(wanted[: len(wanted) // 2], beside)
            return first + self.fit(wanted[len(wanted) // 2 :], [*beside, *specs_of(first)])
        name, why = wanted[0].name, "it conflicts with the stack or with the other conda packages"
        return [relax(wanted[0], why, lambda limits: bool(self.solve([*beside, spec_of(name, limits)])))]

    def for_this_python(self, taken: FittedRequirement) -> FittedRequirement:
        """Relaxed where no build could do, which is much quicker to tell than by solving."""
        python = self.stack.python[:2]
        suitable = [build for build in self.builds(taken.name) if _python_of(build) in ("", dotted(python))]

        def fits(limits: str) -> bool:
            return any(spec_of(taken.name, limits).allows(build.version) for build in suitable)

        why = f"the channels have no such build for Python {dotted(python)}"
        return taken if fits(taken.version) else relax(taken, why, fits)

    def share(self, taken: Sequence[FittedRequirement]) -> tuple[list[FittedRequirement], list[Spec]]:
        """The requirements, and all the conda specs for them.

        pixi solves conda first, and then holds PyPI to its versions. So conda has to know PyPI's limits beforehand.
        """
        specs = specs_of([wanted for wanted in taken if wanted.kind == "conda"])
        packages = self.solve(specs) or {}
        specs += [limit for limit in self.wheel_limits if limit.name in packages]
        in_conda = {pypi_name(name): name for name in packages}
        shared = []
        for wanted in taken:
            name = in_conda.get(wanted.name)
            if name and wanted.kind == "pypi" and wanted.status == "locked" and wanted.version:
                if wanted.source:
                    wanted = leave_out(wanted, f"conda installs {name}")
                elif not spec_of(name, wanted.version).allows(packages[name].version):
                    steps = [wanted.version, *looser_limits(wanted.version)]
                    limits = next(step for step in steps if not step or self.solve([*specs, spec_of(name, step)]))
                    why = f"conda installs {name} for other packages, and has no such version that fits them"
                    wanted = wanted if limits == wanted.version else replace(wanted, version=limits, why=why)
                specs += [spec_of(name, wanted.version)] if wanted.version else []
            shared.append(wanted)
        return shared, specs


def no_second_torch(packages: Collection[str]) -> list[Spec]:
    """Where torch is a wheel, no conda package may bring its own."""
    return [] if "pytorch" in packages else [Spec("pytorch", "<0"), Spec("libtorch", "<0")]


def spec_of(name: str, limits: str) -> Spec:
    """conda reads pip's limits too, but for local versions and the signs === and ==1.*."""
    plain = re.sub(r"==(?=[\w.]*\*)", "", re.sub(r"\+[\w.]*", "", limits).replace("===", "=="))
    spec = Spec(name, plain or "*")
    try:
        match_spec(spec)
    except BadInput:
        return Spec(name)
    return spec


def specs_of(taken: Sequence[FittedRequirement]) -> list[Spec]:
    return [spec_of(wanted.name, wanted.version) for wanted in taken if wanted.status == "locked"]


def conda_version(name: str, stated: str) -> str:
    """Without the build string, which is one platform's and one Python's. Raises BadInput."""
    limits = re.sub(r"^(=[\w.*+!]+)=\S*$", r"\1", stated.strip())
    return parse_spec(f"{name} {limits}").version.removeprefix("*")


def pip_version(limits: str) -> str:
    """conda's limits as pip writes them. Alternatives have no such form."""
    clauses = (f"=={clause}" if clause[:1].isdigit() else clause for clause in limits.split(","))
    return ",".join(clauses) if re.fullmatch(r"[0-9.*<>=!~,]+", limits) else ""


def _python_of(build: Package) -> str:
    """Empty for one that any Python can use."""
    match = re.search(r"^python(?:_abi | >=)(3\.[0-9]+)(?:\.\* |[\d.]*,<3\.\d+\.0a0)", "\n".join(build.depends), re.M)
    return match[1] if match else ""


@dataclass(frozen=True)
class CondaRequirements:
    wanted: Mapping[str, Sequence[Requirement]]
    """By platform."""

    def channels_to_try(self, places: Sequence[Entry], sides: Mapping[str, CondaSolver]) -> dict[str, str]:
        """The repository's other channels, each with its place, where it needs a package that ours do not have."""
        named = {entry.text: entry.place for entry in places if entry.kind == "channel"}
        named |= {wanted.location: wanted.place for some in self.wanted.values() for wanted in some if wanted.location}
        known = {CONDA_FORGE, *_NO_CHANNEL, *(channel for side in sides.values() for channel in side.channels)}
        others = {_channel(text): place for text, place in named.items() if _channel(text) not in known}
        if others and (self._exported or not self._missing(sides)):
            log.info("the repository's channels are not needed: %s", ", ".join(others))
            return {}
        return others

    def useful(self, channels: Sequence[str], sides: Mapping[str, CondaSolver]) -> list[str]:
        """For each package that ours lack, the first of these channels that has it."""
        missing = self._missing(sides) if channels else []
        firsts = (next((channel for channel in channels if side.has(channel, name)), "") for side, name in missing)
        return list(dict.fromkeys(filter(None, firsts)))

    def came_along(self, side: CondaSolver) -> list[str]:
        """What an exported environment lists that is no Python package on the channels."""
        names = [wanted.name for wanted in self.wanted[side.stack.platform] if self._exported]
        return [name for name in names if not side.is_python_package(name)]

    def fit(self, side: CondaSolver, others: Collection[str], refused: Collection[str]) -> list[FittedRequirement]:
        """`others` are the repository's channels. One of kind "pypi" has yet to be fitted to the index."""
        platform, skipped, asked, unread = side.stack.platform, self.came_along(side), [], []
        for name, wanted in {wanted.name: wanted for wanted in self.wanted[platform]}.items():
            taken = FittedRequirement(name=name, kind="conda", platform=platform, place=wanted.place)
            try:
                limits = conda_version(name, wanted.version)
            except BadInput:
                unread.append(leave_out(taken, f"conda would not understand {wanted.version}"))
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

    def _missing(self, sides: Mapping[str, CondaSolver]) -> list[tuple[CondaSolver, str]]:
        pairs = ((sides[platform], wanted.name) for platform, some in self.wanted.items() for wanted in some)
        return [(side, name) for side, name in pairs if not side.builds(name)]

    @property
    def _exported(self) -> bool:
        """`conda env export` lists every library of one machine, each as NAME=VERSION=BUILD."""
        some = next(iter(self.wanted.values()))
        return sum(bool(re.fullmatch(r"=[^=]+=[^=]+", wanted.version)) for wanted in some) >= _FEWEST_EXPORTED


def _instead(
    taken: FittedRequirement, side: CondaSolver, private: Sequence[str], refused: Collection[str], built: bool
) -> FittedRequirement:
    """A stranger's package on PyPI must not stand in for one of the same name on a private channel."""
    known = bool(side.builds(taken.name))
    if not known:
        unasked = " or ".join(channel for channel in private if channel in refused)
        taken = leave_out(taken, NO_CONSENT.format(unasked) if unasked else "no channel has it")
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
