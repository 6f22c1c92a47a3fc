"""Read what a repository's documents and scripts say to install and to run. Nothing is run."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from packaging.utils import canonicalize_name

from provisioner.redact import redact
from provisioner.rules.known_packages import known_packages
from provisioner.rules.requirement_syntax import name_in, parse_requirement
from provisioner.scan import documents
from provisioner.scan.documents import Passage, Weight
from provisioner.scan.imports import MAX_ENTRIES
from provisioner.scan.metadata import LISTS
from provisioner.scan.package import Package
from provisioner.scan.pip_file import Entry
from provisioner.scan.shell import UNKNOWN, Command, Shell, from_batch, from_dockerfile
from provisioner.scan.tree import Tree

_WEIGHTS: tuple[Weight, ...] = ("firm", "conditional", "optional")
_PYTHON = re.compile(r"(?i)(?:.*/)?(?:python[0-9.]*|py)(?:\.exe)?")
_PIP = re.compile(r"(?i)(?:.*/)?(?:pip[0-9.]*|mim)(?:\.exe)?")
_CONDA = ("conda", "mamba", "micromamba")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "mpirun", "srun", "streamlit")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--index")
_SETTING_OPTIONS = ("-C", "--config-settings", "--config-setting")
_PIP_VALUES = (
    *(*_INDEX_OPTIONS, *_SETTING_OPTIONS, "-r", "--requirement", "-c", "--constraint", "-t", "--target", "--prefix"),
    *("--global-option", "--install-option", "--build-option", "--trusted-host", "--no-binary", "--only-binary"),
    *("--python", "--timeout", "--default-timeout", "--cache-dir", "--upgrade-strategy", "--src", "--root", "--proxy"),
)
_CONDA_VALUES = ("-c", "--channel", "-n", "--name", "-p", "--prefix", "-f", "--file")
_GIT_VALUES = ("-b", "--branch", "--depth", "-j", "--jobs", "-C")
# These hold the public packages, or builds of torch and of packages that the catalogue knows.
_PUBLIC_PLACES = re.compile(
    r"pytorch|torch|pypi\.(?:org|python|tuna|douban)|mirrors?\.|^(?:conda-forge|nvidia|defaults|anaconda)"
)
# The stack sets these, and a script's values would be for its authors' machine.
_STACK_VARIABLES = re.compile(
    r".*(?:PATH|HOME|DIR|ROOT|ARCH\w*|JOBS|PROXY|TOKEN|KEY|SECRET|PASSWORD)|CC|CXX|FORCE_CUDA|DEBIAN_\w+|LANG|LC_\w+|(?:TORCH|NVIDIA|PYTHON|PIP|CUDA|CONDA)\w*|TZ",
    re.I,
)
_LIST_HEADING = re.compile(r"(?i)requirement|dependenc|prerequisite|install|environment")
_WINDOWS_ONLY = re.compile(r"(?i)(?:py(?:pi)?)?win(?:32|pty)[\w-]*|windows-curses|wmi")
_DEEPEST_SCRIPT = 2


@dataclass(frozen=True, kw_only=True)
class Run:
    """A script or a module that a document runs."""

    target: str
    place: str


@dataclass(kw_only=True)
class Instructions:
    entries: dict[Weight, list[Entry]] = field(default_factory=lambda: {weight: [] for weight in _WEIGHTS})
    files: dict[str, Weight] = field(default_factory=dict)
    """The requirement files that they name."""
    lists: list[list[Entry]] = field(default_factory=list)
    """Plain lists under a heading such as "Requirements". Their items may be any words."""
    runs: list[Run] = field(default_factory=list)

    @property
    def everything(self) -> list[Entry]:
        return [*(entry for some in self.entries.values() for entry in some)]


def read_instructions(tree: Tree) -> Instructions:
    reader = _Reader(tree)
    paths = documents.find_documents(tree)
    for path in paths:
        if documents.is_prose(path):
            reader.read_prose(path)
    # What no document runs holds for everyone only if nothing else says how to install.
    for path in (path for path in paths if not documents.is_prose(path) and path not in reader.scripts_read):
        has_others = reader.found.entries["firm"] or reader.found.files or any(map(tree.read, LISTS))
        reader.read_script(path, None, _Place(path=path, weight="conditional" if has_others else "firm"))
    return reader.found


@dataclass(kw_only=True)
class _Place:
    """Where a document's commands stand. Folders are relative to the repository, or absolute."""

    path: str
    weight: Weight
    folder: str = "."
    clones: dict[str, str] = field(default_factory=dict)
    """By folder: a git URL with any revision, or "" for the repository itself."""
    copies: dict[str, str] = field(default_factory=dict)
    """The originals of files that were copied, by the name of each copy."""
    depth: int = 0


