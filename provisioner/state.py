"""Keep state on disk safely: digests, note files, folders that come and go whole, and locks."""

import hashlib
import json
import logging
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from provisioner.folders import user_cache
from provisioner.portable.plan import read_cache, write_cache

log = logging.getLogger(__name__)

DISCARDED = ".provision-discarded"
"""Ends the name of a folder that is being deleted."""
_WAITING = "waiting for another provision that is working in %s"


def digest(value: object) -> str:
    """Return a digest of a value that JSON can hold."""
    return content_digest(json.dumps(value, sort_keys=True), 32)


def content_digest(content: bytes | str, length: int = 64) -> str:
    """Return the first `length` hex digits of a SHA-256."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:length]


def file_digest(path: str | Path) -> str:
    """Return a file's SHA-256."""
    whole = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            whole.update(block)
    return whole.hexdigest()


def read_note(path: str | Path) -> Any:
    """Read a JSON file. Return None if it is missing or damaged."""
    return read_cache(str(path))


def write_note(path: str | Path, value: object) -> None:
    """Write a JSON file, whole or not at all. A failure is ignored, so a note must be safe to lose."""
    write_cache(str(path), value)


def any_length(path: Path) -> Path:
    """Spell a folder's path so that Windows allows more than 260 characters below it. Not for other programs."""
    text = os.path.abspath(path)
    if sys.platform != "win32" or text.startswith("\\\\?\\"):
        return path
    return Path(rf"\\?\UNC{text[1:]}" if text.startswith("\\\\") else rf"\\?\{text}")


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder in `parent`. On Windows, what is moved out of tempfile's stays private to its owner."""
    folder = parent / f".{os.urandom(4).hex()}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        remove_tree(folder)


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, then rename it to `folder`. If another run was faster, its folder stays."""
    with draft_folder(folder.parent) as holder:
        draft = Path(holder, "d")
        draft.mkdir()
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted one is never used."""
    doomed = folder if folder.name.endswith(DISCARDED) else folder.with_name(f".{folder.name}{DISCARDED}")
    if doomed != folder:
        remove_tree(doomed)
        folder.rename(doomed)
    if doomed.is_symlink():
        doomed.unlink()
        return
    remove_tree(doomed)


def remove_tree(folder: Path) -> None:
    """Delete what can be deleted of a folder."""
    shutil.rmtree(any_length(folder), ignore_errors=True)
    # Windows does not delete a read-only file, and git's are.
    for parent, _, names in os.walk(any_length(folder)):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(stat.S_IWRITE | stat.S_IREAD)
    shutil.rmtree(any_length(folder), ignore_errors=True)


def exclusive(folder: Path) -> AbstractContextManager[None]:
    """Lock a folder against the runs that share our cache. The lock file is there, so the folder stays untouched."""
    return _cache_lock(content_digest(os.fsencode(os.path.normcase(folder)), 32), _WAITING, folder)


def exclusive_build(subject: str) -> AbstractContextManager[None]:
    """Lock sources or an environment against other builds. The same folder may be held with `exclusive` meanwhile."""
    return _cache_lock(f"build-{digest(os.path.normcase(subject))}", "waiting for another build of %s", subject)


@contextmanager
def exclusive_for_all(folder: Path) -> Iterator[None]:
    """Lock a folder against every run, also another account's. A folder made for this is removed if it stays empty."""
    # Machines that share a home folder over NFS see each other's file locks, and not those on folders.
    with exclusive(folder), _folder_lock(folder):
        yield


def _cache_lock(name: str, waiting: str, subject: str | Path) -> AbstractContextManager[None]:
    locks = user_cache() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    return _file_lock(locks / name, waiting, subject)


@contextmanager
def _file_lock(path: Path, waiting: str, subject: str | Path) -> Iterator[None]:
    """Hold a lock file. If another run has it, log `waiting` about `subject`, and wait."""
    import filelock

    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        log.info(waiting, subject)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


if sys.platform == "win32":

    @contextmanager
    def _folder_lock(folder: Path) -> Iterator[None]:
        """Lock a file in .pixi: Windows cannot lock a folder, and a build cannot read a locked file."""
        path = (folder if (folder / ".pixi").is_symlink() else folder / ".pixi") / ".provision-lock"
        made: list[Path] = []
        if path.is_symlink():
            path.unlink()
        try:
            with ExitStack() as held:
                while True:
                    made = _make_folders(path.parent)
                    # The run that we wait for may remove the folder.
                    with suppress(FileNotFoundError):
                        held.enter_context(_file_lock(path, _WAITING, folder))
                        break
                yield
        finally:
            # This fails while a waiting run has the file open.
            with suppress(OSError):
                path.unlink()
            _remove_empty(made)

else:
    import fcntl

    @contextmanager
    def _folder_lock(folder: Path) -> Iterator[None]:
        while True:
            made = _make_folders(folder)
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                _wait_for(descriptor, folder)
                # The run that we waited for may have removed the folder.
                if folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                    yield
                    return
            finally:
                _remove_empty(made)
                os.close(descriptor)

    def _wait_for(descriptor: int, folder: Path) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info(_WAITING, folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            log.debug("the file system of %s cannot lock folders: %s", folder, error)


def _make_folders(folder: Path) -> list[Path]:
    """Make a folder and its parents. Return those that were missing, the deepest first."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    return missing


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
