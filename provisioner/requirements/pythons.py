"""Rank Python's versions by how many of a repository's pins have a build for each."""

from collections.abc import Sequence

from provisioner.errors import BadInput, NetworkOrDisk
from provisioner.requirements.conda import conda_version, python_of, spec_of
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.catalog import CONDA_FORGE, Catalog
from provisioner.rules.requirement_syntax import parse_limits, split_clauses
from provisioner.rules.stack import is_stack_package
from provisioner.rules.versions import Version, dotted
from provisioner.scan.requirements import Requirement

PYTHONS: list[Version] = [(3, minor) for minor in range(9, 15)]


def count_kept_pins(
    packages: Sequence[Requirement], platforms: Sequence[str], index: IndexFitter, catalog: Catalog
) -> dict[Version, int]:
    """Count, for each Python, the requirements that it can have as they are. Empty where nothing is pinned."""
    stated = [
        each for each in packages if each.kind in ("pypi", "conda") and not is_stack_package(each.name, each.kind)
    ]
    if not any(sign not in (">", ">=", "!=") for each in stated for sign, _ in split_clauses(each.version)):
        return {}
    names = sorted({each.name for each in stated if each.kind == "pypi" and not each.marker})
    try:
        index.client.prefetch(names)
    except NetworkOrDisk:
        return {}  # Fitting the requirements says why.
    counts = dict.fromkeys(PYTHONS, 0)
    for each in (each for each in stated if not each.marker):
        for platform in platforms:
            pythons = _on_index(each, platform, index) if each.kind == "pypi" else _on_conda(each, platform, catalog)
            counts |= {python: counts[python] + 1 for python in pythons}
    return counts


def _on_index(stated: Requirement, platform: str, index: IndexFitter) -> list[Version]:
    limits = parse_limits(stated.version)
    files = [file for file in index.client.files(stated.name) if limits.contains(file.release, True)]
    # An archive will do where that release never had compiled wheels.
    compiled = {file.release for file in files if any(tag.platform != "any" for tag in file.tags)}
    usable = [file for file in files if (file.runs_on(platform, (99,)) if file.tags else file.release not in compiled)]
    return [python for python in PYTHONS if any(file.suits(python) for file in reversed(usable))]


def _on_conda(stated: Requirement, platform: str, catalog: Catalog) -> list[Version]:
    try:
        spec = spec_of(stated.name, conda_version(stated.name, stated.version))
    except BadInput:
        return []
    built_for = {
        python_of(each) for each in catalog.packages(CONDA_FORGE, platform, stated.name) if spec.allows(each.version)
    }
    return [python for python in PYTHONS if not built_for.isdisjoint(("", dotted(python)))]
