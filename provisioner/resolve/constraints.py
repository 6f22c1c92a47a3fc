"""A request taken apart into single constraints, so that those in conflict can be named."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from provisioner.resolve.request import Request
from provisioner.resolve.specs import Spec, merge_specs, parse_spec
from provisioner.rules.stack import COMPANIONS, Gpu, Need
from provisioner.rules.versions import Span, Version, dotted, driver_text

Part = Literal["cuda", "torch", "python", "gcc"]
PARTS: dict[Part, str] = {"cuda": "CUDA", "torch": "torch", "python": "Python", "gcc": "gcc"}
# A user's pins on these rule candidates out before any solve.
_PACKAGES = {"cuda": ("cuda", "cuda-toolkit", "cuda-version", "cudatoolkit", "pytorch-cuda"), "torch": ("pytorch",)}


@dataclass(frozen=True, kw_only=True)
class Constraint:
    kind: Part | Literal["platform", "gpu", "package"]
    label: str
    """How a sentence names it."""
    origin: Literal["request", "manifest", "machine", "driver", "scan"] = "request"
    span: Span = Span()
    among: tuple[Version, ...] = ()
    """Where it is not empty, the only versions allowed."""
    gpu: Gpu | None = None
    spec: Spec | None = None
    installs: bool = True
    """False for a spec that only restricts a package."""
    platform: str = ""
    """For a package, the one platform that it applies to."""

    @property
    def is_companion(self) -> bool:
        return bool(self.spec and self.spec.name in COMPANIONS and self.origin != "manifest")


@dataclass(frozen=True)
class Constraints:
    items: tuple[Constraint, ...]

    @classmethod
    def exactly(cls, part: Part, value: Version) -> "Constraints":
        return cls((Constraint(kind=part, label=f"{PARTS[part]} {dotted(value)}", span=Span(value, value)),))

    def plus(self, *more: Constraint) -> "Constraints":
        return Constraints((*self.items, *more))

    def where(self, keep: Callable[[Constraint], bool]) -> "Constraints":
        return Constraints(tuple(filter(keep, self.items)))

    def without(self, *kinds: str) -> "Constraints":
        return self.where(lambda constraint: constraint.kind not in kinds)

    @property
    def platforms(self) -> list[str]:
        return [constraint.platform for constraint in self.items if constraint.kind == "platform"]

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(constraint.gpu for constraint in self.items if constraint.gpu)

    def specs(self, platform: str, *, installs: bool = True) -> list[Spec]:
        """Return the conda packages to solve for. torch's source gives companions, unless the manifest names them."""
        return [
            spec
            for spec, constraint in self._packages(platform)
            if constraint.installs == installs and not constraint.is_companion
        ]

    def companions(self, platform: str) -> list[Spec]:
        return merge_specs(spec for spec, constraint in self._packages(platform) if constraint.is_companion)

    def _packages(self, platform: str) -> list[tuple[Spec, Constraint]]:
        return [
            (constraint.spec, constraint)
            for constraint in self.items
            if constraint.spec and constraint.platform in ("", platform)
        ]

    def exact(self, part: Part) -> Version:
        """Return the most precise version that is asked for outright."""
        asked = [
            constraint.span.low
            for constraint in self.items
            if constraint.kind == part and constraint.span.low == constraint.span.high
        ]
        return max(asked, key=len, default=())

    def allow(self, part: Part, value: Version, platform: str = "") -> bool:
        limits = [constraint for constraint in self.items if constraint.kind == part]
        if not all(
            value in constraint.span and (not constraint.among or value in constraint.among) for constraint in limits
        ):
            return False
        specs = self.specs(platform) + self.specs(platform, installs=False)
        releases = [dotted((*value, patch)) for patch in range(4)] if part == "cuda" else [dotted(value)]
        return all(any(map(spec.allows, releases)) for spec in specs if spec.name in _PACKAGES.get(part, ()))


def constraints_of(
    request: Request, pins: Iterable[Constraint], driver_cuda: Version, installed: Sequence[Version]
) -> Constraints:
    """Return a request's constraints, those least open to change first. One of `installed` has to be the toolkit."""
    items = [Constraint(kind="platform", label=name, platform=name) for name in request.platforms]
    items += [Constraint(kind="gpu", label=str(gpu), gpu=gpu) for gpu in request.gpus]
    if request.driver:
        label = f"driver {driver_text(request.driver)} (CUDA {driver_cuda[0]} at most)"
        items.append(Constraint(kind="cuda", label=label, origin="driver", span=Span(high=driver_cuda[:1])))
    elif driver_cuda and not request.cuda:
        label = f"this machine's driver, which runs CUDA {driver_cuda[0]} at most"
        items.append(Constraint(kind="cuda", label=label, origin="machine", span=Span(high=driver_cuda[:1])))
    if installed:
        label = f"the installed toolkit (CUDA {' or '.join(map(dotted, installed))})"
        items.append(Constraint(kind="cuda", label=label, origin="machine", among=tuple(installed)))
    items += pins
    for part in PARTS:
        if value := getattr(request, part):
            items += Constraints.exactly(part, value[:2] if part == "cuda" else value).items
    items += [Constraint(kind="package", label=text, spec=parse_spec(text)) for text in request.packages]
    return Constraints(tuple(items))


def constraint_of_need(need: Need) -> Constraint:
    if need.package:
        return Constraint(kind="package", label=str(need), origin="scan", spec=Spec(need.package))
    allowed = need.allowed
    if need.subject != "torch":
        allowed = Span(allowed.low[:2], allowed.high[:2])
    return Constraint(kind=need.subject, label=str(need), origin="scan", span=allowed)
