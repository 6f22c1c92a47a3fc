"""A format 2 project that commit 9d2d66f made from the generated channels. It is never made again.

It has torch from wheels, requirements, an extension and a Dockerfile. Its locks name placeholders for the hosts.
"""

import shutil

import pytest

from provisioner.project.locked import Locked
from provisioner.project.project import project_in
from provisioner.resolve.catalog import channel_url
from provisioner.sources.index import default_index
from tests.support.cli import REPOSITORY
from tests.support.mirror import committed_files
from tests.support.released import needs_python_3_11, offer_packages, with_this_machines_hashes
from tests.support.team import INSTALL, assert_whole, edit

IMPORTS = ("python", "-B", "-c", "import lpips, plain, ops, torch.version as v; print(ops.value, v.cuda)")


@pytest.fixture
def released(tmp_path):
    root = shutil.copytree(REPOSITORY / "tests/fixtures/release-0.2", tmp_path / "released")
    for name in ("pixi.lock", "conda-lock.yml"):
        edit(root / name, "https://channels.invalid/conda-forge", channel_url("conda-forge"))
        edit(root / name, "https://index.invalid/simple", default_index().rstrip("/"))
    return root


@pytest.fixture
def installable(released, user, tmp_path):
    offer_packages(user, tmp_path)
    with_this_machines_hashes(released / "pixi.lock", user.mirror.folder)
    return released


def test_every_part_is_read(released):
    locked = Locked.read(project_in(released))
    settings, stack = locked.settings, locked.stack("linux-64")
    assert (settings.request.torch_from, settings.requirements, settings.exports) == ("wheels", True, ("docker",))
    assert [(extension.name, extension.source.path) for extension in settings.extensions] == [("ops", "ops")]
    assert (stack.cuda[:2], stack.torch, stack.python[:2]) == ((12, 8), (2, 10, 0), (3, 11))
    assert locked.lock.wheels["linux-64"]["plain"].version == "1.0"


def test_it_passes_check_until_a_requirement_changes(user, released):
    assert user.provision("check", "--json", cwd=released, expect=0).causes == []
    assert not user.mirror.requests
    edit(released / "requirements.txt", "plain==1.0", "plain==2.0")
    assert user.provision("check", "--json", cwd=released, expect=1).causes == ["stale-lock"]


@needs_python_3_11
@pytest.mark.slow
def test_it_installs_and_builds_unchanged(user, installable):
    before = committed_files(installable)
    for status in ("built", "current"):
        ran = user.provision(*INSTALL, "--json", cwd=installable, expect=0)
        assert [extension["status"] for extension in ran.json["extensions"]] == [status]
    assert_whole(installable)
    assert user.provision("run", *IMPORTS, cwd=installable, expect=0).stdout.split() == ["7", "12.8"]
    assert committed_files(installable) == before


@needs_python_3_11
@pytest.mark.slow
def test_an_update_keeps_all_of_it_and_its_format(user, installable):
    user.provision("update", "--gpu", "8.9", "--no-verify", "--build", cwd=installable, expect=0)
    manifest = (installable / "pixi.toml").read_text()
    for kept in ("format = 2", 'torch-from = "wheels"', 'path = "ops"', 'plain = "==1.0"', 'tqdm = ">=4.67"'):
        assert kept in manifest
    assert not [name for name in committed_files(installable) if ".bak" in name]
    assert "**/.git\n" in (installable / ".dockerignore").read_text()
    user.provision("check", cwd=installable, expect=0)
    assert user.provision("run", *IMPORTS, cwd=installable, expect=0).stdout.split() == ["7", "12.8"]
