"""The catalogue of known packages. A name is never guessed: the index may hold a stranger's package under it."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any

from provisioner.errors import BadInput
from provisioner.repairs import AddPackages
from provisioner.rules.stack import PLATFORMS
from provisioner.rules.tables import span, table
from provisioner.rules.versions import Version, version

ON_INDEX = {
    "outdated": "the Python index has only old releases of it",
    "unrelated": "the Python index has an unrelated package of that name",
    "unofficial": "its makers do not publish it on the Python index",
    "absent": "its makers do not publish it on the Python index",
    "placeholder": "the Python index has only a placeholder of that name",
    "cpu": "that name is its build for the CPU",
    "sources": "that name is its source archive",
}
"""Why a package's plain name on the public index will not do."""


@dataclass(frozen=True, kw_only=True)
class Stacks:
    """A set of stacks. Each part is a span, such as "2.5-2.8", and an empty one allows all."""

    torch: str = ""
    cuda: str = ""
    python: str = ""
    platforms: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Limit(Stacks):
    """What some releases of a package need."""

    releases: str = ""
    gpus: Sequence[str] = ()
    on_gpus: str = ""


@dataclass(frozen=True, kw_only=True)
class Variant(Stacks):
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Page(Stacks):
    """A page on which a package's makers list wheels."""

    url: str = ""
    published: str = ""


@dataclass(frozen=True, kw_only=True)
class KnownPackage:
    """One row of the catalogue. docs/reference/packages.md explains each field."""

    name: str
    source: str = ""
    modules: Sequence[str] = ()
    other_names: Sequence[str] = ()
    mistaken_names: Sequence[str] = ()
    rivals: Sequence[str] = ()
    conda_names: Sequence[str] = ()
    conda_bundles: Sequence[str] = ()
    conda_namesake: bool = False

    on_index: str = ""
    git: str = ""
    branch_is: str = ""
    forks_of: str = ""
    folder: str = ""
    prebuilt: bool = False
    variants: Sequence[Variant] = ()
    pages: Sequence[Page] = ()
    versions: Sequence[str] = ()

    kernels: str = ""
    loads: str = ""
    any_gpu: bool = False
    releases: str = ""
    limits: Sequence[Limit] = ()
    requires: Sequence[str] = ()
    numpy_2_from: str = ""
    for_side_scripts: bool = False

    force_build: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Sequence[str] = ()
    headers: Sequence[str] = ()
    build_tool: bool = False
    locked_for_builds: bool = False

    @property
    def is_special(self) -> bool:
        """Whether asking the index for the newest release under its name could give the wrong thing."""
        return bool(self.kernels or self.on_index or self.variants or self.limits)

    @property
    def has_sources(self) -> bool:
        """Whether it can be compiled where no wheel fits."""
        return bool(self.git) or not self.prebuilt

    @property
    def built_from(self) -> str:
        """What to give `provision build` to compile it, or "" where it is not one to compile."""
        if not self.kernels or self.prebuilt:
            return ""
        return self.folder or (f"git+{self.git}" if self.on_index and self.git else self.name)

    def describes(self, name: str, release: str) -> bool:
        """Tell whether the row holds for a distribution. Other releases, and lite ones, may have no kernels."""
        from provisioner.rules.requirement_syntax import parse_limits, parse_release

        parsed = parse_release(release)
        return not name.endswith("-lite") and (not parsed or parse_limits(self.releases).contains(parsed.public, True))

    def is_rival(self, name: str) -> bool:
        """Tell whether another distribution installs the same modules."""
        return any(fnmatchcase(name, pattern) for pattern in self.rivals)

    def is_variant(self, name: str) -> bool:
        """Tell whether a name is that of its build for one CUDA or platform."""
        return bool(self.variants) and self.is_rival(name)


_ROWS_WITHIN: dict[str, type[Stacks]] = {"limits": Limit, "variants": Variant, "pages": Page}
_SPAN = re.compile(r"(?:[0-9]+(?:\.[0-9]+)*)?-?(?:[0-9]+(?:\.[0-9]+)*)?")
_SPAN_KEYS = ("torch", "cuda", "python", "gpus", "on_gpus", "published")


