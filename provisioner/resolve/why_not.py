"""When there is no stack: which wants conflict, and the nearest request that does solve."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from provisioner.errors import NoStack, ProvisionError, Unreachable
from provisioner.resolve.blocked import blocked_error, listed
from provisioner.resolve.channels import Channels
from provisioner.resolve.conflict import broken_rules, explain_conflict
from provisioner.resolve.find import find
from provisioner.resolve.finder import Blocked, Finder
from provisioner.resolve.request import Request
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import parse_spec
from provisioner.resolve.trial import Failures
from provisioner.resolve.wants import PARTS, Want, Wants
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version

Command = Callable[..., str]
"""Writes a request, and any more flags, as the command that the user is running."""


def no_stack(finder: Finder, wants: Wants, command: Command) -> NoStack:
    def possible(some: Wants) -> bool:
        try:
            return bool(find(finder, some))
        except Blocked:
            return True

    conflict = _broken_pair(wants) or _conflict(wants, possible)
    finder.failures = failures = Failures()
    possible(conflict)
    finder.failures = Failures()

    named = [want for want in conflict.items if want.kind != "platform"]
    labels = [want.label for want in sorted(named, key=lambda want: want.kind not in PARTS)]
    platforms = " and ".join(conflict.platforms)
    summary = f"no stack has {listed(labels)} on {platforms}" if labels else f"no stack is on offer for {platforms}"
    fixes = [f"change or remove {want.label}" for want in named if want.origin == "manifest"]
    nearest = _nearest(finder, wants)
    if finder.request.toolkit == "system" and not (nearest and nearest.cuda == finder.request.cuda != ()):
        # Another CUDA would be a toolkit to install first, where conda-forge's needs nothing.
        nearest = _nearest_on_forge(finder, wants)
    fixes = [command(nearest), *fixes] if nearest and nearest != finder.request else fixes
    return NoStack(
        summary,
        evidence="\n".join([explain_conflict(finder, conflict, failures), *_unread(finder)]),
        fix="\nor: ".join([*_from_the_other_source(finder, wants, command), *fixes]) or "provision list",
        detail=failures.account,
    )


def blocked(finder: Finder, wants: Wants, block: Blocked, command: Command) -> ProvisionError:
    """Every way forward when the stack needs a channel or an index that we may not or cannot read."""
    request = finder.request
    pinned = replace(request, cuda=request.cuda if len(request.cuda) > 1 else block.extra.cuda)
    other = _from_the_other_source(finder, wants, command)
    nearest = None if other else _nearest_on_forge(finder, wants)
    return blocked_error(
        block,
        wants,
        "" if block.failure else command(request, "--yes"),
        command(replace(pinned, toolkit="system", channels=())),
        command(nearest) if nearest else "".join(other),
    )


def solves(finder: Finder, wants: Wants) -> bool:
    """Whether there is a stack that needs no more consent."""
    try:
        return bool(find(finder, wants))
    except (Blocked, Unreachable):
        return False


def _from_the_other_source(finder: Finder, wants: Wants, command: Command) -> list[str]:
    """The same request with torch from elsewhere, where it is held to one source and the other has a stack."""
    if not finder.request.torch_from:
        return []
    request = replace(finder.request, torch_from="wheels" if finder.request.torch_from == "conda" else "conda")
    return [command(request)] if solves(replace(finder, request=request), wants) else []


def _unread(finder: Finder) -> list[str]:
    return [f"torch's wheels were not considered: {failure.findings[0].summary}" for failure in finder.unread]


def distance(stack: Stack, missed: Sequence[Want]) -> int:
    """How far a stack's versions lie from those that were wanted."""
    total = 0
    for want in missed:
        if value := getattr(stack, want.kind):
            ends = want.among or filter(None, (want.span.low, want.span.high))
            total += min((abs(_scale(value) - _scale(end)) for end in ends), default=0)
    return total


def _broken_pair(wants: Wants) -> Wants | None:
    """Two wants that a rule forbids together, whatever the channels have."""
    platforms = [want for want in wants.items if want.kind == "platform"]
    for pair in combinations(wants.without("platform", "package").items, 2):
        if broken_rules(Wants((*platforms, *pair))):
            return Wants((*platforms, *pair))
    return None


def _conflict(wants: Wants, possible: Callable[[Wants], bool]) -> Wants:
    """A set of wants that cannot be met, from which none can be left out."""
    least = wants
    for want in reversed(wants.items):
        rest = Wants(tuple(other for other in least.items if other != want))
        if rest.platforms and not possible(rest):
            least = rest
    # A version that no stack has is still best explained by what the CUDA that was asked for does have.
    kinds = {want.kind for want in least.items} - {"platform"}
    pinned = any(want.origin == "manifest" for want in least.items)
    if pinned or (kinds and kinds <= {"torch", "python", "gcc"}):
        return Wants(tuple(want for want in wants.items if want in least.items or want.kind == "cuda"))
    # Without the torch that was asked for, the evidence would be about some other torch.
    if "cuda" in kinds and "gpu" in kinds:
        return Wants(tuple(want for want in wants.items if want in least.items or want.kind == "torch"))
    return least


def _nearest_on_forge(finder: Finder, wants: Wants) -> Request | None:
    request = replace(finder.request, toolkit="conda-forge", channels=())
    wants = Wants(tuple(want for want in wants.items if not want.among))
    nearest = _nearest(replace(finder, request=request, channels=Channels()), wants)
    # Left out, the source would stay as it is stored.
    return nearest and replace(nearest, toolkit="conda-forge" if finder.request.toolkit else "")


def _nearest(finder: Finder, wants: Wants) -> Request | None:
    """Keep every want that can be kept, and come as near as possible to the versions that cannot."""

    def solve(some: Wants, using: Finder = finder) -> Resolution | None:
        try:
            return find(using, some) if some.platforms else None
        except Blocked:
            return None

    kept, dropped = Wants(()), []
    for want in wants.items:
        if solve(kept.plus(want)):
            kept = kept.plus(want)
        else:
            dropped.append(want)
    if not kept.platforms or (wants.gpus and not kept.gpus) or any(want.origin == "manifest" for want in dropped):
        return None
    moved = [want for want in dropped if want.kind in PARTS]

    def far(resolution: Resolution) -> int:
        return sum(distance(choice.stack, moved) for choice in resolution.choices.values())

    near = replace(finder, distance=lambda stack: distance(stack, moved))
    options = [solve(kept, near)]
    # conda comes first wherever it has a stack, though wheels may have a nearer one.
    if moved and not (finder.request.torch_from or finder.unread):
        with suppress(Unreachable):
            options.append(solve(kept, replace(near, request=replace(finder.request, torch_from="wheels"))))
    found = min(filter(None, options), key=far, default=None)
    if not found:
        return None
    request = finder.request
    specs = [want.spec for want in dropped]
    request = replace(
        request,
        platforms=tuple(kept.platforms),
        gpus=kept.gpus,
        packages=tuple(text for text in request.packages if parse_spec(text) not in specs),
    )
    for want in moved:
        values = {
            getattr(choice.stack, want.kind)[: 1 if want.kind == "gcc" else 2] for choice in found.choices.values()
        }
        shared = min(values) if len(values) == 1 else min(values)[:1] if want.kind == "cuda" else ()
        request = replace(request, **{want.kind: shared})  # type: ignore[arg-type]
    return request


def _scale(value: Version) -> int:
    return value[0] * 100 + (value[1] if len(value) > 1 else 0)
