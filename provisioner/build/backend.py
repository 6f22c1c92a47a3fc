"""Running a package's build backend, with no isolation, for one wheel."""

import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from provisioner import process, toml
from provisioner.build.headers import light_header_summary, light_header_variables
from provisioner.build.progress import Progress
from provisioner.build.request import Options, Warn
from provisioner.build.session import Session
from provisioner.build.tools import lacking_tools, tools_folder
from provisioner.build.variables import architectures
from provisioner.errors import BadInput
from provisioner.rendering import template_path
from provisioner.scan.tree import Tree

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Module:
    """An extension module as setuptools was told of it. Paths are absolute."""

    name: str
    files: Sequence[str] = ()
    include_dirs: Sequence[str] = ()
    library_dirs: Sequence[str] = ()
    libraries: Sequence[str] = ()
    flags: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What the backend's own process did, outside the installed packages. Paths are absolute."""

    modules: Sequence[Module] = field(default_factory=list)
    read: Sequence[str] = ()
    copied: Sequence[str] = ()
    written: Sequence[str] = ()
    listed: Sequence[str] = ()
    programs: Sequence[str] = ()
    """Those that it started and whose own reading is unknown."""
    hosts: Sequence[str] = ()
    probed: Sequence[str] = ()
    """The paths of which a build script asked whether they exist."""
    asked: Sequence[str] = ()
    """The variables that a build script looked up."""

    @property
    def unseen(self) -> list[str]:
        """git is taken to tell only the commit."""
        return [program for program in self.programs if program != "git"]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    result: process.Result
    wheel: Path | None = None
    """None if the build failed."""
    observed: Observed = field(default_factory=Observed)


def build_wheel(
    session: Session, folder: Path, settings: Sequence[str], options: Options, jobs: int, warn: Warn
) -> Attempt:
    system = _build_system(folder)
    script = Tree(folder).read("setup.py")
    lacking, unmet = lacking_tools(system["requires"], script.text if script else "", session.installed())
    warn(unmet)
    tools = [str(tools_folder(session, lacking, options.index))] if lacking else []
    plan, report, out = session.scratch / "plan.json", session.scratch / "observed.json", session.scratch / "dist"
    out.mkdir()
    details = {
        "backend": system["build-backend"],
        "backend_path": [str(folder / path) for path in system["backend-path"]],
        "settings": _settings(settings),
        "tools": tools,
        "architectures": architectures(session.environment.variables),
        "out": str(out),
        "report": str(report),
    }
    plan.write_text(json.dumps(details), encoding="utf-8")
    progress = Progress()

    def show(line: str) -> None:
        if text := progress.read(line):
            log.info("%s", text)

    records = set(_egg_infos(folder))
    try:
        command: list[str | Path] = [session.environment.python, template_path("build/backend.py"), plan]
        result = session.log.run(command, cwd=folder, variables=_variables(session, options, tools, jobs), on_line=show)
    finally:
        # Left there, it would pass for an installed package whenever Python starts in that folder.
        for record in set(_egg_infos(folder)) - records:
            shutil.rmtree(record, ignore_errors=True)
    if not (result.ok and report.exists()):
        return Attempt(result=result)
    seen = json.loads(report.read_bytes())
    if dropped := seen.pop("dropped"):
        log.info("left out fixed architectures that none of the GPUs uses: %s", ", ".join(sorted(dropped, key=float)))
    if summary := light_header_summary(result.output):
        log.info("%s", summary)
    wheel, modules = out / seen.pop("wheel"), [Module(**module) for module in seen.pop("modules")]
    return Attempt(result=result, wheel=wheel, observed=Observed(modules=modules, **seen))


def _build_system(folder: Path) -> dict[str, Any]:
    file = Tree(folder).read("pyproject.toml")
    try:
        system = toml.loads(file.text if file else "").get("build-system", {})
    except toml.TOMLDecodeError as error:
        raise BadInput(f"{folder / 'pyproject.toml'} is not valid TOML", evidence=str(error)) from None
    table: dict[str, Any] = {"requires": [], "build-backend": "setuptools.build_meta:__legacy__", "backend-path": []}
    table.update(system if isinstance(system, dict) else {"requires": None})
    lists = (table["requires"], table["backend-path"], [table["build-backend"]])
    if not all(isinstance(texts, list) and all(isinstance(text, str) for text in texts) for texts in lists):
        raise BadInput(f"[build-system] in {folder / 'pyproject.toml'} has a value of the wrong type")
    return table


def _settings(pairs: Sequence[str]) -> dict[str, str | list[str]]:
    """As pip passes them: a key that is given twice has a list."""
    values: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise BadInput(f"the setting {pair!r} is not KEY=VALUE")
        values.setdefault(key, []).append(value)
    return {key: given if given[1:] else given[0] for key, given in values.items()}


def _egg_infos(folder: Path) -> list[Path]:
    return [*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")]


def _variables(session: Session, options: Options, tools: Sequence[str], jobs: int) -> dict[str, str]:
    activated, scratch = session.environment.variables, session.scratch
    # setuptools reuses a build/ folder without asking which torch or flags made it. ccache does ask.
    # It is deep enough that the object of ../../x.cu stays inside the scratch folder.
    fresh = scratch / "setuptools.cfg"
    base = str(scratch / "b" / "b").replace("%", "%%")
    fresh.write_text(f"[build]\nbuild_base = {base}\nforce = 1\n", encoding="utf-8")
    held = scratch / "torch.txt"
    torch = session.installed().versions.get("torch")
    held.write_text(f"torch=={torch}\n" if torch else "", encoding="utf-8")
    variables = {
        "DIST_EXTRA_CONFIG": activated.get("DIST_EXTRA_CONFIG", str(fresh)),
        "MAX_JOBS": str(jobs),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
        "NINJA_STATUS": "[%f/%t] ",
        # For a setup.py that runs pip itself. A URI has no spaces, which would split the list.
        "PIP_CONSTRAINT": f"{activated.get('PIP_CONSTRAINT', '')} {held.as_uri()}".strip(),
        **session.bytecode_variables(),
    }
    if tools:
        programs = [os.path.join(tools[0], name) for name in ("bin", "Scripts")]
        variables["PYTHONPATH"] = _before(tools, activated, "PYTHONPATH")
        variables["PATH"] = _before(list(filter(os.path.isdir, programs)), activated, "PATH")
    if options.uses_light_headers:
        variables.update(light_header_variables(session.environment))
    return variables


def _before(folders: Sequence[str], variables: Mapping[str, str], name: str) -> str:
    return os.pathsep.join(filter(None, [*folders, variables.get(name)]))
