"""`--python` and `install --conda` with the real uv.exe, micromamba.exe and conda.exe. torch is a stand-in."""

import shutil
import tarfile

import pytest

from provisioner.pixi.runner import get_pixi
from provisioner.project.project import project_in
from tests.support.building import records
from tests.support.existing_python import torch_files
from tests.support.mirror import User
from tests.support.packages_wheels import Wheel, publish_wheels
from tests.support.trees import write_tree
from tests.support.visual_studio import V14_44, put, toolset_folder
from tests.support.wine import Project, make_environment, win
from tests.wine.test_windows_activation_embedded import CL, PIXI, PROVISION, make_embedded, mirror, write_program

__all__ = ["mirror"]
pytestmark = pytest.mark.wine

TORCH = torch_files("2.9.1+cu130", "13.0", headers=False) | {"torch/__init__.py": ""}
BACKEND = f"""import zipfile
def build_wheel(folder, *rest):
    with zipfile.ZipFile(folder + "/ops-1-py3-none-any.whl", "w") as wheel:
        for path, text in {records("ops", "1")!r}.items():
            wheel.writestr(path, text)
    return "ops-1-py3-none-any.whl"
"""
MANAGERS = {"micromamba": r"C:\conda\Library\bin\micromamba.exe", "conda": r"C:\conda\Scripts\conda.exe"}
# conda.bat itself needs Windows PowerShell, so this does what conda.exe tells it to.
HOOKS = {
    "micromamba": f"@for /f %%f in ('{MANAGERS['micromamba']} shell %* -s cmd.exe') do @call %%f\n",
    "conda": rf"""@for /f %%f in ('{MANAGERS["conda"]} shell.cmd.exe %*') do @set STEPS=%%f
@for /f "tokens=1,* delims==" %%a in (%STEPS%) do @if "%%a"=="_CONDA_SCRIPT" (call "%%b") else (set "%%a=%%b")
""",
}


@pytest.fixture
def machine(tmp_path, mirror):
    """Returns a folder to work in, and a function that runs lines of cmd.exe there."""
    project, user = Project(tmp_path, layout=None), User(tmp_path / "home", mirror, None)
    instance = project.machine.visual_studio(V14_44)
    project.machine.sdk()
    write_program(toolset_folder(instance, V14_44) / "bin/Hostx64/x64/cl.exe", CL)
    write_program(tmp_path / "tools/pixi.exe", PIXI)
    publish_wheels(tmp_path / "channels/simple", [Wheel("hub", "1.0", code="fetch = 1"), Wheel("hub", "2.0")])

    def cmd(*lines, **more):
        folders = {name: win(user.env[name]) for name in ("PIXI_HOME", "PIXI_CACHE_DIR", "PROVISION_CACHE_DIR")}
        path = rf"{win(tmp_path / 'tools')};C:\windows\system32;C:\py\Library\bin;C:\extra\bin"
        return project.cmd(*lines, PATH=path, **folders, **more)

    return project.folder, cmd


def test_a_portable_python_is_mended_as_its_application_starts_it(machine, tmp_path):
    folder, cmd = machine
    embedded = make_embedded(tmp_path / "Comfy UI" / "python_embeded")
    site = write_tree(embedded / "Lib/site-packages", TORCH | records("hub", "2.0") | records("triton_windows", "3.5"))
    write_tree(site, {"hub-2.0.dist-info/RECORD": "hub/__init__.py,,\nhub-2.0.dist-info/METADATA,,\n"})
    (site / "hub-2.0.dist-info/WHEEL").unlink()
    # What the user installed for another Python, and a launcher that names a folder on its makers' machine.
    write_tree(tmp_path / "user/Python311/site-packages", torch_files("2.7.1+cu128", "12.8") | records("hub", "1.0"))
    write_program(embedded / "Scripts/pip.exe", "raise SystemExit('Fatal error in launcher')")
    write_tree(folder, {"main.py": "from hub import fetch"})
    python = f'--python "{win(embedded)}"'
    ran = cmd(
        f"{PROVISION} fix {python} --entry main.py --yes --json >fixed.json",
        f"{PROVISION} run {python} --gpu 8.6 pip list --format=json --disable-pip-version-check >listed.json",
        PYTHONUSERBASE=win(tmp_path / "user"),
    )
    assert [each["target"] for each in ran["fixed"]["repairs"]] == ["Python's headers", "hub<=1.0"], ran.output
    assert (embedded / "Include/Python.h").exists() and (embedded / "libs/python311.lib").exists()
    assert {"name": "torch", "version": "2.9.1+cu130"} in ran["listed"] and (site / "hub-1.0.dist-info").is_dir()


