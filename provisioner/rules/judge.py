"""Apply every rule to a stack, and find a torch wheel that passes them, without a network."""

from dataclasses import dataclass, replace

from provisioner.findings import Finding, errors, errors_first
from provisioner.rules import architectures, cuda, msvc, torch
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version

OLDEST_SUGGESTED = (2, 4)
_RULES = (
    torch.torch_has_cuda,
    cuda.torch_matches_nvcc,
    torch.cuda_is_new_enough,
    cuda.gcc_within_limits,
    msvc.msvc_within_limits,
    cuda.known_bad_pairs,
    architectures.toolchain_targets_gpus,
    architectures.torch_runs_on_gpus,
    cuda.cudnn_runs_on_gpus,
    cuda.driver_runs_cuda,
    torch.packages_within_caps,
    cuda.beyond_tables,
)


def judge(stack: Stack) -> list[Finding]:
    return errors_first(finding for rule in _RULES for finding in rule(stack))


@dataclass(frozen=True, kw_only=True)
class SuggestedWheel:
    torch: Version
    cuda: Version
    on_default_index: bool
    """Otherwise only PyTorch's own index has it."""


def fitting_wheel(stack: Stack, oldest: Version = OLDEST_SUGGESTED) -> SuggestedWheel | None:
    """Choose a wheel that suits the Python, GPUs and driver: of the stack's own torch, or else the newest."""
    machine = replace(stack, torch_origin="wheel", torch_cpu_only=False, torch_architectures=())
    by_minor = {known.torch[:2]: known for known in torch.known_wheels() if known.torch >= oldest}
    offered = [
        SuggestedWheel(
            torch=stack.torch[:3] if stack.torch[:2] == minor else minor,
            cuda=built,
            on_default_index=built == known.default_cuda and stack.platform == "linux-64",
        )
        for minor, known in by_minor.items()
        if stack.python and stack.python[:2] in known.pythons
        for built in known.cudas
    ]
    fitting = [
        wheel
        for wheel in offered
        if not errors(judge(replace(machine, torch=wheel.torch, torch_cuda=wheel.cuda, cuda=wheel.cuda)))
    ]
    return max(
        fitting,
        key=lambda wheel: (wheel.torch == stack.torch[:3], wheel.on_default_index, wheel.torch, wheel.cuda),
        default=None,
    )
