"""Find the CUDA toolkits that are installed on this machine."""

from __future__ import annotations

import os
import re
from typing import Iterator, Mapping, NamedTuple

from .common import layout as layout
from .plan import WINDOWS, Problem, Target, numbers, read_cache, write_cache

NVCC = "nvcc.exe" if WINDOWS else "nvcc"
_TIMEOUT = 10


class Toolkit(NamedTuple):
    root: str
    nvcc: str
    version: str
    """As nvcc reports it, such as 11.8.89."""
    include: str
    """The folder of cuda_runtime.h; empty where the headers are missing."""
    lib: str
    found_by: str = ""

    @property
    def scattered(self) -> bool:
        """Debian's layout: the headers and libraries lie among the system's own."""
        return "nvidia-cuda-toolkit" in self.nvcc.split(os.sep) or self.include == "/usr/include"

    def is_cuda(self, cuda: str) -> bool:
        return f"{self.version}.".startswith(f"{cuda}.")


def candidates(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the places that may hold a toolkit, and what points at each, the user's own settings first."""
    import glob

    names = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT"]
    for name in names + sorted(key for key in environ if key.upper().startswith("CUDA_PATH_V")):
        if environ.get(name):
            yield environ[name].strip('"'), name
    for folder in environ.get("PATH", "").split(os.pathsep):
        if folder and os.path.isfile(os.path.join(folder.strip('"'), NVCC)):
            yield os.path.join(folder.strip('"'), NVCC), "PATH"
    if WINDOWS:
        programs = glob.escape(environ.get("PROGRAMW6432") or environ.get("PROGRAMFILES") or r"C:\Program Files")
        patterns = [os.path.join(programs, "NVIDIA GPU Computing Toolkit", "CUDA", "v*")]
    else:
        patterns = ["/usr/local/cuda*", "/opt/cuda*", "/opt/nvidia/hpc_sdk/*/*/cuda/[0-9]*", "/usr/bin/nvcc"]
    for pattern in patterns:
        for path in sorted(glob.glob(pattern)):
            yield path, "its usual place"


def find_toolkits(environ: Mapping[str, str]) -> list[Toolkit]:
    """Return each toolkit whose nvcc answers, once, whether or not it has headers."""
    found: dict[str, Toolkit] = {}
    for path, found_by in candidates(environ):
        try:
            if os.path.realpath(_nvcc_at(path)) not in found:
                toolkit = inspect(path)._replace(found_by=found_by)
                found.setdefault(os.path.realpath(toolkit.nvcc), toolkit)
        except Problem:
            continue
    return list(found.values())


def inspect(path: str) -> Toolkit:
    """Return the toolkit at a root, a bin folder or an nvcc, which may be a link or a wrapper script."""
    nvcc = _nvcc_at(os.path.abspath(path))
    answer = re.search(r"release ([0-9]+\.[0-9]+)(?:, V([0-9]+(?:\.[0-9]+)+))?", _ask(nvcc, "--version"))
    if not answer:
        raise Problem(f"{nvcc} does not report a version")
    binary = os.path.realpath(nvcc)
    if not os.path.exists(os.path.join(os.path.dirname(binary), "nvcc.profile")):
        # Given an input that it cannot use, nvcc prints its settings and stops.
        here = re.search(r"^#\$ _HERE_=(.+?)\s*$", _ask(nvcc, "-v", "__where"), re.M)
        if here and os.path.isfile(os.path.join(here[1], NVCC)):
            binary = os.path.realpath(os.path.join(here[1], NVCC))
    root = os.path.dirname(os.path.dirname(binary))
    if os.path.basename(root) == "nvidia-cuda-toolkit":
        root = os.path.dirname(os.path.dirname(root))
    return Toolkit(root, binary, answer[2] or answer[1], *layout(root))


def check_toolkit(toolkit: Toolkit, cuda: str) -> Toolkit:
    """Refuse a toolkit that cannot serve as this CUDA version. An empty version accepts any."""
    if cuda and not toolkit.is_cuda(cuda):
        raise Problem(f"the toolkit at {toolkit.root} is CUDA {toolkit.version}, not {cuda}")
    if not toolkit.include:
        raise Problem(f"the toolkit at {toolkit.root} has nvcc but no headers (include/cuda_runtime.h is missing)")
    return toolkit


def choose_toolkit(toolkits: list[Toolkit], cuda: str) -> Toolkit | None:
    """Return the newest toolkit of that version that has headers; among equals, the first found."""
    whole = [toolkit for toolkit in toolkits if toolkit.include and (not cuda or toolkit.is_cuda(cuda))]
    return max(whole, key=lambda toolkit: (numbers(toolkit.version), not toolkit.scattered), default=None)


def system_toolkit(target: Target, environ: Mapping[str, str]) -> Toolkit:
    """Find this machine's toolkit for the plan. The answer is cached until it or the user's choice changes."""
    cuda, cache = target.plan.cuda, os.path.join(target.state, "toolkit.json")
    cached = read_cache(cache)
    if cached:
        toolkit = Toolkit(*cached[0])
        if cached[1:] == [cuda, target.toolkit_choice, _stamp(toolkit)]:
            return toolkit
    if target.toolkit_choice:
        toolkit = check_toolkit(inspect(target.toolkit_choice), cuda)
    else:
        outside = [found for found in find_toolkits(environ) if not found.nvcc.startswith(target.state)]
        chosen = choose_toolkit(outside, cuda)
        if not chosen:
            raise Problem(f"no CUDA {cuda} toolkit is installed; install it, or set PROVISION_TOOLKIT to its folder")
        toolkit = chosen
    write_cache(cache, [toolkit, cuda, target.toolkit_choice, _stamp(toolkit)])
    return toolkit


def _stamp(toolkit: Toolkit) -> list[int] | None:
    try:
        return [os.stat(path).st_mtime_ns for path in (toolkit.nvcc, os.path.join(toolkit.include, "cuda_runtime.h"))]
    except OSError:
        return None


def _nvcc_at(path: str) -> str:
    for nvcc in (os.path.join(path, "bin", NVCC), os.path.join(path, NVCC), path):
        if os.path.isfile(nvcc) and os.path.basename(nvcc).lower() == NVCC:
            return nvcc
    raise Problem(f"{path} has no nvcc (bin/{NVCC} is missing)" if os.path.exists(path) else f"{path} does not exist")


def _ask(*command: str) -> str:
    import subprocess

    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT,
        ).stdout
    except subprocess.TimeoutExpired:
        raise Problem(f"{command[0]} did not answer in {_TIMEOUT} s") from None
    except OSError as error:
        raise Problem(f"{command[0]} does not run: {error.strerror}") from None
