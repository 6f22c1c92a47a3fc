"""provision wheel: the same build, handed over as files and not installed."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from provisioner.build.binaries import shared_architectures
from provisioner.build.distribute import LabelledWheel, label_wheel
from provisioner.build.request import WheelDir
from provisioner.build.several import build_all
from provisioner.build.variables import architectures
from provisioner.errors import BadInput, ProvisionError
from provisioner.extensions import Extension
from provisioner.portable.common import architecture_variables
from provisioner.rules.versions import version
from provisioner.workflows.build import Prepared
from provisioner.workflows.reporter import Reporter


def check_out_folder(out: Path) -> None:
    """Before the build, which takes minutes."""
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise BadInput(f"--out needs a folder, and {existing} is a file")


def make_wheels(
    prepared: Prepared, out: Path, reporter: Reporter
) -> Iterator[tuple[Extension, LabelledWheel | ProvisionError]]:
    """Build each wheel and label it. One that fails does not stop the others."""
    environment = prepared.environment
    assert environment and environment.expected
    stack = environment.expected
    if not (prepared.names_gpus or environment.variables.get("PROVISION_ARCHS")):
        environment = replace(environment, variables=_with_ptx(environment.variables))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="pv") as scratch:
        to = WheelDir(Path(scratch))
        for extension, built in build_all(environment, prepared.extensions, prepared.options, reporter.findings, to):
            try:
                if isinstance(built, ProvisionError):
                    raise built
                assert built.wheel
                yield extension, label_wheel(built.wheel, stack, out, shared_architectures(built.binaries))
            except ProvisionError as error:
                yield extension, error


def _with_ptx(variables: Mapping[str, str]) -> dict[str, str]:
    """Add PTX to the newest architecture, so that the wheel also runs on later GPUs."""
    listed = sorted(architectures(variables), key=version)
    newest = [entry.removesuffix("+PTX") + "+PTX" for entry in listed[-1:]]
    return {**variables, **(architecture_variables([*listed[:-1], *newest]) if listed else {})}
