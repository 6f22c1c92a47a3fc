"""Decide which of a package's requirements pip may install without changing what has to stay."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.findings import Finding
from provisioner.rules.known_packages import KnownPackages
from provisioner.rules.requirement_syntax import marker_holds, parse_release, parse_requirements, public_clauses
from provisioner.rules.stack import COMPANIONS

# Programs that conda installs with no record that pip could see.
PROGRAMS = ("cmake", "ninja")
# Its metadata says which torch it is for, so pip can choose. torchaudio's does not.
_PINS_TORCH = ("torchvision",)


@dataclass(frozen=True, kw_only=True)
class Installed:
    """What an environment holds. Names are canonical."""

    versions: Mapping[str, str]
    locked: frozenset[str]
    """What has to stay: in a project what pip did not install, and in the user's own Python everything."""
    programs: frozenset[str]
    markers: Mapping[str, str]
    python: Path | None = None
    """The user's own Python. None in a project."""

    def without(self, name: str) -> "Installed":
        """Unlock one package, since a build may replace the package of its own name."""
        return replace(self, locked=self.locked - {canonicalize_name(name)})

    def satisfies(self, requirement: Requirement) -> bool:
        present = self.versions.get(canonicalize_name(requirement.name))
        # In the user's own Python, an installed package meets a URL requirement, wherever it came from.
        return present is not None and (
            bool(self.python) if requirement.url else allows_installed(requirement, present)
        )

    def has_any_build(self, requirement: Requirement, known: KnownPackages) -> bool:
        """Tell whether a package is installed under any of its names, such as cupy-cuda12x for cupy."""
        package = known.named(requirement.name)
        names = {canonicalize_name(requirement.name), package.name if package else ""}
        return any(name in names or (package and package.is_rival(name)) for name in self.versions)


@dataclass(frozen=True, kw_only=True)
class SortedRequirements:
    for_pip: list[str]
    warnings: list[Finding]


def special_names(texts: Iterable[str], known: KnownPackages) -> list[str]:
    """Return the requirements that only the catalogue gets right. pip may have a variant that is spelled out."""
    return [
        str(requirement)
        for requirement in parse_requirements(texts)
        if (package := known.special(requirement.name)) and not requirement.url
        if not package.is_variant(canonicalize_name(requirement.name))
    ]


def sort_requirements(
    texts: Iterable[str],
    installed: Installed,
    known: KnownPackages | None = None,
    is_private: Callable[[str], bool] = lambda name: False,
) -> SortedRequirements:
    for_pip, warnings = [], []
    for requirement in applicable(texts, installed.markers):
        name = canonicalize_name(requirement.name)
        is_absent = name not in installed.versions
        if known and is_absent and special_names([str(requirement)], known) and not is_private(name):
            warnings += [] if installed.has_any_build(requirement, known) else [_needs_build(name, installed.python)]
            continue
        present = installed.versions.get(name)
        satisfied = installed.satisfies(requirement)
        ours = name == "torch" or name in installed.locked or name in _barred(installed)
        provided = name in installed.programs and not installed.python
        if (satisfied and (not requirement.extras or name == "torch")) or provided:
            continue
        if ours and not satisfied:
            warnings.append(_left_alone(requirement, present, installed.python))
        else:
            requirement.marker = None
            for_pip.append(str(requirement))
    return SortedRequirements(for_pip=for_pip, warnings=warnings)


def constraints(installed: Installed) -> str:
    """Return a constraints file that pins torch and all that has to stay."""
    held = sorted({"torch", *installed.locked})
    pins = [f"{name}=={installed.versions[name]}" for name in held if parse_release(installed.versions.get(name, ""))]
    barred = [f"{name}<0" for name in _barred(installed)]
    return "".join(f"{line}\n" for line in [*pins, *barred])


def _barred(installed: Installed) -> list[str]:
    """Return which of torchvision and torchaudio pip may not add. The index's fit only the index's own torch."""
    from_index = installed.python and "+" not in installed.versions.get("torch", "+") and "triton" in installed.versions
    return [name for name in COMPANIONS if name not in installed.versions and not (from_index and name in _PINS_TORCH)]


def with_extras(texts: Iterable[str], extras: Iterable[str]) -> list[str]:
    """Turn the requirements of these extras into plain ones."""
    chosen = set(map(canonicalize_name, extras))
    extra = re.compile(r"""extra *== *["']([^"']+)["']""")
    return [
        extra.sub(lambda match: 'extra == ""' if canonicalize_name(match[1]) in chosen else match[0], text)
        for text in texts
    ]


def applicable(texts: Iterable[str], markers: Mapping[str, str]) -> list[Requirement]:
    return [requirement for requirement in parse_requirements(texts) if marker_holds(requirement.marker, markers)]


def allows_installed(requirement: Requirement, present: str) -> bool:
    """Return whether a version fits. conda-forge's 2.5.1.post303 and a wheel's 2.5.1+cu118 both count as 2.5.1."""
    parsed = parse_release(present)
    if not parsed:
        return True
    clauses = Requirement("x" + ",".join(public_clauses(requirement))).specifier
    return any(clauses.contains(text, prereleases=True) for text in (parsed.public, parsed.base_version))


def _needs_build(name: str, python: Path | None) -> Finding:
    return Finding(
        cause="requirement-unmet",
        severity="warning",
        summary=f"the package asks for {name}, and the environment has none",
        evidence="pip was not allowed to install it: it has to be the build for this torch and CUDA",
        fix=process.quote(["provision", *(["build", "--python", python] if python else ["add"]), name]),
    )


def _left_alone(requirement: Requirement, present: str | None, python: Path | None) -> Finding:
    name = canonicalize_name(requirement.name)
    clauses = ",".join(sorted(public_clauses(requirement)))
    option = ["--torch", clauses.removeprefix("==") or "VERSION"] if name == "torch" else ["--with", name + clauses]
    wanted = f"{name} from a URL" if requirement.url else name + clauses
    if python:
        why = "provision changes no package that is installed" if present else "it has to be the build for your torch"
        fix = "if the package needs it, install it yourself" + ("" if present else ", from where your torch came")
    else:
        why = "the lock decides its version" if present else "it has to be the build for the locked torch"
        fix = process.quote(["provision", "update", *option])
    return Finding(
        cause="requirement-unmet",
        severity="warning",
        summary=f"the package asks for {wanted}, and the environment has {f'{name} {present}' if present else 'none'}",
        evidence=f"pip was not allowed to install it: {why}",
        fix=fix,
    )
