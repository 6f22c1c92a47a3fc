"""provision pack: one file with all that a stack needs on a machine with no network."""

import logging
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile, is_zipfile

from provisioner.errors import BadInput, CheckFailed
from provisioner.extensions.cache.freshness import Note, note_path, read_note
from provisioner.extensions.cache.store import stored_wheel
from provisioner.findings import errors
from provisioner.install.installed import installed_prefix
from provisioner.pack.archive import INDEX, Contents, writing
from provisioner.pack.filling import fill
from provisioner.portable.plan import host_platform
from provisioner.project.checking import drift, lock_findings
from provisioner.project.generated import lock_digest
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.resolve.request import Request
from provisioner.workflows.context import Context, working_in
from provisioner.workflows.extensions import project_options
from provisioner.workflows.install import set_up

log = logging.getLogger(__name__)


def pack(project: Project, out: Path, platform: str, context: Context) -> Contents:
    """Write a pack. With no `platform` it is for this one, or else for the stack's first."""
    _check_place(out)
    with working_in(project):
        locked = Locked.read(project)
        platform = platform or (host_platform() if host_platform() in locked.plans else next(iter(locked.plans)))
        if platform not in locked.plans:
            raise BadInput(
                f"the stack is not locked for {platform}",
                cause="platform-missing",
                evidence=f"it is locked for {', '.join(locked.plans)}",
                fix=Request(platforms=(platform,)).command("update"),
            )
        if broken := errors(lock_findings(locked)):
            raise CheckFailed.of(broken)
        notes = _build(locked, platform, context)
        contents = Contents(stack=project.stack_name, platform=platform, lock=lock_digest(locked.lock, platform))
        log.info("packing for %s", platform)
        index = project_options(project, offline=False).index
        with writing(out, contents) as writer:
            fill(writer, locked, platform, notes, index, context.reporter.downloading)
    return replace(contents, items=list(writer.items.values()))


def _check_place(out: Path) -> None:
    if out.is_dir():
        raise BadInput(f"--out takes a file's name, and {out} is a folder")
    if not out.parent.is_dir():
        raise BadInput(f"there is no folder {out.parent}")
    if out.exists() and not _is_pack(out):
        raise BadInput(f"{out} exists, and is not a pack", fix="give another --out, or delete that file")


def _is_pack(path: Path) -> bool:
    if not (path.is_file() and is_zipfile(path)):
        return False
    with ZipFile(path) as archive:
        return INDEX in archive.namelist()


def _build(locked: Locked, platform: str, context: Context) -> list[Note]:
    """Build the extensions if this machine can, and return the notes of their builds."""
    extensions = locked.settings.extensions_for(platform)
    if not extensions or platform != host_platform():
        context.reporter.warn(drift(locked))
        if extensions:
            names = ", ".join(each.name for each in extensions)
            log.warning(
                "nothing can be compiled here for %s, so these are built where the pack is installed: %s",
                platform,
                names,
            )
        return []
    set_up(locked, context, for_others=True)
    prefix, options = installed_prefix(locked.project), project_options(locked.project, offline=False)
    paths = [note_path(prefix, prefix, each, options) for each in extensions]
    # An installed build stays current after the store has dropped its wheel.
    if dropped := [path for path in paths if (note := read_note(path)) and _has_left_store(note)]:
        for path in dropped:
            path.unlink()
        set_up(locked, context, for_others=True)
    return list(filter(None, map(read_note, paths)))


def _has_left_store(note: Note) -> bool:
    return not (note.record.inputs.unknown or stored_wheel(note.key, note.record))
