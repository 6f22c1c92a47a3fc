"""Read the requirements that a setup.py states plainly: in lists, in variables, and in files that it reads."""

import ast
import posixpath
from collections import defaultdict
from collections.abc import Iterator

from provisioner.rules.known_packages import provider_of
from provisioner.scan.pip_file import COMPUTED, INVALID, Entry, Kind, PipFiles, inside
from provisioner.scan.python import PythonFile
from provisioner.scan.source import EVERYWHERE, SourceFile
from provisioner.scan.tree import Tree


def setup_entries(source: SourceFile, tree: Tree, files: PipFiles) -> Iterator[Entry]:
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
        package = provider_of(imported.value.partition(".")[0])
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
        """The requirements file that an expression reads: by its own words, else by those of what it refers to."""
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
