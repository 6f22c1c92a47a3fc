"""Bring a conda environment to exactly the lock, with the user's conda, mamba or micromamba, and pip."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from provisioner import process
from provisioner.errors import BadInput, MachineLacks, NetworkOrDisk
from provisioner.folders import on_path
from provisioner.install.downloads import (
    as_downloads,
    check_disk,
    is_cached,
    mirrored,
    missing_wheels,
    nearest_existing,
    show_hosts,
    site_folders,
    with_sizes,
)
from provisioner.install.installed import (
    conda_activation,
    conda_marker,
    conda_unfinished,
    conda_variables,
    is_plain_path,
    python_in,
)
from provisioner.install.repair import cached_copy_is_whole, damaged_packages, damaged_wheels, remove_cut_bytecode
from provisioner.pixi.failures import failure
from provisioner.pixi.sources import manifest_logins
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.portable.torch_pin import PIN_TORCH
from provisioner.project.generated import activation_files, read_plans
from provisioner.project.locked import Locked, in_install_order
from provisioner.project.project import FOLDER, Project
from provisioner.project.pypi import LockedRequirement, public_url, requirements
from provisioner.rendering import render, template_path
from provisioner.rules.packages import Package
from provisioner.sources.logins import netrc_variables
from provisioner.sources.mirrors import pixi_config
from provisioner.state import read_note, write_note

# Channel notices are fetched from the user's default channels, which the project may not have named.
_QUIET = {"CONDA_NUMBER_CHANNEL_NOTICES": "0", "CONDA_NOTIFY_OUTDATED_CONDA": "false", "NO_COLOR": "1"}
# conda runs activation scripts by name and deactivation scripts in reverse. `~~` follows cuda-nvcc's `~`, and `00`
# precedes every package's. Activation skips whatever ends in ~~provision.sh when it runs the packages' scripts itself.
_LINUX_HOOKS = {
    "activate.d/00~~provision.sh": "note",
    "activate.d/~~provision.sh": "activate",
    "deactivate.d/~~provision.sh": "undo note",
    "deactivate.d/00~~provision.sh": "restore",
    "activate.d/~~provision.fish": "activate",
    "deactivate.d/~~provision.fish": "undo restore",
}
_WINDOWS_HOOKS = {
    "activate.d/~~provision.bat": "activate",
    "deactivate.d/~~provision.bat": "undo",
    "activate.d/~~provision.ps1": "activate",
    "deactivate.d/~~provision.ps1": "undo",
}
_COMPILERS = {"gcc": "cc", "cc": "cc", "g++": "c++", "c++": "c++"}
log = logging.getLogger(__name__)

_ANOTHER = "choose another name or path for --conda"


@dataclass(frozen=True, kw_only=True)
class Conda:
    program: Path
    base: Path
    environment_folders: tuple[Path, ...]
    caches: tuple[Path, ...]

    @property
    def name(self) -> str:
        return self.program.stem.lower()

    def prefix_of(self, text: str) -> Path:
        """Resolve a name or a path as `conda activate` does: a path has a slash."""
        if re.search(r"[/\\]|^~|^\.\.?$", text):
            return Path(os.path.expanduser(text)).resolve()
        if text in ("base", "root"):
            return self.base.resolve()
        if not re.fullmatch(r"\w[\w.+-]{0,99}", text):
            raise BadInput(
                f"{text!r} is not a name for a conda environment",
                evidence="a name has letters, digits and . _ + -, and a path has a slash, as in ./env",
            )
        places = [folder / text for folder in self.environment_folders]
        existing = [place for place in places if place.exists()]
        return (existing or list(filter(writable, places)) or places)[0].resolve()

    def run(self, verb: str, prefix: Path, arguments: Sequence[str | Path]) -> None:
        command = [self.program, verb, "--yes", "--prefix", prefix, *arguments]
        result = process.run(command, env=os.environ | _QUIET)
        if not result.ok:
            raise failure(verb, result.output, "conda")


def find_conda() -> Conda:
    """Find the conda that the shell was set up with, else the first on PATH."""
    names = (os.environ.get("CONDA_EXE"), os.environ.get("MAMBA_EXE"), "conda", "mamba", "micromamba")
    program = next(
        filter(None, (shutil.which(name) if os.path.dirname(name) else on_path(name) for name in names if name)), None
    )
    if not program:
        raise MachineLacks(
            "there is no conda, mamba or micromamba on this machine",
            cause="conda-missing",
            evidence="CONDA_EXE, MAMBA_EXE and PATH were searched",
            fix="install one, or do without: provision install",
        )
    output = process.run([program, "info", "--json"], env=os.environ | _QUIET, timeout=120).output
    try:
        # Warnings arrive in the same stream.
        info = json.JSONDecoder().raw_decode(output, output.index("{\n"))[0]
        return Conda(
            program=Path(program),
            base=Path(info.get("root_prefix") or info["base environment"].removesuffix("(writable)").strip()),
            environment_folders=tuple(map(Path, info.get("envs_dirs") or info["envs directories"])),
            caches=tuple(map(Path, info.get("pkgs_dirs") or info["package cache"])),
        )
    except (ValueError, KeyError):
        raise MachineLacks(
            f"{program} does not say where it keeps environments",
            cause="conda-failed",
            evidence=output.split("environment variables:")[0].strip()[-400:],
            fix=f"see that this works, or upgrade it: {process.quote([program, 'info'])}",
        ) from None


def writable(path: Path) -> bool:
    return os.access(nearest_existing(path), os.W_OK)


def add_activation(project: Project, prefix: Path) -> None:
    """Add activation hooks to a conda environment. `is_plain_path` has accepted `prefix`, so it holds no quote."""
    folder = conda_activation(prefix)
    shutil.rmtree(folder, ignore_errors=True)
    # This release's code, since hook.py is this release's, and the project's copy may be older.
    for name, text in activation_files(read_plans(project)).items():
        write_script(folder / name.removeprefix(f"{FOLDER}/"), text)
    if (choice := Path(project.toolkit_choice)).exists():
        shutil.copyfile(choice, folder / choice.name)
    if not WINDOWS:
        shutil.copyfile(template_path("conda/hook.py"), folder / "hook.py")
        _name_compilers(prefix / "bin")
    for name, steps in (_WINDOWS_HOOKS if WINDOWS else _LINUX_HOOKS).items():
        path = prefix / "etc" / "conda" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render(f"conda/hook{path.suffix}.j2", prefix=prefix, steps=steps), encoding="utf-8")


def _name_compilers(folder: Path) -> None:
    """Link plain gcc and g++ into the one folder that conda takes off PATH again."""
    for name, kind in _COMPILERS.items():
        for compiler in folder.glob(f"*-conda-linux-gnu-{kind}"):
            if not os.path.lexists(folder / name):
                (folder / name).symlink_to(compiler.name)


def write_script(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\r\n" if path.suffix == ".bat" else "\n")


def install_with_conda(locked: Locked, conda: Conda, prefix: Path, *, repair: bool, offline: bool) -> None:
    packages = locked.lock.packages[host_platform()]
    _check_place(locked, conda, prefix)
    unfinished = conda_unfinished(prefix)
    surplus = _surplus(prefix, packages)
    suspect = repair or unfinished.exists()
    if suspect:
        remove_cut_bytecode(prefix)
        damaged = _damaged(conda, prefix, read_contents=repair)
        surplus |= damaged
        # Wherever pip has a record mamba runs it, and stops if that fails.
        for record in (prefix / "conda-meta").glob("pip-[0-9]*.json") if damaged & {"python", "pip"} else ():
            record.unlink()
    if "python" in surplus:
        # Packages of pure Python are linked into the folders of one version.
        surplus |= {name for name, record in _records(prefix).items() if record["noarch"] or name == "pip"}
    surplus &= set(_records(prefix))
    present = set(_records(prefix)) - surplus
    missing = [package for package in in_install_order(packages) if package.name not in present]
    wanted = [package for package in missing if not any(_in_cache(package, cache) for cache in conda.caches)]
    if offline and wanted:
        raise NetworkOrDisk(
            f"{len(wanted)} packages are not in {conda.name}'s cache",
            evidence=", ".join(package.name for package in wanted[:10]),
            fix="run once without --offline",
        )
    if "python" in present:
        wheels = wheels_to_install(locked, prefix, suspect=suspect, read_contents=repair)
    else:
        wheels = requirements(locked, host_platform())
    if offline:
        refuse_offline(wheels)
    downloads = as_downloads(wanted, wheels)
    show_hosts(locked.project, downloads)
    cache = next(filter(writable, conda.caches), conda.caches[0])
    check_disk(prefix, cache, missing, with_sizes(downloads, locked.project))

    # The marker comes first, so that whatever a killed run leaves is still known to be ours.
    conda_marker(prefix).parent.mkdir(parents=True, exist_ok=True)
    marker = {"project": str(locked.project.root), "stack": locked.project.stack_name}
    conda_marker(prefix).write_text(json.dumps(marker), encoding="utf-8")
    if surplus or missing or wheels:
        unfinished.touch()
        (prefix / "conda-meta").mkdir(exist_ok=True)
        (prefix / "conda-meta" / "history").touch()
    if "python" in present:
        remove_dropped_wheels(locked, prefix)
    if surplus:
        log.info("removing what differs from the lock: %s", ", ".join(sorted(surplus)))
        conda.run("remove", prefix, ["--force", "--offline", *sorted(surplus)])
    if missing:
        cached = len(missing) - len(wanted)
        log.info("installing %d packages with %s, %d of them from its cache", len(missing), conda.name, cached)
        _install(locked, conda, prefix, missing, offline=offline)
    add_activation(locked.project, prefix)
    install_wheels(locked, prefix, wheels, offline=offline)
    unfinished.unlink(missing_ok=True)


def _install(locked: Locked, conda: Conda, prefix: Path, packages: Sequence[Package], *, offline: bool) -> None:
    mirrors = pixi_config(locked.project.root).mirrors
    urls = [public_url(mirrored(package.url, mirrors)) for package in packages]
    # Every conda checks an MD5 in such a file, and only recent ones a SHA-256.
    lines = [f"{url}#{package.md5 or package.sha256}".rstrip("#") for url, package in zip(urls, packages, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "explicit.txt")
        listing.write_text("\n".join(["@EXPLICIT", *lines, ""]), encoding="utf-8")
        channel = ["--override-channels", "--channel", urls[0].rsplit("/", 2)[0]]
        conda.run("install", prefix, ["--file", listing, *channel, *(["--offline"] if offline else [])])


def _check_place(locked: Locked, conda: Conda, prefix: Path) -> None:
    marker = conda_marker(prefix)
    if prefix == conda.base.resolve():
        raise BadInput(f"{prefix} is {conda.name}'s base environment", fix=_ANOTHER)
    # An empty `provision` folder is what a run leaves that was killed before it wrote the marker.
    if prefix.exists() and not marker.exists() and (prefix.is_file() or set(prefix.rglob("*")) - {marker.parent}):
        raise BadInput(f"{prefix} is there already, and provision did not make it", fix=_ANOTHER)
    if not is_plain_path(prefix) and not WINDOWS:
        raise BadInput(
            f"nothing would build in {prefix}",
            cause="space-in-path",
            evidence="conda's gcc cannot link from a path with a space or a special character",
            fix=_ANOTHER,
        )
    owner = Path((read_note(marker) or {}).get("project") or locked.project.root)
    if owner != locked.project.root and owner.is_dir() and _surplus(prefix, locked.lock.packages[host_platform()]):
        raise BadInput(f"{prefix} holds the stack of another project, {owner}", fix=_ANOTHER)


def _records(prefix: Path) -> dict[str, dict[str, Any]]:
    """Read conda's record of each installed package, and delete those that a killed run cut short."""
    records = {}
    for path in (prefix / "conda-meta").glob("*.json"):
        if record := read_note(path):
            records[record["name"]] = {key: record.get(key) for key in ("version", "build", "md5", "noarch")}
        else:
            path.unlink()
    return records


