"""Find the environment variable without which a setup.py compiles nothing."""

import ast
import re

from provisioner.scan.python import PythonFile
from provisioner.scan.source import OTHER_TARGET

_ON = ("1", "TRUE", "true", "True", "ON", "on", "yes")


def needed_switches(script: PythonFile | None) -> dict[str, str]:
    """Return the switch that all of a script's extensions lie behind, with the value that turns it on."""
    module = script.module if script and script.mentions("environ") | script.mentions("getenv") else None
    calls = _extension_calls(module) if module else set()
    if not (module and calls):
        return {}
    held = {
        target.id: node.value
        for node in ast.walk(module)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for parent in ast.walk(module):
        body = getattr(parent, "body", None)
        for at, statement in enumerate(body if isinstance(body, list) else ()):
            if isinstance(statement, ast.If) and isinstance(body, list):
                leaves = isinstance(statement.body[-1], ast.Return)
                for wanted, reached in ((True, statement.body), (False, [*statement.orelse, *body[at + 1 :] * leaves])):
                    if calls <= _extension_calls(*reached) and (switch := _switch(statement.test, wanted, held)):
                        return switch
    return {}


def _extension_calls(*nodes: ast.AST) -> set[ast.AST]:
    inner = (part for node in nodes for part in ast.walk(node))
    return {part for part in inner if isinstance(part, ast.Name) and re.fullmatch(r"(?:CUDA|Cpp)Extension", part.id)}


def _switch(test: ast.expr, wanted: bool, held: dict[str, ast.expr]) -> dict[str, str]:
    """Return a variable and a value that make a test come out as wanted, where it would not by default."""
    test = held.get(test.id, test) if isinstance(test, ast.Name) else test
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _switch(test.operand, not wanted, held)
    reads = (node for node in ast.walk(test) if isinstance(node, ast.Call))
    read = next((call for call in reads if re.search(r"(?:getenv|environ\.get)$", ast.unparse(call.func))), None)
    texts = [each.value if isinstance(each, ast.Constant) else ... for each in read.args] if read else []
    if not texts or ... in texts or isinstance(test, ast.BoolOp):
        return {}
    name, default = str(texts[0]), next(iter(texts[1:]), None)
    if name == "FORCE_CUDA" or OTHER_TARGET.search(name) or _holds(test, default) in (wanted, None):
        return {}
    return next(({name: value} for value in _ON if _holds(test, value) == wanted), {})


def _holds(test: ast.expr, value: object) -> bool | None:
    """Judge a test of one variable, given that variable's value."""
    if not isinstance(test, ast.Compare):
        return str(value) not in ("None", "", "0", "False")
    others = [str(node.value).lower() for node in ast.walk(test.comparators[0]) if isinstance(node, ast.Constant)]
    exact = [str(node.value) for node in ast.walk(test.comparators[0]) if isinstance(node, ast.Constant)]
    folds = re.search(r"\.(?:lower|upper)\(", ast.unparse(test.left))
    equal = str(value).lower() in others if folds else str(value) in exact
    if isinstance(test.ops[0], ast.Eq | ast.In | ast.Is):
        return equal
    return not equal if isinstance(test.ops[0], ast.NotEq | ast.NotIn | ast.IsNot) else None
