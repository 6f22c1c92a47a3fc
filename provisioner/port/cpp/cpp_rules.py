"""Apply the rules that take more than a token pattern: headers, `long`, atomicAdd and dispatch macros."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise

from provisioner.port.cpp.code import Code
from provisioner.port.cpp.patterns import replace_tokens
from provisioner.port.cpp.tokens import END, Tokens
from provisioner.port.edits import Occurrence
from provisioner.port.table import Rule
from provisioner.scan.source import is_other_target

TYPE_CALL = re.compile(r"\btype\b")
OWN_TYPE_METHOD = re.compile(r"\bScalarType[ \t&]{1,40}type[ \t]{0,40}\(")
"""A project that has one may well mean it, and not the tensor's."""

_LONGEST_ARGUMENTS = 200
LONG = re.compile(r"\blong\b")
LONG_LITERAL = re.compile(r"\b[0-9]{1,10}[lL]\b")
OWN_ATOMIC_ADD = re.compile(r"\bdouble\s{1,40}atomicAdd\b")

_TORCH_TEMPLATE = re.compile(
    r"(?:const_|mutable_)?data(?:_ptr)?|item|(?:generic_)?(?:packed_)?accessor(?:32|64)?"
    r"|(?:Optional)?ArrayRef|(?:Generic)?(?:Packed)?TensorAccessor(?:32|64)?"
)
_TAKES_SIZES = ("view", "reshape", "expand", "permute", "repeat", "resize_", "zeros", "ones", "empty", "full")
_DEDUCING = {"min": "std", "max": "std", "ceil_div": "at", "ATenCeilDiv": "cuda", "THCCeilDiv": ""}
_OTHER_LONG = ("long", "unsigned", "signed", "double", "int")
_QUALIFIERS = ("const", "volatile", "static")
_LONGEST_HEAD = 8
VECTOR_MAKER = re.compile(r"\bmake_(?:u?(?:char|short|int|long)|float|double)[234](?=\s{0,40}\(\s{0,40}const\b)")
_NAMESPACES = {"torch": ("at", "c10", "torch"), "cuda": ("cub", "thrust")}
_PREFIXED = re.compile(r"(?:AT|C10|TORCH|CUB|THRUST)_|TH|cuda[A-Z]")


def is_dispatch(word: str) -> bool:
    return word.startswith(("AT_DISPATCH_", "THO_DISPATCH_")) and not word.startswith("AT_DISPATCH_CASE")


def wrappers(code: Code) -> Iterator[tuple[str, int]]:
    """Find the macros that only hand one parameter on to torch's dispatch, each with that parameter's position."""
    tokens = code.tokens
    for directive in tokens.directives:
        if not (parameters := tokens.parameters(directive)):
            continue
        body = range(tokens.closer[directive.first + 3] + 1, directive.last)
        handed = {tokens.words[last] for index in body for last in _type_arguments(tokens, index, {})}
        # `const auto& the_type = TYPE;`, as in torch's own macros.
        aliases = {tokens.word(at + 1): tokens.word(at - 1) for at in body if tokens.words[at] == "="}
        inspected = {tokens.word(at - 1) for at in body if tokens.words[at] in (".", "->")}
        for position, parameter in enumerate(parameters):
            names = {parameter, aliases.get(parameter, parameter)}
            if names & handed and not names & inspected:
                yield tokens.words[directive.first + 2], position


def dispatched_types(code: Code, rule: Rule, own: Mapping[str, int]) -> Iterator[Occurrence]:
    """Find each .type() that is given to a dispatch macro. `own` holds the project's wrappers of those macros."""
    tokens, holding_type = code.tokens, cache(partial(_holding_type, code.tokens))
    for macro in [word for word in tokens.places if is_dispatch(word) or word in own or word == "scalar_type"]:
        for index in code.uses(macro):
            for last in _type_arguments(tokens, index, own):
                if _is_type_call(tokens, last):
                    splice = (tokens.starts[last - 2], tokens.end(last - 2), "scalar_type")
                    yield code.occurrence(rule, last - 3, last, [splice], ".type()")
                elif tokens.word(last - 1) in ("(", ",") and last in holding_type(tokens.words[last]):
                    splice = (tokens.end(last), tokens.end(last), ".scalarType()")
                    yield code.occurrence(rule, last, last, [splice], ".type()")


