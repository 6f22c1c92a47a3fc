"""Shell commands and findings that several checks share."""

from provisioner import process
from provisioner.findings import Finding
from provisioner.machine.programs import Program
from provisioner.machine.survey import Machine

REPAIR_PROJECT = "provision install --repair"


def set_variable(machine: Machine, name: str, value: str) -> str:
    if _is_powershell(machine):
        return f"$env:{name} = {_quote_for_powershell(value)}"
    return f'set "{name}={value}"' if machine.windows else f"export {name}={process.quote([value])}"


def prepend_to_variable(machine: Machine, name: str, folder: str) -> str:
    if _is_powershell(machine):
        return f"$env:{name} = {_quote_for_powershell(folder + ';')} + $env:{name}"
    if machine.windows:
        return f'set "{name}={folder};%{name}%"'
    # An empty entry would stand for the current folder.
    return set_variable(machine, name, folder) + (f':"${name}"' if machine.environ.get(name) else "")


def pip_install(machine: Machine, *arguments: str) -> str:
    return process.quote([machine.python.executable, "-m", "pip", "install", *arguments])


def broken_program(program: Program, cause: str, fix: str) -> Finding:
    """Return the finding for a program that is there and does not answer."""
    return Finding(
        cause="probe-timeout" if program.timed_out else cause,
        summary=f"{program.path} {'hangs' if program.timed_out else 'does not run'}",
        evidence=f"it {program.problem}",
        fix=fix,
    )


def _is_powershell(machine: Machine) -> bool:
    """Return whether the shell is PowerShell. cmd.exe gives its children a PROMPT, and PowerShell does not."""
    return machine.windows and "PSMODULEPATH" in machine.environ and "PROMPT" not in machine.environ


def _quote_for_powershell(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
