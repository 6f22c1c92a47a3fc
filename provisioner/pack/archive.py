"""Write and read a pack: a ZIP file whose last member lists the others, each with its hash."""

import hashlib
import json
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, cast, get_args
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from provisioner.errors import BadInput, CheckFailed
from provisioner.state import any_length

Kind = Literal["locked", "spare", "pixi", "sources", "git", "built"]
"""
locked   a conda package, wheel or source archive of the lock
spare    a wheel that a build may ask for
pixi     pixi's program, or a library that it loads
sources  an extension's fetched sources, as a tar file
git      the repository of a PyPI package from git, as a tar file
built    an extension's wheel
"""
FORMAT = 1
INDEX = "provision-pack.json"
MAX_INDEX_BYTES = 200_000_000
_NAME = re.compile(r"(?:(?:bin|lib)/)?\w[\w.+!~ -]*")
_BLOCK = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Item:
    kind: Kind
    name: str
    sha256: str
    md5: str
    """Some old conda packages have no other hash in a lock."""
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def member(self) -> str:
        return f"{self.kind}/{self.name}"


@dataclass(frozen=True, kw_only=True)
class Contents:
    stack: str
    platform: str
    lock: str
    """A digest of that stack's packages on that platform."""
    items: Sequence[Item] = ()


class _Hashing:
    """Hashes all that is written, and passes it on."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file, self.sha256, self.md5 = file, hashlib.sha256(), hashlib.md5(usedforsecurity=False)

    def write(self, block: bytes) -> int:
        self.sha256.update(block)
        self.md5.update(block)
        return self._file.write(block) if self._file else len(block)


class Writer:
    """Each file goes straight into the pack, so none is held in memory or kept a second time."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self.items: dict[str, Item] = {}

    def has(self, kind: Kind, name: str) -> bool:
        return f"{kind}/{name}" in self.items

    @contextmanager
    def adding(self, kind: Kind, name: str, **details: Any) -> Iterator[IO[bytes]]:
        if not _NAME.fullmatch(name) or self.has(kind, name):
            raise BadInput(f"{name!r} cannot be packed: its name is taken, or is not that of a plain file")
        info = ZipInfo(f"{kind}/{name}")
        # Packages and wheels are compressed already.
        info.compress_type = ZIP_DEFLATED if kind in ("pixi", "sources") else ZIP_STORED
        with self._archive.open(info, "w", force_zip64=True) as member:
            hashing = _Hashing(member)
            yield cast(IO[bytes], hashing)
        hashes = {"sha256": hashing.sha256.hexdigest(), "md5": hashing.md5.hexdigest()}
        self.items[info.filename] = Item(kind=kind, name=name, details=details, **hashes)

    def add_file(self, kind: Kind, name: str, path: Path, **details: Any) -> None:
        with path.open("rb") as source, self.adding(kind, name, **details) as member:
            shutil.copyfileobj(source, member, _BLOCK)

    def add_folder(self, kind: Kind, name: str, folder: Path, **details: Any) -> None:
        def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            return entry

        with self.adding(kind, name, **details) as member, tarfile.open(fileobj=member, mode="w|") as tar:
            tar.add(any_length(folder), ".", filter=without_owner)


@contextmanager
def writing(path: Path, contents: Contents) -> Iterator[Writer]:
    """Write a pack, which gets its name only once it is whole."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with ZipFile(draft, "w") as archive:
            yield (writer := Writer(archive))
            items = [asdict(item) for item in writer.items.values()]
            archive.writestr(INDEX, json.dumps({"format": FORMAT, **vars(contents), "items": items}), ZIP_DEFLATED)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Pack:
    path: Path
    contents: Contents

    @classmethod
    def read(cls, path: Path) -> "Pack":
        """Read the list of contents, and nothing else."""
        if not path.is_file():
            raise BadInput(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        with _damage_in(path), ZipFile(path) as archive:
            if archive.getinfo(INDEX).file_size > MAX_INDEX_BYTES:
                raise ValueError(f"its list of contents is over the limit of {MAX_INDEX_BYTES // 10**6} MB")
            data = json.loads(archive.read(INDEX))
            if data.pop("format") != FORMAT:
                raise BadInput(f"a newer provision made {path.name}", cause="newer-format", fix="upgrade provision")
            items = [Item(**item) for item in data.pop("items")]
            if not all(item.kind in get_args(Kind) and _NAME.fullmatch(item.name) for item in items):
                raise ValueError("it lists a file under a name that provision does not write")
            return cls(path, Contents(items=items, **{key: str(value) for key, value in data.items()}))

    def items(self, *kinds: Kind) -> list[Item]:
        return [item for item in self.contents.items if item.kind in kinds]

    def verify(self) -> None:
        """Read every file, and raise if one does not have its hashes."""
        with _damage_in(self.path):
            for item in self.contents.items:
                self.copy(item, cast(IO[bytes], hashing := _Hashing()))
                if (hashing.sha256.hexdigest(), hashing.md5.hexdigest()) != (item.sha256, item.md5):
                    raise ValueError(f"{item.name} does not have its hash")

    def size_of(self, item: Item) -> int:
        with ZipFile(self.path) as archive:
            return archive.getinfo(item.member).file_size

    def copy(self, item: Item, into: IO[bytes]) -> None:
        with ZipFile(self.path) as archive, archive.open(item.member) as member:
            shutil.copyfileobj(member, into, _BLOCK)

    def extract_file(self, item: Item, folder: Path) -> Path:
        (path := folder / item.name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            self.copy(item, file)
        return path

    def extract_folder(self, item: Item, folder: Path) -> None:
        with (
            _damage_in(self.path),
            ZipFile(self.path) as archive,
            archive.open(item.member) as member,
            tarfile.open(fileobj=member, mode="r|") as tar,
        ):
            tar.extractall(any_length(folder), filter="tar")


@contextmanager
def _damage_in(path: Path) -> Iterator[None]:
    wrong = (ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError)
    try:
        yield
    except (*wrong, BadZipFile, tarfile.TarError, zlib.error) as error:
        raise CheckFailed(
            f"{path.name} is damaged, or is not a pack",
            cause="pack-damaged",
            evidence=str(error)[:300],
            fix="copy it again, or make a new one with `provision pack --out FILE`",
        ) from None
