"""Find a pixi that is new enough, and run it."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from provisioner import process
from provisioner.errors import BadInput
from provisioner.folders import on_path, pixi_home, private_cache, private_cache_variables, user_cache
from provisioner.pixi.failures import failure
from provisioner.pixi.text import LOCK, NAME_MAP, bom_findings, credential_findings
from provisioner.rules.versions import Version, dotted, version

log = logging.getLogger(__name__)

OLDEST_PIXI: Version = (0, 68)
CHECKS_WHEEL_HASHES: Version = (0, 71)
_OVERLAYS_NAME_MAP: Version = (0, 71)
HAS_OFFLINE_MODE: Version = (0, 74)
EXE = "pixi.exe" if sys.platform == "win32" else "pixi"
# Inherited from an outer pixi, or set by a user, these would change what a call does.
_IGNORED = (
    "PIXI_ENVIRONMENT_NAME",
    "PIXI_FROZEN",
    "PIXI_IN_SHELL",
    "PIXI_LOCKED",
    "PIXI_NO_INSTALL",
    "PIXI_PROJECT_MANIFEST",
)
_WRITERS = ("lock", "install", "reinstall")
_WRITING = "_PROVISION_WRITING"
"""Names the project in the variables of a pixi that changes it, so that one which outlives us can be found."""
# From 0.71 pixi locks a platform with system requirements under a name such as p1. Only from this release on does it
# reliably match such a name to the manifest; an older pixi calls the lock stale, and would write the old form back.
_READS_NAMED_PLATFORMS: Version = (0, 72, 2)


@dataclass(frozen=True)
class Pixi:
    program: Path
    manifest: Path
    version: Version = OLDEST_PIXI
    offline: bool = False
    pack_variables: Mapping[str, str] = field(default_factory=dict)
    """Set while it installs from a pack, whose hashes have been checked. They make the pack its only source."""

    def command(self, verb: str, *arguments: str) -> list[str]:
        if "--no-install" not in arguments:
            _refuse_shell_text(self.manifest.parent)
        return [str(self.program), verb, "--manifest-path", str(self.manifest), *arguments]

    def variables(self, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
        """Return pixi's variables. They say that any driver will do, since provision checks that itself."""
        kept = {name: value for name, value in environ.items() if name not in _IGNORED}
        return kept | private_cache_variables(self.manifest.parent) | {"CONDA_OVERRIDE_CUDA": "999"}

    def attempt(self, verb: str, *arguments: str, on_tick: Callable[[int], None] | None = None) -> process.Result:
        """Run pixi and return its result, also when it fails."""
        # Without NO_GRAPHICS pixi wraps its errors, and a token that is cut in two would escape redaction.
        variables = self.variables() | {"NO_GRAPHICS": "1", "PIXI_COLOR": "never", **self.pack_variables}
        if self.offline and self.version >= HAS_OFFLINE_MODE:
            variables["PIXI_OFFLINE"] = "true"
        if verb not in _WRITERS:
            return process.run(self.command(verb, *arguments), env=variables, on_tick=on_tick)
        from provisioner.pixi.sources import manifest_logins
        from provisioner.sources.logins import netrc_variables

        variables[_WRITING] = str(self.manifest.parent)
        with netrc_variables(manifest_logins(self.manifest)) as logins, self._name_map_alone(verb):
            return process.run(self.command(verb, *arguments), env=variables | logins, on_tick=on_tick)

    @contextmanager
    def _name_map_alone(self, verb: str) -> Iterator[None]:
        """Keep a newer pixi from asking its online service about each package that our map does not list.

        Older ones cannot read the setting for that, so it is in the manifest only while a lock is made.
        """
        if verb != "lock" or self.version < _OVERLAYS_NAME_MAP:
            yield
            return
        plain, table = f'= "{NAME_MAP}"', f'= {{ location="{NAME_MAP}", mapping-mode="replace" }}'
        self._replace_in_manifest(plain, table)
        try:
            yield
        finally:
            self._replace_in_manifest(table, plain)

    def _replace_in_manifest(self, old: str, new: str) -> None:
        """Read it afresh, since it may have been saved meanwhile."""
        text = self.manifest.read_bytes()
        if old.encode() in text and b'location = "' + NAME_MAP.encode() not in text:
            self.manifest.write_bytes(text.replace(old.encode(), new.encode()))

    def run(self, verb: str, *arguments: str) -> str:
        result = self.attempt(verb, *arguments)
        if not result.ok:
            marks = bom_findings(self.manifest)
            raise BadInput.of(marks) if marks else failure(verb, result.output)
        return result.output

    def lock(self, *, may_install: bool = True) -> None:
        """Update the lock. Guard it with a transaction, since one that turns out to hold a credential is refused."""
        from provisioner.pixi.sources import manifest_addresses, show_manifest_sources
        from provisioner.sources.mirrors import pixi_config, without_mirrors

        show_manifest_sources(self.manifest)
        path = self.manifest.with_name(LOCK)
        before = path.read_bytes() if path.exists() else b""
        self._lock_once(may_install)
        # Where a lock's PyPI part is stale, pixi 0.69 solves only that part, even if the conda part is stale too.
        if b"- pypi:" in before and path.read_bytes() != before:
            self._lock_once(may_install)
        written = path.read_bytes().decode()
        text = without_mirrors(written, pixi_config(path.parent).mirrors, manifest_addresses(self.manifest))
        if text != written:
            path.write_bytes(text.encode())
        if leaked := credential_findings(LOCK, text):
            raise BadInput.of(leaked)

    def _lock_once(self, may_install: bool) -> None:
        try:
            self.run("lock", "--no-install")
        except BadInput as error:
            if not (may_install and error.findings[0].cause == "lock-needs-install"):
                raise
            log.info("a PyPI dependency must be built to be locked, so pixi installs the environment first")
            self.run("lock")

    def lock_is_current(self, stack_name: str, platform: str) -> process.Result:
        """Compare the lock with the manifest, offline. `pixi lock --check` would rewrite a stale lock."""
        # From 0.71 pixi lists nothing for a platform that it has named p1, which is an error unless as JSON.
        only = ("--environment", stack_name, "--platform", platform)
        return self.attempt("list", "--json", "--locked", "--no-install", *only)

    def json(self, verb: str, *arguments: str) -> dict[str, object]:
        # pixi's warnings arrive in the same stream, before or after.
        output = self.run(verb, "--json", *arguments)
        start = re.search(r"^\{", output, re.M)
        if not start:
            raise failure(verb, output)
        return dict(json.JSONDecoder().raw_decode(output, start.start())[0])