def test_uvs_venv_is_found_and_what_is_built_survives_a_sync(machine, mirror, tmp_path):
    folder, cmd = machine
    # With the cache's own path, these pass 260 characters.
    deep = "/".join(["a-folder-with-a-long-name"] * 9)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    sources = write_tree(tmp_path / "ops-1", {"pyproject.toml": system, "backend.py": BACKEND, f"{deep}/a.h": ""})
    with tarfile.open(folder / "ops-1.tar.gz", "w:gz") as archive:
        archive.add(sources, "ops-1")
    publish_wheels(tmp_path / "channels/simple", [Wheel("torch", "2.9.1", cuda="13.0"), Wheel("setuptools", "80")])
    write_tree(folder, {"pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["torch==2.9.1"]\n'})
    uv = {
        "UV_DEFAULT_INDEX": f"{mirror.url}simple",
        "UV_CACHE_DIR": win(tmp_path / "uv"),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    ran = cmd(
        r"uv sync --python C:\py\python.exe",
        f"{PROVISION} build ops-1.tar.gz --json >offered.json",
        f"{PROVISION} build ops-1.tar.gz --python .venv --gpu 8.6 --yes --json >built.json",
        r"uv sync",
        r'.venv\Scripts\python.exe -c "import ops"',
        **uv,
    )
    assert ran["offered"]["findings"][0]["fix"].endswith(r".venv\Scripts\python.exe"), ran.output
    assert ran["built"]["status"] == "built" and "wheels/ops-1" in (folder / "pyproject.toml").read_text()


@pytest.mark.parametrize("manager", MANAGERS)
def test_a_conda_environment_gets_the_lock_and_links_to_its_own_libraries(machine, mirror, tmp_path, manager):
    folder, cmd = machine
    shutil.rmtree(folder / ".pixi"), shutil.rmtree(folder / ".provision")
    linux = User(tmp_path / "linux", mirror, get_pixi(project_in(tmp_path).manifest).program)
    linux.provision(
        "create",
        "--platform=win-64",
        "--cuda=12.8",
        "--gpu=8.6",
        "--no-install",
        "--no-scan",
        "--no-requirements",
        cwd=folder,
        expect=0,
    )
    prefix, caches = (
        tmp_path / "env",
        {"CONDA_PKGS_DIRS": win(tmp_path / "pkgs"), "MAMBA_ROOT_PREFIX": win(tmp_path / "mamba")},
    )
    ran = cmd(
        f"{PROVISION} install --conda {win(prefix)} --no-verify --json >installed.json",
        CONDA_EXE=MANAGERS[manager],
        **caches,
    )
    assert ran["installed"]["prefix"] == win(prefix), ran.output
    assert (
        any(prefix.glob("conda-meta/pytorch-2.10.0-*.json"))
        and (prefix / "etc/conda/activate.d/~~provision.bat").exists()
    )

    # The generated Python has no program, so the lab's takes its place.
    shutil.rmtree(prefix / "Lib"), shutil.rmtree(prefix / "lib", ignore_errors=True)
    make_environment(prefix, "conda-forge 12")
    write_tree(prefix / "Lib/site-packages", TORCH)
    put(folder / "hook.bat", HOOKS[manager])
    run = f"{PROVISION} run --python {win(prefix)} --gpu 8.6 python -B dump.py ran"
    ran = cmd(run, f"call hook.bat activate {win(prefix)}", "dump activated", **caches)
    assert win(prefix / "Library/lib") in ran["ran"]["LIB"].split(";"), ran.output
    assert (ran["activated"]["CUDA_HOME"], ran["activated"]["VCTOOLSVERSION"]) == (win(prefix / "Library"), V14_44)
