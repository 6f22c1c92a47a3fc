"""The probe step: run the imports of entry points, and give each a verdict."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from provisioner.findings import Finding
from provisioner.machine.faults import Cause, Fault
from provisioner.machine.gpus import probe_driver
from provisioner.machine.probe import Start, Started, probe_start
from provisioner.portable.plan import host_platform
from provisioner.project.generated import lock_digest, request_digest
from provisioner.project.locked import Locked
from provisioner.redact import redact
from provisioner.state import digest, read_note, write_note

if TYPE_CHECKING:
    from provisioner.extensions.request import Built
    from provisioner.machine.environment import Environment
    from provisioner.scan.imports import Code
    from provisioner.scan.tree import Tree

log = logging.getLogger(__name__)

EXTENSIONS = "an extension"
"""The extensions are probed like one more entry point, which is named only if it fails."""
_NOTE = "provision/probed.json"
_MOST_HINTS = 300
_PASSES_ON = re.compile(
    r"site-packages[/\\](?:torch[/\\]|numpy[/\\]__init__)|[/\\](?:importlib|ctypes)[/\\]__init__"
    r"|(?:/lib/python3\.\w+/|\\Lib\\)(?!site-packages|dist-packages)"
)
_P = TypeVar("_P", bound="Prober", covariant=True)
_S = TypeVar("_S", bound="Prober")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    path: str
    status: Literal["imports", "fails", "unchecked"]
    why: str = ""


@dataclass(frozen=True, kw_only=True)
class Probed(Generic[_P]):
    prober: _P
    verdicts: Sequence[Verdict]
    runs: dict[str, tuple[Start, Started]] = field(default_factory=dict)
    """By entry point. Empty where nothing was run."""
    needs_build: bool = False

    def faults(self) -> Iterator[tuple[Start, Fault]]:
        """Yield each different fault that a package may be behind, those that stop an entry point first."""
        stopping = [(start, fault) for start, started in self.runs.values() for fault in started.faults]
        hidden = [(start, fault) for start, started in self.runs.values() for fault in started.hidden]
        distinct: dict[str, tuple[Start, Fault]] = {}
        for start, fault in (pair for pair in (*stopping, *hidden) if not pair[1].lacks):
            distinct.setdefault(fault.real.text, (start, fault))
        return iter(distinct.values())

    def first_faults(self) -> Iterator[tuple[Start, Fault]]:
        """Yield the fault that stops each entry point. A later one may only follow from it."""
        firsts = ((start, next(_real_faults(started), None)) for start, started in self.runs.values())
        return iter({fault.real.text: (start, fault) for start, fault in firsts if fault}.values())

    def failure(self) -> Finding | None:
        """Describe the first fault of the first entry point that does not import."""
        failed = next((each for each in self.verdicts if each.status == "fails"), None)
        if not failed:
            return None
        if failed.path not in self.runs:
            return Finding(
                cause="entry-point-missing",
                summary=f"the entry point {failed.path} does not exist",
                fix="take it out of entry-points in [tool.provision], then run: provision update",
            )
        fault = next(_real_faults(self.runs[failed.path][1]))
        path = self.prober.log
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(redact(fault.traceback), encoding="utf-8")
        evidence = f"{failed.why}\nthe whole traceback is in {path}"
        return Finding(cause="import-failed", summary=f"{failed.path} does not import", evidence=evidence)


@dataclass(kw_only=True)
class Prober:
    """Starts scripts and modules from one folder, in any Python."""

    root: Path
    log: Path
    activate: Callable[[], "Environment"]
    may_compile: bool = True
    """Whether JIT builds may run."""

    def probe_each(self: _S, targets: Sequence[str], more: Mapping[str, Start] = {}) -> Probed[_S]:
        starts = {path: start for path in targets if (start := self._start(path))} | dict(more)
        # The first one compiles what they share, be it bytecode or an extension.
        first, others = list(starts.values())[:1], list(starts.values())[1:]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            runs = dict(zip(starts, [*map(self._run, first), *pool.map(self._run, others)], strict=True))
        verdicts = [self._verdict(path, runs.get(path)) for path in dict.fromkeys([*targets, *runs])]
        needs_build = any(fault.lacks == "a build" for _, started in runs.values() for fault in started.faults)
        return Probed(prober=self, verdicts=verdicts, runs=runs, needs_build=needs_build)

    def start_of(self, lines: Sequence[str]) -> Start:
        """Make a start from statements that are in no file."""
        root, steps = str(self.root), [{"code": line, "line": 0, "needed": True} for line in lines]
        return Start(file="<extensions>", folder=root, path=[root], steps=steps, may_compile=self.may_compile)

    def run(self, start: Start) -> Started:
        return probe_start(self._environment.python, start, self._environment.variables)

    def place_of(self, cause: Cause) -> str:
        """Name the file and line that raised an exception: in the repository, or in an installed package."""
        # A function of torch, NumPy or the standard library only passes on what its caller did wrong.
        frames = [each for each in cause.frames if each.importing or not _PASSES_ON.search(each.file)] or cause.frames
        if not frames:
            return ""
        file, line, _ = frames[-1]
        path, root = Path(file).as_posix(), self.root.as_posix()
        return f"{posixpath.normpath(path.rpartition('/site-packages/')[2]).removeprefix(f'{root}/')}:{line}"

    @cached_property
    def _environment(self) -> "Environment":
        return self.activate()

    @cached_property
    def tree(self) -> "Tree":
        from provisioner.scan.tree import Tree

        return Tree(self.root, warn=False)

    @cached_property
    def code(self) -> "Code":
        from provisioner.scan.imports import Code

        return Code(self.tree, {}, self.tree.submodules)

    @cached_property
    def _builders(self) -> list[tuple[str, str]]:
        return []

    def _start(self, target: str) -> Start | None:
        from provisioner.scan.startup import Step, startup_steps

        root, files, is_script = self.tree.root, self.code.files_of(target), target.endswith(".py")
        source = self.tree.read(files[-1]) if files else None
        if is_script and not source:
            return None
        package, steps = "", [Step(code=f"import {target}")]
        if source and (is_script or not source.path.endswith("__init__.py")):
            package = "" if is_script else target.rpartition(".")[0]
            steps = [*([Step(code=f"import {package}")] if package else []), *startup_steps(source)]
        file = root / source.path if source else root / "__main__.py"
        hints = [Step(code=_statement(each.name)) for each in self.code.chain([target])[:_MOST_HINTS]]
        return Start(
            file=str(file),
            folder=str(root),
            path=[str(file.parent if is_script else root)],
            package=package,
            steps=list(map(asdict, steps)),
            hints=list(map(asdict, hints)),
            builders=self._builders,
            may_compile=self.may_compile,
        )

    def _run(self, start: Start) -> tuple[Start, Started]:
        """Start from the top folder. A script that does not find its files there may be meant for its own folder."""
        own_folder = os.path.dirname(start.file)
        if not (start.file.endswith(".py") and list(start.path) == [own_folder] != [start.folder]):
            return start, self.run(start)
        own = [name.removesuffix(".py") for name in self.tree.names_in(".")]
        others = [replace(start, path=[own_folder, start.folder]), replace(start, folder=own_folder)]
        edits_path = any("sys.path" in step["code"] for step in start.steps)
        for way in (start, *(others[::-1] if edits_path else others)):
            started = self.run(replace(way, give_up_without=own))
            if not any(fault.real.lacks == "data" or fault.real.missing in own for fault in started.faults):
                return way, started
        return start, self.run(start)

    def _verdict(self, path: str, run: tuple[Start, Started] | None) -> Verdict:
        if not run:
            return Verdict(path=path, status="fails", why="there is no such file")
        start, started = run
        if fault := next(_real_faults(started), None):
            place = self.place_of(fault.real)
            return Verdict(path=path, status="fails", why=redact(f"{place}: {fault.real.text}".removeprefix(": ")))
        if started.faults:
            fault = started.faults[0]
            return Verdict(
                path=path, status="unchecked", why=redact(f"it needs {fault.lacks} ({fault.causes[-1].text})")
            )
        remarks = [f"from the folder {posixpath.dirname(path)}"] if start.folder != str(self.tree.root) else []
        remarks += ["with the top folder on PYTHONPATH"] if start.path[1:] else []
        remarks += [f"its first run compiles, which needs {fault.lacks}" for fault in started.unbuilt[:1]]
        return Verdict(path=path, status="imports", why="; ".join(remarks))


@dataclass(kw_only=True)
class ProjectProber(Prober):
    """Also builds a project's JIT extensions, and remembers a pass."""

    locked: Locked
    prefix: Path
    built: Sequence["Built"] = ()

    @classmethod
    def of(
        cls,
        locked: Locked,
        prefix: Path,
        activate: Callable[[], "Environment"],
        *,
        built: Sequence["Built"] = (),
        may_compile: bool,
    ) -> "ProjectProber":
        root, log = locked.project.root, locked.project.stack_state / "probe.log"
        return cls(
            root=root, log=log, activate=activate, may_compile=may_compile, locked=locked, prefix=prefix, built=built
        )

    def probe(self, *, again: bool = False) -> Probed["ProjectProber"]:
        """Probe every entry point, unless no file that they imported has changed since they all passed."""
        settings, note = self.locked.settings, None if again else read_note(self.prefix / _NOTE)
        key = digest([lock_digest(self.locked.lock), request_digest(settings), repr(probe_driver())])
        if isinstance(note, dict) and note.get("key") == key and note["stamps"] == _stamps(note["files"]):
            return Probed(prober=self, verdicts=[Verdict(**each) for each in note["verdicts"]])
        log.info("running the imports of %s", ", ".join(settings.entry_points))
        sources = self._prepare_jit()
        probed = self.probe_each(settings.entry_points, {EXTENSIONS: self._start_extensions()} if self.built else {})
        verdicts = [each for each in probed.verdicts if each.path != EXTENSIONS or each.status == "fails"]
        if all(each.status == "imports" for each in verdicts):
            runs = probed.runs.values()
            files = sorted({*sources, *(file for start, done in runs for file in (start.file, *done.files))})
            passed = {"key": key, "files": files, "stamps": _stamps(files), "verdicts": list(map(asdict, verdicts))}
            write_note(self.prefix / _NOTE, passed)
        return replace(probed, verdicts=verdicts)

    def not_built(self) -> Probed["ProjectProber"]:
        paths = self.locked.settings.entry_points
        verdicts = [Verdict(path=path, status="unchecked", why="the extensions are not built yet") for path in paths]
        return Probed(prober=self, verdicts=verdicts, needs_build=True)

    def _prepare_jit(self) -> list[str]:
        """Port the sources of JIT builds. Return the files that such builds may read."""
        from provisioner.extensions.jit import jit_sources, port_jit_sources

        if self.locked.settings.port:
            port_jit_sources(self.tree, self._jit_folders, self.prefix, self.locked.stack(host_platform()))
        return [str(self.tree.root / path) for top in self._jit_folders for path in jit_sources(self.tree, top)]

    @cached_property
    def _jit_folders(self) -> list[str]:
        from provisioner.extensions.jit import jit_folders

        return jit_folders(self.tree)

    @cached_property
    def _builders(self) -> list[tuple[str, str]]:
        from provisioner.scan.startup import jit_builders

        tops = tuple(self._jit_folders if self.may_compile else ())
        paths = (path for path in self.tree.files_ending((".py",)) if path.startswith(tops)) if tops else ()
        return [
            (str(self.tree.root / path), name) for path, name in jit_builders(filter(None, map(self.tree.read, paths)))
        ]

    def _start_extensions(self) -> Start:
        """Import each extension's compiled modules, and the package that has its name."""
        from provisioner.machine.binaries import is_python_module

        loaded = (binary for each in self.built for binary in each.binaries if binary.loading == "loaded")
        lines = ["import importlib.util", "import torch"]
        lines += [f"importlib.import_module({binary.module!r})" for binary in loaded if is_python_module(binary.path)]
        names = (each.name.replace("-", "_").replace(".", "_") for each in self.built)
        lines += [f"importlib.util.find_spec({name!r}) and importlib.import_module({name!r})" for name in names]
        return self.start_of(lines)


