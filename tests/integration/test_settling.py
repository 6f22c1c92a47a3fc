"""Requirements that need choosing or settling, with real uv and pixi, generated channels and a generated index."""

import shutil

import pytest

from tests.integration.test_repository import KERNELS, said, stored, versions
from tests.support.packages import Record, publish
from tests.support.packages_wheels import LINUX, Wheel, publish_archive, publish_wheels
from tests.support.team import append, edit
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow

CREATE = ("create", "--cuda=12.8", "--torch=2.10", "--torch-from=wheels", "--gpu=8.6", "--no-install")


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("settling") / "channels")
    wheels = [Wheel("fast", "1.0", f"cp311-cp311-{LINUX}"), Wheel("fast", "2.0", f"cp312-cp312-{LINUX}")]
    wheels += [Wheel(name, "1.0") for name in ("einops", "helper", "base")] + [Wheel("base", "2.0")]
    for name in "abcde":
        wheels += [Wheel(name, "1.0", requires=("torch==2.6.0",)), Wheel(name, "2.0")]
    wheels += [
        Wheel("restorer", "1.0", requires=("kernels", "base<2")),
        Wheel("upscaler", "1.0", requires=("restorer",)),
    ]
    wheels += [Wheel("torchcodec", release, f"cp312-cp312-{LINUX}") for release in ("0.1.0", "0.10.0", "0.17.0")]
    wheels += [Wheel("modern", "1.0", requires=("plyfile>=1",)), Wheel("plyfile", "1.1")]
    publish_wheels(folder / "simple", wheels)
    publish_archive(folder / "simple", "kernels", "1.0", {"setup.py": KERNELS.format("kernels", ["helper"])})
    publish(folder / "conda-forge/linux-64", [Record("plyfile", each, depends=("python",)) for each in ("0.7", "1.1")])
    return folder


@pytest.fixture
def run(user, folder):
    return lambda *arguments, expect=0: user.provision(*arguments, "--json", "-v", cwd=folder, expect=expect)


def pixi_runs(ran):
    return ran.stderr.count(" lock --manifest-path")


def test_many_conflicts_take_no_more_runs_of_pixi_and_pins_choose_the_python(run, folder):
    write_tree(folder, {"requirements.txt": "fast==1.0\n" + "".join(f"{name}==1.0\n" for name in "abcde")})
    ran = run(*CREATE)
    assert 1 <= pixi_runs(ran) <= 3
    assert versions(folder).items() >= ({"fast": "1.0"} | dict.fromkeys("abcde", "2.0")).items()
    assert versions(folder)["conda:python"].startswith("3.11")


def test_a_dependency_that_builds_with_torch_is_recorded_with_those_that_require_it(run, folder):
    write_tree(folder, {"requirements.txt": "upscaler\ntorchcodec==0.1"})
    run(*CREATE, "--python=3.12")
    recorded = {each["name"]: each.get("wheel", False) for each in stored(folder)["extensions"]}
    assert recorded == {"kernels": False, "restorer": True, "upscaler": True}
    assert versions(folder).items() >= {"helper": "1.0", "base": "1.0", "torchcodec": "0.10.0"}.items()
    assert not {"kernels", "restorer"} & set(versions(folder))
    run("update", "--no-install")
    assert {each["name"] for each in stored(folder)["extensions"]} == set(recorded)


def test_a_conda_pin_that_a_wheel_contradicts_gives_way(run, folder):
    write_tree(folder, {"environment.yml": "dependencies:\n- plyfile=0.7\n- pip:\n  - modern"})
    ran = run(*CREATE, "--python=3.12")
    [relaxed] = said(ran, "requirement-relaxed")
    assert "plyfile" in relaxed and versions(folder).items() >= {"conda:plyfile": "1.1", "modern": "1.0"}.items()


def test_instructions_are_locked_and_only_their_commands_count_for_check(run, folder):
    files = {"README.md": "# Demo\n## Install\n    sh setup.sh\n", "setup.sh": "pip install base==1.0"}
    write_tree(folder, files | {"main.py": "import torch, base, einops, mystery"})
    ran = run(*CREATE, "--python=3.12")
    assert versions(folder).items() >= {"base": "1.0", "einops": "1.0"}.items()
    [warning] = [each for each in ran.json["findings"] if each["cause"] == "import-unprovided"]
    assert warning["evidence"] == "main.py:1: mystery" and stored(folder)["entry-points"] == ["main.py"]
    edit(folder / "README.md", "# Demo\n", "# Demo\n\nIt is *good*.\n\n")
    run("check")
    append(folder / "setup.sh", " helper")
    assert run("check", expect=1).causes == ["stale-lock"]


def test_packages_in_subfolders_are_locked_and_stay_current(run, folder):
    write_tree(folder, {"lib/pyproject.toml": '[project]\nname = "lib"\nversion = "1"\ndependencies = ["helper"]'})
    run(*CREATE, "--python=3.12")
    assert "helper" in versions(folder) and not run("check").causes


def test_a_repositorys_own_manifest_is_named_with_a_way_on(run, folder):
    text = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64"]\n[dependencies]\npython = "3.7.*"\n'
    write_tree(folder, {"pixi.toml": text})
    [finding] = run(*CREATE, expect=3).json["findings"]
    assert "pixi.toml" in finding["summary"] and finding["fix"].startswith("mv pixi.toml pixi.original.toml\n")
    assert (folder / "pixi.toml").read_text() == text
