"""Keep built wheels, so that nothing is compiled twice.

    STORE/KEY/ENTRY/record.json and the wheel

ENTRY is the digest of its record, which holds the digest of its wheel. An entry gets that name only once it is whole,
and is never changed, so machines may share the folder without locks.
"""

import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.errors import BadInput
from provisioner.extensions.cache.record import WheelRecord
from provisioner.folders import user_cache
from provisioner.state import digest, discard, file_digest

log = logging.getLogger(__name__)

DEFAULT_GB = 10
ENTRIES_PER_KEY = 50
_RECORD = "record.json"
_OURS = re.compile(r"\.?[0-9a-f]{32}")
_ABANDONED_SECONDS = 24 * 3600


def _folders(key: str) -> list[Path]:
    """Return a key's folders: in the shared store if there is one, then in the user's cache."""
    own, shared = user_cache() / "wheels", os.environ.get("PROVISION_WHEELS", "").strip().strip('"')
    return [Path(os.path.expanduser(shared)).absolute() / key, own / digest([key, shared])] if shared else [own / key]


def size_limit() -> int:
    text = os.environ.get("PROVISION_WHEELS_GB", "").strip() or str(DEFAULT_GB)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,9})?", text):
        raise BadInput(f"PROVISION_WHEELS_GB is {text!r}, which is not a number of gigabytes")
    return int(float(text) * 1e9)


def may_have(name: str) -> bool:
    """Tell whether the store has any build of a package, for whatever stack."""
    wheels = (wheel for folder in _folders("any") for wheel in folder.parent.glob("*/*/*.whl"))
    return any(canonicalize_name(wheel.name.partition("-")[0]) == name for wheel in wheels)


def find(key: str, fits: Callable[[WheelRecord], bool], into: Path) -> WheelRecord | None:
    """Copy the newest wheel that fits into a folder. A damaged entry is passed over, and removed."""
    for entry, record in _entries(key):
        if fits(record):
            with suppress(OSError):
                shutil.copyfile(entry / record.wheel, into / record.wheel)
                if file_digest(into / record.wheel) == record.sha256:
                    with suppress(OSError):
                        os.utime(entry)
                    return record
            log.info("the stored build of %s is damaged", record.name)
            _remove(entry)
    return None


def stored_wheel(key: str, record: WheelRecord) -> Path | None:
    """Return the very wheel that a record describes, if the store has it whole."""
    wheels = (entry / record.wheel for entry, other in _entries(key) if other.sha256 == record.sha256)
    return next((wheel for wheel in wheels if wheel.is_file() and file_digest(wheel) == record.sha256), None)


def put(key: str, record: WheelRecord, wheel: Path, replaces: Callable[[WheelRecord], bool]) -> None:
    """Store a wheel, in place of the entries that it `replaces`. A store that cannot be written is no error."""
    limit, data = size_limit(), record.as_data()
    if wheel.stat().st_size > limit:
        log.info("%s is not stored: it is larger than PROVISION_WHEELS_GB", record.name)
        return
    outdated = [entry for entry, earlier in _entries(key) if replaces(earlier)]
    for folder in _folders(key):
        # Not mkdtemp, whose folders only their owner can read.
        draft, whole = folder / f".{uuid.uuid4().hex}", folder / digest(data)
        try:
            draft.mkdir(parents=True)
            shutil.copyfile(wheel, draft / record.wheel)
            (draft / _RECORD).write_text(json.dumps(data), encoding="utf-8")
            for entry in outdated:
                _remove(entry)
            draft.rename(whole)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.isdir(whole):
                log.info("%s is not stored in %s: %s", record.name, folder.parent, error.strerror)
                continue
        _trim(folder.parent, limit, whole)
        return


def _entries(key: str) -> Iterator[tuple[Path, WheelRecord]]:
    found = [entry for folder in _folders(key) for entry in _children(folder) if entry.name[0] != "."]
    for entry in sorted(found, key=lambda entry: _changed(entry / _RECORD), reverse=True):
        try:
            data = json.loads((entry / _RECORD).read_bytes())
        except (FileNotFoundError, ValueError):
            data = None
        except OSError:
            continue
        if digest(data) == entry.name:
            yield entry, WheelRecord.of(data)
        else:
            _remove(entry)


def _trim(store: Path, limit: int, newest: Path) -> None:
    """Remove the least recently used entries. Other files in the folder are not touched."""
    everything = [entry for key in _children(store) for entry in _children(key)]
    total, siblings = 0, 0
    for entry in sorted(everything, key=lambda entry: (entry == newest, _changed(entry)), reverse=True):
        if entry.name.startswith("."):
            if time.time() - _changed(entry) > _ABANDONED_SECONDS:
                shutil.rmtree(entry, ignore_errors=True)
            continue
        with suppress(OSError):
            total += sum(file.stat().st_size for file in entry.iterdir())
        siblings += entry.parent == newest.parent
        if entry != newest and (total > limit or (entry.parent == newest.parent and siblings > ENTRIES_PER_KEY)):
            _remove(entry)
            with suppress(OSError):
                entry.parent.rmdir()


def _remove(entry: Path) -> None:
    with suppress(OSError):
        discard(entry)


def _children(folder: Path) -> list[Path]:
    try:
        return [child for child in folder.iterdir() if _OURS.fullmatch(child.name) and not child.is_symlink()]
    except OSError:
        return []


def _changed(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return time.time()
