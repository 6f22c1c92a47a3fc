"""provision clean: list and remove what provision keeps outside projects."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from provisioner.folders import user_cache
from provisioner.pixi.runner import end_orphans
from provisioner.state import DISCARDED, discard, exclusive
from provisioner.toolchain.store import RECORD, read_record, ready_in, toolchains_folder

# PROVISION_CACHE_DIR may hold the user's files too, even in folders of these names, so only these entries are ours.
# Each is a glob in which <N> is N hex digits. After " : " comes a glob that has to match inside the entry as well.
_DRAFT = ".???????? : [sd]"
_TOOLCHAINS = (f"cuda-*.*-<8> : {RECORD}", "cuda-*.*-<8> : .pixi/config.toml")
_FOLDERS = {
    "pythons": ("JIT builds and links", "<12> : pip/pip*", "<8>.json", "shell/.zshenv", "shell/.zshrc"),
    "python-headers": ("Python headers", "3.*-*-*64 : include/Python.h", _DRAFT),
    "wheels": ("built wheels", "**/<32>/<32> : record.json", "**/<32>/.<32>", f"**/<32>/.<32>{DISCARDED}"),
    "sources": ("fetched sources", "<20>", "pins/<24>", "wheels/<32>", _DRAFT),
    "copies": ("copies of sources, left by killed builds", "<12>"),
    "built": ("records of what was built", "<16>/<32>.json"),
    "logs": ("build logs", "<8>/build-*.log", "<8>/probe.log", "<8>/compile-commands"),
    "build-tools": ("build tools", "<16> : *.dist-info", "pip-for-3.* : pip", _DRAFT),
    "bytecode": ("bytecode", "*/**/*.cpython-*.pyc"),
    "mirrored": ("packages from projects' own mirrors", "<20>"),
    "uv": ("metadata of PyPI packages", "CACHEDIR.TAG", ".gitignore", ".lock", "*-v[0-9]*"),
    "pixi": ("pixi", "environment : conda-meta/pixi-[0-9]*.json", "environment : .provision"),
}


@dataclass(frozen=True, kw_only=True)
class Kept:
    what: str
    path: Path
    parts: list[Path]
    """What provision made: the folder itself, or some of its contents."""
    files: dict[tuple[int, int], int]
    """Their sizes, by device and inode."""
    removable: bool = True

    @property
    def size(self) -> int:
        return sum(self.files.values())


def removable_size(entries: list[Kept]) -> int:
    """Add up the sizes, counting once a file that toolchains share through hard links."""
    return sum({file: size for entry in entries if entry.removable for file, size in entry.files.items()}.values())


def list_kept() -> list[Kept]:
    """List what provision made in its cache, and the shared store of wheels."""
    toolchains = sorted({*_ours(toolchains_folder(), _TOOLCHAINS), *filter(ready_in, toolchains_folder().glob("*"))})
    groups = [(_toolchain_name(folder), folder, [folder]) for folder in toolchains]
    for name, (what, *patterns) in _FOLDERS.items():
        folder = user_cache() / name
        parts = _ours(folder, patterns)
        if name == "pixi" and parts:
            parts = [*folder.glob("pixi"), *folder.glob("pixi.exe"), *folder.glob("*.dll"), *parts]
        groups.append((what, folder, parts))
    shared = Path(os.environ["PROVISION_WHEELS"]).expanduser().resolve() if os.environ.get("PROVISION_WHEELS") else None
    found = []
    for what, folder, parts in groups:
        if shared and folder.name == "wheels":
            parts = [part for part in parts if not part.resolve().is_relative_to(shared)]
        if parts:
            found.append(Kept(what=what, path=folder, parts=parts, files=_sizes(parts)))
    if shared and shared.is_dir():
        what = "PROVISION_WHEELS, never removed"
        found.append(Kept(what=what, path=shared, parts=[], files=_sizes([shared]), removable=False))
    return found


def remove(entries: list[Kept]) -> None:
    """Delete the entries, and the toolchains' downloads in pixi's cache that nothing else links to."""
    downloads: list[str] = []
    for entry in entries:
        if entry.path.parent == toolchains_folder():
            with exclusive(entry.path):
                end_orphans(entry.path)
                record = read_record(entry.path)
                downloads += record.downloaded if record else []
                _remove(entry.path, toolchains_folder())
        else:
            for part in entry.parts:
                _remove(part, entry.path)
    for package in map(Path, downloads):
        if (package / "info" / "index.json").exists() and all(file.st_nlink == 1 for file in _files(package)):
            discard(package)


def _ours(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Find the entries of a folder that match. A link, a `__pycache__` and a name such as a date are the user's."""
    found = set()
    for pattern in (*patterns, f".*{DISCARDED}"):
        outer, _, inner = re.sub(r"<(\d+)>", lambda match: "[0-9a-f]" * int(match[1]), pattern).partition(" : ")
        for path in folder.glob(outer):
            proved = any(path.glob(inner)) if inner else not path.stem.isdecimal()
            if proved and not path.is_symlink() and path.parent.name != "__pycache__":
                found.add(path)
    return sorted(found)


def _toolchain_name(folder: Path) -> str:
    toolchain = ready_in(folder)
    if not toolchain:
        return "unfinished toolchain"
    parts = [f"CUDA {toolchain.cuda} (installed)" if toolchain.source == "system" else f"CUDA {toolchain.cuda}"]
    return "toolchain: " + ", ".join([*parts, f"gcc {toolchain.gcc}"] if toolchain.gcc else parts)


def _files(path: Path) -> Iterator[os.stat_result]:
    below = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    for file in below if path.is_dir() else [str(path)]:
        with suppress(OSError):
            yield os.lstat(file)


def _sizes(paths: Iterable[Path]) -> dict[tuple[int, int], int]:
    return {(file.st_dev, file.st_ino): file.st_size for path in paths for file in _files(path)}


def _remove(path: Path, top: Path) -> None:
    """Delete a file or a folder, and the folders up to `top` that this leaves empty."""
    if path.is_dir():
        discard(path)
    else:
        path.unlink(missing_ok=True)
    with suppress(OSError):
        for parent in path.parents:
            # Windows' rmdir would take a link or a junction away.
            if not parent.is_relative_to(top) or parent.resolve() != parent.parent.resolve() / parent.name:
                break
            parent.rmdir()
