"""Call a package's build backend, with no isolation, and report what it did.

Build tools that the Python lacks go into the user's cache, and only the build sees them.
"""

import configparser
import json
import logging
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pyproject_hooks
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner import toml
from provisioner.errors import BadInput, CheckFailed, NetworkOrDisk
from provisioner.extensions import pip, wheels
from provisioner.extensions.request import Options, Warn, architectures
from provisioner.extensions.requirements import Installed, applicable, sort_requirements
from provisioner.extensions.session import Session
from provisioner.findings import Finding
from provisioner.folders import user_cache
from provisioner.rendering import template_path
from provisioner.rules.known_packages import build_tools
from provisioner.rules.stack import COMPANIONS
from provisioner.rules.versions import version
from provisioner.scan.package import Package
from provisioner.scan.tree import Tree
from provisioner.state import appearing_whole, content_digest

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

_LONGEST_LINE = 100_000
_QUIET_SECONDS = 20
_TOTAL = re.compile(r"provision: ([0-9]+) files to compile")
_COUNT = re.compile(r"\[(?:[0-9]+/[0-9]+| *[0-9]+%)\]")
_EXTENSION = re.compile(r"building '([\w.]+)' extension")
_WORD = re.compile(r"""'[^']*'|"[^"]*"|\S+""")
_SOURCE = re.compile(r"(.+\.(?:cu|c|cc|cpp|cxx))(?:\.o|\.obj)?")
log = logging.getLogger(__name__)
# What is compiled against these has to be compiled against the installed ones, whatever version the package names.
_COMPILED_AGAINST = ("torch", "numpy", *COMPANIONS)


@dataclass
class Progress:
    """Turns a backend's output into a line for each file, with the time taken and the files that remain."""

    clock: Callable[[], float] = time.monotonic
    files: list[str] = field(default_factory=list)
    _total: int = 0
    _counted: bool = False

    def __post_init__(self) -> None:
        self._started = self._shown = self.clock()

    def read(self, line: str) -> str:
        """Return what to show for one line of output, if anything."""
        line = line[:_LONGEST_LINE].strip()
        if total := _TOTAL.fullmatch(line):
            self._total = int(total[1])
        if extension := _EXTENSION.fullmatch(line):
            self._counted = False
            return f"compiling {extension[1]}"
        count = _COUNT.match(line)
        self._counted |= bool(count)
        # ninja repeats a command that failed, without its count.
        if not count and self._counted:
            return ""
        name = _compiled([word.strip("'\"") for word in _WORD.findall(line, count.end() if count else 0)])
        if not name:
            return ""
        self.files.append(name)
        return f"  {count[0] if count else f'[{len(self.files)}]'} {name} {self._state()}"

    def tick(self) -> str:
        """Return a sign of life if nothing has been shown for a while. One file can take minutes."""
        return f"  still compiling {self._state()}" if self.clock() - self._shown >= _QUIET_SECONDS else ""

    def _state(self) -> str:
        self._shown = self.clock()
        minutes, seconds = divmod(int(self._shown - self._started), 60)
        left = self._total - len(self.files)
        return f"({minutes}:{seconds:02}" + (f", {left} of {self._total} files left)" if left > 0 else ")")


def _compiled(words: list[str]) -> str:
    """Return the source file that a compiler's command line, or CMake's progress line, names."""
    if words[:1] == ["Building"] and "object" in words:
        candidates = [" ".join(words[words.index("object") + 1 :])]
    else:
        after = [words[index + 1] for index, word in enumerate(words[:-1]) if word in ("-c", "/c")]
        candidates = [*after, *(word[3:] for word in words if word.startswith(("/Tp", "/Tc")))]
    source = next(filter(None, map(_SOURCE.fullmatch, candidates)), None)
    return re.split(r"[/\\]", source[1])[-1] if source else ""


@dataclass(frozen=True, kw_only=True)
class Module:
    """An extension module as setuptools was told of it."""

    name: str
    sources: Sequence[str] = ()


