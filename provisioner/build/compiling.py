"""From sources to a wheel that loads, and the record of what decided it."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from provisioner import process
from provisioner.build import fetch, inputs, key, search_paths, sources, wheels
from provisioner.build.backend import Observed, build_wheel
from provisioner.build.binaries import examine
from provisioner.build.copies import port_advice, workplace
from provisioner.build.editable import find_layout
from provisioner.build.failures import explained
from provisioner.build.files import NATIVE_FILES, Files, file_digest
from provisioner.build.record import WheelRecord
from provisioner.build.request import Binary, Options, Warn, folder_of
from provisioner.build.session import Session
from provisioner.build.targets import describe
from provisioner.build.tools import needs_only_tools
from provisioner.build.turns import Turn
from provisioner.errors import BadInput
from provisioner.extensions import Extension, Folder
from provisioner.folders import user_cache
from provisioner.port.copy import top_of

log = logging.getLogger(__name__)

_TORCH_HEADERS = ("ATen", "c10", "caffe2", "torch")


@dataclass(frozen=True, kw_only=True)
class Compiled:
    record: WheelRecord
    jobs: int
    unkeyed: str
    """Why the record may not hold all that decided the wheel, which is then not stored."""
    outdated: bool
    """Whether a source was saved while it was compiled."""


def compile_wheel(
    session: Session, extension: Extension, files: Files, options: Options, warn: Warn, turn: Turn, into: Path
) -> Compiled:
    """The wheel goes `into` a folder. `files` is a look at the sources before the build."""
    source = extension.source
    original = folder_of(source, options) if isinstance(source, Folder) else fetch.sources_of(source, options.index)
    empty = sources.empty_submodules(original) if files.folder else []
    warn(empty)
    if not needs_only_tools(original, turn.earlier_names):
        turn.wait()
    start, before = _now(session), set(files.everything)
    with workplace(session, extension, original, options, warn) as place:
        with turn.machine.share(_compiled_files(original)) as jobs:
            at_once = "1 file" if jobs == 1 else f"{jobs} files"
            log.info("building %s, %s at a time", files.folder or describe(source), at_once)
            attempt = build_wheel(session, place.folder, extension.settings, options, jobs, warn)
        turn.machine.check()
        place.rename_in(session.log.path)
        if not attempt.wheel:
            output = session.log.numbered(place.renamed(attempt.result.output))
            error = explained("the build failed", output, verify=_verify(session), empty_submodules=empty)
            error.findings += port_advice(session, original, options)
            raise error

        unpacked, observed = session.scratch / "wheel", attempt.observed
        wheels.unpack(attempt.wheel, unpacked)
        if (unpacked / "torch" / "__init__.py").exists():
            raise BadInput(f"{describe(source)} would replace torch, which provision never does")
        binaries, search = _checked_binaries(session, unpacked, observed)
        top = place.copy or (top_of(original, options.root) if observed.unseen else original)
        places = inputs.Places(folder=place.folder, top=top, copy=place.copy, roots=files.roots, keyed=_keyed(session))
        written = places.own(observed.written)
        used = places.own([*observed.read, *observed.copied])
        layout = find_layout(unpacked, original, used, written, places.links(written)) if files.folder else None
        after = replace(files)
        found = inputs.find_inputs(observed, places, session.environment.variables, after, before, layout)
        names = inputs.variable_names(observed, places)

    wheels.pack(unpacked, into / attempt.wheel.name, compress=True)
    package = wheels.distribution(unpacked)
    compiled_cuda = [Path(file).name for module in observed.modules for file in module.files if file.endswith(".cu")]
    record = WheelRecord(
        name=package.name,
        version=package.version,
        requires=package.requires or [],
        wheel=attempt.wheel.name,
        sha256=file_digest(into / attempt.wheel.name),
        binaries=binaries,
        packages=sorted({member.partition("/")[0].removesuffix(".py") for member in wheels.members(unpacked)}),
        cuda_sources=(compiled_cuda or sources.cuda_sources(original))[:1],
        inputs=found,
        variable_names=names,
        variables=key.variables_digest(names, session.environment.variables, key.locations(session, options.root)),
        layout=layout,
    )
    saved = inputs.changed_between(found, after, written, start, _now(session)) if files.folder else []
    unkeyed = f"{saved[0]} was saved during the build" if saved else _unkeyed(observed, search, bool(files.folder))
    return Compiled(record=record, jobs=jobs, unkeyed=unkeyed, outdated=bool(saved))


def _checked_binaries(session: Session, unpacked: Path, observed: Observed) -> tuple[list[Binary], list[str]]:
    """The wheel's binaries, made portable and loaded; and the folders in which they still look for libraries."""
    members = list(filter(wheels.is_binary, wheels.members(unpacked)))
    search, libraries = [], []
    for member in members:
        place = (session.site / member).parent
        entries = search_paths.make_portable(session, unpacked / member, place)
        search += entries
        own = session.site / member.partition("/")[0]
        libraries += [folder for folder in search_paths.reached(entries, place) if not folder.is_relative_to(own)]
    announced = [module.name for module in observed.modules]
    loads = examine(session, unpacked, [unpacked / member for member in members], announced, libraries)
    # Where setuptools named its modules, any other binary is data that the package ships, perhaps for another system.
    for binary, output in [load for load in loads if load[0].module in announced] or loads:
        if binary.loading == "failed":
            summary = f"{binary.module} was built, but does not load, so it was not installed"
            log.info("%s", summary)
            raise explained(summary, session.log.numbered(output), verify=_verify(session))
    return [replace(binary, path=binary.path.relative_to(unpacked)) for binary, _ in loads], search


