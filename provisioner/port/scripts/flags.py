"""Apply the rules for a build script's flags, C++ standard, macros, tests for a GPU and old Python."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import takewhile

from provisioner.port.edits import Occurrence, Splice
from provisioner.port.scripts.architectures import FLAGS, fixed_architectures
from provisioner.port.scripts.script import Builders, Script
from provisioner.port.table import Rule, rules
from provisioner.rules.stack import Stack
from provisioner.scan.python import Text
from provisioner.scan.source import EVERYWHERE, WINDOWS

_HOST_FLAGS = ("cxx", "extra_cflags", "extra_compile_args")
_NVCC_FLAGS = ("nvcc", "extra_cuda_cflags")
_ON_LINUX = '[] if os.name == "nt" else ['
_STANDARD = re.compile(r"(?:--?std[= ]|[/-]std:)(?:c|gnu)\+\+([0-9][0-9a-z])\b")
_GPU_TESTS = ("torch.cuda.is_available()", "torch.cuda.device_count()")
# Activation sets both, so a script that heeds one builds CUDA without a GPU.
_OVERRIDES = re.compile(r"FORCE_CUDA|TORCH_CUDA_ARCH_LIST")
_USES_GPU = re.compile(r"get_device_|current_device")


def host_flags(script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    """Find gcc's flags that cl would get. Each edit tests os.name, so that Linux gets what it got before."""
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
    """Return the keys and variables whose flags reach the host compiler, and not nvcc as well."""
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


def script_occurrences(
    script: Script, wanted: Iterable[Rule], stack: Stack, builders: Builders
) -> Iterator[Occurrence]:
    finders: dict[str, Callable[[Script, Rule, Stack], Iterator[Occurrence]]] = {
        "module": _modules,
        "exec-locals": _exec_locals,
        "standard": partial(_standards, builders),
        "architectures": partial(fixed_architectures, builders),
        "gpu-test": _gpu_tests,
        "host-flags": host_flags,
    }
    for rule in wanted:
        if rule.kind in finders:
            yield from finders[rule.kind](script, rule, stack)


def passed_macros(texts: Sequence[Text]) -> dict[str, str]:
    macros = {}
    for text in texts:
        if text.systems and text.given_to == "define_macros" and text.value.isidentifier():
            macros[text.value] = ""
        elif text.systems and FLAGS.match(text.value):
            macros |= {name: value or "1" for name, value in re.findall(r"(?<!\S)[-/]D(\w+)(?:=(\S+))?", text.value)}
    return macros


def _modules(script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    packages = tuple(f"{name}." for name in rule.find)
    for text in script.texts:
        if text.given_to == "import" and text.systems and f"{text.value}.".startswith(packages):
            yield script.source.occurrence(rule, *script.text_span(text), text.systems, found=text.value)


def _exec_locals(script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    """Find a function that runs a version file with exec(), and then looks in locals() for what that assigned."""
    source = script.source
    if not source.path.endswith("setup.py") or "locals()" not in source.text:
        return
    for function in (node for node in script.module.body if isinstance(node, ast.FunctionDef)):
        calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
        runs = [call for call in calls if ast.unparse(call.func) == "exec" and len(call.args) == 1]
        reads = [call for call in calls if ast.unparse(call.func) == "locals"]
        for read in reads if runs else ():
            end = script.span(runs[0].args[0])[1]
            splices = [(end, end, ", globals(), exec_names := dict(locals())"), (*script.span(read), "exec_names")]
            simple = len(runs) == 1 and read.lineno > runs[0].lineno
            yield source.occurrence(rule, *script.span(read), EVERYWHERE, splices=splices if simple else ())


def _standards(builders: Builders, script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    flags = [(text, match) for text in script.texts for match in _standards_in(script, text)]
    if rule.subject == "torch":
        flags = [(text, match) for text, match in flags if True in builders.with_torch(text)]
    # A script that can pick another standard by a test of its own has not fixed this one.
    alternatives = {match[1] for text, match in flags if text.maybe and not text.systems}
    newer = [step.edits for step in rules("standard") if step.applies(stack) and step.may_edit(stack)]
    for text, match in flags:
        systems = text.systems & (WINDOWS if ":" in match[0] else EVERYWHERE)
        if systems and match[1] in (*rule.edits, *rule.find) and alternatives <= {match[1]}:
            standard = match[1]
            for edits in newer:
                standard = edits.get(standard, standard)
            splices = []
            # A newer standard may break a plain extension that shares the flag.
            if rule.edits and False not in builders.with_torch(text):
                splices = [(*match.span(1), rule.edits[match[1]] if standard == match[1] else standard)]
            found = match[0] if match[0] != match[1] else f"{text.given_to} {match[1]}"
            yield script.source.occurrence(rule, *match.span(), systems, found=found, splices=splices)


def _standards_in(script: Script, text: Text) -> Iterator[re.Match[str]]:
    if not text.node and text.given_to.endswith(("CXX_STANDARD", "CUDA_STANDARD")):
        yield from re.compile(r"([0-9]{2})").finditer(script.source.text, *script.text_span(text))
    elif FLAGS.match(text.value) and (inside := set(_STANDARD.findall(text.value))):
        yield from (
            match for match in _STANDARD.finditer(script.source.text, *script.text_span(text)) if match[1] in inside
        )


def _gpu_tests(script: Script, rule: Rule, stack: Stack) -> Iterator[Occurrence]:
    source = script.source
    if not source.path.endswith("setup.py") or not any(test in source.text for test in _GPU_TESTS):
        return
    if any(isinstance(node, ast.expr) and _heeds_override(node) for node in script.parents):
        return
    calls = [node for node in script.parents if isinstance(node, ast.Call) and _is_gpu_test(node)]
    # A script that goes on to ask the GPU about itself does need one.
    asks_more = any(isinstance(node, ast.Attribute) and _USES_GPU.match(node.attr) for node in script.parents)
    asks_more |= any(text.value.endswith("=native") for text in script.texts)
    for call in calls:
        node: ast.AST = call
        if "device_count" in ast.unparse(call):
            node = script.parents[call]
            if not isinstance(node, ast.Compare) or not re.search(r"\) (?:> 0|>= 1|!= 0)$", ast.unparse(node)):
                continue
        start, end = script.span(node)
        bare = isinstance(script.parents[node], ast.If | ast.BoolOp | ast.Assert | ast.Assign | ast.IfExp)
        new = "torch.version.cuda is not None" if bare else "(torch.version.cuda is not None)"
        yield source.occurrence(rule, start, end, EVERYWHERE, splices=() if asks_more else [(start, end, new)])


def _is_gpu_test(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and not call.args and ast.unparse(call) in _GPU_TESTS


def _heeds_override(node: ast.expr) -> bool:
    match node:
        case ast.Call(args=[ast.Constant(str(name)), *_]) | ast.Compare(left=ast.Constant(str(name))):
            return bool(_OVERRIDES.fullmatch(name))
    return False
