"""Lock the project, and undo an interrupted change."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from provisioner.install.installed import unfinished_marker
from provisioner.pixi.runner import end_orphans
from provisioner.project.project import Project
from provisioner.project.transaction import Transaction
from provisioner.project.trust import secure_state
from provisioner.state import exclusive_for_all

log = logging.getLogger(__name__)


@contextmanager
def working_in(project: Project, *, dry_run: bool = False) -> Iterator[None]:
    """Lock a project, and undo any interrupted change. A dry run does neither, and reads the files as they are."""
    transaction = Transaction(project)
    if dry_run:
        if transaction.unfinished:
            log.warning("an earlier change is unfinished; a dry run does not undo it, and reads the files as they are")
        yield
        return
    with exclusive_for_all(project.root):
        secure_state(project)
        if transaction.unfinished or unfinished_marker(project).exists():
            end_orphans(project.root)
        if transaction.unfinished:
            log.info("undoing the changes of an interrupted run")
            transaction.roll_back()
        yield
