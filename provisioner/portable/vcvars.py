"""Choose an MSVC toolset, and get its variables from vcvarsall.bat or from the cache."""

from __future__ import annotations

import os
import re
from typing import Mapping, NamedTuple

from . import cmd
from .plan import Problem, Target, numbers, read_cache, write_cache
from .visual_studio import Instance, Sdk, Toolset, find_instances, find_sdks

CHOICE = "PROVISION_MSVC"
"""Names the toolset to use, in place of the newest that the project's range allows."""
LISTS = ("PATH", "INCLUDE", "EXTERNAL_INCLUDE", "LIB", "LIBPATH")
PROMPT_VARIABLE = re.compile(
    r"_*VSCMD_(?!SKIP_).*|__VCVARS.*|__DOTNET_.*|VS1[5-9]0COMNTOOLS|VSINSTALLDIR|VISUALSTUDIOVERSION|DEVENVDIR|PLATFORM"
    r"|VC(IDE|TOOLS)?INSTALLDIR|VCTOOLS(VERSION|REDISTDIR)|WINDOWSSDK.*|WINDOWSLIBPATH|UCRTVERSION|UNIVERSALCRTSDKDIR"
    r"|FRAMEWORK(DIR|VERSION|40VERSION)(32|64)?|NETFXSDKDIR|EXTENSIONSDKDIR|COMMANDPROMPTTYPE|PREFERREDTOOLARCHITECTURE"
)
"""What a developer prompt leaves behind. vcvarsall.bat would follow it, and keep to that prompt's toolset."""


class Compiler(NamedTuple):
    version: str
    cl: str
    values: dict[str, str]
    paths: dict[str, list[str]]
    essential: list[str]
    """The folders of PATH that a build cannot do without."""
    stamps: dict[str, int]
    """The times of the files that an update of Visual Studio changes."""


def wanted_toolset(environ: Mapping[str, str]) -> str:
    """Return the user's choice, as the start of a toolset's version. cl calls toolset 14.39 "19.39"."""
    text = environ.get(CHOICE, "").strip().strip('"')
    if text and not re.fullmatch(r"1[49]\.[0-9]{2}(\.[0-9]{1,9})?", text):
        raise Problem(f"{CHOICE} is {text!r}, not a toolset such as 14.39", "msvc-missing")
    return text and f"14{text[2:]}"


def usable(instances: list[Instance], low: str, high: str) -> list[tuple[Instance, Toolset]]:
    """List the whole toolsets from `low` to `high`, the best first. A limit covers all versions that start so."""
    start, end = (numbers(limit) if limit else () for limit in (low, high))
    found = [
        (instance, toolset)
        for instance in instances
        for toolset in instance.toolsets
        if start <= numbers(toolset.version) and numbers(toolset.version)[: len(end)] <= end
        if not toolset.missing and os.path.isfile(instance.vcvarsall)
    ]
    return sorted(
        found, key=lambda pair: (not pair[1].hollow, numbers(pair[1].version), not pair[0].prerelease), reverse=True
    )


def best_sdk(sdks: list[Sdk]) -> Sdk | None:
    return min((sdk for sdk in sdks if not sdk.missing), key=lambda sdk: sdk.hollow, default=None)


def compiler_for(target: Target, environ: Mapping[str, str]) -> Compiler:
    """Find this machine's compiler for the plan. No program is run unless the toolsets on disk have changed."""
    wanted = wanted_toolset(environ)
    low, high = (wanted, wanted) if wanted else (target.plan.msvc_min, target.plan.msvc_max)
    sdks = find_sdks(environ)
    cache = os.path.join(target.state, "msvc.json")
    cached = read_cache(cache) or {}
    known = cached.get("instances", [])
    if cached.get("key") == _key(usable(find_instances(environ, vswhere=False, known=known), low, high), sdks):
        return Compiler(**cached["compiler"])
    instances = find_instances(environ, known=known)
    choices = usable(instances, low, high)
    if not choices:
        have = ", ".join(_describe(instance, toolset) for instance in instances for toolset in instance.toolsets)
        which = f"{wanted} ({CHOICE})" if wanted else f"from {low} to {high}"
        raise Problem(
            f"no MSVC toolset {which} is installed (found: {have or 'none'});"
            " add one with the Visual Studio Installer, for which `provision install` prints the command",
            "msvc-missing",
        )
    compiler = first_working(choices, sdks, environ)
    paths = [instance.path for instance in instances]
    write_cache(cache, {"key": _key(choices, sdks), "instances": paths, "compiler": compiler._asdict()})
    return compiler


