"""Settle the requirements' conflicts from metadata, so that pixi, which takes far longer, locks at its first try."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from packaging.requirements import Requirement as Parsed
from packaging.utils import canonicalize_name

from provisioner.errors import BadInput, NoStack
from provisioner.extensions.fetch import pin, sources_of
from provisioner.project.editing import Additions
from provisioner.project.manifest import Manifest, declared_requirements
from provisioner.requirements.fitting import Fitting
from provisioner.requirements.locking import WAITS, Locking, Picks
from provisioner.requirements.names import leave_out, pypi_name
from provisioner.requirements.pypi import LockSources
from provisioner.requirements.uv import Picked, Unresolved, Uv
from provisioner.requirements.uv_errors import parse_lock_failure
from provisioner.resolve.search import Resolution
from provisioner.rules.requirement_syntax import parse_release, select_for_platform
from provisioner.rules.stack import is_stack_package
from provisioner.scan.package import Package
from provisioner.scan.requirements import Requirement
from provisioner.sources.extension import Archive
from provisioner.sources.index import File

log = logging.getLogger(__name__)

MOST_ROUNDS = 300


def settle(
    locking: Locking, fitting: Fitting, manifest: Manifest, resolution: Resolution, *, may_install: bool
) -> None:
    """Relax, add and record until uv resolves them. Whatever it cannot settle is left to pixi's own attempts."""
    index = fitting.index.client
    if index.offline or not (any(each.kind == "pypi" for each in locking.record.requirements) and index.order):
        return
    with tempfile.TemporaryDirectory(prefix="pv", ignore_cleanup_errors=True) as scratch:
        uv = Uv(index=index, scratch=Path(scratch))
        settling = _Settling(locking, fitting, manifest, resolution, uv, may_install)
        for _ in range(MOST_ROUNDS):
            if not settling.round():
                return


class _Changed(Exception):
    """The requirements have changed, so they have to be resolved again."""


class _LeftToPixi(Exception):
    """uv failed for a reason that says nothing of the requirements."""


