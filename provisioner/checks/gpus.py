"""Findings about the GPUs, and the architectures that a build will ask for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from provisioner.checks.phrases import set_variable
from provisioner.findings import Finding, join_lines
from provisioner.machine.survey import Machine
from provisioner.rules import architectures as rules
from provisioner.rules.architectures import Architecture
from provisioner.rules.cuda import driver_runs_cuda
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import dotted, undotted

_LIST = "TORCH_CUDA_ARCH_LIST"
_NAME = r"(Kepler|Maxwell|Pascal|Volta|Turing|Ampere|Ada|Hopper|Blackwell|Rubin)(\+Te(sla|gra))?"


@dataclass(frozen=True, kw_only=True)
class ArchitectureList:
    """What TORCH_CUDA_ARCH_LIST comes to."""

    entries: tuple[Architecture, ...] = ()
    refused: str = ""
    """torch's complaint about it."""
    whole: bool = True
    """False where it has names, such as Ampere, and torch could not be asked what they stand for."""


def check(machine: Machine, stack: Stack) -> Iterator[Finding]:
    yield from _check_driver(machine, stack)
    text = machine.environ.get(_LIST, "")
    if text and not (text == "native" and (stack.torch >= (2, 8) or not stack.torch)):
        yield from _check_list(machine, stack, text)
    elif not _sees_no_gpu(machine):
        yield from _check_detected_gpus(stack)
    elif not (machine.python.torch and (stack.torch_cpu_only or machine.python.torch.rocm)):
        yield from rules.toolchain_targets_gpus(stack)
        yield Finding(
            cause="no-gpu-arch-list",
            severity="warning",
            summary=f"no GPU is visible, and {_LIST} names none",
            evidence="a build that leaves the architectures to torch stops with: IndexError: list index out of range",
            fix=set_variable(machine, _LIST, _suggest_list(stack)),
        )
    if stack.torch_cuda and _sees_no_gpu(machine) and machine.environ.get("FORCE_CUDA") != "1":
        yield Finding(
            cause="built-without-cuda",
            severity="warning",
            summary="no GPU is visible, and FORCE_CUDA is not 1",
            evidence="many setup.py files then leave out their CUDA code, and still report success",
            fix=set_variable(machine, "FORCE_CUDA", "1"),
        )


def parse_list(text: str) -> ArchitectureList:
    """Read the list as strictly as torch does."""
    items = text.replace(" ", ";").split(";")
    numbered = [item for item in items if not re.fullmatch(_NAME, item)]
    try:
        return ArchitectureList(entries=tuple(map(Architecture.parse, numbered)), whole=numbered == items)
    except ValueError as error:
        return ArchitectureList(refused=str(error))


def _read_list_as_torch(machine: Machine, stack: Stack, text: str) -> ArchitectureList:
    builder = machine.python.torch.builder if machine.python.torch else None
    if builder and builder.architecture_error:
        return ArchitectureList(refused=builder.architecture_error)
    if builder and (codes := re.findall(r"code=(sm|compute)_([0-9]{2,3})(a?)", " ".join(builder.architecture_flags))):
        entries = (
            Architecture(undotted(digits), bool(letter), ptx=kind == "compute") for kind, digits, letter in codes
        )
        return ArchitectureList(entries=tuple(entries))
    listed = parse_list(text)
    unknown = [entry for entry in listed.entries if not rules.torch_accepts(stack, entry.capability)]
    return ArchitectureList(refused=f"Unknown CUDA arch ({unknown[0]}) or GPU not supported") if unknown else listed


def _check_list(machine: Machine, stack: Stack, text: str) -> Iterator[Finding]:
    targets, fix = _read_list_as_torch(machine, stack, text), set_variable(machine, _LIST, _suggest_list(stack))
    if targets.refused:
        yield Finding(
            cause="torch-too-old-for-gpu",
            summary=f"torch does not accept {_LIST}={text}",
            evidence=f"{targets.refused}\nit takes capabilities that it knows, such as 8.6, with one ; between them",
            fix=fix,
        )
    # With torch left out, the rule speaks of nvcc alone.
    capabilities = sorted({entry.capability for entry in targets.entries})
    asked = replace(stack, torch=(), gpus=tuple(Gpu(capability=capability) for capability in capabilities))
    for finding in rules.toolchain_targets_gpus(asked) if stack.cuda else ():
        yield replace(finding, severity="error", evidence=join_lines(f"{_LIST}={text}", finding.evidence), fix=fix)

    unserved = [gpu for gpu in stack.gpus if not any(entry.serves(gpu) for entry in targets.entries)]
    beyond = list(rules.toolchain_targets_gpus(replace(stack, gpus=tuple(unserved))))
    yield from beyond
    if unserved and targets.whole and not targets.refused and all(rules.target(stack, gpu) for gpu in unserved):
        yield Finding(
            cause="binary-missing-gpu-arch",
            severity="error" if len(unserved) == len(stack.gpus) else "warning",
            summary=f"extensions built here will not run on {', '.join(map(str, unserved))}",
            evidence=f"{_LIST}={text} has nothing for {', '.join(dotted(gpu.capability) for gpu in unserved)}",
            fix=fix,
        )


def _check_detected_gpus(stack: Stack) -> Iterator[Finding]:
    """Check what torch asks of nvcc when no list is set: each GPU's capability, or the last that torch has."""
    for gpu in stack.gpus:
        asked = min(gpu.capability, max(stack.torch_architectures, default=gpu.capability))
        fails = not (rules.nvcc_accepts(stack, asked) and rules.torch_accepts(stack, asked))
        for finding in rules.toolchain_targets_gpus(replace(stack, gpus=(gpu,))):
            yield replace(finding, severity="error") if fails else finding


def _check_driver(machine: Machine, stack: Stack) -> Iterator[Finding]:
    torch, driver = machine.python.torch, machine.driver
    if driver.problem:
        yield Finding(
            cause="probe-timeout" if driver.timed_out else "driver-unusable",
            severity="warning",
            summary="the NVIDIA driver does not answer, so the GPUs are unknown",
            evidence=f"{driver.problem}\nbuilding needs no driver; running a kernel does",
            fix="restart the machine if the driver was just updated; otherwise reinstall the driver",
        )
    elif driver.gpus and torch and torch.cuda and torch.sees_gpu is False and not any(driver_runs_cuda(stack)):
        hidden = machine.environ.get("CUDA_VISIBLE_DEVICES")
        yield Finding(
            cause="driver-unusable",
            severity="warning",
            summary=f"the driver reports {driver.gpus[0]}, and torch sees no GPU",
            evidence="torch.cuda.is_available() is false" if hidden is None else f"CUDA_VISIBLE_DEVICES={hidden}",
            fix="restart the machine, or start the container with its GPUs"
            if hidden is None
            else "unset CUDA_VISIBLE_DEVICES",
        )


def _sees_no_gpu(machine: Machine) -> bool:
    """Return whether builds are known to see no GPU."""
    sees = machine.python.torch.sees_gpu if machine.python.torch else None
    hidden = machine.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    unknown = sees is None and (machine.driver.problem or machine.driver.version)
    return not sees and (hidden or not (machine.driver.gpus or unknown))


def _suggest_list(stack: Stack) -> str:
    """Return a list for this machine's GPUs, or without any, for common ones that nvcc and torch both take."""
    return ";".join(
        rules.architecture_entries(stack) or rules.architecture_entries(replace(stack, gpus=rules.default_gpus(stack)))
    )
