"""An environment to build in, and running programs in it with a log."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from provisioner import process
from provisioner.redact import printable
from provisioner.rules.stack import Stack

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Environment:
    python: Path
    variables: Mapping[str, str]
    """The whole process environment, activated."""
    prefix: Path | None = None
    """The Python's environment, where provision made it."""
    toolchain: Path | None = None
    """Where provision installed the compilers: `prefix` in a project, else a folder in the user's cache."""
    expected: Stack | None = None
    """What the lock holds, where there is one. With an installed toolkit, `cuda` is only its major and minor."""
    system_toolkit: bool = False


def is_embedded(python: Path) -> bool:
    """Tell whether a Python has a ._pth file, with which it ignores PYTHONPATH and the script's own folder."""
    return any(python.parent.glob("python*._pth"))


def as_it_is_started(python: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Hide the user's own site-packages from an embedded Python, as the application that brings it does."""
    return {**environ, "PYTHONNOUSERSITE": "1"} if is_embedded(python) else dict(environ)


def existing_environment(python: Path, environ: Mapping[str, str]) -> Environment:
    """Describe an environment that provision did not make. Only its own programs, such as ninja, join the PATH."""
    folders = [folder for folder in environ.get("PATH", "").split(os.pathsep) if folder]
    own = [str(folder) for folder in (python.parent, python.parent / "Scripts") if folder.is_dir()]
    path = [*(folder for folder in own if folder not in folders), *folders]
    return Environment(python=python, variables=as_it_is_started(python, environ) | {"PATH": os.pathsep.join(path)})


class RunLog:
    """With `side_by_side`, each command's output is written when it ends, so that several do not mix."""

    def __init__(self, path: Path, variables: Mapping[str, str], cwd: Path, *, side_by_side: bool = False) -> None:
        self.path = path
        self.variables = {**variables, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        self.cwd = cwd
        self.write_error: OSError | None = None
        """Why the log is incomplete, such as a full disk."""
        self._side_by_side = side_by_side
        self._lock = threading.Lock()

    def run(
        self,
        command: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        variables: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_line: Callable[[str], None] | None = None,
        on_tick: Callable[[int], None] | None = None,
    ) -> process.Result:
        held: list[str] = []
        record = held.append if self._side_by_side else self.write

        def read(line: str) -> None:
            record(line)
            log.debug("%s", line.rstrip())
            if on_line:
                on_line(line)

        record(f"\n$ {process.quote(command)}\n")
        environ = {**self.variables, **(variables or {})}
        result = process.run(
            command, cwd=cwd or self.cwd, env=environ, timeout=timeout, on_line=read, on_tick=on_tick, trusting=True
        )
        self.write("".join(held))
        return result

    def write(self, text: str) -> None:
        # This runs on the thread that drains a build's pipe, which must not stop.
        try:
            with self._lock, self.path.open("a", encoding="utf-8") as file:
                file.write("".join(map(printable, text.splitlines(keepends=True))))
        except OSError as error:
            self.write_error = error

    def numbered(self, output: str) -> str:
        """Pad a command's output with empty lines, so that its line numbers are those of the log."""
        lines = output.lstrip("\n").splitlines(keepends=True)
        with self._lock:
            logged = self.path.read_text(encoding="utf-8")
        start = logged.rfind("".join(map(printable, lines)))
        return "\n" * logged.count("\n", 0, max(start, 0)) + "".join(lines)

    def which(self, program: str) -> Path | None:
        found = shutil.which(program, path=self.variables.get("PATH", ""))
        return Path(found) if found else None
