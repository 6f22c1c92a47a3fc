"""Run other programs."""

import logging
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from provisioner.folders import on_path, outside_clone

log = logging.getLogger(__name__)

NOT_STARTED = 127
_interrupted = threading.Event()


@dataclass(frozen=True, kw_only=True)
class Result:
    code: int
    output: str
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.code == 0


def quote(words: Sequence[str | Path]) -> str:
    """Format a command line as a user of this system would type it."""
    texts = [str(word) for word in words]
    if sys.platform == "win32":
        return " ".join(f'"{text}"' if set(text) & set(" <>|&^;,()") else text for text in texts)
    return shlex.join(texts)


def without_clone(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without the search paths that lead into the current repository, perhaps a stranger's."""
    kept = dict(environ)
    if "PYTHONPATH" in kept:
        kept["PYTHONPATH"] = os.pathsep.join(outside_clone(kept["PYTHONPATH"].split(os.pathsep)))
    if "PATH" in kept:
        folders = [folder for folder in kept["PATH"].split(os.pathsep) if os.path.isabs(folder.strip('"'))]
        # An empty PATH would mean the current folder.
        kept["PATH"] = os.pathsep.join(folders or [os.devnull])
    return kept


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    on_line: Callable[[str], None] | None = None,
    on_tick: Callable[[int], None] | None = None,
    trusting: bool = False,
) -> Result:
    """Run a command and collect stdout and stderr together.

    A program that cannot start gives the code NOT_STARTED. A timeout or an interrupt ends its children too.
    `on_tick` is called with the process id a few times a second, and cannot be combined with a timeout.
    Unless `trusting`, neither the program nor a module that it imports is looked for in the current repository.
    """
    if not trusting:
        env = without_clone(os.environ if env is None else env)
    if Path(command[0]).stem == "git":
        # An unpacked archive can bring a .git/config, whose file monitor git would start to read the index.
        command = [command[0], "-c", "core.fsmonitor=false", *command[1:]]
    log.debug("$ %s", quote(command))
    if sys.platform == "win32" and not os.path.dirname(command[0]):
        # Windows would try the current folder first, which may be a stranger's clone.
        if not (program := on_path(str(command[0]))):
            return Result(code=NOT_STARTED, output=f"{command[0]}: it is not on PATH")
        command = [program, *command[1:]]
    _stop_interrupted_worker()
    try:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        return Result(code=NOT_STARTED, output=f"{command[0]}: {error.strerror}")

    lines: list[str] = []

    def read() -> None:
        assert child.stdout
        with child.stdout:
            for line in child.stdout:
                lines.append(line)
                if on_line:
                    on_line(line)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    timed_out = False
    try:
        _stop_interrupted_worker()
        while on_tick and reader.is_alive():
            on_tick(child.pid)
            reader.join(0.25)
        # Waiting on the pipe first returns at once, where a timed wait on the process would poll.
        reader.join(timeout)
        timed_out = reader.is_alive() and child.poll() is None
        if not timed_out:
            child.wait(timeout)
    except subprocess.TimeoutExpired:
        timed_out = True
    finally:
        if child.poll() is None:
            end(child.pid)
    _stop_interrupted_worker()
    return Result(code=child.wait(), output="".join(lines), timed_out=timed_out)


def end(pid: int) -> None:
    """Kill a process that we started and everything that it started, and wait until they are dead."""
    import psutil

    found: list[psutil.Process] = []
    try:
        # Each is paused before the next search, so that none can start a child that is missed.
        with suppress(psutil.Error):
            new = [psutil.Process(pid)]
            while new:
                found += new
                for process in new:
                    with suppress(psutil.Error):
                        process.suspend()
                new = [child for child in found[0].children(recursive=True) if child not in found]
    finally:
        for process in list(found):
            try:
                process.kill()
            except psutil.Error:
                found.remove(process)
    # In a container nothing may reap them, and one that is stuck in a driver never dies.
    deadline = time.monotonic() + 5
    for process in found:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def interrupt() -> None:
    """End the programs that any thread is running, and let only the main thread start more, to clean up.

    A child in a session of its own is meant to finish. On Windows the console has already told every child.
    """
    _interrupted.set()
    if sys.platform != "win32":
        import psutil

        for child in psutil.Process().children():
            with suppress(OSError):
                if os.getsid(child.pid) == os.getsid(0):
                    end(child.pid)


def _stop_interrupted_worker() -> None:
    if _interrupted.is_set() and threading.current_thread() is not threading.main_thread():
        raise KeyboardInterrupt
