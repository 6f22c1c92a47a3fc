"""The loop: repair what the probe finds, lock, install and probe again, and then give the verdict."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from provisioner.errors import BadInput, NoStack
from provisioner.findings import Finding
from provisioner.project.requirements import FittedRequirement, read_repository_record
from provisioner.project.settings import Settings
from provisioner.repairs import RecordedRepair
from provisioner.requirements.repository import with_repairs
from provisioner.rules.requirement_syntax import name_in
from provisioner.scan.repository import folder_of
from provisioner.workflows.context import Context
from provisioner.workflows.install import Ready, conclude
from provisioner.workflows.project_diagnosis import ProjectDiagnosis

log = logging.getLogger(__name__)

MOST_ROUNDS = 12
LockAgain = Callable[[Callable[[Settings], Settings], Sequence[str]], Ready]
"""Takes an edit of the settings, and the keys of the repairs that it undoes."""


def repair(
    ready: Ready,
    again: LockAgain,
    context: Context,
    *,
    approve: Callable[[Sequence[RecordedRepair]], bool],
    approving: str = "provision fix --yes",
) -> Ready:
    """Repair until every entry point imports or nothing more is known. Raise if one still does not.

    `approving` is the command that makes the repairs which were not approved.
    """
    tried: set[str] = set()
    searched: set[tuple[str, str]] = set()
    advice = ""
    for rounds_left in range(MOST_ROUNDS, -1, -1):
        assert ready.probed
        diagnosis = ProjectDiagnosis(probed=ready.probed, context=context, tried=tried, searched=searched)
        repairs = diagnosis.repairs()
        accepted = diagnosis.offer_namesake() if rounds_left and not repairs else {}
        if not (accepted or (repairs and rounds_left and approve(list(repairs)))):
            advice = approving if repairs else advice or diagnosis.next_step()
            context.reporter.findings(diagnosis.warnings())
            break
        repairs = repairs or accepted
        tried |= {each.key for each in repairs}
        ready, advice = _try(ready, repairs, again, context)
    if tried and ready.probed and (others := ready.probed.prober.locked.manifest.other_stacks):
        summary = "the other stacks were not tried, and may need repairs too"
        fix = "\n".join(f"provision fix --stack {name}" for name in others)
        context.reporter.warn([Finding(cause="stacks-not-tried", severity="warning", summary=summary, fix=fix)])
    return conclude(ready, context.reporter, advice)


def _try(ready: Ready, repairs: dict[RecordedRepair, str], again: LockAgain, context: Context) -> tuple[Ready, str]:
    """Make repairs, and undo those that did not help. Return the result, with advice if they were all undone."""
    assert ready.probed
    prober = ready.probed.prober
    project, old = prober.locked.project, prober.locked.settings
    pins = _pins(read_repository_record(project).requirements)
    try:
        after = again(
            lambda settings: with_repairs(_without_older_holds(settings, repairs), list(repairs), prober.tree), ()
        )
    except (NoStack, BadInput) as error:
        log.warning("the repairs cannot be locked: %s", error)
        return ready, ""
    assert after.probed
    left = {fault.real.text for _, fault in after.probed.faults()}
    useless = [each for each, fault in repairs.items() if fault in left]
    if not pins <= _pins(read_repository_record(project).requirements):
        useless += [each for each in repairs if each.action == "hold"]
    if not useless:
        return after, ""
    advice = ProjectDiagnosis(probed=after.probed, context=context).next_step() if len(useless) >= len(repairs) else ""
    log.info("undoing what did not help: %s", ", ".join(dict.fromkeys(each.key for each in useless)))
    return again(partial(_undo, useless, old), [each.key for each in useless]), advice


def _pins(rows: Sequence[FittedRequirement]) -> set[tuple[str, str, str]]:
    return {
        (each.platform, each.name, each.version) for each in rows if each.status == "locked" and "==" in each.version
    }


def _without_older_holds(settings: Settings, repairs: Collection[RecordedRepair]) -> Settings:
    held = {name_in(each.target) for each in repairs if each.action == "hold"}
    kept = (each for each in settings.repairs if each.action != "hold" or name_in(each.target) not in held)
    return replace(settings, repairs=tuple(kept))


def _undo(useless: Collection[RecordedRepair], old: Settings, settings: Settings) -> Settings:
    folders = {each.target for each in useless if each.action == "record"} - set(old.extension_folders)
    held = {name_in(each.target) for each in useless if each.action == "hold"}
    earlier = (each for each in old.repairs if each.action == "hold" and name_in(each.target) in held)
    return replace(
        settings,
        repairs=(*(each for each in settings.repairs if each not in useless), *earlier),
        extensions=tuple(each for each in settings.extensions if folder_of(each) not in folders),
    )
