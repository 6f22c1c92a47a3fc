"""The stacks that metadata offers for one platform, judged by the rules but not yet solved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from provisioner.findings import Finding, errors
from provisioner.resolve.constraints import Wants
from provisioner.resolve.metadata import Catalog
from provisioner.resolve.toolkits import ToolkitSource
from provisioner.resolve.torch_sources import TorchBuild, TorchSource
from provisioner.rules import architectures
from provisioner.rules.cuda import releases
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, dotted

# Later releases refuse code that was written for earlier ones: setup.py tricks in Python 3.13, and in gcc 13,
# sources that relied on <cstdint> coming with other headers.
BEST_PYTHON = (3, 12)
BEST_GCC = 12
OLDEST_PYTHON = (3, 8)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    stack: Stack
    """CUDA and torch, with no Python or gcc yet."""
    builds: tuple[TorchBuild, ...]
    """A build of that torch for each Python, the best first."""
    findings: tuple[Finding, ...]

    @property
    def strains_gpu(self) -> bool:
        """Whether a target GPU is served only through PTX, or by code for an older one."""
        return any(map(architectures.concerns_gpu, self.findings))


def candidates(toolkit: ToolkitSource, torch: TorchSource, platform: str, wants: Wants) -> Iterator[Candidate]:
    """Each toolkit with each torch of its major and no newer minor, the oldest torch first.

    Those that break a rule are included.
    """
    minors = [cuda for cuda in toolkit.minors(platform) if wants.allow("cuda", cuda, platform)]
    arm_variant = next((spec.build for spec in wants.specs(platform) if spec.name == "arm-variant"), "")
    by_python: dict[tuple[Version, Version], dict[Version, TorchBuild]] = {}
    for build in torch.builds(platform, wants) if minors else ():
        by_python.setdefault((build.version, build.cuda), {})[build.python] = build
    for (release, built), builds in sorted(by_python.items()):
        pythons = [python for python in builds if python >= OLDEST_PYTHON and wants.allow("python", python)]
        if not (pythons and wants.allow("torch", release, platform)):
            continue
        ranked = tuple(builds[python] for python in sorted(pythons, key=_python_rank))
        for cuda in minors:
            if cuda[0] == built[0] and cuda >= built:
                stack = Stack(
                    platform=platform,
                    cuda=cuda,
                    torch=release,
                    torch_cuda=built,
                    torch_origin=ranked[0].origin,
                    arm_variant=arm_variant,
                )
                stack = replace(stack, gpus=wants.gpus) if wants.gpus else _with_default_gpus(stack)
                findings = judge_candidate(replace(stack, gcc=() if stack.windows else wants.exact("gcc")))
                yield Candidate(stack=stack, builds=ranked, findings=findings)


@cache
def judge_candidate(stack: Stack) -> tuple[Finding, ...]:
    """The rules pass a GPU that they do not know, but no CUDA that they do know can compile for it."""
    known = architectures.known_capabilities()
    unknown = [
        Finding(
            cause="nvcc-too-old-for-gpu",
            summary=f"no CUDA up to {dotted(releases()[-1])} compiles for {gpu}",
            evidence="check the number with: nvidia-smi --query-gpu=compute_cap --format=csv",
        )
        for gpu in stack.gpus
        if () < stack.cuda[:2] <= releases()[-1]
        and gpu.capability not in known
        and not architectures.covered(gpu, known)
    ]
    return (*unknown, *judge(stack))


def gcc_choices(catalog: Catalog, channel: str, stack: Stack, wants: Wants) -> list[Version]:
    """The versions of gcc to try, the best first: a major where all its releases will do, else a minor."""
    offered = {package.numbers[:2] for package in catalog.packages(channel, stack.platform, f"gxx_{stack.platform}")}
    stack = replace(stack, gpus=())
    without_gcc = set(judge_candidate(stack))
    added = {gcc: set(judge_candidate(replace(stack, gcc=gcc))) - without_gcc for gcc in offered}
    usable = {gcc for gcc in offered if wants.allow("gcc", gcc) and not errors(added[gcc])}
    ranks = {}
    for gcc in usable:
        whole_major = all(other in usable for other in offered if other[0] == gcc[0])
        rank = (bool(added[gcc]), not whole_major, gcc[0] > BEST_GCC, abs(gcc[0] - BEST_GCC), -gcc[1])
        ranks[gcc[:1] if whole_major else gcc] = rank
    return sorted(ranks, key=lambda gcc: ranks[gcc])


def _python_rank(python: Version) -> tuple[int, bool]:
    return abs(python[1] - BEST_PYTHON[1]), python > BEST_PYTHON


@cache
def _with_default_gpus(stack: Stack) -> Stack:
    """The default targets never rule a stack out: it takes those that it can serve."""
    return replace(stack, gpus=architectures.default_gpus(stack))