def _surplus(prefix: Path, packages: Mapping[str, Package]) -> set[str]:
    def is_locked(name: str, record: Mapping[str, Any]) -> bool:
        package = packages.get(name)
        if not package or (package.version, package.build) != (record["version"], record["build"]):
            return False
        return not (package.md5 and record["md5"]) or bool(package.md5 == record["md5"])

    return {name for name, record in _records(prefix).items() if not is_locked(name, record)}


def _damaged(conda: Conda, prefix: Path, *, read_contents: bool) -> set[str]:
    log.info("checking the environment's files")
    try:
        damaged = damaged_packages(prefix, read_contents=read_contents)
    except ValueError:
        log.info("the environment's records are damaged, so every package is installed again")
        return set(_records(prefix))
    names = set()
    for record_file, path in damaged.items():
        record = read_note(record_file)
        names.add(record["name"])
        log.info("repairing %s: %s is missing or altered", record["name"], path)
        # Files are hard links, so an edit in place has changed the cache's copy too.
        source = Path(record.get("link", {}).get("source", ""))
        cached = any(source.parent.is_relative_to(cache) for cache in conda.caches)
        if cached and not cached_copy_is_whole(source, read_contents=read_contents):
            shutil.rmtree(source, ignore_errors=True)
    return names


def _in_cache(package: Package, cache: Path) -> bool:
    """Look for a package in a cache. mamba files it under its channel's host and path, and conda at the top."""
    archive = "/".join(package.url.split("/")[-2:])
    nested = (cache.glob(f"{scheme}/{'*/' * depth}{archive}") for scheme in ("http", "https") for depth in range(1, 6))
    return is_cached(package, cache) or (cache / Path(archive).name).exists() or any(map(any, nested))


