"""Find a toolchain that is the machine's own: its nvcc, gcc and ninja, where they suit a torch by our rules."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from provisioner.findings import Finding, errors
from provisioner.machine.compilers import HostCompiler, numbered_gccs, probe_cxx
from provisioner.machine.programs import locate
from provisioner.machine.python import Python
from provisioner.portable.common import SEARCH_PATHS
from provisioner.portable.toolkits import Toolkit
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.versions import dotted, version
from provisioner.toolchain.needs import absent_headers
from provisioner.toolchain.store import Toolchain, toolchains_folder


def own_toolchain(
    python: Python, torch: Stack, toolkits: Sequence[Toolkit], packages: Collection[str], environ: Mapping[str, str]
) -> Toolchain | Finding:
    """Return the first toolkit and compiler that suit, or else why none does. `packages` have headers that are needed.

    What the user's variables and PATH name comes first, so a loaded module wins over a toolkit in its usual place.
    """
    path = os.pathsep.join([str(python.executable.parent), python.scripts, environ.get("PATH", "")])
    compilers = [HostCompiler(name="cl")] if torch.windows else list(_compilers(environ))
    faults = []
    for toolkit in toolkits:
        for compiler in compilers:
            toolchain = _describe(toolkit, compiler, torch)
            searched = (
                folder for name in (*SEARCH_PATHS, "INCLUDE") for folder in environ.get(name, "").split(os.pathsep)
            )
            absent = absent_headers(packages, [toolkit.include, *compiler.includes, *filter(None, searched)])
            lacking = Finding(
                cause="cuda-dev-headers-missing", summary=f"the toolkit at {toolkit.root} has no {', '.join(absent)}"
            )
            found = [*errors(judge(toolchain.with_torch(torch))), *([lacking] if absent else [])]
            if not found and not locate("ninja", {**environ, "PATH": path}):
                return Finding(cause="ninja-missing", summary="there is no ninja on PATH or in that Python")
            if not found:
                return toolchain
            faults += found
    if toolkits and not compilers:
        return Finding(cause="gxx-missing", summary="there is no working g++ in CXX or on PATH")
    return next(iter(faults), Finding(cause="cuda-toolkit-not-found", summary="there is no CUDA toolkit with headers"))


def _compilers(environ: Mapping[str, str]) -> Iterator[HostCompiler]:
    names = [environ.get("CXX", ""), "g++", *(f"g++-{number}" for number in numbered_gccs(environ))]
    # CXX may start with a launcher, such as ccache.
    for name in dict.fromkeys(name if os.path.isfile(name) else name.split()[-1] for name in names if name.strip()):
        compiler = probe_cxx({**environ, "CXX": name})
        if (
            compiler.kind == "gcc"
            and not (compiler.problem or compiler.lacks)
            and os.path.isfile(_c_compiler(compiler))
        ):
            yield compiler


def _c_compiler(cxx: HostCompiler) -> str:
    folder, name = os.path.split(cxx.path or "")
    return os.path.join(folder, re.sub(r"c\+\+", "cc", re.sub(r"g\+\+", "gcc", name)))


def _describe(toolkit: Toolkit, compiler: HostCompiler, torch: Stack) -> Toolchain:
    """Describe it as a toolchain that has no packages, so its folder is never made."""
    return Toolchain(
        folder=toolchains_folder() / "own",
        platform=torch.platform,
        source="system",
        cuda=toolkit.version,
        gcc=dotted(compiler.version),
        glibc=dotted(compiler.glibc),
        serves=[dotted(version(toolkit.version)[:2])],
        packages=[],
        downloaded=[],
        programs=[],
        nvcc=toolkit.nvcc,
        compilers=[_c_compiler(compiler), compiler.path] if compiler.path else [],
    )
