"""Locking with pixi until it succeeds, giving up as little of the repository's requirements as it takes."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.utils import canonicalize_name

from provisioner.errors import BadInput, CheckFailed, NoStack, ProvisionError
from provisioner.project.editing import Additions, user_names
from provisioner.project.locked import Locked
from provisioner.project.requirements import FittedRequirement, RepositoryRecord
from provisioner.requirements.conda import CondaSolver, spec_of
from provisioner.requirements.names import is_capped, is_stack_package, leave_out, pypi_name, relax
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.specs import Spec
from provisioner.rules.known_packages import needs_numpy_1
from provisioner.rules.versions import version

log = logging.getLogger(__name__)

Attempt = Callable[[Additions], Locked]

_DEPENDS = re.compile(r"(\S+) depends on ([\w.-]+)([<>=!~][\w.*<>=!~,]*[\w*])")
_NOT_THEIRS = ("edited-meanwhile", "damaged-environment", "credential-in-url", "hash-mismatch", "private-package")
_BUILD_FAILED = re.compile(r"(?i)failed to build|build backend (returned|failed)")
_WAITS = "pixi has to install the environment to lock it, and --no-install forbids that"


@dataclass(kw_only=True)
class Locking:
    record: RepositoryRecord
    sides: Mapping[str, CondaSolver]
    index: IndexFitter
    give_way: bool
    """Whether requirements are relaxed. Otherwise a conflict is the new package's fault, and an error."""
    constraints: Sequence[FittedRequirement] = ()
    _constrained: set[tuple[str, str]] = field(default_factory=set)
    _innocent: set[str] = field(default_factory=set)
    """Those that have locked together."""

    def lock(self, attempt: Attempt) -> Locked:
        while True:
            try:
                locked = attempt(self._additions())
            except ProvisionError as error:
                if not (_may_be_theirs(error) and self._pypi() and self._mend(error, attempt)):
                    raise
                continue
            if self.give_way and self._constrain(locked):
                continue
            self._check_hashes(locked)
            if not (self.give_way and (compiled := self._compiled_archives(locked))):
                return locked
            log.info("looking for versions that have wheels: %s", ", ".join(compiled))
            options = self.record.pypi_options
            self.record = replace(
                self.record, pypi_options={**options, "no-build": [*options.get("no-build", ()), *compiled]}
            )

    def agree_with_conda(self) -> dict[str, list[Spec]]:
        """Relax the PyPI requirements that conda's packages contradict, and return the conda specs by platform."""
        conda, agreed = {}, []
        for platform, side in self.sides.items():
            some, conda[platform] = side.share(self._on(platform))
            agreed += some
        self.record = replace(self.record, requirements=agreed)
        return conda

    def _on(self, platform: str) -> list[FittedRequirement]:
        return [taken for taken in self.record.requirements if taken.platform == platform]

    def _additions(self, only: Sequence[str] | None = None) -> Additions:
        """Return what the manifest gets. `only` names the PyPI requirements to keep."""
        conda = self.agree_with_conda()
        kept = [taken for taken in self._pypi() if only is None or taken.name in only]
        pypi = {
            platform: {taken.name: _entry(taken) for taken in kept if taken.platform == platform} for platform in conda
        }
        options = self.record.pypi_options if kept else {}
        return Additions(conda=conda, pypi=pypi, channels=self.record.channels, pypi_options=options)

    def _pypi(self) -> list[FittedRequirement]:
        return [taken for taken in self.record.requirements if taken.kind == "pypi" and taken.status == "locked"]

    def _mend(self, error: ProvisionError, attempt: Attempt) -> bool:
        """False where the repository's requirements are not what failed."""
        account = " ".join((error.detail or error.findings[0].evidence).split())
        named = re.search(r"for platform '([\w-]+)'", account)
        platforms = [named[1]] if named and named[1] in self.sides else list(self.sides)
        if self._hold_conda_back(account, platforms):
            return True
        waits = error.findings[0].cause == "lock-needs-install"
        if not self.give_way or (
            isinstance(error, BadInput) and not waits and not any(taken.source for taken in self._pypi())
        ):
            return False
        candidates = [taken for taken in self._pypi() if taken.platform in platforms]
        blamed = (
            self._need_building(candidates)
            if waits
            else _mentioned(candidates, account.split("Caused by", 1)[-1].partition("diagnostic help")[0])
        )
        capped = [taken for taken in blamed if waits or is_capped(taken)]
        names = {taken.name for taken in capped or blamed[-1:]} or self._first_to_fail(attempt)
        if not names:
            return False
        log.info("locking again, with less asked of %s", ", ".join(sorted(names)))
        mended = [
            (replace(taken, status="waiting", why=_WAITS) if waits else self._relaxed(taken, account))
            if taken.name in names and taken in (candidates if blamed else self._pypi())
            else taken
            for taken in self.record.requirements
        ]
        self.record = replace(self.record, requirements=mended)
        return True

    def _need_building(self, candidates: Sequence[FittedRequirement]) -> list[FittedRequirement]:
        """pixi does not say which package it would have to build."""

        def needs(taken: FittedRequirement) -> bool:
            side = self.sides[taken.platform]
            if taken.source:
                return not any(value.endswith(".whl") for value in taken.source.values())
            return self.index.leads_to_archive(taken, side.stack.python, [pypi_name(pin.name) for pin in side.pins])

        return list(filter(needs, candidates))

    def _relaxed(self, taken: FittedRequirement, account: str) -> FittedRequirement:
        python = self.sides[taken.platform].stack.python
        why = "it conflicts with the stack or with other requirements"
        if re.search(r"depends on torch[<>=~]", account):
            why = "it needs another torch"
        elif "no usable wheels" in account or _BUILD_FAILED.search(account):
            why = "it, or a package that it needs, has no wheel that fits and does not build"
        if taken.source or taken.hashes:
            return leave_out(taken, why)
        return relax(
            taken, why, lambda limits: not limits or self.index.has_wheel(taken.name, limits, taken.platform, python)
        )

    def _hold_conda_back(self, account: str, platforms: Sequence[str]) -> bool:
        """Where a PyPI package needs another version of one that conda installs, and conda has that version."""
        held: list[FittedRequirement] = []
        for platform in platforms:
            side = self.sides[platform]
            here = self._on(platform)
            specs = side.share(here)[1]
            packages = side.solve(specs) or {}
            in_conda = {pypi_name(name): name for name in packages if not is_stack_package(name, "conda")}
            for parent, needed, limits in _DEPENDS.findall(account):
                name = in_conda.get(canonicalize_name(needed))
                if not name or any((taken.name, taken.version) == (name, limits) for taken in here):
                    continue
                spec = spec_of(name, limits)
                if not spec.allows(packages[name].version) and side.solve([*specs, spec]):
                    held.append(
                        FittedRequirement(
                            name=name, kind="conda", platform=platform, place=parent, asked=limits, version=limits
                        )
                    )
                    break
        self.record = replace(self.record, requirements=[*self.record.requirements, *held])
        return bool(held)

    def _constrain(self, locked: Locked) -> bool:
        """Where the lock breaks a limit on a package that only others require, that limit becomes a requirement."""
        before = self.record.requirements
        for limit in (*self.constraints, *_unstated_limits(locked)):
            key, python = (limit.platform, limit.name), self.sides[limit.platform].stack.python
            present = _locked_version(locked, *key)
            if key in self._constrained or not present or spec_of(limit.name, limit.version).allows(present):
                continue
            self._constrained.add(key)
            old = next((taken for taken in self._pypi() if (taken.platform, taken.name) == key), None)
            new = replace(old, version=f"{old.version},{limit.version}".lstrip(","), why=limit.why) if old else limit
            if not self.index.has_wheel(new.name, new.version, new.platform, python):
                old, new = None, leave_out(limit, "no such version has a wheel that fits")
            self.record = replace(
                self.record, requirements=[*(taken for taken in self.record.requirements if taken != old), new]
            )
        return self.record.requirements != before

    def _check_hashes(self, locked: Locked) -> None:
        """A constraint's hashes hold for a package that only others require, too."""
        for limit in filter(lambda limit: limit.hashes, self.constraints):
            for name, wheel in locked.lock.wheels[limit.platform].items():
                if canonicalize_name(name) == limit.name and f"sha256:{wheel.sha256}" not in limit.hashes:
                    place = wheel.location.removeprefix("direct+").partition("#")[0]
                    url = place if "://" in place else (locked.project.root / place).as_uri()
                    self.index.index.transport.copy(url, limit.hashes)

    def _first_to_fail(self, attempt: Attempt) -> set[str]:
        """By halving, for a failure that names no requirement. Empty where the lock fails without any of them."""
        names = list(dict.fromkeys(taken.name for taken in self._pypi()))
        names.sort(key=lambda name: name not in self._innocent)
        locks, fails = len(self._innocent.intersection(names[:-1])) or -1, len(names)
        while fails - locks > 1:
            count = (locks + fails) // 2
            try:
                attempt(self._additions(names[:count]))
                locks = count
            except ProvisionError as error:
                if not _may_be_theirs(error):
                    raise
                fails = count
        self._innocent.update(names[: max(locks, 0)])
        return {names[fails - 1]} if fails else set()

    def _compiled_archives(self, locked: Locked) -> list[str]:
        """pixi would compile these while it installs, and one failure would stop it."""
        barred = self.record.pypi_options.get("no-build", ())
        users = {name for platform in locked.plans for name in user_names(locked.manifest, locked.settings, platform)}
        archives = {
            canonicalize_name(name): wheel.version
            for wheels in locked.lock.wheels.values()
            for name, wheel in wheels.items()
            if re.match(r"https?://.*\.(tar\.gz|zip|tar\.bz2)(#|$)", wheel.location) and self._pypi()
        }
        return [
            name for name in sorted(set(archives) - {*users, *barred}) if self.index.may_not_build(name, archives[name])
        ]