def first_working(choices: list[tuple[Instance, Toolset]], sdks: list[Sdk], environ: Mapping[str, str]) -> Compiler:
    sdk = best_sdk(sdks)
    if not sdk:
        raise Problem(
            "no whole Windows SDK is installed; add one with the Visual Studio Installer", "windows-sdk-missing"
        )
    failures = []
    for instance, toolset in choices:
        try:
            return _run_vcvars(instance, toolset, sdk, environ, name_sdk=sdk != sdks[0])
        except Problem as problem:
            failures.append(f"vcvarsall.bat of {instance.name} failed for MSVC {toolset.version}: {problem}")
    raise Problem("; ".join(failures), "msvc-env-not-activated")


def check_effect(effect: cmd.Effect, toolset: Toolset) -> None:
    """Judge vcvarsall.bat by what it set. It can fail with exit code 0, or report an error that cl survives."""
    lines = [line.strip() for line in effect.output.splitlines() if line.strip()]
    for name, expected in (("VCToolsVersion", toolset.version), ("VSCMD_ARG_TGT_ARCH", "x64")):
        if effect.values.get(name.upper(), "").lower() != expected:
            # Its words are translated, and its "[ERROR" tag is not.
            reasons = [line for line in lines if "[ERROR" in line]
            if effect.code:
                reasons.append(f"exit code {effect.code}" + (f", after: {lines[-1]}" if lines else ""))
            reasons.append(f"it left {name} {effect.values.get(name.upper(), 'unset')}, not {expected}")
            raise Problem(reasons[0], "msvc-env-not-activated")


def _run_vcvars(
    instance: Instance, toolset: Toolset, sdk: Sdk, environ: Mapping[str, str], *, name_sdk: bool
) -> Compiler:
    clean = {name: value for name, value in environ.items() if not (name in LISTS or PROMPT_VARIABLE.fullmatch(name))}
    # Left to itself it takes the newest SDK, whole or not.
    arguments = " ".join(["x64", *([sdk.version] if name_sdk else []), f"-vcvars_ver={toolset.version}"])
    effect = cmd.effect_of([instance.vcvarsall], arguments, {**clean, "VSCMD_SKIP_SENDTELEMETRY": "1"})
    check_effect(effect, toolset)
    # Its own notes of how to undo itself would hold our short PATH.
    values = {name: value for name, value in effect.values.items() if not name.startswith("__")}
    paths = {**{name: cmd.split(values.pop(name, "")) for name in LISTS}, "PATH": effect.path}
    essential = [os.path.dirname(toolset.cl), *sdk.folders("bin")]
    needed = {
        "PATH": essential,
        "INCLUDE": [os.path.join(toolset.path, "include"), *sdk.folders("Include")],
        "LIB": [os.path.join(toolset.path, "lib", "x64"), *sdk.folders("Lib")],
    }
    for name, (own, *of_sdk) in needed.items():
        # It leaves the SDK out in silence where a policy forbids reg.exe.
        given = {cmd.plain(folder): folder for folder in (own, *paths[name], *of_sdk)}
        paths[name] = list(given.values())
    paths = {name: folders for name, folders in paths.items() if folders}
    return Compiler(toolset.version, toolset.cl, values, paths, essential, _stamps(instance, toolset, sdk))


def _describe(instance: Instance, toolset: Toolset) -> str:
    return toolset.version + (" incomplete" if toolset.missing or not os.path.isfile(instance.vcvarsall) else "")


def _key(choices: list[tuple[Instance, Toolset]], sdks: list[Sdk]) -> dict[str, int]:
    sdk = best_sdk(sdks)
    return {path: time for pair in choices if sdk for path, time in _stamps(*pair, sdk).items()}


def _stamps(instance: Instance, toolset: Toolset, sdk: Sdk) -> dict[str, int]:
    watched = [
        toolset.cl,
        os.path.dirname(toolset.path),
        instance.vcvarsall,
        os.path.join(os.path.dirname(instance.vcvarsall), "Microsoft.VCToolsVersion.default.txt"),
        os.path.join(instance.path, "Common7", "Tools", "VsDevCmd.bat"),
        sdk.folders("Include")[0],
    ]
    return {path: os.stat(path).st_mtime_ns for path in watched if os.path.exists(path)}
