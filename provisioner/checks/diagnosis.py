"""Run all of doctor's checks on a surveyed machine.

An error stops CUDA extensions in general from building or running, by setuptools or by JIT. A warning stops only some
projects, or rests on something that could not be confirmed.
"""

from collections.abc import Iterator
from dataclasses import replace

from provisioner.checks import builds, extensions, gcc, gpus, headers, python, toolkit, windows
from provisioner.findings import Finding, errors_first
from provisioner.machine.survey import Machine
from provisioner.rules.architectures import toolchain_targets_gpus, torch_runs_on_gpus
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.torch import torch_has_cuda
from provisioner.rules.versions import Version, version


def diagnose(machine: Machine) -> list[Finding]:
    """Run every check. The likeliest cause is first: a fault in torch or the toolkit explains much of the rest."""
    stack = stack_of(machine)
    compiler = windows.check if machine.windows else gcc.check
    found = [
        *python.import_failures(machine.python),
        *python.torch_findings(machine.python, stack.gpus, machine.driver, must_compile=False),
        *extensions.extension_findings(machine.python, machine.extensions, stack),
        *toolkit.check(machine),
        *_apply_rules(machine, stack),
        *compiler(machine, stack),
        *gpus.check(machine, stack),
        *headers.check(machine, stack),
        *builds.check(machine, stack),
    ]
    return errors_first(found)


def stack_of(machine: Machine) -> Stack:
    torch = machine.python.torch

    def installed(name: str) -> Version:
        return version(machine.packages[name].release) if name in machine.packages else ()

    return replace(
        machine.tools.stack_with(machine.python),
        platform=machine.platform,
        msvc=windows.toolset(machine) if machine.windows else (),
        cudnn=machine.file("cudnn.h").numbers,
        setuptools=installed("setuptools"),
        # An MKL that lacks a symbol would have stopped the import.
        mkl=() if torch and torch.imported else installed("mkl"),
        gpus=tuple(dict.fromkeys((torch.gpus if torch else ()) or machine.driver.gpus)),
        driver=machine.driver.version,
        driver_cuda=machine.driver.cuda,
    )


def _apply_rules(machine: Machine, stack: Stack) -> Iterator[Finding]:
    """Apply the shared rules, but for those about torch alone, gcc and architectures, which other checks apply."""
    elsewhere = {*toolchain_targets_gpus(stack), *torch_has_cuda(stack), *torch_runs_on_gpus(stack)}
    seen = {finding.cause for finding in python.import_failures(machine.python)}
    for finding in judge(replace(stack, gcc=())):
        if finding in elsewhere or finding.cause in seen:
            continue
        if finding.cause == "cuda-torch-version-mismatch":
            seen.add(finding.cause)
            yield toolkit.with_nvcc_origin(machine, finding)
        else:
            yield finding
