"""Bad downloads, full disks and damaged files, with real pixi."""

import os
import shlex
import shutil
import subprocess

import pytest

from tests.support import cli
from tests.support.mirror import committed_files
from tests.support.packages import SITE
from tests.support.team import CREATE, INSTALL, PREFIX, add_wheel, append, assert_whole, edit

pytestmark = pytest.mark.slow

pytest_plugins = ["tests.support.team"]
REPAIR = (*INSTALL, "--repair")


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (404, "network", "404"),
        ("swap", "hash-mismatch", "hash"),
        # pixi waits between its attempts.
        pytest.param("truncate", "network", "download failed", marks=pytest.mark.slow),
    ],
)
def test_a_bad_download_is_named_and_a_rerun_heals(user, clone, tmp_path, fault, cause, words):
    before, channels = committed_files(clone), user.mirror.folder
    if fault == "swap":
        user.mirror.folder = shutil.copytree(channels, tmp_path / "channels")
        for archive in user.mirror.folder.glob("conda-forge/*/ninja-*"):
            shutil.copy(next(archive.parent.glob("glm-*")), archive)
    else:
        user.mirror.faults["/ninja-"] = fault
    (finding,) = user.provision(*INSTALL, "--json", cwd=clone, expect=5).json["findings"]
    assert finding["cause"] == cause
    assert words in finding["summary"]
    assert "ninja" in finding["evidence"]
    assert "provision install" in user.provision("run", "true", cwd=clone, expect=4).stderr
    user.mirror.folder = channels
    user.mirror.faults.clear()
    user.provision(*INSTALL, cwd=clone, expect=0)
    assert_whole(clone)
    assert committed_files(clone) == before


def test_a_download_cut_short_once_is_tried_again(user, clone):
    faults = iter(["truncate"])
    user.mirror.faults["/ninja-"] = lambda: next(faults, None)
    user.provision(*INSTALL, cwd=clone, expect=0)
    assert next(faults, None) is None
    assert sum("/ninja-" in path for path in user.mirror.requests) > 1
    assert_whole(clone)


def test_an_update_whose_download_fails_keeps_its_files_and_either_lock_can_be_installed(user, onboarded):
    old = committed_files(onboarded)
    user.mirror.faults["/pytorch-2.7"] = 404
    assert "provision install" in user.provision("update", "--cuda", "12.6", cwd=onboarded, expect=5).stderr
    user.provision("check", cwd=onboarded, expect=0)
    for name, content in old.items():
        (onboarded / name).write_bytes(content)
    user.provision(*INSTALL, cwd=onboarded, expect=0)
    assert_whole(onboarded)


def on_a_small_disk(user, disk, size, script):
    """Run a script in a folder that is a disk of its own. It sees `provision` and `grow`."""
    disk.mkdir()
    mount = f"mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(disk))}"
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "sh", "-c", mount], capture_output=True).returncode
    ):
        pytest.skip("needs to mount a small tmpfs, in a user namespace")
    start = f"""{mount}; cd {shlex.quote(str(disk))}; exec 2>&1
        provision() {{ {shlex.join(cli.COMMAND)} "$@"; echo "exit $?"; }}
        grow() {{ mount -t tmpfs -o remount,size=64m tmpfs "$PWD"; }}
    """
    output = user.run("unshare", "-rm", "sh", "-c", start + script, cwd=disk)
    assert "Traceback" not in output
    return output


@pytest.mark.parametrize("room", ["12k", pytest.param("56k", marks=pytest.mark.slow)])
def test_a_disk_that_fills_during_create_is_left_as_it_was(user, tmp_path, room):
    create = f"provision {shlex.join(CREATE)} --no-install"
    output = on_a_small_disk(user, tmp_path / "disk", room, f'{create}; echo "left: [$(ls -A)]"; grow; {create}')
    failure, rerun = output.split("left: []")
    assert "[disk]" in failure
    assert "exit 5" in failure
    assert "exit 0" in rerun


@pytest.mark.slow
def test_a_disk_that_fills_during_install_heals_with_room(user, clone, tmp_path):
    fill = "head -c $(($(df --output=avail -B1 . | tail -1) - 80000)) /dev/zero > filler"
    install = f"provision {shlex.join(INSTALL)}"
    script = f"cp -r {clone}/. .; {fill}; {install}; grow; echo GROWN; {install}; provision run nvcc"
    failure, rerun = on_a_small_disk(user, tmp_path / "disk", "2m", script).split("GROWN")
    assert "the disk is full" in failure
    assert "exit 5" in failure
    assert rerun.count("exit 0") == 2
    assert "release 12.9" in rerun


@pytest.mark.slow
def test_a_disk_that_fills_at_any_point_of_an_install_heals_with_room(user, clone, tmp_path):
    add_wheel(user, clone, "tiny", "1.0")
    user.provision("update", "--no-install", cwd=clone, expect=0)
    install, failed = f"provision {shlex.join(INSTALL)}", 0
    for room in range(4096, 340_000, 24_576):
        fill = f"head -c $(($(df --output=avail -B1 . | tail -1) - {room})) /dev/zero > filler"
        use = "provision run nvcc; provision run python -c 'import tiny; print(tiny.__version__)'"
        script = f"cp -r {clone}/. .; {fill}; {install}; grow; echo GROWN; {install}; {use}"
        first, rerun = on_a_small_disk(user, tmp_path / f"disk{room}", "2m", script).split("GROWN")
        assert "exit 5" in first or "exit 0" in first, first
        assert rerun.count("exit 0") == 3, first + rerun
        assert "release 12.9" in rerun
        failed += "exit 5" in first
    assert failed > 2


