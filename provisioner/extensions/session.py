"""The Python that is built for, and the log of one build."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.extensions.requirements import PROGRAMS, Installed
from provisioner.folders import user_cache
from provisioner.machine.environment import Environment, RunLog, as_it_is_started
from provisioner.machine.python import Python
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.rules.requirement_syntax import marker_environment
from provisioner.rules.stack import Stack


@dataclass(frozen=True, kw_only=True)
class Session:
    environment: Environment
    python: Python
    scratch: Path
    """A temporary folder, which is also where commands run unless they say otherwise."""
    log: RunLog

    @property
    def site(self) -> Path:
        return Path(self.python.site)

    @property
    def stack(self) -> Stack:
        """The stack that is built for: the lock's or the toolchain's, or else the Python's own."""
        return self.environment.expected or self.python.stack

    def python_variables(self) -> dict[str, str]:
        """Return the variables with which what was built will be used. A Python of the user's gets no toolchain."""
        base = self.environment.variables if self.environment.prefix else os.environ
        return as_it_is_started(self.environment.python, base) | self.bytecode_variables()

    def bytecode_variables(self) -> dict[str, str]:
        """Keep bytecode out of the environment. Where torch has none, it goes to the cache: that makes imports fast."""
        torch = self.python.torch
        if torch is None or (torch.folder / "nn" / "__pycache__").is_dir():
            return {"PYTHONDONTWRITEBYTECODE": "1"}
        return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode_folder())}

    def installed(self) -> Installed:
        versions: dict[str, str] = {}
        locked = set()
        for package in metadata.distributions(path=list(self.python.path)):
            name = canonicalize_name(next(iter(package.metadata.get_all("Name") or ()), ""))
            # The first of two packages with one name is the one that Python imports.
            if name and name not in versions:
                versions[name] = package.version
                if not self.environment.prefix or _is_locked(package, self.environment.prefix):
                    locked.add(name)
        return Installed(
            versions=versions,
            locked=frozenset(locked),
            programs=frozenset(filter(self.log.which, PROGRAMS)),
            markers=marker_environment(host_platform(), self.python.version),
            python=None if self.environment.prefix else self.environment.python,
        )


def bytecode_folder() -> Path:
    return user_cache() / "bytecode"


def _is_locked(package: metadata.Distribution, prefix: Path) -> bool:
    installer = (package.read_text("INSTALLER") or "").strip()
    return installer not in ("pip", "uv") and Path(str(package.locate_file(""))).is_relative_to(prefix)


@contextmanager
def open_session(environment: Environment, python: Python, log: Path) -> Iterator[Session]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="pv", dir=scratch_parent(os.environ), ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        yield Session(
            environment=environment, python=python, scratch=scratch, log=RunLog(log, environment.variables, scratch)
        )


def scratch_parent(environ: Mapping[str, str], *, windows: bool = WINDOWS) -> str:
    """Choose a temporary folder with an ASCII path: torch writes build.ninja in a code page, and ninja reads UTF-8."""
    usual = tempfile.gettempdir()
    others = [environ.get("PUBLIC", ""), environ.get("PROGRAMDATA", "")] if windows else ["/tmp"]
    plain = (folder for folder in (usual, *others) if re.fullmatch(r"[ -~]+" if windows else r"[!-~]+", folder))
    return next((folder for folder in plain if os.access(folder, os.W_OK)), usual)
