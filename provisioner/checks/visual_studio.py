"""Check that this Windows machine can build a stack, and say what to install if not."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from provisioner.findings import Finding, errors, errors_first
from provisioner.portable import vcvars
from provisioner.portable.plan import Problem
from provisioner.portable.visual_studio import Instance, Sdk, Toolset, find_instances, find_sdks, installer_folder
from provisioner.rules.cuda import releases
from provisioner.rules.judge import judge
from provisioner.rules.msvc import (
    CORE_COMPONENT,
    Installation,
    component_for,
    install_build_tools,
    msvc_within_limits,
    new_build_tools,
    sdk_component,
    toolset_range,
)
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Span, Version, dotted, version

_ELEVATED = "in a cmd.exe run as administrator"


@dataclass(frozen=True, kw_only=True)
class _Studios:
    """The Visual Studios on this machine, and those of their toolsets that suit a stack."""

    stack: Stack
    environ: Mapping[str, str]
    allowed: Span
    """The stack's range, or the one toolset that the user has named."""
    named: bool
    instances: list[Instance]
    choices: list[tuple[Instance, Toolset]]


def chosen_toolset(stack: Stack, environ: Mapping[str, str]) -> Version:
    """Return the toolset that activation will use on this machine, or () if none fits."""
    try:
        choices = _find_studios(stack, environ).choices
    except Problem:
        return ()
    return version(choices[0][1].version) if choices else ()


def msvc_findings(
    stack: Stack, environ: Mapping[str, str], *, alternatives: Callable[[Version], str] | None = None
) -> list[Finding]:
    """Find what keeps this machine from compiling for the stack. On Windows this runs vcvarsall.bat once.

    `alternatives` gives the command for a stack that suits an installed toolset, or "" if there is none.
    """
    try:
        studios = _find_studios(stack, environ)
    except Problem as problem:
        return [Finding(cause="bad-input", summary=str(problem), fix=f"correct or remove {vcvars.CHOICE}")]
    sdks = find_sdks(environ)
    sdk = vcvars.best_sdk(sdks)
    if studios.choices:
        found = list(_check_chosen_toolset(studios))
    else:
        found = [_report_no_toolset(studios, alternatives, with_sdk=not sdk)]
    # With no Visual Studio at all, the one command installs the SDK too.
    if (studios.instances and not sdk) or (sdk and sdk.hollow):
        found.append(_report_no_sdk(studios, sdks))
    if sys.platform == "win32" and not errors(found):
        failure = _vcvars_failure(tuple(studios.choices), tuple(sdks), tuple(environ.items()))
        if failure:
            summary = "Visual Studio cannot set up its own compiler"
            fix = _describe_installation(studios, _plan_repair(studios.choices[0][0]))
            found.append(Finding(cause="msvc-env-not-activated", summary=summary, evidence=failure, fix=fix))
    return errors_first(found)


def needed_installation(stack: Stack, environ: Mapping[str, str]) -> Installation | None:
    """Return the one run of Microsoft's installer that brings the toolset and the SDK that this machine lacks."""
    try:
        studios = _find_studios(stack, environ)
    except Problem:
        return None
    with_sdk = not vcvars.best_sdk(find_sdks(environ))
    if studios.choices:
        return _plan_sdk(studios.choices[0][0]) if with_sdk else None
    return _plan_toolset(studios, with_sdk=with_sdk)


def _find_studios(stack: Stack, environ: Mapping[str, str]) -> _Studios:
    wanted = version(vcvars.wanted_toolset(environ))
    allowed = Span(wanted, wanted) if wanted else toolset_range(stack)
    instances = find_instances(environ)
    choices = vcvars.usable(instances, dotted(allowed.low), dotted(allowed.high))
    return _Studios(
        stack=stack, environ=environ, allowed=allowed, named=bool(wanted), instances=instances, choices=choices
    )


@cache
def _vcvars_failure(
    choices: tuple[tuple[Instance, Toolset], ...], sdks: tuple[Sdk, ...], variables: tuple[tuple[str, str], ...]
) -> str:
    """Return why vcvarsall.bat fails. A run takes seconds, and `provision list` asks for every stack."""
    try:
        vcvars.first_working(list(choices), list(sdks), {name.upper(): value for name, value in variables})
    except Problem as problem:
        return str(problem)
    return ""


def _check_chosen_toolset(studios: _Studios) -> Iterator[Finding]:
    instance, toolset = studios.choices[0]
    if studios.named:
        for finding in _find_objections(studios.stack, toolset):
            yield replace(finding, severity="warning", summary=f"{finding.summary}; {vcvars.CHOICE} asks for it")
    if toolset.hollow:
        yield Finding(
            cause="msvc-missing",
            severity="warning",
            summary=f"MSVC {toolset.version} seems to have no headers",
            evidence=f"{os.path.join(toolset.path, 'include')} is empty",
            fix=_describe_installation(studios, _plan_repair(instance)),
        )


def _find_objections(stack: Stack, toolset: Toolset) -> list[Finding]:
    number, allowed = version(toolset.version)[:2], toolset_range(stack)
    found = list(msvc_within_limits(replace(stack, msvc=number)))
    if not found and number not in allowed:
        cause = "msvc-too-new" if allowed.above(number) else "msvc-too-old"
        summary = f"MSVC {dotted(number)} is outside {allowed}, the range for this build of torch"
        found = [Finding(cause=cause, severity="warning", summary=summary)]
    return found


