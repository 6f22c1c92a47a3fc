"""Install a prebuilt wheel and load it, or tell whether the installed package already fits."""

import json
import os
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.checks.extensions import host_of, is_namesake
from provisioner.errors import CheckFailed
from provisioner.extensions import pip
from provisioner.extensions.cache import freshness
from provisioner.extensions.installing import import_faults
from provisioner.extensions.prebuilt import Prebuilt
from provisioner.extensions.request import Binary, Built, Loading, Options, Warn
from provisioner.extensions.requirements import with_extras
from provisioner.extensions.session import Session
from provisioner.extensions.undo import Backup
from provisioner.findings import Finding, errors
from provisioner.machine.binaries import read_installed
from provisioner.machine.extensions import describe_extension
from provisioner.machine.installation import Installation
from provisioner.machine.python import Python
from provisioner.resolve.consent import address_of
from provisioner.rules.binary_fit import BinaryFacts, binaries_misfit, label_misfit
from provisioner.rules.known_packages import KnownPackage
from provisioner.rules.requirement_syntax import parse_release
from provisioner.rules.wanted import Wanted
from provisioner.state import exclusive_build

LOADER_ERROR = re.compile(
    r"undefined symbol|version `(?:GLIBC|CXXABI)|cannot open shared object|DLL load failed|WinError 12[67]"
    r"|invalid ELF|Python was killed|Python exited with code 0x|compiled with different CUDA"
)
_DRIVER = re.compile(r"libcuda\.so|nvcuda\.dll")


class DoesNotLoad(Exception):
    """The wheel's binaries do not fit this Python. The version that was installed is back in place."""


def install_prebuilt(
    session: Session, wanted: Wanted, found: Prebuilt, wheel: Path, options: Options, warn: Warn
) -> Built:
    """Install a wheel in place of any build of the same modules. A failure puts back what was there."""
    name, index = wanted.name, options.index
    with exclusive_build(str(session.site)):
        installed = session.installed()
        requires = with_extras([*found.requires, *wanted.package.requires], wanted.extras)
        lacking, warnings = pip.plan_requirements(session, requires if options.dependencies else (), name, options)
        coming = [name, *(canonicalize_name(re.split(r"[= @]", pin)[0]) for pin in lacking)]
        rivals = {rival for each in coming for rival in options.known.rivals(each, list(installed.versions))}
        if held := sorted(rivals & installed.locked if options.is_project else ()):
            raise CheckFailed(
                f"{name} would overwrite the files of {held[0]}, which the lock holds", fix=f"provision add {name}"
            )
        backups = [Backup(session.site, session.scratch, each) for each in (*coming, *sorted(rivals))]
        try:
            pip.replace_rivals(session, sorted(rivals), name)
            pip.install_lacking(session, lacking, name, index)
            pip.install_wheel(session, wheel, index)
            if not found.on_index:
                _note_origin(session, name, found)
            built, faults = load(session, wanted, options)
            if errors(faults) and is_loader_error(faults[0]):
                raise DoesNotLoad(faults[0].evidence.strip().splitlines()[-1][:300])
            if errors(faults) and options.dependencies and not options.imports_later:
                raise CheckFailed.of([replace(faults[0], summary=f"{name} does not import, so it was not installed")])
        except BaseException:
            for backup in backups:
                backup.restore()
            raise
        if session.environment.prefix:
            freshness.note_prebuilt(session.environment.prefix, name)
    warn([*warnings, *(replace(fault, severity="warning") for fault in faults)])
    return replace(built, status="prebuilt", origin=found.origin)


def _note_origin(session: Session, name: str, found: Prebuilt) -> None:
    """Record a wheel's URL as pip would (PEP 610), so that it is not taken for the index's package of that name."""
    info = next(each for each in session.site.glob("*.dist-info") if canonicalize_name(each.name.split("-")[0]) == name)
    stated = {"url": address_of(found.file.url), "archive_info": {"hashes": {"sha256": found.sha256}}}
    (info / "direct_url.json").write_text(json.dumps(stated), encoding="utf-8")
    with (info / "RECORD").open("a", encoding="utf-8") as record:
        record.write(f"{info.name}/direct_url.json,,\n")