def wheels_to_install(locked: Locked, prefix: Path, *, suspect: bool, read_contents: bool) -> list[LockedRequirement]:
    """List the PyPI packages that are missing or differ from the lock, and if `suspect` the damaged ones."""
    wanted = requirements(locked, host_platform())
    names = {wheel.name for wheel in missing_wheels(locked, prefix)}
    if suspect:
        damaged = damaged_wheels(site_folders(prefix), [wheel.name for wheel in wanted], read_contents=read_contents)
        for name, file in damaged.items():
            log.info("repairing %s: %s is missing or altered", name, file)
        names |= set(damaged)
    done = _installed_wheels(prefix)
    return [wheel for wheel in wanted if wheel.name in names or done.get(wheel.name) != wheel.exact]


def refuse_offline(wheels: Sequence[LockedRequirement]) -> None:
    if remote := [wheel.name for wheel in wheels if not wheel.local]:
        raise NetworkOrDisk(f"pip needs the network for {', '.join(remote)}", fix="run once without --offline")


def remove_dropped_wheels(locked: Locked, prefix: Path) -> None:
    """Uninstall the wheels that left the lock. Call it before conda, whose package may have the same files."""
    done, wanted = _installed_wheels(prefix), {wheel.name for wheel in requirements(locked, host_platform())}
    if (dropped := sorted(set(done) - wanted)) and any(prefix.glob("conda-meta/pip-[0-9]*.json")):
        log.info("removing with pip: %s", ", ".join(dropped))
        _pip(locked, prefix, "uninstall", "--yes", *dropped)
        write_note(_wheels_note(prefix), {name: exact for name, exact in done.items() if name in wanted})


