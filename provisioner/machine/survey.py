"""Collect everything that `doctor` judges. The other probes run while torch is being imported."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from provisioner.machine import compilers
from provisioner.machine.compilers import HostCompiler
from provisioner.machine.cuda import CUDNN_VARIABLES, Cuda, Root, choose_root, probe_cuda, root_at
from provisioner.machine.extensions import InstalledExtension, find_extensions
from provisioner.machine.gpus import Driver, probe_driver
from provisioner.machine.headers import Located, locate_files, newest_glibcxx
from provisioner.machine.installation import Installation
from provisioner.machine.programs import Program, locate, probe_program, text_of
from provisioner.machine.python import TIMEOUT, InstalledPackage, Python, installed_packages, probe_python
from provisioner.portable import visual_studio
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.process import without_clone
from provisioner.rules.jobs import Room
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import Version


@dataclass(frozen=True, kw_only=True)
class JitLock:
    path: Path
    seconds: float
    """Its age."""
    held: bool
    """Whether a process on this machine is building there."""


def build_root(python: Python) -> Path:
    environ = python.environ
    named = environ.get("TORCH_EXTENSIONS_DIR") or (python.torch.builder.build_root if python.torch else "")
    if named:
        return Path(named)
    if WINDOWS:
        return Path(environ.get("LOCALAPPDATA", ""), "torch_extensions", "torch_extensions", "Cache")
    home = environ.get("HOME") or os.path.expanduser("~")
    return Path(environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache"), "torch_extensions")


def find_locks(root: Path) -> list[JitLock]:
    """Find torch's JIT locks. The default cache is one level deeper than TORCH_EXTENSIONS_DIR."""
    ages = {}
    for pattern in ("*/lock", "py*/*/lock"):
        with suppress(OSError):
            ages.update({path: time.time() - path.stat().st_mtime for path in root.glob(pattern) if path.is_file()})
    busy = _paths_in_use() if ages else set()
    return [
        JitLock(path=path, seconds=age, held=bool({os.path.realpath(path), os.path.realpath(path.parent)} & busy))
        for path, age in sorted(ages.items())
    ]


def _paths_in_use() -> set[str]:
    """Return the paths that processes use. torch keeps its lock open, and ninja works in the lock's folder."""
    import psutil

    paths: set[str] = set()
    for running in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if running.name().startswith("ninja"):
                paths.add(os.path.realpath(running.cwd()))
            # Windows is slow to list a process's files, and can block on it.
            elif not WINDOWS:
                paths.update(file.path for file in running.open_files())
    return paths


@dataclass(frozen=True, kw_only=True)
class BuildTools:
    cuda: Cuda = field(default_factory=Cuda)
    cxx: HostCompiler = field(default_factory=lambda: HostCompiler(name="c++"))
    """What compiles .cpp files and links."""
    host: HostCompiler = field(default_factory=lambda: HostCompiler(name="gcc"))
    """What nvcc hands its host code to."""
    gccs: tuple[int, ...] = ()
    """The other releases at hand, as gcc-N."""
    ninja: Program = field(default_factory=lambda: Program(name="ninja"))
    idle_ninja: str = ""
    """The environment's own ninja, where PATH leads to none."""
    studios: tuple[visual_studio.Instance, ...] = ()
    sdks: tuple[visual_studio.Sdk, ...] = ()

    def stack_with(self, python: Python) -> Stack:
        """Return the parts of a stack that these tools, a Python and its torch fix."""
        return replace(
            python.stack,
            cuda=self.cuda.used.version if self.cuda.used else (),
            nvcc_limits=self.cuda.limits,
            gcc=self.host.version if self.host.kind == "gcc" else (),
            msvc=self.host.version if self.host.kind == "msvc" else (),
            glibc=self.host.glibc,
        )


@dataclass(frozen=True, kw_only=True)
class Machine:
    platform: str
    python: Python
    driver: Driver = field(default_factory=Driver)
    tools: BuildTools = field(default_factory=BuildTools)
    files: Mapping[str, Located] = field(default_factory=dict)
    packages: Mapping[str, InstalledPackage] = field(default_factory=dict)
    extensions: Sequence[InstalledExtension] = ()
    cudnn_variables: Mapping[str, str] = field(default_factory=dict)
    """For each variable that should name cuDNN's folder: "folder", "file" or "nothing"."""
    torch_includes: frozenset[str] = frozenset()
    """The CUDA headers that torch's own headers include."""
    ninja_command: str = ""
    """The line of torch that starts ninja."""
    needs_crypt_h: bool = False
    cub_home: str = ""
    """The CUB that CUB_HOME names, if there is one."""
    glibcxx: tuple[Version, Version] = ((), ())
    """The newest symbol version that the compiler links to, and that Python loads, where those are two files."""
    build_root: str = ""
    locks: tuple[JitLock, ...] = ()
    folder: str = ""
    """The current one."""
    room: Room | None = None

    @property
    def windows(self) -> bool:
        return self.platform.startswith("win")

    @property
    def environ(self) -> Mapping[str, str]:
        return self.python.environ

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.driver.gpus or (self.python.torch.gpus if self.python.torch else ())

    def file(self, name: str) -> Located:
        return self.files.get(name, Located())


