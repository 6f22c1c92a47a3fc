"""Find a Python, and describe it and the packages in it."""

import glob
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from provisioner import process
from provisioner.errors import BadInput
from provisioner.machine.environment import is_embedded
from provisioner.machine.probe import ImportResult, run_probe
from provisioner.machine.programs import locate
from provisioner.machine.torch import Torch, describe_torch
from provisioner.portable.plan import WINDOWS, host_platform
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import Version, cuda_version

_INSIDE = ("Scripts/python.exe", "python.exe") if sys.platform == "win32" else ("bin/python", "bin/python3", "python")
TIMEOUT = 60
_RECORD = re.compile(r"([^-]+)-([0-9][^-]*?)(?:-py[0-9.]+)?\.(?:dist|egg)-info")
_PIN = re.compile(r"Requires-Dist: torch *\(?== *([0-9][0-9.]*[0-9])(?![.*0-9])[^;]*")


def _default_python() -> Path:
    first = next(_pythons_on_path(), None)
    # Launchers such as uvx put provision's own environment first on PATH.
    if first is None or Path(first).parent == Path(sys.executable).parent:
        activated = (
            _python_inside(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)
        )
        first = next(filter(None, activated), first)
    return Path(os.path.abspath(first or sys.executable))


def _pythons_on_path() -> Iterator[str]:
    for folder in filter(os.path.isabs, (folder.strip('"') for folder in os.get_exec_path())):
        for name in ("python.exe", "python.bat") if sys.platform == "win32" else ("python", "python3"):
            if found := shutil.which(os.path.join(folder, name)):
                yield found


def _python_inside(folder: str) -> str | None:
    return next(filter(None, (shutil.which(os.path.join(folder, name)) for name in _INSIDE)), None)


def inactive_venv() -> Path | None:
    """Find the .venv with torch that uv would use here. It is not run, since it could have come with a clone."""
    name = os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    venv = next(
        (each / name for each in (Path.cwd(), *Path.cwd().parents) if (each / name / "pyvenv.cfg").is_file()), None
    )
    has_torch = venv and any(any(venv.glob(f"{lib}/site-packages/torch/version.py")) for lib in ("Lib", "lib/*"))
    python = _python_inside(str(venv)) if has_torch else None
    return Path(python) if python else None


def may_write(folder: Path) -> bool:
    if sys.platform != "win32":
        return os.access(folder, os.W_OK)
    else:
        import _winapi

        # os.access ignores access lists there. Opening the folder with the right to add a file checks them.
        add_file, share_all, open_folder = 0x2, 0x7, 0x02000000
        try:
            handle = _winapi.CreateFile(str(folder), add_file, share_all, 0, _winapi.OPEN_EXISTING, open_folder, 0)
        except OSError as error:
            return not isinstance(error, PermissionError)
        _winapi.CloseHandle(handle)
        return True


@dataclass(frozen=True, kw_only=True)
class Devices:
    """What the driver's library tells a CUDA program that this Python starts."""

    gpus: tuple[Gpu, ...] = ()
    """In CUDA's order, without those that CUDA_VISIBLE_DEVICES hides."""
    status: int | None = None
    """The driver's answer on being started, or None where there is no driver."""
    cuda: Version = ()


