"""Try the sources of torch and of nvcc in order, asking for consent where one needs it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from provisioner.errors import NoStack, Unreachable
from provisioner.findings import errors
from provisioner.resolve.catalog import Catalog, NoSuchChannel
from provisioner.resolve.consent import Ask, ExtraChannels
from provisioner.resolve.constraints import Constraint, Constraints, constraints_of
from provisioner.resolve.request import Request
from provisioner.resolve.search import PYTORCH, Blocked, Channels, Finder, Resolution, blocked_error
from provisioner.resolve.toolkits import CondaForge, SystemToolkit, label_version
from provisioner.resolve.torch_sources import CondaTorch, ExpectedWheels, InstalledTorch, TorchSource, Wheels
from provisioner.resolve.trial import CCACHE, Failures, judge_candidate
from provisioner.rules.cuda import release, releases
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.torch import pytorch_channel_builds
from provisioner.rules.versions import Span, Version, dotted
from provisioner.sources.index import pytorch_index

_OLDEST_CUDA = (11, 6)


def find_toolkit(finder: Finder, constraints: Constraints, torch: TorchSource, ask: Ask | None) -> Resolution | None:
    """Find a stack for one source of torch: with the nvcc that needs no consent, else with NVIDIA's."""
    first = finder.first_toolkit(constraints, torch)
    if first:
        found = finder.search(constraints, first, torch)
        if found or finder.request.toolkit or finder.has_candidates(constraints.without("python"), first, torch):
            return found
    extras = _list_labels(finder, constraints, torch, insisted=not first)
    return _search_other_channels(finder, extras, constraints, torch, ask)


def _list_labels(
    finder: Finder, constraints: Constraints, torch: TorchSource, *, insisted: bool
) -> Iterator[ExtraChannels]:
    """Return NVIDIA's labels for the CUDA minors that would do, the newest first."""
    named = [label_version(label)[:2] for label in finder.named_labels(constraints)]
    for cuda in sorted(named or finder.system(constraints, torch).minors(""), reverse=True):
        on_forge = finder.forge_has_nvcc(constraints, cuda)
        helps = insisted or (release(cuda) and not on_forge)
        if helps and finder.has_candidates(constraints, SystemToolkit(finder.catalog, (cuda,)), torch):
            yield ExtraChannels(
                cuda=cuda,
                channels=(finder.labels(constraints, cuda)[0],),
                toolkit_is_enough=True,
                installed=finder.installed().get(cuda, "") if finder.request.toolkit != "nvidia" else "",
            )


def find_conda(
    finder: Finder, constraints: Constraints, ask: Ask | None, companions_from: Wheels | None = None
) -> Resolution | None:
    forge = CondaTorch(finder.catalog, companions_from=companions_from)
    if toolkit := finder.first_toolkit(constraints, forge):
        if found := finder.search(constraints, toolkit, forge):
            return found
        # Another channel is worth asking for only where conda-forge has nothing to try.
        any_python = constraints.without("python")
        if finder.request.toolkit == "conda-forge" or finder.has_candidates(any_python, toolkit, forge):
            return None
    extras = _list_extra_channels(finder, constraints, forge)
    return _search_other_channels(finder, extras, constraints, forge, ask)


def _search_other_channels(
    finder: Finder, extras: Iterable[ExtraChannels], constraints: Constraints, torch: TorchSource, ask: Ask | None
) -> Resolution | None:
    """Try each CUDA minor's channels in turn. A label that does not exist is reported only if none has a stack."""
    absent = []
    for extra in extras:
        try:
            if found := _search_with_consent(finder, extra, constraints, torch, ask):
                return found
        except Blocked as block:
            if not isinstance(block.failure, NoSuchChannel):
                raise
            absent.append(block)
    if absent:
        raise absent[0]
    return None


def _search_with_consent(
    finder: Finder, extra: ExtraChannels, constraints: Constraints, torch: TorchSource, ask: Ask | None
) -> Resolution | None:
    """Search one of NVIDIA's labels, or an installed toolkit if the user prefers it. Raise Blocked on a refusal."""
    lacking = finder.channels.lacking_consent(extra.channels)
    # Consent to the label alone is enough where conda-forge has some torch for it.
    label_may_do = lacking == [PYTORCH] and extra.toolkit_is_enough
    if lacking and not label_may_do:
        answer = finder.obtain_consent(extra, ask)
        if answer == "system":
            return finder.search(constraints, SystemToolkit(finder.catalog, (extra.cuda,)), torch)
        if not answer:
            raise Blocked(extra)
    # conda's torch that was built for this very minor comes first, on either channel.
    exact = [torch] if torch.name == "conda" else []
    if PYTORCH in extra.channels and not finder.channels.lacking_consent([PYTORCH]):
        exact.append(CondaTorch(finder.catalog, PYTORCH))
    try:
        for source in exact:
            if found := finder.search_labels(constraints, extra.cuda, source, exact_only=True):
                return found
        found = finder.search_labels(constraints, extra.cuda, torch)
    except Unreachable as failure:
        raise Blocked(extra, failure) from None
    if label_may_do and not found:
        raise Blocked(extra)
    return found


