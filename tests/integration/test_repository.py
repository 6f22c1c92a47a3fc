"""A repository's requirements and extensions, with real pixi, generated channels and a generated index."""

import shutil
import subprocess
import sys

import pytest

from provisioner import toml
from provisioner.pixi.lock import read_lock
from tests.support.building import git, repository
from tests.support.mirror import committed_files
from tests.support.packages import Record, publish
from tests.support.packages_wheels import LINUX, Wheel, publish_archive, publish_wheels
from tests.support.team import append, edit
from tests.support.trees import write_tree

CREATE = ("create", "--cuda=12.8", "--torch=2.10", "--torch-from=wheels", "--python=3.12", "--gpu=8.6", "--no-install")
KERNELS = "from torch.utils.cpp_extension import *\nsetup(name={!r}, install_requires={!r})"


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("more") / "channels")
    old, new = f"cp38-cp38-{LINUX}", f"cp312-cp312-{LINUX}"
    wheels = [Wheel("fast", "1.0", old), Wheel("fast", "1.5", new), Wheel("fast", "2.0", new)]
    wheels += [Wheel("attention", "1.0", requires=("torch==2.6.0",)), Wheel("attention", "2.0", requires=("torch",))]
    wheels += [Wheel("stuck", "1.0", requires=("torch==2.6.0",)), Wheel("legacy", "1.0", requires=("numpy<2",))]
    wheels += [Wheel("plain", "1.0"), Wheel("plain", "2.0"), Wheel("helper", "1.0"), Wheel("private", "9.0")]
    wheels += [Wheel("meshes", "1.0", "cp312-cp312-manylinux_2_31_x86_64"), Wheel("solver", "1.0", old)]
    wheels += [
        Wheel("opencv-python", "4.5.5", f"cp37-abi3-{LINUX}", ("numpy",)),
        Wheel("outer", "1.0", requires=("plain",)),
        Wheel("futuristic", "1.0", "cp312-cp312-manylinux_2_99_x86_64"),
    ]
    publish_wheels(folder / "simple", wheels)
    publish_wheels(folder / "own-index", [Wheel("inhouse", "1.0")])
    publish_archive(folder / "simple", "kernels", "1.0", {"setup.py": KERNELS.format("kernels", ["helper"])})
    records = [
        Record("plyfile", "1.1", depends=("python", "numpy")),
        Record("lpips", "0.1", depends=("python", "pytorch")),
    ]
    publish(folder / "conda-forge/linux-64", [*records, Record("solver", "1.0", depends=("python",))])
    publish(folder / "own/linux-64", [Record("private", "1.0")])
    publish(folder / "own/noarch", [])
    return folder


@pytest.fixture
def run(user, folder):
    def provision(*arguments, expect=0):
        return user.provision(*arguments, "--json", cwd=folder, expect=expect)

    return provision


def versions(folder):
    lock = read_lock(folder / "pixi.lock")
    conda = {f"conda:{name}": package.version for name, package in lock.packages["linux-64"].items()}
    return conda | {name: wheel.version for name, wheel in lock.wheels["linux-64"].items()}


def stored(folder):
    return toml.loads((folder / "pixi.toml").read_text())["tool"]["provision"]


def said(ran, cause):
    return [finding["summary"] for finding in ran.json["findings"] if finding["cause"] == cause]


def test_old_pins_give_way_and_the_rest_hold(run, folder):
    lines = "torch==1.7\nfast==1.0\nattention==1.0\nstuck\nnowhere\nplain==1.0\nlegacy\nargparse\nwin; os_name=='nt'"
    environment = "dependencies:\n- cudatoolkit=10.2\n- plyfile=0.7\n- lpips\n- tqdm=4.66=py37_0"
    write_tree(folder, {"requirements.txt": lines, "environment.yml": environment})
    ran = run(*CREATE)
    locked = versions(folder)
    wanted = {"fast": "1.5", "attention": "2.0", "plain": "1.0", "legacy": "1.0", "lpips": "0.1.4", "torch": "2.10.0"}
    assert locked.items() >= (wanted | {"conda:numpy": "1.26", "conda:plyfile": "1.1"}).items()
    assert not {"conda:pytorch", "numpy", "stuck", "conda:cudatoolkit"} & set(locked)
    assert sorted(line.split()[1] for line in said(ran, "requirement-left-out")) == ["argparse", "nowhere", "stuck"]
    relaxed = sorted(line.split()[1].rstrip(":") for line in said(ran, "requirement-relaxed"))
    assert relaxed == ["attention==1.0", "fast==1.0", "plyfile=0.7.*"]
    assert "lpips: taken from PyPI" in said(ran, "requirement-changed")[0]
    assert (folder / "environment.yml").read_text() == environment
    run("check")