def _type_arguments(tokens: Tokens, macro: int, own: Mapping[str, int]) -> Iterator[int]:
    """Yield the last token of each argument that may be the type: those before the name and the lambda."""
    name = tokens.words[macro]
    direct = is_dispatch(name) or tokens.follows(macro - 2, "detail", "::", "scalar_type")
    if tokens.word(macro + 1) != "(" or not (direct or name in own):
        return
    at, position, depth = macro + 2, 0, 0
    for _ in range(_LONGEST_ARGUMENTS):
        word, before = tokens.word(at), tokens.word(at - 1)
        applied = before.isidentifier() or before in (")", "]", ">")
        if word in ("", END, ";", "{") or (direct and (word == '"' or (word == "[" and not applied))):
            return
        if word in (",", ":", ")") and (direct or position == own[name]):
            yield at - 1
        if word == "[" or (word == "(" and applied):
            at = tokens.closer.get(at, at)
        else:
            depth += {"(": 1, ")": -1}.get(word, 0)
            position += word == ","
            if depth < 0:
                return
        at += 1


def _is_type_call(tokens: Tokens, last: int) -> bool:
    of_device = tokens.follows(last - 6, "device", "(", ")")
    return tokens.follows(last - 2, "type", "(", ")") and tokens.word(last - 3) in (".", "->") and not of_device


def _holding_type(tokens: Tokens, name: str) -> set[int]:
    """Find the uses of a variable that was last declared as `auto name = tensor.type();`, or with that type."""
    found, holds = set(), False
    for at in tokens.places[name] if name.isidentifier() else ():
        kind = tokens.word(at - 2 if tokens.word(at - 1) in ("&", "&&") else at - 1)
        if kind == "auto":
            statement = tokens.words[at : at + _LONGEST_ARGUMENTS]
            holds = ";" in statement and _is_type_call(tokens, at + statement.index(";") - 1)
        elif kind.isidentifier():
            holds = kind == "DeprecatedTypeProperties"
        elif holds:
            found.add(at)
    return found


def matches_header(header: str, listed: Sequence[str]) -> bool:
    """Tell whether a header is listed. An entry that ends in "/" stands for all below it."""
    return any(header.startswith(entry) if entry.endswith("/") else header == entry for entry in listed)


def listed_headers(code: Code, rule: Rule) -> Iterator[Occurrence]:
    tokens = code.tokens
    for index, header in tokens.includes:
        is_ours = not (rule.edits and is_other_target(header))
        if is_ours and matches_header(header, [*rule.edits, *rule.find]) and not matches_header(header, rule.but):
            new = next((new for old, new in rule.edits.items() if matches_header(header, [old])), "")
            end = tokens.end(index)
            splices = [(end - len(header) - 2, end, f"<{new}>")] if new else []
            yield code.occurrence(rule, index, index, splices, header)


def implied_names(code: Code, rule: Rule, header: str) -> Iterator[Occurrence]:
    """Find each use of a name that `header` declares, in a file that does not include it."""
    tokens = code.tokens
    uses = []
    for name in rule.find:
        *space, last = name.replace("::", " :: ").split()
        for index in code.uses(last):
            if tokens.follows(index - len(space), *space) and not code.is_member(index - len(space)):
                uses.append((index, name))
    for index, name in sorted(uses):
        if splices := code.additions(index, [header]):
            yield code.occurrence(rule, index, index, splices, name)


