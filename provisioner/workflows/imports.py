"""Check that an environment provides what the repository's code imports."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner import process
from provisioner.findings import Finding
from provisioner.install.installed import python_in
from provisioner.machine.probe import probe_imports
from provisioner.project.locked import Locked
from provisioner.repairs import with_repair
from provisioner.rules.known_packages import KnownPackages
from provisioner.scan.imports import Code
from provisioner.scan.package import Package
from provisioner.scan.repository import folder_of
from provisioner.scan.tree import Tree
from provisioner.state import read_note, write_note

if TYPE_CHECKING:
    from provisioner.requirements.repository import FittedRepository

log = logging.getLogger(__name__)

_SHOWN = 12


def missing_imports(locked: Locked, prefix: Path) -> dict[str, str]:
    """Return each module that nothing provides, with the first place that imports it.

    What the recorded extensions provide is checked by their builds.
    """
    tree, cache = Tree(locked.project.root), str(prefix / "provision" / "imports.json")
    remembered = read_note(cache) or {}
    before = dict(remembered)
    imports = Code(tree, remembered, tree.submodules).outside_imports()
    if remembered != before:
        write_note(cache, remembered)
    places = {found.module: found.place for found in imports if found.module != "__main__"}
    if not places:
        return {}
    environ = process.without_clone(os.environ)
    results = probe_imports(python_in(prefix), list(places), environ, timeout=60, find_only=True)
    missing = [module for module, result in results.items() if result.missing]
    if errors := [result.error for result in results.values() if result.error and not result.missing]:
        log.warning("not all of the repository's imports are checked: %s", errors[0])
    provided = set()
    for extension in locked.settings.extensions if missing else ():
        provided |= {extension.name.replace("-", "_")}
        provided |= Package(tree, folder).modules if (folder := folder_of(extension)) else set()
    return {module: places[module] for module in missing if module.lower() not in map(str.lower, provided)}


def unprovided_findings(fitted: "FittedRepository") -> list[Finding]:
    """Warn, before anything is installed, of the entry points' imports that nothing is known to provide."""
    settings, undeclared = fitted.settings, fitted.repository.undeclared
    rows = fitted.locking.record.requirements
    got = [*(each.name for each in rows if each.status != "left-out"), *(each.name for each in settings.extensions)]
    families = {package.name if (package := settings.known.named(name)) else name for name in got}
    lost = {each.name for each in rows if each.status == "left-out"} - families
    imports = undeclared.unprovided(settings.entry_points, families, without=lost) if settings.entry_points else []
    return import_findings({each.module: each.place for each in reversed(imports)}, settings.known)


def import_findings(places: Mapping[str, str], known: KnownPackages) -> list[Finding]:
    """Return a warning for the missing modules, if any. Its repair adds only packages that our table knows."""
    missing = list(places)
    if not missing:
        return []
    lines = [f"{places[module]}: {module}" for module in missing[:_SHOWN]]
    lines += [f"and {', '.join(missing[_SHOWN:])}"] if missing[_SHOWN:] else []
    providers = {module: known.providing(module) for module in missing}
    unknown = ", ".join(module for module, package in providers.items() if not package or package.forks_of)
    finding = Finding(
        cause="import-unprovided",
        severity="warning",
        summary="the repository imports modules that nothing provides",
        evidence="\n".join(lines),
        fix=unknown
        and f"for {unknown}, see the repository's instructions: it may be its own code, or part of an older Python, "
        "and a package of that name may be a stranger's",
    )
    packages = [package for package in providers.values() if package and not package.forks_of]
    return [with_repair(finding, known.to_add(packages) if packages else None)]
