"""Running programs in an environment, with everything that they print kept in one log."""

import logging
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from provisioner import process
from provisioner.redact import printable

log = logging.getLogger(__name__)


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
        result = process.run(command, cwd=cwd or self.cwd, env=environ, timeout=timeout, on_line=read, trusting=True)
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
        """A command's output, after as many empty lines as give its own lines their numbers in the log."""
        lines = output.lstrip("\n").splitlines(keepends=True)
        with self._lock:
            logged = self.path.read_text(encoding="utf-8")
        start = logged.rfind("".join(map(printable, lines)))
        return "\n" * logged.count("\n", 0, max(start, 0)) + "".join(lines)

    def which(self, program: str) -> Path | None:
        found = shutil.which(program, path=self.variables.get("PATH", ""))
        return Path(found) if found else None
