"""Turn what a build was seen to do into the questions whose answers decided its result."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from provisioner.extensions.backend import Command, Event, Observed
from provisioner.extensions.cache.key import VISUAL_STUDIO, is_ambient
from provisioner.extensions.cache.record import Inputs
from provisioner.extensions.cache.snapshot import Kind, Snapshot, parse, question

_BUILD_SCRIPTS = ("setup.py", "setup.cfg", "pyproject.toml")
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu")
_BINARIES = re.compile(r".*\.(?:so(?:\.[0-9]+)*|a|o|obj|lib)", re.IGNORECASE)
_THIN_ARCHIVE = b"!<thin>\n"
_DOCUMENT = re.compile(
    r"(?i)(?:.*/)?(?:(?:readme|licen[cs]e|copying|notice|authors)(?:\.md|\.rst|\.txt)?|MANIFEST\.in)"
)
_PRODUCT = re.compile(r"(?:^|/)(?:__pycache__|[^/]*\.egg-info)(?:/|$)")
# A name in a comment or a false branch counts too: one input too many only costs a build.
_NAMED = re.compile(rb'(?:include(?:_next)?[ \t(]*|pragma[ \t]+comment\(lib, *)[<"]([^>"\n]+)[>"]')
_ASSEMBLED_IN = re.compile(rb'\.incbin\s+\\?"([^"\\\n]+)')
_FOLDER_FLAG = re.compile(
    r"(?:-[\w-]+=)?(?:(?i:[-/]LIBPATH:)|[-/]I|-L|-i(?:system|quote|dirafter)|--(?:\w+-path|system-include))=?"
)
_VERSION_FLAG = re.compile(r"-V|-v|--version|--help|-dump\w+|-print-.*")
_REPORTERS = ("which", "where", "uname", "nvidia-smi", "nproc", "lscpu", "lsb_release", "pkg-config", "getconf")
_GIT_REPORTS = ("describe", "rev-parse", "rev-list", "log", "show", "status", "diff", "diff-index", "ls-files")
_GIT_LISTINGS = re.compile(r"(?:branch|tag)(?: (?:--show-current|-l|--list|--points-at[ =]\S+|--contains|--sort=\S+))*")
_GIT_STAND_INS = {"submodule": ["submodule", "status", "--recursive"], "archive": ["rev-parse", "HEAD"]}


@dataclass(frozen=True, kw_only=True)
class Places:
    """Where a build ran."""

    folder: Path
    """The user's sources."""
    top: Path
    """`folder`, or the one above it that `copy` mirrors."""
    copy: Path | None
    """Where the build ran instead, if not in the user's sources."""
    pinned: bool
    """Whether the sources are an archive's or a commit's, and so cannot change."""
    roots: Mapping[str, str]
    """As for `Snapshot`. Paths under {checkout} are named relative to `folder`."""
    temporary: Sequence[str]
    """Folders that hold no inputs: the build's own, and its tools'."""
    views: Sequence[str]
    """Folders of links that activation makes, under names that differ between machines."""

    def names(self, path: str) -> list[str]:
        """Return the names of a path in `Snapshot`'s terms: none where it is no input, and two where it is unclear."""
        path = self.original(path)
        if self.pinned and _inside(path, str(self.top)):
            return []
        root, folder = self.root_of(path)
        if root == "{checkout}":
            return [self._relative(path)]
        if (folder and not root) or VISUAL_STUDIO.search(path):
            return []
        if root:
            return [f"{root}/{Path(path).relative_to(folder).as_posix()}"]
        # A script may have spelled it either way, and from another checkout the two lead to different places.
        nearby = not self.pinned and Path(path).parts[:2] == self.folder.parts[:2]
        return [Path(path).as_posix(), *([self._relative(path)] if nearby else [])]

    def original(self, path: str) -> str:
        """Return the path in the user's sources that a path of the build stands for."""
        if any(_inside(path, view) for view in self.views) or _leaves_link(path):
            path = os.path.realpath(path)
        path = os.path.normpath(path)
        if self.copy and _inside(path, str(self.copy)):
            return os.path.normpath(self.top / os.path.relpath(path, self.copy))
        return path

    def own(self, paths: Iterable[str]) -> dict[str, str]:
        """Return those that are among the sources or beside them, by name."""
        named = ((name, path) for path in paths for name in self.names(path))
        return {name: path for name, path in named if _is_relative(name) and not _PRODUCT.search(name)}

    def links(self, paths: Iterable[str]) -> dict[str, str]:
        """Return those that are links to other sources, each with its target."""
        links = self.own(filter(os.path.islink, paths))
        return {name: target for name, path in links.items() for target in self.own([os.path.realpath(path)])}

    def root_of(self, path: str) -> tuple[str, str]:
        """Return the innermost root that holds a path, and its folder. A folder without inputs has no name."""
        return next((item for item in self._innermost_first if _inside(path, item[1])), ("", ""))

    @cached_property
    def _innermost_first(self) -> list[tuple[str, str]]:
        unnamed = (("", folder) for folder in (*self.temporary, *self.views))
        return sorted([*self.roots.items(), *unnamed], key=lambda item: -len(item[1]))

    def _relative(self, path: str) -> str:
        return Path(os.path.relpath(path, self.folder)).as_posix()


