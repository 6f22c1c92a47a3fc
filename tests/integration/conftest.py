import sys

import pytest

from provisioner.pixi.runner import get_pixi
from provisioner.project.project import project_in
from tests.support.mirror import Mirror, User
from tests.support.packages import write_channels


@pytest.fixture(scope="session")
def channels(tmp_path_factory):
    """The generated channels. A test that publishes to them works on a copy."""
    folder = tmp_path_factory.mktemp("channels")
    write_channels(folder)
    return folder


@pytest.fixture(scope="session")
def pixi_program(tmp_path_factory):
    """The real pixi, fetched from conda-forge where the machine has none."""
    if sys.platform != "linux":
        pytest.skip("needs pixi and Linux, since the generated packages hold shell scripts")
    return get_pixi(project_in(tmp_path_factory.getbasetemp()).manifest).program


@pytest.fixture
def mirror(channels):
    served = Mirror(channels)
    yield served
    served.stop()


@pytest.fixture
def user(tmp_path, mirror, pixi_program):
    return User(tmp_path / "home", mirror, pixi_program)


@pytest.fixture
def reader(tmp_path, mirror):
    """A user who only resolves, and so needs no pixi."""
    return User(tmp_path / "home", mirror, None)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def project(user, folder):
    """Created and locked for CUDA 12.9, and not installed."""
    user.provision("create", "--cuda", "12.9", "--gpu", "8.6", "--no-install", cwd=folder, expect=0)
    return folder
