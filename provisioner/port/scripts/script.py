"""Read a build script, in Python or CMake: its strings, statements, and the builder that each flag reaches."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from provisioner.port.edits import EditableFile, Splice
from provisioner.scan.python import PythonFile, Text
from provisioner.scan.source import EVERYWHERE, LINUX, NOWHERE, WINDOWS, SourceFile, Systems, without_comments

_CMAKE_TOKEN = re.compile(r'#\[\[.*?(?:\]\]|\Z)|#[^\n]*|"(?:\\.|[^"\\])*"?|[()]|[^\s()"#]+', re.S)
_COMMA = re.compile(r"(?:[\s\\]|#[^\n]*\n){0,200}(,)[ \t]*")
_TORCH_BUILDERS = ("CppExtension", "CUDAExtension", "load_inline")
_PLAIN_BUILDERS = ("Extension", "Pybind11Extension")
_TORCH_HEADERS = re.compile(r"(?i)torch|include_paths")


def read_cmake(source: SourceFile) -> list[Text]:
    """Read the settings of a CMakeLists.txt that builds against torch, in the form of a Python script's strings."""
    texts: list[Text] = []
    conditions: list[Systems] = []
    uses_torch = False
    for name, arguments in _cmake_commands(source):
        words = [word for word, _ in arguments]
        if name == "if":
            around = conditions[-1] if conditions else EVERYWHERE
            named = {"WIN32": WINDOWS, "MSVC": WINDOWS, "UNIX": LINUX, "NOT WIN32": LINUX, "NOT MSVC": LINUX}
            conditions.append(around & named.get(" ".join(words), NOWHERE))
        elif name in ("else", "elseif") and conditions:
            conditions[-1] = NOWHERE
        elif name == "endif" and conditions:
            conditions.pop()
        elif name == "find_package":
            uses_torch |= words[:1] == ["Torch"]
        elif name != "message":
            systems, setting = conditions[-1] if conditions else EVERYWHERE, ""
            for word, offset in arguments:
                line, end = source.line_at(offset), offset + len(word)
                if not word[:1].isdigit():
                    setting = word
                    word = word[word.find("-") :] if "-" in word else ""
                given_to = setting if word[:1].isdigit() else ""
                start, maybe = end - len(word), not systems
                texts.append(Text(value=word, line=line, systems=systems, maybe=maybe, given_to=given_to, offset=start))
    return texts if uses_torch else []


def _cmake_commands(source: SourceFile) -> Iterator[tuple[str, list[tuple[str, int]]]]:
    name, depth = "", 0
    arguments: list[tuple[str, int]] = []
    for match in _CMAKE_TOKEN.finditer(source.text):
        token = match[0]
        if token == "(":
            depth += 1
        elif token == ")":
            depth = max(depth - 1, 0)
            if not depth:
                yield name, arguments
                arguments = []
        elif token[0] != "#":
            if depth:
                arguments.append((token.strip('"'), match.start() + token.startswith('"')))
            else:
                name = token.lower()


class Script:
    """A Python build script, or a CMakeLists.txt, whose `module` is empty."""

    def __init__(self, source: SourceFile) -> None:
        self.source = EditableFile.of(source)
        self.file = PythonFile(source) if source.path.endswith(".py") else None
        self.texts = (self.file.texts or []) if self.file else read_cmake(source)
        self.module = ast.Module([], [])
        if self.file and self.file.module and self.file.texts is not None:
            self.module = self.file.module
        self._is_ascii = source.text.isascii()

    @cached_property
    def code(self) -> str:
        """Its text without comments."""
        return self.file.code if self.file else without_comments(self.source.text)

    @cached_property
    def parents(self) -> dict[ast.AST | None, ast.AST]:
        return {child: node for node in ast.walk(self.module) for child in ast.iter_child_nodes(node)}

    @cached_property
    def previous(self) -> dict[ast.AST | None, Text]:
        """For a string's node, the string before it."""
        return {after.node: before for before, after in zip(self.texts, self.texts[1:], strict=False)}

    def span(self, node: ast.AST) -> tuple[int, int]:
        assert isinstance(node, ast.expr | ast.stmt) and node.end_lineno and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def text_span(self, text: Text) -> tuple[int, int]:
        return self.span(text.node) if text.node else (text.offset, text.offset + len(text.value))

    def _offset(self, line: int, column: int) -> int:
        """Turn a line and a column, which Python counts in bytes of UTF-8, into an offset of the text."""
        start = self.source.line_starts[line - 1]
        if self._is_ascii:
            return start + column
        return start + len(self.source.text[start : start + column].encode()[:column].decode(errors="ignore"))

    def removal(self, nodes: Iterable[ast.AST]) -> list[Splice] | None:
        """Return the edits that remove statements, list items and appends of them, or None if one cannot go."""
        doomed: dict[ast.AST, dict[ast.AST, None]] = {}
        for node in nodes:
            match parent := self.parents.get(node):
                case ast.Call(ast.Attribute(attr="append"), [_]) if isinstance(self.parents[parent], ast.Expr):
                    node = self.parents[parent]
                case ast.List():
                    pass
                case ast.Tuple() if self.source.text[self.span(parent)[0]] == "(":
                    pass
                case _ if not isinstance(node, ast.stmt):
                    return None
            doomed.setdefault(self.parents[node], {})[node] = None
        splices: list[Splice] = []
        for parent, children in doomed.items():
            if isinstance(parent, ast.List | ast.Tuple):
                if isinstance(parent, ast.Tuple) and len(parent.elts) - len(children) == 1:
                    return None
                splices += (splice for child in children for splice in self._without_item(child))
            else:
                splices += self._without_statements(parent, children)
        return list(self._tidied(splices))

    def _without_item(self, node: ast.AST) -> Iterator[Splice]:
        start, end = self.span(node)
        yield start, end, ""
        if comma := _COMMA.match(self.source.text, end):
            yield comma.start(1), comma.end(), ""

    def _without_statements(self, parent: ast.AST, doomed: dict[ast.AST, None]) -> Iterator[Splice]:
        for _, block in ast.iter_fields(parent):
            statements = [node for node in block if node in doomed] if isinstance(block, list) else []
            for statement in statements:
                start, end = self.span(statement)
                before, after = self._around(start, end)
                needed = (len(statements) == len(block) and statement is block[0]) or before.strip() or ";" in after
                yield start, end, "pass" if needed else ""

    def _tidied(self, splices: Sequence[Splice]) -> Iterator[Splice]:
        """Join neighbouring edits, and remove a line that they leave empty."""
        merged: list[Splice] = []
        for start, end, new in sorted(splices):
            if merged and merged[-1][1] == start and not new:
                merged[-1] = (merged[-1][0], end, merged[-1][2])
            else:
                merged.append((start, end, new))
        for start, end, new in merged:
            before, after = self._around(start, end)
            if not new and not after.strip():
                start -= len(before) - len(before.rstrip())
                end = min(end + len(after) + (not before.strip()), len(self.source.text))
            yield start, end, new

    def _around(self, start: int, end: int) -> tuple[str, str]:
        """Return the text just before and after a range, on its own lines."""
        text = self.source.text
        return text[max(start - 200, 0) : start].rpartition("\n")[2], text[end : end + 200].partition("\n")[0]


