"""The exported files, judged by the tools that read them."""

import fnmatch
import json
import re
import shutil

import pytest
import yaml

from provisioner.pixi.lock import read_lock
from provisioner.project.project import project_in
from tests.support import conda
from tests.support.mirror import committed_files
from tests.support.team import edit
from tests.support.trees import write_tree

pytest_plugins = ["tests.support.team"]
CREATE = ("create", "--gpu", "8.6", "--no-install")
WORKFLOW = ".github/workflows/provision.yml"


def load(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture
def label_project(user, folder):
    platforms = ("--platform", "linux-64,win-64")
    user.provision(*CREATE, "--cuda", "11.8", *platforms, "--yes", cwd=folder, expect=0)
    return folder


def test_each_platform_has_its_pins_and_the_lock_has_every_package(label_project):
    linux, windows = (load(label_project / name) for name in ("environment.yml", "environment.win-64.yml"))
    for each in (linux, windows):
        assert each["channels"][0] == "nvidia/label/cuda-11.8.0"
        assert each["channels"][-1] == "conda-forge"
        assert any(spec.startswith("nvidia/label/cuda-11.8.0::cuda-nvcc") for spec in each["dependencies"])
    assert "gxx_linux-64" in str(linux)
    assert "gxx" not in str(windows)
    exported, lock = load(label_project / "conda-lock.yml")["package"], read_lock(project_in(label_project).lock)
    assert {(each["platform"], each["url"], each["hash"]["md5"]) for each in exported} == {
        (platform, each.url, each.md5) for platform, some in lock.packages.items() for each in some.values()
    }
    assert json.loads((label_project / ".vsconfig").read_text())["components"]


@pytest.mark.slow
def test_conda_lock_accepts_the_lock(user, label_project):
    user.run(conda.tool("conda-lock"), "render", "--kind", "explicit", "conda-lock.yml", cwd=label_project)
    for platform, packages in read_lock(project_in(label_project).lock).packages.items():
        lines = (label_project / f"conda-{platform}.lock").read_text().splitlines()
        assert {line for line in lines if "://" in line} == {f"{each.url}#{each.md5}" for each in packages.values()}


def test_the_users_own_files_are_kept_and_our_names_stay(user, folder):
    own = ("environment.yaml", "conda-lock.yml", "Dockerfile", ".dockerignore", WORKFLOW, ".vsconfig")
    for name in own:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine\n")
    assert ".vsconfig is your own" in user.provision(*CREATE, "--platform", "linux-64,win-64", cwd=folder).stderr
    for kind in ("docker", "github"):
        user.provision("export", kind, cwd=folder, expect=0)
    assert {(folder / name).read_text() for name in own} == {"mine\n"}
    for name in own:
        (folder / name).unlink()
    user.provision("update", "--no-install", cwd=folder, expect=0)
    files = set(committed_files(folder))
    assert {"environment.provision.yml", "provision.conda-lock.yml", "Dockerfile.provision"} <= files
    assert not {"environment.yml", "conda-lock.yml", "Dockerfile", WORKFLOW} & files


def test_a_file_of_the_users_under_our_second_name_is_kept_too(user, clone):
    write_tree(clone, {"Dockerfile": "mine\n", "Dockerfile.provision": "mine\n"})
    for _ in range(2):
        assert "Dockerfile.provision2" in user.provision("export", "docker", "--json", cwd=clone).json["files"]
    assert (clone / "Dockerfile.provision").read_text() == "mine\n"


def test_export_mends_what_pixi_add_left_stale_and_hides_nothing_else(user, clone, mirror):
    user.pixi("add", "--no-install", "tqdm", cwd=clone)
    assert "provision export conda" in user.provision("check", cwd=clone, expect=1).text
    mirror.requests.clear()
    user.provision("export", "Docker", cwd=clone, expect=0)
    assert not mirror.requests
    assert "tqdm" in (clone / "environment.yml").read_text()
    user.provision("check", cwd=clone, expect=0)

    manifest = clone / "pixi.toml"
    manifest.write_text(manifest.read_text().replace('gpus = ["8.6"]', 'gpus = ["9.0"]'))
    user.provision("export", "github", cwd=clone, expect=0)
    assert "[tool.provision] has changed" in user.provision("check", cwd=clone, expect=1).text
    with (clone / "Dockerfile").open("a") as file:
        file.write("# mine\n")
    user.provision("update", "--cuda", "12.6", "--no-install", cwd=clone, expect=0)
    assert "CUDA=12.6" in (clone / "Dockerfile").read_text()
    assert (clone / "Dockerfile.bak").read_text().endswith("# mine\n")


def test_actionlint_accepts_the_workflow(user, label_project):
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    user.provision("export", "github", cwd=label_project, expect=0)
    assert user.run("actionlint", WORKFLOW, cwd=label_project) == ""
    jobs = load(label_project / WORKFLOW)["jobs"]["build"]["strategy"]["matrix"]["include"]
    assert [job["platform"] for job in jobs] == ["linux-64", "win-64"]


def test_an_export_that_cannot_work_is_refused(user, folder):
    user.provision(*CREATE, "--platform", "win-64", cwd=folder, expect=0)
    before = committed_files(folder)
    assert "--platform linux-64" in user.provision("export", "docker", cwd=folder, expect=2).stderr
    assert "conda, docker, devcontainer" in user.provision("export", "podman", cwd=folder, expect=2).stderr
    for typed, kind in (("Singularity", "apptainer"), ("dev-container", "devcontainer"), ("Dockerfile", "docker")):
        assert f"try: provision export {kind}\n" in user.provision("export", typed, cwd=folder, expect=2).stderr
    assert committed_files(folder) == before


PRIVATE = [".git/config", "libs/a/.git", ".venv/pyvenv.cfg", "venv/x", ".pixi/x", ".env", "a/.env.local", "a/tls.key"]
PUBLIC = ["env/maze.py", "secrets.py", ".gitmodules", "libs/a/setup.py", ".provision/activate.sh", "pixi.lock"]


def test_no_history_environment_or_credential_enters_the_image(user, clone):
    user.provision("export", "docker", cwd=clone, expect=0)
    patterns = [line.removeprefix("**/") for line in (clone / ".dockerignore").read_text().splitlines() if "**" in line]
    parts = {name: name.split("/") for name in (*PRIVATE, *PUBLIC)}
    assert [name for name in parts if any(fnmatch.filter(parts[name], each) for each in patterns)] == PRIVATE


def test_nor_where_the_dockerignore_is_the_users(user, clone, tmp_path):
    (clone / ".dockerignore").write_text("mine\n")
    user.provision("export", "docker", cwd=clone, expect=0)
    stages = (clone / "Dockerfile").read_text().replace("\\\n", "").split("\nFROM ")
    assert " . ./" not in stages[-1] and " --from=sources /opt/sources ./" in stages[-1]
    (command,) = re.findall(r"(?m)^RUN (.*)", stages[-2])
    copied = write_tree(tmp_path / "copied", dict.fromkeys((*PRIVATE, *PUBLIC), ""))
    user.run("sh", "-c", command.replace("/opt/sources", str(copied)), cwd=tmp_path)
    assert {path.relative_to(copied).as_posix() for path in copied.rglob("*") if path.is_file()} == set(PUBLIC)


def test_the_image_and_the_workflow_build_the_recorded_extensions(user, clone):
    setup = "from setuptools import setup\nfrom torch.utils.cpp_extension import CUDAExtension\n"
    write_tree(clone, {"ops/setup.py": f"{setup}setup(name='ops', ext_modules=[CUDAExtension('ops', ['a.cu'])])\n"})
    user.provision("add", "--extension", "ops", "--no-install", cwd=clone, expect=0)
    for kind in ("docker", "github"):
        user.provision("export", kind, cwd=clone, expect=0)
    assert "build-extensions" in user.pixi("task", "list", "--machine-readable", cwd=clone)
    assert "pixi run --locked build-extensions" in (clone / "Dockerfile").read_text()
    steps = load(clone / WORKFLOW)["jobs"]["build"]["steps"]
    commands = [step.get("run", "").replace("${{ matrix.stack }}", "default") for step in steps]
    assert {"pixi run --locked --environment default build-extensions", "provision check"} < set(commands)
    assert [step["with"]["pixi-version"] for step in steps if "setup-pixi" in step.get("uses", "")] == ["v0.77.0"]
    if shutil.which("actionlint"):
        assert user.run("actionlint", WORKFLOW, cwd=clone) == ""

    edit(clone / "pixi.toml", '">=0.68"', '">=0.68,<0.69"')
    user.provision("export", "github", cwd=clone, expect=0)
    assert "pixi-version: v0.68.0" in (clone / WORKFLOW).read_text()


def test_the_three_images_share_their_steps_and_pin_pixi(user, clone, tmp_path):
    write_tree(clone, {".devcontainer/devcontainer.json": "mine\n"})
    for kind in ("docker", "devcontainer", "apptainer"):
        user.provision("export", kind, cwd=clone, expect=0)
    user.provision("check", cwd=clone, expect=0)
    assert "format = 3" in (clone / "pixi.toml").read_text()
    names = ("Dockerfile", ".devcontainer/provision/Dockerfile", "apptainer.def")
    docker, container, apptainer = ((clone / name).read_text() for name in names)
    assert all(" pixi==0.69.0 " in text for text in (docker, container, apptainer))
    assert re.findall(r"(?m)^USER (.*)", docker + container) == ["dev", "dev"]
    settings = json.loads((clone / ".devcontainer/provision/devcontainer.json").read_text())
    cuda = settings["containerEnv"]["CONDA_OVERRIDE_CUDA"]
    user.run("sh", "-c", settings["postCreateCommand"], cwd=clone, CONDA_OVERRIDE_CUDA=cuda)
    assert (clone / settings["customizations"]["vscode"]["settings"]["python.defaultInterpreterPath"][13:]).exists()

    sources = write_tree(tmp_path / "sources", dict.fromkeys((*PRIVATE, *PUBLIC), ""))
    (setup,) = re.findall(r"(?s)%setup\n(.*?)\n%", apptainer)
    user.run("sh", "-ec", setup, cwd=sources, APPTAINER_ROOTFS=str(tmp_path / "image"))
    copied = tmp_path / "image/opt/project"
    assert {path.relative_to(copied).as_posix() for path in copied.rglob("*") if path.is_file()} == set(PUBLIC)