def _report_no_toolset(studios: _Studios, alternatives: Callable[[Version], str] | None, *, with_sdk: bool) -> Finding:
    stack, allowed = studios.stack, studios.allowed
    whole = [toolset for _, toolset in vcvars.usable(studios.instances, "", "")]
    unsuited = [] if _find_damaged_instance(studios) or studios.named else whole
    objections = [finding for toolset in unsuited for finding in _find_objections(stack, toolset)]
    fixes = [_describe_installation(studios, _plan_toolset(studios, with_sdk=with_sdk))]
    if studios.named:
        fixes.append(f"or remove {vcvars.CHOICE}")
    else:
        fixes += _suggest_other_stack(stack, whole, alternatives)
        fixes += [
            f"or, as the limit is not confirmed, try what is installed: set {vcvars.CHOICE}={toolset.version}"
            for toolset in whole
            if not errors(_find_objections(stack, toolset))
        ][:1]
    lines = [f"{vcvars.CHOICE} asks for {allowed}" if studios.named else f"this stack needs a toolset from {allowed}"]
    for instance in studios.instances:
        lines += [
            f"{instance.name} at {instance.path}",
            *(f"  {line}" for line in _describe_toolsets(studios, instance)),
        ]
    return Finding(
        cause=objections[0].cause if objections else "msvc-missing",
        summary=f"no installed MSVC toolset can build for CUDA {dotted(stack.cuda[:2])}"
        if studios.instances
        else "neither Visual Studio nor its Build Tools are installed",
        evidence="\n".join(lines),
        fix="\n".join(fixes),
    )


def _describe_toolsets(studios: _Studios, instance: Instance) -> Iterator[str]:
    if not instance.toolsets:
        yield "has no C++ tools"
    elif not os.path.isfile(instance.vcvarsall):
        yield f"lacks {os.path.relpath(instance.vcvarsall, instance.path)}"
    for toolset in instance.toolsets:
        reasons = [f"lacks {', '.join(toolset.missing)}"] if toolset.missing else []
        for finding in _find_objections(studios.stack, toolset):
            reasons.append(f"{finding.summary}: {finding.evidence}" if finding.evidence else finding.summary)
        for reason in reasons or ["suits this stack"]:
            yield f"{toolset.version}: {reason}"


def _suggest_other_stack(
    stack: Stack, whole: list[Toolset], alternatives: Callable[[Version], str] | None
) -> list[str]:
    for number in dict.fromkeys(version(toolset.version)[:2] for toolset in whole):
        command = alternatives(number) if alternatives else _command_by_rules(stack, number)
        if command:
            unchecked = "" if alternatives else ", if `provision list` offers it"
            return [f"or keep MSVC {dotted(number)} and change the stack{unchecked}: {command}"]
    return []


def _command_by_rules(stack: Stack, toolset: Version) -> str:
    """Return the command for the nearest CUDA that takes the toolset, the GPUs and the driver."""
    machine = Stack(platform=stack.platform, gpus=stack.gpus, driver=stack.driver, driver_cuda=stack.driver_cuda)
    if toolset in toolset_range(replace(machine, cuda=stack.cuda)):
        return ""  # It is torch that refuses it.
    known = releases()
    here = sum(release < stack.cuda[:2] for release in known)
    for cuda in sorted(known, key=lambda release: abs(known.index(release) - here)):
        other = replace(machine, cuda=cuda)
        if toolset in toolset_range(other) and not errors(judge(other)):
            return f"provision update --cuda {dotted(cuda)}"
    return ""


def _report_no_sdk(studios: _Studios, sdks: list[Sdk]) -> Finding:
    instance = studios.choices[0][0] if studios.choices else next(iter(studios.instances), None)
    lines = [
        f"{sdk.version} at {sdk.root}: " + (f"lacks {', '.join(sdk.missing)}" if sdk.missing else "has no headers")
        for sdk in sdks
    ]
    return Finding(
        cause="windows-sdk-missing",
        severity="warning" if vcvars.best_sdk(sdks) else "error",
        summary=f"no {'whole ' if sdks else ''}Windows SDK is installed",
        evidence="\n".join(lines) or "the compiler takes corecrt.h and the system's libraries from it",
        fix=_describe_installation(studios, instance and _plan_sdk(instance)),
    )


def _find_damaged_instance(studios: _Studios) -> Instance | None:
    """Return the instance that has a fitting toolset, for when no toolset is usable."""
    holding = (
        instance
        for instance in studios.instances
        if any(version(toolset.version) in studios.allowed for toolset in instance.toolsets)
    )
    return next(holding, None)


def _plan_toolset(studios: _Studios, *, with_sdk: bool) -> Installation | None:
    """Repair a fitting toolset, or add one to an instance that offers it, or else install new Build Tools."""
    if damaged := _find_damaged_instance(studios):
        return _plan_repair(damaged)
    for instance in studios.instances:
        if component := component_for(studios.allowed, instance.year):
            ids = [] if os.path.isfile(instance.vcvarsall) else [CORE_COMPONENT]
            ids += [component.id, *([sdk_component(instance.year)] if with_sdk else [])]
            return replace(
                _plan_repair(instance), verb="modify", components=tuple(dict.fromkeys(ids)), toolset=component.toolset
            )
    return new_build_tools(studios.allowed)


def _plan_sdk(instance: Instance) -> Installation:
    return replace(_plan_repair(instance), verb="modify", components=(sdk_component(instance.year),))


def _plan_repair(instance: Instance) -> Installation:
    return Installation(verb="repair", product=instance.name, folder=instance.path, channel=instance.channel)


def _describe_installation(studios: _Studios, installation: Installation | None) -> str:
    """Say how to make an installation by hand."""
    if not installation or installation.verb == "install":
        return install_build_tools(studios.allowed)
    words = " ".join(f'"{word}"' if word == installation.folder else word for word in installation.arguments)
    return f'{installation.action}, {_ELEVATED}:\n  "{installer_folder(studios.environ)}\\setup.exe" {words}'
