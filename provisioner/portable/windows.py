"""The variables of a Windows stack."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from typing import Mapping

from . import batch, cmd, editors
from .changes import WARNING, Changes, difference, undo
from .common import base_changes, jit_cache, layout, toolkit_variables, without_host_compiler
from .plan import Problem, Target, numbers
from .vcvars import LISTS, PROMPT_VARIABLE, Compiler, compiler_for

_SET_ASIDE = "_PROVISION_SET_ASIDE"
_CCCL = (r"include\cccl", r"include\targets\x64", r"include\targets\x64\cccl")
_MSVC_FOLDER = re.compile(r"\\vc\\tools\\msvc\\|\\windows kits\\(10|netfxsdk\\[^\\]+)\\(bin|include|lib)(\\|$)")
_UNTIL_UPDATED = """\
    if all(os.path.exists(path) and os.stat(path).st_mtime_ns == time for path, time in {stamps}.items()):
        values, paths, flags = {whole}
    else:
        values["PROVISION_PROBLEM"] = "Visual Studio has changed; activate once, as with: pixi run python -V"
"""


def activate(
    target: Target, base: dict[str, str], entered: dict[str, str], lasting: Mapping[str, str]
) -> tuple[Changes, dict[str, str]]:
    """Write the editors' hook. Return the changes, and the variables to apply them to."""
    changes, compiler = changes_and_compiler(target, entered)
    include_entering(changes, base, entered)
    _write_hook(target, lasting, compiler)
    return changes, base


def tell_shell(shell: str, variables: Mapping[str, str]) -> None:
    if shell == "bat":
        try:
            sys.exit(batch.hand_over(variables, os.environ["TEMP"]))
        except OSError as error:
            sys.exit(f"provision: cannot activate, since TEMP cannot be written: {error}")
    sys.stdout.buffer.write(batch.ps1(variables).encode())


def changes_for(target: Target, environ: Mapping[str, str]) -> Changes:
    return changes_and_compiler(target, environ)[0]


def changes_and_compiler(target: Target, environ: Mapping[str, str]) -> tuple[Changes, Compiler | None]:
    changes, compiler = _without_compiler(target, environ), None
    essential = list(changes.paths.get("PATH", []))
    try:
        compiler = compiler_for(target, environ)
    except Problem as problem:
        changes.problems.append(problem)
    else:
        _leave_other_toolset(changes, environ, compiler)
        _add_compiler(changes, target, compiler)
        essential = compiler.essential + essential
    _override_inherited(changes, environ)
    _fit_path(changes, target, environ, essential)
    return changes, compiler


def path_folders(prefix: str) -> list[str]:
    """List an environment's folders for PATH, in the order of conda and pixi."""
    parts = (r"Library\mingw-w64\bin", r"Library\usr\bin", r"Library\bin", "Scripts", "bin")
    return [prefix, *(os.path.join(prefix, part) for part in parts)]


