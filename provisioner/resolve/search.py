"""Search one source of torch and one of nvcc for the best stack that suits all platforms."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from provisioner.errors import MachineLacks, NetworkOrDisk, ProvisionError, Unreachable
from provisioner.findings import Finding, errors
from provisioner.resolve.catalog import CONDA_FORGE, Catalog, NoSuchChannel
from provisioner.resolve.consent import Ask, ExtraChannels
from provisioner.resolve.constraints import Constraint, Constraints
from provisioner.resolve.request import Request
from provisioner.resolve.toolkits import (
    CondaForge,
    NvidiaLabel,
    SystemToolkit,
    ToolkitSource,
    label_version,
    labels_for,
)
from provisioner.resolve.torch_sources import TorchFrom, TorchSource
from provisioner.resolve.trial import Candidate, Choice, Failures, Trial, list_candidates
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, dotted

PYTORCH = "pytorch"
NVIDIA = "nvidia"
Distance = Callable[[Stack], int]
"""How far a stack is from one that is preferred to the newest."""


@dataclass(frozen=True, kw_only=True)
class Channels:
    named: tuple[str, ...] = ()
    """By --channel, or in a --with spec."""
    workspace: tuple[str, ...] = ()
    """The manifest's own."""
    agreed: tuple[str, ...] = ()
    """Those that the project's stack already uses."""
    for_packages: bool = False
    """Whether the user's own packages may need the named channels."""
    pytorch_index: bool = False
    """Whether PyTorch's index has consent."""

    def lacking_consent(self, channels: Iterable[str]) -> list[str]:
        consented = {vendor_of(channel) for channel in (*self.named, *self.workspace, *self.agreed)}
        return [channel for channel in channels if vendor_of(channel) not in consented]

    def ours(self, leading: Sequence[str]) -> tuple[str, ...]:
        """Return the channels of [feature.provision].

        Priority is strict, so `nvidia` or `pytorch` ahead of conda-forge hides its builds of the same names, and
        conda-forge ahead of a label hides the label's. The user's other channels keep the place that they had.
        """
        before = self.workspace[: self.workspace.index(CONDA_FORGE)] if CONDA_FORGE in self.workspace else ()
        others = [name for name in (*self.named, *before) if not vendor_of(name) and name != CONDA_FORGE]
        last = [name for name in self.named if name in (NVIDIA, PYTORCH) and self.for_packages]
        return tuple(dict.fromkeys([*leading, *others, CONDA_FORGE, *last]))

    def all(self, leading: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.ours(leading), *self.workspace]))


def vendor_of(channel: str) -> str:
    """Return `nvidia` for that channel and its labels, `pytorch` for that one, and "" for any other."""
    if channel == NVIDIA or label_version(channel):
        return NVIDIA
    return PYTORCH if channel == PYTORCH else ""


@dataclass(frozen=True, kw_only=True)
class Resolution:
    choices: Mapping[str, Choice]
    channels: tuple[str, ...]
    """Ours, in order. The manifest's other channels follow them."""
    toolkit: str
    """One of request.SOURCES."""
    torch_from: TorchFrom = "conda"

    @property
    def exact(self) -> bool:
        """Whether nvcc is the CUDA minor that torch was built with, on every platform."""
        return all(choice.stack.cuda[:2] == choice.stack.torch_cuda for choice in self.choices.values())


