"""What the searches of one resolve share: the catalog, consent, and the errors for a blocked source."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from provisioner.errors import MachineLacks, NetworkOrDisk, ProvisionError, Unreachable
from provisioner.findings import Finding
from provisioner.resolve.channels import PYTORCH, Channels
from provisioner.resolve.consent import Ask, ExtraChannels
from provisioner.resolve.constraints import Constraint, Wants
from provisioner.resolve.metadata import Catalog, NoSuchChannel
from provisioner.resolve.request import Request
from provisioner.resolve.search import Distance, Resolution, search
from provisioner.resolve.toolkits import (
    CondaForge,
    NvidiaLabel,
    SystemToolkit,
    ToolkitSource,
    label_version,
    labels_for,
)
from provisioner.resolve.torch_sources import TorchSource
from provisioner.resolve.trial import Failures, Trial
from provisioner.rules.versions import Version, dotted


class Blocked(Exception):
    """The stack needs a channel or an index that we may not or cannot read."""

    def __init__(self, extra: ExtraChannels, failure: Unreachable | None = None) -> None:
        self.extra, self.failure = extra, failure


def first_found(
    extras: Iterable[ExtraChannels], search_with: Callable[[ExtraChannels], Resolution | None]
) -> Resolution | None:
    """A CUDA minor whose label does not exist gives way to the next, and is reported only if none has a stack."""
    absent = []
    for extra in extras:
        try:
            if found := search_with(extra):
                return found
        except Blocked as block:
            if not isinstance(block.failure, NoSuchChannel):
                raise
            absent.append(block)
    if absent:
        raise absent[0]
    return None


@dataclass(kw_only=True)
class Finder:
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
        self, wants: Wants, toolkit: ToolkitSource, torch: TorchSource, *, exact_only: bool = False
    ) -> Resolution | None:
        trial = self.trial(wants, toolkit, torch)
        choices = search(trial, distance=self.distance, driver_cuda=self.driver_cuda, exact_only=exact_only)
        if not choices:
            return None
        channels = self.channels.ours([*toolkit.channels, *torch.channels])
        return Resolution(choices=choices, channels=channels, toolkit=toolkit.name, torch_from=torch.name)

    def search_labels(
        self, wants: Wants, cuda: Version, torch: TorchSource, *, exact_only: bool = False
    ) -> Resolution | None:
        """With each of NVIDIA's labels for a CUDA minor. Raises NoSuchChannel where none exists."""
        labels, absent = self.labels(wants, cuda), []
        for name in labels:
            label = NvidiaLabel(self.catalog, name)
            try:
                without_nvcc = [platform for platform in wants.platforms if not label.minors(platform)]
            except NoSuchChannel as failure:
                absent.append(failure)
                continue
            system = self.request.toolkit == "system"
            if without_nvcc and not system:
                summary, evidence = (
                    f"{name} has no nvcc for {without_nvcc[0]}",
                    "--toolkit system uses an installed one",
                )
                self.failures.refusals.append(Finding(cause="no-stack", summary=summary, evidence=evidence))
            toolkit = SystemToolkit(self.catalog, (cuda,), label) if system else label
            if found := self.search(wants, toolkit, torch, exact_only=exact_only):
                return found
        if len(absent) == len(labels):
            raise absent[0]
        return None

    def trial(self, wants: Wants, toolkit: ToolkitSource, torch: TorchSource) -> Trial:
        return Trial(
            catalog=self.catalog,
            toolkit=toolkit,
            torch=torch,
            channels=self.channels.all([*toolkit.channels, *torch.channels]),
            wants=wants,
            extras=self.extras,
            python=self.python,
            failures=self.failures,
        )

    def obtain_consent(self, extra: ExtraChannels, ask: Ask | None) -> str:
        """The answer, as Ask gives it. A yes holds for the rest of the resolve."""
        answer = ask(extra) if ask else ""
        if answer == "nvidia":
            agreed = (*self.channels.agreed, *extra.channels)
            self.channels = replace(
                self.channels, agreed=agreed, pytorch_index=self.channels.pytorch_index or bool(extra.index)
            )
        return answer

    def first_toolkit(self, wants: Wants, torch: TorchSource) -> ToolkitSource | None:
        """The source of nvcc that needs no consent, unless one of NVIDIA's labels is asked for."""
        toolkit = self.request.toolkit
        if toolkit == "nvidia" or (not toolkit and self.named_labels(wants)):
            return None
        return self.system(wants, torch) if toolkit == "system" else CondaForge(self.catalog)

    def system(self, wants: Wants, torch: TorchSource) -> SystemToolkit:
        """The version that is asked for, else those installed, else any that torch was built with."""
        asked = wants.exact("cuda")
        versions = [asked] if len(asked) > 1 else [cuda for want in wants.items for cuda in want.among]
        if not versions:
            versions = sorted({build.cuda for platform in wants.platforms for build in torch.builds(platform, wants)})
        return SystemToolkit(self.catalog, tuple(versions))

    def named_labels(self, wants: Wants) -> list[str]:
        named = (*self.channels.named, *self.channels.workspace)
        return [label for label in named if label_version(label) and wants.allow("cuda", label_version(label)[:2])]

    def labels(self, wants: Wants, cuda: Version) -> list[str]:
        named = [label for label in self.named_labels(wants) if label_version(label)[:2] == cuda]
        return named or labels_for(self.request.cuda if self.request.cuda[:2] == cuda else cuda)


def blocked_error(
    block: Blocked, wants: Wants, with_consent: str, with_toolkit: str, nearest: str = ""
) -> ProvisionError:
    """The last three are commands, each a way forward or empty."""
    extra, cuda = block.extra, dotted(block.extra.cuda)
    ways = [f"{with_consent}    # use {listed(extra.sources)}"] if with_consent else []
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
    platforms = listed(wants.platforms)
    if extra.index:
        evidence = f"no other source has such a build of torch for {platforms}; the index is {extra.index}"
    else:
        lacks = "no such build of torch" if PYTORCH in extra.channels else f"no nvcc {cuda}"
        evidence = f"conda-forge has {lacks} for {platforms}"
        evidence += "" if extra.installed else f", and no CUDA {cuda} toolkit is installed here"
    channels = f"the channel{'s' * (len(extra.channels) > 1)} " if extra.channels else ""
    return MachineLacks(
        f"CUDA {cuda} needs {channels}{listed(extra.sources)}, and that needs your consent",
        cause="consent-needed",
        evidence=evidence,
        fix=fix,
    )


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