def enter(prefix: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Activate as conda or pixi would: set the environment's PATH, and run its packages' scripts."""
    entered, folders = {**environ, "CONDA_PREFIX": prefix}, path_folders(prefix)
    hooks = os.path.join(prefix, "etc", "conda", "activate.d")
    # Left out: our own hook, and conda-forge's for Visual Studio, which settles for any toolset.
    scripts = [
        os.path.join(hooks, name)
        for name in sorted(os.listdir(hooks) if os.path.isdir(hooks) else ())
        if name.endswith(".bat") and not re.match(r"vs20[0-9]{2}_|~*provision\.", name)
    ]
    if scripts:
        effect = cmd.effect_of(scripts, "", entered)
        entered.update(effect.values)
        folders = effect.path + folders
    entered["PATH"] = ";".join(filter(None, [*folders, environ.get("PATH")]))
    return entered


def include_entering(changes: Changes, before: Mapping[str, str], entered: Mapping[str, str]) -> None:
    """Make what `enter` did part of the changes, so that undoing them gives back a PATH that cmd.exe can hold."""
    for name, value in difference(before, entered).items():
        if name != "PATH":
            changes.values.setdefault(name, value)
        elif name not in changes.values:
            added = value[: len(value) - len(before.get(name, ""))]
            changes.paths.setdefault(name, []).extend(cmd.split(added))


def leave(environ: Mapping[str, str]) -> dict[str, str]:
    """Undo an activation, and give a developer prompt its folders back even if conda has changed PATH since."""
    result = undo({name.upper(): value for name, value in environ.items()})
    present = cmd.split(result.get("PATH", ""))
    absent = [folder for folder in cmd.split(environ.get(_SET_ASIDE, "")) if folder not in present]
    if absent:
        result["PATH"] = ";".join(absent + present)
    return result


def _write_hook(target: Target, environ: Mapping[str, str], compiler: Compiler | None) -> None:
    """Write the editors' hook, which sets the compiler's variables only until Visual Studio is updated."""
    folders, more = path_folders(target.prefix), ""
    if compiler:
        whole = _without_compiler(target, environ)
        _add_compiler(whole, target, compiler)
        more = _UNTIL_UPDATED.format(stamps=ascii(compiler.stamps), whole=editors.as_literal(target, whole, folders))
    editors.write_hook(target, _without_compiler(target, environ), folders, more)


def _without_compiler(target: Target, environ: Mapping[str, str]) -> Changes:
    prefix, library = target.prefix, os.path.join(target.prefix, "Library")
    changes = base_changes(target, environ)
    # With this set and no vcvars, setuptools would not look for a compiler itself.
    changes.values["DISTUTILS_USE_SDK"] = ""
    # torch writes build.ninja in Python's default encoding, and ninja reads it as UTF-8.
    changes.values["PYTHONUTF8"] = "1"
    # torch's check runs cl with no file, which is an error once CL holds flags.
    changes.values["TORCH_DONT_CHECK_COMPILER_ABI"] = "1"
    changes.prepend("INCLUDE", rf"{library}\include", *_existing(library, r"include\eigen3", r"include\openblas"))
    changes.prepend("LIB", rf"{library}\lib", rf"{prefix}\libs")
    changes.prepend("CMAKE_PREFIX_PATH", library)
    try:
        root, version = _toolkit(target, environ)
    except Problem as problem:
        # A root with no nvcc in it makes a build stop, where an inherited one would let it go on with the wrong CUDA.
        root, version = os.path.join(target.state, f"no-cuda-{target.plan.cuda}-toolkit"), ""
        changes.problems.append(problem)
    cudnn = prefix if os.path.exists(rf"{prefix}\include\cudnn.h") else library
    changes.values.update(toolkit_variables(root, rf"{root}\bin\nvcc.exe", cudnn))
    changes.values["TORCH_EXTENSIONS_DIR"] = jit_cache(target, environ, root, version)
    # torch looks in include and lib\x64 alone. Thrust, CUB and, on some channels, cudart.lib are elsewhere.
    changes.prepend("INCLUDE", *_existing(root, "include", *_CCCL))
    changes.prepend("LIB", *_existing(root, r"lib\x64", "lib"))
    changes.prepend("PATH", *(path for path in _existing(root, "bin", r"bin\x64") if path not in path_folders(prefix)))
    if numbers(target.plan.torch) < (2, 5) and (nvtx := _nvtx_root(target, root)):
        changes.values["NVTOOLSEXT_PATH"] = nvtx
    changes.append_flags("NVCC_APPEND_FLAGS", *target.plan.nvcc_flags)
    changes.append_flags("CL", *target.plan.cl_flags)
    return changes


def _toolkit(target: Target, environ: Mapping[str, str]) -> tuple[str, str]:
    """Return the toolkit's root, and its version where the lock does not settle that."""
    if target.plan.toolkit == "system":
        # Only a project that uses the machine's toolkit has this module.
        from .toolkits import system_toolkit

        toolkit = system_toolkit(target, environ)
        return toolkit.root, toolkit.version
    # NVIDIA's packages up to CUDA 12.4 go into the prefix itself.
    for root in (os.path.join(target.prefix, "Library"), target.prefix):
        if os.path.exists(rf"{root}\bin\nvcc.exe") and layout(root)[0]:
            return root, ""
    raise Problem("nvcc or its headers are missing from the environment; run: provision install --repair")


def _nvtx_root(target: Target, toolkit: str) -> str:
    """Return a folder with the NVTX library where the CMake files of torch up to 2.4 look for it, or ""."""
    name, own = "nvToolsExt64_1.lib", os.path.join(target.state, "nvtx")
    roots = (toolkit, os.path.join(target.prefix, "Library"), target.prefix, os.path.join(target.site, "torch"), own)
    for root in roots:
        if os.path.exists(os.path.join(root, "lib", "x64", name)):
            return root
    for library in filter(os.path.exists, (os.path.join(root, "lib", name) for root in roots)):
        import shutil

        copy = os.path.join(own, "lib", "x64", name)
        with suppress(OSError):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            # CMake refuses an include folder that does not exist.
            os.makedirs(os.path.join(own, "include"), exist_ok=True)
            os.replace(shutil.copyfile(library, f"{copy}.{os.getpid()}"), copy)
            return own
    return ""


def _existing(root: str, *parts: str) -> list[str]:
    return list(filter(os.path.isdir, (os.path.join(root, part) for part in parts)))


def _add_compiler(changes: Changes, target: Target, compiler: Compiler) -> None:
    changes.values.update(compiler.values, DISTUTILS_USE_SDK="1", MSSDK="1", CC="cl", CXX="cl")
    # torch cannot decode cl's messages in every language. cl keeps to its own where English is not installed.
    changes.values["VSLANG"] = "1033"
    changes.values["TORCH_EXTENSIONS_DIR"] = jit_cache(
        target, {}, changes.values["TORCH_EXTENSIONS_DIR"], compiler.version
    )
    for name, folders in compiler.paths.items():
        changes.prepend(name, *folders)
    # Else nvcc runs vcvars again for every file, with no toolset named and a PATH that grows.
    changes.append_flags("NVCC_PREPEND_FLAGS", "--use-local-env")


def _leave_other_toolset(changes: Changes, environ: Mapping[str, str], compiler: Compiler) -> None:
    """Take out what a developer prompt put in, so that no header or library of its toolset is within reach."""
    changes.values.update({name: "" for name in environ if PROMPT_VARIABLE.fullmatch(name)})
    instance = environ.get("VSINSTALLDIR")
    for name in LISTS:
        folders = cmd.split(environ.get(name, ""))
        theirs = [
            folder
            for folder in folders
            if _MSVC_FOLDER.search(cmd.plain(folder)) or (instance and cmd.inside(folder, instance))
        ]
        if theirs:
            changes.values[name] = ";".join(folder for folder in folders if folder not in theirs)
            if name == "PATH":
                changes.values[_SET_ASIDE] = ";".join(theirs)
    for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        if without_host_compiler(environ.get(name, "")) != environ.get(name, "").strip():
            changes.values[name] = without_host_compiler(environ[name])
    changes.values.update({name: compiler.cl for name in ("CUDAHOSTCXX", "NVCC_CCBIN") if name in environ})
    # CMake's default, a Visual Studio project, picks its own toolset and wants NVIDIA's installer.
    if not any(name.startswith("CMAKE_GENERATOR") for name in environ):
        changes.values["CMAKE_GENERATOR"] = "Ninja"


def _override_inherited(changes: Changes, environ: Mapping[str, str]) -> None:
    """Give harmful variables our values, since pixi ignores a removal and cmd.exe has no empty variables."""
    root, cudnn = changes.values["CUDA_HOME"], changes.values["CUDNN_HOME"]
    include = rf"{root}\include"
    ours = {
        **dict.fromkeys(("CUDA_BIN_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT", "CUDA_TOOLKIT_ROOT_DIR"), root),
        **dict.fromkeys(("CUDNN_ROOT", "CUDNN_ROOT_DIR"), cudnn),
        "CUDA_INC_PATH": include,
        "CUDA_LIB_PATH": layout(root)[1] or root,
        "CUB_HOME": [include, *_existing(root, *_CCCL)][-1],
        "CUDNN_INCLUDE_DIR": rf"{cudnn}\include",
        "CUDNN_LIBRARY": rf"{cudnn}\lib",
        "NVCC_APPEND_FLAGS": "" if changes.flags.get("NVCC_APPEND_FLAGS") else "--use-local-env",
    }
    changes.values.update({name: ours[name] for name in ours if name in environ and changes.values.get(name) == ""})


def _fit_path(changes: Changes, target: Target, environ: Mapping[str, str], essential: list[str]) -> None:
    """Keep PATH short enough for cmd.exe, through which ninja and nvcc start their tools in any shell."""
    rest = cmd.split(changes.values.get("PATH", environ.get("PATH", "")))
    if cmd.length(changes.paths.get("PATH", []) + rest) > cmd.PATH_LIMIT:
        changes.paths["PATH"] = essential
        kept, lost = cmd.shorten(essential, rest, needed=[target.prefix, cmd.windows_folder(environ)])
        if kept != rest:
            changes.values["PATH"] = ";".join(kept)
        if lost:
            changes.values[WARNING] = (
                f"PATH would pass cmd.exe's limit of {cmd.LINE_LIMIT} characters, so {len(lost)} of its last folders"
                f" are left out, from {lost[0]} on"
            )
    if not changes.paths.get("PATH"):
        changes.paths.pop("PATH", None)
