"""Give a Windows machine an MSVC toolset that fits a stack."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from provisioner import process
from provisioner.checks.visual_studio import msvc_findings, needed_installation
from provisioner.errors import MachineLacks, NetworkOrDisk
from provisioner.findings import Finding, errors, join_lines
from provisioner.machine.msvc_installer import installer_command, run_installer
from provisioner.rules.msvc import Installation, exit_code
from provisioner.rules.stack import Stack
from provisioner.workflows.context import Context

log = logging.getLogger(__name__)

_NO_WINGET = "this machine has no winget: put Microsoft's vs_BuildTools.exe on PATH, and repeat this command"
_NO_SETUP = "the Visual Studio Installer is missing: install it again, and repeat this command"


def ensure_msvc(stack: Stack, context: Context, *, lacking: Sequence[Finding] = ()) -> None:
    """Return once a toolset fits, after running Microsoft's installer if the user agrees. `stack` is this machine's.

    `lacking` is what to report if nothing is installed, where the caller has better advice than `msvc_findings`.
    """
    if not stack.windows:
        return
    found = list(lacking) or msvc_findings(stack, os.environ)
    installation = needed_installation(stack, os.environ) if errors(found) else None
    if installation:
        command = installer_command(installation, os.environ)
        if not command:
            raise _refusal(found, _NO_WINGET if installation.verb == "install" else _NO_SETUP)
        if context.offline:
            raise _refusal(found, f"to {installation.action}, repeat this command with --install-msvc and no --offline")
        if context.install_msvc:
            log.info("--install-msvc: will %s. %s", installation.action, installation.terms)
        elif not context.reporter.confirm(
            f"{found[0].summary}. provision can {installation.action}.\n{installation.terms}\nGo on?"
        ):
            raise _refusal(
                found, f"to {installation.action}, repeat this command with --install-msvc\n{installation.terms}"
            )
        found = _install(stack, installation, command)
    if errors(found):
        raise MachineLacks.of(found)
    context.reporter.warn(found)


def _install(stack: Stack, installation: Installation, command: list[str]) -> list[Finding]:
    """Run the installer, and return the warnings left. No exit code says that the right toolset is there."""
    log.info("running Microsoft's installer, which takes several minutes: %s", process.quote(command))
    result = run_installer(installation, command)
    ending, found = exit_code(result.code), msvc_findings(stack, os.environ)
    code = f"{result.code:#x}" if result.code >= 2**31 else result.code
    report = Finding(
        cause="msvc-installer",
        summary=f"Microsoft's installer {ending.says}",
        evidence=f"{os.path.basename(command[0])} ended with code {code}",
        fix=ending.fix,
    )
    if errors(found):
        if ending.done:
            report = replace(report, summary=f"{report.summary}, but this machine still cannot compile")
        error = (NetworkOrDisk if ending.network_or_disk else MachineLacks).of([report, *found])
        error.detail = result.output
        raise error
    log.info("MSVC is ready")
    return found if result.ok else [replace(report, severity="warning", fix=ending.fix if ending.done else ""), *found]


def _refusal(found: list[Finding], advice: str) -> MachineLacks:
    first, *others = found
    return MachineLacks.of([replace(first, fix=join_lines(advice, f"or {first.fix}")), *others])
