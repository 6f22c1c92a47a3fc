"""What `create` and `update` say where this machine's driver cannot run a stack."""

import os
from collections.abc import Callable
from dataclasses import replace

from provisioner.checks.preflight import driver_errors
from provisioner.errors import ProvisionError
from provisioner.findings import Finding
from provisioner.portable.plan import host_platform
from provisioner.resolve.request import Request
from provisioner.rules.cuda import nearest_release
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, driver_text, version
from provisioner.workflows.change_options import Change
from provisioner.workflows.planning import Planned


def runnable_command(change: Change, suggested: Request, *more: str) -> str:
    """Write the command for another request, or where the driver cannot run its CUDA, what has to come first."""
    platforms = suggested.platforms or change.manifest.platforms or (host_platform(),)
    command = change.command(suggested, *more)
    if host_platform() not in platforms or not _errors(Stack(platform=host_platform(), cuda=suggested.cuda)):
        return command
    # With no CUDA asked for, a newer driver is all that the request lacks.
    then = f"then: {command}" if change.request.cuda else "and run this again"
    return f"{_update(suggested.cuda)}, {then}\n{_compile_only(suggested.cuda)}"


def driver_warnings(change: Change, planned: Planned, plan: Callable[[Change], Planned]) -> list[Finding]:
    """Warn of a stack that the driver cannot run, with a request that `plan` finds a stack for and that it can."""
    choice = planned.outcome.resolution.choices.get(host_platform())
    if not choice or not (found := _errors(choice.stack)):
        return []
    older = replace(change.request, cuda=planned.driver_cuda[:1])
    commands = (_solving(change, request, plan) for request in (older, replace(older, torch=())) if older.cuda)
    ways = [next(filter(None, commands), ""), _update(choice.stack.cuda)]
    fix = "\nor: ".join(filter(None, ways))
    return [replace(found[0], severity="warning", fix=f"{fix}\n{_compile_only(choice.stack.cuda)}")]


def _solving(change: Change, request: Request, plan: Callable[[Change], Planned]) -> str:
    unasked = replace(change.options, ask=lambda extra: "nvidia" if change.options.yes else "")
    try:
        plan(replace(change, request=request, options=unasked))
    except ProvisionError as error:
        # What a source has cannot be read without consent, so torch is left open.
        blocked = error.findings[0].cause == "consent-needed" and not request.torch
        return change.command(request, "--yes") if blocked else ""
    return change.command(request)


def _errors(stack: Stack) -> list[Finding]:
    return [] if os.environ.get("CONDA_OVERRIDE_CUDA") else driver_errors(stack)


def _update(cuda: Version) -> str:
    row = nearest_release((*cuda, 0)[:2])
    paired = version(row.get("win" if host_platform() == "win-64" else "linux", ""))
    return f"update the NVIDIA driver to {driver_text(paired)} or newer" if paired else "update the NVIDIA driver"


def _compile_only(cuda: Version) -> str:
    return f"or: set CONDA_OVERRIDE_CUDA={cuda[0]}, to only compile here"
