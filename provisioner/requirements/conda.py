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
from provisioner.resolve.search import vendor_of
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
    """Solves conda requirements beside one platform's stack."""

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
        """Return whether a channel has a package. One that cannot be read has none."""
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

    def fit(self, requirements: Sequence[FittedRequirement], beside: Sequence[Spec] = ()) -> list[FittedRequirement]:
        """Relax each requirement just enough to solve with the stack and with those before it."""
        if not requirements or self.solve([*beside, *specs_of(requirements)]):
            return list(requirements)
        if len(requirements) > 1:
            first = self.fit(requirements[: len(requirements) // 2], beside)
            return first + self.fit(requirements[len(requirements) // 2 :], [*beside, *specs_of(first)])
        name, why = requirements[0].name, "it conflicts with the stack or with the other conda packages"
        return [relax(requirements[0], why, lambda limits: bool(self.solve([*beside, spec_of(name, limits)])))]

    def fit_to_python(self, fitted: FittedRequirement) -> FittedRequirement:
        """Relax a requirement that no build for this Python meets, which is quicker to tell than by solving."""
        python = self.stack.python[:2]
        suitable = [build for build in self.builds(fitted.name) if python_of(build) in ("", dotted(python))]

        def fits(limits: str) -> bool:
            return any(spec_of(fitted.name, limits).allows(build.version) for build in suitable)

        why = f"the channels have no such build for Python {dotted(python)}"
        return fitted if fits(fitted.version) else relax(fitted, why, fits)

    def reconcile(self, requirements: Sequence[FittedRequirement]) -> tuple[list[FittedRequirement], list[Spec]]:
        """Return the requirements, relaxed where conda installs another version, and the conda specs for them.

        pixi solves conda first, and then holds PyPI to its versions. So conda has to know PyPI's limits beforehand.
        """
        specs = specs_of([fitted for fitted in requirements if fitted.kind == "conda"])
        packages = self.solve(specs) or {}
        specs += [limit for limit in self.wheel_limits if limit.name in packages]
        in_conda = {pypi_name(name): name for name in packages}
        shared = []
        for fitted in requirements:
            name = in_conda.get(fitted.name)
            if name and fitted.kind == "pypi" and fitted.status == "locked" and fitted.version:
                if fitted.source:
                    fitted = leave_out(fitted, f"conda installs {name}")
                elif not spec_of(name, fitted.version).allows(packages[name].version):
                    steps = [fitted.version, *looser_limits(fitted.version)]
                    limits = next(step for step in steps if not step or self.solve([*specs, spec_of(name, step)]))
                    why = f"conda installs {name} for other packages, and has no such version that fits them"
                    fitted = fitted if limits == fitted.version else replace(fitted, version=limits, why=why)
                specs += [spec_of(name, fitted.version)] if fitted.version else []
            shared.append(fitted)
        return shared, specs


def no_second_torch(packages: Collection[str]) -> list[Spec]:
    """Return limits that keep conda's torch out of a stack whose torch is a wheel."""
    return [] if "pytorch" in packages else [Spec("pytorch", "<0"), Spec("libtorch", "<0")]


def spec_of(name: str, limits: str) -> Spec:
    """Convert pip's limits to a conda spec. conda has no local versions, and no signs === or ==1.*."""
    plain = re.sub(r"==(?=[\w.]*\*)", "", re.sub(r"\+[\w.]*", "", limits).replace("===", "=="))
    spec = Spec(name, plain or "*")
    try:
        match_spec(spec)
    except BadInput:
        return Spec(name)
    return spec


def specs_of(requirements: Sequence[FittedRequirement]) -> list[Spec]:
    return [spec_of(fitted.name, fitted.version) for fitted in requirements if fitted.status == "locked"]


def conda_version(name: str, stated: str) -> str:
    """Return the limits without the build string, which suits only one platform. Raises BadInput."""
    limits = re.sub(r"^(=[\w.*+!]+)=\S*$", r"\1", stated.strip())
    return parse_spec(f"{name} {limits}").version.removeprefix("*")


def pip_version(limits: str) -> str:
    """Convert conda's limits to pip's. Alternatives have no such form, and give ""."""
    clauses = (f"=={clause}" if clause[:1].isdigit() else clause for clause in limits.split(","))
    return ",".join(clauses) if re.fullmatch(r"[0-9.*<>=!~,]+", limits) else ""


def python_of(build: Package) -> str:
    """Return the Python that a build is for, or "" if any can use it."""
    match = re.search(r"^python(?:_abi | >=)(3\.[0-9]+)(?:\.\* |[\d.]*,<3\.\d+\.0a0)", "\n".join(build.depends), re.M)
    return match[1] if match else ""


@dataclass(frozen=True)
class CondaRequirements:
    """The conda requirements that a repository states."""

    stated: Mapping[str, Sequence[Requirement]]
    """By platform."""

    def channels_to_try(self, places: Sequence[Entry], solvers: Mapping[str, CondaSolver]) -> dict[str, str]:
        """Return the repository's other channels, each with its place, if ours lack one of its packages."""
        named = {entry.text: entry.place for entry in places if entry.kind == "channel"}
        named |= {stated.location: stated.place for some in self.stated.values() for stated in some if stated.location}
        known = {CONDA_FORGE, *_NO_CHANNEL, *(channel for solver in solvers.values() for channel in solver.channels)}
        others = {_channel(text): place for text, place in named.items() if _channel(text) not in known}
        if others and (self._exported or not self._missing(solvers)):
            log.info("the repository's channels are not needed: %s", ", ".join(others))
            return {}
        return others

    def useful_channels(self, channels: Sequence[str], solvers: Mapping[str, CondaSolver]) -> list[str]:
        """Return, for each package that our channels lack, the first of these that has it."""
        missing = self._missing(solvers) if channels else []
        firsts = (next((channel for channel in channels if solver.has(channel, name)), "") for solver, name in missing)
        return list(dict.fromkeys(filter(None, firsts)))

    def exported_libraries(self, solver: CondaSolver) -> list[str]:
        """Return what an exported environment lists that is no Python package on the channels."""
        names = [stated.name for stated in self.stated[solver.stack.platform] if self._exported]
        return [name for name in names if not solver.is_python_package(name)]

    def fit(self, solver: CondaSolver, others: Collection[str], refused: Collection[str]) -> list[FittedRequirement]:
        """Fit one platform's. `others` are the repository's channels. One of kind "pypi" still awaits the index."""
        platform, skipped, asked, unread = solver.stack.platform, self.exported_libraries(solver), [], []
        for name, stated in {stated.name: stated for stated in self.stated[platform]}.items():
            fitted = FittedRequirement(name=name, kind="conda", platform=platform, place=stated.place)
            try:
                limits = conda_version(name, stated.version)
            except BadInput:
                unread.append(leave_out(fitted, f"conda would not understand {stated.version}"))
                continue
            if name not in skipped:
                asked.append(solver.fit_to_python(replace(fitted, asked=limits, version=limits)))
        private = [channel for channel in others if not vendor_of(channel)]
        # A build string of conda's own says that the package did not come from PyPI.
        built = {stated.name for stated in self.stated[platform] if _CONDA_BUILD.search(stated.version)}
        return unread + [
            _fall_back_to_pypi(fitted, solver, private, refused, fitted.name in built)
            if fitted.status == "left-out"
            else fitted
            for fitted in solver.fit(asked)
        ]

    def _missing(self, solvers: Mapping[str, CondaSolver]) -> list[tuple[CondaSolver, str]]:
        pairs = ((solvers[platform], stated.name) for platform, some in self.stated.items() for stated in some)
        return [(solver, name) for solver, name in pairs if not solver.builds(name)]

    @property
    def _exported(self) -> bool:
        """`conda env export` lists every library of one machine, each as NAME=VERSION=BUILD."""
        some = next(iter(self.stated.values()))
        return sum(bool(re.fullmatch(r"=[^=]+=[^=]+", stated.version)) for stated in some) >= _FEWEST_EXPORTED


def _fall_back_to_pypi(
    fitted: FittedRequirement, solver: CondaSolver, private: Sequence[str], refused: Collection[str], built: bool
) -> FittedRequirement:
    """Take from PyPI what conda cannot give, unless it may be a private channel's package."""
    known = bool(solver.builds(fitted.name))
    if not known:
        unasked = " or ".join(channel for channel in private if channel in refused)
        fitted = leave_out(fitted, NO_CONSENT.format(unasked) if unasked else "no channel has it")
    name = pypi_name(fitted.name)
    if not (name and (solver.is_python_package(fitted.name) if known else not (private or built))):
        return fitted
    why = f"taken from PyPI, since {'conda has no build that fits' if known else fitted.why}"
    return replace(fitted, name=name, kind="pypi", version=pip_version(fitted.asked), status="locked", why=why)


def _channel(text: str) -> str:
    try:
        return channel_name(address_of(text) if "://" in text else text.strip().lower())
    except BadInput:
        return ""
