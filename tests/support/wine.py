"""Running the activation scripts in the Wine lab, in a project with a stand-in environment."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from provisioner.portable.plan import Plan
from provisioner.project.generated import activation_files
from tests.support.visual_studio import Machine, put

LAB = Path(os.environ.get("PROVISION_TEST_WINE") or "no-lab").absolute()
DRIVE_C = LAB / "prefix" / "drive_c"

CUDA_11_8 = Plan(
    cuda="11.8",
    torch="2.5.1",
    toolkit="environment",
    architectures=["8.6"],
    msvc_min="14.20",
    msvc_max="14.39",
    nvcc_flags=("-DWIN32_LEAN_AND_MEAN",),
    cl_flags=("/DWIN32_LEAN_AND_MEAN",),
)

# Where each kind of package puts the toolkit, its link libraries, and Thrust.
LAYOUTS = {
    "conda-forge 12": ("Library", "lib", "include/targets/x64"),
    "conda-forge 13": ("Library", "lib/x64", "include/targets/x64/cccl"),
    "nvidia": (".", "Lib/x64", "include"),
    "installer": (".", "lib/x64", "include/cccl"),
}

# Wine sets some variables afresh and garbles other text than ASCII in a script, so a Python starts each shell.
_START = """
import json, os, subprocess, sys
command, variables = json.load(open("start.json"))
sys.exit(subprocess.call(command, env={**os.environ, **variables}))
"""
_DUMP = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1] + '.json', 'w'))"


def win(path):
    return "Z:" + str(path).replace("/", "\\")


def link_all(source, folder, skip=()):
    folder.mkdir(parents=True, exist_ok=True)
    for each in source.iterdir():
        if each.name not in skip and not (folder / each.name).exists():
            (folder / each.name).symlink_to(each)


def make_toolkit(base, layout):
    """The lab's real nvcc.exe, in that layout."""
    root, lib, thrust = LAYOUTS[layout]
    link_all(DRIVE_C / "cuda" / "bin", base / root / "bin", skip=("nvcc.exe",))
    shutil.copy(DRIVE_C / "cuda" / "bin" / "nvcc.exe", base / root / "bin")
    for name in ("include/cuda_runtime.h", f"{lib}/cudart.lib", f"{thrust}/thrust/version.h"):
        put(base / root / name)


def make_environment(prefix, layout):
    """The lab's Python with a site-packages of its own, and a toolkit."""
    link_all(DRIVE_C / "py", prefix, skip=("Lib", "Library", "Scripts", "conda-meta", "etc", "include", "bin"))
    link_all(DRIVE_C / "py" / "Lib", prefix / "Lib", skip=("site-packages",))
    link_all(DRIVE_C / "py" / "Library" / "bin", prefix / "Library" / "bin")
    (prefix / "Lib" / "site-packages").mkdir()
    put(prefix / "conda-meta" / "pytorch-2.5.1-0.json")
    put(prefix / "Library" / "include" / "cudnn.h")
    if layout:
        make_toolkit(prefix, layout)


@dataclass
class Session:
    output: str
    states: dict
    """The variables at each `dump NAME` line."""

    def __getitem__(self, name):
        return self.states[name]


class Project:
    def __init__(self, root, plan=CUDA_11_8, layout="nvidia", name="project", prefix=None):
        self.machine = Machine(root / "machine")
        self.folder = root / name
        self.prefix = prefix or self.folder / ".pixi" / "envs" / "default"
        self.temp = self.folder / "temp"
        self.temp.mkdir(parents=True)
        make_environment(self.prefix, layout)
        for path, text in activation_files({"win-64": plan}).items():
            put(self.folder / path, text)
        put(self.folder / "dump.py", _DUMP)
        put(self.folder / "start.py", _START)

    def cmd(self, *lines, options=(), **variables):
        dumps = (line.replace("dump ", r"C:\py\python.exe -I -S dump.py ") for line in lines)
        put(self.folder / "session.bat", "".join(f"@{line}\n" for line in dumps))
        return self._run([LAB / "bin" / "wine"], ["cmd", *options, "/c", "session.bat"], variables)

    def powershell(self, *lines, **variables):
        dumps = [line.replace("dump ", r"C:\py\python.exe -I -S dump.py ") for line in lines]
        strict = ["Set-StrictMode -Version Latest", "$ErrorActionPreference = 'Stop'"]
        setting = [f"${{env:{name}}} = '{value}'" for name, value in self._variables(variables).items()]
        put(self.folder / "session.ps1", "\n".join([*setting, *strict, *dumps, ""]))
        return self._finish([LAB / "bin" / "winpwsh", "-File", "session.ps1"])

    def python(self, *arguments, **variables):
        """The environment's Python, started as an editor starts it."""
        return self._run([LAB / "bin" / "wine"], [win(self.prefix / "python.exe"), *arguments], variables)

    def _variables(self, variables):
        machine = {name: win(value) for name, value in self.machine.variables.items()}
        return {**machine, "PATH": r"C:\windows\system32;C:\windows", "TEMP": win(self.temp), **variables}

    def _run(self, wine, command, variables):
        put(self.folder / "start.json", json.dumps([command, self._variables(variables)]))
        return self._finish([*wine, r"C:\py\python.exe", "-I", "-S", "start.py"])

    def _finish(self, command):
        # Wine passes the host's variables on, and a file in place of a pipe keeps its services from holding that open.
        host = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ} | {"TERM": "dumb"}
        log = self.folder / "session.log"
        with log.open("wb") as file:
            done = subprocess.run(
                command, cwd=self.folder, env=host, stdin=subprocess.DEVNULL, stdout=file, stderr=file, timeout=300
            )
        output = log.read_text(errors="replace")
        assert done.returncode == 0, output
        (self.folder / "start.json").unlink(missing_ok=True)
        states = {}
        for path in self.folder.glob("*.json"):
            states[path.stem] = json.loads(path.read_text())
            path.unlink()
        return Session(output, states)