def install_wheels(locked: Locked, prefix: Path, wheels: Sequence[LockedRequirement], *, offline: bool) -> None:
    mirrors = pixi_config(locked.project.root).mirrors
    # As in pixi, those that build without isolation come last, since they may import the others.
    for isolated in (True, False):
        if batch := [wheel for wheel in wheels if wheel.isolated == isolated]:
            log.info("installing with pip: %s", ", ".join(wheel.name for wheel in batch))
            flags = [*([] if isolated else ["--no-build-isolation"]), *(["--no-index"] if offline else [])]
            words = [word for wheel in batch for word in _pip_arguments(locked, wheel, mirrors)]
            _pip(locked, prefix, "install", "--no-deps", "--force-reinstall", *flags, *words)
    write_note(_wheels_note(prefix), {wheel.name: wheel.exact for wheel in requirements(locked, host_platform())})


def _pip(locked: Locked, prefix: Path, verb: str, *arguments: str) -> None:
    # Activation holds pip to the installed torch, which here may have to change.
    variables = conda_variables(prefix, {**os.environ, PIN_TORCH: "0"})
    command = [str(python_in(prefix)), "-I", "-m", "pip", "--disable-pip-version-check", verb, *arguments]
    with netrc_variables(manifest_logins(locked.project.manifest)) as logins:
        result = process.run(command, cwd=locked.project.root, env=variables | logins)
    if not result.ok:
        raise failure(verb, result.output, "pip")


def _pip_arguments(locked: Locked, wheel: LockedRequirement, mirrors: Mapping[str, Sequence[str]]) -> list[str]:
    if not wheel.local:
        return [replace(wheel, url=mirrored(wheel.url, mirrors)).exact]
    place = wheel.url if "://" in wheel.url else str(locked.project.root / wheel.url)
    return ["--editable", place] if wheel.editable else [place]


def _installed_wheels(prefix: Path) -> dict[str, str]:
    return dict(read_note(_wheels_note(prefix)) or {})


def _wheels_note(prefix: Path) -> str:
    return str(prefix / "provision" / "pypi.json")
