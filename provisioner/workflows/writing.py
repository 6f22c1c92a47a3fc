"""The lock step: write a plan into the manifest, lock it with pixi, and generate the files that follow from both."""

import json
import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from provisioner.errors import NetworkOrDisk, NoStack, ProvisionError
from provisioner.exports.kinds import export_files
from provisioner.extensions.fetch import sources_of, top_of
from provisioner.extensions.request import package_variables
from provisioner.findings import errors
from provisioner.pixi.lock import lock_text, read_lock, without_environments
from provisioner.pixi.runner import Pixi, get_pixi
from provisioner.pixi.text import DEFAULT_STACK, LOCK
from provisioner.port import copy
from provisioner.port.copy import apply_patch
from provisioner.port.plan import plan_port
from provisioner.project import generated
from provisioner.project.editing import Additions, with_dependency, with_stack, without_stacks
from provisioner.project.generated import activation_files, plan_for
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest, location_of
from provisioner.project.project import FOLDER, Project, subtable
from provisioner.project.pypi import name_map_files, pypi_options
from provisioner.project.requirements import read_repository_record, repository_file
from provisioner.project.settings import Settings, extension_table, with_settings
from provisioner.project.transaction import Transaction
from provisioner.rendering import template_path
from provisioner.requirements.pypi import LockSources
from provisioner.requirements.repository import requirement_findings
from provisioner.resolve.catalog import ChannelCatalog
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import parse_spec
from provisioner.rules.removed_python import equivalents
from provisioner.rules.versions import version
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient, find_archive
from provisioner.sources.extension import Archive, Extension, Folder
from provisioner.workflows.context import Context
from provisioner.workflows.extensions import needs_pip
from provisioner.workflows.planning import Plan, plan_other_stacks

log = logging.getLogger(__name__)
_SCRIPT = f"{FOLDER}/build_extensions.py"
_INDEX_KEYS = ("index-url", "extra-index-urls", "find-links")


def lock_project(plan: Plan, context: Context, *, may_install: bool = True) -> Locked:
    """Write and lock a plan, and the other stacks with it. A failure leaves the folder as it was.

    The caller holds the project's lock. `may_install` lets pixi install the environment where it needs that to read a
    package's requirements.
    """
    project = plan.draft.manifest.project
    pixi, record = get_pixi(project.manifest, offline=context.offline), generated.read_record(project)
    others = [Manifest.read(project.with_stack(name)) for name in plan.draft.manifest.other_stacks]
    stacks: dict[str, Locked] = {}
    files: dict[str, str] = {}
    with Transaction(project) as transaction:
        if gone := _removed_stacks(plan.draft.manifest, record):
            log.info("removing the stack %s; its folder in .pixi/envs can be deleted", ", ".join(gone))
        first = _Attempts(plan, pixi, transaction, record, may_install)
        later = plan_other_stacks(plan, others, context, may_install=may_install)
        attempts: Iterable[_Attempts] = chain(
            [first], (_Attempts(each, pixi, transaction, record, may_install) for each in later)
        )
        if others and (plan.draft.edited or first.has_new_sources()):
            # pixi locks every environment at once, so all need a new package's channel and index beforehand.
            attempts = [attempt.prepare() for attempt in attempts]
        for attempt in attempts:
            if others:
                context.reporter.using_stack(attempt.plan.draft.manifest.project.stack_name, "")
            locked, texts = _lock_stack(attempt)
            stacks[locked.project.stack_name] = locked
            files |= generated.write_files(transaction, texts, record)
            if attempt.plan is not plan and attempt.plan.fitted:
                context.reporter.findings(requirement_findings(attempt.plan.fitted, "provision update --yes"))
        manifest = _with_lower_limits(plan, locked.manifest, list(stacks.values()))
        names, text = manifest.stack_names, manifest.text
        # What a stack's own table has to hold depends on what the main stack has come to.
        for name in names[1:]:
            text = with_settings(text, stacks[name].settings, name, is_main=False)
        generated.write_manifest(transaction, text)
        if gone:
            transaction.write(LOCK, without_environments(project.lock, gone).encode())
        ordered = [replace(stacks[name], manifest=Manifest.read(project.with_stack(name))) for name in names]
        named = {name: each.plans for name, each in zip(names, ordered, strict=True) if name != DEFAULT_STACK}
        texts = activation_files(ordered[0].plans, named) | name_map_files(manifest) | export_files(ordered, record)
        files |= generated.write_files(transaction, texts, record)
        generated.remove_files(transaction, set(record.files) - set(files), record)
        digests = {
            each.project.stack_name: generated.Digests(
                request=generated.request_digest(each.settings),
                feature=generated.feature_digest(each.manifest),
                lock=generated.lock_digest(each.lock),
            )
            for each in ordered
        }
        generated.write_record(transaction, generated.Record(stacks=digests, files=files))
    context.reporter.using_stack(project.stack_name, "", is_alone=names == [DEFAULT_STACK])
    return ordered[names.index(project.stack_name)]


def _removed_stacks(manifest: Manifest, record: generated.Record) -> list[str]:
    """Name those whose tables the user has deleted."""
    return sorted(set(record.stacks) - {DEFAULT_STACK, manifest.project.stack_name, *manifest.stack_names})


