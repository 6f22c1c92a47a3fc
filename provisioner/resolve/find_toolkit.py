"""A stack for a torch that brings its own CUDA libraries, so that only nvcc may need another channel."""

from collections.abc import Iterator

from provisioner.errors import Unreachable
from provisioner.resolve.finder import Ask, Blocked, ExtraChannels, Finder, first_found
from provisioner.resolve.search import Resolution, viable
from provisioner.resolve.toolkits.conda_forge import CondaForge
from provisioner.resolve.toolkits.nvidia import label_version
from provisioner.resolve.toolkits.system import SystemToolkit
from provisioner.resolve.torch.source import TorchSource
from provisioner.resolve.wants import Wants
from provisioner.rules.cuda import release


def find_toolkit(finder: Finder, wants: Wants, torch: TorchSource, ask: Ask | None) -> Resolution | None:
    first = finder.first_toolkit(wants, torch)
    if first:
        found = finder.search(wants, first, torch)
        if found or finder.request.toolkit or viable(finder.trial(wants.without("python"), first, torch)):
            return found
    extras = _labels(finder, wants, torch, insisted=not first)
    return first_found(extras, lambda extra: _search_with_consent(finder, extra, wants, torch, ask))


def _labels(finder: Finder, wants: Wants, torch: TorchSource, *, insisted: bool) -> Iterator[ExtraChannels]:
    """NVIDIA's labels for the CUDA minors that would do, the newest first."""
    named = [label_version(label)[:2] for label in finder.named_labels(wants)]
    for cuda in sorted(named or finder.system(wants, torch).minors(""), reverse=True):
        on_forge = all(cuda in CondaForge(finder.catalog).minors(platform) for platform in wants.platforms)
        helps = insisted or (release(cuda) and not on_forge)
        if helps and viable(finder.trial(wants, SystemToolkit(finder.catalog, (cuda,)), torch)):
            yield ExtraChannels(
                cuda=cuda,
                channels=(finder.labels(wants, cuda)[0],),
                toolkit_is_enough=True,
                installed=finder.request.toolkit != "nvidia" and cuda in finder.installed(),
            )


def _search_with_consent(
    finder: Finder, extra: ExtraChannels, wants: Wants, torch: TorchSource, ask: Ask | None
) -> Resolution | None:
    if finder.channels.lacking_consent(extra.channels):
        answer = finder.obtain_consent(extra, ask)
        if answer == "system":
            return finder.search(wants, SystemToolkit(finder.catalog, (extra.cuda,)), torch)
        if not answer:
            raise Blocked(extra)
    try:
        return finder.search_labels(wants, extra.cuda, torch)
    except Unreachable as failure:
        raise Blocked(extra, failure) from None