def _list_extra_channels(finder: Finder, constraints: Constraints, forge: CondaTorch) -> Iterator[ExtraChannels]:
    """Return the CUDA minors that other channels may have a stack for, the best first. It reads only conda-forge."""
    asked, toolkit = constraints.exact("cuda"), finder.request.toolkit
    minors = [label_version(label)[:2] for label in finder.named_labels(constraints)]
    if not minors and toolkit == "system":
        minors = finder.system(constraints, forge).minors("")
    insisted = bool(minors) or toolkit == "nvidia"
    exactly = (
        {build.cuda for platform in constraints.platforms for build in forge.builds(platform, constraints)}
        if insisted
        else ()
    )
    for cuda in sorted(minors or releases(), key=lambda cuda: (cuda in exactly, cuda), reverse=True):
        if not constraints.allow("cuda", cuda) or not (insisted or release(cuda)):
            continue
        built = [_forge_cudas(forge, constraints, platform, cuda) for platform in constraints.platforms]
        exact = all(cuda in cudas for cudas in built)
        pytorch = not exact and "linux-aarch64" not in constraints.platforms and _pytorch_may_have(constraints, cuda)
        forge_has_nvcc = finder.forge_has_nvcc(constraints, cuda)
        label_helps = all(built) and (insisted or (not forge_has_nvcc and (exact or cuda == asked)))
        if not pytorch and (not label_helps or toolkit == "system"):
            continue
        gcc = () if constraints.platforms == ["win-64"] else constraints.exact("gcc")
        stack = Stack(cuda=cuda, gpus=constraints.gpus, gcc=gcc, torch=constraints.exact("torch"))
        if broken := errors(judge_candidate(stack)):
            finder.failures.refusals += broken
        else:
            label = finder.labels(constraints, cuda)[0]
            yield ExtraChannels(
                cuda=cuda,
                channels=(label, PYTORCH) if pytorch else (label,),
                toolkit_is_enough=all(built) and toolkit != "system",
                installed=finder.installed().get(cuda, "") if toolkit != "nvidia" else "",
            )


def _forge_cudas(forge: CondaTorch, constraints: Constraints, platform: str, cuda: Version) -> set[Version]:
    """Return the CUDA versions of conda-forge's wanted torch builds that this toolkit could serve."""
    return {
        build.cuda
        for build in forge.builds(platform, constraints)
        if build.cuda[0] == cuda[0] and build.cuda <= cuda and constraints.allow("torch", build.version, platform)
    }


def _pytorch_may_have(constraints: Constraints, cuda: Version) -> bool:
    return any(
        built == cuda
        and constraints.allow("torch", torch)
        and not errors(judge(Stack(torch=torch, gpus=constraints.gpus)))
        for torch, built in pytorch_channel_builds()
    )


def find_wheels(finder: Finder, constraints: Constraints, ask: Ask | None) -> Resolution | None:
    own = Wheels(finder.catalog)
    if finder.channels.pytorch_index:
        return find_toolkit(finder, constraints, replace(own, variants=_list_index_variants(finder, constraints)), ask)

    found = _find_without_asking(finder, constraints, own)
    if isinstance(found, Resolution) and found.exact:
        return found
    extra = _what_to_ask(finder, constraints, has_stack=isinstance(found, Resolution))
    if (extra.worth_asking or finder.request.torch_from) and finder.obtain_consent(extra, ask) == "nvidia":
        try:
            return find_wheels(finder, constraints, ask)
        except Unreachable as failure:
            raise Blocked(extra, failure) from None
    if not found and extra.worth_asking:
        raise Blocked(extra)
    return find_toolkit(finder, constraints, own, ask)


