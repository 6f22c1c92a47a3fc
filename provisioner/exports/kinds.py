"""Choose, name and write the files that carry a locked stack to other tools."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from provisioner.errors import BadInput, CheckFailed
from provisioner.exports import ci, conda
from provisioner.findings import errors
from provisioner.project import generated
from provisioner.project.checking import lock_findings
from provisioner.project.generated import Record
from provisioner.project.locked import Locked
from provisioner.project.project import FOLDER, Project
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
_WORKFLOWS, _DEV = ".github/workflows", ".devcontainer"


def vsconfig(*stacks: Stack) -> str:
    """Return the file from which Visual Studio offers to install what the project needs."""
    year = table("msvc")["fresh"]["year"]
    components = filter(None, (component_for(toolset_range(stack), year) for stack in stacks))
    ids = [CORE_COMPONENT, *dict.fromkeys(component.id for component in components), sdk_component(year)]
    return json.dumps({"version": "1.0", "components": ids}, indent=2) + "\n"


def export_files(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    """Return each export's text by its path: conda's, Visual Studio's, and those that were asked for."""
    return _kept_current(stacks, record) | _visual_studio(stacks, record)


def write_export(locked: Locked, kind: str) -> list[str]:
    """Write one kind of export from the lock as it stands, and return its files. Call it under `working_in`."""
    project, record = locked.project, generated.read_record(locked.project)
    stacks = locked.every_stack()
    if broken := errors(finding for each in stacks for finding in lock_findings(each)):
        raise CheckFailed.of(broken)
    if not record.files:
        raise CheckFailed(f"{generated.RECORD} is missing or damaged", cause="stale-file", fix="provision update")
    asked = _KINDS[kind](stacks, record)
    # The record says that every export follows the lock, so the others are written too where it has changed them.
    others = _kept_current(stacks, record, but=kind)
    changed = {
        name: text for name, text in others.items() if generated.text_digest(text.encode()) != record.files.get(name)
    }

    sources = {
        each.project.stack_name: replace(record.of(each.project), lock=generated.lock_digest(each.lock))
        for each in stacks
    }
    with Transaction(project) as transaction:
        if kind != "conda" and kind not in locked.settings.exports:
            exports = (*locked.settings.exports, kind)
            text = with_settings(locked.manifest.text, replace(locked.settings, exports=exports), project.stack_name)
            generated.write_manifest(transaction, text, was=locked.manifest.text)
            # A request that was edited by hand still awaits an update.
            for each in stacks:
                if (old := sources[each.project.stack_name]).request == generated.request_digest(each.settings):
                    request = generated.request_digest(replace(each.settings, exports=exports))
                    sources[each.project.stack_name] = replace(old, request=request)
        digests = generated.write_files(transaction, asked | changed, record)
        # An export that the user has replaced with a file of their own is no longer ours to check.
        spare = {name for name in record.files if name not in others and not name.startswith((FOLDER, ".vsconfig"))}
        kept = {
            name: digest for name, digest in record.files.items() if not (name in spare and _is_users(project, name))
        }
        generated.write_record(transaction, Record(stacks={**record.stacks, **sources}, files=kept | digests))
    return list(asked)


def _kept_current(stacks: Sequence[Locked], record: Record, *, but: str = "") -> dict[str, str]:
    files = {} if but == "conda" else _conda(stacks, record)
    for kind in sorted(set(stacks[0].settings.exports) - {"conda", but}):
        try:
            files |= _KINDS[kind](stacks, record)
        except BadInput as error:
            log.warning("the %s export is left out: %s", kind, error)
    return files


def _conda(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    """The main stack's files lie at the top, and each other stack's in its own folder."""
    locked, project = stacks[0], stacks[0].project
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
    files = _conda_files(locked, names, lock)
    for other in stacks[1:]:
        own = _conda_files(other, {name: f"environment.{name}.yml" for name in sorted(other.plans)}, "conda-lock.yml")
        files |= {f"{other.project.stack_folder}/{name}": text for name, text in own.items()}
    return files


def _conda_files(locked: Locked, names: dict[str, str], lock: str) -> dict[str, str]:
    files = {name: conda.environment_text(locked, platform, names, lock) for platform, name in names.items()}
    return files | {lock: conda.lock_text(locked, names.values())}


def _visual_studio(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    windows = [each.stack("win-64") for each in stacks if "win-64" in each.plans]
    if not windows:
        return {}

    # It is JSON, with no room for a comment, and Visual Studio reads it under no other name.
    path, text = stacks[0].project.root / ".vsconfig", vsconfig(*windows)
    theirs = path.exists() and path.name not in record.files
    if theirs and (
        not path.is_file() or generated.text_digest(path.read_bytes()) != generated.text_digest(text.encode())
    ):
        components = ", ".join(re.findall(r'"(Microsoft\.[^"]+)"', text))
        log.info(".vsconfig is your own, and is left as it is; the stack needs %s", components)
        return {}
    return {path.name: text}


def _docker(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    name = _name(stacks[0].project, record, "Dockerfile", "Dockerfile.provision")
    theirs = _is_users(stacks[0].project, ".dockerignore")
    files = {name: ci.dockerfile_text(stacks, name, users_dockerignore=theirs)}
    return files if theirs else files | {".dockerignore": ci.dockerignore_text()}


def _devcontainer(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    usual, other, alike = (
        f"{_DEV}/{name}" for name in ("devcontainer.json", "provision/devcontainer.json", "Dockerfile")
    )
    name = _name(stacks[0].project, record, usual, other, alike, ".devcontainer.json")
    dockerfile = name.replace("devcontainer.json", "Dockerfile")
    if _is_users(stacks[0].project, dockerfile):
        raise BadInput(f"{dockerfile} is your own, and {name} is not", fix=f"delete {name}, or rename {dockerfile}")
    return dict(zip((name, dockerfile), ci.devcontainer_texts(stacks), strict=True))


def _apptainer(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    name = _name(stacks[0].project, record, "apptainer.def", "apptainer.provision.def")
    return {name: ci.apptainer_text(stacks, name)}


def _github(stacks: Sequence[Locked], record: Record) -> dict[str, str]:
    name = _name(stacks[0].project, record, f"{_WORKFLOWS}/provision.yml", f"{_WORKFLOWS}/provision-build.yml")
    return {name: ci.workflow_text(stacks)}


_KINDS: dict[str, Callable[[Sequence[Locked], Record], dict[str, str]]] = {
    "conda": _conda,
    "docker": _docker,
    "devcontainer": _devcontainer,
    "apptainer": _apptainer,
    "github": _github,
}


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
