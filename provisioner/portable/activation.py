"""Turn the variables of a shell into those of the activated environment."""

from __future__ import annotations

import os
import sys
from typing import Mapping

from .changes import CAUSE, PROBLEM, WARNING, Changes, apply, difference
from .common import NVCC_VARIABLES, SEARCH_PATHS
from .plan import Problem, Target, load_target
from .torch_pin import PIN_TORCH

if sys.platform == "win32":
    from . import windows as system
else:
    from . import linux as system

__all__ = ["CAUSE", "PROBLEM", "activated", "main", "system", "with_changes"]

# A user's settings for one shell, which the editors' hook must not keep.
_ONE_SHELL = ("PROVISION_ARCHS", "PROVISION_CCACHE", "CCACHE_SLOPPINESS", *NVCC_VARIABLES)


def activated(target: Target, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with the stack activated. PROVISION_PROBLEM says why, if it will not be able to build."""
    base = system.leave(environ)
    inside = os.path.realpath(base.get("CONDA_PREFIX") or os.devnull) == os.path.realpath(target.prefix)
    entered = base if inside else system.enter(target.prefix, base)
    lasting = {name: value for name, value in entered.items() if name not in (*_ONE_SHELL, *SEARCH_PATHS, PIN_TORCH)}
    return with_changes(*system.activate(target, base, entered, lasting))


def with_changes(changes: Changes, environ: Mapping[str, str]) -> dict[str, str]:
    changes.values[PROBLEM] = "; ".join(map(str, changes.problems))
    changes.values[CAUSE] = changes.problems[0].cause if changes.problems else ""
    return apply(changes, environ)


def main(folder: str, arguments: list[str]) -> None:
    """Print the commands that activate (`SHELL PREFIX`) or deactivate (`SHELL --undo`)."""
    (shell, prefix), before = arguments[:2], os.environ
    try:
        after = system.leave(before) if prefix == "--undo" else activated(load_target(folder, prefix, before), before)
    except Problem as problem:
        after = {**before, PROBLEM: str(problem), CAUSE: problem.cause}
    for name in (PROBLEM, WARNING):
        if after.get(name):
            sys.stderr.write(f"provision: {after[name]}\n")
    system.tell_shell(shell, difference(before, after))
