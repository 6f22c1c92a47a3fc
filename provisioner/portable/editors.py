"""A start-up hook for editors and notebooks, which run the environment's Python without activating it."""

from __future__ import annotations

import os

from .changes import Changes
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
"""


def as_literal(target: Target, changes: Changes, path_folders: list[str]) -> str:
    paths = {**changes.paths, "PATH": [*changes.paths.get("PATH", []), *path_folders]}
    return ascii(({**changes.values, "CONDA_PREFIX": target.prefix}, paths, changes.flags))


def write_hook(target: Target, changes: Changes, path_folders: list[str], more: str = "") -> None:
    """`more` is code that may replace the changes when the hook runs."""
    if os.path.isdir(target.site):
        text = _HOOK.format(prefix=ascii(target.prefix), lasting=as_literal(target, changes, path_folders), more=more)
        write_if_changed(os.path.join(target.site, "_provision_activation.py"), text)
        # A moved environment keeps its hook until the next activation, and must not apply it.
        guard = f"import os, sys; os.path.isdir({target.state!a}) and __import__('_provision_activation')\n"
        write_if_changed(os.path.join(target.site, "provision.pth"), guard)
