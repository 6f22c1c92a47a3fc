"""provision wheel: build the wheels for each of a project's stacks, or for one Python."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from provisioner.errors import AlreadyReported, MachineLacks, ProvisionError
from provisioner.findings import Finding
from provisioner.install.installed import active_conda_prefix
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.workflows.build import BuildRequest, plan_build, project_of
from provisioner.workflows.context import Context, working_in
from provisioner.workflows.extensions import build_extensions
from provisioner.workflows.install import set_up
from provisioner.workflows.stacks import existing_stack, stacks_for_this_platform

log = logging.getLogger(__name__)


def build_wheels(request: BuildRequest, context: Context) -> None:
    """One stack's failure does not stop the others."""
    project = project_of(request)
    if not project or len(names := project.stack_names()) == 1:
        build_extensions(plan_build(request, context), context.reporter)
        return
    stacks = stacks_for_this_platform(project) if request.stack is None else [existing_stack(project, request.stack)]
    if request.stack is None and (others := [name for name in names if project.with_stack(name) not in stacks]):
        log.warning("left out, since they are for other platforms: %s", ", ".join(others))
    failures: dict[str, ProvisionError] = {}
    apart = _with_shared_names(stacks)
    if apart:
        log.info("wheels for %s would have the same names, so each stack gets a folder", ", ".join(apart))
    for stack in stacks:
        out = request.out / stack.stack_name if request.out and stack.stack_name in apart else request.out
        try:
            _build_for(stack, replace(request, out=out), context)
        except ProvisionError as error:
            context.reporter.warn(error.findings)
            failures[stack.stack_name] = error
    if failures:
        summary = f"{len(failures)} of {len(stacks)} stacks failed: {', '.join(failures)}"
        raise AlreadyReported(list(failures.values()), [Finding(cause="build-failed", summary=summary)])


def _with_shared_names(stacks: Sequence[Project]) -> list[str]:
    """Name the stacks that differ from another only in what pip cannot choose a wheel by, such as the GPUs."""
    labels = {
        stack.stack_name: (found.torch[:2], found.torch_cuda[:2], found.python[:2])
        for stack in stacks
        if host_platform() in (locked := Locked.read(stack)).plans and (found := locked.stack(host_platform()))
    }
    counts = Counter(labels.values())
    return [name for name, label in labels.items() if counts[label] > 1]


def _build_for(stack: Project, request: BuildRequest, context: Context) -> None:
    context.reporter.using_stack(stack.stack_name, "")
    log.info("the stack %s:", stack.stack_name)
    conda = None
    with suppress(MachineLacks):
        conda = active_conda_prefix(stack)
    if not conda:
        with working_in(stack):
            set_up(Locked.read(stack), context, build=False, for_others=True)
    build_extensions(plan_build(replace(request, stack=stack.stack_name), context), context.reporter)
