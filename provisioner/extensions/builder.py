"""Build extensions: reuse or compile each one's wheel, then install it."""

import logging
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from provisioner import process
from provisioner.errors import CheckFailed, NetworkOrDisk, ProvisionError
from provisioner.extensions import fetch, pip, source_folder
from provisioner.extensions.binaries import missing_gpu_findings
from provisioner.extensions.cache import freshness, key, store
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.cache.snapshot import Snapshot
from provisioner.extensions.compiling import compile_wheel, port_advice
from provisioner.extensions.installing import install
from provisioner.extensions.jobs import SharedJobs, Turn
from provisioner.extensions.request import (
    Built,
    Destination,
    Editable,
    Options,
    Warn,
    WheelDir,
    build_variables,
    destination,
    log_path,
)
from provisioner.extensions.requirements import with_extras
from provisioner.extensions.session import Session, open_session
from provisioner.extensions.targets import describe, extras_of, label
from provisioner.findings import Finding, errors
from provisioner.folders import user_cache
from provisioner.machine.environment import Environment
from provisioner.machine.gpus import probe_driver
from provisioner.machine.python import read_python
from provisioner.machine.room import measure_room
from provisioner.rules.jobs import choose_jobs
from provisioner.sources.extension import Extension
from provisioner.state import exclusive_build

log = logging.getLogger(__name__)


def measure_machine(environment: Environment, options: Options, warn: Warn) -> SharedJobs:
    jobs, crowded = choose_jobs(measure_room(), options.jobs, environment.variables.get("MAX_JOBS", ""))
    warn(crowded)
    return SharedJobs(jobs)


def build(
    environment: Environment,
    extension: Extension,
    to: Destination,
    options: Options,
    warn: Warn,
    turn: Turn | None = None,
) -> Built:
    """`warn` gets each warning as soon as it is known. A failure leaves the installed version as it was."""
    turn = turn or Turn(measure_machine(environment, options, warn))
    store.size_limit()
    log_to = log_path(extension, options)
    environment = replace(environment, variables=build_variables(environment.variables, extension))
    python = read_python(environment.python, {**environment.variables, "PYTHONDONTWRITEBYTECODE": "1"})
    try:
        pinned = replace(extension, source=fetch.pin(extension.source, options.index, python=python.version))
        if folder := freshness.source_folder(pinned, options):
            source_folder.find_source(folder, python=None if environment.prefix else environment.python)
    except ProvisionError:
        # An earlier build's log says nothing of this failure.
        log_to.unlink(missing_ok=True)
        raise
    with exclusive_build(str(folder or describe(pinned.source))), open_session(environment, python, log_to) as session:
        built = _build(session, pinned, to, options, warn, turn)
    if session.log.write_error:
        log.warning("the log is incomplete: %s", session.log.write_error.strerror)
    return built


@dataclass(kw_only=True)
class _Job:
    """The state of one build. A stored or an installed build is compared with `key` and `snapshot`."""

    session: Session
    extension: Extension
    options: Options
    warn: Warn
    turn: Turn
    editable: bool
    key: str
    snapshot: Snapshot

    @property
    def wheels(self) -> Path:
        return self.session.scratch / "wheels"

    def same_variables(self, record: WheelRecord) -> bool:
        where = key.locations(self.session, self.options.root)
        variables = self.session.environment.variables
        return record.variables == key.variables_digest(record.variable_names, variables, where)

    def fits(self, record: WheelRecord, *, editable: bool) -> bool:
        packaged = not (editable and record.layout)
        return self.same_variables(record) and not self.snapshot.first_change(record.inputs, packaged=packaged)

    def is_installed(self, note: freshness.Note) -> bool:
        if (note.key, note.asked_editable) != (self.key, self.editable) or not self.same_variables(note.record):
            reason = "the stack, a setting or a variable has changed"
        else:
            reason = note.why_outdated(self.snapshot, self.options)
        if reason:
            log.info("%s is not current: %s", note.record.name, reason)
        return not reason


