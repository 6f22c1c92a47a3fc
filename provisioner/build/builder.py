"""The one way in which an extension is built: a wheel is compiled or found in the store, then installed."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from provisioner.build import current, fetch, key, pip, sources, store
from provisioner.build.binaries import device_code_findings
from provisioner.build.compiling import compile_wheel
from provisioner.build.copies import port_advice
from provisioner.build.files import Files
from provisioner.build.installing import check_imports, install
from provisioner.build.record import WheelRecord
from provisioner.build.request import Built, Destination, Editable, Options, Status, Warn, WheelDir, log_path
from provisioner.build.requirements import with_extras
from provisioner.build.session import Session, open_session
from provisioner.build.targets import describe, extras_of
from provisioner.build.turns import SharedJobs, Turn, lock
from provisioner.build.variables import build_variables
from provisioner.errors import CheckFailed, ProvisionError
from provisioner.extensions import Extension
from provisioner.findings import Finding, errors
from provisioner.machine.environment import Environment
from provisioner.machine.gpus import probe_driver
from provisioner.machine.python import read_python
from provisioner.machine.room import measure_room
from provisioner.rules.jobs import choose_jobs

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
        if folder := current.source_folder(pinned, options):
            sources.find_source(folder, python=None if environment.prefix else environment.python)
    except ProvisionError:
        # An earlier build's log says nothing of this failure.
        log_to.unlink(missing_ok=True)
        raise
    with lock(str(folder or describe(pinned.source))), open_session(environment, python, log_to) as session:
        built = _build(session, pinned, to, options, warn, turn)
    if session.log.write_error:
        log.warning("the log is incomplete: %s", session.log.write_error.strerror)
    return built


@dataclass(kw_only=True)
class _Job:
    """One extension on its way. `key` and `files` are what a stored or an installed build is compared with."""

    session: Session
    extension: Extension
    options: Options
    warn: Warn
    turn: Turn
    editable: bool
    key: str
    files: Files

    @property
    def wheels(self) -> Path:
        return self.session.scratch / "wheels"

    def same_variables(self, record: WheelRecord) -> bool:
        where = key.locations(self.session, self.options.root)
        variables = self.session.environment.variables
        return record.variables == key.variables_digest(record.variable_names, variables, where)

    def fits(self, record: WheelRecord, *, editable: bool) -> bool:
        packaged = not (editable and record.layout)
        return self.same_variables(record) and self.files.unchanged(record.inputs, packaged=packaged)

    def is_installed(self, note: current.Note) -> bool:
        same = (note.key, note.asked_editable) == (self.key, self.editable)
        return same and self.same_variables(note.record) and note.holds(self.files)


@dataclass(frozen=True)
class _Wheel:
    record: WheelRecord
    status: Status
    jobs: int = 0
    outdated: bool = False


def _build(session: Session, extension: Extension, to: Destination, options: Options, warn: Warn, turn: Turn) -> Built:
    environment = session.environment
    note_path = current.note_path(environment.prefix, environment.python, extension, options)
    note = current.read_note(note_path)
    recipe, where = key.recipe_of(extension, options), key.locations(session, options.root)
    roots = {"{site}": str(session.site), "{prefix}": session.python.prefix}
    job = _Job(
        session=session,
        extension=extension,
        options=options,
        warn=warn,
        turn=turn,
        editable=to == Editable(),
        key=key.store_key(key.stack_facts(session), recipe, environment.variables, where),
        files=Files(folder=current.source_folder(extension, options), roots=roots, known=note.known if note else {}),
    )
    if note and (options.force or isinstance(to, WheelDir) or not job.is_installed(note)):
        note = None
    wheel = _Wheel(note.record, "current") if note else _stored_or_compiled(job)
    record = wheel.record
    if faults := _device_code(session, record):
        warn([*faults, *(port_advice(session, job.files.folder, options) if job.files.folder and wheel.jobs else ())])
    built = Built(
        name=record.name,
        version=record.version,
        status=wheel.status,
        editable=job.editable and record.layout is not None,
        jobs=wheel.jobs,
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
        if not note:
            note_path.unlink(missing_ok=True)
            built = _install(job, record, built)
    built = note.built(built.log) if note else built
    if (note or _imports(job, record, built)) and not wheel.outdated:
        current.write_note(session, extension, options, record, built, job.files, job.key, job.editable)
    return built


def _stored_or_compiled(job: _Job) -> _Wheel:
    session, options = job.session, job.options
    job.wheels.mkdir()
    if not options.force and (record := store.find(job.key, partial(job.fits, editable=job.editable), job.wheels)):
        session.log.path.write_text(f"{record.wheel} came from the store\n", encoding="utf-8")
        return _Wheel(record, "stored")
    session.log.path.write_bytes(b"")
    compiled = compile_wheel(session, job.extension, job.files, options, job.warn, job.turn, job.wheels)
    record = compiled.record
    job.files = replace(job.files)  # A new look, since the build may have added files.
    if reason := compiled.unkeyed or _depends_on_gpu(session, record):
        log.info("%s is not stored: %s", record.name, reason)
    else:
        store.put(job.key, record, job.wheels / record.wheel, partial(job.fits, editable=False))
    return _Wheel(record, "built", compiled.jobs, compiled.outdated)


@contextmanager
def _installing(job: _Job) -> Iterator[None]:
    job.turn.wait()
    with job.turn.machine.installing, lock(str(job.session.site)):
        job.turn.machine.check()
        yield


def _install(job: _Job, record: WheelRecord, built: Built) -> Built:
    if job.editable and not built.editable:
        log.warning("%s packages files that differ from its sources, so a copy is installed", record.name)
    wheel, source = job.wheels / record.wheel, job.extension.source
    return replace(built, binaries=install(job.session, record, wheel, source, job.options, edit=built.editable))


def _imports(job: _Job, record: WheelRecord, built: Built) -> bool:
    """False where an import is missing, so that the next build looks again."""
    faults = check_imports(job.session, record, built.binaries, job.options)
    if errors(faults) and job.options.must_import:
        raise CheckFailed.of(faults)
    job.warn([replace(fault, severity="warning") for fault in faults])
    return not errors(faults)


def _device_code(session: Session, record: WheelRecord) -> list[Finding]:
    expected = session.environment.expected
    gpus = probe_driver().gpus or (expected.gpus if expected else ())
    return list(device_code_findings(record.binaries, record.cuda_sources, gpus))


def _depends_on_gpu(session: Session, record: WheelRecord) -> str:
    """A setup.py that asks which GPU there is builds something else on another machine."""
    expected = session.environment.expected
    faults = device_code_findings(record.binaries, record.cuda_sources, expected.gpus if expected else ())
    return next((fault.summary for fault in faults), "")