def missing_constant(code: Code, rule: Rule, name: str) -> Iterator[Occurrence]:
    definition = f"#ifndef {name}\n#define {name} {rule.edits[name]}\n#endif\n"
    for index in code.uses(name):
        if "windows" in code.branches.at(index).possible and not code.is_member(index):
            yield code.occurrence(rule, index, index, [code.addition(definition, index)])


def gives_long_to_torch(code: Code) -> bool:
    """Tell whether a file uses `long` as a tensor's element type or for its sizes."""
    tokens = code.tokens
    aliases = {alias for first, last in _longs(code) if (alias := _alias(tokens, first, last))}
    sizes = {tokens.word(at + 2) for name in _TAKES_SIZES for at in tokens.places.get(name, ())}
    for first, last in [*_longs(code), *((at, at) for alias in aliases for at in code.uses(alias))]:
        opener = first - 1 - (tokens.word(first - 1) == "const")
        if tokens.word(opener) == "<" and "windows" in code.branches.at(first).possible:
            template, variable = tokens.word(opener - 1), tokens.word(last + 2)
            holds_sizes = (variable.isidentifier() and variable in sizes) or "vec" in tokens.words[last : last + 12]
            if _TORCH_TEMPLATE.fullmatch(template) or (template == "vector" and holds_sizes):
                return True
    return False


def wide_longs(code: Code, rule: Rule) -> Iterator[Occurrence]:
    """Find each `long` that may hold a tensor's values. A variable or cast that is never read from memory stays."""
    tokens, word = code.tokens, code.tokens.word
    wide = {word(at + 1) for at in tokens.places.get("&", ())} | _fed_from_memory(tokens)
    for first, last in _longs(code):
        opener = first - 1 - (word(first - 1) == "const")
        at = last + 1 + (word(last + 1) == "const")
        if (
            word(opener) == "("
            and word(at) == ")"
            and (word(opener - 1) == "return" or not word(opener - 1).isidentifier())
        ):
            stays = word(at + 1) not in ("*", "(") and word(at + 1) not in wide and word(at + 2) != "["
        else:
            stays = word(at).isidentifier() and word(at + 1) in ("=", ";") and word(at) not in wide
            # A parameter with a default is declared again without it.
            stays = (
                stays
                and not _alias(tokens, first, last)
                and (word(opener) not in ("(", ",") or word(opener - 1) == "for")
            )
        # Code that only Windows compiles means Windows' own long.
        if not stays and "linux" in code.branches.at(first).alive:
            yield code.occurrence(rule, first, last, replace_tokens(tokens, range(first, last + 1), "int64_t"), "long")


def _fed_from_memory(tokens: Tokens) -> set[str]:
    """Return the names that are assigned an element, what a pointer points at, or another such name."""
    fed, target = set[str](), ""
    for index, word in enumerate(tokens.words):
        before = tokens.word(index - 1)
        if word == "=" and not target:
            target = before if before.isidentifier() else tokens.word(index - 2)
        elif word in (";", "{", END):
            target = ""
        elif target and (word in ("[", "item") or word in fed or (word == "*" and before in ("=", "(", "+", "-"))):
            fed.add(target)
    return fed


def long_literals(code: Code, rule: Rule) -> Iterator[Occurrence]:
    """Find templates that deduce one type from an int64_t and a literal such as 512L, which differ on Windows."""
    tokens = code.tokens
    for index in (index for name in _DEDUCING for index in code.uses(name) if tokens.word(index + 1) == "("):
        closer = tokens.closer.get(index + 1, index)
        literal = (tokens.word(index + 3) == "," and LONG_LITERAL.fullmatch(tokens.word(index + 2))) or (
            tokens.word(closer - 2) == "," and LONG_LITERAL.fullmatch(tokens.word(closer - 1))
        )
        owner = tokens.word(index - 2) if tokens.word(index - 1) == "::" else ""
        if literal and owner == _DEDUCING[tokens.words[index]] and "linux" in code.branches.at(index).alive:
            yield code.occurrence(rule, index, index, [(tokens.end(index), tokens.end(index), "<int64_t>")])


