"""Check this machine against a project, before anything is downloaded."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from provisioner.checks.visual_studio import msvc_findings
from provisioner.errors import MachineLacks
from provisioner.findings import Finding, errors, errors_first
from provisioner.machine.binaries import host_glibc
from provisioner.machine.gpus import probe_driver
from provisioner.portable import toolkits
from provisioner.portable.plan import Plan, Problem, host_platform
from provisioner.resolve.request import Request
from provisioner.resolve.specs import parse_spec
from provisioner.rules import architectures
from provisioner.rules.cuda import cudnn_runs_on_gpus, driver_runs_cuda
from provisioner.rules.packages import Package
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import dotted, version
from provisioner.state import read_note


@dataclass(frozen=True, kw_only=True)
class Needs:
    """One stack of a project, on this machine's platform."""

    stack: Stack
    plan: Plan
    request: Request
    packages: Mapping[str, Package]
    toolkit_choice: str
    """The file that names this machine's toolkit. Empty where the project's folder is not trusted to name a program."""


def check_machine(needs: Needs, *, only_compiles: bool = False) -> list[Finding]:
    """Return the warnings, and raise the errors. A missing MSVC can be installed, so it never raises by itself."""
    found = check_all_but_msvc(needs, only_compiles=only_compiles)
    if errors(found):
        raise MachineLacks.of(errors_first([*found, *_check_msvc(needs.stack)]))
    return found


def machine_findings(needs: Needs) -> list[Finding]:
    """Return errors and warnings alike."""
    return [*check_all_but_msvc(needs), *_check_msvc(needs.stack)]


def fit_to_machine(needs: Needs) -> tuple[int, int, int]:
    """Rank a stack, the lowest best: by its errors, the GPUs that it has no code for, and those that it omits."""
    gpus, built = probe_driver().gpus, architectures.architecture_list(needs.stack)
    found = [*_check_gpus(needs, forced=False), *_check_glibc(needs.packages)]
    # Choosing is part of commands that only read, so no nvcc that the project's folder names is run for it.
    found += [] if os.path.exists(needs.toolkit_choice) else _check_toolkit(needs.plan, "")
    lacking = [gpu for gpu in gpus if not architectures.covered(gpu, built)]
    return len(errors(found)), len(lacking), sum(gpu.capability not in built for gpu in gpus)


def check_all_but_msvc(needs: Needs, *, only_compiles: bool = False) -> list[Finding]:
    # The variable is conda's way to say "install as if there were this driver": here, to compile for other machines.
    forced = bool(os.environ.get("CONDA_OVERRIDE_CUDA") or needs.request.driver)
    found = [*(() if only_compiles else _check_gpus(needs, forced=forced)), *_check_glibc(needs.packages)]
    return [*found, *_check_toolkit(needs.plan, needs.toolkit_choice)]


def driver_errors(stack: Stack) -> list[Finding]:
    """Say why this machine's driver cannot run a stack, if it cannot."""
    driver = probe_driver()
    return errors(driver_runs_cuda(replace(stack, driver=driver.version, driver_cuda=driver.cuda)))


def _check_msvc(stack: Stack) -> list[Finding]:
    return msvc_findings(stack, os.environ) if stack.windows else []


def _check_gpus(needs: Needs, *, forced: bool) -> Iterator[Finding]:
    stack, plan, request, driver = needs.stack, needs.plan, needs.request, probe_driver()
    here = replace(stack, driver=driver.version, driver_cuda=driver.cuda)
    found = list(driver_runs_cuda(here))
    listed = request.gpus or stack.gpus
    usable = {gpu: not _errors_for_gpu(stack, gpu) for gpu in driver.gpus}
    outside = [gpu for gpu in usable if not architectures.covered(gpu, architectures.architecture_list(stack))]
    # Where the stack cannot serve a GPU, the versions that the request holds it to have to go as well.
    pinned = {"--cuda": request.cuda, "--torch": request.torch}
    freed = [
        word for flag, pin in pinned.items() if pin and not all(map(usable.get, outside)) for word in (flag, "any")
    ]
    added = dict.fromkeys(Gpu(capability=gpu.capability) for gpu in outside)
    built = f"extensions are built for {', '.join(plan.architectures)}"
    for gpu in outside:
        found.append(
            Finding(
                cause="binary-missing-gpu-arch",
                severity="warning" if any(usable.values()) else "error",
                summary=f"{gpu} ({dotted(gpu.capability)}) is not among this project's GPUs",
                evidence="\n".join([built, *(refusal.evidence for refusal in _errors_for_gpu(stack, gpu)[:1])]),
                fix=Request(gpus=(*listed, *added)).command("update", *freed),
            )
        )
    for finding in found:
        if finding.severity == "error":
            hint = f"or: set CONDA_OVERRIDE_CUDA={stack.cuda[0]} to install anyway, and only compile here"
            yield replace(finding, severity="warning") if forced else replace(finding, fix=f"{finding.fix}\n{hint}")
        else:
            yield finding


def _errors_for_gpu(stack: Stack, gpu: Gpu) -> list[Finding]:
    one = replace(stack, gpus=(gpu,))
    rules = (architectures.toolchain_targets_gpus, architectures.torch_runs_on_gpus, cudnn_runs_on_gpus)
    return errors(finding for rule in rules for finding in rule(one))


def _check_glibc(packages: Mapping[str, Package]) -> Iterator[Finding]:
    if not host_platform().startswith("linux"):
        return
    here = dotted(host_glibc())
    for package in packages.values():
        for needed in (spec for spec in package.depends if re.match(r"__glibc\b", spec)):
            if not version(here) or not parse_spec(needed).allows(dotted(version(here))):
                yield Finding(
                    cause="glibc-too-old",
                    summary=f"this machine's glibc ({here or 'none'}) is too old for the lock",
                    evidence=f"{package.name} {package.version} needs {needed.lstrip('_')}",
                    fix="use a newer system or a container\n"
                    f'or: put libc = "{here}" in [system-requirements], then: provision update',
                )
                return


def _check_toolkit(plan: Plan, choice_file: str) -> Iterator[Finding]:
    if plan.toolkit != "system":
        return
    choice = os.environ.get("PROVISION_TOOLKIT") or (choice_file and read_note(choice_file))
    try:
        if choice:
            toolkits.check_toolkit(toolkits.inspect(choice), plan.cuda)
            return
        found = toolkits.find_toolkits(os.environ)
        if toolkits.choose_toolkit(found, plan.cuda):
            return
        evidence = "\n".join(
            f"found CUDA {toolkit.version} at {toolkit.root}" + ("" if toolkit.include else " with no headers")
            for toolkit in found
        )
    except Problem as problem:
        evidence = str(problem)
    yield Finding(
        cause="cuda-toolkit-not-found",
        summary=f"this project builds with an installed CUDA {plan.cuda} toolkit, and this machine has none",
        evidence=evidence,
        fix=f"install NVIDIA's CUDA Toolkit {plan.cuda}, then: provision install\n"
        f"or: provision install --toolkit FOLDER    # if it is somewhere unusual",
    )


def suitability(stack: Stack) -> tuple[bool, str]:
    """Return whether this machine could build and run a stack, and in a few words why."""
    driver = probe_driver()
    found = driver_errors(stack)
    found += [finding for gpu in driver.gpus for finding in _errors_for_gpu(replace(stack, cudnn=()), gpu)]
    found += errors(_check_msvc(stack))
    if found:
        return False, f"no: {found[0].summary}"
    return True, "yes" if driver.gpus else "compiles; no GPU to run on"