@dataclass(frozen=True, kw_only=True)
class Python:
    executable: Path
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The variables as that Python has them, after its start-up hooks."""
    version: Version = ()
    """Empty, like all that follows, where it hung on starting."""
    prefix: str = ""
    base_prefix: str = ""
    include: str = ""
    """Where Python.h belongs."""
    site: str = ""
    """Where pip installs a compiled package."""
    scripts: str = ""
    stdlib: str = ""
    extension_suffix: str = ""
    """Such as .cpython-312-x86_64-linux-gnu.so."""
    path: tuple[str, ...] = ()
    torch: Torch | None = None
    devices: Devices = Devices()
    """Known only where they were asked for."""
    stopped: str = ""
    """How the probe ended, if it crashed or hung."""
    stopped_in_driver: bool = False
    timed_out: bool = False
    output: str = ""
    """What it printed besides its answers."""

    @property
    def kind(self) -> str:
        if not self.prefix:
            return ""
        if os.path.isdir(os.path.join(self.prefix, "conda-meta")):
            return "conda"
        return "system" if self.prefix == self.base_prefix else "venv"

    @property
    def stack(self) -> Stack:
        """The parts of a stack that this Python and its torch fix."""
        torch = self.torch or Torch(folder=Path())
        return Stack(
            platform=host_platform(),
            python=self.version,
            torch=torch.version,
            torch_cuda=torch.cuda,
            torch_cpu_only=torch.cpu_only,
            torch_origin=torch.origin,
            torch_architectures=torch.architectures,
        )

    def torch_older_than(self, release: Version) -> bool:
        """Return whether torch is installed, and known to be older than a release."""
        return self.torch is not None and () < self.torch.version < release

    @property
    def nvidia_wheels(self) -> list[Path]:
        """The folders of NVIDIA's wheels, each with its include/ and lib/: one to a library, or nvidia/cu13."""
        return [
            folder for site in self.path for folder in sorted(Path(site, "nvidia").glob("[!_]*")) if folder.is_dir()
        ]

    @property
    def wheel_includes(self) -> list[Path]:
        return [folder / "include" for folder in self.nvidia_wheels if (folder / "include").is_dir()]

    @property
    def free_threaded(self) -> bool:
        return bool(re.search(r"(?:cpython-|cp)[0-9]+t", self.extension_suffix))

    @property
    def has_headers(self) -> bool:
        return os.path.isfile(os.path.join(self.include, "Python.h"))

    @property
    def library_name(self) -> str:
        """What an extension links to on Windows."""
        return f"python{''.join(map(str, self.version[:2]))}.lib"

    @property
    def has_library(self) -> bool:
        """True outside Windows, where an extension links to none."""
        return not WINDOWS or os.path.isfile(os.path.join(self.base_prefix, "libs", self.library_name))

    @property
    def is_embedded(self) -> bool:
        return is_embedded(self.executable)

    @property
    def externally_managed(self) -> bool:
        """Whether its owner, such as Debian or uv, forbids pip to change it (PEP 668)."""
        return self.prefix == self.base_prefix and os.path.isfile(os.path.join(self.stdlib, "EXTERNALLY-MANAGED"))

    @property
    def writable(self) -> bool:
        """Whether this user can install into `site`. Nothing is written to find out."""
        site = Path(self.site)
        return may_write(next(folder for folder in (site, *site.parents) if folder.exists()))


def read_python(python: Path, environ: Mapping[str, str] = os.environ, *, devices: bool = False) -> Python:
    """Describe a Python and its torch, without the seconds that importing torch takes.

    `devices` asks the driver too. A command that only reads passes `environ` through `process.without_clone` first.
    """
    found = _describe(python, environ, ["--devices"] if devices else [], TIMEOUT, None)
    if not found.version:
        raise _not_python(f"{python} {found.stopped}", found.output[-1000:])
    return found


def probe_python(
    python: Path,
    environ: Mapping[str, str],
    *,
    timeout: float = TIMEOUT,
    on_start: Callable[[Python], None] | None = None,
) -> Python:
    """Describe a Python and import its torch. `on_start` gets what `read_python` gives, while the import runs."""
    return _describe(python, environ, ["--torch"], timeout, on_start)


def _describe(
    python: Path,
    environ: Mapping[str, str],
    questions: list[str],
    timeout: float,
    on_start: Callable[[Python], None] | None,
) -> Python:
    def on_answer(answer: Mapping[str, Any]) -> None:
        if on_start and "python" in answer:
            on_start(_python_from(python, answer, {}))

    run = run_probe(python, ["--describe", *questions], environ, timeout=timeout, flags=["-B"], on_answer=on_answer)
    if not run.facts and not run.timed_out:
        raise _not_python(f"{python} does not run as Python 3.6 or newer", run.output[-1000:])
    described = _python_from(python, {"environ": environ, **run.facts}, run.imports)
    return replace(described, stopped=run.stopped, timed_out=run.timed_out, output=run.output)


