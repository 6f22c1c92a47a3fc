"""What a project commits, and the parts of activation that need no installed environment."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from provisioner.portable import vcvars
from provisioner.portable.changes import Changes, apply
from provisioner.portable.cmd import Effect
from provisioner.portable.common import architecture_variables, base_changes
from provisioner.portable.plan import Plan, Target
from provisioner.portable.visual_studio import Toolset
from provisioner.portable.wheels import add_wheels
from provisioner.project.generated import activation_files
from provisioner.rendering import template_path
from tests.support.cli import linux_only
from tests.support.existing_python import make_venv, torch_files
from tests.support.packages import SITE
from tests.support.trees import write_tree

PLAN = Plan("12.8", "2.9.1", "environment", ["8.6"])


@pytest.mark.parametrize("toolkit", ["environment", "system"])
@pytest.mark.parametrize(("platform", "foreign"), [("linux-64", "windows"), ("win-64", "linux")])
def test_a_project_gets_all_of_its_platforms_code_and_none_of_the_others(platform, foreign, toolkit):
    files = activation_files({platform: PLAN._replace(toolkit=toolkit)})
    names = {os.path.basename(path) for path in files}
    assert f"{foreign}.py" not in names
    assert ("activate.bat" in names, "activate.sh" in names) == (foreign == "linux", foreign == "windows")
    # Imports inside functions are those of the other system, or of a machine's toolkit.
    for text in files.values():
        for module, listed in re.findall(r"^from \.(\w*) import (.+)", text, re.M):
            assert {f"{name}.py" for name in (module or listed).split(", ")} <= names
    assert ("toolkits.py" in names) == (toolkit == "system")


def test_a_linux_project_with_extensions_stays_within_1100_lines():
    script = template_path("extensions/build_extensions.py").read_text(encoding="utf-8")
    records = 60  # generated.json, and the JSON files of one extension
    texts = [script, *activation_files({"linux-64": PLAN}).values()]
    assert sum(len(text.splitlines()) for text in texts) + records <= 1100


def test_flash_attn_gets_the_architectures_that_it_lists():
    variables = architecture_variables(["8.0", "8.6", "8.9", "9.0a", "10.3", "12.1+PTX"])
    assert variables["FLASH_ATTN_CUDA_ARCHS"] == "80;90;100;120"
    assert variables["CUDAARCHS"] == "80;86;89;90a;103;121"


@pytest.mark.parametrize(("own", "expected"), [({}, "3.5"), ({"CMAKE_POLICY_VERSION_MINIMUM": "3.10"}, "3.10")])
def test_cmake_4_takes_old_projects(own, expected):
    assert base_changes(Target(PLAN, ""), own).values["CMAKE_POLICY_VERSION_MINIMUM"] == expected


def test_an_error_of_vcvars_that_cl_survives_is_passed_over():
    values = {"VCTOOLSVERSION": "14.32.31326", "VSCMD_ARG_TGT_ARCH": "x64"}
    effect = Effect(1, "[ERROR:team_explorer.bat] Directory not found", values, [])
    vcvars.check_effect(effect, Toolset("14.32.31326", "folder"))
    with pytest.raises(vcvars.Problem, match="team_explorer") as caught:
        vcvars.check_effect(effect, Toolset("14.29.30133", "folder"))
    assert caught.value.cause == "msvc-env-not-activated"


@linux_only
def test_only_what_the_toolkit_lacks_is_linked_from_the_wheels(tmp_path):
    write_tree(tmp_path / "site", torch_files("2.9.1", "12.8"))
    write_tree(tmp_path, {"cuda/include/cuda_runtime.h": "", "cuda/lib/libcudart.so": ""})
    changes, target = Changes(), Target(PLAN, str(tmp_path), site=str(tmp_path / "site"), state=str(tmp_path))
    add_wheels(changes, target, f"{tmp_path}/cuda/include", f"{tmp_path}/cuda/lib")
    headers, libraries = (set(os.listdir(changes.paths[name][0])) for name in ("CPATH", "LIBRARY_PATH"))
    assert {"cusparse.h", "cudnn.h", "cuda_runtime.h"} - headers == {"cuda_runtime.h"}
    assert {"libcublas.so", "libcudnn.so", "libcudart.so"} - libraries == {"libcudart.so"}
    assert changes.paths["LD_RUN_PATH"] == [f"{tmp_path}/site/nvidia/cusolver/lib"]


def test_the_pin_does_not_hide_the_constraints_of_pips_configuration(tmp_path):
    write_tree(tmp_path, {"pip.conf": "[install]\nconstraint = /team.txt\n", **torch_files("2.9.1+cu128", "12.8")})
    target = Target(PLAN, str(tmp_path), site=str(tmp_path), state=str(tmp_path))
    theirs, ours = base_changes(target, {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}).flags["PIP_CONSTRAINT"]
    assert theirs == "/team.txt"
    assert ours.endswith("keep-torch.txt")
    assert "torch==2.9.1+cu128" in (tmp_path / "keep-torch.txt").read_text()


def write_wheel(folder, name, version, *requires):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", metadata + "".join(f"Requires-Dist: {text}\n" for text in requires))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@linux_only
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_installer_keeps_torch_until_the_pin_is_lifted(tmp_path, installer):
    if installer == "uv" and not shutil.which("uv"):
        pytest.skip("needs uv")
    venv = make_venv(tmp_path / "venv", "2.9.1", "12.8")
    for version in ("2.9.1", "2.12.0"):
        write_wheel(tmp_path, "torch", version)
        write_wheel(tmp_path, "torchvision", version, f"torch=={version}")
    write_wheel(tmp_path, "lpips", "1.0", "torch", "torchvision")
    backend = '[build-system]\nrequires = ["torch"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    write_tree(tmp_path / "isolated", {"pyproject.toml": backend, "backend.py": "raise SystemExit('got a torch')"})
    target = Target(PLAN, str(tmp_path), site=str(venv / SITE), state=str(tmp_path / "a b"))
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install"]
    command = ["uv", "pip", "install", "--no-cache", "--python", venv] if installer == "uv" else pip

    def install(*words, **more):
        environ = {**os.environ, "PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": "", **more}
        variables = apply(base_changes(target, environ), environ)
        options = {"env": variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([*command, "--no-index", "--find-links", tmp_path, *words], **options)
        return done, {path.name.removesuffix(".dist-info") for path in (venv / SITE).glob("torch*.dist-info")}

    done, present = install("lpips")
    assert present == {"torch-2.9.1", "torchvision-2.9.1"}, done.stdout
    done = install(tmp_path / "isolated")[0]
    assert done.returncode
    assert "got a torch" not in done.stdout
    done, present = install("torch==2.12.0", PROVISION_PIN_TORCH="0")
    assert "torch-2.12.0" in present, done.stdout
