"""Where a build runs: in the user's folder, or in a copy of sources that have to stay as they are."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from provisioner.build import fetch
from provisioner.build.files import digest
from provisioner.build.request import Options, Warn
from provisioner.build.session import Session
from provisioner.errors import CheckFailed
from provisioner.extensions import Extension, Folder
from provisioner.findings import Finding, errors
from provisioner.folders import user_cache
from provisioner.port.copy import ported_copy
from provisioner.port.plan import plan_port
from provisioner.portable.plan import WINDOWS
from provisioner.rules.stack import Stack

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Workplace:
    folder: Path
    """Where the build runs."""
    top: Path
    """The sources, or the folder above them that `copy` mirrors."""
    copy: Path | None = None

    def renamed(self, text: str) -> str:
        """So that an error names a file that is still there."""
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
    shutil.rmtree(copy, ignore_errors=True)
    try:
        if changed:
            yield _ported(session, extension, folder, top, copy, options, warn)
        else:
            shutil.copytree(top, copy, symlinks=True)
            yield Workplace(folder=copy / folder.relative_to(top), top=top, copy=copy)
    finally:
        shutil.rmtree(copy, ignore_errors=True)


def _ported(
    session: Session, extension: Extension, folder: Path, top: Path, copy: Path, options: Options, warn: Warn
) -> Workplace:
    copy.mkdir(parents=True)
    patches = [options.root / patch for patch in extension.patches]
    ported = ported_copy(folder, copy, _stack(session), port=options.port, patches=patches, root=top)
    if errors(ported.findings):
        raise CheckFailed.of(ported.findings)
    warn(ported.findings)
    for edit in ported.edits:
        session.log.write(f"ported {ported.top / edit.file}, line {edit.line}: {edit.rule}\n")
    if options.port:
        log.info("ported a copy: %d edits in %d files", len(ported.edits), len({edit.file for edit in ported.edits}))
    return Workplace(folder=ported.folder, top=ported.top, copy=copy)


def port_advice(session: Session, folder: Path, options: Options) -> list[Finding]:
    """A warning, if a rule would mend sources that were built as they are."""
    if options.port:
        return []
    command = options.command("--port") if options.command else "provision update --port --build"
    return plan_port(folder, _stack(session)).advice(command)


def _stack(session: Session) -> Stack:
    return session.environment.expected or session.python.stack
