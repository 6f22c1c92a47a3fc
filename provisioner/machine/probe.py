"""Run templates/machine/probe.py in another Python, to import modules there or to describe it."""

import json
import logging
import re
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from provisioner import process
from provisioner.machine.environment import as_it_is_started
from provisioner.machine.faults import Cause, Fault, Frame
from provisioner.rendering import template_path

log = logging.getLogger(__name__)

_MARK = "provision-probe "
_LONGEST_COMPILE = 7200
_CRASH = re.compile(r"(?:Fatal Python error|Windows fatal exception).*")


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    """What happened when one module was imported."""

    origin: str = ""
    """The file that Python found for it."""
    error: str = ""
    """The exception, or how Python crashed or hung. Empty if the module imports."""
    missing: str = ""
    """The module that was not found: this one, or one that it imports."""
    is_import_error: bool = False
    """True for an ImportError or a SyntaxError; false for, say, a package's own complaint that there is no GPU."""
    traceback: str = ""


@dataclass(frozen=True, kw_only=True)
class ProbeRun:
    """What one run of the probe reported before it ended."""

    facts: Mapping[str, Any]
    imports: Mapping[str, ImportResult]
    stopped: str
    """How and in which step Python crashed or hung. Empty if the probe finished."""
    timed_out: bool
    output: str
    """What Python printed besides the probe's answers."""


def probe_imports(
    python: Path,
    modules: Sequence[str],
    environ: Mapping[str, str],
    *,
    timeout: float,
    folder: Path | None = None,
    first: Sequence[str] = (),
    libraries: Sequence[str] = (),
    find_only: bool = False,
) -> dict[str, ImportResult]:
    """Import modules in a child Python, and return a result for each. After a crash or a hang a new child goes on.

    Each child gets `timeout` seconds. It imports the modules in `first`, loads the shared `libraries`, and then works
    as a script in `folder` would. With `find_only` it runs no module, and looks only in its own environment.
    """
    options = [*(f"--first={name}" for name in first), *(f"--library={path}" for path in libraries)]
    options += [f"--folder={folder}"] if folder else []
    options += ["--find-only"] if find_only else []
    flags = ["-B", "-I"] if find_only else []
    results: dict[str, ImportResult] = {}
    while pending := [module for module in modules if module not in results]:
        run = run_probe(python, [*options, *pending], environ, timeout=timeout, flags=flags)
        results |= run.imports
        last_output = _CRASH.split(run.output)[0][-400:]
        failure = ImportResult(error=f"Python {run.stopped}\n{last_output}".strip(), traceback=run.output)
        if "importing" not in run.facts:
            # It did not reach the first module, and would not on another try.
            results |= dict.fromkeys(pending, failure)
        elif not (run.timed_out and run.imports):
            # A module that had to share the time with others is tried again, at the start of the next child.
            results.setdefault(run.facts["importing"], failure)
    return results


@dataclass(frozen=True, kw_only=True)
class Start:
    """How to start one entry point. Each step is a statement's `code`, its `line`, and whether it is `needed`."""

    file: str
    folder: str
    path: Sequence[str]
    """What goes to the front of sys.path."""
    steps: Sequence[Mapping[str, Any]]
    package: str = ""
    hints: Sequence[Mapping[str, Any]] = ()
    """Steps for after a fault, which may show faults that it hides."""
    builders: Sequence[tuple[str, str]] = ()
    """Files with a function that compiles an extension. It is called if its file was imported."""
    give_up_without: Sequence[str] = ()
    """Modules whose absence ends the run at once, since it will be tried another way."""
    may_compile: bool = True
    may_run_own_code: bool = True
    """Whether modules within `folder` may be imported."""
    limit: float = 300


@dataclass(frozen=True, kw_only=True)
class Started:
    faults: list[Fault] = field(default_factory=list)
    hidden: list[Fault] = field(default_factory=list)
    """Those that the hints showed."""
    unbuilt: list[Fault] = field(default_factory=list)
    """Those of the builders."""
    files: list[str] = field(default_factory=list)
    """Of every module that was imported."""


