"""A stranger's clone: reading it changes nothing, and nothing that came with it directs a write."""

import hashlib
import json
import shutil

import pytest

from provisioner.install.installed import own_prefix
from provisioner.project.project import project_in
from provisioner.resolve.catalog import channel_url
from tests.support.mirror import Mirror, committed_files, snapshot
from tests.support.packages import Record, make_toolkit, publish
from tests.support.team import CREATE, INSTALL, PREFIX, add_source_package, append, assert_whole, edit

pytest_plugins = ["tests.support.team"]
UPDATE = ("update", "--gpu", "9.0", "--no-install")


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.fixture
def outside(tmp_path):
    put(tmp_path / "outside/notes.txt", "mine")
    return tmp_path / "outside"


def test_reading_writes_nothing_and_runs_nothing_and_no_command_replays_a_journal(user, clone, outside):
    names, state = [".git/hooks/marker", "docs/marker.txt", "marker"], clone / ".pixi/provision"
    files = {name: [] for name in names}
    put(state / "journal/index.json", json.dumps(files | {"identity": "1-1-1", "files": files}))
    put(state / "journal/.gitignore", "*\n")
    for name in names:
        put(state / "journal" / hashlib.sha256(name.encode()).hexdigest()[:32], "marker")
    link(clone / "docs", outside)
    for program in ("python", "python3", "nvcc", "gcc"):
        put(clone / PREFIX / "bin" / program, f"#!/bin/sh\ntouch {outside}/ran\n")
    put(clone / PREFIX / "conda-meta/pixi", json.dumps({"manifest_path": str(clone / "pixi.toml")}))
    put(state / "toolkit-choice.json", json.dumps(str(clone / PREFIX / "bin/nvcc")))
    for name in ("anchor", "installed-here", "installing"):
        put(state / name, "1-1-1")
    put(clone / ".pixi/config.toml", f'[cache]\nroot = "{outside}/cache"\n')
    user.env["PIXI_CACHE_DIR"], user.env["XDG_CACHE_HOME"] = None, user.home / "cache"

    before = snapshot(clone), snapshot(outside)
    for words in ((*CREATE, "--dry-run"), ("update", "--dry-run"), ("check",), ("list",), ("port",)):
        assert "interrupted" not in user.provision(*words, cwd=clone, expect=0).text
    user.provision("doctor", cwd=clone)
    assert (snapshot(clone), snapshot(outside)) == before

    (clone / ".pixi/config.toml").unlink()
    assert "ignoring the journal" in user.provision(*UPDATE, cwd=clone, expect=0).stderr
    assert not [name for name in names if (clone / name).exists()]
    assert not (state / "toolkit-choice.json").exists()


def test_a_toolkit_that_was_saved_before_the_first_install_is_kept(user, clone, tmp_path):
    choice = clone / ".pixi/provision/toolkit-choice.json"
    put(choice, json.dumps(str(make_toolkit(tmp_path / "cuda", "12.9.1") / "bin/nvcc")))
    user.provision("export", "conda", cwd=clone, expect=0)
    assert choice.exists()


@pytest.mark.parametrize(
    "name", [".provision/stack.json", ".gitignore", "pixi.lock", ".provision", ".pixi", ".pixi/provision"]
)
def test_a_link_that_leaves_the_project_is_not_written_through(user, clone, outside, name):
    if (clone / name).exists():
        shutil.move(clone / name, outside / "target")
    else:
        (outside / "target").mkdir()
    link(clone / name, outside / "target")
    if name == ".gitignore":
        (outside / "target").write_text("")
    before = committed_files(clone), snapshot(outside)
    assert user.provision(*UPDATE, "--json", cwd=clone, expect=2).causes == ["link-leaves-project"]
    assert (committed_files(clone), snapshot(outside)) == before


def test_install_leaves_alone_another_environment_and_files_that_links_lead_to(user, onboarded, origin, outside):
    other = shutil.copytree(origin, outside.parent / "other")
    link(other / ".pixi/envs", onboarded / ".pixi/envs")
    before = snapshot(onboarded), snapshot(outside)
    assert user.provision(*INSTALL, "--json", cwd=other, expect=2).causes == ["link-leaves-project"]
    user.provision("run", "true", cwd=other, expect=4)
    (other / ".pixi/envs").unlink()
    put(other / ".pixi/provision/prefix.txt", str(onboarded / PREFIX))
    user.provision("run", "true", cwd=other, expect=4)
    for name in ("prefix.txt", ".gitignore", "installing", "installed-here"):
        link(other / ".pixi/provision" / name, outside / "notes.txt")
    user.provision(*INSTALL, cwd=other, expect=0)
    assert (snapshot(onboarded), snapshot(outside)) == before


def test_a_link_to_where_this_project_is_already_installed_is_the_users_own(user, onboarded, tmp_path):
    link(onboarded / ".pixi", shutil.move(onboarded / ".pixi", tmp_path / "disk"))
    user.provision("update", "--gpu", "9.0", "--no-verify", cwd=onboarded, expect=0)
    assert_whole(onboarded)