def _build(session: Session, extension: Extension, to: Destination, options: Options, warn: Warn, turn: Turn) -> Built:
    environment, folder = session.environment, freshness.source_folder(extension, options)
    note_path = freshness.note_path(environment.prefix, environment.python, extension, options)
    note = freshness.read_note(note_path)
    recipe, where = key.recipe_of(extension, options), key.locations(session, options.root)
    job = _Job(
        session=session,
        extension=extension,
        options=options,
        warn=warn,
        turn=turn,
        editable=to == Editable(),
        key=key.store_key(key.stack_facts(session), recipe, environment.variables, where),
        snapshot=Snapshot(
            folder=folder,
            roots=_roots(session, folder, options),
            python=environment.python,
            variables=environment.variables,
            known=note.known if note else {},
        ),
    )
    if note and (options.force or isinstance(to, WheelDir) or not job.is_installed(note)):
        note = None
    record, jobs = (note.record, 0) if note else _stored_or_compiled(job)
    expected = environment.expected.gpus if environment.expected else ()
    if faults := list(missing_gpu_findings(record.binaries, probe_driver().gpus or expected)):
        warn([*faults, *(port_advice(session, folder, options) if folder and jobs else ())])
    built = Built(
        name=record.name,
        version=record.version,
        status="current" if note else "built" if jobs else "stored",
        editable=job.editable and record.layout is not None,
        jobs=jobs,
        binaries=list(record.binaries),
        log=session.log.path,
        requires=tuple(record.requires),
    )
    if isinstance(to, WheelDir):
        to.folder.mkdir(parents=True, exist_ok=True)
        return replace(built, wheel=Path(shutil.move(job.wheels / record.wheel, to.folder / record.wheel)))

    with _installing(job):
        if options.dependencies:
            requires = with_extras(record.requires, extras_of(extension.source))
            warn(pip.install_requirements(session, requires, record.name, options.index))
        built, faults = (note.built(built.log), []) if note else _install(job, record, built)
    if not errors(faults):
        freshness.write_note(session, extension, options, record, built, job.snapshot, job.key, job.editable)
    elif options.dependencies or options.recorded:
        raise CheckFailed.of(faults)
    warn([replace(fault, severity="warning") for fault in faults])
    return built


def _roots(session: Session, folder: Path | None, options: Options) -> dict[str, str]:
    """Return the folders that are elsewhere in another checkout or on another machine."""
    python, toolchain = session.python, session.environment.toolchain
    roots = {"{site}": python.site, "{prefix}": python.prefix, "{base}": python.base_prefix}
    roots |= {"{toolchain}": str(toolchain or python.prefix), "{cache}": str(user_cache())}
    if folder:
        in_project = session.environment.prefix and folder.is_relative_to(options.root)
        tops = [source_folder.repository_of(folder), *([options.root] if in_project else [])]
        # First, since a venv may be made in the very top of a checkout.
        roots = {"{checkout}": str(min(tops, key=lambda top: len(top.parts))), **roots}
    return roots


def _stored_or_compiled(job: _Job) -> tuple[WheelRecord, int]:
    """Return the wheel's record, and how many files were compiled at once: none for a stored one."""
    session, options = job.session, job.options
    job.wheels.mkdir()
    if not options.force and (record := store.find(job.key, partial(job.fits, editable=job.editable), job.wheels)):
        session.log.path.write_text(f"{record.wheel} came from the store\n", encoding="utf-8")
        return record, 0
    session.log.path.write_bytes(b"")
    record, jobs = compile_wheel(session, job.extension, job.snapshot, options, job.warn, job.turn, job.wheels)
    if record.inputs.unknown:
        log.info("%s is not stored: %s", record.name, record.inputs.unknown)
    else:
        store.put(job.key, record, job.wheels / record.wheel, partial(job.fits, editable=False))
    return record, jobs


@contextmanager
def _installing(job: _Job) -> Iterator[None]:
    job.turn.wait()
    with job.turn.machine.installing, exclusive_build(str(job.session.site)):
        job.turn.machine.check()
        yield


def _install(job: _Job, record: WheelRecord, built: Built) -> tuple[Built, list[Finding]]:
    if job.editable and not built.editable:
        log.warning("%s packages files that differ from its sources, so a copy is installed", record.name)
    wheel, source = job.wheels / record.wheel, job.extension.source
    binaries, faults = install(job.session, record, wheel, source, job.options, edit=built.editable)
    return replace(built, binaries=binaries), faults


def build_all(
    environment: Environment,
    extensions: Sequence[Extension],
    options: Options,
    warn: Warn,
    to: Destination | None = None,
) -> Iterator[tuple[Extension, Built | ProvisionError]]:
    """Give them in dependency order. One that fails does not stop the others."""
    machine = measure_machine(environment, options, warn)
    machine.builds = max(1, len(extensions))
    names = [extension.name or label(extension.source) for extension in extensions]
    ended = [threading.Event() for _ in extensions]

    def attempt(index: int) -> Built | ProvisionError:
        extension = extensions[index]
        try:
            machine.check()
            turn = Turn(machine, ended[:index], names[:index])
            return build(environment, extension, to or destination(extension), options, warn, turn)
        except ProvisionError as error:
            return error
        except OSError as error:
            return NetworkOrDisk(f"{error.filename or 'a file'}: {error.strerror}", cause="disk")
        finally:
            ended[index].set()

    if machine.jobs == 1 or len(extensions) <= 1:
        yield from ((extension, attempt(index)) for index, extension in enumerate(extensions))
        return
    with ThreadPoolExecutor(machine.jobs) as pool:
        try:
            yield from zip(extensions, pool.map(attempt, range(len(extensions))), strict=True)
        except BaseException:
            # An interrupt reaches only this thread. A package that is being installed gets to be whole first.
            with machine.installing:
                machine.cancelled = True
                for child in psutil.Process().children():
                    process.end(child.pid)
            raise
