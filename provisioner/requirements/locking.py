"""Lock with pixi until it succeeds, and give up as little of the repository's requirements as it takes."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput, CheckFailed, NoStack, ProvisionError
from provisioner.project.editing import Additions, user_names
from provisioner.project.locked import Locked
from provisioner.project.requirements import FittedRequirement, RepositoryRecord
from provisioner.project.settings import Settings
from provisioner.requirements.conda import CondaSolver, spec_of
from provisioner.requirements.names import is_capped, leave_out, pypi_name, relax
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.uv import Picked
from provisioner.requirements.uv_errors import LockFailure, parse_lock_failure
from provisioner.resolve.specs import Spec
from provisioner.rules.known_packages import needs_numpy_1
from provisioner.rules.requirement_syntax import name_in, parse_release
from provisioner.rules.stack import is_stack_package
from provisioner.rules.versions import version
from provisioner.rules.wanted import Wanted

log = logging.getLogger(__name__)

Attempt = Callable[[Additions], Locked]
Picks = Mapping[str, Mapping[str, Picked]]
"""The version of each Python package, by platform and name."""

_OTHER_CAUSES = ("edited-meanwhile", "damaged-environment", "credential-in-url", "hash-mismatch", "private-package")
WAITS = "pixi has to install the environment to lock it, and --no-install forbids that"


@dataclass(kw_only=True)
class Locking:
    """The fitted requirements, while failed locks relax them."""

    record: RepositoryRecord
    solvers: Mapping[str, CondaSolver]
    index: IndexFitter
    may_relax: bool
    """Whether requirements are relaxed. Otherwise a conflict is the new package's fault, and an error."""
    constraints: Sequence[FittedRequirement] = ()
    resolved: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The versions that settling ended with, by platform. Only the first attempt uses them."""
    _constrained: set[tuple[str, str]] = field(default_factory=set)
    _known_good: set[str] = field(default_factory=set)
    """The requirements that are known to resolve together."""

    def lock(self, attempt: Attempt) -> Locked:
        while True:
            resolved, self.resolved = self.resolved, {}
            try:
                locked = attempt(replace(self.additions(), resolved=resolved))
            except ProvisionError as error:
                if resolved and _may_be_a_requirements_fault(error):
                    continue
                if not (_may_be_a_requirements_fault(error) and self.ask_for_less(error, attempt)):
                    raise
                continue
            if self.may_relax and self.constrain(_picks_of(locked), locked.settings):
                continue
            self._check_hashes(locked)
            if not (self.may_relax and (compiled := self._compiled_archives(locked))):
                return locked
            self.bar_building(compiled)

    def bar_building(self, names: Sequence[str]) -> None:
        log.info("looking for versions that have wheels: %s", ", ".join(names))
        options = self.record.pypi_options
        self.record = replace(self.record, pypi_options={**options, "no-build": [*options.get("no-build", ()), *names]})

    def change(self, platform: str, edit: Callable[[FittedRequirement], FittedRequirement | None]) -> None:
        """Edit one platform's PyPI requirements. One for which `edit` gives None is dropped."""
        rows = (
            edit(each) if (each.platform, each.kind) == (platform, "pypi") else each
            for each in self.record.requirements
        )
        self.record = replace(self.record, requirements=list(filter(None, rows)))

    def agree_with_conda(self) -> dict[str, list[Spec]]:
        """Relax the PyPI requirements that conda's packages contradict, and return the conda specs by platform."""
        conda, agreed = {}, []
        for platform, solver in self.solvers.items():
            some, conda[platform] = solver.reconcile(self._on_platform(platform))
            agreed += some
        self.record = replace(self.record, requirements=agreed)
        return conda

    def _on_platform(self, platform: str) -> list[FittedRequirement]:
        return [fitted for fitted in self.record.requirements if fitted.platform == platform]

    def additions(self, only: Sequence[str] | None = None) -> Additions:
        """Return what the manifest gets. `only` names the PyPI requirements to keep."""
        conda = self.agree_with_conda()
        kept = [fitted for fitted in self._locked_on_pypi() if only is None or fitted.name in only]
        pypi = {
            platform: {fitted.name: _manifest_entry(fitted) for fitted in kept if fitted.platform == platform}
            for platform in conda
        }
        options = self.record.pypi_options if kept else {}
        return Additions(conda=conda, pypi=pypi, channels=self.record.channels, pypi_options=options)

    def _locked_on_pypi(self) -> list[FittedRequirement]:
        return [fitted for fitted in self.record.requirements if fitted.kind == "pypi" and fitted.status == "locked"]

    def ask_for_less(
        self, error: ProvisionError, attempt: Callable[[Additions], object], *, one_at_a_time: bool = False
    ) -> bool:
        """Relax the requirements that a failure points to. Return False if they are not what failed."""
        failure = parse_lock_failure(error.detail or error.findings[0].evidence)
        platforms = [failure.platform] if failure.platform in self.solvers else list(self.solvers)
        if self._hold_conda_back(failure, platforms) or (self.may_relax and self._relax_conda_pin(failure, platforms)):
            return True
        if not self._locked_on_pypi():
            return False
        waits = error.findings[0].cause == "lock-needs-install"
        if not self.may_relax or (
            isinstance(error, BadInput) and not waits and not any(fitted.source for fitted in self._locked_on_pypi())
        ):
            return False
        candidates = [fitted for fitted in self._locked_on_pypi() if fitted.platform in platforms]
        if waits:
            blamed = list(filter(self._may_need_building, candidates))
        else:
            blamed = [fitted for name in failure.mentions for fitted in candidates if fitted.name == name]
        capped = [fitted for fitted in blamed if waits or is_capped(fitted)]
        if one_at_a_time:
            # A checked wheel can only be left out, so a plain pin gives way first.
            capped = sorted(capped, key=lambda fitted: not (fitted.hashes or fitted.source))[-1:]
        names = {fitted.name for fitted in capped or blamed[-1:]} or self._first_to_fail(attempt)
        if not names:
            return False
        log.log(
            logging.DEBUG if one_at_a_time else logging.INFO,
            "locking again, with less asked of %s",
            ", ".join(sorted(names)),
        )
        mended = [
            (replace(fitted, status="waiting", why=WAITS) if waits else self._relax(fitted, failure))
            if fitted.name in names and fitted in (candidates if blamed else self._locked_on_pypi())
            else fitted
            for fitted in self.record.requirements
        ]
        self.record = replace(self.record, requirements=mended)
        return True

    def _may_need_building(self, fitted: FittedRequirement) -> bool:
        """Guess whether pixi would have to build it or one of its dependencies, since pixi does not say which."""
        if fitted.source:
            return not any(value.endswith(".whl") for value in fitted.source.values())
        solver = self.solvers[fitted.platform]
        return self.index.leads_to_archive(fitted, solver.stack.python, [pypi_name(pin.name) for pin in solver.pins])

    def _relax(self, fitted: FittedRequirement, failure: LockFailure) -> FittedRequirement:
        python = self.solvers[fitted.platform].stack.python
        why = "it conflicts with the stack or with other requirements"
        if failure.needs_other_torch:
            why = "it needs another torch"
        elif failure.lacks_wheel or failure.build_failed:
            why = "it, or a package that it needs, has no wheel that fits and does not build"
        if fitted.source or fitted.hashes:
            return leave_out(fitted, why)
        return relax(
            fitted, why, lambda limits: not limits or self.index.has_wheel(fitted.name, limits, fitted.platform, python)
        )

    def _hold_conda_back(self, failure: LockFailure, platforms: Sequence[str]) -> bool:
        """Limit a conda package to the versions that a PyPI package needs, and return whether any was."""
        held: list[FittedRequirement] = []
        for platform in platforms:
            solver = self.solvers[platform]
            here = self._on_platform(platform)
            specs = solver.reconcile(here)[1]
            packages = solver.solve(specs) or {}
            in_conda = {pypi_name(name): name for name in packages if not is_stack_package(name, "conda")}
            for parent, needed, limits in failure.dependencies:
                name = in_conda.get(needed)
                if not name or any((fitted.name, fitted.version) == (name, limits) for fitted in here):
                    continue
                spec = spec_of(name, limits)
                if not spec.allows(packages[name].version) and solver.solve([*specs, spec]):
                    held.append(
                        FittedRequirement(
                            name=name, kind="conda", platform=platform, place=parent, asked=limits, version=limits
                        )
                    )
                    break
        self.record = replace(self.record, requirements=[*self.record.requirements, *held])
        return bool(held)

    def _relax_conda_pin(self, failure: LockFailure, platforms: Sequence[str]) -> bool:
        """Relax a conda package's pin that the stack's wheels, or a package with no pin of its own, contradict."""
        pinned = {fitted.name for fitted in self._locked_on_pypi() if is_capped(fitted)}
        for parent, needed, limits in failure.dependencies:
            for fitted in self.record.requirements:
                is_pin = (fitted.kind, fitted.status) == ("conda", "locked") and fitted.version not in ("", limits)
                is_of_stack = is_stack_package(canonicalize_name(name_in(parent)), "pypi")
                if (
                    is_pin
                    and pypi_name(fitted.name) == needed
                    and fitted.platform in platforms
                    and (is_of_stack or pinned.isdisjoint(failure.mentions))
                ):
                    solver = self.solvers[fitted.platform]
                    why = f"{name_in(parent)} needs {needed}{limits}"
                    fits = solver.solve([spec_of(fitted.name, limits)]) and not fitted.why
                    relaxed = replace(fitted, version=limits, why=why) if fits else leave_out(fitted, why)
                    rows = [relaxed if each == fitted else each for each in self.record.requirements]
                    self.record = replace(self.record, requirements=rows)
                    return True
        return False

    def constrain(self, picks: Picks, settings: Settings) -> bool:
        """Turn each constraint that a resolution breaks into a requirement, and return whether any was."""
        before = self.record.requirements
        for limit in (*self.constraints, *self._unstated_limits(picks, settings)):
            key, python = (limit.platform, limit.name), self.solvers[limit.platform].stack.python
            present = picks[limit.platform].get(limit.name, Picked("")).version
            if key in self._constrained or not present or spec_of(limit.name, limit.version).allows(present):
                continue
            self._constrained.add(key)
            old = next((fitted for fitted in self._locked_on_pypi() if (fitted.platform, fitted.name) == key), None)
            new = replace(old, version=f"{old.version},{limit.version}".lstrip(","), why=limit.why) if old else limit
            if not self.index.has_wheel(new.name, new.version, new.platform, python):
                old, new = None, leave_out(limit, "no such version has a wheel that fits")
            self.record = replace(
                self.record, requirements=[*(fitted for fitted in self.record.requirements if fitted != old), new]
            )
        return self.record.requirements != before

    def _unstated_limits(self, picks: Picks, settings: Settings) -> Iterator[FittedRequirement]:
        """Yield the limits that the catalogue knows and that packages' metadata leaves out."""
        for platform, some in picks.items():
            limit = partial(FittedRequirement, kind="pypi", platform=platform)
            stack = replace(self.solvers[platform].stack, gpus=settings.request.gpus)
            for name, picked in some.items():
                package, release = settings.known.special(name), parse_release(picked.version)
                if package and package.limits and release and not (package.kernels or is_stack_package(name, "pypi")):
                    wanted = Wanted.of(package, Requirement(name), stack, keep_variant=True)
                    offered = (
                        [] if wanted.allows(release) else self.index.wheels(wanted.name, "", platform, stack.python)
                    )
                    if newest := max(filter(wanted.allows, (file.release for file in offered)), default=None):
                        why = f"{name} {release} is for another torch or CUDA"
                        yield limit(name=wanted.name, place=name, version=f"=={newest}", why=why)
                if needs_numpy_1(name, version(picked.version)):
                    yield limit(
                        name="numpy", place=name, version="<2", why=f"{name} {release} loads only beside NumPy 1"
                    )

    def _check_hashes(self, locked: Locked) -> None:
        """Raise if a package that only others require lacks the hash that a constraint gives it."""
        for limit in filter(lambda limit: limit.hashes, self.constraints):
            for name, wheel in locked.lock.wheels[limit.platform].items():
                if canonicalize_name(name) == limit.name and f"sha256:{wheel.sha256}" not in limit.hashes:
                    place = wheel.location.removeprefix("direct+").partition("#")[0]
                    url = place if "://" in place else (locked.project.root / place).as_uri()
                    self.index.client.transport.copy(url, limit.hashes)

    def _first_to_fail(self, attempt: Callable[[Additions], object]) -> set[str]:
        """Find by halving the requirement that breaks the lock. Return none if it fails without them all."""
        names = list(dict.fromkeys(fitted.name for fitted in self._locked_on_pypi()))
        names.sort(key=lambda name: name not in self._known_good)
        locks, fails = len(self._known_good.intersection(names[:-1])) or -1, len(names)
        while fails - locks > 1:
            count = (locks + fails) // 2
            try:
                attempt(self.additions(names[:count]))
                locks = count
            except ProvisionError as error:
                if not _may_be_a_requirements_fault(error):
                    raise
                fails = count
        self._known_good.update(names[: max(locks, 0)])
        return {names[fails - 1]} if fails else set()

    def _compiled_archives(self, locked: Locked) -> list[str]:
        """Return the locked archives that pixi would compile while it installs, where one failure stops it."""
        barred = self.record.pypi_options.get("no-build", ())
        users = {name for platform in locked.plans for name in user_names(locked.manifest, locked.settings, platform)}
        archives = {
            canonicalize_name(name): wheel.version
            for wheels in locked.lock.wheels.values()
            for name, wheel in wheels.items()
            if re.match(r"https?://.*\.(tar\.gz|zip|tar\.bz2)(#|$)", wheel.location) and self._locked_on_pypi()
        }
        return [
            name for name in sorted(set(archives) - {*users, *barred}) if self.index.may_not_build(name, archives[name])
        ]


def _picks_of(locked: Locked) -> Picks:
    return {
        platform: {pypi_name(name): Picked(package.version) for name, package in locked.lock.packages[platform].items()}
        | {name: Picked(release) for name, release in locked.wheel_versions(platform).items()}
        for platform in locked.plans
    }


def _may_be_a_requirements_fault(error: ProvisionError) -> bool:
    """Return whether a requirement could be the cause. A failed build's own output can read like a network's fault."""
    if error.findings[0].cause in _OTHER_CAUSES:
        return False
    return isinstance(error, NoStack | CheckFailed | BadInput) or parse_lock_failure(error.detail).build_failed


def _manifest_entry(fitted: FittedRequirement) -> Any:
    table = {
        **(fitted.source or {"version": fitted.version or "*"}),
        **({"extras": list(fitted.extras)} if fitted.extras else {}),
    }
    return table["version"] if list(table) == ["version"] else table