def _unkeyed(observed: Observed, search: Sequence[str], from_folder: bool) -> str:
    native = [flag for module in observed.modules for flag in module.flags if re.search(r"[= ]native$|^native$", flag)]
    reasons = [
        *(f"its build contacted {host}" for host in observed.hosts),
        *(f"what {program} read is unknown" for program in observed.unseen if from_folder),
        *(f"{flag} makes it particular to this machine" for flag in native),
        *(f"it looks for libraries in {folder}" for folder in search if os.path.isabs(folder)),
    ]
    return reasons[0] if reasons else ""


def _keyed(session: Session) -> list[str]:
    environment, python = session.environment, session.python
    folders = [session.scratch, python.include, user_cache(), session.site / "nvidia"]
    folders += [python.torch.folder] if python.torch else []
    # conda's torch has its headers among everyone else's.
    folders += [Path(python.prefix, top, name) for top in ("include", "Library/include") for name in _TORCH_HEADERS]
    if environment.prefix:
        folders += [environment.prefix / name for name in ("provision", "targets")]
    elif environment.toolchain:
        folders.append(environment.toolchain)
    toolkit = environment.variables.get("CUDA_HOME", "")
    # On Windows, conda's toolkit shares its folder with every other library.
    if toolkit and not (environment.prefix and Path(toolkit) in (environment.prefix, environment.prefix / "Library")):
        folders.append(toolkit)
    included = environment.variables.get("INCLUDE", "").split(os.pathsep)
    return [*map(str, folders), *filter(key.VISUAL_STUDIO.search, included)]


def _compiled_files(folder: Path) -> int:
    """About how many files can be compiled at once. There is no telling where some lie above the folder."""
    script = folder / "setup.py"
    if script.is_file() and re.search(rb"\.\.[/\\\"']|\.parent\b|dirname\(\w*\.?\w*\.?dirname", script.read_bytes()):
        return sys.maxsize
    native = Files(folder=folder, roots={}).listed(NATIVE_FILES)
    return sum(name.endswith((".cu", ".cpp", ".cc", ".c", ".cxx")) for name in native)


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
