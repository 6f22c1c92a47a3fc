"""Examine a Python of the user's, by its files and by importing."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from provisioner.checks.extensions import lacks_headers_for_triton, misfits
from provisioner.extensions.requirements import allows_installed
from provisioner.machine.binaries import is_python_module
from provisioner.machine.environment import existing_environment
from provisioner.machine.extensions import InstalledExtension, find_extensions
from provisioner.machine.installation import Installation
from provisioner.machine.python import Python
from provisioner.rules.binary_fit import Misfit
from provisioner.rules.known_packages import known_packages
from provisioner.rules.requirement_syntax import parse_requirements
from provisioner.rules.stack import COMPANIONS, Stack
from provisioner.rules.torch import caps
from provisioner.rules.versions import dotted, version
from provisioner.workflows.probing import Probed, Prober

HEADERS = "Python's headers"


@dataclass(frozen=True, kw_only=True)
class Examined:
    python: Python
    stack: Stack
    installed: Installation
    extensions: dict[str, InstalledExtension]
    misfits: dict[str, Misfit]
    probed: Probed[Prober]
    """Of torch, of each extension by its name, and of the entry points."""

    @property
    def broken(self) -> dict[str, str]:
        """What does not work, with the reason."""
        failing = {each.path: each.why for each in self.probed.verdicts if each.status == "fails"}
        headers = {HEADERS: "Triton needs them"} if lacks_headers_for_triton(self.python) else {}
        return failing | {name: misfit.reason for name, misfit in self.misfits.items()} | headers

    def gains_on(self, before: "Examined") -> bool:
        """Tell whether something works that did not: a whole entry point or extension, or one statement of one."""
        return bool(before.broken.keys() - self.broken.keys()) or self._failing_statements < before._failing_statements

    @property
    def _failing_statements(self) -> int:
        runs = (started for name, (_, started) in self.probed.runs.items() if name in self.broken)
        return sum(not fault.lacks for started in runs for fault in started.faults)


def examine(python: Python, stack: Stack, entry_points: Sequence[str], root: Path, log: Path) -> Examined:
    installed = Installation.of(python)
    extensions = {each.name: each for each in find_extensions(python, installed)}
    wrong = misfits(python, list(extensions.values()), stack)
    environment = existing_environment(python.executable, os.environ)
    prober = Prober(root=root, log=log, activate=lambda: environment, may_compile=False)
    imports = {"torch": ["import torch"]} if python.torch else {}
    imports |= dict(_unspoken_faults(installed, stack)) if python.torch else {}
    imports |= {name: lines for name, each in extensions.items() if name not in wrong and (lines := _imports_of(each))}
    # From a neutral folder, where no clone's sources hide an installed package. Most Pythons pass in one process.
    starts = {name: replace(prober.start_of(lines), folder=python.prefix, path=()) for name, lines in imports.items()}
    steps = [step for start in starts.values() for step in start.steps]
    passed = not starts or not prober.run(replace(next(iter(starts.values())), steps=steps)).faults
    probed = prober.probe_each(entry_points, {} if passed else starts)
    return Examined(
        python=python, stack=stack, installed=installed, extensions=extensions, misfits=wrong, probed=probed
    )


def _unspoken_faults(installed: Installation, stack: Stack) -> Iterator[tuple[str, list[str]]]:
    """Yield statements that raise where an import only warns, if the versions suggest that they will."""
    numpy, transformers = version(installed.versions.get("numpy", "")), installed.distributions.get("transformers")
    if any(cap.package == "numpy" and numpy >= cap.below for cap in caps(stack)):
        yield "torch's NumPy interface", ["import torch", "torch.zeros(1).numpy()"]
    needs = parse_requirements(transformers.requires or ()) if transformers else []
    if any(each.name == "torch" and not allows_installed(each, dotted(stack.torch)) for each in needs):
        yield "transformers with torch", ["from transformers import utils", "utils.requires_backends(int, ['torch'])"]


def _imports_of(extension: InstalledExtension) -> list[str]:
    """Return the statements that load it: its package, and one compiled module. Two may bind the same C++ type."""
    row = known_packages().special(extension.name)
    if row and row.loads:
        return [f"import {row.loads}"]
    compiled = [
        facts.module for path, facts in extension.binaries.items() if facts.torch_symbols and is_python_module(path)
    ]
    compiled.sort(key=lambda module: not (row and fnmatchcase(module, row.kernels)))
    likely = (
        *(row.modules[:1] if row else ()),
        extension.name.replace("-", "_"),
        *(each.split(".")[0] for each in compiled),
    )
    package = (
        [name for name in likely if name in extension.modules][:1]
        if row or compiled or extension.name in COMPANIONS
        else []
    )
    # torchaudio has modules that load only after others, and only where the system has SoX or FFmpeg.
    modules = package if extension.name in COMPANIONS else [*package, *compiled[:1]]
    return ["import importlib, torch", *(f"importlib.import_module({name!r})" for name in modules)] if modules else []