def _group_viable(trial: Trial) -> dict[tuple[int, Version], dict[str, list[Candidate]]]:
    """Group the candidates that pass the rules by CUDA major and torch, which all platforms have to share."""
    groups: dict[tuple[int, Version], dict[str, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
    for platform in trial.constraints.platforms:
        for candidate in list_candidates(trial.toolkit, trial.torch, platform, trial.constraints):
            if broken := errors(candidate.findings):
                trial.failures.refusals.append(broken[0])
            else:
                groups[candidate.stack.cuda[0], candidate.stack.torch][platform].append(candidate)
    return {key: group for key, group in groups.items() if len(group) == len(trial.constraints.platforms)}


def _choose_best(
    trial: Trial, *, distance: Distance, driver_cuda: Version = (), exact_only: bool = False
) -> dict[str, Choice] | None:
    """Try the best group's best candidates, and when one does not solve, drop it and rank again."""

    def rank(chosen: Sequence[Candidate]) -> tuple[object, ...]:
        stacks = [candidate.stack for candidate in chosen]
        return (
            sum(candidate.strains_gpu for candidate in chosen),
            sum(map(distance, stacks)),
            -stacks[0].cuda[0],
            sum(not candidate.exact for candidate in chosen),
            # A driver runs code from a later minor, but cannot compile its PTX.
            sum(len(driver_cuda) > 1 and stack.cuda > driver_cuda for stack in stacks),
            -sum(stack.torch_cuda[1] for stack in stacks),
            tuple(-number for number in stacks[0].torch),
            sum(stack.cuda < stack.torch_cuda for stack in stacks),
            sum(abs(stack.cuda[1] - stack.torch_cuda[1]) for stack in stacks),
        )

    groups = list(_group_viable(trial).values())
    for group in groups:
        for options in group.values():
            options[:] = [candidate for candidate in options if candidate.exact or not exact_only]
            options.sort(key=lambda candidate: rank([candidate]))
    while groups := [group for group in groups if all(group.values())]:
        group = min(groups, key=lambda group: rank([options[0] for options in group.values()]))
        choices = {}
        for platform, options in group.items():
            choice = trial.choose(options[0])
            if not choice:
                del options[0]
                break
            choices[platform] = choice
        else:
            return choices
    return None


class Blocked(Exception):
    """The stack needs a channel or an index that we may not or cannot read."""

    def __init__(self, extra: ExtraChannels, failure: Unreachable | None = None) -> None:
        self.extra, self.failure = extra, failure


@dataclass(kw_only=True)
class Finder:
    """The state of one resolve: the request, the channels that have consent, and what has failed so far."""

    catalog: Catalog
    request: Request
    channels: Channels
    installed: Callable[[], Mapping[Version, str]] = dict
    """Returns the folders of this machine's toolkits, by CUDA minor."""
    extras: Sequence[Constraint] = ()
    distance: Distance = lambda stack: 0
    python: Version = ()
    driver_cuda: Version = ()
    failures: Failures = field(default_factory=Failures)
    unread: list[Unreachable] = field(default_factory=list)
    """Why an index that nobody asked for could not be read."""

    def search(
        self, constraints: Constraints, toolkit: ToolkitSource, torch: TorchSource, *, exact_only: bool = False
    ) -> Resolution | None:
        trial = self.trial(constraints, toolkit, torch)
        choices = _choose_best(trial, distance=self.distance, driver_cuda=self.driver_cuda, exact_only=exact_only)
        if not choices:
            return None
        channels = self.channels.ours([*toolkit.channels, *torch.channels])
        return Resolution(choices=choices, channels=channels, toolkit=toolkit.name, torch_from=torch.name)

    def search_labels(
        self, constraints: Constraints, cuda: Version, torch: TorchSource, *, exact_only: bool = False
    ) -> Resolution | None:
        """Search with each of NVIDIA's labels for a CUDA minor. Raise NoSuchChannel if none exists."""
        labels, absent = self.labels(constraints, cuda), []
        for name in labels:
            label = NvidiaLabel(self.catalog, name)
            try:
                without_nvcc = [platform for platform in constraints.platforms if not label.minors(platform)]
            except NoSuchChannel as failure:
                absent.append(failure)
                continue
            system = self.request.toolkit == "system"
            if without_nvcc and not system:
                summary = f"{name} has no nvcc for {without_nvcc[0]}"
                evidence = "--toolkit system uses an installed one"
                self.failures.refusals.append(Finding(cause="no-stack", summary=summary, evidence=evidence))
            toolkit = SystemToolkit(self.catalog, (cuda,), label) if system else label
            if found := self.search(constraints, toolkit, torch, exact_only=exact_only):
                return found
        if len(absent) == len(labels):
            raise absent[0]
        return None

    def trial(self, constraints: Constraints, toolkit: ToolkitSource, torch: TorchSource) -> Trial:
        return Trial(
            catalog=self.catalog,
            toolkit=toolkit,
            torch=torch,
            channels=self.channels.all([*toolkit.channels, *torch.channels]),
            constraints=constraints,
            extras=self.extras,
            python=self.python,
            failures=self.failures,
        )

    def with_torch_from(self, source: str) -> "Finder":
        return replace(self, request=replace(self.request, torch_from=source))

    def forge_has_nvcc(self, constraints: Constraints, cuda: Version) -> bool:
        return all(cuda in CondaForge(self.catalog).minors(platform) for platform in constraints.platforms)

    def has_candidates(self, constraints: Constraints, toolkit: ToolkitSource, torch: TorchSource) -> bool:
        """Return whether any stack of these sources passes the rules. Nothing is solved."""
        return bool(_group_viable(self.trial(constraints, toolkit, torch)))

    def obtain_consent(self, extra: ExtraChannels, ask: Ask | None) -> str:
        """Ask, and return the answer as `Ask` describes it. A yes holds for the rest of the resolve."""
        answer = ask(extra) if ask else ""
        if answer == "nvidia":
            agreed = (*self.channels.agreed, *extra.channels)
            self.channels = replace(
                self.channels, agreed=agreed, pytorch_index=self.channels.pytorch_index or bool(extra.index)
            )
        return answer

    def first_toolkit(self, constraints: Constraints, torch: TorchSource) -> ToolkitSource | None:
        """Return the source of nvcc that needs no consent, unless one of NVIDIA's labels is asked for."""
        toolkit = self.request.toolkit
        if toolkit == "nvidia" or (not toolkit and self.named_labels(constraints)):
            return None
        return self.system(constraints, torch) if toolkit == "system" else CondaForge(self.catalog)

    def system(self, constraints: Constraints, torch: TorchSource) -> SystemToolkit:
        """Return the system toolkit: the version asked for, else those installed, else any that torch is built with."""
        asked = constraints.exact("cuda")
        versions = (
            [asked] if len(asked) > 1 else [cuda for constraint in constraints.items for cuda in constraint.among]
        )
        if not versions:
            versions = sorted(
                {build.cuda for platform in constraints.platforms for build in torch.builds(platform, constraints)}
            )
        return SystemToolkit(self.catalog, tuple(versions))

    def named_labels(self, constraints: Constraints) -> list[str]:
        named = (*self.channels.named, *self.channels.workspace)
        return [
            label for label in named if label_version(label) and constraints.allow("cuda", label_version(label)[:2])
        ]

    def labels(self, constraints: Constraints, cuda: Version) -> list[str]:
        named = [label for label in self.named_labels(constraints) if label_version(label)[:2] == cuda]
        return named or labels_for(self.request.cuda if self.request.cuda[:2] == cuda else cuda)


def blocked_error(
    block: Blocked, constraints: Constraints, with_consent: str, with_toolkit: str, nearest: str = ""
) -> ProvisionError:
    """Describe a blocked source. The last three arguments are commands, each a way forward or empty."""
    extra, cuda = block.extra, dotted(block.extra.cuda)
    ways = [f"{with_consent}    # use {join_with_and(extra.sources)}"] if with_consent else []
    if extra.toolkit_is_enough:
        how = "use the one that is installed" if extra.installed else f"after installing NVIDIA's CUDA Toolkit {cuda}"
        ways.append(f"{with_toolkit}    # {how}")
    if nearest:
        ways.append(f"{nearest}    # the nearest stack that needs no consent")
    fix = "\nor: ".join(ways)
    if block.failure:
        first = block.failure.findings[0]
        evidence = f"{first.evidence}\nCUDA {cuda} needs it; pixi's mirrors, proxy and credentials apply".strip()
        return NetworkOrDisk(first.summary, evidence=evidence, fix=fix or first.fix, detail=block.failure.detail)
    platforms = join_with_and(constraints.platforms)
    if extra.index:
        evidence = f"no other source has such a build of torch for {platforms}; the index is {extra.index}"
    else:
        lacks = "no such build of torch" if PYTORCH in extra.channels else f"no nvcc {cuda}"
        evidence = f"conda-forge has {lacks} for {platforms}"
        evidence += "" if extra.installed else f", and no CUDA {cuda} toolkit is installed here"
    channels = "the channels " if len(extra.channels) > 1 else "the channel " if extra.channels else ""
    return MachineLacks(
        f"CUDA {cuda} needs {channels}{join_with_and(extra.sources)}, and that needs your consent",
        cause="consent-needed",
        evidence=evidence,
        fix=fix,
    )


def join_with_and(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
