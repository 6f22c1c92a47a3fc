"""A project whose torch comes from a stand-in for PyTorch's index: install, repair, check and export."""

import shutil
import sys
import zipfile
from pathlib import Path

import pip
import pytest
import yaml

from provisioner.pixi.runner import HAS_OFFLINE_MODE, pixi_version
from tests.support import conda
from tests.support.mirror import committed_files
from tests.support.packages import SITE
from tests.support.packages_wheels import LINUX, Wheel, publish_wheels, pytorch_wheels
from tests.support.team import INSTALL, PREFIX

pytestmark = pytest.mark.slow

# The generated packages' Python is the one that runs the tests, and pip looks at a wheel's tag.
MAJOR, MINOR = sys.version_info[:2]
TORCH = "/whl/cu126/torch/torch-2.10.1+cu126"


@pytest.fixture
def project(user, folder, tmp_path):
    shared, user.mirror.folder = user.mirror.folder, tmp_path / "channels"
    shutil.copytree(shared / "whl/cu126", user.mirror.folder / "whl/cu126")
    for name in ("conda-forge", "simple"):
        (user.mirror.folder / name).symlink_to(shared / name)
    older = next(pytorch_wheels("cu126"))
    torch = Wheel("torch", "2.10.1+cu126", f"cp{MAJOR}{MINOR}-cp{MAJOR}{MINOR}-{LINUX}", older.requires, "12.6")
    publish_wheels(user.mirror.folder / "whl/cu126", [torch])
    stack = ("--cuda", "12.6", "--torch", "2.10.1", "--python", f"{MAJOR}.{MINOR}", "--torch-from", "wheels")
    user.provision("create", *stack, "--gpu", "8.6", "--yes", "--no-install", cwd=folder, expect=0)
    user.mirror.requests.clear()
    return folder


def test_install_counts_the_wheels_and_then_works_offline_and_repairs_them(user, project):
    before = committed_files(project)
    user.provision(*INSTALL, "--offline", cwd=project, expect=5)
    assert not user.mirror.requests

    user.mirror.sizes[TORCH] = 10**15
    assert "GB is needed" in user.provision(*INSTALL, cwd=project, expect=5).stderr
    user.mirror.sizes[TORCH] = 3_000_000
    assert f"{user.mirror.url}whl for {user.torch_index}" in user.provision(*INSTALL, cwd=project, expect=0).stderr

    site = project / PREFIX / SITE
    (site / "torch/version.py").unlink()
    assert "repairing torch" in user.provision(*INSTALL, "--repair", cwd=project, expect=0).stderr
    assert "2.10.1+cu126" in (site / "torch/version.py").read_text()

    user.mirror.requests.clear()
    shutil.rmtree(next(site.glob("numpy-*.dist-info")))
    assert "installing 1 package," in user.provision(*INSTALL, "--offline", cwd=project, expect=0).stderr
    shutil.rmtree(next(site.glob("numpy-*.dist-info")))
    shutil.rmtree(next(site.glob("torch-*.dist-info")))
    # Its own index is the one thing that an older pixi asks again.
    user.provision(
        *INSTALL, "--offline", cwd=project, expect=5 if pixi_version(user.pixi_program) < HAS_OFFLINE_MODE else 0
    )
    shutil.rmtree(project / ".pixi")
    shutil.rmtree(user.home / "cache/uv-cache")
    assert "numpy" in user.provision(*INSTALL, "--offline", cwd=project, expect=5).stderr
    assert not user.mirror.requests
    assert committed_files(project) == before


def test_a_wheel_that_was_replaced_on_its_index_is_refused(user, project):
    (wheel,) = user.mirror.folder.glob("whl/cu126/torch/torch-2.10.1+cu126*.whl")
    locked = wheel.read_bytes()
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("torch/planted.py", "")
    refused = user.provision(*INSTALL, "--json", cwd=project, expect=5)
    assert refused.causes == ["hash-mismatch"] and "torch" in refused.stderr
    assert not (project / PREFIX / SITE / "torch").exists()

    wheel.unlink()
    assert user.provision(*INSTALL, "--json", cwd=project, expect=5).causes == ["network"]

    wheel.write_bytes(locked)
    user.provision(*INSTALL, cwd=project, expect=0)
    assert not (project / PREFIX / SITE / "torch/planted.py").exists()
    shutil.rmtree(next((project / PREFIX / SITE).glob("numpy-*.dist-info")))
    user.mirror.requests.clear()
    user.provision(*INSTALL, cwd=project, expect=0)
    assert not user.mirror.requests


