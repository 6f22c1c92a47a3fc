"""Read the files in which a folder states its requirements, from environment.yml to setup.py."""

import ast
import configparser
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from packaging.utils import canonicalize_name

from provisioner import toml
from provisioner.rules.known_packages import known_packages
from provisioner.rules.versions import dotted, version
from provisioner.scan.pip_file import COMPUTED, INVALID, MAX_LINES, Entry, Kind, PipFiles, inside
from provisioner.scan.python import PythonFile
from provisioner.scan.source import EVERYWHERE, SourceFile, without_comments
from provisioner.scan.tree import Tree

LISTS = ("environment.yml", "environment.yaml", "requirements.txt")
LONGEST_REQUIREMENT = 1000
METADATA = ("pyproject.toml", "setup.cfg", "setup.py")


def read_folder(tree: Tree, folder: str = "", names: tuple[str, ...] = (*LISTS, *METADATA)) -> list[Entry]:
    """Read the entries of a folder's files, those that pin most exactly first."""
    files, entries = PipFiles(tree), []
    present = {name.lower(): name for name in sorted(tree.names_in(folder))}
    for name in names:
        path = posixpath.normpath(posixpath.join(folder, present.get(name, name)))
        if name not in present:
            continue
        if not (source := tree.read(path)):
            entries += [Entry(path, 1, "unread", tree.unread[path])] if path in tree.unread else []
            continue
        try:
            found = list(_read_file(name, source, tree, files))
        except (toml.TOMLDecodeError, configparser.Error, RecursionError):
            found = [Entry(path, 1, "unread", INVALID)]
        if len(found) > MAX_LINES:
            found = [Entry(path, 1, "unread", f"it has more than {MAX_LINES} requirements")]
        entries += [
            entry
            if len(entry.text) <= LONGEST_REQUIREMENT
            else replace(entry, kind="unread", text=f"it is longer than {LONGEST_REQUIREMENT} characters")
            for entry in found
        ]
    return entries


def read_list(tree: Tree, path: str) -> list[Entry]:
    """Read a requirements file or a conda environment, whatever its name."""
    folder, name = posixpath.split(path)
    return read_folder(tree, folder, (name.lower(),))


def package_name(entries: Iterable[Entry]) -> str:
    """Return the canonical name that the entries give their package, or ""."""
    name = next((entry.text.strip() for entry in entries if entry.kind == "name"), "")
    return canonicalize_name(name) if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name) else ""


def _read_file(name: str, source: SourceFile, tree: Tree, files: PipFiles) -> Iterator[Entry]:
    if name == "setup.py":
        return _read_setup_py(source, tree, files)
    readers = {"pyproject.toml": _read_pyproject, "setup.cfg": _read_setup_cfg}
    if name not in readers and not name.endswith((".yml", ".yaml")):
        return files.file(source.path)
    return readers.get(name, _read_environment_yml)(source, files)


def _read_environment_yml(source: SourceFile, files: PipFiles) -> Iterator[Entry]:
    import yaml  # Slow to import, and few folders need it.

    def items(node: yaml.Node | None, key: str) -> list[yaml.Node]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        lists = (value.value for name, value in pairs if name.value == key and isinstance(value, yaml.SequenceNode))
        return next(lists, [])

    def scalars(nodes: list[yaml.Node]) -> list[tuple[int, str]]:
        return [(node.start_mark.line + 1, node.value) for node in nodes if isinstance(node, yaml.ScalarNode)]

    # Nodes, unlike loaded values, know their lines and do not expand aliases. YAML forbids the tabs that people type.
    try:
        document = yaml.compose(source.text.expandtabs(2).replace("\xa0", " "), yaml.SafeLoader)
    except yaml.YAMLError:
        yield Entry(source.path, 1, "unread", INVALID)
        return
    dependencies, lines = items(document, "dependencies"), source.text.split("\n")
    yield from (Entry(source.path, line, "channel", text) for line, text in scalars(items(document, "channels")))
    for key, _ in document.value if isinstance(document, yaml.MappingNode) else ():
        if key.value == "variables":
            yield Entry(
                source.path, key.start_mark.line + 1, "unread", "variables go in the manifest's [activation.env]"
            )
    for line, text in scalars(dependencies):
        selector = re.search(r"#\s*\[(win|linux|unix|osx)(?:64)?\]", "".join(lines[line - 1 : line]))
        system = {"win": "Windows", "osx": "Darwin"}.get(selector[1], "Linux") if selector else ""
        if text.strip():
            yield Entry(source.path, line, "conda", text + (f"; platform_system == '{system}'" if system else ""))
    for line, text in scalars(next(filter(None, (items(node, "pip") for node in dependencies)), [])):
        yield from files.line(source.path, line, text)


