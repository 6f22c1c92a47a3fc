"""Build one extension: reuse or compile its wheel, then install the wheel or write it to a folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from provisioner.errors import CheckFailed, ProvisionError
from provisioner.extensions import compile_commands, fetch, pip, targets
from provisioner.extensions.binaries import missing_gpu_findings, missing_proof, shared_architectures
from provisioner.extensions.cache import freshness, key, store
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.cache.snapshot import Snapshot
from provisioner.extensions.compiling import compile_wheel, load_wheel, port_advice
from provisioner.extensions.editable import loads_by_path
from provisioner.extensions.installing import install
from provisioner.extensions.request import (
    Built,
    Destination,
    Editable,
    Options,
    Warn,
    WheelDir,
    build_variables,
    log_path,
)
from provisioner.extensions.requirements import with_extras
from provisioner.extensions.session import Session, open_session
from provisioner.extensions.targets import describe, extras_of
from provisioner.extensions.wheels import label_wheel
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


def build(environment: Environment, extension: Extension, to: Destination, options: Options, warn: Warn) -> Built:
    """Build an extension. `warn` gets each warning as soon as it is known. A failure leaves the installed version."""
    with _open_build(environment, extension, to, options, warn) as one:
        return one.run()


def stored_build(
    environment: Environment, extension: Extension, to: Destination, options: Options, warn: Warn
) -> Built | None:
    """Do as `build` does where that compiles nothing, and otherwise return None."""
    with _open_build(environment, extension, to, options, warn) as one:
        return None if one.has_to_compile() else one.run()


@contextmanager
def _open_build(
    environment: Environment, extension: Extension, to: Destination, options: Options, warn: Warn
) -> Iterator["_Build"]:
    store.size_limit()
    log_to = log_path(extension, options)
    environment = replace(environment, variables=build_variables(environment.variables, extension, options.known))
    python = read_python(environment.python, {**environment.variables, "PYTHONDONTWRITEBYTECODE": "1"})
    try:
        extension = replace(extension, source=fetch.pin(extension.source, options.index, python=python.version))
        if folder := freshness.source_folder(extension, options):
            targets.find_source(folder, python=None if environment.prefix else environment.python)
    except ProvisionError:
        # An earlier build's log says nothing of this failure.
        log_to.unlink(missing_ok=True)
        raise
    with (
        exclusive_build(str(folder or describe(extension.source))),
        open_session(environment, python, log_to) as session,
    ):
        yield _Build(session, extension, to, options, warn)
    if session.log.write_error:
        log.warning("the log is incomplete: %s", session.log.write_error.strerror)


class _Build:
    """The state of one build. A stored or an installed build is compared with `key` and `snapshot`."""

    def __init__(self, session: Session, extension: Extension, to: Destination, options: Options, warn: Warn) -> None:
        self.session, self.extension, self.to, self.options, self.warn = session, extension, to, options, warn
        self.editable, self.wheels = to == Editable(), session.scratch / "wheels"
        environment, folder = session.environment, freshness.source_folder(extension, options)
        self.note = freshness.read_note(freshness.note_path(environment.prefix, environment.python, extension, options))
        self.locations = key.locations(session, options.root)
        recipe = key.recipe_of(extension, options)
        self.key = key.store_key(key.stack_facts(session), recipe, environment.variables, self.locations)
        self.snapshot = Snapshot(
            folder=folder,
            roots=_roots(session, folder, options),
            python=environment.python,
            variables=environment.variables,
            known=self.note.known if self.note else {},
        )

    def has_to_compile(self) -> bool:
        return not (self._current_note or self._stored)

    def run(self) -> Built:
        session, note = self.session, self._current_note
        found = note.record if note else self._stored
        record, jobs = (found, 0) if found else self._compile()
        self._warn_of_missing_gpus(record, compiled=bool(jobs))
        self.warn(missing_proof(record.name, record.binaries, self.options.known) if jobs else ())
        built = Built(
            name=record.name,
            version=record.version,
            status="built" if jobs else "stored",
            editable=note.editable if note else self._can_be_editable(record),
            jobs=jobs,
            binaries=list(record.binaries),
            log=session.log.path,
        )
        if isinstance(self.to, WheelDir):
            if not jobs:
                built = replace(built, binaries=load_wheel(session, self.wheels / record.wheel, record))
            covered = shared_architectures(record.binaries)
            return replace(built, wheel=label_wheel(self.wheels / record.wheel, session.stack, self.to.folder, covered))
        with exclusive_build(str(session.site)):
            if self.options.dependencies:
                package = self.options.known.named(record.name)
                requires = [*record.requires, *(package.requires if package else ())]
                requires = with_extras(requires, extras_of(self.extension.source))
                lacking, warnings = pip.plan_requirements(session, requires, record.name, self.options)
                pip.install_lacking(session, lacking, record.name, self.options.index)
                self.warn(warnings)
            built, faults = (note.built(built.log), []) if note else self._install(record, built)
        compile_commands.save(session, record, self.snapshot, self.options)
        if not errors(faults):
            freshness.write_note(
                session, self.extension, self.options, record, built, self.snapshot, self.key, self.editable
            )
        elif self.options.dependencies or self.options.recorded:
            raise CheckFailed.of(faults)
        self.warn([replace(fault, severity="warning") for fault in faults])
        return built

    @cached_property
    def _current_note(self) -> freshness.Note | None:
        """Return the note of the installed build, if that can stay."""
        note = self.note
        if not note or self.options.force or isinstance(self.to, WheelDir):
            return None
        if (note.key, note.asked_editable) != (self.key, self.editable):
            reason = "the stack, a build setting or a compiler's variable, such as CXXFLAGS, has changed"
        elif not self._same_variables(note.record):
            reason = "a variable that its build script reads has changed"
        else:
            reason = note.why_outdated(self.snapshot)
        if reason:
            log.info("%s is not current: %s", note.record.name, reason)
        return None if reason else note

    def _can_be_editable(self, record: WheelRecord) -> bool:
        is_tied = self.options.shares_sources and self.editable and loads_by_path(self.wheels / record.wheel)
        return self.editable and record.layout is not None and not is_tied

    def _same_variables(self, record: WheelRecord) -> bool:
        variables = self.session.environment.variables
        return record.variables == key.variables_digest(record.variable_names, variables, self.locations)

    def _fits(self, record: WheelRecord, *, editable: bool) -> bool:
        packaged = not (editable and record.layout) or self.options.shares_sources
        return self._same_variables(record) and not self.snapshot.first_change(record.inputs, packaged=packaged)

    @cached_property
    def _stored(self) -> WheelRecord | None:
        self.wheels.mkdir()
        fits = partial(self._fits, editable=self.editable)
        if record := None if self.options.force else store.find(self.key, fits, self.wheels):
            self.session.log.path.write_text(f"{record.wheel} came from the store\n", encoding="utf-8")
        return record

    def _compile(self) -> tuple[WheelRecord, int]:
        """Return the wheel's record, and how many files were compiled at once."""
        session, options = self.session, self.options
        session.log.path.write_bytes(b"")
        jobs, crowded = choose_jobs(measure_room(), options.jobs, session.environment.variables.get("MAX_JOBS", ""))
        self.warn(crowded)
        record = compile_wheel(session, self.extension, self.snapshot, options, self.warn, jobs, self.wheels)
        if record.inputs.unknown:
            log.info("%s is not stored: %s", record.name, record.inputs.unknown)
        else:
            store.put(self.key, record, self.wheels / record.wheel, partial(self._fits, editable=False))
        return record, jobs

    def _warn_of_missing_gpus(self, record: WheelRecord, *, compiled: bool) -> None:
        expected, folder = self.session.environment.expected, self.snapshot.folder
        gpus = probe_driver().gpus or (expected.gpus if expected else ())
        if faults := list(missing_gpu_findings(record.binaries, gpus)):
            self.warn([*faults, *(port_advice(self.session, folder, self.options) if folder and compiled else ())])

    def _install(self, record: WheelRecord, built: Built) -> tuple[Built, list[Finding]]:
        if self.editable and not built.editable and record.layout:
            log.warning("%s loads its binaries by their paths, so each stack gets a copy of it", record.name)
        elif self.editable and not built.editable:
            log.warning("%s packages files that differ from its sources, so a copy is installed", record.name)
        wheel, source = self.wheels / record.wheel, self.extension.source
        ours = list(self.note.installed.values()) if self.note else []
        binaries, faults = install(self.session, record, wheel, source, self.options, edit=built.editable, ours=ours)
        return replace(built, binaries=binaries), [] if self.options.imports_later else faults


def _roots(session: Session, folder: Path | None, options: Options) -> dict[str, str]:
    """Return the folders that are elsewhere in another checkout or on another machine."""
    python, toolchain = session.python, session.environment.toolchain
    roots = {"{site}": python.site, "{prefix}": python.prefix, "{base}": python.base_prefix}
    roots |= {"{toolchain}": str(toolchain or python.prefix), "{cache}": str(user_cache())}
    if folder:
        in_project = session.environment.prefix and folder.is_relative_to(options.root)
        tops = [targets.repository_of(folder), *([options.root] if in_project else [])]
        # First, since a venv may be made in the very top of a checkout.
        roots = {"{checkout}": str(min(tops, key=lambda top: len(top.parts))), **roots}
    return roots
