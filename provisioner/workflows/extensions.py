"""Building a project's recorded extensions: those that are not current, each after those that it requires."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provisioner import process
from provisioner.errors import CheckFailed, NetworkOrDisk, ProvisionError
from provisioner.extensions.cache.freshness import current
from provisioner.extensions.request import Built, Options, log_path
from provisioner.extensions.source_folder import empty_submodule_paths, empty_submodules, repository_of
from provisioner.extensions.targets import label
from provisioner.findings import Finding
from provisioner.install import installed
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.project.locked import Locked, host_plan
from provisioner.project.manifest import for_platform
from provisioner.project.project import subtable
from provisioner.project.requirements import RepositoryRecord, digest_of, read_repository_record
from provisioner.project.settings import Settings
from provisioner.sources.extension import Extension, Folder
from provisioner.workflows.indexes import read_indexes
from provisioner.workflows.reporter import Reporter

if TYPE_CHECKING:
    from provisioner.machine.environment import Environment

log = logging.getLogger(__name__)


def build_options(locked: Locked, given: Options | None = None, *, offline: bool = False) -> Options:
    """`given` are the command line's. Requirements that the lock has settled are not pip's to install."""
    project, settings = locked.project, locked.settings
    given = given or Options(root=project.root, logs=project.state, offline=offline, command=_suggestion)
    return replace(
        given,
        root=project.root,
        logs=project.state,
        port=given.port or settings.port,
        dependencies=given.dependencies and needs_pip(settings, read_repository_record(project)),
        recorded=True,
        indexes=partial(read_indexes, project),
        stamp=digest_of([host_plan(locked), _own_activation(locked)]),
    )


def needs_pip(settings: Settings, record: RepositoryRecord) -> bool:
    """Return whether the extensions may have requirements that the lock has not settled."""
    return not settings.requirements or record.computed or bool(record.waiting)


def _own_activation(locked: Locked) -> list[Mapping[str, Any]]:
    features = locked.manifest.user_features()
    return [subtable(table, "activation") for feature in features for table in for_platform(feature, host_platform())]


def build_recorded(
    locked: Locked, reporter: Reporter, options: Options | None = None, *, offline: bool = False
) -> None:
    """For `provision build` with no TARGET."""
    options = build_options(locked, options, offline=offline)
    prefix = installed.active_conda_prefix(locked.project) or installed.installed_prefix(locked.project)
    build_in(prefix, lambda: installed.environment(locked.project, offline=options.offline), locked, options, reporter)


def build_in(
    prefix: Path, activate: Callable[[], "Environment"], locked: Locked, options: Options, reporter: Reporter
) -> None:
    """One failure does not stop the others, and is raised at the end. Activation is slow, so it is put off."""
    extensions, root = list(locked.settings.extensions), locked.project.root
    known = unchanged(prefix, locked, options)
    for extension, built in known:
        reporter.built(extension, built, built.log)
    pending = [extension for extension in extensions if not any(extension is other for other, _ in known)]
    if not pending:
        return
    from provisioner.extensions.builder import build_all
    from provisioner.scan.repository import in_build_order, required_names
    from provisioner.scan.tree import Tree

    offer_submodules(root, reporter, yes=False)
    folders = {at: extension.source for at, extension in enumerate(pending) if isinstance(extension.source, Folder)}
    pending = in_build_order(pending, {at: required_names(Tree(root), folder.path) for at, folder in folders.items()})
    failed: dict[str, ProvisionError] = {}
    for extension, outcome in build_all(activate(), pending, options, reporter.findings):
        reporter.built(extension, outcome, log_path(extension, options))
        if isinstance(outcome, ProvisionError):
            failed[extension.name or label(extension.source)] = outcome
    if failed:
        raise (NetworkOrDisk if all(isinstance(error, NetworkOrDisk) for error in failed.values()) else CheckFailed)(
            f"{len(failed)} of {len(extensions)} extensions failed: {', '.join(failed)}",
            cause="build-failed",
            evidence="the next run builds only what is not current",
            fix="provision build",
        )


def unchanged(prefix: Path, locked: Locked, options: Options) -> list[tuple[Extension, Built]]:
    """Return those that are current, as far as that can be told without activating.

    Only activation tells which compilers Windows or an installed toolkit gives, and what the user's own scripts set.
    """
    computed = any(table.get("scripts") or "$" in str(table.get("env")) for table in _own_activation(locked))
    if computed or WINDOWS or host_plan(locked).toolkit == "system":
        return []
    answers = ((extension, current(prefix, extension, options)) for extension in locked.settings.extensions)
    return [(extension, built) for extension, built in answers if built]


def offer_submodules(root: Path, reporter: Reporter, *, yes: bool, may_fetch: bool = True) -> list[Finding]:
    """Only the empty ones are fetched, so that no commit which the user has checked out moves. Gives what is left."""
    top = repository_of(root) if root.is_dir() else root
    empty = [path for path in empty_submodule_paths(root) if (top / path).is_relative_to(root)] if root.is_dir() else []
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
    """A project records that it is ported, so that a teammate builds the same."""
    return process.quote(["provision", *(["update", "--build"] if "--port" in more else ["build"]), *more])
