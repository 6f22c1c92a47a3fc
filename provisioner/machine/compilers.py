"""The C++ compiler that torch runs, and the one that nvcc runs."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from provisioner.machine.cuda import Nvcc
from provisioner.machine.programs import Program, ask, describe_failure, locate, split_words
from provisioner.rules.versions import Version, version


@dataclass(frozen=True, kw_only=True)
class HostCompiler(Program):
    """The version of MSVC is its toolset's, such as 14.39."""

    source: str = "PATH"
    """The variable that names it."""
    kind: Literal["gcc", "clang", "msvc", ""] = ""
    target: str = ""
    """What cl compiles for, such as x64."""
    translated: bool = False
    """Whether cl prints more than ASCII."""
    includes: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    glibc: Version = ()
    libstdcxx: str = ""
    lacks: str = ""
    """Its complaint, where it has no C++ front end or no standard headers."""


def probe_cl(environ: Mapping[str, str]) -> HostCompiler:
    """Describe the cl on PATH, which nvcc and torch's JIT builds take whatever CXX says."""
    path = locate("cl", environ)
    if not path:
        return HostCompiler(name="cl")
    result = ask([path], environ)
    banner = re.search(r"\b19\.([0-9]{2})\.[0-9]+(.*)", result.output)
    folder = re.search(r"(?i)MSVC[\\/](14\.[0-9]+)[0-9.]*[\\/]bin[\\/]Host\w+[\\/](\w+)", path)
    target = re.search(r"(?ai)\b(x64|x86|arm64)\b", result.output) if banner else None
    return HostCompiler(
        name="cl",
        path=path,
        kind="msvc",
        version=(14, int(banner[1])) if banner else version(folder[1]) if folder else (),
        target=(target[1] if target else folder[2] if folder else "").lower(),
        translated=bool(banner) and not result.output.isascii(),
        problem="" if banner else describe_failure(result),
        timed_out=result.timed_out and not banner,
    )


def probe_cxx(environ: Mapping[str, str]) -> HostCompiler:
    text = environ.get("CXX", "").strip()
    command = [text] if os.path.isfile(text) else split_words(text)
    return _probe_compiler(command or ["c++"], "CXX" if command else "PATH", environ)


def probe_host(nvcc: Nvcc | None, environ: Mapping[str, str]) -> HostCompiler:
    """Describe nvcc's compiler. The last -ccbin wins; torch passes CC as one, between nvcc's two variables."""
    choices = {
        "NVCC_APPEND_FLAGS": _ccbin(environ.get("NVCC_APPEND_FLAGS", "")),
        "CC": environ.get("CC", "").strip(),
        "NVCC_PREPEND_FLAGS": _ccbin(environ.get("NVCC_PREPEND_FLAGS", "")),
        "NVCC_CCBIN": environ.get("NVCC_CCBIN", "") if nvcc and nvcc.version >= (12,) else "",
    }
    for source, name in choices.items():
        if name:
            program = os.path.join(name, "gcc") if os.path.isdir(name) else name
            return _probe_compiler(
                [program] if os.path.isfile(program) else split_words(program) or [program], source, environ
            )
    # nvcc puts its own folder first on PATH. Debian keeps a gcc there, and many users link one.
    beside = os.path.join(os.path.dirname(nvcc.toolkit.nvcc), "gcc") if nvcc and nvcc.toolkit else ""
    if nvcc and nvcc.has_profile and os.path.isfile(beside):
        return _probe_compiler([beside], "nvcc's folder", environ)
    return _probe_compiler(["gcc"], "PATH", environ)


def numbered_gccs(environ: Mapping[str, str]) -> tuple[int, ...]:
    """Return each N for which gcc-N and g++-N are on PATH, newest first."""
    names = {name for folder in os.get_exec_path(environ) for name in glob.glob("g++-[0-9]*", root_dir=folder)}
    numbers = {int(match[1]) for name in names if (match := re.fullmatch(r"g\+\+-([0-9]+)", name))}
    return tuple(number for number in sorted(numbers, reverse=True) if locate(f"gcc-{number}", environ))


def _ccbin(flags: str) -> str:
    named: list[str] = re.findall(r'(?:^|\s)(?:-ccbin|--compiler-bindir)(?:=|\s+)("[^"]*"|\S+)', flags)
    return named[-1].strip('"') if named else ""


def _probe_compiler(command: list[str], source: str, environ: Mapping[str, str]) -> HostCompiler:
    compiler = HostCompiler(name=" ".join(command), source=source, path=locate(command[0], environ))
    if not compiler.path:
        return compiler
    command = [compiler.path, *command[1:]]
    banner = ask([*command, "--version"], environ)
    if banner.timed_out:
        return replace(compiler, problem=describe_failure(banner), timed_out=True)
    dumped = ask([*command, "-dumpfullversion", "-dumpversion"], environ)
    number = _parse_version(dumped.output if dumped.ok else "", banner.output if banner.ok else "")
    if not (number or banner.ok):
        return replace(compiler, problem=describe_failure(banner))
    # Preprocessing nothing shows where it searches, and that it has C++ at all.
    trial = ask([*command, "-x", "c++", "-E", "-dM", "-v", "-include", "features.h", os.devnull], environ).output
    listed = re.search(r"<\.\.\.> search starts here:\n(.*?)^End of search list", trial, re.S | re.M)
    linked = re.search(r"^LIBRARY_PATH=(.*)", trial, re.M)
    glibc = [re.search(rf"#define {name} ([0-9]+)", trial) for name in ("__GLIBC__", "__GLIBC_MINOR__")]
    lacks = re.search(r"^.*error.*(?:cc1plus|features\.h).*", trial, re.M)
    library = ask([*command, "-print-file-name=libstdc++.so"], environ).output.strip() if listed else ""
    other = re.search(r"(?i)intel|nvc\+\+|nvidia", banner.output.partition("\n")[0])
    return replace(
        compiler,
        kind="clang" if "clang version" in banner.output else "" if other else "gcc",
        version=number,
        includes=tuple(line.strip() for line in listed[1].splitlines()) if listed else (),
        libraries=tuple(linked[1].split(":")) if linked else (),
        glibc=tuple(int(macro[1]) for macro in glibc if macro),
        libstdcxx=os.path.realpath(library) if os.path.isabs(library) else "",
        lacks=lacks[0] if lacks else "",
    )


def _parse_version(dumped: str, banner: str) -> Version:
    """Return the fuller of the two versions. A banner's brackets hold the distribution's own numbers."""
    shown = re.search(r"(?:^|\s)([0-9]+\.[0-9.]+)", re.sub(r"\([^()]*\)", "", banner))
    return max(version(dumped.strip()), version(shown[1]) if shown else (), key=len)
