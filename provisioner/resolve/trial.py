"""List the candidate stacks that metadata offers, and find pins for one that are known to solve."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from provisioner.findings import Finding, errors
from provisioner.resolve.catalog import CONDA_FORGE, Catalog, Unsolvable, channel_url
from provisioner.resolve.constraints import Constraint, Constraints
from provisioner.resolve.specs import Spec, merge_specs, parse_spec, series
from provisioner.resolve.toolkits import IN_TOOLKIT, ToolkitSource
from provisioner.resolve.torch_sources import Pins, TorchBuild, TorchSource, WheelPin
from provisioner.rules import architectures
from provisioner.rules.cuda import newest_cudnn, releases
from provisioner.rules.judge import judge
from provisioner.rules.packages import Package, judge_packages, stack_of
from provisioner.rules.stack import Stack
from provisioner.rules.torch import caps
from provisioner.rules.versions import Version, dotted

# Later releases refuse code that was written for earlier ones: setup.py tricks in Python 3.13, and in gcc 13,
# sources that relied on <cstdint> coming with other headers.
BEST_PYTHON = (3, 12)
BEST_GCC = 12
OLDEST_PYTHON = (3, 8)
# setuptools 82 dropped pkg_resources, which many setup.py files import.
SETUPTOOLS_BELOW: Version = (82,)
# Far below the glibc 2.41 that clashes with CUDA's math headers, and no newer than the machines that pixi assumes.
_SYSROOT = ">=2.17,<2.29"
CONVENIENCES: tuple[Spec, ...] = (Spec("cmake"), Spec("packaging"), Spec("psutil"), Spec("wheel"))
CCACHE = Spec("ccache", ">=4.8")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    stack: Stack
    """CUDA and torch, with no Python or gcc yet."""
    builds: tuple[TorchBuild, ...]
    """A build of that torch for each Python, the best first."""
    findings: tuple[Finding, ...]

    @property
    def exact(self) -> bool:
        """Whether nvcc is the CUDA minor that torch was built with."""
        return self.stack.cuda == self.stack.torch_cuda

    @property
    def strains_gpu(self) -> bool:
        """Whether a target GPU is served only through PTX, or by code for an older one."""
        return any(map(architectures.concerns_gpu, self.findings))


def list_candidates(
    toolkit: ToolkitSource, torch: TorchSource, platform: str, constraints: Constraints
) -> Iterator[Candidate]:
    """Return each toolkit with each torch of its major and no newer minor, the oldest torch first.

    Those that break a rule are included. A torch that is installed cannot change, so it gets older toolkits too.
    """
    minors = [cuda for cuda in toolkit.minors(platform) if constraints.allow("cuda", cuda, platform)]
    arm_variant = next((spec.build for spec in constraints.specs(platform) if spec.name == "arm-variant"), "")
    by_python: dict[tuple[Version, Version], dict[Version, TorchBuild]] = {}
    for build in torch.builds(platform, constraints) if minors else ():
        by_python.setdefault((build.version, build.cuda), {})[build.python] = build
    for (release, built), builds in sorted(by_python.items()):
        pythons = [python for python in builds if python >= OLDEST_PYTHON and constraints.allow("python", python)]
        if not (pythons and constraints.allow("torch", release, platform)):
            continue
        ranked = tuple(builds[python] for python in sorted(pythons, key=_python_rank))
        for cuda in minors:
            if cuda[0] == built[0] and (cuda >= built or torch.name == "installed"):
                stack = Stack(
                    platform=platform,
                    cuda=cuda,
                    torch=release,
                    torch_cuda=built,
                    torch_origin=ranked[0].origin,
                    arm_variant=arm_variant,
                )
                stack = replace(stack, gpus=constraints.gpus) if constraints.gpus else _with_default_gpus(stack)
                findings = judge_candidate(replace(stack, gcc=() if stack.windows else constraints.exact("gcc")))
                yield Candidate(stack=stack, builds=ranked, findings=findings)


@cache
def judge_candidate(stack: Stack) -> tuple[Finding, ...]:
    """Apply the rules, and refuse an unknown GPU, which they let pass, for a CUDA that they know."""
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


def rank_gcc_versions(catalog: Catalog, channel: str, stack: Stack, constraints: Constraints) -> list[Version]:
    """Return the versions of gcc to try, the best first: a major where all its releases will do, else a minor."""
    offered = {package.numbers[:2] for package in catalog.packages(channel, stack.platform, f"gxx_{stack.platform}")}
    stack = replace(stack, gpus=())
    without_gcc = set(judge_candidate(stack))
    added = {gcc: set(judge_candidate(replace(stack, gcc=gcc))) - without_gcc for gcc in offered}
    usable = {gcc for gcc in offered if constraints.allow("gcc", gcc) and not errors(added[gcc])}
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
    """Give a stack those of the default GPUs that it can serve, so that they never rule it out."""
    return replace(stack, gpus=architectures.default_gpus(stack))


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One platform's stack."""

    stack: Stack
    pins: tuple[Spec, ...]
    packages: Mapping[str, Package]
    findings: tuple[Finding, ...]
    wheels: tuple[WheelPin, ...] = ()
    asked: tuple[Spec, ...] = ()
    """The user's own packages, which were solved with the pins."""

    @property
    def torch_version(self) -> str:
        return dotted(self.stack.torch)


