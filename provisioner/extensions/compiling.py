"""Compile sources, in place or in a copy, into a wheel that loads."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from provisioner import process
from provisioner.errors import BadInput, CheckFailed
from provisioner.extensions import compile_commands, fetch, rpath, targets, wheels
from provisioner.extensions.backend import BackendFailed, Observed, build_wheel
from provisioner.extensions.binaries import examine, missing_kernels
from provisioner.extensions.cache import inputs, key
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.cache.snapshot import Snapshot
from provisioner.extensions.editable import find_layout
from provisioner.extensions.request import Binary, Options, Warn, folder_of
from provisioner.extensions.session import Session
from provisioner.extensions.targets import describe
from provisioner.findings import Finding, errors
from provisioner.folders import user_cache
from provisioner.machine.binaries import is_binary
from provisioner.port.copy import ported_copy
from provisioner.port.plan import plan_port
from provisioner.portable.plan import WINDOWS
from provisioner.sources.extension import Extension, Folder
from provisioner.state import any_length, digest, file_digest, remove_tree
from provisioner.text import counted

_EXPLAINED_CHARACTERS = 20_000_000
log = logging.getLogger(__name__)


def explain_failure(summary: str, output: str, *, verify: str, empty_submodules: Sequence[Finding] = ()) -> CheckFailed:
    """Turn a failed build's output into an error. `verify` is the command that rules out the toolchain."""
    from provisioner.explain.causes import examine

    found = examine(output[-_EXPLAINED_CHARACTERS:].replace("\0", ""), commands=False).findings
    causes = [finding for finding in found if finding.severity == "error" and finding.cause != "inconclusive"]
    # A log cannot tell a header of an empty submodule from one of a library that is not installed.
    if empty_submodules and re.search(r"No such file|missing and no known rule|does not contain a CMakeLists", output):
        shown = causes[0].evidence if causes else ""
        own = [
            replace(finding, severity="error", evidence=f"{finding.evidence}\n{shown}".strip())
            for finding in empty_submodules
        ]
        causes = [*own, *(finding for finding in causes[1:] if finding.cause != "submodule-missing")]
    if causes:
        return CheckFailed.of(causes)
    lines = [line.strip()[:300] for line in output.splitlines() if line.strip()]
    evidence = next((finding.evidence for finding in found if finding.evidence), "\n".join(lines[-5:]))
    fix = f"{verify}    # rules out the toolchain"
    if symbol := re.search(r"undefined symbol: (\w+)", output):
        fix = f"add the file or the library that defines {symbol[1]} to the build\nor: {fix}"
    return CheckFailed(summary, cause="build-failed", evidence=evidence, fix=fix)


@dataclass(frozen=True, kw_only=True)
class Workplace:
    folder: Path
    """Where the build runs."""
    top: Path
    """The sources, or the folder above them that `copy` mirrors."""
    copy: Path | None = None

    def renamed(self, text: str) -> str:
        """Replace the copy's path with the user's, so that an error names a file that is still there."""
        return text.replace(str(self.copy), str(self.top)) if self.copy else text

    def rename_in(self, file: Path) -> None:
        if self.copy:
            file.write_text(self.renamed(file.read_text(encoding="utf-8")), encoding="utf-8")


@contextmanager
def workplace(
    session: Session, extension: Extension, folder: Path, options: Options, warn: Warn
) -> Iterator[Workplace]:
    source, changed = extension.source, options.port or bool(extension.patches)
    if isinstance(source, Folder) and not changed:
        yield Workplace(folder=folder, top=folder)
        return
    top = options.root if isinstance(source, Folder) else fetch.top_of(source, options.index)
    # ccache knows a file by its path, so that is the same each time. Windows has none, and needs an ASCII path.
    copy = session.scratch / "s" if WINDOWS else user_cache().resolve() / "copies" / digest(str(folder))[:12]
    remove_tree(copy)
    try:
        if changed:
            yield _ported(session, extension, folder, top, copy, options, warn)
        else:
            shutil.copytree(any_length(top), any_length(copy), symlinks=True)
            yield Workplace(folder=copy / folder.relative_to(top), top=top, copy=copy)
    finally:
        remove_tree(copy)


def _ported(
    session: Session, extension: Extension, folder: Path, top: Path, copy: Path, options: Options, warn: Warn
) -> Workplace:
    copy.mkdir(parents=True)
    patches = [options.root / patch for patch in extension.patches]
    ported = ported_copy(folder, copy, session.stack, port=options.port, patches=patches, root=top)
    if errors(ported.findings):
        raise CheckFailed.of(ported.findings)
    warn(ported.findings)
    for edit in ported.edits:
        session.log.write(f"ported {ported.top / edit.file}, line {edit.line}: {edit.rule}\n")
    if ported.edits:
        files = {edit.file for edit in ported.edits}
        log.info("ported a copy: %s in %s", counted(len(ported.edits), "edit"), counted(len(files), "file"))
    return Workplace(folder=ported.folder, top=ported.top, copy=copy)


