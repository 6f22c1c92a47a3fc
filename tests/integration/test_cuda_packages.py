"""Known CUDA packages in a project, with real pixi, generated channels and makers' pages on loopback."""

import json
import shutil
import sys

import pytest

from provisioner import toml
from provisioner.pixi.lock import read_lock
from tests.support.building import git, repository
from tests.support.cuda_wheels import cuda_wheel, git_instead_of_github, on_github, on_index, serve_makers
from tests.support.packages import Record, publish
from tests.support.packages_wheels import LINUX, WINDOWS, Wheel, publish_archive, publish_wheels
from tests.support.team import append
from tests.support.trees import write_tree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux"),
]

STACK = ("--cuda=12.8", "--torch-from=wheels", "--python=3.12", "--gpu=8.6", "--no-install")
CREATE = ("create", "--torch=2.10", *STACK)
TAG = f"cp312-cp312-{LINUX}"


def sources(name, kernel=""):
    return {"setup.py": f"from torch.utils.cpp_extension import *\nsetup(name={name!r})", "a.cu": kernel}


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("cuda") / "channels")
    index = folder / "simple"
    codecs = [Wheel("torchcodec", version, TAG) for version in ("0.9.1", "0.10.0", "0.17.0")]
    publish_wheels(index, [*codecs, Wheel("videos", "1.0", requires=("torchcodec",)), Wheel("nunchaku", "0.16.1")])
    on_index(index, "spconv-cu126", "2.3.8", "spconv.core_cc", tag=TAG)
    for name, version in (("flash-attn", "2.8.3"), ("torch-scatter", "2.1.2"), ("causal-conv1d", "1.6.0")):
        publish_archive(index, name, version, sources(name))
    flash = ("Dao-AILab/flash-attention", "flash-attn", "2.8.3+cu12torch2.10cxx11abiTRUE", "flash_attn_2_cuda")
    on_github(folder, *flash, tag="cp312-cp312-linux_x86_64")
    scatter = cuda_wheel(
        folder / "whl/torch-2.8.0+cu128", "torch-scatter", "2.1.2+pt28cu128", "torch_scatter._scatter_cuda", tag=TAG
    )
    link = f"torch-2.8.0%2Bcu128/{scatter.name.replace('+', '%2B')}"
    (folder / "whl/torch-2.8.0+cu128.html").write_text(
        f'<html><body><a href="{link}">{scatter.name}</a><br></body></html>'
    )
    cuda_build = Record("causal-conv1d", "1.5.0", depends=("python", "pytorch", "cuda-version >=12"))
    publish(folder / "conda-forge/linux-64", [cuda_build, Record("eigen", "3.4.0"), Record("eigen", "5.0.0")])
    return folder


@pytest.fixture
def run(user, folder, tmp_path):
    serve_makers(user)

    def provision(*arguments, expect=0):
        return user.provision(
            *arguments, "--json", cwd=folder, env=git_instead_of_github(tmp_path / "git"), expect=expect
        )

    return provision


def wheels(folder, platform="linux-64"):
    return {name.replace("_", "-"): wheel for name, wheel in read_lock(folder / "pixi.lock").wheels[platform].items()}


def stored(folder):
    return toml.loads((folder / "pixi.toml").read_text())["tool"]["provision"]


def test_names_in_a_requirements_file_mean_the_real_packages(run, folder, tmp_path):
    origin = repository(tmp_path / "git/facebookresearch/detectron2", sources("detectron2", "#include <Eigen/Dense>"))
    write_tree(folder, {"requirements.txt": "spconv-cu118\ndetectron2\nvideos\ndiff-gaussian-rasterization\n"})
    ran = run(*CREATE, "--yes")
    locked = {name: wheel.version for name, wheel in wheels(folder).items()}
    assert locked.items() >= {"spconv-cu126": "2.3.8", "torchcodec": "0.10.0", "torchvision": "0.25.0"}.items()
    assert stored(folder)["extensions"][0]["rev"] == git(origin, "rev-parse", "HEAD")
    assert read_lock(folder / "pixi.lock").packages["linux-64"]["eigen"].version == "3.4.0"
    assert {each["name"]: each["status"] for each in ran.json["packages"]} == {
        "spconv-cu126": "prebuilt",
        "detectron2": "compiles",
    }
    assert "it stands for spconv-cu118" in ran.stderr and "has no single source" in ran.stderr
    assert stored(folder)["format"] == 2
    run("add", "--pypi", "numpy", "--no-install")
    assert "eigen" in read_lock(folder / "pixi.lock").packages["linux-64"]
    run("check")


def test_without_consent_nothing_stands_in(run, folder, mirror):
    write_tree(folder, {"requirements.txt": "nunchaku\nflash-attn"})
    assert "consent-needed" in run(*CREATE).causes
    assert "nunchaku" not in wheels(folder) and not mirror.contacted("Dao-AILab")
    assert [each["archive"] for each in stored(folder)["extensions"]] == ["flash-attn==2.8.3"]


