"""What activation starts from: the committed stack.json, and one installed environment."""

from __future__ import annotations

import json
import os
import sys
import zlib
from typing import Any, Mapping, NamedTuple, Sequence

WINDOWS = sys.platform == "win32"
STACK = "PROVISION_STACK"
FEATURE_STACK = "_PROVISION_FEATURE"
TOOLKIT_CHOICE = "toolkit-choice.json"


class Problem(Exception):
    """This machine lacks something that the stack needs. `cause` is one of provision's cause ids."""

    def __init__(self, text: str, cause: str = "cuda-toolkit-not-found") -> None:
        super().__init__(text)
        self.cause = cause


class Plan(NamedTuple):
    """One platform's entry in stack.json."""

    cuda: str
    torch: str
    toolkit: str
    """ "environment" where the lock holds nvcc, "system" where each machine has its own."""
    architectures: list[str]
    ccache: bool = False
    msvc_min: str = ""
    msvc_max: str = ""
    nvcc_flags: tuple[str, ...] = ()
    cl_flags: tuple[str, ...] = ()
    ported: bool = False
    """Whether Python starts with restoring.py."""
    restored: tuple[tuple[str, str], ...] = ()
    """Removed names, each with an expression for its equivalent."""

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> Plan:
        return cls(**{key: value for key, value in entry.items() if key in cls._fields})


class Target(NamedTuple):
    plan: Plan
    prefix: str
    """The environment that holds the compilers."""
    toolkit_choice: str = ""
    """The toolkit that the user named on this machine, if any."""
    site: str = ""
    """The site-packages that holds torch."""
    state: str = ""
    """Where activation keeps its own files."""
    compilers: Sequence[str] = ()
    """The machine's own gcc and g++, where `prefix` has none."""


def host_platform() -> str:
    if sys.platform == "win32":
        return "win-64"
    system = {"darwin": "osx"}.get(sys.platform, sys.platform)
    machine = os.uname().machine
    return f"{system}-{'64' if machine == 'x86_64' else machine}"


def load_target(folder: str, prefix: str, environ: Mapping[str, str]) -> Target:
    """Read the plan in `folder`, which is a project's .provision/ or a copy of it."""
    stored = _read_plans(folder)
    named, own_copy = stored.get("stacks", {}), os.path.join(prefix, "provision", "activation")
    if named and os.path.isdir(own_copy):
        return load_target(own_copy, prefix, environ)
    # pixi names an environment's folder. The user's own environments may have a stack's feature, whose script says so.
    names = (os.path.basename(os.path.normpath(prefix)), environ.get(FEATURE_STACK), "default")
    name = next(each for each in names if each and (each in named or each == "default"))
    entry = named.get(name, stored["platforms"]).get(host_platform())
    if entry is None:
        raise Problem(f"this project has no stack for {host_platform()}", "activation-failed")
    saved = read_cache(toolkit_choice_file(os.path.dirname(folder), name))
    saved = saved or read_cache(os.path.join(folder, TOOLKIT_CHOICE))
    python = os.path.basename(os.path.realpath(os.path.join(prefix, "bin", "python")))
    site = os.path.join(prefix, "Lib" if WINDOWS else f"lib/{python}", "site-packages")
    choice = environ.get("PROVISION_TOOLKIT") or saved or ""
    return Target(Plan.of(entry), prefix, choice, site, os.path.join(prefix, "provision"))


def _read_plans(folder: str) -> Any:
    with open(os.path.join(folder, "stack.json"), encoding="utf-8-sig") as file:
        return json.load(file)


def toolkit_choice_file(project: str, stack: str = "default") -> str:
    own = () if stack == "default" else ("stacks", stack)
    return os.path.join(project, ".pixi", "provision", *own, TOOLKIT_CHOICE)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split("."))


def short_hash(*parts: object) -> str:
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def read_cache(path: str) -> Any:
    """Return a cached value, or None."""
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    except (OSError, ValueError):
        return None


def write_cache(path: str, value: object) -> None:
    write_if_changed(path, json.dumps(value))


def write_if_changed(path: str, text: str) -> None:
    """Bring a cache file up to date, whole or not at all. In a read-only environment nothing is written."""
    try:
        if os.path.exists(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                if file.read() == text:
                    return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(file.name, path)
    except OSError:
        pass
