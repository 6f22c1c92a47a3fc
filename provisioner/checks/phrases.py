"""Phrases that doctor's findings share."""

from provisioner import process
from provisioner.findings import Finding
from provisioner.machine.programs import Program
from provisioner.machine.survey import Machine

REPAIR_PROJECT = "provision install --repair"


def assignment(machine: Machine, name: str, value: str) -> str:
    if _powershell(machine):
        return f"$env:{name} = {_literal(value)}"
    return f'set "{name}={value}"' if machine.windows else f"export {name}={process.quote([value])}"


def add_to(machine: Machine, name: str, folder: str) -> str:
    if _powershell(machine):
        return f"$env:{name} = {_literal(folder + ';')} + $env:{name}"
    if machine.windows:
        return f'set "{name}={folder};%{name}%"'
    # An empty entry would stand for the current folder.
    return assignment(machine, name, folder) + (f':"${name}"' if machine.environ.get(name) else "")


def pip_install(machine: Machine, *arguments: str) -> str:
    return process.quote([machine.python.executable, "-m", "pip", "install", *arguments])


def broken(program: Program, cause: str, fix: str) -> Finding:
    """A program that is there and does not answer."""
    return Finding(
        cause="probe-timeout" if program.timed_out else cause,
        summary=f"{program.path} {'hangs' if program.timed_out else 'does not run'}",
        evidence=f"it {program.problem}",
        fix=fix,
    )


def _powershell(machine: Machine) -> bool:
    """cmd.exe gives its children a PROMPT, and PowerShell does not."""
    return machine.windows and "PSMODULEPATH" in machine.environ and "PROMPT" not in machine.environ


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
