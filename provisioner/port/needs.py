"""Find what a project's sources and metadata ask of a stack. Nothing of the project is run."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from provisioner.port.occurrences import Survey, survey
from provisioner.port.table import Rule
from provisioner.rules.stack import COMPANIONS, Need, Stack, Subject
from provisioner.rules.versions import Span
from provisioner.scan.metadata import read_folder
from provisioner.scan.pip_file import INVALID, Entry
from provisioner.scan.python import PythonFile
from provisioner.scan.source import EVERYWHERE, LINUX, WINDOWS, Systems
from provisioner.scan.specs import Limit, conda_limits, index_limits, marker_systems, pip_limits, version_limits
from provisioner.scan.tree import Tree

# Markers that test Python's version are judged with this one, or the nearest that the project allows.
_USUAL_PYTHON = (3, 12)


def declared_needs(tree: Tree) -> list[Need]:
    """From the files at the top of the project, the ones that pin most exactly first."""
    entries = [entry for entry in read_folder(tree) if not entry.extra]
    for entry in entries:
        if entry.text == INVALID:
            tree.name_unread(entry.path, INVALID)
    stated = [(entry, limit) for entry in entries for limit in _limits(entry)]
    python: tuple[int, ...] = _USUAL_PYTHON
    for _, (subject, allowed, _) in reversed(stated):
        if subject == "python" and python not in allowed:
            python = (*(allowed.high if allowed.above(python) else allowed.low), 0)[:2]
    return [
        _need(entry.path, entry.line, systems, subject, f"it asks for {words}", allowed)
        for entry, (subject, allowed, words) in stated
        if (systems := marker_systems(entry.text.partition(";")[2], python))
    ]


def _limits(entry: Entry) -> Iterator[Limit]:
    text = entry.text.partition(";")[0].strip()
    match entry.kind:
        case "python":
            yield from version_limits("python", text, f"Python {text}")
        case "pip" | "build" | "constraint":
            yield from pip_limits(text)
        case "conda":
            yield from conda_limits(text)
        case "index" | "extra-index" | "find-links":
            yield from index_limits(text)


def scan(root: Path, skip: Collection[str] = (), folders: Iterable[str] = ()) -> list[Need]:
    """One need for each distinct limit: first those that break a build, then the versions that the project declares.

    `skip` holds project-relative paths of files that are not to be read. `folders` holds those of extensions that
    are built wherever they lie, as under third_party.
    """
    tree = Tree(root, skip)
    tops = ["", *(f"{folder.rstrip('/')}/" for folder in folders if folder not in ("", "."))]
    paths = [path for top in tops for path in tree.own_files(top)]
    needs = _needs(survey(tree, paths, Stack(), _sets_a_limit))
    declared = [replace(need, declared=True) for need in declared_needs(tree)]
    return _distinct([*needs, *_companions(tree, paths), *declared])


def _sets_a_limit(rule: Rule) -> bool:
    return rule.effect == "breaks" and (rule.subject is not None or rule.kind == "architectures")


def _needs(found: Survey) -> list[Need]:
    needs: list[Need] = []
    floors: dict[object, Need] = {}
    for place in found.occurrences:
        rule = place.rule
        if rule.subject and place.systems and (rule.package or place.path not in found.left_over):
            need = _need(place.path, place.line, place.systems, rule.subject, place.why, rule.allowed, rule.package)
            if rule.kind == "architectures" and rule.allowed.low:
                key = (place.path, place.systems)
                floors[key] = max(floors.get(key, need), need, key=lambda floor: floor.allowed.low)
            else:
                needs.append(replace(need, liftable=bool(place.changes)))
    return [*needs, *floors.values()]


def _companions(tree: Tree, paths: Iterable[str]) -> Iterator[Need]:
    """Find the first top-level import of torchvision, and of torchaudio."""
    missing = list(COMPANIONS)
    for path in paths:
        source = tree.read(path) if missing and path.endswith(".py") else None
        if not source or not any(name in source.text for name in missing):
            continue
        file = PythonFile(source)
        texts, top_level = file.texts or [], set(file.module.body if file.module else ())
        imports = {text.value.partition(".")[0]: text for text in reversed(texts) if text.node in top_level}
        for name in list(missing):
            if (text := imports.get(name)) and not getattr(text.node, "level", 0):
                missing.remove(name)
                yield _need(
                    path, text.line, EVERYWHERE, "package", "it is imported, and has to match torch", package=name
                )


def _need(
    path: str, line: int, systems: Systems, subject: Subject, why: str, allowed: Span = Span(), package: str = ""
) -> Need:
    return Need(
        subject=subject,
        allowed=allowed,
        package=package,
        linux_only=systems == LINUX,
        windows_only=systems == WINDOWS,
        why=why,
        path=path,
        line=line,
    )


def _distinct(needs: Iterable[Need]) -> list[Need]:
    """One need of each limit, for every system on which any applies: the first that no edit lifts, or the first."""
    chosen: dict[object, Need] = {}
    for need in needs:
        key = (need.subject, need.allowed, need.package)
        kept = chosen.setdefault(key, need)
        chosen[key] = replace(
            need if kept.liftable and not need.liftable and not need.declared else kept,
            linux_only=kept.linux_only and need.linux_only,
            windows_only=kept.windows_only and need.windows_only,
        )
    return list(chosen.values())
