"""Find a repository's READMEs, install guides and install scripts, and take the code and the lists out of them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from provisioner.scan.source import OTHER_TARGET, SourceFile
from provisioner.scan.tree import Tree

MAX_DOCUMENTS = 20
_README = re.compile(r"(?i)readme(?:\.(?:md|markdown|rst|txt))?")
_GUIDE = re.compile(r"(?i)(?:install(?:ation|ing)?|setup|get(?:ting)?[-_]?started|quick[-_]?start)\.(?:md|rst|txt)")
_SCRIPT = re.compile(r"(?i)(?:install|setup|(?:create|make|prepare)?[-_]?(?:conda[-_]?)?env)[\w-]*\.(?:sh|bat|cmd)")
_DOCKERFILE = re.compile(r"(?i)dockerfile")
_GUIDE_FOLDERS = ("", "docs", "doc", "docs/en", "docs/source", "docs/quickstart", "docs/en/get_started")
_SCRIPT_FOLDERS = ("", "scripts", "docker")
_ABOUT_INSTALLING = re.compile(
    r"(?i)install|set[- ]?up|requirement|dependenc|\benv|prerequisite|started|quick ?start|prepar|\bbuild|compil"
)
_OPTIONAL = re.compile(
    r"(?i)optional|\bif you(?:'d| would| also)? (?:want|like|need|plan|wish|intend|prefer)|alternative|troubleshoot"
    r"|\bfaq|\bcontribut|(?:you can|to) also|for develop|colab|nightly|\bcpu[- ]only"
)
_OTHER_TOPIC = re.compile(r"(?i)^(?!.*(?:install|set[- ]?up|requirement|environment)).*\bdata|^\W*recommended\W+\W")
_WARNS_AGAINST = re.compile(r"(?i)\b(?:do ?n[o']t|never|avoid|instead of|rather than|no need to)\b[^.,;:`]*$")
_ONE_SYSTEM = re.compile(r"(?i)windows|docker")
_PROMPT = re.compile(r"(?m)^([ \t]*)(?:\([\w-]+\) ?)?(?:[$>!%]|PS>) ?(?=[A-Za-z.])")

Weight = Literal["firm", "conditional", "optional"]
"""Whom an instruction is for. A conditional one depends on the machine, and an optional one on the reader."""


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A block of code, a span of code or the item of a list."""

    kind: Literal["block", "span", "item"]
    text: str
    line: int
    heading: str
    weight: Weight


def find_documents(tree: Tree) -> list[str]:
    """List the documents that may say how to install, the README first."""
    found = [name for name in sorted(tree.names_in(".")) if _README.fullmatch(name)][:1]
    for pattern, folders in ((_GUIDE, _GUIDE_FOLDERS), (_SCRIPT, _SCRIPT_FOLDERS), (_DOCKERFILE, _SCRIPT_FOLDERS)):
        paths = (posixpath.join(folder, name) for folder in folders for name in sorted(tree.names_in(folder)))
        found += [
            path for path in paths if pattern.fullmatch(posixpath.basename(path)) and not OTHER_TARGET.search(path)
        ]
    return found[:MAX_DOCUMENTS]


def is_prose(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(_README.fullmatch(name) or _GUIDE.fullmatch(name))


def is_dockerfile(path: str) -> bool:
    return bool(_DOCKERFILE.fullmatch(posixpath.basename(path)))


def is_document(path: str) -> bool:
    return is_prose(path) or is_dockerfile(path) or path.lower().endswith((".sh", ".bat", ".cmd"))


def passages(source: SourceFile) -> Iterator[Passage]:
    """Read Markdown. reStructuredText's indented blocks and underlined headings read the same."""
    from markdown_it import MarkdownIt

    tokens = MarkdownIt().disable("html_block").parse(source.text.replace("\xa0", " "))
    headings: list[tuple[str, str]] = []
    lead, is_guide = "", bool(_ABOUT_INSTALLING.match(posixpath.basename(source.path)))
    items: list[str] = []  # The first paragraph of each list item that is open.
    for at, token in enumerate(tokens):
        if token.type == "list_item_open":
            items.append("".join(each.content for each in tokens[at + 1 : at + 3] if each.type == "inline"))
        elif token.type == "list_item_close":
            items.pop()
        if not token.map or token.type not in ("inline", "fence", "code_block"):
            continue
        opener, line = tokens[at - 1], token.map[0] + 1
        if opener.type == "heading_open":
            headings = [*(each for each in headings if each[0] < opener.tag), (opener.tag, token.content)]
            lead = ""
            continue
        # The title names the project, whatever words it holds.
        titles = [
            title for tag, title in headings if tag != "h1" or len(headings) == 1 or _ABOUT_INSTALLING.match(title)
        ]
        if any(OTHER_TARGET.search(title) and not re.search("(?i)linux|cuda", title) for title in titles):
            continue
        is_inline = token.type == "inline"
        weight = _weigh(titles, [*items, token.content if is_inline else lead], is_guide=is_guide)
        passage = partial(Passage, heading=titles[-1] if titles else "", weight=weight)
        if not is_inline:
            if (token.info.split() or [""])[0].lower() not in ("python", "py", "json", "yaml", "bibtex", "cpp"):
                text = _PROMPT.sub(r"\1", token.content)
                yield passage(kind="block", text=text, line=line + (token.type == "fence"))
            lead = ""
            continue
        lead = token.content
        container = tokens[at - 2].type if at > 1 else ""
        plain = "".join(each.content or "\n" * (each.type == "softbreak") for each in token.children or ())
        for span in (each for each in token.children or () if each.type == "code_inline"):
            before = token.content[: max(token.content.find(f"`{span.content[:40]}"), 0)]
            if not _WARNS_AGAINST.search(before[-200:]):
                yield passage(kind="span", text=_PROMPT.sub(r"\1", span.content), line=line + before.count("\n"))
        if container == "list_item_open":
            yield passage(kind="item", text=plain, line=line)
        elif "`" not in token.content and re.match(r"(?:pip3?|python3?|conda) ", plain):
            yield passage(kind="block", text=plain, line=line)


def _weigh(titles: list[str], leads: list[str], *, is_guide: bool) -> Weight:
    """Judge a passage by the headings above it, and by the paragraphs that lead to it."""
    about_installing = is_guide or not titles or any(map(_ABOUT_INSTALLING.search, titles))
    if (
        not about_installing
        or any(map(_OPTIONAL.search, (*titles, *leads)))
        or any(map(_OTHER_TOPIC.search, titles[-2:]))
    ):
        return "optional"
    return "conditional" if any(map(_ONE_SYSTEM.search, titles)) else "firm"
