"""A request taken apart into single wants, so that those in conflict can be named."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from provisioner.resolve.request import Request
from provisioner.resolve.specs import Spec, merge_specs, parse_spec
from provisioner.rules.stack import COMPANIONS, Gpu, Need
from provisioner.rules.versions import Span, Version, dotted

Part = Literal["cuda", "torch", "python", "gcc"]
PARTS: dict[Part, str] = {"cuda": "CUDA", "torch": "torch", "python": "Python", "gcc": "gcc"}
# A user's pins on these rule candidates out before any solve.
_PACKAGES = {"cuda": ("cuda", "cuda-toolkit", "cuda-version", "cudatoolkit", "pytorch-cuda"), "torch": ("pytorch",)}


@dataclass(frozen=True, kw_only=True)
class Constraint:
    kind: Part | Literal["platform", "gpu", "package"]
    label: str
    """How a sentence names it."""
    origin: Literal["request", "manifest", "machine", "scan"] = "request"
    span: Span = Span()
    among: tuple[Version, ...] = ()
    """Where it is not empty, the only versions allowed."""
    gpu: Gpu | None = None
    spec: Spec | None = None
    installs: bool = True
    """False for a spec that only restricts a package."""
    platform: str = ""
    """For a package, the one platform that wants it."""

    @property
    def is_companion(self) -> bool:
        return bool(self.spec and self.spec.name in COMPANIONS and self.origin != "manifest")


@dataclass(frozen=True)
class Wants:
    items: tuple[Constraint, ...]

    @classmethod
    def exactly(cls, part: Part, value: Version) -> "Wants":
        return cls((Constraint(kind=part, label=f"{PARTS[part]} {dotted(value)}", span=Span(value, value)),))

    def plus(self, *more: Constraint) -> "Wants":
        return Wants((*self.items, *more))

    def without(self, *kinds: str) -> "Wants":
        return Wants(tuple(want for want in self.items if want.kind not in kinds))

    @property
    def platforms(self) -> list[str]:
        return [want.platform for want in self.items if want.kind == "platform"]

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(want.gpu for want in self.items if want.gpu)

    def specs(self, platform: str, *, installs: bool = True) -> list[Spec]:
        """The conda packages to solve for. A companion is left to torch's source, unless the manifest asks conda."""
        return [spec for spec, want in self._packages(platform) if want.installs == installs and not want.is_companion]

    def companions(self, platform: str) -> list[Spec]:
        return merge_specs(spec for spec, want in self._packages(platform) if want.is_companion)

    def _packages(self, platform: str) -> list[tuple[Spec, Constraint]]:
        return [(want.spec, want) for want in self.items if want.spec and want.platform in ("", platform)]

    def exact(self, part: Part) -> Version:
        """The most precise version that is asked for outright."""
        asked = [want.span.low for want in self.items if want.kind == part and want.span.low == want.span.high]
        return max(asked, key=len, default=())

    def allow(self, part: Part, value: Version, platform: str = "") -> bool:
        limits = [want for want in self.items if want.kind == part]
        if not all(value in want.span and (not want.among or value in want.among) for want in limits):
            return False
        specs = self.specs(platform) + self.specs(platform, installs=False)
        releases = [dotted((*value, patch)) for patch in range(4)] if part == "cuda" else [dotted(value)]
        return all(any(map(spec.allows, releases)) for spec in specs if spec.name in _PACKAGES.get(part, ()))


def constraints_of(
    request: Request, pins: Iterable[Constraint], driver_cuda: Version, installed: Sequence[Version]
) -> Wants:
    """The wants of a request, those least open to change first. `installed` are toolkits, of which one is wanted."""
    items = [Constraint(kind="platform", label=name, platform=name) for name in request.platforms]
    items += [Constraint(kind="gpu", label=str(gpu), gpu=gpu) for gpu in request.gpus]
    if driver_cuda and not request.cuda:
        label = f"this machine's driver, which runs CUDA {driver_cuda[0]} at most"
        items.append(Constraint(kind="cuda", label=label, origin="machine", span=Span(high=driver_cuda[:1])))
    if installed:
        label = f"the installed toolkit (CUDA {' or '.join(map(dotted, installed))})"
        items.append(Constraint(kind="cuda", label=label, origin="machine", among=tuple(installed)))
    items += pins
    for part in PARTS:
        if value := getattr(request, part):
            items += Wants.exactly(part, value[:2] if part == "cuda" else value).items
    items += [Constraint(kind="package", label=text, spec=parse_spec(text)) for text in request.packages]
    return Wants(tuple(items))


def want_of_need(need: Need) -> Constraint:
    if need.package:
        return Constraint(kind="package", label=str(need), origin="scan", spec=Spec(need.package))
    allowed = need.allowed
    if need.subject != "torch":
        allowed = Span(allowed.low[:2], allowed.high[:2])
    return Constraint(kind=need.subject, label=str(need), origin="scan", span=allowed)
