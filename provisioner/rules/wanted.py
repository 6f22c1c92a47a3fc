"""What a request for a package means on one stack: which variant, which releases, and which of its makers' pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from provisioner.rules.known_packages import ON_INDEX, KnownPackage, Limit, Page, Stacks
from provisioner.rules.requirement_syntax import parse_limits, parse_release, split_clauses
from provisioner.rules.stack import COMPANIONS, Gpu, Need, Stack, Subject
from provisioner.rules.tables import span
from provisioner.rules.versions import Version, dotted

NEWEST = Release("9999")
"""Stands for whatever release is the newest."""
# Makers build for these. A wheel for an earlier minor of the same major runs too.
_USUAL_CUDAS = ((13, 0), (12, 8), (12, 6), (12, 4), (12, 1), (11, 8))
_PARTS: dict[Subject, str] = {"torch": "torch", "cuda": "CUDA", "python": "Python"}


@dataclass(frozen=True, kw_only=True)
class Wanted:
    package: KnownPackage
    """Blank but for its name, where the catalogue has no row or a private index has the name."""
    name: str
    """On the index: its variant's, where it has one."""
    limits: SpecifierSet
    extras: tuple[str, ...] = ()
    stack: Stack
    """Its GPUs are those that were named or are present."""

    @classmethod
    def of(cls, package: KnownPackage, requirement: Requirement, stack: Stack, *, keep_variant: bool) -> "Wanted":
        """With `keep_variant`, a variant that the requirement names stays, whatever the stack."""
        asked = canonicalize_name(requirement.name)
        fitting = (variant.name for variant in package.variants if includes(variant, stack))
        chosen = Requirement(asked if keep_variant and package.is_variant(asked) else next(fitting, package.name))
        # A local version names one torch or CUDA, which the stack decides.
        limits = SpecifierSet(",".join(str(clause).partition("+")[0] for clause in requirement.specifier))
        extras = tuple(sorted(requirement.extras | chosen.extras))
        return cls(package=package, name=chosen.name, limits=limits, extras=extras, stack=stack)

    def __str__(self) -> str:
        return self.name + (f"[{','.join(self.extras)}]" if self.extras else "") + str(self.limits)

    def unpinned(self) -> "Wanted":
        return replace(self, limits=SpecifierSet())

    @property
    def is_capped(self) -> bool:
        return NEWEST not in self.limits

    @property
    def is_another_kind(self) -> bool:
        """Whether it asks only for releases that the row does not describe, such as old ones without kernels."""
        described = parse_limits(self.package.releases)
        return not any(described.contains(end, True) for end in _ends(self.limits))

    @property
    def is_on_index(self) -> bool:
        """Whether the index has the real package under `name`."""
        status = self.package.on_index
        return not status or self.name != self.package.name or (status == "outdated" and self.is_another_kind)

    @property
    def why_not_on_index(self) -> str:
        return ON_INDEX.get(self.package.on_index, "")

    def allows(self, release: Release) -> bool:
        """Tell whether a release is asked for, and runs on the stack."""
        public = Release(release.public)
        limits = (limit for limit in self.package.limits if parse_limits(limit.releases).contains(public, True))
        return self._releases.contains(public, True) and not any(self._unmet(limit) for limit in limits)

    def refusal(self) -> str:
        """Return why no release that is asked for can work on the stack, or ""."""
        if self.package.variants and self.package.on_index and self.name == self.package.name:
            return f"it has no build for CUDA {dotted(self.stack.torch_cuda)}"
        return next(filter(None, map(self._unmet, self._binding_limits())), "")

    def needs(self, path: str, line: int) -> Iterator[Need]:
        """Yield its limits for the resolver. Those that follow only from a pinned release count as declared."""
        always = list(self.unpinned()._binding_limits())
        for limit in self._binding_limits():
            for subject in _PARTS:
                if getattr(limit, subject) and self._concerns_gpus(limit):
                    why = f"it asks for {self}" if limit not in always else f"{self.package.name} does"
                    allowed = span(getattr(limit, subject))
                    yield Need(
                        subject=subject, allowed=allowed, why=why, path=path, line=line, declared=limit not in always
                    )
        for name in set(self.package.requires) & set(COMPANIONS):
            yield Need(subject="package", package=name, why=f"{self.package.name} imports it", path=path, line=line)

    def pages(self) -> list[Page]:
        return [page for page in self.package.pages if includes(page, self.stack)]

    def page_urls(self, page: Page, versions: Sequence[str], pytorch_index: str) -> list[str]:
        """Return the addresses at which a page may be, the best first."""
        torch, own = self.stack.torch, self.stack.torch_cuda[:2]
        cudas = [own, *(cuda for cuda in _USUAL_CUDAS if cuda[:1] == own[:1] and cuda < own)]
        values = {"pytorch": pytorch_index, "torch": dotted(torch), "torch_minor": dotted(torch[:2])}
        values["torch_digits"] = _digits(torch[:2])
        urls = (
            fill(page.url, **values, cuda=_digits(cuda), version=release)
            for release in (versions if "{version}" in page.url else [""])
            for cuda in cudas
        )
        return list(dict.fromkeys(urls))

    @cached_property
    def _releases(self) -> SpecifierSet:
        return self.limits if self.is_another_kind else self.limits & parse_limits(self.package.releases)

    def _binding_limits(self) -> Iterator[Limit]:
        """Yield the limits that hold for every release that is asked for."""
        for limit in self.package.limits:
            if all(parse_limits(limit.releases).contains(end, True) for end in _ends(self._releases)):
                yield limit

    def _concerns_gpus(self, limit: Limit) -> bool:
        return not limit.on_gpus or any(gpu.capability in span(limit.on_gpus) for gpu in self.stack.gpus)

    def _unmet(self, limit: Limit) -> str:
        stack = self.stack
        if not self._concerns_gpus(limit):
            return ""
        if limit.platforms and stack.platform and stack.platform not in limit.platforms:
            return f"it does not run on {stack.platform}"
        if gpu := next((gpu for gpu in stack.gpus if not _is_among(gpu, limit.gpus)), None):
            return f"it does not run on {gpu}: it needs compute capability {', '.join(map(str, map(span, limit.gpus)))}"
        found = {"torch": stack.torch, "cuda": stack.cuda or stack.torch_cuda, "python": stack.python[:2]}
        for subject, label in _PARTS.items():
            if found[subject] not in (allowed := span(getattr(limit, subject))):
                return f"it needs {label} {allowed}, and the stack has {dotted(found[subject][:2])}"
        return ""


