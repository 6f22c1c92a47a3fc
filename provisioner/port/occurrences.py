"""Find every place in a project to which a rule of the table applies. Nothing of the project is run."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from provisioner.port.cpp.includes import COMPILED, Includes
from provisioner.port.cpp.native import ExtensionSources
from provisioner.port.edits import Occurrence
from provisioner.port.scripts.flags import passed_macros, script_occurrences
from provisioner.port.scripts.script import Builders, Script
from provisioner.port.table import Rule, rules
from provisioner.rules.stack import Stack
from provisioner.scan.pip_file import INVALID
from provisioner.scan.source import SourceFile
from provisioner.scan.tree import LIBRARY, Tree

_COMPUTED_NAME = re.compile(r"""(?:\}|%s)\.c|\.(?:c|cu)?\*["']""")


@dataclass(frozen=True)
class Survey:
    occurrences: list[Occurrence] = field(default_factory=list)
    """The sources' before the scripts', and each file's in order."""
    files: dict[str, SourceFile] = field(default_factory=dict)
    """Those with an occurrence."""
    read: dict[str, set[str]] = field(default_factory=dict)
    """For the folder of each extension, with a final slash: the files that its build may read."""
    built: dict[str, set[str]] = field(default_factory=dict)
    """Likewise, those that it surely reads. Others may be left over, or optional."""
    left_over: set[str] = field(default_factory=set)
    """Files beside an extension that its setup.py, by all signs, does not read."""

    def counts_for(self, path: str, extension: str | None) -> bool:
        return extension not in self.read or path in self.read[extension]

    def is_built(self, path: str, extension: str | None) -> bool:
        return path in (self._built_by_any if extension is None else self.built.get(extension, ()))

    @cached_property
    def _built_by_any(self) -> set[str]:
        return set().union(*self.built.values())


def survey(tree: Tree, paths: Iterable[str], stack: Stack, wanted: Callable[[Rule], bool]) -> Survey:
    """Apply the wanted rules to `paths`, the files that their scripts name, and the headers that those include."""
    result = Survey()
    chosen = list(filter(wanted, rules()))
    in_scripts: list[Occurrence] = []
    for folder, members in _group_by_extension(paths).items():
        scripts = list(_find_scripts(tree, folder, members))
        named = [path for script in scripts for path in _named_sources(tree, script)]
        includes = Includes(tree, dict.fromkeys([*members, *named]))
        passed = {name: value for script in scripts for name, value in passed_macros(script.texts).items()}
        order = {path: position for position, path in enumerate(includes.files)}
        native = ExtensionSources(tree, includes, passed, stack)
        places = native.occurrences(chosen)
        result.occurrences.extend(sorted(places, key=lambda place: (order[place.path], place.byte_range)))
        result.files.update({place.path: includes.files[place.path] for place in places})
        key, setup = posixpath.join(folder, ""), posixpath.join(folder, "setup.py")
        # Beside an extension's setup.py, another script compiles on its own account.
        uses_torch = (script for script in scripts if "torch" in script.code or "cmake" in script.code.lower())
        building = [script for script in uses_torch if script.source.path == setup] or scripts
        compiled = [path for script in building for path in _named_sources(tree, script)]
        result.read[key] = {*members, *includes.files}
        result.built[key] = includes.with_included([*compiled, *_find_globbed_sources(folder, building, members)])
        result.built[key].update(script.source.path for script in building)
        if building is not scripts:
            result.left_over.update(_find_unused_files(building[0], scripts, includes))
        with_torch = native.use_torch() if scripts else None
        for script in scripts:
            in_scripts += script_occurrences(script, chosen, stack, Builders(script, sources_use_torch=with_torch))
            result.files[script.source.path] = script.source
    result.occurrences.extend(in_scripts)
    return result


def _group_by_extension(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by the nearest folder with a setup.py, since one extension's macros do not reach another."""
    listed = list(dict.fromkeys(paths))
    folders = {posixpath.dirname(path) for path in listed if posixpath.basename(path) == "setup.py"}
    groups: dict[str, list[str]] = {}
    for path in listed:
        folder = path.rpartition("/")[0]
        while folder and folder not in folders:
            folder = folder.rpartition("/")[0]
        groups.setdefault(folder, []).append(path)
    return groups


def _find_scripts(tree: Tree, folder: str, paths: Iterable[str]) -> Iterator[Script]:
    """Find the files that build something: any setup.py, and the other scripts that use torch's builders."""
    setup = tree.setup_script(folder)
    uses_cmake = not setup or not setup.mentions("cpp_extension") or "cmake" in setup.code.lower()
    for path in paths:
        name = path.rpartition("/")[2]
        signs = ["cpp_extension", "torch.utils.ffi"] if name.endswith(".py") else []
        signs += ["Torch"] if name == "CMakeLists.txt" and uses_cmake else []
        source = tree.read(path) if signs else None
        if not source or not (name == "setup.py" or any(sign in source.text for sign in signs)):
            continue
        script = Script(source)
        if name == "setup.py" or any(sign in script.code for sign in signs):
            if script.file and not script.file.module:
                tree.name_unread(path, INVALID)
            yield script


def _named_sources(tree: Tree, script: Script) -> Iterator[str]:
    folder = posixpath.dirname(script.source.path)
    for name in dict.fromkeys(text.value for text in script.texts if text.systems and text.value.endswith(COMPILED)):
        direct, ending = posixpath.normpath(posixpath.join(folder, name)), "/" + name.lstrip("./")
        if direct in tree.paths:
            yield direct
            continue
        for path in tree.by_name.get(posixpath.basename(name), []):
            inside = path.startswith(f"{folder}/".lstrip("/")) and f"/{path}".endswith(ending)
            if inside and not any(map(LIBRARY.fullmatch, path.split("/"))):
                yield path


def _find_unused_files(setup: Script, scripts: Sequence[Script], includes: Includes) -> set[str]:
    """Find the sources that no script names or globs, their headers, and scripts for torch's old builder."""
    old = {script.source.path for script in scripts if "torch.utils.ffi" in script.code and script is not setup}
    scripts = [script for script in scripts if script.source.path not in old]
    names = {text.value.rpartition("/")[2].rpartition("*")[2] for script in scripts for text in script.texts}
    compiled = [path for path in includes.files if path.endswith(COMPILED)]
    mentioned = [path for path in compiled if {posixpath.basename(path), posixpath.splitext(path)[1]} & names]
    if not mentioned or "cmake" in setup.code.lower() or _COMPUTED_NAME.search(setup.code):
        return set()
    return old | (includes.files.keys() - includes.with_included(mentioned))


def _find_globbed_sources(folder: str, scripts: Iterable[Script], paths: Iterable[str]) -> Iterator[str]:
    """Find the sources that a script's wildcard matches, in a folder that it names."""
    parts = {part for script in scripts for text in script.texts if text.systems for part in text.value.split("/")}
    for path in paths:
        parent = posixpath.dirname(path)
        named = parent == folder or posixpath.basename(parent) in parts
        if named and f"*{posixpath.splitext(path)[1]}" in parts:
            yield path