def test_pypi_does_not_stand_in_for_what_the_author_built(run, folder):
    write_tree(folder, {"environment.yml": "dependencies:\n- private=0.1=dev_0\n- plain=1.0=py38_0\n- helper=1.0"})
    checkout, built = said(run(*CREATE), "requirement-left-out")
    assert "private" in checkout and "plain" in built
    assert {"private", "plain", "helper"} & set(versions(folder)) == {"helper"}


@pytest.mark.parametrize("line", ["private==9.0", "Private>=0.1", "private[dev]"])
def test_the_repositorys_own_name_is_never_taken_from_the_index(run, folder, line):
    environment = f"dependencies:\n- pip:\n  - {line}\n  - helper"
    write_tree(folder, {"environment.yml": environment, "setup.py": "setup(name='private')"})
    run(*CREATE)
    assert {"private", "helper"} & set(versions(folder)) == {"helper"}


def test_what_an_index_does_not_say_outright(run, folder):
    write_tree(
        folder,
        {
            "requirements.txt": "meshes\nfuturistic\nsolver\nopencv-python==4.5.5\nouter\n-c limits.txt",
            "limits.txt": "plain<2\nhelper",
        },
    )
    ran = run(*CREATE)
    [advice] = said(ran, "requirement-left-out")
    assert versions(folder).items() >= {"conda:solver": "1.0", "opencv-python": "4.5.5", "numpy": "1.26.4"}.items()
    assert versions(folder)["plain"] == "1.0" and "helper" not in versions(folder)
    assert "futuristic" in advice and "2.99" in advice
    assert "meshes" in versions(folder) and stored(folder)["glibc"] == "2.31" and "teammate" in ran.text


def test_check_notices_a_change_and_update_follows_it(run, folder):
    write_tree(folder, {"requirements.txt": "-r more.txt", "more.txt": "plain==1.0\nhelper"})
    run(*CREATE)
    append(folder / "more.txt", "  # only a comment")
    run("check")
    write_tree(folder, {"more.txt": "plain==2.0"})
    assert said(run("check", expect=1), "stale-lock") == [
        "the requirements in more.txt have changed since they were locked"
    ]
    run("update", "--no-install")
    assert versions(folder)["plain"] == "2.0" and "helper" not in versions(folder)
    assert "more.txt:1" in run("remove", "plain", expect=2).text
    run("update", "--no-install", "--no-requirements")
    assert "plain" not in versions(folder)
    run("check")


def test_an_older_project_is_left_as_it_is_until_it_asks(run, folder):
    run("create", "--cuda", "12.9", "--gpu", "8.6", "--no-install")
    write_tree(folder, {"environment.yaml": "dependencies: [tqdm]", "ops/setup.py": KERNELS.format("ops", [])})
    run("update", "--no-install")
    assert stored(folder)["format"] == 1 and "conda:tqdm" not in versions(folder)
    run("update", "--no-install", "--requirements")
    assert stored(folder)["extensions"] == [{"name": "ops", "path": "ops"}]
    assert stored(folder)["format"] == 2 and "conda:tqdm" in versions(folder)


def test_places_that_only_the_files_name_need_consent(run, folder, mirror):
    index = f"{mirror.url}own-index"
    files = {
        "requirements.txt": f"--extra-index-url {index.replace('//', '//me:hunter2@')}\ninhouse",
        "environment.yml": "channels: [own, defaults]\ndependencies: [private]",
    }
    write_tree(folder, files)
    ran = run(*CREATE, expect=4)
    assert not any(map(mirror.contacted, ("own", "own-index", "defaults", "simple")))
    assert not (folder / "pixi.lock").exists()
    [advice] = [finding["fix"] for finding in ran.json["findings"] if finding["cause"] == "consent-needed"]
    run(*advice.split()[1:])
    assert stored(folder)["sources"] == [index, "own"]
    run("update", "--no-install")
    assert {"conda:private", "inhouse"} <= set(versions(folder)) and not mirror.contacted("defaults")
    written = [content for name, content in committed_files(folder).items() if name not in files]
    assert not any(b"hunter2" in content for content in (*written, ran.text.encode()))


