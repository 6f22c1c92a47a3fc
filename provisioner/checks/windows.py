"""Findings about MSVC, and the shell that it runs in."""

from collections.abc import Iterator

from provisioner.checks.phrases import broken_program, set_variable
from provisioner.findings import Finding, join_lines
from provisioner.machine.survey import Machine
from provisioner.portable.visual_studio import Instance
from provisioner.rules.msvc import install_build_tools, needed_flags, toolset_range
from provisioner.rules.path_lengths import project_findings, scratch_findings
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Span, Version, dotted, version


def toolset(machine: Machine) -> Version:
    """Return the toolset of the cl on PATH, or without one, the toolset that setuptools would activate."""
    if machine.tools.host.path:
        return machine.tools.host.version or version(machine.environ.get("VCTOOLSVERSION", ""))[:2]
    return next((version(studio.toolsets[0].version)[:2] for studio in machine.tools.studios if studio.toolsets), ())


def check(machine: Machine, stack: Stack) -> Iterator[Finding]:
    yield from unusable(machine, stack)
    if machine.tools.host.path:
        yield from _check_shell(machine, stack)
    yield from _check_sdk(machine, stack)
    yield from _check_flags(machine, stack)
    yield from project_findings(machine.folder)
    yield from scratch_findings("TEMP", machine.environ.get("TEMP", ""))
    yield from scratch_findings("TORCH_EXTENSIONS_DIR", machine.build_root)


def unusable(machine: Machine, stack: Stack) -> Iterator[Finding]:
    cl, prompt = machine.tools.host, machine.environ.get("VSCMD_ARG_TGT_ARCH", "")
    if not cl.path:
        yield from _no_compiler(machine, stack)
    elif cl.problem:
        yield broken_program(cl, "msvc-missing", "repair Visual Studio with its installer")
    elif "x86" in (prompt.lower(), cl.target):
        yield Finding(
            cause="msvc-x86-shell",
            summary="this shell compiles for 32-bit Windows",
            evidence=f"VSCMD_ARG_TGT_ARCH={prompt}" if prompt.lower() == "x86" else f"{cl.path} compiles for x86",
            fix=_vcvars_advice(machine, stack),
        )


def _no_compiler(machine: Machine, stack: Stack) -> Iterator[Finding]:
    studios = machine.tools.studios
    if usable := _studios_with_cl(machine):
        yield Finding(
            cause="cl-not-on-path",
            summary="cl is not on PATH",
            evidence=f"{usable[0].name} has it, but this is not its developer prompt; JIT builds run `where cl`",
            fix=_vcvars_advice(machine, stack),
        )
    else:
        yield Finding(
            cause="msvc-missing",
            summary="MSVC, Microsoft's C++ compiler, is not installed",
            evidence=join_lines(
                "cl is not on PATH",
                *(f"{studio.name} at {studio.path} has no working C++ tools" for studio in studios),
                "" if studios else "no Visual Studio or Build Tools were found",
            ),
            fix='add "Desktop development with C++" in the Visual Studio Installer'
            if studios
            else install_build_tools(_allowed_toolsets(stack)),
        )


def _check_shell(machine: Machine, stack: Stack) -> Iterator[Finding]:
    cl, environ = machine.tools.host, machine.environ
    prompt = environ.get("VSCMD_ARG_TGT_ARCH", "")
    if not (machine.file("cstddef").searched or (prompt and environ.get("INCLUDE"))):
        rescued = _studios_with_cl(machine) and not prompt and "DISTUTILS_USE_SDK" not in environ
        yield Finding(
            cause="msvc-env-not-activated",
            severity="warning" if rescued else "error",
            summary="cl is on PATH, but vcvars has not been run",
            evidence=join_lines(
                f"INCLUDE does not lead to the standard headers of {cl.path}",
                "torch runs vcvars itself, for the newest Visual Studio; CMake does not" if rescued else "",
            ),
            fix=_vcvars_advice(machine, stack),
        )
    if prompt and "DISTUTILS_USE_SDK" not in environ:
        yield Finding(
            cause="distutils-use-sdk",
            summary="this is a developer prompt, and DISTUTILS_USE_SDK is not set",
            evidence="torch's setuptools builds refuse to start without it",
            fix=set_variable(machine, "DISTUTILS_USE_SDK", "1"),
        )
    if cl.translated:
        yield Finding(
            cause="msvc-output-encoding",
            severity="warning",
            summary="cl prints translated messages",
            evidence="torch can fail to decode them, which hides the compiler's real error",
            fix=join_lines(
                "add the English language pack to Visual Studio, then:", set_variable(machine, "VSLANG", "1033")
            ),
        )


def _check_sdk(machine: Machine, stack: Stack) -> Iterator[Finding]:
    installed = [sdk for sdk in machine.tools.sdks if not sdk.missing]
    include = machine.environ.get("INCLUDE", "")
    activated = machine.file("cstddef").searched or (machine.environ.get("VSCMD_ARG_TGT_ARCH") and include)
    if machine.file("corecrt.h").searched or (installed and "ucrt" in include.lower()):
        return
    if activated or (_studios_with_cl(machine) and not installed):
        yield Finding(
            cause="windows-sdk-missing",
            summary="the Windows SDK is not on INCLUDE" if installed else "the Windows SDK is not installed",
            evidence="corecrt.h was not found, and every C++ file needs it",
            fix=_vcvars_advice(machine, stack) if installed else "add a Windows SDK in the Visual Studio Installer",
        )


def _check_flags(machine: Machine, stack: Stack) -> Iterator[Finding]:
    given = " ".join(
        machine.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CL", "_CL_")
    )
    for flag in needed_flags(stack) if stack.cuda else ():
        if flag.name not in given and not flag.patched:
            value = f"{machine.environ.get('NVCC_APPEND_FLAGS', '')} {flag.nvcc}".strip()
            yield Finding(
                cause=flag.cause,
                severity="warning",
                summary=f"on Windows, {flag.needed_by} needs {flag.nvcc} for many .cu files",
                evidence="torch does not pass it, and no variable here does",
                fix=set_variable(machine, "NVCC_APPEND_FLAGS", value),
            )


def _studios_with_cl(machine: Machine) -> list[Instance]:
    return [studio for studio in machine.tools.studios if any(not toolset.missing for toolset in studio.toolsets)]


def _allowed_toolsets(stack: Stack) -> Span:
    return toolset_range(stack) if stack.cuda else Span()


def _vcvars_advice(machine: Machine, stack: Stack) -> str:
    """Say how to run vcvars, for an installed toolset that this nvcc and torch accept."""
    allowed = _allowed_toolsets(stack)
    choices = [
        (studio, version(installed.version)[:2])
        for studio in _studios_with_cl(machine)
        for installed in studio.toolsets
        if not installed.missing
    ]
    if not choices:
        return 'build in the "x64 Native Tools Command Prompt" of Visual Studio'
    studio, chosen = next((choice for choice in choices if choice[1] in allowed), choices[0])
    call = f'call "{studio.vcvarsall}" x64 -vcvars_ver={dotted(chosen)}'
    return join_lines("in cmd.exe:", call, "set DISTUTILS_USE_SDK=1")