class KnownPackages:
    """Our rows, under a project's own. A project's row changes only the keys that it has."""

    def __init__(self, own: Mapping[str, Mapping[str, Any]] = {}) -> None:
        self._own = {_canonical(name): row for name, row in own.items()}

    @cached_property
    def _rows(self) -> dict[str, KnownPackage]:
        ours = _our_rows()
        own = {name: _with_keys(ours.get(name, KnownPackage(name=name)), row) for name, row in self._own.items()}
        return own | {name: row for name, row in ours.items() if name not in own}

    def __iter__(self) -> Iterator[KnownPackage]:
        return iter(self._rows.values())

    def is_own(self, package: KnownPackage, key: str) -> bool:
        """Tell whether the project sets a key of a row. What a manifest names needs no consent."""
        return key in self._own.get(package.name, ())

    def named(self, text: str) -> KnownPackage | None:
        """Find the package that a name means. A CUDA package also goes by its modules, variants and conda names."""
        name = _canonical(text)
        found = self._rows.get(name) or self._by_other_name.get(name)
        return found or next((row for row in self._with_variants if row.is_variant(name)), None)

    def special(self, text: str) -> KnownPackage | None:
        package = self.named(text)
        return package if package and package.is_special else None

    def providing(self, module: str) -> KnownPackage | None:
        """Find the package that provides a module, which may have dots."""
        parts = module.split(".")
        names = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        return next(filter(None, map(self._by_module.get, names)), None)

    def to_add(self, packages: Iterable[KnownPackage]) -> AddPackages:
        by_name = {package.name: package.is_special for package in packages}
        special = tuple(name for name in by_name if by_name[name])
        return AddPackages(names=special, from_pypi=tuple(name for name in by_name if name not in special))

    def rivals(self, name: str, installed: Sequence[str]) -> list[str]:
        """Return the installed distributions that have the same modules as one that is about to be installed."""
        package = self.named(name)
        family = [other for other in installed if package and (other == package.name or package.is_rival(other))]
        return [other for other in family if other != name]

    def variables(self) -> dict[str, str]:
        """Return the variables that are set for every build, so that they also reach a fork or a folder."""
        rows = list(self)[::-1]
        forced = {package.force_build: "TRUE" for package in rows if package.force_build}
        return forced | {name: value for package in rows for name, value in package.variables.items()}

    @cached_property
    def _by_module(self) -> dict[str, KnownPackage]:
        return {module: row for row in reversed(self._rows.values()) for module in row.modules}

    @cached_property
    def _with_variants(self) -> list[KnownPackage]:
        return [row for row in self if row.variants]

    @cached_property
    def _by_other_name(self) -> dict[str, KnownPackage]:
        names: dict[str, KnownPackage] = {}
        for row in reversed(self._rows.values()):
            more = (*row.modules, *row.conda_names) if row.is_special else ()
            names |= dict.fromkeys(map(_canonical, (*row.mistaken_names, *row.other_names, *more)), row)
        return names


@cache
def known_packages() -> KnownPackages:
    """Return the catalogue with no project's rows."""
    return KnownPackages()


@cache
def _our_rows() -> dict[str, KnownPackage]:
    return {name: _with_keys(KnownPackage(name=name), row) for name, row in table("packages").items()}


