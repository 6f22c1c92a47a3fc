"""One C++ or CUDA file as a stack compiles it: where a name is used, where it is defined, and where lines can go."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property

from provisioner.scan.common import Occurrence, SourceFile, Splice
from provisioner.scan.macros import Macros, Use
from provisioner.scan.preprocessor import Branch, Branches
from provisioner.scan.table import DATA, Rule
from provisioner.scan.tokens import END, Tokens

# After one of these, a name is used. After any other word, it is being declared.
_BEFORE_A_USE = frozenset(
    {"return", "else", "do", "case", "new", "throw", "and", "or", "not", "sizeof", "operator", "const", "volatile"}
    | {"static", "extern", "inline", "constexpr", "typedef", "typename", "public", "private", "protected"}
)
_AFTER_A_DECLARATION = frozenset("(;=,){[:")
_DEEPEST = 40


class Code:
    def __init__(self, source: SourceFile, tokens: Tokens, branches: Branches, macros: Macros) -> None:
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
        """Whether a name belongs to an object, a class or a namespace."""
        before, owner = self.tokens.word(index - 1), self.tokens.word(index - 2)
        named = (owner.isidentifier() and owner not in _BEFORE_A_USE) or owner == ">"
        return before in (".", "->") or (before == "::" and named)

    def defines(self, name: str) -> bool:
        """Whether the file defines or declares a name, in any branch that is not surely left out."""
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
        """The lines that put headers and a helper in reach of a token, unless they already are."""
        texts = [f"#include <{header}>\n" for header in headers if not self._reaches(header, index)]
        texts += [_helper(helper)] if helper else []
        return [self.addition(text, index) for text in texts]

    def addition(self, text: str, index: int) -> Splice:
        """Lines among the includes before a token. Tokens that can share them get the same splice."""
        for branch in _outwards(self.branches.at(index)):
            for earlier in self._added.get((text, branch.key), ()):
                if earlier[0] <= self.tokens.starts[index]:
                    return earlier
        offset, key = self._place_before(index)
        self._added.setdefault((text, key), []).append((offset, offset, text))
        return offset, offset, text

    def _reaches(self, header: str, index: int) -> bool:
        firsts = self._first_includes
        return any(firsts.get((header, around.key), index) < index for around in _outwards(self.branches.at(index)))

    @cached_property
    def _first_includes(self) -> dict[tuple[str, int], int]:
        """THC.h counts as the header that replaces it."""
        ported = {"THC/THC.h": "ATen/cuda/CUDAContext.h"}
        return {(ported.get(name, name), self.branches.at(at).key): at for at, name in reversed(self.tokens.includes)}

    def _place_before(self, index: int) -> tuple[int, int]:
        """After the last #include that is compiled whenever the token is, or else before the file's first code."""
        best = (self.tokens.lines.get(0, 0), 0)
        for branch in _outwards(self.branches.at(index)):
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


def _outwards(branch: Branch | None) -> Iterator[Branch]:
    for _ in range(_DEEPEST):
        if branch is None:
            return
        yield branch
        branch = branch.around


@cache
def _helper(name: str) -> str:
    return (DATA / name).read_text(encoding="utf-8")
