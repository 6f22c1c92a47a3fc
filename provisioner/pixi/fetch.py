"""Fetch pixi from conda-forge, for a machine that has none or too old a one."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import rattler
from rattler.exceptions import InstallerError, SolverError

from provisioner.errors import MachineLacks, NetworkOrDisk
from provisioner.folders import pixi_cache
from provisioner.machine.binaries import needed_libraries
from provisioner.portable.plan import host_platform
from provisioner.resolve.catalog import CONDA_FORGE, ChannelCatalog
from provisioner.resolve.specs import Spec
from provisioner.rules.versions import Version, dotted
from provisioner.state import discard

log = logging.getLogger(__name__)
_TIMEOUT = 900
_BEGUN = ".provision"
_SMALLEST = 10_000_000


def fetch_pixi(program: Path, project: Path, oldest: Version, reason: str, *, offline: bool) -> None:
    """Install pixi at `program`, whose folder the caller has locked. `reason` says why an older one will not do."""
    missing = f"pixi {dotted(oldest)} or newer is not installed"
    if offline:
        raise MachineLacks(missing, cause="pixi-missing", evidence=reason, fix="run once without --offline")
    log.info("fetching pixi from conda-forge%s", f", since {reason}" if reason else "")
    place_pixi(
        program,
        _installer(project, host_platform(), oldest, f"{missing}, and conda-forge has none for this machine", reason),
    )


def place_pixi(program: Path, install: Callable[[Path], None]) -> None:
    """Have `install` fill a folder beside `program`, and make that the pixi in it."""
    prefix = program.parent / "environment"
    ours = (prefix / _BEGUN).exists() or any(prefix.glob("conda-meta/pixi-[0-9]*.json"))
    if not ours and (program.exists() or {path.name for path in prefix.glob("*")} - {"conda-meta", "CACHEDIR.TAG"}):
        raise MachineLacks(
            f"no pixi that is new enough is installed, and {program.parent} holds files that provision did not make",
            cause="pixi-missing",
            fix="put such a pixi on PATH, or set PROVISION_CACHE_DIR to another folder",
        )
    program.unlink(missing_ok=True)
    if prefix.exists():
        discard(prefix)
    prefix.mkdir(parents=True)
    (prefix / _BEGUN).touch()
    install(prefix)
    installed = _program_in(prefix)
    # The link comes last, so that it only ever leads to a whole installation. Windows may not allow one.
    with suppress(OSError):
        program.symlink_to(installed)
    if not program.exists():
        for library in (*prefix.glob("*.dll"), *installed.parent.glob("*.dll")):
            shutil.copy(library, program.parent)
        installed.replace(program)


@contextmanager
def portable_pixi(program: Path | None, project: Path, platform: str, oldest: Version) -> Iterator[dict[str, Path]]:
    """Yield the files of a pixi for a platform, by their places: `program`'s, or else conda-forge's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # What is on PATH may be only a launcher.
        if not (program and program.stat().st_size > _SMALLEST):
            _installer(project, platform, oldest, f"conda-forge has no pixi for {platform}", "")(Path(scratch))
            program = _program_in(Path(scratch))
        program = program.resolve()
        beside = [*program.parent.glob("vcruntime*.dll"), *Path(scratch).glob("vcruntime*.dll")]
        files = {f"bin/{path.name}": path for path in (program, *beside)}
        for path in (pending := [program]):
            needed = (program.parent.parent / "lib" / name for name in needed_libraries(path))
            new = {f"lib/{each.name}": each for each in needed if each.is_file() and each not in pending}
            # Only a conda environment's own libraries can be taken elsewhere.
            if (program.parent.parent / "conda-meta").is_dir():
                files |= new
                pending += new.values()
        yield files


def _installer(project: Path, platform: str, oldest: Version, lacking: str, reason: str) -> Callable[[Path], None]:
    """Choose a release, and return the function that installs it. `lacking` is the error if there is none."""
    catalog = ChannelCatalog(project)
    try:
        records = catalog.solve_records([CONDA_FORGE], platform, [Spec("pixi", f">={dotted(oldest)}")], [], ())
    except SolverError as error:
        fix = (
            "install or upgrade pixi, and put it on PATH"
            if platform == host_platform()
            else f"make the pack on {platform}"
        )
        raise MachineLacks(lacking, cause="pixi-missing", evidence=reason, fix=fix, detail=str(error)) from None

    def install(prefix: Path) -> None:
        client, cache = (
            rattler.Client.from_config(catalog.config, timeout=_TIMEOUT),
            pixi_cache("conda-packages", project),
        )
        try:
            asyncio.run(rattler.install(records, prefix, cache, client=client, show_progress=False))
        except InstallerError as error:
            raise NetworkOrDisk("pixi could not be fetched", evidence=str(error), fix="run the command again") from None

    return install


def _program_in(prefix: Path) -> Path:
    found = (path for name in ("pixi", "pixi.exe") for path in prefix.rglob(name))
    return next(path for path in found if path.parent.name in ("bin", "Scripts"))
