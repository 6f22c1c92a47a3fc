"""From a signature's hit to a finding whose fix fits the situation: our command first, then the fix by hand."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from provisioner.explain.commands import keeping_python, new_environment
from provisioner.explain.facts import facts_near, stack_of, with_dots
from provisioner.explain.log import Log
from provisioner.explain.search import Hit
from provisioner.explain.situation import Situation, quoted, situation_at
from provisioner.findings import Finding
from provisioner.redact import printable
from provisioner.rules import architectures
from provisioner.rules.causes import causes
from provisioner.rules.cuda import nearest_release, release
from provisioner.rules.judge import judge
from provisioner.rules.msvc import known_toolsets
from provisioner.rules.stack import Stack
from provisioner.rules.tables import span
from provisioner.rules.versions import dotted

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_OPTIONAL = re.compile(r"\[\[(.*?)\]\]")
_LABELS = {"torch": "torch", "torch_cuda": "torch's CUDA", "gcc": "gcc", "msvc": "MSVC", "cuda": "CUDA toolkit"}


def finding_for(log: Log, hit: Hit, *, commands: bool = True) -> Finding:
    case, cause = hit.case, causes()[hit.case.cause]
    situation = situation_at(log, hit.start)
    facts = {**facts_near(log, hit.start), **with_dots(hit.values), **_words_for(situation)}
    # The torch that pip fetched for one build says nothing of the user's.
    throw_away = "throw_away" in situation.traits and situation.step == "build"
    stack = stack_of({name: fact for name, fact in facts.items() if not (throw_away and name.startswith("torch"))})
    facts |= _remedies(stack)
    wordings = (*_fitting(case.when, situation), case.fix, *_fitting(cause.when, situation), cause.fix)
    fixes = [next(filter(None, (_fill(wording, facts) for wording in wordings)))]
    if throw_away and "--no-build-isolation" not in fixes[0] and cause.mended_by:
        fixes[0] += "; and add --no-build-isolation, since this build used a throw-away torch instead of yours"
    if commands:
        mended_by = cause.mended_by if case.mended_by is None else case.mended_by
        keeping = keeping_python(mended_by, situation, stack)
        new = new_environment(mended_by, case, situation, stack)
        if keeping:
            fixes = [keeping, _remark(mended_by, situation), f"or by hand: {fixes[0]}"]
        if new and not keeping and mended_by:
            fixes = [new, f"or by hand: {fixes[0]}"]
        elif new:
            fixes.append(f"or, in a new environment: {new}")
    ruled = [finding.evidence for finding in judge(stack) if finding.cause == cause.id]
    return Finding(
        cause=cause.id,
        summary=printable(_fill(case.summary, facts) or cause.summary),
        evidence=printable("\n".join(filter(None, [str(log.line(hit.start)), *ruled, _seen(stack, facts)]))),
        fix=printable("\n".join(filter(None, fixes))),
    )


def _words_for(situation: Situation) -> dict[str, str]:
    words = {
        "pip": situation.pip,
        "distribution": situation.package,
        "target": quoted(situation.target),
        "force_build": situation.force_build,
    }
    return {name: word for name, word in words.items() if word}


def _fitting(wordings: Mapping[str, str], situation: Situation) -> Iterator[str]:
    return (wording for trait, wording in wordings.items() if trait in situation.traits)


def _remark(mended_by: str, situation: Situation) -> str:
    """What the command leaves for the user to know."""
    if situation.step == "jit" and mended_by == "port":
        return "(in the folder of the sources; without --write it only shows the edits)"
    if situation.step == "jit":
        return "" if situation.script else "(then run your program in that shell)"
    return "(in the folder that has the package's setup.py)" if situation.target == "." else ""


@cache
def _remedies(stack: Stack) -> Mapping[str, str]:
    """The versions that the rules would accept beside those in the log, for the wording of a fix."""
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


def _fill(text: str, facts: Mapping[str, str]) -> str:
    """Empty if the text needs a fact that the log lacks. A part in [[ ]] is dropped on its own."""

    def known(part: str) -> str:
        return part if all(name in facts for name in _PLACEHOLDER.findall(part)) else ""

    return _PLACEHOLDER.sub(lambda match: facts[match[1]], known(_OPTIONAL.sub(lambda match: known(match[1]), text)))


def _seen(stack: Stack, facts: Mapping[str, str]) -> str:
    parts = [f"{label} {dotted(getattr(stack, name))}" for name, label in _LABELS.items() if getattr(stack, name)]
    parts += [facts["nvcc"]] if "nvcc" in facts else []
    return f"read from the log: {', '.join(parts)}" if parts else ""
