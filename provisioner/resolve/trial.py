"""From a candidate to pins that are known to solve."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from provisioner.findings import Finding, errors
from provisioner.resolve.candidates import Candidate, gcc_choices
from provisioner.resolve.catalog import CONDA_FORGE, channel_url
from provisioner.resolve.constraints import Constraint, Wants
from provisioner.resolve.metadata import Catalog, Unsolvable
from provisioner.resolve.specs import Spec, merge_specs, parse_spec, series
from provisioner.resolve.toolkits import ToolkitSource
from provisioner.resolve.torch_sources import Pins, TorchBuild, TorchSource, WheelPin
from provisioner.rules.cuda import newest_cudnn
from provisioner.rules.packages import Package, judge_packages, stack_of
from provisioner.rules.stack import Stack
from provisioner.rules.torch import caps
from provisioner.rules.versions import Version, dotted

# setuptools 82 dropped pkg_resources, which many setup.py files import.
SETUPTOOLS_BELOW: Version = (82,)
# Far below the glibc 2.41 that clashes with CUDA's math headers, and no newer than the machines that pixi assumes.
_SYSROOT = ">=2.17,<2.29"
CONVENIENCES: tuple[Spec, ...] = (Spec("cmake"), Spec("packaging"), Spec("psutil"), Spec("wheel"))
CCACHE = Spec("ccache", ">=4.8")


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
    catalog: Catalog
    toolkit: ToolkitSource
    torch: TorchSource
    channels: Sequence[str]
    wants: Wants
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
        stack = candidate.stack
        if self._brings_torch:
            return None
        for torch, pins in self._ways(candidate):
            optional = [] if self.bare else self._optional(stack, torch)
            packages = self._solve(stack, [*pins, *optional])
            if not packages and self._solve(stack, pins):
                pins += self._fitting(stack, pins, optional)
                packages = self._solve(stack, pins)
            else:
                pins += optional
            if packages:
                known = self._known(candidate, torch)
                findings = judge_packages(packages, {}, known, needless=torch.needless)
                if not errors(findings):
                    return Choice(
                        stack=stack_of(packages, known),
                        pins=self._final_pins(pins, packages),
                        packages=packages,
                        findings=tuple(findings),
                        wheels=torch.wheels,
                        asked=tuple(self.wants.specs(stack.platform)),
                    )
                self.failures.refusals += errors(findings)
                self.failures.account = ""
                if any(finding.cause == "binary-torch-mismatch" for finding in findings):
                    self._brings_torch = True
                    return None
            self._solve_failed = True
        return None

    def torch_solves(self, candidate: Candidate) -> bool:
        """Whether its torch solves alone, which is quicker to tell than `choose`."""
        pins = self.torch.pins(candidate.builds[0], candidate.stack.platform, [])
        return bool(pins and self._solve(candidate.stack, pins.conda) is not None)

    def _ways(self, candidate: Candidate) -> Iterator[tuple[Pins, list[Spec]]]:
        """Sets of pins for a candidate, the best first.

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
                torch = self.torch.pins(build, stack.platform, self.wants.companions(stack.platform))
                if not torch:
                    continue
                toolkit = [spec for spec in whole_toolkit if spec.name not in torch.needless]
                base = [*torch.conda, *python, Spec("ninja")]
                for cudnn in [[]] if "cudnn" in torch.needless else _cudnn_pins(stack, build):
                    for compiler in self._compiler_pins(stack):
                        if parts_solve(compiler, torch.conda, toolkit, base, [*base, *toolkit, *cudnn]):
                            yield torch, [*base, *toolkit, *cudnn, *compiler]

    def _known(self, candidate: Candidate, torch: Pins) -> Stack:
        """What the conda packages cannot tell."""
        stack = candidate.stack
        known = Stack(
            platform=stack.platform, gpus=stack.gpus, cuda=stack.cuda if self.toolkit.name == "system" else ()
        )
        if self.torch.name == "conda":
            return known
        python = candidate.builds[0].python if self.torch.name == "installed" else ()
        return replace(stack, cuda=known.cuda, cudnn=torch.cudnn, python=python)

    def _python_pins(self, stack: Stack, build: TorchBuild) -> list[Spec]:
        """Python, and the packages in it that torch limits."""
        if self.torch.name == "installed":
            return []
        below = {"setuptools": SETUPTOOLS_BELOW}
        for cap in caps(stack):
            if self.torch.name == "conda" or cap.package in below:
                below[cap.package] = min(cap.below, below.get(cap.package, cap.below))
        pins = [series("python", max(build.python, self.wants.exact("python"), key=len)), Spec("pip")]
        pins += [Spec(name, f"<{dotted(limit)}") for name, limit in below.items()]
        # Python.h included crypt.h until 3.9, and conda's sysroot does not have it.
        return [*pins, Spec("libxcrypt")] if build.python < (3, 9) and not stack.windows else pins

    def _compiler_pins(self, stack: Stack) -> list[list[Spec]]:
        if stack.windows:
            return [[]]
        asked = self.wants.exact("gcc")
        return [
            [series(f"gxx_{stack.platform}", max(gcc, asked, key=len)), Spec(f"sysroot_{stack.platform}", _SYSROOT)]
            for gcc in gcc_choices(self.catalog, CONDA_FORGE, stack, self.wants)
        ]

    def _optional(self, stack: Stack, torch: Pins) -> list[Spec]:
        extras = [want.spec for want in self.extras if want.spec and want.platform in ("", stack.platform)]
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

    def _fitting(self, stack: Stack, pins: list[Spec], optional: list[Spec]) -> list[Spec]:
        """As many of the optional packages as solve together with the pins."""
        if self._solve(stack, [*pins, *optional]):
            return optional
        if len(optional) == 1:
            return []
        first = self._fitting(stack, pins, optional[: len(optional) // 2])
        return first + self._fitting(stack, [*pins, *first], optional[len(optional) // 2 :])

    def _solve(self, stack: Stack, pins: Sequence[Spec]) -> Mapping[str, Package] | None:
        specs = [*pins, *self.wants.specs(stack.platform)]
        limits = self.wants.specs(stack.platform, installs=False)
        answer = self.catalog.solve(self.channels, stack.platform, specs, limits, stack.cuda)
        if isinstance(answer, Unsolvable):
            self.failures.account = answer.account
            return None
        return answer.packages

    def _final_pins(self, pins: list[Spec], packages: Mapping[str, Package]) -> tuple[Spec, ...]:
        """The pins to write: also cuDNN's major, and everything that came from a label."""
        labels = {channel_url(label) for label in self.toolkit.channels}
        final = {spec.name: spec for spec in merge_specs(pins)}
        if final.get("cudnn") == Spec("cudnn"):
            final["cudnn"] = series("cudnn", packages["cudnn"].numbers[:1])
        for name, package in packages.items():
            if package.channel in labels:
                final[name] = Spec(name, f"=={package.version}")
        return tuple(final[name] for name in sorted(final))


def _may_fit(package: Package, stack: Stack) -> bool:
    """False for a build that is tied to another CUDA, which would otherwise take several solves to find."""
    limits = [parse_spec(needed) for needed in package.depends if needed.startswith("cuda-version ")]
    return all(limit.allows(dotted(stack.cuda)) for limit in limits)


def _cudnn_pins(stack: Stack, build: TorchBuild) -> list[list[Spec]]:
    """Where torch has a cuDNN inside, the headers should declare no call that it lacks, or at least be of its major."""
    last = newest_cudnn(stack)
    cap = [f"<{last[0]}.{last[1] + 1}"] if last else []
    inside = dict.fromkeys(f"{dotted(build.cudnn[:digits])}.*" for digits in (2, 1) if build.cudnn)
    return [[Spec("cudnn", ",".join(limits) or "*")] for limits in (*([limit, *cap] for limit in inside), cap)]
