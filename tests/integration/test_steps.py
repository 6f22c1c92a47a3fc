"""The read, plan, lock and install steps, run again and again by one process."""

import sys

from provisioner import toml

ROUNDS = """
import os, sys
from provisioner.cli.terminal import Terminal
from provisioner.project.locked import Locked
from provisioner.project.project import find_project
from provisioner.requirements.repository import read_repository
from provisioner.workflows.context import Context, working_in
from provisioner.workflows.command_line import Change
from provisioner.workflows.dependencies import draft_with_packages
from provisioner.workflows.install import set_up
from provisioner.workflows.planning import open_catalog, plan_project
from provisioner.workflows.writing import lock_project

context, project = Context(reporter=Terminal(), verify=False), find_project()
with working_in(project):
    locked = Locked.read(project)
    for name in sys.argv[1:]:
        draft = draft_with_packages(locked, [name], None, context, Change())
        repository = read_repository(draft.manifest, draft.settings)
        catalog = open_catalog(draft, context, None, consent_fix="")
        plan = plan_project(draft, repository, catalog, context, lambda request, *more: "")
        assert name not in Locked.read(project).lock.packages["linux-64"]
        locked = lock_project(plan, context)
        set_up(locked, context)
os._exit(0)
"""


def test_each_round_adds_a_package_and_keeps_the_last(user, project):
    user.run(sys.executable, "-c", ROUNDS, "tqdm", "glm", cwd=project, CONDA_OVERRIDE_CUDA="13")
    dependencies = toml.loads((project / "pixi.toml").read_text())["dependencies"]
    for name in ("tqdm", "glm"):
        assert dependencies[name].startswith(">=")
        assert list(project.glob(f".pixi/envs/default/conda-meta/{name}-*.json"))
    user.provision("check", cwd=project, expect=0)
