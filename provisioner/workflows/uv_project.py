"""Record an installed package in the uv project that owns the Python, since `uv sync` removes what it does not list."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import CheckFailed
from provisioner.extensions.builder import build
from provisioner.extensions.cache.freshness import installed_builds
from provisioner.extensions.request import Built, WheelDir
from provisioner.findings import Finding
from provisioner.folders import on_path
from provisioner.machine.extensions import origin_of
from provisioner.machine.installation import Installation
from provisioner.machine.python import read_python
from provisioner.rules.requirement_syntax import marker_environment
from provisioner.sources.extension import Extension
from provisioner.workflows.context import Context
from provisioner.workflows.extensions import BuildPlan

log = logging.getLogger(__name__)

_WHEELS = "wheels"


def uv_project_of(prefix: Path | None) -> Path | None:
    named = os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    folders = (prefix.parent, Path.cwd(), *Path.cwd().parents) if prefix else ()
    locked = (each for each in folders if (each / "uv.lock").is_file() and (each / "pyproject.toml").is_file())
    return next((each for each in locked if prefix and (each / named).resolve() == prefix.resolve()), None)


def record_in_uv(plan: BuildPlan, done: Sequence[tuple[Extension, Built]], context: Context) -> None:
    """With consent, add each package as a wheel for this platform and Python, so that nobody has to compile it."""
    project = uv_project_of(plan.options.prefix)
    if not (project and done and plan.by_name):
        return
    environment, stack = plan.by_name.environment(), plan.by_name.stack
    installed = Installation.of(read_python(environment.python, environment.variables)).distributions
    copies = [(extension, built) for extension, built in done if not built.editable]
    names = ", ".join(built.name for _, built in copies)
    question = f"`uv sync` would remove {names}. Record that in {project}, with compiled wheels in {_WHEELS}/?"
    agreed = bool(copies) and (context.yes or context.reporter.confirm(question))
    if left := [built.name for _, built in done if built.editable or not agreed]:
        again = f"{plan.options.command('--yes')}\nor: " if plan.options.command and copies and not agreed else ""
        summary = f"`uv sync` would remove or rebuild {', '.join(left)}"
        context.reporter.findings(
            [Finding(cause="uv-sync-removes", severity="warning", summary=summary, fix=f"{again}uv sync --inexact")]
        )
    values = marker_environment(stack.platform, stack.python)
    marker = " and ".join(f"{key} == '{values[key]}'" for key in ("sys_platform", "python_version"))
    compiled = installed_builds(None, environment.python)
    for extension, built in copies if agreed else ():
        name = canonicalize_name(built.name)
        origin = origin_of(installed[name])[0]
        if origin.partition("#")[0].endswith(".whl"):
            wanted = f"{name} @ {origin}"
        elif built.status != "prebuilt" and name in compiled:
            options = replace(plan.options, force=False)
            wheel = build(
                plan.activate(extension), extension, WheelDir(project / _WHEELS), options, lambda found: None
            ).wheel
            assert wheel
            wanted = str(wheel.path)
        else:
            wanted = f"{name}=={built.version}"
        result = process.run([_uv(), "add", "--no-sync", "--marker", marker, wanted], cwd=project)
        if not result.ok:
            raise CheckFailed(
                f"{name} is installed, but uv could not add it to the project",
                cause="uv-sync-removes",
                evidence=result.output.strip()[-1500:],
                fix="uv sync --inexact    # keeps it",
            )
        files = f"pyproject.toml, uv.lock and {_WHEELS}/" if os.path.isfile(wanted) else "pyproject.toml and uv.lock"
        log.info("recorded %s; commit %s", name, files)


def _uv() -> str:
    """Prefer the user's own, which writes the lock in the form that the team has."""
    from uv import find_uv_bin

    return on_path("uv") or find_uv_bin()