def test_files_that_a_full_disk_cut_short_after_an_install_are_cleared_by_the_next(user, onboarded):
    (onboarded / PREFIX / SITE / "tiny.py").write_text(f"text = {'x' * 9000!r}")
    use, writing = ("run", "python", "-c", "import tiny"), {"PYTHONDONTWRITEBYTECODE": None}
    user.provision(*use, cwd=onboarded, env=writing, expect=0)
    os.truncate(next((onboarded / PREFIX / SITE).rglob("tiny.*.pyc")), 4096)
    (onboarded / PREFIX / "provision/bytecode").mkdir(exist_ok=True)
    assert "marshal data too short" in user.provision(*use, cwd=onboarded, expect=1).stderr
    user.provision(*INSTALL, cwd=onboarded, expect=0)
    user.provision(*use, cwd=onboarded, expect=0)
    assert not (onboarded / PREFIX / "provision/bytecode").exists()


def test_an_edit_saved_while_update_resolves_is_kept(user, clone):
    before, edits = committed_files(clone), iter(['\n[tasks]\nmine = "echo precious"\n'])
    user.mirror.faults["repodata"] = lambda: append(clone / "pixi.toml", text) if (text := next(edits, "")) else None
    update = ("update", "--gpu", "8.9", "--no-install", "--json")
    assert user.provision(*update, cwd=clone, expect=1).causes == ["edited-meanwhile"]
    assert committed_files(clone) | {"pixi.toml": b""} == before | {"pixi.toml": b""}
    user.provision(*update, cwd=clone, expect=0)
    assert "precious" in (clone / "pixi.toml").read_text()


@cli.linux_only
def test_a_folder_that_pixi_cannot_use_is_named(reader, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "utf16").mkdir()
    (tmp_path / "utf16/pyproject.toml").write_text("[tool.pixi.workspace]\nchannels = []\n", encoding="utf-16")
    for name, words in {"loop": "loop", "loop/in": "loop", "caf\udce9": "not UTF-8", "utf16": "not UTF-8"}.items():
        (finding,) = reader.provision(*CREATE, name, "--json", cwd=tmp_path, expect=2).json["findings"]
        assert words in finding["summary"]
    assert not reader.mirror.requests


def test_too_little_space_is_found_before_any_download(user, clone):
    edit(clone / "pixi.lock", "  size: ", "  size: 9000000000")
    assert "GB is needed" in user.provision(*INSTALL, cwd=clone, expect=5).stderr
    assert not user.mirror.requests


def test_repair_restores_missing_and_altered_files_and_keeps_the_users_own(user, onboarded):
    prefix, cache = onboarded / PREFIX, user.home / "cache/pkgs"
    (prefix / SITE / "built.so").write_text("mine")
    (prefix / "include/cudnn.h").unlink()
    (prefix / "share/pip/version.txt").unlink()
    (prefix / "share/pip/version.txt").write_text("replaced")
    user.mirror.requests.clear()
    assert "repairing cudnn" in user.provision(*REPAIR, "--offline", cwd=onboarded, expect=0).stderr
    assert_whole(onboarded)
    assert not user.mirror.requests

    for root in (prefix, next(cache.glob("ninja-*/"))):
        (root / "share/ninja/version.txt").write_text("edited in place")
    for root in (prefix, next(cache.glob("cmake-*/"))):
        (root / "share/cmake/version.txt").unlink()
    assert "cmake, ninja" in user.provision(*REPAIR, "--offline", cwd=onboarded, expect=5).stderr
    user.provision(*REPAIR, cwd=onboarded, expect=0)
    assert (prefix / "share/ninja/version.txt").read_text() == "1.13"
    assert_whole(onboarded)
    assert (prefix / SITE / "built.so").read_text() == "mine"


@pytest.mark.slow
def test_repair_mends_a_broken_record_and_a_cache_that_is_damaged_before_the_install(user, onboarded):
    next((onboarded / PREFIX).glob("conda-meta/pip-*.json")).write_text('{"name": ')
    next(user.home.glob("cache/pkgs/ninja-*/share/ninja/version.txt")).write_text("edited")
    user.provision(*REPAIR, cwd=onboarded, expect=0)
    assert_whole(onboarded)

    shutil.rmtree(onboarded / ".pixi")
    next(user.home.glob("cache/pkgs/cmake-*/share/cmake/version.txt")).unlink()
    assert "provision install --repair" in user.provision(*INSTALL, cwd=onboarded, expect=1).stderr
    user.provision(*REPAIR, cwd=onboarded, expect=0)
    assert_whole(onboarded)


@pytest.mark.slow
def test_repair_restores_a_pypi_package(user, clone):
    add_wheel(user, clone, "tiny", "1.0")
    user.provision("update", "--no-verify", cwd=clone, expect=0)
    module = clone / PREFIX / SITE / "tiny/__init__.py"
    for damage in (module.unlink, lambda: module.write_text("edited")):
        damage()
        assert "repairing tiny" in user.provision(*REPAIR, cwd=clone, expect=0).stderr
        assert module.read_text() == "__version__ = '1.0'\n"