def _with_keys(package: KnownPackage, row: Mapping[str, Any]) -> KnownPackage:
    within = {key: [kind(**entry) for entry in row[key]] for key, kind in _ROWS_WITHIN.items() if key in row}
    return replace(package, **{**row, **within})


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def check_row(name: str, row: Any) -> None:
    """Raise BadInput unless a project's row has the form of ours."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
        raise BadInput(f"{name!r} is not a package's name")
    _check_table(f"packages.{name}", row, KnownPackage(name=name))
    if row.get("on_index", "") not in ("", *ON_INDEX):
        raise BadInput(f"packages.{name}.on_index is not one of {', '.join(ON_INDEX)}")
    for key, needed in (("variants", "name"), ("pages", "url")):
        if not all(entry.get(needed) for entry in row.get(key, ())):
            raise BadInput(f"each of packages.{name}.{key} needs a {needed}")


def _check_table(place: str, row: Any, blank: KnownPackage | Stacks) -> None:
    if not isinstance(row, dict):
        raise BadInput(f"{place} must be a table")
    keys = [each.name for each in fields(blank) if isinstance(blank, Stacks) or each.name != "name"]
    for key, value in row.items():
        if key not in keys:
            near = get_close_matches(key.lower(), keys, 1)
            evidence = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(keys)}"
            raise BadInput(f"{place} has the unknown key {key!r}", cause="unknown-key", evidence=evidence)
        default = getattr(blank, key)
        kind = list if isinstance(default, tuple) else type(default)
        items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if type(value) is kind and key in _ROWS_WITHIN:
            for entry in items:
                _check_table(f"{place}.{key}", entry, _ROWS_WITHIN[key]())
        elif type(value) is not kind or not (kind is bool or all(_is_valid(key, item) for item in items)):
            raise BadInput(f"{place}.{key} cannot be {value!r}", evidence=f"write it like {_example(key, kind)}")


def _example(key: str, kind: type) -> str:
    texts = {"platforms": "linux-64", "settings": "KEY=VALUE", "releases": ">=2", "url": "https://HOST/cu{cuda}.html"}
    text = (
        '"2.5-2.8", "8.0-" or "-3.12"'
        if key in _SPAN_KEYS
        else f'"{texts.get(key, "https://HOST/PATH" if key == "git" else "text")}"'
    )
    forms = {
        bool: "true",
        dict: '{ NAME = "value" }',
        list: "[{ ... }]" if key in _ROWS_WITHIN else f"[{text.partition(',')[0]}]",
    }
    return forms.get(kind, text)


def _is_valid(key: str, text: object) -> bool:
    from provisioner.rules.requirement_syntax import parse_limits, parse_release, parse_requirement

    if not isinstance(text, str) or not text.isprintable():
        return False
    if key in _SPAN_KEYS:
        return bool(_SPAN.fullmatch(text))
    if key in ("branch_is", "versions"):
        return bool(parse_release(text))
    if key in ("name", "requires"):
        return bool(parse_requirement(text))
    if key == "url" and "{" in re.sub(r"\{(?:version|torch|torch_minor|torch_digits|cuda|pytorch)\}", "", text):
        return False
    valid = {"platforms": text in PLATFORMS, "settings": "=" in text, "releases": bool(parse_limits(text))}
    return valid.get(key, key not in ("git", "url", "forks_of") or bool(re.match(r"\w+://|\{pytorch\}|$", text)))


def is_misleading(name: str) -> bool:
    """Tell whether whatever the public index has under a name is not the package that people mean by it."""
    package = _our_rows().get(name)
    return package is not None and package.on_index in ("unrelated", "absent", "placeholder", "cpu")


def build_tools() -> dict[str, str]:
    """Map the modules that build scripts import without declaring them to their packages."""
    return {module: package.name for package in known_packages() if package.build_tool for module in package.modules}


def conda_name_map(known: KnownPackages) -> dict[str, str | None]:
    """Map each conda package that has another name on the index to that name, and each mere namesake to None."""
    namesakes = dict.fromkeys(package.name for package in known if package.conda_namesake)
    return namesakes | {conda: package.name for package in known for conda in package.conda_names}


@cache
def name_on_index(conda: str) -> str:
    """Return the name of the Python package that a conda package provides, or "" for a mere namesake."""
    return _conda_names().get(conda, conda) or ""


@cache
def _conda_names() -> dict[str, str | None]:
    bundles = {conda: package.name for package in known_packages() for conda in package.conda_bundles}
    return conda_name_map(known_packages()) | bundles


def needs_numpy_1(name: str, release: Version) -> bool:
    """Tell whether a release loads only beside NumPy 1, although its metadata does not say so."""
    return any(
        (name == package.name or package.is_rival(name)) and release < version(package.numpy_2_from)
        for package in known_packages()
        if package.numpy_2_from
    )


def is_ever_standard(module: str) -> bool:
    """Tell whether a module is in the standard library of any Python that a stack may have."""
    return module in sys.stdlib_module_names or any(module in some for some in table("python")["standard"].values())


def is_standard(module: str, python: Version) -> bool:
    """Tell whether a module is in the standard library of a Python, which need not be the running one."""
    limited = (versions for versions, modules in table("python")["standard"].items() if module in modules)
    versions = next(limited, "")
    return python[:2] in span(versions) if versions else module in sys.stdlib_module_names