class _Reader:
    def __init__(self, tree: Tree) -> None:
        self._tree, self.found, self.scripts_read = tree, Instructions(), set[str]()

    def read_prose(self, path: str) -> None:
        if not (source := self._tree.read(path)):
            return
        shell, place, heading = Shell(), _Place(path=path, weight="firm"), ""
        lists: dict[str, list[Entry]] = {}
        for passage in documents.passages(source):
            if passage.heading != heading:
                heading, place.folder = passage.heading, "."
            place.weight = passage.weight
            if passage.kind != "span" and passage.weight != "optional" and _LIST_HEADING.search(heading):
                lists.setdefault(heading, []).extend(_list_items(passage, path))
            if passage.kind != "item":
                self._follow(shell.commands(passage.text, passage.line, tolerant=True), place)
        self.found.lists += filter(None, lists.values())

    def read_script(self, path: str, arguments: Sequence[str] | None, place: _Place) -> None:
        if source := self._tree.read(path):
            self.scripts_read.add(path)
            convert = from_dockerfile if documents.is_dockerfile(path) else str if path.endswith(".sh") else from_batch
            self._follow(Shell(arguments=arguments).commands(convert(source.text)), replace(place, path=path))

    def _follow(self, commands: Iterable[Command], place: _Place) -> None:
        for command in commands:
            here = place if command.sure or place.weight != "firm" else replace(place, weight="conditional")
            command = _without_launcher(command)
            program, *rest = command.words
            if program in ("cd", "pushd", "popd"):
                place.folder = self._change_folder(place, rest[0] if rest else UNKNOWN)
            elif _PIP.fullmatch(program) and rest[:1] == ["install"]:
                self._pip(_from(command, 2), here)
            elif program in _CONDA:
                self._conda(_from(command, 1), here)
            elif program == "cp" and len(rest) == 2:
                place.copies[posixpath.basename(rest[1].rstrip(".")) or posixpath.basename(rest[0])] = rest[0]
            elif program == "git":
                self._git(command, place)
            elif _PYTHON.fullmatch(program) or program in _LAUNCHERS:
                self._python(command, here)
            elif script := next((word for word in command.words[:2] if word.endswith((".sh", ".bat", ".cmd"))), ""):
                path = self._existing(here, script)
                if path and here.depth < _DEEPEST_SCRIPT:
                    arguments = command.words[command.words.index(script) + 1 :]
                    self.read_script(path, arguments, replace(here, depth=here.depth + 1))

    def _change_folder(self, place: _Place, target: str) -> str:
        if UNKNOWN in target or target == "-":
            return "."
        joined = _join(place.folder, target)
        if self._clone_at(place, joined):
            return joined
        return self._existing(place, target) or "."

    def _existing(self, place: _Place, path: str) -> str:
        """Return the repository's own file or folder that a path means. Documents often leave a `cd` out."""
        if UNKNOWN in path:
            return ""
        for start in (place.folder, "."):
            joined = _join(start, path)
            clone = next((folder for folder in place.clones if f"{joined}/".startswith(f"{folder}/")), None)
            if clone is not None and not place.clones[clone]:
                joined = posixpath.relpath(joined, clone)
            if not joined.startswith(("/", "..")) and os.path.exists(self._tree.root / joined):
                return joined
            if clone is not None:
                break
        return ""

    def _clone_at(self, place: _Place, path: str) -> str:
        """Return the folder of the other repository that a path lies in, unless this one has its own copy there."""
        clones = (folder for folder, url in place.clones.items() if url and f"{path}/".startswith(f"{folder}/"))
        return next(
            (folder for folder in clones if folder.startswith(("/", "..")) or not self._tree.names_in(folder)), ""
        )

    def _git(self, command: Command, place: _Place) -> None:
        (verb, *words), options = _split(_from(command, 1), _GIT_VALUES, at_least=1)
        if verb[0] == "clone" and words and UNKNOWN not in words[0][0]:
            url = re.sub(r"^git@([\w.]+):", r"https://\1/", words[0][0]).rstrip("/")
            name = url.rpartition("/")[2].removesuffix(".git")
            branch = next((f"@{value}" for option, value in options if option in ("-b", "--branch")), "")
            folder = _join(place.folder, words[1][0] if words[1:] else name)
            place.clones[folder] = "" if self._is_own(name) else f"git+{url}{branch}"
        elif verb[0] in ("checkout", "reset") and words and (folder := self._clone_at(place, place.folder)):
            address = re.sub(r"(?<=\w)@[^@]*$", "", place.clones[folder])
            place.clones[folder] = f"{address}@{words[0][0].removeprefix('tags/')}"

    def _pip(self, command: Command, place: _Place) -> None:
        words, options = _split(command, _PIP_VALUES)
        for option, value in options:
            if option in ("-r", "--requirement") and not self._clone_at(place, _join(place.folder, value)):
                path = self._existing(place, place.copies.get(posixpath.basename(value), value))
                self._name_file(path, place)
                if not path and place.weight == "firm" and re.fullmatch(r"\w[\w./-]*", value):
                    self.found.entries["firm"].append(
                        Entry(place.path, command.lines[0], "unread", f"there is no {value}")
                    )
        settings = [value for option, value in options if option in _SETTING_OPTIONS and "=" in value]
        settings += [f"--build-option={value}" for option, value in options if option == "--build-option"]
        settings += [f"{option}={value}" for option, value in options if option == "--global-option"]
        indexes = [value for option, value in options if option in _INDEX_OPTIONS and not _PUBLIC_PLACES.search(value)]
        for word, line in words:
            if text := self._target(word, place):
                self._add(Entry(place.path, line, "pip", text, settings=tuple(settings)), command, place, indexes)

    def _target(self, word: str, place: _Place) -> str:
        """Return what pip is given, as a line of a requirements file at the top of the repository."""
        if UNKNOWN in word:
            return ""
        if "://" in word or word.startswith("git+"):
            name = re.split(r"[@#]|\.git\b", word.partition("://")[2].rstrip("/").split("/", 2)[-1])[0].strip("/")
            return "" if "git+" in word and self._is_own(name) else word
        path, bracket, extras = word.partition("[")
        joined = _join(place.folder, path)
        is_path = word.startswith((".", "~")) or "/" in word or joined in place.clones
        if is_path and (clone := self._clone_at(place, joined)):
            below = posixpath.relpath(joined, clone)
            return place.clones[clone] + ("" if below == "." else f"#subdirectory={below}")
        folder = self._existing(place, path)
        if folder and Package(self._tree, folder).is_buildable:
            return f"./{folder}{bracket}{extras}"
        is_name = parse_requirement(re.sub(r"(?<=\w)=(?=[0-9])", "==", word)) and not word.endswith((".whl", ".txt"))
        return word if is_name and not self._is_own(name_in(word)) else ""

    def _conda(self, command: Command, place: _Place) -> None:
        words, options = _split(command, _CONDA_VALUES)
        verbs = [word for word, _ in words[:2]]
        if verbs[:1] == ["env"] or any(option in ("-f", "--file") for option, _ in options):
            named = [value for option, value in options if option in ("-f", "--file")]
            self._name_file(self._existing(place, next(iter(named), "environment.yml")), place)
        elif verbs[:1] in (["install"], ["create"]):
            channels = [value for option, value in options if option in ("-c", "--channel")]
            for word, line in words[1:]:
                channel, _, spec = word.rpartition("::")
                others = [each for each in (*channels, channel) if each and not _PUBLIC_PLACES.search(each)]
                if re.fullmatch(r"[\w.-]+(?:[<>=!~][\w.*<>=!,]+)?", spec):
                    self._add(Entry(place.path, line, "conda", spec), command, place, others)

    def _python(self, command: Command, place: _Place) -> None:
        words = command.words[1:]
        script = next((word for word in words if word.endswith(".py")), "")
        if posixpath.basename(script) == "setup.py":
            builds = not {"install", "develop", "build_ext", "build"}.isdisjoint(words)
            flags = [word for word in words if re.fullmatch(r"--(?:\w*(?:cuda|cpp)\w*|blas=\w+)", word)]
            if builds and (text := self._target(posixpath.dirname(script) or ".", place)):
                entry = Entry(
                    place.path,
                    command.lines[0],
                    "pip",
                    text,
                    settings=tuple(f"--global-option={flag}" for flag in flags),
                )
                self._add(entry, command, place, ())
        elif script:
            if path := self._existing(place, script) or self._only_file_ending(script):
                self.found.runs.append(Run(target=path, place=f"{place.path}:{command.lines[0]}"))
        elif "-m" in words[:-1]:
            self.found.runs.append(Run(target=words[words.index("-m") + 1], place=f"{place.path}:{command.lines[0]}"))

    def _only_file_ending(self, script: str) -> str:
        ending = "/" + script.lstrip("./")
        alike = [path for path in self._scripts if f"/{path}".endswith(ending)]
        return alike[0] if len(alike) == 1 else ""

    @cached_property
    def _scripts(self) -> list[str]:
        return list(self._tree.files_ending((".py",), most=MAX_ENTRIES))

    def _name_file(self, path: str, place: _Place) -> None:
        if path:
            self.found.files[path] = min(place.weight, self.found.files.get(path, "optional"), key=_WEIGHTS.index)

    def _add(self, entry: Entry, command: Command, place: _Place, elsewhere: Sequence[str]) -> None:
        """Note an entry. `elsewhere` are the indexes or channels that its command names."""
        is_name = not re.match(r"\./|git\+|.*://", entry.text)
        if elsewhere and is_name and not known_packages().named(name_in(entry.text)):
            why = (
                f"{name_in(entry.text)} comes from {redact(elsewhere[0])}, and a public one may be a stranger's; "
                "to lock it, put that index and the name into requirements.txt, or that channel into environment.yml"
            )
            entry = replace(entry, kind="unread", text=why, settings=())
        elif entry.kind == "pip" and _WINDOWS_ONLY.fullmatch(name_in(entry.text)) and ";" not in entry.text:
            entry = replace(entry, text=f"{entry.text}; sys_platform == 'win32'")
        pairs = command.variables.items()
        variables = [
            (name, value) for name, value in pairs if UNKNOWN not in value and not _STACK_VARIABLES.fullmatch(name)
        ]
        self.found.entries[place.weight].append(replace(entry, variables=tuple(variables)))

    def _is_own(self, name: str) -> bool:
        return _letters(name) in self._own_names

    @cached_property
    def _own_names(self) -> set[str]:
        """What the repository may be called: its folder, its package, its origin and the packages at its top."""
        tree = self._tree
        config = tree.read(".git/config")
        origins = re.findall(r"(?m)^\s*url\s*=.*/([^/\s]+?)(?:\.git)?/?\s*$", config.text)[:1] if config else []
        packages = [name for name in tree.names_in(".") if "__init__.py" in tree.names_in(name)]
        packages = [name for name in packages if not known_packages().providing(name)]
        # A downloaded archive's folder ends with the branch.
        folder = re.sub(r"-(?:main|master)$", "", tree.root.resolve().name)
        return set(map(_letters, [folder, Package(tree).name, *origins, *packages])) - {""}


