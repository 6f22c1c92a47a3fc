"""Choose, name and write the files that carry a locked stack to other tools."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import replace

from provisioner.errors import BadInput, CheckFailed
from provisioner.exports import ci, conda
from provisioner.findings import errors
from provisioner.project import generated
from provisioner.project.checking import lock_findings
from provisioner.project.generated import FOLDER, Record
from provisioner.project.locked import Locked
from provisioner.project.project import Project
from provisioner.project.settings import with_settings
from provisioner.project.transaction import Transaction
from provisioner.rules.msvc import (
    CORE_COMPONENT,
    component_for,
    sdk_component,
    toolset_range,
)
from provisioner.rules.stack import Stack
from provisioner.rules.tables import table

log = logging.getLogger(__name__)

_MARK = b"Written by provision"
_WORKFLOWS = ".github/workflows"


def vsconfig(stack: Stack) -> str:
    """Return the file from which Visual Studio offers to install what the project needs."""
    year = table("msvc")["fresh"]["year"]
    component = component_for(toolset_range(stack), year)
    ids = [CORE_COMPONENT, *([component.id] if component else []), sdk_component(year)]
    return json.dumps({"version": "1.0", "components": ids}, indent=2) + "\n"


def export_files(locked: Locked, record: Record) -> dict[str, str]:
    """Return each export's text by its path: conda's, Visual Studio's, and those that were asked for."""
    return _kept_current(locked, record) | _visual_studio(locked, record)


def write_export(locked: Locked, kind: str) -> list[str]:
    """Write one kind of export from the lock as it stands, and return its files. Call it under `working_in`."""
    project, record = locked.project, generated.read_record(locked.project)
    if broken := errors(lock_findings(locked)):
        raise CheckFailed.of(broken)
    if not record.files:
        raise CheckFailed(f"{generated.RECORD} is missing or damaged", cause="stale-file", fix="provision update")
    asked = _KINDS[kind](locked, record)
    # The record says that every export follows the lock, so the others are written too where it has changed them.
    others = _kept_current(locked, record, but=kind)
    changed = {
        name: text for name, text in others.items() if generated.text_digest(text.encode()) != record.files.get(name)
    }

    with Transaction(project) as transaction:
        if kind != "conda" and kind not in locked.settings.exports:
            settings = replace(locked.settings, exports=(*locked.settings.exports, kind))
            generated.write_manifest(
                transaction, with_settings(locked.manifest.text, settings), was=locked.manifest.text
            )
            # A request that was edited by hand still awaits an update.
            if record.request == generated.request_digest(locked.settings):
                record = replace(record, request=generated.request_digest(settings))
        digests = generated.write_files(transaction, asked | changed, record)
        # An export that the user has replaced with a file of their own is no longer ours to check.
        spare = {name for name in record.files if name not in others and not name.startswith((FOLDER, ".vsconfig"))}
        kept = {
            name: digest for name, digest in record.files.items() if not (name in spare and _is_users(project, name))
        }
        generated.write_record(
            transaction, replace(record, lock=generated.lock_digest(locked.lock), files=kept | digests)
        )
    return list(asked)


def _kept_current(locked: Locked, record: Record, *, but: str = "") -> dict[str, str]:
    files = {} if but == "conda" else _conda(locked, record)
    for kind in sorted(set(locked.settings.exports) - {"conda", but}):
        try:
            files |= _KINDS[kind](locked, record)
        except BadInput as error:
            log.warning("the %s export is left out: %s", kind, error)
    return files


def _conda(locked: Locked, record: Record) -> dict[str, str]:
    project = locked.project
    first, *rest = sorted(locked.plans)
    main = _name(project, record, "environment.yml", "environment.provision.yml", "environment.yaml")
    names = {first: main} | {
        platform: _name(
            project, record, main.replace(".yml", f".{platform}.yml"), f"environment.provision.{platform}.yml"
        )
        for platform in rest
    }
    # micromamba knows a lock by the end of its name.
    lock = _name(project, record, "conda-lock.yml", "provision.conda-lock.yml", "conda-lock.yaml")
    files = {name: conda.environment_text(locked, platform, names, lock) for platform, name in names.items()}
    return files | {lock: conda.lock_text(locked, names.values())}


def _visual_studio(locked: Locked, record: Record) -> dict[str, str]:
    if "win-64" not in locked.plans:
        return {}

    # It is JSON, with no room for a comment, and Visual Studio reads it under no other name.
    path, text = locked.project.root / ".vsconfig", vsconfig(locked.stack("win-64"))
    theirs = path.exists() and path.name not in record.files
    if theirs and (
        not path.is_file() or generated.text_digest(path.read_bytes()) != generated.text_digest(text.encode())
    ):
        components = ", ".join(re.findall(r'"(Microsoft\.[^"]+)"', text))
        log.info(".vsconfig is your own, and is left as it is; the stack needs %s", components)
        return {}
    return {path.name: text}


def _docker(locked: Locked, record: Record) -> dict[str, str]:
    name = _name(locked.project, record, "Dockerfile", "Dockerfile.provision")
    theirs = _is_users(locked.project, ".dockerignore")
    files = {name: ci.dockerfile_text(locked, name, users_dockerignore=theirs)}
    return files if theirs else files | {".dockerignore": ci.dockerignore_text()}


def _github(locked: Locked, record: Record) -> dict[str, str]:
    name = _name(locked.project, record, f"{_WORKFLOWS}/provision.yml", f"{_WORKFLOWS}/provision-build.yml")
    return {name: ci.workflow_text(locked)}


_KINDS: dict[str, Callable[[Locked, Record], dict[str, str]]] = {"conda": _conda, "docker": _docker, "github": _github}


def _name(project: Project, record: Record, usual: str, other: str, *alike: str) -> str:
    """Choose a file's name: the recorded one, else `usual`, or `other` if the user has a file of such a name."""
    # Where the second name is the user's too, it is numbered.
    numbered = (other.replace("provision", f"provision{number}", 1) for number in ("", *range(2, 100)))
    other = next(name for name in numbered if not _is_users(project, name))
    for name in (other, usual):
        if (name in record.files or (project.root / name).exists()) and not _is_users(project, name):
            return name
    theirs = [name for name in (usual, *alike) if _is_users(project, name)]
    if theirs and other not in record.files:
        log.info("%s is your own, so provision's is %s", theirs[0], other)
    return other if theirs else usual


def _is_users(project: Project, name: str) -> bool:
    """Return whether a file is there without our opening comment."""
    path = project.root / name
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        return _MARK not in file.read(4096)
