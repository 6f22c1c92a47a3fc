"""The versions of torch, CUDA and Python that a project's own metadata names."""

from collections.abc import Iterator

from provisioner.rules.needs import Need
from provisioner.scan.common import SourceFile
from provisioner.scan.repo.entry import INVALID, Entry
from provisioner.scan.repo.files import read_folder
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
        SourceFile(path=entry.path, text="").need(entry.line, systems, subject, f"it asks for {words}", allowed)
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
