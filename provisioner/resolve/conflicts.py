"""When there is no stack, name the constraints that conflict and the nearest request that solves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from provisioner.errors import NoStack, ProvisionError, Unreachable
from provisioner.findings import Finding, errors
from provisioner.resolve.catalog import CONDA_FORGE, Unsolvable
from provisioner.resolve.constraints import PARTS, Constraint, Constraints
from provisioner.resolve.find import find_unblocked, try_find
from provisioner.resolve.request import Request
from provisioner.resolve.search import Blocked, Channels, Finder, Resolution, blocked_error, join_with_and
from provisioner.resolve.specs import parse_spec
from provisioner.resolve.toolkits import CondaForge
from provisioner.resolve.torch_sources import CondaTorch, TorchSource, Wheels
from provisioner.resolve.trial import Failures, judge_candidate, list_candidates
from provisioner.rules.cuda import oldest_driver
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.torch import oldest_created
from provisioner.rules.versions import Version, dotted

_TORCH_CAUSES = ("torch-too-old-for-gpu", "binary-missing-gpu-arch")
Command = Callable[..., str]
"""Writes a request, and any more flags, as the command that the user is running."""


def broken_rules(constraints: Constraints) -> list[Finding]:
    """Return the rules that forbid these constraints together, whatever the channels have."""
    cuda = constraints.exact("cuda")
    # A major alone cannot be judged: its minors have different limits.
    stack = Stack(
        cuda=cuda if len(cuda) > 1 else (),
        torch=constraints.exact("torch"),
        gcc=constraints.exact("gcc"),
        gpus=constraints.gpus,
    )
    on_each = [
        replace(stack, platform=name, gcc=() if name == "win-64" else stack.gcc) for name in constraints.platforms
    ]
    return errors(finding for one in on_each or [stack] for finding in judge_candidate(one))


def explain_conflict(finder: Finder, conflict: Constraints, failures: Failures) -> str:
    """Say why these constraints cannot be met. `failures` are those of a search for them alone."""
    torch = conflict.exact("torch")
    if torch and torch < oldest_created()[: len(torch)]:
        return f"create supports torch {dotted(oldest_created())} and newer"
    if broken := broken_rules(conflict):
        return broken[0].evidence
    channels = finder.channels.all([])
    for constraint in conflict.items:
        if not constraint.spec or constraint.is_companion:
            continue
        platform, name = constraint.platform or conflict.platforms[0], constraint.spec.name
        offered = (package for channel in channels for package in finder.catalog.packages(channel, platform, name))
        if not any(constraint.spec.allows(package.version) for package in offered):
            return f"no package matches {constraint.spec} on {join_with_and(channels)}"
    if instead := _describe_other_version(finder, conflict):
        return instead
    if failures.account:
        unsolved = "the channel's packages for it do not solve together; --verbose shows the solver's account"
        return _describe_toolkit_gaps(finder, conflict) or unsolved
    if failures.refusals:
        last = failures.refusals[-1]
        other = "the newest torch on offer for it does not fit" if not torch and last.cause in _TORCH_CAUSES else ""
        return "\n".join(filter(None, [other, last.summary, last.evidence]))
    if companions := conflict.companions(conflict.platforms[0]):
        return f"no build of {join_with_and([str(spec) for spec in companions])} is made for a torch that fits"
    # Windows wheels bring no headers, so PyTorch's index cannot make up for a gap in the toolkit.
    if (
        finder.request.torch_from == "wheels"
        and "win-64" in conflict.platforms
        and (gaps := _describe_toolkit_gaps(finder, conflict))
    ):
        return gaps
    wanted = next((constraint for constraint in reversed(conflict.items) if constraint.kind in PARTS), None)
    sources: dict[str, TorchSource] = {}
    if finder.request.torch_from != "wheels":
        sources["conda-forge offers"] = CondaTorch(finder.catalog)
    if finder.request.torch_from != "conda" and not finder.unread:
        sources["the index's wheels offer"] = Wheels(finder.catalog)
    return "\n".join(
        f"for {platform}, {name} {_describe_offers(finder, source, conflict, wanted, platform)}"
        for platform in conflict.platforms
        for name, source in sources.items()
    )


def _describe_other_version(finder: Finder, conflict: Constraints) -> str:
    """Return the version that the stack has of a package that the user pins otherwise."""
    specs = [constraint.spec for constraint in conflict.items if constraint.spec]
    found = find_unblocked(finder, conflict.without("package")) if specs else None
    for platform, choice in found.choices.items() if found else ():
        for spec in specs:
            package = choice.packages.get(f"gxx_{platform}" if spec.name in ("gcc", "gxx") else spec.name)
            if package and not spec.allows(package.version):
                return (
                    f"without that, the stack has {spec.name} {package.version}; --verbose shows the solver's account"
                )
    return ""


def _describe_toolkit_gaps(finder: Finder, conflict: Constraints) -> str:
    """Return the parts of the wanted toolkit that conda-forge lacks."""
    cuda, forge = conflict.exact("cuda"), CondaForge(finder.catalog)
    for platform in conflict.platforms:
        if cuda in forge.minors(platform):
            minor, *parts = forge.pins(platform, cuda, cuda)[0]
            gaps = [
                part.name
                for part in parts
                if isinstance(finder.catalog.solve([CONDA_FORGE], platform, [minor, part], [], cuda), Unsolvable)
            ]
            if gaps:
                return f"conda-forge has no {join_with_and(gaps)} for CUDA {dotted(cuda)} on {platform}"
    return ""


def _describe_offers(
    finder: Finder, torch: TorchSource, conflict: Constraints, constraint: Constraint | None, platform: str
) -> str:
    """Return the versions that there are of the wanted part, given the other constraints."""
    catalog, kind = finder.catalog, constraint.kind if constraint else "torch"
    offered = list(list_candidates(CondaForge(catalog), torch, platform, conflict.without(kind)))
    values: set[Version]
    if kind == "python":
        name, values = "Python", {build.python for candidate in offered for build in candidate.builds}
    elif kind == "gcc":
        name, values = "gcc", {gxx.numbers[:1] for gxx in catalog.packages(CONDA_FORGE, platform, f"gxx_{platform}")}
    elif kind == "torch" and offered:
        name, values = "torch", {candidate.stack.torch for candidate in offered}
    else:
        nvcc = ", ".join(map(dotted, CondaForge(catalog).minors(platform))) or "none"
        name = f"nvcc {nvcc}, and torch built for CUDA" if torch.name == "conda" else "torch built for CUDA"
        values = {build.cuda for build in torch.builds(platform, Constraints(()))}
    return f"{name} {', '.join(map(dotted, sorted(values)))}" if values else "no CUDA build of torch"


def explain_no_stack(finder: Finder, constraints: Constraints, command: Command) -> NoStack:
    conflict = _find_broken_pair(constraints) or _find_smallest_conflict(finder, constraints)
    finder.failures = failures = Failures()
    try_find(finder, conflict)  # Only to collect its failures.
    finder.failures = Failures()

    named = [constraint for constraint in conflict.items if constraint.kind != "platform"]
    labels = [constraint.label for constraint in sorted(named, key=lambda constraint: constraint.kind not in PARTS)]
    platforms = " and ".join(conflict.platforms)
    summary = (
        f"no stack has {join_with_and(labels)} on {platforms}" if labels else f"no stack is on offer for {platforms}"
    )
    fixes = [f"change or remove {constraint.label}" for constraint in named if constraint.origin == "manifest"]
    nearest = _find_nearest(finder, constraints)
    if finder.request.toolkit == "system" and not (nearest and nearest.cuda == finder.request.cuda != ()):
        # Another CUDA would be a toolkit to install first, where conda-forge's needs nothing.
        nearest = _find_nearest_on_forge(finder, constraints)
    fixes = [command(nearest), *fixes] if nearest and nearest != finder.request else fixes
    other_source = _suggest_other_source(finder, constraints, command)
    fixes = [*other_source, *_suggest_two_stacks(finder, constraints, command), *fixes]
    return NoStack(
        summary,
        evidence="\n".join([explain_conflict(finder, conflict, failures), *_describe_unread_indexes(finder)]),
        fix="\nor: ".join(fixes) or "provision list",
        detail=failures.account,
    )


def explain_block(finder: Finder, constraints: Constraints, block: Blocked, command: Command) -> ProvisionError:
    """Return the error, with every way forward, for a channel or an index that we may not or cannot read."""
    request = finder.request
    pinned = replace(request, cuda=request.cuda if len(request.cuda) > 1 else block.extra.cuda)
    other = _suggest_other_source(finder, constraints, command)
    nearest = None if other else _find_nearest_on_forge(finder, constraints)
    return blocked_error(
        block,
        constraints,
        "" if block.failure else command(request, "--yes"),
        command(replace(pinned, toolkit="system", channels=())),
        command(nearest) if nearest else "".join(other),
    )


def solves(finder: Finder, constraints: Constraints) -> bool:
    """Return whether there is a stack that needs no more consent."""
    try:
        return bool(find_unblocked(finder, constraints))
    except Unreachable:
        return False


def _suggest_other_source(finder: Finder, constraints: Constraints, command: Command) -> list[str]:
    """Return the same request with torch from elsewhere, where it is held to one source and the other has a stack."""
    if not finder.request.torch_from:
        return []
    other = finder.with_torch_from("wheels" if finder.request.torch_from == "conda" else "conda")
    return [command(other.request)] if solves(other, constraints) else []


def _suggest_two_stacks(finder: Finder, constraints: Constraints, command: Command) -> list[str]:
    """Return the commands for a newer and an older stack, where the GPUs and the driver rule out a single one."""
    request = finder.request
    drivers = [each for each in constraints.items if each.origin in ("driver", "machine") and each.span.high]
    gpus = sorted(request.gpus, key=lambda gpu: gpu.capability)
    rest = constraints.where(lambda each: each.kind != "gpu" and each not in drivers)
    free = rest.where(lambda each: each.origin != "request" or each.kind not in PARTS)

    def find(some: Sequence[Gpu], start: Constraints, *more: Constraint) -> Resolution | Blocked | None:
        return try_find(finder, start.plus(*(each for each in constraints.items if each.gpu in some), *more))

    def command_for(some: Sequence[Gpu], asked: Request, limits: Sequence[Constraint], *flags: str) -> str:
        """Keep the versions that were asked for where they suit these GPUs."""
        found = find(some, rest, *limits)
        asked = (
            replace(asked, gpus=tuple(some))
            if found
            else replace(asked, gpus=tuple(some), cuda=(), torch=(), python=(), gcc=())
        )
        found = found or find(some, free, *limits)
        if drivers and not (limits or request.driver) and isinstance(found, Resolution):
            # Otherwise this machine's driver would rule it out again.
            cuda = next(iter(found.choices.values())).stack.cuda
            asked = replace(asked, driver=oldest_driver(cuda, windows=False)[:1])
        return command(asked, *flags, *(["--yes"] if isinstance(found, Blocked) else [])) if found else ""

    if len(gpus) + bool(request.driver) < 2 or find(gpus, free, *drivers):
        return []
    # With a driver, the older stack takes all that it can run. Without, the newer one does.
    splits = range(len(gpus) - 1, -1 if request.driver else 0, -1) if drivers else range(1, len(gpus))
    for count in splits:
        newer = command_for(gpus[count:], replace(request, driver=()), ())
        if older := newer and command_for(gpus[:count], request, drivers, "--stack", "older"):
            return [f"{newer}\n{older}"]
    return []


def _describe_unread_indexes(finder: Finder) -> list[str]:
    return [f"torch's wheels were not considered: {failure.findings[0].summary}" for failure in finder.unread]


def distance(stack: Stack, missed: Sequence[Constraint]) -> int:
    """Return how far a stack's versions lie from those that were wanted."""
    total = 0
    for constraint in missed:
        if value := getattr(stack, constraint.kind):
            ends = constraint.among or filter(None, (constraint.span.low, constraint.span.high))
            total += min((abs(_as_number(value) - _as_number(end)) for end in ends), default=0)
    return total


