"""Start an interactive shell that stays activated.

A user's start-up file often exports the very CUDA_HOME that broke their builds, so activation runs again after it.
"""

import logging
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from provisioner.folders import user_cache
from provisioner.install.installed import activate
from provisioner.install.with_pixi import ignore_state
from provisioner.machine.environment import Environment
from provisioner.portable.plan import WINDOWS
from provisioner.project.project import FOLDER, Project
from provisioner.rendering import template_path
from provisioner.toolchain.variables import PAIRING
from provisioner.workflows.run import Launch

log = logging.getLogger(__name__)

_WINDOWS_SHELLS = ("pwsh", "powershell", "cmd")


def shell(project: Project, *, offline: bool = False) -> Launch:
    variables = activate(project, offline=offline)[1]
    ignore_state(project)
    words, extra = shell_command(users_shell(), project.root / FOLDER, project.state / "shell", os.environ)
    log.info("in the environment of %s; `exit` leaves it", project.root.name)
    return Launch(words, variables | extra)


def shell_for(environment: Environment) -> Launch:
    """Prepare a shell for a Python with a cached toolchain."""
    # A project's Python has no pairing: its variables come from its own start-up hook.
    if PAIRING not in environment.variables:
        return Launch([users_shell()], dict(environment.variables))
    scratch = user_cache() / "pythons" / "shell"
    words, extra = shell_command(users_shell(), template_path("shell/python"), scratch, os.environ)
    log.info("with a toolchain for %s; `exit` leaves it", environment.python)
    return Launch(words, {**environment.variables, **extra, "PROVISION_SELF": sys.executable})


def users_shell() -> str:
    """Return the user's own shell; on Windows, the one that started us."""
    if not WINDOWS:
        return shutil.which(os.environ.get("SHELL") or "bash") or "/bin/sh"
    import psutil

    parents = psutil.Process().parents()
    shells = (parent.exe() for parent in parents if Path(parent.name()).stem.lower() in _WINDOWS_SHELLS)
    return next(shells, os.environ.get("COMSPEC", "cmd.exe"))


def shell_command(
    shell: str, scripts: Path, scratch: Path, environ: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that it needs. Paths travel in variables, so none has to be quoted."""
    name = Path(shell).stem.lower()
    variables = {"PROVISION_SCRIPTS": str(scripts)}
    if name == "bash":
        return [shell, "--rcfile", str(template_path("shell/bashrc")), "-i"], variables
    if name == "zsh":
        scratch.mkdir(parents=True, exist_ok=True)
        for file in ("zshenv", "zshrc"):
            shutil.copyfile(template_path(f"shell/{file}"), scratch / f".{file}")
        own = environ.get("ZDOTDIR") or str(Path.home())
        return [shell, "-i"], variables | {"ZDOTDIR": str(scratch), "PROVISION_ZDOTDIR": own}
    if name == "fish":
        return [shell, "--init-command", "source $PROVISION_SCRIPTS/activate.fish"], variables
    if name in ("pwsh", "powershell") and WINDOWS:
        script = ". (Join-Path $env:PROVISION_SCRIPTS activate.ps1)"
        return [shell, "-NoLogo", "-NoExit", "-ExecutionPolicy", "Bypass", "-Command", script], variables
    return [shell], variables
