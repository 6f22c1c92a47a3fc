"""The stages in order. Those that do not depend on each other are built side by side."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import psutil

from provisioner import process
from provisioner.checks.python import with_toolchain_offer
from provisioner.errors import BadInput, CheckFailed
from provisioner.findings import Finding, errors
from provisioner.machine.environment import Environment
from provisioner.verify import builds
from provisioner.verify.tools import CheckedTools, check_tools
from provisioner.verify.workspace import UNEXPLAINED, CommandFailed, Stage, StageResult, Workspace, skipped

_BUILDS = {"kernel": builds.kernel, "extension": builds.extension, "cmake": builds.cmake, "jit": builds.jit}


def stage_names(*, full: bool, windows: bool = sys.platform == "win32") -> list[str]:
    # The faults of torch's headers on Windows show only when nvcc reads torch/extension.h.
    return ["tools", "kernel", "extension", "gpu", *(["cmake"] if full else []), *(["jit"] if full or windows else [])]


def verify_environment(environment: Environment, names: list[str], report: Callable[[Stage], None]) -> None:
    """Report each stage as it ends. A failure skips the rest, keeps the folder and raises CheckFailed."""
    workspace = Workspace(environment)
    try:
        ended = _run_stages(workspace, names, report)
    except BaseException:
        workspace.discard()
        raise
    last = ended[-1]
    if last.outcome.status != "failed":
        workspace.discard()
        return
    for name in names[len(ended) :]:
        report(Stage(name=name, outcome=skipped(f"the {last.name} stage failed")))
    workspace.write(
        "\n".join(f"\n{found.severity}: {found.summary}\n{found.evidence}" for found in last.outcome.findings)
    )
    findings = _failure_findings(last, workspace)
    if workspace.python and not environment.toolchain:
        findings = with_toolchain_offer(findings, workspace.python, workspace.python.devices.gpus)
    raise CheckFailed.of(findings)


def _failure_findings(stage: Stage, workspace: Workspace) -> list[Finding]:
    """Return the causes, and last of all what failed and where its files are."""
    causes = [finding for finding in stage.outcome.findings if finding.cause != UNEXPLAINED]
    commands = (finding for finding in stage.outcome.findings if finding.cause == UNEXPLAINED)
    last = next(commands, Finding(cause=UNEXPLAINED, summary=f"the {stage.name} stage failed"))
    quoted = [] if errors(causes) else last.evidence.splitlines()
    return [
        *causes,
        replace(last, evidence="\n".join([*quoted, f"folder: {workspace.folder}", f"log: {workspace.path}"])),
    ]


def _run_stages(workspace: Workspace, names: list[str], report: Callable[[Stage], None]) -> list[Stage]:
    """Run the stages up to the first that fails."""
    start = time.perf_counter()
    try:
        tools, outcome = check_tools(workspace)
    except CheckFailed as error:
        tools, outcome = None, _failed(workspace, error)
    ended = [Stage(name="tools", outcome=outcome, seconds=time.perf_counter() - start)]
    report(ended[0])
    if not tools:
        return ended

    others = set(psutil.Process().children())
    pool = ThreadPoolExecutor(1 if workspace.variables.get("MAX_JOBS") == "1" else 2)
    timed = partial(_time_stage, workspace, tools)
    building = {name: pool.submit(timed, name, _BUILDS[name]) for name in names if name in _BUILDS}
    try:
        for name in names[1:]:
            ended.append(_wait_for(building[name]) if name in building else timed(name, builds.run_on_gpus))
            report(ended[-1])
            if ended[-1].outcome.status == "failed":
                break
    finally:
        workspace.closed = True
        while not all(future.done() for future in building.values()):
            for child in set(psutil.Process().children()) - others:
                process.end(child.pid)
            wait(building.values(), timeout=0.1)
        pool.shutdown()
    return ended


def _wait_for(future: Future[Stage]) -> Stage:
    # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
    while not future.done():
        wait([future], timeout=0.5)
    return future.result()


def _time_stage(
    workspace: Workspace, tools: CheckedTools, name: str, stage: Callable[[Workspace, CheckedTools], StageResult]
) -> Stage:
    start = time.perf_counter()
    try:
        outcome = stage(workspace, tools)
    except CheckFailed as error:
        outcome = _failed(workspace, error)
    return Stage(name=name, outcome=outcome, seconds=time.perf_counter() - start)


def _failed(workspace: Workspace, error: CheckFailed) -> StageResult:
    findings = error.findings
    if isinstance(error, CommandFailed):
        findings = [*_explain_log(workspace.numbered(error.detail)), *findings]
    return StageResult(status="failed", detail=error.findings[0].summary, findings=tuple(findings))


def _explain_log(log: str) -> list[Finding]:
    from provisioner.explain.causes import examine  # Loaded only after a failure.

    try:
        found = errors(examine(log, commands=False).findings)
    except BadInput:  # The output is not text, or there is too much of it. The failure stands without a cause.
        return []
    # The sources are ours and sound, so an error in them is a symptom, not a cause.
    return [finding for finding in found if finding.cause not in ("inconclusive", "source-error")]
