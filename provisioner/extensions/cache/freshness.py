"""Return the installed build if its inputs are unchanged."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner import __version__
from provisioner.errors import BadInput
from provisioner.extensions.cache import key
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.cache.snapshot import Snapshot, needs_path
from provisioner.extensions.request import Built, Editable, Options, destination, folder_of, log_path
from provisioner.extensions.session import Session
from provisioner.extensions.targets import describe
from provisioner.folders import user_cache
from provisioner.machine.binaries import is_binary
from provisioner.portable.plan import read_cache, write_cache
from provisioner.sources.extension import Extension, Folder
from provisioner.state import digest


@dataclass(frozen=True, kw_only=True)
class Note:
    key: str
    record: WheelRecord
    asked_editable: bool
    editable: bool
    paths: Sequence[str]
    """Where the record's binaries are."""
    installed: dict[str, str]
    """Digests of the installed files that would change if anything replaced or removed the package."""
    roots: dict[str, str]
    python: str
    path: str
    """PATH, as activation made it."""
    known: dict[str, str]
    stack: dict[str, str]
    """Sizes and times of the stack's own files. These and `before_activation` stand in for the key in `current`."""
    before_activation: str

    def why_outdated(self, snapshot: Snapshot) -> str:
        """Return what has changed in the inputs or the installed package, or why that cannot be told."""
        inputs = self.record.inputs
        if inputs.unknown:
            return inputs.unknown
        damaged = (path for path, value in self.installed.items() if snapshot.content(path) != value)
        changed = next(damaged, "") or snapshot.first_change(inputs, packaged=not self.editable)
        return changed and f"{changed} has changed"

    def built(self, log: Path) -> Built:
        record = self.record
        binaries = [replace(binary, path=Path(path)) for binary, path in zip(record.binaries, self.paths, strict=True)]
        return Built(
            name=record.name,
            version=record.version,
            status="current",
            editable=self.editable,
            jobs=0,
            binaries=binaries,
            log=log,
        )


def current(prefix: Path, extension: Extension, options: Options) -> Built | None:
    """Return the installed build if it is current, without activating. None means that only `build` can tell."""
    path = note_path(prefix, prefix, extension, options)
    note = None if options.force else read_note(path)
    if not note or note.asked_editable != (destination(extension) == Editable()) or note.stack != _times(note.stack):
        return None
    snapshot = Snapshot(
        folder=source_folder(extension, options),
        roots=note.roots,
        python=Path(note.python),
        variables={**os.environ, "PATH": note.path},
        known=dict(note.known),
    )
    try:
        if note.before_activation != _before_activation(prefix, extension, options, note.record):
            return None
    except BadInput:
        return None
    if note.why_outdated(snapshot):
        return None
    if snapshot.known != note.known:
        _write(path, replace(note, known=snapshot.known))
    return note.built(log_path(extension, options))


def source_folder(extension: Extension, options: Options) -> Path | None:
    return folder_of(extension.source, options) if isinstance(extension.source, Folder) else None


def note_path(prefix: Path | None, python: Path, extension: Extension, options: Options) -> Path:
    """Return where the note of an installed build is kept. A project's is in its environment, and goes with it."""
    source = source_folder(extension, options) or describe(extension.source)
    return _notes(prefix, python) / f"{digest(str(source))}.json"


def installed_builds(prefix: Path | None, python: Path) -> set[str]:
    """Name the packages that provision has compiled for a Python, and that are still there."""
    notes = filter(None, map(read_note, _notes(prefix, python).glob("*.json")))
    return {canonicalize_name(note.record.name) for note in notes if all(map(os.path.exists, note.installed))}


def note_prebuilt(prefix: Path, name: str) -> None:
    """Note a wheel that `build` has put into a project's environment, so that `install` leaves it there."""
    write_cache(str(_notes(prefix, prefix) / f"{name}.json"), {"record": {"name": name}})


def _notes(prefix: Path | None, python: Path) -> Path:
    return prefix / "provision" / "built" if prefix else user_cache() / "built" / digest(str(python))[:16]


def read_note(path: Path) -> Note | None:
    data = read_cache(str(path))
    if not isinstance(data, dict) or data.pop("release", None) != __version__:
        return None
    try:
        return Note(**{**data, "record": WheelRecord.of(data["record"])})
    except (KeyError, TypeError):
        return None


def write_note(
    session: Session,
    extension: Extension,
    options: Options,
    record: WheelRecord,
    built: Built,
    snapshot: Snapshot,
    store_key: str,
    asked_editable: bool,
) -> None:
    environment, torch = session.environment, session.python.torch
    name = canonicalize_name(record.name)
    infos = [info for info in session.site.glob("*.dist-info") if canonicalize_name(info.name.split("-")[0]) == name]
    made = record.layout.placed.values() if record.layout and built.editable else ()
    placed = [name for name in made if not (options.shares_sources and is_binary(name))]
    watched = [*(str(info / "RECORD") for info in infos), *(str(binary.path) for binary in built.binaries), *placed]
    stack = [environment.python, *key.compilers(session), *([torch.folder / "version.py"] if torch else [])]
    note = Note(
        key=store_key,
        record=record,
        asked_editable=asked_editable,
        editable=built.editable,
        paths=[str(binary.path) for binary in built.binaries],
        installed={file: snapshot.content(file) for file in watched},
        roots=dict(snapshot.roots),
        python=str(environment.python),
        path=environment.variables.get("PATH", ""),
        known=snapshot.known,
        stack=_times(map(str, stack)),
        before_activation=_before_activation(environment.prefix, extension, options, record),
    )
    _write(note_path(environment.prefix, environment.python, extension, options), note)


def _write(path: Path, note: Note) -> None:
    write_cache(str(path), {**vars(note), "record": note.record.as_data(), "release": __version__})


def _before_activation(prefix: Path | None, extension: Extension, options: Options, record: WheelRecord) -> str:
    recipe = asdict(key.recipe_of(extension, options))
    inherited = key.inherited_digest(
        [*record.variable_names, *(["PATH"] if needs_path(record.inputs) else [])], os.environ
    )
    scripts = _times(map(str, prefix.glob("etc/conda/activate.d/*") if prefix else ()))
    return digest([recipe, options.stamp, key.stack_packages(prefix), scripts, inherited])


def _times(paths: Iterable[str]) -> dict[str, str]:
    found = {path: os.stat(path) if os.path.exists(path) else None for path in paths}
    return {path: f"{status.st_size} {status.st_mtime_ns}" if status else "" for path, status in found.items()}
