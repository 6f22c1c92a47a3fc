"""Edit the folders in which a Linux binary looks for its libraries (RPATH).

Linkers write this machine's folders there. In another checkout those would be wrong, or gone.
"""

import os
import shutil
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from provisioner import process
from provisioner.errors import CheckFailed, MachineLacks
from provisioner.extensions.session import Session
from provisioner.folders import user_cache

_ORIGIN = "$ORIGIN"


def make_portable(session: Session, binary: Path, place: Path) -> list[str]:
    """Remove the toolchain's folders, and make the environment's relative to `place`, where the binary will be.

    A conda Python's own RPATH already reaches its environment's libraries. Return the entries that are left.
    """
    if not _is_elf(binary):
        return []
    before = _entries(binary)
    # torch loads only the libraries of NVIDIA's wheels that it needs itself, which always include the runtime.
    needed = [name for name in _patchelf("--print-needed", binary).split() if not name.startswith("libcudart.")]
    wheels = [folder / "lib" for folder in session.python.nvidia_wheels]
    after = []
    for entry in [*before, *(str(folder) for folder in wheels if any((folder / name).exists() for name in needed))]:
        if not _of_the_build(Path(os.path.normpath(entry)), session):
            installed = any(Path(entry).is_relative_to(folder) for folder in (session.site, session.python.prefix))
            after.append(f"{_ORIGIN}/{os.path.relpath(entry, place)}" if installed else entry)
    _set(binary, before, after)
    return after


def keep_reach(binary: Path, place: Path, package: Path) -> None:
    """Add absolute paths for a binary that goes among the sources, where those relative to `place` lead nowhere."""
    if _is_elf(binary):
        before = _entries(binary)
        outside = (str(folder) for folder in reached(before, place) if not folder.is_relative_to(package))
        _set(binary, before, [*before, *outside])


def reached(entries: Iterable[str], place: Path) -> list[Path]:
    relative = (entry.replace("${ORIGIN}", _ORIGIN) for entry in entries)
    return [Path(os.path.normpath(entry.replace(_ORIGIN, str(place)))) for entry in relative if _ORIGIN in entry]


def _of_the_build(entry: Path, session: Session) -> bool:
    """Return whether a folder is the toolchain's, or one that Python names only because it was linked with it."""
    environment, python = session.environment, session.python
    own = environment.prefix
    tools = [own / "targets", own / "provision"] if own else [environment.toolchain, user_cache()]
    libraries = (Path(python.prefix, "lib"), Path(python.base_prefix, "lib"))
    return entry in libraries or any(folder and entry.is_relative_to(folder) for folder in (*tools, session.scratch))


def _entries(binary: Path) -> list[str]:
    return list(filter(None, _patchelf("--print-rpath", binary).strip().split(":")))


def _set(binary: Path, before: Sequence[str], after: Sequence[str]) -> None:
    if list(after) != list(before):
        # RPATH, since with a RUNPATH the loader would no longer look at Python's own.
        _patchelf("--force-rpath", "--set-rpath", ":".join(dict.fromkeys(after)), binary)
        if not after:
            # Alone, this would leave the old text in the file.
            _patchelf("--remove-rpath", binary)


def _is_elf(binary: Path) -> bool:
    """Return whether a file is a library or a program that the loader handles, and so may have a search path."""
    with binary.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return False
        with suppress(ELFError):
            return bool(list(ELFFile(file).iter_sections("SHT_DYNAMIC")))
    return False


def _patchelf(*arguments: str | Path) -> str:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), *os.get_exec_path()]
    program = shutil.which("patchelf", path=os.pathsep.join(folders))
    if not program:
        raise MachineLacks("patchelf, which is installed with provision, is missing", fix="install provision again")
    result = process.run([program, *arguments])
    if not result.ok:
        raise CheckFailed(f"patchelf cannot handle {Path(arguments[-1]).name}", evidence=result.output.strip()[-500:])
    return result.output
