"""Look packages up in data/packages.toml. A name is never guessed: the index may hold a stranger's package under it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

from provisioner.rules.tables import span, table
from provisioner.rules.versions import Version, version


@dataclass(frozen=True, kw_only=True)
class KnownPackage:
    """One row of data/packages.toml, whose head explains each field."""

    name: str
    source: str
    modules: Sequence[str] = ()
    other_names: Sequence[str] = ()
    mistaken_names: Sequence[str] = ()
    only_in_git: bool = False
    prebuilt: bool = False
    built_from: str = ""
    force_build: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    build_tool: bool = False
    locked_for_builds: bool = False
    conda_names: Sequence[str] = ()
    conda_bundles: Sequence[str] = ()
    conda_namesake: bool = False
    numpy_2_from: str = ""
    variants: str = ""


@cache
def known_packages() -> tuple[KnownPackage, ...]:
    return tuple(KnownPackage(name=name, **row) for name, row in table("packages").items())


def provider_of(module: str) -> KnownPackage | None:
    """Find the package that provides a top-level module."""
    return next((package for package in known_packages() if module in package.modules), None)


def package_of(module: str) -> str:
    """Return the name under which a top-level module is simply installed from the index, or "" if none is known."""
    package = provider_of(module)
    return package.name if package and not (package.only_in_git or package.built_from) else ""


def is_only_in_git(module: str) -> bool:
    package = provider_of(module)
    return package is not None and package.only_in_git


def intended_name(name: str) -> str:
    """Correct a common mistake in a requirement's canonical name, such as sklearn for scikit-learn."""
    return next((package.name for package in known_packages() if name in package.mistaken_names), name)


def build_tools() -> dict[str, str]:
    """Map the modules that build scripts import without declaring them to their packages."""
    return {module: package.name for package in known_packages() if package.build_tool for module in package.modules}


def build_variable_templates() -> dict[str, str]:
    """Return the variables that are set for every build. A value may hold {architectures}."""
    forced = {package.force_build: "TRUE" for package in known_packages() if package.force_build}
    return forced | {name: value for package in known_packages() for name, value in package.variables.items()}


def conda_name_map() -> dict[str, str | None]:
    """Map each conda package that has another name on the index to that name, and each mere namesake to None."""
    namesakes = dict.fromkeys(package.name for package in known_packages() if package.conda_namesake)
    return namesakes | {conda: package.name for package in known_packages() for conda in package.conda_names}


@cache
def name_on_index(conda: str) -> str:
    """Return the name of the Python package that a conda package provides, or "" for a mere namesake."""
    bundled = (package.name for package in known_packages() if conda in package.conda_bundles)
    return next(bundled, conda_name_map().get(conda, conda) or "")


def needs_numpy_1(name: str, release: Version) -> bool:
    """Tell whether a release loads only beside NumPy 1, although its metadata does not say so."""
    return any(
        fnmatchcase(name, package.variants or package.name) and release < version(package.numpy_2_from)
        for package in known_packages()
        if package.numpy_2_from
    )


def is_standard(module: str, python: Version) -> bool:
    """Tell whether a module is in the standard library of a Python, which need not be the running one."""
    limited = (versions for versions, modules in table("python")["standard"].items() if module in modules)
    versions = next(limited, "")
    return python[:2] in span(versions) if versions else module in sys.stdlib_module_names
