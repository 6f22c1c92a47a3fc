"""Work out which parts of a C++ or CUDA file a stack compiles. An unknown version counts as the newest."""

import ast
import operator
import re
from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from provisioner.port.cpp.tokens import Directive, Tokens
from provisioner.rules.stack import Stack
from provisioner.rules.tables import table
from provisioner.rules.versions import Version, version
from provisioner.scan.source import EVERYWHERE, NOWHERE, OTHER_TARGET, Systems, Truth, branches, truth

_DEFINED = re.compile(r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))")
# A condition that cannot be decided and holds one of these already chooses between old and new code.
_ABOUT_VERSIONS = re.compile(
    r"VER(?:SION|_|\b)|_[GL][ET]_|has_include|__cplusplus|TORCH|\bAT_|\bC10_|THC|LEGACY|COMPAT|DEPRECATED"
    r"|(?<![A-Z])(?:OLD(?:ER)?|NEW(?:ER)?|MAJOR|MINOR)(?![A-Z])|CUDA_?[0-9]",
    re.I,
)
_SPELLED = {"and": "&&", "or": "||", "not": "!"}
_CUDA_SWITCH = re.compile(r"(?:\w*_)?(?:WITH|USE|HAVE|ENABLE)_(?:CUDA|GPU)_*")
_SYSTEM_MACROS = {
    **dict.fromkeys(["_WIN32", "_WIN64", "WIN32", "_MSC_VER"], "windows"),
    **dict.fromkeys(["__linux__", "__linux", "__unix__", "__GNUC__"], "linux"),
}
_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right) if right else 0,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_LONGEST_CONDITION = 400


@dataclass(frozen=True)
class _Macro:
    defined: Truth = None
    value: int | None = None


