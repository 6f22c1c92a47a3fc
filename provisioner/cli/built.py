"""Showing what a build gave."""

from typing import Any

from provisioner.cli import output
from provisioner.extensions.request import Binary, Built

_LOADING = {
    "loaded": "loads",
    "loaded-with-stub": "loads with a stub of the NVIDIA driver, which this machine lacks",
    "failed": "does not load, and is not one of the modules that were compiled",
    "needs-driver": "loading skipped: it needs the NVIDIA driver",
}


def show_built(built: Built) -> None:
    package = f"{built.name} {built.version}"
    if built.status == "current":
        output.say(f"{package} is current")
        return
    output.say(f"installed {package}" + ", editable" * built.editable + ", from the store" * (built.status == "stored"))
    for binary in built.binaries:
        output.say(f"  {binary.module}: {_LOADING[binary.loading]}; {_device_code(binary)}")


def built_entry(built: Built) -> dict[str, Any]:
    """For --json."""
    return {
        "name": built.name,
        "version": built.version,
        "status": built.status,
        "editable": built.editable,
        "jobs": built.jobs,
        "binaries": [
            {
                "module": binary.module,
                "path": str(binary.path),
                "loading": binary.loading,
                "architectures": binary.architectures,
            }
            for binary in built.binaries
        ],
    }


def _device_code(binary: Binary) -> str:
    if binary.architectures is None:
        return "has device code, which no cuobjdump could list"
    return f"device code for {', '.join(binary.architectures)}" if binary.architectures else "no device code"
