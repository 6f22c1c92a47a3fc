"""Checking the hashes of the lock's PyPI packages, for a pixi that does not."""

import asyncio
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import rattler
from rattler.package_streaming import download_to_writer

from provisioner.errors import NetworkOrDisk
from provisioner.folders import pixi_cache
from provisioner.install.wheels import in_pixis_cache
from provisioner.pixi.runner import CHECKS_WHEEL_HASHES, Pixi
from provisioner.pixi.sources import manifest_logins
from provisioner.project.pypi import LockedRequirement
from provisioner.redact import redact
from provisioner.rules.versions import dotted
from provisioner.sources.logins import login_for
from provisioner.sources.mirrors import pixi_config

log = logging.getLogger(__name__)

_AT_ONCE, _ATTEMPTS, _TIMEOUT = 8, 3, 6 * 3600


def check_hashes(pixi: Pixi, wheels: Sequence[LockedRequirement]) -> None:
    """Read each file from its index before pixi does, unless pixi has cached it since such a check."""
    root = pixi.manifest.parent
    if pixi.offline:
        return
    # The lock has no hash of its own for a file that the manifest names.
    wheels = [wheel for wheel in wheels if wheel.direct or pixi.version < CHECKS_WHEEL_HASHES]
    cache = pixi_cache("pypi-wheels", root)
    checked = cache / "checked-by-provision"
    pending = [
        wheel
        for wheel in wheels
        if wheel.sha256 and not ((checked / wheel.sha256).exists() and in_pixis_cache(wheel, cache))
    ]
    if not pending:
        return
    newer = dotted(CHECKS_WHEEL_HASHES)
    log.info(
        "checking the hashes of %d PyPI packages; with pixi %s or newer this needs no download", len(pending), newer
    )
    for wheel, digest in zip(pending, asyncio.run(_digests(pending, pixi.manifest)), strict=True):
        if digest != wheel.sha256:
            raise NetworkOrDisk(
                f"{wheel.file_name} does not have the hash in the lock",
                cause="hash-mismatch",
                evidence=f"the lock has {wheel.sha256}, and the download has {digest}",
                fix="check that the index, mirror or proxy serves the file that was locked",
            )
        checked.mkdir(parents=True, exist_ok=True)
        (checked / digest).touch()


async def _digests(wheels: Sequence[LockedRequirement], manifest: Path) -> list[str]:
    root, logins = manifest.parent, manifest_logins(manifest)
    client, turns = rattler.Client.from_config(pixi_config(root), timeout=_TIMEOUT), asyncio.Semaphore(_AT_ONCE)

    async def digest(wheel: LockedRequirement) -> str:
        if login_for(wheel.url, logins):
            from provisioner.sources.transport import Transport

            async with turns:
                return await asyncio.to_thread(Transport(root, logins).copy, wheel.url, ())
        for _ in range(_ATTEMPTS):
            whole = hashlib.sha256()
            try:
                async with turns:
                    await download_to_writer(client, wheel.url, SimpleNamespace(write=whole.update))
                return whole.hexdigest()
            except (OSError, RuntimeError) as error:
                reason = redact(str(error))
        raise NetworkOrDisk(
            f"{wheel.file_name} could not be downloaded",
            evidence=reason,
            fix="check the network, and pixi's mirrors, proxy and credentials",
        )

    return await asyncio.gather(*map(digest, wheels))
