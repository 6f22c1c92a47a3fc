"""Match the table's token patterns, and edit only the tokens that they spell out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from provisioner.port.cpp.code import Code
from provisioner.port.cpp.tokens import END, Tokens
from provisioner.port.edits import Occurrence, Splice
from provisioner.port.table import Rule, rules

_PLACEHOLDER = re.compile(r"(\$[a-z]+)")
_BLANKS = re.compile(r"[ \t]*")
_LONGEST_PLACEHOLDER = 300
_STATE_GETTERS = ("lazyInitCUDA", "getTHCState")


@dataclass(frozen=True)
class Pattern:
    rule: Rule
    words: Sequence[str]
    replacement: str | None

    @property
    def name(self) -> str:
        """Its longest name. A file without it is not lexed for this pattern."""
        return max((word for word in self.words if word.isidentifier()), key=len)

    @property
    def alias(self) -> str:
        """For the renaming of one word, the line that gives the old word the new meaning."""
        return self.rule.alias.format(old=self.words[0], new=self.replacement) if len(self.words) == 1 else ""


@cache
def patterns() -> list[Pattern]:
    return [
        Pattern(rule, Tokens(text).words, rule.edits.get(text))
        for rule in rules("tokens", "operator")
        for text in (*rule.edits, *rule.find)
    ]


def match_patterns(code: Code, wanted: Sequence[Pattern]) -> Iterator[Occurrence]:
    """Find the patterns in a file. Where two spell out the same token, the first in the table takes it."""
    tokens, taken = code.tokens, set[int]()
    for pattern in wanted:
        rule = pattern.rule
        for first in code.uses(pattern.words[0], in_conditions=rule.kind == "operator"):
            if first in taken or (pattern.words[0].isidentifier() and code.is_member(first)):
                continue
            if splices := _splices_for_alias(tokens, first, pattern):
                taken.add(first)
                yield code.occurrence(rule, first, first, splices, _leading_name(pattern))
                continue
            parts = _match(tokens, first, pattern.words)
            if not parts or tokens.word(parts[-1].stop) in rule.but:
                continue
            pairs = zip(pattern.words, parts, strict=True)
            spelled = [index for word, part in pairs if word[0] != "$" or word == "$state" for index in part]
            if taken.isdisjoint(spelled):
                taken.update(spelled)
                splices = list(_splices(tokens, pattern, parts))
                yield code.occurrence(rule, first, parts[-1].stop - 1, splices, _leading_name(pattern), pattern.alias)


def _splices_for_alias(tokens: Tokens, index: int, pattern: Pattern) -> list[Splice]:
    """Where a macro only renames a function whose arguments change, give the macro those arguments."""
    arguments = [word for word in pattern.words[2:] if word not in (",", ")")]
    is_call = list(pattern.words[1:2]) == ["("] and set(arguments) <= {"$code", "$number", "$state"}
    is_alias = tokens.follows(index - 3, "#", "define") and tokens.word(index + 1) == END
    if not (is_call and is_alias and pattern.replacement):
        return []
    parameters, body = [f"argument{at}" for at in range(len(arguments))], pattern.replacement
    for placeholder, parameter in zip(arguments, parameters, strict=True):
        body = body.replace(placeholder, parameter, 1)
    if pattern.words[-1] != ")":
        parameters, body = [*parameters, "..."], f"{body}__VA_ARGS__)"
    return [(tokens.end(index - 1), tokens.end(index), f"({', '.join(parameters)}) {body}")]


def _leading_name(pattern: Pattern) -> str:
    qualified = re.match(r"\w+(?: :: \w+)*", " ".join(pattern.words))
    return qualified[0].replace(" ", "") if qualified and pattern.name in qualified[0] else pattern.name


def _match(tokens: Tokens, index: int, words: Sequence[str]) -> list[range] | None:
    """Return the tokens that each word of the pattern stands for."""
    parts = []
    for at, word in enumerate(words):
        if word[0] == "$":
            stop = _placeholder_end(tokens, index, word, words[at + 1] if at + 1 < len(words) else "")
        else:
            stop = index + (tokens.word(index) == word)
        if stop == index:
            return None
        parts.append(range(index, stop))
        index = stop
    return parts


def _placeholder_end(tokens: Tokens, index: int, placeholder: str, following: str) -> int:
    word = tokens.word(index)
    if placeholder == "$state":
        for getter in _STATE_GETTERS:
            if tokens.follows(index, "at", "::", "globalContext", "(", ")", ".", getter, "(", ")"):
                return index + 9
    if placeholder in ("$name", "$state"):
        return index + word.isidentifier()
    if placeholder == "$number":
        return index + word.isdigit()
    if placeholder == "$text":
        stop = index
        while tokens.word(stop) == '"' and "%" not in tokens.text[tokens.starts[stop] : tokens.end(stop)]:
            stop += 1
        return stop
    at, angles = index, 0
    for _ in range(_LONGEST_PLACEHOLDER):
        word = tokens.word(at)
        if word == following and not angles:
            return at
        if word in ("", END, ";", ")", "]", "}") or (word == "," and placeholder == "$code"):
            break
        angles += {"<": 1, ">": -1}.get(word, 0) if placeholder == "$types" else 0
        at = tokens.closer.get(at, at) + 1
    return index


def _splices(tokens: Tokens, pattern: Pattern, parts: Sequence[range]) -> Iterator[Splice]:
    """Yield the edits for a match.

    Code that a placeholder keeps stays in place, so that edits within it still apply.
    """
    start = parts[0].start
    is_global = tokens.word(start - 1) == "::"
    # A using-declaration brings in the old name, which the code after it goes on to use.
    declared = tokens.word(start - 1 - is_global) == "using" and tokens.word(parts[-1].stop) == ";"
    if pattern.replacement is None or declared:
        return
    texts = _PLACEHOLDER.split(pattern.replacement)
    start -= is_global and texts[0].startswith(("::", "unsigned"))
    if not pattern.replacement and tokens.word(parts[0].start - 1) not in ("", ";", "{", "}", END):
        texts = [";"]  # It is the body of an `if`, or follows a label.
    kept = texts[1::2]
    for word, part in zip(pattern.words, parts, strict=True):
        if kept and word == kept[0]:
            yield from replace_tokens(tokens, range(start, part.start), texts[0])
            kept, texts, start = kept[1:], texts[2:], part.stop
    yield from replace_tokens(tokens, range(start, parts[-1].stop), texts[0])


def replace_tokens(tokens: Tokens, indexes: range, new: str) -> Iterator[Splice]:
    """Yield the edits that replace some tokens, and keep the comments and line breaks between them."""
    text = tokens.text
    runs: list[list[int]] = []
    for index in indexes:
        if runs and not text[runs[-1][1] : tokens.starts[index]].strip(" \t"):
            runs[-1][1] = tokens.end(index)
        else:
            runs.append([tokens.starts[index], tokens.end(index)])
    for start, end in runs:
        after = _BLANKS.match(text, end)
        assert after
        ends_line = text[after.end() : after.end() + 1] in ("\n", "")
        if not new and ends_line:
            start -= len(before := text[max(start - 200, 0) : start]) - len(before.rstrip(" \t"))
        if not new or tokens.words[indexes[-1]] == ",":
            end, new = after.end(), new.rstrip() if ends_line else new
        yield start, end, new
        new = ""