def _read_pyproject(source: SourceFile, files: PipFiles) -> Iterator[Entry]:
    document, line_of = toml.loads(source.text), partial(_find_line, without_comments(source.text))

    def at(kind: type, *keys: str) -> Any:
        value: Any = document
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, kind) else kind()

    def listed(kind: Kind, texts: Any, extra: str = "") -> Iterator[Entry]:
        for text in texts if isinstance(texts, list) else []:
            if isinstance(text, str):
                name = re.split(r"[^\w.-]", text.strip())[0]
                moved = _direct_requirement(name, at(dict, "tool", "uv", "sources", name))
                yield Entry(source.path, line_of(text.partition(";")[0]), kind, moved or text, extra)

    if name := at(str, "project", "name") or at(str, "tool", "poetry", "name"):
        yield Entry(source.path, line_of(name), "name", name)
    if python := at(str, "project", "requires-python"):
        yield Entry(source.path, line_of("requires-python"), "python", python)
    yield from listed("pip", at(list, "project", "dependencies"))
    for extra, texts in at(dict, "project", "optional-dependencies").items():
        yield from listed("pip", texts, extra)
    dynamic = ("tool", "setuptools", "dynamic", "dependencies", "file")
    for file in filter(None, [at(str, *dynamic), *at(list, *dynamic)]):
        yield from files.included(source.path, line_of(str(file)), str(file))
    of_setuptools = at(str, "build-system", "build-backend").startswith("setuptools") or not at(dict, "build-system")
    if "dependencies" in at(list, "project", "dynamic") and not (of_setuptools or at(dict, "tool", "poetry")):
        yield Entry(source.path, line_of("dynamic"), "unread", COMPUTED)
    yield from listed("build", at(list, "build-system", "requires"))
    for name, wanted in at(dict, "tool", "poetry", "dependencies").items():
        key = re.search(rf"(?m)^[ \t]*{re.escape(name)}[ \t]*=", source.text)
        line = source.line_at(key.start() if key else 0)
        for choice in wanted if isinstance(wanted, list) else [wanted]:
            table = choice if isinstance(choice, dict) else {"version": choice}
            if name == "python":
                yield Entry(source.path, line, "python", str(table.get("version", "")))
            elif not table.get("optional") and isinstance(table.get("version", ""), str):
                text = _direct_requirement(name, table) or _convert_poetry_requirement(name, table)
                yield Entry(source.path, line, "pip", text)


def _direct_requirement(name: str, table: dict[str, Any]) -> str:
    """Write a git, URL or path source from uv's or Poetry's table as pip would, or return ""."""
    if "git" in table:
        revision = next((f"@{table[key]}" for key in ("rev", "tag", "branch") if key in table), "")
        below = f"#subdirectory={table['subdirectory']}" if "subdirectory" in table else ""
        return f"{name} @ git+{str(table['git']).removeprefix('git+')}{revision}{below}"
    return f"{name} @ {table['url']}" if "url" in table else f"./{table['path']}" if "path" in table else ""


def _convert_poetry_requirement(name: str, table: dict[str, Any]) -> str:
    def clause(text: str) -> str:
        numbers = version(text.lstrip("^~ "))
        if text[:1] in ("^", "~") and text[:2] != "~=" and numbers:
            first_change = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first_change if text[0] == "^" else min(1, len(numbers) - 1)
            return f">={text.lstrip('^~ ')},<{dotted((*numbers[:at], numbers[at] + 1))}"
        return "" if text == "*" else f"=={text}" if text[:1].isdigit() else text

    limits = ",".join(filter(None, (clause(text.strip()) for text in table.get("version", "").split(","))))
    extras = f"[{','.join(map(str, table['extras']))}]" if isinstance(table.get("extras"), list) else ""
    return name + extras + limits + (f"; {table['markers']}" if "markers" in table else "")


