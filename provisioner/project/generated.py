"""Write the generated files, and the record that tells whether they are current or edited."""

import json
import logging
import os
import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from provisioner import portable
from provisioner.errors import BadInput, CheckFailed
from provisioner.pixi.lock import Lock
from provisioner.pixi.text import DEFAULT_STACK, LOCK, has_bom, read_text, refuse_merge_markers
from provisioner.portable.plan import Plan
from provisioner.project.git_files import write_git_files
from provisioner.project.manifest import Manifest
from provisioner.project.project import FOLDER, MAX_MANIFEST_BYTES, Project
from provisioner.project.settings import Settings, settings_table
from provisioner.project.stacks import parse_stack_name
from provisioner.project.transaction import Transaction, edited_meanwhile
from provisioner.project.trust import is_inside
from provisioner.rendering import render, template_path
from provisioner.rules.architectures import architecture_entries
from provisioner.rules.msvc import toolset_range, windows_flags
from provisioner.rules.stack import Stack
from provisioner.rules.versions import dotted, version
from provisioner.state import content_digest

PLAN_FILE = f"{FOLDER}/stack.json"
_WINDOWS_ONLY = {"activate.bat", "activate.ps1", "batch.py", "cmd.py", "vcvars.py", "visual_studio.py", "windows.py"}
_LINUX_ONLY = {"activate.fish", "activate.sh", "linux.py", "shells.py", "system_views.py", "views.py", "wheels.py"}
_SYSTEM_TOOLKIT_ONLY = {"system_views.py", "toolkits.py"}
log = logging.getLogger(__name__)

RECORD = f"{FOLDER}/generated.json"


def plan_for(stack: Stack, *, system_toolkit: bool, ccache: bool) -> Plan:
    plan = Plan(
        cuda=dotted(stack.cuda[:2]),
        torch=dotted(stack.torch),
        toolkit="system" if system_toolkit else "environment",
        architectures=architecture_entries(stack),
    )
    if not stack.windows:
        return plan._replace(ccache=ccache)
    toolsets, (nvcc, cl) = toolset_range(stack), windows_flags(stack)
    return plan._replace(
        msvc_min=dotted(toolsets.low), msvc_max=dotted(toolsets.high), nvcc_flags=tuple(nvcc), cl_flags=tuple(cl)
    )


def activation_files(plans: Mapping[str, Plan], named: Mapping[str, Mapping[str, Plan]] = {}) -> dict[str, str]:
    """Return the text of each file in .provision/, by its path. `plans` are the main stack's, by platform."""
    sources = {path.name: path for path in template_path("activation").glob("activate.*")}
    sources |= {f"portable/{path.name}": path for path in Path(portable.__file__).parent.glob("*.py")}
    names = {path.name for path in sources.values()}
    everywhere = (item for some in (plans, *named.values()) for item in some.items())
    needed = {name for platform, plan in everywhere for name in names - _unused(platform, plan)}
    files = {
        f"{FOLDER}/{name}": path.read_text(encoding="utf-8")
        for name, path in sorted(sources.items())
        if path.name in needed
    }
    for name, some in named.items():
        endings = {"bat" if platform.startswith("win") else "sh" for platform in some}
        scripts = {
            f"activate.{ending}": render(f"activation/stack.{ending}.j2", name=name) for ending in sorted(endings)
        }
        files |= {f"{FOLDER}/stacks/{name}/{script}": text for script, text in scripts.items()}
    stacks = {"stacks": {name: _plan_data(some) for name, some in named.items()}} if named else {}
    return files | {PLAN_FILE: json.dumps({"platforms": _plan_data(plans), **stacks}, indent=2) + "\n"}


def _plan_data(plans: Mapping[str, Plan]) -> dict[str, object]:
    return {
        name: {key: value for key, value in plan._asdict().items() if value} for name, plan in sorted(plans.items())
    }


def _unused(platform: str, plan: Plan) -> set[str]:
    other_system = _LINUX_ONLY if platform.startswith("win") else _WINDOWS_ONLY
    unused = other_system if plan.ported else other_system | {"restoring.py"}
    return unused if plan.toolkit == "system" else unused | _SYSTEM_TOOLKIT_ONLY


@dataclass(frozen=True, kw_only=True)
class Digests:
    """What one stack's files were written from."""

    request: str = ""
    feature: str = ""
    lock: str = ""


@dataclass(frozen=True, kw_only=True)
class Record:
    """Digests of what was written and of what it was written from. Any release can compare these."""

    stacks: Mapping[str, Digests] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)

    def of(self, project: Project) -> Digests:
        return self.stacks.get(project.stack_name, Digests())


def read_record(project: Project) -> Record:
    """Read the record. Where it is missing or in conflict it is empty, and every file that differs counts as edited."""
    try:
        stored = json.loads(read_text(project.root / RECORD, MAX_MANIFEST_BYTES))
        inside = {
            name: str(value) for name, value in stored["files"].items() if is_inside(project.root, project.root / name)
        }
        stacks = {DEFAULT_STACK: stored} if "request" in stored else {}
        stacks |= {parse_stack_name(name): own for name, own in stored.get("stacks", {}).items()}
        digests = {
            name: Digests(request=own["request"], feature=own["feature"], lock=own["lock"])
            for name, own in stacks.items()
        }
        return Record(stacks=digests, files=inside)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, BadInput):
        return Record()