def port_advice(session: Session, folder: Path, options: Options) -> list[Finding]:
    """Suggest --port, if a rule would mend sources that were built as they are."""
    if options.port:
        return []
    command = options.command("--port") if options.command else "provision update --port --build"
    return plan_port(folder, session.stack).advice(command)


def compile_wheel(
    session: Session, extension: Extension, snapshot: Snapshot, options: Options, warn: Warn, jobs: int, into: Path
) -> WheelRecord:
    """Compile `jobs` files at a time, put the wheel `into` a folder, and return its record."""
    source = extension.source
    original = folder_of(source, options) if isinstance(source, Folder) else fetch.sources_of(source, options.index)
    empty = targets.empty_submodules(original) if snapshot.folder else []
    warn(empty)
    start, references = _now(session), fetch.references(snapshot.folder) if snapshot.folder else ""
    with workplace(session, extension, original, options, warn) as place:
        log.info(
            "building %s, %s at a time", snapshot.folder or describe(source), "1 file" if jobs == 1 else f"{jobs} files"
        )
        try:
            wheel, observed = build_wheel(session, place.folder, extension.settings, options, jobs, warn)
        except BackendFailed as failure:
            place.rename_in(session.log.path)
            output = session.log.numbered(place.renamed(failure.output))
            error = explain_failure("the build failed", output, verify=_verify(session), empty_submodules=empty)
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
        libraries = _make_portable(session, unpacked)
        # Loading waits for an import of torch, which leaves time to read the inputs.
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(_load_binaries, session, unpacked, modules, libraries)
            found = inputs.find_inputs(observed, places, snapshot, placed)
        binaries = loading.result()
        if saved := inputs.changed_between(found, snapshot, written, start, _now(session)):
            found = replace(found, unknown=found.unknown or f"{saved[0]} was saved during the build")
        elif references and _asks_git(observed) and references != fetch.references(original):
            found = replace(found, unknown=found.unknown or "a commit or a tag was made during the build")
        package, variables = wheels.distribution(unpacked), session.environment.variables
        faults = missing_kernels(place.folder, unpacked, binaries, observed, variables)
        if (row := options.known.named(package.name)) and not row.describes(package.name, package.version):
            faults = [replace(fault, severity="warning") for fault in faults]
        if errors(faults):
            raise CheckFailed.of([*faults, *port_advice(session, original, options)])
        warn(faults)

    wheels.pack(unpacked, into / wheel.name, compress=True)
    names = inputs.variable_names(observed)
    return WheelRecord(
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
        tools=observed.tools,
        compiles=compile_commands.portable_flags(observed.commands, places) if snapshot.folder else {},
    )


def load_wheel(session: Session, wheel: Path, record: WheelRecord) -> list[Binary]:
    """Load the binaries of a wheel that was not just compiled, and raise if one that used to load does not."""
    wheels.unpack(wheel, unpacked := session.scratch / "wheel")
    modules = [binary.module for binary in record.binaries if binary.loading != "failed"]
    return _load_binaries(session, unpacked, modules, _make_portable(session, unpacked))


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


def _make_portable(session: Session, unpacked: Path) -> list[Path]:
    """Take this machine's folders out of the wheel's binaries. Return the other packages' folders that they need."""
    libraries = []
    for member in wheels.members(unpacked):
        place = (session.site / member).parent
        entries = rpath.make_portable(session, unpacked / member, place)
        own = session.site / member.partition("/")[0]
        libraries += [folder for folder in rpath.reached(entries, place) if not folder.is_relative_to(own)]
    return libraries


def _load_binaries(session: Session, unpacked: Path, announced: list[str], libraries: Sequence[Path]) -> list[Binary]:
    """Load the wheel's binaries, and raise if one of its modules fails."""
    paths = [unpacked / member for member in wheels.members(unpacked) if is_binary(member)]
    loads = examine(session, unpacked, paths, announced, libraries)
    # Where setuptools named its modules, any other binary is data that the package ships, perhaps for another system.
    required = [load for load in loads if load[0].module in announced]
    for binary, output in required or [load for load in loads if wheels.is_module(load[0].path.name)]:
        if binary.loading == "failed":
            summary = f"{binary.module} was built, but does not load, so it was not installed"
            log.info("%s", summary)
            raise explain_failure(summary, session.log.numbered(output), verify=_verify(session))
    return [replace(binary, path=binary.path.relative_to(unpacked)) for binary, _ in loads]


def _now(session: Session) -> int:
    """Return the time by the clock that dates files, which lags the precise one."""
    marker = session.scratch / "now"
    marker.write_bytes(b"now")
    return marker.stat().st_mtime_ns


def _verify(session: Session) -> str:
    """Return the command that tests the toolchain which this build used."""
    if session.environment.prefix:
        return "provision verify"
    python = ("--python", session.environment.python)
    return process.quote(["provision", "run", *python, "provision", "verify", *python])
