"""Check the prebuilt CUDA packages of an installed lock: examine their files, then load them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from packaging.requirements import Requirement

from provisioner import process
from provisioner.errors import CheckFailed
from provisioner.extensions.request import Binary, Built, Options
from provisioner.findings import Finding, errors
from provisioner.machine.environment import Environment
from provisioner.portable.plan import host_platform
from provisioner.project.generated import lock_digest
from provisioner.project.locked import Locked
from provisioner.project.requirements import FittedRequirement, prebuilt_packages, read_repository_record
from provisioner.sources.extension import Archive, Extension
from provisioner.state import read_note, write_note
from provisioner.workflows.context import Reporter


class PrebuiltUnfit(CheckFailed):
    """Locked binaries do not fit the installed stack."""

    compilable: Sequence[str] = ()
    """Those of the packages that can be compiled instead."""


def check_prebuilt(
    locked: Locked, prefix: Path, activate: Callable[[], Environment], options: Options, reporter: Reporter
) -> None:
    """Report each package, and raise if one does not fit. A pass holds until the lock changes."""
    everywhere = prebuilt_packages(read_repository_record(locked.project).requirements, locked.settings)
    packages = [each for each in everywhere if each.platform == host_platform()]
    if not packages:
        return
    path, state = prefix / "provision" / "prebuilt.json", [lock_digest(locked.lock), *(each.name for each in packages)]
    note = read_note(path) or {}
    if note.get("state") == state:
        for entry in note["built"]:
            binaries = [Binary(**{**binary, "path": Path(binary["path"])}) for binary in entry["binaries"]]
            _report(Built(**{**entry, "binaries": binaries, "log": Path(entry["log"])}), reporter, again=True)
        return
    results, warnings = _load_all(packages, locked, activate(), options)
    for built in results:
        _report(built, reporter, again=False)
    reporter.findings(warnings)
    if not warnings:
        write_note(path, {"state": state, "built": [_as_data(built) for built in results]})


def _load_all(
    packages: Sequence[FittedRequirement], locked: Locked, environment: Environment, options: Options
) -> tuple[list[Built], list[Finding]]:
    from provisioner.extensions.prebuilt_install import is_loader_error, load, why_unfit
    from provisioner.extensions.session import open_session
    from provisioner.machine.python import read_python
    from provisioner.rules.wanted import Wanted

    stack, known = locked.stack_for_named_gpus(host_platform()), locked.settings.known
    results, warnings, unfit = [], [], {}
    python = read_python(environment.python, environment.variables)
    with open_session(environment, python, options.logs / "prebuilt.log") as session:
        for fitted in packages:
            package = known.special(fitted.name)
            assert package
            wanted = Wanted.of(package, Requirement(fitted.name), stack, keep_variant=True)
            wanted = replace(wanted, name=package.name if fitted.kind == "conda" else fitted.name)
            if why := why_unfit(python, wanted):
                unfit[package.name] = why
                continue
            built, faults = load(session, wanted, options)
            if errors(faults) and is_loader_error(faults[0]):
                unfit[package.name] = faults[0].evidence
            origin = "conda-forge" if fitted.kind == "conda" else "the lock"
            results += [] if errors(faults) else [replace(built, status="prebuilt", origin=origin)]
            warnings += [replace(fault, severity="warning") for fault in errors(faults)[:1]]
    if not unfit:
        return results, warnings
    compilable = [package.name for package in known if package.name in unfit and package.has_sources]
    failure = PrebuiltUnfit.of(
        [
            Finding(
                cause="prebuilt-unfit",
                summary=f"the prebuilt {name} does not work in this environment",
                evidence=why,
                fix=process.quote(["provision", "add", "--force", name]) if name in compilable else "",
            )
            for name, why in unfit.items()
        ]
    )
    failure.compilable = compilable
    raise failure


def _report(built: Built, reporter: Reporter, *, again: bool) -> None:
    extension = Extension(name=built.name, source=Archive(f"{built.name}=={built.version}"))
    reporter.built(extension, replace(built, origin="") if again else built, built.log)


def _as_data(built: Built) -> dict[str, object]:
    binaries = [{**asdict(binary), "path": str(binary.path)} for binary in built.binaries]
    return {**asdict(built), "binaries": binaries, "log": str(built.log)}
