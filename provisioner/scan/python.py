"""Read a Python file without running it: its imports, its strings, and on which systems each is reached."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from provisioner.scan.source import (
    EVERYWHERE,
    NOWHERE,
    OTHER_TARGET,
    SourceFile,
    Systems,
    Truth,
    branches,
    truth,
    without_comments,
)

_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_MESSAGES_AND_EDITS = re.compile(
    r"print|warn(?:ing)?|info|debug|error|exit|remove|discard|replace|sub|index|(?:starts|ends)with"
)
_SYSTEM_VALUES = {
    "os.name": {"linux": "posix", "windows": "nt"},
    "sys.platform": {"linux": "linux", "windows": "win32"},
    "platform.system()": {"linux": "Linux", "windows": "Windows"},
    "sys.platform.lower()": {"linux": "linux", "windows": "win32"},
    "platform.system().lower()": {"linux": "linux", "windows": "windows"},
}
_CUDA_BUILD = re.compile(
    r"torch\.cuda\.is_available\(\)|(?:\w+\.)*cuda_home|_*(?:force|with|use|has|have|build|enable)_(?:cuda|gpu)"
    r"|(?:is_)?cuda(?:_available|_enabled)?|torch\.version\.cuda"
)
_NO_CUDA_BUILD = re.compile(r"(?:\w+_)?(?:skip|no|without|disable)_cuda(?:_build)?|(?:force_)?(?:cpu_only|only_cpu)")


@dataclass(frozen=True, kw_only=True)
class Text:
    """A string in the script, or the name of a module that it imports."""

    value: str
    line: int
    systems: Systems
    """Where the script surely reaches it."""
    maybe: bool
    """Whether a test that reading cannot decide leads to it."""
    given_to: str = ""
    """The keyword, variable or key that receives it; "import" for a module."""
    node: ast.AST | None = None
    offset: int = 0
    """Of a word of CMake, which has no node."""


@dataclass
class _Reader:
    """Collects the texts of a syntax tree. `systems` and `maybe` are passed down as Text describes them."""

    texts: list[Text] = field(default_factory=list)
    held_by: dict[int, str] = field(default_factory=dict)
    """The variable that holds a text, by the text's index."""
    uses: dict[str, Systems] = field(default_factory=dict)
    doubted: set[str] = field(default_factory=set)
    """Variables with a use that may or may not be reached."""

    def block(self, statements: Iterable[ast.stmt], systems: Systems, maybe: bool) -> None:
        for statement in statements:
            if not isinstance(statement, ast.If):
                self.visit(statement, systems, maybe, "")
                continue
            yes, no = branches(systems, partial(_judge_condition, statement.test))
            unsure = maybe or yes | no != systems
            self.block(statement.body, yes, unsure)
            self.block(statement.orelse, no, unsure)
            if isinstance(statement.body[-1], ast.Return | ast.Continue) and (yes or no or _chooses_flags(statement)):
                systems, maybe = no, unsure

    def visit(self, node: ast.AST, systems: Systems, maybe: bool, given_to: str) -> None:
        match node:
            case ast.Constant(value=str(value)):
                self.texts.append(
                    Text(value=value, line=node.lineno, systems=systems, maybe=maybe, given_to=given_to, node=node)
                )
            case ast.Import(names) | ast.ImportFrom(names=names):
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in names]
                self.texts += [
                    Text(value=module, line=node.lineno, systems=systems, maybe=maybe, given_to="import", node=node)
                    for module in modules
                ]
            case ast.Expr(ast.Constant()) | ast.Raise() | ast.Assert() | ast.Compare():
                pass
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if _MESSAGES_AND_EDITS.fullmatch(name):
                pass
            case ast.Call(ast.Attribute(ast.Name() | ast.Subscript() as target, "append" | "extend"), arguments):
                self.assign(target, arguments, systems, maybe)
            case ast.Call(ast.Name("getenv") | ast.Attribute(attr="get" | "getenv" | "setdefault"), arguments):
                self.all(arguments, NOWHERE, maybe, "")
            case ast.Name(name, ast.Load()):
                self.uses[name] = self.uses.get(name, NOWHERE) | systems
                if maybe:
                    self.doubted.add(name)
            case ast.BoolOp(_, values):
                self.all(values, NOWHERE, True, given_to)
            case ast.IfExp(test, body, orelse):
                yes, no = branches(systems, partial(_judge_condition, test))
                self.visit(body, yes, maybe or yes | no != systems, given_to)
                self.visit(orelse, no, maybe or yes | no != systems, given_to)
            case ast.Assign([target], value) | ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, value) if (
                value
            ):
                self.assign(target, [value], systems, maybe)
            case ast.keyword(name, value):
                self.visit(value, systems, maybe, name or "")
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    by_version = key is not None and re.match(r"[('\"]*(?:sm_?)?[0-9]", ast.unparse(key))
                    self.visit(value, NOWHERE if by_version else systems, maybe or bool(by_version), _name(key))
            case ast.Try(body, handlers, orelse, final):
                # An import that may fail is one that the script can do without.
                optional = any(isinstance(first, ast.Import | ast.ImportFrom) for first in body[:1]) and bool(handlers)
                self.block([*body, *orelse], NOWHERE if optional else systems, maybe or optional)
                for handler in handlers:
                    self.block(handler.body, NOWHERE, True)
                self.block(final, systems, maybe)
            case ast.Match(_, cases):
                for case in cases:
                    self.block(case.body, NOWHERE, True)
            case ast.FunctionDef(body=body) | ast.ClassDef(body=body) | ast.With(body=body) | ast.While(body=body):
                self.block(body, systems, maybe)
            case ast.For(iter=items, body=body):
                filtered = any(isinstance(statement, ast.If) for statement in body)
                self.visit(items, NOWHERE if filtered else systems, maybe or filtered, "")
                self.block(body, systems, maybe)
            case ast.comprehension(iter=items, ifs=filters):
                self.visit(items, NOWHERE if filters else systems, maybe or bool(filters), given_to)
            case _:
                self.all(ast.iter_child_nodes(node), systems, maybe, given_to)

    def assign(self, target: ast.expr, values: list[ast.expr], systems: Systems, maybe: bool) -> None:
        first = len(self.texts)
        self.all(values, systems, maybe, _name(target))
        if isinstance(target, ast.Name):
            self.held_by.update(dict.fromkeys(range(first, len(self.texts)), target.id))

    def settled(self) -> Iterator[Text]:
        """Yield the texts, each limited to the systems on which the variable that holds it is used."""
        for index, text in enumerate(self.texts):
            name = self.held_by.get(index, "")
            systems = text.systems & self.uses.get(name, EVERYWHERE)
            yield replace(text, systems=systems, maybe=text.maybe or (bool(text.systems) and name in self.doubted))

    def all(self, nodes: Iterable[ast.AST], systems: Systems, maybe: bool, given_to: str) -> None:
        for node in nodes:
            self.visit(node, systems, maybe, given_to)


