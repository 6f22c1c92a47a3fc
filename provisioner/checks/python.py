"""Findings about a Python, its torch and its extensions, and the commands that mend them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner import process
from provisioner.checks.phrases import lines, pip_install
from provisioner.findings import Finding, errors, errors_first
from provisioner.machine.gpus import Driver
from provisioner.machine.python import InstalledPackage, Python, installed_packages
from provisioner.machine.survey import Machine
from provisioner.machine.torch import Torch
from provisioner.rules import architectures
from provisioner.rules.judge import fitting_wheel
from provisioner.rules.stack import COMPANIONS, Gpu, Stack
from provisioner.rules.tables import causes
from provisioner.rules.torch import torch_has_cuda
from provisioner.rules.versions import dotted, undotted, version

_REINSTALL = "reinstall torch, from one source, in a fresh environment"
_OLDEST_TOOLCHAIN = (11, 6)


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


def check(machine: Machine) -> Iterator[Finding]:
    torch = machine.python.torch
    yield from import_failures(machine.python)
    if torch and torch.version:
        for name, package in sorted(machine.packages.items()):
            if name != "torch":
                yield from _built_for_another(machine, torch, name, package)


def import_failures(python: Python) -> Iterator[Finding]:
    if python.stopped:
        yield _stopped(python)
    torch = python.torch
    failures = {"torch": torch.error, "torch.utils.cpp_extension": torch.builder.error} if torch else {}
    for module, error in failures.items():
        if error:
            from provisioner.explain.causes import import_failure  # Its signatures take a while to load.

            known = import_failure(error)
            cause, fix = (known.cause, known.fix) if known else ("torch-import-failed", _REINSTALL)
            yield Finding(cause=cause, summary=f"{module} does not import", evidence=error[:2000], fix=fix)


def _stopped(python: Python) -> Finding:
    crash = re.search(r"(?:Fatal Python error|Windows fatal exception).*", python.output)
    frame = re.search(r"^ +(File \"[^<].*)", python.output[crash.end() :], re.M) if crash else None
    last = f"{crash[0]}\n{frame[1]}" if crash and frame else python.output.rpartition("\n")[2][:500]
    fix = "see whether nvidia-smi answers" if python.stopped_in_driver else "" if python.timed_out else _REINSTALL
    return Finding(
        cause="probe-timeout" if python.timed_out else "torch-import-failed",
        summary=f"Python {python.stopped}",
        evidence=lines(str(python.executable), last),
        fix=lines(fix, "if this machine is only slow, give doctor a longer --timeout" if python.timed_out else ""),
    )


def _built_for_another(machine: Machine, torch: Torch, name: str, package: InstalledPackage) -> Iterator[Finding]:
    """Prebuilt wheels say what they are for: 2.1.2+pt21cu118, or 2.5.8+cu122torch2.3cxx11abiFALSE."""
    tag = package.release.partition("+")[2].lower()
    spelled, squeezed = (
        re.search(r"(?:torch|pt)([0-9]\.[0-9]+)", tag),
        re.search(r"pt([12])([0-9]{1,2})(?![0-9.])", tag),
    )
    built = spelled[1] if spelled else f"{squeezed[1]}.{squeezed[2]}" if squeezed else package.torch_pin
    cuda, abi = re.search(r"cu([0-9]{2,3})(?![0-9])", tag), re.search(r"cxx11abi(true|false)", tag)
    major = undotted(cuda[1].ljust(3, "0"))[0] if cuda and cuda[1].startswith("1") else 0
    if built and version(built)[:2] != torch.version[:2]:
        cause, made, here = "binary-torch-mismatch", f"torch {built}", torch.release
    elif major and torch.cuda and major != torch.cuda[0] and (built or name.startswith("torch")):
        cause, made, here = "binary-cuda-runtime-mismatch", f"CUDA {major}", f"built with CUDA {dotted(torch.cuda)}"
    elif abi and torch.cxx11_abi is not None and (abi[1] == "true") != torch.cxx11_abi:
        cause, made, here = "cxx11-abi-mismatch", "the other C++ ABI", f"built with CXX11_ABI={torch.cxx11_abi:d}"
    else:
        return
    yield Finding(
        cause=cause,
        severity="warning",
        summary=f"{name} {package.release} was made for {made}",
        evidence=f"this torch is {here}, so importing {name} is likely to fail",
        fix=lines(
            "install its build for this torch, or build it from its sources:",
            pip_install(machine, "--force-reinstall", "--no-deps", "--no-build-isolation", "--no-binary", name, name),
        ),
    )


def with_toolchain_offer(found: Sequence[Finding], python: Python, gpus: Sequence[Gpu]) -> list[Finding]:
    """For a Python that provision did not make. A fault of its torch has its own fix, and comes first."""
    torch, program = python.torch, process.quote([python.executable])
    mended = [finding for finding in found if _mended_by(finding) == "toolchain"]
    if not torch or errors([*import_failures(python), *torch_findings(python, gpus, Driver())]):
        return list(found)
    if torch.cuda < _OLDEST_TOOLCHAIN:
        return _offered(found, errors(mended), "provision create    # a new environment, whose torch and tools agree")
    run = f"provision run --python {program} COMMAND    # for JIT builds, or an application's installer"
    build = f"provision build --python {program} PACKAGE    # or a folder or a git URL; brings what this torch needs"
    return _offered(found, mended, lines(build if python.writable and not python.externally_managed else "", run))


def with_repair_offer(found: Sequence[Finding]) -> list[Finding]:
    """For a project, whose lock is sound: a fault in its environment is damage, and pip is not to mend it."""
    return [
        replace(finding, fix="provision install --repair")
        if finding.severity == "error" and _mended_by(finding) in ("toolchain", "stack")
        else finding
        for finding in found
    ]


def _mended_by(finding: Finding) -> str:
    return causes()[finding.cause].mended_by if finding.cause in causes() else ""


def _offered(found: Sequence[Finding], mended: Sequence[Finding], offer: str) -> list[Finding]:
    """Said once, under the first finding that it mends."""
    return [
        replace(finding, fix=lines(offer, finding.fix and "or by hand:", finding.fix))
        if finding in mended[:1]
        else finding
        for finding in found
    ]
