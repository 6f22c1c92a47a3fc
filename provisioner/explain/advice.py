"""Turn a matched signature into a finding, with a command that fits the user's situation."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from provisioner.explain.log import Log
from provisioner.explain.signatures import Case, Hit
from provisioner.explain.situation import (
    NOWHERE,
    Situation,
    Surroundings,
    facts_near,
    quoted,
    situation_at,
    stack_of,
    with_dots,
)
from provisioner.findings import Finding, errors
from provisioner.redact import printable
from provisioner.rules import architectures
from provisioner.rules.cuda import nearest_release, release
from provisioner.rules.judge import judge
from provisioner.rules.msvc import known_toolsets
from provisioner.rules.stack import Stack
from provisioner.rules.tables import causes, span
from provisioner.rules.torch import conda_forge_builds, oldest_created, pytorch_channel_builds
from provisioner.rules.versions import dotted

_OLDEST_PYTHON = (3, 8)
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_OPTIONAL = re.compile(r"\[\[(.*?)\]\]")
_LABELS = {"torch": "torch", "torch_cuda": "torch's CUDA", "gcc": "gcc", "msvc": "MSVC", "cuda": "CUDA toolkit"}


def _fix_command(cause: str, mended_by: str, situation: Situation, seen: Stack) -> str:
    """Return the `fix` command where it finds by itself what the log does not tell, or ""."""
    has_target = mended_by == "toolchain" and situation.target and cause != "inconclusive"
    is_import = situation.step == "import" and not has_target and (mended_by == "toolchain" or causes()[cause].repaired)
    if not (is_import or causes()[cause].repaired == "torch"):
        return ""
    words = ["provision fix --python", quoted(situation.python or "python")]
    words += [f"--gpu {dotted(gpu.capability)}" for gpu in seen.gpus if cause == "torch-too-old-for-gpu"]
    return " ".join([*words, *([f"--entry {quoted(situation.entry)}"] if is_import and situation.entry else [])])


def _command_for_same_python(cause: str, mended_by: str, situation: Situation, seen: Stack) -> str:
    """Return the command that keeps the user's Python, or "" if none would mend it."""
    if fix := _fix_command(cause, mended_by, situation, seen):
        return fix
    if mended_by not in ("toolchain", "port") or not _torch_is_sound(seen):
        return ""
    python = quoted(situation.python or "python")
    if situation.step == "jit":
        if mended_by == "port":
            # A package that compiles itself keeps its sources and flags where port does not look.
            return "" if "installed_sources" in situation.traits else "provision port --write"
        if situation.script:
            return f"provision run --python {python} python {quoted(situation.script)}"
        return f"provision shell --python {python}"
    if not situation.target:
        return f"provision shell --python {python}" if situation.step == "build" else ""
    # Code that was written on Linux would stop at its next error.
    ports = mended_by == "port" or cause == "inconclusive" or {"windows", "folder"} <= situation.traits
    return f"provision build --python {python}{' --port' * ports} {quoted(situation.target)}"


def _command_for_new_environment(mended_by: str, case: Case, situation: Situation, seen: Stack) -> str:
    """Return the `create` command for a repository, or "" if the rules allow no stack.

    Only the resolver knows what the channels offer, so this names no version but a limit that the fault sets.
    """
    in_repository = "folder" in situation.traits or (situation.step == "jit" and "triton" not in situation.traits)
    if not (mended_by or case.package) or not in_repository or "embedded" in situation.traits:
        return ""
    # A dropped architecture is more often a leftover in setup.py than the user's GPU.
    gpus = () if case.cause == "nvcc-dropped-arch" else seen.gpus
    port = mended_by == "port" and situation.step == "build"
    cudas, torches = span("" if port else case.cuda), span("" if port else case.torch)
    if mended_by == "port" and not (port or cudas.high or torches.high):
        return ""
    stacks = _valid_stacks(Stack(platform=seen.platform, gpus=gpus))
    fitting = [stack for stack in stacks if stack.cuda in cudas and stack.torch in torches]
    if not fitting or not all(architectures.cudas_for(gpu.capability) for gpu in gpus):
        return ""
    options = [] if situation.step == "jit" else ["--build"]
    options += ["--port"] if port else []
    options += [f"--cuda {max(stack.cuda[0] for stack in fitting)}"] if cudas.high else []
    options += [f"--torch {dotted(max(stack.torch for stack in fitting))}"] if torches.high else []
    options += [f"--gpu {dotted(gpu.capability)}" for gpu in gpus]
    options += [f"--with {case.package}"] if case.package else []
    return " ".join(["provision create", *options])


def _torch_is_sound(seen: Stack) -> bool:
    """Tell whether some toolchain fits the torch in the log, as far as the log tells."""
    if seen.torch_cpu_only or (seen.torch and seen.torch < oldest_created()):
        return False
    if seen.python and seen.python < _OLDEST_PYTHON:
        return False
    if seen.torch_cuda and seen.torch_cuda < min(cuda for _, cuda in pytorch_channel_builds()):
        return False
    matched = Stack(platform=seen.platform, torch=seen.torch, torch_cuda=seen.torch_cuda, cuda=seen.torch_cuda)
    return not errors(judge(replace(matched, gpus=seen.gpus)))


