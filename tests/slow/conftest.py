import os
import shutil
from pathlib import Path

import pytest

from tests.support.cli import provision


@pytest.fixture(scope="session")
def real_project(tmp_path_factory):
    """A real CUDA 12.9 stack from conda-forge. PROVISION_TEST_PROJECT names one to reuse."""
    if given := os.environ.get("PROVISION_TEST_PROJECT"):
        yield Path(given)
        return
    folder = tmp_path_factory.mktemp("real")
    provision("create", "--cuda", "12.9", "--gpu", "9.0", "--no-verify", cwd=folder, expect=0)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def real_indexes(own_indexes, monkeypatch):
    for name, value in own_indexes.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
