"""Find Visual Studio, its MSVC toolsets and the Windows SDKs. Nothing here runs a compiler or judges a version."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from .plan import numbers

_YEARS = {15: 2017, 16: 2019, 17: 2022, 18: 2026}
_PRODUCT = "Microsoft Visual Studio"
_SDK_KEYS = (
    (r"Microsoft\Microsoft SDKs\Windows\v10.0", "InstallationFolder"),
    (r"Microsoft\Windows Kits\Installed Roots", "KitsRoot10"),
)
_FIXED_DRIVE = 3


class Toolset(NamedTuple):
    version: str
    """The folder's name, such as 14.39.33519."""
    path: str
    missing: tuple[str, ...] = ()
    """The parts that an x64 build needs and that are not there, relative to `path`."""
    hollow: bool = False
    """Its header folder is there, with nothing in it."""

    @property
    def cl(self) -> str:
        return os.path.join(self.path, "bin", "Hostx64", "x64", "cl.exe")


class Instance(NamedTuple):
    path: str
    name: str
    year: int
    """0 where nothing tells."""
    toolsets: tuple[Toolset, ...]
    """Newest first. Empty for an install without the C++ tools."""
    prerelease: bool = False
    channel: str = ""
    """The installer's id of its updates, where vswhere has told it."""

    @property
    def vcvarsall(self) -> str:
        return os.path.join(self.path, "VC", "Auxiliary", "Build", "vcvarsall.bat")


class Sdk(NamedTuple):
    version: str
    root: str
    missing: tuple[str, ...] = ()
    """Relative to `root`."""
    hollow: bool = False

    def folders(self, kind: str) -> list[str]:
        """Return what an x64 build needs under "Include", "Lib" or "bin"."""
        parts = {"Include": [["ucrt"], ["um"], ["shared"]], "Lib": [["ucrt", "x64"], ["um", "x64"]], "bin": [["x64"]]}
        return [os.path.join(self.root, kind, self.version, *part) for part in parts[kind]]


def find_instances(environ: Mapping[str, str], *, vswhere: bool = True, known: Iterable[str] = ()) -> list[Instance]:
    """Find every Visual Studio and Build Tools from 2017 on, newest first. `known` adds folders to look at."""
    environ = _upper(environ)
    records = [*(_ask_vswhere(environ) if vswhere else ()), *_installer_records(environ)]
    for folder in (*_usual_folders(environ), *_inherited_folders(environ), *known):
        # An uninstall leaves empty folders behind.
        if any(os.path.isdir(os.path.join(folder, part)) for part in ("VC", "Common7", "MSBuild")):
            records.append({"installationPath": folder})
    found: dict[str, Instance] = {}
    for record in records:
        path = record.get("installationPath") if isinstance(record, dict) else None
        if isinstance(path, str) and os.path.isdir(path) and _identity(path) not in found:
            found[_identity(path)] = _instance(os.path.abspath(path), record)
    return sorted(found.values(), key=lambda each: (-each.year, each.prerelease, each.path))


def find_sdks(environ: Mapping[str, str]) -> list[Sdk]:
    """Find every Windows 10 or 11 SDK, whole or not, newest first."""
    environ = _upper(environ)
    roots = [*_registered_sdk_roots(), environ.get("WINDOWSSDKDIR", "")]
    roots += [os.path.join(folder, "Windows Kits", "10") for folder in _program_folders(environ)]
    found: dict[tuple[str, str], Sdk] = {}
    for root in filter(None, roots):
        for version in _versions(root, "Include") | _versions(root, "Lib"):
            sdk = Sdk(version, os.path.abspath(root))
            needed = sdk.folders("Include") + sdk.folders("Lib")
            sdk = sdk._replace(missing=_absent(sdk.root, needed), hollow=_hollow(needed[0]))
            found.setdefault((_identity(root), version), sdk)
    return sorted(found.values(), key=lambda each: numbers(each.version), reverse=True)


def installer_folder(environ: Mapping[str, str]) -> str:
    """Return the folder of setup.exe and vswhere.exe."""
    return os.path.join(_upper(environ).get("PROGRAMFILES(X86)") or r"C:\Program Files (x86)", _PRODUCT, "Installer")


def _instance(path: str, record: dict[str, Any]) -> Instance:
    parent, edition = os.path.split(path)
    folder = os.path.join(path, "VC", "Tools", "MSVC")
    toolsets = [_toolset(folder, version) for version in sorted(_versions(folder), key=numbers, reverse=True)]
    stated = re.match("[0-9]+", str(record.get("installationVersion", os.path.basename(parent))))
    number = int(stated[0]) if stated else 0
    year = _YEARS.get(number, number if 2017 <= number < 2100 else 0)
    name = record.get("displayName") or " ".join(filter(None, ["Visual Studio", str(year or ""), edition]))
    prerelease = bool(record.get("isPrerelease")) or edition.lower() in ("preview", "insiders")
    return Instance(path, str(name), year, tuple(toolsets), prerelease, str(record.get("channelId", "")))


