"""Install a wheel and import it. A version that does not import never replaces one that does."""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from provisioner.errors import CheckFailed
from provisioner.extensions import editable, fetch, pip, wheels
from provisioner.extensions.binaries import driver_stubs
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.request import Binary, Options, folder_of
from provisioner.extensions.session import Session
from provisioner.extensions.targets import Source
from provisioner.extensions.undo import Backup
from provisioner.findings import Finding
from provisioner.machine.binaries import is_python_module
from provisioner.machine.gpus import probe_driver
from provisioner.machine.probe import ImportResult, probe_imports
from provisioner.repairs import with_repair
from provisioner.rules.known_packages import KnownPackages
from provisioner.sources.extension import Folder, Git
from provisioner.state import file_digest

log = logging.getLogger(__name__)

_WANTS_GPU = re.compile(r"(?i)cuda|gpu|nvidia|driver|compute capability")


def install(
    session: Session,
    record: WheelRecord,
    wheel: Path,
    source: Source,
    options: Options,
    *,
    edit: bool,
    ours: Collection[str],
) -> tuple[list[Binary], list[Finding]]:
    """Install a wheel. Return the binaries where they now are, and what is wrong with importing the package.

    `ours` are the digests of the files that the last build put in place.
    """
    unpacked = session.scratch / "install" / "wheel"
    wheels.unpack(wheel, unpacked)
    folder = folder_of(source, options) if edit and isinstance(source, Folder) else None
    targets = (
        editable.targets(unpacked, folder, record.layout, shared=options.shares_sources)
        if folder and record.layout
        else {}
    )
    for member, file in targets.items():
        if file.is_file() and not editable.is_same_file(unpacked / member, file):
            _keep_unless_ours(file, ours, options.logs / "replaced")
    replaced = targets.values()
    packages = [name for name in record.packages if (unpacked / name / "__init__.py").is_file()]
    old = Backup(session.site, session.scratch, record.name, replaced)
    try:
        binaries = _install_unpacked(session, record, unpacked, source, options, folder)
        required = _required_modules(record, binaries)
        # A package under another name may be one that never imports by itself, so only a change for the worse counts.
        others = [name for name in packages if old.has_package and name not in (*required, "test", "tests")]
        faults = import_faults(session, [*required, *others], binaries, options)
    except BaseException:
        old.restore()
        raise
    if faults and old.has_package:
        new = Backup(session.site, session.scratch, record.name, replaced)
        old.restore()
        still = import_faults(session, list(faults), binaries, options, locate=False)
        if worse := [fault for module, fault in faults.items() if module not in still]:
            summary = f"the new {record.name} does not import, so the installed version stays"
            raise CheckFailed.of([replace(worse[0], severity="error", summary=summary)])
        new.restore()
    return binaries, [fault for module, fault in faults.items() if module in required][:1]


def _keep_unless_ours(file: Path, ours: Collection[str], folder: Path) -> None:
    """Copy a file that is about to be replaced, such as the result of the user's own `build_ext --inplace`."""
    if (content := file_digest(file)[:32]) not in ours:
        folder.mkdir(parents=True, exist_ok=True)
        copy = shutil.copy2(file, folder / f"{content[:8]}-{file.name}")
        log.warning("the build replaces %s; the old file is kept as %s", file, copy)


