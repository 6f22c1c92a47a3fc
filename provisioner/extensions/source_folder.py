"""Find the folder to build, and its empty git submodules."""

import os
from dataclasses import replace
from pathlib import Path

from provisioner import process
from provisioner.errors import BadInput
from provisioner.findings import Finding
from provisioner.scan.package import Package
from provisioner.scan.tree import Tree

_BUILD_FILES = ("setup.py", "pyproject.toml")
_SHOWN = 5


def find_source(path: Path | None, project_root: Path | None = None, *, python: str | Path | None = None) -> Path:
    """Return the folder to build. With no path, the nearest one from the current folder up to the project's.

    `python` is that of --python, for the commands that are suggested.
    """
    flags = ["--python", python] if python else []
    start = Path(os.path.abspath(os.path.expanduser(path or ".")))
    if start.name in _BUILD_FILES and start.is_file():
        return start.parent
    if not os.path.isdir(start):
        why = "is not a folder" if os.path.exists(start) else "does not exist"
        raise BadInput(f"{path} {why}", fix="give the folder that holds the extension's setup.py or pyproject.toml")
    above = [folder for folder in start.parents if not path and project_root and folder.is_relative_to(project_root)]
    for folder in (start, *above):
        if Package.at(folder).is_buildable:
            return folder
    if empty := [finding for finding in empty_submodules(start) if not _has_files(start)]:
        raise BadInput.of([replace(empty[0], severity="error")])
    below = [file.rpartition("/") for file in Tree(start).all_files()]
    folders = dict.fromkeys(
        os.path.relpath(start / folder) for folder, _, name in below if folder and name == "setup.py"
    )
    nearest = sorted(folders, key=len)[:_SHOWN]
    run = process.quote(["provision", "run", *flags, "python", "SCRIPT"])
    raise BadInput(
        f"{start} has no setup.py, and no pyproject.toml that describes a package",
        fix="\n".join(process.quote(["provision", "build", *flags, folder]) for folder in nearest)
        or f"give the extension's folder; a script that compiles by itself needs only `{run}`",
    )


def empty_submodule_paths(source: Path) -> list[str]:
    """List the whole repository's empty submodules, since bindings often compile files from above their folder."""
    top = repository_of(source)
    empty, pending, seen = [], [top], {top.resolve()}
    while pending:
        folder = pending.pop()
        for path in sorted(Tree(folder).submodules):
            submodule = folder / path
            if not os.path.isdir(submodule):
                continue  # git and archives both leave a folder, so this entry has outlived its submodule.
            if not _has_files(submodule):
                empty.append(submodule.relative_to(top).as_posix() if submodule.is_relative_to(top) else path)
            elif submodule.resolve() not in seen:
                seen.add(submodule.resolve())
                pending.append(submodule)
    return empty


def empty_submodules(source: Path) -> list[Finding]:
    top, empty = repository_of(source), empty_submodule_paths(source)
    if not empty:
        return []
    update = process.quote(["git", "-C", top, "submodule", "update", "--init", "--recursive"])
    return [
        Finding(
            cause="submodule-missing",
            severity="warning",
            summary="a git submodule is empty" if len(empty) == 1 else f"{len(empty)} git submodules are empty",
            evidence=", ".join(empty),
            fix=update
            if (top / ".git").exists()
            else "get the sources with `git clone --recursive`: an archive has no submodules",
        )
    ]


def repository_of(source: Path) -> Path:
    """Return the top of the nearest repository that has files. An empty submodule may hold a .git of its own."""
    for folder in (source, *source.parents):
        if (os.path.exists(folder / ".git") or os.path.exists(folder / ".gitmodules")) and _has_files(folder):
            return folder
    return source


def _has_files(folder: Path) -> bool:
    return bool(set(os.listdir(folder)) - {".git"})
