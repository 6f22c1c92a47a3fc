"""The one loop that builds extensions, and what it needs to know of a project."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from provisioner import process
from provisioner.errors import AlreadyReported, NetworkOrDisk, ProvisionError
from provisioner.extensions import compile_commands
from provisioner.extensions.cache.freshness import current
from provisioner.extensions.request import Built, Destination, Options, destination, log_path
from provisioner.extensions.targets import empty_submodule_paths, empty_submodules, is_named, name_of, repository_of
from provisioner.findings import Finding
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.project.locked import Locked, host_plan
from provisioner.project.manifest import for_platform
from provisioner.project.project import Project, subtable
from provisioner.project.requirements import RepositoryRecord, read_repository_record
from provisioner.project.settings import Settings
from provisioner.sources.extension import Extension, Folder
from provisioner.state import digest
from provisioner.workflows.context import Reporter
from provisioner.workflows.indexes import read_indexes

if TYPE_CHECKING:
    from provisioner.machine.environment import Environment
    from provisioner.workflows.named import ByName

log = logging.getLogger(__name__)

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class BuildPlan:
    extensions: Sequence[Extension]
    options: Options
    activate: Callable[[Extension], "Environment"]
    """Returns the environment to compile an extension in. Slow, so it is called only if one has to be built."""
    by_name: "ByName | None" = None
    """Gets the packages that are only named, and those that an extension requires."""
    prefix: Path | None = None
    """A project's environment, where a build can be seen to be current without activating it."""
    to: Destination | None = None
    """By default each extension is installed as it says."""
    ordinary: Sequence[str] = ()
    """What a requirements file lists beside the extensions."""
    finish: Callable[["BuildPlan", Sequence[tuple[Extension, Built]]], None] | None = None
    """The last step, once all are installed."""

    def current(self, extension: Extension) -> Built | None:
        return current(self.prefix, extension, self.options) if self.prefix else None


def recorded_plan(locked: Locked, prefix: Path, activate: Callable[[], "Environment"], options: Options) -> BuildPlan:
    """Plan to build a project's recorded extensions."""
    # Only activation tells which compilers Windows or an installed toolkit gives, and what the user's own scripts set.
    computed = any(table.get("scripts") or "$" in str(table.get("env")) for table in _own_activation(locked))
    predictable = not (computed or WINDOWS or host_plan(locked).toolkit == "system")
    once = cache(activate)
    return BuildPlan(
        extensions=locked.settings.extensions_for(host_platform()),
        options=recorded_options(locked, options),
        activate=lambda extension: once(),
        prefix=prefix if predictable else None,
    )


def project_options(project: Project, *, offline: bool) -> Options:
    return Options(
        root=project.root,
        logs=project.stack_state,
        offline=offline,
        shares_sources=len(project.stack_names()) > 1,
        command=_suggestion,
        indexes=partial(read_indexes, project),
    )


def recorded_options(locked: Locked, options: Options) -> Options:
    """Add what a project says of its recorded extensions. Requirements that the lock settles are not left to pip."""
    return replace(
        options,
        port=options.port or locked.settings.port,
        dependencies=options.dependencies and needs_pip(locked.settings, read_repository_record(locked.project)),
        recorded=True,
        known=locked.settings.known,
        stamp=digest([host_plan(locked), repr(_own_activation(locked))]),
    )


def needs_pip(settings: Settings, record: RepositoryRecord) -> bool:
    """Return whether the extensions may have requirements that the lock has not settled."""
    unread = not settings.requirements and not all(each.name in record.fetched.values() for each in settings.extensions)
    return unread or record.computed or bool(record.waiting)


def _own_activation(locked: Locked) -> list[Mapping[str, Any]]:
    features = locked.manifest.user_features()
    return [subtable(table, "activation") for feature in features for table in for_platform(feature, host_platform())]


def build_extensions(plan: BuildPlan, reporter: Reporter) -> list[Built]:
    """Build what is not current, and report each result as it comes. One failure does not stop the others."""
    if plan.ordinary and plan.by_name:
        from provisioner.workflows.requirement_files import install_ordinary

        install_ordinary(plan.ordinary, plan.by_name, reporter)
    known = list(takewhile(bool, map(plan.current, plan.extensions)))
    if len(known) == len(plan.extensions):
        for extension, built in zip(plan.extensions, filter(None, known), strict=True):
            reporter.built(extension, built, built.log)
        compile_commands.publish(plan.options)
        return list(filter(None, known))
    if plan.options.recorded:
        offer_submodules(plan.options.root, reporter, yes=False)
    builds = _Builds(plan, reporter, _in_build_order(plan) if plan.options.recorded else list(plan.extensions))
    while builds.pending:
        builds.get(builds.pending.pop(0))
    if not plan.to:
        compile_commands.publish(plan.options)
    if failures := builds.failures:
        summary = f"{len(failures)} of {len(builds.begun)} extensions failed: {', '.join(failures)}"
        total = Finding(cause="build-failed", summary=summary, evidence="the next run builds only what is not current")
        raise AlreadyReported(list(failures.values()), [total] if plan.options.recorded or builds.begun[1:] else [])
    if plan.finish:
        plan.finish(plan, builds.done)
    return [built for _, built in builds.done]


