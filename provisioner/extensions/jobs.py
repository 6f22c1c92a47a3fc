"""How builds that run side by side share the machine's memory, one environment and the cache."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from provisioner.folders import user_cache
from provisioner.state import digest

log = logging.getLogger(__name__)


@dataclass
class SharedJobs:
    jobs: int
    builds: int = 1
    cancelled: bool = False
    installing: threading.Lock = field(default_factory=threading.Lock)
    _taken: int = 0
    _changed: threading.Condition = field(default_factory=threading.Condition)

    @contextmanager
    def share(self, files: int) -> Iterator[int]:
        """A number of jobs. A build with few files leaves the rest to others, and a large one waits for half."""
        wanted = min(self.jobs, max(files, self.jobs // self.builds, 1))
        with self._changed:
            self._changed.wait_for(lambda: 2 * (self.jobs - self._taken) > wanted)
            given = min(wanted, self.jobs - self._taken)
            self._taken += given
        try:
            self.check()
            yield given
        finally:
            with self._changed:
                self._taken -= given
                self._changed.notify_all()

    def check(self) -> None:
        if self.cancelled:
            raise CancelledError


@dataclass(frozen=True)
class Turn:
    """One build's place in the order."""

    machine: SharedJobs
    earlier: Sequence[threading.Event] = ()
    earlier_names: Sequence[str] = ()

    def wait(self) -> None:
        for ended in self.earlier:
            ended.wait()
        self.machine.check()


@contextmanager
def lock(subject: str) -> Iterator[None]:
    """Keep other builds away from some sources or an environment. A project's own lock may be held meanwhile."""
    file = user_cache() / "locks" / f"build-{digest(os.path.normcase(subject))}"
    file.parent.mkdir(parents=True, exist_ok=True)
    held = filelock.FileLock(file)
    try:
        held.acquire(blocking=False)
    except filelock.Timeout:
        log.info("waiting for another build of %s", subject)
        held.acquire()
    try:
        yield
    finally:
        held.release()


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which then gets this name. Another run may have been faster with the same content."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".", ignore_cleanup_errors=True) as holder:
        draft = Path(holder, "d")
        draft.mkdir()
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