def _what_to_ask(finder: Finder, constraints: Constraints, *, has_stack: bool) -> ExtraChannels:
    """Return PyTorch's index, with any channel that its stack would need, so that one question covers both."""
    expected = _find_without_asking(replace(finder, failures=Failures()), constraints, ExpectedWheels())
    extra = ExtraChannels(cuda=constraints.exact("cuda"), channels=(), index=pytorch_index(), worth_asking=False)
    if isinstance(expected, Blocked):
        lacking = tuple(finder.channels.lacking_consent(expected.extra.channels))
        return replace(extra, cuda=expected.extra.cuda, channels=lacking, worth_asking=not has_stack)
    if expected:
        cuda = min(choice.stack.cuda[:2] for choice in expected.choices.values())
        return replace(extra, cuda=cuda, worth_asking=expected.exact or not has_stack)
    return extra


def _find_without_asking(finder: Finder, constraints: Constraints, torch: TorchSource) -> Resolution | Blocked | None:
    try:
        return find_toolkit(finder, constraints, torch, None)
    except Blocked as block:
        return block


def _list_index_variants(finder: Finder, constraints: Constraints) -> list[Version]:
    """Return the CUDA minors whose torch a wanted toolkit could serve. PyTorch's index has no list of them."""
    on_forge = {cuda for platform in constraints.platforms for cuda in CondaForge(finder.catalog).minors(platform)}
    minors = sorted(cuda for cuda in {*releases(), *on_forge} if cuda >= _OLDEST_CUDA)
    wanted = [cuda for cuda in minors if constraints.allow("cuda", cuda)]
    return [built for built in minors if any(built in Span(cuda[:1], cuda) for cuda in wanted)]


def find(finder: Finder, constraints: Constraints, ask: Ask | None = None) -> Resolution | None:
    """Find a stack with conda's torch, else with wheels, else with conda's torch and its companions from wheels.

    Without `ask`, only what already has consent is read. Raises Blocked where consent could help.
    """
    if finder.request.torch_from == "wheels":
        return find_wheels(finder, constraints, ask)
    blocks = []
    try:
        if found := find_conda(finder, constraints, ask):
            return found
    except Blocked as block:
        blocks.append(block)
    others: list[Callable[[], Resolution | None]] = (
        [] if finder.request.torch_from else [lambda: find_wheels(finder, constraints, ask)]
    )
    if any(constraints.companions(platform) for platform in constraints.platforms if platform != "win-64"):
        others.append(lambda: find_conda(finder, constraints, None, Wheels(finder.catalog)))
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


def try_find(finder: Finder, constraints: Constraints, ask: Ask | None = None) -> Resolution | Blocked | None:
    """Search as `find` does, but return a block instead of raising it."""
    try:
        return find(finder, constraints, ask)
    except Blocked as block:
        return block


def find_unblocked(finder: Finder, constraints: Constraints) -> Resolution | None:
    """Find a stack that needs no more consent."""
    found = try_find(finder, constraints)
    return found if isinstance(found, Resolution) else None


def resolve_toolchain(
    catalog: Catalog,
    stack: Stack,
    *,
    toolkit: str = "",
    dev_packages: Sequence[str] = (),
    ask: Ask,
    installed: Callable[[], Mapping[Version, str]],
    command: Callable[..., str],
    limits: Sequence[Constraint] = (),
) -> Resolution:
    """Find a toolchain for an installed torch. `command` writes the user's command with more flags."""
    request = Request(toolkit=toolkit, platforms=(stack.platform,), gpus=stack.gpus)
    extras = [] if stack.windows else [Constraint(kind="package", label=CCACHE.name, spec=CCACHE)]
    finder = Finder(catalog=catalog, request=request, channels=Channels(), installed=installed, extras=extras)
    constraints = constraints_of(request, limits, (), list(installed()) if toolkit == "system" else ())
    try:
        found = find_toolkit(finder, constraints, InstalledTorch(stack, dev_packages), ask)
    except Blocked as block:
        with_consent = "" if block.failure else command("--yes")
        raise blocked_error(block, constraints, with_consent, command("--toolkit", "system")) from None
    if found:
        return found
    if refusals := finder.failures.refusals:
        raise NoStack.of([refusals[-1]])
    raise NoStack(
        f"no toolchain fits torch {dotted(stack.torch)} with CUDA {dotted(stack.torch_cuda)} on {stack.platform}",
        evidence="the packages for it do not solve together; --verbose shows the solver's account"
        if finder.failures.account
        else f"it needs nvcc {stack.torch_cuda[0]}.x, and none is on offer",
        fix=""
        if toolkit == "system"
        else f"{command('--toolkit', 'system')}    # with NVIDIA's CUDA Toolkit installed",
        detail=finder.failures.account,
    )
