"""Whether a Python can be built for at all, and what to do if not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner.checks.torch import install_command, torch_findings
from provisioner.findings import Finding, errors
from provisioner.machine.gpus import Driver
from provisioner.machine.python import Python
from provisioner.process import quote
from provisioner.rules.cuda import driver_runs_cuda
from provisioner.rules.stack import Gpu


def refusals(python: Python, gpus: Sequence[Gpu], driver: Driver, *, changes_python: bool) -> list[Finding]:
    found = errors(torch_findings(python, gpus, driver)) or list(_unreadable_torch(python))
    return found or (list(_cannot_change(python)) if changes_python else [])


def driver_warnings(python: Python, gpus: Sequence[Gpu], driver: Driver) -> list[Finding]:
    """Warn of a torch that the driver cannot run. Building needs no driver, so it goes on."""
    stack = replace(python.stack, gpus=tuple(gpus), driver=driver.version, driver_cuda=driver.cuda)
    found = errors(driver_runs_cuda(stack))
    command = install_command(python, stack) if found else ""
    fix = "update the NVIDIA driver" + (f", or first install a torch that it runs:\n{command}" if command else "")
    return [replace(finding, severity="warning", fix=fix) for finding in found]


def _unreadable_torch(python: Python) -> Iterator[Finding]:
    if python.torch and not (python.torch.version and python.torch.cuda):
        yield Finding(
            cause="torch-import-failed",
            summary=f"the torch in {python.torch.folder} does not say its version and CUDA",
            evidence="its version.py is missing or damaged",
            fix="install torch again",
        )


def _cannot_change(python: Python) -> Iterator[Finding]:
    # A venv made from a venv sees the packages of the first one's base, so there the advice is another.
    shared = quote([python.executable, "-m", "venv", "--system-site-packages", "venv"])
    fix = f"make a venv that shares its torch, and give that to --python:\n{shared}"
    if python.externally_managed:
        yield Finding(
            cause="python-externally-managed",
            summary=f"{python.executable} is externally managed",
            evidence="the system or the tool that installed it forbids adding packages to it",
            fix=fix,
        )
    elif not python.writable:
        yield Finding(
            cause="python-read-only",
            summary=f"{python.site} is read-only",
            fix="run this as the user who owns that folder" if python.kind == "venv" or python.pth_file else fix,
        )
