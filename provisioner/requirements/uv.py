"""Resolve PyPI requirements with uv, as pixi will, from metadata alone. No package's code runs."""

import os
import re
import sys
import sysconfig
import venv
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import tomlkit
from packaging.utils import canonicalize_name

from provisioner import process, toml
from provisioner.folders import user_cache
from provisioner.requirements.uv_errors import parse_lock_failure
from provisioner.rules.requirement_syntax import full_python_version
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version
from provisioner.sources.client import IndexClient
from provisioner.sources.index import ASSUMED_GLIBC
from provisioner.sources.logins import netrc_variables, split_login

_TIMEOUT = 300
# Many mirrors give their pages no lifetime, and then every round would ask for all of them again.
_ONE_SETTLING = {"api": "max-age=30", "files": "max-age=30"}
# uv reads a Python in isolated mode, and builds without it. So this Python can be read, and can run no build.
_NO_BUILDS = "import os, sys; sys.flags.isolated or os._exit(1)\n"


@dataclass(frozen=True)
class Picked:
    version: str
    is_archive: bool = False
    """Whether no wheel of that release fits."""


class Unresolved(Exception):
    """Its text is uv's explanation."""


@dataclass(kw_only=True)
class Uv:
    index: IndexClient
    scratch: Path
    metadata: dict[str, Sequence[str]] = field(default_factory=dict)
    """The requirements of source archives that do not state them in a form that uv reads."""
    last: dict[str, Picked] = field(default_factory=dict)
    """The latest resolution."""
    _command: list[str] = field(default_factory=list)
    _annotated: str = ""

    def resolve(
        self,
        requirements: Sequence[str],
        stack: Stack,
        glibc: Version,
        given: Mapping[str, str],
        no_build: Sequence[str],
    ) -> dict[str, Picked]:
        """Raise Unresolved if they conflict. `given` are the versions that come from elsewhere, such as conda's."""
        self._prepare(requirements, stack, glibc, given)
        self._command += [word for name in no_build for word in ("--only-binary", name)]
        self._annotated = ""
        self._run("--format", "pylock.toml", "--output-file", "pylock.toml")
        packages = toml.loads((self.scratch / "pylock.toml").read_text(encoding="utf-8")).get("packages", [])
        (self.scratch / "pylock.toml").unlink()
        self.last = {
            canonicalize_name(each["name"]): Picked(each.get("version", ""), "sdist" in each and "wheels" not in each)
            for each in packages
        }
        return self.last

    def resolve_near(
        self,
        requirements: Sequence[str],
        stack: Stack,
        glibc: Version,
        given: Mapping[str, str],
        installed: Mapping[str, tuple[str, Sequence[str]]],
        limits: Sequence[str],
    ) -> dict[str, str]:
        """Return versions that keep as much of `installed`, a version and requirements by name, as can stay."""
        pins = self.scratch / "pins.txt"
        while True:
            self._prepare(requirements, stack, glibc, given, installed, limits)
            # uv prefers the versions that its output file already has.
            pins.write_text("\n".join(f"{name}=={each}" for name, (each, _) in installed.items()), encoding="utf-8")
            try:
                self._run("--no-annotate", "--output-file", pins.name)
                return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", pins.read_text(encoding="utf-8")))
            except Unresolved as error:
                unbuilt = parse_lock_failure(str(error)).unbuilt
                if not unbuilt or unbuilt[0] in self.metadata:
                    raise
                self.metadata[unbuilt[0]] = []

    def _prepare(
        self,
        requirements: Sequence[str],
        stack: Stack,
        glibc: Version,
        given: Mapping[str, str],
        installed: Mapping[str, tuple[str, Sequence[str]]] = {},
        limits: Sequence[str] = (),
    ) -> None:
        settings = [{"name": name, "requires-dist": list(needs)} for name, needs in self.metadata.items()]
        settings += [
            {"name": name, "version": each, "requires-dist": list(needs)} for name, (each, needs) in installed.items()
        ]
        placeholders = (f"{name} @ {self._placeholder(name, each).as_uri()}" for name, each in given.items())
        files = {
            "uv.toml": tomlkit.dumps({"dependency-metadata": settings, "index": self._indexes()}),
            "wanted.txt": "\n".join(requirements),
            "given.txt": "\n".join([*placeholders, *limits]),
        }
        for name, text in files.items():
            (self.scratch / name).write_text(text, encoding="utf-8")
        self._command = [
            *("pip", "compile", "wanted.txt", "--constraints", "given.txt", "--config-file", "uv.toml", "--no-header"),
            *("--python", str(self._python), "--no-build-isolation", "--python-platform", _target(stack, glibc)),
            *("--python-version", full_python_version(stack.python[:2]), "--color", "never", "--no-progress"),
            *(["--exclude-newer", self.index.before.isoformat()] if self.index.before else []),
        ]

    def parents(self, name: str) -> list[str]:
        """Name the packages of the last resolution that require one."""
        # All that it needs is in uv's cache by now.
        self._annotated = self._annotated or self._run("--annotation-style", "line", "--offline")
        line = re.search(rf"(?m)^{re.escape(name)}(?:==| @ )\S+.*?# via (.*)", self._annotated)
        return [each for each in line[1].strip().split(", ") if not each.startswith("-")] if line else []

    def _indexes(self) -> list[dict[str, object]]:
        """As for pixi, a name comes from the first index that has it."""
        transport, indexes = self.index.transport, []
        for source in self.index.order:
            url, login = split_login(transport.address(f"{source.url}/"))
            transport.logins |= {url: login} if login else {}
            indexes.append({"url": url, "default": source is self.index.order[-1], "cache-control": _ONE_SETTLING})
        return indexes

    def _run(self, *more: str) -> str:
        from uv import find_uv_bin

        environ = {
            name: value for name, value in process.without_clone(os.environ).items() if not name.startswith("UV_")
        }
        environ |= {"UV_CACHE_DIR": str(user_cache() / "uv"), "UV_PYTHON_DOWNLOADS": "never"}
        environ |= {"UV_NO_WRAP": "1", "UV_NATIVE_TLS": "1"}
        with netrc_variables(self.index.transport.logins) as logins:
            command = [find_uv_bin(), *self._command, *more]
            result = process.run(command, cwd=self.scratch, env=environ | logins, timeout=_TIMEOUT)
        if not result.ok:
            raise Unresolved(result.output)
        return result.output

    @cached_property
    def _python(self) -> Path:
        folder = self.scratch / "venv"
        venv.create(folder, symlinks=sys.platform != "win32")
        windows = sys.platform == "win32"
        site = sysconfig.get_path("purelib", "nt" if windows else "posix_prefix", {"base": str(folder)})
        Path(site, "no-builds.pth").write_text(_NO_BUILDS, encoding="utf-8")
        return folder / ("Scripts/python.exe" if windows else "bin/python")

    def _placeholder(self, name: str, release: str) -> Path:
        """Write an empty wheel, so that the index need not have that release."""
        stem = f"{name.replace('-', '_')}-{release}"
        path = self.scratch / f"{stem}-py3-none-any.whl"
        if not path.exists():
            with zipfile.ZipFile(path, "w") as wheel:
                wheel.writestr(
                    f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
                )
        return path


def _target(stack: Stack, glibc: Version) -> str:
    if stack.windows:
        return "x86_64-pc-windows-msvc"
    # uv knows 2.28, and each release from 2.31 to 2.40.
    minor = min(glibc[1], 40) if glibc >= (2, 31) else ASSUMED_GLIBC[1]
    return f"{'aarch64' if stack.platform == 'linux-aarch64' else 'x86_64'}-manylinux_2_{minor}"
