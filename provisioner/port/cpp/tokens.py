"""A C++ or CUDA file as tokens, macro bodies included. Pygments' lexer reads the comments and literals."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

from pygments.lexer import include
from pygments.lexers.c_cpp import CppLexer
from pygments.token import Comment, Name, Punctuation, String, Text, Whitespace

END = "\n"
"""The word that ends a directive."""

_CLOSERS = {")": "(", "]": "[", "}": "{"}
_COMMENTS = (Comment.Single, Comment.Multiline)


class _Lexer(CppLexer):
    """Pygments' own root state takes a directive for one comment, and backtracks to guess at function heads."""

    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"(?:[^\S\n]|\\[ \t]{0,40}\n)+", Text),
            (r"""(?!(?:[LuU]|u8)?R?["'])[A-Za-z_$][\w$]*""", Name),
            (r"""#[ \t]{0,40}include[ \t]{0,40}[<"][^>"\n]{0,300}[>"]""", Comment.PreprocFile),
            (r"::|->|&&|\|\||##|[=!]=|[-+*%&|^~!=<>?:;,.#(){}\[\]]", Punctuation),
            (r"\n", Whitespace),
            *(rule for rule in CppLexer.get_tokendefs()["whitespace"] if rule[1] in _COMMENTS),  # type: ignore[no-untyped-call]
            (r'(?:[LuU]|u8)?R"([^\\()\s]{0,16})\((?![\s\S]*?\)\1")[\s\S]*', String),
            include("statements"),
        ]
    }


@dataclass(frozen=True)
class Directive:
    kind: str
    """The word after the "#"; "computed" for an #include that does not spell its header out."""
    first: int
    last: int
    """The indexes of its "#" and of its END."""


@dataclass
class Argument:
    """The tokens from `first` to `last` between parentheses, which commas divide as they do for the preprocessor."""

    opener: int
    position: int
    first: int
    last: int
    around: "Argument | None"


class Tokens:
    """`words` and `starts` are parallel. An #include with its header is one word, and a literal is a quote."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.words: list[str] = []
        self.starts: list[int] = []
        self.directives: list[Directive] = []
        self.lines: dict[int, int] = {}
        """For the first token of each logical line, the offset at which that line starts."""
        self._string_ends: dict[int, int] = {}
        self._read(text if text.endswith("\n") else text + "\n")

    def _read(self, text: str) -> None:
        words, starts = self.words, self.starts
        line_start: int | None = 0
        directive: int | None = None
        in_string = False
        for offset, kind, word in _lexer().get_tokens_unprocessed(text):
            if kind is Name or kind is Punctuation:
                in_string = False
            elif kind is Text or kind in Whitespace or kind in _COMMENTS:
                in_string = False
                if kind is not Text and kind is not Comment.Multiline and word.endswith("\n"):
                    line_start = offset + len(word)
                    if directive is not None:
                        self._end_directive(directive, line_start - 1)
                        directive = None
                continue
            elif kind in String and in_string:
                # The lexer gives a literal in pieces.
                self._string_ends[len(words) - 1] = offset + len(word)
                continue
            elif in_string := kind in String:
                self._string_ends[len(words)] = offset + len(word)
                word = '"'
            if line_start is not None:
                self.lines[len(words)] = line_start
                directive = len(words) if word[0] == "#" else None
                line_start = None
            words.append(word)
            starts.append(offset)
        if directive is not None:
            self._end_directive(directive, len(text) - 1)

    def _end_directive(self, first: int, offset: int) -> None:
        self.words.append(END)
        self.starts.append(offset)
        kind = "include" if self.words[first][-1] in '>"' else self.words[first + 1].replace("include", "computed")
        self.directives.append(Directive(kind, first, len(self.words) - 1))

    def word(self, index: int) -> str:
        """Return a token's text, or "" past either end."""
        return self.words[index] if 0 <= index < len(self.words) else ""

    def end(self, index: int) -> int:
        return self._string_ends.get(index) or self.starts[index] + len(self.words[index])

    def follows(self, index: int, *words: str) -> bool:
        """Tell whether the tokens from `index` on are these."""
        return index >= 0 and tuple(self.words[index : index + len(words)]) == words

    def directive_at(self, index: int) -> Directive | None:
        at = bisect_right(self.directives, index, key=lambda directive: directive.first)
        return directive if at and index <= (directive := self.directives[at - 1]).last else None

    def parameters(self, directive: Directive) -> list[str]:
        """List the names that a #define takes. It has none unless a parenthesis touches the macro's name."""
        opener = directive.first + 3
        if directive.kind != "define" or self.word(opener) != "(" or self.starts[opener] != self.end(opener - 1):
            return []
        if (closer := self.closer.get(opener, opener)) > directive.last:
            return []
        listed = "".join(self.words[opener + 1 : closer]).split(",") if closer > opener else []
        return [name.rstrip(".") or "__VA_ARGS__" for name in listed]

    @cached_property
    def arguments(self) -> list[Argument | None]:
        """For each token, the innermost argument that holds it. A directive stands outside the code around it."""
        found: list[Argument | None] = []
        firsts = {directive.first for directive in self.directives}
        here: Argument | None = None
        outside: Argument | None = None
        for index, word in enumerate(self.words):
            if index in firsts:
                outside, here = here, None
            if here and word in (",", ")"):
                here.last = index - 1
                following = Argument(here.opener, here.position + 1, index + 1, len(self.words), here.around)
                here = following if word == "," else here.around
            found.append(here)
            if word == "(":
                here = Argument(index, 0, index + 1, len(self.words), here)
            elif word == END:
                here = outside
        return found

    @cached_property
    def includes(self) -> list[tuple[int, str]]:
        """The index and the header of each #include."""
        firsts = (directive.first for directive in self.directives if directive.kind == "include")
        return [(first, re.split('[<"]', self.words[first])[1].rstrip(">")) for first in firsts]

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """The indexes of each word."""
        places: dict[str, list[int]] = {}
        for index, word in enumerate(self.words):
            places.setdefault(word, []).append(index)
        return places

    @cached_property
    def closer(self) -> dict[int, int]:
        """For each opening bracket, the one that closes it."""
        closer: dict[int, int] = {}
        opened: dict[str, list[int]] = {opener: [] for opener in _CLOSERS.values()}
        for index, word in enumerate(self.words):
            if word in opened:
                opened[word].append(index)
            elif word in _CLOSERS and (waiting := opened[_CLOSERS[word]]):
                closer[waiting.pop()] = index
        return closer

    def outermost(self, *openers: str) -> list[int]:
        """Return the first tokens of the lines that start outside all such brackets."""
        found, inside_until = [], -1
        for index, word in enumerate(self.words):
            if index > inside_until:
                if index in self.lines:
                    found.append(index)
                if word in openers:
                    inside_until = self.closer.get(index, index)
        return found


@cache
def _lexer() -> Any:
    return _Lexer()  # type: ignore[no-untyped-call]
