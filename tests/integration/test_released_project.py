"""A project that commit 0ca5685 made from the generated channels. It is never made again.

Its locks name a placeholder for conda-forge's host, which each test puts back.
"""

import shutil
from pathlib import Path

import pytest

from provisioner.resolve.catalog import channel_url
from tests.support import conda
from tests.support.cli import REPOSITORY
from tests.support.mirror import committed_files
from tests.support.released import with_this_machines_hashes
from tests.support.team import INSTALL, assert_whole, edit


@pytest.fixture
def released(tmp_path):
    root = shutil.copytree(REPOSITORY / "tests/fixtures/release-0.1", tmp_path / "released")
    for name in ("pixi.lock", "conda-lock.yml"):
        edit(root / name, "https://channels.invalid/conda-forge", channel_url("conda-forge"))
    return root


@pytest.fixture
def installable(released, channels):
    with_this_machines_hashes(released / "pixi.lock", channels)
    return released


def assert_toolkit(cuda_home):
    assert Path(cuda_home.strip(), "include/cuda_runtime.h").read_text() == "12.9"


def test_it_passes_check(user, released):
    assert user.provision("check", "--json", cwd=released, expect=0).causes == []


def test_it_installs_unchanged(user, installable):
    before = committed_files(installable)
    user.provision(*INSTALL, cwd=installable, expect=0)
    assert_whole(installable)
    assert_toolkit(user.provision("run", "printenv", "CUDA_HOME", cwd=installable, expect=0).stdout)
    assert committed_files(installable) == before


def test_it_installs_with_conda(user, installable):
    user.env |= conda.settings("micromamba", user.home)
    user.provision(*INSTALL, "--conda", "old", cwd=installable, expect=0)
    (active,) = conda.dumps(user.run(*conda.script("micromamba", "bash", "micromamba activate old", "dump"), cwd="/"))
    assert_toolkit(active["CUDA_HOME"])


def test_pixi_alone_activates_it(user, installable):
    assert_toolkit(user.pixi("run", "--locked", "home", cwd=installable, PYTHONPATH=None))


def test_an_update_keeps_all_of_it_and_its_format(user, installable):
    (installable / "requirements.txt").write_text("numpy\n")
    user.provision("update", "--gpu", "8.9", "--no-verify", cwd=installable, expect=0)
    manifest = (installable / "pixi.toml").read_text()
    for kept in ("format = 1", 'with = ["glm"]', 'tqdm = "*"', 'home = "printenv CUDA_HOME"'):
        assert kept in manifest
    assert "numpy" not in manifest
    assert not list(installable.glob("*.bak")) + list(installable.glob(".provision/**/*.bak"))
    user.provision("check", cwd=installable, expect=0)
    assert_toolkit(user.pixi("run", "--locked", "home", cwd=installable))