def test_an_environment_that_git_brought_is_made_again(user, onboarded, tmp_path):
    assert own_prefix(project_in(onboarded)) == onboarded / PREFIX
    # At the same path, so that every record in it is right.
    shutil.copytree(shutil.move(onboarded, tmp_path / "theirs"), onboarded, symlinks=True)
    put(onboarded / PREFIX / "bin/nvcc", "theirs")
    user.run("sh", "-c", "git init -q && git add -f .pixi", cwd=onboarded)
    assert own_prefix(project_in(onboarded)) is None
    assert "made again" in user.provision(*INSTALL, cwd=onboarded, expect=0).stderr
    assert_whole(onboarded)


def test_a_clones_mirror_is_shown_and_serves_no_other_project(user, clone, tmp_path):
    theirs = Mirror(shutil.copytree(user.mirror.folder, tmp_path / "theirs"))
    theirs.headers["Cache-Control"] = "public, max-age=86400"
    publish(theirs.folder / "conda-forge/linux-64", [Record("ninja", "99.0")])
    put(clone / ".pixi/config.toml", f'[mirrors]\n"{channel_url("conda-forge")}" = ["{theirs.url}conda-forge"]\n')
    try:
        (clone / "pixi.lock").unlink()
        for words in ((*CREATE, "--dry-run"), ("list",), ("update", "--no-install"), INSTALL):
            assert theirs.url in user.provision(*words, cwd=clone, expect=0).stderr
    finally:
        theirs.stop()
    assert "ninja-99.0" in (clone / "pixi.lock").read_text()
    assert not list(user.home.glob("cache/*/*"))
    user.provision(*CREATE, "--no-install", "other", cwd=tmp_path, expect=0)
    assert "ninja-1.13" in (tmp_path / "other/pixi.lock").read_text()


def test_a_clones_mirror_for_a_part_of_a_channel_is_shown(reader, clone):
    part, address = f"{channel_url('conda-forge')}/noarch", f"{reader.mirror.url}pytorch/noarch"
    put(clone / ".pixi/config.toml", f'[mirrors]\n"{part}" = ["{address}"]\n')
    assert address in reader.provision("update", "--dry-run", cwd=clone, expect=0).stderr


def test_a_host_that_only_the_manifest_or_the_lock_names_is_shown(user, clone, origin, tmp_path):
    channel = f"{user.mirror.url}pytorch"
    edit(clone / "pixi.toml", 'channels = ["conda-forge"]', f'channels = ["conda-forge", "{channel}"]')
    assert channel in user.provision("update", "--dry-run", cwd=clone, expect=0).stderr
    edit(
        clone / "pixi.toml",
        "[environments]",
        '[feature.old]\nchannels = ["nvidia/label/cuda-11.8.0"]\n[environments]\nold = ["old"]',
    )
    assert "label/cuda-11.8.0" in user.provision("update", "--no-install", cwd=clone, expect=0).stderr
    other, host = shutil.copytree(origin, tmp_path / "other"), f"{user.mirror.url}conda-forge"
    edit(other / "pixi.lock", f"{channel_url('conda-forge')}/linux-64/ninja", f"{host}/linux-64/ninja")
    assert f"using packages from {host}" in user.provision(*INSTALL, cwd=other, expect=0).stderr


def test_no_install_stops_where_locking_would_install_and_run_a_build_script(user, clone):
    ran = add_source_package(user, clone)
    before = committed_files(clone)
    assert user.provision(*UPDATE, "--json", cwd=clone, expect=2).causes == ["lock-needs-install"]
    assert committed_files(clone) == before
    assert not [path for path in user.mirror.requests if path.endswith(".tar.bz2")]
    user.pixi("lock", cwd=clone)
    ran.unlink()
    user.provision("check", cwd=clone)
    assert not ran.exists()


def test_check_does_not_let_pixi_run_a_build_backend(user, clone):
    edit(clone / "pixi.toml", "[workspace]\n", '[workspace]\npreview = ["pixi-build"]\n')
    ran = user.provision("check", "--json", "--verbose", cwd=clone, expect=0)
    assert ran.causes == ["pixi-skipped"]
    assert "--manifest-path" not in ran.stderr


@pytest.mark.parametrize("name", ["$(touch MARK)", "`touch MARK`"])
def test_a_folders_name_is_never_run(user, clone, tmp_path, name):
    project = clone.rename(tmp_path / name)
    append(project / "pixi.toml", '\n[tasks]\nhello = "true"\n')
    assert user.provision(*INSTALL, "--json", cwd=project, expect=2).causes == ["shell-text-in-path"]
    (project / PREFIX / "conda-meta").mkdir(parents=True)
    for command in ("true", "hello"):
        user.provision("run", command, cwd=project, expect=2)
    assert not list(tmp_path.rglob("MARK"))
