"""Fetch pixi from conda-forge, for a machine that has none or too old a one."""

import asyncio
import logging
import shutil
from contextlib import suppress
from pathlib import Path

import rattler
from rattler.exceptions import InstallerError, SolverError

from provisioner.errors import MachineLacks, NetworkOrDisk
from provisioner.folders import pixi_cache
from provisioner.portable.plan import host_platform
from provisioner.resolve.catalog import CONDA_FORGE, ChannelCatalog
from provisioner.resolve.specs import Spec
from provisioner.rules.versions import Version, dotted
from provisioner.state import discard

log = logging.getLogger(__name__)
_TIMEOUT = 900
_BEGUN = ".provision"


def fetch_pixi(program: Path, project: Path, oldest: Version, reason: str, *, offline: bool) -> None:
    """Install pixi at `program`, whose folder the caller has locked. `reason` says why an older one will not do."""
    missing = f"pixi {dotted(oldest)} or newer is not installed"
    if offline:
        raise MachineLacks(missing, cause="pixi-missing", evidence=reason, fix="run once without --offline")
    log.info("fetching pixi from conda-forge%s", f", since {reason}" if reason else "")
    catalog = ChannelCatalog(project)
    try:
        records = catalog.solve_records([CONDA_FORGE], host_platform(), [Spec("pixi", f">={dotted(oldest)}")], [], ())
    except SolverError as error:
        raise MachineLacks(
            f"{missing}, and conda-forge has none for this machine",
            cause="pixi-missing",
            evidence=reason,
            fix="install or upgrade pixi, and put it on PATH",
            detail=str(error),
        ) from None
    prefix = program.parent / "environment"
    ours = (prefix / _BEGUN).exists() or any(prefix.glob("conda-meta/pixi-[0-9]*.json"))
    if not ours and (program.exists() or {path.name for path in prefix.glob("*")} - {"conda-meta", "CACHEDIR.TAG"}):
        raise MachineLacks(
            f"{missing}, and {program.parent} holds files that provision did not make",
            cause="pixi-missing",
            fix="put such a pixi on PATH, or set PROVISION_CACHE_DIR to another folder",
        )
    program.unlink(missing_ok=True)
    if prefix.exists():
        discard(prefix)
    prefix.mkdir(parents=True)
    (prefix / _BEGUN).touch()
    client = rattler.Client.from_config(catalog.config, timeout=_TIMEOUT)
    try:
        cache = pixi_cache("conda-packages", project)
        asyncio.run(rattler.install(records, prefix, cache, client=client, show_progress=False))
    except InstallerError as error:
        raise NetworkOrDisk("pixi could not be fetched", evidence=str(error), fix="run the command again") from None
    installed = next(path for path in prefix.rglob(program.name) if path.parent.name in ("bin", "Scripts"))
    # The link comes last, so that it only ever leads to a whole installation. Windows may not allow one.
    with suppress(OSError):
        program.symlink_to(installed)
    if not program.exists():
        for library in prefix.glob("*.dll"):
            shutil.copy(library, program.parent)
        installed.replace(program)
