"""What every step of one command shares."""

from dataclasses import dataclass
from functools import cached_property

from provisioner.resolve.consent import Consent
from provisioner.workflows.reporter import Reporter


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
