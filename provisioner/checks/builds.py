"""Findings about how builds are run: activation, ninja, the JIT cache, paths, memory and variables."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from provisioner import process
from provisioner.checks.phrases import broken_program, pip_install, set_variable
from provisioner.findings import Finding, join_lines
from provisioner.machine.survey import Machine
from provisioner.portable.activation import CAUSE, PROBLEM
from provisioner.rules.jobs import choose_jobs
from provisioner.rules.stack import Stack
from provisioner.rules.torch import floors
from provisioner.rules.versions import dotted

# A younger lock may belong to a build on another machine that shares the folder.
_OLD_SECONDS = 3600
_EMPTY = {"CC": "gxx-missing", "CXX": "gxx-missing", "PYTORCH_NVCC": "cuda-home-malformed"}


def activation_findings(variables: Mapping[str, str]) -> Iterator[Finding]:
    if variables.get(PROBLEM):
        yield Finding(
            # The scripts that an older release wrote name no cause.
            cause=variables.get(CAUSE) or "activation-failed",
            summary="the environment cannot be activated on this machine",
            evidence=variables[PROBLEM],
            fix="provision install    # checks this machine, and says what to add",
        )


def check(machine: Machine, stack: Stack) -> Iterator[Finding]:
    yield from unusable_ninja(machine)
    yield from _check_ninja_command(machine)
    yield from _check_jit_locks(machine, stack)
    yield from _check_spaces_in_paths(machine)
    yield from _check_memory(machine)
    yield from _check_flags(machine, stack)
    yield from _check_variables(machine)


def unusable_ninja(machine: Machine) -> Iterator[Finding]:
    """Warn of a missing or broken ninja. Without it, torch's setuptools builds compile one file at a time."""
    ninja, idle = machine.tools.ninja, machine.tools.idle_ninja
    if not ninja.path:
        yield Finding(
            cause="ninja-missing",
            severity="warning",
            summary="ninja is not on PATH",
            evidence=join_lines(
                "JIT builds need it, and setuptools builds are slow without it",
                idle and f"it is at {idle}, but the environment is not activated",
            ),
            fix="activate the environment" if idle else pip_install(machine, "ninja"),
        )
    elif ninja.problem:
        yield replace(
            broken_program(ninja, "ninja-missing", pip_install(machine, "--force-reinstall", "ninja")),
            severity="warning",
        )


def _check_ninja_command(machine: Machine) -> Iterator[Finding]:
    if re.search(r"['\"]--?version['\"]|['\"]--v['\"]", machine.ninja_command) and machine.python.torch:
        yield Finding(
            cause="ninja-version-edit",
            summary="torch has been edited so that ninja compiles nothing",
            evidence=f"{machine.python.torch.folder / 'utils' / 'cpp_extension.py'}: {machine.ninja_command}",
            fix="change it back to ['ninja', '-v'], build again, and give the log to provision explain",
        )


def _check_jit_locks(machine: Machine, stack: Stack) -> Iterator[Finding]:
    # From 2.14 the lock is the operating system's, and ends with its process.
    if stack.torch >= (2, 14):
        return
    tag = f"py{''.join(map(str, stack.python[:2]))}"
    for lock in machine.locks:
        if not lock.held:
            above = lock.path.parent.parent
            ours = str(above) == machine.build_root or above.name.startswith(tag)
            hours = lock.seconds / 3600
            age = f"{hours / 24:.0f} days" if hours > 48 else f"{hours:.0f} h" if hours > 1 else f"{hours * 60:.0f} min"
            yield Finding(
                cause="stale-jit-lock",
                severity="error" if ours and lock.seconds > _OLD_SECONDS else "warning",
                summary=f"loading the extension {lock.path.parent.name} will wait for ever on a leftover lock",
                evidence=f"{lock.path} is {age} old, and no build on this machine is using it",
                fix=process.quote(["del" if machine.windows else "rm", lock.path]),
            )


