"""Resolve a request, then fit as much as possible of what the sources need, and warn of the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from provisioner.findings import Finding
from provisioner.resolve import conflicts
from provisioner.resolve.conflicts import Command
from provisioner.resolve.consent import Ask
from provisioner.resolve.constraints import Constraint, Constraints, Part, constraint_of_need
from provisioner.resolve.find import find_conda, find_unblocked, try_find
from provisioner.resolve.request import Request
from provisioner.resolve.search import Blocked, Finder, Resolution, join_with_and
from provisioner.resolve.specs import parse_spec
from provisioner.resolve.trial import CCACHE
from provisioner.rules.architectures import concerns_gpu
from provisioner.rules.stack import COMPANIONS, Need, Stack
from provisioner.rules.versions import Version, dotted


@dataclass(frozen=True)
class Unmet:
    """A need of the sources that the chosen stack does not meet."""

    need: Need
    block: Blocked | None = None
    """Where consent would meet it."""
    rivals: tuple[Need, ...] = ()
    """The needs that were met, and rule this one out."""
    wheels_would_do: bool = False


def unmet_findings(unmet: Sequence[Unmet], found: Resolution, request: Request, command: Command) -> list[Finding]:
    """Warn once of each part that the code needs otherwise, then once of all that is only declared."""
    groups: dict[str, list[Unmet]] = {}
    for miss in sorted(unmet, key=lambda miss: (_only_declared(miss.need), bool(miss.need.package))):
        part = "" if _only_declared(miss.need) else miss.need.package or miss.need.subject
        groups.setdefault(part, []).append(miss)
    findings = [_report_unmet(group, found, request, command) for group in groups.values()]
    fixes = [finding.fix for finding in findings]
    return [replace(finding, fix="") if finding.fix in fixes[:at] else finding for at, finding in enumerate(findings)]


def _drop_repeats(needs: Sequence[Need]) -> list[Need]:
    """Drop repeats: one line can declare a minor and its patch release, and several can set the same limit."""
    distinct: dict[object, Need] = {}
    for need in needs:
        place = (need.path, need.line) if need.declared else need.allowed
        distinct.setdefault((need.subject, need.package, place), need)
    return list(distinct.values())


def _report_unmet(group: Sequence[Unmet], found: Resolution, request: Request, command: Command) -> Finding:
    first, *others = _drop_repeats([miss.need for miss in group])
    lines = [*map(str, others), *(_describe_what_was_chosen(miss, found) for miss in group)]
    lines += [f"it is ruled out because {rival}" for miss in group for rival in miss.rivals]
    fixes = []
    if all(miss.need.liftable for miss in group):
        fixes.append(f"{command(request, '--port')}    # builds a ported copy; `provision port` shows the edits")
    if block := next((miss.block for miss in group if miss.block), None):
        lines.append(f"meeting it needs {join_with_and(block.extra.sources)}")
        if block.failure:
            lines.append(block.failure.findings[0].summary)
        else:
            fixes.append(command(replace(request, cuda=block.extra.cuda), "--yes"))
    if any(miss.wheels_would_do for miss in group):
        fixes.append(command(replace(request, torch_from="wheels")))
    return Finding(
        cause="source-need-unmet",
        severity="warning",
        summary=str(first),
        evidence="\n".join(dict.fromkeys(lines)),
        fix="\nor: ".join(fixes),
    )


def _describe_what_was_chosen(miss: Unmet, found: Resolution) -> str:
    need = miss.need
    if need.package:
        lacking = [name for name, choice in found.choices.items() if need.name not in choice.packages]
        platforms = list(filter(need.applies_to, lacking)) or list(found.choices)
        return f"no build of it fits the stack on {join_with_and(platforms)}"
    chosen = sorted({dotted(getattr(choice.stack, need.subject)[:3]) for choice in found.choices.values()} - {""})
    name = {"cuda": "CUDA", "python": "Python"}.get(need.subject, need.subject)
    return f"the stack has {name} {' and '.join(chosen)}"


def _only_declared(need: Need) -> bool:
    return need.declared and not need.package


@dataclass(frozen=True, kw_only=True)
class Resolved:
    resolution: Resolution
    met: tuple[Need, ...]
    warnings: tuple[Finding, ...]
    """The most serious first."""
    lacking: tuple[str, ...] = ()
    """torchvision or torchaudio, where the sources use one and the stack has none."""
    why_wheels: str = ""
    """Where wheels were not asked for, why conda would not do."""
    missed: tuple[Need, ...] = ()
    """The limits that the stack only comes as near to as it can."""
    preferred: Mapping[str, str] = field(default_factory=dict)
    """Why another torch or Python than the usual one was taken."""


@dataclass(frozen=True, kw_only=True)
class ChosenStack:
    """A chosen stack, and why it was chosen."""

    request: Request
    """As it is to be stored: with the platforms, GPUs and installed toolkit that were left to this machine."""
    outcome: Resolved
    gpus_from: str
    kept: bool
    """Whether the stack is the one that was locked, and was preferred for that."""
    driver_cuda: Version


def resolve(
    finder: Finder,
    constraints: Constraints,
    needs: Sequence[Need],
    ask: Ask,
    command: Command,
    prebuilt: Mapping[str, Sequence[Constraint]] = {},
    kept_pins: Mapping[Version, int] = {},
) -> Resolved:
    """Find a stack. `prebuilt` lists, for each CUDA package, the ways in which a stack would spare compiling it.

    `kept_pins` counts the repository's requirements that each Python can have as they are.
    """
    linux = [platform for platform in constraints.platforms if platform != "win-64"]
    needs = [need for need in needs if any(map(need.applies_to, constraints.platforms))]
    optional = [need for need in needs if need.package and need.package not in COMPANIONS]
    extras = [(parse_spec(need.package), list(filter(need.applies_to, constraints.platforms))) for need in optional]
    extras += [(CCACHE, linux)] if finder.request.ccache else []
    finder.extras = [
        Constraint(kind="package", label=spec.name, spec=spec, platform=platform)
        for spec, where in extras
        for platform in where
    ]

    limits = sorted((need for need in needs if need not in optional), key=_importance)
    found, met, unmet = _fit_needs(finder, constraints, limits, ask, command)
    nearest, settled = _nearest_to(finder, unmet), _with_needs(constraints, met)
    preferred: dict[str, str] = {}
    found, settled = _prefer_python(nearest, settled, found, kept_pins, preferred)
    found = _prefer_prebuilt(nearest, settled, found, prebuilt, preferred)
    why_wheels = _why_wheels(finder, constraints, met) if found.torch_from == "wheels" else ""
    for need in optional:
        where = filter(need.applies_to, constraints.platforms)
        if all(need.name in found.choices[platform].packages for platform in where):
            met.append(need)
        else:
            unmet.append(Unmet(need))
    warnings = unmet_findings(unmet, found, finder.request, command)
    warnings += [replace(failure.findings[0], severity="warning") for failure in finder.unread]
    lacking = dict.fromkeys(miss.need.package for miss in unmet if miss.need.package in COMPANIONS)
    return Resolved(
        resolution=found,
        preferred=preferred,
        missed=tuple(miss.need for miss in unmet if not miss.need.package),
        met=tuple(_drop_repeats(met)),
        warnings=tuple(warnings),
        lacking=tuple(lacking),
        why_wheels=why_wheels,
    )


def _importance(need: Need) -> tuple[bool, int]:
    """Rank needs: the code's before declared ones, and first torch and CUDA, which decide whether it compiles."""
    return _only_declared(need), {"torch": 0, "cuda": 0, "package": 1}.get(need.subject, 2)


