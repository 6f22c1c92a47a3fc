"""Render the Dockerfile and the GitHub workflow. Both need pixi and the committed files, and not provision."""

import re
import shlex

from provisioner.errors import BadInput
from provisioner.exports.conda import project_name
from provisioner.pixi.runner import OLDEST_PIXI
from provisioner.project.locked import Locked
from provisioner.project.pypi import builds_from_source, requirements
from provisioner.rendering import render
from provisioner.resolve.request import Request
from provisioner.resolve.specs import Spec, parse_spec
from provisioner.rules.packages import Package
from provisioner.rules.versions import dotted

_IMAGES = {"linux-64": "linux/amd64", "linux-aarch64": "linux/arm64"}
_RUNNERS = {"linux-64": "ubuntu-24.04", "linux-aarch64": "ubuntu-24.04-arm", "win-64": "windows-2022"}
# Reads the locks of every pixi that we support, and checks the hashes of wheels.
_WORKFLOW_PIXI = "0.77.0"
# History, environments and credentials, at any depth.
_PRIVATE = (
    *(".git", ".hg", ".svn", ".pixi", ".venv*", "venv", ".conda", ".tox", ".nox"),
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".*_history"),
    *(".ssh", ".aws", ".azure", ".kube", ".gnupg", ".kaggle", "kaggle.json", "credentials.json"),
    *(".secrets", "secrets.toml"),
    *("secrets.json", "secrets.y*ml", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*"),
)


def dockerignore_text() -> str:
    return render("export/dockerignore.j2", private=_PRIVATE)


def dockerfile_text(locked: Locked, file: str, *, users_dockerignore: bool) -> str:
    platforms = [platform for platform in _self_contained(locked, "an image") if platform in _IMAGES]
    if not platforms:
        raise BadInput(
            "a Docker image needs a stack for Linux, and this project has none",
            fix=Request(platforms=(*locked.plans, "linux-64")).command("update"),
        )
    return render(
        "export/Dockerfile.j2",
        file=file,
        private=_PRIVATE if users_dockerignore else (),
        sources="--from=sources /opt/sources" if users_dockerignore else ".",
        name=project_name(locked),
        plan=locked.plans[platforms[0]],
        platforms=[_IMAGES[platform] for platform in platforms],
        pixi=shlex.quote(str(_required_pixi(locked))),
        manifest=locked.project.manifest.name,
        has_extensions=bool(locked.settings.extensions),
        needs_sources=builds_from_source(locked)
        or any(wheel.local for platform in platforms for wheel in requirements(locked, platform)),
    )


def workflow_text(locked: Locked) -> str:
    jobs = [
        {"platform": platform, "runner": _RUNNERS[platform], "plan": locked.plans[platform]}
        for platform in _self_contained(locked, "a hosted runner")
    ]
    return render(
        "export/workflow.yml.j2",
        jobs=jobs,
        manifest=locked.project.manifest.name,
        pixi=_exact_pixi(_required_pixi(locked)),
        has_extensions=bool(locked.settings.extensions),
    )


def _required_pixi(locked: Locked) -> Spec:
    required = str(locked.manifest.workspace.get("requires-pixi", f">={dotted(OLDEST_PIXI)}"))
    return parse_spec(f"pixi {''.join(required.split())}")


def _exact_pixi(required: Spec) -> str:
    """Choose the workflow's pixi: our usual one, or where the manifest excludes it, one that the manifest names."""
    named = [
        ".".join([*text.split("."), "0", "0"][:3]) for text in re.findall(r"[0-9]+(?:\.[0-9]+)*", required.version)
    ]
    releases = (
        Package(name="pixi", version=text, build="") for text in (_WORKFLOW_PIXI, *named, dotted(OLDEST_PIXI) + ".0")
    )
    return next((f"v{release.version}" for release in releases if required.is_met_by(release)), "latest")


def _self_contained(locked: Locked, where: str) -> list[str]:
    platforms = [name for name, plan in sorted(locked.plans.items()) if plan.toolkit != "system"]
    if not platforms:
        raise BadInput(
            f"this project builds with an installed CUDA toolkit, which {where} does not have",
            evidence="its lock holds no nvcc",
            fix="provision update --toolkit conda-forge    # for CUDA 11: --toolkit nvidia",
        )
    return platforms
