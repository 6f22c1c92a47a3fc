"""Plan the edits that fit a folder's sources to a stack, and list what is left to do. Nothing is written or run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from provisioner.findings import Finding, errors_first
from provisioner.port import diff
from provisioner.port.edits import Change, Occurrence
from provisioner.port.occurrences import survey
from provisioner.port.table import Rule, system_of
from provisioner.rules.stack import Stack
from provisioner.scan.source import EVERYWHERE, SourceFile
from provisioner.scan.tree import Tree
from provisioner.text import counted

_SHOWN = 5


@dataclass(frozen=True, order=True)
class Edit:
    file: str
    line: int
    rule: str


@dataclass(frozen=True)
class PortedFile:
    source: SourceFile
    changes: Sequence[Change]

    @property
    def data(self) -> bytes:
        return diff.apply(self.source.data, self.changes)


@dataclass(frozen=True, kw_only=True)
class Port:
    files: dict[str, PortedFile]
    mended: Sequence[Occurrence]
    findings: list[Finding]
    """What has no safe edit. It is an error in a file that the build surely reads."""

    @property
    def edits(self) -> list[Edit]:
        return sorted({Edit(place.path, place.line, place.rule.id) for place in self.mended})

    @property
    def summary(self) -> str:
        return f"{counted(len(self.edits), 'edit')} in {counted(len(self.files), 'file')}"

    def diff(self) -> bytes:
        return b"".join(diff.unified(path, file.source.data, file.changes) for path, file in self.files.items())

    def advice(self, command: str, *, limits: bool = True) -> list[Finding]:
        """Return a warning if porting would mend something, with `command` as its fix.

        Without `limits`, it leaves out the rules about versions, which the scan reports as needs.
        """
        firsts: dict[str, Occurrence] = {}
        for place in self.mended:
            if place.rule.effect != "harmless" and (limits or not place.rule.subject):
                firsts.setdefault(place.rule.id, place)
        evidence = "\n".join(f"{place.path}:{place.line}: {place.why}" for place in list(firsts.values())[:_SHOWN])
        verb = "do" if any(place.rule.effect == "breaks" for place in firsts.values()) else "may"
        summary = f"the sources {verb} not fit this stack, and porting mends that with {self.summary}"
        finding = Finding(cause="port-available", severity="warning", summary=summary, evidence=evidence, fix=command)
        return [finding] if firsts else []


def plan_port(root: Path, *stacks: Stack, folder: str = "", building: str | None = None) -> Port:
    """Plan the edits for all of `stacks` at once. Paths are relative to `root`.

    `folder`, with a final slash, is the part to port. `building`, likewise, is the one extension whose findings count.
    """
    tree = Tree(root, warn=False)
    tops = [folder, *(top for top in tree.extension_folders() if top.startswith(folder))]
    paths = [path for top in dict.fromkeys(tops) for path in tree.own_files(top)]
    sources: dict[str, SourceFile] = {}
    mended: list[Occurrence] = []
    reworded: dict[tuple[str, int], None] = {}
    left: dict[tuple[str, str], tuple[bool, dict[object, Occurrence]]] = {}
    for stack in stacks:
        found = survey(tree, paths, stack, partial(_may_need_edit, stack))
        sources |= found.files
        systems = {system_of(stack)} if stack.platform else EVERYWHERE
        for place in found.occurrences:
            rule = place.rule
            # git does not patch through a link, and what the link names is ported under its own path.
            if not rule.applies(stack) or not place.possible & systems or (root / place.path).is_symlink():
                continue
            if place.changes:
                mended.append(place)
            if place.changes and place.quoted:
                reworded[place.path, place.line] = None
            elif not place.changes and place.systems & systems and found.counts_for(place.path, building):
                key = ("" if place.path in found.left_over else place.path, rule.id)
                was_fatal, places = left.get(key, (False, {}))
                places.setdefault((place.path, place.line), place)
                fatal = _surely_breaks(place, stack) and found.is_built(place.path, building)
                left[key] = (was_fatal or fatal, places)
    files = {path: PortedFile(sources[path], changes) for path, changes in sorted(_changes_by_file(mended).items())}
    findings = [_report_unmended(list(places.values()), fatal) for fatal, places in left.values()]
    findings += [_report_unread(path, why) for path, why in tree.unread.items() if path.startswith(folder)]
    findings += [_report_changed_message(list(reworded))] if reworded else []
    return Port(files=files, mended=mended, findings=errors_first(findings))


def _may_need_edit(stack: Stack, rule: Rule) -> bool:
    return not rule.package and rule.applies(stack) and rule.may_edit(stack)


def _surely_breaks(place: Occurrence, stack: Stack) -> bool:
    rule = place.rule
    # A quoted `long` that stays, among others that change, could give a wrong size without a compiler's error.
    is_reached = place.quoted or not place.in_macro
    return rule.effect == "breaks" and is_reached and (rule.is_sure(stack) or rule.subject != "python")


def _changes_by_file(places: Iterable[Occurrence]) -> dict[str, list[Change]]:
    by_file: dict[str, dict[Change, None]] = {}
    seen = set()
    for place in places:
        # All of a script's architectures share one long tuple of changes.
        if id(place.changes) not in seen:
            seen.add(id(place.changes))
            by_file.setdefault(place.path, {}).update(dict.fromkeys(place.changes))
    return {path: list(_drop_overlaps(changes)) for path, changes in by_file.items()}


def _drop_overlaps(changes: Iterable[Change]) -> Iterator[Change]:
    """Sort changes, and drop overlapping ones. Where two stacks want different standards, the newer stays."""
    by_range: dict[tuple[int, int], list[Change]] = {}
    for change in changes:
        by_range.setdefault((change.start, change.end), []).append(change)
    reached = 0
    for (start, end), rivals in sorted(by_range.items()):
        if start >= reached:
            yield from rivals if start == end else [max(rivals)]
            reached = end


def _report_unmended(places: Sequence[Occurrence], fatal: bool) -> Finding:
    first = places[0]
    problem, _, advice = first.why.partition("; ")
    evidence = [f"also {place.path}:{place.line}: {place.found}" for place in places[1 : 1 + _SHOWN]]
    if len(places) > 1 + _SHOWN:
        evidence.append(f"and {counted(len(places) - 1 - _SHOWN, 'more line')}")
    why_not = "a macro makes a string or a name of it" if first.quoted else "no edit is known to be safe"
    evidence.append(why_not + ("" if fatal else "; the build may not need this code"))
    return Finding(
        cause=first.rule.cause,
        severity="error" if fatal else "warning",
        summary=f"{first.path}:{first.line}: {problem}",
        evidence="\n".join(evidence),
        fix=advice,
    )


def _report_unread(path: str, why: str) -> Finding:
    return Finding(cause="source-unread", severity="warning", summary=f"{path} is not read, so it is not ported: {why}")


def _report_changed_message(places: Sequence[tuple[str, int]]) -> Finding:
    first, *others = (f"{path}:{line}" for path, line in places)
    summary = f"{first}: a macro quotes this call, so its message shows the call as it is ported"
    return Finding(
        cause="port-changes-text",
        severity="warning",
        summary=summary,
        evidence="\n".join(f"also {place}" for place in others),
    )
