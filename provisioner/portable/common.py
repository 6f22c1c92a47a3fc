"""The variables that are the same on every system."""

from __future__ import annotations

import os
import re
from typing import Mapping

from .changes import Changes
from .plan import WINDOWS, Problem, Target, short_hash
from .torch_pin import PIN_TORCH, installed_torch, pin_torch

# Inherited, each of these can bring another toolkit's headers or libraries into a build.
_CLEARED = (
    *("CUDA_BIN_PATH", "CUDA_INC_PATH", "CUDA_LIB_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT", "CUDA_TOOLKIT_ROOT_DIR"),
    *("CUB_HOME", "CUDNN_INCLUDE_DIR", "CUDNN_LIBRARY", "CUDNN_ROOT", "CUDNN_ROOT_DIR"),
)
SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
# What nvcc reads, and neither ninja nor ccache knows of.
NVCC_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES"),
    *("CUDAFE_FLAGS", "NVVM_FLAGS", "PTXAS_FLAGS", "OCG_FLAGS", "NVLINK_FLAGS"),
)
_STACK_PACKAGE = re.compile(r"(pytorch|python|cuda-nvcc[\w-]*|gxx_impl_linux-\w+|cudnn)-[0-9]")
# flash-attn silently skips an architecture that it does not list. These GPUs run the code of one that it does.
_FLASH_ATTN = {"86": "80", "89": "80", "103": "100", "121": "120"}


def base_changes(target: Target, environ: Mapping[str, str]) -> Changes:
    changes = Changes()
    changes.values.update(dict.fromkeys(_CLEARED, ""), FORCE_CUDA="1", PROVISION_PREFIX=target.prefix)
    # torch 2.13 and newer would add a second ccache of their own, and one that our switch does not reach.
    changes.values["TORCH_NO_COMPILER_WRAPPER"] = "1"
    # CMake 4 refuses a project that asks for a CMake before 3.5.
    changes.values["CMAKE_POLICY_VERSION_MINIMUM"] = environ.get("CMAKE_POLICY_VERSION_MINIMUM") or "3.5"
    if switch(environ, PIN_TORCH, default=True):
        pin_torch(changes, target, environ)
    try:
        listed = parse_architectures(environ.get("PROVISION_ARCHS", "")) or target.plan.architectures
    except ValueError as error:
        listed = target.plan.architectures
        changes.problems.append(Problem(f"PROVISION_ARCHS is ignored: {error}", "activation-failed"))
    changes.values.update(architecture_variables(listed))
    return changes


def switch(environ: Mapping[str, str], name: str, *, default: bool) -> bool:
    text = environ.get(name, "").strip().lower()
    return text not in ("0", "no", "off", "false") if text else default


def parse_architectures(text: str) -> list[str]:
    """Read "8.6;9.0+PTX", "8.6 9.0" or "sm_86, sm_90" as torch's spelling of each."""
    result = []
    for item in re.findall(r"[^\s;,\"']+", text):
        match = re.fullmatch(r"(?:sm_?|compute_)?([0-9]{1,2})\.?([0-9]a?)(\+ptx)?", item.lower())
        if not match:
            raise ValueError(f"{item!r} is not a compute capability such as 8.6")
        result.append(f"{match[1]}.{match[2]}{'+PTX' if match[3] else ''}")
    return list(dict.fromkeys(result))


def architecture_variables(architectures: list[str]) -> dict[str, str]:
    plain = ";".join(entry.replace("+PTX", "").replace(".", "") for entry in architectures)
    flash_attn = [_FLASH_ATTN.get(number, number) for number in re.findall("[0-9]+", plain)]
    return {
        "TORCH_CUDA_ARCH_LIST": ";".join(architectures),
        "CUDAARCHS": plain,
        "TCNN_CUDA_ARCHITECTURES": plain.replace("a", ""),
        "FLASH_ATTN_CUDA_ARCHS": ";".join(dict.fromkeys(flash_attn)),
    }


def toolkit_variables(root: str, nvcc: str, cudnn_root: str) -> dict[str, str]:
    return {
        "CUDA_HOME": root,
        "CUDA_PATH": root,
        "CUDAToolkit_ROOT": root,
        "CUDACXX": nvcc,
        "PYTORCH_NVCC": nvcc,
        "CUDNN_HOME": cudnn_root,
        "CUDNN_PATH": cudnn_root,
    }


def layout(root: str) -> tuple[str, str]:
    """Return the folders of a toolkit's headers and link libraries. Either may be empty."""
    if WINDOWS:
        includes, libs, cudart = ["include"], [r"lib\x64", "lib"], "cudart.lib"
    else:
        machine = os.uname().machine
        targets = [f"targets/{machine}-linux", "targets/sbsa-linux"]
        includes = ["include", *(f"{name}/include" for name in targets)]
        libs = ["lib64", *(f"{name}/lib" for name in targets), f"lib/{machine}-linux-gnu", "lib"]
        cudart = "libcudart.so"
    return _holding(root, includes, "cuda_runtime.h"), _holding(root, libs, cudart)


def _holding(root: str, folders: list[str], name: str) -> str:
    return next((os.path.join(root, sub) for sub in folders if os.path.exists(os.path.join(root, sub, name))), "")


def jit_cache(target: Target, environ: Mapping[str, str], *machine_parts: object) -> str:
    """Return a folder for torch's JIT builds that changes with torch, Python, a compiler or its variables."""
    records = os.path.join(target.prefix, "conda-meta")
    packages = sorted(filter(_STACK_PACKAGE.match, os.listdir(records) if os.path.isdir(records) else ()))
    flags = [without_host_compiler(environ.get(name, "")) for name in (*NVCC_VARIABLES, "CL", "_CL_")]
    return os.path.join(target.state, "jit", short_hash(packages, installed_torch(target), flags, *machine_parts))


def without_host_compiler(flags: str) -> str:
    """Remove any choice of host compiler from nvcc's flags."""
    return re.sub(r"(^|\s+)(-ccbin|--compiler-bindir)(=|\s+)(\"[^\"]*\"|\S*)", "", flags).strip()
