"""A tensor's type() given to a dispatch macro, where torch now takes only a ScalarType."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial

from provisioner.scan.code import Code
from provisioner.scan.common import Occurrence
from provisioner.scan.table import Rule
from provisioner.scan.tokens import END, Tokens

TYPE_CALL = re.compile(r"\btype\b")
OWN_TYPE_METHOD = re.compile(r"\bScalarType[ \t&]{1,40}type[ \t]{0,40}\(")
"""A project that has one may well mean it, and not the tensor's."""

_LONGEST_ARGUMENTS = 200


def is_dispatch(word: str) -> bool:
    return word.startswith(("AT_DISPATCH_", "THO_DISPATCH_")) and not word.startswith("AT_DISPATCH_CASE")


def wrappers(code: Code) -> Iterator[tuple[str, int]]:
    """The file's macros that only hand one parameter on to torch's dispatch, each with that parameter's position."""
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
    """`own` holds the project's wrappers."""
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
    """The last token of each argument that may be the type: those before the name and the lambda."""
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