def _locked_version(locked: Locked, platform: str, name: str) -> str:
    wheels = {str(canonicalize_name(spelled)): wheel for spelled, wheel in locked.lock.wheels[platform].items()}
    package = wheels.get(name) or locked.lock.packages[platform].get(name)
    return package.version if package else ""


def _unstated_limits(locked: Locked) -> Iterator[FittedRequirement]:
    for platform, wheels in locked.lock.wheels.items():
        for name, wheel in wheels.items():
            if needs_numpy_1(name, version(wheel.version)):
                why = f"{name} {wheel.version} loads only beside NumPy 1"
                yield FittedRequirement(name="numpy", kind="pypi", platform=platform, place=name, version="<2", why=why)


def _may_be_theirs(error: ProvisionError) -> bool:
    """Whether a requirement could be the cause. A failed build's own output can read like a network's fault."""
    if error.findings[0].cause in _NOT_THEIRS:
        return False
    return isinstance(error, NoStack | CheckFailed | BadInput) or bool(_BUILD_FAILED.search(error.detail))


def _mentioned(candidates: Sequence[FittedRequirement], account: str) -> list[FittedRequirement]:
    """In the order of their last mention. The resolver ends with the requirement that it could not meet."""
    words = {canonicalize_name(word.rstrip(".")): at for at, word in enumerate(re.findall(r"[\w.-]+", account))}
    return sorted(
        (taken for taken in candidates if taken.name in words), key=lambda taken: words[canonicalize_name(taken.name)]
    )


def _entry(taken: FittedRequirement) -> Any:
    table = {
        **(taken.source or {"version": taken.version or "*"}),
        **({"extras": list(taken.extras)} if taken.extras else {}),
    }
    return table["version"] if list(table) == ["version"] else table
