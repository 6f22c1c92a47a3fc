"""Folders of links inside a Linux environment, which give builds the layout that they expect."""

from __future__ import annotations

import os
from typing import Callable

from .common import layout
from .plan import Problem, Target, short_hash

TOOLS = ("bin2c", "cudafe++", "cuobjdump", "fatbinary", "nvdisasm", "nvlink", "nvprune", "ptxas")
# nvcc preprocesses a file for the host and for each architecture, and takes flags from variables. ccache sees one pass
# and no variable. So its key gets the steps that nvcc says it would run, and the output of each pass.
_NVCC_LAUNCHER = r"""#!/bin/sh
[ -z "$CCACHE_DISABLE" ] && steps=$("$@" --dryrun 2>&1) || exec "$@"
passes=$(printf '%s\n' "$steps" | sed -n 's/^#\$ \(.* -E .*\) -o "[^"]*" *$/\1/p')
key=$({
    printf '%s\n' "$steps" | sed -E '/PATH=|Filter Dep/d; s/[^ "=]*tmpxft_[0-9a-f_-]*//g; s/ -o "[^"]*"//'
    [ -n "$passes" ] && sh -ec "$passes" 2>/dev/null || echo "$$ $(date +%s%N)"
} | grep -av '^# 1 ".*//"$' | sha256sum) || exec "$@"
CCACHE_NAMESPACE="$CCACHE_NAMESPACE$key" exec "${0%/*}/ccache" "$@"
"""


def environment_toolkit(target: Target) -> str:
    """Return a root shaped like NVIDIA's installer's. conda keeps CUDA's headers under targets/, and has no lib64."""
    prefix = target.prefix
    include, lib = layout(prefix)
    nvcc = os.path.join(prefix, "bin", "nvcc")
    if not (include and os.path.exists(nvcc)):
        raise Problem("nvcc or its headers are missing from the environment; run: provision install --repair")

    def fill(view: str) -> None:
        os.mkdir(os.path.join(view, "bin"))
        add_links(view, {"include": include, "lib64": lib or f"{prefix}/lib", "lib": lib or f"{prefix}/lib"})
        add_links(view, {name: f"{prefix}/{name}" for name in ("nvvm", "targets", *(f"bin/{tool}" for tool in tools))})
        # nvcc finds its parts from the path that it was called by, so a link will not do.
        _write_script(f"{view}/bin/nvcc", "#!/bin/sh\nexec '{}' \"$@\"\n".format(nvcc.replace("'", "'\\''")))

    tools = [tool for tool in TOOLS if os.path.exists(f"{prefix}/bin/{tool}")]
    return make_view(target, "cuda", (prefix, include, lib, tools), fill)


def compiler_names(target: Target, cc: str, cxx: str) -> str:
    """Return a folder in which plain gcc and g++ are the environment's."""
    links = {"gcc": cc, "cc": cc, "g++": cxx, "c++": cxx}
    return link_folder(target, "gcc", links)


def link_names(target: Target) -> str:
    """Return a folder with libnvToolsExt.so, or "". conda-forge's CUDA 12 has only libnvToolsExt.so.1."""
    library = f"{target.prefix}/lib/libnvToolsExt.so"
    if os.path.exists(library) or not os.path.exists(f"{library}.1"):
        return ""
    return link_folder(target, "lib", {"libnvToolsExt.so": f"{library}.1"})


def cached_compiler(target: Target, ccache: str, cxx: str) -> str:
    """Link ccache under the compiler's name, since torch cannot take "ccache g++" as CXX."""
    name = os.path.basename(cxx)
    return os.path.join(link_folder(target, "ccache", {name: ccache}), name)


def nvcc_launcher(target: Target, ccache: str) -> str:
    """Return a program that runs the nvcc command after it through ccache."""

    def fill(view: str) -> None:
        add_links(view, {"ccache": ccache})
        _write_script(f"{view}/cached-nvcc", _NVCC_LAUNCHER)

    return os.path.join(make_view(target, "launcher", (ccache, _NVCC_LAUNCHER), fill), "cached-nvcc")


def _write_script(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
    os.chmod(path, 0o755)


def link_folder(target: Target, kind: str, links: dict[str, str]) -> str:
    return make_view(target, kind, links, lambda view: add_links(view, links))


def add_links(view: str, links: dict[str, str]) -> None:
    for name, source in links.items():
        if os.path.exists(source):
            os.makedirs(os.path.dirname(os.path.join(view, name)), exist_ok=True)
            os.symlink(source, os.path.join(view, name))


def make_view(target: Target, kind: str, inputs: object, fill: Callable[[str], None]) -> str:
    """Make a folder that is named after its inputs, and appears complete or not at all."""
    path = os.path.join(target.state, f"{kind}-{short_hash(inputs)}")
    if not os.path.isdir(path):
        import shutil

        draft = f"{path}.{os.getpid()}"
        try:
            os.makedirs(draft)
            fill(draft)
            os.rename(draft, path)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.isdir(path):
                raise Problem(f"cannot write {path}: {error.strerror}", "activation-failed") from None
    return path
