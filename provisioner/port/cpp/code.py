"""One C++ or CUDA file as a stack compiles it: where a name is used, and what macros make of it."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Flag, auto
from functools import cache, cached_property

from provisioner.port.cpp.preprocessor import Branch, Branches
from provisioner.port.cpp.tokens import END, Argument, Directive, Tokens
from provisioner.port.edits import EditableFile, Occurrence, Splice
from provisioner.port.table import Rule
from provisioner.rules.tables import data_folder
from provisioner.scan.source import SourceFile

WORD = re.compile(r"[A-Za-z_]\w*")
_DEFINE = re.compile(r"#[ \t]{0,40}define[\s\\]+(\w+)")
# By its name a macro, and not one of torch's, which spell only a message.
_OTHERS_MACRO = re.compile(r"(?!AT_|TORCH_|C10_CUDA|TH)(?:_*|Py_)[A-Z][A-Z0-9_]*|(?i:\w*(?:stringi[fz]|paste)\w*)")
_LONGEST_TYPE = 12
_DEEPEST_EXPANSION = 60
# After one of these, a name is used. After any other word, it is being declared.
_BEFORE_A_USE = frozenset(
    {"return", "else", "do", "case", "new", "throw", "and", "or", "not", "sizeof", "operator", "const", "volatile"}
    | {"static", "extern", "inline", "constexpr", "typedef", "typename", "public", "private", "protected"}
)
_AFTER_A_DECLARATION = frozenset("(;=,){[:")
_DEEPEST_BRANCH = 40


class Use(Flag):
    """What macros make of a token: code, a string (#), or part of a longer name (##)."""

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
        in_body = (
            directive and directive.kind == "define" and self._use_in_macro(tokens.words[directive.first + 2], None)
        )
        return self._in_calls(tokens, index) | (in_body or Use(0))

    def _in_calls(self, tokens: Tokens, index: int) -> Use:
        use, argument = Use.CODE, tokens.arguments[index]
        for _ in range(_DEEPEST_EXPANSION):
            if argument is None:
                return use
            given = self._of_argument(tokens, argument)
            if Use.PASTED in given and argument.first != argument.last:
                given = Use.CODE | (given if index in (argument.first, argument.last) else given & ~Use.PASTED)
            if given & _SPELLED:
                if "(" in tokens.words[argument.first : min(argument.last, argument.first + _DEEPEST_EXPANSION)]:
                    given |= Use.IN_CALL
                use = (use | given) & ~Use.CODE | (use & given & Use.CODE)
            argument = argument.around
        return _UNKNOWN

    def _of_argument(self, tokens: Tokens, argument: Argument) -> Use:
        name, directive = tokens.word(argument.opener - 1), tokens.directive_at(argument.opener)
        is_parameter = directive is not None and name in tokens.parameters(directive)
        if name in self._defining and not is_parameter:
            return self._use_in_macro(name, argument.position)
        short = argument.last - argument.first < _LONGEST_TYPE
        # A macro whose body is out of sight may do anything with a name or a type.
        if short and (is_parameter or _OTHERS_MACRO.fullmatch(name)):
            if argument.first == argument.last:
                return _UNKNOWN
            if "(" not in tokens.words[argument.first : argument.last]:
                return Use.CODE | Use.STRING
        return Use.CODE

    def _use_in_macro(self, name: str, position: int | None) -> Use:
        """Return the use of a macro's argument at `position`, or for None how its body is spelled."""
        if self._depth > _DEEPEST_EXPANSION:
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
                yield Use.CODE | (self._use_in_macro(alias, position) if alias in self._defining else Use.CODE)
                continue
            parameter = parameters[min(position, len(parameters) - 1)]
            for index in range(tokens.words.index(")", directive.first), directive.last):
                if tokens.words[index] == parameter:
                    yield self._at_parameter(tokens, index)

    def _at_parameter(self, tokens: Tokens, index: int) -> Use:
        before, after = tokens.word(index - 1), tokens.word(index + 1)
        if before == "#" or tokens.word(index - 2) + before == "%:":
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


class Code:
    def __init__(self, source: EditableFile, tokens: Tokens, branches: Branches, macros: Macros) -> None:
        self.source, self.tokens, self.branches, self._macros = source, tokens, branches, macros
        self._added: dict[tuple[str, int], list[Splice]] = {}

    def uses(self, word: str, *, in_conditions: bool = False) -> Iterator[int]:
        """Find where a word is code, also in a macro's body or argument, in a branch that may be compiled."""
        tokens = self.tokens
        for index in tokens.places.get(word, ()):
            if directive := tokens.directive_at(index):
                in_body = directive.kind == "define" and index > directive.first + 2
                tested = tokens.word(index - 1 - (tokens.word(index - 1) == "(")) == "defined"
                in_condition = in_conditions and directive.kind in ("if", "elif") and not tested
                if not (in_body or in_condition) or word in tokens.parameters(directive):
                    continue
            pasted = "##" in (tokens.word(index - 1), tokens.word(index + 1))
            if not pasted and self.branches.at(index).possible and Use.CODE in self._macros.use_of(tokens, index):
                yield index

    def is_member(self, index: int) -> bool:
        """Tell whether a name belongs to an object, a class or a namespace."""
        before, owner = self.tokens.word(index - 1), self.tokens.word(index - 2)
        named = (owner.isidentifier() and owner not in _BEFORE_A_USE) or owner == ">"
        return before in (".", "->") or (before == "::" and named)

    def defines(self, name: str) -> bool:
        """Tell whether the file defines or declares a name, in any branch that is not surely left out."""
        return any(self.branches.at(at).alive and self._declares(at) for at in self.tokens.places.get(name, ()))

    def _declares(self, index: int) -> bool:
        word = self.tokens.word
        before, after = word(index - 1), word(index + 1)
        directive = self.tokens.directive_at(index)
        if directive and (directive.kind != "define" or index <= directive.first + 3):
            return directive.kind == "define" and index == directive.first + 2
        if before.isidentifier():
            return before not in _BEFORE_A_USE and not before.startswith("__") and after in _AFTER_A_DECLARATION
        if before == "}":
            return after == ";"
        body = word(self.tokens.closer.get(index + 1, -2) + 1)
        return before in ("*", "&", ">") and after == "(" and body == "{"

    def occurrence(
        self, rule: Rule, first: int, last: int, splices: Iterable[Splice] = (), found: str = "", alias: str = ""
    ) -> Occurrence:
        """Describe the tokens from `first` to `last`. An edit brings the rule's headers and helper with it.

        Where a macro needs their spelling, `alias`, a line that defines them, is added in place of the edit.
        """
        branch, use = self.branches.at(first), self._macros.use_of(self.tokens, first)
        start, end = self.tokens.starts[first], self.tokens.end(last)
        # What replaces torch's old C interface is C++.
        splices = [] if rule.subject == "torch" and self.source.path.endswith(".c") else list(splices)
        needed = self.additions(first, rule.include, rule.helper) if splices else []
        quoted = bool(use & (Use.STRING | Use.PASTED)) and any(stop > start for _, stop, _ in splices)
        # An alias that is a macro would itself be expanded into the string.
        if quoted and alias and not (Use.EXPANDED in use and alias.startswith("#")):
            splices, quoted = [self.addition(f"{alias}\n", first)], False
        elif quoted and (Use.PASTED in use or Use.IN_CALL not in use):
            splices = []
        splices = [*needed, *splices] if splices else []
        place = self.source.occurrence(
            rule, start, end, branch.sure, possible=branch.possible, found=found, splices=splices
        )
        directive = self.tokens.directive_at(first)
        return replace(place, in_macro=directive is not None and directive.kind == "define", quoted=quoted)

    def additions(self, index: int, headers: Iterable[str], helper: str = "") -> list[Splice]:
        """Return the edits that add headers and a helper before a token, unless they are already there."""
        texts = [f"#include <{header}>\n" for header in headers if not self._reaches(header, index)]
        texts += [_helper(helper)] if helper else []
        return [self.addition(text, index) for text in texts]

    def addition(self, text: str, index: int) -> Splice:
        """Return an edit that adds lines among the includes before a token. Tokens that can share it get the same."""
        for branch in _enclosing_branches(self.branches.at(index)):
            for earlier in self._added.get((text, branch.key), ()):
                if earlier[0] <= self.tokens.starts[index]:
                    return earlier
        offset, key = self._place_before(index)
        self._added.setdefault((text, key), []).append((offset, offset, text))
        return offset, offset, text

    def _reaches(self, header: str, index: int) -> bool:
        firsts = self._first_includes
        return any(
            firsts.get((header, around.key), index) < index for around in _enclosing_branches(self.branches.at(index))
        )

    @cached_property
    def _first_includes(self) -> dict[tuple[str, int], int]:
        """THC.h counts as the header that replaces it."""
        ported = {"THC/THC.h": "ATen/cuda/CUDAContext.h"}
        return {(ported.get(name, name), self.branches.at(at).key): at for at, name in reversed(self.tokens.includes)}

    def _place_before(self, index: int) -> tuple[int, int]:
        """Find the place after the last #include that is compiled with the token, or else before the first code."""
        best = (self.tokens.lines.get(0, 0), 0)
        for branch in _enclosing_branches(self.branches.at(index)):
            places = self._places.get(branch.key, [])
            if at := bisect_right(places, self.tokens.starts[index]):
                best = max(best, (places[at - 1], branch.key))
        return best

    @cached_property
    def _places(self) -> dict[int, list[int]]:
        """By branch, the starts of the lines after an #include, `#pragma once` or an include guard."""
        tokens, places = self.tokens, dict[int, list[int]]()
        for index in tokens.outermost("(", "{"):
            if directive := self.tokens.directive_at(index):
                guard = index == 4 and tokens.follows(0, "#", "ifndef", tokens.word(6), END, "#", "define")
                if directive.kind == "include" or guard or tokens.follows(index, "#", "pragma", "once"):
                    places.setdefault(self.branches.at(index).key, []).append(tokens.starts[directive.last] + 1)
        return places


def _enclosing_branches(branch: Branch | None) -> Iterator[Branch]:
    for _ in range(_DEEPEST_BRANCH):
        if branch is None:
            return
        yield branch
        branch = branch.around


@cache
def _helper(name: str) -> str:
    return (data_folder("port") / name).read_text(encoding="utf-8")
