"""Find a repository's entry points, and what they import that its requirements leave out. Nothing is run."""

import os
import posixpath
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.repairs import RecordedRepair
from provisioner.rules.known_packages import KnownPackages, is_ever_standard, known_packages
from provisioner.rules.removed_python import removed_names
from provisioner.rules.requirement_syntax import name_in
from provisioner.rules.stack import is_stack_package
from provisioner.scan.declarations import family_of, read_declarations, without_outranked
from provisioner.scan.entry_points import EntryPoints, find_entry_points
from provisioner.scan.imports import MAX_ENTRIES, Code, Import
from provisioner.scan.metadata import METADATA
from provisioner.scan.package import Package
from provisioner.scan.pip_file import Entry
from provisioner.scan.repository import Repo, folder_of, read_repo
from provisioner.scan.tree import Tree
from provisioner.scan.uses import removed_uses

# Every stack has these, since torch or the build tools need them.
_IN_EVERY_STACK = (
    *(
        "torch",
        "torchvision",
        "torchaudio",
        "functorch",
        "torchgen",
        "numpy",
        "setuptools",
        "pkg_resources",
        "distutils",
    ),
    *("packaging", "typing_extensions", "sympy", "mpmath", "networkx", "jinja2", "markupsafe", "fsspec", "filelock"),
    *("psutil", "pip", "wheel", "triton", "__main__"),
)


