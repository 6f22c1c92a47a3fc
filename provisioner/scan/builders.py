"""Which builder a flag of a build script reaches: torch's, or a plain extension's that torch has no part in."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from provisioner.scan.python import Text
from provisioner.scan.script import Script

_TORCH_BUILDERS = ("CppExtension", "CUDAExtension", "load_inline")
_PLAIN_BUILDERS = ("Extension", "Pybind11Extension")
_TORCH_HEADERS = re.compile(r"(?i)torch|include_paths")


class Builders:
    def __init__(self, script: Script, *, sources_use_torch: bool | None) -> None:
        """`sources_use_torch` is None where the script has no sources beside it."""
        self._script, self._sources_use_torch = script, sources_use_torch
        self._of_name: dict[str, set[bool]] = {}

    def with_torch(self, text: Text) -> set[bool]:
        """For each kind of build that gets a flag, whether it compiles against torch's headers."""
        if self._only_plain:
            return {"torch" in self._script.source.text.lower() and self._sources_use_torch is not False}
        return self._reached(text.node) or {True}

    def by_torch(self, text: Text) -> bool:
        """Tell whether only torch's builder gets a flag, so that torch supplies what the script leaves out."""
        return not self._only_plain and self.with_torch(text) == {True}

    @cached_property
    def _only_plain(self) -> bool:
        text = self._script.source.text
        if any(name in self._uses for name in _TORCH_BUILDERS) or not self._script.module.body:
            return False
        if any(name in self._uses for name in _PLAIN_BUILDERS):
            return True
        return "torch" not in text and self._sources_use_torch is False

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