@dataclass
class _Builds:
    plan: BuildPlan
    reporter: Reporter
    pending: list[Extension]
    begun: list[Extension] = field(default_factory=list)
    done: list[tuple[Extension, Built]] = field(default_factory=list)
    failures: dict[str, ProvisionError] = field(default_factory=dict)

    def get(self, extension: Extension) -> None:
        """Install one extension, after any known CUDA packages that it requires, and report the result."""
        from provisioner.extensions.builder import build

        plan, options = self.plan, self.plan.options
        self.begun.append(extension)
        chosen = _or_failure(partial(self._choose, extension))
        if isinstance(chosen, Extension):
            extension, to = chosen, plan.to or destination(chosen)
            environment = plan.activate(extension)
            outcome = _or_failure(partial(build, environment, extension, to, options, self.reporter.findings))
        else:
            outcome = chosen
        self.reporter.built(extension, outcome, log_path(extension, options))
        if isinstance(outcome, ProvisionError):
            self.failures[name_of(extension)] = outcome
        else:
            self.done.append((extension, outcome))

    def _choose(self, extension: Extension) -> Built | Extension:
        by_name = self.plan.by_name
        if not by_name:
            # One that looked current may depend on a build before it.
            return self.plan.current(extension) or extension
        chosen = by_name.obtain(extension, self.pending, self._get_first) if is_named(extension) else extension
        if isinstance(chosen, Extension) and not self.plan.to:
            for needed in by_name.lacking_for(chosen):
                self._get_first(needed)
        return chosen

    def _get_first(self, needed: Extension) -> None:
        """Get a requirement now. A target that provides it moves up, and one that was begun is not tried again."""
        known = self.plan.options.known
        package = known.named(name_of(needed))
        if not any(known.named(name_of(other)) == package for other in self.begun):
            target = next((other for other in self.pending if known.named(name_of(other)) == package), None)
            self.pending = [other for other in self.pending if other is not target]
            self.get(target or needed)


def _or_failure(step: Callable[[], _T]) -> _T | ProvisionError:
    try:
        return step()
    except ProvisionError as error:
        return error
    except OSError as error:
        return NetworkOrDisk(f"{error.filename or 'a file'}: {error.strerror}", cause="disk")


def _in_build_order(plan: BuildPlan) -> list[Extension]:
    from provisioner.scan.repository import in_build_order, required_names
    from provisioner.scan.tree import Tree

    tree, sources = Tree(plan.options.root), enumerate(extension.source for extension in plan.extensions)
    needs = {at: required_names(tree, source.path) for at, source in sources if isinstance(source, Folder)}
    return in_build_order(plan.extensions, needs)


def offer_submodules(root: Path, reporter: Reporter, *, yes: bool, may_fetch: bool = True) -> list[Finding]:
    """Offer to fetch the empty submodules, and return findings for those left. No checked-out commit moves."""
    if not root.is_dir():
        return []
    top = repository_of(root)
    empty = [path for path in empty_submodule_paths(root) if (top / path).is_relative_to(root)]
    if not empty:
        return []
    question = f"These git submodules are empty: {', '.join(empty)}. Fetch them from where .gitmodules says?"
    if may_fetch and (top / ".git").exists() and (yes or reporter.confirm(question)):
        for path in empty:
            log.info("fetching the submodule %s", path)
            holder = next(folder for folder in (top / path).parents if (folder / ".git").exists())
            command = ["git", "submodule", "update", "--init", "--recursive", "--", os.path.relpath(top / path, holder)]
            result = process.run(command, cwd=holder, env={**os.environ, "GIT_TERMINAL_PROMPT": "0"})
            if not result.ok:
                log.warning("git could not fetch %s: %s", path, result.output.strip().rpartition("\n")[2])
    return empty_submodules(root)


def _suggestion(*more: str) -> str:
    """Write the command to suggest. Porting is recorded with `update`, so that a teammate builds the same."""
    return process.quote(["provision", *(["update", "--build"] if "--port" in more else ["build"]), *more])