def read_plans(project: Project) -> dict[str, Plan]:
    path = project.root / PLAN_FILE
    try:
        text = read_text(path, MAX_MANIFEST_BYTES)
        refuse_merge_markers(path, text, fix="provision update")
        stored = json.loads(text)
        stacks = {DEFAULT_STACK: stored["platforms"], **stored.get("stacks", {})}
        plans = {platform: Plan.of(entry) for platform, entry in stacks[project.stack_name].items()}
        if plans and all(
            version(text) for plan in plans.values() for text in (plan.cuda, plan.torch, *plan.architectures)
        ):
            return plans
    except BadInput as error:
        # The file is generated, so the fix is an update, not an edit.
        raise CheckFailed.of(error.findings) from None
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        pass
    raise CheckFailed(f"{PLAN_FILE} is missing or damaged", cause="stale-file", fix="provision update")


def text_digest(content: bytes) -> str:
    """Hash a file's text, whatever line endings and byte order mark git or an editor gave it."""
    return content_digest(content.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n"), 16)


def in_conflict(content: bytes) -> bool:
    return bool(re.search(rb"^<{7} ", content, re.M))


def request_digest(settings: Settings) -> str:
    return _data_digest(settings_table(settings))


def feature_digest(manifest: Manifest) -> str:
    """Leave out `platforms`, which another stack's change may write."""
    return _data_digest({key: value for key, value in manifest.feature.items() if key != "platforms"})


def lock_digest(lock: Lock, only: str = "") -> str:
    """Digest a stack's packages: on every platform, or on `only` that one."""
    conda = {
        platform: sorted((package.url, package.sha256, package.md5) for package in packages.values())
        for platform, packages in lock.packages.items()
        if only in ("", platform)
    }
    pypi = {
        platform: sorted((wheel.location, wheel.sha256) for wheel in wheels.values())
        for platform, wheels in lock.wheels.items()
        if only in ("", platform)
    }
    return _data_digest([conda, pypi])


def write_files(transaction: Transaction, files: Mapping[str, str], old: Record) -> dict[str, str]:
    """Write files and return their digests. One that someone has edited is first copied to NAME.bak."""
    for name, text in files.items():
        content = (text.replace("\n", "\r\n") if name.endswith(".bat") else text).encode()
        now = transaction.read(name)
        if now is not None and text_digest(now) == text_digest(content):
            # Scripts must have their own line endings. Anything else stays as git checked it out.
            if not name.startswith(FOLDER):
                continue
        elif now is not None and not transaction.has_changed(name):
            _keep_if_edited(transaction, name, old)
        transaction.write(name, content)
    return {name: text_digest(text.encode()) for name, text in files.items()}


def remove_files(transaction: Transaction, names: set[str], old: Record) -> None:
    """Remove generated files that are no longer wanted, unless they have been edited."""
    for name in sorted(names):
        path = transaction.project.root / name
        if path.is_file() and text_digest(path.read_bytes()) == old.files[name]:
            transaction.remove(name)
            with suppress(OSError):
                os.removedirs(path.parent)


def write_record(transaction: Transaction, record: Record) -> None:
    """Write the record, and tell git which files are generated and which to ignore."""
    write_git_files(transaction, [*record.files, RECORD], read_record(transaction.project).files)
    stacks = {name: asdict(digests) for name, digests in record.stacks.items()}
    data = {"files": record.files, **stacks.pop(DEFAULT_STACK, {}), **({"stacks": stacks} if stacks else {})}
    transaction.write(RECORD, (json.dumps(data, indent=2, sort_keys=True) + "\n").encode())


def write_manifest(transaction: Transaction, text: str, *, was: str | None = None) -> None:
    """Write the manifest with its old line endings, and strip a byte order mark from it and the lock.

    `was` is the text that the new one is based on. An edit that has been saved since is refused, not lost.
    """
    project = transaction.project
    now = transaction.read(project.manifest.name)
    if was is not None and was != ("" if now is None else read_text(project.manifest, MAX_MANIFEST_BYTES)):
        raise edited_meanwhile(project.manifest.name)
    crlf = b"\r\n" in (now or b"")
    transaction.write(project.manifest.name, (text.replace("\n", "\r\n") if crlf else text).encode())
    if has_bom(project.lock):
        transaction.write(LOCK, project.lock.read_bytes().removeprefix(BOM_UTF8))


def keep_copy(transaction: Transaction, name: str) -> str:
    """Copy a file to the first free NAME.bak, and return that name."""
    names = (f"{name}.bak{number or ''}" for number in range(10_000))
    copy = next(free for free in names if not os.path.lexists(transaction.project.root / free))
    transaction.write(copy, transaction.read(name) or b"")
    return copy


def _keep_if_edited(transaction: Transaction, name: str, old: Record) -> None:
    content = (transaction.project.root / name).read_bytes()
    # Both sides of a conflict are in git.
    if text_digest(content) != old.files.get(name) and not in_conflict(content):
        log.warning("%s had been edited; that version is kept as %s", name, keep_copy(transaction, name))


def _data_digest(data: object) -> str:
    return text_digest(json.dumps(data, sort_keys=True, default=str).encode())