def _longs(code: Code) -> Iterator[tuple[int, int]]:
    """Return the first and last token of each `long` and `long int`."""
    word = code.tokens.word
    for first in code.uses("long"):
        last = first + (word(first + 1) == "int")
        before = word(first - 1 - (word(first - 1) in _QUALIFIERS))
        after = word(last + 1 + (word(last + 1) in _QUALIFIERS))
        if before not in _OTHER_LONG and after not in _OTHER_LONG:
            yield first, last


def _alias(tokens: Tokens, first: int, last: int) -> str:
    if tokens.word(first - 1) == "typedef":
        return tokens.word(last + 1)
    if tokens.word(first - 2) == "define" and tokens.word(last + 1) == END:
        return tokens.word(first - 1)
    return tokens.word(first - 2) if tokens.word(first - 3) == "using" else ""


def own_atomic_add(code: Code, rule: Rule) -> Iterator[Occurrence]:
    """Find a global atomicAdd for double with no guard. CUDA has its own from compute capability 6.0."""
    tokens, outermost = code.tokens, set(code.tokens.outermost("{"))
    for name in code.uses("atomicAdd"):
        body = tokens.closer.get(name + 1, name) + 1
        is_definition = tokens.follows(name - 1, "double", "atomicAdd", "(", "double", "*") and tokens.word(body) == "{"
        if not is_definition or not code.branches.at(name).sure or tokens.directive_at(name):
            continue
        first, last = _head_of(tokens, name), tokens.closer.get(body, body)
        if first in outermost and last > body:
            start, end = tokens.lines[first], tokens.end(last)
            guard = "#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600\n"
            closing = "\n#endif" + ("" if tokens.text[end : end + 1] == "\n" else "\n")
            # Only the usual loop is known to compute what CUDA's own does.
            usual = "atomicCAS" in tokens.words[body:last]
            yield code.occurrence(rule, name, name, [(start, start, guard), (end, end, closing)] if usual else ())


def own_vector_maker(code: Code, rule: Rule, name: str) -> Iterator[Occurrence]:
    """Find a global copy of CUDA's make_float3 or the like. As a template, it gives way wherever CUDA's is seen."""
    tokens, outermost = code.tokens, set(code.tokens.outermost("{"))
    for index in code.uses(name):
        closer = tokens.closer.get(index + 1, index)
        parameters, body = tokens.words[index + 2 : closer], closer + 1
        is_copy = parameters.count("&") == int(name[-1]) == parameters.count(",") + 1 and tokens.word(body) == "{"
        first = _head_of(tokens, index)
        if is_copy and first in outermost and tokens.word(first - 1) != ">" and not tokens.directive_at(index):
            words = tokens.words[body : tokens.closer.get(body, body)]
            given = [tokens.word(at + 1) for at in range(index, closer) if tokens.words[at] == "&"]
            read = [word for before, word in pairwise(words) if word in given and before != "."]
            only_copies = read == given and all(word.isidentifier() or word in "{}.,;=" for word in words)
            splices = [(tokens.starts[first], tokens.starts[first], "template <typename = void> ")]
            yield code.occurrence(rule, index, index, splices if only_copies else ())


def _head_of(tokens: Tokens, name: int) -> int:
    """Return the first token of the declaration of a function."""
    first = name
    while tokens.word(first - 1).isidentifier() and name - first < _LONGEST_HEAD:
        first -= 1
    return first


def removed_name(code: Code, rule: Rule, name: str) -> Iterator[Occurrence]:
    """Find the uses of a name that are surely the library's: in its namespace, or with its prefix."""
    word = code.tokens.word
    for index in code.uses(name):
        first = index
        while word(first - 1) == "::" and code.is_member(first):
            first -= 2
        in_namespace = first < index and word(first) in _NAMESPACES[str(rule.subject)]
        if in_namespace or (_PREFIXED.match(name) and not code.is_member(index)):
            yield code.occurrence(rule, first, index, found="".join(code.tokens.words[first : index + 1]))