def _find_broken_pair(constraints: Constraints) -> Constraints | None:
    """Return two constraints that a rule forbids together, whatever the channels have."""
    platforms = [constraint for constraint in constraints.items if constraint.kind == "platform"]
    for pair in combinations(constraints.without("platform", "package").items, 2):
        if broken_rules(Constraints((*platforms, *pair))):
            return Constraints((*platforms, *pair))
    return None


def _find_smallest_conflict(finder: Finder, constraints: Constraints) -> Constraints:
    """Return a set of constraints that cannot be met, from which none can be left out."""
    least = constraints
    for constraint in reversed(constraints.items):
        rest = Constraints(tuple(other for other in least.items if other != constraint))
        if rest.platforms and not try_find(finder, rest):
            least = rest
    # A version that no stack has is still best explained by what the CUDA that was asked for does have.
    kinds = {constraint.kind for constraint in least.items} - {"platform"}
    pinned = any(constraint.origin == "manifest" for constraint in least.items)
    if pinned or (kinds and kinds <= {"torch", "python", "gcc"}):
        return constraints.where(lambda constraint: constraint in least.items or constraint.kind == "cuda")
    # Without the torch that was asked for, the evidence would be about some other torch.
    if "cuda" in kinds and "gpu" in kinds:
        return constraints.where(lambda constraint: constraint in least.items or constraint.kind == "torch")
    return least


