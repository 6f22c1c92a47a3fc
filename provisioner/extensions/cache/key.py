"""Compute a build's key: the inputs that are known before it runs. Its record adds the rest."""

import os
import platform
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from provisioner import __version__, process
from provisioner.errors import BadInput
from provisioner.extensions.request import Options
from provisioner.extensions.session import Session
from provisioner.folders import user_cache
from provisioner.portable.common import NVCC_VARIABLES, SEARCH_PATHS
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.sources.extension import Archive, Extension, Git
from provisioner.state import digest, file_digest

# What compilers, linkers and CMake read. What Python code reads is recorded while it builds.
_FLAGS = (
    *("CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "LDSHARED", "LDCXXSHARED", "CL", "_CL_", "LINK", "_LINK_"),
    *("CUDAFLAGS", "CMAKE_ARGS", "CMAKE_BUILD_TYPE", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST", "FORCE_CUDA"),
    *("GCC_EXEC_PREFIX", "SOURCE_DATE_EPOCH", "DIST_EXTRA_CONFIG", *NVCC_VARIABLES),
)
_LISTS = (*SEARCH_PATHS, "COMPILER_PATH", "LD_RUN_PATH", "INCLUDE", "LIB", "CMAKE_PREFIX_PATH")
_OF_SPEED = re.compile(r"MAX_JOBS|NVCC_THREADS|EXT_PARALLEL|CMAKE_BUILD_PARALLEL_LEVEL|CCACHE_\w+")
_AMBIENT = re.compile(
    r"PATH|HOME|USER\w*|LOGNAME|(?:OLD)?PWD|SHELL|SHLVL|_|TE?MP|TMPDIR|TERM\w*|COLUMNS|LINES|\w*COLOR\w*|LANG\w*|DISPLAY"
    r"|(?:PYTHON|LC_|XDG_|SSH_|CONDA_|PIXI_|PIP_|UV_|_?PROVISION_)\w*|VIRTUAL_ENV|LD_LIBRARY_PATH|CUDA_VISIBLE_DEVICES"
)
_END_OF_FOLDER = r"""(?![^/\\\s:;,"'])"""
VISUAL_STUDIO = re.compile(r"(?i)\\vc\\|\\windows kits\\")
_STACK_PACKAGE = re.compile(
    r"(?:pytorch|libtorch|cuda-(?:nvcc|cccl|cudart)[\w-]*|gxx_impl_[\w-]+|sysroot_[\w-]+|cudnn)-[0-9]"
)


@dataclass(frozen=True, kw_only=True)
class Locations:
    """The paths that differ between two checkouts or machines that should share their builds."""

    stack: Sequence[str]
    checkout: str

    def removed(self, value: str) -> str:
        for folder in sorted(filter(None, self.stack), key=len, reverse=True):
            value = re.sub(re.escape(folder) + _END_OF_FOLDER, "{stack}", value)
        # Activation names its folders of links by a hash of the environment's path.
        value = re.sub(r"\{stack\}[^\s:;]*", lambda path: re.sub("[0-9a-f]{8,}", "", path[0]), value)
        return re.sub(re.escape(self.checkout) + _END_OF_FOLDER, "{checkout}", value)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the user asked for."""

    source: str
    """A commit or an archive's hash. Empty for a folder."""
    settings: Sequence[str]
    variables: Mapping[str, str]
    port: str
    """A digest of the rules, where they are used."""
    patches: Sequence[str]


def store_key(stack: Mapping[str, object], recipe: Recipe, variables: Mapping[str, str], where: Locations) -> str:
    own = {name: where.removed(value) for name, value in recipe.variables.items()}
    asked = {**asdict(recipe), "variables": own, "settings": list(map(where.removed, recipe.settings))}
    return digest([__version__, stack, asked, variables_digest([*_FLAGS, *_LISTS], variables, where)])


def is_ambient(name: str) -> bool:
    """Return whether a variable describes the session. It is an input only where a build script names it."""
    return bool(_AMBIENT.fullmatch(name))


def variables_digest(names: Collection[str], variables: Mapping[str, str], where: Locations) -> str:
    """Digest the values of these variables. "*" stands for all but the ambient ones."""
    wanted = {name.upper() if WINDOWS else name for name in names}
    values = {
        name: _normal(name, value, where)
        for name, value in variables.items()
        if (name in wanted or ("*" in wanted and not is_ambient(name))) and not _OF_SPEED.fullmatch(name)
    }
    return digest({name: value for name, value in values.items() if value or name not in (*_FLAGS, *_LISTS)})


def inherited_digest(names: Collection[str], environ: Mapping[str, str]) -> str:
    """Digest the user's own variables, before activation."""
    chosen = [*_FLAGS, *_LISTS, *names, "PROVISION_ARCHS", "PROVISION_TOOLKIT", "PYTHONPATH"]
    return variables_digest(chosen, environ, Locations(stack=(), checkout="\0"))


def _normal(name: str, value: str, where: Locations) -> str:
    if name in _LISTS:
        folders = (where.removed(folder) for folder in value.split(os.pathsep) if not VISUAL_STUDIO.search(folder))
        return os.pathsep.join(dict.fromkeys(folder for folder in folders if folder))
    if name in _FLAGS:
        # Activating in a shell that is already activated says the same flags twice.
        return re.sub(r"(?<= )(-.+? )\1+", r"\1", f" {' '.join(where.removed(value).split())} ").strip()
    return where.removed(value)


def recipe_of(extension: Extension, options: Options) -> Recipe:
    source = extension.source
    pinned = f"{source.revision}/{source.subdirectory}" if isinstance(source, Git) else ""
    try:
        patches = [file_digest(options.root / patch) for patch in extension.patches]
    except OSError as error:
        raise BadInput(f"the patch {error.filename} cannot be read", evidence=str(error.strerror)) from None
    return Recipe(
        source=source.sha256 if isinstance(source, Archive) else pinned,
        settings=list(extension.settings),
        variables=dict(extension.variables),
        port=_port_rules(options),
        patches=patches,
    )


def _port_rules(options: Options) -> str:
    if not options.port:
        return ""
    from provisioner.port.copy import rules_digest

    return rules_digest()


def locations(session: Session, checkout: Path) -> Locations:
    environment, python = session.environment, session.python
    folders = (environment.prefix, environment.toolchain, python.prefix, python.site, user_cache())
    toolkit = environment.variables.get("CUDA_HOME", "")
    return Locations(stack=[toolkit, *(str(folder) for folder in folders if folder)], checkout=str(checkout))


def stack_facts(session: Session) -> dict[str, object]:
    environment, python = session.environment, session.python
    variables, torch = environment.variables, python.torch
    return {
        "platform": host_platform(),
        "python": [python.version[:2], python.extension_suffix],
        "torch": torch and [_text(torch.folder / "version.py"), torch.origin, torch.cxx11_abi],
        "packages": stack_packages(environment.toolchain) + stack_packages(Path(python.prefix), "pytorch-"),
        "compilers": [_version(program, variables) for program in compilers(session)],
        "msvc": [variables.get(name, "") for name in ("VCTOOLSVERSION", "WINDOWSSDKVERSION")],
        # conda's compiler brings its own C library to build against.
        "libc": None if stack_packages(environment.toolchain, "sysroot_") else platform.libc_ver(),
    }


def stack_packages(prefix: Path | None, start: str = "") -> list[str]:
    """List the environment's compilers, CUDA and torch, with their versions and builds."""
    records = prefix.glob(f"conda-meta/{start}*.json") if prefix else ()
    return sorted(record.stem for record in records if _STACK_PACKAGE.match(record.name))


def compilers(session: Session) -> list[Path]:
    variables = session.environment.variables
    nvcc = os.path.join(variables["CUDA_HOME"], "bin", "nvcc") if variables.get("CUDA_HOME") else "nvcc"
    names = ("nvcc", "cl") if WINDOWS else (nvcc, variables.get("CC", "gcc"), variables.get("CXX", "g++"))
    return [program for name in names if (program := session.log.which(name))]


def _version(program: Path, variables: Mapping[str, str]) -> list[str]:
    """Return the numbers in a compiler's version text. cl prints it for any option, in the user's language."""
    return re.findall(r"[0-9]+(?:\.[0-9]+)+", process.run([program, "--version"], env=variables, timeout=60).output)


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
