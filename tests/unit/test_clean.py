"""`clean` in a cache folder that holds the user's files too."""

import os
import shutil
from pathlib import Path

import pytest

from provisioner.workflows import clean
from tests.support.building import Lab, package, repository
from tests.support.cli import linux_only
from tests.support.mirror import committed_files
from tests.support.trees import write_tree

HEX = "0123456789abcdef" * 2
# One of each thing that release 0.2 keeps.
RELEASED = [
    "toolchains/cuda-12.8-0123abcd/toolchain.json",
    "toolchains/cuda-12.9-01234567/.pixi/config.toml",
    "pythons/0123456789ab/pip/pip",
    "pythons/0123abcd.json",
    "pythons/shell/.zshrc",
    "python-headers/3.13t-win-64/include/Python.h",
    f"wheels/{HEX}/{HEX}/record.json",
    f"wheels/{HEX}/.{HEX}/a.whl",
    f"sources/{HEX[:20]}/setup.py",
    f"sources/pins/{HEX[:24]}",
    "sources/.k3_x9abc/s/setup.py",
    "copies/0123456789ab/setup.py",
    f"built/{HEX[:16]}/{HEX}.json",
    "logs/0123abcd/build-ops.log",
    f"build-tools/{HEX[:16]}/numpy-2.0.dist-info/RECORD",
    "build-tools/pip-for-3.8/pip/__main__.py",
    "bytecode/usr/lib/os.cpython-311.pyc",
    f"mirrored/{HEX[:20]}/pkgs/a/info/index.json",
    "pixi/environment/conda-meta/pixi-0.69.0-0.json",
    "pixi/pixi.exe",
]
USERS = [
    *(f"{kind}/{name}" for kind in {path.split("/")[0] for path in RELEASED} for name in ("notes.txt", "mine/data")),
    "logs.removing/run.log",
    "logs/20260101/train.log",
    "logs/0123abcd/notes.txt",
    "toolchains/cuda-12.4/bin/nvcc",
    "toolchains/cuda-12.4-20260101/bin/nvcc",
    "pythons/3.12/bin/python",
    "pythons/20260101.json",
    "copies/202601011200/thesis.tex",
    "sources/.versions/list",
    "wheels/a-1-py3-none-any.whl",
    f"wheels/{HEX[::-1]}/a-1-py3-none-any.whl",
    "bytecode/app/__pycache__/main.cpython-311.pyc",
]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PROVISION_WHEELS", raising=False)
    return tmp_path / "cache"


def left_by_clean(folder):
    clean.remove(clean.list_kept())
    assert clean.list_kept() == []
    return {name for name in committed_files(folder) if not name.startswith("locks/")}


def test_what_the_last_release_kept_goes_and_the_users_files_stay(cache):
    write_tree(cache, dict.fromkeys([*RELEASED, *USERS], "x"))
    assert clean.removable_size(clean.list_kept()) == len(RELEASED)
    assert left_by_clean(cache) == set(USERS)


def test_no_empty_folder_of_ours_is_left_and_the_users_stays(cache):
    write_tree(cache, {**dict.fromkeys(RELEASED, "x"), "logs/empty": None})
    left_by_clean(cache)
    assert set(os.listdir(cache)) == {"locks", "logs"} and os.listdir(cache / "logs") == ["empty"]


@linux_only
def test_behind_a_link_only_our_entries_go(cache, tmp_path):
    disk = write_tree(tmp_path / "disk", {f"{HEX}/{HEX}/record.json": "x", "mine.whl": "x", "work/setup.py": "x"})
    write_tree(cache, {"sources": None})
    (cache / "wheels").symlink_to(disk)
    (cache / "sources" / HEX[:20]).symlink_to(disk / "work")
    assert left_by_clean(disk) == {"mine.whl", "work/setup.py"}
    assert (cache / "wheels").is_symlink()


@pytest.mark.parametrize("own", ["pixi/pixi", "pixi/environment/data"])
def test_the_users_own_pixi_folder_is_not_cleaned(cache, own):
    write_tree(cache, {own: "x"})
    assert left_by_clean(cache) == {own}


@linux_only
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_all_that_a_build_keeps_is_known_to_clean(tmp_path, monkeypatch):
    from provisioner.sources.extension import Git

    lab = Lab(tmp_path, monkeypatch, own=True)
    (tmp_path / "cache/bytecode").unlink()
    lab.build(Git(url=repository(tmp_path / "ops", package()).as_uri()))
    assert {Path(entry.path).name for entry in clean.list_kept()} >= {"wheels", "sources", "built", "bytecode"}
    assert left_by_clean(tmp_path / "cache") == set()
