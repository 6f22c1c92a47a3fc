"""Find the installed environment and its variables. `provision run` loads this, so it imports little."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from provisioner.errors import CheckFailed, MachineLacks
from provisioner.pixi.runner import Pixi, get_pixi
from provisioner.pixi.text import DEFAULT_STACK
from provisioner.portable.common import NVCC_VARIABLES
from provisioner.portable.plan import WINDOWS, host_platform, load_target, read_cache, short_hash
from provisioner.project.project import Project
from provisioner.project.trust import installed_for, is_inside, secure_state, was_installed_here

if TYPE_CHECKING:
    from provisioner.machine.environment import Environment
    from provisioner.project.locked import Locked


def prefix_note(project: Project) -> Path:
    """Return the file that holds the environment's path, which `detached-environments` can put anywhere."""
    return project.stack_state / "prefix.txt"


def unfinished_marker(project: Project) -> Path:
    """Return the file that exists while pixi changes the environment, and so after a run that was killed."""
    return project.stack_state / "installing"


def installed_prefix(project: Project) -> Path:
    prefix, note = project.prefix, prefix_note(project)
    if not prefix.exists() and note.is_file():
        noted = Path(note.read_text(encoding="utf-8", errors="replace"))
        # The note may have come with a clone.
        if noted.is_absolute() and installed_for(project, noted):
            prefix = noted
    if not (prefix / "conda-meta").is_dir():
        raise MachineLacks("the environment is not installed", cause="not-installed", fix="provision install")
    if unfinished_marker(project).exists():
        raise MachineLacks(
            "the environment's installation has not finished", cause="not-installed", fix="provision install"
        )
    # A link that came with a clone could lead to another environment, which pixi would change to fit this lock.
    if has_moved(prefix) or not (is_inside(project.root, prefix) or installed_for(project, prefix)):
        raise MachineLacks(
            "the project has moved since its environment was installed", cause="not-installed", fix="provision install"
        )
    return prefix.resolve()


def own_prefix(project: Project) -> Path | None:
    """Return the environment only if `install` made it in this folder, for commands that must not trust a clone."""
    with suppress(MachineLacks):
        return installed_prefix(project) if was_installed_here(project) else None
    return None


def has_moved(prefix: Path) -> bool:
    """Return whether an environment has left the path that pixi installed it at, which its packages hold."""
    note = prefix / "conda-meta" / "pixi_env_prefix"
    return note.exists() and Path(os.fsdecode(note.read_bytes().strip())).resolve() != note.parent.resolve()


def conda_marker(prefix: Path) -> Path:
    """Return the file that marks an environment made by `install --conda`."""
    return prefix / "provision" / "conda.json"


def conda_stack(prefix: Path) -> str:
    """Name the stack that `install --conda` has put into an environment, or return "" for any other."""
    marker = read_cache(str(conda_marker(prefix)))
    return str(marker.get("stack", DEFAULT_STACK)) if isinstance(marker, dict) else ""


def conda_unfinished(prefix: Path) -> Path:
    return prefix / "provision" / "installing"


def conda_activation(prefix: Path) -> Path:
    """Return a conda environment's copy of the project's .provision/."""
    return prefix / "provision" / "activation"


def active_conda_prefix(project: Project) -> Path | None:
    """Return the activated environment, where `install --conda` made it and the project has none of pixi's."""
    active = os.environ.get("CONDA_PREFIX")
    if not (active and conda_marker(Path(active)).exists() and conda_stack(Path(active)) in ("", project.stack_name)):
        return None
    with suppress(MachineLacks):
        installed_prefix(project)
        return None
    if conda_unfinished(Path(active)).exists():
        raise MachineLacks(
            "the environment's installation has not finished",
            cause="not-installed",
            fix=f"provision install --conda {active}",
        )
    return Path(active).resolve()


def conda_variables(prefix: Path, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    from provisioner.portable.activation import activated

    return activated(load_target(str(conda_activation(prefix)), str(prefix), environ), environ)


def is_plain_path(path: Path) -> bool:
    """Return whether the path survives the unquoted uses that compilers and activation scripts make of it."""
    return bool(re.fullmatch(r"[\w.+~:\\/-]+" if WINDOWS else r"[\w.+@/-]+", str(path)))


def python_in(prefix: Path) -> Path:
    return prefix / "python.exe" if WINDOWS else prefix / "bin" / "python"


def activated_variables(project: Project, pixi: Pixi) -> dict[str, str]:
    """Return what `pixi run` would give a command, the user's own activation settings included."""
    prefix = installed_prefix(project)
    answer = pixi.json("shell-hook", "--locked", "--environment", project.stack_name)
    changed = cast(dict[str, str], answer["environment_variables"])
    # pixi cannot carry a removal, so activation empties a variable instead.
    variables = {**os.environ, **{name.upper() if WINDOWS else name: value for name, value in changed.items()}}
    # pixi hides a script's failure, and would go on with whatever toolkit the shell had.
    if Path(variables.get("PROVISION_PREFIX", "")).resolve() != prefix and not variables.get("PROVISION_PROBLEM"):
        raise CheckFailed(
            "the activation scripts in .provision/ did not run to their end",
            cause="activation-failed",
            fix="provision install    # clears activation's own files\nprovision check    # names a damaged script",
        )
    if "CCACHE_NOHASHDIR" in variables and "CCACHE_NODIRECT" not in variables:
        # Scripts that 0.2 wrote into a project use ccache in a way that can return another build's code.
        variables["CCACHE_DISABLE"] = "1"
        flags = [variables.get(name) for name in NVCC_VARIABLES]
        variables["TORCH_EXTENSIONS_DIR"] = f"{variables.get('TORCH_EXTENSIONS_DIR')}-{short_hash(flags)}"
    return {name: value for name, value in variables.items() if value or os.environ.get(name) == ""}


def activate(project: Project, *, offline: bool = False) -> tuple[Path, dict[str, str]]:
    """Return the prefix and variables of pixi's environment, or else of the active one from `install --conda`."""
    if prefix := active_conda_prefix(project):
        return prefix, conda_variables(prefix)
    return installed_prefix(project), activated_variables(project, get_pixi(project.manifest, offline=offline))


def environment(project: Project, *, offline: bool = False) -> "Environment":
    from provisioner.project.locked import Locked

    # Builds and verifications keep their logs there.
    secure_state(project)
    prefix, variables = activate(project, offline=offline)
    return _environment(Locked.read(project), prefix, variables)


def environment_of(locked: "Locked", pixi: Pixi) -> "Environment":
    return _environment(locked, installed_prefix(locked.project), activated_variables(locked.project, pixi))


def conda_environment(locked: "Locked", prefix: Path) -> "Environment":
    return _environment(locked, prefix, conda_variables(prefix))


def _environment(locked: "Locked", prefix: Path, variables: dict[str, str]) -> "Environment":
    from provisioner.machine.environment import Environment
    from provisioner.project.locked import host_plan

    plan = host_plan(locked)
    return Environment(
        python=python_in(prefix),
        variables=variables,
        prefix=prefix,
        toolchain=prefix,
        expected=locked.stack(host_platform()),
        system_toolkit=plan.toolkit == "system",
    )
