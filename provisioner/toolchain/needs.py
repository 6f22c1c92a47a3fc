"""Check that a Python can be built for, and find what its torch needs from the toolchain."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from provisioner.checks.python import torch_findings, torch_to_install
from provisioner.errors import BadInput
from provisioner.findings import Finding, errors
from provisioner.machine.gpus import Driver
from provisioner.machine.python import Python
from provisioner.process import quote
from provisioner.rules.cuda import driver_runs_cuda
from provisioner.rules.stack import Gpu
from provisioner.scan.tree import Tree

# By the library's name, as in -lcublas: a header that shows it is there, and the conda package that has it.
_LIBRARIES = {
    "cublas": ("cublas_v2.h", "libcublas-dev"),
    "cusparse": ("cusparse.h", "libcusparse-dev"),
    "cusolver": ("cusolverDn.h", "libcusolver-dev"),
    "curand": ("curand_kernel.h", "libcurand-dev"),
    "nvrtc": ("nvrtc.h", "cuda-nvrtc-dev"),
    "cufft": ("cufft.h", "libcufft-dev"),
    "cudnn": ("cudnn.h", "cudnn"),
    "npp": ("npp.h", "libnpp-dev"),
    "nvjpeg": ("nvjpeg.h", "libnvjpeg-dev"),
}
# torch's own headers include these.
_ALWAYS = ("cublas", "cusparse", "cusolver", "curand", "nvrtc")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](?:ATen/)?({})'.format("|".join(_LIBRARIES)), re.M)


def refusals(python: Python, gpus: Sequence[Gpu], driver: Driver, *, changes_python: bool) -> list[Finding]:
    found = errors(torch_findings(python, gpus, driver)) or list(_unreadable_torch(python))
    return found or (list(cannot_change(python)) if changes_python else [])


def driver_warnings(python: Python, gpus: Sequence[Gpu], driver: Driver) -> list[Finding]:
    """Warn of a torch that the driver cannot run. Building needs no driver, so it goes on."""
    stack = replace(python.stack, gpus=tuple(gpus), driver=driver.version, driver_cuda=driver.cuda)
    found = errors(driver_runs_cuda(stack))
    repair = torch_to_install(python, stack) if found else None
    fix = "update the NVIDIA driver" + (
        f"\nor: first install a torch that it runs:\n{repair.command}" if repair else ""
    )
    return [replace(finding, severity="warning", fix=fix) for finding in found]


def _unreadable_torch(python: Python) -> Iterator[Finding]:
    if python.torch and not (python.torch.version and python.torch.cuda):
        yield Finding(
            cause="torch-import-failed",
            summary=f"the torch in {python.torch.folder} does not say its version and CUDA",
            evidence="its version.py is missing or damaged",
            fix="install torch again",
        )


def cannot_change(python: Python) -> Iterator[Finding]:
    # A venv made from a venv sees the packages of the first one's base, so there the advice is another.
    shared = quote([python.executable, "-m", "venv", "--system-site-packages", "venv"])
    fix = f"make a venv that shares its torch, and give that to --python:\n{shared}"
    if python.externally_managed:
        yield Finding(
            cause="python-externally-managed",
            summary=f"{python.executable} is externally managed",
            evidence="the system or the tool that installed it forbids adding packages to it",
            fix=fix,
        )
    elif not python.writable:
        yield Finding(
            cause="python-read-only",
            summary=f"{python.site} is read-only",
            fix="run this as the user who owns that folder" if python.kind == "venv" or python.is_embedded else fix,
        )


def libraries_in(folders: Iterable[Path]) -> set[str]:
    """Return the CUDA libraries whose headers these sources include."""
    found: set[str] = set()
    for tree in map(Tree, folders):
        native = (
            path for path in tree.own_files() if path.endswith((".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"))
        )
        for source in filter(None, map(tree.read, native)):
            found.update(_INCLUDE.findall(source.text))
    return found


def named_libraries(text: str) -> list[str]:
    """Parse PROVISION_LIBRARIES, which names libraries for sources that provision does not see."""
    names = re.findall(r"[^\s,;\"']+", text.lower())
    if unknown := [name for name in names if not name.startswith(tuple(_LIBRARIES))]:
        raise BadInput(f"PROVISION_LIBRARIES names {unknown[0]!r}", evidence=f"it takes {', '.join(_LIBRARIES)}")
    return names


def absent_headers(packages: Collection[str], folders: Sequence[str]) -> list[str]:
    """Name the headers of these -dev packages that none of the folders has."""
    headers = (header for header, package in _LIBRARIES.values() if package in packages)
    return [header for header in headers if not any(Path(folder, header).is_file() for folder in folders)]


def dev_packages(site: Path, python: tuple[int, ...], libraries: Collection[str], *, windows: bool) -> list[str]:
    """List the conda packages with the headers that torch in `site` lacks, for its own and these `libraries`."""
    used = [name.lower() for name in (*_ALWAYS, *libraries)]
    packages = [
        package
        for library, (header, package) in _LIBRARIES.items()
        if any(name.startswith(library) for name in used)
        # Activation links the wheels' headers, and on Windows a link takes an administrator.
        if windows or not any(site.glob(f"nvidia/*/include/{header}"))
    ]
    # Python.h included crypt.h until 3.9, and conda's sysroot does not have it.
    return [*packages, "libxcrypt"] if python < (3, 9) and not windows else packages
