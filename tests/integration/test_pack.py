"""pack and install --from, with real pixi, pip, git and gcc. The other machine has no pixi, no cache and no server."""

import os
import shutil
import zipfile

import pytest

from tests.support.backend import compiled_package, plain_package
from tests.support.building import repository
from tests.support.mirror import Mirror, User, snapshot
from tests.support.packages import Record, publish
from tests.support.packages_wheels import Wheel, publish_archive, publish_setuptools, publish_wheels
from tests.support.team import append, assert_whole, edit
from tests.support.trees import write_tree

INSTALL = ("install", "--no-verify", "--json", "--from")


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("pack") / "channels")
    publish_setuptools(folder / "simple")
    publish_wheels(folder / "simple", [Wheel(name, "1.0") for name in ("plain", "generator", "helper")])
    loose = {"pyproject.toml": '[project]\nname = "loose"\nversion = "1.0"\n', "loose.py": ""}
    publish_archive(
        folder / "simple", "loose", "1.0", loose | {"PKG-INFO": "Metadata-Version: 2.2\nName: loose\nVersion: 1.0"}
    )
    publish(folder / "conda-forge/win-64", [Record("pixi", "0.69.0", files={"Library/bin/pixi.exe": "MZ"})])
    return folder


@pytest.fixture
def stranger(tmp_path, channels):
    """Their mirror does not answer."""
    mirror = Mirror(channels)
    mirror.stop()
    far = User(tmp_path / "far", mirror, None)
    far.env["PATH"] = os.pathsep.join(each for each in os.get_exec_path() if not shutil.which("pixi", path=each))
    return far


def moved(project, tmp_path):
    ignored = shutil.ignore_patterns(".pixi", "*.so", "compile_commands.json")
    return shutil.copytree(project, tmp_path / "elsewhere/clone", ignore=ignored)


def test_a_pack_installs_with_nothing_else_and_a_wrong_one_changes_nothing(user, stranger, project, tmp_path):
    file = tmp_path / "project.pack"
    user.provision("pack", "--out", file, cwd=project, expect=0)
    with zipfile.ZipFile(file) as archive:
        assert file.stat().st_size < 1.1 * sum(each.file_size for each in archive.infolist())
        middle = next(each for each in archive.infolist() if "pytorch" in each.filename).header_offset + 200
    clone, whole = moved(project, tmp_path), file.read_bytes()
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    before = snapshot(clone), snapshot(stranger.home)
    for damaged in (flipped, whole[:-100], b"", b"text"):
        (tmp_path / "bad.pack").write_bytes(damaged)
        assert stranger.provision(*INSTALL, tmp_path / "bad.pack", cwd=clone, expect=1).causes == ["pack-damaged"]
    user.provision("add", "tqdm", "--no-install", cwd=project, expect=0)
    assert stranger.provision(*INSTALL, file, cwd=project, expect=1).causes == ["pack-mismatch"]
    assert (snapshot(clone), snapshot(stranger.home)) == before and not (project / ".pixi/envs").exists()

    assert stranger.provision(*INSTALL, file, cwd=clone, expect=0).json["stack"] == "default"
    assert_whole(clone)
    assert stranger.provision("run", "printenv", "CUDAARCHS", cwd=clone, expect=0).stdout == "86\n"
    assert "not a pack" in user.provision("pack", "--out=pixi.toml", cwd=project, expect=2).stderr


def test_a_pack_for_another_platform_has_its_pixi_and_is_refused_here(user, folder, tmp_path):
    user.provision("create", "--cuda=12.8", "--platform=win-64,linux-64", "--no-install", cwd=folder, expect=0)
    files = user.provision("pack", "--platform=windows", "--out=../w.pack", "--json", cwd=folder, expect=0).json[
        "files"
    ]
    assert {"kind": "pixi", "name": "bin/pixi.exe"} in files
    assert any(each["name"].startswith("cuda-nvcc_win-64") for each in files)
    [error] = user.provision(*INSTALL, "../w.pack", cwd=folder, expect=1).json["findings"]
    assert error["evidence"] == "it was made for win-64, and this is linux-64"


@pytest.mark.slow
def test_wheels_archives_git_tools_and_builds_travel_and_an_edit_builds_again(user, stranger, folder, tmp_path):
    pure = {"pyproject.toml": '[project]\nname = "pure"\nversion = "1.0"\n', "pure.py": ""}
    repository(tmp_path / "fetched", plain_package("fetched", "helper"))
    repository(tmp_path / "pure", pure)
    write_tree(folder / "ops", compiled_package("ops", tools=["generator"]))
    flags = ("--cuda=12.8", "--torch=2.10", "--torch-from=wheels", "--python=3.11", "--gpu=8.6", "--yes")
    user.provision("create", *flags, "--no-install", cwd=folder, expect=0)
    append(
        folder / "pixi.toml",
        f'\n[pypi-dependencies]\nplain = "*"\nloose = "*"\npure = {{ git = "{(tmp_path / "pure").as_uri()}" }}\n',
    )
    sources = ("ops", f"git+{(tmp_path / 'fetched').as_uri()}")
    user.provision("add", "--extension", *sources, "--no-verify", cwd=folder, expect=0)
    shutil.rmtree(user.home / "provision/wheels")
    user.provision("pack", "--out", file := tmp_path / "all.pack", cwd=folder, expect=0)
    clone = moved(folder, tmp_path)
    for gone in ("fetched", "pure", "project"):
        shutil.rmtree(tmp_path / gone)

    ran = stranger.provision(*INSTALL, file, cwd=clone, expect=0)
    assert {each["name"]: each["status"] for each in ran.json["extensions"]} == {"ops": "stored", "fetched": "stored"}
    file.unlink()
    edit(clone / "ops/m.c", "kernel for", "new kernel for")
    stranger.provision("build", cwd=clone, expect=0)
    stranger.provision("install", "--no-verify", cwd=clone, expect=0)
    script = "import torch, plain, loose, pure, fetched, helper, ops; print(ops._C.__doc__)"
    assert stranger.provision("run", "python", "-c", script, cwd=clone, expect=0).stdout == "new kernel for 8.6\n"
