"""Compile sources into a wheel that loads, with a record of what decided it."""

import logging
import re
import sys
from dataclasses import replace
from pathlib import Path

from provisioner import process
from provisioner.build import fetch, git, inputs, key, search_paths, sources, wheels
from provisioner.build.backend import BackendFailed, Observed, build_wheel
from provisioner.build.binaries import examine
from provisioner.build.copies import Workplace, port_advice, workplace
from provisioner.build.editable import find_layout
from provisioner.build.failures import explained
from provisioner.build.files import file_digest
from provisioner.build.kernels import missing_kernels
from provisioner.build.record import Inputs, WheelRecord
from provisioner.build.request import Binary, Options, Warn, folder_of
from provisioner.build.session import Session
from provisioner.build.snapshot import Snapshot, question
from provisioner.build.targets import describe
from provisioner.build.tools import needs_only_tools
from provisioner.build.turns import Turn
from provisioner.errors import BadInput, CheckFailed
from provisioner.extensions import Extension, Folder
from provisioner.findings import errors
from provisioner.folders import user_cache
from provisioner.scan.tree import Tree

log = logging.getLogger(__name__)


def compile_wheel(
    session: Session, extension: Extension, snapshot: Snapshot, options: Options, warn: Warn, turn: Turn, into: Path
) -> tuple[WheelRecord, int]:
    """Put the wheel `into` a folder. Return its record, and how many files were compiled at once."""
    source = extension.source
    original = folder_of(source, options) if isinstance(source, Folder) else fetch.sources_of(source, options.index)
    empty = sources.empty_submodules(original) if snapshot.folder else []
    warn(empty)
    if not needs_only_tools(original, turn.earlier_names):
        turn.wait()
    start, references = _now(session), git.references(snapshot.folder) if snapshot.folder else ""
    with workplace(session, extension, original, options, warn) as place:
        try:
            with turn.machine.share(_compiled_files(original)) as jobs:
                at_once = "1 file" if jobs == 1 else f"{jobs} files"
                log.info("building %s, %s at a time", snapshot.folder or describe(source), at_once)
                wheel, observed = build_wheel(session, place.folder, extension.settings, options, jobs, warn)
        except BackendFailed as failure:
            turn.machine.check()
            place.rename_in(session.log.path)
            output = session.log.numbered(place.renamed(failure.output))
            error = explained("the build failed", output, verify=_verify(session), empty_submodules=empty)
            error.findings += port_advice(session, original, options)
            raise error from None
        place.rename_in(session.log.path)

        unpacked = session.scratch / "wheel"
        wheels.unpack(wheel, unpacked)
        if (unpacked / "torch" / "__init__.py").exists():
            raise BadInput(f"{describe(source)} would replace torch, which provision never does")
        places = _places(session, place, original, snapshot)
        changed, modules = observed.paths("create", "write"), [module.name for module in observed.modules]
        used, written = places.own(observed.paths("read")), places.own(changed)
        layout = (
            find_layout(unpacked, original, used, written, places.links(changed), modules) if snapshot.folder else None
        )
        placed = {name: unpacked / member for member, name in layout.placed.items()} if layout else {}
        binaries = _checked_binaries(session, unpacked, modules)
        found = inputs.find_inputs(observed, places, snapshot, placed)
        if found.unknown:
            found = _with_conda_packages(found, snapshot)
        elif saved := inputs.changed_between(found, snapshot, written, start, _now(session)):
            found = _outdated(found, f"{saved[0]} was saved during the build")
        elif references and _asks_git(observed) and references != git.references(original):
            found = _outdated(found, "a commit or a tag was made during the build")
        faults = missing_kernels(place.folder, unpacked, binaries, observed, session.environment.variables)
        if errors(faults):
            raise CheckFailed.of([*faults, *port_advice(session, original, options)])
        warn(faults)

    wheels.pack(unpacked, into / wheel.name, compress=True)
    package, names = wheels.distribution(unpacked), inputs.variable_names(observed)
    record = WheelRecord(
        name=package.name,
        version=package.version,
        requires=package.requires or [],
        wheel=wheel.name,
        sha256=file_digest(into / wheel.name),
        binaries=binaries,
        packages=sorted({member.partition("/")[0].removesuffix(".py") for member in wheels.members(unpacked)}),
        inputs=found,
        variable_names=names,
        variables=key.variables_digest(names, session.environment.variables, key.locations(session, options.root)),
        layout=layout,
    )
    return record, jobs


def _places(session: Session, place: Workplace, original: Path, snapshot: Snapshot) -> inputs.Places:
    environment, cache = session.environment, user_cache()
    return inputs.Places(
        folder=original,
        top=place.top,
        copy=place.copy,
        pinned=not snapshot.folder,
        roots=snapshot.roots,
        temporary=[str(folder) for folder in (session.scratch, cache / "build-tools", cache / "bytecode")],
        views=[str(folder / "provision") for folder in (environment.toolchain,) if folder] + [str(cache / "pythons")],
    )


def _asks_git(observed: Observed) -> bool:
    return any(event.kind == "run" and Path(event.details[0]).stem == "git" for event in observed.events)


def _outdated(found: Inputs, reason: str) -> Inputs:
    """Return inputs that never match again, since no file has this digest."""
    return replace(found, unknown=reason, compiled={question("file", "setup.py"): reason})


def _with_conda_packages(found: Inputs, snapshot: Snapshot) -> Inputs:
    """A program whose reading is unknown may have read any of the environment's libraries."""
    listing = question("list", "{prefix}/conda-meta", "*.json")
    return replace(found, compiled={**found.compiled, listing: snapshot.answer(listing, found)})


def _checked_binaries(session: Session, unpacked: Path, announced: list[str]) -> list[Binary]:
    """Take this machine's folders out of the wheel's binaries, and load them."""
    libraries = []
    for member in wheels.members(unpacked):
        place = (session.site / member).parent
        entries = search_paths.make_portable(session, unpacked / member, place)
        own = session.site / member.partition("/")[0]
        libraries += [folder for folder in search_paths.reached(entries, place) if not folder.is_relative_to(own)]
    paths = [unpacked / member for member in wheels.members(unpacked) if wheels.is_binary(member)]
    loads = examine(session, unpacked, paths, announced, libraries)
    # Where setuptools named its modules, any other binary is data that the package ships, perhaps for another system.
    required = [load for load in loads if load[0].module in announced]
    for binary, output in required or [load for load in loads if wheels.is_module(load[0].path.name)]:
        if binary.loading == "failed":
            summary = f"{binary.module} was built, but does not load, so it was not installed"
            log.info("%s", summary)
            raise explained(summary, session.log.numbered(output), verify=_verify(session))
    return [replace(binary, path=binary.path.relative_to(unpacked)) for binary, _ in loads]


def _compiled_files(folder: Path) -> int:
    """About how many files can be compiled at once. There is no telling where some lie above the folder."""
    script = folder / "setup.py"
    if script.is_file() and re.search(rb"\.\.[/\\\"']|\.parent\b|dirname\(\w*\.?\w*\.?dirname", script.read_bytes()):
        return sys.maxsize
    return sum(name.endswith((".cu", ".cpp", ".cc", ".c", ".cxx")) for name in Tree(folder).all_files())


def _now(session: Session) -> int:
    """By the clock that dates files, which lags the precise one."""
    marker = session.scratch / "now"
    marker.write_bytes(b"now")
    return marker.stat().st_mtime_ns


def _verify(session: Session) -> str:
    python = session.environment.python
    return (
        "provision verify" if session.environment.prefix else process.quote(["provision", "verify", "--python", python])
    )
