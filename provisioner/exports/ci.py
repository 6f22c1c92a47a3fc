"""Render the images' definitions and the GitHub workflow. They build with pixi and the committed files."""

import json
import re
from collections.abc import Sequence
from typing import Any

from provisioner.errors import BadInput
from provisioner.exports.conda import project_name
from provisioner.pixi.runner import OLDEST_PIXI, needed_pixi
from provisioner.project.locked import Locked
from provisioner.project.pypi import builds_from_source, requirements
from provisioner.rendering import render
from provisioner.resolve.request import Request
from provisioner.resolve.specs import parse_spec
from provisioner.rules.versions import dotted, version

_IMAGES = {"linux-64": "linux/amd64", "linux-aarch64": "linux/arm64"}
_RUNNERS = {"linux-64": "ubuntu-24.04", "linux-aarch64": "ubuntu-24.04-arm", "win-64": "windows-2022"}
# The newer one reads the locks of every pixi that we support, and checks the hashes of wheels.
_NEWER_PIXI, _TESTED_PIXI = "0.77.0", "0.69.0"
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


def dockerfile_text(stacks: Sequence[Locked], file: str, *, users_dockerignore: bool) -> str:
    return render(
        "export/Dockerfile.j2",
        file=file,
        private=_PRIVATE if users_dockerignore else (),
        sources="--from=sources /opt/sources" if users_dockerignore else ".",
        **_image(stacks),
    )


def apptainer_text(stacks: Sequence[Locked], file: str) -> str:
    return render("export/apptainer.def.j2", file=file, private=_PRIVATE, **_image(stacks))


def devcontainer_texts(stacks: Sequence[Locked]) -> tuple[str, str]:
    """Return devcontainer.json, and the Dockerfile that goes beside it."""
    image = _image(stacks)
    name = image["stacks"][0]
    steps = [f"pixi install --locked --environment {name}"]
    steps += [f"pixi run --locked --environment {name} {'build-extensions' if image['has_extensions'] else 'true'}"]
    settings = {"python.defaultInterpreterPath": f"/opt/project/.pixi/envs/{name}/bin/python"}
    editor = {"extensions": ["ms-python.python", "llvm-vs-code-extensions.vscode-clangd"], "settings": settings}
    container = {
        "name": image["name"],
        "customizations": {
            "provision": {"note": "Written by provision; `provision export devcontainer` writes it again."},
            "vscode": editor,
        },
        "build": {"dockerfile": "Dockerfile"},
        "workspaceFolder": "/opt/project",
        "workspaceMount": "source=${localWorkspaceFolder},target=/opt/project,type=bind",
        # The host's own environment is for the host's system and path.
        "mounts": ["source=pixi-${devcontainerId},target=/opt/project/.pixi,type=volume"],
        "containerEnv": {"CONDA_OVERRIDE_CUDA": image["cuda"], "PIXI_CACHE_DIR": "/opt/project/.pixi/cache"},
        "hostRequirements": {"gpu": "optional"},
        "remoteUser": "dev",
        "postCreateCommand": " && ".join(steps),
    }
    return json.dumps(container, indent=2) + "\n", render("export/devcontainer.Dockerfile.j2", **image)


def workflow_text(stacks: Sequence[Locked]) -> str:
    jobs = [
        {"stack": each.project.stack_name, "platform": name, "runner": _RUNNERS[name], "plan": each.plans[name]}
        for each, name in _self_contained(stacks, "a hosted runner")
    ]
    return render(
        "export/workflow.yml.j2",
        jobs=jobs,
        manifest=stacks[0].project.manifest.name,
        pixi=_exact_pixi(stacks[0], _NEWER_PIXI),
        has_extensions=all(each.settings.extensions for each in stacks),
    )


def _image(stacks: Sequence[Locked]) -> dict[str, Any]:
    """Return the facts for templates/export/image.j2."""
    fitting = [(each, name) for each, name in _self_contained(stacks, "an image") if name in _IMAGES]
    if not fitting:
        raise BadInput(
            "an image needs a stack for Linux, and this project has none",
            fix=Request(platforms=(*stacks[0].plans, "linux-64")).command("update"),
        )
    first, platform = fitting[0]
    wheels = [wheel for each, name in fitting for wheel in requirements(each, name)]
    is_newer = wheels or needed_pixi(first.project.manifest).version > version(_TESTED_PIXI)
    return {
        "name": project_name(first),
        "stacks": list(dict.fromkeys(each.project.stack_name for each, _ in fitting)),
        "plan": first.plans[platform],
        "cuda": max((each.plans[name].cuda for each, name in fitting), key=version),
        "platforms": [_IMAGES[name] for each, name in fitting if each is first],
        "pixi": _exact_pixi(first, _NEWER_PIXI if is_newer else _TESTED_PIXI),
        "manifest": first.project.manifest.name,
        "has_extensions": all(each.settings.extensions for each, _ in fitting),
        "needs_sources": builds_from_source(first) or any(wheel.local for wheel in wheels),
    }


def _exact_pixi(locked: Locked, usual: str) -> str:
    """Choose a release of pixi: the usual one, or where the manifest excludes it, one that the manifest names."""
    required = parse_spec(f"pixi {''.join(str(locked.manifest.workspace.get('requires-pixi', '*')).split())}")
    named = [
        ".".join([*text.split("."), "0", "0"][:3]) for text in re.findall(r"[0-9]+(?:\.[0-9]+)*", required.version)
    ]
    releases = (usual, _NEWER_PIXI, _TESTED_PIXI, *named, dotted(OLDEST_PIXI) + ".0")
    if not (release := next(filter(required.allows, releases), "")):
        raise BadInput(f'requires-pixi = "{required.version}" names no release to pin', fix='write it like ">=0.69"')
    return release


def _self_contained(stacks: Sequence[Locked], where: str) -> list[tuple[Locked, str]]:
    """Return each stack with each of its platforms for which the lock holds nvcc."""
    found = [(each, name) for each in stacks for name, plan in sorted(each.plans.items()) if plan.toolkit != "system"]
    if not found:
        raise BadInput(
            f"this project builds with an installed CUDA toolkit, which {where} does not have",
            evidence="its lock holds no nvcc",
            fix="provision update --toolkit conda-forge    # for CUDA 11: --toolkit nvidia",
        )
    return found
