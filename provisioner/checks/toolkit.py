"""Findings about which CUDA toolkit torch takes."""

import re
from collections.abc import Iterator
from dataclasses import replace

from provisioner.checks.phrases import broken_program, set_variable
from provisioner.findings import Finding, join_lines
from provisioner.machine.cuda import Cuda, Nvcc, identity
from provisioner.machine.survey import Machine
from provisioner.rules.versions import Version, cuda_version, dotted

_REASONS = {
    "PYTORCH_NVCC": "PYTORCH_NVCC names it",
    "CUDA_HOME": "CUDA_HOME points to it",
    "CUDA_PATH": "CUDA_PATH points to it, and CUDA_HOME is not set",
    "PATH": "it is first on PATH, and neither CUDA_HOME nor CUDA_PATH is set",
    "default": "it is in the default place, and no variable or PATH names another",
    "torch": "torch reports that root",
}


def why_chosen(cuda: Cuda) -> str:
    """Say which variable or search leads torch to its nvcc."""
    return _REASONS["PYTORCH_NVCC" if _is_overridden(cuda) else cuda.root.source]


def check(machine: Machine) -> Iterator[Finding]:
    cuda = machine.tools.cuda
    if not cuda.root.source:
        yield Finding(
            cause="cuda-toolkit-not-found",
            summary="torch finds no CUDA toolkit",
            evidence="CUDA_HOME and CUDA_PATH are not set, and no nvcc is on PATH; torch's packages do not include one",
            fix=toolkit_advice(machine),
        )
    elif not cuda.at_root:
        yield _without_nvcc(machine)
    if cuda.used and not cuda.used.path:
        yield Finding(
            cause="cuda-home-wrong",
            summary="PYTORCH_NVCC names a program that is not there",
            evidence=f"PYTORCH_NVCC={machine.environ['PYTORCH_NVCC']}",
            fix="unset PYTORCH_NVCC",
        )
    for nvcc in filter(None, dict.fromkeys((cuda.at_root, cuda.used))):
        if nvcc.problem:
            yield broken_program(nvcc, "cuda-home-wrong", toolkit_advice(machine))
    for nvcc in cuda.found:
        if nvcc.timed_out and nvcc not in (cuda.at_root, cuda.used):
            yield replace(broken_program(nvcc, "", "torch does not use it; repair or remove it"), severity="warning")
    if cuda.used and cuda.used.stray_link:
        yield Finding(
            cause="cuda-home-wrong",
            summary=f"{cuda.used.path} is only a link to nvcc",
            evidence=f"torch takes it because {why_chosen(cuda)}\n"
            "through a link, nvcc finds neither cicc nor its headers",
            fix=set_variable(machine, "CUDA_HOME", cuda.used.home)
            if cuda.used is cuda.at_root
            else "unset PYTORCH_NVCC",
        )
    yield from _check_mixed_toolkits(machine)


def with_nvcc_origin(machine: Machine, mismatch: Finding) -> Finding:
    """Add to a version mismatch where the wrong nvcc came from, and how to switch to an installed one."""
    cuda = machine.tools.cuda
    where = f"torch takes {cuda.used.path} because {why_chosen(cuda)}" if cuda.used else ""
    better = _best_nvcc(machine)
    if better and cuda.used and _rate_nvcc(better.version, machine) > _rate_nvcc(cuda.used.version, machine):
        named = "unset PYTORCH_NVCC" if cuda.used is not cuda.at_root else ""
        fix = join_lines(named, "" if better is cuda.at_root else toolkit_advice(machine))
    else:
        fix = mismatch.fix
    return replace(mismatch, evidence=join_lines(where, mismatch.evidence), fix=fix)


def toolkit_advice(machine: Machine) -> str:
    """Say how to get a toolkit that suits torch: an installed one, if there is any."""
    best = _best_nvcc(machine)
    if best:
        return set_variable(machine, "CUDA_HOME", best.home)
    wanted = " ".join(filter(None, ["CUDA", dotted(_torch_cuda(machine)), "toolkit"]))
    return f"install a {wanted} and set CUDA_HOME to its folder"


def _is_overridden(cuda: Cuda) -> bool:
    """Return whether PYTORCH_NVCC leads to another toolkit than the root's."""
    return bool(cuda.used) and not (cuda.used and cuda.at_root and identity(cuda.used) == identity(cuda.at_root))


