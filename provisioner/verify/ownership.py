"""Check that the tools a build reaches, and the versions stamped in its binary, are the stack's own."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from provisioner.checks.phrases import REPAIR_PROJECT
from provisioner.findings import Finding
from provisioner.machine.compilers import HostCompiler
from provisioner.machine.cuda import Cuda, Nvcc, identity
from provisioner.machine.torch import Torch
from provisioner.portable.changes import key
from provisioner.portable.plan import Problem
from provisioner.portable.toolkits import inspect, layout
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, cuda_version, dotted, version
from provisioner.verify.workspace import Workspace

_STAMP = re.compile(rb"provision-stamp ([\w.]{1,40})((?: [a-z]{1,10}=[0-9.]{1,20}){1,10});")
_OVERRIDDEN = f"remove any setting of your own that overrides it in the manifest's activation\nor: {REPAIR_PROJECT}"


@dataclass(frozen=True, kw_only=True)
class Stamp:
    """What one source file was compiled with. A part that it did not use is empty."""

    source: str
    nvcc: Version = ()
    headers: Version = ()
    gcc: Version = ()
    msvc: Version = ()
    cudnn: Version = ()
    torch: Version = ()


def read_stamps(binary: bytes) -> dict[str, Stamp]:
    """Return the versions that each source file recorded in a binary."""
    stamps = {}
    for match in _STAMP.finditer(binary):
        source = match[1].decode()
        values = {name: version(text) for name, text in re.findall(r"(\w+)=(\S+)", match[2].decode())}
        cudart, msc = values.get("cudart", ()), values.get("msc", ())
        stamps[source] = Stamp(
            source=source,
            nvcc=values.get("nvcc", ()),
            headers=cudart and cuda_version(cudart[0]),
            gcc=values.get("gcc", ()),
            msvc=msc and (14, msc[0] - 1900),
            cudnn=values.get("cudnn", ()),
            torch=values.get("torch", ()),
        )
    return stamps


def mismatches(stamp: Stamp, stack: Stack, *, strict: bool) -> Iterator[Finding]:
    """Find the parts of the stack that a binary was not built with.

    Without `strict`, which is for a toolchain of ours, a difference that usually builds and runs is only a warning.
    """
    pairs = (
        ("nvcc", stamp.nvcc, stack.cuda, "cuda-home-wrong"),
        ("the headers of CUDA", stamp.headers, stack.cuda, "cuda-home-wrong"),
        ("the headers of cuDNN", stamp.cudnn, stack.cudnn, "cudnn-path-wrong"),
        ("the headers of torch", stamp.torch, stack.torch, "binary-torch-mismatch"),
        ("gcc", stamp.gcc, stack.gcc, "wrong-tool"),
        ("MSVC", stamp.msvc, stack.msvc, "wrong-tool"),
    )
    for name, found, wanted, cause in pairs:
        if differs(found, wanted):
            harmless = cause == "wrong-tool" or (cause != "binary-torch-mismatch" and found[0] == wanted[0])
            yield Finding(
                cause=cause,
                severity="warning" if harmless and not strict else "error",
                summary=f"{stamp.source} was compiled with {name} {dotted(found)}, not {dotted(wanted[: len(found)])}",
                evidence="the version was read back from the binary",
                fix="look for another installation in CPATH, INCLUDE, CXXFLAGS, NVCC_PREPEND_FLAGS, NVCC_APPEND_FLAGS",
            )


def differs(found: Version, wanted: Version) -> bool:
    """Return whether two versions differ in a part that both have."""
    return found[: len(wanted)] != wanted[: len(found)]


def describe(stamps: list[Stamp]) -> str:
    parts = {"nvcc": "nvcc", "headers": "CUDA headers", "gcc": "gcc", "msvc": "MSVC", "cudnn": "cuDNN"}
    said = (
        f"{label} {dotted(getattr(stamp, part))}"
        for part, label in parts.items()
        for stamp in stamps
        if getattr(stamp, part)
    )
    return ", ".join(dict.fromkeys(said))


def check_own_tools(workspace: Workspace, torch: Torch, cuda: Cuda) -> Iterator[Finding]:
    """Check that every name by which a build can reach a tool leads to the stack's own."""
    environment = workspace.environment
    assert cuda.at_root
    yield from _check_nvccs(workspace, cuda, cuda.at_root)
    if environment.prefix:
        yield from _check_python(workspace, torch, environment.prefix)
    if environment.toolchain:
        yield from _check_compilers(workspace, Path(identity(cuda.at_root)), environment.toolchain)
    elif (toolkit := cuda.at_root.toolkit) and toolkit.include and not layout(cuda.root.path)[0]:
        yield Finding(
            cause="cuda-home-malformed",
            severity="warning",
            summary=f"torch takes {cuda.root.path} for the toolkit, and it has no headers",
            evidence=f"its nvcc only leads to the toolkit in {toolkit.root}",
            fix=f"set CUDA_HOME to {toolkit.root}",
        )


