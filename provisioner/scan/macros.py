"""What the preprocessor makes of a token: code, part of a string, or part of another name."""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import Flag, auto
from functools import cached_property

from provisioner.scan.common import SourceFile
from provisioner.scan.tokens import Argument, Directive, Tokens

WORD = re.compile(r"[A-Za-z_]\w*")
_DEFINE = re.compile(r"#[ \t]{0,40}define[\s\\]+(\w+)")
# By its name a macro, and not one of torch's, which spell only a message.
_OTHERS_MACRO = re.compile(r"(?!AT_|TORCH_|C10_CUDA|TH)_*[A-Z][A-Z0-9_]*")
_LONGEST_TYPE = 12
_DEEPEST = 60


class Use(Flag):
    CODE = auto()
    STRING = auto()
    PASTED = auto()
    EXPANDED = auto()
    """It is expanded before it becomes a string or is pasted."""
    IN_CALL = auto()
    """The string is a whole call, as in a failed check's message, and so not the name of anything."""


_SPELLED, _UNKNOWN = Use.STRING | Use.PASTED, ~Use.IN_CALL


class Macros:
    """The macros of one extension. All definitions of a name count, and a file is lexed only when it is needed."""

    def __init__(self, files: Mapping[str, SourceFile], tokens_of: Callable[[str], Tokens]) -> None:
        self._files, self._tokens_of = files, tokens_of
        self._known: dict[tuple[str, int | None], Use] = {}
        self._depth = 0

    def use_of(self, tokens: Tokens, index: int) -> Use:
        """Follow a token through the macros that it is given to, and the one whose body holds it."""
        directive = tokens.directive_at(index)
        in_body = directive and directive.kind == "define" and self._ask(tokens.words[directive.first + 2], None)
        return self._in_calls(tokens, index) | (in_body or Use(0))

    def _in_calls(self, tokens: Tokens, index: int) -> Use:
        use, argument = Use.CODE, tokens.arguments[index]
        for _ in range(_DEEPEST):
            if argument is None:
                return use
            given = self._of_argument(tokens, argument)
            if Use.PASTED in given and argument.first != argument.last:
                given = Use.CODE | (given if index in (argument.first, argument.last) else given & ~Use.PASTED)
            if given & _SPELLED:
                if "(" in tokens.words[argument.first : min(argument.last, argument.first + _DEEPEST)]:
                    given |= Use.IN_CALL
                use = (use | given) & ~Use.CODE | (use & given & Use.CODE)
            argument = argument.around
        return _UNKNOWN

    def _of_argument(self, tokens: Tokens, argument: Argument) -> Use:
        name, directive = tokens.word(argument.opener - 1), tokens.directive_at(argument.opener)
        is_parameter = directive is not None and name in tokens.parameters(directive)
        if name in self._defining and not is_parameter:
            return self._ask(name, argument.position)
        short = argument.last - argument.first < _LONGEST_TYPE
        # A macro whose body is out of sight may do anything with a name or a type.
        if short and (is_parameter or _OTHERS_MACRO.fullmatch(name)):
            if argument.first == argument.last:
                return _UNKNOWN
            if "(" not in tokens.words[argument.first : argument.last]:
                return Use.CODE | Use.STRING
        return Use.CODE

    def _ask(self, name: str, position: int | None) -> Use:
        """Return the use of a macro's argument at `position`, or for None how its body is spelled."""
        if self._depth > _DEEPEST:
            return _UNKNOWN
        if (name, position) not in self._known:
            # A macro is not expanded within itself.
            self._known[name, position] = Use(0) if position is None else Use.CODE
            self._depth += 1
            total = Use(0)
            for use in self._of_body(name) if position is None else self._of_parameter(name, position):
                total |= use
            self._depth -= 1
            self._known[name, position] = total
        return self._known[name, position]

    def _of_body(self, name: str) -> Iterator[Use]:
        for tokens in map(self._tokens_of, self._mentioning.get(name, ())):
            uses = (self.use_of(tokens, index) for index in tokens.places.get(name, ()))
            yield from (use & ~Use.CODE for use in uses if Use.EXPANDED in use and use & _SPELLED)

    def _of_parameter(self, name: str, position: int) -> Iterator[Use]:
        for tokens, directive in self._definitions(name):
            parameters = tokens.parameters(directive)
            if not parameters:
                alias = tokens.words[directive.last - 1]
                yield Use.CODE | (self._ask(alias, position) if alias in self._defining else Use.CODE)
                continue
            parameter = parameters[min(position, len(parameters) - 1)]
            for index in range(tokens.words.index(")", directive.first), directive.last):
                if tokens.words[index] == parameter:
                    yield self._at_parameter(tokens, index)

    def _at_parameter(self, tokens: Tokens, index: int) -> Use:
        before, after = tokens.word(index - 1), tokens.word(index + 1)
        if before == "#":
            return Use.STRING
        if after == "##" or (before == "##" and tokens.word(index - 2) != ","):
            return Use.PASTED
        # `unsigned T` needs the keyword `long` itself.
        if before in ("unsigned", "signed") or after in ("int", "long", "double"):
            return Use.CODE | Use.PASTED
        use = self._in_calls(tokens, index)
        return use | Use.EXPANDED if use & _SPELLED else use

    def _definitions(self, name: str) -> Iterator[tuple[Tokens, Directive]]:
        for tokens in map(self._tokens_of, self._defining[name]):
            for index in tokens.places.get(name, ()):
                directive = tokens.directive_at(index)
                if directive and directive.kind == "define" and index == directive.first + 2:
                    yield tokens, directive

    @cached_property
    def _defining(self) -> dict[str, list[str]]:
        return self._files_by(lambda text: set(_DEFINE.findall(text)))

    @cached_property
    def _mentioning(self) -> dict[str, list[str]]:
        return self._files_by(lambda text: set(WORD.findall(text)) & self._defining.keys())

    def _files_by(self, names_in: Callable[[str], set[str]]) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path, source in self._files.items():
            for name in names_in(source.text):
                paths.setdefault(name, []).append(path)
        return paths
