"""Choose, from a repository's instructions and its other requirement files, what holds for everyone."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name

from provisioner.rules.known_packages import known_packages, name_on_index
from provisioner.rules.requirement_syntax import name_in
from provisioner.rules.stack import is_stack_package
from provisioner.scan.instructions import Run, read_instructions
from provisioner.scan.metadata import LISTS, METADATA, read_folder, read_list
from provisioner.scan.package import Package
from provisioner.scan.pip_file import Entry
from provisioner.scan.source import OTHER_TARGET
from provisioner.scan.tree import PRODUCTS, VENDORED, Tree

LOOKS_LIKE_REQUIREMENTS = re.compile(r"(?i).*requirement.*\.txt|(?:env|conda).*\.ya?ml")
_FOR_DEVELOPERS = re.compile(
    r"(?i)(?<![a-z])(?:dev(?:elop\w*)?|docs?|readthedocs|tests?|testing|lint|ci|examples?|cpu)(?![a-z])"
)
_INSTALLERS = ("openmim", "uv", "conda", "mamba", "pytorch-nightly", "git")
_STATED = ("pip", "conda")


@dataclass(kw_only=True)
class Declarations:
    """What a repository declares beyond the usual files at its top."""

    firm: list[Entry] = field(default_factory=list)
    """Entries of instructions, with paths relative to the top."""
    files: dict[str, list[Entry]] = field(default_factory=dict)
    """The entries of further requirement files, by the folder that their paths start from."""
    conditional: list[Entry] = field(default_factory=list)
    """These count where the code imports them anywhere."""
    optional: list[Entry] = field(default_factory=list)
    """These count only where a main script cannot start without them."""
    lists: list[list[Entry]] = field(default_factory=list)
    stated: list[Entry] = field(default_factory=list)
    """Every entry of the instructions, whatever the prose around it says."""
    runs: list[Run] = field(default_factory=list)

    @property
    def adds_anything(self) -> bool:
        return bool(self.firm or self.files)


def read_declarations(tree: Tree) -> Declarations:
    instructions, at_top = read_instructions(tree), read_folder(tree)
    read = {entry.path for entry in at_top} | set(LISTS)
    found = Declarations(lists=instructions.lists, stated=instructions.everything, runs=instructions.runs)
    named = [
        path for path, weight in instructions.files.items() if weight == "firm" and not _FOR_DEVELOPERS.search(path)
    ]
    others = [path for path in dict.fromkeys([*instructions.files, *_other_files(tree)]) if path not in (*read, *named)]
    declares_nothing = not (named or any(entry.kind in _STATED and not entry.extra for entry in at_top))
    # Several files for one job are alternatives, such as one for each CUDA.
    firm = named + (others if declares_nothing and len(others) == 1 else [])
    for path in (path for path in firm if path not in read):
        found.files.setdefault(posixpath.dirname(path) or ".", []).extend(read_list(tree, path))
    doubtful = [
        entry for path in others if path not in firm for entry in read_list(tree, path) if entry.kind in _STATED
    ]
    told = _usable([*instructions.entries["firm"], *_in_every_case(instructions.entries["conditional"])])
    found.firm = [_as_in_file(entry, doubtful) for entry in told]
    found.conditional = _usable([*(doubtful if declares_nothing else ()), *instructions.entries["conditional"]])
    extras = [replace(entry, extra="") for entry in at_top if entry.extra and entry.kind == "pip"]
    found.optional = _usable([*doubtful, *extras, *instructions.entries["optional"]])
    if declares_nothing and not Package(tree).is_buildable and not found.adds_anything:
        found.firm += _packages_below(tree)
    return found


def without_outranked(entries: Sequence[Entry], by: Iterable[Entry]) -> list[Entry]:
    """Drop the entries for packages that `by` names too. Where the rest disagree on a version, neither holds."""
    taken = {family_of(entry) for entry in by if entry.kind in _STATED and not entry.extra} - {""}
    chosen: dict[object, Entry] = {}
    for entry in (entry for entry in entries if family_of(entry) not in taken):
        key = family_of(entry) or entry.text
        first = chosen.setdefault(key, entry)
        if first.text != entry.text and not (first.text.startswith("git+") or _is_bare(entry)):
            bare = replace(first, kind="pip", text=str(key))
            chosen[key] = entry if _is_bare(first) and not entry.text.endswith(".whl") and "://" in entry.text else bare
    return list(chosen.values())


def family_of(entry: Entry) -> str:
    """Return the package that an entry is for, under the catalogue's name if it has one. Empty for a folder."""
    text = entry.text
    if entry.kind not in _STATED or text.startswith("."):
        return ""
    if "://" in text and not re.match(r"[\w.\[\],-]+\s*@", text):
        address, _, fragment = text.partition("#")
        last = re.sub(r"(?:\.git)?/?(?:@[^@]*)?$", "", address.replace("git@", "")).rpartition("/")[2]
        below = fragment.rpartition("=")[2].strip("/").rpartition("/")[2]
        text = below if known_packages().special(below) else last.partition("-")[0] if last.endswith(".whl") else last
    name = str(canonicalize_name(name_in(text)))
    name = (name_on_index(name_in(text).lower()) or f"conda's {name}") if entry.kind == "conda" else name
    package = known_packages().named(name)
    return package.name if package else str(canonicalize_name(name))