@dataclass
class Failures:
    """Why candidates were turned down."""

    refusals: list[Finding] = field(default_factory=list)
    """By the rules."""
    account: str = ""
    """The solver's, where the latest to be turned down did not solve."""


@dataclass(kw_only=True)
class Trial:
    """Solves the candidates of one source of nvcc and one of torch."""

    catalog: Catalog
    toolkit: ToolkitSource
    torch: TorchSource
    channels: Sequence[str]
    constraints: Constraints
    extras: Sequence[Constraint] = ()
    """Added where they fit, like the toolkit's conveniences."""
    python: Version = ()
    """Tried before the usual favourite."""
    bare: bool = False
    """Leave out everything optional."""
    failures: Failures = field(default_factory=Failures)
    _solve_failed: bool = False
    _brings_torch: bool = False
    """A conda package of the user's requires conda's torch, so no other torch can be had."""

    def choose(self, candidate: Candidate) -> Choice | None:
        """Return the best set of packages for a candidate that solves and passes the rules."""
        stack = candidate.stack
        if self._brings_torch:
            return None
        for torch, pins in self._list_pin_sets(candidate):
            optional = [] if self.bare else self._optional_specs(stack, torch)
            packages = self._solve(stack, [*pins, *optional])
            if not packages and self._solve(stack, pins):
                pins += self._keep_solvable(stack, pins, optional)
                packages = self._solve(stack, pins)
            else:
                pins += optional
            if packages:
                known = self._known_parts(candidate, torch)
                findings = judge_packages(packages, {}, known, needless=torch.needless)
                if not errors(findings):
                    return Choice(
                        stack=stack_of(packages, known),
                        pins=self._final_pins(pins, packages),
                        packages=packages,
                        findings=tuple(findings),
                        wheels=torch.wheels,
                        asked=tuple(self.constraints.specs(stack.platform)),
                    )
                self.failures.refusals += errors(findings)
                self.failures.account = ""
                if any(finding.cause == "binary-torch-mismatch" for finding in findings):
                    self._brings_torch = True
                    return None
            self._solve_failed = True
        return None

    def torch_solves(self, candidate: Candidate) -> bool:
        """Return whether its torch solves alone, which is quicker to tell than `choose`."""
        pins = self.torch.pins(candidate.builds[0], candidate.stack.platform, [])
        return bool(pins and self._solve(candidate.stack, pins.conda) is not None)

    def _list_pin_sets(self, candidate: Candidate) -> Iterator[tuple[Pins, list[Spec]]]:
        """Return sets of pins for a candidate, the best first.

        After a first failure, each part is solved alone before it is combined. Those answers are remembered, so one
        broken part costs one solve and not one for each combination.
        """
        stack = candidate.stack

        def parts_solve(*parts: Sequence[Spec]) -> bool:
            return not self._solve_failed or all(self._solve(stack, part) is not None for part in parts)

        for whole_toolkit in self.toolkit.pins(stack.platform, stack.cuda, stack.torch_cuda):
            for build in sorted(candidate.builds, key=lambda build: build.python != self.python):
                python = self._python_pins(stack, build)
                if not parts_solve([], python):
                    continue
                torch = self.torch.pins(build, stack.platform, self.constraints.companions(stack.platform))
                if not torch:
                    continue
                toolkit = [spec for spec in whole_toolkit if spec.name not in torch.needless]
                if self.toolkit.name == "system" and self.torch.name == "installed":
                    torch = replace(torch, conda=tuple(spec for spec in torch.conda if spec.name not in IN_TOOLKIT))
                base = [*torch.conda, *python, Spec("ninja")]
                for cudnn in [[]] if "cudnn" in torch.needless else _cudnn_pins(stack, build):
                    for compiler in self._compiler_pins(stack):
                        if parts_solve(compiler, torch.conda, toolkit, base, [*base, *toolkit, *cudnn]):
                            yield torch, [*base, *toolkit, *cudnn, *compiler]

    def _known_parts(self, candidate: Candidate, torch: Pins) -> Stack:
        """Return the parts of the stack that the conda packages cannot tell."""
        stack = candidate.stack
        known = Stack(
            platform=stack.platform, gpus=stack.gpus, cuda=stack.cuda if self.toolkit.name == "system" else ()
        )
        if self.torch.name == "conda":
            return known
        python = candidate.builds[0].python if self.torch.name == "installed" else ()
        return replace(stack, cuda=known.cuda, cudnn=torch.cudnn, python=python)

    def _python_pins(self, stack: Stack, build: TorchBuild) -> list[Spec]:
        """Pin Python, and the packages in it that torch limits."""
        if self.torch.name == "installed":
            return []
        below = {"setuptools": SETUPTOOLS_BELOW}
        for cap in caps(stack):
            if self.torch.name == "conda" or cap.package in below:
                below[cap.package] = min(cap.below, below.get(cap.package, cap.below))
        pins = [series("python", max(build.python, self.constraints.exact("python"), key=len)), Spec("pip")]
        pins += [Spec(name, f"<{dotted(limit)}") for name, limit in below.items()]
        # Python.h included crypt.h until 3.9, and conda's sysroot does not have it.
        return [*pins, Spec("libxcrypt")] if build.python < (3, 9) and not stack.windows else pins

    def _compiler_pins(self, stack: Stack) -> list[list[Spec]]:
        if stack.windows:
            return [[]]
        asked = self.constraints.exact("gcc")
        return [
            [series(f"gxx_{stack.platform}", max(gcc, asked, key=len)), Spec(f"sysroot_{stack.platform}", _SYSROOT)]
            for gcc in rank_gcc_versions(self.catalog, CONDA_FORGE, stack, self.constraints)
        ]

    def _optional_specs(self, stack: Stack, torch: Pins) -> list[Spec]:
        extras = [
            constraint.spec
            for constraint in self.extras
            if constraint.spec and constraint.platform in ("", stack.platform)
        ]
        tools = CONVENIENCES
        if self.torch.name == "installed":
            tools = (Spec("cuda-driver-dev"),) if self.toolkit.name == "conda-forge" else ()
        wanted = [*extras, *self.toolkit.conveniences(stack.platform), *tools]
        return [
            spec
            for spec in dict.fromkeys(wanted)
            if spec in extras or spec.name not in torch.needless
            if any(
                _may_fit(package, stack)
                for channel in self.channels
                for package in self.catalog.packages(channel, stack.platform, spec.name)
            )
        ]

    def _keep_solvable(self, stack: Stack, pins: list[Spec], optional: list[Spec]) -> list[Spec]:
        """Return as many of the optional packages as solve together with the pins."""
        if self._solve(stack, [*pins, *optional]):
            return optional
        if len(optional) == 1:
            return []
        first = self._keep_solvable(stack, pins, optional[: len(optional) // 2])
        return first + self._keep_solvable(stack, [*pins, *first], optional[len(optional) // 2 :])

    def _solve(self, stack: Stack, pins: Sequence[Spec]) -> Mapping[str, Package] | None:
        specs = [*pins, *self.constraints.specs(stack.platform)]
        limits = self.constraints.specs(stack.platform, installs=False)
        answer = self.catalog.solve(self.channels, stack.platform, specs, limits, stack.cuda)
        if isinstance(answer, Unsolvable):
            self.failures.account = answer.account
            return None
        return answer.packages

    def _final_pins(self, pins: list[Spec], packages: Mapping[str, Package]) -> tuple[Spec, ...]:
        """Return the pins to write: also cuDNN's major, and everything that came from a label."""
        labels = {channel_url(label) for label in self.toolkit.channels}
        final = {spec.name: spec for spec in merge_specs(pins)}
        if final.get("cudnn") == Spec("cudnn"):
            final["cudnn"] = series("cudnn", packages["cudnn"].numbers[:1])
        for name, package in packages.items():
            if package.channel in labels:
                final[name] = Spec(name, f"=={package.version}")
        return tuple(final[name] for name in sorted(final))


def _may_fit(package: Package, stack: Stack) -> bool:
    """Return False for a build that is tied to another CUDA, which would otherwise take several solves to find."""
    limits = [parse_spec(needed) for needed in package.depends if needed.startswith("cuda-version ")]
    return all(limit.allows(dotted(stack.cuda)) for limit in limits)


def _cudnn_pins(stack: Stack, build: TorchBuild) -> list[list[Spec]]:
    """List pins for cuDNN, the best first: the minor that is inside torch, then its major, then any."""
    last = newest_cudnn(stack)
    cap = [f"<{last[0]}.{last[1] + 1}"] if last else []
    inside = dict.fromkeys(f"{dotted(build.cudnn[:digits])}.*" for digits in (2, 1) if build.cudnn)
    return [[Spec("cudnn", ",".join(limits) or "*")] for limits in (*([limit, *cap] for limit in inside), cap)]
