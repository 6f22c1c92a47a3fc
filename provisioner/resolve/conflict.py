"""The evidence for a set of wants that no stack meets."""

from contextlib import suppress
from dataclasses import replace

from provisioner.findings import Finding, errors
from provisioner.resolve.blocked import listed
from provisioner.resolve.candidates import candidates, judge_candidate
from provisioner.resolve.catalog import CONDA_FORGE
from provisioner.resolve.find import find
from provisioner.resolve.finder import Blocked, Finder
from provisioner.resolve.metadata import Unsolvable
from provisioner.resolve.toolkits.conda_forge import CondaForge
from provisioner.resolve.torch.conda import CondaTorch
from provisioner.resolve.torch.source import TorchSource
from provisioner.resolve.torch.wheels import Wheels
from provisioner.resolve.trial import Failures
from provisioner.resolve.wants import PARTS, Want, Wants
from provisioner.rules.stack import Stack
from provisioner.rules.torch import oldest_created
from provisioner.rules.versions import Version, dotted

_TORCH_CAUSES = ("torch-too-old-for-gpu", "binary-missing-gpu-arch")


def broken_rules(wants: Wants) -> list[Finding]:
    """The rules that forbid these wants together, whatever the channels have."""
    cuda = wants.exact("cuda")
    # A major alone cannot be judged: its minors have different limits.
    stack = Stack(
        cuda=cuda if len(cuda) > 1 else (), torch=wants.exact("torch"), gcc=wants.exact("gcc"), gpus=wants.gpus
    )
    on_each = [replace(stack, platform=name, gcc=() if name == "win-64" else stack.gcc) for name in wants.platforms]
    return errors(finding for one in on_each or [stack] for finding in judge_candidate(one))


def explain_conflict(finder: Finder, conflict: Wants, failures: Failures) -> str:
    """`failures` are those of a search for the conflict itself."""
    torch = conflict.exact("torch")
    if torch and torch < oldest_created()[: len(torch)]:
        return f"create supports torch {dotted(oldest_created())} and newer"
    if broken := broken_rules(conflict):
        return broken[0].evidence
    channels = finder.channels.all([])
    for want in conflict.items:
        if (
            want.spec
            and not want.is_companion
            and not any(
                want.spec.allows(package.version)
                for channel in channels
                for package in finder.catalog.packages(channel, want.platform or conflict.platforms[0], want.spec.name)
            )
        ):
            return f"no package matches {want.spec} on {listed(channels)}"
    if instead := _instead(finder, conflict):
        return instead
    if failures.account:
        unsolved = "the channel's packages for it do not solve together; --verbose shows the solver's account"
        return _toolkit_gaps(finder, conflict) or unsolved
    if failures.refusals:
        last = failures.refusals[-1]
        other = "the newest torch on offer for it does not fit" if not torch and last.cause in _TORCH_CAUSES else ""
        return "\n".join(filter(None, [other, last.summary, last.evidence]))
    if companions := conflict.companions(conflict.platforms[0]):
        return f"no build of {listed([str(spec) for spec in companions])} is made for a torch that fits"
    # Windows wheels bring no headers, so PyTorch's index cannot make up for a gap in the toolkit.
    if (
        finder.request.torch_from == "wheels"
        and "win-64" in conflict.platforms
        and (gaps := _toolkit_gaps(finder, conflict))
    ):
        return gaps
    wanted = next((want for want in reversed(conflict.items) if want.kind in PARTS), None)
    sources: dict[str, TorchSource] = {}
    if finder.request.torch_from != "wheels":
        sources["conda-forge offers"] = CondaTorch(finder.catalog)
    if finder.request.torch_from != "conda" and not finder.unread:
        sources["the index's wheels offer"] = Wheels(finder.catalog)
    return "\n".join(
        f"for {platform}, {name} {_on_offer(finder, source, conflict, wanted, platform)}"
        for platform in conflict.platforms
        for name, source in sources.items()
    )


def _instead(finder: Finder, conflict: Wants) -> str:
    """The version that the stack has of a package that the user pins otherwise."""
    specs, found = [want.spec for want in conflict.items if want.spec], None
    with suppress(Blocked):
        found = find(finder, conflict.without("package")) if specs else None
    for platform, choice in found.choices.items() if found else ():
        for spec in specs:
            package = choice.packages.get(f"gxx_{platform}" if spec.name in ("gcc", "gxx") else spec.name)
            if package and not spec.allows(package.version):
                return (
                    f"without that, the stack has {spec.name} {package.version}; --verbose shows the solver's account"
                )
    return ""


def _toolkit_gaps(finder: Finder, conflict: Wants) -> str:
    """The parts of the wanted toolkit that conda-forge lacks."""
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
                return f"conda-forge has no {listed(gaps)} for CUDA {dotted(cuda)} on {platform}"
    return ""


def _on_offer(finder: Finder, torch: TorchSource, conflict: Wants, want: Want | None, platform: str) -> str:
    """The versions that there are of the wanted part, given the other wants."""
    catalog, kind = finder.catalog, want.kind if want else "torch"
    offered = list(candidates(CondaForge(catalog), torch, platform, conflict.without(kind)))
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
        values = {build.cuda for build in torch.builds(platform, Wants(()))}
    return f"{name} {', '.join(map(dotted, sorted(values)))}" if values else "no CUDA build of torch"
