"""The stacks that are on offer, for `provision list`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from provisioner.findings import errors
from provisioner.resolve.catalog import Catalog
from provisioner.resolve.constraints import Constraints
from provisioner.resolve.search import Channels
from provisioner.resolve.toolkits import CondaForge, SystemToolkit, ToolkitSource
from provisioner.resolve.torch_sources import CondaTorch, ExpectedWheels, TorchFrom, TorchSource, Wheels
from provisioner.resolve.trial import Trial, list_candidates
from provisioner.rules.stack import Stack
from provisioner.rules.torch import pytorch_channel_builds
from provisioner.rules.versions import Version

_ANY = Constraints(())
_NO_NVCC = "NVIDIA's channel, or an installed toolkit"


@dataclass(frozen=True, kw_only=True)
class Offer:
    stack: Stack
    """What `create --cuda` gives for this minor and source of torch."""
    torch_from: TorchFrom = "conda"
    other_torches: tuple[Version, ...] = ()
    needs: str = ""
    """What it takes beyond conda-forge and the project's own index."""


def offers(catalog: Catalog, platform: str) -> list[Offer]:
    """Return one offer of conda's torch for each CUDA minor, newest first. Only conda-forge is read."""
    found = _solve_offers(catalog, CondaTorch(catalog), platform)
    if platform != "linux-aarch64":
        elsewhere = sorted(pytorch_channel_builds(), reverse=True)
        for cuda in {cuda for _, cuda in elsewhere} - set(found):
            newest, *others = (torch for torch, built in elsewhere if built == cuda)
            stack = Stack(platform=platform, cuda=cuda, torch=newest, torch_cuda=cuda, torch_origin="pytorch")
            found[cuda] = Offer(
                stack=stack, other_torches=tuple(others), needs="NVIDIA's and PyTorch's channels (not read)"
            )
    return _newest_first(found.values())


def wheel_offers(catalog: Catalog, platform: str) -> list[Offer]:
    """Return one offer for each CUDA minor that torch's wheels are built for. PyTorch's index is not read."""
    found = list(_solve_offers(catalog, Wheels(catalog), platform).values())
    if not found and platform == "win-64":
        found = [
            replace(offer, stack=replace(offer.stack, python=()), needs="PyTorch's index (not read)")
            for offer in _solve_offers(catalog, ExpectedWheels(), platform).values()
            if not offer.needs
        ]
    return _newest_first(found)


def _solve_offers(catalog: Catalog, torch: TorchSource, platform: str) -> dict[Version, Offer]:
    forge = CondaForge(catalog)
    built = {build.cuda for build in torch.builds(platform, _ANY)}
    without_nvcc = SystemToolkit(catalog, tuple(built - set(forge.minors(platform))))
    on_forge = _solve_with_toolkit(catalog, forge, torch, platform, "")
    return on_forge | _solve_with_toolkit(catalog, without_nvcc, torch, platform, _NO_NVCC)


def _solve_with_toolkit(
    catalog: Catalog, toolkit: ToolkitSource, torch: TorchSource, platform: str, needs: str
) -> dict[Version, Offer]:
    trial = Trial(
        catalog=catalog, toolkit=toolkit, torch=torch, channels=Channels().all([]), constraints=_ANY, bare=True
    )
    usable = [
        candidate
        for candidate in list_candidates(toolkit, torch, platform, _ANY)
        if not errors(candidate.findings) and (torch.name == "conda" or candidate.exact)
    ]
    found: dict[Version, Offer] = {}
    for candidate in sorted(
        usable, key=lambda candidate: (candidate.stack.torch_cuda, candidate.stack.torch), reverse=True
    ):
        cuda, release = candidate.stack.cuda, candidate.stack.torch
        if offer := found.get(cuda):
            if release != offer.stack.torch and trial.torch_solves(candidate):
                found[cuda] = replace(offer, other_torches=tuple(sorted({*offer.other_torches, release}, reverse=True)))
        elif choice := trial.choose(candidate):
            found[cuda] = Offer(stack=choice.stack, torch_from=torch.name, needs=needs)
    return found


def _newest_first(found: Iterable[Offer]) -> list[Offer]:
    return sorted(found, key=lambda offer: offer.stack.cuda[:2], reverse=True)
