"""Render environment.yml and conda-lock.yml."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from provisioner.project.locked import Locked, dependencies_of, in_install_order
from provisioner.project.project import subtable
from provisioner.project.pypi import LockedRequirement, public_url, requirements
from provisioner.rendering import render
from provisioner.resolve.catalog import CONDA_FORGE, channel_name, channel_url
from provisioner.resolve.specs import Spec, merge_specs
from provisioner.rules.packages import Package
from provisioner.state import content_digest


def environment_text(locked: Locked, platform: str, files: Mapping[str, str], lock_file: str) -> str:
    """Render one platform's environment file. conda has no selectors, so `files` names a file for each platform."""
    plan, wheels = locked.plans[platform], requirements(locked, platform)
    return render(
        "export/environment.yml.j2",
        scalar=scalar,
        name=project_name(locked) + ("" if locked.manifest.is_main else f"-{locked.project.stack_name}"),
        stack=f" --stack {locked.project.stack_name}" if locked.manifest.other_stacks else "",
        platform=platform,
        plan=plan,
        files=files,
        lock_file=lock_file,
        channels=locked.manifest.channels,
        specs=[str(spec) for spec in _specs(locked, platform)],
        pip=[wheel.pinned for wheel in wheels if not wheel.local],
        local=[wheel.name for wheel in wheels if wheel.local],
    )


def lock_text(locked: Locked, sources: Iterable[str]) -> str:
    """Render the lock in conda-lock's format 1."""
    entries = {
        platform: [
            *map(_conda_entry, in_install_order(locked.lock.packages[platform])),
            *(_pip_entry(wheel) for wheel in requirements(locked, platform) if not wheel.local),
        ]
        for platform in sorted(locked.plans)
    }
    return render(
        "export/conda-lock.yml.j2",
        scalar=scalar,
        hashes={name: content_digest(json.dumps(listed)) for name, listed in entries.items()},
        channels=locked.manifest.channels,
        sources=list(sources),
        entries=entries,
    )


def project_name(locked: Locked) -> str:
    """Return the project's name from the manifest, since the folder's name differs between clones."""
    manifest = locked.manifest
    name = manifest.workspace.get("name") or subtable(manifest.data, "project").get("name") or ""
    plain = re.sub(r"[^a-z0-9]+", "-", str(name).lower()).strip("-")
    return plain if plain not in ("", "base", "root") else f"{plain}-provision".lstrip("-")


def scalar(text: str) -> str:
    """Format a YAML string: bare where every parser reads it as the same text, else quoted."""
    bare = re.fullmatch(r"[A-Za-z_][\w./*<>=!,|+-]*(?:(?: |:{1,2})[\w./*<>=!,|+-]+)*", text, re.ASCII)
    if bare and text.lower() not in ("y", "n", "yes", "no", "on", "off", "true", "false", "null"):
        return text
    return '"' + re.sub(r"[^ !#-\[\]-~]", lambda match: f"\\U{ord(match[0]):08x}", text) + '"'


def _specs(locked: Locked, platform: str) -> list[Spec]:
    """Merge the specs into one for each name, since micromamba and conda-lock keep only one of several."""
    others = {channel_url(channel) for channel in locked.manifest.channels if channel != CONDA_FORGE}
    specs = []
    for spec in merge_specs(locked.manifest.specs(platform)):
        package = locked.lock.packages[platform].get(spec.name)
        # Not every conda reads brackets.
        if package and "(" in spec.version:
            spec = replace(spec, version=f"=={package.version}")
        # conda's channel priority is not strict, so a newer build from conda-forge could displace a label's.
        if package and not spec.channel and package.channel in others and package.url.startswith("http"):
            spec = replace(spec, channel=channel_name(package.channel))
        specs.append(spec)
    return specs


def _conda_entry(package: Package) -> dict[str, object]:
    return {
        "name": package.name,
        "version": package.version,
        "manager": "conda",
        "dependencies": dependencies_of(package),
        "url": public_url(package.url),
        "hashes": {kind: value for kind, value in (("md5", package.md5), ("sha256", package.sha256)) if value},
        "source": False,
    }


def _pip_entry(wheel: LockedRequirement) -> dict[str, object]:
    return {
        "name": wheel.name,
        "version": wheel.version,
        "manager": "pip",
        "dependencies": {},
        "url": wheel.url,
        "hashes": {"sha256": wheel.sha256} if wheel.sha256 else {},
        "source": not wheel.sha256,
    }