def end_orphans(root: Path) -> None:
    """End a pixi that a killed provision left writing in a folder. The caller holds that folder's lock."""
    import psutil

    orphans = [
        running
        for running in psutil.process_iter(["environ"])
        if (running.info["environ"] or {}).get(_WRITING) == str(root) and running.pid != os.getpid()
    ]
    for orphan in orphans:
        process.end(orphan.pid)


def fetched_pixi(project: Path | None = None) -> Path:
    """Return the path of the pixi that provision fetches. One from a project's own mirror serves no other project."""
    return (private_cache(project) or user_cache()) / "pixi" / EXE


def _refuse_shell_text(root: Path) -> None:
    """Refuse a path that a shell would take as code, since pixi puts it between double quotes in a script."""
    if special := re.search(r"%.*%" if sys.platform == "win32" else r'\$[({\[]|[`"]', str(root)):
        raise BadInput(
            f"pixi's shell would take {special[0]} in this project's path as code",
            cause="shell-text-in-path",
            evidence=str(root),
            fix="rename the folder",
        )


class Needed(NamedTuple):
    version: Version
    reason: str = ""

    def __str__(self) -> str:
        return f"pixi {dotted(self.version)} or newer"


def needed_pixi(manifest: Path) -> Needed:
    """Return the oldest pixi that can serve a project. Its files are searched, not parsed, to keep `run` fast."""
    needs = [Needed(OLDEST_PIXI)]
    if floor := re.search(r"""^\s*requires-pixi\s*=\s*["']\s*>=\s*([0-9.]+)""", _start_of(manifest), re.M):
        needs.append(Needed(version(floor[1]), f"{manifest.name} requires it"))
    if re.search(r"^- name: .+\n  subdir: ", _start_of(manifest.with_name(LOCK)), re.M):
        needs.append(Needed(_READS_NAMED_PLATFORMS, f"{LOCK} has the form that pixi writes from 0.71 on"))
    return max(needs, key=lambda needed: needed.version)


def find_pixi(manifest: Path) -> Pixi | None:
    oldest = needed_pixi(manifest).version
    for program in _pixi_candidates(manifest):
        if (found := pixi_version(program)) >= oldest:
            return Pixi(program, manifest, found)
    return None


def _pixi_candidates(manifest: Path) -> Iterator[Path]:
    """Yield the user's own first. Each place is worked out only if those before it did not do."""
    if path := on_path("pixi"):
        yield Path(path)
    yield pixi_home() / "bin" / EXE
    yield fetched_pixi(manifest.parent)


def get_pixi(manifest: Path, *, offline: bool = False) -> Pixi:
    """Return the user's pixi if it is new enough for this project, else one fetched from conda-forge."""
    if found := find_pixi(manifest):
        return replace(found, offline=offline)
    from provisioner.pixi.fetch import fetch_pixi
    from provisioner.state import exclusive

    program, needed = fetched_pixi(manifest.parent), needed_pixi(manifest)
    with exclusive(program.parent):
        # Another run may have fetched it while we waited.
        if pixi_version(program) < needed.version:
            fetch_pixi(program, manifest.parent, needed.version, needed.reason, offline=offline)
    return Pixi(program, manifest, pixi_version(program), offline)


def pixi_version(program: Path) -> Version:
    if not os.path.exists(program):
        return ()
    told = re.search(r"^pixi ([0-9.]+)", process.run([program, "--version"], timeout=20).output, re.M)
    return version(told[1]) if told else ()


def _start_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(20_000)
