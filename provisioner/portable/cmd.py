"""Find what a batch file does to the environment, and keep within cmd.exe's limits."""

from __future__ import annotations

import ntpath
import os
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from .plan import Problem

LINE_LIMIT = 8191
"""cmd.exe refuses a longer line, and reads a longer variable as empty."""
PATH_LIMIT = LINE_LIMIT - 400
"""nvcc adds its own folders to PATH, and then starts each tool through cmd.exe."""

_TIMEOUT = 120
_OWN = ("COMSPEC", "PATHEXT", "PROMPT", "PROGRAMFILES", "COMMONPROGRAMFILES")


class Effect(NamedTuple):
    """What batch files did."""

    code: int
    output: str
    values: dict[str, str]
    """The variables that they set, less PATH."""
    path: list[str]
    """The folders that they put first on PATH."""


def effect_of(scripts: Sequence[str], arguments: str, environ: Mapping[str, str]) -> Effect:
    """Run batch files in one cmd.exe. They get a short PATH, so that the user's cannot take them over the limit."""
    import subprocess

    root = windows_folder(environ)
    system = [rf"{root}\System32", root, rf"{root}\System32\Wbem", rf"{root}\System32\WindowsPowerShell\v1.0"]
    # A path that comes from a variable is expanded once, whatever characters it holds.
    named = {f"_PROVISION_SCRIPT{index}": script for index, script in enumerate(scripts)}
    before = {**environ, **named, "PATH": ";".join(system), "SYSTEMROOT": root}
    calls = " & ".join(f'"%{name}%" {arguments} 1>&2' for name in named)
    # With /u the variables come in UTF-16, where any code page would lose characters. /d leaves out AutoRun commands.
    line = f'"{root}\\System32\\cmd.exe" /d /e:on /v:off /s /c "{calls} & "{root}\\System32\\cmd.exe" /d /u /c set"'
    try:
        # cmd.exe cannot start in a network folder.
        done = subprocess.run(
            line, env=before, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise Problem(f"{scripts[0]} did not finish in {_TIMEOUT} s", "activation-failed") from None
    except OSError as error:
        raise Problem(f"cmd.exe does not run: {error.strerror}", "activation-failed") from None
    entries = (entry.partition("=") for entry in done.stdout.decode("utf-16-le", "replace").split("\r\n"))
    after = {name.upper(): value for name, _, value in entries if name and value}
    path = split(after.pop("PATH", ""))
    # What a script puts last, such as Visual Studio's own CMake, would hide the environment's tools if we put it first.
    added = path[: path.index(system[0])] if system[0] in path else path
    values = {name: value for name, value in after.items() if before.get(name) != value and name not in _OWN}
    return Effect(done.returncode, done.stderr.decode("oem", "replace"), values, added)


def windows_folder(environ: Mapping[str, str]) -> str:
    return environ.get("SYSTEMROOT") or r"C:\Windows"


def split(folders: str) -> list[str]:
    return [folder for folder in folders.split(";") if folder.strip()]


def plain(folder: str) -> str:
    """Normalize a folder's spelling."""
    return ntpath.normcase(ntpath.normpath(folder.strip('"')))


def inside(folder: str, parent: str) -> bool:
    return f"{plain(folder)}\\".startswith(plain(parent).rstrip("\\") + "\\")


def length(folders: Iterable[str]) -> int:
    """Measure a list of folders in UTF-16 units, as Windows does."""
    return len(";".join(folders).encode("utf-16-le", "surrogatepass")) // 2


def shorten(
    first: list[str], rest: list[str], needed: Sequence[str], exists: Callable[[str], bool] = os.path.isdir
) -> tuple[list[str], list[str]]:
    """Return what of `rest` fits on PATH after `first`, and the real folders that had to go.

    Repeats and folders that do not exist go first, then the last ones. Those under a `needed` folder stay.
    """
    seen, kept = set(map(plain, first)), []
    for folder in rest:
        if plain(folder) not in seen:
            seen.add(plain(folder))
            kept.append(folder)
    excess = length(first + kept) - PATH_LIMIT
    lost: list[str] = []
    for real in (False, True):
        for folder in kept[::-1]:
            if excess <= 0:
                return kept, lost
            if exists(folder.strip('"')) == real and not any(inside(folder, parent) for parent in needed):
                kept.remove(folder)
                excess -= length([folder]) + 1
                if real:
                    lost.insert(0, folder)
    return kept, lost