def probe_start(python: Path, start: Start, environ: Mapping[str, str]) -> Started:
    """Run an entry point's imports in a child Python. A crash or a hang is a fault like any other."""
    started = Started()
    into = [started.faults]

    def note(answer: Mapping[str, Any]) -> None:
        if "fault" in answer:
            causes = [
                each | {"frames": [Frame(*frame) for frame in each["frames"]]} for each in answer["fault"]["causes"]
            ]
            into[0].append(Fault(causes=[Cause(**each) for each in causes], traceback=answer["fault"]["traceback"]))
        elif "compiling" in answer:
            _announce_build(answer["compiling"])
        into[0] = started.hidden if "hinting" in answer else started.unbuilt if "building" in answer else into[0]
        started.files.extend(answer.get("files", ()))

    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.json")
        plan.write_text(json.dumps(asdict(start)), encoding="utf-8")
        run = run_probe(python, [f"--start={plan}"], environ, timeout=_LONGEST_COMPILE, on_answer=note)
    if run.stopped:
        stack = re.split(r"(?m)^(?:Current t|T)hread 0x.*", run.output)[-1]
        frames = [Frame(file, int(line), "") for file, line in re.findall(r'File "([^<].*)", line ([0-9]+) in', stack)]
        hung = re.search(r"(?m)^Timeout \(", run.output)
        message = f"it did not finish importing in {start.limit:g} s" if hung else f"Python {run.stopped}"
        cause = Cause(kind="Hang" if hung else "Crash", message=f"{message}\n{run.output[-2000:]}", frames=frames[::-1])
        into[0].append(Fault(causes=[cause], traceback=run.output))
    return started


@cache
def _announce_build(folder: str) -> None:
    """Say it once. Each later import starts ninja too, which finds nothing to do."""
    log.info("running the JIT build of %s", Path(folder).name)


def run_probe(
    python: Path,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    *,
    timeout: float,
    flags: Sequence[str] = (),
    on_answer: Callable[[Mapping[str, Any]], None] | None = None,
) -> ProbeRun:
    """Run the probe once. `flags` are Python's own, and `on_answer` gets each answer as it arrives."""
    facts: dict[str, Any] = {}
    imports: dict[str, ImportResult] = {}
    printed: list[str] = []

    def read(line: str) -> None:
        if not line.startswith(_MARK):
            printed.append(line.rstrip())
            return
        with suppress(ValueError):
            answer = json.loads(line.removeprefix(_MARK))
            if module := answer.pop("module", ""):
                imports[module] = ImportResult(**answer)
            else:
                facts.update(answer)
            if on_answer:
                on_answer(answer)

    script = template_path("machine/probe.py")
    result = process.run(
        [python, *flags, script, *arguments],
        env=as_it_is_started(python, environ),
        timeout=timeout,
        on_line=read,
        trusting=True,
    )
    output = "\n".join(filter(None, printed))
    if output:
        log.debug("%s", output)
    step = facts.get("step", "starting")
    ending = f"did not finish in {timeout:g} s" if result.timed_out else _describe_exit(result.code)
    return ProbeRun(
        facts=facts,
        imports=imports,
        stopped=f"{ending} while {step}" if step else "",
        timed_out=bool(step) and result.timed_out,
        output=output if facts else output or result.output,
    )


def crash_summary(output: str) -> str:
    """Return a fatal error with the line of Python that it came from, or else the last line that was printed."""
    crash = _CRASH.search(output)
    frame = re.search(r"^ +(File \"[^<].*)", output[crash.end() :], re.M) if crash else None
    return f"{crash[0]}\n{frame[1]}" if crash and frame else output.rpartition("\n")[2][:500]


def _describe_exit(code: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code:#x}" if code > 255 else f"exited with code {code}"
