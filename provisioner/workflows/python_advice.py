"""Describe what is broken in a Python of the user's, and say what a person can do where no repair is known."""

from pathlib import Path

from provisioner.findings import Finding
from provisioner.machine.extensions import InstalledExtension
from provisioner.machine.faults import Cause
from provisioner.process import quote
from provisioner.rules.removed_python import removed_name
from provisioner.scan.package import Package
from provisioner.workflows.examining import HEADERS
from provisioner.workflows.python_diagnosis import PythonDiagnosis


def findings_of(diagnosis: PythonDiagnosis) -> list[Finding]:
    found = []
    broken = diagnosis.examined.broken
    for name, why in ({"torch": broken["torch"]} if "torch" in broken else broken).items():
        extension, run = diagnosis.examined.extensions.get(name), diagnosis.probed.runs.get(name)
        cause = next((fault.real for fault in run[1].faults if not fault.lacks), None) if run else None
        fix = _next_step(diagnosis, name, extension, cause)
        misfit = diagnosis.examined.misfits.get(name)
        summary = f"{name} does not {'work' if misfit or name == HEADERS else 'import'}"
        found.append(Finding(cause=misfit.cause if misfit else "import-failed", summary=summary, evidence=why, fix=fix))
    return found


def _next_step(diagnosis: PythonDiagnosis, name: str, extension: InstalledExtension | None, cause: Cause | None) -> str:
    python, root = diagnosis.examined.python, diagnosis.probed.prober.root
    build = ["provision", "build", "--python", str(python.executable)]
    if cause and cause.missing and not cause.owner:
        return f"see the code's instructions for {cause.missing}: a package of that name may be a stranger's"
    if cause and cause.lacks_system_library:
        return f"install the system's package that has {cause.absent_library}"
    if name == "torch":
        return "provision create    # a new environment, whose torch and libraries agree"
    if extension and not diagnosis.sources_of(extension):
        return f"its sources are not known; end this with their folder or git URL: {quote(build)}"
    if not (cause and cause.frames):
        return ""
    removed = removed_name(cause.absent)
    earlier = "3.10" if "use default_factory" in cause.message else ""
    if earlier := (removed and removed.last_python) or earlier:
        return f"provision create --build --port --python {earlier}    # the code is older than this Python"
    files = [Path(frame.file) for frame in cause.frames if frame.importing]
    hidden = {module for each in diagnosis.examined.extensions.values() if not each.editable for module in each.modules}
    if folder := next((root / each for each in hidden if root / each / "__init__.py" in files), None):
        move = quote(["move" if diagnosis.examined.stack.windows else "mv", folder, f"{folder}.sources"])
        editable = quote([*build, "--editable", root])
        return f"{editable if Package.at(root).compiles else move}    # that folder hides the installed package"
    if stray := next((file for file in reversed(files) if diagnosis.examined.installed.is_stray(file)), None):
        move = quote(["move" if diagnosis.examined.stack.windows else "mv", stray, f"{stray}.old"])
        return f"{move}    # no package lists it, so an older release may have left it"
    return f"edit {diagnosis.probed.prober.place_of(cause)}"
