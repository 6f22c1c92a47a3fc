"""Find a program as a build would, ask it for its version, and read its files."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from provisioner import process
from provisioner.rules.versions import Version, version

TIMEOUT = 10


@dataclass(frozen=True, kw_only=True)
class Program:
    name: str
    path: str = ""
    """Empty where it was not found."""
    version: Version = ()
    problem: str = ""
    """Why it gave no answer."""
    timed_out: bool = False

    @property
    def works(self) -> bool:
        return bool(self.path and not self.problem)


def locate(name: str, environ: Mapping[str, str]) -> str:
    path = process.without_clone(environ).get("PATH", os.defpath)
    if sys.platform != "win32" or os.path.dirname(name):
        return shutil.which(name, path=path) or ""
    # There `which` tries the current folder first, which may be a clone, and adds no ending to a whole path.
    endings = environ.get("PATHEXT", ".exe;.bat;.cmd").lower().split(";")
    endings = [""] if os.path.splitext(name)[1].lower() in filter(None, endings) else endings
    folders = filter(os.path.isabs, (folder.strip('"') for folder in path.split(os.pathsep)))
    return next(filter(os.path.isfile, (os.path.join(folder, name + end) for folder in folders for end in endings)), "")


def split_words(command: str) -> list[str]:
    """Split a variable that holds a command or flags. Backslashes are kept, since they may be a Windows path's."""
    return [word.replace('"', "") for word in re.findall(r'(?:"[^"]*"|\S)+', command)]


def ask(command: list[str], environ: Mapping[str, str]) -> process.Result:
    # ccache would count the call in its cache folder, and gcc would translate the lines that we read.
    return process.run(command, env={**environ, "CCACHE_DISABLE": "1", "LC_ALL": "C"}, timeout=TIMEOUT)


def describe_failure(result: process.Result) -> str:
    if result.timed_out:
        return f"did not answer in {TIMEOUT} s"
    said = result.output.strip().partition("\n")[0][:300]
    return "" if result.ok else f"fails: {said}" if said else f"fails with exit code {result.code}"


def probe_program(name: str, environ: Mapping[str, str], pattern: str = r"([0-9]+\.[0-9.]+)") -> Program:
    """Run `name --version`. The pattern's last group that matches is the version."""
    path = locate(name, environ)
    if not path:
        return Program(name=name)
    result = ask([path, "--version"], environ)
    match = re.search(pattern, result.output) if result.ok else None
    number = version(match[match.lastindex or 0]) if match else ()
    return Program(name=name, path=path, version=number, problem=describe_failure(result), timed_out=result.timed_out)


def text_of(path: str | Path) -> str:
    """Return a file's bytes as text to search in, or nothing if it cannot be read."""
    try:
        return Path(path).read_text(encoding="latin-1")
    except OSError:
        return ""
