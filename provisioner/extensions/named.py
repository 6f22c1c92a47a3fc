"""Find the sources that a package's name means, and the places that getting it would contact."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from provisioner.errors import BadInput, NoStack
from provisioner.extensions import fetch
from provisioner.extensions.prebuilt import page_address
from provisioner.extensions.targets import name_of, parse_target
from provisioner.rules.known_packages import KnownPackage, KnownPackages
from provisioner.rules.requirement_syntax import parse_release
from provisioner.rules.stack import Stack
from provisioner.rules.wanted import NEWEST, Wanted
from provisioner.scan.source import OTHER_TARGET
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Archive, Extension, Git
from provisioner.sources.index import choose_file

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

_NOT_BUILT = re.compile(rf"(?:^|/)(?:tests?|examples?|tools)/|{OTHER_TARGET.pattern}", re.I)
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")


def wanted_by_name(
    requirement: Requirement, stack: Stack, known: KnownPackages, index: "IndexClient", *, typed: bool
) -> Wanted:
    """Look a name up. A private index keeps its names, and a variant that the user has `typed` stays."""
    name = str(canonicalize_name(requirement.name))
    package = known.named(name)
    if package and package.name != name and not package.is_special and not index.is_private(name):
        name = package.name
    if not package or index.is_private(name):
        package = KnownPackage(name=name)
    elif package.name != name and not package.is_variant(name) and index.is_private(package.name):
        package = KnownPackage(name=package.name)
    return Wanted.of(package, requirement, stack, keep_variant=typed)


def git_source(wanted: Wanted) -> Git | None:
    """Return its repository, where the index does not have its sources."""
    if not wanted.package.git or wanted.is_on_index:
        return None
    source = parse_target(f"git+{wanted.package.git.removeprefix('git+')}")
    return source if isinstance(source, Git) else None


def addresses_of(wanted: Wanted, known: KnownPackages, *, compile_only: bool = False) -> list[tuple[str, str]]:
    """Return the places that need consent, each with what it is."""
    package, source = wanted.package, git_source(wanted)
    pages = [] if compile_only or known.is_own(package, "pages") else wanted.pages()
    places = [(page_address(page), f"wheels of {package.name}, from its makers") for page in pages]
    return places + (
        [(source.url, f"the sources of {package.name}")] if source and not known.is_own(package, "git") else []
    )


def no_single_source(package: KnownPackage) -> BadInput:
    return BadInput(
        f"{package.name} has no single source",
        evidence="forks that differ share its name, and code works only with the one that it was written for",
        fix="give the folder or the git URL that the code's instructions name\n"
        f"or: give the original, git+{package.forks_of}",
    )


def source_of(wanted: Wanted, index: "IndexClient") -> Git | Archive:
    """Return the sources to compile. The caller has consent to contact a repository."""
    package = wanted.package
    if source := git_source(wanted):
        return _with_revision(source, wanted)
    if package.forks_of:
        raise no_single_source(package)
    if not wanted.is_on_index or (package.is_special and not package.has_sources):
        raise NoStack(
            f"no wheel of {wanted} fits, and it is not a package to compile",
            cause="package-not-found",
            fix="give --find-links a folder with a wheel that fits",
        )
    if not (package.limits or package.releases):
        return Archive(str(wanted))
    archives = [file for file in index.files(wanted.name) if not file.tags and file.suits(wanted.stack.python)]
    best = choose_file([file for file in archives if wanted.allows(file.release)], wanted.limits)
    if archives and not best:
        raise NoStack(f"no release of {wanted} suits this stack", cause="package-not-found")
    return Archive(f"{wanted.unpinned()}=={best.release}" if best else str(wanted))


def _with_revision(source: Git, wanted: Wanted) -> Git:
    """Take the default branch where that will do, and else the newest tag that does."""
    if source.revision or wanted.allows(Release(wanted.package.branch_is) if wanted.package.branch_is else NEWEST):
        return source
    tags = {release: tag for tag in fetch.remote_tags(source) if (release := parse_release(tag))}
    if not (allowed := list(filter(wanted.allows, tags))):
        raise BadInput(
            f"{source.url} has no tag for {wanted}",
            evidence=f"its newest are {', '.join(tags[release] for release in sorted(tags)[-5:])}" if tags else "",
        )
    return replace(source, revision=tags[max(allowed)])


def with_known_settings(extension: Extension, known: KnownPackages) -> Extension:
    """Add the build settings that the catalogue has for a package, except those that the extension sets itself."""
    package = known.named(name_of(extension))
    given = {setting.partition("=")[0] for setting in extension.settings}
    more = [setting for setting in (package.settings if package else ()) if setting.partition("=")[0] not in given]
    return replace(extension, settings=(*extension.settings, *more))


def count_compiled_files(folder: Path) -> int:
    """Count the files that a build may compile. Only running it would tell which of them it skips."""
    tree = Tree(folder, warn=False)
    script = tree.setup_script(".")
    texts = {text.value for text in (script.texts if script else None) or () if text.systems}
    named = _count(text for text in texts if os.path.isfile(folder / text))
    if named and not any("*" in text and text.endswith(_COMPILED) for text in texts):
        return named
    return _count(tree.own_files()) or _count(filterfalse(_NOT_BUILT.search, tree.all_files()))


def _count(paths: Iterable[str]) -> int:
    return sum(path.endswith(_COMPILED) for path in paths)
