"""Judge a log that no signature explains: whether the build failed, and in whose file."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from provisioner.explain.log import Log, densify
from provisioner.explain.signatures import Case, Hit, pattern, phrase, reading, search
from provisioner.explain.situation import facts_near

_COMPILATIONS = 40
_COMPILATION_LENGTH = 20_000

_LINE_NUMBER = re.compile(rb"(?::(\d{1,7})(?::\d{1,5})?|\((\d{1,7})(?:,\d{1,5})?\)):(?:fatal|catastrophic)?$")
# A path with spaces is whole only where it has a root, and no option or other file's name inside it.
_ROOTED = re.compile(r"(?:[A-Za-z]:[\\/]|^\s*/)(?:(?! -\w| /|\.\w{1,3} )[^:*?\"'<>|])*$")
_WORD = re.compile(r"[^\s:\"'<>|^]*$")
# Where line breaks were deleted, the end of the line before is stuck to the path.
_STUCK = re.compile(r"^(?:.*(?:\.(?:o|obj|cu|cpp)|\+\+\d\d|\\n)(?=/)|[^/]+(?=/(?:home|root|mnt|usr|workspace)/))")
_TRACEBACK = 3000
"""How far after the line that announces a failure its reason may come."""
_ATTEMPTS = 2_000_000
"""How far before a success to look for an earlier attempt at the same package."""
_SAME_MESSAGE = 300
_FIRST_ERROR = 160
_LATER_ERRORS = 700
_ERROR_LINES = 5


@dataclass(frozen=True, kw_only=True)
class CompilerError:
    start: int
    path: str
    line: int
    place: bytes
    """The end of the path and the line's number, in dense form."""
    message: bytes
    """In dense form, with the errors that follow it in the same compilation."""
    own: bool
    """Whether the file is the project's, rather than torch's, the toolkit's or the system's."""
    in_torch: bool


def unexplained_errors(log: Log) -> Iterator[CompilerError]:
    """The first error of each compilation in which no signature is found. Later ones tend to follow from the first."""
    rules, at = reading()["errors"], 0
    for _ in range(_COMPILATIONS):
        error = pattern(rules["error"]).search(log.dense, at)
        if not error:
            return
        ending = pattern(rules["end"]).search(log.dense, error.end())
        at = ending.start() if ending else len(log.dense)
        lead = max(error.start() - 40, 0)
        place = _LINE_NUMBER.search(log.dense, lead, error.start())
        if not place:
            at = error.end()
            continue
        end = min(at, error.end() + _COMPILATION_LENGTH)
        if any(
            hit.end > place.start() and (hit.certain if hit.case.cause else hit.start <= error.end())
            for hit in search(log, max(lead - 100, 0), end)
        ):
            continue
        path = _path(log.line(place.start()).before)
        # Read from the dense text, where neither a space nor a wrap cuts the path short.
        ending_of_path = log.dense[max(place.start() - 200, 0) : place.start()]
        in_torch = bool(pattern(rules["in_torch"]).search(ending_of_path))
        if not pattern(rules["ignored"]).search(densify(path)):
            yield CompilerError(
                start=place.start(),
                path=path,
                line=int(place[1] or place[2]),
                place=ending_of_path + place[0],
                message=log.dense[error.start() : end],
                own=bool(pattern(rules["source"]).search(densify(path)))
                and not pattern(rules["foreign"]).search(densify(path))
                and not pattern(rules["in_toolchain"]).search(ending_of_path)
                and not in_torch,
                in_torch=in_torch,
            )


def _path(text: str) -> str:
    text = text[-400:].rstrip()
    found = _ROOTED.search(text) or _WORD.search(text)
    return _STUCK.sub("", found[0].strip()) if found else ""


def error_lines(log: Log, known: Sequence[Hit] = (), start: int = 0, kind: str = "error") -> Iterator[int]:
    """Where the lines start that report an error, or with kind "trouble" hint at one, and that hold no known hit."""
    rules = reading()["lines"]
    says, harmless = re.compile(rules[kind], re.VERBOSE), re.compile(rules["harmless"], re.VERBOSE)
    starts = sorted(hit.start for hit in known)
    for low, high, line in log.lines_with(pattern(rules[f"{kind}_words"]), start):
        found = says.search(line)
        excused = not found or harmless.search(line[max(found.start() - 300, 0) : found.end() + 40])
        if not excused and bisect_left(starts, low) == bisect_left(starts, high):
            yield low


def read_through(log: Log) -> tuple[list[Hit], "Outcome"]:
    """Every hit, in the log's order, and how far the build got."""
    places: dict[str, list[int]] = {"failure": [], "exception": [], "success": [], "unfinished": []}
    marks = {phrase(text): found for kind, found in places.items() for text in reading()["outcome"][kind]}
    hits = sorted(search(log, marks=marks), key=lambda hit: hit.start)
    return hits, Outcome(log, places)


