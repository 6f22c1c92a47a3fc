"""Name the cause of a failed build or import from its log, or else say in whose file it failed."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from provisioner.explain.advice import finding_for
from provisioner.explain.log import Log, densify
from provisioner.explain.signatures import Case, Hit, pattern, phrase, reading_rules, search
from provisioner.explain.situation import NOWHERE, Surroundings, facts_near
from provisioner.findings import Finding, errors_first
from provisioner.rules.tables import table
from provisioner.rules.versions import version

_SAME_FAULT = 2000
_SAME_LINE = 40
_COMPILATIONS = 40
_COMPILATION_LENGTH = 20_000

_LINE_NUMBER = re.compile(rb"(?::(\d{1,7})(?::\d{1,5})?|\((\d{1,7})(?:,\d{1,5})?\)):(?:fatal|catastrophic)?$")
# A path with spaces is whole only where it has a root, and no option or other file's name inside it.
_ROOTED = re.compile(r"(?:[A-Za-z]:[\\/]|^\s*/)(?:(?! -\w| /|\.\w{1,3} )[^:*?\"'<>|])*$")
_WORD = re.compile(r"[^\s:\"'<>|^]*$")
# Where line breaks were deleted, the end of the line before is stuck to the path.
_STUCK = re.compile(r"^(?:.*(?:\.(?:o|obj|cu|cpp)|\+\+\d\d|\\n)(?=/)|[^/]+(?=/(?:home|root|mnt|usr|workspace)/))")
_UNKNOWN_NAME = re.compile(r"not (?:been )?declared|undeclared|undefined|no member|not a member|does not name|C3861")
_TRACEBACK = 3000
"""How far after the line that announces a failure its reason may come."""
_ATTEMPTS = 2_000_000
"""How far before a success to look for an earlier attempt at the same package."""
_SAME_MESSAGE = 300
_FIRST_ERROR = 160
_LATER_ERRORS = 700
_ERROR_LINES = 5


@dataclass(frozen=True, kw_only=True)
class Explanation:
    findings: list[Finding]
    clean_success: bool = False
    """Whether the log ends in a successful build and has no error line, not even a harmless one."""


@dataclass(frozen=True, kw_only=True)
class _CompilerError:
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


def explain(log: str | bytes) -> list[Finding]:
    """Return the faults that a log shows, the likeliest cause first. A successful build gives warnings at most.

    Raises BadInput for a binary file, or one over the size limit.
    """
    return examine(log).findings


def import_failure(error: str) -> Finding | None:
    """Explain an exception from importing torch or a part of it, with a fix by hand. Return None for an unknown one."""
    # The frame tells the signatures that torch itself failed, and not an extension.
    log = Log(f'File "site-packages/torch/__init__.py", line 1, in <module>\n{error[:2000]}')
    hits = sorted((hit for hit in search(log) if hit.case.cause), key=lambda hit: (not hit.certain, hit.case.general))
    return finding_for(log, hits[0], commands=False) if hits else None


def examine(log: str | bytes, *, commands: bool = True, here: Surroundings = NOWHERE) -> Explanation:
    """Explain a log. Pass `commands=False` for a build that provision ran, so that no other command is suggested."""
    text = Log(log)
    matched, progress = _search_whole_log(text)
    known, general = [hit for hit in matched if not hit.case.general], [hit for hit in matched if hit.case.general]
    advise = partial(finding_for, text, commands=commands, here=here)
    hits = [hit for hit in known if hit.case.cause]
    errors = [error for error in _find_unexplained_errors(text) if not progress.survived(error.start)]
    certain = [hit for hit in hits if hit.certain]
    faults = [hit.start for hit in hits if hit.certain or (hit.case.weak and hit.start > progress.last_success)]
    faults += [hit.start for hit in general if hit.start > progress.last_success]
    faults += [error.start for error in errors]
    if progress.succeeded(faults) and next(_find_error_lines(text, known, progress.last_success), None) is None:
        clean = not certain and next(_find_error_lines(text), None) is None
        passed = _first_of_each_cause(certain) or (
            [] if clean or progress.retried() else _find_harmless_error(text, known)
        )
        found = [_as_warning(advise(hit), "the build went on after this") for hit in passed]
        return Explanation(findings=found, clean_success=clean)

    # The build failed. A certain signature, or an error in the project's own source, names the cause.
    hits = [hit for hit in hits if not progress.survived(hit.start)]
    proven = _first_of_each_cause(hit for hit in hits if hit.certain)
    proven += [_blame_source(text, error) for error in errors if error.own][:1]
    if proven:
        return Explanation(findings=_effects_last([advise(hit) for hit in _first_of_each_cause(proven)]))
    # A compiler error that nothing explains outweighs indirect signs, except one that is read from that error.
    weak = [hit for hit in hits if hit.case.weak and (not errors or _touches(hit, errors[0]))]
    weak.sort(key=lambda hit: hit.case.cause == "inconclusive")
    if weak:
        failure: Hit | None = weak[0]
    else:
        failure = _blame_library(errors[0]) if errors else _find_unknown_failure(text, progress, known, general)
    if failure and failure.case.cause != "inconclusive":
        likely = advise(failure)
        return Explanation(findings=[replace(likely, summary=f"most likely, {likely.summary}")])
    others = _first_of_each_cause(hit for hit in hits if hit.case.cause != "inconclusive")
    leads = [_as_warning(advise(hit), "this alone does not stop a build") for hit in others]
    if failure:
        return Explanation(findings=[advise(failure), *leads])
    return Explanation(findings=leads or [_no_error_line(text)])


def _touches(hit: Hit, error: _CompilerError) -> bool:
    return hit.start - _SAME_LINE <= error.start < hit.end


def _first_of_each_cause(hits: Iterable[Hit]) -> list[Hit]:
    """Keep the first hit of each cause, or one just after it that gives more details."""
    first: dict[str, Hit] = {}
    for hit in hits:
        earlier = first.setdefault(hit.case.cause, hit)
        if hit.start - earlier.start < _SAME_FAULT and len(hit.values) > len(earlier.values):
            first[hit.case.cause] = hit
    return list(first.values())


def _effects_last(found: list[Finding]) -> list[Finding]:
    """Turn each finding that another one explains into a warning."""
    effects = {effect for finding in found for effect in reading_rules()["explains"].get(finding.cause, ())}
    return errors_first(
        _as_warning(finding, "this may follow from the error above") if finding.cause in effects else finding
        for finding in found
    )


def _as_warning(finding: Finding, why: str) -> Finding:
    return replace(finding, severity="warning", evidence=f"{finding.evidence}\n{why}")


def _no_error_line(log: Log) -> Finding:
    trouble = next(_find_error_lines(log, kind="trouble"), None)
    return Finding(
        cause="inconclusive",
        severity="warning",
        summary="no known cause fits this log, which stops before a build ends" if log.dense else "the log is empty",
        evidence="" if trouble is None else str(log.line(trouble)),
        fix="pass the whole output, with both streams: COMMAND > build.log 2>&1",
    )


def _find_unexplained_errors(log: Log) -> Iterator[_CompilerError]:
    """Find the first error of each compilation in which no signature matches. Later ones tend to follow from it."""
    rules, at = reading_rules()["errors"], 0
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
        path = _path_at_end(log.line(place.start()).before)
        # Read from the dense text, where neither a space nor a wrap cuts the path short.
        ending_of_path = log.dense[max(place.start() - 200, 0) : place.start()]
        in_torch = bool(pattern(rules["in_torch"]).search(ending_of_path))
        if not pattern(rules["ignored"]).search(densify(path)):
            yield _CompilerError(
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


def _path_at_end(text: str) -> str:
    text = text[-400:].rstrip()
    found = _ROOTED.search(text) or _WORD.search(text)
    return _STUCK.sub("", found[0].strip()) if found else ""


def _find_error_lines(log: Log, known: Sequence[Hit] = (), start: int = 0, kind: str = "error") -> Iterator[int]:
    """Find the offsets of lines that report an error, or with kind "trouble" hint at one, and hold no known hit."""
    rules = reading_rules()["lines"]
    says, harmless = re.compile(rules[kind], re.VERBOSE), re.compile(rules["harmless"], re.VERBOSE)
    starts = sorted(hit.start for hit in known)
    for low, high, line in log.lines_with(pattern(rules[f"{kind}_words"]), start):
        found = says.search(line)
        excused = not found or harmless.search(line[max(found.start() - 300, 0) : found.end() + 40])
        if not excused and bisect_left(starts, low) == bisect_left(starts, high):
            yield low


def _search_whole_log(log: Log) -> tuple[list[Hit], "_Progress"]:
    """Return every hit, in the log's order, and how far the build got."""
    places: dict[str, list[int]] = {"failure": [], "exception": [], "success": [], "unfinished": []}
    marks = {phrase(text): found for kind, found in places.items() for text in reading_rules()["outcome"][kind]}
    hits = sorted(search(log, marks=marks), key=lambda hit: hit.start)
    return hits, _Progress(log, places)