@dataclass(frozen=True)
class Event:
    """One thing that the build's Python code did. templates/build/_provision_watch.py records them."""

    kind: Literal["read", "stat", "probe", "list", "create", "write", "variable", "which", "module", "gpus", "run"]
    subject: str
    asker: str = "script"
    details: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Command:
    """A run of a compiler or a linker."""

    words: Sequence[str]
    folder: str
    search: Sequence[str] = ()
    """The folders in its search path variables."""
    read: Sequence[str] = ()
    """The files that it says it read."""


@dataclass(kw_only=True)
class Observed:
    """What the backend's hooks did, in order."""

    events: list[Event] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    modules: list[Module] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """Why this may not be all that decided the result."""
    tools: list[str] = field(default_factory=list)
    """The build tools that had to be fetched, each at its version."""

    def paths(self, *kinds: str) -> list[str]:
        return [event.subject for event in self.events if event.kind in kinds]

    @property
    def created(self) -> list[str]:
        """The files that the build wrote whole, without reading them first."""
        first: dict[str, str] = {}
        for event in self.events:
            if event.kind in ("read", "create", "write"):
                first.setdefault(os.path.normpath(event.subject), event.kind)
        return [path for path, kind in first.items() if kind == "create"]


class BackendFailed(Exception):
    def __init__(self, output: str) -> None:
        self.output = output


def build_wheel(
    session: Session, folder: Path, settings: Sequence[str], options: Options, jobs: int, warn: Warn
) -> tuple[Path, Observed]:
    """Fetch the build tools that the Python lacks, and build a wheel in the session's folder."""
    if info := Package.at(folder).wheel_info:
        tag = re.findall(r"(?m)^Tag: (\S+)", (info / "WHEEL").read_text(encoding="utf-8"))[-1]
        wheels.pack(folder, packed := session.scratch / "dist" / f"{info.stem}-{tag}.whl", compress=False)
        return packed, Observed()
    system, config = build_system(folder), _settings(settings) or None
    package = Package.at(folder)
    start = folder.parent if package.starts_above else folder
    runner = _HookRunner(session, system, _variables(session, options, jobs), start)
    try:
        hooks = pyproject_hooks.BuildBackendHookCaller(
            str(folder), system["build-backend"], system["backend-path"], runner, str(session.environment.python)
        )
    except ValueError as error:
        raise BadInput(f"backend-path in {folder / 'pyproject.toml'} is not valid", evidence=str(error)) from None

    def fetch_tools(requires: Sequence[str]) -> list[Finding]:
        lacking, unmet = lacking_tools(requires, package.setup_imports, session.installed())
        runner.tools = [str(tools_folder(session, lacking, options.index))] if lacking else []
        runner.observed.tools = [f"{each.name}=={each.version}" for each in distributions(path=list(runner.tools))]
        return unmet

    out, records = session.scratch / "dist", set(_egg_infos(start))
    out.mkdir()
    # Newer releases of pyproject-hooks repeat the backend's warnings in this process. They are for its makers.
    warnings.filterwarnings("ignore", category=getattr(pyproject_hooks, "BuildBackendWarning", ImportWarning))
    try:
        warn(unmet := fetch_tools(system["requires"]))
        # Asking costs a run of setup.py, with its import of torch. setuptools would only repeat setup_requires.
        asks = not system["build-backend"].startswith("setuptools.") or package.has_setup_requires
        if asks and (more := hooks.get_requires_for_build_wheel(config)):
            warn([finding for finding in fetch_tools([*system["requires"], *more]) if finding not in unmet])
        return out / hooks.build_wheel(str(out), config), runner.observed
    except (pyproject_hooks.BackendUnavailable, pyproject_hooks.HookMissing) as error:
        raise BackendFailed(getattr(error, "traceback", "") or f"the build backend has no {error}") from None
    finally:
        # Left there, it would pass for an installed package whenever Python starts in that folder.
        for record in set(_egg_infos(start)) - records:
            shutil.rmtree(record, ignore_errors=True)