def test_requirements_that_build_with_torch_are_extensions_and_the_list_is_the_users(run, folder, tmp_path):
    far = repository(tmp_path / "far.git", {"setup.py": KERNELS.format("far", ["kernels", "plain"])})
    files = {"requirements.txt": f"git+{far.as_uri()}@main", "ops/setup.py": KERNELS.format("ops", ["far"])}
    write_tree(folder, files)
    run(*CREATE)
    kernels, fetched, ops = stored(folder)["extensions"]
    assert (kernels["archive"], len(kernels["sha256"])) == ("kernels==1.0", 64)
    assert fetched == {"name": "far", "git": far.as_uri(), "rev": git(far, "rev-parse", "HEAD")}
    assert ops == {"name": "ops", "path": "ops"}
    assert {"helper", "plain"} <= set(versions(folder)) and not {"far", "kernels"} & set(versions(folder))

    git(far, "commit", "--allow-empty", "-m", "later")
    edit(folder / "pixi.toml", '    { name = "ops", path = "ops" },\n', "")
    alone = subprocess.run([sys.executable, ".provision/build_extensions.py"], cwd=folder, capture_output=True)
    assert alone.returncode == 1 and b"provision update" in alone.stderr
    run("update", "--no-install")
    assert stored(folder)["extensions"] == [kernels, fetched]
    write_tree(folder, {"requirements.txt": "plain"})
    run("update", "--no-install")
    assert "extensions" not in stored(folder) and not (folder / ".provision/build_extensions.py").exists()
    run("add", "--extension", "ops", "-C", "a=b", "--no-install")
    assert stored(folder)["extensions"] == [ops | {"settings": ["a=b"]}]
    run("check")


def test_the_index_never_stands_in_for_the_repositorys_own_package(run, folder):
    files = {"ops/setup.py": KERNELS.format("ops", ["private"]), "libs/p/setup.py": "setup(name='private')"}
    write_tree(folder, files)
    run(*CREATE)
    assert [extension["path"] for extension in stored(folder)["extensions"]] == ["libs/p", "ops"]
    [line] = said(run("remove", "private", "--no-install"), "requirement-left-out")
    assert "libs/p" in line and "private" not in versions(folder)


def test_add_and_remove(run, folder):
    run(*CREATE)
    before = committed_files(folder)
    run("add", "tqdm", "--dry-run")
    run("add", "nowhere", "--no-install", expect=3)
    run("add", "--pypi", "stuck", "--no-install", expect=3)
    assert "update --torch 2.6" in run("add", "--pypi", "torch==2.6", expect=2).text
    assert "add --pypi lpips" in run("add", "--conda", "lpips", expect=3).text
    run("remove", "ninja", expect=2)
    assert committed_files(folder) == before

    run("add", "tqdm", "plain<2", "lpips", "kernels", "--no-install")
    manifest = toml.loads((folder / "pixi.toml").read_text())
    assert manifest["dependencies"] == {"tqdm": ">=4.67"}
    assert manifest["pypi-dependencies"] == {"plain": "<2", "lpips": ">=0.1.4"}
    assert [extension["name"] for extension in stored(folder)["extensions"]] == ["kernels"]
    assert all(name in (folder / "environment.yml").read_text() for name in ("tqdm", "plain"))
    run("check")
    run("remove", "TQDM", "plain", "lpips", "kernels", "--no-install")
    assert committed_files(folder)["conda-lock.yml"] == before["conda-lock.yml"]
    run("check")


def test_an_empty_submodule_is_fetched_only_when_agreed(run, user, folder, tmp_path):
    sub = repository(tmp_path / "sub", {"setup.py": KERNELS.format("sub", [])})
    git(repository(folder, {"train.py": ""}), "submodule", "add", sub.as_uri(), "libs/sub")
    git(folder, "submodule", "deinit", "--force", "libs/sub")
    assert said(run(*CREATE, "--dry-run", "--yes"), "submodule-missing")
    assert not any((folder / "libs/sub").iterdir())
    run(*CREATE, "--yes")
    assert stored(folder)["extensions"] == [{"name": "sub", "path": "libs/sub"}]
