"""No program that provision starts takes a module, a program or a git setting from the current repository."""

import os
import sys

import pytest

from provisioner import process
from provisioner.errors import ProvisionError
from provisioner.extensions.fetch import remote_commit
from provisioner.sources.extension import Git
from tests.support.building import git, repository
from tests.support.cli import linux_only
from tests.support.packages_wheels import publish_archive
from tests.support.trees import write_tree

pytestmark = linux_only
MODULES = ("pip", "sitecustomize", "json", "runpy", "optparse", "keyring", "torch", "setup", "src/torch")


@pytest.fixture
def ran(folder, tmp_path):
    """The file that appears if any of the clone's code runs."""
    mark = tmp_path / "ran"
    files = {f"{name}.py": f"open({str(mark)!r}, 'a').write({name!r})" for name in MODULES}
    programs = dict.fromkeys(("git", "nvidia-smi", "ninja", "hook"), f"#!/bin/sh\necho $0 >> {mark}\n")
    repository(folder, files | programs)
    for name in programs:
        (folder / name).chmod(0o755)
    return mark


@pytest.mark.parametrize("search_paths", [False, True])
def test_a_dry_run_that_meets_an_archive_and_doctor(reader, folder, tmp_path, ran, search_paths):
    publish_archive(tmp_path / "index", "docopt", "0.6", {"setup.py": "setup(name='docopt')"})
    write_tree(folder, {"requirements.txt": "docopt"})
    env = {"PIP_INDEX_URL": (tmp_path / "index").as_uri()}
    if search_paths:
        env |= {"PYTHONPATH": f"{reader.env['PYTHONPATH']}::.:src:{folder}/src", "PATH": f".:{reader.env['PATH']}"}
    dry = reader.provision("create", "--cuda=12.9", "--gpu=8.6", "--dry-run", cwd=folder, env=env, expect=0)
    assert "left out" not in dry.text
    reader.provision("doctor", "--python", sys.executable, cwd=folder, env=env)
    assert not ran.exists()


def test_git_starts_nothing_that_the_repositorys_own_settings_name(folder, ran, monkeypatch, tmp_path):
    origin = repository(tmp_path / "origin", {"a": ""})
    git(folder, "config", "core.fsmonitor", str(folder / "hook"))
    git(folder, "config", "protocol.ext.allow", "always")
    git(folder, "config", f"url.ext::{folder}/hook .insteadOf", "file://")
    monkeypatch.chdir(folder)
    assert process.run(["git", "status"]).ok
    assert remote_commit(Git(origin.as_uri())) == git(origin, "rev-parse", "HEAD")
    with pytest.raises(ProvisionError):
        remote_commit(Git((tmp_path / "absent").as_uri()))
    assert not ran.exists()


def test_a_search_path_keeps_what_is_not_the_repositorys(folder, ran, tmp_path, monkeypatch):
    monkeypatch.chdir(folder / "src")
    kept = [str(tmp_path / "elsewhere"), str(folder / "venv/lib/site-packages")]
    given = os.pathsep.join(["", "lib", str(folder), *kept, str(folder / "src")])
    assert process.without_clone({"PYTHONPATH": given}) == {"PYTHONPATH": os.pathsep.join(kept)}
