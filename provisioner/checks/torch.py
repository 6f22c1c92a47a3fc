"""Whether a Python's torch can build CUDA extensions for some GPUs, and the command for one that can."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner import process
from provisioner.checks.words import lines
from provisioner.findings import Finding, errors, errors_first
from provisioner.machine.gpus import Driver
from provisioner.machine.packages import installed_packages
from provisioner.machine.python import Python
from provisioner.rules import architectures
from provisioner.rules.needs import COMPANIONS
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.torch import torch_has_cuda
from provisioner.rules.versions import dotted
from provisioner.rules.wheel_advice import fitting_wheel


def torch_findings(python: Python, gpus: Sequence[Gpu], driver: Driver, *, for_these: bool = True) -> list[Finding]:
    """The faults that no toolchain can mend. Without `for_these`, torch need only run on the GPUs."""
    stack = replace(python.stack, gpus=tuple(gpus), driver=driver.version, driver_cuda=driver.cuda)
    found = [*_not_for_cuda(python), *architectures.torch_runs_on_gpus(stack)]
    if for_these and not errors(found):
        found += errors(architectures.toolchain_targets_gpus(stack))
    command = install_command(python, replace(stack, gpus=stack.gpus or driver.gpus)) if errors(found) else ""
    return errors_first(
        replace(finding, fix=lines(finding.fix + ":" * bool(command), command))
        if finding.severity == "error"
        else finding
        for finding in found
    )


def _not_for_cuda(python: Python) -> Iterator[Finding]:
    if python.version and not python.torch:
        yield Finding(
            cause="torch-missing",
            summary=f"torch is not installed in {python.executable}",
            evidence="an extension is built against the torch of the Python that builds it",
            fix="name a Python that has torch with --python, make a project with `provision create`, or install torch",
        )
    elif python.torch and python.torch.rocm:
        yield Finding(
            cause="torch-cpu-only",
            summary=f"torch {python.torch.release} is built for ROCm, and has no CUDA",
            evidence="it compiles extensions with hipcc, for AMD GPUs",
            fix="install a CUDA build of torch",
        )
    yield from torch_has_cuda(python.stack)


def install_command(python: Python, stack: Stack) -> str:
    """For the nearest torch that suits the stack's GPUs and driver. Empty where none is known."""
    wheel = fitting_wheel(stack)
    if not wheel:
        return ""
    program, installed = str(python.executable), installed_packages(python)
    # uv makes environments without pip.
    words = [program, "-m", "pip", "install"] if "pip" in installed else ["uv", "pip", "install", "--python", program]
    words += ["--force-reinstall"] if python.torch else []
    words += [f"torch=={dotted(wheel.torch)}" + ".*" * (len(wheel.torch) < 3)]
    words += [name for name in COMPANIONS if name in installed]
    if not wheel.on_default_index:
        from provisioner.sources.index import pytorch_index  # It loads the index's clients.

        words += ["--index-url", pytorch_index(wheel.cuda)]
    return process.quote(words)
