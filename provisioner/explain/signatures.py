"""Compile the signatures in data/signatures*.toml, and find them in a log. data/reading.toml has their form."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from provisioner.explain.log import Log, densify
from provisioner.rules.tables import Row, data_folder, table

_GAP = ".{0,200}?"
_BLOCK = 1 << 17
_LONGEST_MATCH = 2000
_LONG_OPENING = 8
NEAR = 40_000
_BESIDE = 400
# These bound the work on a log that says one thing a million times.
_MATCHES_OF_A_PHRASE = 5000
_TRIES_OF_A_CASE = 30
_PROOFS_OF_A_CAUSE = 20
_CAUSES_THAT_OUTWEIGH_SIGNS = 5
_QUOTES = re.compile(r"['\"`?\x80-\U0010ffff]")


@dataclass(frozen=True, kw_only=True, eq=False)
class Phrase:
    """A message that a tool prints, compiled for searching."""

    regex: re.Pattern[bytes]
    literals: tuple[bytes, ...]
    """What every match holds."""
    words: tuple[tuple[frozenset[int], ...], ...]
    """The four-byte words of each literal, for each of the four ways in which it can be aligned."""

    def may_match(self, block: bytes, present: frozenset[int]) -> bool:
        for alignments in self.words:
            if not any(map(present.issuperset, alignments)):
                return False
        # A long opening literal is searched for anyway.
        literals = self.literals[1:] if len(self.literals[0]) >= _LONG_OPENING else self.literals
        return all(literal in block for literal in literals)


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One possible cause of a phrase, and the conditions for it. data/reading.toml explains each field."""

    cause: str = ""
    """Empty for a message that looks like a fault and is harmless."""
    weak: bool = False
    aside: bool = False
    general: bool = False
    values: Mapping[str, str] = field(default_factory=dict)
    before: str = ""
    after: str = ""
    near: str = ""
    not_near: str = ""
    command: str = ""
    line: str = ""
    spelt: str = ""
    summary: str = ""
    fix: str = ""
    when: Mapping[str, str] = field(default_factory=dict)
    mended_by: str | None = None
    package: str = ""
    cuda: str = ""
    torch: str = ""

    @property
    def certain(self) -> bool:
        return not (self.weak or self.aside or self.general)


@dataclass(frozen=True, kw_only=True)
class Signature:
    phrases: tuple[Phrase, ...]
    cases: tuple[Case, ...]
    """The first that holds decides."""


@cache
def reading_rules() -> Row:
    return table("reading", "explain") | table("situations", "explain") | table("hints", "explain")


@cache
def signatures() -> tuple[Signature, ...]:
    files = sorted(data_folder("explain").glob("signatures*.toml"))
    return tuple(_signature(row) for file in files for row in table(file.stem, "explain")["signature"])


@cache
def phrase(text: str) -> Phrase:
    """Compile a signature's phrase.

    Backticks enclose a regular expression, and an ellipsis stands for any short text.
    """
    parts, literals = [], []
    for index, part in enumerate(text.split("`")):
        if index % 2:
            parts.append(b"(?:%s)" % pattern(part).pattern)
        else:
            words = [densify(word) for word in part.split("…")]
            literals += words
            parts.append(_GAP.encode().join(map(re.escape, words)))
    longest_first = sorted(filter(None, literals), key=len, reverse=True)
    aligned = tuple(tuple(_words(literal[shift:]) for shift in range(4)) for literal in longest_first)
    return Phrase(regex=re.compile(b"".join(parts)), literals=tuple(literals), words=aligned)


def _find_phrases(
    dense: bytes, phrases: Collection[Phrase], start: int, end: int
) -> Iterator[tuple[Phrase, re.Match[bytes]]]:
    """Find every match of the phrases, block by block. The caller may remove phrases meanwhile.

    Hundreds of searches through a large log would take too long. One pass collects a block's four-byte words instead,
    and that rules out nearly every phrase.
    """
    for low in range(start, end, _BLOCK):
        high = min(low + _BLOCK + _LONGEST_MATCH, end)
        block = dense[low:high]
        present = _words(block)
        for wanted in list(phrases):
            if wanted.may_match(block, present):
                for match in _matches(wanted, dense, low, high):
                    if match.start() < low + _BLOCK:
                        yield wanted, match


def _matches(phrase: Phrase, dense: bytes, low: int, high: int) -> Iterator[re.Match[bytes]]:
    """Match as finditer does. bytes.find reaches a long opening literal several times faster than a regex."""
    opening = phrase.literals[0]
    if len(opening) < _LONG_OPENING:
        yield from phrase.regex.finditer(dense, low, high)
        return
    while (low := dense.find(opening, low, high)) >= 0:
        if match := phrase.regex.match(dense, low, high):
            yield match
        low = match.end() if match else low + 1


@cache
def pattern(text: str) -> re.Pattern[bytes]:
    """Compile a regular expression for dense text. Its white space is only there for the reader."""
    # Last first, since a shorthand may use those above it.
    for name, meaning in reversed(reading_rules()["shorthand"].items()):
        text = text.replace(f"@{name}", f"(?:{meaning})")
    return re.compile("".join(text.split()).encode())