def _fit_needs(
    finder: Finder, constraints: Constraints, needs: Sequence[Need], ask: Ask, command: Command
) -> tuple[Resolution, list[Need], list[Unmet]]:
    """Find a stack that meets as many of the needs as it can. Return it, the needs that it meets, and the rest."""

    def attempt(*some: Need, using: Finder = finder) -> Resolution | Blocked | None:
        return try_find(using, _with_needs(constraints, some), ask if using is finder else None)

    whole = attempt(*needs)
    if isinstance(whole, Resolution):
        return whole, list(needs), []
    found = attempt() if needs else whole
    if isinstance(found, Blocked):
        raise conflicts.explain_block(finder, constraints, found, command)
    if not found:
        raise conflicts.explain_no_stack(finder, constraints, command)

    met: list[Need] = []
    unmet: list[Unmet] = []
    for need in needs:
        better = attempt(*met, need)
        if isinstance(better, Resolution):
            found = better
            met.append(need)
        elif block := whole or better:
            # Where all the needs could be met with consent, that is the one thing to say.
            unmet.append(Unmet(need, block=block))
        else:
            without_asking = replace(finder)
            possible = bool(met) and attempt(need, using=without_asking)
            rivals = [other for other in met if possible and not attempt(other, need, using=without_asking)]
            on_wheels = finder.request.torch_from == "conda" and conflicts.solves(
                finder.with_torch_from("wheels"), _with_needs(constraints, [*met, need])
            )
            unmet.append(Unmet(need, rivals=tuple(rivals), wheels_would_do=on_wheels))

    if any(not miss.need.package for miss in unmet):
        found = find_unblocked(_nearest_to(finder, unmet), _with_needs(constraints, met)) or found
    return found, met, unmet


