"""Findings about the compilers of a Linux machine."""

from collections.abc import Iterator
from dataclasses import replace

from provisioner.checks.phrases import broken_program
from provisioner.findings import Finding, join_lines
from provisioner.machine.compilers import HostCompiler
from provisioner.machine.survey import Machine
from provisioner.rules.cuda import gcc_within_limits, known_bad_pairs
from provisioner.rules.stack import Stack
from provisioner.rules.versions import dotted

_INSTALL = "install gcc and g++ of one version (Debian and Ubuntu: apt install build-essential)"


def check(machine: Machine, stack: Stack) -> Iterator[Finding]:
    cxx, host = machine.tools.cxx, machine.tools.host
    yield from unusable(machine)
    for_nvcc = list(gcc_within_limits(replace(stack, torch=())))
    for finding in (*for_nvcc, *gcc_within_limits(replace(stack, cuda=())), *_check_bad_pairs(stack)):
        yield _name_compiler(host, "nvcc", replace(finding, fix=_switch_gcc_command(machine, stack) or finding.fix))
    if cxx.kind == "gcc":
        said = {finding.cause for finding in for_nvcc if finding.severity == "error"}
        for finding in _check_torch_limits(machine, replace(stack, gcc=cxx.version)):
            if finding.cause not in said:
                yield _name_compiler(cxx, "torch", finding)

    linked, loaded = machine.glibcxx
    if loaded and linked > loaded and machine.python.torch:
        yield Finding(
            cause="libstdcxx-too-old",
            severity="warning",
            summary="the compiler's C++ library is newer than the one that Python loads",
            evidence=f"{cxx.libstdcxx} has GLIBCXX_{dotted(linked)}\n"
            f"{machine.python.torch.libstdcxx} ends at GLIBCXX_{dotted(loaded)}, so an extension may not import",
            fix="conda install -c conda-forge libstdcxx-ng"
            if machine.python.kind == "conda"
            else "put the compiler's library folder on LD_LIBRARY_PATH",
        )


def unusable(machine: Machine) -> Iterator[Finding]:
    cxx, host = machine.tools.cxx, machine.tools.host
    yield from _check_compiler_runs(cxx, "torch")
    if host.source != "PATH" or cxx.path:
        yield from _check_compiler_runs(host, "nvcc")


def _check_compiler_runs(compiler: HostCompiler, user: str) -> Iterator[Finding]:
    variable = compiler.source not in ("PATH", "nvcc's folder")
    if user == "nvcc" and compiler.source == "CC" and " " in compiler.name:
        yield Finding(
            cause="space-in-path",
            summary="CC has a space in it",
            evidence=f"CC={compiler.name}\ntorch gives CC to nvcc as -ccbin, which takes one word",
            fix="set CC to a compiler's path alone, with no launcher or flags",
        )
    elif not compiler.path:
        yield Finding(
            cause="gxx-missing",
            summary=f"{compiler.source} names {compiler.name}, which is not there"
            if variable
            else f"no {compiler.name} is on PATH",
            evidence=f"{user} runs it to compile C++",
            fix=f"correct or unset {compiler.source}" if variable else _INSTALL,
        )
    elif compiler.problem:
        yield broken_program(compiler, "gxx-missing", _INSTALL)
    elif compiler.lacks:
        yield Finding(
            cause="gxx-missing",
            summary=f"{compiler.path} cannot compile C++",
            evidence=compiler.lacks,
            fix=f"install g++ {dotted(compiler.version[:1])} and the C library's headers, or set CC and CXX to a pair",
        )


def _check_torch_limits(machine: Machine, stack: Stack) -> Iterator[Finding]:
    """Check torch's C++ compiler, which need not be the one that nvcc runs."""
    floor = list(gcc_within_limits(replace(stack, cuda=())))
    nvccs = list(gcc_within_limits(replace(stack, torch=())))
    if stack.gcc != machine.tools.host.version:
        yield from floor
    checked = machine.environ.get("TORCH_DONT_CHECK_COMPILER_ABI") not in ("ON", "1", "YES", "TRUE", "Y")
    bounds = machine.python.torch.builder.gcc_bounds if machine.python.torch else None
    cuda = dotted(stack.cuda[:2])
    if checked and bounds is None:
        yield from (finding for finding in gcc_within_limits(stack) if finding not in (*floor, *nvccs))
    elif checked and bounds and cuda in bounds and stack.gcc >= bounds[cuda][1]:
        yield Finding(
            cause="gcc-too-new",
            summary=f"gcc {dotted(stack.gcc[:2])} is too new for torch {dotted(stack.torch[:2])} with CUDA {cuda}",
            evidence=f"torch's setuptools builds refuse gcc {dotted(bounds[cuda][1])} and newer",
            fix="use an older gcc, and set both CC and CXX to it",
        )
        return
    if machine.tools.host.source == "PATH" and stack.gcc != machine.tools.host.version:
        note = "nvcc runs another gcc for now, since CC is not set; some projects give it this one"
        yield from (replace(found, severity="warning", evidence=join_lines(found.evidence, note)) for found in nvccs)


def _switch_gcc_command(machine: Machine, stack: Stack) -> str:
    """Return the command that switches to an installed gcc that passes every rule, if there is one."""
    for major in machine.tools.gccs:
        other = replace(stack, gcc=(major,))
        if not any(gcc_within_limits(other)) and not _check_bad_pairs(other):
            return f"export CC=gcc-{major} CXX=g++-{major}"
    return ""


def _check_bad_pairs(stack: Stack) -> list[Finding]:
    """Return the known bad combinations in which gcc has a part."""
    others = set(known_bad_pairs(replace(stack, gcc=())))
    return [finding for finding in known_bad_pairs(stack) if finding not in others]


def _name_compiler(compiler: HostCompiler, user: str, finding: Finding) -> Finding:
    return replace(
        finding, evidence=join_lines(f"{user} runs {compiler.path}, from {compiler.source}", finding.evidence)
    )
