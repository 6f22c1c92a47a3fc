"""A start-up hook for editors and notebooks, which run the environment's Python without activating it."""

from __future__ import annotations

import os

from .changes import Changes, apply
from .common import NVCC_VARIABLES
from .plan import Target, write_if_changed

# Everything is worked out beforehand, so that starting Python costs a few assignments.
_HOOK = """\
# Written by provision on each activation. It gives a Python that was started without one the same variables.
import os, site, sys

# What `pip install --user` gave another Python of this version would come before the lock's packages.
sys.path[:] = [folder for folder in sys.path if folder != site.USER_SITE]
site.ENABLE_USER_SITE = False
if os.environ.get("PROVISION_PREFIX") != {prefix}:
    values, paths, flags = {lasting}
{more}\
    for name, value in values.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
    for name, folders in paths.items():
        os.environ[name] = os.pathsep.join(filter(None, [*folders, os.environ.get(name)]))
    for name, words in flags.items():
        if not (name.endswith("CONSTRAINT") and os.environ.get("PROVISION_PIN_TORCH") == "0"):
            os.environ[name] = " ".join(filter(None, [os.environ.get(name), *words]))
# torch's JIT builds do not notice nvcc's variables, which may have been set since activation.
given, jit = [os.environ.get(name, "") for name in {names}], os.environ.get("TORCH_EXTENSIONS_DIR", "")
if jit.startswith({state}):
    mark = "" if given == {usual} else "~%08x" % __import__("zlib").crc32(ascii(given).encode())
    os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(os.path.dirname(jit), os.path.basename(jit)[:8] + mark)
"""


def as_literal(target: Target, changes: Changes, path_folders: list[str]) -> str:
    paths = {**changes.paths, "PATH": [*changes.paths.get("PATH", []), *path_folders]}
    return ascii(({**changes.values, "CONDA_PREFIX": target.prefix}, paths, changes.flags))


def write_hook(target: Target, changes: Changes, path_folders: list[str], more: str = "") -> None:
    """Write the hook into site-packages. `more` is code that may replace the changes when the hook runs."""
    if os.path.isdir(target.site):
        usual = [apply(changes, {}).get(name, "") for name in NVCC_VARIABLES]
        texts = {"prefix": target.prefix, "state": target.state, "names": NVCC_VARIABLES, "usual": usual}
        literals = {name: ascii(value) for name, value in texts.items()}
        text = _HOOK.format(lasting=as_literal(target, changes, path_folders), more=more, **literals)
        write_if_changed(os.path.join(target.site, "_provision_activation.py"), text)
        # A moved environment keeps its hook until the next activation, and must not apply it.
        guard = f"import os, sys; os.path.isdir({target.state!a}) and __import__('_provision_activation')\n"
        if target.plan.ported:
            with open(os.path.join(os.path.dirname(__file__), "restoring.py"), encoding="utf-8") as file:
                text = f"{file.read()}\n\ninstall({target.plan.restored!a})\n"
            write_if_changed(os.path.join(target.site, "_provision_restoring.py"), text)
            guard += "import _provision_restoring\n"
        write_if_changed(os.path.join(target.site, "provision.pth"), guard)