def _letters(name: str) -> str:
    """A repository and its package often differ only in dashes, as Real-ESRGAN and realesrgan do."""
    return canonicalize_name(name).replace("-", "")


def _list_items(passage: Passage, path: str) -> Iterator[Entry]:
    """Yield the lines that may each be a package: a name, with limits or a remark after it."""
    for below, line in enumerate(passage.text.split("\n")):
        for part in line.split(", ") if passage.kind == "item" else [line]:
            match = re.fullmatch(
                r"""['"]?([A-Za-z][\w.-]*)\s*((?:[<>=~!]=?\s*[0-9][\w.*]*,?)*)['"]?(?:\s+[(\d#v].*)?""", part.strip()
            )
            if match and parse_requirement(text := match[1] + re.sub(r"^=(?=[0-9])", "==", match[2].replace(" ", ""))):
                yield Entry(path, passage.line + below, "pip", text)


def _without_launcher(command: Command) -> Command:
    """Drop what stands before pip in `python -m pip` and `uv pip`."""
    words = command.words
    if (
        _PYTHON.fullmatch(words[0])
        and "-m" in words[1:3]
        and _PIP.fullmatch("".join(words[words.index("-m") + 1 :][:1]))
    ):
        return _from(command, words.index("-m") + 1)
    if words[0] == "uv" and list(words[1:2]) == ["add"]:
        return replace(command, words=("pip", "install", *words[2:]))
    return _from(command, 1) if words[0] == "uv" and list(words[1:2]) == ["pip"] else command


def _from(command: Command, start: int) -> Command:
    return replace(command, words=command.words[start:], lines=command.lines[start:])


def _split(
    command: Command, with_values: Sequence[str], at_least: int = 0
) -> tuple[list[tuple[str, int]], list[tuple[str, str]]]:
    """Separate a command's arguments, each with its line, from the options that take a value."""
    words, options = [], []
    pairs = iter(zip(command.words, command.lines, strict=True))
    for word, line in pairs:
        option, has_value, value = word.partition("=")
        if option in with_values:
            options.append((option, value if has_value else next(pairs, ("", 0))[0]))
        elif not word.startswith("-"):
            words.append((word, line))
    return words + [("", 0)] * (at_least - len(words)), options


def _join(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, re.sub("^~", "/~", path.replace("\\", "/"))))
