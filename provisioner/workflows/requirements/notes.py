"""Telling what became of each requirement, so that nothing is dropped in silence."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from provisioner import process
from provisioner.findings import Finding
from provisioner.port.plan import plan_port
from provisioner.project.requirements import FittedRequirement
from provisioner.project.settings import Settings
from provisioner.redact import redact
from provisioner.resolve.search import Resolution
from provisioner.scan.pip_file import COMPUTED, INVALID
from provisioner.workflows.change_options import Change
from provisioner.workflows.reporter import Reporter
from provisioner.workflows.requirements.repository import Fitted, Repository

log = logging.getLogger(__name__)


def report(repository: Repository, fitted: Fitted, resolution: Resolution, change: Change, reporter: Reporter) -> None:
    def command(*more: str) -> str:
        return change.command(change.request, *more)

    before, settings = repository.before, fitted.settings
    if fitted.fitting and fitted.fitting.ours and not change.edit:
        log.info("left to the stack, whatever versions the repository names: %s", ", ".join(fitted.fitting.ours))
    if fitted.fitting and fitted.fitting.overruled:
        log.info("left to the manifest, which names them too: %s", ", ".join(fitted.fitting.overruled))
    if fitted.fitting and fitted.fitting.came_along:
        names = ", ".join(fitted.fitting.came_along)
        log.info("left out of the exported environment, since they are no Python packages on the channels: %s", names)
    if (fitted.fitting or not repository.manifest.settings) and fitted.repo.other_files:
        log.info("not read, since requirements.txt does not include them: %s", ", ".join(fitted.repo.other_files))
    for folder in fitted.repo.passed_over if list(before.found) != fitted.repo.found or not before.found else ():
        adding = process.quote(["provision", "add", "--extension", folder])
        log.info("%s compiles too, but seems to be a copy or not in use; to build it: %s", folder, adding)
    if not change.edit:
        reporter.repository(fitted.locking.record.requirements, settings.extensions)
    elif change.edit.saved.settings and change.edit.saved.settings.extensions != settings.extensions:
        reporter.repository((), settings.extensions)
    reporter.findings(requirement_findings(fitted, before.requirements, command))
    if settings.extensions and settings.request.scan and not change.edit:
        reporter.findings(_port_findings(repository, settings, resolution, change))


def _port_findings(repository: Repository, settings: Settings, resolution: Resolution, change: Change) -> list[Finding]:
    """What porting would mend, or cannot. A build of a ported copy tells the latter itself."""
    if settings.port and change.options.build:
        return []
    port = plan_port(repository.manifest.project.root, *(choice.stack for choice in resolution.choices.values()))
    if settings.port:
        return [replace(finding, severity="warning") for finding in port.findings]
    return port.advice(change.command(change.request, "--port"), limits=False)


def requirement_findings(
    fitted: Fitted, earlier: Sequence[FittedRequirement], command: Callable[..., str]
) -> list[Finding]:
    """One line for each that is not as asked, the most serious first. What an earlier change said is not repeated."""
    record, said = fitted.locking.record, {_line(taken) for taken in earlier if taken.status != "waiting"}
    platforms: dict[str, list[FittedRequirement]] = {}
    for taken in sorted(record.requirements, key=lambda taken: taken.status == "locked"):
        if taken.why and _line(taken) not in said:
            platforms.setdefault(_line(taken), []).append(taken)
    found = list(_unread(fitted, command))
    for line, some in platforms.items():
        only = (
            "" if len(some) == len(fitted.locking.sides) else f", on {' and '.join(taken.platform for taken in some)}"
        )
        cause = "requirement-relaxed" if _is_relaxed(some[0]) else "requirement-changed"
        cause = cause if some[0].status == "locked" else "requirement-left-out"
        found.append(Finding(cause=cause, severity="warning", summary=f"{some[0].place}: {line}{only}"))
    return found


def _line(taken: FittedRequirement) -> str:
    asked = taken.name + (f"={taken.asked}" if taken.asked[:1].isdigit() else taken.asked)
    if taken.status != "locked":
        return f"{asked} is {'not locked yet' if taken.status == 'waiting' else 'left out'}: {taken.why}"
    verb = "relaxed" if taken.asked else "held"
    now = f" is {verb} to {taken.version or 'any version'}" if _is_relaxed(taken) else ""
    return f"{asked}{now}: {taken.why}"


def _is_relaxed(taken: FittedRequirement) -> bool:
    return taken.version.removeprefix("==") != taken.asked.removeprefix("==")


def _unread(fitted: Fitted, command: Callable[..., str]) -> Iterator[Finding]:
    if not fitted.fitting:
        return
    if refused := fitted.fitting.consent.refused:
        yield Finding(
            cause="consent-needed",
            severity="warning",
            summary="the repository's files name places that were not contacted, since that needs your consent",
            evidence="\n".join(f"{place}: {address}" for address, place in refused.items()),
            fix=command("--yes"),
        )
    once = {entry.path if entry.text == COMPUTED else entry: entry for entry in fitted.fitting.unread}
    for entry in once.values():
        if entry.text == INVALID and "/" not in entry.path and fitted.settings.request.scan:
            continue  # The scan has said so.
        summary = (
            f"{entry.place}: {entry.text}" if entry.text == COMPUTED else f"{entry.place} is left out: {entry.text}"
        )
        yield Finding(cause="requirement-left-out", severity="warning", summary=redact(summary))
