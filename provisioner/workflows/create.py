"""provision create and provision update: resolve a new request, or the stored one with changes."""

import logging
from collections.abc import Sequence

from provisioner.errors import BadInput
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project
from provisioner.project.settings import Settings
from provisioner.resolve.request import Request
from provisioner.workflows.change import Changed, apply
from provisioner.workflows.change_options import Change, ChangeOptions, dropped, merged
from provisioner.workflows.project_lock import working_in
from provisioner.workflows.reporter import Reporter

log = logging.getLogger(__name__)


def create(project: Project, options: ChangeOptions, reporter: Reporter, arguments: Sequence[str] = ()) -> Changed:
    with working_in(project, dry_run=options.dry_run):
        manifest = Manifest.read(project)
        stored = manifest.settings or Settings(request=Request())
        request = merged(stored.request, options.changes, afresh=True)
        if lost := dropped(stored.request, request):
            log.info("the new request drops %s; `provision update` would keep what is stored", ", ".join(lost))
        change = Change(
            verb="create",
            manifest=manifest,
            stored=stored,
            request=request,
            keep_stack=True,
            options=options,
            arguments=arguments,
        )
        return apply(change, reporter)


def update(project: Project, options: ChangeOptions, reporter: Reporter) -> Changed:
    with working_in(project, dry_run=options.dry_run):
        manifest = Manifest.read(project)
        if not manifest.settings:
            raise BadInput("the project's create never finished", cause="no-project", fix="provision create")
        change = Change(
            verb="update",
            manifest=manifest,
            stored=manifest.settings,
            request=merged(manifest.settings.request, options.changes, afresh=False),
            # A bare update looks for newer versions.
            keep_stack=bool(options.changes or options.build) or (options.requirements, options.port) != (None, None),
            options=options,
        )
        return apply(change, reporter)