def find_python(text: str | None) -> Path:
    """Find a Python by its name, its path or its environment's folder; for None, the one that the user would run.

    Links stay as they are: a venv's python is a link, and its target knows nothing of the venv.
    """
    if text is None:
        return _default_python()
    given = os.path.expanduser(text.strip().strip('"'))
    found = (locate(given, os.environ) or _python_inside(given)) if given else None
    if not found:
        why = "has no Python in it" if os.path.isdir(given) else "is not a program"
        raise _not_python(f"{text!r} {why if os.path.exists(given) else 'was not found'}")
    if not Path(found).name.lower().startswith("python"):
        answer = process.run([found, "-S", "-B", "-c", "print(6 * 7)"], timeout=TIMEOUT)
        if answer.output.strip() != "42":
            raise _not_python(f"{found} is not a Python")
    return Path(os.path.abspath(found))


def _not_python(summary: str, evidence: str = "") -> BadInput:
    return BadInput(summary, evidence=evidence, fix="give --python a Python program, or an environment's folder")


def _python_from(executable: Path, facts: Mapping[str, Any], imports: Mapping[str, ImportResult]) -> Python:
    torch, devices = facts.get("torch_folder"), facts.get("devices")
    return Python(
        stopped_in_driver=facts.get("in_driver", False),
        executable=executable,
        environ=facts["environ"],
        version=tuple(facts.get("python", ())),
        prefix=facts.get("prefix", ""),
        base_prefix=facts.get("base_prefix", ""),
        include=facts.get("include", ""),
        site=facts.get("site", ""),
        scripts=facts.get("scripts", ""),
        stdlib=facts.get("stdlib", ""),
        extension_suffix=facts.get("extension_suffix") or "",
        path=tuple(facts.get("path", ())),
        torch=describe_torch(Path(torch), Path(facts["prefix"]), facts, imports) if torch else None,
        devices=_devices(**devices) if devices else Devices(),
    )


def _devices(gpus: list[tuple[str, list[int]]], status: int, cuda: int) -> Devices:
    return Devices(
        gpus=tuple(Gpu(name=name, capability=tuple(capability)) for name, capability in gpus),
        status=status,
        cuda=cuda_version(cuda),
    )


@dataclass(frozen=True, kw_only=True)
class InstalledPackage:
    release: str
    """With its local part, which is where a wheel says what it was built for: 2.1.2+pt21cu118."""
    torch_pin: str = ""
    """The one torch that it asks for."""


def installed_packages(python: Python) -> dict[str, InstalledPackage]:
    """Return the packages by lower-case name, with dashes. Of two copies, the one that Python imports counts."""
    found: dict[str, InstalledPackage] = {}
    for name, package in _records(python):
        found.setdefault(name, package)
    for record in Path(python.prefix).glob("conda-meta/mkl-[0-9]*.json"):
        found["mkl"] = InstalledPackage(release=record.name.split("-")[1])
    return found


def _records(python: Python) -> Iterator[tuple[str, InstalledPackage]]:
    for folder in python.path:
        for name in sorted(glob.glob("*-info", root_dir=folder)):
            if match := _RECORD.fullmatch(name):
                pin = _torch_pin(Path(folder, name))
                yield match[1].lower().replace("_", "-"), InstalledPackage(release=match[2], torch_pin=pin)


def _torch_pin(record: Path) -> str:
    with suppress(OSError), (record / "METADATA").open(encoding="latin-1") as lines:
        for line in takewhile(str.strip, lines):
            if match := _PIN.fullmatch(line.strip()):
                return match[1]
    return ""
