"""Onboarding with real pixi: clones, machine checks, mirrors, and fetching pixi."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from provisioner.portable.plan import host_platform
from tests.support.mirror import committed_files
from tests.support.packages import Record, publish
from tests.support.team import CREATE, INSTALL, PREFIX, add_wheel, append, assert_whole, edit
from tests.support.trees import write_tree

pytest_plugins = ["tests.support.team"]


def cuda_home(user, project):
    return Path(user.provision("run", "printenv", "CUDA_HOME", cwd=project, expect=0).stdout.strip())


def note_verified(user, project):
    script = """
import os
from provisioner.install import installed, verified
from provisioner.project.locked import Locked
from provisioner.project.project import find_project
project = find_project()
verified.note_verified(Locked.read(project), installed.installed_prefix(project), installed.environment(project))
os._exit(0)
"""
    user.run(sys.executable, "-c", script, cwd=project)


def follow(user, ran, project, env=None):
    """Run the first command that a finding suggests."""
    words = shlex.split(ran.json["findings"][0]["fix"].splitlines()[0])
    assert words[:2] == ["provision", "update"]
    return user.provision(*words[1:], "--no-verify", "--json", cwd=project, env=env, expect=0)


def test_a_clone_installs_the_lock_from_a_mirror_without_solving_or_changing_a_file(user, clone, origin):
    before = committed_files(clone)
    assert not [name for name, content in before.items() if str(origin.parent).encode() in content]
    assert not [name for name, content in before.items() if b"127.0.0.1" in content]
    ran = user.provision(*INSTALL, "--json", cwd=clone / ".provision", expect=0)
    assert {stage["status"] for stage in ran.json["stages"]} == {"skipped"}
    assert ran.causes == []
    assert_whole(clone)
    assert cuda_home(user, clone).is_relative_to(clone)
    assert committed_files(clone) == before
    assert user.mirror.requests
    assert all(path.endswith(".tar.bz2") for path in user.mirror.requests)


def test_a_moved_project_is_installed_again_from_the_cache(user, onboarded, tmp_path):
    moved = onboarded.rename(tmp_path / "moved")
    user.mirror.requests.clear()
    assert "has moved" in user.provision("run", "true", cwd=moved, expect=4).stderr
    assert "rebuilding" in user.provision(*INSTALL, cwd=moved, expect=0).stderr
    assert (cuda_home(user, moved) / "include/cuda_runtime.h").resolve().is_relative_to(moved)
    assert_whole(moved)
    assert not user.mirror.requests


def test_a_moved_project_whose_environment_is_elsewhere_is_installed_again(user, clone, tmp_path):
    for name in ("a b", "c d"):
        clone = clone.rename(tmp_path / name)
        user.provision("run", "true", cwd=clone, expect=4)
        user.provision(*INSTALL, cwd=clone, expect=0)
    assert cuda_home(user, clone).is_relative_to(user.home)


def test_a_checkout_with_autocrlf_works_and_stays_clean(user, clone, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Start")):
        user.run(*git, *words, cwd=clone)
    user.run("git", "clone", "-qc", "core.autocrlf=true", clone, "crlf", cwd=tmp_path)
    checkout = tmp_path / "crlf"
    before = committed_files(checkout)
    assert b"\r\n" in before["pixi.toml"]
    assert b"\r" not in before[".provision/activate.sh"]
    user.provision("check", cwd=checkout, expect=0)
    user.provision(*INSTALL, cwd=checkout, expect=0)
    assert cuda_home(user, checkout).is_relative_to(checkout)
    assert "nothing moved" in user.provision("update", "--no-install", cwd=checkout, expect=0).stdout
    assert committed_files(checkout) == before
    assert user.run("git", "status", "--porcelain", cwd=checkout) == ""


def test_a_bom_which_pixi_cannot_read_is_named_and_an_update_removes_it(user, clone):
    for path in (clone / "pixi.toml", clone / "pixi.lock"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    before = committed_files(clone)
    for words in (["check"], INSTALL):
        assert user.provision(*words, "--json", cwd=clone, expect=1).causes == ["byte-order-mark"] * 2
    assert committed_files(clone) == before
    assert "nothing moved" in user.provision("update", "--no-verify", cwd=clone, expect=0).stdout
    manifest = (clone / "pixi.toml").read_bytes()
    assert manifest.count(b"\n") == manifest.count(b"\r\n")
    assert not list(clone.rglob("*.bak"))


@pytest.mark.parametrize("addition", ['[dependencies]\ntqdm = "*"', "[environments.other]\nfeatures = []"])
def test_a_stale_lock_is_refused_and_not_solved(user, clone, addition):
    append(clone / "pixi.toml", f"\n{addition}\n")
    before = committed_files(clone)
    assert user.provision(*INSTALL, "--json", cwd=clone, expect=1).causes == ["stale-lock"]
    assert committed_files(clone) == before
    assert not user.mirror.requests


def test_a_missing_script_stops_the_install_and_an_unapplied_request_is_a_warning(user, clone):
    edit(clone / "pixi.toml", '"8.6"', '"9.0"')
    assert "[tool.provision] has changed" in user.provision(*INSTALL, cwd=clone, expect=0).stderr
    (clone / ".provision/activate.sh").unlink()
    assert "activate.sh" in user.provision(*INSTALL, cwd=clone, expect=1).stderr


def test_another_platform_is_told_the_update_that_adds_it(user, folder):
    user.provision("create", "--platform", "win-64", "--gpu", "8.6", cwd=folder, expect=0)
    refused = user.provision(*INSTALL, "--json", cwd=folder, expect=4)
    assert refused.causes == ["platform-missing"]
    assert set(follow(user, refused, folder).json["platforms"]) == {"win-64", host_platform()}
    assert_whole(folder)


def test_an_old_driver_or_glibc_stops_the_install_before_any_download(user, clone):
    old = user.with_gpu("NVIDIA A10", "8.6", driver="470.57", cuda="11.4")
    refused = user.provision(*INSTALL, "--json", cwd=clone, env=old, expect=4)
    assert refused.causes == ["driver-too-old"]
    ancient = user.provision(*INSTALL, "--json", cwd=clone, env={"CONDA_OVERRIDE_GLIBC": "2.12"}, expect=4)
    assert ancient.causes == ["glibc-too-old"]
    assert not user.mirror.requests
    assert "CONDA_OVERRIDE_CUDA=12" in refused.stderr
    user.provision(*INSTALL, cwd=clone, env=old | {"CONDA_OVERRIDE_CUDA": "12"}, expect=0)


def test_a_gpu_outside_the_list_is_told_the_update_that_adds_it(user, clone):
    machine = user.with_gpu("Tesla T4", "7.5")
    warned = user.provision(*INSTALL, "--json", cwd=clone, env=machine, expect=0)
    assert warned.causes == ["binary-missing-gpu-arch"]
    updated = follow(user, warned, clone, machine)
    assert updated.json["platforms"][host_platform()]["architectures"] == ["7.5", "8.6"]
    assert updated.causes == []


@pytest.mark.slow
def test_a_gpu_that_the_pinned_cuda_cannot_serve_is_told_an_update_that_frees_the_pin(user, folder):
    user.provision("create", "--cuda", "12.6", "--torch", "2.5", "--gpu", "8.6", "--no-install", cwd=folder, expect=0)
    machine = user.with_gpu("NVIDIA GeForce RTX 5090", "12.0")
    refused = user.provision(*INSTALL, "--json", cwd=folder, env=machine, expect=4)
    assert follow(user, refused, folder, machine).json["platforms"][host_platform()]["architectures"] == ["8.6", "12.0"]


def test_with_no_network_a_warm_cache_is_enough(user, clone, tmp_path):
    assert "--offline" in user.provision(*INSTALL, "--offline", cwd=clone, expect=5).stderr
    assert not user.mirror.requests
    user.provision(*CREATE, "--no-verify", "first", cwd=tmp_path, expect=0)
    user.mirror.requests.clear()
    user.provision(*INSTALL, "--offline", cwd=clone, expect=0)
    user.provision(*CREATE, "--no-verify", "--offline", "second", cwd=tmp_path, expect=0)
    user.provision("update", "--gpu", "9.0", "--no-verify", "--offline", cwd=tmp_path / "second", expect=0)
    assert_whole(tmp_path / "second")
    assert not user.mirror.requests

    user.mirror.stop()
    shutil.rmtree(clone / PREFIX)
    user.provision(*INSTALL, cwd=clone, expect=0)
    assert_whole(clone)


@pytest.mark.slow
def test_with_no_network_create_suggests_offline(user, tmp_path):
    """Slow since rattler waits between its attempts."""
    user.mirror.stop()
    assert "--offline" in user.provision(*CREATE, "third", cwd=tmp_path, expect=5).stderr
    assert not (tmp_path / "third").exists()


@pytest.mark.parametrize("present", [None, pytest.param("0.66.0", marks=pytest.mark.slow)])
def test_pixi_is_fetched_once_where_there_is_none_or_an_old_one(user, clone, tmp_path, present):
    user.mirror.folder = shutil.copytree(user.mirror.folder, tmp_path / "channels")
    launcher = {"bin/pixi": f'#!/bin/sh\nexec "{user.pixi_program}" "$@"\n'}
    publish(user.mirror.folder / "conda-forge" / host_platform(), [Record("pixi", "0.69.0", files=launcher)])
    if present:
        (tmp_path / "pixi").write_text(f"#!/bin/sh\necho pixi {present}\n")
        (tmp_path / "pixi").chmod(0o755)
    others = [folder for folder in os.environ["PATH"].split(os.pathsep) if not Path(folder, "pixi").exists()]
    user.env["PATH"] = os.pathsep.join([str(tmp_path), *others])

    assert user.provision(*INSTALL, "--offline", "--json", cwd=clone, expect=4).causes == ["pixi-missing"]
    if not present:
        own = write_tree(user.home / "provision/pixi", {"environment/notes.txt": "mine"}) / "environment/notes.txt"
        assert "did not make" in user.provision(*INSTALL, cwd=clone, expect=4).stderr
        own.unlink()
        user.mirror.faults["/pixi-0"] = "truncate"
        assert "pixi could not be fetched" in user.provision(*INSTALL, cwd=clone, expect=5).stderr
        user.mirror.faults.clear()
    assert "fetching pixi" in user.provision(*INSTALL, cwd=clone, expect=0).stderr
    assert "fetching pixi" not in user.provision(*INSTALL, "--offline", cwd=clone, expect=0).stderr
    assert_whole(clone)


@pytest.mark.slow
def test_a_noted_verification_is_trusted_until_something_changes(user, onboarded):
    """The generated stack cannot compile: its verification is noted without being run, and running it fails."""
    for change in ({"PROVISION_ARCHS": "7.5"}, user.with_gpu("NVIDIA A10", "8.6"), None):
        note_verified(user, onboarded)
        assert "nothing has changed" in user.provision("install", cwd=onboarded, expect=0).stdout
        if change is None:
            assert "shell-hook" not in user.provision("install", "--verbose", cwd=onboarded, expect=0).stderr
            append(onboarded / "pixi.toml", '\n[activation.env]\nNVCC_APPEND_FLAGS = "-G"\n')
        assert "Verifying" in user.provision("install", cwd=onboarded, env=change, expect=1).stderr


def test_adding_a_pure_python_package_keeps_the_verification(user, onboarded):
    note_verified(user, onboarded)
    add_wheel(user, onboarded, "plain", "1.0")
    user.provision("add", "--conda", "tqdm", "--no-install", cwd=onboarded, expect=0)
    assert "nothing has changed" in user.provision("install", cwd=onboarded, expect=0).stdout
    assert list((onboarded / PREFIX).glob("lib/*/site-packages/plain")) and list(
        (onboarded / PREFIX).glob("conda-meta/tqdm-*")
    )