class PythonFile:
    """A Python file, parsed once."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source

    @cached_property
    def module(self) -> ast.Module | None:
        """Its syntax tree, or None where this Python cannot parse it."""
        return _parse(self.source.text)

    @cached_property
    def texts(self) -> list[Text] | None:
        """Its strings and imports, or None where it cannot be parsed or is nested too deeply."""
        if not self.module:
            return None
        reader = _Reader()
        try:
            reader.block(self.module.body, EVERYWHERE, False)
        except _UNREADABLE:
            return None
        return list(reader.settled())

    @cached_property
    def code(self) -> str:
        """Its text with no comments or docstrings, to search in. A file that cannot be parsed keeps its docstrings."""
        if module := _parse(self.source.text):  # A tree of its own, since this changes it.
            for node in ast.walk(module):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value = ast.Constant(None)
            with suppress(*_UNREADABLE):
                return ast.unparse(module)
        return without_comments(self.source.text)

    @cached_property
    def imports(self) -> set[str]:
        """The top-level modules that it imports anywhere, under any condition."""
        lists = re.findall(r"(?m)^[ \t]*(?:import[ \t]+([\w., ]+)|from[ \t]+(\w+)[\w.]*[ \t]+import)", self.code)
        return {name for groups in lists for name in re.findall(r"(?:^|,) *(\w+)", "".join(groups))}

    def mentions(self, word: str) -> bool:
        """Tell whether its code holds a word. A file whose text lacks the word is not parsed."""
        return word in self.source.text and word in self.code


def _parse(text: str) -> ast.Module | None:
    with suppress(*_UNREADABLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return None


def _chooses_flags(test: ast.If) -> bool:
    """Tell whether an early return picks between flags. One that merely turns the build off, by a switch, does not."""
    parts = (each for statement in test.body for each in ast.walk(statement))
    has_flags = any(isinstance(each, ast.Constant) and str(each.value).startswith(("-", "/")) for each in parts)
    return has_flags or bool(re.search("version|major|minor", ast.unparse(test.test), re.I))


def _name(target: ast.expr | None) -> str:
    match target:
        case ast.Name(name) | ast.Constant(str(name)) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return ""


def _judge_condition(test: ast.expr, system: str) -> Truth:
    return truth(test, partial(_judge_test, system))


def _judge_test(system: str, node: ast.expr) -> Truth:
    """Judge a test as an activated environment would: a CUDA build, on this system. A version test is unknown."""
    match node:
        case ast.Constant(value):
            return bool(value)
        case ast.Compare(left, [ast.NotEq() | ast.IsNot() | ast.NotIn() as sign], [right]):
            opposite = ast.In() if isinstance(sign, ast.NotIn) else ast.Eq()
            value = _judge_test(system, ast.Compare(left, [opposite], [right]))
            return None if value is None else not value
        case ast.Compare(left, [ast.Eq() | ast.Is()], [ast.Constant(None)]):
            value = _judge_test(system, left)
            return None if value is None else not value
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
        case ast.Compare(left, [ast.Eq()], [ast.Constant(wanted)]) if ast.unparse(left) in _SYSTEM_VALUES:
            return _SYSTEM_VALUES[ast.unparse(left)][system] == wanted
        case ast.Compare(ast.Constant(str(part)), [ast.In()], [right]) if ast.unparse(right) in _SYSTEM_VALUES:
            return part in _SYSTEM_VALUES[ast.unparse(right)][system]
        case ast.Compare(left, [ast.In()], [ast.List(items) | ast.Tuple(items) | ast.Set(items)]) if (
            ast.unparse(left) in _SYSTEM_VALUES
        ):
            return _SYSTEM_VALUES[ast.unparse(left)][system] in map(_name, items)
        case ast.Call(ast.Attribute(owner, "startswith"), [ast.Constant(str(start))]) if (
            ast.unparse(owner) in _SYSTEM_VALUES
        ):
            return _SYSTEM_VALUES[ast.unparse(owner)][system].startswith(start)
        case ast.Compare(left, [ast.Eq()], [ast.Constant("1" | 1)]):
            return _judge_switch(system, left)
        case ast.Compare(_, [ast.Eq()], [ast.Constant(str(target))]):
            return False if OTHER_TARGET.fullmatch(target) else target.lower() in ("cuda", "pytorch", "torch") or None
        case ast.Compare():
            return None
    return _judge_switch(system, node)


def _judge_switch(system: str, node: ast.expr) -> Truth:
    """Guess the value of a flag, a function or an environment variable from its name."""
    match node:
        case ast.Call(ast.Name("getenv") | ast.Attribute(attr="get" | "getenv"), [ast.Constant(str(variable)), *_]):
            name = variable.lower()
        case _:
            name = ast.unparse(node).lower()
    if named := re.fullmatch(r"(?:is_|on_)?(windows|linux)(?:\(\))?", name):
        return named[1] == system
    if OTHER_TARGET.search(name) or _NO_CUDA_BUILD.fullmatch(name):
        return False
    return True if _CUDA_BUILD.fullmatch(name) else None
