"""Judge a Python's installed extensions by their files."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from packaging.requirements import Requirement

from provisioner.findings import Finding, join_lines
from provisioner.machine.binaries import host_glibc, refuses_gpus, torch_lacks
from provisioner.machine.extensions import InstalledExtension
from provisioner.machine.python import InstalledPackage, Python, installed_packages
from provisioner.repairs import FixPython, with_repair
from provisioner.rules.binary_fit import Host, Misfit, binaries_misfit, device_code, label_misfit, uses_cxx11_abi
from provisioner.rules.known_packages import ON_INDEX, KnownPackage, known_packages
from provisioner.rules.requirement_syntax import parse_release
from provisioner.rules.stack import COMPANIONS, Stack
from provisioner.rules.versions import dotted, version
from provisioner.rules.wanted import Wanted
from provisioner.scan.tree import Tree

NAMESAKE = "wrong-package-same-name"


def host_of(python: Python | None, stack: Stack) -> Host:
    """Describe what a binary has to run on, on this machine. Without `python`, only the stack is known."""
    if not (python and python.torch):
        return Host(stack=stack, glibc=host_glibc(), cxx11_abi=uses_cxx11_abi(stack))
    numpy = installed_packages(python).get("numpy")
    return Host(
        stack=stack,
        glibc=host_glibc(),
        cxx11_abi=python.torch.cxx11_abi,
        numpy=numpy.release if numpy else "",
        torch_lacks=partial(torch_lacks, python.torch.folder),
    )


def misfits(python: Python, extensions: Sequence[InstalledExtension], stack: Stack) -> dict[str, Misfit]:
    """Return what is wrong with each extension, by its name. Without a CUDA torch, nothing can be told."""
    if not stack.torch_cuda:
        return {}
    host, packages = host_of(python, stack), installed_packages(python)
    judged = {each.name: _misfit(each, packages.get(each.name), host) for each in extensions}
    return {name: misfit for name, misfit in judged.items() if misfit}


def extension_findings(python: Python, extensions: Sequence[InstalledExtension], stack: Stack) -> Iterator[Finding]:
    found, repair = misfits(python, extensions, stack), FixPython(python=python.executable)
    for each in (each for each in extensions if each.name in found):
        assert python.torch
        place = f"it came from {each.origin}" if each.origin else ""
        finding = Finding(
            cause=found[each.name].cause,
            severity="warning",
            summary=f"{each.name} {each.version}{found[each.name].reason.removeprefix('it')}",
            evidence=join_lines(f"this torch is {python.torch.release}, with CUDA {dotted(stack.torch_cuda)}", place),
        )
        yield with_repair(finding, repair)
    yield from triton_findings(python)


def triton_findings(python: Python) -> list[Finding]:
    finding = Finding(
        cause="python-headers-missing",
        severity="warning",
        summary="Triton compiles against Python's headers when it is first used, and this Python has none",
        evidence=f"there is no Python.h in {python.include}, or no libs folder beside that",
    )
    return [with_repair(finding, FixPython(python=python.executable))] if lacks_headers_for_triton(python) else []


def lacks_headers_for_triton(python: Python) -> bool:
    """Only an embedded Python's folder is its user's to add to."""
    has_triton = any(name.startswith("triton") for name in installed_packages(python))
    return python.is_embedded and has_triton and not (python.has_headers and python.has_library)


def _misfit(extension: InstalledExtension, stated: InstalledPackage | None, host: Host) -> Misfit | None:
    binaries, row = list(extension.binaries.values()), known_packages().special(extension.name)
    if row and is_namesake(extension, row):
        return Misfit(NAMESAKE, f"it is not the real {row.name}: {ON_INDEX[row.on_index]}")
    if extension.overwritten_by:
        return Misfit("extension-version-mismatch", f"it has been overwritten by {extension.overwritten_by}")
    if extension.other_python:
        return Misfit("wheel-wrong-platform", f"it was made for Python {extension.other_python}")
    label = extension.version.partition("+")[2] + (f".torch{stated.torch_pin}" if stated and stated.torch_pin else "")
    if misfit := label_misfit(label, host) or _variant_misfit(extension, row, host.stack):
        return misfit
    # A fork keeps its kernels where it likes, and so does a release that the catalogue does not describe.
    is_usual = row and not device_code(binaries) and row.describes(extension.name, extension.version)
    is_jit = extension.ships_kernels and not binaries
    blank = KnownPackage(name=extension.name, any_gpu=bool(row and row.any_gpu) or extension.name in COMPANIONS)
    if misfit := binaries_misfit(binaries, host, row if row and is_usual and not is_jit else blank):
        return misfit
    if not device_code(binaries) and (any(map(refuses_gpus, extension.binaries)) or _leaves_out_kernels(extension)):
        return Misfit("built-without-cuda", "it was built without its CUDA kernels")
    return None


def is_namesake(extension: InstalledExtension, row: KnownPackage) -> bool:
    is_taken = row.on_index in ("unrelated", "placeholder") and row.name == extension.name
    is_real = extension.names_torch or any(binary.torch_symbols for binary in extension.binaries.values())
    return is_taken and extension.from_index and not is_real


def _variant_misfit(extension: InstalledExtension, row: KnownPackage | None, stack: Stack) -> Misfit | None:
    if row and row.on_index == "cpu" and row.name == extension.name and extension.from_index:
        return Misfit("built-without-cuda", "it is the build for the CPU")
    release = parse_release(extension.version)
    if row and row.prebuilt and row.kernels and row.name == extension.name and release:
        exact = Wanted.of(row, Requirement(f"{row.name}=={release.public}"), stack, keep_variant=True)
        if why := exact.refusal():
            cause = "binary-cuda-runtime-mismatch" if "CUDA" in why else "binary-torch-mismatch"
            return Misfit(cause, f"it does not suit this torch: {why}")
    # From 0.50, bitsandbytes makes do with another minor's library.
    digits = 2 if version(extension.version) < (0, 50) else 1
    if extension.cudas and all(each[:digits] != stack.torch_cuda[:digits] for each in extension.cudas):
        return Misfit("binary-cuda-runtime-mismatch", f"it has no library for CUDA {dotted(stack.torch_cuda[:2])}")
    # Others bring their CUDA libraries with them.
    cuda = re.fullmatch(r"cupy-cuda([0-9]{2})\w", extension.name)
    if cuda and version(cuda[1]) != stack.torch_cuda[:1]:
        return Misfit("binary-cuda-runtime-mismatch", f"it was made for CUDA {cuda[1]}")
    return None


def _leaves_out_kernels(extension: InstalledExtension) -> bool:
    """Tell whether a package with no device code should have some: torchvision, or a folder with a CUDAExtension."""
    if extension.name == "torchvision":
        return any(binary.module == "torchvision._C" for binary in extension.binaries.values())
    script = Tree(extension.folder, warn=False).setup_script(".") if extension.folder else None
    if not script or not re.search(r"CUDAExtension\(|= CUDAExtension\b", script.code):
        return False
    # With binaries, the build has fallen back on the CPU's code. Without, .cu files may be for a JIT build.
    return bool(re.search(r"\.cu\b", script.code)) if extension.binaries else not extension.ships_kernels