@dataclass
class _HookRunner:
    """Runs pyproject-hooks' commands under templates/build/backend.py, and collects its reports."""

    session: Session
    system: Mapping[str, Any]
    variables: Mapping[str, str]
    start: Path
    """The folder in which setup.py runs."""
    tools: Sequence[str] = ()
    observed: Observed = field(default_factory=Observed)

    def __call__(
        self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        session, activated = self.session, self.session.environment.variables
        plan, report = session.scratch / "plan.json", session.scratch / "observed.json"
        details = {"backend": self.system["build-backend"], "tools": self.tools, "report": str(report)}
        details |= {
            "architectures": architectures(activated),
            "scratch": str(session.scratch),
            "start": str(self.start),
        }
        plan.write_text(json.dumps(details), encoding="utf-8")
        report.unlink(missing_ok=True)
        variables = {**self.variables, **(extra_environ or {})}
        if self.tools:
            programs = [os.path.join(self.tools[0], name) for name in ("bin", "Scripts")]
            variables["PYTHONPATH"] = _before(self.tools, activated, "PYTHONPATH")
            variables["PATH"] = _before(list(filter(os.path.isdir, programs)), activated, "PATH")
        progress = Progress()

        def show(text: str) -> None:
            if text:
                log.info("%s", text)

        command: list[str | Path] = [cmd[0], template_path("build/backend.py"), plan, *cmd[1:]]
        result = session.log.run(
            command,
            cwd=Path(cwd or "."),
            variables=variables,
            on_line=lambda line: show(progress.read(line)),
            on_tick=lambda pid: show(progress.tick()),
        )
        if not (result.ok and report.exists()):
            raise BackendFailed(result.output)
        self._read(json.loads(report.read_bytes()))

    def _read(self, report: Mapping[str, Any]) -> None:
        observed = self.observed
        observed.events += [Event(kind, subject, asker, details) for kind, subject, asker, *details in report["events"]]
        observed.commands += [Command(**command) for command in report["commands"]]
        observed.unknown += report["unknown"]
        observed.modules = [Module(**module) for module in report["modules"]]
        if report["dropped"] and report["commands"]:
            log.info("left out fixed architectures that none of the GPUs uses: %s", ", ".join(report["dropped"]))


def build_system(folder: Path) -> dict[str, Any]:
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
    """Group settings as pip does: a key that is given twice gets a list."""
    values: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise BadInput(f"the setting {pair!r} is not KEY=VALUE")
        values.setdefault(key, []).append(value)
    return {key: given if given[1:] else given[0] for key, given in values.items()}


def _egg_infos(folder: Path) -> list[Path]:
    return [*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")]


def _variables(session: Session, options: Options, jobs: int) -> dict[str, str]:
    activated, scratch = session.environment.variables, session.scratch
    # setuptools reuses a build/ folder without asking which torch or flags made it.
    config, fresh = configparser.RawConfigParser(), scratch / "setuptools.cfg"
    config.read(activated.get("DIST_EXTRA_CONFIG", []), encoding="utf-8")
    # It is deep enough that the object of ../../x.cu stays inside the scratch folder.
    config.read_dict({"build": {"build_base": str(scratch / "b" / "b").replace("%", "%%"), "force": "1"}})
    with fresh.open("w", encoding="utf-8") as file:
        config.write(file)
    held = scratch / "torch.txt"
    torch = session.installed().versions.get("torch")
    held.write_text(f"torch=={torch}\n" if torch else "", encoding="utf-8")
    return {
        "DIST_EXTRA_CONFIG": str(fresh),
        "MAX_JOBS": str(jobs),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
        "NINJA_STATUS": "[%f/%t] ",
        # For a setup.py that runs pip itself. A URI has no spaces, which would split the list.
        "PIP_CONSTRAINT": f"{activated.get('PIP_CONSTRAINT', '')} {held.as_uri()}".strip(),
        # Cython goes by dates, and would keep the C file of an earlier build for a source that was moved into place.
        "CYTHON_FORCE_REGEN": "1",
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "0",
        **({"CCACHE_RECACHE": "1"} if options.force else {}),
        **session.bytecode_variables(),
    }


def _before(folders: Sequence[str], variables: Mapping[str, str], name: str) -> str:
    return os.pathsep.join(filter(None, [*folders, variables.get(name)]))


def lacking_tools(declared: Sequence[str], imported: set[str], installed: Installed) -> tuple[list[str], list[Finding]]:
    """Return the tools to fetch, from those declared and those that setup.py imports, and warnings about torch."""
    implied = [name for module, name in build_tools().items() if module in imported]
    lacking, torch = [], []
    for requirement in applicable(
        [*declared, *implied, *_setuptools(declared, imported, installed)], installed.markers
    ):
        name = canonicalize_name(requirement.name)
        requirement.marker = None
        if name in ("torch", *COMPANIONS):
            torch.append(str(requirement))
        elif name in installed.programs and name not in implied:
            continue
        elif not installed.satisfies(requirement) and not (name in _COMPILED_AGAINST and name in installed.versions):
            lacking.append(str(requirement))
    return sorted(set(lacking)), sort_requirements(torch, installed).warnings


def _setuptools(declared: Sequence[str], imported: set[str], installed: Installed) -> list[str]:
    """Return the setuptools and wheel to fetch.

    DIST_EXTRA_CONFIG came with 65.4, bdist_wheel with 70.1, and pkg_resources left with 82. From 84, MSVC is started
    in a way that torch does not intercept, so a build without ninja gives its .cu files to cl.
    """
    wishes = [wish for wish in applicable(declared, installed.markers) if wish.name.lower() == "setuptools"]
    cap = ",<84" if installed.markers.get("sys_platform") == "win32" else ""

    def allowed(release: str) -> bool:
        return all(wish.specifier.contains(release) for wish in wishes)

    if not (allowed("81") or allowed("99")):
        return ["wheel"]
    if not allowed("81"):
        return [f"setuptools>81{cap}"] if cap and allowed("83") else []
    # torch up to 2.1 imports `packaging` from pkg_resources.
    if () < version(installed.versions.get("torch", "")) < (2, 2):
        return ["setuptools>=65.4,<70", "wheel"]
    wanted = "setuptools>=65.4,<82" if "pkg_resources" in imported else f"setuptools>=65.4{cap}"
    if not installed.satisfies(Requirement(wanted)):
        return ["setuptools>=70.1,<82"]
    return [] if installed.satisfies(Requirement("setuptools>=70.1")) else ["wheel"]


def tools_folder(session: Session, requirements: Sequence[str], index: "IndexClient") -> Path:
    """Return a folder for sys.path with these tools, and whatever they need that the Python lacks."""
    identity = ascii([str(session.environment.python), session.python.version, requirements, index.indexes.identity])
    folder = user_cache() / "build-tools" / content_digest(identity, 16)
    if folder.is_dir():
        return folder
    # A tool may be another version of something installed, since it only stands in front of it during the build.
    installed = session.installed()
    free = replace(installed, locked=installed.locked & set(_COMPILED_AGAINST))
    try:
        pins = pip.resolve(session, requirements, free, index)
    except (CheckFailed, NetworkOrDisk) as error:
        # pip's advice is about a package's own requirements, which can be left out.
        first = error.findings[0]
        summary = first.summary.replace("the package's requirements", "the build tools")
        raise type(error).of([replace(first, summary=summary, fix=first.fix.partition("\n")[0])]) from None
    log.info("fetching build tools, which stay outside the environment: %s", ", ".join(pins))
    with appearing_whole(folder) as draft:
        if pins:
            pip.install(session, pins, installed, index, target=draft)
    return folder
