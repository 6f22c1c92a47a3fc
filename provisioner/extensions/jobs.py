"""How builds that run side by side share the machine's memory, one environment and the cache."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field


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
