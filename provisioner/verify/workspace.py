"""The stages' working folder, their log, and their results."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from provisioner import process
from provisioner.errors import CheckFailed
from provisioner.findings import Finding, errors, errors_first
from provisioner.machine.environment import Environment, RunLog
from provisioner.machine.python import Python
from provisioner.rendering import template_path

Command = Sequence[str | Path]

UNEXPLAINED = "verify-failed"
ANSWER_SECONDS = 120
"""For a program that compiles nothing. A compiler gets as long as it takes."""

# A cached object says nothing about today's compiler.
_UNCACHED = {"CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1", "TORCH_NO_COMPILER_WRAPPER": "1"}
# "error:" from a compiler, or an exception; not the exceptions that only say that ninja failed.
_TELLING = re.compile(r"(?i:\berror(?: \w+)?:)|^\w+Error: (?!Error (?:compiling|building))|^CMake Error")


@dataclass(frozen=True, kw_only=True)
class StageResult:
    status: Literal["passed", "failed", "skipped"]
    detail: str
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    outcome: StageResult
    seconds: float = 0.0


def passed(detail: str, findings: Iterable[Finding] = ()) -> StageResult:
    """Return a pass with its warnings, or raise if there is an error among the findings."""
    return StageResult(status="passed", detail=detail, findings=raise_on_errors(findings))


def skipped(reason: str, findings: Iterable[Finding] = ()) -> StageResult:
    return StageResult(status="skipped", detail=reason, findings=tuple(findings))


def raise_on_errors(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    ordered = errors_first(findings)
    if errors(ordered):
        raise CheckFailed.of(ordered)
    return tuple(ordered)


class CommandFailed(CheckFailed):
    """A program failed, and only its output, which is `detail`, can say why."""


class Workspace(RunLog):
    """A fresh copy of the sources in templates/verify. Several stages may use it at once."""

    def __init__(self, environment: Environment) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="provision-verify-"))
        variables = {**environment.variables, **_UNCACHED}
        super().__init__(self.folder / "verify.log", variables, self.folder, side_by_side=True)
        self.environment = environment
        self.python: Python | None = None
        """Once it has been read."""
        self.closed = False
        for source in filter(Path.is_file, template_path("verify").iterdir()):
            shutil.copyfile(source, self.folder / source.name)

    def attempt(
        self, command: Command, *, variables: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> process.Result:
        if self.closed:
            raise CancelledError
        result = self.run(command, variables=variables, timeout=timeout)
        if self.closed:
            raise CancelledError
        return result

    def require(
        self,
        what: str,
        command: Command,
        *,
        variables: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> str:
        """Run a command that has to succeed, and return its output. `what` is the summary of a failure."""
        result = self.attempt(command, variables=variables, timeout=timeout)
        if not result.ok:
            raise failure(what, command, result)
        return result.output

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def failure(what: str, command: Command, result: process.Result) -> CommandFailed:
    lines = [line.strip()[:300] for line in result.output.splitlines() if line.strip()]
    telling = [line for line in lines if _TELLING.search(line)][:3] or lines[-3:]
    ending = "did not finish in time" if result.timed_out else f"ended with code {result.code}"
    return CommandFailed(
        what,
        cause=UNEXPLAINED,
        evidence="\n".join([*telling, f"{Path(command[0]).name} {ending}"]),
        detail=f"$ {process.quote(command)}\n{result.output}",
    )
