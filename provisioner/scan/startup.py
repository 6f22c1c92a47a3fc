"""Cut a script down to its imports and to what prepares them, so that it trains, fetches and deletes nothing."""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from provisioner.scan.python import PythonFile
from provisioner.scan.source import SourceFile

_HARMLESS_CALL = re.compile(
    r"(?:(?:os\.path|osp|path)\.)?(?:abspath|basename|dirname|exists|expanduser|isdir|isfile|join|normpath|realpath"
    r"|relpath|split)|sys\.path\.(?:append|extend|insert|remove)|site\.addsitedir|os\.(?:getcwd|getenv)"
    r"|os\.environ\.(?:get|setdefault)|(?:matplotlib|mpl)\.use|platform\.system|(?:pathlib\.)?Path(?:\.cwd)?|str|int|len"
    r"|.*\.(?:absolute|as_posix|joinpath|lower|resolve|startswith)"
)
_JIT_CALL = re.compile(r"(?:.*cpp_extension\.)?load(?:_inline)?")


@dataclass(frozen=True, kw_only=True)
class Step:
    code: str
    line: int = 0
    needed: bool = True
    """Whether its failure is a fault. A statement that only prepares may fail for want of one that was cut."""


def startup_steps(source: SourceFile) -> list[Step]:
    """Return the statements to run. A file that cannot be parsed here is left to the project's Python to judge."""
    module = PythonFile(source).module
    if not module:
        return [Step(code="compile(open(__file__, 'rb').read(), __file__, 'exec')", line=1)]
    # What the script imports under its test of __name__ is needed as well.
    statements = [inner for each in module.body for inner in (each.body if _is_main_test(each) else [each])]
    return [
        Step(code=ast.unparse(each), line=each.lineno, needed=_imports(each))
        for each in _cut(statements, in_handler=False)
    ]


def _is_main_test(statement: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _imports(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Import | ast.ImportFrom) for each in ast.walk(node))


def _cut(statements: Sequence[ast.stmt], *, in_handler: bool) -> list[ast.stmt]:
    kept: list[ast.stmt] = []
    for each in statements:
        match each:
            case ast.Import() | ast.ImportFrom():
                kept.append(each)
            case ast.Raise() | ast.Expr(ast.Call(ast.Name("exit" | "quit") | ast.Attribute(attr="exit"))) if in_handler:
                kept.append(ast.copy_location(ast.Raise(), each))
            case ast.Assign() | ast.AugAssign() | ast.Expr(ast.Call()) if _is_harmless(each):
                kept.append(each)
            case ast.If(test, body, orelse) if _is_harmless(test):
                cut = ast.If(test, _block(body, in_handler), _cut(orelse, in_handler=in_handler))
                kept.append(ast.copy_location(cut, each))
            case ast.Try(body, handlers, orelse) if handlers:
                shorter = [ast.ExceptHandler(old.type, old.name, _block(old.body, True)) for old in handlers]
                cut_try = ast.Try(_block(body, in_handler), shorter, _cut(orelse, in_handler=in_handler), [])
                kept.append(ast.copy_location(cut_try, each))
            case ast.With(body=body) | ast.Try(body=body):
                kept += [inner for inner in body if isinstance(inner, ast.Import | ast.ImportFrom)]
    return kept


def _block(statements: Sequence[ast.stmt], in_handler: bool) -> list[ast.stmt]:
    return _cut(statements, in_handler=in_handler) or [ast.Pass()]


def _calls(node: ast.AST) -> list[str]:
    return [ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)]


def _is_harmless(node: ast.AST) -> bool:
    loops = any(isinstance(each, ast.comprehension) for each in ast.walk(node))
    return not loops and all(map(_HARMLESS_CALL.fullmatch, _calls(node)))


def compiles_when_run(source: SourceFile) -> bool:
    return "cpp_extension" in source.text and bool(re.search(r"\bload(?:_inline)?\(", source.text))


def jit_builders(sources: Iterable[SourceFile]) -> list[tuple[str, str]]:
    """Find the functions that take no argument and do nothing but compile an extension, each after its file."""
    functions = [
        (source, each)
        for source in sources
        if (module := PythonFile(source).module)
        for each in module.body
        if isinstance(each, ast.FunctionDef)
    ]
    loaders = {
        each.name
        for source, each in functions
        if compiles_when_run(source) and any(map(_JIT_CALL.fullmatch, _calls(each)))
    }
    return [
        (source.path, each.name)
        for source, each in functions
        if len(each.args.args) == len(each.args.defaults) and _only_compiles(each, loaders, compiles_when_run(source))
    ]


def _only_compiles(function: ast.FunctionDef, loaders: Collection[str], sees_torchs: bool) -> bool:
    others = [call for call in _calls(function) if not _HARMLESS_CALL.fullmatch(call) and call != "print"]
    return bool(others) and all(
        call.rpartition(".")[2] in loaders or (sees_torchs and _JIT_CALL.fullmatch(call)) for call in others
    )
