"""A stack on torch's wheels: from the project's own index, else with consent from PyTorch's."""

from dataclasses import replace

from provisioner.errors import Unreachable
from provisioner.resolve.find_toolkit import find_toolkit
from provisioner.resolve.finder import Ask, Blocked, ExtraChannels, Finder
from provisioner.resolve.search import Resolution
from provisioner.resolve.toolkits.conda_forge import CondaForge
from provisioner.resolve.torch.expected import ExpectedWheels
from provisioner.resolve.torch.source import TorchSource
from provisioner.resolve.torch.wheels import Wheels
from provisioner.resolve.trial import Failures
from provisioner.resolve.wants import Wants
from provisioner.rules.cuda import releases
from provisioner.rules.versions import Span, Version
from provisioner.sources.index import pytorch_index

_OLDEST_CUDA = (11, 6)


def find_wheels(finder: Finder, wants: Wants, ask: Ask | None) -> Resolution | None:
    own = Wheels(finder.catalog)
    if finder.channels.pytorch_index:
        return find_toolkit(finder, wants, replace(own, variants=_variants(finder, wants)), ask)

    found = _without_asking(finder, wants, own)
    if isinstance(found, Resolution) and found.exact:
        return found
    extra = _what_to_ask(finder, wants, has_stack=isinstance(found, Resolution))
    if (extra.worth_asking or finder.request.torch_from) and finder.obtain_consent(extra, ask) == "nvidia":
        try:
            return find_wheels(finder, wants, ask)
        except Unreachable as failure:
            raise Blocked(extra, failure) from None
    if not found and extra.worth_asking:
        raise Blocked(extra)
    return find_toolkit(finder, wants, own, ask)


def _what_to_ask(finder: Finder, wants: Wants, *, has_stack: bool) -> ExtraChannels:
    """PyTorch's index, with any channel that the stack expected from it needs, so that one question covers both."""
    expected = _without_asking(replace(finder, failures=Failures()), wants, ExpectedWheels())
    extra = ExtraChannels(cuda=wants.exact("cuda"), channels=(), index=pytorch_index(), worth_asking=False)
    if isinstance(expected, Blocked):
        lacking = tuple(finder.channels.lacking_consent(expected.extra.channels))
        return replace(extra, cuda=expected.extra.cuda, channels=lacking, worth_asking=not has_stack)
    if expected:
        cuda = min(choice.stack.cuda[:2] for choice in expected.choices.values())
        return replace(extra, cuda=cuda, worth_asking=expected.exact or not has_stack)
    return extra


def _without_asking(finder: Finder, wants: Wants, torch: TorchSource) -> Resolution | Blocked | None:
    try:
        return find_toolkit(finder, wants, torch, None)
    except Blocked as block:
        return block


def _variants(finder: Finder, wants: Wants) -> list[Version]:
    """The CUDA minors whose torch a wanted toolkit could serve. PyTorch's index has no list of them."""
    on_forge = {cuda for platform in wants.platforms for cuda in CondaForge(finder.catalog).minors(platform)}
    minors = sorted(cuda for cuda in {*releases(), *on_forge} if cuda >= _OLDEST_CUDA)
    wanted = [cuda for cuda in minors if wants.allow("cuda", cuda)]
    return [built for built in minors if any(built in Span(cuda[:1], cuda) for cuda in wanted)]
