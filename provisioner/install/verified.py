"""Remember that an environment passed verification, so that an install need not compile it again.

A pass holds while every package that was there is unchanged, and each one added since is pure Python.
"""

import os
import re
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from provisioner.install.downloads import site_folders
from provisioner.machine.environment import Environment
from provisioner.machine.gpus import probe_driver
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.project.locked import Locked
from provisioner.project.project import FOLDER, subtable
from provisioner.state import content_digest, file_digest, read_note, write_note

# Inside the environment, so that it goes when the environment does.
_NOTE = "provision/proved.json"
# The JIT folder's name changes with the installed toolkit and the MSVC toolset.
_VARIABLES = (
    "CUDA_HOME",
    "TORCH_CUDA_ARCH_LIST",
    "TORCH_EXTENSIONS_DIR",
    "CC",
    "NVCC_APPEND_FLAGS",
    "PROVISION_PROBLEM",
)
_ACTIVATION_FILES = ("activate.*", "portable/*.py", "stack.json")
# Where a pure Python package may have files: its modules, its commands and its documents.
_PYTHON_PLACES = re.compile(r"(?i)(.*/)?site-packages/|(bin|scripts|share|man|etc/jupyter)/")
_AFFECTS_BUILDS = re.compile(
    r"""(?ix)
    \.(so(\.[0-9.]+)?|pyd|dll)$
    | site-packages/([^/]+\.pth$|(site|user)customize\b)  # Python runs these when it starts.
    | site-packages/(torch|nvidia|numpy|setuptools|distutils|ninja)(/|\.py$)
    | ^(bin|scripts)/(.*-)?(nvcc|ptxas|ninja|ccache|cl|link|ld|as|g?cc|[gc]\+\+|python[0-9.]*)(\.\w+)?$
    """
)
# setuptools and torch load these entry points unasked.
_PLUGIN_GROUPS = ("distutils.", "setuptools.", "egg_info.", "torch.")


def is_verified(locked: Locked, prefix: Path, environment: Environment) -> bool:
    """Return whether the latest pass still holds."""
    note, packages = _read(prefix), _packages(locked, prefix)
    if (
        note.get("settings") != _settings_digest(locked, environment)
        or not note["packages"].items() <= packages.items()
    ):
        return False
    return all(_is_pure_python(name, prefix) for name in packages.keys() - note["packages"].keys())


def has_passed(prefix: Path) -> bool:
    """Return whether the latest verification passed, whatever has changed since."""
    return (prefix / _NOTE).exists()


def note_verified(locked: Locked, prefix: Path, environment: Environment) -> None:
    write_note(
        prefix / _NOTE, {"settings": _settings_digest(locked, environment), "packages": _packages(locked, prefix)}
    )


def forget_verified(prefix: Path) -> None:
    (prefix / _NOTE).unlink(missing_ok=True)


def is_untouched(locked: Locked, prefix: Path) -> bool:
    """Return whether nothing has changed since `note_untouched`. Unlike `is_verified`, it needs no slow activation."""
    inputs = _inputs_digest(locked, prefix)
    return bool(inputs) and _read(prefix).get("inputs") == inputs


def note_untouched(locked: Locked, prefix: Path) -> None:
    if note := _read(prefix):
        write_note(prefix / _NOTE, note | {"inputs": _inputs_digest(locked, prefix)})


def _read(prefix: Path) -> dict[str, Any]:
    note = read_note(prefix / _NOTE)
    return note if isinstance(note, dict) and isinstance(note.get("packages"), dict) else {}


def _settings_digest(locked: Locked, environment: Environment) -> str:
    return _activation_digest(locked, [environment.variables.get(name) for name in _VARIABLES])


def _inputs_digest(locked: Locked, prefix: Path) -> str:
    """Hash the packages and all that activation starts from. Return "" where only activating can tell the result."""
    host = host_platform()
    own_scripts = any(subtable(table, "activation").get("scripts") for table in locked.manifest.user_tables(host))
    if own_scripts or WINDOWS or locked.plans[host].toolkit == "system":
        return ""
    inherited = sorted(item for item in os.environ.items() if item[0].startswith(("PROVISION_", *_VARIABLES)))
    return _activation_digest(locked, [_packages(locked, prefix), locked.manifest.text, inherited])


def _activation_digest(locked: Locked, more: object) -> str:
    """Hash the project's activation files, the driver with its GPUs, and `more`."""
    files = sorted(path for pattern in _ACTIVATION_FILES for path in (locked.project.root / FOLDER).glob(pattern))
    return content_digest(ascii([[file_digest(path) for path in files if path.is_file()], probe_driver(), more]))


def _packages(locked: Locked, prefix: Path) -> dict[str, str]:
    """Identify each installed package: conda's by their records' paths, and the lock's PyPI packages by name."""
    host, records = host_platform(), sorted((prefix / "conda-meta").glob("*.json"))
    conda = {f"conda-meta/{path.name}": str(path.stat().st_mtime_ns) for path in records}
    wheels = sorted(locked.lock.wheels.get(host, {}).items())
    return conda | {name: content_digest(ascii(wheel), 16) for name, wheel in wheels}


def _is_pure_python(name: str, prefix: Path) -> bool:
    """Return whether a package holds only Python that no build runs unless it imports it."""
    files = _installed_files(name, prefix)
    if not files or any(_AFFECTS_BUILDS.search(file) or not _PYTHON_PLACES.match(file) for file in files):
        return False
    metadata = {(prefix / file).parent for file in files if file.endswith("-info/entry_points.txt")}
    points = (point for folder in metadata for point in PathDistribution(folder).entry_points)
    return not any(point.group.startswith(_PLUGIN_GROUPS) for point in points)


def _installed_files(name: str, prefix: Path) -> list[str]:
    """List the files of one of `_packages`, relative to the prefix. Return none where they cannot be told."""
    if name.startswith("conda-meta/"):
        return [file.replace("\\", "/") for file in (read_note(prefix / name) or {}).get("files", ())]
    if any(prefix.glob(f"conda-meta/{re.sub('[-_.]', '[-_.]', name.lower())}-[0-9]*.json")):
        return []  # It has replaced the files of a conda package.
    return [
        Path(os.path.relpath(folder.parent / file, prefix)).as_posix()
        for site in site_folders(prefix)
        for folder in site.glob("*.dist-info")
        if canonicalize_name(folder.name.partition("-")[0]) == canonicalize_name(name)
        for file in PathDistribution(folder).files or ()
    ]