def _as_in_file(entry: Entry, in_files: Sequence[Entry]) -> Entry:
    """Put a requirement file's limits in place of an instruction's, unless the files disagree."""
    family = family_of(entry) if "://" not in entry.text and not (entry.settings or entry.variables) else ""
    same = {each.text: each for each in in_files if family and each.kind == entry.kind and family_of(each) == family}
    return next(iter(same.values())) if len(same) == 1 and not any(map(_is_bare, same.values())) else entry


def _in_every_case(conditional: Sequence[Entry]) -> list[Entry]:
    """Return the packages that a script installs in several ways, as for each torch or CUDA, by their bare names."""
    scripted = [
        entry for entry in conditional if entry.path.endswith(".sh") and known_packages().special(family_of(entry))
    ]
    counts = Counter((entry.path, family_of(entry)) for entry in scripted)
    return [
        replace(each, kind="pip", text=family_of(each)) for each in scripted if counts[each.path, family_of(each)] > 1
    ]


def _is_bare(entry: Entry) -> bool:
    return entry.text == name_in(entry.text)


def _usable(entries: Iterable[Entry]) -> list[Entry]:
    """Leave out the stack, installers, and the extras that only developers need."""
    kept = []
    for entry in entries:
        name = canonicalize_name(name_in(entry.text))
        of_stack = is_stack_package(name, "conda" if entry.kind == "conda" else "pypi") or "/pytorch/" in entry.text
        if not (of_stack or (name in _INSTALLERS and "://" not in entry.text)):
            kept.append(replace(entry, text=re.sub(r"(?<=^\./)(.*)\[(.*)\]$", _without_developers_extras, entry.text)))
    return kept


def _without_developers_extras(match: re.Match[str]) -> str:
    extras = ",".join(extra for extra in match[2].split(",") if not _FOR_DEVELOPERS.search(extra))
    return match[1] + (f"[{extras}]" if extras else "")


def _folders(tree: Tree) -> list[str]:
    skipped: Collection[re.Pattern[str]] = (PRODUCTS, VENDORED)
    names = (name for name in sorted(tree.names_in(".")) if not any(pattern.fullmatch(name) for pattern in skipped))
    return [name for name in names if name not in tree.submodules and not _FOR_DEVELOPERS.search(name)]


def _other_files(tree: Tree) -> list[str]:
    """List the files at the top and one folder down that look like requirements for running the code."""
    paths = (posixpath.join(folder, name) for folder in ("", *_folders(tree)) for name in sorted(tree.names_in(folder)))
    alike = (
        path
        for path in paths
        if LOOKS_LIKE_REQUIREMENTS.fullmatch(posixpath.basename(path))
        or re.fullmatch(r"(?i)requirements/.*\.txt", path)
    )
    unwanted = (_FOR_DEVELOPERS, OTHER_TARGET)
    return [
        path
        for path in alike
        if not any(pattern.search(path) for pattern in unwanted) and tree.read(path)
        if "/" not in path or set(METADATA).isdisjoint(tree.names_in(posixpath.dirname(path)))
    ]


def _packages_below(tree: Tree) -> list[Entry]:
    """Return the packages one folder down, for a repository that has no code of its own at the top."""
    if any(name.endswith(".py") for name in tree.names_in(".")):
        return []
    packages = (Package(tree, folder) for folder in _folders(tree))
    plain = [package for package in packages if package.is_buildable and package.entries and not package.compiles]
    return [Entry(package.entries[0].path, 1, "pip", f"./{package.folder}") for package in plain]