class Outcome:
    def __init__(self, log: Log, places: Mapping[str, list[int]]) -> None:
        self._dense = log.dense
        self.failures = sorted(places["failure"] + places["exception"])
        self._successes = sorted(places["success"])
        self.last_success = max(self._successes, default=0)
        self._unfinished = max(places["unfinished"], default=0)
        self._build_failed = bool(places["failure"])

    def succeeded(self, faults: Sequence[int]) -> bool:
        """Whether the log ends in a success that leaves no failed build, and none of these faults, unanswered."""
        if not self._successes or self._successes[-1] < max([self._unfinished, *self.failures[-1:], *faults]):
            return False
        return self.retried() or (not self._build_failed and all(map(self.survived, faults)))

    def retried(self) -> bool:
        """Whether the packages that pip failed to build are in the end installed."""
        end = self._successes[-1]
        installed = self._dense[end : end + _TRACEBACK].replace(b"_", b"-")
        failed = pattern(reading()["outcome"]["failed_package"]).findall(self._dense, max(end - _ATTEMPTS, 0))
        return bool(failed) and all(name.replace(b"_", b"-") in installed for name in failed)

    def survived(self, offset: int) -> bool:
        """Whether the build went on from a message to a success, as it does after probing for an optional feature."""
        success = bisect_left(self._successes, offset)
        if success == len(self._successes):
            return False
        since = max([offset - _TRACEBACK, *self._successes[max(success - 1, 0) : success]])
        return bisect_left(self.failures, since) == bisect_left(self.failures, self._successes[success])


def source_error(log: Log, error: CompilerError) -> Hit:
    summary = "the error is in the project's own source: {place}"
    case = _hinted(log, error.start, error.message)
    values = {"place": f"{error.path}:{error.line}"}
    return Hit(case=replace(case, summary=case.summary or summary), start=error.start, end=error.start, values=values)


def _hinted(log: Log, offset: int, message: bytes) -> Case:
    windows = "windows" in facts_near(log, offset, ["windows"])
    # The first error decides; those after it count only where it gives no hint, and never change the cause.
    hints = (
        hint
        for length in (_FIRST_ERROR, _LATER_ERRORS)
        for hint in reading()["hint"]
        if hint.get("windows", windows) == windows
        and (length == _FIRST_ERROR or "cause" not in hint)
        and pattern(hint["error"]).search(message[:length])
    )
    advice = {key: value for key, value in next(hints, {}).items() if key not in ("error", "windows")}
    return Case(**{"cause": "source-error", **advice})


def _without_its_file(log: Log, known: list[Hit]) -> Hit | None:
    """A compiler's message that was pasted alone, if it is one that old sources are known to give."""
    for line in islice(error_lines(log, known), _ERROR_LINES):
        if pattern(reading()["errors"]["bare"]).match(log.dense, line):
            case = _hinted(log, line, log.dense[line : line + _FIRST_ERROR])
            if case.mended_by == "port" or case.cause != "source-error":
                return Hit(case=case, start=line, end=line, values={})
    return None


def library_error(error: CompilerError) -> Hit:
    """For a first error in a file that is not the project's."""
    for row in reading()["in_library"]:
        if pattern(row["file"]).search(error.place) and pattern(row["error"]).match(error.message):
            advice = {key: value for key, value in row.items() if key not in ("file", "error")}
            return Hit(case=Case(**advice), start=error.start, end=error.start, values={})
    return _unknown("in_torch" if error.in_torch else "in_header", error.start)


def unknown_before_success(log: Log, known: list[Hit]) -> list[Hit]:
    line = next(error_lines(log, known), None)
    return [] if line is None else [_unknown("passed", line)]


def unknown_failure(log: Log, progress: Outcome, known: list[Hit], general: list[Hit]) -> Hit | None:
    """The first message that nothing explains, as a general signature reads it if one does."""
    general = [hit for hit in general if not progress.survived(hit.start)]
    harmless = {hit.start for hit in known if not hit.case.weak}
    for found in pattern(reading()["errors"]["other"]).finditer(log.dense):
        if not progress.survived(found.start()) and harmless.isdisjoint(range(found.start(), found.end() + 1)):
            beside = (hit for hit in general if abs(hit.start - found.start()) < _SAME_MESSAGE)
            return next(beside, _unknown("message", found.start()))
    if general:
        return general[0]
    if pasted := _without_its_file(log, known):
        return pasted
    if progress.failures:
        return _unknown("cut_off", progress.failures[-1])
    lines = (line for start in dict.fromkeys([progress.last_success, 0]) for line in error_lines(log, known, start))
    return next((_unknown("message", line) for line in lines), None)


def _unknown(kind: str, offset: int) -> Hit:
    return Hit(case=Case(cause="inconclusive", **reading()["unknown"][kind]), start=offset, end=offset, values={})
