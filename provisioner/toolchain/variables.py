"""The variables that join a cached toolchain to a Python, and the pairing that it last got.

`run --python` loads this, so it imports little.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from provisioner import __version__
from provisioner.folders import user_cache
from provisioner.portable.activation import system, with_changes
from provisioner.portable.changes import Changes, difference
from provisioner.portable.plan import Plan, Problem, Target, read_cache, short_hash, write_cache

PAIRING = "_PROVISION_PAIRING"
PIP_HOST, PIP_FOLDER, PIP_TARGET = "_PROVISION_PIP_HOST", "_PROVISION_PIP_FOLDER", "_PROVISION_PIP_TARGET"
"""For the spare `pip`: the Python that runs it, its folder, and the Python that it installs into."""
# A GPU can be swapped, and no file tells.
_SECONDS = 3600
_VARIABLES = (
    *("PATH", "PYTHONHOME", "PYTHONNOUSERSITE", "PYTHONPATH", "PYTHONUSERBASE"),
    *("PROVISION_LIBRARIES", "PROVISION_TOOLKIT"),
)


class Pairing(NamedTuple):
    """One Python and its toolchain: all that activation needs to know."""

    target: Target
    python: str
    programs: list[str]
    """The folders of that Python and its scripts."""
    venv: str = ""
    include: str = ""
    """The folder of Python.h."""
    borrowed: str = ""
    """A folder with include/ and libs/, for a Python that lacks its own."""
    libraries: str = ""
    """On Windows, the folder into which conda's torch moves its import libraries."""
    embedded: bool = False
    pip: str = ""
    """The folder of provision's own pip."""

    def text(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, text: str) -> "Pairing":
        (plan, *target), *rest = json.loads(text)
        return cls(Target(Plan(*plan), *target), *rest)


def variables_for(pairing: Pairing, environ: Mapping[str, str]) -> dict[str, str]:
    """Activate a toolchain for a Python. Its packages' scripts are skipped: they put its path into binaries."""
    target, base = pairing.target, system.leave(environ)
    own = system.path_folders(target.prefix)
    if sys.platform == "win32":
        # Entered first, so that the toolset's and the Python's folders are fitted into cmd.exe's limit with them.
        entered = {**base, "PATH": os.pathsep.join(filter(None, [*own, *pairing.programs, base.get("PATH")]))}
        changes = system.changes_for(target, entered)
        system.include_entering(changes, base, entered)
        if pairing.libraries:
            changes.paths["LIB"].append(pairing.libraries)
        if pairing.borrowed:
            changes.prepend("INCLUDE", os.path.join(pairing.borrowed, "include"))
            changes.prepend("LIB", os.path.join(pairing.borrowed, "libs"))
    else:
        changes = system.changes_for(target, base)
        # nvcc and gcc, then the Python's programs, then the toolchain's others, such as ninja.
        first = [folder for folder in changes.paths["PATH"] if folder not in own]
        changes.paths["PATH"] = [*first, *pairing.programs, *own]
        # Without links the toolchain is not usable either, and `changes` already says why.
        with suppress(Problem):
            _add_linux_python(changes, pairing)
    changes.values.update({"VIRTUAL_ENV": pairing.venv, PIP_HOST: sys.executable, PIP_TARGET: pairing.python})
    changes.values.update({PIP_FOLDER: pairing.pip} | ({"PYTHONNOUSERSITE": "1"} if pairing.embedded else {}))
    return with_changes(changes, base)


def _add_linux_python(changes: Changes, pairing: Pairing) -> None:
    from provisioner.portable.views import link_folder

    if pairing.borrowed:
        changes.prepend("CPATH", f"{pairing.borrowed}/include")
    # Debian keeps the real pyconfig.h in /usr/include/x86_64-linux-gnu, where conda's gcc does not look.
    parent, name = os.path.split(pairing.include)
    multiarch = f"{os.uname().machine}-linux-gnu/{name}"
    if os.path.isdir(f"{parent}/{multiarch}"):
        changes.prepend("CPATH", link_folder(pairing.target, "pyconfig", {multiarch: f"{parent}/{multiarch}"}))
    # Beside /usr/bin/python3.12, plain `python` may be another one, or absent.
    names = ("python", "python3")
    plain = {os.path.realpath(os.path.join(os.path.dirname(pairing.python), name)) for name in names}
    if not pairing.venv and plain != {os.path.realpath(pairing.python)}:
        changes.prepend("PATH", link_folder(pairing.target, "python", dict.fromkeys(names, pairing.python)))


def activate_again(shell: str) -> None:
    """Print the commands that restore the variables after a shell's start-up file has run."""
    system.tell_shell(shell, difference(os.environ, variables_for(Pairing.parse(os.environ[PAIRING]), os.environ)))


def recall(python: str) -> Pairing | None:
    """Return the remembered pairing, if it is still current. `python` is as the user typed it."""
    note = read_cache(_note(python))
    if note and note["key"] == _key(python) and 0 <= time.time() - note["time"] < _SECONDS:
        return Pairing.parse(note["pairing"]) if _times(note["files"]) == note["files"] else None
    return None


def remember(python: str, pairing: Pairing, watched: Iterable[str]) -> None:
    """Remember a pairing until one of the `watched` files or folders changes."""
    files = _times([os.path.abspath(python), *watched])
    write_cache(_note(python), {"key": _key(python), "time": time.time(), "files": files, "pairing": pairing.text()})


def _note(python: str) -> str:
    return str(user_cache() / "pythons" / f"{short_hash(os.path.abspath(python))}.json")


def _key(python: str) -> list[str | None]:
    """List what a pairing depends on, with the host's name: machines with different GPUs may share a home."""
    host = os.environ.get("COMPUTERNAME") if sys.platform == "win32" else os.uname().nodename
    return [__version__, os.path.abspath(python), host, *(short_hash(os.environ.get(name)) for name in _VARIABLES)]


def _times(paths: Iterable[str]) -> dict[str, int | None]:
    return {path: os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in paths}
