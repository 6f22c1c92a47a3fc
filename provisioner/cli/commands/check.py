"""The commands that look for faults: check, verify, doctor and explain."""

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import Json, Offline, Stack, Verbose, refuse_stack_with_python
from provisioner.errors import BadInput
from provisioner.findings import errors

if TYPE_CHECKING:
    from provisioner.project.project import Project
    from provisioner.workflows.doctor import Diagnosis


def check_command(offline: Offline = False, as_json: Json = False, verbose: Verbose = False) -> None:
    """Check that the project's files agree with each other.

    It compares the manifest, the lock, the generated files and the rules, and needs no network.

    Examples:
      provision check
    """
    from provisioner.workflows.doctor import check

    output.start(as_json, verbose)
    found = check()
    output.findings(found)
    if errors(found):
        raise typer.Exit(1)
    output.say("the manifest, the lock and the generated files agree")


def verify_command(
    full: Annotated[
        bool, typer.Option("--full", help="Also build through CMake, and torch/extension.h through nvcc and the JIT.")
    ] = False,
    python: Annotated[
        str | None, typer.Option("--python", metavar="EXE", help="Test this Python as it is, with no project.")
    ] = None,
    stack: Stack = None,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Test that CUDA extensions build and run here.

    Examples:
      provision verify --full
      provision verify --python .venv
    """
    output.start(as_json, verbose)
    from provisioner.cli.terminal import Terminal
    from provisioner.workflows.install import verify

    # Verifying uses no network, so --offline has nothing to change.
    refuse_stack_with_python(stack, python)
    verify(python, stack, Terminal(), full=full)


def doctor_command(
    python: Annotated[
        str | None, typer.Option(metavar="EXE", help="The Python to judge, or its environment's folder.")
    ] = None,
    stack: Stack = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="A report to paste into a bug, without user names or secrets.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=3600, help="How long importing torch may take. Default: 60.")
    ] = 60,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Find what would stop a build on this machine.

    It examines the project here, or else the active Python, and changes nothing.

    Examples:
      provision doctor
      provision doctor --python .venv --markdown
    """
    output.start(as_json, verbose)
    from provisioner.workflows.doctor import doctor

    def choose(project: "Project") -> "Project":
        from provisioner.cli.terminal import Terminal
        from provisioner.workflows.stacks import choose_stack

        return choose_stack(project, stack, Terminal())

    refuse_stack_with_python(stack, python)
    diagnosis = doctor(python, timeout=timeout, choose=choose)
    (_show_markdown_report if markdown else _show_diagnosis)(diagnosis)
    if errors(diagnosis.findings):
        raise typer.Exit(1)


def _show_diagnosis(diagnosis: "Diagnosis") -> None:
    from provisioner.checks import report

    found = diagnosis.findings
    output.result.update(report.facts(diagnosis.machine), project=diagnosis.project and str(diagnosis.project))
    output.table(("", "", ""), report.table(diagnosis.machine, diagnosis.project))
    output.say()
    output.findings(found)
    failed = len(errors(found))
    counts = [_count(failed, "error"), _count(len(found) - failed, "warning")]
    not_compiled = "" if failed else "; nothing was compiled: provision verify does that"
    output.say(("\n" if found else "") + ", ".join(counts) + not_compiled)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number or 'no'} {noun}s"


def _show_markdown_report(diagnosis: "Diagnosis") -> None:
    from provisioner.checks import report
    from provisioner.checks.report import anonymise, own_names

    environ, names = {**os.environ, **diagnosis.machine.environ}, own_names()

    def clear(text: str) -> str:
        return anonymise(text, environ, names)

    found = [
        replace(finding, summary=clear(finding.summary), evidence=clear(finding.evidence), fix=clear(finding.fix))
        for finding in diagnosis.findings
    ]
    text = report.markdown(report.table(diagnosis.machine, diagnosis.project), diagnosis.machine, found, clear)
    output.result.update(markdown=text, findings=[finding.as_json() for finding in found])
    output.say(text.rstrip("\n"))


def explain_command(
    log: Annotated[str, typer.Argument(metavar="LOG", help="The build's output; - reads standard input.")],
    python: Annotated[
        str | None, typer.Option(metavar="EXE", help="The Python that it failed in, whose facts then settle the log.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Name the cause of a failed build or import.

    Examples:
      provision explain build.log
      provision explain --python .venv error.txt
    """
    from provisioner.workflows.explain import explain

    output.start(as_json, verbose)
    explanation = explain(_read_log(log), python)
    output.findings(explanation.findings)
    if explanation.clean_success:
        output.say("The log ends in a successful build.")
    elif not explanation.findings:
        output.say("The log's error lines are known to be harmless, and the build went on after them.")


def _read_log(name: str) -> bytes:
    from provisioner.explain.log import MAX_BYTES, check_size

    if name == "-":
        if sys.stdin is None:
            raise BadInput("standard input is closed", fix="provision explain build.log")
        if sys.stdin.isatty():
            logging.getLogger(__name__).warning("paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter)")
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    try:
        check_size(Path(name).stat().st_size)
        with open(name, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(
            f"cannot read {name}: {error.strerror}",
            fix="save the build's output first: pip install -v --no-build-isolation . > build.log 2>&1\n"
            "or paste it into: provision explain -",
        ) from error