def _lock_stack(attempt: "_Attempts") -> tuple[Locked, dict[str, str]]:
    """Lock one stack. Return it with the files that are its alone."""
    plan = attempt.plan
    log.info("locking with pixi")
    attempt.catch_up()
    locked = plan.fitted.locking.lock(attempt) if plan.fitted else attempt(Additions())
    attempt.sources.warn_of_local_files()
    requirements = plan.fitted.locking.record if plan.fitted else read_repository_record(locked.project)
    texts = extension_files(locked, plan.catalog.index, needs_pip=needs_pip(plan.settings, requirements))
    return locked, texts | _repository_files(plan)


def _repository_files(plan: Plan) -> dict[str, str]:
    settings, record = plan.settings, plan.fitted.locking.record if plan.fitted else None
    if record and (settings.requirements or settings.own_requirements or record.found or record.repaired):
        return {repository_file(plan.draft.manifest.project): record.text()}
    return {}


def _with_lower_limits(plan: Plan, manifest: Manifest, stacks: Sequence[Locked]) -> Manifest:
    """Return the manifest with the locked versions as the lower limits of the new dependencies."""
    for kind, name in plan.draft.unlimited:
        locks = [(each.lock.packages if kind == "conda" else each.lock.wheels) for each in stacks]
        listed = [packages for lock in locks for packages in lock.values()]
        versions = [packages[name].version.partition("+")[0] for packages in listed if name in packages]
        if len(versions) == len(listed):
            manifest = with_dependency(manifest, kind, name, f">={min(versions, key=version)}")
    return manifest


class _Attempts:
    """Each call writes the manifest and locks it, starting from the lock that the project had."""

    def __init__(
        self, plan: Plan, pixi: Pixi, transaction: Transaction, record: generated.Record, may_install: bool
    ) -> None:
        self.plan, self._pixi, self._may_install = plan, pixi, may_install
        self._transaction, self._record = transaction, record
        self.sources = LockSources(
            index=plan.catalog.index, manifest=plan.draft.manifest, settings=plan.settings, resolution=plan.resolution
        )
        self._manifest, self._first = plan.draft.manifest, True
        self._old_lock: bytes | None = None

    def _first_additions(self) -> Additions:
        return self.sources.add_to(self.plan.fitted.locking.additions() if self.plan.fitted else Additions())

    def has_new_sources(self) -> bool:
        old, options = self._manifest.settings, self._first_additions().pypi_options
        stored = subtable(self._manifest.feature, "pypi-options")
        new_channels = set(self.plan.settings.request.channels) - set(self._manifest.feature.get("channels", ()))
        return bool(old and (new_channels or any(options.get(key) != stored.get(key) for key in _INDEX_KEYS)))

    def prepare(self) -> "_Attempts":
        """Write the stack as its first attempt would, and lock nothing."""
        self._write_manifest(self._first_additions())
        generated.write_files(self._transaction, _repository_files(self.plan), self._record)
        return self

    def catch_up(self) -> None:
        """Take in what other stacks have written since `prepare`."""
        if not self._first:
            self._manifest, self._old_lock = Manifest.read(self._manifest.project), self._transaction.read(LOCK)

    def __call__(self, additions: Additions) -> Locked:
        transaction, catalog = self._transaction, self.plan.catalog
        settings, resolution = self.plan.settings, self.plan.resolution
        whole = replace(
            self.sources.add_to(additions), tasks=extension_tasks(settings, self.plan.draft.manifest.project)
        )
        # Left to itself, pixi may go back to very old releases, and try to build them.
        is_steered = bool(whole.resolved) and not self.plan.draft.previous
        manifest = self._write_manifest(whole.pinned() if is_steered else whole)
        generated.write_files(transaction, name_map_files(manifest), self._record)
        transaction.guard(LOCK)
        if is_steered:
            self._pixi.lock(may_install=self._may_install)
            generated.write_manifest(transaction, self._manifest_text(whole))
            manifest = Manifest.read(manifest.project)
        if catalog.offline:
            _lock_offline(transaction, manifest, resolution, self._pixi, catalog)
        else:
            self._pixi.lock(may_install=self._may_install)
        ported = settings.port and bool(settings.entry_points)
        plans = {
            platform: plan_for(
                choice.stack, system_toolkit=resolution.toolkit == "system", ccache=settings.request.ccache
            )._replace(ported=ported, restored=equivalents(settings.targets("restore") if ported else ()))
            for platform, choice in resolution.choices.items()
        }
        locked = Locked(
            manifest=manifest,
            settings=settings,
            lock=read_lock(manifest.project.lock, manifest.project.stack_name),
            plans=plans,
        )
        if broken := errors(finding for platform in plans for finding in locked.findings(platform)):
            raise NoStack.of(broken)
        return self(replace(additions, resolved={})) if self.sources.overlooked_any(locked) else locked

    def _manifest_text(self, additions: Additions) -> str:
        settings = self.plan.settings
        extra = [parse_spec(package) for package in settings.request.packages]
        manifest = self._manifest
        gone = _removed_stacks(manifest, self._record)
        return with_stack(without_stacks(manifest, gone), settings, self.plan.resolution, extra, additions)

    def _write_manifest(self, additions: Additions) -> Manifest:
        transaction, draft = self._transaction, self.plan.draft
        project = draft.manifest.project
        old = draft.previous.manifest if draft.edited and draft.previous else draft.manifest
        text = self._manifest_text(additions)
        if not self._first:
            generated.write_manifest(transaction, text)
            if self._old_lock is None:
                transaction.remove(LOCK)
            else:
                transaction.write(LOCK, self._old_lock)
            return Manifest.read(project)
        if old.feature and generated.feature_digest(old) != self._record.of(project).feature and text != old.text:
            copy = generated.keep_copy(transaction, project.manifest.name)
            log.warning("[feature.%s] had been edited; that version is kept as %s", old.feature_name, copy)
        generated.write_manifest(transaction, text, was=old.text)
        self._first, self._old_lock = False, transaction.read(LOCK)
        return Manifest.read(project)


