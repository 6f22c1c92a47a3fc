"""Change several files so that all change or none do, even if the process is killed."""

import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from provisioner.errors import CheckFailed
from provisioner.pixi.text import LOCK
from provisioner.project.project import Project
from provisioner.project.trust import identity, is_inside, refuse_outside
from provisioner.state import content_digest

log = logging.getLogger(__name__)


class Transaction:
    """Before a file is first changed, its old content goes into a journal. Removing the journal's index commits."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._root, self._journal = project.root, project.state / "journal"
        self._index, self._manifest = self._journal / "index.json", project.manifest.name
        self._anchor = self._journal / ".gitignore"
        self._written: dict[str, list[str]] = {}
        """For each file, the digests of what we have put in it."""
        self._made: list[Path] = []

    @property
    def unfinished(self) -> bool:
        """Whether a run in this very folder has left a journal. One that came with a clone or a copy does not count."""
        return self._read_index() is not None

    def __enter__(self) -> "Transaction":
        if self._index.exists():
            log.warning("ignoring the journal in .pixi/provision, which is damaged or was not made in this folder")
        if self._journal.is_file():
            self._journal.unlink()
        shutil.rmtree(self._journal, ignore_errors=True)
        self._made = [folder for folder in (self._journal, *self._journal.parents) if not folder.exists()]
        try:
            self._journal.mkdir(parents=True, exist_ok=True)
            self._anchor.write_text("*\n")
        except OSError:
            self._clear()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error:
            self.roll_back()
        self._clear()

    def guard(self, name: str, content: bytes | None = None) -> None:
        """Save a file that is about to change."""
        refuse_outside(self._root, name)
        path = self._root / name
        if name not in self._written and path.exists():
            shutil.copy2(path, self._backup(name))
        self._written.setdefault(name, []).append(_digest(content or b""))
        index = {"identity": identity(self._root, self._anchor), "files": self._written}
        self._put(self._index, json.dumps(index).encode())

    def write(self, name: str, content: bytes, *, was: bytes | None = None) -> None:
        """Write a file, unless the user has edited it meanwhile. `was` is the content that the new one is based on."""
        now = self.read(name)
        if was is not None and now != was:
            raise edited_meanwhile(name)
        if now and name != LOCK and name in self._written and _digest(now) not in self._written[name]:
            raise edited_meanwhile(name)
        if now != content:
            self.guard(name, content)
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            self._put(self._root / name, content)

    def has_changed(self, name: str) -> bool:
        return name in self._written

    def read(self, name: str) -> bytes | None:
        """Read a file that may be written next. Return None where there is none."""
        refuse_outside(self._root, name)
        path = self._root / name
        return path.read_bytes() if path.exists() else None

    def remove(self, name: str) -> None:
        self.guard(name)
        (self._root / name).unlink(missing_ok=True)

    def roll_back(self) -> None:
        """Undo this transaction, or one whose process was killed."""
        written = self._read_index()
        if written is None:
            return
        # Only pixi knows what it put in the lock. After a kill, it is ours unless someone has replaced our manifest.
        moved_on = self._manifest in written and not self._holds(self._manifest, written[self._manifest])
        lock_is_ours = LOCK in self._written or not moved_on
        # Backwards, so that a roll-back that is itself cut short leaves a state that the run had been in.
        for name, digests in reversed(written.items()):
            path, backup = self._root / name, self._backup(name)
            if not is_inside(self._root, path):
                continue
            now = path.read_bytes() if path.exists() else None
            old = backup.read_bytes() if backup.exists() else None
            if now not in (None, old) and not (lock_is_ours if name == LOCK else self._holds(name, digests)):
                log.warning("%s was edited while a run was unfinished, and is kept as it is", name)
            elif old is None:
                path.unlink(missing_ok=True)
                for folder in list(Path(name).parents)[:-1]:
                    with suppress(OSError):
                        (self._root / folder).rmdir()
            elif now != old:
                self._restore(backup, path)
        self._clear()

    def _clear(self) -> None:
        self._index.unlink(missing_ok=True)
        shutil.rmtree(self._journal, ignore_errors=True)
        for folder in self._made:
            with suppress(OSError):
                os.rmdir(folder)

    def _read_index(self) -> dict[str, list[str]] | None:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            index = json.loads(self._index.read_bytes()) if self._index.is_file() else {}
            if index["identity"] == identity(self._root, self._anchor):
                return dict(index["files"])
        return None

    def _holds(self, name: str, digests: list[str]) -> bool:
        path = self._root / name
        return path.exists() and _digest(path.read_bytes()) in digests

    def _restore(self, backup: Path, path: Path) -> None:
        """Put a backup in a file's place: by a hard link if possible, since the disk may be full."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._journal / "draft"
        draft.unlink(missing_ok=True)
        try:
            os.link(backup, draft)
            draft.replace(path.resolve())
        except OSError:
            shutil.copy2(backup, path)

    def _backup(self, name: str) -> Path:
        return self._journal / _digest(os.fsencode(name))

    def _put(self, path: Path, content: bytes) -> None:
        """Replace a file whole, keeping its mode, and following it if it is a link."""
        draft, target = self._journal / "draft", Path(os.path.realpath(path))
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        try:
            draft.replace(target)
        except OSError:
            # .pixi can be a mount or a link to another disk.
            shutil.move(draft, target)


def edited_meanwhile(name: str) -> CheckFailed:
    return CheckFailed(
        f"{name} was edited while this command ran",
        cause="edited-meanwhile",
        evidence="the edit is kept, and the command's own changes are undone",
        fix="run the command again",
    )


def _digest(content: bytes) -> str:
    return content_digest(content, 32)
