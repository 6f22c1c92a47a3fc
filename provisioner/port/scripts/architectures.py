"""GPU architectures that a build script fixes, in nvcc's flags or in torch's list."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from provisioner.port.edits import Occurrence, Splice
from provisioner.port.scripts.script import Builders, Script
from provisioner.port.table import Rule, rule_table, system_of
from provisioner.rules.architectures import Architecture, cudas_for, torch_accepts
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import Span, Version, dotted, undotted, version
from provisioner.scan.python import Text

FLAGS = re.compile(r"\s*(?:[-/]|arch=|sm_[0-9]|compute_[0-9])")
"""The start of a string that holds compiler flags."""

_ARCHITECTURE = re.compile(r"\b(?:sm|compute)_([0-9]{2,3})([af]?)\b(?!\.)")
_LISTED = re.compile(r"\b([0-9]{1,2})\.?([0-9])([af]?)\b")
_LISTS = ("TORCH_CUDA_ARCH_LIST", "CMAKE_CUDA_ARCHITECTURES", "CUDA_ARCHITECTURES")
_OPTION = r"(?:--?gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)"
_WHOLE_FLAG = re.compile(rf"{_OPTION}[= ](?:arch=compute|sm|compute)_[\w=,\[\]]+ ?")
_CODE_OPTION = re.compile(r"(?<!\S)(?:-code|--gpu-code)\b")
_PTX = re.compile(r"\+PTX|\bcode=\S*compute_|(?:-arch|architecture)[= ]|^(?:sm|compute)_")
_COMPUTED = re.compile(r"(?:compute|sm)_(?:$|[{%])")
# No stack has an older CUDA, so to ask for this one says nothing.
_ANY_CUDA = (11, 0)
_AMPERE, _RTX_50 = (8, 0), (12, 0)


@dataclass(frozen=True)
class _FixedArchitecture:
    text: Text
    capability: Version
    suffix: str

    @property
    def cudas(self) -> Span:
        cudas = cudas_for(self.capability) or Span()
        return replace(cudas, low=max(cudas.low, version(rule_table()["suffix"].get(self.suffix, ""))))

    def refused(self, stack: Stack) -> bool:
        by_nvcc = stack.cuda not in self.cudas if stack.cuda else bool(self.cudas.high)
        return by_nvcc or (self.text.given_to in _LISTS and not torch_accepts(stack, self.capability))


def fixed_architectures(builders: Builders, script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    """Take out those that nvcc refuses. If the rest leave a GPU without code, all go, so that torch passes its own."""
    fixed = [entry for text in script.texts if (text.systems or text.maybe) for entry in _find_fixed(text)]
    if stack.platform:
        fixed = [entry for entry in fixed if system_of(stack) in entry.text.systems or not entry.text.systems]
    sure = [entry for entry in fixed if entry.text.systems]
    unwanted = {entry for entry in sure if entry.refused(stack) and not entry.suffix}
    kept = [entry for entry in fixed if entry not in unwanted]
    # Code for sm_90a is written for that GPU, and a script that computes architectures has a plan of its own.
    deliberate = any(entry.suffix for entry in fixed) or any(_COMPUTED.search(text.value) for text in script.texts)
    lacking = bool(sure and kept) and not deliberate and not _serves_gpus(kept, stack)
    if lacking and stack.gpus:
        unwanted.update(entry for entry in kept if builders.by_torch(entry.text))
    changes = tuple(map(script.source.change, _plan_removal(script, fixed, unwanted) or ()))
    for entry in sure:
        text, name = entry.text, f"architecture {dotted(entry.capability)}{entry.suffix}"
        mended = bool(changes) and entry in unwanted
        variants = _limits(rule, entry.cudas)
        if not any(limit.applies(stack) for limit in variants) and (mended or lacking):
            variants = [*variants, rule if mended else _as_warning(rule)]
        for variant in variants:
            place = script.source.occurrence(variant, *script.text_span(text), text.systems, found=name)
            yield replace(place, changes=changes if mended else ())


@cache
def _as_warning(rule: Rule) -> Rule:
    return replace(rule, effect="may break")


@cache
def _limits(rule: Rule, cudas: Span) -> list[Rule]:
    """Return the rule as a limit on CUDA, for each end of the releases that know an architecture."""
    limits = []
    if cudas.high:
        why = f"{{}} is fixed, and nvcc after {dotted(cudas.high)} refuses it; remove it"
        limits.append(replace(rule, subject="cuda", allowed=Span(high=cudas.high), why=why, cause="nvcc-dropped-arch"))
    if cudas.low > _ANY_CUDA:
        why = f"{{}} is fixed, and nvcc before {dotted(cudas.low)} does not know it"
        limits.append(replace(rule, subject="cuda", allowed=Span(cudas.low), why=why, cause="nvcc-too-old-for-gpu"))
    return limits


def _find_fixed(text: Text) -> list[_FixedArchitecture]:
    found: list[tuple[Version, str]] = []
    if text.given_to in _LISTS:
        found = [((int(major), int(minor)), suffix) for major, minor, suffix in _LISTED.findall(text.value)]
    elif FLAGS.match(text.value) and not re.match(r"\s*(?:/|-[DIL])", text.value):
        found = [(undotted(digits), suffix) for digits, suffix in _ARCHITECTURE.findall(text.value)]
    return [_FixedArchitecture(text, capability, suffix) for capability, suffix in dict.fromkeys(found)]


def _serves_gpus(fixed: Sequence[_FixedArchitecture], stack: Stack) -> bool:
    """Tell whether the stack's GPUs, or else a recent one, get code. PTX will do where the list may be a minimum."""
    built = {Architecture(entry.capability, ptx=bool(_PTX.search(entry.text.value))) for entry in fixed}
    oldest = min(architecture.capability for architecture in built)
    gpus = stack.gpus or (Gpu(capability=_RTX_50),)
    is_floor = any(gpu.capability < oldest for gpu in gpus) if stack.gpus else oldest >= _AMPERE
    if is_floor and any(architecture.ptx for architecture in built):
        return True
    return all(any(architecture.has_code_for(gpu) for architecture in built) for gpu in gpus)