def _install_unpacked(
    session: Session, record: WheelRecord, unpacked: Path, source: Source, options: Options, folder: Path | None
) -> list[Binary]:
    """Install an unpacked wheel: as editable if `folder`, the sources, is given."""
    places: dict[str, Path] = {}
    locations: dict[str, Path] = {}
    if folder and record.layout:
        places = editable.place_files(unpacked, folder, session.site, record.layout, shared=options.shares_sources)
        locations = {name: Path(os.path.normpath(folder / place)) for name, place in record.layout.packages.items()}
    binaries = [
        replace(binary, path=places.get(binary.path.as_posix(), session.site / binary.path))
        for binary in record.binaries
    ]
    for binary in binaries:
        # A script in the top folder imports the package from there, which has none of the compiled modules.
        package = options.root / binary.module.partition(".")[0]
        if (
            wheels.is_module(binary.path.name)
            and "." in binary.module
            and (package / "__init__.py").is_file()
            and package not in binary.path.parents
        ):
            locations[binary.module] = binary.path
    first = {}
    if options.shares_sources and isinstance(source, Folder):
        # The sources may still hold a binary from before there were several stacks.
        first = {each.module: each.path for each in binaries if wheels.is_module(each.path.name)}
        if not folder and record.binaries and editable.loads_by_path(session.scratch / "wheels" / record.wheel):
            first |= {
                name: session.site / name for name in record.packages if (unpacked / name / "__init__.py").is_file()
            }
    if locations or first:
        editable.add_finder(unpacked, record.name, locations | first, first)
    if origin := _origin(source, options, bool(folder)):
        (wheels.info_folder(unpacked) / "direct_url.json").write_text(json.dumps(origin), encoding="utf-8")
    final = unpacked.with_name("final") / record.wheel
    wheels.pack(unpacked, final, compress=False)
    pip.install_wheel(session, final, options.index)
    return binaries


def _origin(source: Source, options: Options, edit: bool) -> dict[str, object]:
    """Return the content of direct_url.json (PEP 610), which `pip freeze` shows."""
    if isinstance(source, Folder):
        return {"url": folder_of(source, options).as_uri(), "dir_info": {"editable": edit}}
    if not isinstance(source, Git):
        return {}
    url = fetch.without_password(source.url)
    below = {"subdirectory": source.subdirectory} if source.subdirectory else {}
    return {"url": url, "vcs_info": {"vcs": "git", "commit_id": source.revision}, **below}


def _required_modules(record: WheelRecord, binaries: Sequence[Binary]) -> list[str]:
    """Return the compiled modules, and the package that has the distribution's name.

    A library of torch.ops is left to its package, which may choose between two that register the same operators.
    """
    loaded = [binary for binary in binaries if binary.loading.startswith("loaded") and is_python_module(binary.path)]
    own = [name for name in record.packages if name.lower() == re.sub(r"\W", "_", record.name.lower())]
    return list(dict.fromkeys([*(binary.module for binary in loaded), *own]))


def import_faults(
    session: Session, modules: Sequence[str], binaries: Sequence[Binary], options: Options, *, locate: bool = True
) -> dict[str, Finding]:
    """Import modules from the top folder. With `locate`, a compiled one has to be the very file that was installed."""
    if not modules or any(binary.loading == "needs-driver" for binary in binaries):
        return {}
    expected = {binary.module: binary.path for binary in binaries if locate and wheels.is_module(binary.path.name)}
    stubs = driver_stubs(session) if any(binary.loading == "loaded-with-stub" for binary in binaries) else []
    variables = session.python_variables()
    results = probe_imports(
        session.environment.python,
        modules,
        variables,
        timeout=600,
        folder=options.root,
        first=["torch"],
        libraries=stubs,
    )
    faults = {}
    for module, result in results.items():
        if result.error:
            session.log.write(f"\nimport {module}\n{result.traceback}\n")
            fault = _not_importable(session, module, result, options.known)
            # A crash is reported with the module's name, which often holds "cuda".
            said = result.error.replace(f"importing {module}", "")
            wants_gpu = not result.is_import_error and _WANTS_GPU.search(said) and not probe_driver().gpus
            faults[module] = replace(fault, severity="warning") if wants_gpu else fault
        elif module in expected and not (
            result.origin and editable.is_same_file(expected[module], Path(result.origin))
        ):
            raise CheckFailed(
                f"in {options.root}, Python finds {result.origin or 'nothing'} under the name {module}",
                cause="import-failed",
                evidence=f"it should find {expected[module]}, so the package was not installed",
                fix="remove or rename what has the same name",
            )
    return faults


def _not_importable(session: Session, module: str, result: ImportResult, known: KnownPackages) -> Finding:
    finding = Finding(
        cause="import-failed", summary=f"{module} is installed, but importing it fails", evidence=result.error[:500]
    )
    name = result.missing.partition(".")[0]
    if name in ("", module.partition(".")[0]):
        return finding
    if session.environment.prefix and (package := known.providing(result.missing)):
        return with_repair(finding, known.to_add([package]))
    return finding.with_fix(f"install the package that has {name}")