def _check_spaces_in_paths(machine: Machine) -> Iterator[Finding]:
    tools, torch = machine.tools, machine.python.torch
    places = [("torch", str(torch.folder) if torch else "", False), ("torch's JIT cache", machine.build_root, False)]
    if not machine.windows:
        places = [("the toolkit", tools.cuda.root.path if tools.cuda.at_root else "", True), *places]
        places.insert(0, ("the C++ compiler", tools.cxx.path if tools.cxx.source == "CXX" else "", True))
        if "-conda" in tools.cxx.path and tools.cxx.path.startswith(machine.python.prefix):
            places.insert(0, ("conda's gcc", tools.cxx.path, True))
    for name, path, fatal in places:
        if " " in path:
            yield Finding(
                cause="space-in-path",
                severity="error" if fatal else "warning",
                summary=f"the path of {name} has a space in it",
                evidence=f"{path}\n{'builds' if fatal else 'some builds'} pass it on without quotes",
                fix="move it to a path without spaces",
            )
            return


def _check_memory(machine: Machine) -> Iterator[Finding]:
    if room := machine.room:
        stated = machine.environ.get("MAX_JOBS", "")
        # Left alone, ninja runs two more jobs than there are cores.
        jobs = int(stated) if re.fullmatch("[0-9]{1,6}", stated) else room.cores + 2
        for warning in choose_jobs(room, max(jobs, 1), "")[1]:
            yield replace(warning, fix=set_variable(machine, "MAX_JOBS", str(choose_jobs(room, None, "")[0])))


def _check_flags(machine: Machine, stack: Stack) -> Iterator[Finding]:
    needed, torch = floors(stack.torch).get("std", 0), machine.python.torch
    # These two come after torch's own flags, and so overrule them.
    for name in ("NVCC_APPEND_FLAGS", "_CL_"):
        stated = re.findall(r"std[=: ]+(?:c|gnu)\+\+([0-9]{2})", machine.environ.get(name, ""))
        standard = int(stated[-1]) % 98 if stated else needed  # C++98 counts as 0, the oldest.
        if standard < needed:
            yield Finding(
                cause="cxx-standard-too-old",
                severity="error" if standard < 17 and stack.torch >= (2, 1) else "warning",
                summary=f"{name} forces C++{stated[-1]}, and torch {dotted(stack.torch[:2])} is C++{needed}",
                evidence=f"{name}={machine.environ[name]}",
                fix=f"take the flag out of {name}",
            )
    for name in ("CFLAGS", "CPPFLAGS", "CXXFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        abi = re.search(r"_GLIBCXX_USE_CXX11_ABI=([01])", machine.environ.get(name, ""))
        if abi and torch and torch.cxx11_abi is not None and int(abi[1]) != torch.cxx11_abi:
            yield Finding(
                cause="cxx11-abi-mismatch",
                severity="warning",
                summary=f"{name} sets {abi[0]}, and torch was built with {torch.cxx11_abi:d}",
                evidence="an extension built so fails to import, with an undefined symbol",
                fix=f"take the flag out of {name}",
            )


def _check_variables(machine: Machine) -> Iterator[Finding]:
    environ = machine.environ
    for name, cause in _EMPTY.items():
        if environ.get(name) == "":
            yield Finding(
                cause=cause,
                severity="warning",
                summary=f"{name} is set but empty",
                evidence="torch takes the empty text for a program's name",
                fix=f"unset {name}",
            )
    if environ.get("PIP_NO_BUILD_ISOLATION", "").lower() in ("1", "true", "yes", "on"):
        yield Finding(
            cause="build-isolation",
            severity="warning",
            summary=f"PIP_NO_BUILD_ISOLATION={environ['PIP_NO_BUILD_ISOLATION']} leaves build isolation on",
            evidence="pip reads this variable the other way round, so setup.py will not find torch",
            fix="pip install --no-build-isolation .",
        )
    stubs = [entry for entry in environ.get("LD_LIBRARY_PATH", "").split(":") if entry.rstrip("/").endswith("/stubs")]
    if stubs:
        yield Finding(
            cause="libcuda-stub-missing",
            severity="warning",
            summary="CUDA's stub libraries are on LD_LIBRARY_PATH",
            evidence=f"{stubs[0]}\nthey are for linking; loaded in place of the driver, they hide every GPU",
            fix="move that folder from LD_LIBRARY_PATH to LIBRARY_PATH",
        )