def _lock_offline(
    transaction: Transaction, manifest: Manifest, resolution: Resolution, pixi: Pixi, catalog: ChannelCatalog
) -> None:
    """Make a first lock of our own solves, and have pixi check it. pixi cannot solve from its cache alone."""
    if not manifest.project.lock.exists():
        records = {
            platform: catalog.solve_records(
                manifest.channels, platform, manifest.specs(platform), [], choice.stack.cuda
            )
            for platform, choice in resolution.choices.items()
        }
        transaction.write(
            LOCK, lock_text(manifest.channels, records, {DEFAULT_STACK, manifest.project.stack_name}).encode()
        )
    if not pixi.lock_is_current(transaction.project.stack_name, next(iter(resolution.choices))).ok:
        raise NetworkOrDisk(f"pixi needs the network to bring {LOCK} up to date", fix="run it without --offline")


def extension_tasks(settings: Settings, project: Project) -> dict[str, str]:
    stack = "" if project.stack_name == DEFAULT_STACK else f" {project.stack_name}"
    return {"build-extensions": f"python {_SCRIPT}{stack}"} if settings.extensions else {}


def extension_files(locked: Locked, index: IndexClient, *, needs_pip: bool) -> dict[str, str]:
    """Return the files by path. `needs_pip` is whether there may be requirements that the lock has not settled."""
    if not locked.settings.extensions:
        return {}
    plan = {
        "manifest": locked.project.manifest.name,
        "variables": {
            platform: package_variables(plan.architectures, locked.settings.known)
            for platform, plan in locked.plans.items()
        },
        # pip cannot keep a name to one of several indexes, so with a private one it is not asked.
        "requirements": "locked" if not needs_pip else "private" if any(pypi_options(locked)) else "pip",
        "extensions": [_entry(extension, locked, index) for extension in locked.settings.extensions],
    } | ({"shares_sources": True} if locked.manifest.other_stacks else {})
    return {
        _SCRIPT: template_path("extensions/build_extensions.py").read_text(encoding="utf-8"),
        f"{locked.project.stack_folder}/extensions.json": json.dumps(plan, indent=2) + "\n",
    }


def _entry(extension: Extension, locked: Locked, index: IndexClient) -> dict[str, Any]:
    entry, source, root = extension_table(extension), extension.source, locked.project.root
    try:
        if isinstance(source, Folder):
            folder, limit = (root / source.path).resolve(), root
        else:
            folder, limit = sources_of(source, index), top_of(source, index)
            if isinstance(source, Archive) and "://" not in source.requirement and any(pypi_options(locked)):
                # pip would look for the name on its own indexes, which may not be the project's.
                [entry["file"]] = location_of(find_archive(source, index).url, root).values()
        top = copy.top_of(folder, limit)
        diffs = (
            _ports(extension, locked, folder, top, limit)
            if locked.settings.port and not Package.at(folder).wheel_info
            else {}
        )
    except ProvisionError as error:
        log.warning("`pixi run build-extensions` may fail on %s: %s", extension.name or "an extension", error)
        return entry
    # As lines of Latin-1, since a diff's bytes have no one encoding and git must not change its line ends.
    port = {platform: diff.decode("latin-1").split("\n") for platform, diff in diffs.items() if diff}
    more = {"up": len(folder.relative_to(top).parts), "port": port}
    return entry | {key: value for key, value in more.items() if value}


def _ports(extension: Extension, locked: Locked, folder: Path, top: Path, limit: Path) -> dict[str, bytes]:
    """Return, for each platform, the diff that ports the sources once they are patched."""
    stacks = {platform: locked.stack(platform) for platform in locked.plans}
    with tempfile.TemporaryDirectory(prefix="pv", ignore_cleanup_errors=True) as scratch:
        if extension.patches:
            top = Path(scratch)
            inner = copy.ported_copy(folder, top, next(iter(stacks.values())), port=False, root=limit).folder
            for patch in extension.patches:
                apply_patch(locked.project.root / patch, inner, top)
        return {platform: plan_port(top, stack).diff() for platform, stack in stacks.items()}
