"""Run pip for a Python, which need not have one itself."""

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import CheckFailed, NetworkOrDisk, ProvisionError
from provisioner.extensions.request import Options
from provisioner.extensions.requirements import Installed, constraints, sort_requirements
from provisioner.extensions.session import Session, bytecode_folder
from provisioner.findings import Finding
from provisioner.folders import user_cache
from provisioner.machine.environment import as_it_is_started
from provisioner.portable.plan import WINDOWS
from provisioner.rules.known_packages import is_misleading
from provisioner.rules.versions import dotted
from provisioner.sources.settings import pip_folder
from provisioner.state import appearing_whole

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

log = logging.getLogger(__name__)

_INSTALL = ("install", "--no-input", "--disable-pip-version-check", "--progress-bar=off", "--no-warn-script-location")
# A user's pip settings must not send a package elsewhere, replace what is there, or refuse a conda environment.
_OVERRIDES = {
    **dict.fromkeys(("PIP_USER", "PIP_UPGRADE", "PIP_FORCE_REINSTALL", "PIP_IGNORE_INSTALLED"), "0"),
    **dict.fromkeys(("PIP_REQUIRE_VIRTUALENV", "PIP_QUIET"), "0"),
    **dict.fromkeys(("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "PYTHONDONTWRITEBYTECODE"), ""),
    "PIP_ROOT_USER_ACTION": "ignore",
}
_NO_NETWORK = re.compile(
    r"NewConnectionError|ConnectTimeout|ReadTimeout|ProxyError|SSLError|connection broken|No space left"
)
# By its folder, since `-m pip` would prefer a pip.py in the current one.
_OWN_PIP = (sys.executable, str(pip_folder()))
_OLDEST_PYTHON = (3, 10)
"""The oldest Python that provision's own pip is sure to run on."""


def plan_requirements(
    session: Session, texts: Iterable[str], name: str, options: Options
) -> tuple[list[str], list[Finding]]:
    """Return what the package `name` lacks, each at one version, and warnings of what pip may not or cannot give."""
    installed = session.installed().without(name)
    wanted = sort_requirements(texts, installed, options.known, lambda name: options.index.is_private(name))
    return resolve(session, wanted.for_pip, installed, options.index) if wanted.for_pip else [], wanted.warnings


def install_lacking(session: Session, pins: Sequence[str], name: str, index: "IndexClient") -> None:
    if pins:
        log.info("installing what %s requires: %s", name, ", ".join(pins))
        install(session, pins, session.installed(), index)


def replace_rivals(session: Session, rivals: Sequence[str], name: str) -> None:
    for rival in rivals:
        log.info("removing %s, since %s brings the same modules", rival, name)
        uninstall(session.environment.python, rival)


def resolve(session: Session, texts: Sequence[str], installed: Installed, index: "IndexClient") -> list[str]:
    """Return all that pip would install for these requirements, each at one version."""
    held, report = session.scratch / "held.txt", session.scratch / "report.json"
    held.write_text(constraints(installed), encoding="utf-8")
    _run(session, ["--dry-run", "--report", report, "--constraint", held, *texts], installed, index)
    direct = {text.partition("@")[0].partition("[")[0].strip().lower(): text for text in texts if "://" in text}
    pins = []
    for item in json.loads(report.read_bytes())["install"]:
        name, version = item["metadata"]["name"], item["metadata"]["version"]
        pins.append(direct.get(name.lower()) or (_direct(item) if item.get("is_direct") else f"{name}=={version}"))
    return pins


def install(
    session: Session,
    pins: Sequence[str],
    installed: Installed,
    index: "IndexClient",
    *,
    target: Path | None = None,
    again: bool = False,
) -> None:
    flags = [*(["--target", str(target)] if target else []), *(["--force-reinstall"] if again else [])]
    _run(session, ["--no-deps", *flags, *pins], installed, index)


def install_wheel(session: Session, wheel: Path, index: "IndexClient") -> None:
    """Install one wheel. pip removes the old version first, so it may finish even if provision is ended."""
    name, version = wheel.name.split("-")[:2]
    command: list[str] = [
        *_pip(session, index),
        *(*_INSTALL, "--isolated", "--no-index", "--no-deps", "--no-compile", "--force-reinstall"),
        # By its name and not its path, which pip would record in place of the sources.
        *("--root-user-action=ignore", "--find-links", wheel.parent.as_uri(), f"{name}=={version}"),
    ]
    variables = {**session.environment.variables, **_overrides(), "PIP_CONFIG_FILE": os.devnull}
    output = session.scratch / "install.txt"
    with output.open("wb") as file:
        child = subprocess.Popen(
            command,
            cwd=session.scratch,
            env=process.without_clone(variables),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            child.wait()
        finally:
            child.wait()
    text = output.read_text(encoding="utf-8", errors="replace")
    session.log.write(f"$ {process.quote(command)}\n{text}")
    if child.returncode:
        raise (NetworkOrDisk if "No space left" in text else CheckFailed)(
            f"pip could not install {name}",
            cause="install-failed",
            evidence="\n".join(text.strip().splitlines()[-4:]),
            fix="close every program that has it loaded, and run this again" if WINDOWS else "",
        )


def uninstall(python: Path, name: str) -> None:
    command = [*_OWN_PIP, "--python", str(python), "uninstall", "--yes", name]
    result = process.run(command, env=as_it_is_started(python, os.environ) | _overrides())
    if not result.ok:
        raise CheckFailed(f"pip could not remove {name}", evidence=result.output.strip()[-500:])


def spare_wheels(prefix: Path) -> Path:
    """Return where an environment keeps the build tools and other wheels that came in a pack."""
    return prefix / "provision" / "spare-wheels"


def _overrides() -> dict[str, str]:
    """Return the variables that pip always gets. Its bytecode, which makes it start fast, goes to the cache."""
    return {**_OVERRIDES, "PYTHONPYCACHEPREFIX": str(bytecode_folder())}


def _pip(session: Session, index: "IndexClient") -> list[str]:
    python = str(session.environment.python)
    if session.python.version >= _OLDEST_PYTHON:
        return [*_OWN_PIP, "--python", python]
    release = dotted(session.python.version[:2])
    folder = user_cache() / "build-tools" / f"pip-for-{release}"
    if not folder.is_dir():
        with appearing_whole(folder) as draft:
            older = ["--target", str(draft), "--python-version", release, "--only-binary=:all:", "pip>=22.2"]
            result = _with_index(session, [*_OWN_PIP, *_INSTALL, *older], index, {})
            if not result.ok:
                raise NetworkOrDisk(f"could not fetch a pip for Python {release}", evidence=result.output[-500:])
    return [python, str(folder / "pip")]


def _direct(item: Mapping[str, Mapping[str, object]]) -> str:
    origin, vcs = item["download_info"], item["download_info"].get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if isinstance(vcs, dict) else origin["url"]
    below = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{item['metadata']['name']} @ {url}{below}"


def _run(session: Session, arguments: Sequence[str | Path], installed: Installed, index: "IndexClient") -> None:
    # A requirement that pip builds in isolation must not fetch a torch of its own.
    barred = session.scratch / "no-torch.txt"
    barred.write_text("torch<0\n", encoding="utf-8")
    command = [*_pip(session, index), *_INSTALL, "--prefer-binary", "--no-compile", *arguments]
    result = _with_index(session, command, index, {"PIP_BUILD_CONSTRAINT": barred.as_uri()})
    if not result.ok:
        raise _failure(result.output, installed, index.offline)


def _with_index(
    session: Session, command: Sequence[str | Path], index: "IndexClient", more: Mapping[str, str]
) -> process.Result:
    """Run `pip install` so that it sees only what a pack has brought, or else what the index client offers."""
    from provisioner.sources.pip_index import index_for_pip

    environ, prefix = process.without_clone(session.environment.variables), session.environment.prefix
    if prefix and (spare := spare_wheels(prefix)).is_dir():
        only_those = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": spare.as_uri()}
        if (result := session.log.run(command, variables={**environ, **_overrides(), **only_those, **more})).ok:
            return result
    with index_for_pip(index, environ) as variables:
        # With its own proxy option, pip would send the requests for our pages there too.
        return session.log.run([*command, "--proxy="], variables={**environ, **_overrides(), **variables, **more})


def _failure(output: str, installed: Installed, offline: bool) -> ProvisionError:
    lines = [line.strip()[:300] for line in output.splitlines()]
    telling = [
        line for line in lines if re.match(r"ERROR: (?!ResolutionImp)|The user requested|\S+ \S+ depends on", line)
    ]
    evidence = "\n".join(list(dict.fromkeys(telling))[:8] or lines[-3:])
    skip = "or leave the requirements out with --no-deps"
    if re.search(r"\btorch<0|No module named 'torch'", output):
        return CheckFailed(
            "one of the package's requirements has to be built against torch",
            cause="requirement-unmet",
            evidence="\n".join([line for line in lines if line.startswith("Collecting")][-1:]),
            fix=f"give it as a TARGET, before the package\n{skip}",
        )
    unoffered = re.search(r"No matching distribution found for ([\w.-]+)", output)
    if unoffered and is_misleading(canonicalize_name(unoffered[1])):
        return CheckFailed(
            f"one of the package's requirements needs {unoffered[1]}, which pip would not get right",
            cause="requirement-unmet",
            evidence=evidence,
            fix=f"give {unoffered[1]} as a TARGET, before the package\n{skip}",
        )
    if "DO NOT MATCH THE HASHES" in output:
        hashes = "\n".join(lines[-5:]).strip()
        return CheckFailed(
            "a download does not have the hash that its index states", cause="hash-mismatch", evidence=hashes
        )
    conflict = "(constraint)" in output
    if not conflict and (offline or _NO_NETWORK.search(output)):
        fix = f"{'run it again without --offline' if offline else 'check the network and the disk'}\n{skip}"
        return NetworkOrDisk("pip could not fetch the package's requirements", evidence=evidence, fix=fix)
    holder = "are installed" if installed.python else "the lock holds"
    mend = "install them yourself" if installed.python else "lock them: provision add SPEC"
    return CheckFailed(
        f"the package's requirements need other versions of packages that {holder}"
        if conflict
        else "pip could not install the package's requirements",
        cause="requirement-unmet",
        evidence=evidence,
        fix=f"{mend}\n{skip}",
    )
