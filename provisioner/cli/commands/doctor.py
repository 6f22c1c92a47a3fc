"""provision doctor"""

import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from provisioner.cli import output
from provisioner.cli.options import Json, Offline, Verbose
from provisioner.findings import errors

if TYPE_CHECKING:
    from provisioner.workflows.doctor import Diagnosis


def command(
    python: Annotated[
        str | None, typer.Option(metavar="EXE", help="The Python to judge, or its environment's folder.")
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="A report to paste into a bug, without user names or secrets.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=3600, help="How long importing torch may take.")
    ] = 60,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Judge this machine, and the project here or else the active Python. Changes nothing."""
    output.start(as_json, verbose)
    from provisioner.workflows.doctor import doctor

    diagnosis = doctor(python, timeout=timeout)
    (_publish if markdown else _show)(diagnosis)
    if errors(diagnosis.findings):
        raise typer.Exit(1)


def _show(diagnosis: "Diagnosis") -> None:
    from provisioner.doctor import report

    found = diagnosis.findings
    output.result.update(report.facts(diagnosis.machine), project=diagnosis.project and str(diagnosis.project))
    output.table(("", "", ""), report.table(diagnosis.machine, diagnosis.project))
    output.say()
    output.findings(found)
    failed = len(errors(found))
    counts = [
        f"{count or 'no'} {noun}{'s' * (count != 1)}"
        for count, noun in ((failed, "error"), (len(found) - failed, "warning"))
    ]
    not_compiled = "" if failed else "; nothing was compiled: provision verify does that"
    output.say(("\n" if found else "") + ", ".join(counts) + not_compiled)


def _publish(diagnosis: "Diagnosis") -> None:
    from provisioner.doctor import report
    from provisioner.doctor.report import anonymous, own_names

    environ, names = {**os.environ, **diagnosis.machine.environ}, own_names()

    def clear(text: str) -> str:
        return anonymous(text, environ, names)

    found = [
        replace(finding, summary=clear(finding.summary), evidence=clear(finding.evidence), fix=clear(finding.fix))
        for finding in diagnosis.findings
    ]
    text = report.markdown(report.table(diagnosis.machine, diagnosis.project), diagnosis.machine, found, clear)
    output.result.update(markdown=text, findings=list(map(asdict, found)))
    output.say(text.rstrip("\n"))
