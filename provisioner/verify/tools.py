"""The first stage: find and judge the tools that a build will use, and choose the architectures."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from provisioner.checks import builds, gcc, toolkit, windows
from provisioner.checks.builds import activation_findings
from provisioner.checks.phrases import REPAIR_PROJECT
from provisioner.checks.python import import_failures, torch_findings
from provisioner.errors import BadInput, CheckFailed
from provisioner.findings import Finding, errors
from provisioner.machine.compilers import HostCompiler
from provisioner.machine.cuda import Nvcc, identity, root_at
from provisioner.machine.gpus import probe_driver
from provisioner.machine.python import Python, probe_python, read_python
from provisioner.machine.survey import Machine, probe_tools
from provisioner.machine.torch import Torch
from provisioner.portable.common import parse_architectures
from provisioner.rules import architectures
from provisioner.rules.architectures import Architecture
from provisioner.rules.judge import judge
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import dotted
from provisioner.verify import ownership
from provisioner.verify.workspace import StageResult, Workspace, passed, raise_on_errors

PROGRAM = "kernel.exe" if sys.platform == "win32" else "kernel"
"""The bare kernel, once it is built."""


@dataclass(frozen=True, kw_only=True)
class Targets:
    listed: tuple[Architecture, ...]
    """For the bare kernel."""
    one: Architecture | None
    """For the costly stages. None where the list is left for torch to read or to make."""
    device: int | None
    """The GPU on which the costly stages run."""
    supplied: bool = False
    """Whether the environment names no architecture and shows no GPU, so that we have to choose."""

    def __str__(self) -> str:
        return ";".join(map(str, self.listed))


def choose_targets(text: str, stack: Stack, gpus: Sequence[Gpu]) -> Targets:
    """Choose the architectures to compile for. `text` is the environment's TORCH_CUDA_ARCH_LIST."""
    try:
        listed = tuple(map(Architecture.parse, parse_architectures(text)))
    except ValueError:
        listed = ()  # "Ampere", "native" or a mistake: only torch can tell.
    if listed:
        for fits in (Architecture.has_code_for, Architecture.serves):
            for device, gpu in enumerate(gpus):
                if fitting := [entry for entry in listed if fits(entry, gpu)]:
                    return Targets(listed=listed, one=max(fitting), device=device)
        return Targets(listed=listed, one=max(listed), device=None)
    if gpus:
        best = [Architecture(architectures.target(stack, gpu) or gpu.capability) for gpu in gpus]
        return Targets(listed=tuple(dict.fromkeys(best)), one=None, device=0)
    common = architectures.architecture_list(replace(stack, gpus=architectures.default_gpus(stack)))
    listed = tuple(map(Architecture, common))
    return Targets(listed=listed, one=None if text else max(listed, default=None), device=None, supplied=not text)


@dataclass(frozen=True, kw_only=True)
class CheckedTools:
    python: Python
    torch: Torch
    nvcc: Path
    """The one that torch calls."""
    host: HostCompiler
    """The one that nvcc calls in torch's builds."""
    stack: Stack
    """What the binaries have to show."""
    targets: Targets


def check_tools(workspace: Workspace) -> tuple[CheckedTools, StageResult]:
    environment = workspace.environment
    if environment.toolchain:
        raise_on_errors(activation_findings(workspace.variables))
    python, torch = _python_and_torch(workspace)
    tools = probe_tools(python, root_at(str(_find_cuda_home(workspace, torch)), "torch"))
    # What concerns a GPU waits for the gpu stage, so that compiling is verified even where running fails.
    stack = replace(tools.stack_with(python), cudnn=environment.expected.cudnn if environment.expected else ())
    machine = Machine(platform=stack.platform, python=python, tools=tools)
    nvcc, host = _find_nvcc(machine), tools.host
    findings = list(raise_on_errors(ownership.check_own_tools(workspace, torch, tools.cuda)))
    findings += raise_on_errors(windows.unusable(machine, stack) if machine.windows else gcc.unusable(machine))
    findings += builds.unusable_ninja(machine)
    findings += ownership.check_own_compiler(workspace, host)
    if environment.expected:
        findings += ownership.compare_with_lock(stack, environment.expected)
    findings += judge(stack)

    chosen = choose_targets(workspace.variables.get("TORCH_CUDA_ARCH_LIST", ""), stack, python.devices.gpus)
    said = {"Python": stack.python, "torch": stack.torch, "nvcc": stack.cuda, "gcc": stack.gcc, "MSVC": stack.msvc}
    detail = ", ".join(f"{name} {dotted(value)}" for name, value in said.items() if value)
    if chosen.supplied:
        detail += f"; no GPU and no TORCH_CUDA_ARCH_LIST, so {chosen} is used"
    checked = CheckedTools(python=python, torch=torch, nvcc=Path(nvcc.path), host=host, stack=stack, targets=chosen)
    return checked, passed(detail, findings)


def _python_and_torch(workspace: Workspace) -> tuple[Python, Torch]:
    environment = workspace.environment
    try:
        python = read_python(environment.python, workspace.variables, devices=True)
    except BadInput as error:
        fix = REPAIR_PROJECT if environment.prefix else ""
        raise CheckFailed.of([replace(error.findings[0], cause="wrong-tool", fix=fix)]) from None
    # Without the GPUs, which wait for their stage; only the advice should suit them.
    faults = torch_findings(python, (), probe_driver())
    raise_on_errors(fault.with_fix(REPAIR_PROJECT) if environment.prefix else fault for fault in faults)
    # Only torch can say where it looks for a toolkit. That costs an import, which a toolchain of ours is spared.
    if not (environment.toolchain and workspace.variables.get("CUDA_HOME")):
        python = replace(probe_python(environment.python, workspace.variables), devices=python.devices)
        workspace.write(python.output)
        # A start-up hook may have changed the variables that this Python's builds will see.
        workspace.variables = dict(python.environ)
    workspace.python = python
    raise_on_errors(import_failures(python))
    assert python.torch
    return python, python.torch


def _find_cuda_home(workspace: Workspace, torch: Torch) -> Path:
    """Return the toolkit that torch will use."""
    home = torch.builder.cuda_home if torch.imported else workspace.variables["CUDA_HOME"]
    if not home:
        raise CheckFailed(
            "torch finds no CUDA toolkit",
            cause="cuda-toolkit-not-found",
            evidence="CUDA_HOME and CUDA_PATH are not set, and nvcc is neither on PATH nor in its usual place",
            fix=f"set CUDA_HOME to a CUDA {dotted(torch.cuda)} toolkit",
        )
    return Path(home).absolute()


def _find_nvcc(machine: Machine) -> Nvcc:
    """Return the nvcc that compiles. Without one that works, raise what `doctor` says."""
    at_root, used = machine.tools.cuda.at_root, machine.tools.cuda.used
    if not (at_root and at_root.version and used and used.version):
        unusable = Finding(cause="cuda-home-wrong", summary="the nvcc that torch takes does not tell its version")
        raise CheckFailed.of(errors(toolkit.check(machine)) or [unusable])
    return at_root if identity(used) == identity(at_root) else used
