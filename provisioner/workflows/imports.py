"""Whether an environment provides what the repository's code imports."""

import logging
from collections.abc import Mapping
from pathlib import Path

from provisioner import process
from provisioner.findings import Finding
from provisioner.install.installed import python_in
from provisioner.project.locked import Locked
from provisioner.rules.known_packages import is_only_in_git, package_of
from provisioner.scan.imports import outside_imports
from provisioner.scan.package import Package
from provisioner.scan.repository import folder_of
from provisioner.scan.tree import Tree
from provisioner.state import read_note, write_note

log = logging.getLogger(__name__)

_SHOWN = 12
# It finds modules without importing them, those of that Python's standard library too.
_FIND = "import importlib.util as u, sys; print('missing:', *[m for m in sys.argv[1:] if not u.find_spec(m)])"


def missing_imports(locked: Locked, prefix: Path) -> dict[str, str]:
    """Each with its first place. What the recorded extensions provide is checked by their builds."""
    tree, cache = Tree(locked.project.root), str(prefix / "provision" / "imports.json")
    remembered = read_note(cache) or {}
    before = dict(remembered)
    imports = outside_imports(tree, remembered, tree.submodules)
    if remembered != before:
        write_note(cache, remembered)
    places = {found.module: found.place for found in imports if found.module != "__main__"}
    if not places:
        return {}
    answer = process.run([python_in(prefix), "-B", "-I", "-c", _FIND, *places], timeout=60)
    if not answer.ok:
        log.warning("the repository's imports are not checked: the environment's Python ended with %d", answer.code)
    missing = answer.output.rpartition("missing:")[2].split() if answer.ok else []
    provided = set()
    for extension in locked.settings.extensions if missing else ():
        provided |= {extension.name.replace("-", "_")}
        provided |= Package(tree, folder).modules if (folder := folder_of(extension)) else set()
    return {module: places[module] for module in missing if module.lower() not in map(str.lower, provided)}


def import_findings(places: Mapping[str, str]) -> list[Finding]:
    missing = list(places)
    if not missing:
        return []
    lines = [f"{places[module]}: {module}" for module in missing[:_SHOWN]]
    lines += [f"and {', '.join(missing[_SHOWN:])}"] if missing[_SHOWN:] else []
    return [
        Finding(
            cause="import-unprovided",
            severity="warning",
            summary="the repository imports modules that nothing provides",
            evidence="\n".join(lines),
            fix=advice(missing),
        )
    ]


def advice(modules: list[str]) -> str:
    """Say how to add the modules' packages. The command names only those that our table knows."""
    packages = dict.fromkeys(filter(None, map(package_of, modules)))
    in_git = [module for module in modules if is_only_in_git(module)]
    unknown = [module for module in modules if not package_of(module) and module not in in_git]
    lines = [process.quote(["provision", "add", "--pypi", *packages])] if packages else []
    if in_git:
        lines.append(f"for {', '.join(in_git)}, give `provision add --extension` the git URL")
    if unknown:
        lines.append(
            f"for {', '.join(unknown)}, see the repository's instructions: it may be its own code, or part of an older "
            "Python, and a package of that name may be a stranger's"
        )
    return "\n".join(lines)