def _read_setup_cfg(source: SourceFile, files: PipFiles) -> Iterator[Entry]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#",))
    parser.read_string(source.text)
    line_of = partial(_find_line, without_comments(source.text))

    def listed(kind: Kind, value: str, extra: str = "") -> Iterator[Entry]:
        if value.startswith("file:"):
            for file in [] if extra else value.removeprefix("file:").split(","):
                yield from files.included(source.path, line_of(file), file.strip(), kind)
            return
        # setuptools splits a value that is on one line at its semicolons.
        for text in value.splitlines() if "\n" in value or re.search("['\"]", value) else value.split(";"):
            if text.strip():
                yield Entry(source.path, line_of(text.strip()), kind, text.strip(), extra)

    if name := parser.get("metadata", "name", fallback=""):
        yield Entry(source.path, line_of(name), "name", name)
    if python := parser.get("options", "python_requires", fallback=""):
        yield Entry(source.path, line_of("python_requires"), "python", python)
    yield from listed("pip", parser.get("options", "install_requires", fallback=""))
    yield from listed("build", parser.get("options", "setup_requires", fallback=""))
    for extra, value in parser.items("options.extras_require") if parser.has_section("options.extras_require") else ():
        yield from listed("pip", value, extra)


def _find_line(text: str, words: str) -> int:
    """Return the number of the first line that holds some words, or 1."""
    return text.count("\n", 0, max(text.find(words), 0)) + 1


def _read_setup_py(source: SourceFile, tree: Tree, files: PipFiles) -> Iterator[Entry]:
    file = PythonFile(source)
    if not file.module:
        yield Entry(source.path, 1, "unread", INVALID)
        return
    script = _SetupCall(file, file.module, tree, files)
    texts: dict[Kind, str] = {"name": "name", "python": "python_requires"}
    for kind, keyword in texts.items():
        for text in [text for node in script.given[keyword] for text in script.texts(node)][:1]:
            yield Entry(source.path, text.lineno, kind, str(text.value))
    lists: dict[Kind, str] = {"pip": "install_requires", "build": "setup_requires"}
    for kind, keyword in lists.items():
        for node in script.given[keyword]:
            yield from script.requirements(node, kind, "", set())
    for node in script.given["extras_require"]:
        for extra, listed in script.items(node):
            yield from script.requirements(listed, "pip", extra, set())
    for imported in file.texts or ():
        package = known_packages().providing(imported.value.partition(".")[0])
        if package and package.locked_for_builds and imported.given_to == "import" and imported.systems:
            yield Entry(source.path, imported.line, "build", package.name)


