"""The variables of a Linux stack."""

from __future__ import annotations

import os
import sys
from typing import Mapping

from . import editors, views
from .changes import Changes, undo
from .common import SEARCH_PATHS, base_changes, jit_cache, layout, switch, toolkit_variables, without_host_compiler
from .plan import Problem, Target
from .shells import WRITERS
from .wheels import add_wheels

leave = undo


def activate(
    target: Target, base: dict[str, str], entered: dict[str, str], lasting: Mapping[str, str]
) -> tuple[Changes, dict[str, str]]:
    """Write the editors' hook. Return the changes, and the variables to apply them to."""
    editors.write_hook(target, changes_for(target, lasting), path_folders(target.prefix))
    return changes_for(target, entered), entered


def tell_shell(shell: str, variables: Mapping[str, str]) -> None:
    sys.stdout.buffer.write(os.fsencode(WRITERS[shell](variables)))


def changes_for(target: Target, environ: Mapping[str, str]) -> Changes:
    prefix = target.prefix
    changes = base_changes(target, environ)
    # Again, since a shell's start-up file may have put another Python first.
    changes.prepend("PATH", *path_folders(prefix))
    changes.prepend("LIBRARY_PATH", f"{prefix}/lib")
    changes.prepend("CPATH", f"{prefix}/include", *filter(os.path.isdir, [f"{prefix}/include/eigen3"]))
    _drop_other_toolkits(changes, target, environ)
    try:
        cxx = _add_gcc(changes, target, environ)
        nvcc = _add_toolkit(changes, target, environ)
        _add_ccache(changes, target, environ, cxx, nvcc)
    except Problem as problem:
        # A root with no nvcc in it makes a build stop, where an inherited one would let it go on with the wrong CUDA.
        missing = os.path.join(target.state, f"no-cuda-{target.plan.cuda}-toolkit")
        changes.values.update(toolkit_variables(missing, f"{missing}/bin/nvcc", prefix))
        changes.problems.append(problem)
    return changes


def path_folders(prefix: str) -> list[str]:
    return [f"{prefix}/bin"]


def enter(prefix: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Activate as conda or pixi would: set the environment's PATH, and run its packages' scripts."""
    import subprocess

    entered = {**environ, "CONDA_PREFIX": prefix, "PATH": os.pathsep.join([f"{prefix}/bin", environ.get("PATH", "")])}
    script = """
        LC_COLLATE=C
        for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
            case $script in *~~provision.sh) ;; *) [ -f "$script" ] && . "$script" ;; esac
        done >/dev/null 2>&1
        env -0
    """
    try:
        output = subprocess.run(["bash", "-c", script], env=entered, stdout=subprocess.PIPE, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return entered
    for entry in filter(None, os.fsdecode(output).split("\0")):
        name, _, value = entry.partition("=")
        if name not in ("_", "LC_COLLATE", "OLDPWD", "PWD", "SHLVL") and name.isidentifier():
            entered[name] = value
    return entered


def _drop_other_toolkits(changes: Changes, target: Target, environ: Mapping[str, str]) -> None:
    """Remove other toolkits: gcc searches all of CPATH before ours, which torch names with -isystem."""
    prefix, signs = target.prefix, ["cuda_runtime.h", "thrust/version.h", "libcudart.so"]
    # With the machine's own toolchain, cuDNN may be a module of its own.
    signs += [] if target.compilers else ["cudnn.h", "libcudnn.so"]
    for name in SEARCH_PATHS:
        folders = environ.get(name, "").split(":")
        kept = [
            folder
            for folder in folders
            if folder.startswith(f"{prefix}/") or not any(os.path.exists(f"{folder}/{sign}") for sign in signs)
        ]
        if kept != folders:
            changes.values[name] = ":".join(kept)


def _add_gcc(changes: Changes, target: Target, environ: Mapping[str, str]) -> str:
    stem = f"{target.prefix}/bin/{os.uname().machine}-conda-linux-gnu"
    cc, cxx = target.compilers or (f"{stem}-cc", f"{stem}-c++")
    changes.values.update(CC=cc, CXX=cxx, CUDAHOSTCXX=cxx, NVCC_CCBIN=cxx)
    inherited = without_host_compiler(environ.get("NVCC_PREPEND_FLAGS", ""))
    changes.values["NVCC_PREPEND_FLAGS"] = f"{inherited} -ccbin={cxx}".strip()
    changes.values["NVCC_APPEND_FLAGS"] = without_host_compiler(environ.get("NVCC_APPEND_FLAGS", ""))
    changes.prepend("PATH", views.compiler_names(target, cc, cxx))
    return cxx


def _add_toolkit(changes: Changes, target: Target, environ: Mapping[str, str]) -> str:
    if target.plan.toolkit == "system":
        # Only a project that uses the machine's toolkit has these modules.
        from .system_views import installed_toolkit
        from .toolkits import system_toolkit

        toolkit = system_toolkit(target, environ)
        root, identity = installed_toolkit(target, toolkit), toolkit[:3]
        nvcc = f"{root}/bin/nvcc"
    else:
        root, identity = views.environment_toolkit(target), ("", "", "")
        nvcc = f"{target.prefix}/bin/nvcc"
    changes.values.update(toolkit_variables(root, nvcc, target.prefix))
    changes.values["TORCH_EXTENSIONS_DIR"] = jit_cache(target, environ, identity, *target.compilers)
    changes.prepend("PATH", f"{root}/bin")
    lib = layout(root)[1] or f"{root}/lib64"
    add_wheels(changes, target, f"{root}/include", lib)
    changes.prepend("LIBRARY_PATH", lib)
    # Last, since a toolkit has stubs of libraries that exist for real, too.
    changes.paths["LIBRARY_PATH"].append(f"{lib}/stubs")
    # The CMake files of torch up to 2.7 stop without it.
    if names := views.link_names(target):
        changes.prepend("LIBRARY_PATH", names)
        changes.prepend("CMAKE_LIBRARY_PATH", names)
    # Some builds of torch ignore CUDA_HOME/include, and none knows where CUDA 13 keeps Thrust and CUB.
    changes.prepend("CPATH", *filter(os.path.isdir, (f"{root}/include", f"{root}/include/cccl")))
    return nvcc


def _add_ccache(changes: Changes, target: Target, environ: Mapping[str, str], cxx: str, nvcc: str) -> None:
    ccache = f"{target.prefix}/bin/ccache"
    if switch(environ, "PROVISION_CCACHE", default=target.plan.ccache) and os.path.exists(ccache):
        launcher = views.nvcc_launcher(target, ccache)
        changes.values.update(
            CXX=views.cached_compiler(target, ccache, cxx),
            PYTORCH_NVCC=f"{launcher} {nvcc}",
            CMAKE_CXX_COMPILER_LAUNCHER=ccache,
            CMAKE_CUDA_COMPILER_LAUNCHER=launcher,
            # Without the preprocessor, ccache misses a new header that comes before the one that it knows.
            CCACHE_NODIRECT="1",
            # pip compiles in a new temporary folder each time, which -g would make part of the cache's key.
            CCACHE_NOHASHDIR="1",
            # Installing another environment hard-links the same headers, which changes their ctime.
            CCACHE_SLOPPINESS=",".join(filter(None, [environ.get("CCACHE_SLOPPINESS"), "include_file_ctime"])),
        )
