"""The best stack of one source for all platforms together."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from provisioner.findings import errors
from provisioner.resolve.candidates import Candidate, candidates
from provisioner.resolve.torch_sources import TorchFrom
from provisioner.resolve.trial import Choice, Trial
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version

Distance = Callable[[Stack], int]
"""How far a stack is from one that is preferred to the newest."""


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


def viable(trial: Trial) -> dict[tuple[int, Version], dict[str, list[Candidate]]]:
    """The candidates that pass the rules, by the CUDA major and torch version that all platforms have to share."""
    groups: dict[tuple[int, Version], dict[str, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
    for platform in trial.wants.platforms:
        for candidate in candidates(trial.toolkit, trial.torch, platform, trial.wants):
            if broken := errors(candidate.findings):
                trial.failures.refusals.append(broken[0])
            else:
                groups[candidate.stack.cuda[0], candidate.stack.torch][platform].append(candidate)
    return {key: group for key, group in groups.items() if len(group) == len(trial.wants.platforms)}


def search(
    trial: Trial, *, distance: Distance, driver_cuda: Version = (), exact_only: bool = False
) -> dict[str, Choice] | None:
    """Try the best group's best candidates, and when one does not solve, drop it and rank again."""

    def rank(chosen: Sequence[Candidate]) -> tuple[object, ...]:
        stacks = [candidate.stack for candidate in chosen]
        return (
            sum(candidate.strains_gpu for candidate in chosen),
            sum(map(distance, stacks)),
            -stacks[0].cuda[0],
            sum(stack.cuda != stack.torch_cuda for stack in stacks),
            # A driver runs code from a later minor, but cannot compile its PTX.
            sum(len(driver_cuda) > 1 and stack.cuda > driver_cuda for stack in stacks),
            -sum(stack.torch_cuda[1] for stack in stacks),
            tuple(-number for number in stacks[0].torch),
            sum(stack.cuda[1] for stack in stacks),
        )

    groups = list(viable(trial).values())
    for group in groups:
        for options in group.values():
            options[:] = [
                candidate
                for candidate in options
                if not exact_only or candidate.stack.cuda == candidate.stack.torch_cuda
            ]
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
