"""What every step of one command shares: its flags, its consent, its reporter and the project's lock.

Plain progress goes through `logging`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from provisioner.findings import Finding
from provisioner.install.installed import unfinished_marker
from provisioner.pixi.runner import end_orphans
from provisioner.project.project import Project
from provisioner.project.transaction import Transaction
from provisioner.project.trust import secure_state
from provisioner.resolve.consent import Consent, Prompter
from provisioner.state import exclusive_for_all

if TYPE_CHECKING:
    from provisioner.errors import ProvisionError
    from provisioner.extensions.request import Built
    from provisioner.install.sizes import StackSize
    from provisioner.project.moves import Move
    from provisioner.project.requirements import FittedRequirement
    from provisioner.repairs import RecordedRepair
    from provisioner.resolve.resolver import ChosenStack
    from provisioner.resolve.search import Resolution
    from provisioner.sources.extension import Extension
    from provisioner.verify.workspace import Stage
    from provisioner.workflows.probing import Verdict

log = logging.getLogger(__name__)


class Reporter(Prompter, Protocol):
    """Steps are reported as they end, so that a later failure does not lose them."""

    def findings(self, found: Iterable[Finding]) -> None:
        """Findings that are part of the command's answer."""

    def warn(self, found: Iterable[Finding]) -> None:
        """Findings met on the way."""

    def using_stack(self, name: str, why: str, *, is_alone: bool = False) -> None:
        """The stack that what follows is about. `is_alone` is for a project with only the default one."""

    def stack(self, planned: "ChosenStack", resolution: "Resolution", sizes: dict[str, "StackSize"]) -> None: ...

    def repository(
        self,
        requirements: Sequence["FittedRequirement"],
        extensions: Sequence["Extension"],
        packages: Sequence[tuple[str, str, int | None]],
    ) -> None:
        """`packages` are the prebuilt ones and the extensions: name, source, and how many files each compiles."""

    def recorded(
        self,
        entry_points: Sequence[str],
        side_scripts: Mapping[str, Sequence[str]],
        repairs: Sequence["RecordedRepair"],
        new: Sequence["RecordedRepair"],
    ) -> None:
        """The entry points and all repairs. `side_scripts` lists the modules that each would need besides."""

    def probed(self, verdicts: Sequence["Verdict"]) -> None: ...

    def proposed(self, repairs: Sequence["RecordedRepair"]) -> None:
        """Repairs that have not been made yet."""

    def repaired(self, repairs: Sequence["RecordedRepair"]) -> None:
        """The repairs that stand in a Python of the user's."""

    def built(self, extension: "Extension", outcome: "Built | ProvisionError", log: Path) -> None: ...

    def moves(self, moves: Sequence["Move"], *, other_stack: str = "") -> None:
        """Show what moved in the command's own stack, or in the one that `other_stack` names."""

    def locked(self, root: Path) -> None: ...

    def downloading(self, total: int) -> AbstractContextManager[Callable[[float], None]]:
        """Show the progress of `total` bytes. The context's value is a function that takes how many are done."""

    def installed(self, prefix: Path) -> None: ...

    def verifying(self, names: Sequence[str]) -> None: ...

    def stage(self, stage: "Stage") -> None: ...

    def verify_skipped(self, names: Sequence[str], reason: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where to report, and the flags that mean the same in every command. A command makes one, and passes it on."""

    reporter: Reporter
    offline: bool = False
    dry_run: bool = False
    verify: bool = True
    yes: bool = False
    install_msvc: bool = False

    @cached_property
    def consent(self) -> Consent:
        return Consent(self.reporter, yes=self.yes)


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
        if transaction.unfinished or any(project.state.glob(f"**/{unfinished_marker(project).name}")):
            end_orphans(project.root)
        if transaction.unfinished:
            log.info("undoing the changes of an interrupted run")
            transaction.roll_back()
        yield
