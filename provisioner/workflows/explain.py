"""provision explain: name a log's cause, and settle it with what this folder, a project or a Python shows."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner.errors import ProvisionError
from provisioner.explain.causes import Explanation, examine
from provisioner.explain.situation import Surroundings
from provisioner.findings import Finding, errors
from provisioner.process import quote
from provisioner.project.manifest import Manifest
from provisioner.project.project import nearest_project
from provisioner.rules.known_packages import ON_INDEX, known_packages
from provisioner.rules.tables import causes
from provisioner.scan.package import Package
from provisioner.text import plain_text

if TYPE_CHECKING:
    from provisioner.machine.survey import Machine

_BYPASSES_LOCK = re.compile(r"\b(?:pip3?|conda|mamba|uv)\b|--python\b|provision create|(?:re)?install ")
_IMPORT_FAULT = re.compile(r"(?m)^(?:ModuleNotFoundError|ImportError|AttributeError: module)\b.*")
_MISSING = re.compile(r"No module named ['\"]?(\w+)(\.?)")
_NOT_FOUND = re.compile(
    r"(?i)\b([a-z][\w-]+)['\"`]? (?:package |module )?(?:is |was )?not (?:found|installed|available)"
)
_OF_TORCH = ("torch-missing", "torch-cpu-only", "torch-too-old-for-gpu", "torch-import-failed")
_READ_BYTES = 200_000


def explain(log: bytes, python: str | None) -> Explanation:
    text = plain_text(log[-_READ_BYTES:] if log[:1].isascii() else log)
    here = Surroundings(has_package=Package.at(Path.cwd()).is_buildable)
    if python is None:
        explanation = examine(log, here=here)
        return replace(explanation, findings=_for_nearest_project(explanation.findings, text))
    from provisioner.workflows.doctor import doctor

    diagnosis = doctor(python, timeout=60)
    explanation = examine(log, here=replace(here, python=str(diagnosis.machine.python.executable), exists=_is_there))
    if explanation.clean_success or not (explanation.findings and text.strip()):
        return explanation
    return replace(explanation, findings=_settle(explanation.findings, text, diagnosis.machine, diagnosis.findings))


def _is_there(path: str) -> bool:
    return os.path.isfile(path) or Package.at(Path(path)).is_buildable


def _settle(read: Sequence[Finding], text: str, machine: "Machine", seen: Sequence[Finding]) -> list[Finding]:
    """Put what doctor has `seen` in place of what was `read` in the log, where it is the same fault or its cause."""
    first = read[0]
    is_unknown = first.cause == "inconclusive" or first.summary.startswith("most likely")
    is_environments = (
        is_unknown or first.cause not in causes() or causes()[first.cause].mended_by in ("toolchain", "stack")
    )
    of_torch = [each for each in errors(seen) if each.cause in _OF_TORCH]
    if of_torch and (is_environments or first.cause in _OF_TORCH):
        return [_from_machine(of_torch[0], first)]
    misfits = {
        each.name: found
        for each in machine.extensions
        for found in seen
        if found.summary.startswith(f"{each.name} {each.version} ")
    }
    words = set(re.findall(r"\w+", text.lower()))
    named = [
        misfits[each.name]
        for each in machine.extensions
        if each.name in misfits and not words.isdisjoint(map(str.lower, (each.name.replace("-", "_"), *each.modules)))
    ]
    is_build = "provision fix" not in first.fix and re.search(r"setup\.py|running build|ninja|nvcc", text)
    if named and not is_build:
        return [_from_machine(each, first) for each in named]
    if absent := _absent_package(text, machine, first):
        return [absent]
    if first.cause == "inconclusive" and (likely := errors(seen) if is_build else list(misfits.values())):
        guessed = (replace(each, summary=f"most likely, {each.summary}") for each in likely[:3])
        return [_from_machine(each.with_fix(first.fix) if is_build else each, first) for each in guessed]
    return list(read)


def _from_machine(seen: Finding, read: Finding) -> Finding:
    line = read.evidence.partition("\n")[0]
    return replace(seen, severity="error", evidence="\n".join(filter(None, [line, seen.evidence])))


def _absent_package(text: str, machine: "Machine", read: Finding) -> Finding | None:
    """Find the true source of a package that the log misses and this Python lacks."""
    from provisioner.requirements.undeclared import undeclared_in

    present = {module for each in machine.extensions for module in each.modules} | set(machine.packages)
    missing = [name for name, _ in _MISSING.findall(text)[-1:]]
    for name in [*missing, *_NOT_FOUND.findall(text)[:5] * (read.cause == "inconclusive")]:
        row, repair = known_packages().special(name), undeclared_in(Path.cwd()).repair_for(name, "")
        target = os.path.join(".", repair.target) if repair and repair.action == "record" else ""
        target = target or (row.name if row and not row.forks_of else "")
        if target and present.isdisjoint((name, row.name if row else "")):
            python = machine.python.executable
            found = Finding(
                cause="package-not-installed",
                summary=f"{name} is not installed in {python}",
                evidence=f"pip would not get it: {ON_INDEX[row.on_index]}" if row and row.on_index else "",
                fix=quote(["provision", "build", "--python", python, target]),
            )
            return _from_machine(found, read)
    return None


def _for_nearest_project(findings: Sequence[Finding], text: str) -> list[Finding]:
    """Fit the advice for a traceback to a project, where pip would bypass the lock."""
    settings = None
    with suppress(ProvisionError):
        project = nearest_project() if "Traceback (most recent call last)" in text else None
        settings = Manifest.read(project).settings if project else None
    if not settings or "setup.py" in text:
        return list(findings)
    last = [*_IMPORT_FAULT.findall(text)][-1:]
    missing = _MISSING.search("".join(last))
    # Where only a part is missing, the package is there, and may be the repository's own.
    package = settings.known.providing(missing[1]) if missing and not missing[2] else None
    fix = settings.known.to_add([package]).command if package and not package.forks_of else "provision fix"
    return [each.with_fix(fix) if last or _BYPASSES_LOCK.search(each.fix) else each for each in findings]
