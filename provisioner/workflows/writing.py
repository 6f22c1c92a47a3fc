"""Writing a resolved stack into a project: the manifest, then pixi's lock, then everything that follows from them."""

import logging
from dataclasses import dataclass, replace

from provisioner.errors import NetworkOrDisk, NoStack
from provisioner.exports.kinds import export_files
from provisioner.findings import errors
from provisioner.pixi.lock import lock_text, read_lock
from provisioner.pixi.runner import Pixi
from provisioner.pixi.text import LOCK
from provisioner.project import generated
from provisioner.project.editing import Additions, with_stack
from provisioner.project.generated import activation_files, plan_for
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.pypi import name_map_files
from provisioner.project.requirements import REPOSITORY_FILE, read_repository_record
from provisioner.project.settings import Settings
from provisioner.project.transaction import Transaction
from provisioner.resolve.catalog import ChannelCatalog
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import parse_spec
from provisioner.workflows.change_options import Change
from provisioner.workflows.extensions import needs_pip
from provisioner.workflows.extensions_script import extension_files, extension_tasks
from provisioner.workflows.requirements.lock_sources import LockSources
from provisioner.workflows.requirements.locking import Locking

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Writing:
    change: Change
    settings: Settings
    resolution: Resolution
    pixi: Pixi
    catalog: ChannelCatalog


def write_stack(writing: Writing, locking: Locking | None) -> Locked:
    """All or nothing: a failure leaves the folder as it was."""
    change, settings, project = writing.change, writing.settings, writing.change.manifest.project
    record = generated.read_record(project)
    with Transaction(project) as transaction:
        attempt = _Attempts(writing, transaction, record)
        log.info("locking with pixi")
        locked = locking.lock(attempt) if locking else attempt(Additions())
        attempt.sources.warn_of_local_files()
        if change.edit:
            manifest = change.edit.with_versions(locked.manifest, locked.lock)
            generated.write_manifest(transaction, project, manifest.text)
            locked = replace(locked, manifest=manifest)
        texts = activation_files(locked.plans) | name_map_files(locked.manifest) | export_files(locked, record)
        requirements = locking.record if locking else read_repository_record(project)
        texts |= extension_files(locked, writing.catalog.index, needs_pip=needs_pip(settings, requirements))
        if locking and (settings.requirements or locking.record.found):
            texts[REPOSITORY_FILE] = locking.record.text()
        files = generated.write_files(transaction, project, texts, record)
        generated.remove_files(transaction, project, set(record.files) - set(files), record)
        generated.write_record(
            transaction,
            generated.Record(
                request=generated.request_digest(settings),
                feature=generated.feature_digest(locked.manifest),
                lock=generated.lock_digest(locked.lock),
                files=files,
            ),
        )
    return locked


class _Attempts:
    """Each call writes the manifest and locks it, starting from the lock that the project had."""

    def __init__(self, writing: Writing, transaction: Transaction, record: generated.Record) -> None:
        self._writing, self._transaction, self._record = writing, transaction, record
        self.sources = LockSources(
            index=writing.catalog.index,
            manifest=writing.change.manifest,
            settings=writing.settings,
            resolution=writing.resolution,
        )
        self._first = True
        self._old_lock: bytes | None = None

    def __call__(self, additions: Additions) -> Locked:
        writing, transaction = self._writing, self._transaction
        settings, resolution, options = writing.settings, writing.resolution, writing.change.options
        manifest = self._write_manifest(replace(self.sources.add_to(additions), tasks=extension_tasks(settings)))
        generated.write_files(transaction, manifest.project, name_map_files(manifest), self._record)
        transaction.guard(LOCK)
        if writing.change.context.offline:
            _lock_offline(transaction, manifest, resolution, writing.pixi, writing.catalog)
        else:
            writing.pixi.lock(may_install=options.install)
        plans = {
            platform: plan_for(
                choice.stack, system_toolkit=resolution.toolkit == "system", ccache=settings.request.ccache
            )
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
        return self(additions) if self.sources.overlooked_any(locked) else locked

    def _write_manifest(self, additions: Additions) -> Manifest:
        transaction, change, settings = self._transaction, self._writing.change, self._writing.settings
        old, project = change.edit.saved if change.edit else change.manifest, change.manifest.project
        extra = [parse_spec(package) for package in settings.request.packages]
        text = with_stack(change.manifest, settings, self._writing.resolution, extra, additions)
        if not self._first:
            generated.write_manifest(transaction, project, text)
            if self._old_lock is None:
                transaction.remove(LOCK)
            else:
                transaction.write(LOCK, self._old_lock)
            return Manifest.read(project)
        if old.feature and generated.feature_digest(old) != self._record.feature and text != old.text:
            copy = generated.keep_copy(transaction, project, project.manifest.name)
            log.warning("[feature.provision] had been edited; that version is kept as %s", copy)
        generated.write_manifest(transaction, project, text, was=old.text)
        self._first, self._old_lock = False, transaction.read(LOCK)
        return Manifest.read(project)


def _lock_offline(
    transaction: Transaction, manifest: Manifest, resolution: Resolution, pixi: Pixi, catalog: ChannelCatalog
) -> None:
    """pixi has no way to solve from its cache alone, so a first lock is made of our own solves, and pixi checks it."""
    if not manifest.project.lock.exists():
        channels = list(dict.fromkeys([*manifest.our_channels, *manifest.user_channels]))
        records = {
            platform: catalog.solve_records(
                channels,
                platform,
                [*manifest.our_specs(platform), *manifest.user_specs(platform)],
                [],
                choice.stack.cuda,
            )
            for platform, choice in resolution.choices.items()
        }
        transaction.write(LOCK, lock_text(channels, records).encode())
    if not pixi.lock_is_current(transaction.project.stack_name, next(iter(resolution.choices))).ok:
        raise NetworkOrDisk(f"pixi needs the network to bring {LOCK} up to date", fix="run it without --offline")
