"""Name the cause of a failed build or import from its log."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from provisioner.explain.advice import finding_for
from provisioner.explain.fallbacks import (
    CompilerError,
    error_lines,
    library_error,
    read_through,
    source_error,
    unexplained_errors,
    unknown_before_success,
    unknown_failure,
)
from provisioner.explain.log import Log
from provisioner.explain.signatures import Hit, reading, search
from provisioner.findings import Finding, errors_first

_SAME_FAULT = 2000
_SAME_LINE = 40


def import_failure(error: str) -> Finding | None:
    """The cause and the by-hand fix of an exception from importing torch or a part of it; None for an unknown one."""
    # The frame tells the signatures that torch itself failed, and not an extension.
    log = Log(f'File "site-packages/torch/__init__.py", line 1, in <module>\n{error[:2000]}')
    hits = sorted((hit for hit in search(log) if hit.case.cause), key=lambda hit: (not hit.certain, hit.case.general))
    return finding_for(log, hits[0], commands=False) if hits else None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    findings: list[Finding]
    clean_success: bool = False
    """Whether the log ends in a successful build and has no error line, not even a harmless one."""


def explain(log: str | bytes) -> list[Finding]:
    """The faults that a log shows, the likeliest cause first. A successful build gives warnings at most.

    Raises BadInput for a binary file, or one over the size limit.
    """
    return examine(log).findings


def examine(log: str | bytes, *, commands: bool = True) -> Explanation:
    """`commands=False` is for a build that provision ran itself: its fixes then suggest no other way to run it."""
    text = Log(log)
    matched, progress = read_through(text)
    known, general = [hit for hit in matched if not hit.case.general], [hit for hit in matched if hit.case.general]
    advise = partial(finding_for, text, commands=commands)
    hits = [hit for hit in known if hit.case.cause]
    errors = [error for error in unexplained_errors(text) if not progress.survived(error.start)]
    certain = [hit for hit in hits if hit.certain]
    faults = [hit.start for hit in hits if hit.certain or (hit.case.weak and hit.start > progress.last_success)]
    faults += [hit.start for hit in general if hit.start > progress.last_success]
    faults += [error.start for error in errors]
    if progress.succeeded(faults) and next(error_lines(text, known, progress.last_success), None) is None:
        clean = not certain and next(error_lines(text), None) is None
        passed = _one_each(certain) or ([] if clean or progress.retried() else unknown_before_success(text, known))
        found = [_warning(advise(hit), "the build went on after this") for hit in passed]
        return Explanation(findings=found, clean_success=clean)

    hits = [hit for hit in hits if not progress.survived(hit.start)]
    proven = _one_each(hit for hit in hits if hit.certain)
    proven += [source_error(text, error) for error in errors if error.own][:1]
    if proven:
        return Explanation(findings=_effects_last([advise(hit) for hit in _one_each(proven)]))
    # A compiler error that nothing explains outweighs indirect signs, except one that is read from that error.
    weak = [hit for hit in hits if hit.case.weak and (not errors or _touches(hit, errors[0]))]
    weak.sort(key=lambda hit: hit.case.cause == "inconclusive")
    if weak:
        failure: Hit | None = weak[0]
    else:
        failure = library_error(errors[0]) if errors else unknown_failure(text, progress, known, general)
    if failure and failure.case.cause != "inconclusive":
        likely = advise(failure)
        return Explanation(findings=[replace(likely, summary=f"most likely, {likely.summary}")])
    others = _one_each(hit for hit in hits if hit.case.cause != "inconclusive")
    leads = [_warning(advise(hit), "this alone does not stop a build") for hit in others]
    if failure:
        return Explanation(findings=[advise(failure), *leads])
    return Explanation(findings=leads or [_no_error_line(text)])


def _touches(hit: Hit, error: CompilerError) -> bool:
    return hit.start - _SAME_LINE <= error.start < hit.end


def _one_each(hits: Iterable[Hit]) -> list[Hit]:
    """The first hit of each cause, or one just after it that gives more details."""
    first: dict[str, Hit] = {}
    for hit in hits:
        earlier = first.setdefault(hit.case.cause, hit)
        if hit.start - earlier.start < _SAME_FAULT and len(hit.values) > len(earlier.values):
            first[hit.case.cause] = hit
    return list(first.values())


def _effects_last(found: list[Finding]) -> list[Finding]:
    effects = {effect for finding in found for effect in reading()["explains"].get(finding.cause, ())}
    return errors_first(
        _warning(finding, "this may follow from the error above") if finding.cause in effects else finding
        for finding in found
    )


def _warning(finding: Finding, why: str) -> Finding:
    return replace(finding, severity="warning", evidence=f"{finding.evidence}\n{why}")


def _no_error_line(log: Log) -> Finding:
    trouble = next(error_lines(log, kind="trouble"), None)
    return Finding(
        cause="inconclusive",
        severity="warning",
        summary="no known cause fits this log, which stops before a build ends" if log.dense else "the log is empty",
        evidence="" if trouble is None else str(log.line(trouble)),
        fix="pass the whole output, with both streams: COMMAND > build.log 2>&1",
    )