def includes(stacks: Stacks, stack: Stack) -> bool:
    """Tell whether a stack is one of those that a variant or a page is for."""
    parts = ((stack.torch, stacks.torch), (stack.torch_cuda, stacks.cuda), (stack.python, stacks.python))
    return all(found in span(text) for found, text in parts) and stack.platform in (
        stacks.platforms or [stack.platform]
    )


def fill(template: str, **values: str) -> str:
    """Replace each {NAME}. Other braces stay, since a project's own rows may hold any text."""
    for name, value in values.items():
        template = template.replace(f"{{{name}}}", value)
    return template


def _is_among(gpu: Gpu, spans: Sequence[str]) -> bool:
    return not spans or any(gpu.capability in span(text) for text in spans)


def _digits(numbers: Version) -> str:
    return "".join(map(str, numbers))


def _ends(limits: SpecifierSet) -> tuple[Release, Release]:
    """Return about the oldest and the newest release that some limits allow."""
    lows, highs = [Release("0")], [NEWEST]
    for sign, number in split_clauses(str(limits)):
        if (release := parse_release(number)) and sign != "!=":
            lows += [] if sign in ("<", "<=") else [release]
            highs += [] if sign in (">", ">=") else [_just_before(release) if sign == "<" else release]
    return max(lows), min(highs)


def _just_before(release: Release) -> Release:
    numbers = list(release.release)
    while numbers and not numbers[-1]:
        numbers.pop()
    return Release(dotted((*numbers[:-1], numbers[-1] - 1, 9999))) if numbers else release
