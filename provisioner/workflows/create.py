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
from provisioner.workflows.context import Context
from provisioner.workflows.project_lock import working_in

log = logging.getLogger(__name__)


def create(project: Project, options: ChangeOptions, context: Context, arguments: Sequence[str] = ()) -> Changed:
    with working_in(project, dry_run=context.dry_run):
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
            context=context,
            arguments=arguments,
        )
        return apply(change)


def update(project: Project, options: ChangeOptions, context: Context) -> Changed:
    with working_in(project, dry_run=context.dry_run):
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
            context=context,
        )
        return apply(change)
