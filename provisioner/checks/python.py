"""Findings about a Python and its torch, and the commands that mend them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner import process
from provisioner.checks.phrases import REPAIR_PROJECT
from provisioner.findings import Finding, errors, errors_first, join_lines
from provisioner.machine.gpus import Driver
from provisioner.machine.probe import crash_summary
from provisioner.machine.python import Python, installed_packages
from provisioner.repairs import FixPython, InstallTorch, RepairableFinding, with_repair
from provisioner.rules import architectures
from provisioner.rules.judge import OLDEST_SUGGESTED, fitting_wheel
from provisioner.rules.stack import COMPANIONS, Gpu, Stack
from provisioner.rules.tables import causes
from provisioner.rules.torch import torch_has_cuda
from provisioner.rules.versions import Version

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
        fix = FixPython(python=python.executable, gpus=tuple(gpu.entry for gpu in gpus if gpu not in driver.gpus))
        by_hand = join_lines(f"or by hand: {repair.command}", others)
        found = [with_repair(each.with_fix(by_hand), fix) if each.severity == "error" else each for each in found]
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


def torch_to_install(python: Python, stack: Stack, oldest: Version = OLDEST_SUGGESTED) -> InstallTorch | None:
    """Return the repair that installs the nearest torch that suits the stack's GPUs and driver, if one is known."""
    from provisioner.sources.index import pytorch_index  # It loads the index's client.

    wheel = fitting_wheel(stack, oldest)
    if not wheel:
        return None
    installed = installed_packages(python)
    return InstallTorch(
        python=python.executable,
        version=wheel.torch,
        cuda=wheel.cuda,
        names=("torch", *(name for name in COMPANIONS if name in installed)),
        index="" if wheel.on_default_index else pytorch_index(wheel.cuda),
        replaces_torch=bool(python.torch),
        has_pip="pip" in installed,
    )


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
            finding = Finding(cause=cause, summary=f"{module} does not import", evidence=error[:2000], fix=fix)
            mended = with_repair(finding.with_fix(f"or by hand: {fix}"), FixPython(python=python.executable))
            yield mended if module == "torch" and cause == "torch-import-failed" else finding


def _crash_finding(python: Python) -> Finding:
    wait = "if this machine is only slow, give doctor a longer --timeout" if python.timed_out else ""
    fix = "see whether nvidia-smi answers" if python.stopped_in_driver else "" if python.timed_out else _REINSTALL
    return Finding(
        cause="probe-timeout" if python.timed_out else "torch-import-failed",
        summary=f"Python {python.stopped}",
        evidence=join_lines(str(python.executable), crash_summary(python.output)),
        fix="\nor: ".join(filter(None, [fix, wait])),
    )


def with_toolchain_offer(found: Sequence[Finding], python: Python, gpus: Sequence[Gpu]) -> list[Finding]:
    """Offer a toolchain to a Python that provision did not make, unless its torch is at fault."""
    torch, program = python.torch, process.quote([python.executable])
    mended = [finding for finding in found if _mended_by(finding) == "toolchain" and not _has_repair(finding)]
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
        else finding.with_fix("provision install")
        if _has_repair(finding)
        else finding
        for finding in found
    ]


def _has_repair(finding: Finding) -> bool:
    return isinstance(finding, RepairableFinding) and isinstance(finding.repair, FixPython)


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