def _nearest_to(finder: Finder, unmet: Sequence[Unmet]) -> Finder:
    """Return a finder that prefers the stacks nearest to the limits that cannot be met."""
    missed = [constraint_of_need(miss.need) for miss in unmet if not miss.need.package]
    return replace(finder, distance=lambda stack: conflicts.distance(stack, missed)) if missed else finder


def _stack(resolution: Resolution) -> Stack:
    return next(iter(resolution.choices.values())).stack


def _suits_gpus_as_well(other: Resolution, found: Resolution) -> bool:
    def strain(resolution: Resolution) -> int:
        return sum(concerns_gpu(finding) for choice in resolution.choices.values() for finding in choice.findings)

    return strain(other) <= strain(found)


def _prefer_python(
    finder: Finder, constraints: Constraints, found: Resolution, kept_pins: Mapping[Version, int], why: dict[str, str]
) -> tuple[Resolution, Constraints]:
    """Move to the Python that keeps the most pins. Return the stack, and the constraints that hold it there."""
    own = _stack(found).python[:2]
    better = [python for python, count in kept_pins.items() if count > kept_pins.get(own, count)]
    for python in sorted(better, key=lambda python: (-kept_pins[python], abs(python[1] - own[1]))):
        exact = constraints.plus(*Constraints.exactly("python", python).items)
        if (other := find_unblocked(replace(finder), exact)) and _suits_gpus_as_well(other, found):
            more = kept_pins[python] - kept_pins[own]
            why["Python"] = f"it keeps {more} more of the repository's pins than {dotted(own)}"
            return other, exact
    fewer = any(count < kept_pins.get(own, 0) for count in kept_pins.values())
    return found, constraints.plus(*Constraints.exactly("python", own).items) if fewer else constraints


def _prefer_prebuilt(
    finder: Finder,
    constraints: Constraints,
    found: Resolution,
    prebuilt: Mapping[str, Sequence[Constraint]],
    why: dict[str, str],
) -> Resolution:
    """Move to a stack for which more packages exist prebuilt, if it meets the same needs and suits the GPUs as well."""
    for name, ways in prebuilt.items():
        if any(way.kind == "torch" and _stack(found).torch in way.span for way in ways):
            constraints = constraints.plus(*(way for way in ways if way.kind == "torch"))
            continue
        others = (find_unblocked(replace(finder), constraints.plus(way)) for way in ways)
        best = max(
            (each for each in others if each and _suits_gpus_as_well(each, found)),
            key=lambda each: _stack(each).torch,
            default=None,
        )
        if not best:
            continue
        # A conda package only showed which stack it is for. Whether it is locked is decided with the requirements.
        parts: dict[Part, Version] = {
            "torch": _stack(best).torch,
            "cuda": _stack(best).cuda[:1],
            "python": _stack(best).python[:2],
        }
        exact = constraints.plus(
            *(each for part, value in parts.items() for each in Constraints.exactly(part, value).items)
        )
        if same := find_unblocked(replace(finder), exact):
            moved = {
                "torch": _stack(same).torch != _stack(found).torch,
                "Python": parts["python"] != _stack(found).python[:2],
            }
            why |= {part: f"{name} exists prebuilt for it" for part in moved if moved[part]}
            found, constraints = same, exact
    return found


def _with_needs(constraints: Constraints, needs: Sequence[Need]) -> Constraints:
    return constraints.plus(*map(constraint_of_need, needs))


def _why_wheels(finder: Finder, constraints: Constraints, met: Sequence[Need]) -> str:
    if finder.request.torch_from:
        return ""
    for count in range(len(met) + 1):
        try:
            if find_conda(finder, _with_needs(constraints, met[:count]), None):
                continue
            without = ""
        except Blocked as block:
            without = f" without {' and '.join(block.extra.sources)}"
        if not count:
            return f"conda has no stack for this request{without}"
        need = met[count - 1]
        what = need.package or f"{need.subject} {need.allowed}"
        return f"conda has no stack with {what}{without} ({need.path}:{need.line})"
    return "conda has no stack that is as near to what the sources need"