@dataclass(kw_only=True)
class DryProber(ProjectProber):
    """Imports only the installed packages that the entry points lead to, and writes nothing in the project."""

    def probe(self, *, again: bool = False) -> Probed[ProjectProber]:
        return self.probe_each(self.locked.settings.entry_points)

    def _start(self, target: str) -> Start | None:
        if not (start := super()._start(target)):
            return None
        places = ((each.name, *each.place.rpartition(":")[::2]) for each in self.code.chain([target]))
        steps = [
            {"code": _statement(name), "file": str(self.tree.root / path), "line": int(line), "needed": True}
            for name, path, line in places
        ]
        return replace(start, steps=steps, hints=(), path=(), may_run_own_code=False)

    def _verdict(self, path: str, run: tuple[Start, Started] | None) -> Verdict:
        verdict = super()._verdict(path, run)
        why = "the packages that it imports load; a dry run runs none of the project's own code"
        return verdict if verdict.status == "fails" else Verdict(path=path, status="unchecked", why=why)


def _statement(name: str) -> str:
    module, _, last = name.rpartition(".")
    return f"from {module} import {last}" if module else f"import {last}"


def _real_faults(started: Started) -> Iterator[Fault]:
    return (fault for fault in (*started.faults, *started.unbuilt) if not fault.lacks)


def _stamps(files: Sequence[str]) -> str:
    stamps = []
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            stamps.append((file, status.st_size, status.st_mtime_ns))
    return digest(stamps)