class _SetupCall:
    """The arguments of setup(), followed through the script's variables and functions."""

    def __init__(self, file: PythonFile, module: ast.Module, tree: Tree, files: PipFiles) -> None:
        self._path, self._tree, self._files = file.source.path, tree, files
        self._reached = {(text.line, text.value): text for text in file.texts or ()}
        self.given: dict[str, list[ast.expr]] = defaultdict(list)
        """The values of setup()'s keywords."""
        self._held: dict[str, list[ast.expr]] = defaultdict(list)
        """All that is put into each variable."""
        self._functions: dict[str, ast.FunctionDef] = {}
        calls = [call for node in ast.walk(module) if (call := self._note(node))]
        for call in calls:
            for keyword in call.keywords:
                for name, value in [(keyword.arg, keyword.value)] if keyword.arg else self.items(keyword.value):
                    self.given[name].append(value)

    def _note(self, node: ast.AST) -> ast.Call | None:
        """Record an assignment or a function. Return the node if it calls setup()."""
        match node:
            case ast.Assign([ast.Name(name), *_], value) | ast.AugAssign(ast.Name(name), _, value):
                self._held[name].append(value)
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.withitem(value, ast.Name(name)):
                self._held[name].append(value)
            case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                self._held[name].append(ast.Dict([key], [value]))
            case ast.For(ast.Name(name), value):
                self._held[name].append(value)
            case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "update"), [value]):
                self._held[name].append(value)
            case ast.FunctionDef(name):
                self._functions[name] = node
            case ast.Call(ast.Name("setup") | ast.Attribute(attr="setup")):
                return node
        return None

    def _values(self, node: ast.expr) -> list[ast.expr]:
        return self._held[node.id] if isinstance(node, ast.Name) else [node]

    def texts(self, node: ast.expr) -> list[ast.Constant]:
        return [value for value in self._values(node) if isinstance(value, ast.Constant) and type(value.value) is str]

    def items(self, node: ast.expr) -> Iterator[tuple[str, ast.expr]]:
        for value in self._values(node):
            match value:
                case ast.Dict(keys, values):
                    pairs = zip(keys, values, strict=True)
                    yield from ((str(key.value), part) for key, part in pairs if isinstance(key, ast.Constant))
                case ast.Call(ast.Name("dict"), _, keywords):
                    yield from ((keyword.arg, keyword.value) for keyword in keywords if keyword.arg)

    def requirements(self, node: ast.expr, kind: Kind, extra: str, seen: set[int]) -> Iterator[Entry]:
        if id(node) in seen:
            return
        seen.add(id(node))
        parts: list[ast.expr] = []
        match node:
            case ast.Constant(str(text)):
                yield from self._stated(node.lineno, text, kind, extra)
                return
            case ast.Constant(None) | ast.List([]) | ast.Tuple([]):
                return
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                parts = items
            case ast.Starred(value) | ast.Call(ast.Name("list" | "sorted" | "tuple" | "set"), [value]):
                parts = [value]
            case ast.BinOp(left, ast.Add(), right) if not (self.texts(left) or self.texts(right)):
                parts = [left, right]
            case ast.IfExp(_, body, orelse):
                parts = [body, orelse]
            case ast.Name(name):
                parts = self._held[name]
            case ast.Subscript(table, ast.Constant(key)):
                parts = [value for name, value in self.items(table) if name == key]
        if not parts and not extra and (file := self._file_behind(node)):
            yield from self._files.file(file, kind)
            return
        match node:
            case ast.Call(ast.Name(name)) if not parts and name in self._functions:
                returns = (step for step in ast.walk(self._functions[name]) if isinstance(step, ast.Return))
                parts = [step.value for step in returns if step.value]
        for part in parts:
            yield from self.requirements(part, kind, extra, seen)
        if not parts:
            yield Entry(self._path, node.lineno, "unread", COMPUTED, extra)

    def _stated(self, line: int, text: str, kind: Kind, extra: str) -> Iterator[Entry]:
        reached = self._reached.get((line, text))
        systems = reached.systems if reached else EVERYWHERE
        if not systems:
            if reached and reached.maybe:
                yield Entry(self._path, line, "unread", COMPUTED, extra)
            return
        marker = "" if systems == EVERYWHERE or ";" in text else f"; platform_system == '{min(systems).title()}'"
        for part in text.splitlines():
            if stated := part.partition("#")[0].strip() if "://" not in part else part.strip():
                yield Entry(self._path, line, kind, stated + marker, extra)

    def _file_behind(self, node: ast.expr) -> str:
        """Find the requirements file that an expression reads: among its own strings, or those of what it refers to."""
        pending: list[ast.AST] = [node]
        names: set[str] = set()
        while pending:
            part = pending.pop(0)
            inner = list(ast.walk(part))
            constants = [leaf for leaf in inner if isinstance(leaf, ast.Constant) and isinstance(leaf.value, str)]
            words = [str(leaf.value) for leaf in sorted(constants, key=lambda leaf: (leaf.lineno, leaf.col_offset))]
            for at, word in enumerate(words):
                # As in os.path.join(here, "requirements", "base.txt").
                spellings = ["/".join(words[max(at - 1, 0) : at + 1]), word.lstrip("/")]
                paths = [inside(posixpath.dirname(self._path), spelling) for spelling in spellings]
                named = [path for path in paths if path and "req" in path.lower() and path.endswith((".txt", ".in"))]
                if found := next(filter(self._tree.read, named), None):
                    return found
            for name in sorted({leaf.id for leaf in inner if isinstance(leaf, ast.Name)} - names):
                names.add(name)
                pending += [*self._held[name], *([self._functions[name]] if name in self._functions else [])]
        return ""