class _Progress:
    """Where a log reports failures and successes."""

    def __init__(self, log: Log, places: Mapping[str, list[int]]) -> None:
        self._dense = log.dense
        self.failures = sorted(places["failure"] + places["exception"])
        self._successes = sorted(places["success"])
        self.last_success = max(self._successes, default=0)
        self._unfinished = max(places["unfinished"], default=0)
        self._build_failed = bool(places["failure"])

    def succeeded(self, faults: Sequence[int]) -> bool:
        """Tell whether the log ends in a success, and every failed build and each of `faults` was got past."""
        if not self._successes or self._successes[-1] < max([self._unfinished, *self.failures[-1:], *faults]):
            return False
        return self.retried() or (not self._build_failed and all(map(self.survived, faults)))

    def retried(self) -> bool:
        """Tell whether the packages that pip failed to build are in the end installed."""
        end = self._successes[-1]
        installed = self._dense[end : end + _TRACEBACK].replace(b"_", b"-")
        failed = pattern(reading_rules()["outcome"]["failed_package"]).findall(self._dense, max(end - _ATTEMPTS, 0))
        return bool(failed) and all(name.replace(b"_", b"-") in installed for name in failed)

    def survived(self, offset: int) -> bool:
        """Tell whether the build went on from a message to a success, as after testing for an optional feature."""
        success = bisect_left(self._successes, offset)
        if success == len(self._successes):
            return False
        since = max([offset - _TRACEBACK, *self._successes[max(success - 1, 0) : success]])
        return bisect_left(self.failures, since) == bisect_left(self.failures, self._successes[success])


