"""Remembering that an environment has been verified, so that an install with nothing changed need not compile."""

import hashlib
import os
from pathlib import Path

from provisioner.machine.environment import Environment
from provisioner.machine.gpus import probe_driver
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.project.generated import FOLDER
from provisioner.project.locked import Locked
from provisioner.project.manifest import for_platform
from provisioner.project.project import Project, subtable
from provisioner.state import read_note, write_note

# Inside the environment, so that they go when it does.
_STAMP, _INPUTS = "provision/proved.json", "provision/proved-inputs.json"
# The JIT folder's name changes with the installed toolkit and the MSVC toolset.
_VARIABLES = (
    "CUDA_HOME",
    "TORCH_CUDA_ARCH_LIST",
    "TORCH_EXTENSIONS_DIR",
    "CC",
    "NVCC_APPEND_FLAGS",
    "PROVISION_PROBLEM",
)


def is_verified(project: Project, environment: Environment) -> bool:
    return bool(read_note(_stamp(environment)) == _fingerprint(project, environment))


def has_passed(prefix: Path) -> bool:
    """Whether the latest verification passed, whatever has changed since."""
    return (prefix / _STAMP).exists()


def note_verified(project: Project, environment: Environment) -> None:
    write_note(_stamp(environment), _fingerprint(project, environment))


def forget_verified(environment: Environment) -> None:
    _stamp(environment).unlink(missing_ok=True)


def is_untouched(locked: Locked, prefix: Path) -> bool:
    """Whether the verification still holds, told without activating, which takes longer than the rest of an install."""
    inputs = _inputs(locked, prefix)
    return bool(inputs) and read_note(prefix / _INPUTS) == inputs


def note_untouched(locked: Locked, prefix: Path) -> None:
    write_note(prefix / _INPUTS, _inputs(locked, prefix))


def _inputs(locked: Locked, prefix: Path) -> str:
    """A digest of the verification and all that activation starts from, or nothing where only activating can tell."""
    host, passed = host_platform(), read_note(prefix / _STAMP)
    tables = [table for feature in locked.manifest.user_features() for table in for_platform(feature, host)]
    own_scripts = any(subtable(table, "activation").get("scripts") for table in tables)
    if not passed or own_scripts or WINDOWS or locked.plans[host].toolkit == "system":
        return ""
    inherited = sorted(item for item in os.environ.items() if item[0].startswith(("PROVISION_", *_VARIABLES)))
    return _digest(locked.project, prefix, [passed, locked.manifest.text, inherited])


def _stamp(environment: Environment) -> Path:
    assert environment.prefix
    return environment.prefix / _STAMP


def _fingerprint(project: Project, environment: Environment) -> str:
    assert environment.prefix
    return _digest(project, environment.prefix, [environment.variables.get(name) for name in _VARIABLES])


def _digest(project: Project, prefix: Path, more: object) -> str:
    files = sorted(path for path in (project.root / FOLDER).rglob("*") if path.is_file() and path.suffix != ".pyc")
    records = sorted((path.name, path.stat().st_mtime_ns) for path in (prefix / "conda-meta").glob("*.json"))
    digest = hashlib.sha256(ascii([records, more, probe_driver()]).encode())
    for path in (project.lock, *files):
        digest.update(path.read_bytes())
    return digest.hexdigest()