@dataclass(kw_only=True)
class Undeclared:
    """Answers, for one repository, what provides a module. A name is never guessed."""

    tree: Tree
    repo: Repo
    known: KnownPackages
    others: Collection[str] = ()
    """The names that the manifest asks for itself."""
    remembered: dict[str, object] = field(default_factory=dict)

    @cached_property
    def code(self) -> Code:
        return Code(self.tree, self.remembered, self.tree.submodules)

    def entry_points(self) -> EntryPoints:
        return find_entry_points(self.tree, self.code, self.repo.declarations.runs, self._is_aside, self._is_foreign)

    def repairs(self, entry_points: Sequence[str]) -> list[RecordedRepair]:
        """Return what to add: the doubtful instructions that the code's imports confirm, then what else it imports."""
        declarations = self.repo.declarations
        doubtful = [*declarations.conditional, *(entry for some in declarations.lists for entry in some)]
        found = {}
        for entry in without_outranked(doubtful, self._declared):
            place = next((self._mentioned[name] for name in self._modules_of(entry) if name in self._mentioned), "")
            if place and not self._is_declared(family_of(entry)):
                found[family_of(entry)] = _addition(entry, f"{entry.place} names it, and {place} imports it")
        for some in declarations.lists:
            # A list that the imports mostly bear out also holds what those packages need when they run.
            if 2 * sum(family_of(entry) in found for entry in some) >= sum(not _is_stacks(entry) for entry in some) > 0:
                rest = (
                    entry
                    for entry in some
                    if self.known.named(family_of(entry)) and not self._is_declared(family_of(entry))
                )
                found |= {
                    family_of(each): _addition(each, f"{each.place} lists it")
                    for each in rest
                    if family_of(each) not in found
                }
        for needed in self.unprovided(entry_points, found):
            if (repair := self.repair_for(needed.name, f"{needed.place} imports {needed.module}")) and repair.target:
                found.setdefault(family_of(Entry("", 0, "pip", repair.target)) or repair.target, repair)
        return [*found.values(), *self._holds(entry_points, found)]

    def _holds(self, entry_points: Sequence[str], added: Collection[str]) -> Iterable[RecordedRepair]:
        """Hold each package that is asked for without limits at the generation that the code is written for."""
        unlimited = {*added, *(each.name for each in self.repo.requirements.packages if not each.version)}
        unlimited -= {*self.others, *(each.name for each in self.repo.requirements.packages if each.version)}
        holds: dict[str, RecordedRepair] = {}
        wanted = unlimited & {row.gone.name for row in removed_names().values() if row.hold}
        for source in filter(None, map(self.tree.read, self.code.reached(entry_points) if wanted else ())):
            for row, line in (use for use in removed_uses(source) if use[0].hold and use[0].gone.name in wanted):
                why = f"{source.path}:{line} uses {row.name}, which {row.since} does not have"
                holds.setdefault(
                    row.since, RecordedRepair(action="hold", target=f"{row.gone.name}<{row.first}", why=why)
                )
        return holds.values()

    def unprovided(
        self, entry_points: Sequence[str], added: Iterable[str] = (), without: Collection[str] = ()
    ) -> list[Import]:
        """List the imports of these entry points that no requirement, extension or name in `added` is known to give.

        The requirements in `without` do not count.
        """
        names = set(added)
        return [each for each in self.code.chain(entry_points) if not self._is_provided(each, names, without)]

    def repair_for(self, module: str, why: str) -> RecordedRepair | None:
        """Find what provides a module: a folder of the repository, its own words, or else the catalogue."""
        top, declarations = module.partition(".")[0], self.repo.declarations
        if folder := self._folders.get(top):
            return RecordedRepair(action="record", target=folder, why=why)
        words = [
            *declarations.optional,
            *declarations.conditional,
            *(each for some in declarations.lists for each in some),
        ]
        if naming := [entry for entry in words if top.lower() in self._modules_of(entry)]:
            # A requirements file outranks prose, and comes first.
            [entry, *_] = without_outranked([each for each in naming if each.path == naming[0].path], ())
            return _addition(entry, f"{entry.place} names it, and {why}")
        package = self.known.providing(module)
        return RecordedRepair(action="add", target=package.name, why=why) if package and not package.forks_of else None

    def _is_aside(self, needed: Import) -> bool:
        package = self.known.providing(needed.name)
        is_common = package is not None and not (package.for_side_scripts or package.is_special)
        return not (is_common or self._is_provided(needed, ()) or needed.module in self._folders)

    def _is_foreign(self, needed: Import) -> bool:
        package = self.known.providing(needed.name)
        return package is not None and package.for_side_scripts and not self._is_provided(needed, ())

    def _is_provided(self, needed: Import, added: Collection[str], without: Collection[str] = ()) -> bool:
        package = self.known.providing(needed.name)
        if needed.module in self._built or is_ever_standard(needed.module):
            return True
        if needed.module in _IN_EVERY_STACK and not (package and package.name == "tensorboard"):
            return True
        names = {canonicalize_name(needed.module), package.name if package else ""}
        declared = {*self._declared_names, *added} - set(without)
        return any(name in names or (package and package.is_rival(name)) for name in declared)

    def _is_declared(self, family: str) -> bool:
        package = self.known.named(family)
        modules = package.modules if package else [family.replace("-", "_")]
        return (
            family in self._declared_names
            or is_stack_package(family, "pypi")
            or any(self._is_provided(Import(module.partition(".")[0], "", module), ()) for module in modules[:1])
        )

    def _modules_of(self, entry: Entry) -> list[str]:
        """Return, in lower case, the modules that an entry would provide."""
        if entry.text.startswith("."):
            return []
        package = self.known.named(family := family_of(entry))
        return (
            [module.lower() for module in package.modules]
            if package and package.modules
            else [family.replace("-", "_")]
        )

    @cached_property
    def _mentioned(self) -> dict[str, str]:
        return {module.lower(): place for module, place in self.code.mentioned.items()}

    @cached_property
    def _declared(self) -> list[Entry]:
        packages = self.repo.requirements.packages
        named = (each for each in packages if each.kind != "folder")
        return [Entry("", 0, "conda" if each.kind == "conda" else "pip", each.name or each.location) for each in named]

    @cached_property
    def _declared_names(self) -> set[str]:
        given = (Entry("", 0, "pip", name) for name in (*self.others, *(each.name for each in self.repo.extensions)))
        return {family_of(entry) for entry in (*self._declared, *given)} - {""}

    @cached_property
    def _built(self) -> set[str]:
        folders = filter(None, map(folder_of, self.repo.extensions))
        return {module for folder in folders for module in Package(self.tree, folder).modules}

    @cached_property
    def _folders(self) -> dict[str, str]:
        """The repository's own packages that are not on the list of extensions, by their modules."""
        paths = self.tree.files_ending(METADATA, most=MAX_ENTRIES)
        folders = dict.fromkeys(
            posixpath.dirname(path) or "." for path in paths if posixpath.basename(path) in METADATA
        )
        packages = (Package(self.tree, folder) for folder in reversed(folders))
        return {module: each.folder for each in packages if each.is_buildable for module in each.modules}


def undeclared_in(folder: Path) -> Undeclared:
    """Read a folder that is no project. One that does not look like a repository may be a person's whole home."""
    marks = (".git", "README.md", "requirements.txt", *METADATA, "*.py")
    is_repository = folder != Path.home() and any(any(folder.glob(mark)) for mark in marks)
    tree = Tree(folder if is_repository else Path(os.devnull), warn=False)
    return Undeclared(tree=tree, repo=read_repo(tree, declarations=read_declarations(tree)), known=known_packages())


def names_of(repairs: Iterable[RecordedRepair]) -> Iterator[str]:
    """Yield the packages that repairs add."""
    return (family_of(Entry("", 0, "pip", each.target.split(" -C")[0])) for each in repairs if each.action == "add")


def _is_stacks(entry: Entry) -> bool:
    return is_stack_package(canonicalize_name(name_in(entry.text)), "conda")


def _addition(entry: Entry, why: str) -> RecordedRepair:
    text = entry.text if entry.kind == "pip" else family_of(entry)
    settings = (word for setting in entry.settings for word in ("-C", shlex.quote(setting)))
    return RecordedRepair(action="add", target=" ".join([text.partition(";")[0].strip(), *settings]), why=why)