_UNDEFINED = _Macro(False, 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Branch:
    """The code under one #if, #elif or #else, and the systems on which it is compiled."""

    sure: Systems = EVERYWHERE
    possible: Systems = EVERYWHERE
    """Also where it depends on a switch that is not about versions."""
    alive: Systems = EVERYWHERE
    """Where it is not surely left out."""
    around: "Branch | None" = None
    key: int = 0
    """The same for the branches of a file that are reached by the same conditions."""


class Branches:
    """The branch of the conditional directives in which each token lies."""

    def __init__(self, tokens: Tokens, passed: Mapping[str, str], stack: Stack) -> None:
        """`passed` holds the macros that the build scripts define."""
        self._tokens = tokens
        self._starts, self._branches = [0], [Branch()]
        self._keys: dict[tuple[int, str], int] = {}
        self._macros = ChainMap(
            {},
            {name: _Macro(True, _number(value)) for name, value in passed.items()},
            _predefined_macros(stack.torch, stack.cuda),
        )
        # For each open #if, what is left for its later branches.
        remaining: list[Branch] = []
        for directive in tokens.directives:
            here = self._branches[-1]
            if directive.kind in ("define", "undef"):
                self._define(directive, here)
            elif directive.kind in ("if", "ifdef", "ifndef"):
                whole = Branch(sure=here.sure, possible=here.possible, alive=here.alive, around=here, key=here.key)
                remaining.append(self._enter(directive, whole))
            elif directive.kind in ("elif", "else") and remaining:
                remaining.append(self._enter(directive, remaining.pop()))
            elif directive.kind == "endif" and remaining:
                self._starts.append(directive.last)
                self._branches.append(remaining.pop().around or here)

    def at(self, index: int) -> Branch:
        return self._branches[bisect_right(self._starts, index) - 1]

    def _define(self, directive: Directive, here: Branch) -> None:
        name, *value = self._tokens.words[directive.first + 2 : directive.last] or [""]
        known = _Macro(True, _number("".join(value[:5]))) if directive.kind == "define" else _UNDEFINED
        if here.alive:
            self._macros[name] = known if here.sure == EVERYWHERE else _Macro()

    def _enter(self, directive: Directive, left: Branch) -> Branch:
        """Start a branch, and return what is left for the next one."""
        tokens, macros = self._tokens, self._macros
        words = [_SPELLED.get(word, word) for word in tokens.words[directive.first + 2 : directive.last]]
        rest = re.sub(r"([<>]) =", r"\1=", " ".join(words))
        condition = {"ifdef": f"defined {rest}", "ifndef": f"! defined {rest}", "else": "1"}.get(directive.kind, rest)
        # An include guard, or a default: the name is tested and then defined.
        tested = re.fullmatch(r"! defined (?:\( )?(\w+)(?: \))?", condition)
        if tested and tokens.follows(directive.last + 1, "#", "define", tested[1]) and tested[1] not in macros:
            macros = macros.new_child({tested[1]: _UNDEFINED})
        yes, no = branches(left.alive, partial(_holds, condition, macros))
        undecided = NOWHERE if _ABOUT_VERSIONS.search(condition) else left.alive - yes - no

        def branch(taken: Systems, refused: Systems, label: str) -> Branch:
            return Branch(
                sure=left.sure & taken,
                possible=left.possible & (taken | undecided),
                alive=left.alive - refused,
                around=left.around,
                key=self._keys.setdefault((left.key, label), len(self._keys) + 1),
            )

        self._starts.append(directive.last)
        self._branches.append(branch(yes, no, condition))
        return branch(no, yes, f"not {condition}")


@cache
def _predefined_macros(torch: Version, cuda: Version) -> dict[str, _Macro]:
    torch = (*torch, 99) if torch else version(table("torch")["newest"])
    cuda = (*cuda, 9) if cuda else version(table("cuda")["release"][-1]["cuda"])
    values = {
        "TORCH_VERSION_MAJOR": torch[0],
        "TORCH_VERSION_MINOR": torch[1],
        "CUDA_VERSION": cuda[0] * 1000 + cuda[1] * 10,
        "CUDART_VERSION": cuda[0] * 1000 + cuda[1] * 10,
        "__CUDACC_VER_MAJOR__": cuda[0],
        "__CUDACC_VER_MINOR__": cuda[1],
        "TORCH_VERSION_PATCH": 0,
        "__CUDACC__": 1,
        "__NVCC__": 1,
        "true": 1,
        "false": 0,
    }
    present = dict.fromkeys(["__cplusplus", "TORCH_CHECK", "TORCH_EXTENSION_NAME", "C10_CUDA_CHECK"], _Macro(True))
    return present | {name: _Macro(True, value) for name, value in values.items()}


def _number(text: str) -> int | None:
    match = re.fullmatch(r"\(?([0-9]{1,18})[uUlL]{0,3}\)?", text.strip())
    return int(match[1]) if match else None


def _holds(condition: str, macros: Mapping[str, _Macro], system: str) -> Truth:
    def macro(name: str) -> _Macro:
        if name in macros:
            return macros[name]
        if name in _SYSTEM_MACROS:
            flag = None if name in ("_MSC_VER", "__GNUC__") else 1
            return _Macro(True, flag) if _SYSTEM_MACROS[name] == system else _UNDEFINED
        if OTHER_TARGET.search(name):
            return _UNDEFINED
        return _Macro(True, 1) if _CUDA_SWITCH.fullmatch(name) else _Macro()

    def word(match: re.Match[str]) -> str:
        return str(_number(match[0]) if match[0][0].isdigit() else macro(match[0]).value)

    if len(condition) > _LONGEST_CONDITION:
        return None
    tested = _DEFINED.sub(lambda m: {True: "1", False: "0", None: "_"}[macro(m[1] or m[2]).defined], condition)
    python = re.sub(r"!(?!=)", " not ", re.sub(r"\w+", word, tested)).replace("&&", " and ").replace("||", " or ")
    # Anything else, such as __has_include(<x>) or a macro's call, is more than this can judge.
    if re.search(r"[^\w\s()<>=!+*/-]|(?:[0-9)]|None)\s*\(", python):
        return None
    try:
        return truth(ast.parse(python.strip(), mode="eval").body, _nonzero)
    except (SyntaxError, RecursionError, MemoryError):
        return None


def _nonzero(node: ast.expr) -> Truth:
    value = _value(node)
    return None if value is None else value != 0


def _value(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
            first, second = _value(left), _value(right)
            return None if first is None or second is None else _OPERATORS[type(sign)](first, second)
    return None
