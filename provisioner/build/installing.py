"""Installing a wheel, and checking that it then imports."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from provisioner.build import editable, git, pip, wheels
from provisioner.build.binaries import driver_stubs
from provisioner.build.record import WheelRecord
from provisioner.build.request import Binary, Options, folder_of
from provisioner.build.session import Session
from provisioner.build.targets import Source
from provisioner.errors import CheckFailed
from provisioner.extensions import Folder, Git
from provisioner.findings import Finding
from provisioner.rules.modules import package_of


def install(
    session: Session, record: WheelRecord, wheel: Path, source: Source, options: Options, *, edit: bool
) -> list[Binary]:
    """Gives the binaries where they now are."""
    unpacked = session.scratch / "install" / "wheel"
    wheels.unpack(wheel, unpacked)
    places: dict[str, Path] = {}
    locations: dict[str, Path] = {}
    if edit and record.layout and isinstance(source, Folder):
        folder = folder_of(source, options)
        places = editable.place_files(unpacked, folder, session.site, record.layout)
        locations = {name: Path(os.path.normpath(folder / place)) for name, place in record.layout.packages.items()}
    binaries = [
        replace(binary, path=places.get(binary.path.as_posix(), session.site / binary.path))
        for binary in record.binaries
    ]
    for binary in binaries:
        # A script in the top folder imports the package from there, which has none of the compiled modules.
        package = options.root / binary.module.partition(".")[0]
        if "." in binary.module and (package / "__init__.py").is_file() and package not in binary.path.parents:
            locations[binary.module] = binary.path
    if locations:
        editable.add_finder(unpacked, record.name, locations)
    if origin := _origin(source, options, edit):
        (wheels.info_folder(unpacked) / "direct_url.json").write_text(json.dumps(origin), encoding="utf-8")
    final = unpacked.with_name("final") / record.wheel
    wheels.pack(unpacked, final, compress=False)
    pip.install_wheel(session, final, options.index)
    return binaries


def _origin(source: Source, options: Options, edit: bool) -> dict[str, object]:
    """What `pip freeze` shows (PEP 610)."""
    if isinstance(source, Folder):
        return {"url": folder_of(source, options).as_uri(), "dir_info": {"editable": edit}}
    if not isinstance(source, Git):
        return {}
    url = git.without_password(source.url)
    below = {"subdirectory": source.subdirectory} if source.subdirectory else {}
    return {"url": url, "vcs_info": {"vcs": "git", "commit_id": source.revision}, **below}


def check_imports(session: Session, record: WheelRecord, binaries: Sequence[Binary], options: Options) -> list[Finding]:
    """Import the compiled modules, and the package that has the distribution's name, from the top folder.

    A package's own complaint, such as that there is no GPU, is only a warning.
    """
    expected = {binary.module: binary.path for binary in binaries if binary.loading.startswith("loaded")}
    own = [name for name in record.packages if name.lower() == re.sub(r"\W", "_", record.name.lower())]
    modules = list(dict.fromkeys([*expected, *own]))
    if not modules or any(binary.loading == "needs-driver" for binary in binaries):
        return []
    stubs = driver_stubs(session) * any(binary.loading == "loaded-with-stub" for binary in binaries)
    answers, result = session.ask("imports", {}, modules=modules, folder=options.root, stubs=stubs)
    crashed = {"error": result.output.strip()[-500:] or f"Python ended with code {result.code}"}
    for module, answer in zip(modules, [*answers, crashed], strict=False):
        if "error" in answer:
            finding = _not_importable(session, module, answer["error"], answer.get("lacking") or "")
            return [finding if answer.get("of_import") else replace(finding, severity="warning")]
        origin = answer["origin"]
        if module in expected and not (origin and editable.is_same_file(expected[module], Path(origin))):
            raise CheckFailed(
                f"{module} is installed, but in {options.root} Python finds {origin or 'nothing by that name'}",
                cause="import-failed",
                evidence=f"it should find {expected[module]}",
                fix="remove or rename what has the same name",
            )
    return []


def _not_importable(session: Session, module: str, error: str, lacking: str) -> Finding:
    name = lacking.partition(".")[0]
    package = package_of(name) if session.environment.prefix else ""
    install = f"provision add {package}" if package else f"install the package that has {name}"
    return Finding(
        cause="import-failed",
        summary=f"{module} is installed, but importing it fails",
        evidence=error[:500],
        fix=install if name and name != module.partition(".")[0] else "",
    )
