"""Findings about a Python, its torch and its extensions, and the commands that mend them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner import process
from provisioner.checks.phrases import REPAIR_PROJECT
from provisioner.findings import Finding, errors, errors_first, join_lines
from provisioner.machine.gpus import Driver
from provisioner.machine.probe import crash_summary
from provisioner.machine.python import InstalledPackage, Python, installed_packages
from provisioner.machine.survey import Machine
from provisioner.machine.torch import Torch
from provisioner.repairs import InstallTorch, RebuildExtension, with_repair
from provisioner.rules import architectures
from provisioner.rules.binary_fit import Host, label_misfit
from provisioner.rules.judge import fitting_wheel
from provisioner.rules.stack import COMPANIONS, Gpu, Stack
from provisioner.rules.tables import causes
from provisioner.rules.torch import torch_has_cuda
from provisioner.rules.versions import dotted

_REINSTALL = "reinstall torch, from one source, in a fresh environment"
_WITHOUT_TORCH = "name a Python that has torch with --python, or make a project with `provision create`"
_OLDEST_TOOLCHAIN = (11, 6)


def torch_findings(python: Python, gpus: Sequence[Gpu], driver: Driver, *, must_compile: bool = True) -> list[Finding]:
    """Return the faults that no toolchain can mend. With `must_compile`, torch must also compile for the GPUs."""
    stack = replace(python.stack, gpus=tuple(gpus), driver=driver.version, driver_cuda=driver.cuda)
    found = [*_check_torch_has_cuda(python), *architectures.torch_runs_on_gpus(stack)]
    if must_compile and not errors(found):
        found += errors(architectures.toolchain_targets_gpus(stack))
    repair = torch_to_install(python, replace(stack, gpus=stack.gpus or driver.gpus)) if errors(found) else None
    if repair:
        # The repair's command replaces the rules' advice, which only describes it.
        others = "" if python.torch else f"or: {_WITHOUT_TORCH}"
        found = [with_repair(each.with_fix(others), repair) if each.severity == "error" else each for each in found]
    return errors_first(found)


def _check_torch_has_cuda(python: Python) -> Iterator[Finding]:
    if python.version and not python.torch:
        yield Finding(
            cause="torch-missing",
            summary=f"torch is not installed in {python.executable}",
            evidence="an extension is built against the torch of the Python that builds it",
            fix=f"install torch\nor: {_WITHOUT_TORCH}",
        )
    elif python.torch and python.torch.rocm:
        yield Finding(
            cause="torch-cpu-only",
            summary=f"torch {python.torch.release} is built for ROCm, and has no CUDA",
            evidence="it compiles extensions with hipcc, for AMD GPUs",
            fix="install a CUDA build of torch",
        )
    yield from torch_has_cuda(python.stack)


def torch_to_install(python: Python, stack: Stack) -> InstallTorch | None:
    """Return the repair that installs the nearest torch that suits the stack's GPUs and driver, if one is known."""
    from provisioner.sources.index import pytorch_index  # It loads the index's client.

    wheel = fitting_wheel(stack)
    if not wheel:
        return None
    installed = installed_packages(python)
    release = dotted(wheel.torch) if len(wheel.torch) >= 3 else f"{dotted(wheel.torch)}.*"
    return InstallTorch(
        python=python.executable,
        requirements=(f"torch=={release}", *(name for name in COMPANIONS if name in installed)),
        index="" if wheel.on_default_index else pytorch_index(wheel.cuda),
        replaces_torch=bool(python.torch),
        has_pip="pip" in installed,
    )


def check(machine: Machine) -> Iterator[Finding]:
    torch = machine.python.torch
    yield from import_failures(machine.python)
    if torch and torch.version:
        for name, package in sorted(machine.packages.items()):
            if name != "torch":
                yield from _check_wheel_fits_torch(machine, torch, name, package)


