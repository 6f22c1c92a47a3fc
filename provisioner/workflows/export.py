"""provision export: write one kind of export from the lock, and keep it current from then on."""

import logging
from difflib import get_close_matches
from pathlib import Path

from provisioner.errors import BadInput
from provisioner.exports.kinds import write_export
from provisioner.project.locked import Locked
from provisioner.project.project import find_project
from provisioner.project.settings import EXPORTS
from provisioner.workflows.context import working_in

log = logging.getLogger(__name__)


def export(kind: str) -> tuple[Path, list[str]]:
    """Write an export. Return the project's folder, and the files' paths in it."""
    chosen = kind.strip().lower()
    if chosen not in EXPORTS:
        # Singularity is Apptainer's former name.
        near = get_close_matches(chosen.replace("singularity", "apptainer"), EXPORTS, 1)
        raise BadInput(
            f"{kind!r} is not a kind of export",
            evidence=f"the kinds are {', '.join(EXPORTS)}",
            fix=f"provision export {near[0]}" if near else "",
        )
    project = find_project()
    with working_in(project):
        files = write_export(Locked.read(project), chosen)
    top = next((folder for folder in (project.root, *project.root.parents) if (folder / ".git").exists()), project.root)
    if chosen == "github" and top != project.root:
        log.warning(
            "GitHub reads workflows only in the repository's top folder; copy it to %s, and there set PROJECT to %s",
            top / files[0],
            project.root.relative_to(top).as_posix(),
        )
    return project.root, files