def _blame_source(log: Log, error: _CompilerError) -> Hit:
    summary = "the error is in the project's own source: {place}"
    case = _choose_hint(log, error.start, error.message)
    values = {"place": f"{error.path}:{error.line}"}
    return Hit(case=replace(case, summary=case.summary or summary), start=error.start, end=error.start, values=values)


def _choose_hint(log: Log, offset: int, message: bytes) -> Case:
    windows = "windows" in facts_near(log, offset, ["windows"])
    # The first error decides; those after it count only where it gives no hint, and never change the cause.
    hints = (
        hint
        for length in (_FIRST_ERROR, _LATER_ERRORS)
        for hint in reading_rules()["hint"]
        if hint.get("windows", windows) == windows
        and (length == _FIRST_ERROR or "cause" not in hint)
        and pattern(hint["error"]).search(message[:length])
    )
    advice = {key: value for key, value in next(hints, {}).items() if key not in ("error", "windows")}
    if "cause" not in advice and (removed := _removed_name(log, offset)):
        return replace(removed, **advice) if "mended_by" in advice else removed
    return Case(**{"cause": "source-error", **advice})


def _removed_name(log: Log, offset: int) -> Case | None:
    """Explain an error about a name that has left torch's or CUDA's headers."""
    said = log.line(offset).after[:_LATER_ERRORS]
    names = re.findall(r"['\"\u2018:](\w{5,})['\"\u2019]", said) if _UNKNOWN_NAME.search(said) else []
    for subject, title in (("torch", "torch"), ("cuda", "CUDA")):
        for release, listed in table("removed", "port")[subject].items() if names else ():
            name = next(filter(set(listed.split()).__contains__, names), "")
            # A plain word may as well be the project's own.
            if name and (
                re.search(r"\b(?:at|c10|torch|cub|thrust)\b", said) or re.match("AT_|C10_|TH|cu[dA-Z]|CUB_", name)
            ):
                major, minor = version(release)
                older = f"-{major}.{minor - 1}" if minor else f"-{major - 1}"
                summary = f"{title} {release} no longer has {name}[[, which is used at {{place}}]]"
                limit = {subject: older}
                return Case(
                    cause=f"{subject}-api-removed",
                    summary=summary,
                    torch=limit.get("torch", ""),
                    cuda=limit.get("cuda", ""),
                )
    return None


