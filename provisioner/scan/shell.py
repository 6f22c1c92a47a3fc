"""List a shell script's commands without running it, following its variables and conditions where they are known."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING

from provisioner.scan.source import OTHER_TARGET, Truth

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

UNKNOWN = "\0"
"""Stands in a word for what only running the script would tell."""
MAX_CHARACTERS = 200_000
_DEEPEST = 60
# People write `pip install numpy<2` or `torch>=2`, which a shell would take for a redirection.
_BARE_LIMIT = re.compile(r"(?<=\s)([A-Za-z][\w.\[\],-]*[<>]=?[0-9][\w.*,<>=!]*)(?=\s|$)")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]{0,60}>")
_HERE_DOCUMENT = re.compile(r"""(?m)^RUN\b[^\n<]*<<-?["']?(\w+)["']?[^\n]*\n((?:.*\n){0,200}?)\1$""")
_WRAPPERS = ("sudo", "time", "nohup", "env", "call", "exec")


@dataclass(frozen=True, kw_only=True)
class Command:
    words: Sequence[str]
    lines: Sequence[int]
    """Of each word."""
    variables: Mapping[str, str]
    """Those that are set for it alone, or exported before it."""
    sure: bool
    """Whether it runs whatever the machine. One that surely does not is not listed."""


@dataclass(kw_only=True)
class Shell:
    """The state of one script, or of all the code blocks of one document."""

    arguments: Sequence[str] | None = None
    """The script's own, where they are known."""
    values: dict[str, str] = field(default_factory=dict)
    exported: dict[str, str] = field(default_factory=dict)
    _first_line: int = 1

    def commands(self, text: str, first_line: int = 1, *, tolerant: bool = False) -> Iterator[Command]:
        """With `tolerant`, text that is not all shell is read line by line, so that one line cannot hide others."""
        if len(text) > MAX_CHARACTERS:
            return
        text = _BARE_LIMIT.sub(r"'\1'", _PLACEHOLDER.sub("$_", text) if tolerant else text)
        root = _parser().parse(text.encode(errors="replace")).root_node
        if tolerant and root.has_error and len(lines := re.split(r"(?<!\\)\n", text)) > 1:
            for line in lines:
                yield from self.commands(line, first_line)
                first_line += line.count("\n") + 1
            return
        self._first_line = first_line
        yield from self._run([root], True, 0)

    def _run(self, nodes: Sequence["Node"], sure: bool, depth: int) -> Iterator[Command]:
        for node in nodes if depth < _DEEPEST else ():
            parts = node.named_children
            match node.type:
                case "command":
                    yield from self._command(node, sure)
                case "variable_assignment":
                    self._assign(node, sure)
                case "declaration_command":
                    for name in (self._assign(part, sure) for part in parts if part.type == "variable_assignment"):
                        self.exported[name] = self.values[name]
                case "if_statement":
                    yield from self._if(node, sure, depth + 1)
                case "case_statement":
                    yield from self._case(node, sure, depth + 1)
                case "list" if node.children[1].type == "||" or parts[0].type == "test_command":
                    holds = self._test(parts[0]) if parts[0].type == "test_command" else None
                    runs = None if holds is None else holds == (node.children[1].type == "&&")
                    yield from self._run(parts[:1], sure, depth + 1)
                    yield from self._run(parts[1:] if runs is not False else (), sure and bool(runs), depth + 1)
                case "function_definition":
                    yield from self._run(parts, False, depth + 1)
                case _:
                    yield from self._run(parts, sure, depth + 1)

    def _command(self, node: "Node", sure: bool) -> Iterator[Command]:
        parts = [part for part in node.named_children if not part.type.endswith(("redirect", "comment"))]
        pairs = [
            (word, self._first_line + part.start_point[0])
            for part in parts
            for word in (self._word(part).split() if part.type.endswith("expansion") else [self._word(part)])
        ]
        variables = dict(self.exported)
        while pairs and (pairs[0][0] in _WRAPPERS or re.match(r"\w+=", pairs[0][0])):
            name, is_variable, value = pairs.pop(0)[0].partition("=")
            variables |= {name: value} if is_variable else {}
        if pairs:
            words, lines = zip(*pairs, strict=True)
            yield Command(words=words, lines=lines, variables=variables, sure=sure)

    def _assign(self, node: "Node", sure: bool) -> str:
        name, _, value = self._word(node).partition("=")
        self.values[name] = value if sure or self.values.get(name, value) == value else UNKNOWN
        return name

    def _if(self, node: "Node", sure: bool, depth: int) -> Iterator[Command]:
        for branch in (node, *(part for part in node.children if part.type in ("elif_clause", "else_clause"))):
            parts = [part for part in branch.children if part.type not in ("elif_clause", "else_clause")]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            tests = [part for part in parts[:then] if part.is_named]
            holds = True if branch.type == "else_clause" else self._test(tests[0]) if len(tests) == 1 else None
            if holds is not False:
                yield from self._run([part for part in parts[then:] if part.is_named], sure and bool(holds), depth)
            if holds:
                return
            sure = sure and holds is False

    def _case(self, node: "Node", sure: bool, depth: int) -> Iterator[Command]:
        subject = node.child_by_field_name("value")
        value = self._word(subject) if subject else UNKNOWN
        for item in (part for part in node.named_children if part.type == "case_item"):
            labels = item.children_by_field_name("value")
            patterns = list(map(self._word, labels))
            body = [part for part in item.named_children if part not in labels]
            if any(pattern.startswith("-") for pattern in patterns) and self.arguments is not None:
                # The script is going through its own options.
                given = any(fnmatchcase(word, pattern) for word in self.arguments for pattern in patterns)
                yield from self._run(body if given else (), sure, depth)
                continue
            answers = [_equals(value, pattern) for pattern in patterns]
            if True in answers or None in answers:
                yield from self._run(body, sure and True in answers, depth)
            if True in answers:
                return

    def _test(self, node: "Node") -> Truth:
        inner = node.named_children[0] if node.type == "test_command" and node.named_children else node
        left, right = inner.child_by_field_name("left"), inner.child_by_field_name("right")
        sign = inner.child_by_field_name("operator")
        if inner.type == "binary_expression" and left and right and sign and _text(sign) in ("=", "==", "!=", "-eq"):
            equal = _equals(self._word(left), self._word(right))
            return None if equal is None else equal != (_text(sign) == "!=")
        return {"true": True, "false": False}.get(self._word(inner)) if inner.type == "command" else None

    def _word(self, node: "Node") -> str:
        text = _text(node)
        match node.type:
            case "raw_string":
                return text[1:-1]
            case "simple_expansion" | "expansion":
                name, has_default, default = text.lstrip("$").strip("{}").partition(":-")
                return self.values.get(name, default if has_default and "$" not in default else UNKNOWN)
            case "command_substitution" | "process_substitution" | "arithmetic_expansion":
                return UNKNOWN
            case "string":
                return "".join(map(self._word, node.named_children))
        return "".join(map(self._word, node.children)) if node.children else text


def _equals(value: str, pattern: str) -> Truth:
    """Compare a value with a pattern. What is not known is taken to describe a machine with CUDA."""
    if UNKNOWN not in value + pattern:
        return fnmatchcase(value, pattern)
    if OTHER_TARGET.search(pattern) or pattern.lower() == "cpu":
        return False
    return True if pattern.lower() in ("cuda", "gpu") else None


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def from_dockerfile(text: str) -> str:
    """Rewrite a Dockerfile as a script with the same line numbers."""
    # Each line of a here-document becomes a RUN of its own.
    text = _HERE_DOCUMENT.sub(lambda found: "\n" + re.sub(r"(?m)(?<!\\\n)^(?=.)", "RUN ", found[2]), text)
    instructions = re.split(r"(?<!\\)\n", re.sub(r"(?m)\\[ \t]*\n(?:[ \t]*#.*\n)", "\\\\\n\\\\\n", text))
    lines = []
    for instruction in instructions:
        word, _, rest = instruction.strip().partition(" ")
        start = {"RUN": "", "ENV": "export ", "ARG": "", "COPY": "cp ", "ADD": "cp "}.get(word.upper())
        rest = re.sub(r"^(?:--\S+\s+)*", "", rest.lstrip(" "))
        rest = re.sub(r'^\[(".*")\s*\]$', lambda found: re.sub(r'",\s*"', '" "', found[1]), rest)
        lines.append("\n" * instruction.count("\n") if start is None else f"{start}{rest.rstrip(';')} ; cd -")
    return "\n".join(lines)


def from_batch(text: str) -> str:
    """Rewrite a batch file's plain commands as a script with the same line numbers. A block's lines become doubtful."""
    lines: list[str] = []
    depth = 0
    for line in text.replace("\\", "/").split("\n"):
        line = re.sub(r"\^\s*$", "\\\\", re.sub(r"%(\w+)%", r"${\1}", line.strip().lstrip("@").replace("%~dp0", "./")))
        line = re.sub(r'(?i)^set\s+"?(\w+)=([^"]*)"?$', r'export \1="\2"', re.sub(r"(?i)^cd /d", "cd", line))
        depth += line.endswith("(") - line.startswith(")")
        if re.match(r"(?i)rem\b|:|if\b|for\b|echo\b|\)|goto\b", line):
            line = ""
        lines.append(f"maybe || {line}" if depth > 0 and line and not (lines and lines[-1].endswith("\\")) else line)
    return "\n".join(lines)
