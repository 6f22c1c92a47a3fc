"""Check that a pack is for a lock, and hand its contents to pixi and to the builds."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlsplit

import tomlkit
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import CheckFailed
from provisioner.extensions import fetch
from provisioner.extensions.cache import store
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.pip import spare_wheels
from provisioner.folders import pixi_home, read_pixi_settings
from provisioner.pack.archive import Pack
from provisioner.pack.filling import files_to_pack
from provisioner.pixi.fetch import place_pixi
from provisioner.pixi.runner import Pixi, fetched_pixi, find_pixi, get_pixi
from provisioner.pixi.sources import manifest_addresses
from provisioner.portable.plan import host_platform
from provisioner.project.generated import lock_digest
from provisioner.project.locked import Locked
from provisioner.sources.extension import Folder
from provisioner.sources.index import default_index
from provisioner.sources.loopback import HOST, Content, serve
from provisioner.state import appearing_whole, exclusive

log = logging.getLogger(__name__)


def check_pack(pack: Pack, locked: Locked) -> None:
    """Raise unless the pack is whole and was made for this lock. Nothing is written."""
    if why := _mismatch(pack, locked):
        again = process.quote(["provision", "pack", "--platform", host_platform(), "--out", pack.path.name])
        raise CheckFailed(
            f"{pack.path.name} does not fit here",
            cause="pack-mismatch",
            evidence=why,
            fix=f"{again}    # at this commit, on a machine with a network",
        )
    if pack.contents.stack != locked.project.stack_name:
        log.info("the pack was made for the stack %s, so extensions may have to be compiled", pack.contents.stack)
    pack.verify()


def _mismatch(pack: Pack, locked: Locked) -> str:
    host, packed = host_platform(), {item.name: item for item in pack.items("locked")}
    if pack.contents.platform != host:
        return f"it was made for {pack.contents.platform}, and this is {host}"
    if pack.contents.lock != lock_digest(locked.lock, host):
        stack, own = pack.contents.stack, locked.project.stack_name
        return "it was made from another lock" if stack == own else f"it was made for the stack {stack}, and not {own}"
    for download in files_to_pack(locked, host):
        item = packed.get(download.file_name)
        if not item or not download.has_hash(item.sha256, item.md5):
            return f"it does not have the lock's {download.file_name}"
    sources = {item.name for item in pack.items("sources")}
    fetched = (each for each in locked.settings.extensions_for(host) if not isinstance(each.source, Folder))
    lacking = (each for each in fetched if fetch.cached_folder(cast(Any, each.source)).name not in sources)
    return next((f"it does not have the recorded sources of {each.name}" for each in lacking), "")


def pixi_from(pack: Pack, manifest: Path) -> Pixi:
    """Return the user's pixi if it is new enough, and otherwise the pack's."""
    program = fetched_pixi(manifest.parent)

    def extract(prefix: Path) -> None:
        for item in pack.items("pixi"):
            pack.extract_file(item, prefix).chmod(0o755)

    with exclusive(program.parent):
        if not find_pixi(manifest):
            place_pixi(program, extract)
    return get_pixi(manifest, offline=True)


@contextmanager
def serving(pack: Pack, locked: Locked, pixi: Pixi) -> Iterator[Pixi]:
    """Yield a pixi for which the pack is the mirror of every channel and index. It reaches nothing else."""
    host = host_platform()
    sources = {download.url.rpartition("/")[0] for download in files_to_pack(locked, host)}
    sources |= {default_index(), *manifest_addresses(locked.project.manifest)}
    with serve(partial(_answer, pack)) as address, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        settings = read_pixi_settings(pixi_home() / "config.toml")
        mirrors = {f"{url.rstrip('/')}/": [address] for url in sorted(sources) if "://" in url and "@" not in url}
        Path(scratch, "config.toml").write_text(tomlkit.dumps(settings | {"mirrors": mirrors}), encoding="utf-8")
        proxy = f"http://{urlsplit(address).netloc}"
        variables = {"PIXI_HOME": scratch, "no_proxy": HOST, "http_proxy": proxy, "https_proxy": proxy}
        variables |= {name.upper(): value for name, value in variables.items()}
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        for number, item in enumerate(pack.items("git"), first):
            pack.extract_folder(item, folder := Path(scratch, item.name))
            variables[f"GIT_CONFIG_KEY_{number}"] = f"url.{folder.as_uri()}.insteadOf"
            variables |= {f"GIT_CONFIG_VALUE_{number}": item.details["url"], "GIT_CONFIG_COUNT": str(number + 1)}
        yield replace(pixi, offline=False, pack_variables=variables)


def _answer(pack: Pack, name: str) -> Content | list[str]:
    """Return a file by its name, or the links to a package's wheels. pixi takes no mirror from a folder."""
    files = {item.name: item for item in pack.items("spare", "locked")}
    if item := files.get(name):
        return Content(pack.size_of(item), partial(pack.copy, item))
    wheels = (each for each in files if each.endswith(".whl") and name in ("", canonicalize_name(each.split("-")[0])))
    return [f'<a href="{quote(each)}">{escape(each)}</a>' for each in wheels]


def unpack_for_builds(pack: Pack, locked: Locked, prefix: Path) -> None:
    """Put the sources, the built wheels and the spare ones where builds look, now and once the pack is gone."""
    fetched = (each.source for each in locked.settings.extensions if not isinstance(each.source, Folder))
    folders = {folder.name: folder for folder in map(fetch.cached_folder, fetched)}
    for item in pack.items("sources"):
        if item.name in folders and not folders[item.name].is_dir():
            with appearing_whole(folders[item.name]) as draft:
                pack.extract_folder(item, draft)
    for item in pack.items("built"):
        with tempfile.TemporaryDirectory() as scratch:
            record = WheelRecord.of(item.details["record"])
            store.put(item.details["key"], record, pack.extract_file(item, Path(scratch)), lambda earlier: False)
    shutil.rmtree(spare_wheels(prefix), ignore_errors=True)
    for item in pack.items("spare"):
        pack.extract_file(item, spare_wheels(prefix))
