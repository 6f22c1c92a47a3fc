"""Fit the advice for a traceback to a project, where pip would bypass the lock."""

import re
from collections.abc import Sequence

from provisioner.errors import ProvisionError
from provisioner.findings import Finding
from provisioner.project.manifest import Manifest
from provisioner.project.project import nearest_project
from provisioner.text import plain_text

_BYPASSES_LOCK = re.compile(r"\b(?:pip3?|conda|mamba|uv)\b|--python\b|provision create|(?:re)?install ")
_IMPORT_FAULT = re.compile(r"(?m)^(?:ModuleNotFoundError|ImportError|AttributeError: module)\b.*")


def for_nearest_project(findings: Sequence[Finding], log: bytes) -> list[Finding]:
    text = plain_text(log[-200_000:] if log[:1].isascii() else log)
    try:
        project = nearest_project() if "Traceback (most recent call last)" in text else None
        settings = Manifest.read(project).settings if project else None
    except ProvisionError:
        settings = None
    if not settings or "setup.py" in text:
        return list(findings)
    last = [*_IMPORT_FAULT.findall(text)][-1:]
    missing = re.search(r"No module named '([\w]+)'", "".join(last))
    package = settings.known.providing(missing[1]) if missing else None
    fix = settings.known.to_add([package]).command if package and not package.forks_of else "provision fix"
    return [each.with_fix(fix) if last or _BYPASSES_LOCK.search(each.fix) else each for each in findings]
