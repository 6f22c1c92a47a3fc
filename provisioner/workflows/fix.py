"""provision fix: probe a project's entry points, show the repairs, and make them after one question."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from provisioner import process
from provisioner.errors import BadInput
from provisioner.install import installed
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.repairs import RecordedRepair
from provisioner.requirements.repository import read_undeclared
from provisioner.workflows.build import logs_of
from provisioner.workflows.change import lock_again, parse_entry_points
from provisioner.workflows.command_line import Change
from provisioner.workflows.context import Context, working_in
from provisioner.workflows.install import Ready, set_up
from provisioner.workflows.probing import DryProber
from provisioner.workflows.repairing import repair


def fix(project: Project, entry_points: Sequence[str], context: Context) -> Ready:
    with working_in(project, dry_run=context.dry_run):
        stored = Locked.read(project)
        targets = tuple(dict.fromkeys([*stored.settings.entry_points, *parse_entry_points(entry_points, project)]))
        targets = targets or tuple(read_undeclared(stored.manifest, stored.settings).entry_points().main)
        if not targets:
            raise BadInput("the project has no script or package to start", evidence="--entry names one")
        locked = replace(stored, settings=replace(stored.settings, entry_points=targets))
        again = lock_again(project, Change(build=True), context)
        if context.dry_run:
            environment = installed.environment(project)
            assert environment.prefix
            prober = DryProber.of(locked, environment.prefix, lambda: environment, may_compile=False)
            ready = Ready(probed=replace(prober, log=logs_of(environment.python) / "probe.log").probe())
        elif locked != stored:
            ready = again(lambda settings: replace(settings, entry_points=targets), ())
        else:
            ready = set_up(locked, context)
        if ready.probed and not ready.probed.runs:
            ready = replace(ready, probed=ready.probed.prober.probe(again=True))
        approving = process.quote(["provision", "fix", "--yes", *(f"--entry={each}" for each in entry_points)])
        agreed = cache(lambda: context.yes or context.reporter.confirm("Make these repairs, and any that follow?"))

        def approve(repairs: Sequence[RecordedRepair]) -> bool:
            if not context.yes or context.dry_run:
                context.reporter.proposed(repairs)
            return not context.dry_run and agreed()

        return repair(ready, again, context, approve=approve, approving=approving)