def survey(executable: Path, environ: Mapping[str, str], *, timeout: float = TIMEOUT) -> Machine:
    early: list[Future[tuple[BuildTools, dict[str, InstalledPackage]]]] = []
    extensions: list[Future[list[InstalledExtension]]] = []
    with ThreadPoolExecutor(4) as pool:

        def start(python: Python) -> None:
            extensions.append(pool.submit(find_extensions, python, Installation.of(python)))
            early.append(
                pool.submit(lambda: (probe_tools(python, choose_root(python.environ)), installed_packages(python)))
            )

        driver, room = pool.submit(probe_driver), pool.submit(_measure_room)
        python = probe_python(executable, without_clone(environ), timeout=timeout, on_start=start)
        if not early:
            start(python)
        tools, packages = early[0].result()
    root, torch = _confirm_root(python, tools.cuda.root), python.torch
    if root != tools.cuda.root or (python.torch_older_than((2, 1)) and python.environ.get("PYTORCH_NVCC")):
        tools = probe_tools(python, root)

    builder = text_of(torch.folder / "utils" / "cpp_extension.py") if torch else ""
    command = re.search(r"^\s*(command *= *\[ *['\"]ninja['\"].*)", builder, re.M)
    libraries = (tools.cxx.libstdcxx, torch.libstdcxx if torch else "")
    differ = all(libraries) and libraries[0] != libraries[1]
    cub_home, cache = python.environ.get("CUB_HOME", ""), build_root(python)
    return Machine(
        platform=host_platform(),
        python=python,
        driver=driver.result(),
        tools=tools,
        files=locate_files(python, tools.cuda, tools.cxx),
        packages=packages,
        extensions=extensions[0].result(),
        cudnn_variables={name: _path_kind(path) for name in CUDNN_VARIABLES if (path := python.environ.get(name))},
        torch_includes=_torch_includes(python),
        ninja_command=command[1].strip() if command else "",
        needs_crypt_h=not WINDOWS and "<crypt.h>" in text_of(Path(python.include, "Python.h")),
        cub_home=cub_home if cub_home and os.path.isfile(os.path.join(cub_home, "cub", "cub.cuh")) else "",
        glibcxx=(newest_glibcxx(libraries[0]), newest_glibcxx(libraries[1])) if differ else ((), ()),
        build_root=str(cache),
        locks=tuple(find_locks(cache)),
        folder=os.getcwd() if WINDOWS else "",
        room=room.result(),
    )


def _measure_room() -> Room:
    # psutil loads here, while torch does.
    from provisioner.machine.room import measure_room

    return measure_room()


def probe_tools(python: Python, root: Root) -> BuildTools:
    environ = python.environ
    with ThreadPoolExecutor(2) as pool:
        ninja = pool.submit(probe_program, "ninja", environ)
        cxx = pool.submit(compilers.probe_cl if WINDOWS else compilers.probe_cxx, environ)
        cuda = probe_cuda(root, python.prefix, environ, overridable=not python.torch_older_than((2, 1)))
        host = cxx.result() if WINDOWS else compilers.probe_host(cuda.used, environ)
    tools = BuildTools(cuda=cuda, cxx=cxx.result(), host=host, ninja=ninja.result())
    if python.prefix and not tools.ninja.path:
        own = os.pathsep.join(os.path.join(python.prefix, folder) for folder in ("bin", "Scripts", "Library/bin"))
        tools = replace(tools, idle_ninja=locate("ninja", {"PATH": own}))
    if WINDOWS:
        studios, sdks = visual_studio.find_instances(environ), visual_studio.find_sdks(environ)
        return replace(tools, studios=tuple(studios), sdks=tuple(sdks))
    return replace(tools, gccs=compilers.numbered_gccs(environ))


def _confirm_root(python: Python, expected: Root) -> Root:
    """Return the toolkit's folder. torch's own answer outranks our copy of its search."""
    answer = python.torch.builder.cuda_home if python.torch else None
    if answer == "" and python.environ.get("CUDA_PATH") == "":
        return Root(source="CUDA_PATH")
    return root_at(answer, "torch") if answer and answer != expected.path else expected


def _torch_includes(python: Python) -> frozenset[str]:
    names = ("ATen/cuda/CUDAContext.h", "ATen/cuda/CUDAContextLight.h", "c10/util/complex.h")
    folder = python.torch.folder / "include" if python.torch else None
    text = "".join(text_of(folder / name) for name in names) if folder else ""
    return frozenset(re.findall(r"^#include <(.+?)>", text, re.M))


def _path_kind(path: str) -> str:
    return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else "nothing"