def _plan_removal(
    script: Script, fixed: Sequence[_FixedArchitecture], unwanted: set[_FixedArchitecture]
) -> list[Splice] | None:
    """Return what takes out the unwanted architectures and no other, or None where that cannot be done."""
    staying: dict[Text, set[Version]] = {}
    for entry in set(fixed) - unwanted:
        staying.setdefault(entry.text, set()).add(entry.capability)
    # -code has no meaning without its -arch.
    if any(_CODE_OPTION.search(f"{_previous_string(script, text)} {text.value}") for text in staying):
        return None
    nodes: list[ast.AST] = []
    within: list[Splice] = []
    for text in dict.fromkeys(entry.text for entry in fixed if entry in unwanted):
        if not text.node:
            return None
        before, parent = script.previous.get(text.node), script.parents.get(text.node)
        span, stay = script.text_span(text), staying.get(text, set())
        if text.given_to in _LISTS and stay:
            names = [
                name
                for name in re.split("[; ]", text.value)
                if _parse_list(name).isdisjoint(_parse_list(text.value) - stay)
            ]
            within.append((*span, json.dumps(";".join(filter(None, names)))))
            if isinstance(parent, ast.JoinedStr):
                return None
        elif text.given_to in _LISTS:
            if not isinstance(parent, ast.Assign) or not ast.unparse(parent.targets[0]).endswith("']"):
                return None
            nodes.append(parent)
        elif _WHOLE_FLAG.fullmatch(text.value) and not stay:
            nodes.append(text.node)
        elif before and before.node and _WHOLE_FLAG.fullmatch(f"{before.value} {text.value}") and not stay:
            nodes += [before.node, text.node]
        elif not _ARCHITECTURE.search(_WHOLE_FLAG.sub("", text.value)) and _is_split(script, text.node):
            for flag in _WHOLE_FLAG.finditer(script.source.text, *span):
                named = {undotted(digits) for digits, _ in _ARCHITECTURE.findall(flag[0])}
                if named & stay and named - stay:
                    return None
                within += [] if named & stay else [(*flag.span(), "")]
        else:
            return None
    splices = script.removal(nodes)
    return None if splices is None else splices + within


def _parse_list(text: str) -> set[Version]:
    return {(int(major), int(minor)) for major, minor, _ in _LISTED.findall(text)}


def _previous_string(script: Script, text: Text) -> str:
    return before.value if text.node and (before := script.previous.get(text.node)) else ""


def _is_split(script: Script, node: ast.AST) -> bool:
    parent = script.parents.get(node)
    return isinstance(parent, ast.Attribute) and parent.attr == "split"
