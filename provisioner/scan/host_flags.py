"""gcc's flags in a build script that would also give them to cl."""

import ast
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import takewhile

from provisioner.rules.stack import Stack
from provisioner.scan.common import Occurrence, Splice
from provisioner.scan.script import Script
from provisioner.scan.table import Rule

_HOST_FLAGS = ("cxx", "extra_cflags", "extra_compile_args")
_NVCC_FLAGS = ("nvcc", "extra_cuda_cflags")
_ON_LINUX = '[] if os.name == "nt" else ['


def host_flags(script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    """Each becomes a choice by the system, so that Linux gets what it got before."""
    source, receivers, import_os = script.source, _host_variables(script), cache(partial(_import_os, script))
    os_is_taken = any(map(_rebinds_os, script.parents))
    for text in script.texts:
        parent = script.parents.get(text.node)
        method = parent.func if isinstance(parent, ast.Call) and getattr(parent.func, "attr", "") == "append" else None
        if "windows" not in text.systems or not text.node or not (method or isinstance(parent, ast.List)):
            continue
        before = script.previous.get(text.node)
        passed_on = before is not None and before.value in ("-Xcompiler", "--compiler-options")
        if passed_on and script.parents.get(before.node if before else None) is not parent:
            continue
        flag = re.sub(r"^(?:-Xcompiler|--compiler-options)[= ]", "", text.value)
        if not (text.given_to in receivers or passed_on or flag != text.value) or any(map(flag.startswith, rule.but)):
            continue
        new = next((new for old, new in rule.edits.items() if re.fullmatch(old, flag)), None)
        if new is not None:
            start, end = script.span(text.node)
            if new:
                new = text.value.removesuffix(flag) + new
                splices = [(start, start, f'"{new}" if os.name == "nt" else ')]
            elif method:
                name_end = script.span(method)[1]
                splices = [(name_end - len("append"), name_end, "extend"), (start, start, _ON_LINUX), (end, end, "]")]
            else:
                first = script.text_span(before)[0] if before and passed_on else start
                splices = [(first, first, f"*({_ON_LINUX}"), (end, end, "])")]
            splices = [] if os_is_taken else [*splices, *import_os()]
            yield source.occurrence(rule, start, end, text.systems, found=flag, splices=splices)


def _host_variables(script: Script) -> set[str]:
    """The keys and variables whose flags reach the host compiler, and not nvcc as well."""
    receiving: dict[str, set[str]] = {}
    for node in script.parents:
        pairs: list[tuple[object, ast.expr]] = []
        match node:
            case ast.keyword(name, value) if not isinstance(value, ast.Dict):
                pairs = [(name, value)]
            case ast.Dict(keys, values):
                pairs = [
                    (key.value, value) for key, value in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
                ]
            case ast.Assign([ast.Subscript(slice=ast.Constant(key))], value):
                pairs = [(key, value)]
        for receiver, value in pairs:
            if receiver in (*_HOST_FLAGS, *_NVCC_FLAGS):
                receiving.setdefault(str(receiver), set()).update(
                    used.id for used in ast.walk(value) if isinstance(used, ast.Name)
                )
    host = set(_HOST_FLAGS).union(*(receiving.get(name, ()) for name in _HOST_FLAGS))
    return host.difference(*(receiving.get(name, ()) for name in _NVCC_FLAGS))


def _import_os(script: Script) -> list[Splice]:
    for node in takewhile(lambda node: not _holds_flags(node), script.module.body):
        if isinstance(node, ast.Import) and any(map(_binds_os, node.names)):
            return []
    # Not above a docstring or a __future__ import.
    code = (node for node in script.module.body if not isinstance(getattr(node, "value", None), ast.Constant))
    first = next(node for node in code if getattr(node, "module", "") != "__future__")
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
    start = script.source.line_starts[line - 1]
    return [(start, start, "import os\n")]


def _holds_flags(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Constant) and str(node.value).startswith("-") for node in ast.walk(statement))


def _rebinds_os(node: ast.AST | None) -> bool:
    match node:
        case ast.Name("os", ast.Store()) | ast.arg("os") | ast.alias(asname="os"):
            return True
    return False


def _binds_os(alias: ast.alias) -> bool:
    return alias.name.partition(".")[0] == "os" and not alias.asname
