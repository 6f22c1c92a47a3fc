"""Opening and closing a wheel."""

import re
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile


def unpack(wheel: Path, folder: Path) -> None:
    """As it will lie in site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            file = Path(archive.extract(member, folder))
            if member.external_attr >> 16 & 0o111:
                file.chmod(0o755)
    for library in [*folder.glob("*.data/purelib"), *folder.glob("*.data/platlib")]:
        shutil.copytree(library, folder, dirs_exist_ok=True)
        shutil.rmtree(library)


def pack(folder: Path, wheel: Path, *, compress: bool) -> None:
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with WheelFile(wheel, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as archive:
        archive.write_files(str(folder))


def info_folder(folder: Path) -> Path:
    return next(folder.glob("*.dist-info"))


def distribution(folder: Path) -> metadata.Distribution:
    return metadata.Distribution.at(info_folder(folder))


def members(folder: Path) -> list[str]:
    """The files that are imported, or lie beside those that are."""
    files = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return sorted(file for file in files if not file.partition("/")[0].endswith((".dist-info", ".data")))


def is_binary(name: str) -> bool:
    return bool(re.search(r"\.(?:so(?:\.[0-9]+)*|pyd|dll)$", name))


def is_module(name: str) -> bool:
    """Return whether a binary may be one that Python loads by itself."""
    return name.endswith((".so", ".pyd"))