def _check_python(workspace: Workspace, torch: Torch, prefix: Path) -> Iterator[Finding]:
    if not _is_inside(python := workspace.which("python"), prefix):
        yield _not_ours("python", python, "wrong-tool", prefix)
    if not _is_inside(torch.folder, prefix):
        fix = "take it out of PYTHONPATH, or uninstall it from your user site-packages"
        yield _not_ours("torch", torch.folder, "wrong-tool", prefix, fix)


def _check_compilers(workspace: Workspace, nvcc: Path, toolchain: Path) -> Iterator[Finding]:
    # A Python that we did not make may bring its own ninja.
    places = {"ninja": workspace.which("ninja")} if workspace.environment.prefix else {}
    if sys.platform != "win32":
        places |= {name: workspace.which(name) for name in ("gcc", "g++", "c++")}
        places |= {name: workspace.which(workspace.variables.get(name, "")) for name in ("CC", "CXX", "CUDAHOSTCXX")}
    for name, place in places.items():
        if not _is_inside(place, toolchain):
            yield _not_ours(name, place, "ninja-missing" if name == "ninja" and not place else "wrong-tool", toolchain)
    if not (workspace.environment.system_toolkit or _is_inside(nvcc, toolchain)):
        yield _not_ours("the nvcc of CUDA_HOME", nvcc, "cuda-home-wrong", toolchain)


def check_own_compiler(workspace: Workspace, host: HostCompiler) -> Iterator[Finding]:
    """Check that nvcc's host compiler is the stack's: on Windows, the toolset that activation chose."""
    home, toolset = workspace.environment.toolchain, workspace.variables.get("VCTOOLSINSTALLDIR")
    if home and host.kind == "msvc":
        home = Path(toolset) if toolset else None
    if home and not _is_inside(Path(host.path), home):
        yield _not_ours(f"the host compiler that {host.source} gives nvcc", Path(host.path), "wrong-tool", home)


def compare_with_lock(found: Stack, locked: Stack) -> Iterator[Finding]:
    pairs = (
        ("nvcc", found.cuda, locked.cuda[:2], "cuda-home-wrong"),
        ("torch", found.torch, locked.torch, "wrong-tool"),
        ("torch's CUDA", found.torch_cuda, locked.torch_cuda[:2], "wrong-tool"),
        ("gcc", found.gcc, locked.gcc[:2], "wrong-tool"),
        ("Python", found.python, locked.python[:2], "wrong-tool"),
    )
    for name, has, wanted, cause in pairs:
        if differs(has, wanted):
            summary = f"{name} is {dotted(has)}, and the lock has {dotted(wanted)}"
            yield Finding(cause=cause, summary=summary, fix=REPAIR_PROJECT)


def _check_nvccs(workspace: Workspace, cuda: Cuda, own: Nvcc) -> Iterator[Finding]:
    ours = workspace.environment.toolchain is not None
    reached = {
        "nvcc on PATH": cuda.on_path.path if cuda.on_path else "",
        "PYTORCH_NVCC": cuda.used.path if cuda.used else "",
    }
    for name in ("CUDACXX", "CUDA_PATH", "CUDAToolkit_ROOT"):
        value = workspace.variables.get(key(name), "")
        reached[name] = str(workspace.which(value) or value)
    for name, place in reached.items():
        if place in ("", own.path, identity(own), cuda.root.path):
            continue
        try:
            other = inspect(place)
        except Problem as problem:
            seen = str(problem)
        else:
            if Path(other.nvcc) == Path(identity(own)) or (not ours and version(other.version) == own.version):
                continue
            seen = f"it leads to {other.nvcc}, which is CUDA {other.version}"
        yield Finding(
            cause="cuda-home-wrong",
            severity="error" if ours else "warning",
            summary=f"{name} does not lead to the toolkit that torch uses",
            evidence=f"{seen}\ntorch uses {cuda.root.path}, which is CUDA {dotted(own.version)}",
            fix=_OVERRIDDEN if ours else "point both at one toolkit, since CMake and some projects do not ask torch",
        )


def _is_inside(place: Path | None, prefix: Path) -> bool:
    return place is not None and place.resolve().is_relative_to(prefix.resolve())


def _not_ours(name: str, place: Path | None, cause: str, prefix: Path, fix: str = _OVERRIDDEN) -> Finding:
    if not place:
        return Finding(cause=cause, summary=f"{name} is missing from the environment", fix=REPAIR_PROJECT)
    evidence = f"it is {place}, which is outside {prefix}"
    return Finding(cause=cause, summary=f"{name} is not the stack's own", evidence=evidence, fix=fix)