def _without_nvcc(machine: Machine) -> Finding:
    root = machine.tools.cuda.root
    name = root.source if root.source.startswith("CUDA_") else "torch's CUDA root"
    shown = f"{name}={root.path}" if name == root.source else root.path
    flaw = "" if root.exists else _find_flaw_in_path(root.path, windows=machine.windows)
    if flaw:
        cause, summary = "cuda-home-malformed", f"{name} {flaw}"
    elif not root.exists:
        cause, summary = "cuda-home-wrong", f"{name} names a folder that does not exist"
    elif root.meant:
        cause, summary = "cuda-home-wrong", f"{name} names a part of a toolkit, not its top folder"
    else:
        anywhere = any(nvcc.works for nvcc in machine.tools.cuda.found)
        cause = "cuda-home-wrong" if anywhere or name == root.source else "cuda-toolkit-not-found"
        summary = f"{name} has no nvcc in it"
    why = "torch runs bin/nvcc below that path, and looks no further"
    return Finding(cause=cause, summary=summary, evidence=join_lines(shown, why), fix=toolkit_advice(machine))


def _find_flaw_in_path(path: str, *, windows: bool) -> str:
    if not path:
        return "is set but empty, and torch takes that for a folder"
    if ";" in path or ":" in (path[2:] if windows else path):
        return "is a list, like PATH; it must be one folder"
    if '"' in path or path.startswith("'"):
        return "has quotes in its value"
    if path != path.strip():
        return "begins or ends with white space"
    return "holds text that the shell did not expand" if re.search(r"^~|\$[\w{]|%\w+%", path) else ""


def _check_mixed_toolkits(machine: Machine) -> Iterator[Finding]:
    """Find parts of two toolkits that meet in one build."""
    cuda, built = machine.tools.cuda, _torch_cuda(machine)
    used, checked, first = cuda.used, cuda.at_root, cuda.on_path
    if not (used and used.version and checked and checked.version):
        return
    headers = machine.file("cuda_runtime_api.h")
    declared = cuda_version(headers.numbers[0]) if headers.numbers else ()
    if checked.version[:2] != used.version[:2]:
        refused = bool(built) and checked.version[0] != built[0]
        yield Finding(
            cause="cuda-torch-version-mismatch" if refused else "cuda-home-wrong",
            severity="error" if checked.version[0] != used.version[0] else "warning",
            summary=f"PYTORCH_NVCC is CUDA {_minor(used)}, and torch's toolkit is CUDA {_minor(checked)}",
            evidence=f"torch compiles with {used.path}, but checks and links {cuda.root.path}",
            fix=join_lines("unset PYTORCH_NVCC", toolkit_advice(machine) if refused else ""),
        )
    elif declared and headers.searched and declared != used.version[:2]:
        yield Finding(
            cause="cuda-torch-version-mismatch",
            severity="error" if declared[0] != used.version[0] else "warning",
            summary=f"nvcc is CUDA {_minor(used)}, and the headers that builds read are CUDA {dotted(declared)}",
            evidence=f"cuda_runtime_api.h comes from {headers.folder}",
            fix="take nvcc and the headers from one CUDA release",
        )
    if first and first.version and identity(first) != identity(used) and first.version[:2] != used.version[:2]:
        yield Finding(
            cause="cuda-home-wrong",
            severity="warning",
            summary=f"torch takes CUDA {_minor(used)}, and the nvcc on PATH is CUDA {_minor(first)}",
            evidence=f"torch takes {used.path} because {why_chosen(cuda)}\n"
            f"CMake and some setup.py files run {first.path}",
            fix="point CUDA_HOME and PATH at the same toolkit",
        )


def _best_nvcc(machine: Machine) -> Nvcc | None:
    cuda = machine.tools.cuda
    fitting = [nvcc for nvcc in cuda.found if nvcc.toolkit and _rate_nvcc(nvcc.version, machine)]

    def rank(nvcc: Nvcc) -> tuple[bool, int, bool]:
        assert nvcc.toolkit
        return bool(nvcc.toolkit.include), _rate_nvcc(nvcc.version, machine), nvcc.home == cuda.root.meant

    return max(fitting, key=rank, default=None)


def _rate_nvcc(nvcc: Version, machine: Machine) -> int:
    """Return 2 for torch's own CUDA, 1 for its major version or where that is unknown, and else 0."""
    built = _torch_cuda(machine)
    return 1 if not built else (nvcc[:1] == built[:1]) + (nvcc[:2] == built)


def _torch_cuda(machine: Machine) -> Version:
    return machine.python.torch.cuda[:2] if machine.python.torch else ()


def _minor(nvcc: Nvcc) -> str:
    return dotted(nvcc.version[:2])