def fitting_version(python: Python, wanted: Wanted) -> str:
    """Return the installed version of a known package, whoever installed it, if it is as asked and its files fit."""
    package = _installed(python, wanted.name) if wanted.package.is_special else None
    release = parse_release(package.version) if package else None
    return str(release) if release and wanted.allows(release) and not why_unfit(python, wanted) else ""


def installed_build(session: Session, wanted: Wanted, options: Options) -> Built | None:
    """Return a known package that is installed, if it fits and loads."""
    if not fitting_version(session.python, wanted):
        return None
    if options.known.rivals(wanted.name, list(session.installed().versions)):
        return None
    built, faults = load(session, wanted, options)
    return None if errors(faults) else built


def why_unfit(python: Python, wanted: Wanted) -> str:
    """Return why an installed package does not fit the stack, judging by its files, or ""."""
    package, host = _installed(python, wanted.name), host_of(python, wanted.stack)
    if not package:
        return "it is not installed"
    if wanted.package.on_index in ("unrelated", "placeholder"):
        described = describe_extension(wanted.name, Installation.of(python), python)
        if described and is_namesake(described, wanted.package):
            return f"it is not the real {wanted.name}"
    misfit = label_misfit(package.version.partition("+")[2], host)
    misfit = misfit or binaries_misfit(list(read_installed(package).values()), host, wanted.package)
    return misfit.reason if misfit else ""


def load(session: Session, wanted: Wanted, options: Options) -> tuple[Built, list[Finding]]:
    """Import an installed package and the module that has its kernels. Return what is wrong, the worst first."""
    package = _installed(session.python, wanted.name)
    assert package
    proof = {path: facts for path, facts in read_installed(package).items() if _is_proof(facts, wanted.package)}
    binaries = [
        Binary(path=path, module=facts.module, loading="loaded", architectures=tuple(facts.architectures))
        for path, facts in proof.items()
    ]
    own = [name for name in (*wanted.package.modules[:1], wanted.name.replace("-", "_")) if _has_module(package, name)]
    compiled = [
        each.module for each in binaries if re.fullmatch(r"[\w.-]+", each.module) and ".libs." not in each.module
    ]
    modules = [wanted.package.loads] if wanted.package.loads else [*own[:1], *compiled]
    faults = sorted(import_faults(session, modules, binaries, options, locate=False).values(), key=_severity)
    loading: Loading = "loaded"
    if faults and all(_DRIVER.search(fault.evidence) or fault.severity == "warning" for fault in faults):
        loading, faults = "needs-driver", [fault for fault in faults if fault.severity == "warning"][:1]
    built = Built(
        name=package.name,
        version=package.version,
        status="current",
        editable=False,
        jobs=0,
        binaries=[replace(binary, loading=loading) for binary in binaries],
        log=session.log.path,
    )
    return built, faults


def is_loader_error(finding: Finding) -> bool:
    """Tell whether an import failed in the binary itself, and not for want of another Python package."""
    return bool(LOADER_ERROR.search(finding.evidence))


def _severity(finding: Finding) -> bool:
    return finding.severity != "error"


def _is_proof(binary: BinaryFacts, package: KnownPackage) -> bool:
    if package.kernels:
        return fnmatchcase(binary.module, package.kernels)
    # Nothing is known of how the package loads its other libraries.
    return not package.source and bool(binary.architectures)


def _has_module(package: metadata.Distribution, name: str) -> bool:
    return any(os.path.isfile(str(package.locate_file(path))) for path in (f"{name}/__init__.py", f"{name}.py"))


def _installed(python: Python, name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name, path=list(python.path))), None)