@dataclass
class _Questions:
    """The questions of one build, as they are collected."""

    places: Places
    made: Mapping[str, object]
    compiled: set[str] = field(default_factory=set)
    packaged: set[str] = field(default_factory=set)
    searched: set[str] = field(default_factory=set)
    unknown: list[str] = field(default_factory=list)

    def add(self, kind: Kind, path: str, *details: str, packaged: bool = False) -> None:
        for name in self.places.names(path):
            if not _PRODUCT.search(name) and not (kind in ("file", "type") and name in self.made):
                (self.packaged if packaged else self.compiled).add(question(kind, name, *details))


def find_inputs(observed: Observed, places: Places, snapshot: Snapshot, placed: Mapping[str, Path]) -> Inputs:
    """Return a build's inputs with their answers. `placed` are the files that an editable install adds, by name."""
    made = _made_files(observed, places, snapshot, placed)
    found = _Questions(places, made, unknown=list(observed.unknown))
    if not places.pinned:
        found.compiled.update(question("file", name) for name in _BUILD_SCRIPTS)
    made_links = tuple(os.path.join(path, "") for path in observed.created if os.path.islink(path))
    for event in observed.events:
        # detectron2 packages its configs through a link that it makes, which a new checkout does not have.
        behind_link = event.subject.startswith(made_links)
        _add_event(found, replace(event, subject=os.path.realpath(event.subject)) if behind_link else event)
    _add_compilers(found, observed)
    inputs = Inputs(made=made, searched=sorted(found.searched), unknown=next(iter(found.unknown), ""))
    return replace(
        inputs,
        compiled={text: snapshot.answer(text, inputs) for text in sorted(found.compiled)},
        packaged={text: snapshot.answer(text, inputs) for text in sorted(found.packaged - found.compiled)},
    )


def variable_names(observed: Observed) -> list[str]:
    """Return the variables that the build looked up. "*" stands for all, where a script went through them."""
    asked = (event for event in observed.events if event.kind == "variable")
    return sorted({event.subject for event in asked if event.asker == "script" or not is_ambient(event.subject)})


def changed_between(inputs: Inputs, snapshot: Snapshot, written: Iterable[str], start: int, end: int) -> list[str]:
    """Return the inputs that were saved while the build ran, so that it is unknown which version it used."""
    names: set[str] = set()
    listed = set()
    for text in (*inputs.compiled, *inputs.packaged):
        kind, subject, _ = parse(text)
        if kind in ("list", "search"):
            names.update(posixpath.normpath(f"{subject}/{entry}") for entry in snapshot.entries(text, inputs))
            listed.add(subject)
        elif kind in ("file", "type") and os.path.isfile(snapshot.path(subject)):
            names.add(subject)
    # A folder's time changes with its entries, and those of a listed one are checked themselves.
    names -= listed | {path.as_posix() for name in written for path in (Path(name), *Path(name).parents)}
    return sorted(name for name in names if start < _changed_at(snapshot.path(name), _is_relative(name)) <= end)


def _changed_at(path: str, is_source: bool) -> int:
    """Return when a file last changed.

    A file that is moved into place keeps its mtime, so ctime counts too, unless a new hard link may have changed it.
    """
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return max(status.st_mtime_ns, status.st_ctime_ns if is_source and status.st_nlink == 1 else 0)


