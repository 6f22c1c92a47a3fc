"""The layout that builds expect, for a Linux machine's own CUDA toolkit."""

from __future__ import annotations

import os
import re

from .plan import Target
from .toolkits import Toolkit
from .views import TOOLS, add_links, make_view

# CUDA's share of /usr/include. cuDNN is left out, since the environment has its own.
_HEADERS = (
    r"cu(da|blas|fft|file|pti|rand|solver|sparse|Complex|b$)|nv|npp|thrust$|crt$|cooperative_groups|sm_[0-9]|mma\.h"
    r"|(device|driver|surface|texture|vector)_|host_(config|defines)|(builtin|library)_types|channel_descriptor"
    r"|common_functions|math_(constants|functions)|fatbinary|generated_"
)
_LIBRARIES = r"lib(cu(dart|dadevrt|libos|blas|fft|file|pti|rand|solver|sparse)|npp|nv(rtc|jpeg|JitLink|ToolsExt))"
_PROFILE = """TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
CICC_PATH = $(TOP)/nvvm/bin
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
"""


def installed_toolkit(target: Target, toolkit: Toolkit) -> str:
    """Return the toolkit's own root where builds can use it, else a stand-in for it."""
    if toolkit.scattered:
        return make_view(target, "cuda", toolkit[:3], lambda view: _gather(toolkit, view))
    if toolkit.include != os.path.join(toolkit.root, "include") or not re.fullmatch(r"[\w./+@-]+", toolkit.root):
        links = {name: os.path.join(toolkit.root, name) for name in ("bin", "nvvm", "targets")}
        links.update(include=toolkit.include, lib64=toolkit.lib)
        return make_view(target, "cuda", toolkit[:3], lambda view: add_links(view, links))
    return toolkit.root


def _gather(toolkit: Toolkit, view: str) -> None:
    """Pick Debian's toolkit out of /usr, so that the system's glibc stays out of reach of conda's gcc."""
    import shutil

    private = os.path.dirname(os.path.dirname(toolkit.nvcc))
    for folder in ("bin", "include", "lib64", "nvvm/bin"):
        os.makedirs(os.path.join(view, folder))
    # Copies, not links: gcc would look for a header's quoted includes beside the original.
    for name in filter(re.compile(_HEADERS).match, os.listdir(toolkit.include)):
        source = os.path.join(toolkit.include, name)
        if os.path.exists(source):
            (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, os.path.join(view, "include", name))
    shutil.copy(toolkit.nvcc, os.path.join(view, "bin"))
    with open(os.path.join(view, "bin", "nvcc.profile"), "w") as file:
        file.write(_PROFILE)
    libraries = filter(re.compile(_LIBRARIES).match, os.listdir(toolkit.lib) if toolkit.lib else [])
    add_links(view, {f"lib64/{name}": f"{toolkit.lib}/{name}" for name in ("stubs", *libraries)})
    add_links(view, {f"bin/{tool}": f"{toolkit.root}/bin/{tool}" for tool in TOOLS})
    add_links(view, {"bin/crt": f"{private}/bin/crt", "nvvm/bin/cicc": f"{private}/bin/cicc"})
    add_links(view, {"nvvm/libdevice": f"{private}/libdevice"})
