"""Fit a folder's sources to a stack: plan the edits, and write them."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from provisioner.errors import BadInput
from provisioner.extensions.targets import empty_submodules
from provisioner.port.plan import Port, plan_port
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked
from provisioner.project.project import Project, nearest_project
from provisioner.project.transaction import Transaction
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version
from provisioner.workflows.context import working_in


@dataclass(frozen=True, kw_only=True)
class Ported:
    base: Path
    """What the paths of `port` are relative to."""
    stacks: Sequence[Stack]
    port: Port


def port(
    path: Path, *, torch: Version = (), cuda: Version = (), platforms: Sequence[str] = (), write: bool = False
) -> Ported:
    """Plan the edits, and write them if asked. Versions that are not given come from the project at `path`, or here."""
    folder = Path(os.path.expanduser(path)).resolve()
    if folder.name in ("setup.py", "pyproject.toml") and folder.is_file():
        folder = folder.parent
    if not folder.is_dir():
        why = "is not a folder" if folder.exists() else "does not exist"
        raise BadInput(f"{path} {why}", fix="give the folder that holds the sources")
    # The last run may have started in any folder above. What it left half done is undone before anything is read.
    for above in map(_holder, (folder, *folder.parents)):
        if Transaction(above).unfinished:
            with working_in(above, dry_run=not write):
                pass
    project = nearest_project(folder) or nearest_project()
    locked = Locked.read(project) if project else None
    stacks = [
        replace(stack, torch=torch or stack.torch, cuda=cuda or stack.cuda) for stack in _stacks(locked, platforms)
    ]
    base = _base(folder, locked)
    inside = "" if base == folder else f"{folder.relative_to(base).as_posix()}/"
    with working_in(_holder(base)) if write else nullcontext():
        plan = plan_port(base, *stacks, folder=inside)
        if write and plan.files:
            with Transaction(_holder(base)) as transaction:
                for name, file in plan.files.items():
                    transaction.write(name, file.data, was=file.source.data)
    return Ported(base=base, stacks=stacks, port=replace(plan, findings=[*plan.findings, *empty_submodules(folder)]))


def _holder(folder: Path) -> Project:
    """Treat a folder as a project, so that its lock and journal lie where a project's would."""
    return Project(folder / "pixi.toml")


def _stacks(locked: Locked | None, platforms: Sequence[str]) -> list[Stack]:
    if not locked:
        return [Stack(platform=platform) for platform in platforms or [host_platform()]]
    any_locked = locked.stack(next(iter(locked.plans)))
    return [
        locked.stack(platform) if platform in locked.plans else replace(any_locked, platform=platform, gcc=())
        for platform in platforms or locked.plans
    ]


def _base(folder: Path, locked: Locked | None) -> Path:
    """Choose where paths start: in a repository or project the current folder, so that `| git apply` works."""
    here = Path.cwd().resolve()
    in_project = locked is not None and here.is_relative_to(locked.project.root)
    in_repository = any(os.path.exists(above / ".git") for above in (here, *here.parents))
    return here if folder.is_relative_to(here) and (in_project or in_repository) else folder