def _made_files(
    observed: Observed, places: Places, snapshot: Snapshot, placed: Mapping[str, Path]
) -> dict[str, list[str]]:
    """Return what the build puts among the sources, each with the contents that do not show an edit by the user."""
    made = {name: str(path) for name, path in placed.items()} | places.own(observed.created)
    contents = {name: {snapshot.content(Path(path).as_posix()), snapshot.content(name)} for name, path in made.items()}
    return {name: [] if name.endswith((".so", ".pyd")) else sorted(digests) for name, digests in contents.items()}


def _add_event(found: _Questions, event: Event) -> None:
    kind, subject, packaging = event.kind, event.subject, event.asker == "packaging"
    if kind in ("which", "module", "gpus"):
        found.compiled.add(question(kind, subject))
    elif kind == "run":
        _add_program(found, event)
    elif kind in ("read", "stat", "probe", "list") and _concerns_package(event, found.places):
        if kind == "list":
            found.add("list", subject, *event.details, packaged=packaging)
        elif kind == "read":
            document = bool(_DOCUMENT.fullmatch(Path(subject).as_posix()))
            found.add("file", subject, packaged=document or (packaging and "copy" in event.details))
        elif not found.places.folder.is_relative_to(found.places.original(subject)):
            found.add("type", subject, packaged=packaging)
            if kind == "stat" and not packaging:
                found.add("file", subject)


def _concerns_package(event: Event, places: Places) -> bool:
    """Return whether an event is about the package. Libraries also look at themselves and at the machine."""
    if event.asker == "script":
        return True
    names = places.names(event.subject)
    if event.asker == "packaging" and event.kind != "read":
        return any(map(_is_relative, names))
    return not any(name.startswith(("{", "/proc/", "/sys/", "/dev/")) for name in names)


def _add_program(found: _Questions, event: Event) -> None:
    """Add a program as a question if it only reports something, so that it is safe to run again."""
    places, (program, *arguments) = found.places, event.details
    name = re.sub(r"\.exe$", "", os.path.basename(program).lower())
    asks_version = bool(arguments) and all(map(_VERSION_FLAG.fullmatch, arguments))
    if name == "git" and not asks_version:
        arguments = _git_report(arguments)
        is_report = bool(arguments)
    else:
        is_report = asks_version or name in _REPORTERS or (name, arguments) == ("ldconfig", ["-p"])
    folder = next(iter(places.own([event.subject])), ".")
    if not is_report:
        found.unknown.append(f"what {name} read is unknown")
    elif not (name == "git" and places.pinned):
        words = (_portable_word(word, places) for word in (program, *arguments))
        (found.packaged if event.asker == "packaging" else found.compiled).add(question("run", folder, *words))


def _git_report(arguments: list[str]) -> list[str]:
    """Return git's arguments if they change nothing, or others that report what they depend on. Else nothing."""
    start = 0
    while arguments[start : start + 1] and arguments[start].startswith("-"):
        start += 2 if arguments[start] in ("-C", "-c", "--git-dir", "--work-tree") else 1
    command = "".join(arguments[start : start + 1])
    if command in _GIT_REPORTS or _GIT_LISTINGS.fullmatch(" ".join(arguments[start:])):
        return arguments
    return [*arguments[:start], *_GIT_STAND_INS[command]] if command in _GIT_STAND_INS else []


def _portable_word(word: str, places: Places) -> str:
    flag, equals, path = word.rpartition("=")
    if not os.path.isabs(path):
        return word
    path = places.original(path)
    root, folder = places.root_of(path)
    # A program in one of activation's folders is on PATH too.
    return flag + equals + (root + path[len(folder) :] if root else os.path.basename(path) if folder else path)


