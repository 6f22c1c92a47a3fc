"""Kills, Ctrl-C and two runs at once. Nothing is timed: a run stops at a named step, or at a request to the mirror."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.mirror import committed_files
from tests.support.stopping import MARK
from tests.support.team import CREATE, INSTALL, PREFIX, assert_whole

pytestmark = pytest.mark.slow

pytest_plugins = ["tests.support.team"]
UPDATE = ("update", "--cuda", "12.6")
EXIT = {"SIGKILL": -9, "SIGINT": 130}
PATIENCE = 120


def start(user, project, *words, stop=("", ""), **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.support.stopping", *stop, *words],
        cwd=project,
        env=user.variables(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A test run that is itself in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(run, expect):
    output = run.communicate(timeout=PATIENCE)[0]
    assert run.returncode == expect, output
    assert "Traceback" not in output
    return output


@contextmanager
def held(user, project, words, part, when=lambda: True):
    """A run whose pixi is waiting for the mirror's answer to one request, and the event that lets the mirror answer."""
    arrived, release = threading.Event(), threading.Event()

    def hold():
        if when() and not arrived.is_set():
            arrived.set()
            release.wait(PATIENCE)

    user.mirror.faults[part] = hold
    run = start(user, project, *words)
    try:
        assert arrived.wait(PATIENCE)
        yield run, release
    finally:
        release.set()
        with suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)
        run.stdout.close()
        run.wait()


def locking(project):
    return (project / ".pixi/provision/journal/index.json").exists


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("name", EXIT)
def test_create_stopped_half_way_leaves_nothing_or_is_undone_by_the_next_run(user, folder, name):
    finish(start(user, folder, *CREATE, stop=(name, "rename stack.json")), EXIT[name])
    if name == "SIGKILL":
        assert "interrupted" in user.provision("check", cwd=folder, expect=1).stdout
        assert "provision create" in user.provision("update", "--no-install", cwd=folder, expect=2).stderr
    assert committed_files(folder) == {}


def test_ctrl_c_while_pixi_locks_restores_the_old_files(user, clone):
    before = committed_files(clone)
    with held(user, clone, UPDATE, "repodata", locking(clone)) as (run, _):
        os.killpg(run.pid, signal.SIGINT)
        finish(run, 130)
    assert committed_files(clone) == before


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_provision_alone_ends_pixi_and_restores_the_old_files(user, clone, name):
    before = committed_files(clone)
    with held(user, clone, UPDATE, "repodata", locking(clone)) as (run, _):
        (pixi,) = psutil.Process(run.pid).children()
        run.send_signal(signal.Signals[name])
        finish(run, 130)
        assert not alive(pixi)
    assert committed_files(clone) == before


def test_a_hangup_that_nohup_ignores_stays_ignored(user, clone):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        finish(start(user, clone, *INSTALL, stop=("SIGHUP", "pixi install")), 0)
    finally:
        signal.signal(signal.SIGHUP, inherited)
    assert_whole(clone)


@pytest.mark.parametrize("name", EXIT)
def test_a_stopped_download_heals(user, clone, name):
    with held(user, clone, INSTALL, "/pytorch-") as (run, _):
        os.killpg(run.pid, signal.Signals[name])
        finish(run, EXIT[name])
    user.provision(*INSTALL, cwd=clone, expect=0)
    assert_whole(clone)


def test_what_a_kill_during_linking_leaves_is_healed_by_a_plain_install(user, clone):
    """pixi cannot be stopped at a chosen file, so the run is killed after it, and its work is then partly undone."""
    finish(start(user, clone, *INSTALL, stop=("SIGKILL", "remove installing")), -9)
    (clone / PREFIX / "include/cudnn.h").unlink()
    next((clone / PREFIX).glob("conda-meta/ninja-*.json")).unlink()
    (clone / PREFIX / "share/ninja/version.txt").unlink()
    (clone / PREFIX / "share/ninja/version.txt").touch()
    user.provision(*INSTALL, cwd=clone, expect=0)
    assert_whole(clone)


@pytest.mark.parametrize("verb", ["lock", pytest.param("install", marks=pytest.mark.slow)])
def test_a_pixi_that_outlives_provision_is_ended_by_the_next_run(user, clone, verb):
    before = committed_files(clone)
    where = (UPDATE, "repodata", locking(clone)) if verb == "lock" else (INSTALL, "/pytorch-")
    with held(user, clone, *where) as (run, _):
        (pixi,) = psutil.Process(run.pid).children()
        run.kill()
        finish(run, -9)
        assert alive(pixi)
        finish(start(user, clone, *INSTALL), 0)
        assert not alive(pixi)
    assert committed_files(clone) == before
    assert_whole(clone)


def test_a_second_run_with_another_cache_waits_and_then_builds_on_the_first(user, clone):
    with held(user, clone, (*UPDATE, "--no-verify"), "repodata", locking(clone)) as (first, release):
        second = start(user, clone, "update", "--gpu", "9.0", "--no-verify", PROVISION_CACHE_DIR=user.home / "another")
        assert "waiting for another provision" in second.stdout.readline()
        release.set()
        finish(first, 0)
        finish(second, 0)
    manifest = (clone / "pixi.toml").read_text()
    assert 'cuda = "12.6"' in manifest
    assert 'gpus = ["9.0"]' in manifest
    user.provision("check", cwd=clone, expect=0)
    assert_whole(clone)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXIT)
@pytest.mark.parametrize("verb", ["create", "update", "install"])
def test_stopped_at_every_step(user, clone, tmp_path, verb, name):
    # What create does after its files are written is the install.
    words = {"create": (*CREATE, "--no-install"), "update": (*UPDATE, "--no-verify"), "install": INSTALL}[verb]
    if verb == "create":
        shutil.rmtree(clone)
        clone.mkdir()
    elif verb == "update":
        user.provision(*INSTALL, cwd=clone, expect=0)
    saved, old = shutil.copytree(clone, tmp_path / "saved", symlinks=True), committed_files(clone)
    output = finish(start(user, clone, *words), 0)
    steps, new = (
        [line.removeprefix(MARK) for line in output.splitlines() if line.startswith(MARK)],
        committed_files(clone),
    )
    assert len(steps) > 4
    for step in steps:
        shutil.rmtree(clone)
        shutil.copytree(saved, clone, symlinks=True)
        finish(start(user, clone, *words, stop=(name, step)), EXIT[name])
        assert committed_files(clone) in (old, new) or (name == "SIGKILL" and locking(clone)()), step
        user.provision(*words, cwd=clone, expect=0)
        assert committed_files(clone) == new, step
        if verb != "create":
            assert_whole(clone)