def import_failures(python: Python) -> Iterator[Finding]:
    if python.stopped:
        yield _crash_finding(python)
    torch = python.torch
    failures = {"torch": torch.error, "torch.utils.cpp_extension": torch.builder.error} if torch else {}
    for module, error in failures.items():
        if error:
            from provisioner.explain.causes import import_failure  # Its signatures take a while to load.

            known = import_failure(error)
            cause, fix = (known.cause, known.fix) if known else ("torch-import-failed", _REINSTALL)
            yield Finding(cause=cause, summary=f"{module} does not import", evidence=error[:2000], fix=fix)


def _crash_finding(python: Python) -> Finding:
    wait = "if this machine is only slow, give doctor a longer --timeout" if python.timed_out else ""
    fix = "see whether nvidia-smi answers" if python.stopped_in_driver else "" if python.timed_out else _REINSTALL
    return Finding(
        cause="probe-timeout" if python.timed_out else "torch-import-failed",
        summary=f"Python {python.stopped}",
        evidence=join_lines(str(python.executable), crash_summary(python.output)),
        fix="\nor: ".join(filter(None, [fix, wait])),
    )


def _check_wheel_fits_torch(machine: Machine, torch: Torch, name: str, package: InstalledPackage) -> Iterator[Finding]:
    """Warn of a wheel whose version names another torch: 2.1.2+pt21cu118, or 2.5.8+cu122torch2.3cxx11abiFALSE."""
    host = Host(stack=machine.python.stack, cxx11_abi=torch.cxx11_abi)
    label = package.release.partition("+")[2].lower()
    label += f".torch{package.torch_pin}" if package.torch_pin else ""
    misfit = label_misfit(label, host) if re.search("torch|pt|pyt", name + label) else None
    if misfit and misfit.cause != "built-without-cuda":
        finding = Finding(
            cause=misfit.cause,
            severity="warning",
            summary=f"{name} {package.release}{misfit.reason.removeprefix('it')}",
            evidence=f"this torch is {torch.release}, with CUDA {dotted(torch.cuda)}: importing {name} may fail",
            fix="or: install its prebuilt wheel for this torch"
            if name not in COMPANIONS
            else "install it from where torch came",
        )
        rebuild = RebuildExtension(python=machine.python.executable, name=name)
        yield with_repair(finding, None if name in COMPANIONS else rebuild)


def with_toolchain_offer(found: Sequence[Finding], python: Python, gpus: Sequence[Gpu]) -> list[Finding]:
    """Offer a toolchain to a Python that provision did not make, unless its torch is at fault."""
    torch, program = python.torch, process.quote([python.executable])
    mended = [finding for finding in found if _mended_by(finding) == "toolchain"]
    if not torch or errors([*import_failures(python), *torch_findings(python, gpus, Driver())]):
        return list(found)
    if torch.cuda < _OLDEST_TOOLCHAIN:
        return _add_offer(found, errors(mended), "provision create    # a new environment, whose torch and tools agree")
    run = f"provision run --python {program} COMMAND    # for JIT builds, or an application's installer"
    build = f"provision build --python {program} PACKAGE    # or a folder or a git URL; brings what this torch needs"
    may_install = python.writable and not python.externally_managed
    return _add_offer(found, mended, f"{build}\nor: {run}" if may_install else run)


def with_repair_offer(found: Sequence[Finding]) -> list[Finding]:
    """Advise `install --repair`, never pip, for faults in the environment of a project whose lock is sound."""
    return [
        finding.with_fix(REPAIR_PROJECT)
        if finding.severity == "error" and _mended_by(finding) in ("toolchain", "stack")
        else finding
        for finding in found
    ]


def _mended_by(finding: Finding) -> str:
    return causes()[finding.cause].mended_by if finding.cause in causes() else ""


def _add_offer(found: Sequence[Finding], mended: Sequence[Finding], offer: str) -> list[Finding]:
    """Put the offer before the fix of the first finding that it mends."""
    return [
        finding.with_fix(join_lines(offer, finding.fix and f"or by hand: {finding.fix}"))
        if finding in mended[:1]
        else finding
        for finding in found
    ]