@dataclass
class _Settling:
    locking: Locking
    fitting: Fitting
    manifest: Manifest
    resolution: Resolution
    uv: Uv
    may_install: bool
    _given: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """By platform, the versions that conda or PyTorch's own index provides."""
    _seen: set[tuple[str, ...]] = field(default_factory=set)

    def round(self) -> bool:
        """Resolve once, and return whether anything was changed that calls for another round."""
        try:
            try:
                picks = self._attempt(self.locking.additions(), follow_up=True)
            except NoStack as conflict:
                return self.locking.ask_for_less(conflict, self._attempt, one_at_a_time=True)
        except _Changed:
            return True
        except _LeftToPixi as failure:
            log.debug("%s", failure)
            return False
        if self.locking.constrain(picks, self.fitting.cuda.settings):
            return True
        self.locking.resolved = {
            platform: {name: each.version for name, each in some.items() if self._is_from_index(name, platform)}
            for platform, some in picks.items()
        }
        return False

    def _is_from_index(self, name: str, platform: str) -> bool:
        return name not in self._given[platform] and name not in self.fitting.users[platform]

    def _attempt(self, additions: Additions, *, follow_up: bool = False) -> Picks:
        settings, picks = self.fitting.cuda.settings, {}
        sources = LockSources(
            index=self.uv.index, manifest=self.manifest, settings=settings, resolution=self.resolution
        )
        additions = sources.add_to(additions)
        for platform in self.resolution.choices:
            picks[platform] = self._resolve(platform, additions)
            before = self.locking.record
            for name, picked in picks[platform].items() if follow_up else ():
                self._follow_up(name, picked, platform)
            if self.locking.record != before:
                raise _Changed
        return picks

    def _resolve(self, platform: str, additions: Additions) -> dict[str, Picked]:
        choice, solver = self.resolution.choices[platform], self.locking.solvers[platform]
        conda = solver.solve(additions.conda.get(platform, ())) or choice.packages
        with_python = {
            name: each for name, each in conda.items() if any(need.split()[0] == "python" for need in each.depends)
        }
        given = {pypi_name(name): each.version for name, each in with_python.items() if parse_release(each.version)}
        given |= {each.name: each.version.removeprefix("==") for each in choice.wheels if each.index}
        given.pop("", None)
        self._given[platform] = given
        wanted = [self._as_line(name, entry) for name, entry in additions.pypi.get(platform, {}).items()]
        wanted += [each.name + each.version.strip("*") for each in choice.wheels if not each.index]
        own = select_for_platform(declared_requirements(self.manifest, platform), platform, choice.stack.python)
        wanted += [
            str(each) for each in own if not (each.url or canonicalize_name(each.name) in self.uv.index.indexes.pinned)
        ]
        no_build = additions.pypi_options.get("no-build", ())
        while True:
            try:
                return self.uv.resolve(wanted, choice.stack, self.fitting.index.glibc, given, no_build)
            except Unresolved as error:
                self._explain(str(error), platform)

    def _explain(self, output: str, platform: str) -> None:
        """Return where uv only lacked an archive's metadata, which it now has. Otherwise raise."""
        failure = parse_lock_failure(output)
        if failure.unbuilt and failure.unbuilt[0] not in self.uv.metadata:
            package = self._sources(*failure.unbuilt)
            self.uv.metadata[failure.unbuilt[0]] = package.requirements if package else []
            return
        if "No solution found" not in output:
            raise _LeftToPixi(output)
        if failure.glibc and self.fitting.allow_glibc(failure.glibc, platform):
            self.locking.index = self.fitting.index
            raise _Changed
        for parent, needed in failure.edges:
            if needed in failure.absent and self._is_ours_to_get(needed) and self._first(platform, "absent", parent):
                self._require(needed, parent, platform)
                self._lift(parent, "", platform, needed)
        raise NoStack("the requirements conflict", detail=f"for platform '{platform}' Caused by {output}")

    def _follow_up(self, name: str, picked: Picked, platform: str) -> None:
        """Deal with a package that pixi would get wrong, or could not build. Raise _Changed if there is one."""
        fitting, rows = self.fitting, [each for each in self.locking.record.requirements if each.platform == platform]
        if not self._is_from_index(name, platform) or is_stack_package(name, "pypi"):
            return
        if fitting.cuda.package(name) and not any(
            fitting.cuda.family(each.name) == fitting.cuda.family(name) for each in rows
        ):
            package = fitting.cuda.package(name)
            if (
                package
                and (package.kernels or package.on_index)
                and not package.is_variant(name)
                and not self._is_built(name, platform)
                and self._first(platform, "known", name)
            ):
                self._require(name, next(iter(self.uv.parents(name)), name), platform)
                raise _Changed
        locked_as_itself = any(each.name == name and each.status == "locked" for each in rows)
        in_its_place = any(fitting.cuda.family(each.name) == name and each.status == "locked" for each in rows)
        if not locked_as_itself and (self._is_built(name, platform) or in_its_place):
            for parent in self.uv.parents(name):
                if self._first(platform, "lifted", parent):
                    self._lift(parent, self._version_of(parent, platform), platform, name)
        elif picked.is_archive and self._first(platform, "archive", name):
            self._take_archive(name, picked, platform)

    def _take_archive(self, name: str, picked: Picked, platform: str) -> None:
        index = self.fitting.index
        package = self._sources(name, picked.version)
        if index.has_compiled_wheels(name) and not (package and package.builds_with_torch):
            self.locking.bar_building([name])
            raise _Changed
        if package and package.is_extension:
            self.locking.change(platform, lambda each: None if each.name == name else each)
            self._fit(platform, None, (name, Archive(f"{name}=={picked.version}")))
            raise _Changed
        if name in self.uv.metadata and not self.may_install:
            waiting = self._ancestors(name)
            self.locking.change(
                platform, lambda each: replace(each, status="waiting", why=WAITS) if each.name in waiting else each
            )

    def _require(self, text: str, parent: str, platform: str) -> None:
        """Fit a package that another one requires as if the repository had named it."""
        parsed = Parsed(text)
        wheel = self._pure_wheel(parent, self._version_of(parent, platform), platform)
        needs = (self.fitting.index.client.requirements(wheel) or []) if wheel else []
        limits = parsed.specifier or next(
            (each.specifier for each in needs if canonicalize_name(each.name) == parsed.name), ""
        )
        self._fit(platform, Requirement(kind="pypi", name=parsed.name, version=str(limits), place=parent))

    def _lift(self, parent: str, release: str, platform: str, needed: str) -> None:
        """Take a package out of pixi's hands, since pixi would install the index's `needed` along with it."""
        rows = [each for each in self.locking.record.requirements if (each.platform, each.name) == (platform, parent)]
        wheel = self._pure_wheel(parent, release or self._version_of(parent, platform), platform)
        if not wheel and not self._sources(parent, release):
            why = f"it requires {needed}, which pixi would take from the index"
            self.locking.change(platform, lambda each: leave_out(each, why) if each in rows else each)
            raise _Changed
        _announce_lift(parent, needed)
        client = self.fitting.index.client
        exact = f"{parent}=={wheel.release if wheel else release}"
        source = Archive(exact, client.sha256(wheel), is_wheel=True) if wheel else Archive(exact)
        self.locking.change(platform, lambda each: None if each in rows else each)
        self._fit(platform, None, (parent, source))
        raise _Changed

    def _fit(self, platform: str, requirement: Requirement | None, archive: tuple[str, Archive] | None = None) -> None:
        self.fitting.results = list(self.locking.record.requirements)
        self.fitting.add(platform, requirement, archive)
        self.locking.record = replace(self.locking.record, requirements=self.fitting.results)

    def _ancestors(self, name: str) -> list[str]:
        found = [name]
        for each in found:
            found += [parent for parent in self.uv.parents(each) if parent not in found]
        return found

    def _version_of(self, name: str, platform: str) -> str:
        """Return a package's version in the last resolution, or else the limits that the requirements set on it."""
        if picked := self.uv.last.get(name):
            return picked.version
        rows = (each for each in self.locking.record.requirements if (each.platform, each.name) == (platform, name))
        return next((each.version for each in rows), "")

    def _pure_wheel(self, name: str, release: str, platform: str) -> File | None:
        limits = f"=={release}" if release[:1].isdigit() else release
        wheels = self.fitting.index.wheels(name, limits, platform, self.resolution.choices[platform].stack.python)
        newest = max((wheel.release for wheel in wheels), default=None)
        return next(
            (each for each in wheels if each.release == newest and all(tag.platform == "any" for tag in each.tags)),
            None,
        )

    def _sources(self, name: str, release: str) -> Package | None:
        client = self.fitting.index.client
        try:
            return Package.at(sources_of(pin(Archive(f"{name}=={release}" if release else name), client), client))
        except BadInput:
            return None

    def _is_built(self, name: str, platform: str) -> bool:
        fetched, family = self.fitting.fetched, self.fitting.cuda.family
        built = (each.name for each in fetched.kept() if platform in (each.platforms or [platform]))
        return family(name) in {family(canonicalize_name(each)) for each in (*built, fetched.own_name)}

    def _is_ours_to_get(self, name: str) -> bool:
        return bool(self.fitting.cuda.package(name)) or any(
            self._is_built(name, each) for each in self.resolution.choices
        )

    def _first(self, *key: str) -> bool:
        """Tell whether this is the first time that a step is taken, so that no round repeats another."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _as_line(self, name: str, entry: str | Mapping[str, object]) -> str:
        table = {"version": entry} if isinstance(entry, str) else entry
        extras = table.get("extras")
        start = name + (f"[{','.join(extras)}]" if isinstance(extras, list) else "")
        if "git" in table:
            below = f"#subdirectory={table['subdirectory']}" if "subdirectory" in table else ""
            return f"{start} @ git+{table['git']}@{table.get('rev', 'HEAD')}{below}"
        if "path" in table:
            return f"{start} @ {(self.manifest.project.root / str(table['path'])).as_uri()}"
        return f"{start} @ {table['url']}" if "url" in table else start + str(table["version"]).removeprefix("*")


@cache
def _announce_lift(parent: str, needed: str) -> None:
    """Say it once, although each round of repairs settles the requirements again."""
    log.info("%s is recorded as an extension, since it requires %s, which is not locked from the index", parent, needed)
