"""Tell what was made in this folder from what came with a clone, and keep writes inside the project."""

import os
from contextlib import suppress
from pathlib import Path

from provisioner.errors import BadInput
from provisioner.folders import environments_are_detached
from provisioner.portable.plan import TOOLKIT_CHOICE, read_cache
from provisioner.project.project import Project


def identity(root: Path, anchor: Path) -> str:
    """Identify a file by its inode and change time, which no clone, archive or copy can repeat."""
    status = anchor.lstat()
    return f"{root.stat().st_ino}-{status.st_ino}-{status.st_ctime_ns}"


def note_installed_here(project: Project) -> None:
    if not was_installed_here(project):
        anchor = project.state / "anchor"
        anchor.touch()
        (project.state / "installed-here").write_text(identity(project.root, anchor), encoding="ascii")


def was_installed_here(project: Project) -> bool:
    """Return whether the user has run `install` in this very folder, and so has chosen to trust it."""
    note = project.state / "installed-here"
    with suppress(OSError):
        return note.is_file() and note.read_bytes() == identity(project.root, project.state / "anchor").encode()
    return False


def is_inside(root: Path, path: Path) -> bool:
    """Return whether a path, with its links followed, is one of the project's own files. git's files are not."""
    top, real = Path(os.path.realpath(root)), Path(os.path.realpath(path))
    return real.is_relative_to(top) and not any(
        part.lower().rstrip(". ") in (".git", "git~1") for part in real.relative_to(top).parts
    )


def refuse_outside(root: Path, name: str, *, fix: str = "") -> None:
    if not is_inside(root, root / name):
        raise BadInput(
            f"{name} leads out of the project, so provision will not write there",
            cause="link-leaves-project",
            evidence=f"with links followed it is {os.path.realpath(root / name)}",
            fix=fix or "remove the link, or replace it with a copy of what it leads to",
        )


def secure_state(project: Project) -> None:
    """Before anything is written under .pixi, refuse or remove what a clone could have put there to misdirect it."""
    pixi = project.root / ".pixi"
    if not os.path.lexists(pixi):
        return
    _refuse_links(project, pixi)
    own = was_installed_here(project)
    for path in project.state.glob("*") if own else project.state.rglob("*"):
        if path.is_symlink() and not (is_inside(project.state, path) or (own and path.is_dir())):
            path.unlink()
    # `create --toolkit` saves its choice before any install. A clone can bring a program only inside itself.
    for choice in () if own else project.state.rglob(TOOLKIT_CHOICE):
        if choice.is_file() and not _is_elsewhere(project, read_cache(str(choice))):
            choice.unlink()


def installed_for(project: Project, prefix: Path) -> bool:
    """Return whether pixi's own records say that an environment is this project's."""
    records = prefix / "conda-meta"
    with suppress(OSError, TypeError, LookupError):
        note = records / "pixi_env_prefix"
        if note.is_file() and Path(os.fsdecode(note.read_bytes())).is_relative_to(project.root / ".pixi"):
            return True
        return (records / "pixi").is_file() and project.manifest.samefile(
            read_cache(str(records / "pixi"))["manifest_path"]
        )
    return False


def _refuse_links(project: Project, pixi: Path) -> None:
    """Refuse links that lead out of .pixi, unless pixi has already installed this project at their end."""
    prefix = project.prefix
    # Only records outside the project count, since a clone can bring any inside it.
    if not (_is_elsewhere(project, str(prefix)) and installed_for(project, prefix)):
        fix = "remove the link; to use another disk: pixi config set --global detached-environments FOLDER"
        refuse_outside(project.root, ".pixi", fix=fix)
        # pixi itself makes `envs` a link to detached environments, and does not follow it.
        if not is_inside(project.root, prefix) and not environments_are_detached(project.root):
            refuse_outside(project.root, f".pixi/envs/{project.stack_name}", fix=fix)
    for entry in pixi.iterdir():
        if entry.name not in ("envs", "config.toml") and not is_inside(pixi, entry):
            refuse_outside(project.root, f".pixi/{entry.name}")


def _is_elsewhere(project: Project, path: object) -> bool:
    return (
        isinstance(path, str) and os.path.isabs(path) and not Path(os.path.realpath(path)).is_relative_to(project.root)
    )
