"""Try the sources of torch and of the toolkit in order, asking for consent where one needs it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from provisioner.errors import Unreachable
from provisioner.findings import errors
from provisioner.resolve.candidates import judge_candidate
from provisioner.resolve.channels import PYTORCH
from provisioner.resolve.consent import Ask, ExtraChannels
from provisioner.resolve.constraints import Wants
from provisioner.resolve.finder import Blocked, Finder, first_found
from provisioner.resolve.search import Resolution, viable
from provisioner.resolve.toolkits import CondaForge, SystemToolkit, label_version
from provisioner.resolve.torch_sources import CondaTorch, ExpectedWheels, TorchSource, Wheels
from provisioner.resolve.trial import Failures
from provisioner.rules.cuda import release, releases
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.torch import pytorch_channel_builds
from provisioner.rules.versions import Span, Version
from provisioner.sources.index import pytorch_index

_OLDEST_CUDA = (11, 6)


def find_toolkit(finder: Finder, wants: Wants, torch: TorchSource, ask: Ask | None) -> Resolution | None:
    first = finder.first_toolkit(wants, torch)
    if first:
        found = finder.search(wants, first, torch)
        if found or finder.request.toolkit or viable(finder.trial(wants.without("python"), first, torch)):
            return found
    extras = _labels(finder, wants, torch, insisted=not first)
    return first_found(extras, lambda extra: _search_toolkit_with_consent(finder, extra, wants, torch, ask))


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
                installed=finder.installed().get(cuda, "") if finder.request.toolkit != "nvidia" else "",
            )


def _search_toolkit_with_consent(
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


def find_conda(
    finder: Finder, wants: Wants, ask: Ask | None, companions_from: Wheels | None = None
) -> Resolution | None:
    forge = CondaTorch(finder.catalog, companions_from=companions_from)
    if toolkit := finder.first_toolkit(wants, forge):
        if found := finder.search(wants, toolkit, forge):
            return found
        # Another channel is worth asking for only where conda-forge has nothing to try.
        if finder.request.toolkit == "conda-forge" or viable(finder.trial(wants.without("python"), toolkit, forge)):
            return None
    extras = _extra_channels(finder, wants, forge)
    return first_found(extras, lambda extra: _search_with_consent(finder, extra, wants, forge, ask))


def _search_with_consent(
    finder: Finder, extra: ExtraChannels, wants: Wants, forge: CondaTorch, ask: Ask | None
) -> Resolution | None:
    lacking = finder.channels.lacking_consent(extra.channels)
    # Naming the label alone is enough where conda-forge has some torch for it.
    enough = lacking == [PYTORCH] and extra.toolkit_is_enough
    if lacking and not enough:
        answer = finder.obtain_consent(extra, ask)
        if answer == "system":
            return finder.search(wants, SystemToolkit(finder.catalog, (extra.cuda,)), forge)
        if not answer:
            raise Blocked(extra)
    may_use_pytorch = PYTORCH in extra.channels and not finder.channels.lacking_consent([PYTORCH])
    attempts = [(forge, True), *[(CondaTorch(finder.catalog, PYTORCH), True)] * may_use_pytorch, (forge, False)]
    try:
        for torch, exact_only in attempts:
            if found := finder.search_labels(wants, extra.cuda, torch, exact_only=exact_only):
                return found
    except Unreachable as failure:
        raise Blocked(extra, failure) from None
    if enough:
        raise Blocked(extra)
    return None


def _extra_channels(finder: Finder, wants: Wants, forge: CondaTorch) -> Iterator[ExtraChannels]:
    """The CUDA minors that other channels may have a stack for, the best first. It reads only conda-forge."""
    asked, toolkit = wants.exact("cuda"), finder.request.toolkit
    minors = [label_version(label)[:2] for label in finder.named_labels(wants)]
    if not minors and toolkit == "system":
        minors = finder.system(wants, forge).minors("")
    insisted = bool(minors) or toolkit == "nvidia"
    exactly = (
        {build.cuda for platform in wants.platforms for build in forge.builds(platform, wants)} if insisted else ()
    )
    for cuda in sorted(minors or releases(), key=lambda cuda: (cuda in exactly, cuda), reverse=True):
        if not wants.allow("cuda", cuda) or not (insisted or release(cuda)):
            continue
        built = [_forge_cudas(forge, wants, platform, cuda) for platform in wants.platforms]
        exact = all(cuda in cudas for cudas in built)
        pytorch = not exact and "linux-aarch64" not in wants.platforms and _pytorch_may_have(wants, cuda)
        forge_has_nvcc = all(cuda in CondaForge(finder.catalog).minors(platform) for platform in wants.platforms)
        label_helps = all(built) and (insisted or (not forge_has_nvcc and (exact or cuda == asked)))
        if not pytorch and (not label_helps or toolkit == "system"):
            continue
        gcc = () if wants.platforms == ["win-64"] else wants.exact("gcc")
        stack = Stack(cuda=cuda, gpus=wants.gpus, gcc=gcc, torch=wants.exact("torch"))
        if broken := errors(judge_candidate(stack)):
            finder.failures.refusals += broken
        else:
            yield ExtraChannels(
                cuda=cuda,
                channels=(finder.labels(wants, cuda)[0], *[PYTORCH] * pytorch),
                toolkit_is_enough=all(built) and toolkit != "system",
                installed=finder.installed().get(cuda, "") if toolkit != "nvidia" else "",
            )


def _forge_cudas(forge: CondaTorch, wants: Wants, platform: str, cuda: Version) -> set[Version]:
    """The CUDA versions of conda-forge's wanted torch builds that this toolkit could serve."""
    return {
        build.cuda
        for build in forge.builds(platform, wants)
        if build.cuda[0] == cuda[0] and build.cuda <= cuda and wants.allow("torch", build.version, platform)
    }


def _pytorch_may_have(wants: Wants, cuda: Version) -> bool:
    return any(
        built == cuda and wants.allow("torch", torch) and not errors(judge(Stack(torch=torch, gpus=wants.gpus)))
        for torch, built in pytorch_channel_builds()
    )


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


def find(finder: Finder, wants: Wants, ask: Ask | None = None) -> Resolution | None:
    """conda where it meets every want, else wheels, else conda's torch with its companions from wheels.

    Without `ask`, only what already has consent is read. Raises Blocked where consent could help.
    """
    if finder.request.torch_from == "wheels":
        return find_wheels(finder, wants, ask)
    blocks = []
    try:
        if found := find_conda(finder, wants, ask):
            return found
    except Blocked as block:
        blocks.append(block)
    others: list[Callable[[], Resolution | None]] = (
        [] if finder.request.torch_from else [lambda: find_wheels(finder, wants, ask)]
    )
    if any(wants.companions(platform) for platform in wants.platforms if platform != "win-64"):
        others.append(lambda: find_conda(finder, wants, None, Wheels(finder.catalog)))
    for other in others:
        try:
            if not finder.unread and (found := other()):
                return found
        except Blocked as block:
            blocks.append(block)
        except Unreachable as failure:
            finder.unread.append(failure)
    if blocks:
        raise blocks[0]
    return None