def _find_pasted_error(log: Log, known: list[Hit]) -> Hit | None:
    """Find a compiler's message that was pasted without its file, if old sources are known to give it."""
    for line in islice(_find_error_lines(log, known), _ERROR_LINES):
        if pattern(reading_rules()["errors"]["bare"]).match(log.dense, line):
            case = _choose_hint(log, line, log.dense[line : line + _FIRST_ERROR])
            if case.mended_by == "port" or case.cause != "source-error":
                return Hit(case=case, start=line, end=line, values={})
    return None


def _blame_library(error: _CompilerError) -> Hit:
    """Explain a first error that lies in a file that is not the project's."""
    for row in reading_rules()["in_library"]:
        if pattern(row["file"]).search(error.place) and pattern(row["error"]).match(error.message):
            advice = {key: value for key, value in row.items() if key not in ("file", "error")}
            return Hit(case=Case(**advice), start=error.start, end=error.start, values={})
    return _inconclusive("in_torch" if error.in_torch else "in_header", error.start)


def _find_harmless_error(log: Log, known: list[Hit]) -> list[Hit]:
    line = next(_find_error_lines(log, known), None)
    return [] if line is None else [_inconclusive("passed", line)]


def _find_unknown_failure(log: Log, progress: _Progress, known: list[Hit], general: list[Hit]) -> Hit | None:
    """Find the first message that no specific signature explains. A general one may still give its cause."""
    general = [hit for hit in general if not progress.survived(hit.start)]
    harmless = {hit.start for hit in known if not hit.case.weak}
    for found in pattern(reading_rules()["errors"]["other"]).finditer(log.dense):
        if not progress.survived(found.start()) and harmless.isdisjoint(range(found.start(), found.end() + 1)):
            beside = (hit for hit in general if abs(hit.start - found.start()) < _SAME_MESSAGE)
            return next(beside, _inconclusive("message", found.start()))
    if general:
        return general[0]
    if pasted := _find_pasted_error(log, known):
        return pasted
    if progress.failures:
        return _inconclusive("cut_off", progress.failures[-1])
    lines = (
        line for start in dict.fromkeys([progress.last_success, 0]) for line in _find_error_lines(log, known, start)
    )
    return next((_inconclusive("message", line) for line in lines), None)


def _inconclusive(kind: str, offset: int) -> Hit:
    return Hit(case=Case(cause="inconclusive", **reading_rules()["unknown"][kind]), start=offset, end=offset, values={})