def _find_nearest_on_forge(finder: Finder, constraints: Constraints) -> Request | None:
    request = replace(finder.request, toolkit="conda-forge", channels=())
    constraints = constraints.where(lambda constraint: not constraint.among)
    nearest = _find_nearest(replace(finder, request=request, channels=Channels()), constraints)
    # Left out, the source would stay as it is stored.
    return nearest and replace(nearest, toolkit="conda-forge" if finder.request.toolkit else "")


def _find_nearest(finder: Finder, constraints: Constraints) -> Request | None:
    """Keep every constraint that can be kept, and come as near as possible to the versions that cannot."""

    def solve(some: Constraints, using: Finder = finder) -> Resolution | None:
        return find_unblocked(using, some) if some.platforms else None

    kept, dropped = Constraints(()), []
    for constraint in constraints.items:
        if solve(kept.plus(constraint)):
            kept = kept.plus(constraint)
        else:
            dropped.append(constraint)
    if (
        not kept.platforms
        or (constraints.gpus and not kept.gpus)
        or any(constraint.origin in ("manifest", "driver") for constraint in dropped)
    ):
        return None
    moved = [constraint for constraint in dropped if constraint.kind in PARTS]

    def total_distance(resolution: Resolution) -> int:
        return sum(distance(choice.stack, moved) for choice in resolution.choices.values())

    near = replace(finder, distance=lambda stack: distance(stack, moved))
    options = [solve(kept, near)]
    # conda comes first wherever it has a stack, though wheels may have a nearer one.
    if moved and not (finder.request.torch_from or finder.unread):
        with suppress(Unreachable):
            options.append(solve(kept, near.with_torch_from("wheels")))
    found = min(filter(None, options), key=total_distance, default=None)
    if not found:
        return None
    specs = [constraint.spec for constraint in dropped]
    request = replace(
        finder.request,
        platforms=tuple(kept.platforms),
        gpus=kept.gpus,
        packages=tuple(text for text in finder.request.packages if parse_spec(text) not in specs),
    )
    for constraint in moved:
        values = {
            getattr(choice.stack, constraint.kind)[: 1 if constraint.kind == "gcc" else 2]
            for choice in found.choices.values()
        }
        shared = min(values) if len(values) == 1 else min(values)[:1] if constraint.kind == "cuda" else ()
        request = replace(request, **{constraint.kind: shared})  # type: ignore[arg-type]
    return request


def _as_number(value: Version) -> int:
    return value[0] * 100 + (value[1] if len(value) > 1 else 0)