def test_a_makers_wheel_is_locked_by_url_and_hash_and_the_other_platform_compiles(run, folder, user):
    run(*CREATE, "--platform=linux-64", "--platform=win-64", "--yes")
    run("add", "flash_attn", "--yes", "--no-install")
    address = wheels(folder)["flash-attn"].location
    assert "/Dao-AILab/flash-attention/releases/download/v2.8.3/" in address
    assert "#sha256=" in address and "flash-attn" not in wheels(folder, "win-64")
    settings = stored(folder)
    assert (settings["format"], settings["cuda-packages"]) == (3, ["flash-attn"])
    assert settings["extensions"][0]["platforms"] == ["win-64"]
    run("check")
    run("add", "--force", "flash-attn", "--no-install")
    assert "flash-attn" not in wheels(folder) and "platforms" not in stored(folder)["extensions"][0]
    run("remove", "flash-attn", "--no-install")
    assert not {"extensions", "cuda-packages", "compile"} & set(stored(folder))


def test_the_stack_is_one_for_which_the_package_exists_prebuilt(run, folder):
    write_tree(folder, {"environment.yml": "channels: [pyg]\ndependencies:\n- pytorch-scatter\n"})
    assert run("create", *STACK, "--dry-run").json["platforms"]["linux-64"]["torch"] == "2.10.0"
    ran = run("create", *STACK, "--yes")
    assert ran.json["platforms"]["linux-64"]["torch"] == "2.8.0"
    assert wheels(folder)["torch-scatter"].version == "2.1.2+pt28cu128"


def test_conda_forge_comes_before_the_makers(run, folder, mirror):
    write_tree(folder, {"requirements.txt": "causal_conv1d"})
    run("create", "--cuda=12.9", "--gpu=8.6", "--no-install", "--yes")
    assert read_lock(folder / "pixi.lock").packages["linux-64"]["causal-conv1d"].version == "1.5.0"
    assert not mirror.contacted("Dao-AILab")


def test_add_refuses_what_cannot_work_and_changes_nothing(run, folder, mirror):
    run(*CREATE[:-2], "--gpu=7.5", "--no-install")
    before = (folder / "pixi.toml").read_bytes()
    assert run("add", "flash-attn", "--yes", expect=3).causes == ["package-unsupported"]
    assert run("add", "detectron2", expect=4).causes == ["consent-needed"]
    assert (folder / "pixi.toml").read_bytes() == before and not mirror.contacted("simple/flash-attn")


def test_own_copies_and_spelled_out_sources_win(run, folder, tmp_path):
    fork = repository(tmp_path / "fork", sources("nvdiffrast"))
    old = "https://github.com/Dao-AILab/flash-attention/releases/download/v2.5.8/flash_attn-2.5.8+cu118torch2.1cxx11abiFALSE-cp310-cp310-linux_x86_64.whl"
    lines = f"simple-knn\nnvdiffrast\ngit+{fork.as_uri()}\n{old}"
    write_tree(
        folder,
        {"requirements.txt": lines} | {f"third_party/k/{name}": text for name, text in sources("simple_knn").items()},
    )
    run(*CREATE, "--yes")
    where = {each["name"]: each.get("path") or each["git"] for each in stored(folder)["extensions"]}
    assert where == {"simple-knn": "third_party/k", "nvdiffrast": fork.as_uri()}
    assert wheels(folder)["flash-attn"].version.startswith("2.8.3+cu12torch2.10")


def test_a_projects_own_row_and_a_teams_wheels(run, folder, tmp_path):
    fork = repository(tmp_path / "git/us/ops", sources("our-ops"))
    run(*CREATE)
    row = 'modules = ["ours"]\nkernels = "ours._C"\non_index = "absent"\ngit = "https://github.com/us/ops"\n'
    append(
        folder / "pixi.toml", f'\n[tool.provision.packages.our-ops]\n{row}variables = {{ OURS = "{{capabilities}}" }}\n'
    )
    run("add", "ours", "--no-install")
    assert stored(folder)["extensions"][0]["rev"] == git(fork, "rev-parse", "HEAD")
    assert json.loads((folder / ".provision/extensions.json").read_text())["variables"]["linux-64"]["OURS"] == "8.6"
    cuda_wheel(folder / "dist", "our-ops", "1.0+cu128torch2.10", "ours._C", tag="cp312-cp312-manylinux_2_31_x86_64")
    cuda_wheel(folder / "dist", "our-ops", "2.0+cu128torch2.10", "ours._C", tag=f"cp312-cp312-{WINDOWS}")
    ran = run("add", "ours", "--find-links", "dist", "--no-install")
    settings = stored(folder)
    assert (settings["find-links"], settings["glibc"], "extensions" in settings) == (["dist"], "2.31", False)
    assert "teammate" in ran.stderr and wheels(folder)["our-ops"].location.startswith("./dist/our_ops-1.0")
    assert row in (folder / "pixi.toml").read_text()
    run("check")
