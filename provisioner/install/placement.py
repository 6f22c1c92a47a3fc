"""Where the environment goes. conda's gcc cannot link from a path with a space, so then it goes into pixi's cache."""

import logging
import re
from pathlib import Path
from typing import Any, cast

import tomlkit

from provisioner.errors import MachineLacks
from provisioner.folders import pixi_cache
from provisioner.pixi.runner import Pixi
from provisioner.pixi.text import ENVIRONMENT, read_text
from provisioner.portable.plan import WINDOWS
from provisioner.project.git_files import is_committed
from provisioner.project.project import MAX_MANIFEST_BYTES, Project
from provisioner.project.trust import refuse_outside, secure_state

log = logging.getLogger(__name__)


def usable(path: Path) -> bool:
    """Whether the path survives the unquoted uses that compilers and activation scripts make of it."""
    return bool(re.fullmatch(r"[\w.+~:\\/-]+" if WINDOWS else r"[\w.+@/-]+", str(path)))


def place_environment(pixi: Pixi) -> Path:
    project = Project(pixi.manifest)
    ignore_state(project)
    prefix = _ask(pixi)
    if not usable(prefix) and usable(pixi_cache("detached-environments", project.root)) and _detach(project):
        prefix = _ask(pixi)
        log.info("the project's path has a space or a special character, so the environment goes in %s", prefix)
    # pixi links to detached environments, and leaves that link as it is when the project has moved.
    link = project.root / ".pixi" / "envs"
    if link.is_symlink() and link.resolve() != prefix.parent.resolve():
        link.unlink()
    # Microsoft's compiler copes, so on Windows there is no reason to stop.
    if not usable(prefix) and not WINDOWS:
        raise MachineLacks(
            f"nothing would build in {prefix}",
            cause="space-in-path",
            evidence="conda's gcc cannot link from a path with a space or a special character",
            fix="pixi config set --global detached-environments /a/plain/folder",
        )
    return prefix


def ignore_state(project: Project) -> None:
    """Make the state folder, which git ignores whatever the project's .gitignore says."""
    secure_state(project)
    project.state.mkdir(parents=True, exist_ok=True)
    (project.state / ".gitignore").write_text("*\n")


def _ask(pixi: Pixi) -> Path:
    environments = cast(list[dict[str, Any]], pixi.json("info")["environments_info"])
    return Path(next(entry["prefix"] for entry in environments if entry["name"] == ENVIRONMENT))


def _detach(project: Project) -> bool:
    """Turn on pixi's setting for this checkout alone. A committed configuration is left as it is."""
    config = project.root / ".pixi" / "config.toml"
    refuse_outside(project.root, ".pixi/config.toml")
    config.parent.mkdir(exist_ok=True)
    if not config.exists():
        with (config.parent / ".gitignore").open("a") as file:
            file.write("\n*\n")
    elif is_committed(project, config):
        return False
    document = tomlkit.parse(read_text(config, MAX_MANIFEST_BYTES) if config.exists() else "")
    document["detached-environments"] = True
    config.write_text(tomlkit.dumps(document), encoding="utf-8")
    return True