class Builders:
    def __init__(self, script: Script, *, sources_use_torch: bool | None) -> None:
        """`sources_use_torch` is None where the script has no sources beside it."""
        self._script, self._sources_use_torch = script, sources_use_torch
        self._of_name: dict[str, set[bool]] = {}

    def with_torch(self, text: Text) -> set[bool]:
        """Tell, for each kind of build that gets a flag, whether it compiles against torch's headers."""
        if self._only_plain:
            return {"torch" in self._script.code.lower() and self._sources_use_torch is not False}
        return self._reached(text.node) or {True}

    def by_torch(self, text: Text) -> bool:
        """Tell whether only torch's builder gets a flag, so that torch supplies what the script leaves out."""
        return not self._only_plain and self.with_torch(text) == {True}

    @cached_property
    def _only_plain(self) -> bool:
        if any(name in self._uses for name in _TORCH_BUILDERS) or not self._script.module.body:
            return False
        if any(name in self._uses for name in _PLAIN_BUILDERS):
            return True
        return "torch" not in self._script.code and self._sources_use_torch is False

    def _reached(self, node: ast.AST | None, depth: int = 0) -> set[bool]:
        """Follow a value outwards to a builder's call, through the variables and functions that pass it on."""
        parents, returned = self._script.parents, False
        while node := parents.get(node):
            match node:
                case ast.Call(function) if kinds := self._kinds([node, *self._bodies.get(_name(function), ())]):
                    return kinds
                case ast.Call(ast.Attribute(target, "append" | "extend" | "insert" | "update")):
                    return self._through(_name(target), depth)
                case ast.Assign([target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target):
                    return self._through(_name(target), depth)
                case ast.Return():
                    returned = True
                case ast.FunctionDef(name) if returned:
                    return self._through(name, depth)
        return set()

    def _through(self, name: str, depth: int) -> set[bool]:
        if name not in self._of_name and depth < 20:
            found = self._of_name[name] = set()
            for use in self._uses.get(name, ()):
                found |= self._reached(use, depth + 1)
        return self._of_name.get(name, set())

    def _kinds(self, calls: Iterable[ast.Call]) -> set[bool]:
        builders = (call for call in calls if _name(call.func) in (*_TORCH_BUILDERS, *_PLAIN_BUILDERS))
        return {_name(call.func) in _TORCH_BUILDERS or call in self._given_torch for call in builders}

    @cached_property
    def _given_torch(self) -> set[ast.Call]:
        """The plain extensions to which the script itself gives torch's headers."""
        plain = (call for call in _calls(self._script.module) if _name(call.func) in _PLAIN_BUILDERS)
        given = ((call, keyword) for call in plain for keyword in call.keywords if keyword.arg == "include_dirs")
        return {call for call, keyword in given if _TORCH_HEADERS.search(ast.unparse(keyword.value))}

    @cached_property
    def _bodies(self) -> dict[str, list[ast.Call]]:
        """The builders' calls in each of the script's functions."""
        functions = (node for node in self._script.module.body if isinstance(node, ast.FunctionDef))
        return {node.name: [call for call in _calls(node) if self._kinds([call])] for node in functions}

    @cached_property
    def _uses(self) -> dict[str, list[ast.AST]]:
        uses: dict[str, list[ast.AST]] = {}
        for node in self._script.parents:
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                uses.setdefault(_name(node), []).append(node)
        return uses


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))


def _name(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
