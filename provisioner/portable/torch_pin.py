"""Keep pip and uv from replacing the installed torch."""

from __future__ import annotations

import os
from typing import Mapping

from .changes import Changes
from .plan import WINDOWS, Target, write_if_changed

PIN_TORCH = "PROVISION_PIN_TORCH"


def installed_torch(target: Target) -> str:
    """Return torch's version as pip knows it, or ""."""
    names = os.listdir(target.site) if os.path.isdir(target.site) else []
    records = [name for name in names if name.startswith("torch-") and name.endswith(".dist-info")]
    return max(records)[len("torch-") : -len(".dist-info")] if records else ""


def pin_torch(changes: Changes, target: Target, environ: Mapping[str, str]) -> None:
    """Constrain torch and forbid its wheels, so that an installer keeps the one there, also in an isolated build."""
    torch, path = installed_torch(target), os.path.join(target.state, "keep-torch.txt")
    if torch:
        write_if_changed(path, f"# Set {PIN_TORCH}=0 to lift this.\n--no-binary torch\ntorch=={torch}\n")
    if torch and os.path.exists(path):
        if " " in path:
            from pathlib import Path

            path = Path(path).as_uri()
        if not environ.get("PIP_CONSTRAINT"):
            changes.append_flags("PIP_CONSTRAINT", *_configured_constraints(target, environ))
        for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_BUILD_CONSTRAINT"):
            changes.append_flags(name, path)


def _configured_constraints(target: Target, environ: Mapping[str, str]) -> list[str]:
    """Read the constraints in pip's configuration files, which PIP_CONSTRAINT would otherwise hide."""
    import configparser

    if WINDOWS:
        name, folders = "pip.ini", [environ.get("PROGRAMDATA", ""), "~", environ.get("APPDATA", "")]
    else:
        name, folders = "pip.conf", ["/etc/xdg", environ.get("XDG_CONFIG_HOME", "~/.config")]
    files = [*(f"{folder}/pip/{name}" for folder in folders), f"{target.site}/../..{'' if WINDOWS else '/..'}/{name}"]
    files[1:1] = [] if WINDOWS else ["/etc/pip.conf", "~/.pip/pip.conf"]
    named, parser = environ.get("PIP_CONFIG_FILE", ""), configparser.RawConfigParser()
    try:
        parser.read([] if named == os.devnull else map(os.path.expanduser, [*files, named]))
    except (configparser.Error, ValueError):
        return []
    return parser.get("install", "constraint", fallback=parser.get("global", "constraint", fallback="")).split()