def _add_compilers(found: _Questions, observed: Observed) -> None:
    """Add what the compilers and linkers read, and the places where a new file would be found instead."""
    created = set(map(os.path.normpath, observed.created))
    read = {os.path.join(command.folder, file) for command in observed.commands for file in command.read}
    reported = set(map(os.path.realpath, read))
    for source in (source for module in observed.modules for source in module.sources):
        if source.endswith(_NATIVE_SOURCES) and os.path.realpath(source) not in reported:
            found.unknown.append(f"no compiler listed what {os.path.basename(source)} includes")
    for path in read:
        if not os.path.exists(path) and os.path.normpath(path) not in created and _is_source(path, found.places):
            found.unknown.append(f"{path} was removed during the build")
    folders = {folder for command in observed.commands for folder in _search_folders(command)}
    libraries = {name for command in observed.commands for name in _library_names(command.words)}
    for path in sorted(filter(os.path.isfile, read)):
        with open(path, "rb") as file:
            text = file.read(len(_THIN_ARCHIVE) if _BINARIES.fullmatch(path) else -1)
        if text == _THIN_ARCHIVE:
            found.unknown.append(f"{os.path.basename(path)} is a thin archive, whose members the linker does not list")
        found.searched.update(os.fsdecode(name).replace("\\", "/") for name in _NAMED.findall(text))
        libraries.update(map(os.fsdecode, _ASSEMBLED_IN.findall(text) if b".incbin" in text else ()))
        folders.update(_implied_folders(found.places.original(path), found.places))
        # An #include may get its name from a macro.
        found.searched.add(os.path.basename(path))
    libraries |= {name for name in found.searched if name.lower().endswith(".lib")}
    found.searched |= libraries
    named = {os.path.join(command.folder, part) for command in observed.commands for part in _parts(command.words)}
    named |= {os.path.join(folder, name) for folder in folders for name in libraries}
    for path in filter(os.path.isfile, (read | named) - _outputs(observed.commands)):
        found.add("file", path)
    for folder in folders:
        found.add("search", folder)
    if any(re.search(r"(?:^|[= ])native\b", word) for command in observed.commands for word in command.words):
        found.compiled.add(question("run", ".", "gcc", "-march=native", "-dM", "-E", "-x", "c", os.devnull))


def _is_source(path: str, places: Places) -> bool:
    """Return whether a file has to outlast the build. Link-time optimisation makes and removes objects."""
    return bool(places.names(path)) and not path.endswith(".o")


def _parts(words: Sequence[str]) -> Iterator[str]:
    """Yield what may be a path in a command's arguments, as in -Wl,--version-script=FILE or @FILE."""
    for word in words[1:]:
        yield from filter(None, (word, *re.split(r"[=,@]|^/\w+:|^[-/]FI", word.strip("'"))))


def _outputs(commands: Iterable[Command]) -> set[str]:
    pairs = ((command.folder, pair) for command in commands for pair in pairwise(command.words))
    return {os.path.join(folder, file) for folder, (flag, file) in pairs if flag == "-o"}


def _search_folders(command: Command) -> Iterator[str]:
    parts = [part for word in command.words for part in word.strip("'").split(",")]
    for part, following in pairwise([*parts, ""]):
        if flag := _FOLDER_FLAG.match(part):
            yield os.path.join(command.folder, part[flag.end() :] or following)
    yield from (os.path.join(command.folder, folder) for folder in (".", *command.search))


def _library_names(words: Sequence[str]) -> Iterator[str]:
    for part in _parts(words):
        if part.startswith("-l:"):
            yield part[3:]
        elif part.startswith("-l"):
            yield from (f"lib{part[2:]}.so", f"lib{part[2:]}.a")
        elif part.lower().endswith(".lib") and not os.path.dirname(part):
            yield part


def _implied_folders(path: str, places: Places) -> Iterator[str]:
    """Yield the folders that a compiler searches unasked: a source's own, and its built-in ones."""
    if not any(name.startswith("{") for name in places.names(path)):
        yield os.path.dirname(path)
    if builtin := re.match(r".*[/\\]include(?=[/\\])", path):
        yield builtin[0]
    if path.startswith("/usr/include/"):
        yield from ("/usr/local/include", "/usr/local/lib")


def _leaves_link(path: str) -> bool:
    """Return whether a ".." in a path comes after a link, where it cannot be removed by spelling alone."""
    return ".." in path and os.path.realpath(path) != os.path.realpath(os.path.normpath(path))


def _is_relative(name: str) -> bool:
    return not (name.startswith("{") or os.path.isabs(name))


def _inside(path: str, folder: str) -> bool:
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(os.path.join(folder, "")))
