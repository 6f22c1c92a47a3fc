"""A stack on conda's torch: conda-forge alone, else with NVIDIA's and PyTorch's channels."""

from collections.abc import Iterator

from provisioner.errors import Unreachable
from provisioner.findings import errors
from provisioner.resolve.candidates import judge_candidate
from provisioner.resolve.channels import PYTORCH
from provisioner.resolve.finder import Ask, Blocked, ExtraChannels, Finder, first_found
from provisioner.resolve.search import Resolution, viable
from provisioner.resolve.toolkits.conda_forge import CondaForge
from provisioner.resolve.toolkits.nvidia import label_version
from provisioner.resolve.toolkits.system import SystemToolkit
from provisioner.resolve.torch.conda import CondaTorch
from provisioner.resolve.torch.wheels import Wheels
from provisioner.resolve.wants import Wants
from provisioner.rules.cuda import release, releases
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.torch import pytorch_channel_builds
from provisioner.rules.versions import Version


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
                installed=toolkit != "nvidia" and cuda in finder.installed(),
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
