"""Write the files with which pixi alone builds a project's extensions."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from provisioner.errors import ProvisionError
from provisioner.extensions.fetch import sources_of, top_of
from provisioner.extensions.request import package_variables
from provisioner.port import copy
from provisioner.port.copy import apply_patch
from provisioner.port.plan import plan_port
from provisioner.project.generated import FOLDER
from provisioner.project.locked import Locked
from provisioner.project.manifest import location_of
from provisioner.project.pypi import pypi_options
from provisioner.project.settings import Settings, extension_table
from provisioner.rendering import template_path
from provisioner.sources.client import IndexClient, find_archive
from provisioner.sources.extension import Archive, Extension, Folder

log = logging.getLogger(__name__)

_SCRIPT = f"{FOLDER}/build_extensions.py"


def extension_tasks(settings: Settings) -> dict[str, str]:
    return {"build-extensions": f"python {_SCRIPT}"} if settings.extensions else {}


def extension_files(locked: Locked, index: IndexClient, *, needs_pip: bool) -> dict[str, str]:
    """Return the files by path. `needs_pip` is whether there may be requirements that the lock has not settled."""
    if not locked.settings.extensions:
        return {}
    plan = {
        "manifest": locked.project.manifest.name,
        "variables": {platform: package_variables(plan.architectures) for platform, plan in locked.plans.items()},
        # pip cannot keep a name to one of several indexes, so with a private one it is not asked.
        "requirements": "locked" if not needs_pip else "private" if any(pypi_options(locked)) else "pip",
        "extensions": [_entry(extension, locked, index) for extension in locked.settings.extensions],
    }
    return {
        _SCRIPT: template_path("extensions/build_extensions.py").read_text(encoding="utf-8"),
        f"{FOLDER}/extensions.json": json.dumps(plan, indent=2) + "\n",
    }


def _entry(extension: Extension, locked: Locked, index: IndexClient) -> dict[str, Any]:
    entry, source, root = extension_table(extension), extension.source, locked.project.root
    try:
        if isinstance(source, Folder):
            folder, limit = (root / source.path).resolve(), root
        else:
            folder, limit = sources_of(source, index), top_of(source, index)
            if isinstance(source, Archive) and "://" not in source.requirement and any(pypi_options(locked)):
                # pip would look for the name on its own indexes, which may not be the project's.
                [entry["file"]] = location_of(find_archive(source, index).url, root).values()
        top = copy.top_of(folder, limit)
        diffs = _ports(extension, locked, folder, top, limit) if locked.settings.port else {}
    except ProvisionError as error:
        log.warning("`pixi run build-extensions` may fail on %s: %s", extension.name or "an extension", error)
        return entry
    # As lines of Latin-1, since a diff's bytes have no one encoding and git must not change its line ends.
    port = {platform: diff.decode("latin-1").split("\n") for platform, diff in diffs.items() if diff}
    more = {"up": len(folder.relative_to(top).parts), "port": port}
    return entry | {key: value for key, value in more.items() if value}


def _ports(extension: Extension, locked: Locked, folder: Path, top: Path, limit: Path) -> dict[str, bytes]:
    """Return, for each platform, the diff that ports the sources once they are patched."""
    stacks = {platform: locked.stack(platform) for platform in locked.plans}
    with tempfile.TemporaryDirectory(prefix="pv", ignore_cleanup_errors=True) as scratch:
        if extension.patches:
            top = Path(scratch)
            inner = copy.ported_copy(folder, top, next(iter(stacks.values())), port=False, root=limit).folder
            for patch in extension.patches:
                apply_patch(locked.project.root / patch, inner, top)
        return {platform: plan_port(top, stack).diff() for platform, stack in stacks.items()}
