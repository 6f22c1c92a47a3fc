"""Say what became of each requirement, so that nothing is dropped in silence."""

import logging
from collections.abc import Iterator

from provisioner import process
from provisioner.findings import Finding
from provisioner.project.requirements import FittedRequirement
from provisioner.redact import redact
from provisioner.requirements.repository import FittedRepository
from provisioner.scan.pip_file import COMPUTED, INVALID

log = logging.getLogger(__name__)


def log_passed_over(fitted: FittedRepository, *, brief: bool) -> None:
    """Name the requirements, files and extensions that were not used. `brief` omits the stack's own packages."""
    repository, fitting = fitted.repository, fitted.fitting
    repo, found_before = repository.repo, list(repository.before.found)
    if fitting and fitting.left_to_stack and not brief:
        log.info("left to the stack, whatever versions the repository names: %s", ", ".join(fitting.left_to_stack))
    if fitting and fitting.left_to_manifest:
        log.info("left to the manifest, which names them too: %s", ", ".join(fitting.left_to_manifest))
    if fitting and fitting.exported_libraries:
        names = ", ".join(fitting.exported_libraries)
        log.info("left out of the exported environment, since they are no Python packages on the channels: %s", names)
    if (fitting or not repository.manifest.settings) and repo.other_files:
        log.info("not read, since requirements.txt does not include them: %s", ", ".join(repo.other_files))
    if found_before != repo.found or not found_before:
        for folder in repo.passed_over:
            adding = process.quote(["provision", "add", "--extension", folder])
            log.info("%s compiles too, but seems to be a copy or not in use; to build it: %s", folder, adding)


def requirement_findings(fitted: FittedRepository, consent_fix: str) -> list[Finding]:
    """Warn of each requirement that is not locked as asked, the most serious first. Earlier warnings do not recur."""
    record = fitted.locking.record
    said = {
        _describe(requirement)
        for requirement in fitted.repository.before.requirements
        if requirement.status != "waiting"
    }
    platforms: dict[str, list[FittedRequirement]] = {}
    for requirement in sorted(record.requirements, key=lambda requirement: requirement.status == "locked"):
        if requirement.why and _describe(requirement) not in said:
            platforms.setdefault(_describe(requirement), []).append(requirement)
    found = list(_unread_findings(fitted, consent_fix))
    for line, some in platforms.items():
        only = (
            ""
            if len(some) == len(fitted.locking.solvers)
            else f", on {' and '.join(requirement.platform for requirement in some)}"
        )
        cause = "requirement-relaxed" if _is_relaxed(some[0]) else "requirement-changed"
        cause = cause if some[0].status == "locked" else "requirement-left-out"
        found.append(Finding(cause=cause, severity="warning", summary=f"{some[0].place}: {line}{only}"))
    return found


def _describe(requirement: FittedRequirement) -> str:
    asked = requirement.name + (f"={requirement.asked}" if requirement.asked[:1].isdigit() else requirement.asked)
    if requirement.status != "locked":
        return f"{asked} is {'not locked yet' if requirement.status == 'waiting' else 'left out'}: {requirement.why}"
    verb = "relaxed" if requirement.asked else "held"
    now = f" is {verb} to {requirement.version or 'any version'}" if _is_relaxed(requirement) else ""
    return f"{asked}{now}: {requirement.why}"


def _is_relaxed(requirement: FittedRequirement) -> bool:
    return requirement.version.removeprefix("==") != requirement.asked.removeprefix("==")


def _unread_findings(fitted: FittedRepository, consent_fix: str) -> Iterator[Finding]:
    if not fitted.fitting:
        return
    if refused := fitted.fitting.consent.refused:
        yield Finding(
            cause="consent-needed",
            severity="warning",
            summary="the repository's files name places that were not contacted, since that needs your consent",
            evidence="\n".join(f"{place}: {address}" for address, place in refused.items()),
            fix=consent_fix,
        )
    once = {entry.path if entry.text == COMPUTED else entry: entry for entry in fitted.fitting.unread}
    for entry in once.values():
        if entry.text == INVALID and "/" not in entry.path and fitted.settings.request.scan:
            continue  # The scan has said so.
        summary = (
            f"{entry.place}: {entry.text}" if entry.text == COMPUTED else f"{entry.place} is left out: {entry.text}"
        )
        yield Finding(cause="requirement-left-out", severity="warning", summary=redact(summary))
