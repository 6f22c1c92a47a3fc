"""The headers and libraries that builds need, looked for where a build looks."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from provisioner.machine.compilers import HostCompiler
from provisioner.machine.cuda import CUDNN_VARIABLES, Cuda, find_cudnn
from provisioner.machine.programs import split_words, text_of
from provisioner.machine.python import Python
from provisioner.portable.plan import WINDOWS
from provisioner.rules.versions import Version

CUDART = "cudart.lib" if WINDOWS else "libcudart.so"
_HEADERS = (
    *("cuda_runtime_api.h", "cuda_runtime.h", "cusparse.h", "cublas_v2.h", "cusolverDn.h", "thrust/complex.h"),
    *("Python.h", "crypt.h", "cstddef", "corecrt.h", "cub/version.cuh", "thrust/version.h"),
)
_VERSIONS = {
    "cuda_runtime_api.h": ("cuda_runtime_api.h", ["CUDART_VERSION"]),
    "cudnn.h": ("cudnn*.h", ["CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"]),
    "cub/version.cuh": ("cub/version.cuh", ["CUB_VERSION"]),
    "thrust/version.h": ("thrust/version.h", ["THRUST_VERSION"]),
}


@dataclass(frozen=True, kw_only=True)
class Located:
    folder: str = ""
    """Empty where the file is nowhere."""
    searched: bool = False
    """Whether every build looks in that folder."""
    by_flags: bool = False
    """Whether setuptools builds alone do, through CFLAGS and the like."""
    numbers: Version = ()
    """The values of its version macros."""


def locate_files(python: Python, cuda: Cuda, compiler: HostCompiler) -> dict[str, Located]:
    environ = python.environ
    toolkits = [nvcc.toolkit for nvcc in (cuda.used, cuda.at_root) if nvcc and nvcc.toolkit]
    own = os.path.join(python.prefix, "Library") if WINDOWS else python.prefix
    near = [os.path.join(own, "include"), *map(str, python.wheel_includes)]
    # setuptools adds the include folder of a conda environment or a venv.
    flagged = [
        *_folders_in_flags(environ, ("-isystem", "-I"), "CFLAGS", "CPPFLAGS", "CXXFLAGS"),
        f"{python.prefix}/include",
    ]
    inside = [
        f"{toolkit.include}{sub}" for toolkit in toolkits for sub in ("", "/cccl", "/targets/x64") if toolkit.include
    ]
    inside += [f"{toolkit.include}/targets/x64/cccl" for toolkit in toolkits if toolkit.include]
    includes = _include_folders(python, cuda, compiler)
    found = {name: _locate(name, includes, flagged, [*inside, *near]) for name in _HEADERS}
    cudnn = find_cudnn(python, cuda.root.path)
    found["cudnn.h"] = _locate("cudnn.h", includes, flagged, [str(cudnn.include)] if cudnn else [])

    libraries, flagged = _library_folders(python, cuda, compiler), _folders_in_flags(environ, ("-L",), "LDFLAGS")
    flagged += [f"{python.prefix}/lib"] if python.kind == "conda" and not WINDOWS else []
    inside = [f"{toolkit.lib}{sub}" for toolkit in toolkits for sub in ("", "/stubs") if toolkit.lib]
    names = (CUDART, python.library_name if WINDOWS else "libcuda.so")
    near = [os.path.join(python.base_prefix, "libs")]
    return found | {name: _locate(name, libraries, flagged, [*inside, *near]) for name in names}


def newest_glibcxx(library: str) -> Version:
    """Return the last GLIBCXX_3.4.N symbol version that a libstdc++ defines."""
    numbers = re.findall(r"GLIBCXX_3\.4\.([0-9]{1,3})\0", text_of(library))
    return (3, 4, max(map(int, numbers))) if numbers else ()


def _include_folders(python: Python, cuda: Cuda, compiler: HostCompiler) -> list[str]:
    environ, torch = python.environ, python.torch
    answered = torch.builder.include_paths if torch else None
    folders = [*(answered or ()), python.include]
    # conda-forge patches torch to look elsewhere than below CUDA_HOME.
    if not (answered and torch and torch.origin == "conda-forge"):
        folders += [os.path.join(home, "include") for home in (cuda.root.path, _cudnn_home(environ)) if home]
        folders += _folders_in_variables(environ, "CUDA_INC_PATH") if torch and torch.version >= (2, 4) else []
    if WINDOWS:
        return folders + _folders_in_variables(environ, "INCLUDE")
    usual = [*_folders_in_variables(environ, "CPATH", "CPLUS_INCLUDE_PATH"), "/usr/local/include", "/usr/include"]
    return [*folders, *(compiler.includes or usual)]


def _library_folders(python: Python, cuda: Cuda, compiler: HostCompiler) -> list[str]:
    environ, torch, root = python.environ, python.torch, cuda.root.path
    folders = [str(torch.folder / "lib")] if torch else []
    if WINDOWS:
        folders += [os.path.join(root, "lib", "x64")] if root else []
        folders += [os.path.join(python.prefix, "Library", "lib")] if torch and torch.origin == "conda-forge" else []
        # Before 2.3, a JIT build looks for Python's library beside python.exe, which in a venv is the wrong place.
        home = str(python.executable.parent) if python.torch_older_than((2, 3)) else python.base_prefix
        return [*folders, os.path.join(home, "libs"), *_folders_in_variables(environ, "LIB")]
    if root:
        only_lib64 = os.path.exists(f"{root}/lib64") or python.torch_older_than((2, 1))
        folders.append(f"{root}/lib64" if only_lib64 else f"{root}/lib")
    usual = [
        *_folders_in_variables(environ, "LIBRARY_PATH"),
        f"/usr/lib/{os.uname().machine}-linux-gnu",
        "/usr/lib64",
        "/usr/lib",
    ]
    # The system's linker adds folders that gcc does not list; conda's keeps to its sysroot.
    linker = (
        [] if any("/sysroot/" in folder for folder in compiler.libraries) else ["/usr/local/lib64", "/usr/local/lib"]
    )
    return [*folders, *(compiler.libraries or usual), *linker]


def _cudnn_home(environ: Mapping[str, str]) -> str:
    return next(filter(None, map(environ.get, CUDNN_VARIABLES)), "")


def _folders_in_variables(environ: Mapping[str, str], *names: str) -> list[str]:
    return [entry.strip('"') for name in names for entry in environ.get(name, "").split(os.pathsep) if entry]


def _folders_in_flags(environ: Mapping[str, str], options: Sequence[str], *names: str) -> list[str]:
    flags = split_words(" ".join(environ.get(name, "") for name in names))
    return [
        flag.removeprefix(option) or following
        for flag, following in zip(flags, [*flags[1:], ""], strict=False)
        for option in options
        if flag.startswith(option)
    ]


def _locate(name: str, searched: Sequence[str], flagged: Sequence[str], others: Iterable[str]) -> Located:
    for folder in filter(None, (*searched, *flagged, *others)):
        if os.path.isfile(os.path.join(folder, name)):
            return Located(
                folder=os.path.realpath(folder) if ".." in folder else os.path.normpath(folder),
                searched=folder in searched,
                by_flags=folder in flagged,
                numbers=_read_macros(folder, *_VERSIONS[name]) if name in _VERSIONS else (),
            )
    return Located()


def _read_macros(folder: str, pattern: str, names: Sequence[str]) -> Version:
    for path in sorted(Path(folder).glob(pattern), key=lambda header: "version" not in header.name):
        text = text_of(path)
        values = [re.search(rf"#define +{name} +([0-9]{{1,9}})\b", text) for name in names]
        if values[0]:
            return tuple(int(match[1]) for match in values if match)
    return ()
