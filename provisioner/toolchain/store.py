"""Find the toolchains in the user's cache, each a small pixi workspace, and pair one with a Python."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from provisioner.findings import errors
from provisioner.folders import user_cache
from provisioner.machine.python import Python
from provisioner.portable.activation import system
from provisioner.portable.plan import TOOLKIT_CHOICE, WINDOWS, Plan, Target, short_hash, write_if_changed
from provisioner.project.project import Project
from provisioner.rules.architectures import default_gpus
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.versions import version
from provisioner.sources.settings import pip_folder
from provisioner.state import content_digest, read_note, write_note
from provisioner.toolchain.variables import PIP_FOLDER, PIP_HOST, PIP_TARGET, Pairing

RECORD = "toolchain.json"


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    folder: Path
    platform: str
    source: str
    """Of nvcc: conda-forge, nvidia or system."""
    cuda: str
    gcc: str = ""
    glibc: str = ""
    serves: list[str]
    """The CUDA minors of the torch builds that it was chosen for."""
    packages: list[str]
    """Their names, and those of the -dev packages that an installed toolkit stands in for."""
    downloaded: list[str]
    """The folders in pixi's package cache that were fetched for it."""
    programs: list[str]
    """Its compilers, by their paths in the environment."""
    nvcc: str = ""
    """Set where all of it is the machine's own, and so nothing was installed."""
    compilers: list[str] = field(default_factory=list)
    """Such a toolchain's gcc and g++."""

    @property
    def prefix(self) -> Path:
        return prefix_in(self.folder)

    def with_torch(self, torch: Stack) -> Stack:
        """Return the stack that it makes with a Python's own."""
        stack = replace(torch, cuda=version(self.cuda), gcc=version(self.gcc), glibc=version(self.glibc))
        return stack if stack.gpus else replace(stack, gpus=default_gpus(stack))

    def save(self) -> None:
        draft = self.folder / f"{RECORD}.new"
        draft.write_text(json.dumps(asdict(self) | {"folder": str(self.folder)}, indent=2), encoding="utf-8")
        os.replace(draft, self.folder / RECORD)


def toolchains_folder() -> Path:
    return user_cache().resolve() / "toolchains"


def prefix_in(folder: Path) -> Path:
    return Project(folder / "pixi.toml").prefix


def read_record(folder: Path) -> Toolchain | None:
    with suppress(TypeError, KeyError):
        record = read_note(folder / RECORD)
        return Toolchain(**{**record, "folder": Path(record["folder"])})
    return None


def ready_in(folder: Path) -> Toolchain | None:
    """Return a folder's toolchain, or None if it is unfinished, has lost its compilers or has moved."""
    found = read_record(folder)
    whole = found and found.folder == folder and all((found.prefix / name).exists() for name in found.programs)
    return found if whole else None


def find_toolchains(torch: Stack, packages: Collection[str], source: str) -> Iterator[Toolchain]:
    """Yield the ready toolchains that can build for a torch, the smallest first. An empty `source` accepts any."""
    ready = filter(None, map(ready_in, sorted(toolchains_folder().glob("*"))))
    for toolchain in sorted(ready, key=lambda found: (found.source == "system", len(found.packages))):
        if (
            toolchain.platform == torch.platform
            and source in ("", toolchain.source)
            and torch.torch_cuda[:2] in map(version, toolchain.serves)
            and set(packages) <= set(toolchain.packages)
            and not errors(judge(toolchain.with_torch(torch)))
        ):
            yield toolchain


def torch_site(python: Python) -> Path:
    """Return the folder that holds torch. In a venv that sees the system's packages, pip may install elsewhere."""
    return python.torch.folder.parent if python.torch else Path(python.site)


def pair(python: Python, toolchain: Toolchain, plan: Plan, borrowed: str) -> Pairing:
    identity = ascii([python.prefix, python.version[:2], str(toolchain.folder)])
    # It holds the links, pip's constraints and the JIT builds.
    state = user_cache().resolve() / "pythons" / content_digest(identity, 12)
    # On Windows, a conda environment's DLLs are found through PATH.
    of_conda = system.path_folders(python.prefix) if python.kind == "conda" else []
    own, spare = [str(python.executable.parent), python.scripts, *of_conda], _spare_pip(state)
    nvcc = toolchain.nvcc or chosen_toolkit(toolchain)
    return Pairing(
        target=Target(plan, str(toolchain.prefix), nvcc, str(torch_site(python)), str(state), toolchain.compilers),
        python=str(python.executable),
        # An embedded Python's own pip.exe names the folder in which its makers packed it.
        programs=list(dict.fromkeys([spare, *own] if python.is_embedded else [*own, spare])),
        venv=python.prefix if python.kind == "venv" else "",
        include=python.include,
        borrowed=borrowed,
        libraries=os.path.join(python.prefix, "Library", "lib") if of_conda else "",
        embedded=python.is_embedded,
        pip=str(pip_folder()),
    )


def _spare_pip(state: Path) -> str:
    """Make a folder with a `pip` for a Python that has none. The next pip on PATH would change another Python."""
    if WINDOWS:
        script, text = "pip.cmd", f'@"%{PIP_HOST}%" "%{PIP_FOLDER}%" --python "%{PIP_TARGET}%" %*\n'
    else:
        script, text = "pip", f'#!/bin/sh\nexec "${PIP_HOST}" "${PIP_FOLDER}" --python "${PIP_TARGET}" "$@"\n'
    for name in (script, script.replace("pip", "pip3")):
        write_if_changed(str(state / "pip" / name), text)
        with suppress(OSError):
            (state / "pip" / name).chmod(0o755)
    return str(state / "pip")


def watched_files(python: Python, toolchain: Toolchain, borrowed: str) -> list[str]:
    """List the files whose change may change the pairing."""
    of_python = [python.executable, *python.path, torch_site(python) / "torch" / "version.py", python.include, borrowed]
    programs = [toolchain.prefix / name for name in toolchain.programs]
    return [*map(str, of_python), *map(str, programs), str(toolchain.folder / RECORD), _choice_file(toolchain)]


def choose_toolkit(toolchain: Toolchain, nvcc: str) -> None:
    """Remember --toolkit FOLDER, so that it has to be given only once."""
    write_note(_choice_file(toolchain), nvcc)


def chosen_toolkit(toolchain: Toolchain | None) -> str:
    """Return the nvcc that was named for a cached toolchain, or with None for the machine's own."""
    return os.environ.get("PROVISION_TOOLKIT") or read_note(_choice_file(toolchain)) or ""


def _choice_file(toolchain: Toolchain | None) -> str:
    own = user_cache() / "pythons" / f"{short_hash(TOOLKIT_CHOICE)}.json"
    return str(toolchain.folder / TOOLKIT_CHOICE if toolchain and not toolchain.nvcc else own)