def test_a_damaged_copy_in_the_cache_is_replaced_and_nothing_else_there(user, project):
    user.provision(*INSTALL, cwd=project, expect=0)
    cache = user.home / "cache/uv-cache"
    (cache / "mine.txt").write_text("kept")
    for folder in (project / PREFIX / SITE, *cache.glob("archive-*/*")):
        (folder / "torch/version.py").unlink(missing_ok=True)
    user.provision(*INSTALL, "--repair", cwd=project, expect=0)
    assert "2.10.1+cu126" in (project / PREFIX / SITE / "torch/version.py").read_text()
    assert (cache / "mine.txt").exists() and list(cache.glob("archive-*/*/numpy"))


def test_the_exports_hold_the_very_wheel_and_follow_a_plain_pixi_add(user, project):
    for kind in ("docker", "github"):
        user.provision("export", kind, cwd=project, expect=0)
    *specs, wheels = yaml.safe_load((project / "environment.yml").read_text())["dependencies"]
    assert not [spec for spec in specs if "torch" in spec]
    assert "nvidia-cudnn-cu12==9.10.2" in wheels["pip"]
    (torch,) = (line for line in wheels["pip"] if line.startswith("torch "))
    assert torch.startswith(f"torch @ {user.torch_index}/cu126/torch/torch-2.10.1")
    locked = {entry["name"]: entry for entry in yaml.safe_load((project / "conda-lock.yml").read_text())["package"]}
    assert torch == f"torch @ {locked['torch']['url']}#sha256={locked['torch']['hash']['sha256']}"
    dockerfile = (project / "Dockerfile").read_text()
    assert "# torch 2.10.1," in dockerfile and "pixi==0.77.0" in dockerfile
    # Activation holds pip to that torch.
    assert dockerfile.count("pip install") == dockerfile.count("activated python -m pip install") == 1

    user.pixi("add", "--no-install", "tqdm", cwd=project)
    (fix,) = {finding["fix"] for finding in user.provision("check", "--json", cwd=project, expect=1).json["findings"]}
    user.provision(*fix.split()[1:], "--no-install", cwd=project, expect=0)
    assert user.provision("check", "--json", cwd=project, expect=0).causes == []
    assert not [name for name, content in committed_files(project).items() if b"127.0.0.1" in content]


@pytest.mark.slow
def test_conda_gets_the_wheels_through_the_mirror_and_changes_its_torch(user, project, tmp_path):
    # The generated pip package is empty.
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/pip").symlink_to(Path(pip.__file__).parent)
    user.env |= conda.settings("micromamba", user.home)
    user.env |= {"PYTHONPATH": f"{user.env['PYTHONPATH']}:{tmp_path}/tools"}

    def install(*flags):
        arguments = (*INSTALL, "--conda", tmp_path / "env", *flags)
        return user.provision(*arguments, cwd=project, env={"PIP_NO_INDEX": "1"}, expect=0).stderr

    install()
    module = tmp_path / "env" / SITE / "torch/version.py"
    assert "2.10.1+cu126" in module.read_text()
    assert "pip" not in install("--offline")
    module.unlink()
    assert "installing with pip: torch\n" in install("--repair")

    if MINOR == 11:
        user.provision("update", "--cuda", "12.8", "--torch", "2.8", "--no-install", cwd=project, expect=0)
        install()
        assert "2.8.0" in module.read_text()
        to_conda = ("--cuda", "12.9", "--torch", "any", "--torch-from", "conda")
        user.provision("update", *to_conda, "--no-install", cwd=project, expect=0)
        install()
        assert "'12.9'" in module.read_text()
        assert not list(module.parents[1].glob("nvidia*"))


def test_the_download_total_has_the_wheels_true_sizes_less_what_is_cached(user, project):
    def total(*flags):
        ran = user.provision("update", "--json", "--yes", *flags, cwd=project, expect=0)
        return ran.json["platforms"]["linux-64"]["download_bytes"]

    user.mirror.sizes[TORCH] = 7_000_000
    assert 7_000_000 < total("--dry-run") == total("--no-install") < 20_000_000
    assert "downloaded 100% of" in user.provision(*INSTALL, cwd=project, expect=0).stderr
    assert total("--no-install") == 0