def _toolset(folder: str, version: str) -> Toolset:
    toolset = Toolset(version, os.path.join(folder, version))
    include, lib = os.path.join(toolset.path, "include"), os.path.join(toolset.path, "lib", "x64")
    return toolset._replace(missing=_absent(toolset.path, [toolset.cl, include, lib]), hollow=_hollow(include))


def _ask_vswhere(environ: Mapping[str, str]) -> list[Any]:
    import subprocess

    folders = [installer_folder(environ), *_path(environ)]
    for program in filter(os.path.isfile, (os.path.join(folder, "vswhere.exe") for folder in folders)):
        # Without -products, Build Tools are left out.
        command = [program, "-all", "-prerelease", "-products", "*", "-format", "json", "-utf8"]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
            return list(json.loads(done.stdout))
        except (OSError, ValueError, TypeError, subprocess.SubprocessError):
            continue
    return []


def _installer_records(environ: Mapping[str, str]) -> Iterator[Any]:
    """Read the installer's records, as vswhere does."""
    if environ.get("PROGRAMDATA"):
        for folder in _children(environ["PROGRAMDATA"], "Microsoft", "VisualStudio", "Packages", "_Instances"):
            try:
                with open(os.path.join(folder, "state.json"), "rb") as file:
                    yield json.load(file)
            except (OSError, ValueError):
                continue


def _usual_folders(environ: Mapping[str, str]) -> Iterator[str]:
    drives = _drives()
    for folder in (*_program_folders(environ), *drives):
        for release in _children(folder, _PRODUCT):
            if os.path.basename(release).isdigit():
                yield from _children(release)
    # Microsoft's instructions for containers install here.
    yield from (os.path.join(drive, "BuildTools") for drive in drives)


def _inherited_folders(environ: Mapping[str, str]) -> Iterator[str]:
    for name, value in environ.items():
        if value and re.fullmatch("VS([0-9]{4})?INSTALLDIR", name):
            yield value.strip('"')
    named = [value for name, value in environ.items() if re.fullmatch("VC(TOOLS)?INSTALLDIR|VS1[5-9]0COMNTOOLS", name)]
    for folder in (*named, *_path(environ)):
        inside = re.match(r"(.+)[\\/](VC[\\/]?$|VC[\\/]Tools[\\/]MSVC[\\/]|Common7[\\/]Tools)", folder, re.I)
        if inside and os.path.isdir(os.path.join(inside[1], "VC", "Tools")):
            yield inside[1]


def _program_folders(environ: Mapping[str, str]) -> list[str]:
    """List the Program Files folders: those that Windows names, and those on the other drives."""
    stated = [environ.get(name, "") for name in ("PROGRAMFILES(X86)", "PROGRAMW6432", "PROGRAMFILES")]
    # The two lie side by side, and only the variable for the 32-bit one means the same in every process.
    stated.append(stated[0].replace(" (x86)", ""))
    system = environ.get("SYSTEMDRIVE", "C:").upper() + "\\"
    drives = [drive for drive in _drives() if drive != system or not stated[0]]
    others = [drive + name for drive in drives for name in ("Program Files (x86)", "Program Files")]
    return list(dict.fromkeys(filter(None, stated + others)))


def _drives() -> list[str]:
    """List the local disks. Looking at a network drive that is out of reach can take half a minute."""
    drives: list[str] = []
    if sys.platform == "win32":
        try:
            import ctypes
        except ImportError:  # Before activation, an old conda Python may not find its libffi.
            return ["C:\\"]
        roots = (f"{letter}:\\" for letter in "CDEFGHIJKLMNOPQRSTUVWXYZ")
        drives = [root for root in roots if ctypes.windll.kernel32.GetDriveTypeW(root) == _FIXED_DRIVE]
    return drives


def _registered_sdk_roots() -> list[str]:
    roots: list[str] = []
    if sys.platform == "win32":
        import winreg

        for key, name in _SDK_KEYS:
            for software in (r"SOFTWARE\Wow6432Node", "SOFTWARE"):
                for hive in (winreg.HKEY_LOCAL_MACHINE, winreg.HKEY_CURRENT_USER):
                    try:
                        with winreg.OpenKey(hive, f"{software}\\{key}") as opened:
                            roots.append(str(winreg.QueryValueEx(opened, name)[0]))
                    except OSError:
                        continue
    return roots


def _upper(environ: Mapping[str, str]) -> dict[str, str]:
    return {name.upper(): value for name, value in environ.items()}


def _path(environ: Mapping[str, str]) -> list[str]:
    return [folder.strip('"') for folder in environ.get("PATH", "").split(os.pathsep) if folder]


def _identity(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _children(*parts: str) -> list[str]:
    try:
        return [os.path.join(*parts, name) for name in sorted(os.listdir(os.path.join(*parts)))]
    except OSError:
        return []


def _versions(*parts: str) -> set[str]:
    names = map(os.path.basename, _children(*parts))
    return {name for name in names if re.fullmatch(r"[0-9]{2}(\.[0-9]{1,9}){1,3}", name)}


def _absent(root: str, paths: list[str]) -> tuple[str, ...]:
    return tuple(os.path.relpath(path, root) for path in paths if not os.path.exists(path))


def _hollow(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return not any(entries)
    except OSError:
        return False