@cache
def _valid_stacks(base: Stack) -> list[Stack]:
    """Return the known builds of torch that `create` supports and that no rule objects to."""
    builds = {(torch[:2], cuda) for torch, cuda in pytorch_channel_builds()}
    builds |= set(conda_forge_builds(windows=base.windows))
    stacks = (replace(base, torch=torch, cuda=cuda, torch_cuda=cuda) for torch, cuda in builds)
    return [stack for stack in stacks if not judge(stack)]


def finding_for(log: Log, hit: Hit, *, commands: bool = True, here: Surroundings = NOWHERE) -> Finding:
    """Word a hit as a finding. With `commands`, its fix starts with a provision command where one fits."""
    case, cause = hit.case, causes()[hit.case.cause]
    situation = situation_at(log, hit.start, here)
    facts = {**facts_near(log, hit.start), **with_dots(hit.values), **_situation_facts(situation)}
    # The torch that pip fetched for one build says nothing of the user's.
    throw_away = "throw_away" in situation.traits and situation.step == "build"
    stack = stack_of({name: fact for name, fact in facts.items() if not (throw_away and name.startswith("torch"))})
    facts |= _suggest_versions(stack)
    wordings = (*_wordings_for(case.when, situation), case.fix, *_wordings_for(cause.when, situation), cause.fix)
    fixes = [next(filter(None, (_fill_in(wording, facts) for wording in wordings)))]
    if throw_away and "--no-build-isolation" not in fixes[0] and cause.mended_by:
        fixes[0] += "; and add --no-build-isolation, since this build used a throw-away torch instead of yours"
    if commands:
        mended_by = cause.mended_by if case.mended_by is None else case.mended_by
        keeping = _command_for_same_python(cause.id, mended_by, situation, stack)
        new = _command_for_new_environment(mended_by, case, situation, stack)
        if keeping:
            fixes = [keeping, _remark(keeping, situation), f"or by hand: {fixes[0]}"]
        if new and not keeping and mended_by:
            fixes = [new, f"or by hand: {fixes[0]}"]
        elif new:
            fixes.append(f"or, in a new environment: {new}")
    ruled = [finding.evidence for finding in judge(stack) if finding.cause == cause.id]
    return Finding(
        cause=cause.id,
        summary=printable(_fill_in(case.summary, facts) or cause.summary),
        evidence=printable(
            "\n".join(filter(None, [str(log.line(hit.start)), *ruled, _describe_versions(stack, facts)]))
        ),
        fix=printable("\n".join(filter(None, fixes))),
    )


def _situation_facts(situation: Situation) -> dict[str, str]:
    words = {
        "pip": situation.pip,
        "distribution": situation.package,
        "target": quoted(situation.target),
        "force_build": situation.force_build,
    }
    return {name: word for name, word in words.items() if word}


def _wordings_for(wordings: Mapping[str, str], situation: Situation) -> Iterator[str]:
    return (wording for trait, wording in wordings.items() if trait in situation.traits)


def _remark(command: str, situation: Situation) -> str:
    """Return a note to print below the command, or ""."""
    if command.startswith("provision port"):
        return "(in the folder of the sources; without --write it only shows the edits)"
    if command.startswith("provision shell"):
        is_jit = situation.step == "jit"
        return (
            f"(then {'run your program' if is_jit else 'install it again, with --no-build-isolation,'} in that shell)"
        )
    return "(in the folder that has the package's setup.py)" if command.endswith(" .") else ""


@cache
def _suggest_versions(stack: Stack) -> Mapping[str, str]:
    """Return the versions that the rules would accept beside those in the log, for the wording of a fix."""
    found = {}
    for gpu in stack.gpus:
        found["cudas"] = str(architectures.cudas_for(gpu.capability) or "")
        best = architectures.target(stack, gpu)
        found["fallback"] = dotted(best) if best and best != gpu.capability else ""
    if release(stack.cuda):
        compiler = Stack(platform=stack.platform, cuda=stack.cuda)
        newest = span(nearest_release(stack.cuda)["gcc"]).high[0]
        found["good_gcc"] = next(
            (str(gcc) for gcc in range(newest, 0, -1) if not judge(replace(compiler, gcc=(gcc,)))), ""
        )
        toolsets = (toolset for toolset in reversed(known_toolsets()) if not judge(replace(compiler, msvc=toolset)))
        found["good_msvc"] = dotted(next(toolsets, ()))
    found["python_tag"] = "cp{}{}".format(*stack.python) if stack.python else ""
    found["cuda_major"] = dotted(stack.cuda[:1])
    return {name: value for name, value in found.items() if value}


def _fill_in(text: str, facts: Mapping[str, str]) -> str:
    """Fill in a wording's {facts}, or return "" if the log lacks one. A part in [[ ]] is dropped on its own."""

    def known(part: str) -> str:
        return part if all(name in facts for name in _PLACEHOLDER.findall(part)) else ""

    return _PLACEHOLDER.sub(lambda match: facts[match[1]], known(_OPTIONAL.sub(lambda match: known(match[1]), text)))


def _describe_versions(stack: Stack, facts: Mapping[str, str]) -> str:
    parts = [f"{label} {dotted(getattr(stack, name))}" for name, label in _LABELS.items() if getattr(stack, name)]
    parts += [facts["nvcc"]] if "nvcc" in facts else []
    return f"read from the log: {', '.join(parts)}" if parts else ""
