"""Find where Python code uses a name that has since been removed. Nothing is run."""

import ast
import re
from collections.abc import Iterator
from functools import cache

from provisioner.rules.removed_python import RemovedName, removed_name, removed_names
from provisioner.scan.python import PythonFile
from provisioner.scan.source import SourceFile

_GUARD = re.compile(r"(?i)version|hasattr|\bpy_?[23]|TYPE_CHECKING")
_HANDLES = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|Exception")


def removed_uses(source: SourceFile) -> Iterator[tuple[RemovedName, int]]:
    """Yield each use with its line. Code that tests for the name, or for a version, copes by itself."""
    module = PythonFile(source).module if _may_use().search(source.text) else None
    if not module:
        return
    meanings = dict(pair for node in ast.walk(module) for pair in _bound_by(node))
    pending: list[ast.AST] = [module]
    for node in pending:
        for name in _names_in(node, meanings):
            if row := removed_names().get(name) if name.endswith((")", "]")) else removed_name(name):
                yield row, getattr(node, "lineno", 1)
        if isinstance(node, ast.If | ast.IfExp) and _GUARD.search(ast.unparse(node.test)):
            pending.append(node.test)
        elif not (isinstance(node, ast.Try) and any(_handles_absence(each) for each in node.handlers)):
            pending += ast.iter_child_nodes(node)


@cache
def _may_use() -> re.Pattern[str]:
    """Match the text of any file that has a use. Parsing every file would take far longer."""
    paths = [re.findall(r"\w+", re.sub(r"[(\[].*", "", name)) for name in removed_names()]
    numpy = "|".join(path[1] for path in paths if path[0] == "numpy")
    # Words as common as "save" and "load" are looked for with their module.
    words = {path[-1] for path in paths if path[0] not in ("numpy", "collections", "mmcv") and "jit" not in path}
    others = "|".join(words - {"load", "__version__"})
    return re.compile(
        rf"\b(?:(?:np|numpy)\.(?:{numpy})\b|from (?:numpy|collections) import|collections\.[A-Z]"
        rf"|torch\.load\b|jit\b|mmcv\b|__version__\[|(?:{others})\b)"
    )


def _handles_absence(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(_HANDLES.search(ast.unparse(handler.type)))


def _bound_by(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with what it stands for."""
    match node:
        case ast.Import(names):
            for each in names:
                top = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (top, top)
        case ast.ImportFrom(module, names, 0):
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in names)


def _names_in(node: ast.AST, meanings: dict[str, str]) -> list[str]:
    """Spell what one node uses as the table does."""
    match node:
        case ast.Import(names):
            return [each.name for each in names]
        case ast.ImportFrom():
            return [meaning for _, meaning in _bound_by(node)]
        case ast.Attribute(ctx=ast.Load()):
            return [_dotted(node, meanings)]
        case ast.Subscript(value, ast.Slice(upper=ast.Constant(3))):
            return [f"{_dotted(value, meanings)}[:3]"]
        case ast.Call(function, _, keywords):
            name, keys = _dotted(function, meanings), [each.arg for each in keywords]
            lacking = [] if {"weights_only", None} & set(keys) else [f"{name}(-weights_only)"]
            return [*(f"{name}({key}=)" for key in keys), *lacking]
    return []


def _dotted(node: ast.AST, meanings: dict[str, str]) -> str:
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts, node = [node.attr, *parts], node.value
    return ".".join([meanings[node.id], *parts]) if isinstance(node, ast.Name) and node.id in meanings else ""