def _signature(row: Row) -> Signature:
    last = {name: value for name, value in row.items() if name not in ("says", "case")}
    cases = [*row.get("case", []), *([last] if last else [])]
    return Signature(phrases=tuple(map(phrase, row["says"])), cases=tuple(Case(**case) for case in cases))


def _words(data: bytes) -> frozenset[int]:
    return frozenset(memoryview(data)[: len(data) // 4 * 4].cast("I"))


@dataclass(frozen=True, kw_only=True)
class Hit:
    """A place in the dense log where a signature matched, with the case that held there."""

    case: Case
    start: int
    end: int
    values: Mapping[str, str]
    """What the phrase captured."""

    @property
    def certain(self) -> bool:
        return self.case.certain


def search(
    log: Log, start: int = 0, end: int | None = None, marks: Mapping[Phrase, list[int]] | None = None
) -> Iterator[Hit]:
    """Find the signatures that match in a stretch of the log, harmless ones among them.

    The places of the phrases in `marks` are added to their lists on the way, which saves a second pass.
    """
    phrases, marks = _phrases(), marks or {}
    wanted = dict.fromkeys([*phrases, *marks])
    matches: Counter[Phrase] = Counter()
    tries: Counter[Case] = Counter()
    held: set[Case] = set()
    proofs: Counter[str] = Counter()
    names: dict[bytes, str] = {}
    for phrase, match in _find_phrases(log.dense, wanted, start, len(log.dense) if end is None else end):
        if phrase in marks:
            marks[phrase].append(match.start())
        matches[phrase] += 1
        if matches[phrase] > _MATCHES_OF_A_PHRASE or all(
            tries[case] > _TRIES_OF_A_CASE for case in phrases.get(phrase, ())
        ):
            if phrase not in marks:
                wanted.pop(phrase, None)
            continue
        values = {name: text.decode() for name, text in match.groupdict().items() if text}
        if "name" in values:
            values["name"] = names[match[0]] = names.get(match[0]) or _read_file_name(log, match)
        folded = {name: densify(value) for name, value in values.items()}
        for case in phrases[phrase]:
            if _passes_quick_tests(case, log.dense, match, folded):
                tries[case] += 1
                # Past its tries, a case that has held still keeps the later cases from matching.
                if tries[case] > _TRIES_OF_A_CASE:
                    if case in held:
                        break
                elif _passes_slow_tests(case, log, match):
                    held.add(case)
                    if case.cause and case.certain:
                        proofs[case.cause] += 1
                        if proofs[case.cause] == _PROOFS_OF_A_CAUSE:
                            for spent in _settled_phrases(proofs) - marks.keys():
                                wanted.pop(spent, None)
                    echo = pattern(reading_rules()["echo"]).search(log.dense, max(match.start() - 60, 0), match.start())
                    yield Hit(
                        case=replace(case, weak=True) if echo and case.certain else case,
                        start=match.start(),
                        end=match.end(),
                        values=values,
                    )
                    break


@cache
def _phrases() -> dict[Phrase, list[Case]]:
    """Map each phrase to the cases of all the signatures that have it."""
    cases: dict[Phrase, list[Case]] = {}
    for signature in signatures():
        for phrase in signature.phrases:
            cases.setdefault(phrase, []).extend(signature.cases)
    return cases


def _settled_phrases(proofs: Mapping[str, int]) -> set[Phrase]:
    """Return the phrases that need no more searching, since every cause that they could name is proven."""
    settled = {cause for cause, count in proofs.items() if count >= _PROOFS_OF_A_CAUSE}
    # Indirect signs are reported only where nothing is certain.
    enough = len(settled) >= _CAUSES_THAT_OUTWEIGH_SIGNS
    named = {phrase: [case for case in cases if case.cause] for phrase, cases in _phrases().items()}
    return {
        phrase
        for phrase, cases in named.items()
        if cases and all(case.cause in settled or (enough and not case.certain) for case in cases)
    }


def _read_file_name(log: Log, match: re.Match[bytes]) -> str:
    """Return a file's name as it is spelt. Only quotes show where a translated message ends and the name begins."""
    return "".join(_QUOTES.split(log.spelling(*match.span("name")))[-1].split())


def _passes_quick_tests(case: Case, dense: bytes, match: re.Match[bytes], values: Mapping[str, bytes]) -> bool:
    start, end = match.span()
    return bool(
        all(pattern(text).fullmatch(values.get(name, b"")) for name, text in case.values.items())
        and pattern(case.before).search(dense, max(start - _BESIDE, 0), start)
        and pattern(case.after).search(dense[end : end + _BESIDE])
    )


def _passes_slow_tests(case: Case, log: Log, match: re.Match[bytes]) -> bool:

    def near(text: str) -> bool:
        return bool(pattern(text).search(log.dense, max(match.start() - NEAR, 0), match.end() + NEAR))

    if case.command:
        failed = log.dense.rfind(b"failed:", max(match.start() - NEAR, 0), match.start())
        if failed < 0 or not pattern(case.command).search(log.dense[failed : match.start()]):
            return False
    if case.line:
        line = log.line(match.start())
        if not re.search(case.line, f"{line.before[-_BESIDE:]}§{line.after[:_BESIDE]}"):
            return False
    if case.spelt and not re.search(case.spelt, "".join(log.spelling(*match.span()).split())):
        return False
    return near(case.near) and not (case.not_near and near(case.not_near))
